"""Runs a program under a chunk of draws, through graphs that are traced once."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine import fusion, passes, tracing
from bayesconv.engine.linearization import linearized
from bayesconv.engine.program import Program
from bayesconv.engine.recording import Values
from bayesconv.engine.scope import Substitution
from bayesconv.engine.shortcuts import hoisting
from bayesconv.ops import support
from bayesconv.ops.axes import shape_of
from bayesconv.ops.compiled import graphs
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Tensors
from bayesconv.weights.current_pass import RECOMPUTED, Pass
from bayesconv.weights.random_weight import Table
from bayesconv.weights.spec import Params

# A CPU gains from a fold only where a loop's overhead would outweigh its work: for one example
# whose folded activations stay in the cache, or where each example's are tiny.
_CACHE_BYTES = 2**22
FOLD_BYTES = {"CPU": 2**10, "GPU": math.inf}
# Draws per step of a loop, each in ops of its own: one computes while the other's threads start.
DRAWS_PER_STEP = 2


class State(NamedTuple):
    """What all the draws of a run share.

    Attributes:
        stock: The values of `Executor.stock`.
        centre: Unless empty, the network is linearised about these weights.
    """

    stock: list[tf.Tensor]
    centre: Params


class Chunk(NamedTuple):
    """Some draws: their weights, and for each the `[2]` seed of any randomness in the network."""

    weights: Params
    seeds: tf.Tensor


class Executor:
    """Runs one program under weights for the entries of one table.

    Each draw goes through the network on its own, in a loop inside one graph, after the trunk has
    run once. Where the network allows it and the device gains, the draws are folded instead.

    Attributes:
        stock: The variables that a call reads, and that are not drawn.
    """

    def __init__(self, program: Program, table: Table) -> None:
        self.program, self.table, self._recorder = program, table, program.recorder(table)
        self.stock, self._can_fold = self._recorder.stock, program.can_fold(table)
        self._split = program.split if self._can_fold else None

    def trace(self, x: Arrays) -> tracing.Trace:
        return self.program.trace(x, self.table)

    def folded_bytes(self, trace: tracing.Trace) -> int:
        """One example's largest activation in the part that runs for every draw."""
        return trace.activation_bytes if self._split is None else trace.varying_bytes

    def always_folds(self, trace: tracing.Trace) -> bool:
        # A last layer alone reads its one input for all the draws, and has no activation to spill.
        if self._split is not None and self._split.is_one_step:
            return True
        return self._can_fold and self.folded_bytes(trace) <= FOLD_BYTES[support.default_device()]

    def _pairs(self, state: State) -> list[tuple[keras.Variable, tf.Tensor]]:
        return list(zip(self.stock, state.stock, strict=True))

    def _values(self, state: State, weights: Params, seed: tf.Tensor) -> Values:
        return Values([weights[key] for key in self.table], state.stock, seed)

    def _one(self, net: passes.Callee | None, x: Tensors, state: State, draw: Chunk) -> Tensors:
        """`net(x)`, or else the recorded network, under a draw whose fields have no first axis."""

        def function(weights: Params) -> Tensors:
            if net is None:
                return self._recorder(x, self._values(state, weights, draw.seeds)).outputs
            current = Pass(
                passes.by_weight(self.table, weights), needs_gradients=bool(state.centre)
            )
            return passes.one_draw(net, x, current, self._pairs(state), draw.seeds)

        if not state.centre:
            return fusion.guarded(lambda: function(draw.weights))
        if net is None and self.trace(x).recomputes:
            raise ValueError(RECOMPUTED)
        return fusion.guarded(lambda: linearized(function, state.centre, draw.weights))

    def _after_trunk(self, x: Tensors, state: State) -> tuple[passes.Callee, Tensors]:
        """For a network that can be folded: the part that a draw changes, and its inputs."""
        if self._split is None:
            return self.program.net, x
        trunk = self._split.trunk
        with Substitution(self._pairs(state)):
            return self._split.rest, fusion.guarded(lambda: trunk(x, training=False))

    def per_draw(self, x: Tensors, state: State, hoists: bool = True) -> Callable[[Chunk], Tensors]:
        """Does the work that all draws share, and returns the function that does one's own."""
        if self._can_fold:
            rest, features = self._after_trunk(x, state)
            return lambda draw: self._one(rest, features, state, draw)
        whole = graphs.handing_on(lambda both, draw: self._one(None, both[0], both[1], draw))
        specs = keras.tree.map_structure(tf.TensorSpec.from_tensor, (x, state))
        weights = {key: tf.TensorSpec(w.spec.shape, w.spec.dtype) for key, w in self.table.items()}
        own = Chunk(weights, tf.TensorSpec([2], tf.int64))
        start = hoisting.hoist(whole, specs, own) if hoists else None
        return (lambda draw: whole((x, state), draw)) if start is None else start((x, state))

    def forward(
        self,
        x: Tensors,
        state: State,
        chunk: Chunk,
        own_inputs: bool,
        step: int | None,
        hoists: bool,
    ) -> Tensors:
        """`[draws, n, ...]`. With `own_inputs`, `x` is `[draws, n, ...]` too.

        Each step of the loop takes `step` draws, which must divide their number. None folds them.
        """
        draws = shape_of(chunk.seeds)[0]
        if step is None:
            net, x = (self.program.net, x) if own_inputs else self._after_trunk(x, state)
            current = Pass(
                passes.by_weight(self.table, chunk.weights), draws, needs_gradients=False
            )
            with Substitution(self._pairs(state)):
                return passes.folded(net, x, current, own_inputs, training=False)
        trace = self.trace(data.take(x, 0) if own_inputs else x)
        shared = None if own_inputs else self.per_draw(x, state, hoists)

        def one(i: tf.Tensor) -> Tensors:
            if shared is None:
                return self._one(None, data.take(x, i), state, data.take(chunk, i))
            return shared(data.take(chunk, i))

        def several(i: tf.Tensor) -> Tensors:
            return passes.stack([one(i * step + offset) for offset in range(step)])

        def laid_out(y: tf.Tensor) -> tf.Tensor:
            y = tf.reshape(y, [draws, *shape_of(y)[2:]])
            return (
                tf.raw_ops.PreventGradient(input=y, message=RECOMPUTED) if trace.recomputes else y
            )

        return keras.tree.map_structure(
            laid_out, passes.looped(several, draws // step, trace.outputs)
        )

    def recorded(self, x: Arrays, state: State, draw: Chunk, *names: str) -> list[Tensors]:
        """These fields of one draw's `Result`. What they do not need is left out of the graph."""

        def function(x: Tensors, values: Values) -> list[Tensors]:
            result = self._recorder(x, values)
            return [getattr(result, name) for name in names]

        trace, values = self.trace(x), self._values(state, *draw)
        options = [trace.batch_size], lambda: [values], trace.identity
        return self.program.compiled(names, function, x, *options)(x, values)

    def __call__(self, x: Arrays, state: State, chunk: Chunk, own_inputs: bool = False) -> Tensors:
        """`forward` as a graph. It is differentiable if `x` holds tensors and not arrays."""
        example = data.take(x, 0) if own_inputs else x
        trace, draws, leaf = (
            self.trace(example),
            chunk.seeds.shape[0],
            keras.tree.flatten(example)[0],
        )
        single = leaf.shape[0] == 1 and draws * self.folded_bytes(trace) <= _CACHE_BYTES
        folds = self._can_fold and not state.centre and (single or self.always_folds(trace))
        # Two calls of one hoisted function might share their kernels.
        step = None if folds else math.gcd(draws, DRAWS_PER_STEP if self._can_fold else 1)
        # A fold is one grouped convolution per layer only if its number of draws is static.
        sizes = (draws if folds else None, 1 if folds and single else trace.batch_size)
        # A gradient in Python is no part of a trace's identity, and does not survive hoisting.
        is_plain = not (tf.is_tensor(leaf) and trace.has_own_gradients)
        function = self.program.compiled(
            (tuple(self.table), bool(state.centre), step, sizes, is_plain),
            functools.partial(self.forward, own_inputs=own_inputs, step=step, hoists=is_plain),
            example,
            sizes if own_inputs else sizes[1:],
            lambda: [state, tracing.specs_of(chunk, sizes[:1])],
            trace.identity if is_plain else None,
        )
        return function(x, state, chunk)
