"""Batches that are read afresh on each pass, with a key for each example."""

import collections
import hashlib
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.inference.framing import Framing
from bayesconv.utils import checks, data
from bayesconv.utils.data import Batch
from bayesconv.utils.schema import Schema

# A memory map is read in batches of at most so many examples, and of about so many bytes.
_MOST_ROWS, _BYTES = 256, 2**22


def fingerprints(values: Any) -> np.ndarray:
    """A 64-bit hash of each example, which is the same in any batch and in any process."""
    hashes = [hashlib.sha256() for _ in range(data.count(values))]
    for array in keras.tree.flatten(values):
        rows: Any = np.ascontiguousarray(array).reshape(len(array), -1)
        for own, row in zip(hashes, rows, strict=True):
            own.update(
                repr(row.tolist()).encode() if row.dtype.kind in "OSU" else row.view("uint8")
            )
    return np.frombuffer(b"".join(own.digest()[:8] for own in hashes), "<u8")


class Keyed(NamedTuple):
    """Examples as arrays. Those with one key share a fold, in whatever order they come."""

    keys: np.ndarray
    batch: Batch


class Stream:
    """Any number of passes over some examples.

    Attributes:
        name: That of the user's argument.
        length: The batches of a pass, if that is known before it.
        is_endless: Whether a pass is known never to end.
        is_used_up: Whether there is only one pass, which each reader takes further.
        is_indexed: Whether it is a `PyDataset`, whose batches Keras would shuffle.
        framing: Gives the examples one shape, where theirs differ.
    """

    name: str
    length: int | None = None
    is_endless = is_used_up = is_indexed = False
    framing: Framing | None = None

    def unframed(self) -> Iterator[Batch]:
        """One pass, as the user gave it."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Keyed]:
        for batch in self.unframed():
            if self.framing is not None:
                x, y, weights = batch
                batch = self.framing(
                    list(x), list(y) if self.framing.frame.has_masks else y, weights
                )
            yield Keyed(fingerprints(batch.x), batch)


def _epoch(dataset: keras.utils.PyDataset) -> Iterator[Any]:
    """Its batches, loaded ahead by as many threads as it has `workers`."""
    dataset.on_epoch_begin()
    indices = itertools.islice(itertools.count(), dataset.num_batches)
    if dataset.workers <= 1:
        yield from map(dataset.__getitem__, indices)
    else:
        with ThreadPoolExecutor(dataset.workers) as pool:
            started = (pool.submit(dataset.__getitem__, index) for index in indices)
            queue = collections.deque(itertools.islice(started, dataset.max_queue_size))
            while queue:
                queue.extend(itertools.islice(started, 1))
                yield queue.popleft().result()
    dataset.on_epoch_end()


def _unreadable(paths: list[str]) -> str:
    """Names the first of a folder's images that cannot be decoded, since TensorFlow does not."""
    for path in paths:
        try:
            tf.io.decode_image(tf.io.read_file(path))
        except tf.errors.OpError:
            return f"the unreadable file {path}"
    return ""


class Dataset(Stream):
    """A `tf.data.Dataset`, a `PyDataset` or an iterator. Its tables are read by `schema`."""

    def __init__(self, x: Any, name: str, schema: Schema) -> None:
        if isinstance(x, tf.distribute.DistributedDataset):
            raise checks.refuse(
                name, "be a whole dataset: `strategy=` shares the work out", type(x)
            )
        self.name, self._x, self._schema, self.is_used_up = name, x, schema, data.is_used_up(x)
        if isinstance(x, keras.utils.PyDataset):
            self.length, self.is_endless, self.is_indexed = (
                x.num_batches,
                x.num_batches is None,
                True,
            )
        elif isinstance(x, tf.data.Dataset):
            count = int(x.cardinality())
            self.length = count if count >= 0 else None
            self.is_endless = count == tf.data.INFINITE_CARDINALITY

    def _checked(self, raw: Any) -> Batch:
        parts = data.as_tuple(raw)
        parts = self._schema.arranged_set(parts if isinstance(parts, tuple) else (parts,))
        x, *targets = keras.utils.unpack_x_y_sample_weight(parts)
        if targets[0] is None:
            raise checks.refuse("y", "hold the targets, unless a dataset yields them", None)
        targets = [a if a is None else data.to_numpy(a) for a in targets]
        batch = Batch(data.as_arrays(x, self.name), *targets)
        data.count(batch, f"{self.name}`, `y` and any `sample_weight")
        return batch

    def unframed(self) -> Iterator[Batch]:
        try:
            yield from map(self._checked, _epoch(self._x) if self.is_indexed else self._x)
        except tf.errors.OpError as error:
            fault = _unreadable(getattr(self._x, "file_paths", [])) or error.message
            raise ValueError(f"`{self.name}` must be readable. Received: {fault}") from error


class Shuffled(Stream):
    """Arrays that stay on the disk, in another order on each pass.

    Where they are `held_out`, the first pass keeps their order, which that then has too.
    """

    def __init__(self, arrays: Batch, name: str, held_out: bool) -> None:
        self._is_in_order = held_out
        self.name, self._arrays, self._random = name, arrays, np.random.default_rng(0)
        self._size = data.count(arrays, f"{name}`, `y` and any `sample_weight")
        rows = np.clip(_BYTES * self._size // data.nbytes(arrays), 1, _MOST_ROWS)
        self.length = -(-self._size // int(rows))

    def unframed(self) -> Iterator[Batch]:
        order = np.arange(self._size) if self._is_in_order else self._random.permutation(self._size)
        self._is_in_order = False
        for rows in np.array_split(order, self.length or 1):
            batch = data.take(self._arrays, rows)
            yield batch._replace(x=data.as_arrays(batch.x, self.name))
