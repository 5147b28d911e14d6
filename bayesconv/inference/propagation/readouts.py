"""Fits the points that stand for each output's distribution, against real draws."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.predictors.moments.readout import REACH, Readout
from bayesconv.weights.spec import Moments

# The slopes are judged by cross-validation over the batches, in so many folds.
_FOLDS = 4


class OutputRows(NamedTuple):
    """Some rows of one output, where a row is an example or a position.

    Attributes:
        pairs: Under two independent draws, `[2, repeats, batches, rows, channels]`.
        moments: Each `[batches, rows, channels]`.
        correlation: The channels' correlation matrix; None where they are too many.
    """

    pairs: np.ndarray
    moments: Moments
    correlation: np.ndarray | None


def fit(
    likelihood: Likelihood, spec: tf.TensorSpec, sample: OutputRows | None, seed: int
) -> Readout:
    """`sample` is None for an output that no random weight reaches."""
    channels = spec.shape[likelihood.axis]
    points = _points(_point_count(likelihood, spec), channels, sample and sample.correlation, seed)
    readout = Readout(points, np.outer([0.0, 1, 1, 0, 0], np.ones(channels)))
    if sample is None:
        return readout
    readout = readout._replace(slopes=_slopes(sample, readout.slopes))
    if likelihood.has_classes:
        readout.slopes[2:] *= _factor(likelihood, readout, sample)
    return readout


def _point_count(likelihood: Likelihood, spec: tf.TensorSpec) -> int:
    """Points cost little beside a network, unless there is an output at every position."""
    if spec.shape.rank <= 2:
        return 128
    has_few_classes = likelihood.has_classes and spec.shape[likelihood.axis] <= 4
    return 16 if has_few_classes else 32


def _points(count: int, channels: int, correlation: np.ndarray | None, seed: int) -> np.ndarray:
    """Evenly spread standard normal points in opposite pairs, `[count, channels]`.

    Each channel has a variance of exactly 1. With up to `count / 2` channels they have exactly this
    correlation, or none; with more, along its main directions.
    """
    from scipy.stats import norm, qmc

    pairs = count // 2
    half = norm.ppf(qmc.LatinHypercube(channels, scramble=False, seed=seed).random(pairs) / 2)
    half *= np.random.default_rng(seed).choice([-1, 1], half.shape)
    half[:, :pairs] = np.linalg.qr(half[:, :pairs])[0] * np.sqrt(pairs)
    if correlation is not None:
        values, basis = np.linalg.eigh(correlation)
        half = half @ (basis * np.sqrt(np.maximum(values, 0))).T[::-1]
    half /= np.sqrt(np.mean(half**2, 0))
    return np.concatenate([half, -half])


def _is_clearly_positive(values: np.ndarray) -> bool:
    """Whether the mean of independent values is over twice its standard error."""
    return len(values) > 1 and values.mean() > 2 * values.std(ddof=1) / math.sqrt(len(values))


def _slopes(sample: OutputRows, flat: np.ndarray) -> np.ndarray:
    """Slopes of the variance, if they clearly beat the `flat` ones on held-out batches.

    Deep in a network the noise that positions share grows with the signal. The rules miss that, so
    they give too little variance to the outputs that are far from their usual value.
    """
    from scipy.optimize import nnls

    if len(sample.moments.mean) < _FOLDS:
        return flat
    mean, variance = (np.asarray(each, float) for each in sample.moments)
    true = np.mean(np.square(sample.pairs[0] - sample.pairs[1]), 0, dtype=float) / 2
    centre, deviation = mean.mean((0, 1)), mean.std((0, 1)) + 1e-12
    z = np.clip((mean - centre) / deviation, -REACH, REACH)
    terms = variance[..., None] * np.stack([np.ones_like(z), z.clip(0), (-z).clip(0)], -1)

    def fitted(batches: slice | np.ndarray) -> np.ndarray:
        each = range(len(centre))
        rows = ((terms[batches, :, c].reshape(-1, 3), true[batches, :, c].ravel()) for c in each)
        return np.array([nnls(*pair)[0] for pair in rows])

    def losses(given: np.ndarray) -> np.ndarray:
        """Each batch's NLL, doubled, for Gaussians of the given variance."""
        given = np.maximum(given, 0.1 * variance) + 1e-30
        return np.mean(np.log(given) + true / given, (1, 2))

    held_out, folds = np.empty_like(true), np.arange(len(mean)) % _FOLDS
    for own in folds == np.arange(_FOLDS)[:, None]:
        held_out[own] = np.sum(terms[own] * fitted(~own), -1)
    if not _is_clearly_positive(losses(variance) - losses(held_out)):
        return flat
    factor, up, down = fitted(slice(None)).T
    return np.stack([centre, deviation, np.maximum(factor, 0.1), up, down])


def _factor(likelihood: Likelihood, readout: Readout, sample: OutputRows) -> float:
    """The factor on the logits' variance under which the probabilities vary as much as they should.

    One correlation serves all examples, and underrates the rivalry of each one's likeliest classes.
    """
    from scipy.optimize import minimize_scalar

    def probabilities(logits: Any) -> np.ndarray:
        rows = tf.reshape(logits, [-1, logits.shape[-1]])
        means = likelihood.mean(likelihood.parameters(rows))
        return np.asarray(means, "float64").reshape(logits.shape)

    first, second = probabilities(sample.pairs)
    true = np.mean(np.square(first - second), (-2, -1)) / 2

    def ours(log_factor: float) -> np.ndarray:
        each = zip(sample.moments.mean, sample.moments.variance * math.exp(log_factor), strict=True)
        batches = (readout(Moments(*map(tf.constant, batch)), -1) for batch in each)
        return np.array([probabilities(logits).var(0).mean() for logits in batches])

    # A draw and its mirror image are neighbours among the repeats, and not independent.
    errors = np.ravel((true - ours(0)).reshape(-1, 2, true.shape[1]).mean(1))
    if not (_is_clearly_positive(errors) or _is_clearly_positive(-errors)):
        return 1.0
    search = {"bounds": (-1.5, 1.5), "options": {"xatol": 0.02}}
    return math.exp(minimize_scalar(lambda at: abs(ours(at).mean() - true.mean()), **search).x)
