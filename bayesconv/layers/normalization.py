"""Batch normalisation that keeps draws apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import RandomLayer, arguments, fold, option_names, refuse_options, unfold
from bayesconv.ops.axes import Size, product, shape_of
from bayesconv.utils import checks, config
from bayesconv.utils.types import Constraint, Initializer, Params, Regularizer
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.posteriors import Point

STATISTICS = ("moving_mean", "moving_variance")
# A mean and a variance, each `[draws, channels]`.
Statistics = tuple[tf.Tensor, tf.Tensor]
# The least `epsilon` that the fused kernel honours on a GPU.
_FUSED_EPSILON = 1e-5


@config.register
class BatchNormalization(RandomLayer):
    """`keras.layers.BatchNormalization` with statistics of its own for each draw or member.

    `gamma`, `beta`, `moving_mean` and `moving_variance` are entries of the weights dict. They are
    points, and add no KL.

    Args:
        axis: That of the channels.
        momentum: The share of the moving statistics that a step keeps.
        epsilon: Is added to the variance.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.
        beta_initializer: Starts `beta`.
        gamma_initializer: Starts `gamma`.
        moving_mean_initializer: Starts the moving mean.
        moving_variance_initializer: Starts the moving variance.
        beta_regularizer: A penalty on `beta`.
        gamma_regularizer: A penalty on `gamma`.
        beta_constraint: Limits `beta` after each step.
        gamma_constraint: Limits `gamma` after each step.
        **kwargs: `members`, the size of an ensemble; and Keras's own, such as `name`.

    Raises:
        ValueError: For Keras's `renorm` or `synchronized`.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.BatchNormalization(members=5)
        >>> layer.build((None, 10, 3))
        >>> layer.draw_weights(5)["moving_mean"].shape
        TensorShape([5, 3])
    """

    option_names = (*option_names("gamma", "beta"), *(f"{name}_initializer" for name in STATISTICS))
    setting_names = ("axis", "momentum", "epsilon", "center", "scale")

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Initializer = "zeros",
        gamma_initializer: Initializer = "ones",
        moving_mean_initializer: Initializer = "zeros",
        moving_variance_initializer: Initializer = "ones",
        beta_regularizer: Regularizer = None,
        gamma_regularizer: Regularizer = None,
        beta_constraint: Constraint = None,
        gamma_constraint: Constraint = None,
        **kwargs: Any,
    ) -> None:
        refuse_options(kwargs, "renorm", "renorm_clipping", "synchronized")
        kwargs.pop("renorm_momentum", None)
        super().__init__(**arguments(locals(), *self.setting_names))
        if not checks.is_integer(axis) or axis == 0:
            raise checks.refuse("axis", "be an integer, and not the batch axis", axis)
        self.axis, self.center, self.scale = axis, center, scale
        self.momentum = checks.positive(momentum, "momentum", or_zero=True)
        self.epsilon = checks.positive(epsilon, "epsilon", or_zero=True)
        self.supports_masking = True

    def build(self, input_shape: Sequence[int | None]) -> None:
        depth = input_shape[self.axis]
        if depth is None:
            raise checks.refuse("input_shape", "have a known number of channels", input_shape)
        self.input_spec = keras.layers.InputSpec(ndim=len(input_shape), axes={self.axis: depth})
        for name in weight_names(self):
            self.add_random_weight(name, [depth], Point(), None, trainable=name not in STATISTICS)

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        # A frozen layer runs as it does at inference, though its network is in training.
        is_held = training and not self.trainable
        return self.run_in_pass(inputs, None if is_held else training, mask=mask)

    def _run_interleaved(self, x: tf.Tensor, current: Pass, training: bool) -> tf.Tensor:
        if training:
            raise ValueError(
                f"Layer '{self.name}' has members={self.members}, whose statistics can be trained "
                "only through `bayesconv.BayesianModel`."
            )
        return super()._run_interleaved(x, current, training)

    def run(self, x: tf.Tensor, current: Pass, training: bool, **kwargs: Any) -> tf.Tensor:
        weights, mask = self.weights_in(current), kwargs.get("mask")
        if not training and current.draws is None and self.axis == -1:
            factor, offset = as_affine(weights, self.epsilon)
            y = tf.cast(x, factor.dtype) * factor + offset
        elif training and current.draws is None and mask is None and self._can_fuse(x):
            y, statistics = self._fused(x, weights)
        else:
            count = 1 if current.draws is None else current.draws
            y, statistics = self._per_draw(x, weights, count, training, mask)
        if training:
            self._move_statistics(current, statistics, x)
        return tf.cast(y, self.compute_dtype)

    def _abreast(self, x: tf.Tensor, current: Pass, training: bool) -> tf.Tensor:
        """The layer on `[n, ..., draws, channels]`."""
        weights = self.weights_in(current)
        y = tf.cast(x, weights["moving_mean"].dtype)
        if training and self.trainable:
            statistics = tf.nn.moments(y, list(range(x.shape.rank - 2)))
            self._move_statistics(current, statistics, x)
            weights |= zip(STATISTICS, statistics, strict=True)
        mean, variance, beta, gamma = map(weights.get, (*STATISTICS, "beta", "gamma"))
        y = tf.nn.batch_normalization(y, mean, variance, beta, gamma, self.epsilon)
        return tf.cast(y, self.compute_dtype)

    def _can_fuse(self, x: tf.Tensor) -> bool:
        last = self.axis in (-1, x.shape.rank - 1)
        return last and x.dtype in (tf.float32, tf.bfloat16) and self.epsilon > _FUSED_EPSILON

    def _fused(self, x: tf.Tensor, weights: Params) -> tuple[tf.Tensor, Statistics]:
        """One draw in training, through a kernel that is several times faster than its steps."""
        shape, depth, empty = shape_of(x), x.shape[-1], tf.constant([])
        y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=x if len(shape) == 4 else tf.reshape(x, [shape[0], 1, product(shape[1:-1]), depth]),
            scale=weights["gamma"] if self.scale else tf.ones(depth),
            offset=weights["beta"] if self.center else tf.zeros(depth),
            mean=empty,
            variance=empty,
            epsilon=self.epsilon,
        )
        # The kernel reports the unbiased variance, and Keras keeps the biased one.
        variance *= 1 - depth / tf.cast(tf.size(x, tf.int64), tf.float32)
        statistics = tf.expand_dims(mean, 0), tf.expand_dims(variance, 0)
        return y if len(shape) == 4 else tf.reshape(y, shape), statistics

    def _per_draw(
        self, x: tf.Tensor, weights: Params, draws: Size, training: bool, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, Statistics]:
        channel = self.axis % x.shape.rank + 1
        axes = [axis for axis in range(1, x.shape.rank + 1) if axis != channel]
        shape = [draws, *[1] * x.shape.rank]
        shape[channel] = x.shape[self.axis]
        values = {name: tf.reshape(value, shape) for name, value in weights.items()}
        mean, variance = (values[name] for name in STATISTICS)
        y = unfold(tf.cast(x, mean.dtype), draws)
        if training and mask is None:
            mean, variance = tf.nn.moments(y, axes, keepdims=True)
        elif training:
            mask = tf.expand_dims(unfold(tf.cast(mask, y.dtype), draws), channel)
            mean, variance = tf.nn.weighted_moments(y, axes, mask, keepdims=True)
        beta, gamma = values.get("beta"), values.get("gamma")
        y = tf.nn.batch_normalization(y, mean, variance, beta, gamma, self.epsilon)
        return fold(y), (tf.squeeze(mean, axes), tf.squeeze(variance, axes))

    def _move_statistics(self, current: Pass, statistics: Statistics, x: tf.Tensor) -> None:
        """Takes in those of the batch `x`. A replica's may be empty, and changes nothing."""
        is_known = x.shape.is_fully_defined()
        has_examples = x.shape.num_elements() > 0 if is_known else tf.size(x) > 0
        for name, batch in zip(STATISTICS, statistics, strict=True):
            weight = self.random_weights[name]
            if current.updates:
                stored = weight.variables["mean"]
                batch = tf.where(has_examples, tf.reshape(batch, [-1, *stored.shape]), stored)
                weight.store(self.momentum * stored + (1 - self.momentum) * batch)
            else:
                before = current.written.get(weight, current.weights[weight])
                batch = tf.where(has_examples, tf.reshape(batch, shape_of(before)), before)
                current.written[weight] = self.momentum * before + (1 - self.momentum) * batch
                current.writes[weight] += 1

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


def weight_names(layer: keras.Layer) -> list[str]:
    """The names of the weights of a batch normalisation, ours or Keras's."""
    return ["gamma"] * layer.scale + ["beta"] * layer.center + list(STATISTICS)


def as_affine(weights: Mapping[str, Any], epsilon: float) -> tuple[Any, Any]:
    """The factor and the offset that a batch normalisation with these weights is at inference."""
    factor = weights.get("gamma", 1) * (weights["moving_variance"] + epsilon) ** -0.5
    return factor, weights.get("beta", 0) - weights["moving_mean"] * factor
