"""Chooses the precision of the Laplace approximation's prior."""

import functools
import math
from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from bayesconv.calibration import fitting
from bayesconv.calibration.fitting import Fit
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils.types import Arrays

# On the training inputs the draws may give a logit the first variance, which softens probabilities
# as a temperature of 1.04 does: little enough for a network that is too unsure already. One that
# has memorised its data is too sure of new data, so it is allowed up to the second.
_LOGIT_VARIANCE, _MEMORISED_VARIANCE = 0.1, 0.5
# It counts as memorising once its uncertain cases have, on average, less variance than this.
_LITTLE_VARIANCE = 0.1
# To any other likelihood they may add this share of the noise's variance: 12% to an interval.
_NOISE_SHARE = 0.25
# Each class gets so much variance, or a network that is certain would leave nothing to weigh by.
_LEAST_VARIANCE = 1e-6
# With fewer labels for each weight, a linear classifier may separate them, and is not trusted.
_LABELS_PER_WEIGHT = 5
# A search takes at most so many steps, each of which runs draws. On held-out data, a step changes
# the precision by this ratio, and so the prior's deviation by a factor of 2.
_STEPS, _RATIO = 8, 4.0


def determined(eigenvalues: Collection[np.ndarray], precision: float) -> float:
    """The number of directions that the data determines, and not the prior: MacKay's γ (1992)."""
    return sum((v / (v + precision)).sum() for v in eigenvalues)


def of_most_evidence(eigenvalues: Collection[np.ndarray], squared_norm: float) -> float:
    """The precision λ, within `exp(±20)`, of the highest marginal likelihood.

    Up to a constant, twice its logarithm is `-λ |w|² - Σ log(1 + v / λ)`, over the curvature's
    eigenvalues `v`. That is concave in `log λ`, with the slope `γ - λ |w|²`.
    """
    from scipy.optimize import brentq

    def slope(log_precision: float) -> float:
        precision = math.exp(log_precision)
        return determined(eigenvalues, precision) - precision * squared_norm

    is_inside = slope(-20) > 0 > slope(20)
    return math.exp(brentq(slope, -20, 20, xtol=1e-6) if is_inside else math.copysign(20, slope(0)))


def has_enough(likelihood: Likelihood, y: tf.Tensor, numbers: float, weights: int) -> bool:
    """Whether so many numbers in outputs like `y` determine the weights of a linear model.

    A class tells far less than a real value does, and one that is certain tells nothing.
    """
    if not likelihood.has_classes:
        return numbers > weights
    d, u = likelihood.fisher(tf.cast(y, tf.float64))
    label_variance = 2 * np.mean(d) if u is None else np.mean(d * (1 - d))
    labels = numbers if u is None else numbers / y.shape[likelihood.axis]
    return labels >= _LABELS_PER_WEIGHT * weights and label_variance * numbers >= weights / 2


def _excess(likelihood: Likelihood, y: np.ndarray) -> float:
    """The variance of outputs `[draws, n, ...]` over what is allowed, weighted by their effect."""
    shifts = y - (centre := y.mean(0, "float64"))
    axis = likelihood.axis + (likelihood.axis > 0)
    d, u = likelihood.fisher(tf.constant(centre))
    d, allowed = np.asarray(d)[None], _NOISE_SHARE * centre.size
    if likelihood.has_classes:
        d = d + _LEAST_VARIANCE
        # The chance that two labels drawn for one element differ.
        label_variance = 2 * d
        if u is not None:
            d = d / d.sum(axis, keepdims=True)
            shifts = shifts - (d * shifts).sum(axis, keepdims=True)
            label_variance = (d * (1 - d)).sum(axis)
        typical = np.average(label_variance, weights=label_variance)
        variance = np.interp(typical, [0, _LITTLE_VARIANCE], [_MEMORISED_VARIANCE, _LOGIT_VARIANCE])
        allowed = variance * label_variance.sum()
    return float((d * shifts**2).sum() / len(y) / allowed)


def harmless(least: float, outputs: Outputs, run: Callable[[float], Arrays]) -> float:
    """The lowest precision from `least` on whose draws leave the network's answers nearly alone.

    The marginal likelihood trusts the curvature, and a network that fits its training set exactly
    has next to none. `run(precision)` gives the outputs of some draws on some training inputs.
    """
    from scipy.optimize import brentq

    @functools.cache
    def log_excess(log_precision: float) -> float:
        pairs = zip(outputs.likelihoods, outputs.flat(run(math.exp(log_precision))), strict=True)
        return math.log(max(*(_excess(one, np.asarray(y)) for one, y in pairs), 1e-30))

    low = high = math.log(least)
    # The variance falls as the precision rises, and at most in proportion.
    for _ in range(_STEPS):
        if (over := log_excess(high)) <= 0:
            return least if low == high else math.exp(brentq(log_excess, low, high, xtol=0.1))
        low, high = high, high + 2 * over + 0.1
    return math.exp(high)


def of_least_nll(start: float, fit: Callable[[float], list[Fit]]) -> float:
    """Walks down or up from `start` while the held-out score improves, if the whole gain is clear.

    `fit` is asked for some precisions more than once, so it should cache its results.
    """
    best = start
    for ratio in (1 / _RATIO, _RATIO):
        for _ in range(_STEPS):
            here, there = (sum(each.score for each in fit(at)) for at in (best, best * ratio))
            if there > here - 5 * fitting.TIE:
                break
            best *= ratio
    return best if fitting.is_clearly_better(fit(best), fit(start)) else start
