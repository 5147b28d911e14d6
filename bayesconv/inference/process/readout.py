"""From a user's targets to those of a regression, and from its moments back to outputs.

Classes are regressed on as 0 and 1 (Rasmussen and Williams 2006, section 6.5), and a fitted `Link`
makes logits of the result.
"""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.calibration.fitting import fit_parameters
from bayesconv.inference import targets
from bayesconv.inference.process.link import Link, ToLogits
from bayesconv.layers.scaling import ToRawUnits
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import checked
from bayesconv.predictors import points
from bayesconv.utils import checks, data
from bayesconv.utils.standardization import ChannelStatistics

# Labels are smoothed by so many examples' worth, since a perfect score would send the gains to
# infinity.
_SMOOTHING = 0.5
# At most this share of a regression's usual variance is epistemic. With less noise about them, the
# few points that stand for the posterior would no longer blend into a smooth density.
_MOST_EPISTEMIC = 0.75
# Bounds the time of a calibration: it reads about so many targets.
_TARGETS = 40_000


class Unsuited(ValueError):
    """The closed form cannot serve this job, though trained networks may."""


class Targets(NamedTuple):
    """The checked targets of one output.

    Attributes:
        observed: As the likelihood's `log_prob` takes them.
        values: `[n, outputs]`: a regression's own, or each class's indicator.
        weights: `[n]`, whose mean is 1 where they are not 0.
    """

    likelihood: Likelihood
    observed: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, likelihood: Any, y: Any, sample_weight: Any, width: int | None) -> Self:
        """`width` is the number of outputs; by default as many as the targets need."""
        if not (
            getattr(likelihood, "has_classes", False) or getattr(likelihood, "has_one_scale", False)
        ):
            rule = "be 'categorical', 'bernoulli', 'gaussian' or 'student_t', for a closed form"
            raise Unsuited(*checks.refuse("likelihood", rule, type(likelihood).__name__).args)
        if not isinstance(y, np.ndarray) or y.ndim > 2:
            rule = "be one array, `[n]` or `[n, outputs]`, for a closed form"
            raise Unsuited(*checks.refuse("y", rule, getattr(y, "shape", type(y))).args)
        y = (likelihood := likelihood.for_labels(y)).numbered(y)
        like = tf.zeros([len(y), width or targets.width(likelihood, y)], tf.float64)
        seen = checked(likelihood, y, likelihood.parameters(like), sample_weight)
        observed, weights = np.asarray(seen.values), np.reshape(seen.weights, [len(y), -1])
        if np.ptp(weights, 1).any():
            rule = "have all of an example's targets or none, at one weight, for a closed form"
            raise Unsuited(*checks.refuse("y", rule, f"example {np.ptp(weights, 1).argmax()}").args)
        values, weights = observed if observed.ndim == 2 else observed[..., 1], weights[:, 0]
        return cls(
            likelihood,
            observed,
            values,
            weights / (weights[weights > 0].mean() if weights.any() else 1),
        )

    def units(self, weights: np.ndarray) -> ChannelStatistics:
        """The prior mean, and the unit in which the regression works."""
        units = ChannelStatistics.of(self.values, weights[:, None], -1)
        is_scaled = (units.deviation > 0) & (not self.likelihood.has_classes)
        return units._replace(deviation=np.where(is_scaled, units.deviation, 1))


def _to_logits(
    given: Targets, moments: np.ndarray, centre: np.ndarray, amplitude: np.ndarray
) -> keras.Layer:
    """The layer whose gains and shifts do best on these moments. Its other settings are given.

    Only separate labels get a shift, under a standard normal prior: a rare one needs it.
    """
    from scipy.optimize import minimize

    likelihood, count = given.likelihood, len(moments)
    share, are_apart = _SMOOTHING / count, not likelihood.joins_channels
    smoothed = (1 - share) * given.observed + share / given.observed.shape[-1]
    smoothed *= given.weights.reshape(-1, *[1] * (smoothed.ndim - 1))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        with tf.GradientTape() as tape:
            tape.watch(free := tf.constant(values))
            link = Link(centre, amplitude, tf.exp(free[:2]), free[2:] if are_apart else None)
            logits = points.spread(*link(tf.constant(moments)))
            logs = tf.reduce_logsumexp(
                likelihood.class_log_probs(likelihood.read_outputs(logits)), 0
            )
            total = tf.reduce_sum(free[2:] ** 2) / 2 - tf.reduce_sum(smoothed * logs)
        return float(total) / count, tape.gradient(total, free).numpy() / count

    start = np.r_[1.0, -1.0, np.zeros(len(centre) * are_apart)]
    best = minimize(loss, start, jac=True, bounds=[(-5, 5)] * len(start), tol=1e-4).x
    link = Link(centre, amplitude, np.exp(best[:2]), best[2:] if are_apart else None)
    return ToLogits.holding({k: v for k, v in link._asdict().items() if v is not None})


def _with_noise(given: Targets, outputs: tf.Tensor, start: np.ndarray) -> Likelihood:
    """The likelihood with the noise scale that does best about these outputs, unless it has one."""
    if given.likelihood.has_given_scale:
        return given.likelihood
    likelihood = given.likelihood.for_deviation(start)
    weights = np.broadcast_to(given.weights[:, None], given.observed.shape)
    fit = fit_parameters(
        likelihood, likelihood.read_outputs(outputs), given.observed, weights, True
    )
    return likelihood.calibrated(fit.adjustment.temperature)


def calibrated(
    given: Targets, units: ChannelStatistics, moments: np.ndarray, ridge: float, scores: np.ndarray
) -> tuple[keras.Layer, Likelihood]:
    """The layer that takes the posterior's means and deviations to outputs, and their likelihood.

    The prior's amplitude scales all the deviations, and no mean. It is the one that suits the
    errors of `moments`, the predictions of the examples that were left out, each weighted by its
    score.
    """
    rows = np.flatnonzero(scores)
    rows = rows[:: -(-given.values[rows].size // _TARGETS)]
    given = Targets(given.likelihood, *data.take([given.observed, given.values, scores], rows))
    mean, deviation = np.split(moments := moments[rows], 2, 1)
    squares = np.square(units.mean + units.deviation * mean - given.values) / (deviation**2 + ridge)
    squares = np.average(squares, 0, given.weights) + 1e-12 * units.deviation**2
    if given.likelihood.has_classes:
        pooled = (
            np.full_like(squares, squares.mean()) if given.likelihood.joins_channels else squares
        )
        return _to_logits(given, moments, units.mean, np.sqrt(pooled)), given.likelihood
    amplitude = np.sqrt(squares * min(_MOST_EPISTEMIC * (1 + ridge / np.mean(deviation**2)), 1))
    shift, scale = np.r_[units.mean, 0 * amplitude], np.r_[units.deviation, amplitude]
    outputs = points.spread(*tf.split(shift + scale * moments, 2, 1))
    layer = ToRawUnits(shift.tolist(), scale.tolist(), dtype=units.dtype)
    return layer, _with_noise(given, outputs, amplitude)
