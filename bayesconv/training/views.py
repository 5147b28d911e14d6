"""What Keras's losses and metrics are shown of a step.

They know nothing of ignored labels, take channels to come last, and only some heed a mask. For an
output that has any of these, each metric is shown what suits it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.interop.patching import patched
from bayesconv.layers import masks
from bayesconv.likelihoods import Likelihood, targets
from bayesconv.likelihoods.base import Observed
from bayesconv.utils.arrays import widen


class KerasView(NamedTuple):
    """One output.

    Attributes:
        y: Its targets, with zeros for those that are ignored or masked.
        mean: The predictive mean, under any mask.
        weights: The sample weights that Keras is to be given.
        elements: Those of a weighted metric, one per element; None where `weights` will do.
        unweighted: Those of any other metric, likewise; None where all elements count.
    """

    likelihood: Likelihood
    y: tf.Tensor
    mean: tf.Tensor
    weights: tf.Tensor | None
    elements: tf.Tensor | None = None
    unweighted: tf.Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.elements is None and self.likelihood.axis == -1

    @property
    def has_gaps(self) -> bool:
        """Whether a position may lack the targets of only some of its channels."""
        return (
            self.likelihood.ignore_label is not None
            and _has_channels(self.likelihood, self.elements)
            and self.mean.shape[self.likelihood.axis] != 1
        )


def _has_channels(likelihood: Likelihood, elements: tf.Tensor) -> bool:
    return likelihood.link_op != "Softmax" and elements.shape.rank > 1


def _per_position(likelihood: Likelihood, elements: tf.Tensor) -> tf.Tensor:
    """Keras scores a position's channels together, so it counts only if none is ignored."""
    reduce = tf.reduce_mean if likelihood.ignore_label is None else tf.reduce_min
    return reduce(elements, likelihood.axis) if _has_channels(likelihood, elements) else elements


def completed(
    given: KerasView, mask: tf.Tensor | None, seen: Observed, class_weights: Any
) -> KerasView:
    """`given`, which holds what the user gave, under any mask, ignored labels and class weights."""
    likelihood, y, elements = given.likelihood, given.y, seen.weights
    if has_class_weights := class_weights is not None:
        elements = likelihood.training_weights(seen, class_weights)
    ignores = likelihood.ignore_label is not None
    if not (ignores or has_class_weights or mask is not None):
        return given
    unweighted = elements if ignores else None
    if ignores:
        y = tf.where(likelihood.is_ignored(y := widen(y)), tf.zeros_like(y), y)
    if mask is not None:
        y = tf.where(masks.applied(tf.ones_like(y), mask) > 0, y, tf.zeros_like(y))
        present = tf.cast(masks.applied(tf.ones_like(elements), mask), tf.int32)
        unweighted = elements if ignores else present
    weights = _per_position(likelihood, elements) if ignores or has_class_weights else given.weights
    return KerasView(likelihood, y, masks.marked(given.mean, mask), weights, elements, unweighted)


def channels_last(likelihood: Likelihood, values: tf.Tensor, rank: int) -> tf.Tensor:
    """Targets or means with their channels last. Those under the means' `rank` have none."""
    return targets.move(values, likelihood.axis, -1) if len(values.shape) == rank > 1 else values


def warn_of_gaps(what: str) -> None:
    warnings.warn(
        f"{what} takes the channels of a position together, so it leaves out each position at "
        "which any target is ignored. Keras's own elementwise metrics, and `nll`, leave out only "
        "the ignored targets.",
        stacklevel=2,
    )


def _is_ordinary(metric: keras.Metric) -> bool:
    """Whether it is Keras's own, and takes the channels to come last."""
    kind = type(metric)
    return (
        kind.__module__.startswith("keras.")
        and kind is not keras.metrics.MeanMetricWrapper
        and metric.get_config().get("axis", -1) == -1
    )


def _update(
    metric: keras.Metric,
    update: Callable[..., None],
    views: list[KerasView],
    y: tf.Tensor,
    mean: tf.Tensor,
    sample_weight: tf.Tensor | None = None,
) -> None:
    one = next((each for each in views if each.mean is mean), None)
    if one is None:
        return update(y, mean, sample_weight=sample_weight)
    likelihood, rank, is_ordinary = one.likelihood, mean.shape.rank, _is_ordinary(metric)
    elements = one.unweighted if sample_weight is None else one.elements
    # A new tensor has no mask, which the weights already hold.
    mean = tf.identity(mean)
    if is_ordinary:
        y, mean = (channels_last(likelihood, each, rank) for each in (y, mean))
    if elements is None:
        return update(y, mean, sample_weight=sample_weight)
    joins_channels = isinstance(
        metric, keras.metrics.FBetaScore | keras.metrics.CosineSimilarity | keras.metrics.IoU
    )
    if one.has_gaps and is_ordinary and not joins_channels:
        weights = channels_last(likelihood, elements, rank)
        if isinstance(metric, keras.metrics.MeanMetricWrapper):
            # It averages over the last axis before it weighs.
            y, mean = y[..., None], mean[..., None]
        return update(y, mean, sample_weight=weights)
    if one.has_gaps:
        warn_of_gaps(f"The metric '{metric.name}'")
    weights = _per_position(likelihood, elements)
    is_mean = isinstance(metric, keras.metrics.Mean)
    if is_ordinary and not is_mean and y.shape.rank == rank and not joins_channels:
        weights = tf.broadcast_to(weights[..., None], tf.shape(y)) if rank > 1 else weights
    return update(y, mean, sample_weight=weights)


@contextlib.contextmanager
def showing(views: Sequence[KerasView], metrics: list[keras.Metric]) -> Iterator[None]:
    """Inside the block, each metric is shown what suits it of the output that Keras gives it."""
    special = [each for each in views if not each.is_plain]
    with contextlib.ExitStack() as stack:
        for metric in metrics:
            update = partial(_update, metric, metric.update_state, special)
            stack.enter_context(patched(metric, "update_state", update))
        yield
