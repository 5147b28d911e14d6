"""Feeds the training data to the curvature of the Laplace approximation."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from bayesconv.engine import tracing
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference.curvature.gauss_newton import WeightedInputs
from bayesconv.likelihoods import Likelihood, targets
from bayesconv.likelihoods.outputs import Outputs, check_sample_weight, checked
from bayesconv.ops import execution
from bayesconv.utils import checks, data
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Arrays, Data

# Each trial of a prior runs on a sample, which holds at most so many examples, and numbers.
_SAMPLE_EXAMPLES, _SAMPLE_NUMBERS = 256, 2**20


class TrainingData:
    """A user's arrays or stream.

    Attributes:
        first: Its first batch.
        count: How many examples `examples` has yielded.
        targets: The summed weights of the numbers in their outputs.
        sample: Some of those examples' inputs.
    """

    def __init__(self, x: Data, y: Arrays | None, sample_weight: Arrays | None) -> None:
        self._given, batches = (x, y, sample_weight), data.labelled(x, y, sample_weight)
        self.first, self.count, self.targets = next(batches), 0, 0.0
        self._unread: Iterable[data.Batch] | None = itertools.chain([self.first], batches)
        self.sample = Reservoir()

    def batches(self, again: bool = False) -> Iterable[data.Batch]:
        """All the batches. With `again`, an iterator's are kept in memory for a second pass."""
        stream, self._unread = self._unread or data.labelled(*self._given), None
        if again and isinstance(self._given[0], Iterator):
            stream = self._unread = list(stream)
        return stream

    def examples(self, program: Program, outputs: Outputs, size: int) -> Iterator[WeightedInputs]:
        """Batches of at most `size`, weighted as training weights them."""
        first, plain = self.first, Snapshot.at_means(program)
        each = outputs.likelihoods
        by_label = any(k.ignore_label is not None or getattr(k, "class_weights", 0) for k in each)
        if by_label and first.y is None:
            rule = "hold the targets, since the likelihood ignores or weights some labels"
            raise checks.refuse("y", rule, None)
        for block in self.batches():
            outputs.check((trace := program.trace(block.x)).heads)
            shapes = [spec.shape[1:] for spec in outputs.flat(trace.outputs)]
            if any(None in shape for shape in shapes):
                shapes = [y.shape[2:] for y in outputs.flat(plain(data.take(block.x, slice(1))))]
            if tracing.signature(block.x) == tracing.signature(first.x):
                most = _SAMPLE_NUMBERS // data.numbers(block.x)
                self.sample.add(block.x, np.clip(most, 1, _SAMPLE_EXAMPLES))
            # A dataset's labels may be of any kind where nothing needs them.
            block = block if by_label or self._given[1] is not None else block._replace(y=None)
            # A batch's patches take up to some thirty times as much as its activation.
            room = execution.current().gradient_bytes
            for batch in block.split(program.batch_size(trace, room, size)):
                n = data.count(batch.x)
                given = outputs.under_masks(batch.sample_weight, plain.masks(batch.x))
                labels = outputs.targets(batch.y, given)
                parts = zip(each, shapes, *labels, strict=True)
                weights = [_weights(one, (n, *shape), y, w) for one, shape, y, w in parts]
                yield WeightedInputs(batch.x, weights)
                self.count, self.targets = self.count + n, self.targets + sum(map(np.sum, weights))


def _weights(
    likelihood: Likelihood, shape: tuple[int, ...], y: Arrays | None, given: Arrays | None
) -> np.ndarray:
    """The weight of each number in outputs of that shape."""
    if y is None and given is None:
        return np.ones(shape)
    params = likelihood.parameters(tf.zeros(shape))
    if y is None:
        check_sample_weight(given)
        fitted = targets.fit_weights(
            tf.cast(given, params.dtype), params.shape[:-1], likelihood.axis
        )
        weights = np.broadcast_to(fitted, params.shape[:-1])
    else:
        weights = np.asarray(likelihood.training_weights(checked(likelihood, y, params, given)))
    # Several channels may describe one element: its classes, or its mean and its scale.
    weights = np.expand_dims(weights, likelihood.axis) if weights.ndim < len(shape) else weights
    return np.tile(np.asarray(weights, "float64"), np.array(shape) // weights.shape)
