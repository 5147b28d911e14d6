"""A network's plan with its likelihoods: the part of a predictor that is fitted and traced."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from bayesconv.calibration.adjustment import Adjustment, Adjustments, mean_of
from bayesconv.engine import fusion, tracing
from bayesconv.engine.program import Program
from bayesconv.engine.scope import Substitution
from bayesconv.likelihoods import Likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.ops.compiled import graphs
from bayesconv.predictors.moments.gaussian import Moments
from bayesconv.predictors.moments.plan import Plan
from bayesconv.predictors.moments.readout import Readout
from bayesconv.utils import data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.types import Arrays, Network, Tensors

# The largest activation of a batch. The rules pass over it many times, so it is kept in the cache.
_ACTIVATION_BYTES, _MAX_BATCH = 2**22, 1024


class Traced(NamedTuple):
    """A graph for one kind of inputs, and how many examples to give it at once."""

    function: Any
    lock: fusion.Lock
    batch_size: int


class MomentNetwork:
    """Takes over a network and likelihoods that nothing else holds.

    Attributes:
        axes: For each of the network's outputs, the axis of its channels.
        readouts: One for each of them, once they are fitted or loaded.
        adjustments: What `calibrate` has fitted.
    """

    def __init__(self, network: Network, likelihood: Likelihoods) -> None:
        self.network, outputs = network, Outputs(network, likelihood)
        self.program, self.plan = Program.of(network), Plan(network)
        axes = [each.axis for each in outputs.likelihoods]
        self.axes = outputs.like_leaves(axes, self.plan.outputs)
        self.plan.add_corrections(self.axes)
        self.readouts: list[Readout] = []
        self.adjustments = Adjustments(outputs, [Adjustment()] * len(axes))
        self._traces = TraceCache()

    @property
    def outputs(self) -> Outputs:
        return self.adjustments.outputs

    @property
    def likelihood(self) -> Likelihoods:
        return self.outputs.pack(self.outputs.likelihoods)

    def under(self, each: list[Adjustment]) -> tuple[Self, dict[str, float]]:
        """A copy under other adjustments, and their figures by name."""
        new = copy.copy(self)
        new.adjustments, figures = self.adjustments.under(each)
        new._traces = TraceCache()
        return new, figures

    def parameters(self, y: Tensors, temperature: float = 1.0) -> list[tf.Tensor]:
        """The likelihoods' parameters for what `forward` gave, under the adjustments."""
        y = self.adjustments.spread_out(y, lambda _: mean_of(y))
        return self.adjustments.parameters(y, temperature)

    def forward(self, x: Tensors) -> Tensors:
        """Each output at its points, `[points, n, ...]`."""
        plan = self.plan
        with Substitution(plan.constants()):
            values = plan.moments(list(map(Moments, plan.in_order(x))))
        each = zip(keras.tree.flatten(plan.outputs), self.readouts, self.axes, strict=True)
        found = [readout(values[number], axis) for number, readout, axis in each]
        return keras.tree.pack_sequence_as(plan.outputs, found)

    def to_points(self, x: Arrays) -> Traced:
        """The graph of `forward`, for inputs like `x`."""
        return self._traced("points", self.forward, x)

    def to_parameters(self, x: Arrays) -> Traced:
        """The graph from inputs like `x` to the likelihoods' parameters."""
        return self._traced("parameters", lambda x: self.parameters(self.forward(x)), x)

    def _traced(self, name: str, step: Callable[[Tensors], Tensors], x: Arrays) -> Traced:
        # With its size known, one example's graph has no shapes to work out.
        is_single = data.count(x) == 1
        key = name, tracing.signature(x), is_single
        return self._traces.get(key, partial(self._trace, step, x, is_single))

    def _trace(self, step: Callable[[Tensors], Tensors], x: Arrays, is_single: bool) -> Traced:
        self.outputs.check(trace := self.program.trace(x))
        leading = [1 if is_single else trace.batch_size]
        specs = keras.tree.map_structure(lambda a: tracing.spec_of(a, leading), x)
        function = graphs.private_function(step)
        points = max(len(readout.points) for readout in self.readouts)
        largest = max(trace.activation_bytes, trace.output_bytes * points)
        size = trace.batch_size or min(max(_ACTIVATION_BYTES // largest, 1), _MAX_BATCH)
        return Traced(function.get_concrete_function(specs), fusion.Lock(), size)
