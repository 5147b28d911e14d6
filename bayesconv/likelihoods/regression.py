"""Likelihoods over real numbers and counts."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.likelihoods.base import Likelihood, parameter
from bayesconv.utils import checks, config, lazy
from bayesconv.utils.types import Distribution
from bayesconv.weights.priors import mean_magnitude


class _LocationScale(Likelihood):
    """Parameters are a location and a scale."""

    has_closed_form = True

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return parameter(params, 0)

    def broaden(self, params: tf.Tensor, factor: float) -> tf.Tensor:
        return params * [1.0, factor]


class _Normal(_LocationScale):
    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().Normal(params[..., 0], params[..., 1])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        loc, scale = tf.unstack(params, 2, -1)
        return -0.5 * tf.square((y - loc) / scale) - tf.math.log(scale * math.sqrt(2 * math.pi))

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(parameter(params, 1))

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return 0.5 * tf.math.erfc((params[..., 0] - y) / (params[..., 1] * math.sqrt(2)))

    def crps(self, params: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`E|X - y| - E|X - X'| / 2`, whose terms are means of folded Gaussians."""

        def folded(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
            return np.mean(mean_magnitude(mean, variance), 0)

        means, variances = params[..., 0].astype(float), params[..., 1].astype(float) ** 2
        each = (folded(means - m, variances + v) for m, v in zip(means, variances, strict=True))
        return folded(means - y, variances) - sum(each) / (2 * len(params))


class OneScale(_LocationScale):
    """The outputs are locations. One scale, fixed or learned, serves them all or each channel."""

    def __init__(
        self,
        scale: float | Sequence[float] | None = None,
        *,
        outputs: int | None = None,
        gain: float = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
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
                raise checks.refuse(
                    "scale", f"hold one number for each of {outputs} outputs", scale
                )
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

    def _with(self, **settings: Any) -> Self:
        return type(self).from_config(self.get_config() | settings)

    def calibrated(self, factor: ArrayLike) -> Self:
        """A copy whose noise scale is fixed, at `factor` times the present one."""
        return self._with(scale=np.multiply(factor, np.asarray(self.scale, "float64")).tolist())

    def figures(self, factor: Any) -> dict[str, float]:
        scales = enumerate(np.ravel(self.scale).tolist())
        return {f"noise_scale_{i}" if self.outputs else "noise_scale": s for i, s in scales}

    def per_output(self) -> list[Likelihood]:
        scales = np.ravel(self.scale).tolist() if self.outputs else []
        return [self._with(scale=scale, outputs=None) for scale in scales]

    def check_outputs(self, outputs: np.ndarray) -> None:
        if self.lacks_scale:
            warnings.warn(
                "The likelihood has no noise scale, so it stands at 1, and intervals and scores "
                "will be wrong. Give one, as in `Gaussian(0.1)`.",
                stacklevel=3,
            )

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

    def _precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.parameters(outputs)[..., 1] ** -2

    def get_config(self) -> dict[str, Any]:
        scale = np.asarray(self.fixed_scale).tolist()
        return super().get_config() | {"scale": scale, "outputs": self.outputs, "gain": self.gain}


@config.register
class Gaussian(OneScale, _Normal):
    """The outputs plus Gaussian noise.

    Args:
        scale: The noise's standard deviation, or a list with one for each output. By default it is
            learned, starting from 1.
        outputs: The number of output channels, to learn a scale for each and not one for all.
        gain: A learned scale is `exp(gain * log_scale)`. Adam moves a variable by about its
            learning rate, and this lets the scale cross orders of magnitude in an ordinary run.
    """

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return self._precision(outputs), None


@config.register
class Heteroscedastic(_Normal):
    """Gaussian noise that the network predicts.

    For `k` targets it has `2 k` channels: the means, then values whose softplus is the scale.
    """

    joins_channels = True
    _FLOOR = 1e-5

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape.rank < 2 or (outputs.shape[self.axis] or 1) % 2:
            raise ValueError(
                "'heteroscedastic' needs two channels per target, a mean and a scale. "
                f"Received: outputs of shape {outputs.shape}, axis={self.axis}"
            )
        loc, raw = tf.split(outputs, 2, self.axis)
        return tf.stack([loc, tf.nn.softplus(raw) + self._FLOOR], -1)

    def calibrated(self, factor: Any) -> Self:
        return self

    def tempered(self, outputs: tf.Tensor, factor: float) -> tf.Tensor:
        loc, raw = tf.split(outputs, 2, axis := 2 if self.axis == 1 else -1)
        wanted = tf.maximum(factor * (tf.nn.softplus(raw) + self._FLOOR) - self._FLOOR, 1e-12)
        # The inverse of the softplus, with all its digits and in ops that TFLite has.
        t = tf.tanh(wanted / 2)
        return tf.concat([loc, wanted + tf.math.log(2 * t / (1 + t))], axis)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        precision = self.parameters(outputs)[..., 1] ** -2
        slope = tf.sigmoid(tf.split(outputs, 2, self.axis)[1])
        return tf.concat([precision, 2 * precision * slope**2], self.axis), None


@config.register
class StudentT(OneScale):
    """The outputs plus heavy-tailed noise, which outliers sway less.

    Args:
        scale: The noise's scale. By default it is learned, starting from 1.
        df: The degrees of freedom; above 2, so that the variance exists.
        **kwargs: Those of `Gaussian`, such as `outputs`.
    """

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

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(parameter(params, 1)) * (self.df / (self.df - 2))

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        z = (y - params[..., 0]) / params[..., 1]
        a, b = (tf.constant(value, z.dtype) for value in (self.df / 2, 0.5))
        tail = 0.5 * tf.math.betainc(a, b, self.df / (self.df + tf.square(z)))
        return tf.where(z < 0, tail, 1 - tail)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return self._precision(outputs) * (self.df + 1) / (self.df + 3), None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"df": self.df}


@config.register
class Poisson(Likelihood):
    """Counts. The outputs are the logarithms of the rates."""

    discrete = has_closed_form = True
    support = "be counts: whole numbers of at least 0"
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
        below = tf.math.igammac(tf.floor(tf.maximum(y, 0)) + 1, self.mean(params))
        return tf.where(y < 0, tf.zeros_like(below), below)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return tf.exp(outputs), None

    def in_support(self, y: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(y) & (y >= 0) & (y == tf.round(y))
