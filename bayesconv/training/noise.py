"""Keeps a learned noise scale at the size of the network's errors, inside the training step.

A gradient would move the scale's logarithm by the learning rate, and lag far behind the network.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from bayesconv.interop import decay
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.base import Observed
from bayesconv.training import guard

# The share of each batch in the running mean of the squared errors.
_RATE = 0.1
# Once the errors are under this share of the targets' deviation, the gradients stop growing.
_DAMPING = 0.15
# First errors of so many times that deviation are far off.
_FAR_OFF = 2


class NoiseTracker:
    """Serves those of a model's likelihoods that learn a scale."""

    def __init__(self, likelihoods: list[Likelihood]) -> None:
        self._likelihoods: list[Any] = likelihoods
        with tf.init_scope():
            # A variance, and the gradients' factor from there upwards. Keras does not save them.
            self._damping = tf.Variable([1e-30, 1.0], trainable=False)

    def variance(self) -> tf.Tensor | None:
        """The squared scale of a model's only output; of several channels, the geometric mean."""
        likelihood, *others = self._likelihoods
        if others or not likelihood.learns_scale:
            return None
        return tf.exp(2 * tf.reduce_mean(tf.math.log(likelihood.scale)))

    def set_damping(self, deviation: float, first_errors: float) -> None:
        """Gives the gradients the size that those of the squared error have at the start."""
        is_far_off = first_errors > _FAR_OFF * deviation
        scales = [first_errors] * 2 if is_far_off else [_DAMPING * deviation, deviation]
        self._damping.assign(tf.square(tf.constant(scales, tf.float32)))

    def damped(self, gradients: list[Any], variables: list[keras.Variable]) -> list[Any]:
        """The gradients for the optimiser, with zeros for the noise scales.

        The means' gradients grow as the scale falls, faster than Adam allows for, and its steps
        would be too long. So from some variance downwards they are those of the squared error.
        """
        scales = {id(one.log_scale) for one in self._likelihoods if one.learns_scale}
        if (variance := self.variance()) is not None:
            factor = self._damping[1] * tf.minimum(variance / self._damping[0], 1)

        def changed(gradient: Any, variable: keras.Variable) -> Any:
            if id(variable) in scales:
                return tf.zeros(variable.shape, variable.dtype)
            if variance is None or gradient is None or decay.is_spared(variable):
                return gradient
            return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)

        return list(map(changed, gradients, variables))

    @contextlib.contextmanager
    def following(
        self, params: list[tf.Tensor], observed: list[Observed], good: tf.Tensor
    ) -> Iterator[None]:
        """If the step is `good`, moves the scales after the block, in which the optimiser runs."""
        each = zip(self._likelihoods, params, observed, strict=True)
        updates = [(one, _next_scale(one, p, seen)) for one, p, seen in each if one.learns_scale]
        before = guard.read([likelihood.log_scale for likelihood, _ in updates])
        yield
        for likelihood, scale in updates:
            likelihood.set_scale(scale)
        guard.restore_unless(good, before)


def _next_scale(likelihood: Any, params: tf.Tensor, observed: Observed) -> tf.Tensor:
    sums = tf.cast(likelihood.squared_errors(params, observed), tf.float32)
    if tf.distribute.has_strategy():
        sums = tf.distribute.get_replica_context().all_reduce("SUM", sums)
    (total, weight), old = tf.unstack(sums), likelihood.scale
    rate = tf.where(old == 1, 1.0, _RATE)  # A scale of just 1 has never been set.
    return tf.where(weight > 0, tf.sqrt((1 - rate) * old**2 + rate * total / weight), old)
