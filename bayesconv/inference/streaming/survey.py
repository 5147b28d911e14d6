"""The first pass over a stream: its size, the keys of its examples, and a sample of them.

Whatever has to look at examples again and again, as the scaling and the scoring do, reads the
sample. Training reads the stream. An example's key is a hash of its inputs, so it keeps its fold
from pass to pass; and a key that the first pass lacks shows that the stream makes up new examples.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.inference.streaming.lowest import Lowest
from bayesconv.inference.streaming.stream import Keyed, Stream, fingerprints
from bayesconv.utils import data
from bayesconv.utils.arrays import as_text
from bayesconv.utils.data import Batch
from bayesconv.utils.progress import progress

# The most bytes in the sample. A stream that is no larger is kept whole.
SAMPLE_BYTES = 2**28
# `held_out` has at most so many numbers in its mean, and of a larger stream so many examples.
HELD_NUMBERS, HELD_EXAMPLES = 2**25, 2**17
# A regression's held-out target takes about the memory of so many classes, with its draws.
_REGRESSION_WIDTH = 8
# The most keys that are remembered: 100 MB, with their places and their targets' hashes.
_MOST_KEYS = 2**22
# Each class gets an example in the sample, if there are no more than so many.
_MOST_CLASSES = 2048
# A stream that does not tell its length is taken to be endless after so many batches.
MOST_BATCHES = 100_000
# A pass that the clock ends reads at least the first number of examples, and any other the second.
FEWEST, _ENOUGH = 32, 4096
# A second pass is compared with the first on so many examples. So many show whether it is sorted.
_COMPARED = 256
# A later pass hands over at most about so many examples at once, and so many bytes.
_BLOCK_EXAMPLES, _BLOCK_BYTES = 1024, 2**26


class Unequal(Exception):
    """The stream's examples differ in shape."""


class Limits(NamedTuple):
    """When a first pass may end before the stream does, and what it may keep.

    Attributes:
        deadline: By `time.monotonic`.
        batches: The most, for a stream that does not tell its length.
        needs_keys: Whether folds will be dealt. Else a few examples will do of an endless stream.
        share: That of `SAMPLE_BYTES` which it may take.
        affordable: For how many inputs like those given there is time, as a sample.
    """

    deadline: float = math.inf
    batches: int | None = None
    has_classes: bool = False
    needs_keys: bool = True
    share: float = 1.0
    verbose: bool = False
    affordable: Callable[[Any], float] = lambda x: math.inf


class Seen(NamedTuple):
    """For each key, in rising order: where it first came, and a hash of its targets."""

    keys: np.ndarray
    places: np.ndarray
    targets: np.ndarray


def find(keys: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key is among sorted ones, and whether it is there at all."""
    if not len(among):
        return np.zeros(len(keys), int), np.zeros(len(keys), bool)
    where = np.minimum(np.searchsorted(among, keys), len(among) - 1)
    return where, among[where] == keys


@dataclasses.dataclass
class Survey:
    """What the first pass has found.

    Attributes:
        sample: All the examples if it `is_whole`; else distinct ones, in the stream's order.
        keys: Those of the sample.
        others: The sorted keys of the further examples that `held_out` has room for.
        threshold: Every key of the pass up to this one is in `seen`.
        examples: How many were read, in so many `batches` of at most `batch_size`.
        dropped: How many a pass may leave out, as `drop_remainder` does.
        is_complete: Whether every example was read.
        known_share: How much of a second pass's start was in the first; 1 if all but the `dropped`.
        keeps_order: Whether that start was the same, example for example.
    """

    stream: Stream
    sample: Batch
    keys: np.ndarray
    others: np.ndarray
    seen: Seen
    threshold: int
    examples: int
    batches: int
    batch_size: int
    dropped: int
    is_whole: bool
    is_complete: bool
    known_share: float = 1.0
    keeps_order: bool = True

    @property
    def knows_all_keys(self) -> bool:
        return len(self.seen.keys) < _MOST_KEYS

    def are_new(self, keys: np.ndarray) -> np.ndarray:
        return (keys <= self.threshold) & ~find(keys, self.seen.keys)[1]

    def are_too_new(self, keys: np.ndarray) -> bool:
        """Whether more of these are new than the first pass can have dropped."""
        return bool(self.are_new(keys).sum() > min(self.dropped, 2 * len(keys) // 3))

    def places(self, keys: np.ndarray) -> np.ndarray:
        return self.seen.places[find(keys, self.seen.keys)[0]]

    def second_start(
        self, deadline: float, wanted: int = _COMPARED
    ) -> tuple[np.ndarray, np.ndarray]:
        """The keys with which another pass begins, and the hashes of their targets."""
        parts, wanted = [], max(wanted, 4 * self.batch_size)
        wanted = min(wanted, self.examples // (1 if self.is_complete else 2))
        for count, (keys, batch) in enumerate(self.stream, 1):
            parts.append((keys, fingerprints(batch.y)))
            if count * self.batch_size >= wanted or (count > 1 and time.monotonic() > deadline):
                break
        if not parts:
            raise ValueError(
                f"`{self.stream.name}` must start afresh on each pass: let `from_generator` call a "
                "function that makes a new generator. Received: a second pass that is empty"
            )
        return data.concatenate(parts)

    def compare_passes(self, deadline: float) -> None:
        keys = self.second_start(deadline)[0]
        new = self.are_new(keys).sum()
        self.known_share = float(1 - new / len(keys)) if self.are_too_new(keys) else 1.0
        _, firsts = np.unique(keys, return_index=True)
        firsts = firsts[keys[firsts] <= self.threshold]
        self.keeps_order = bool(not new and np.array_equal(self.places(keys[firsts]), firsts))

    @property
    def is_sorted(self) -> bool:
        """Whether the targets of examples far apart go together, as in a folder read in order."""
        y = keras.tree.flatten(self.sample.y)[0]
        rows = y[:: -(-len(y) // _COMPARED)]
        rows = rows.reshape(len(rows), -1)
        if rows.dtype.kind in "OSU":
            rows = np.unique(as_text(rows[:, 0]), return_inverse=True)[1].reshape(-1, 1)
        values = np.nan_to_num(rows @ np.linspace(1, 2, rows.shape[1]))
        values -= values.mean()
        # By chance the correlation of neighbours is 0, with a standard error of 1 / √n.
        least = max(0.5, 4 / len(values) ** 0.5)
        return bool(values[1:] @ values[:-1] > least * (values @ values))

    def rest(self, deadline: float) -> Iterator[Keyed]:
        """The `others`, each once, as far as one more pass finds them in time."""
        is_due, batches = np.ones(len(self.others), bool), 2 * self.batches

        def found() -> Iterator[Keyed]:
            for keyed in itertools.islice(self.stream, batches):
                where, is_other = find(keyed.keys, self.others)
                rows = np.flatnonzero(is_other & is_due[where])
                rows = np.sort(rows[np.unique(where[rows], return_index=True)[1]])
                is_due[where[rows]] = False
                yield data.take(keyed, rows)
                if not is_due.any():
                    return

        return blocks(found(), deadline) if is_due.any() else iter([])

    def any_rest(self, barred: np.ndarray, deadline: float) -> Iterator[Keyed]:
        """Further examples to learn from, which may be new ones, but have no `barred` key."""
        barred, count = np.union1d(barred, self.keys), -(-HELD_EXAMPLES // self.batch_size)
        is_spent = self.stream.is_used_up or (self.is_whole and self.known_share == 1)
        some = itertools.islice(self.stream, 0 if is_spent else min(self.batches, count))
        return blocks((data.take(each, ~find(each.keys, barred)[1]) for each in some), deadline)


def blocks(batches: Iterator[Keyed], deadline: float) -> Iterator[Keyed]:
    """Joins small batches into blocks that grow, and ends before one that there is no time for."""
    parts, rows, size, wanted, pace = list[Keyed](), 0, 0, 1, 0.0
    for part in batches if time.monotonic() < deadline else ():
        if time.monotonic() + pace * (rows + len(part.keys)) > deadline:
            break
        if len(part.keys):
            parts.append(part)
            rows, size = rows + len(part.keys), size + data.nbytes(part)
        if rows >= wanted or size >= _BLOCK_BYTES:
            began = time.monotonic()
            yield data.concatenate(parts)
            pace, wanted = (time.monotonic() - began) / rows, min(2 * rows, _BLOCK_EXAMPLES)
            parts, rows, size = [], 0, 0
    if parts:
        yield data.concatenate(parts)


class _Classes:
    """For each label of one output, the example with the lowest key."""

    def __init__(self, output: int) -> None:
        self._output, self._examples, self._bytes = output, dict[Any, Keyed](), 0

    def _labels(self, batch: Batch) -> np.ndarray:
        """One for each example. A mask's is its largest."""
        y = keras.tree.flatten(batch.y)[self._output]
        rows = y.reshape(len(y), -1)
        return as_text(rows[:, 0]) if y.dtype.kind in "OSU" else np.nan_to_num(rows).max(1).round()

    @property
    def count(self) -> int:
        numbers = (label + 1 for label in self._examples if not isinstance(label, str))
        return int(max(len(self._examples), min(max(numbers, default=0), _MOST_CLASSES), 2))

    def add(self, keyed: Keyed) -> None:
        order = np.argsort(keyed.keys)
        labels, firsts = np.unique(self._labels(keyed.batch)[order], return_index=True)
        for label, row in zip(labels.tolist(), order[firsts], strict=True):
            known = self._examples.get(label)
            has_room = len(self._examples) < _MOST_CLASSES and self._bytes < SAMPLE_BYTES
            if has_room if known is None else keyed.keys[row] < known.keys:
                self._examples[label] = own = data.take(keyed, [row])
                self._bytes += data.nbytes(own) * (known is None)

    def added_to(self, sample: Keyed) -> Keyed:
        """The sample, with an example of each label that it lacks."""
        present = set(self._labels(sample.batch).tolist())
        return data.concatenate(
            [sample, *(v for k, v in self._examples.items() if k not in present)]
        )


def _shapes(batch: Batch) -> Any:
    return [a if a is None else a.shape[1:] for a in keras.tree.flatten(batch)]


def _is_over(stream: Stream, limits: Limits, examples: int, batches: int, is_full: bool) -> bool:
    """Whether the first pass stops short of the stream's end."""
    if time.monotonic() > limits.deadline and examples >= FEWEST:
        return True
    if stream.length is not None:
        return False
    # An iterator that ends within the sample is kept, for as many passes as are wanted.
    has_enough = stream.is_endless and examples >= _ENOUGH
    if not limits.needs_keys and (
        has_enough or (is_full and (stream.is_endless or stream.is_used_up))
    ):
        return True
    if limits.batches is None and math.isinf(limits.deadline) and batches >= MOST_BATCHES:
        raise ValueError(
            f"`{stream.name}` must end within {MOST_BATCHES:,} batches, or tell its length, as by "
            "`tf.data.experimental.assert_cardinality`; or come with a `budget` or `steps`. "
            "Received: a stream that went on"
        )
    return examples >= _ENOUGH and batches >= (limits.batches or math.inf)


def of(stream: Stream, limits: Limits) -> Survey:
    """Reads a pass, in bounded memory. An endless stream is read until it repeats itself."""
    sample, seen, classes, shapes = Lowest(), Lowest(), list[_Classes](), None
    examples, sizes, is_complete, distinct, next_count = 0, list[int](), True, 0, _COMPARED
    affordable, began = 0.0, time.monotonic()
    with progress(stream.length, f"Reading {stream.name}", limits.verbose) as bar:
        for keyed in stream:
            keys, batch = keyed
            if not sizes:
                kinds = (y.dtype.kind for y in keras.tree.flatten(batch.y))
                classes = [
                    _Classes(i) for i, k in enumerate(kinds) if limits.has_classes or k in "OSU"
                ]
                # Once a shuffle's buffer has filled, its examples come at no further cost.
                left = limits.deadline - began
                limits = limits._replace(deadline=max(limits.deadline, time.monotonic() + left / 2))
            if _shapes(batch) != (shapes := shapes or _shapes(batch)):
                raise Unequal
            for own in classes:
                own.add(keyed)
            width = max((own.count for own in classes), default=_REGRESSION_WIDTH)
            held = max(HELD_NUMBERS // (width * data.numbers(batch.y)), FEWEST)
            room = max(int(limits.share * SAMPLE_BYTES * len(keys) / data.nbytes(batch)), FEWEST)
            affordable = affordable or max(limits.share * limits.affordable(batch.x), FEWEST)
            room = int(min(room, affordable))
            sample.add(keys, batch, min(room, held, room if sample.is_whole else HELD_EXAMPLES))
            seen.add(keys, (examples + np.arange(len(keys)), fingerprints(batch.y)), _MOST_KEYS)
            examples += len(keys)
            sizes.append(len(keys))
            bar.update()
            if stream.is_endless and examples >= next_count:
                before, distinct, next_count = distinct, seen.prune(), 3 * examples // 2
                if distinct == before < _MOST_KEYS:
                    break
            is_last = len(sizes) == stream.length
            if not is_last and _is_over(stream, limits, examples, len(sizes), not sample.is_whole):
                is_complete = False
                break
    if not sizes:
        raise ValueError(
            f"`{stream.name}` must hold at least one example. Received: an empty dataset"
        )
    seen.prune()
    if stream.is_endless or not is_complete:
        sample.prune()
    (keys, rows), kept = seen.taken(), Keyed(*sample.taken())
    known = data.take(Seen(keys, *rows), np.argsort(keys))
    for own in classes:
        kept = own.added_to(kept)
    return Survey(
        stream=stream,
        sample=kept.batch,
        keys=kept.keys,
        others=np.setdiff1d(known.keys[: min(held, HELD_EXAMPLES)], kept.keys),
        seen=known,
        threshold=int(seen.threshold),
        examples=distinct if stream.is_endless and is_complete else examples,
        batches=len(sizes),
        batch_size=max(sizes),
        dropped=sizes[-1] - 1 if len(set(sizes)) == 1 else 0,
        is_whole=sample.is_whole,
        is_complete=is_complete,
    )
