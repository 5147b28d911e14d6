"""One draw of a network as a function of tensors, recorded for each shape of its inputs."""

from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf

from bayesconv.engine import passes, tracing
from bayesconv.engine.recording import SEED, Recording, Result, Values, attempt
from bayesconv.layers import masks
from bayesconv.network import stateful, structure
from bayesconv.network.table import first_means
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.random_weight import Table

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class Recorder:
    """Records `callee`, which runs `net` or is `net`, under one draw of the weights in `table`."""

    def __init__(self, net: Network, table: Table, callee: passes.Callee, leading: int = 1) -> None:
        self._net, self.table, self._callee, self._leading = net, table, callee, leading
        drawn = {id(v) for w in table.values() for v in (*w.own_variables(), w.target)}
        self._states = stateful.states(net)
        # The variables that a call reads, and that are not drawn.
        self.ordinary = [v for v in (*net.weights, *self._states) if id(v) not in drawn]
        weights = [tf.TensorSpec(w.spec.shape, w.spec.dtype) for w in table.values()]
        specs = Values(weights, tracing.specs_of(self.ordinary, (), 0), SEED)
        self._afresh = partial(Recording, self._draw, specs)
        # Once frozen, the recording from which the recordings for other shapes are made.
        self._frozen: Recording | None = None
        self._is_frozen = False
        # Whether its owner vouches that the code cannot change, and so needs no recording to run.
        self.is_constant = False
        self._recordings, self._traces = TraceCache(), TraceCache()

    def _draw(self, x: Tensors, values: Values) -> tuple[Result, Pass]:
        weights = dict(zip(self.table.values(), values.weights, strict=True))
        current = Pass(weights, needs_gradients=False, calls=[], outputs=[], reads=[])
        ordinary = zip(self.ordinary, values.ordinary, strict=True)
        y = passes.one_draw(self._callee, x, current, ordinary, values.seed)
        moved = enumerate(map(id, self.ordinary if self._states else []))
        states = {index: current.assigned[key] for index, key in moved if key in current.assigned}
        return Result(y, masks.read(y), states), current

    def _record(self, x: Arrays, batch_size: int | None) -> Recording:
        specs = tracing.specs_of(x, [batch_size])
        try:
            made = self._frozen.at(specs) if self._frozen else self._afresh(specs)
        except ValueError as error:
            if (plainer := structure.misfit(self._net, x)) is None:
                raise
            raise plainer from error
        if self._is_frozen:
            self._frozen = self._frozen or made
        return made

    def _of_any_batch(self, x: Arrays) -> Recording | None:
        record = partial(self._record, x, self._states[0].shape[0] if self._states else None)
        return self._recordings.get(tracing.signature(x), lambda: attempt(record))

    def freeze(self, like: Tensors | None) -> None:
        """Keeps the network as it is now, for all the shapes that it allows, such as `like`."""
        if not self._is_frozen:
            tried = _most_general_first(self._net, like)
            general = next(filter(None, map(self._of_any_batch, tried)), None)
            # Code that needs a static batch size is recorded for 2 examples, to notice a change.
            self._frozen = general or (
                attempt(lambda: self._record(tried[-1], 2)) if tried else None
            )
            self._is_frozen = True

    def at(self, x: Arrays) -> Recording:
        """The recording for inputs like `x`; for their batch size too, if the code needs one."""
        if recording := self._of_any_batch(x):
            return recording
        size = keras.tree.flatten(x)[0].shape[0]
        return self._recordings.get((tracing.signature(x), size), lambda: self._record(x, size))

    def trace(self, x: Arrays) -> tracing.Trace:
        """What the recording for `x` tells of the network."""
        recording = self.at(x)
        return self._traces.get(recording, lambda: self._facts(recording))

    def _facts(self, recording: Recording) -> tracing.Trace:
        # A `tf.function` ignores a draw if it holds the variable, or reads the draw only once.
        stored, unread = set(map(id, recording.variables)), set()
        if any(node.op in _CALLS for node in recording.nodes) and not recording.is_replayed:
            again = attempt(lambda: self._afresh(recording.x))
            unread = recording.current.used - (again.current.used if again else set())
        unread |= {weight for weight in self.table.values() if id(weight.home.value) in stored}
        if ignored := [key for key, weight in self.table.items() if weight in unread]:
            raise ValueError(
                "`network` must not use a random weight inside a `tf.function` of its own, whose "
                "trace would ignore later draws: remove the decorator, or make the function a "
                f"method of a layer. Received: a network that does so with {ignored}"
            )
        return tracing.Trace(recording, self._net, self._leading)

    def __call__(self, x: Tensors, values: Values) -> Result:
        """One draw, as it was recorded."""
        is_direct = self.is_constant or tf.executing_eagerly()
        return self._draw(x, values)[0] if is_direct else self.at(x)(x, values)

    def at_means(self) -> Callable[[Tensors], Tensors]:
        """The outputs as a function of the inputs, under the present variables and means."""
        ordinary = list(map(tf.convert_to_tensor, self.ordinary))
        values = Values(list(first_means(self.table).values()), ordinary, tf.zeros(2, tf.int64))
        return lambda x: self(x, values).outputs


def _most_general_first(net: Network, like: Tensors | None) -> list[Tensors]:
    """Specs that `net` may take. A subclass does not say which sizes it leaves open."""
    if structure.is_graph(structure.innermost(net)):
        return [structure.input_specs(net)]
    if (like := structure.input_specs(net) if like is None else like) is None:
        return []

    def opened(channels: int, a: tf.TensorSpec) -> tf.TensorSpec:
        shape = [None] * len(a.shape)
        shape[channels % len(shape)] = a.shape[channels % len(shape)]
        return tf.TensorSpec(shape, a.dtype)

    return [*(keras.tree.map_structure(partial(opened, axis), like) for axis in (-1, 1)), like]
