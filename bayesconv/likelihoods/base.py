"""What every likelihood offers, and how it reads targets."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.likelihoods import targets
from bayesconv.ops.axes import shape_of
from bayesconv.utils import checks
from bayesconv.utils.types import Distribution, TensorLike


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

    # Whether it matters which axis the channels are on, as where several describe one element.
    joins_channels = False

    def __init__(self, *, axis: int = -1, ignore_label: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if axis not in (-1, 1):
            raise checks.refuse("axis", "be -1 or 1", axis)
        self.axis, self.ignore_label = axis, ignore_label

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        """By default each output is the one parameter of one element."""
        return tf.expand_dims(outputs, -1)

    def distribution(self, params: tf.Tensor) -> Distribution:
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

    def broaden(self, params: tf.Tensor, factor: float) -> tf.Tensor:
        """`params` at this temperature, or with so many times the noise; for `Draws.calibrate`.

        A likelihood that has neither returns `params` itself.
        """
        return params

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

    def observe(
        self, y: TensorLike, params: tf.Tensor, sample_weight: TensorLike | None = None
    ) -> Observed:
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
