"""Likelihoods over real numbers and counts."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.likelihoods.base import Likelihood, Observed, parameter
from bayesconv.likelihoods.mixture import Mixture
from bayesconv.likelihoods.poisson_mixture import MOST_RATE, Poissons
from bayesconv.likelihoods.symmetric_mixtures import Gaussians, StudentTs
from bayesconv.ops.axes import shape_of
from bayesconv.utils import checks, config, lazy
from bayesconv.utils.arrays import inverse_softplus
from bayesconv.utils.types import Distribution, TensorLike
from bayesconv.weights.spec import Moments

# Keeps a predicted noise scale from reaching zero, for targets of size 1.
_NOISE_FLOOR = 1e-5


class _LocationScale(Likelihood):
    """Parameters are a location and a scale."""

    has_closed_form = has_location = True
    _mixture = Mixture

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return parameter(params, 0)

    def broaden(self, params: tf.Tensor, factor: float) -> tf.Tensor:
        return params * [1.0, factor]

    def _precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.parameters(outputs)[..., 1] ** -2

    def mixture(self, params: np.ndarray, moments: Moments) -> Mixture:
        is_ours = self.log_prob.__module__ == __name__ and type(self).cdf is Likelihood.cdf
        return (self._mixture if is_ours else Mixture)(self, params, moments)

    def output_units(self, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any]:
        return {"shift": mean.tolist(), "scale": deviation.tolist()}


class _Normal(_LocationScale):
    _mixture = Gaussians

    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().Normal(params[..., 0], params[..., 1])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        loc, scale = tf.unstack(params, 2, -1)
        return -0.5 * tf.square((y - loc) / scale) - tf.math.log(scale * math.sqrt(2 * math.pi))

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(parameter(params, 1))


class OneScale(_LocationScale):
    """The outputs are locations. One scale, fixed or learned, serves them all or each channel."""

    has_one_scale = True

    def __init__(
        self,
        scale: float | Sequence[float] | None = None,
        *,
        outputs: int | None = None,
        gain: float = 5.0,
        draw_factors: ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        """Sets the noise's scale, or how it is learned.

        Args:
            scale: The noise's standard deviation, or a list with one for each output. By default it
                is learned: it follows the network's errors in training.
            outputs: The number of output channels, to learn a scale for each and not one for all.
            gain: A learned scale is `exp(gain * log_scale)`. A weights file must be loaded under
                the gain that wrote it.
            draw_factors: For each draw in turn, a factor on `scale`. The samplers set them.
            **kwargs: `axis=1` for channels first, and the `ignore_label` of missing targets.
        """
        super().__init__(**kwargs)
        self.draw_factors = None if draw_factors is None else np.array(draw_factors, float)
        self.gain = checks.positive(gain, "gain")
        self.outputs = checks.optional_integer(outputs, "outputs")
        self.fixed_scale: Any = None
        if scale is None:
            self.log_scale = self.add_weight(
                shape=() if outputs is None else (outputs,),
                initializer="zeros",
                dtype="float32",
                name="log_scale",
                autocast=False,
            )
        elif np.ndim(scale) == 0 and outputs is None:
            self.fixed_scale = checks.positive(scale, "scale")
        else:
            self.outputs = checks.integer(outputs or np.size(scale), "outputs")
            if np.shape(scale) != (self.outputs,):
                rule = f"hold one number for each of {outputs} outputs"
                raise checks.refuse("scale", rule, scale)
            self.fixed_scale = np.array([checks.positive(s, "scale") for s in np.asarray(scale)])

    @property
    def scale(self) -> tf.Tensor:
        """The noise's scale now: a scalar, or one for each output."""
        if self.fixed_scale is not None:
            return tf.constant(self.fixed_scale, tf.float64)
        return tf.exp(self.gain * self.log_scale)

    @property
    def joins_channels(self) -> bool:  # type: ignore[override]
        return self.outputs is not None

    @property
    def has_given_scale(self) -> bool:  # type: ignore[override]
        return self.fixed_scale is not None

    @property
    def lacks_scale(self) -> bool:  # type: ignore[override]
        return not (self.has_given_scale or self.log_scale.numpy().any())

    @property
    def learns_scale(self) -> bool:  # type: ignore[override]
        return not self.has_given_scale and self.log_scale.trainable

    def set_scale(self, scale: TensorLike) -> None:
        """Sets a scale that is learned."""
        self.log_scale.assign(tf.math.log(tf.cast(scale, tf.float32)) / self.gain)

    def _squares(self, errors: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """The terms of an EM step from `scale`: their mean is the square of the next scale."""
        return tf.square(errors)

    def squared_errors(self, params: tf.Tensor, observed: Observed) -> tf.Tensor:
        """`[2] + scale.shape`: a sum and its weight, whose ratio is the square of a likelier scale.

        `params` have an axis of draws, over which it averages.
        """
        loc, scale = tf.unstack(params, 2, -1)
        # An exact fit would send the scale to zero, far under float32's rounding of the targets.
        least = tf.square(1e-7 * observed.values) + 1e-20
        squares = tf.reduce_mean(self._squares(observed.values - loc, scale), 0) + least
        both = tf.stack([squares, tf.ones_like(squares)]) * observed.weights
        kept = None if self.outputs is None else 1 + self.axis % squares.shape.rank
        return tf.reduce_sum(both, [axis for axis in range(1, both.shape.rank) if axis != kept])

    def calibrated(self, factor: ArrayLike) -> Self:
        """A copy whose noise scale is fixed, at `factor` times the present one."""
        return self._with(scale=np.multiply(factor, np.asarray(self.scale, "float64")).tolist())

    def for_deviation(self, deviation: np.ndarray) -> Self:
        if not self.learns_scale:
            return self
        new = self._with(outputs=self.outputs or (len(deviation) if len(deviation) > 1 else None))
        new.set_scale(np.broadcast_to(np.squeeze(deviation), new.log_scale.shape))
        return new

    def figures(self, factor: Any) -> dict[str, float]:
        scales = enumerate(np.ravel(self.scale).tolist())
        return {f"noise_scale_{i}" if self.outputs else "noise_scale": s for i, s in scales}

    def per_output(self) -> list[Likelihood]:
        scales = np.ravel(self.scale).tolist() if self.outputs else []
        return [self._with(scale=scale, outputs=None, draw_factors=None) for scale in scales]

    def check_outputs(self, outputs: np.ndarray) -> None:
        if self.lacks_scale:
            warnings.warn(
                "The likelihood has no noise scale, so it stands at 1, and intervals and scores "
                "will be wrong. Give one, as in `Gaussian(0.1)`.",
                stacklevel=3,
            )

    def sampled(self, scales: np.ndarray) -> Self:
        """A copy for draws that have these scales of their own, `[draws] + scale.shape`."""
        typical = np.sqrt(np.mean(np.square(scales, dtype=float), 0))
        return self._with(scale=typical.tolist(), draw_factors=scales / typical)

    def with_factors(self, params: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        """`[draws, n, ...]` of `params`, with their scales times `[draws] + scale.shape`."""
        loc, scale = tf.unstack(params, 2, -1)
        shape = [-1] + [1] * (scale.shape.rank - 1)
        if self.outputs is not None:
            shape[2 if self.axis == 1 else -1] = self.outputs
        return tf.stack([loc, scale * tf.reshape(tf.cast(factors, scale.dtype), shape)], -1)

    def read_outputs(self, outputs: tf.Tensor, first: int = 0) -> tf.Tensor:
        params = super().read_outputs(outputs)
        if self.draw_factors is None:
            return params
        rows = (first + tf.range(shape_of(outputs)[0])) % len(self.draw_factors)
        return self.with_factors(params, tf.gather(self.draw_factors, rows))

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        scale = tf.cast(self.scale, outputs.dtype)
        if self.outputs is None:
            return tf.stack([outputs, tf.fill(tf.shape(outputs), scale)], -1)
        if outputs.shape.rank < 2 or outputs.shape[self.axis] != self.outputs:
            rule = f"be the number of channels in outputs of shape {outputs.shape}"
            raise checks.refuse("outputs", rule, self.outputs)
        after = outputs.shape.rank - 2 if self.axis == 1 else 0
        scale = tf.reshape(scale, [-1] + [1] * after)
        return tf.stack([outputs, tf.zeros_like(outputs) + scale], -1)

    def get_config(self) -> dict[str, Any]:
        scale = np.asarray(self.fixed_scale).tolist()
        own = {"scale": scale, "outputs": self.outputs, "gain": self.gain}
        return super().get_config() | own | {"draw_factors": np.asarray(self.draw_factors).tolist()}


@config.register
class Gaussian(OneScale, _Normal):
    """The outputs plus Gaussian noise.

    Examples:
        >>> import bayesconv as bc
        >>> p = bc.Prediction.from_outputs([[[3.0]]], bc.likelihoods.Gaussian(0.5))
        >>> [round(end.item(), 2) for end in p.interval(0.95)]
        [2.02, 3.98]
    """

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return self._precision(outputs), None


@config.register
class Heteroscedastic(_Normal):
    """Gaussian noise that the network predicts.

    For `k` targets it has `2 k` channels: the means, then values whose softplus is the scale.

    Examples:
        >>> import bayesconv as bc
        >>> p = bc.Prediction.from_outputs([[[3.0, 10.0]]], bc.likelihoods.Heteroscedastic())
        >>> p.mean.item(), round(p.variance.item())
        (3.0, 100)
    """

    joins_channels = True

    def __init__(self, *, floor: float = _NOISE_FLOOR, **kwargs: Any) -> None:
        """Sets the least noise.

        Args:
            floor: Is added to each scale, in the targets' units. `bayesconv.fit` and the samplers
                multiply the default by the targets' deviation.
            **kwargs: `axis=1` for channels first, and the `ignore_label` of missing targets.
        """
        super().__init__(**kwargs)
        self.floor = checks.positive(floor, "floor")

    def for_deviation(self, deviation: np.ndarray) -> Self:
        if self.floor != _NOISE_FLOOR:
            return self
        return self._with(floor=self.floor * deviation.min())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"floor": self.floor}

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape.rank < 2 or (outputs.shape[self.axis] or 1) % 2:
            raise ValueError(
                "'heteroscedastic' needs two channels per target, a mean and a scale. "
                f"Received: outputs of shape {outputs.shape}, axis={self.axis}"
            )
        loc, raw = tf.split(outputs, 2, self.axis)
        return tf.stack([loc, tf.nn.softplus(raw) + self.floor], -1)

    def calibrated(self, factor: Any) -> Self:
        return self

    def tempered(self, outputs: tf.Tensor, factor: float) -> tf.Tensor:
        loc, raw = tf.split(outputs, 2, axis := 2 if self.axis == 1 else -1)
        wanted = factor * (tf.nn.softplus(raw) + self.floor) - self.floor
        return tf.concat([loc, inverse_softplus(wanted)], axis)

    def output_units(self, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any]:
        return super().output_units(mean, deviation) | {"has_noise": True}

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        # The information is `1 / σ²` in the mean and `2 / σ²` in σ, whose slope is a sigmoid.
        precision = self._precision(outputs)
        slope = tf.sigmoid(tf.split(outputs, 2, self.axis)[1])
        return tf.concat([precision, 2 * precision * slope**2], self.axis), None


@config.register
class StudentT(OneScale):
    """The outputs plus heavy-tailed noise, which outliers sway less.

    Args:
        scale: The noise's scale. By default it is learned.
        df: The degrees of freedom; above 2, so that the variance exists.
        **kwargs: Those of `Gaussian`, such as `outputs`.

    Raises:
        ValueError: If `df` is 2 or less.

    Examples:
        >>> import bayesconv as bc
        >>> p = bc.Prediction.from_outputs([[[3.0]]], bc.likelihoods.StudentT(0.5, df=4))
        >>> [round(end.item(), 2) for end in p.interval(0.95)]
        [1.61, 4.39]
    """

    _mixture = StudentTs

    def __init__(
        self, scale: float | Sequence[float] | None = None, df: float = 4.0, **kwargs: Any
    ) -> None:
        super().__init__(scale, **kwargs)
        if checks.positive(df, "df") <= 2:
            raise checks.refuse("df", "be above 2", df)
        self.df = float(df)

    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().StudentT(self.df, params[..., 0], params[..., 1])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        (loc, scale), df = tf.unstack(params, 2, -1), self.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        tail = tf.math.log1p(tf.square((y - loc) / scale) / df)
        return constant - tf.math.log(scale) - (df + 1) / 2 * tail

    def _squares(self, errors: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        # A t is a Gaussian whose precision is Gamma. Each error is weighted by that precision's
        # posterior mean, `(df + 1) / (df + z²)`.
        return tf.square(errors) * (self.df + 1) / (self.df + tf.square(errors / scale))

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(parameter(params, 1)) * (self.df / (self.df - 2))

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return self._precision(outputs) * (self.df + 1) / (self.df + 3), None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"df": self.df}


@config.register
class Poisson(Likelihood):
    """Counts. The outputs are the logarithms of the rates.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> p = bc.Prediction.from_outputs(np.log([[[4.0]]]), bc.likelihoods.Poisson())
        >>> [end.item() for end in p.interval(0.9)]
        [1.0, 8.0]
    """

    discrete = has_closed_form = True
    support = (
        "be counts: whole numbers of at least 0; for missing targets, give the likelihood an "
        "`ignore_label`"
    )
    link_op, refused_ops = "Exp", ("Exp",)

    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().Poisson(log_rate=params[..., 0])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        # For large counts the terms all but cancel, which float32 would not survive.
        log_rate, y = tf.cast(params[..., 0], tf.float64), tf.cast(y, tf.float64)
        return tf.cast(y * log_rate - tf.exp(log_rate) - tf.math.lgamma(y + 1), params.dtype)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return tf.exp(parameter(params, 0))

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return self.mean(params)

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        from scipy.special import pdtr

        # TensorFlow's `igammac` ends its series too soon for counts of a million.
        below = tf.numpy_function(pdtr, [tf.maximum(y, 0), self.mean(params)], params.dtype)
        return tf.where(y < 0, tf.zeros_like(below), below)

    def mixture(self, params: np.ndarray, moments: Moments) -> Mixture:
        has_table = type(self) is Poisson and params.max() <= math.log(MOST_RATE)
        return (Poissons if has_table else Mixture)(self, params, moments)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return tf.exp(outputs), None

    def output_units(self, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any]:
        mean = np.maximum(mean, 1e-3)  # Counts that are all zero still need a finite logarithm.
        # The logarithm of a log-normal with these moments has about this deviation.
        scale = np.minimum(np.sqrt(np.log1p(np.square(deviation / mean))), 1)
        return {"shift": np.log(mean).tolist(), "scale": scale.tolist()}

    def in_support(self, y: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(y) & (y >= 0) & (y == tf.round(y))
