"""Likelihoods over classes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import targets
from bayesconv.likelihoods.base import Likelihood, Observed, parameter
from bayesconv.ops.axes import shape_of
from bayesconv.utils import checks, config, lazy
from bayesconv.utils.arrays import as_text
from bayesconv.utils.types import Distribution

# Fewer logits than this may all lie between 0 and 1 by chance, and draw no warning.
_MANY = 50
# Probabilities may miss a sum of 1 by this much: bfloat16 rounds them by up to 0.4%.
_SUM_TOLERANCE = 1e-2


def _indices(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if not (known := np.isin(y, classes)).all():
        raise checks.refuse("y", f"name the classes {classes}", np.asarray(y[~known][0]).item())
    order = np.argsort(classes)
    return order[np.searchsorted(classes, y, sorter=order)]


class Classification(Likelihood):
    """A likelihood over classes, whose outputs are logits. Targets are read as one-hot rows."""

    discrete = has_classes = has_closed_form = True
    refused_ops = ("Softmax", "Sigmoid")

    def __init__(
        self,
        *,
        class_weights: Mapping[int, float] | Sequence[float] | None = None,
        classes: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Sets the classes' weights and names.

        Args:
            class_weights: A list, or a dict from class to weight, that scales each element's loss.
            classes: The classes' names, in order. Scores and calibrators then take text labels.
            **kwargs: `axis=1` for channels first, and the `ignore_label` of unlabelled elements.
        """
        # The number that stands for each class in the targets of a fitted scikit-learn estimator.
        labels = kwargs.pop("labels", None)
        super().__init__(**kwargs)
        self.labels = None if labels is None else np.array(labels)
        self.class_weights = targets.class_weights(class_weights, "class_weights")
        self.classes = None if classes is None else np.array(classes, str)

    @property
    def class_names(self) -> list[Any] | None:
        names = self.labels if self.classes is None else self.classes
        return None if names is None else names.tolist()

    def for_labels(self, y: np.ndarray) -> Self:
        if self.classes is not None or y.dtype.kind not in "OSU":
            return self
        return self._with(classes=np.unique(as_text(y)))

    def numbered(self, y: np.ndarray) -> np.ndarray:
        if self.classes is not None and y.dtype.kind in "OSU":
            return _indices(as_text(y), self.classes)
        if self.labels is not None and y.shape[1:] in ((), (1,)):
            return _indices(y, self.labels)
        return super().numbered(y)

    def log_prob(self, params: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(y * self.class_log_probs(params), -1)

    def broaden(self, params: tf.Tensor, factor: float) -> tf.Tensor:
        return params / factor

    def calibrated(self, factor: Any) -> Self:
        return self

    def tempered(self, outputs: tf.Tensor, factor: float) -> tf.Tensor:
        return self.broaden(outputs, factor)

    def training_bias(self, channels: int) -> np.ndarray:
        classes = channels if self.joins_channels else 2
        weights = np.array(targets.class_vector(self.class_weights or {}, classes))
        # Weighting a class multiplies its odds by the weight. Zero leaves nothing to undo.
        logs = np.log(np.where(weights > 0, weights, 1))
        return logs if self.joins_channels else np.full(channels, logs[1] - logs[0])

    def training_weights(self, observed: Observed, class_weights: Any = None) -> tf.Tensor:
        weights = observed.weights
        for table in (self.class_weights, class_weights):
            if table is not None:
                classes = observed.values.shape[-1]
                vector = table(classes) if callable(table) else targets.class_vector(table, classes)
                weights *= tf.reduce_sum(observed.values * tf.cast(vector, weights.dtype), -1)
        return weights

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "class_weights": self.class_weights and dict(self.class_weights),
            "classes": None if self.classes is None else self.classes.tolist(),
            **({} if self.labels is None else {"labels": self.labels.tolist()}),
        }


@config.register
class Categorical(Classification):
    """One of `k` classes per element. Labels are integers, or one-hot along the channel axis.

    Examples:
        >>> import bayesconv as bc
        >>> pets = bc.likelihoods.Categorical(classes=["cat", "dog"])
        >>> p = bc.Prediction.from_outputs([[[2.0, -1.0]]], pets)
        >>> bc.metrics.accuracy(p, ["cat"])
        1.0
    """

    joins_channels, link_op = True, "Softmax"
    support = (
        "be class indices below the number of logits, or one-hot rows. Where several labels can "
        "hold at once, use the likelihood 'bernoulli'. Indices start at 0, so pass labels from 1 "
        "as `y - 1`. For unlabelled elements, give `likelihoods.Categorical` an `ignore_label`"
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

    def logits(self, params: np.ndarray) -> np.ndarray:
        is_ours = type(self).class_log_probs is Categorical.class_log_probs
        return params if is_ours else super().logits(params)

    def check_outputs(self, outputs: np.ndarray) -> None:
        total = outputs.sum(2 if self.axis == 1 else -1)
        if outputs.min() >= 0 and outputs.max() <= 1 and np.allclose(total, 1, atol=_SUM_TOLERANCE):
            raise ValueError(
                "`outputs` must be logits; of probabilities, pass `np.log(outputs + 1e-30)`. "
                "Received: values that sum to 1 over the classes"
            )

    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().Categorical(logits=params)

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        # oneDNN's softmax takes at most five axes, and the draws of a volume have six.
        return tf.exp(tf.nn.log_softmax(params)) if len(params.shape) > 5 else tf.nn.softmax(params)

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
            valid = (tf.abs(total - 1) < _SUM_TOLERANCE) & (tf.reduce_min(rows, -1) >= 0)
            if self.ignore_label is None:
                return Observed(rows, tf.ones_like(total), valid)
            # An ignored row is all zeros, as one-hot coding makes of a label that is no class, or
            # holds an `ignore_label` that cannot be a probability.
            is_marked = self.is_ignored(rows) & ~((rows >= 0) & (rows <= 1))
            is_void = tf.reduce_all(rows == 0, -1) | tf.reduce_any(is_marked, -1)
            if self.ignore_label in range(classes):
                is_void |= rows[..., int(self.ignore_label)] == 1
            rows = tf.where(is_void[..., None], tf.zeros_like(rows), rows)
            return Observed(rows, tf.cast(~is_void, rows.dtype), valid | is_void)
        y = targets.fit_elements(y, elements, self.axis, "y")
        y, weights, valid = self._screen(y, (y >= 0) & (y < classes) & (y == tf.round(y)))
        return Observed(tf.one_hot(tf.cast(y, tf.int32), classes, dtype=y.dtype), weights, valid)


@config.register
class Bernoulli(Classification):
    """A yes or no for every output, so several channels are several labels.

    Examples:
        >>> import bayesconv as bc
        >>> bc.Prediction.from_outputs([[[2.0, -1.0, 3.0]]], bc.likelihoods.Bernoulli()).labels
        array([[1, 0, 1]])
    """

    support = "lie between 0 and 1; for missing targets, give the likelihood an `ignore_label`"
    link_op = "Sigmoid"

    def class_log_probs(self, params: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(tf.concat([-params, params], -1))

    def logits(self, params: np.ndarray) -> np.ndarray:
        if type(self).class_log_probs is not Bernoulli.class_log_probs:
            return super().logits(params)
        return np.concatenate([np.zeros_like(params), params], -1)

    def check_outputs(self, outputs: np.ndarray) -> None:
        if outputs.size >= _MANY and outputs.min() >= 0 and 0 < outputs.max() <= 1:
            warnings.warn(
                "`outputs` must be logits, but all lie between 0 and 1. Of probabilities, pass "
                "`scipy.special.logit(outputs.clip(1e-7, 1 - 1e-7))`.",
                stacklevel=3,
            )

    def distribution(self, params: tf.Tensor) -> Distribution:
        return lazy.tfd().Bernoulli(logits=params[..., 0])

    def mean(self, params: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(parameter(params, 0))

    def fisher(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        return tf.sigmoid(outputs) * tf.sigmoid(-outputs), None

    def read_targets(self, y: tf.Tensor, params: tf.Tensor) -> Observed:
        elements, whole = params.shape[:-1], tf.constant(True)
        has_channels = y.shape.rank == elements.rank > 1
        if has_channels and y.shape[self.axis] == 2 and elements[self.axis] == 1:
            no, y = tf.split(y, 2, self.axis)
            whole = tf.abs(no + y - 1) < _SUM_TOLERANCE
            if self.ignore_label is not None:
                y = tf.where((no == 0) & (y == 0), tf.cast(self.ignore_label, y.dtype), y)
        y = targets.fit_elements(y, shape_of(params)[:-1], self.axis, "y")
        y, weights, valid = self._screen(y, (y >= 0) & (y <= 1) & whole)
        return Observed(tf.stack([1 - y, y], -1), weights, valid)
