"""Factors that fit a weight's default sizes to the scale of the data."""

from functools import partial

import numpy as np
import tensorflow as tf

from bayesconv.interop.copying import SharedWithVariables
from bayesconv.utils.context import outside_traces


class Units(SharedWithVariables):
    """The factors on a relative prior's scale and on the posterior's bound, both 1 at first.

    They are in a variable, so that compiled steps follow them. Keras does not track it: a layer
    saves it only once it has changed, so that the same call always makes the same weights.
    """

    def __init__(self) -> None:
        make = partial(tf.Variable, [1.0, 1.0], trainable=False)
        # A `tf.function` that builds a layer would be traced twice if it saw a variable made.
        self._both = make() if tf.executing_eagerly() else outside_traces(make)

    def of_prior(self, dtype: str) -> tf.Tensor:
        return tf.cast(tf.unstack(self._both)[0], dtype)

    def of_bound(self, dtype: str) -> tf.Tensor:
        return tf.cast(tf.unstack(self._both)[1], dtype)

    def read(self) -> np.ndarray:
        """The factor on the prior's scale, and the factor on the bound."""
        return self._both.numpy()

    def set(self, prior: float | None = None, bound: float | None = None) -> None:
        """Changes the factors that are given."""
        pairs = zip((prior, bound), self.read(), strict=True)
        self._both.assign([float(old if new is None else new) for new, old in pairs])
