"""Some of the examples that `fit` is given, on which it measures the data and the network."""

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import tracing
from bayesconv.utils import arrays, data
from bayesconv.utils.data import Batch

# The most numbers in the inputs of a sample, beyond those of one batch.
_NUMBERS = 2**21


class TrainingSample(NamedTuple):
    """Examples as arrays, in random order; and how many a training step takes."""

    rows: Batch
    batch_size: int

    def first(self, count: int) -> Batch:
        return data.take(self.rows, slice(count))


def _shuffled(rows: Batch, span: range, count: int) -> Batch:
    return data.take(rows, span.start + np.random.default_rng(0).permutation(len(span))[:count])


def of_arrays(given: Batch, span: range, batch_size: int, most: int) -> TrainingSample:
    """Up to `most` of the examples in `span`."""
    rest = (None if a is None else arrays.map_arrays(arrays.lazily, a) for a in given[1:])
    rows = Batch(arrays.each_input(arrays.lazily, given.x), *rest)
    count = min(most, max(batch_size, _NUMBERS // data.numbers(rows.x)))
    return TrainingSample(_shuffled(rows, span, count), min(batch_size, len(span)))


def of_stream(x: Any, most: int) -> tuple[TrainingSample | None, Any]:
    """A sample of a stream's first batches of one shape; and a stream that still yields them.

    What is wrong with a batch is left for training to report, once it gets there.
    """
    if isinstance(x, tf.distribute.DistributedDataset):
        return None, x
    read, kept, count = [], list[Batch](), 0
    for batch in map(data.as_tuple, data.raw_batches(x)):
        read.append(batch)
        if not isinstance(batch, tuple) or len(batch) not in (2, 3):
            break
        inputs = arrays.each_input(arrays.to_numpy, batch[0])
        rows = Batch(inputs, *(None if a is None else data.to_numpy(a) for a in batch[1:]))
        if not kept or _shapes(rows) == _shapes(kept[0]):
            kept.append(rows)
        count += data.count(inputs)
        if count >= min(most, _NUMBERS // data.numbers(inputs)):
            break
    if data.is_used_up(x):
        x = (batch for batch in itertools.chain(read, x))
    if not kept:
        return None, x
    total = data.count((rows := data.concatenate(kept)).x)
    return TrainingSample(_shuffled(rows, range(total), total), data.count(kept[0].x)), x


def _shapes(rows: Batch) -> str:
    return tracing.signature([a for a in keras.tree.flatten(rows) if a is not None])
