"""Batch normalisation that keeps draws apart."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv import checks, config
from bayesconv.context import Pass
from bayesconv.layers.base import RandomLayer, arguments, fold, option_names, refuse_options, unfold
from bayesconv.posteriors import Point

STATISTICS = ("moving_mean", "moving_variance")


@config.register
class BatchNormalization(RandomLayer):
    """`keras.layers.BatchNormalization` with statistics of its own for each draw or member.

    `gamma`, `beta`, `moving_mean` and `moving_variance` are entries of the weights dict. They are
    points, and add no KL.
    """

    option_names = (*option_names("gamma", "beta"), *(f"{name}_initializer" for name in STATISTICS))

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse_options(kwargs, "renorm", "renorm_clipping", "synchronized")
        kwargs.pop("renorm_momentum", None)
        super().__init__(**arguments(locals(), "axis", "momentum", "epsilon", "center", "scale"))
        if not checks.is_integer(axis) or axis == 0:
            raise checks.refuse("axis", "be an integer, and not the batch axis", axis)
        self.axis, self.center, self.scale = axis, center, scale
        self.momentum = checks.positive(momentum, "momentum", or_zero=True)
        self.epsilon = checks.positive(epsilon, "epsilon", or_zero=True)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Any]) -> None:
        depth = input_shape[self.axis]
        self.input_spec = keras.layers.InputSpec(ndim=len(input_shape), axes={self.axis: depth})
        for name in ["gamma"] * self.scale + ["beta"] * self.center + list(STATISTICS):
            self.add_random_weight(name, [depth], Point(), None, trainable=name not in STATISTICS)

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        return self.run_in_pass(inputs, bool(training) and self.trainable, mask=mask)

    def _run_interleaved(self, x: tf.Tensor, current: Pass, training: bool) -> tf.Tensor:
        if training:
            raise ValueError(
                f"Layer '{self.name}' has members={self.members}, whose statistics can be trained "
                "only through `bayesconv.BayesianModel`."
            )
        return super()._run_interleaved(x, current, training)

    def run(self, x: tf.Tensor, current: Pass, training: bool, **kwargs: Any) -> tf.Tensor:
        draws, weights = current.draws, current.weights[self]
        channel = self.axis % x.shape.rank + 1
        axes = [axis for axis in range(1, x.shape.rank + 1) if axis != channel]
        count = 1 if draws is None else draws
        shape = [
            count,
            *(x.shape[self.axis] if a == channel else 1 for a in range(1, len(axes) + 2)),
        ]
        values = {name: tf.reshape(value, shape) for name, value in weights.items()}
        mean, variance = (values[name] for name in STATISTICS)
        y = unfold(tf.cast(x, mean.dtype), count)
        if training:
            mask = kwargs.get("mask")
            if mask is None:
                mean, variance = tf.nn.moments(y, axes, keepdims=True)
            else:
                mask = tf.expand_dims(unfold(tf.cast(mask, y.dtype), count), channel)
                mean, variance = tf.nn.weighted_moments(y, axes, mask, keepdims=True)
            current.statistics[self] = tf.squeeze(mean, axes), tf.squeeze(variance, axes)
            if current.updates:
                self._update(current.statistics[self])
        beta, gamma = values.get("beta"), values.get("gamma")
        y = tf.nn.batch_normalization(y, mean, variance, beta, gamma, self.epsilon)
        return tf.cast(fold(y), self.compute_dtype)

    def _update(self, statistics: tuple[tf.Tensor, tf.Tensor]) -> None:
        for name, per_draw in zip(STATISTICS, statistics, strict=True):
            variable = self.random_weights[name].variables["mean"]
            batch = tf.reduce_mean(tf.reshape(per_draw, [-1, *variable.shape]), 0)
            variable.assign(self.momentum * variable + (1 - self.momentum) * batch)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("axis", "momentum", "epsilon", "center", "scale")
        return super().get_config() | {name: getattr(self, name) for name in names}
