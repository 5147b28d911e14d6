"""Works out what a TFP distribution of a user's likelihood does not offer itself."""

import contextlib
from statistics import NormalDist

import numpy as np
import tensorflow as tf

from bayesconv.utils import lazy
from bayesconv.utils.types import Distribution

# Gauss-Hermite quadrature, for `E[X] = E[quantile(Φ(Z))]` with a standard normal `Z`.
# More points would reach so far into the tails that float32 rounds their probability to 1.
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)


def categories(distribution: Distribution) -> tf.Tensor | None:
    """The probabilities `[..., k]` of a distribution over 0 to `k - 1`; None for any other."""
    if isinstance(distribution, lazy.tfd().Categorical):
        return distribution.probs_parameter()
    return getattr(distribution, "categorical_probs", lambda: None)()


def is_discrete(distribution: Distribution) -> bool:
    with contextlib.suppress(NotImplementedError):
        return distribution.experimental_default_event_space_bijector() is None
    return distribution.dtype.is_integer


def expectation(distribution: Distribution, name: str) -> tf.Tensor:
    """The `"mean"` or `"variance"`: in closed form, as a sum over categories, or by quadrature."""
    with contextlib.suppress(NotImplementedError):
        return getattr(distribution, name)()
    if (weights := categories(distribution)) is not None:
        values = tf.range(weights.shape[-1], dtype=weights.dtype)
    else:
        try:
            quantiles = [distribution.quantile(level) for level in map(NormalDist().cdf, _POINTS)]
        except NotImplementedError:
            rule = f"implement `{name}`, since {type(distribution).__name__} has none"
            raise NotImplementedError(f"The likelihood must {rule}, nor quantiles.") from None
        values = tf.stack(quantiles, -1)
        weights = tf.constant(_WEIGHTS / _WEIGHTS.sum(), values.dtype)
    if name == "variance":
        values = tf.square(values - tf.reduce_sum(weights * values, -1, keepdims=True))
    return tf.reduce_sum(weights * values, -1)
