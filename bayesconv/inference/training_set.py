"""A network on its training examples, under any batch of weights."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.engine import live, passes
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import DEFAULT_BUDGET
from bayesconv.inference import subjects
from bayesconv.likelihoods.base import Observed
from bayesconv.ops import execution
from bayesconv.ops.axes import shape_of
from bayesconv.utils import arrays, data
from bayesconv.utils.types import Array, Params, Tensors
from bayesconv.weights.current_pass import Pass

# The most examples in one pass, which bounds its memory where the largest activation is small.
_MAX_BATCH = 4096


class TrainingSet:
    """Holds checked examples as tensors. The outputs of frozen first layers are computed once.

    The methods take the `rows` of some examples, or None for all.

    Attributes:
        free: The entries of the variables that training moves.
        table: The `free` entries, and the network's other random weights.
        trace: What a trace tells of the network on these inputs.
        plain: The network at the means of its weights.
        piece: For how many examples the pass of one draw fits the memory.
    """

    def __init__(self, subject: subjects.Subject, batch: data.Batch) -> None:
        self.x, self.size = batch.x, data.count([batch.x, batch.y], "x` and `y")
        self.program, self.outputs = subject.program, subject.outputs
        self.trace = self.program.trace(self.x)
        self.outputs.check(self.trace.heads)
        self.plain, self._labels = Snapshot.at_means(self.program), set[int]()
        self._y, self._weights = self.checked_targets(batch)
        self.free = subjects.trained(self.program)
        self.table = self.program.table_for(self.free)
        self.piece = self.program.batch_size(
            self.trace, execution.current().gradient_bytes, _MAX_BATCH
        )
        features = self._frozen_features()
        self._inputs = arrays.each_input(_held, self.x) if features is None else features
        self.skips_trunk = features is not None

    def checked_targets(self, batch: data.Batch) -> tuple[Any, Any]:
        """Those of any examples, and their weights under the network's masks, as tensors."""
        weights = self.outputs.under_masks(batch.sample_weight, self.plain.masks(batch.x))
        # A stream brings the same few labels in every batch, and a check takes milliseconds.
        are_labels = isinstance(batch.y, np.ndarray) and batch.y.dtype.kind in "biu"
        are_labels = are_labels and batch.y.size == len(batch.y)
        labels = set(np.unique(batch.y).tolist()) if are_labels and weights is None else None
        if not (labels and labels <= self._labels):
            self.outputs.check_targets(self.trace.heads, batch.y, weights)
            self._labels |= labels or set()
        return _tensors(batch.y), _tensors(weights)

    @cached_property
    def _trunk(self) -> Any:
        return partial(self.program.split.trunk, training=False)  # type: ignore[union-attr]

    def features(self, x: Tensors) -> Tensors:
        """What `inputs` would give for other examples."""
        if not self.skips_trunk:
            return x
        spans = data.spans(data.count(x), self.piece)
        pieces = (data.take(x, slice(start, start + count)) for start, count in spans)
        return data.concatenate([self.program.call(self._trunk, piece) for piece in pieces])

    def _frozen_features(self) -> Tensors | None:
        """The outputs of frozen first layers on all the inputs; None if absent or too large."""
        program = self.program
        is_frozen = any(
            not w.home.trainable and w.target is not None for w in program.whole.values()
        )
        if not (is_frozen and program.can_fold(self.table) and program.split):
            return None
        parts, used = [], 0
        for batch in data.Batch(self.x).split(self.piece):
            parts.append(program.call(self._trunk, batch.x))
            used = used or self.size * sum(map(arrays.example_bytes, parts[0]))
            # A trunk that only scales the inputs is not worth a large copy of them.
            is_copy = data.numbers(parts[0]) == data.numbers(self.x)
            if used > (execution.current().resident_bytes / 4 if is_copy else DEFAULT_BUDGET):
                return None
        return data.concatenate(parts)

    def sample(self, count: int = 64) -> data.Batch:
        """Some examples from all over the set, or as many as one pass takes."""
        rows = np.linspace(0, self.size - 1, min(count, self.size, self.piece)).astype(int)
        return data.Batch(
            data.take(self.x, rows), *(_taken(a, rows) for a in (self._y, self._weights))
        )

    def turn(self, key: str) -> int:
        """When the layer that holds this weight is last called, counted in calls of layers."""
        called = enumerate(self.trace.called)
        return max((index for index, place in called if key.startswith(place)), default=0)

    def inputs(self, rows: Array | None) -> Tensors:
        """The network's inputs for these rows; with `skips_trunk`, the frozen layers' outputs."""
        return _taken(self._inputs, rows)

    def run(self, weights: Params, rows: Array | None) -> Tensors:
        """The outputs `[draws, n, ...]`. With rows `[draws, n]`, each draw has its own examples."""
        return self.run_on(weights, self.inputs(rows), rows is not None and len(rows.shape) > 1)

    def run_on(
        self, weights: Params, x: Tensors, are_own: bool = False, needs_gradients: bool = True
    ) -> Tensors:
        """`run` on the result of `inputs`, which with `are_own` is `[draws, n, ...]`."""
        draws, program = shape_of(next(iter(weights.values())))[0], self.program
        if not self.skips_trunk or program.split is None:
            return live.run(
                program,
                program.table_for(weights),
                x,
                weights,
                draws,
                are_own,
                needs_gradients=needs_gradients,
            )
        current = Pass(
            passes.by_weight(self.table, weights), draws, needs_gradients=needs_gradients
        )
        return passes.folded(program.split.rest, x, current, are_own, False)

    def targets(self, rows: Array | None) -> tuple[Any, Any]:
        """The targets as they were given, and their weights."""
        return _taken(self._y, rows), _taken(self._weights, rows)

    def observe(self, params: list[tf.Tensor], rows: Array | None) -> list[Observed]:
        """The targets, laid out for the likelihoods' parameters."""
        return self.outputs.observe(params, *self.targets(rows))

    def log_likelihood(self, params: list[tf.Tensor], rows: Array | None) -> tf.Tensor:
        """`[draws, n]`, for the parameters that follow from `run` on the same rows."""
        if rows is None or len(rows.shape) == 1:
            return self.outputs.log_likelihood(params, self.observe(params, rows))
        params = [tf.reshape(p, [1, -1, *shape_of(p)[2:]]) for p in params]
        return tf.reshape(self.log_likelihood(params, tf.reshape(rows, [-1])), shape_of(rows))


def _on_device(a: Any) -> tf.Tensor:
    """Without an op, a tensor stays in the host's memory, and is copied for every call."""
    return tf.identity(arrays.to_tensor(a))


def _tensors(values: Any) -> Any:
    return None if values is None else arrays.map_arrays(_on_device, values)


def _held(a: Any) -> Any:
    """Large inputs stay NumPy arrays, as memory maps do, since tensors of them would be a copy."""
    is_large = arrays.is_mapped(a) or getattr(a, "nbytes", 0) > execution.current().resident_bytes
    return a if is_large and a.dtype.kind in "biuf" else _on_device(a)


def _taken(values: Any, rows: Array | None) -> Any:
    def taken(a: Any) -> tf.Tensor:
        if rows is None or tf.is_tensor(a):
            return tf.convert_to_tensor(a) if rows is None else tf.gather(a, rows)
        some = tf.numpy_function(a.__getitem__, [rows], tf.as_dtype(a.dtype), stateful=False)
        return tf.ensure_shape(some, [*rows.shape, *a.shape[1:]])

    return None if values is None else arrays.map_arrays(taken, values)
