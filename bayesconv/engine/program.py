"""A network as it is at one moment, with all that has been worked out about it."""

import contextlib
from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bayesconv.engine import tracing
from bayesconv.engine.fingerprint import Fingerprint
from bayesconv.engine.overrides import Overrides
from bayesconv.engine.shortcuts import safety, splitting
from bayesconv.interop.copying import Copier
from bayesconv.network import graph, stateful, structure, table
from bayesconv.utils.cache import TRACING, TraceCache
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.current_pass import current_pass, setting
from bayesconv.weights.random_weight import RandomWeight, Table

T = TypeVar("T")


def _eagerly() -> contextlib.AbstractContextManager[None]:
    """Leaves any trace in progress. `init_scope` alone would also stop a layer's own tapes."""
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()


class _Programs:
    """A network's programs by their dropout. Keras would track and save a plain dict."""

    def __init__(self, net: Network) -> None:
        self.fingerprint = Fingerprint(net)
        self.by_dropout: dict[frozenset[str], Program] = {}


class Program:
    """A private copy of a network's layers, which no later change reaches, and its traces.

    The copy shares the original's variables, so new values need no new program. Any other change
    gives the network a new fingerprint, and `Program.of` then a new program.

    Attributes:
        net: The copy.
        dropout: The places of the layers whose dropout stays on.
        owners: The layers of the copy that hold random weights.
        own: Their table.
        states: The variables in which stateful layers carry their states.
        variables: All the network's variables, those included.
    """

    def __init__(self, original: Network, dropout: frozenset[str], home: _Programs) -> None:
        self._original, self._home, self.dropout = original, home, dropout
        self.net = Copier(share_variables=True)(original)
        self.owners = [(place, owner) for place, owner in table.owners(self.net) if owner.built]
        self.own = table.entries(self.owners)
        self.states = stateful.states(self.net)
        self.variables = [*self.net.weights, *self.states]
        self._safe_steps = self._split = None
        if structure.is_graph(self.net) and "call" not in vars(self.net) and not dropout:
            found = graph.read(self.net)
            self._safe_steps = safety.safe_steps(found.steps)
            self._split = None if self._safe_steps is None else splitting.split(found)
        dropping = [layer for layer, place in structure.walk(self.net).items() if place in dropout]
        self._overrides = Overrides(self.net, dropping)
        self._traces, self._functions = TraceCache(), TraceCache()

    @classmethod
    def of(cls, net: Network, dropout: frozenset[str] = frozenset()) -> "Program":
        """The program of a built network as it is now."""
        with TRACING, _eagerly(), setting(current_pass, None):
            home, now = vars(net).get(structure.PROGRAMS), _Programs(net)
            if home is None or home.fingerprint != now.fingerprint:
                home = vars(net)[structure.PROGRAMS] = now
            if dropout not in home.by_dropout:
                home.by_dropout[dropout] = cls(net, dropout, home)
                home.fingerprint = Fingerprint(net)
            return home.by_dropout[dropout]

    @cached_property
    def whole(self) -> dict[str, RandomWeight]:
        """The own table, then an entry for every other floating variable."""
        return self.own | table.stock_entries(self.net)

    def table_for(self, keys: Collection[str]) -> Table:
        """The own table, with the entries of any stock variables that are among `keys`."""
        if all(key in self.own for key in keys):
            return self.own
        return {key: w for key, w in self.whole.items() if key in self.own or key in keys}

    def undrawn(self, weights: Table) -> list[keras.Variable]:
        """The variables that a call still reads when `weights` are drawn."""
        drawn = {id(v) for w in weights.values() for v in (*w.own_variables(), w.target)}
        return [variable for variable in self.variables if id(variable) not in drawn]

    def can_fold(self, weights: Table, training: bool = False) -> bool:
        """Whether all the draws of `weights` may share one pass. Only our layers take batches."""
        return (
            self._safe_steps is not None
            and all(weight.target is None for weight in weights.values())
            and (not training or all(map(safety.trains_per_example, self._safe_steps)))
        )

    def split(self, weights: Table) -> splitting.Split | None:
        """The trunk and the rest of a network that can be folded, if it has a trunk."""
        return self._split if self.can_fold(weights) else None

    def live(self, x: Arrays, weights: Table) -> Network:
        """What to call outside a snapshot: if it runs right, the original, for its `losses`."""
        self.trace(x, weights)
        return self.net if self._overrides.needed else self._original

    def trace(self, x: Arrays, weights: Table | None = None) -> tracing.Trace:
        """What a trace tells of the network on inputs like `x`; by default under its own table."""
        entries = self.own if weights is None else weights
        key, examples = (tracing.signature(x), tuple(entries)), keras.tree.flatten(x)[0].shape[0]

        def traced(batch_size: int | None) -> tracing.Trace:
            try:
                return tracing.trace(self.net, entries, x, batch_size)
            except ValueError as error:
                if (plainer := structure.misfit(self.net, x)) is None:
                    raise
                raise plainer from error

        def of_any_batch() -> tracing.Trace | None:
            try:
                return traced(self.states[0].shape[0] if self.states else None)
            except Exception as error:
                # Some layers need a number for the batch's size. A real fault will show again.
                if examples is None or isinstance(error, tracing.IgnoredDrawError):
                    raise
                return None

        return self._cached(self._traces, key, of_any_batch) or self._cached(
            self._traces, (*key, examples), lambda: traced(examples)
        )

    def function(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, which traces the copy, kept for as long as it is in use."""
        return self._cached(self._functions, key, make)

    def _cached(self, cache: TraceCache, key: Any, make: Callable[[], T]) -> T:
        def tracked() -> T:
            # A call may change the globals that it reads, which is no change to the network.
            unchanged = self._home.fingerprint == Fingerprint(self._original)
            made = make()
            if unchanged:
                self._home.fingerprint = Fingerprint(self._original)
            return made

        return cache.get(key, tracked)


def built_program(net: Network, x: Arrays) -> Program:
    """The program of `net`, which is first built for inputs like `x` if need be."""
    with TRACING, _eagerly():
        structure.ensure_built(net, x)
    return Program.of(net)
