"""Observation models: what a network's outputs say about the targets."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv import checks, config, lazy, targets
from bayesconv.ops.axes import shape_of

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]


class Observed(NamedTuple):
    """Targets as `log_prob` takes them, and each element's weight and validity."""

    values: tf.Tensor
    weights: tf.Tensor
    valid: tf.Tensor


class Likelihood(keras.layers.Layer):
    """The base of all likelihoods. A subclass needs only `distribution`.

    An *element* is one observed value: an example's label, a pixel's, or one channel of a
    regression target. `parameters` turns outputs `[n, ...]` into `[n] + elements + [p]`: the `p`
    numbers that fix each element's distribution. The other methods take those, with any leading
    axes, and read no variable.

    Args:
        axis: The channel axis of the network's outputs: -1, or 1 for `channels_first`.
        ignore_label: Elements with this target, which may be NaN, add nothing to a loss or score.
    """

    # Whether the targets are whole numbers.
    discrete = False
    # Completes "`y` must ..." in the error for a target outside the support.
    support = "be finite"
    # Final ops that show that the network has already applied this likelihood's link.
    refused_ops: tuple[str, ...] = ()

    def __init__(self, *, axis: int = -1, ignore_label: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if axis not in (-1, 1):
            raise checks.refuse("axis", "be -1 or 1", axis)
        self.axis, self.ignore_label = axis, ignore_label

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        """By default each output is the one parameter of one element."""
        return outputs[..., None]

    def distribution(self, params: tf.Tensor) -> Any:
        """A TFP distribution with a scalar event and the batch shape `params.shape[:-1]`."""
        raise NotImplementedError(f"{type(self).__name__} must implement `distribution`.")

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Each element's log-probability."""
        return self.distribution(params).log_prob(y)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        """Each element's expected value."""
        return self.distribution(params).mean()

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        """Each element's noise variance."""
        return self.distribution(params).variance()

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Each element's probability of at most `y`."""
        return self.distribution(params).cdf(y)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The Fisher information in the outputs, which only the Laplace approximation needs.

        Returns `(d, u)`, shaped like `outputs`, for `diag(d) - u u'` along the channel axis. `u`
        is None, or else equal to `d` and summing to 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `fisher` for Laplace.")

    def in_support(self, y: tf.Tensor) -> tf.Tensor:
        """Which targets are possible."""
        return tf.math.is_finite(y)

    def in_output_layout(self, mean: Any) -> Any:
        """The result of `mean` on `[n, ...]`, with its channels where the network has them."""
        return mean

    def read_targets(self, y: tf.Tensor, params: tf.Tensor) -> Observed:
        """Targets in any accepted spelling, laid out as the elements of `params`."""
        y = targets.fit_elements(y, shape_of(params)[:-1], self.axis, "y")
        return self._screen(y, self.in_support(y))

    def is_ignored(self, y: tf.Tensor) -> tf.Tensor:
        """Which floating targets are the `ignore_label`."""
        if self.ignore_label is None:
            return tf.zeros_like(y, tf.bool)
        return tf.math.is_nan(y) if math.isnan(self.ignore_label) else y == self.ignore_label

    def _screen(self, y: tf.Tensor, valid: tf.Tensor) -> Observed:
        """Sets ignored targets to zero, with zero weight."""
        if self.ignore_label is None:
            return Observed(y, tf.ones_like(y), valid)
        ignored = self.is_ignored(y)
        return Observed(
            tf.where(ignored, tf.zeros_like(y), y), tf.cast(~ignored, y.dtype), valid | ignored
        )

    def observe(self, y: Any, params: tf.Tensor, sample_weight: Any = None) -> Observed:
        """`read_targets`, with a weight per example or per element. Zero weight masks a target."""
        values, weights, valid = self.read_targets(tf.cast(y, params.dtype), params)
        if sample_weight is None:
            return Observed(values, weights, valid)
        given = tf.cast(sample_weight, params.dtype)
        weights *= targets.fit_weights(given, shape_of(params)[:-1], self.axis)
        masked = weights == 0
        hidden = masked[(..., *[None] * (values.shape.rank - masked.shape.rank))]
        return Observed(tf.where(hidden, tf.zeros_like(values), values), weights, valid | masked)

    def training_weights(self, observed: Observed, class_weights: Any = None) -> tf.Tensor:
        """Each element's weight in a loss."""
        if class_weights is not None:
            raise checks.refuse("class_weight", "be None without classes", class_weights)
        return observed.weights

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"axis": self.axis, "ignore_label": self.ignore_label}


class Classification(Likelihood):
    """A likelihood over classes, whose outputs are logits. Targets are read as one-hot rows.

    Args:
        class_weights: A list, or a dict from class to weight, that scales each element's loss.
    """

    discrete = True
    refused_ops = ("Softmax", "Sigmoid")

    def __init__(self, *, class_weights: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_weights = targets.class_weights(class_weights, "class_weights")

    def class_log_probs(self, params: tf.Tensor) -> tf.Tensor:
        """`elements + [classes]`."""
        raise NotImplementedError

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(y * self.class_log_probs(params), -1)

    def training_weights(self, observed: Observed, class_weights: Any = None) -> tf.Tensor:
        weights = observed.weights
        for table in (self.class_weights, class_weights):
            if table is not None:
                vector = targets.class_vector(table, observed.values.shape[-1])
                weights *= tf.reduce_sum(observed.values * vector, -1)
        return weights

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "class_weights": self.class_weights and dict(self.class_weights)
        }


@config.register
class Categorical(Classification):
    """One of `k` classes per element. Labels are integers, or one-hot along the channel axis."""

    support = (
        "be class indices below the number of logits, or one-hot rows; for unlabelled elements, "
        "give `likelihoods.Categorical` an `ignore_label`"
    )

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape.rank < 2 or (outputs.shape[self.axis] or 0) < 2:
            raise ValueError(
                "'categorical' needs one logit for each of two or more classes; for a single logit "
                f"use 'bernoulli'. Received: outputs of shape {outputs.shape}, axis={self.axis}"
            )
        return targets.move(outputs, self.axis, -1)

    def class_log_probs(self, params: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(params)

    def distribution(self, params: tf.Tensor) -> Any:
        return lazy.tfd().Categorical(logits=params)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(params)

    def in_output_layout(self, mean: Any) -> Any:
        return targets.move(mean, -1, self.axis)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        probs = tf.nn.softmax(outputs, self.axis)
        return probs, probs

    def read_targets(self, y: tf.Tensor, params: tf.Tensor) -> Observed:
        *elements, classes = shape_of(params)
        if y.shape.rank == params.shape.rank and y.shape[self.axis] != 1:
            rows = targets.fit_exactly(targets.move(y, self.axis, -1), shape_of(params), "y")
            total = tf.reduce_sum(rows, -1)
            valid = (tf.abs(total - 1) < 1e-2) & (tf.reduce_min(rows, -1) >= 0)
            return Observed(rows, tf.ones_like(total), valid)
        y = targets.fit_elements(y, elements, self.axis, "y")
        y, weights, valid = self._screen(y, (y >= 0) & (y < classes) & (y == tf.round(y)))
        return Observed(tf.one_hot(tf.cast(y, tf.int32), classes, dtype=y.dtype), weights, valid)


@config.register
class Bernoulli(Classification):
    """A yes or no for every output, so several channels are several labels."""

    support = "lie between 0 and 1"

    def class_log_probs(self, params: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(tf.concat([-params, params], -1))

    def distribution(self, params: tf.Tensor) -> Any:
        return lazy.tfd().Bernoulli(logits=params[..., 0])

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(params[..., 0])

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return tf.sigmoid(outputs) * tf.sigmoid(-outputs), None

    def read_targets(self, y: tf.Tensor, params: tf.Tensor) -> Observed:
        elements, whole = params.shape[:-1], tf.constant(True)
        if y.shape.rank == elements.rank > 1 and (y.shape[self.axis], elements[self.axis]) == (
            2,
            1,
        ):
            no, y = tf.split(y, 2, self.axis)
            whole = tf.abs(no + y - 1) < 1e-2
        y = targets.fit_elements(y, shape_of(params)[:-1], self.axis, "y")
        y, weights, valid = self._screen(y, (y >= 0) & (y <= 1) & whole)
        return Observed(tf.stack([1 - y, y], -1), weights, valid)


class _Normal(Likelihood):
    """Parameters are a location and a scale."""

    def distribution(self, params: tf.Tensor) -> Any:
        return lazy.tfd().Normal(params[..., 0], params[..., 1])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        loc, scale = tf.unstack(params, 2, -1)
        return -0.5 * tf.square((y - loc) / scale) - tf.math.log(scale * math.sqrt(2 * math.pi))

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return params[..., 0]

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(params[..., 1])

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return 0.5 * tf.math.erfc((params[..., 0] - y) / (params[..., 1] * math.sqrt(2)))


class _OneScale(Likelihood):
    """The outputs are locations, and all elements share one scale, fixed or learned."""

    # Adam moves a variable by about its learning rate per step, however wrong it is. This gain on
    # the logarithm lets the scale cross orders of magnitude within an ordinary run.
    _GAIN = 5.0

    def __init__(self, scale: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fixed_scale = None if scale is None else checks.positive(scale, "scale")
        if self.fixed_scale is None:
            self.log_scale = self.add_weight(
                shape=(), initializer="zeros", dtype="float32", name="log_scale", autocast=False
            )

    @property
    def scale(self) -> tf.Tensor:
        """The noise's scale now."""
        if self.fixed_scale is not None:
            return tf.constant(self.fixed_scale, tf.float64)
        return tf.exp(self._GAIN * self.log_scale)

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        scale = tf.fill(tf.shape(outputs), tf.cast(self.scale, outputs.dtype))
        return tf.stack([outputs, scale], -1)

    def _precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.parameters(outputs)[..., 1] ** -2

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scale": self.fixed_scale}


@config.register
class Gaussian(_OneScale, _Normal):
    """The outputs plus Gaussian noise.

    Args:
        scale: The noise's standard deviation. By default it is learned, starting from 1.
    """

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return self._precision(outputs), None


@config.register
class Heteroscedastic(_Normal):
    """Gaussian noise that the network predicts.

    For `k` targets it has `2 k` channels: the means, then values whose softplus is the scale.
    """

    _FLOOR = 1e-5

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape.rank < 2 or (outputs.shape[self.axis] or 1) % 2:
            raise ValueError(
                "'heteroscedastic' needs two channels per target, a mean and a scale. "
                f"Received: outputs of shape {outputs.shape}, axis={self.axis}"
            )
        loc, raw = tf.split(outputs, 2, self.axis)
        return tf.stack([loc, tf.nn.softplus(raw) + self._FLOOR], -1)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        precision = self.parameters(outputs)[..., 1] ** -2
        slope = tf.sigmoid(tf.split(outputs, 2, self.axis)[1])
        return tf.concat([precision, 2 * precision * slope**2], self.axis), None


@config.register
class StudentT(_OneScale):
    """The outputs plus heavy-tailed noise, which outliers sway less.

    Args:
        scale: The noise's scale. By default it is learned, starting from 1.
        df: The degrees of freedom; above 2, so that the variance exists.
    """

    def __init__(self, scale: float | None = None, df: float = 4.0, **kwargs: Any) -> None:
        super().__init__(scale, **kwargs)
        if checks.positive(df, "df") <= 2:
            raise checks.refuse("df", "be above 2", df)
        self.df = float(df)

    def distribution(self, params: tf.Tensor) -> Any:
        return lazy.tfd().StudentT(self.df, params[..., 0], params[..., 1])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        (loc, scale), df = tf.unstack(params, 2, -1), self.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        tail = tf.math.log1p(tf.square((y - loc) / scale) / df)
        return constant - tf.math.log(scale) - (df + 1) / 2 * tail

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return params[..., 0]

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return tf.square(params[..., 1]) * (self.df / (self.df - 2))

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

    discrete = True
    support = "be counts: whole numbers of at least 0"
    refused_ops = ("Exp",)

    def distribution(self, params: tf.Tensor) -> Any:
        return lazy.tfd().Poisson(log_rate=params[..., 0])

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return y * params[..., 0] - self.mean(params) - tf.math.lgamma(y + 1)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return tf.exp(params[..., 0])

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        return self.mean(params)

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        below = tf.math.igammac(tf.floor(tf.maximum(y, 0)) + 1, self.mean(params))
        return tf.where(y < 0, tf.zeros_like(below), below)

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return tf.exp(outputs), None

    def in_support(self, y: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(y) & (y >= 0) & (y == tf.round(y))


_NAMED = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "student_t": StudentT,
    "poisson": Poisson,
}


def get(identifier: Any) -> Any:
    """The likelihood that an argument stands for; a dict or list of them for several outputs."""
    if isinstance(identifier, Mapping) and "class_name" not in identifier:
        return {name: get(value) for name, value in identifier.items()}
    if isinstance(identifier, list | tuple):
        return [get(value) for value in identifier]
    return config.resolve(identifier, "likelihood", Likelihood, _NAMED)
