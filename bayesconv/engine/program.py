"""A network as it is at one moment, and the graphs that are compiled from it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bayesconv.engine import fusion, passes, tracing
from bayesconv.engine.overrides import Overrides
from bayesconv.engine.recomputation import RECOMPUTED
from bayesconv.engine.recorder import Recorder
from bayesconv.engine.shortcuts import safety, splitting
from bayesconv.interop.copying import Copier, Shared
from bayesconv.interop.fingerprint import Fingerprint
from bayesconv.network import graph, stateful, structure, table
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.cache import TRACING, TraceCache
from bayesconv.utils.context import setting
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Call, Pass, current_pass
from bayesconv.weights.random_weight import RandomWeight, Table

T = TypeVar("T")

# The graphs of each user's network, under the identities of the traces that they were made from.
_COMPILED = weakref.WeakKeyDictionary[Network, TraceCache]()


class Program(Shared):
    """A private copy of a built network's layers, which no later change reaches, and its traces.

    The copy shares the original's variables. Each program traces the network afresh, and takes over
    the graphs of an earlier one only where the two traces are identical.

    Args:
        original: The network.
        dropout: The places of the layers whose dropout stays on.
        is_brief: The program serves one call of `apply`, so a safe network needs no copy and no
            trace. On a small CNN that call then takes 10 ms in place of 38.

    Attributes:
        net: The copy.
        owners: The copy's layers that hold random weights.
        own: The table of the owners' weights.
        states: The variables in which stateful layers carry their states.
        variables: The network's weights, and then the `states`.
        like: The specs of inputs that the network has been seen to take, or None.
        lasts: False if the program serves one prediction alone, and so needs no `freeze`.
    """

    def __init__(
        self, original: Network, dropout: frozenset[str] = frozenset(), *, is_brief: bool = False
    ) -> None:
        self._original, self.dropout, self.lasts = original, dropout, True
        self.like: Tensors | None = None
        self._recorders, self._own_graphs = dict[tuple[str, ...], Recorder](), TraceCache()
        with TRACING, setting(current_pass, None):
            self._graphs = _COMPILED.setdefault(original, TraceCache())
            self.net, self._safe = original, safety.read(original) if is_brief else None
            if not (self._safe and self._safe.needs_no_trace):
                self.net = Copier(share_variables=True)(original)
                self._safe = None if dropout else safety.read(self.net)
                dropping = [x for x, place in structure.walk(self.net).items() if place in dropout]
                self._overrides = Overrides(self.net, dropping)
            self._fingerprint = Fingerprint(original) if self._safe and not is_brief else None
        self.owners = [(place, owner) for place, owner in table.owners(self.net) if owner.built]
        self.own = table.entries(self.owners)
        self.states = stateful.states(self.net)
        self.variables = [*self.net.weights, *self.states]

    def serves(self, net: Network) -> bool:
        """Whether a new program of `net` would equal this one: `net` is safe, and unchanged."""
        then = self._fingerprint
        return net is self._original and then is not None and then == Fingerprint(net)

    @cached_property
    def whole(self) -> dict[str, RandomWeight]:
        """The own table, then an entry for every other floating variable."""
        return self.own | table.ordinary_entries(self.net)

    def table_for(self, keys: Collection[str]) -> Table:
        """The own table, with the entries of any ordinary variables that are among `keys`."""
        if all(key in self.own for key in keys):
            return self.own
        return {key: w for key, w in self.whole.items() if key in self.own or key in keys}

    def can_fold(self, weights: Table, training: bool = False) -> bool:
        """Whether all the draws of `weights` may share one pass. Only our layers take batches."""
        if self._safe is None or any(weight.target is not None for weight in weights.values()):
            return False
        return not training or all(map(safety.trains_per_example, self._safe.steps))

    @cached_property
    def split(self) -> splitting.Split | None:
        """The trunk and the rest of a safe network, if it has a trunk."""
        return self._safe and splitting.split(self._safe.graph)

    @property
    def chained(self) -> splitting.Split | None:
        """The network with its steps joined, for a graph of ours; None where that is not proven."""
        steps = self._safe.steps if self._safe else []
        # Keras collects these penalties only within a call of the whole model.
        is_penalised = any(getattr(step.operation, "activity_regularizer", None) for step in steps)
        gains = execution.may_use_kernel() or execution.current().groups_draws
        return self.split if gains and not (is_penalised or tf.executing_eagerly()) else None

    def recorder(self, weights: Table | None = None) -> Recorder:
        """The recorder of the network under a draw of `weights`; by default of its own table."""
        entries = self.own if weights is None else weights
        if (key := tuple(entries)) not in self._recorders:
            self._recorders[key] = Recorder(self.net, entries, self.net)
        return self._recorders[key]

    def freeze(self, weights: Table) -> None:
        """Keeps what the network's code computes now. A safe network has no code of the user's."""
        if self._safe is None and self.lasts:
            self.recorder(weights).freeze(self.like)

    def trace(self, x: Arrays, weights: Table | None = None) -> tracing.Trace:
        """What a trace tells of the network on inputs like `x`."""
        traced = self.recorder(weights).trace(x)
        if self.like is None:
            self.like = tracing.specs_of(x)
        return traced

    def values(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable with its present value, which no later assignment changes."""
        return [(variable, tf.convert_to_tensor(variable)) for variable in self.variables]

    def batch_size(self, trace: tracing.Trace, room: int, most: int) -> int:
        """How many examples keep the largest activation within `room` bytes."""
        fitting = room // max(trace.activation_bytes, trace.output_bytes)
        return self.states[0].shape[0] if self.states else min(max(fitting, 1), most)

    def compiled(
        self,
        key: Hashable,
        function: Callable[..., T],
        x: Arrays,
        leading: Sequence[int | None],
        others: Callable[[], Sequence[Any]] = tuple,
        identity: Hashable = None,
    ) -> Callable[..., T]:
        """`function(x, *others)` as a graph, which any number of threads may call at once.

        The graph takes inputs like `x`, with `leading` in the place of their first axis, and
        `others()` gives the other specs. `key` names the function within the program. Later
        programs share the graph if `identity` is given: that of a trace which fixes all its ops.
        """

        def make(xla: bool) -> Callable[..., T]:
            traced = here.traced(function, kernel=None, xla=xla)
            specs = tracing.specs_of(x, leading), *others()
            return fusion.locked(traced.get_concrete_function(*specs))

        # Nothing could fall back from a gradient that XLA lacks, and tensors may get one.
        may_compile = self._safe is not None or not tf.is_tensor(keras.tree.flatten(x)[0])
        here = execution.current()
        # XLA fixes the precision when it compiles.
        where = (
            here.device,
            here.compiles and (may_compile, execution.has_tf32(), tf.executing_eagerly()),
        )
        use = (
            tracing.signature(x),
            *leading,
            *where,
            execution.may_use_kernel(),
            fusion.exporting.get(),
        )
        made = partial(here.compiled, make) if may_compile else partial(make, False)
        return (self._graphs if identity else self._own_graphs).get((identity, key, use), made)

    def call(self, function: Callable[..., T], *each: Arrays) -> T:
        """`function(*each)`, where all hold examples, through one graph for each shape."""
        return self.compiled(function, lambda a: function(*a), each, [data.count(each)])(each)

    def inspect(self, function: Callable[[Tensors], T], x: Arrays, batch_size: int) -> T:
        """`function` of symbolic inputs like `x`, to learn from the graph that it makes."""
        results = []
        with TRACING:
            look = execution.current().traced(lambda x: results.append(function(x)))
            look.get_concrete_function(tracing.specs_of(x, [batch_size]))
        return results[0]

    def require_gradients(self, x: Arrays, weights: Table) -> None:
        """Refuses a network whose gradients by these weights would be wrong."""
        if not self.can_fold(weights) and self.trace(x, weights).recomputes:
            raise ValueError(RECOMPUTED)

    def calls(self, x: Tensors, needs_gradients: bool = True) -> tuple[Tensors, list[Call]]:
        """The network's outputs at the means of its weights, and the calls that made them."""
        if needs_gradients:
            self.require_gradients(x, self.own)
        calls: list[Call] = []
        means = passes.by_weight(self.own, table.first_means(self.own))
        current = Pass(means, needs_gradients=needs_gradients, calls=calls)
        return passes.one_draw(self.net, x, current, seed=tf.zeros(2, tf.int64)), calls

    @cached_property
    def _has_flags(self) -> bool:
        """Whether some call has a mode of its own. A trace at inference hides a `False`."""
        if self._safe:
            return self._safe.has_flags
        models = filter(structure.is_graph, structure.walk(self.net))
        return any(step.flags for model in models for step in graph.read(model).steps)

    def live(self, x: Arrays, weights: Table, training: bool) -> Network:
        """The original network, for its `losses`; or the copy, where `Overrides` are needed."""
        if self.net is self._original:
            return self.net
        self.trace(x, weights)
        is_needed = self._overrides.needed or (training and self._has_flags)
        return self.net if is_needed else self._original
