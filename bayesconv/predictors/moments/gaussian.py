"""The moments of functions of Gaussian variables."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bayesconv.engine import fusion
from bayesconv.weights.spec import Moments

# Keeps a ratio finite at zero variance.
_TINY = 1e-30
# Beyond so many deviations from its kink, a rectifier is linear to float32's precision.
_REACH = 5.5
# Exact for polynomials up to degree 17. They miss a kink by some hundredths of the deviation.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)


def _erf(x: tf.Tensor) -> tf.Tensor:
    """TFLite has none, so an export takes formula 7.1.26 of Abramowitz and Stegun."""
    if not fusion.exporting.get():
        return tf.math.erf(x)
    t, terms = 1 / (1 + 0.3275911 * tf.abs(x)), 0.0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        terms = (terms + coefficient) * t
    return tf.sign(x) * (1 - terms * tf.exp(-tf.square(x)))


def rectified(x: Moments, slope: float | tf.Tensor = 0.0) -> Moments:
    """The moments of a leaky ReLU: `x` above zero and `slope * x` below.

    For a deviation `s` and `z = mean / s`, a ReLU has the mean `s a`, where `a = z Φ(z) + φ(z)`,
    and the mean square `s² (Φ(z) + z a)` (Frey and Hinton 1999). So its variance is
    `s² (Φ(z) + a (z - a))`, a form that loses no digits to a large mean.
    """
    mean, variance = x
    # In units of √2 s, which spares some passes over the tensor.
    unit = tf.sqrt(2 * variance + _TINY)
    u = tf.clip_by_value(mean / unit, -_REACH / math.sqrt(2), _REACH / math.sqrt(2))
    above = 0.5 * _erf(u) + 0.5
    a = u * above + tf.exp(math.log(0.5 / math.sqrt(math.pi)) - tf.square(u))
    share = tf.nn.relu(above + 2 * a * (u - a))
    positive = tf.maximum(unit * a, mean)
    if isinstance(slope, float) and slope == 0:
        return Moments(positive, variance * share)
    # It is slope x + (1 - slope) ReLU(x), and the covariance of those two is s² Φ(z).
    share = slope**2 + 2 * slope * (1 - slope) * above + (1 - slope) ** 2 * share
    return Moments(slope * mean + (1 - slope) * positive, variance * tf.nn.relu(share))


def by_quadrature(function: Callable[[tf.Tensor], tf.Tensor], x: Moments) -> Moments:
    """The moments of any elementwise function, by Gauss-Hermite quadrature."""
    deviation, weights = tf.sqrt(x.variance), (_WEIGHTS / _WEIGHTS.sum()).tolist()
    centre = function(x.mean)
    # Taken about the centre, so that a large value does not drown a small variance.
    terms = [
        (weight, function(x.mean + node * deviation) - centre)
        for node, weight in zip(_NODES.tolist(), weights, strict=True)
        if node
    ]
    shift = tf.add_n([weight * change for weight, change in terms])
    square = tf.add_n([weight * tf.square(change) for weight, change in terms])
    return Moments(centre + shift, tf.nn.relu(square - tf.square(shift)))


def product(a: Moments, b: Moments) -> Moments:
    """The moments of a product of independent factors."""
    terms = []
    if a.variance is not None:
        terms.append(a.variance * (tf.square(b.mean) + (0 if b.variance is None else b.variance)))
    if b.variance is not None:
        terms.append(b.variance * tf.square(a.mean))
    return Moments(a.mean * b.mean, sum(terms[1:], terms[0]) if terms else None)
