"""Lets Keras's `fit` and `evaluate` run under `MultiWorkerMirroredStrategy`.

Keras makes two reductions that this strategy refuses: of a whole batch, to learn its shapes, and of
each step's logs, along an axis that they lack. Neither is needed.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.utils.types import Strategy


class _Workers:
    """The strategy, under a class for which Keras leaves a step's logs on their own worker.

    An epoch's logs come from the metrics' variables, and so cover all the workers.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """The strategy's own, except that one replica's part stands for a batch."""
        if keras.tree.is_nested(value):
            return self._strategy.experimental_local_results(value)[0]
        return self._strategy.reduce(reduce_op, value, axis)


def for_keras(strategy: Strategy) -> Strategy:
    """`strategy`, in a form that Keras's loops can use."""
    has_workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return _Workers(strategy) if has_workers else strategy


def mean(strategy: Strategy, values: Any) -> np.ndarray:
    """The mean of the workers' own `values`, so that all go on alike."""
    values = np.asarray(values, "float64")
    if not isinstance(strategy, _Workers):
        return values
    return strategy.reduce("MEAN", strategy.run(lambda: tf.constant(values)), None).numpy()
