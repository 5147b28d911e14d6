"""The replicas of a `tf.distribute` strategy, which share the members of one run.

Every worker runs the whole of `fit`, and holds all the members. Only the gradients are shared out.
What depends on a clock, a file or a processor's rounding is taken from the first worker, the
*chief*, so that all take the same turns.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bayesconv.predictors import sharding
from bayesconv.utils import checks, data
from bayesconv.utils.types import Strategy

T = TypeVar("T")


class Team:
    """With no strategy, this process alone."""

    def __init__(self, strategy: Strategy | None = None) -> None:
        self._strategy: Any = strategy if sharding.is_needed(strategy) else None
        if self._strategy is not None and tf.distribute.has_strategy():
            rule = "be passed from outside its `scope()`, since `fit` places its own variables"
            raise checks.refuse("strategy", rule, "a call inside the scope")
        self.is_alone = self._strategy is None
        self.is_chief = self._strategy is None or 0 in sharding.own_replicas(self._strategy)

    def agreed(self, value: T) -> T:
        """The chief's value. Every worker must call this."""
        if self._strategy is None:
            return value
        theirs = sharding.from_each_worker(self._strategy, value if self.is_chief else None)[0]
        return value if self.is_chief else theirs

    def by_chief(self, function: Callable[[], T]) -> T:
        """The result of a function that only the chief runs. Its error is raised on all."""
        if self._strategy is None:
            return function()
        with sharding.failing_together(self._strategy):
            value: Any = function() if self.is_chief else None
        return self.agreed(value)

    def require_same(self, arrays: Any) -> None:
        if self._strategy is not None:
            sharding.require_same(self._strategy, arrays)

    def shared_out(self, traced: Any, own: Any, common: Any) -> Any:
        """`traced(own, common)`, where each replica takes some members: the first axis of `own`.

        The results' first axes are joined. The first members fill up the last share, and so come
        again at the end. Only a graph shares them out: the few other calls are not worth it.
        """
        if (strategy := self._strategy) is None or tf.executing_eagerly():
            return traced(own, common)
        members = keras.tree.flatten(own)[0].shape[0]
        count = math.ceil(members / strategy.num_replicas_in_sync)

        def share(replica: Any) -> Any:
            rows = (replica * count + tf.range(count)) % members
            return data.gather(own, rows)

        # A replica runs in a thread of its own, which is no place to trace.
        concrete = traced.get_concrete_function(share(0), common)

        def on_replica() -> Any:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            return concrete(share(replica), common)

        def joined(parts: Any) -> tf.Tensor:
            shape = (first := strategy.experimental_local_results(parts)[0]).shape
            rows = shape[0] * strategy.num_replicas_in_sync
            if not shape.num_elements():
                return tf.zeros([rows, *shape[1:]], first.dtype)
            return tf.ensure_shape(strategy.gather(parts, axis=0), [rows, *shape[1:]])

        return tf.nest.map_structure(joined, strategy.run(on_replica))
