"""What every likelihood offers, and how it reads targets."""

import math
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop import decay
from bayesconv.interop.copying import Copier
from bayesconv.layers.base import fold, unfold
from bayesconv.likelihoods import generic, targets
from bayesconv.likelihoods.mixture import Mixture
from bayesconv.ops.axes import shape_of
from bayesconv.utils import checks
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Array, Distribution, TensorLike
from bayesconv.weights.spec import Moments


class Observed(NamedTuple):
    """Targets as `log_prob` takes them, and each element's weight and validity."""

    values: tf.Tensor
    weights: tf.Tensor
    valid: tf.Tensor


def parameter(params: tf.Tensor, index: int) -> tf.Tensor:
    """`params[..., index]`, in an op that TFLite has at any rank."""
    return tf.unstack(params, axis=-1)[index]


class Likelihood(keras.layers.Layer):
    """The base of all likelihoods. A subclass needs only `distribution`.

    An *element* is one observed value: an example's label, a pixel's, or one channel of a
    regression target. `parameters` turns outputs `[n, ...]` into `[n] + elements + [p]`: the `p`
    numbers that fix each element's distribution. The other methods take those, with any leading
    axes, and read no variable.

    Examples:
        >>> import bayesconv as bc
        >>> import tensorflow_probability as tfp
        >>> class Laplace(bc.likelihoods.Likelihood):
        ...     def distribution(self, params):
        ...         return tfp.distributions.Laplace(params[..., 0], 0.5)
        >>> bc.metrics.nll(bc.Prediction.from_outputs([[[3.0]]], Laplace()), [4.0])
        2.0
    """

    # Whether the targets are whole numbers; and whether they are classes, and the outputs logits.
    discrete = has_classes = False
    # Completes "`y` must ..." in the error for a target outside the support.
    support = (
        "be finite, and possible under the likelihood; for missing targets, give the likelihood "
        '`ignore_label=float("nan")`'
    )
    # The op that takes an output to its mean, and those that a network must therefore not end in.
    link_op: str | None = None
    refused_ops: tuple[str, ...] = ()

    # Whether it matters which axis the channels are on, as where several describe one element.
    joins_channels = False
    # Whether `log_prob` and the moments are written out, and so work in float64 and without TFP.
    has_closed_form = False
    # Whether it has a noise scale that the user gave, or one that was neither given nor trained.
    has_given_scale = lacks_scale = False
    # Whether the mean is an output itself, in the targets' units; and whether the noise about it
    # has one scale, or one for each channel, that training is to find. See `OneScale`.
    has_location = has_one_scale = learns_scale = False
    # A calibration's factor, where neither the outputs nor a noise scale can hold it.
    _temperature = 1.0

    def __init__(self, *, axis: int = -1, ignore_label: float | None = None, **kwargs: Any) -> None:
        """Sets how outputs and targets are laid out.

        Args:
            axis: The channel axis of the network's outputs: -1, or 1 for `channels_first`.
            ignore_label: Elements with this target, which may be NaN, add nothing to a loss or
                score.
            **kwargs: Keras's own, such as `name` and `dtype`.
        """
        # The names of the targets' columns, where a table was fitted.
        columns = kwargs.pop("columns", None)
        super().__init__(**kwargs)
        self.columns = columns and tuple(columns)
        if axis not in (-1, 1):
            raise checks.refuse("axis", "be -1 or 1", axis)
        self.axis, self.ignore_label = axis, ignore_label

    @property
    def class_names(self) -> list[Any] | None:
        """What the user's targets call each class, unless that is its index."""
        return None

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Keras's `add_weight`, for a variable that no weight decay reaches.

        Args:
            *args: Keras's arguments, such as the shape.
            **kwargs: The same, by name.
        """
        decay.spare([variable := super().add_weight(*args, **kwargs)])
        return variable

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        """Gives each element's parameters. By default each output is the one parameter of one.

        Args:
            outputs: One draw's raw outputs, `[n, ...]`.
        """
        return tf.expand_dims(outputs, -1)

    def read_outputs(self, outputs: tf.Tensor, first: int = 0) -> tf.Tensor:
        """Gives the `parameters` of several draws.

        Args:
            outputs: The network's raw outputs, `[draws, n, ...]`.
            first: The number of the first of these draws.
        """
        is_ours = self.parameters.__module__.startswith("bayesconv.")
        if is_ours and self.axis == -1 and outputs.shape.rank > 2:  # Any leading axes will do.
            params = self.parameters(widen(outputs))
        else:
            params = unfold(self.parameters(widen(fold(outputs))), shape_of(outputs)[0])
        return params if self._temperature == 1 else self.broaden(params, self._temperature)

    def precise(self, params: Array) -> tf.Tensor:
        """Casts parameters to the widest type that the methods are known to take.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        return tf.constant(params, tf.float64 if self.has_closed_form else None)

    def distribution(self, params: tf.Tensor) -> Distribution:
        """A TFP distribution with a scalar event and the batch shape `params.shape[:-1]`.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `distribution`.")

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Each element's log-probability.

        Args:
            params: Each element's parameters, `elements + [p]`.
            y: Targets, one for each element.
        """
        return self.distribution(params).log_prob(y)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        """Each element's expected value.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        return tf.cast(generic.expectation(self.distribution(params), "mean"), params.dtype)

    def variance(self, params: tf.Tensor) -> tf.Tensor:
        """Each element's noise variance.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        return tf.cast(generic.expectation(self.distribution(params), "variance"), params.dtype)

    def cdf(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Each element's probability of at most `y`.

        Args:
            params: Each element's parameters, `elements + [p]`.
            y: Targets, one for each element.
        """
        if (probs := generic.categories(distribution := self.distribution(params))) is None:
            return distribution.cdf(tf.floor(y) if self.is_discrete(params) else y)
        is_below = tf.range(probs.shape[-1], dtype=y.dtype) <= y[..., None]
        return tf.reduce_sum(probs * tf.cast(is_below, probs.dtype), -1)

    def class_log_probs(self, params: tf.Tensor) -> tf.Tensor:
        """Each class's log-probability, `elements + [classes]`, for a likelihood over classes.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no classes.")

    def logits(self, params: np.ndarray) -> np.ndarray:
        """`class_log_probs` up to a constant for each element, which can cost much less.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        return np.asarray(self.class_log_probs(self.precise(params)))

    def epistemic_share(self, outputs: tf.Tensor) -> tf.Tensor | None:
        """The epistemic share of each element's entropy, if the outputs state it.

        Args:
            outputs: The network's raw outputs, `[draws, n, ...]`.
        """
        return None

    def mixture(self, params: np.ndarray, moments: Moments) -> Mixture:
        """The equal mixture over some draws, which finds quantiles and the CRPS.

        Args:
            params: `[draws, elements, p]`.
            moments: The mixture's mean and variance.
        """
        return Mixture(self, params, moments)

    def is_discrete(self, params: tf.Tensor) -> bool:
        """Whether the targets are whole numbers: `discrete`, or else what the distribution says.

        Args:
            params: Each element's parameters, `elements + [p]`.
        """
        if self.discrete or self.has_closed_form:
            return self.discrete
        return generic.is_discrete(self.distribution(params))

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The Fisher information in the outputs, which only the Laplace approximation needs.

        Args:
            outputs: One draw's raw outputs, `[n, ...]`.

        Returns:
            `(d, u)`, shaped like `outputs`, for `diag(d) - u u'` along the channel axis. `u` is
            None, or else equal to `d` and summing to 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `fisher` for Laplace.")

    def broaden(self, params: tf.Tensor, factor: float) -> tf.Tensor:
        """`params` at this temperature, or with so many times the noise; for `Draws.calibrate`.

        A likelihood that has neither returns `params` itself.

        Args:
            params: Each element's parameters, `elements + [p]`.
            factor: A temperature, or a factor on the noise's scale.
        """
        return params

    def _with(self, **settings: Any) -> Self:
        """A new likelihood whose config differs in these settings."""
        return type(self).from_config(self.get_config() | settings)

    def calibrated(self, factor: Any) -> Self:
        """The likelihood that reads `tempered` outputs. The two together `broaden` by `factor`.

        Args:
            factor: A temperature, or a factor on the noise's scale.
        """
        new = Copier()(self)
        new._temperature = factor
        return new

    def tempered(self, outputs: tf.Tensor, factor: float) -> tf.Tensor:
        """The outputs with `factor` applied, where they can hold it themselves.

        Args:
            outputs: The network's raw outputs, `[draws, n, ...]`.
            factor: A temperature, or a factor on the noise's scale.
        """
        return outputs

    def training_bias(self, channels: int) -> np.ndarray:
        """What training under this likelihood adds to each output, as class weights do to logits.

        Args:
            channels: The number of the network's outputs at a position.
        """
        return np.zeros(channels)

    def figures(self, factor: Any) -> dict[str, float]:
        """What `diagnostics` says of a likelihood that has been `calibrated` by `factor`.

        Args:
            factor: A temperature, or a factor on the noise's scale.
        """
        return {"temperature" if self.has_classes else "noise_factor": factor}

    def per_output(self) -> list["Likelihood"]:
        """Where each channel has a noise scale of its own, a likelihood for each alone."""
        return []

    def output_units(self, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any] | None:
        """The arguments of a `ToRawUnits` layer that suits the targets, if any.

        Args:
            mean: The targets' mean, by channel.
            deviation: Their standard deviation, by channel.
        """
        return None

    def for_deviation(self, deviation: np.ndarray) -> Self:
        """The likelihood with which to start training.

        Args:
            deviation: The targets' standard deviation, by channel.
        """
        return self

    def for_labels(self, y: np.ndarray) -> Self:
        """The likelihood that reads these targets, where they are text that names classes.

        Args:
            y: Targets, one for each element.
        """
        return self

    def numbered(self, y: np.ndarray) -> np.ndarray:
        """The targets as numbers.

        Args:
            y: Targets, one for each element.
        """
        if y.dtype.kind not in "biuf":
            raise ValueError(f"`y` must be numeric. Received: y.dtype={y.dtype}")
        return y

    def check_outputs(self, outputs: np.ndarray) -> None:
        """Objects to another model's outputs if their values show a mistake.

        Args:
            outputs: The network's raw outputs, `[draws, n, ...]`.
        """

    def in_support(self, y: tf.Tensor) -> tf.Tensor:
        """Which targets are possible.

        Args:
            y: Targets, one for each element.
        """
        return tf.math.is_finite(y)

    def in_output_layout(self, mean: Any) -> Any:
        """Moves the channels of a mean to where the network has them.

        Args:
            mean: The result of the method `mean`, `[n, ...]`.
        """
        return mean

    def read_targets(self, y: tf.Tensor, params: tf.Tensor) -> Observed:
        """Lays the targets out as the elements of `params`.

        Args:
            y: Targets in any accepted form, such as labels or one-hot rows.
            params: Each element's parameters, `elements + [p]`.
        """
        y = targets.fit_elements(y, shape_of(params)[:-1], self.axis, "y")
        valid = self.in_support(y)
        # A prediction that has not kept its draws has no parameters to show.
        if not self.has_closed_form and params.shape[-1] != 0 and self.is_discrete(params):
            valid &= y == tf.round(y)
            if (probs := generic.categories(self.distribution(params))) is not None:
                valid &= (y >= 0) & (y < probs.shape[-1])
        return self._screen(y, valid)

    def is_ignored(self, y: tf.Tensor) -> tf.Tensor:
        """Which floating targets are the `ignore_label`.

        Args:
            y: Targets, as floats.
        """
        if self.ignore_label is None:
            return tf.zeros_like(y, tf.bool)
        return tf.math.is_nan(y) if math.isnan(self.ignore_label) else y == self.ignore_label

    def _screen(self, y: tf.Tensor, valid: tf.Tensor) -> Observed:
        """Sets ignored targets to zero, with zero weight."""
        if self.ignore_label is None:
            return Observed(y, tf.ones_like(y), valid)
        ignored = self.is_ignored(y)
        values = tf.where(ignored, tf.zeros_like(y), y)
        return Observed(values, tf.cast(~ignored, y.dtype), valid | ignored)

    def observe(
        self, y: TensorLike, params: tf.Tensor, sample_weight: TensorLike | None = None
    ) -> Observed:
        """`read_targets`, with weights.

        Args:
            y: Targets in any accepted form, such as labels or one-hot rows.
            params: Each element's parameters, `elements + [p]`.
            sample_weight: One per example or per element. Zero masks a target.
        """
        values, weights, valid = self.read_targets(tf.cast(y, params.dtype), params)
        if sample_weight is None:
            return Observed(values, weights, valid)
        given = tf.cast(sample_weight, params.dtype)
        weights *= targets.fit_weights(given, shape_of(params)[:-1], self.axis)
        masked = weights == 0
        hidden = masked[(..., *[None] * (values.shape.rank - masked.shape.rank))]
        return Observed(tf.where(hidden, tf.zeros_like(values), values), weights, valid | masked)

    def training_weights(self, observed: Observed, class_weights: Any = None) -> tf.Tensor:
        """Each element's weight in a loss.

        Args:
            observed: The result of `observe`.
            class_weights: Those given to `fit`, if any.
        """
        if class_weights is not None:
            raise checks.refuse("class_weight", "be None without classes", class_weights)
        return observed.weights

    def get_config(self) -> dict[str, Any]:
        columns = {"columns": list(self.columns)} if self.columns else {}
        own = {"axis": self.axis, "ignore_label": self.ignore_label}
        return super().get_config() | own | columns
