"""Fits the spread of some draws, and a temperature or a noise scale, to labelled data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration.adjustment import Adjustment
from bayesconv.engine.runner import Runner
from bayesconv.layers.base import fold, unfold
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import Outputs, checked
from bayesconv.metrics.scores import as_counts, scored
from bayesconv.network import stateful
from bayesconv.ops import execution
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import data
from bayesconv.utils.arrays import widen
from bayesconv.utils.progress import Bar, progress
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Array

# Bounds a fit's time and memory: it reads so many outputs, from random rows, or else so many rows.
_NUMBERS, _LEAST_ROWS = 2**20, 2000
# Bounds the logarithm of a temperature. A noise scale can so be off by a million either way.
_REACH = 14.0
# The spreads that are tried first, each a quarter of the one before. 1 must be among them.
_SPREADS = 16 / 4.0 ** np.arange(20)
# Scores that differ by fewer nats than this count as equal. A temperature's logarithm is found to
# 0.005, which can cost a Gaussian's NLL about its square.
TIE = 2e-5


class Rows(NamedTuple):
    """Some examples or positions of one output, with their targets.

    Attributes:
        outputs: `[draws, rows, channels]`.
        targets: As the likelihood's `log_prob` takes them.
        weights: One for each of their elements.
    """

    likelihood: Likelihood
    outputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, order=True)
class Fit:
    """An adjustment and how well it does. The better of two is the lesser.

    Attributes:
        score: The NLL per element, plus a little for a temperature's prior.
        losses: Each row's share in that NLL, which is their mean.
    """

    score: float
    adjustment: Adjustment
    losses: np.ndarray = field(compare=False)


def is_clearly_better(first: Sequence[Fit], second: Sequence[Fit]) -> bool:
    """Whether the summed score is lower by more than twice its standard error, on the same rows.

    A change of spread has to pass this, since on a few hundred examples one often wins by chance.
    """
    pairs = list(zip(first, second, strict=True))
    variance = sum(np.var(a.losses - b.losses) / len(a.losses) for a, b in pairs)
    return sum(b.score - a.score for a, b in pairs) > 2 * math.sqrt(variance)


def _as_rows(
    likelihood: Likelihood, y: tf.Tensor, target: object, weight: object
) -> list[np.ndarray]:
    """Outputs `[draws, n, ...]`, targets and weights, each with the labelled positions first."""
    y = np.asarray(widen(y))
    if not np.isfinite(y).all():
        raise FloatingPointError("The network's outputs are not finite, so nothing can be fitted.")
    observed = checked(likelihood, target, likelihood.parameters(tf.constant(y[0])), weight)
    targets, weights = np.asarray(observed.values), np.asarray(observed.weights)
    # Where a whole example is one element, it is one row.
    leading = y.ndim - 2 if weights.ndim >= y.ndim - 2 > 1 else 1
    if likelihood.axis == 1 and leading > 1:
        y = np.moveaxis(y, 2, -1)
        if weights.ndim > leading:
            targets, weights = (np.moveaxis(a, 1, leading) for a in (targets, weights))
    targets, weights = (a.reshape(-1, *a.shape[leading:]) for a in (targets, weights))
    y = y.reshape(len(y), -1, *y.shape[leading + 1 :]).swapaxes(0, 1)
    return data.take([y, targets, weights], weights.reshape(len(weights), -1).any(1))


def collect(
    runners: Sequence[Runner],
    outputs: Outputs,
    batches: Iterable[data.Batch],
    verbose: bool = False,
) -> list[Rows]:
    """For each likelihood, a bounded sample of rows under all the draws of all the runners."""
    stateful.refuse(runners[0].program.net, "a fit to targets")
    draws, samples = sum(each.size for each in runners), [Reservoir() for _ in outputs.likelihoods]

    def add(batch: data.Batch, bar: Bar) -> None:
        predicted = data.concatenate([each(batch.x, None, bar) for each in runners])
        weights = outputs.under_masks(batch.sample_weight, runners[0].masks(batch.x))
        each = outputs.likelihoods, outputs.flat(predicted), *outputs.targets(batch.y, weights)
        for sample, *parts in zip(samples, *each, strict=True):
            if len((rows := _as_rows(*parts))[0]):
                sample.add(rows, max(_NUMBERS // rows[0][0].size, _LEAST_ROWS))

    with progress(None, "Fitting", verbose) as bar:
        for block in batches:
            if block.y is None:
                raise ValueError("`y` must hold the targets of the examples `x`. Received: y=None")
            outputs.check((trace := runners[0].trace(block.x)).heads)
            size = execution.current().examples_per_block(draws, trace.output_bytes)
            for batch in block.split(size):
                add(batch, bar)
    if any(sample.rows is None for sample in samples):
        raise ValueError("`y` must hold a target to fit. Received: only ignored or masked ones")
    return [
        Rows(likelihood, np.ascontiguousarray(sample.rows[0].swapaxes(0, 1)), *sample.rows[1:])
        for likelihood, sample in zip(outputs.likelihoods, samples, strict=True)
    ]


def best_temperature(rows: Rows, *, is_free: bool = True) -> Fit:
    """The temperature, or the factor on the noise, under which the mixture of the draws does best.

    A temperature's logarithm has a standard normal prior. Without one, held-out data that is all
    classified rightly would send it to zero.
    """
    likelihood = rows.likelihood
    params = unfold(likelihood.parameters(fold(tf.constant(rows.outputs))), len(rows.outputs))
    return fit_parameters(likelihood, params, rows.targets, rows.weights, is_free)


def fit_parameters(
    likelihood: Likelihood,
    params: Array,
    targets: Array,
    weights: np.ndarray,
    is_free: bool,
    least: Any = 0.0,
) -> Fit:
    """`best_temperature`, from parameters `[draws, rows, ...]` whose elements end in any channels.

    Without `is_free` it only scores a temperature of 1. A fitted one is no smaller than `least`.
    """
    from scipy.optimize import minimize_scalar

    if likelihood.per_output():
        return _fit_each_output(likelihood.per_output(), params, targets, weights, is_free, least)
    params, targets, draws = tf.constant(params), tf.constant(targets), len(params)
    # The prior adds `log(T)² / 2` to the summed NLL, and the score is a mean.
    prior = likelihood.has_classes / (2 * as_counts(weights).sum())

    def fit(log_temperature: float) -> Fit:
        temperature = math.exp(log_temperature)
        terms = likelihood.log_prob(likelihood.broaden(params, temperature), targets)
        nll = math.log(draws) - np.asarray(tf.reduce_logsumexp(terms, 0), "float64")
        weighted = np.fmin(nll, np.finfo("float32").max) * weights
        losses = weighted.reshape(len(weighted), -1).sum(1) * (len(weighted) / weights.sum())
        score = float(losses.mean() + prior * log_temperature**2)
        return Fit(score, Adjustment(temperature=temperature), losses)

    if not is_free or likelihood.broaden(params, 2.0) is params:
        return fit(0)
    lowest = math.log(least) if least else -_REACH
    search = {"bounds": (lowest, _REACH), "options": {"xatol": 0.005}}
    return min(fit(max(lowest, 0)), fit(minimize_scalar(lambda v: fit(v).score, **search).x))


def _fit_each_output(
    likelihoods: list[Likelihood],
    params: Array,
    targets: Array,
    weights: np.ndarray,
    is_free: bool,
    least: Any,
) -> Fit:
    """The score is a sum over the outputs, so each one's factor can be fitted alone."""
    losses, factors = np.zeros(len(weights)), []
    for index, alone in enumerate(likelihoods):
        if not (own := weights[..., index]).any():
            raise ValueError(f"`y` must hold a target of each output. Received: none of {index}")
        limits = is_free, np.broadcast_to(least, len(likelihoods))[index]
        fitted = fit_parameters(alone, params[..., index, :], targets[..., index], own, *limits)
        losses += fitted.losses * own.sum() / weights.sum()
        factors.append(fitted.adjustment.temperature)
    return Fit(float(losses.mean()), Adjustment(temperature=tuple(factors)), losses)


def _spreads(rows: Rows, centre: np.ndarray, about_plain: bool) -> list[Fit]:
    """Fits at a range of spreads about one centre, none and the draws' own among them."""
    from scipy.optimize import minimize_scalar

    deviations, fits = rows.outputs - centre, []

    def score(spread: float) -> float:
        outputs = centre + float(spread) * deviations if spread else centre
        tempered = best_temperature(rows._replace(outputs=outputs))
        is_plain = about_plain and bool(spread != 1)
        made = tempered.adjustment._replace(spread=float(spread), about_plain=is_plain)
        fits.append(replace(tempered, adjustment=made))
        return tempered.score

    without = score(0)
    for spread in _SPREADS:
        if abs(score(spread) - without) < TIE and spread <= 1:
            break
    if (best := min(fits)).score < without - TIE:
        near = best.adjustment.spread  # Its neighbours are a factor of 2² away.
        minimize_scalar(lambda step: score(near * 2**step), bounds=(-2, 2), options={"xatol": 0.1})
    return fits


def _best_shift(rows: Rows) -> np.ndarray:
    """What to add to each channel's logits, so that each class is as likely as it is frequent.

    Training on weighted or resampled classes tilts the logits (Alexandari et al. 2020). The shift
    undoes the likelihood's own class weights, unless one that is fitted does clearly better.
    """
    from scipy.optimize import minimize

    likelihood, count = rows.likelihood, as_counts(rows.weights).sum()
    outputs, targets = (tf.constant(a, tf.float64) for a in (rows.outputs, rows.targets))
    known = -likelihood.training_bias(outputs.shape[-1] if outputs.shape.rank > 2 else 1)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        """The log of the temperature and the further shifts have standard normal priors."""
        with tf.GradientTape() as tape:
            tape.watch(free := tf.constant(values))
            logits = outputs * tf.exp(-free[0]) + known + free[1:]
            params = unfold(likelihood.parameters(fold(logits)), len(outputs))
            logs = tf.reduce_logsumexp(likelihood.log_prob(params, targets), 0)
            total = tf.reduce_sum(free**2) / 2 - tf.reduce_sum(logs * as_counts(rows.weights))
        return float(total) / count, tape.gradient(total, free).numpy() / count

    def shifted(by: np.ndarray) -> Fit:
        return best_temperature(rows._replace(outputs=rows.outputs + by.astype(rows.outputs.dtype)))

    optimum = minimize(loss, np.zeros(len(known) + 1), jac=True, method="L-BFGS-B").x
    fitted = (known + optimum[1:]) * math.exp(optimum[0])
    # Each fitted number gains half a nat by chance alone (Wilks's theorem).
    free = replace(free := shifted(fitted), score=free.score + len(known) / (2 * count))
    return fitted if is_clearly_better([free], [shifted(known)]) else known


def best_adjustment(rows: Rows, *, has_plain: bool) -> Adjustment:
    """The best shift, spread and temperature. With `has_plain`, the last draw is the plain one.

    The draws' own spread stays unless another is clearly better. Among equal spreads the nearest to
    1 wins. So where a spread of 0 is best, a trace stays, by which examples can still be ranked.
    """
    shift = _best_shift(rows) if rows.likelihood.has_classes else np.zeros(1)
    rows = rows._replace(outputs=rows.outputs + shift.astype(rows.outputs.dtype))
    own = rows._replace(outputs=rows.outputs[:-1]) if has_plain else rows
    mean, plain = own.outputs.mean(0, keepdims=True), rows.outputs[-1:]
    fits = _spreads(own, mean, about_plain=False)
    # Where the centres differ only by rounding, the mean spares each prediction a plain pass.
    if has_plain and not np.allclose(plain, mean, 1e-4, 1e-4 * np.abs(plain).max()):
        fits += _spreads(own, plain, about_plain=True)
    unchanged = next(fit for fit in fits if fit.adjustment.spread == 1)
    narrow = [fit for fit in fits if fit.adjustment.spread <= 1]
    fits = fits if is_clearly_better([min(fits)], [min(narrow)]) else narrow
    fits = fits if is_clearly_better([min(fits)], [unchanged]) else [unchanged]
    least = min(fits).score
    equals = (fit.adjustment for fit in fits if fit.score <= least + TIE)
    best = min(equals, key=lambda one: abs(math.log(one.spread)) if one.spread else math.inf)
    return best._replace(shift=tuple(shift.tolist()) if shift.any() else ())


def fit_temperature(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Finds the divisor of every draw's logits that gives the least NLL.

    Args:
        p: A prediction of held-out examples, made with `keep_draws=True`.
        y: Their labels.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The `temperature=` for `predict_distribution` and `export`.

    Raises:
        ValueError: If `p` is a regression's, or has not kept its draws.

    References:
        Guo et al. (2017). On calibration of modern neural networks.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> p = bc.Prediction.from_outputs(np.log([[[0.9, 0.1]] * 4]), "categorical")
        >>> round(bc.calibration.fit_temperature(p, [0, 0, 0, 1]), 2)  # Right only 3 times in 4.
        2.0
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    rows, weights = scored(p, y, mask, classes=True)
    likelihood, rows = p.likelihood, (rows * weights[..., None])[counted := weights > 0]
    logits = likelihood.precise(p.draws[:, counted])

    def nll(log_temperature: float) -> float:
        logs = likelihood.class_log_probs(likelihood.broaden(logits, math.exp(log_temperature)))
        return -(rows * logsumexp(logs, 0)).sum(-1).mean()

    # Without bounds, labels that are all predicted rightly would send the temperature to zero.
    return math.exp(minimize_scalar(nll, bounds=(-5, 5), method="bounded").x)
