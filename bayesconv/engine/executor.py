"""Runs a program under a chunk of draws, through graphs that are traced once."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine import fusion, passes, tracing
from bayesconv.engine.linearization import linearized
from bayesconv.engine.program import Program
from bayesconv.engine.recomputation import RECOMPUTED
from bayesconv.engine.recording import SEED, Values
from bayesconv.engine.scope import Substitution
from bayesconv.engine.shortcuts import hoisting
from bayesconv.ops import execution
from bayesconv.ops.axes import shape_of
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Params, Tensors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.random_weight import Table

# The draws that run at once: one computes while the other's threads start.
_AT_ONCE = 2


class State(NamedTuple):
    """What all draws share: `Executor.ordinary`'s values, and any weights to linearise about."""

    ordinary: list[tf.Tensor]
    centre: Params


class Chunk(NamedTuple):
    """Some draws: their weights, and for each the `[2]` seed of any randomness in the network."""

    weights: Params
    seeds: tf.Tensor


class Executor:
    """Runs one program under weights for the entries of one table.

    Each draw goes through the network on its own, in a loop inside one graph, after the trunk has
    run once. Where the network allows it and the device gains, the draws are folded instead.
    """

    def __init__(self, program: Program, table: Table) -> None:
        self.program, self.table, self._recorder = program, table, program.recorder(table)
        self.ordinary, self._can_fold = self._recorder.ordinary, program.can_fold(table)
        self._split = program.split if self._can_fold else None

    def trace(self, x: Arrays) -> tracing.Trace:
        return self.program.trace(x, self.table)

    def folded_bytes(self, trace: tracing.Trace) -> int:
        """One example's largest activation in the part that runs for every draw."""
        return trace.activation_bytes if self._split is None else trace.varying_bytes

    def always_folds(self, trace: tracing.Trace) -> bool:
        # A last layer alone reads its one input for all the draws, and has no activation to spill.
        is_small = self.folded_bytes(trace) <= execution.current().fold_bytes
        return self._can_fold and (is_small or bool(self._split and self._split.is_one_step))

    def _pairs(self, state: State) -> list[tuple[keras.Variable, tf.Tensor]]:
        return list(zip(self.ordinary, state.ordinary, strict=True))

    def _values(self, state: State, weights: Params, seed: tf.Tensor) -> Values:
        return Values([weights[key] for key in self.table], state.ordinary, seed)

    def _one(self, net: passes.Callee | None, x: Tensors, state: State, draw: Chunk) -> Tensors:
        """`net(x)`, or else the recorded network, under a draw whose fields have no first axis."""

        def function(weights: Params) -> Tensors:
            if net is None:
                return self._recorder(x, self._values(state, weights, draw.seeds)).outputs
            own = passes.by_weight(self.table, weights)
            current = Pass(own, needs_gradients=bool(state.centre))
            return passes.one_draw(net, x, current, self._pairs(state), draw.seeds)

        if not state.centre:
            return fusion.guarded(lambda: function(draw.weights))
        if net is None and self.trace(x).recomputes:
            raise ValueError(RECOMPUTED)
        return fusion.guarded(lambda: linearized(function, state.centre, draw.weights))

    def _after_trunk(self, x: Tensors, state: State) -> tuple[passes.Callee, Tensors]:
        """Runs the trunk of a foldable network. Returns the rest of the network, and its inputs."""
        if self._split is None:
            return self.program.net, x
        trunk = self._split.trunk
        with Substitution(self._pairs(state)):
            return self._split.rest, fusion.guarded(lambda: trunk(x, training=False))

    def per_draw(self, x: Tensors, state: State, hoists: bool = True) -> Callable[[Chunk], Tensors]:
        """Runs the trunk on `x`, and returns the function from one draw to its outputs."""
        if self._can_fold:
            rest, features = self._after_trunk(x, state)
            return lambda draw: self._one(rest, features, state, draw)
        whole = execution.handing_on(lambda both, draw: self._one(None, both[0], both[1], draw))
        specs = keras.tree.map_structure(tf.TensorSpec.from_tensor, (x, state))
        weights = {key: tf.TensorSpec(w.spec.shape, w.spec.dtype) for key, w in self.table.items()}
        start = hoisting.hoist(whole, specs, Chunk(weights, SEED)) if hoists else None
        return (lambda draw: whole((x, state), draw)) if start is None else start((x, state))

    def _folded(self, own_inputs: bool, x: Tensors, state: State, chunk: Chunk) -> Tensors:
        net, x = (self.program.net, x) if own_inputs else self._after_trunk(x, state)
        weights = passes.by_weight(self.table, chunk.weights)
        current = Pass(weights, chunk.seeds.shape[0], needs_gradients=False)
        with Substitution(self._pairs(state)):
            return passes.folded(net, x, current, own_inputs, training=False)

    def _looped(self, how: tuple[bool, bool], x: Tensors, state: State, chunk: Chunk) -> Tensors:
        own_inputs, hoists = how
        draws, trace = shape_of(chunk.seeds)[0], self.trace(data.take(x, 0) if own_inputs else x)
        shared = None if own_inputs else self.per_draw(x, state, hoists)

        def one(i: tf.Tensor) -> Tensors:
            draw = data.take(chunk, i)
            return shared(draw) if shared else self._one(None, data.take(x, i), state, draw)

        def guarded(y: tf.Tensor) -> tf.Tensor:
            return (
                tf.raw_ops.PreventGradient(input=y, message=RECOMPUTED) if trace.recomputes else y
            )

        if self._can_fold and execution.may_use_kernel():
            return execution.current().mapped(one, tf.range(draws), _AT_ONCE)
        return keras.tree.map_structure(guarded, passes.looped(one, draws, trace.outputs))

    def recorded(self, x: Arrays, state: State, draw: Chunk, *fields: str) -> Any:
        """The named fields of one draw's result, from a graph that computes nothing else."""
        trace, values, pick = self.trace(x), self._values(state, *draw), attrgetter(*fields)
        options = x, [trace.batch_size], lambda: [values], trace.identity
        function = self.program.compiled(fields, lambda *a: pick(self._recorder(*a)), *options)
        return function(x, values)

    def __call__(self, state: State, chunk: Chunk, own_inputs: bool, x: Arrays) -> Tensors:
        """`[draws, n, ...]`, through one graph. With `own_inputs`, `x` is `[draws, n, ...]` too.

        It is differentiable if `x` holds tensors and not arrays.
        """
        example, draws = data.take(x, 0) if own_inputs else x, chunk.seeds.shape[0]
        trace, leaf = self.trace(example), keras.tree.flatten(example)[0]
        # A single example gains from a fold while its folded activations stay in the cache.
        is_cached = draws * self.folded_bytes(trace) <= execution.current().cache_bytes
        single = leaf.shape[0] == 1 and is_cached
        folds = self._can_fold and not state.centre and (single or self.always_folds(trace))
        # A fold is one grouped convolution per layer only if its number of draws is static.
        sizes = (draws if folds else None, 1 if folds and single else trace.batch_size)
        # A gradient in Python is no part of a trace's identity, and does not survive hoisting.
        is_plain = not (tf.is_tensor(leaf) and trace.has_own_gradients)
        how = own_inputs, is_plain
        return self.program.compiled(
            (tuple(self.table), bool(state.centre), how, sizes),
            partial(self._folded, own_inputs) if folds else partial(self._looped, how),
            example,
            sizes if own_inputs else sizes[1:],
            lambda: [state, tracing.specs_of(chunk, sizes[:1])],
            trace.identity if is_plain else None,
        )(x, state, chunk)
