"""One trace of a draw, which keeps what the Python code computed at that moment.

Code can read anything: a global, a property, a file. So nothing here asks what it depends on. To
learn whether it still computes the same, it is traced again, and the two graphs are compared.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from bayesconv.engine import computation, fusion
from bayesconv.ops import execution
from bayesconv.utils.cache import TRACING
from bayesconv.utils.context import outside_traces, setting
from bayesconv.utils.types import Tensors
from bayesconv.weights.current_pass import Pass

T = TypeVar("T")
SEED = tf.TensorSpec([2], tf.int64)


class Values(NamedTuple):
    """What a draw reads: its weights, the other variables, and a seed for any other randomness."""

    weights: list[tf.Tensor]
    ordinary: list[tf.Tensor]
    seed: tf.Tensor


class Result(NamedTuple):
    """A draw's outputs, the mask of each or None, and the states that stateful layers leave."""

    outputs: Tensors
    masks: Tensors
    states: dict[int, tf.Tensor]


Draw = Callable[[Tensors, Values], tuple[Result, Pass]]


def attempt(make: Callable[[], T]) -> T | None:
    """`make()`; or None if the code that it traces cannot work with those shapes."""
    try:
        return make()
    except (TypeError, ValueError, LookupError, AssertionError, NotImplementedError):
        return None


def _tensors(tree: Any) -> list[tf.Tensor]:
    return [leaf for leaf in keras.tree.flatten(tree) if leaf is not None]


class Recording:
    """The graph of `draw` on tensors of the specs `x` and `specs`.

    Attributes:
        values: The graph's own tensors for `specs`.
        result: The tensors that the graph returns.
        current: The pass that was traced.
    """

    def __init__(self, draw: Draw, specs: Values, x: Tensors, source: Draw | None = None) -> None:
        self._draw, self.x, self._specs, self.is_replayed = draw, x, specs, source is not None

        def run(x: Tensors, values: Values) -> list[tf.Tensor]:
            self.values, (self.result, self.current) = values, (source or draw)(x, values)
            return _tensors(self.result)

        with TRACING, setting(fusion.exporting, False):
            self._traced = execution.current().traced(run).get_concrete_function(x, specs)
        self.graph, self.variables = self._traced.graph, self._traced.variables
        whole = self.graph.as_graph_def()
        self.nodes = [*whole.node, *(n for each in whole.library.function for n in each.node_def)]
        self.digest = computation.digest(whole)
        # Variables that the network reads but does not own, unless they are state that it moves.
        moves = any(node.op.startswith(("Assign", "ResourceScatter", "Rng")) for node in self.nodes)
        read = (v for v in self.variables if not isinstance(v, tf.distribute.DistributedValues))
        with tf.init_scope():
            self._held = {} if moves else {v.handle.ref(): v.read_value() for v in read}

    @cached_property
    def identity(self) -> Hashable:
        """Equal for recordings that compute the same."""
        captured = (tensor.ref() for tensor in self._traced.captured_inputs)
        held = {ref: value.numpy().tobytes() for ref, value in self._held.items()}
        layout = repr(keras.tree.map_structure(lambda leaf: leaf is None, self.result))
        return self.digest, layout, *(held.get(ref, ref) for ref in captured)

    @cached_property
    def _stand_ins(self) -> dict[Any, tf.Variable]:
        return outside_traces(lambda: {k: tf.Variable(v, False) for k, v in self._held.items()})

    def _is_current(self) -> bool:
        again = attempt(lambda: Recording(self._draw, self._specs, self.x))
        return again is not None and again.identity == self.identity

    def _replay(self, x: Tensors, values: Values) -> tuple[Result, Pass]:
        """Adds the recorded ops to the graph in progress."""
        specs, leaves = keras.tree.flatten(self.x), keras.tree.flatten(x)
        fitting = (s.shape.is_compatible_with(a.shape) for s, a in zip(specs, leaves, strict=True))
        if len(specs) != len(leaves) or not all(fitting):
            raise ValueError(
                f"`x` must have the shape {[tuple(spec.shape) for spec in specs]}, since the "
                "network's own code has changed and was recorded for that shape alone: make the "
                f"predictor anew. Received: shape {[tuple(a.shape) for a in leaves]}"
            )
        given = [tf.cast(a, spec.dtype) for spec, a in zip(specs, leaves, strict=True)]
        given += keras.tree.flatten(values)
        for tensor in self._traced.captured_inputs:
            if (variable := self._stand_ins.get(tensor.ref())) is not None:
                variable.read_value()  # Only then does the graph list it, as an export needs.
            given.append(tensor if variable is None else variable.handle)
        pairs = zip(self._traced.inputs, given, strict=True)
        fed = {place.name: tf.identity(tensor) for place, tensor in pairs}
        names = [tensor.name for tensor in _tensors(self.result)]
        made = iter(tf.graph_util.import_graph_def(self.graph.as_graph_def(), fed, names))
        result = keras.tree.map_structure(lambda t: t if t is None else next(made), self.result)
        return result, self.current

    def at(self, x: Tensors) -> "Recording":
        """The same computation on inputs of other specs."""
        return Recording(self._draw, self._specs, x, None if self._is_current() else self._replay)

    def __call__(self, x: Tensors, values: Values) -> Result:
        """The recorded computation, in a graph. Unchanged code runs itself, for its fast paths."""
        return (self._replay if self._held or not self._is_current() else self._draw)(x, values)[0]
