"""The equal mixture of a regression's draws: its probabilities, quantiles and CRPS."""

import copy
import itertools
import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesconv.weights.spec import Moments

# Newton's method squares the error, so a last step of this size leaves less than the rounding.
_LAST_STEP = 1e-4
# After the first number of steps every other one is a bisection, which cannot stall.
_NEWTON_STEPS, _MOST_STEPS = 6, 140
# The CRPS of whole numbers is a sum if so few of them hold all but this share at either end.
_MOST_TERMS, _TAIL = 4096, 1e-6


def log_mean_exp(terms: np.ndarray) -> np.ndarray:
    """Over the first axis."""
    top = np.nan_to_num(terms.max(0), neginf=0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(terms - top).mean(0))


class Mixture:
    """The mixture over draws of any likelihood, from each draw's probabilities.

    Each method takes and returns one float64 for each element.

    Args:
        likelihood: A `Likelihood`, whose module is built on this one.
        params: `[draws, elements, p]`.
        moments: The mixture's own.
    """

    def __init__(self, likelihood: Any, params: np.ndarray, moments: Moments) -> None:
        self._likelihood, self._parts = likelihood, self._split(params)
        self._mean, self._deviation = (
            moments.mean.astype(float),
            np.sqrt(moments.variance, dtype=float),
        )
        self._is_discrete = likelihood.is_discrete(likelihood.precise(params[:1, :1]))

    def _split(self, params: np.ndarray) -> list[np.ndarray]:
        """The arrays that it works from, each `[draws, elements, ...]`."""
        return [params]

    def _some(self, chosen: np.ndarray) -> Self:
        """The mixture at the elements of a boolean mask."""
        if chosen.all():
            return self
        new = copy.copy(self)
        new._parts = [part.compress(chosen, 1) for part in self._parts]
        new._mean, new._deviation = self._mean[chosen], self._deviation[chosen]
        return new

    def _ask(self, method: Any, y: np.ndarray) -> np.ndarray:
        params = self._likelihood.precise(self._parts[0])
        return np.asarray(method(params, tf.constant(y, params.dtype)), float)

    def log_probs(self, y: np.ndarray) -> np.ndarray:
        """Each draw's own, `[draws, elements]`."""
        return self._ask(self._likelihood.log_prob, y)

    def density(self, y: np.ndarray) -> np.ndarray:
        return np.exp(self.log_probs(y)).mean(0)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._ask(self._likelihood.cdf, y).mean(0)

    def quantile(self, q: float) -> np.ndarray:
        """The least value whose CDF is at least `q`.

        It takes Newton's steps on the probit of the CDF, which is a straight line for a Gaussian.
        A step that would leave the bracket of the values tried so far is a bisection instead.
        """
        from scipy.special import ndtri

        # By Cantelli's inequality the quantile is so near the mean, whatever the mixture.
        reach = 1.01 * self._deviation / math.sqrt(min(q, 1 - q)) + np.spacing(
            abs(np.float32(self._mean))
        )
        low, high, y = (
            self._mean - reach,
            self._mean + reach,
            self._mean + ndtri(q) * self._deviation,
        )
        if self._is_discrete:
            low, high, y = np.ceil(low) - 1, np.ceil(high), np.round(y)
        quantiles, left, rest = np.empty_like(y), np.arange(len(y)), self
        for count in range(_MOST_STEPS):
            below = np.clip(rest.cdf(y), 0, 1)
            low, high = np.where(below < q, y, low), np.where(below < q, high, y)
            probit, bisects = ndtri(below), count >= _NEWTON_STEPS and count % 2 == 0
            step = rest._whole_step if self._is_discrete else rest._step
            with np.errstate(all="ignore"):
                y, is_done = step(y, probit, ndtri(q) - probit, low, high, bisects)
            quantiles[left], goes_on = y, ~is_done & np.isfinite(y)
            if not goes_on.any():
                break
            left, y, low, high = (each[goes_on] for each in (left, y, low, high))
            rest = rest._some(goes_on)
        return quantiles + 0.0

    def _step(self, y: Any, probit: Any, gap: Any, low: Any, high: Any, bisects: bool) -> tuple:
        """The next value to try, and whether that is the answer."""
        move = gap * np.exp(-(probit**2) / 2) / (math.sqrt(2 * math.pi) * self.density(y))
        is_inside = (low <= y + move) & (y + move <= high)
        is_near = is_inside & (np.maximum(abs(gap), abs(move) / self._deviation) < _LAST_STEP)
        is_tight = high - low <= np.maximum(1e-10 * self._deviation, 2 * np.spacing(abs(y)))
        takes_move = is_near if bisects else is_inside
        return np.where(takes_move, y + move, (low + high) / 2), is_near | is_tight

    def _whole_step(
        self, y: Any, probit: Any, gap: Any, low: Any, high: Any, bisects: bool
    ) -> tuple:
        """`_step` for whole numbers, with the slope of a Gaussian."""
        aim = (low + high) / 2 if bisects else y + np.clip(gap, -2, 2) * self._deviation
        is_done = high - low <= 1
        return np.where(is_done, high, np.clip(np.ceil(aim), low + 1, high - 1)), is_done

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The integral of `(F(t) - [t >= y])²` over `t`, where `F` is the CDF."""
        if not self._is_discrete:
            return self._integrated(y)
        low, high, scores = self.quantile(_TAIL), self.quantile(1 - _TAIL), np.empty_like(y)
        if (is_wide := ~(high - low <= _MOST_TERMS)).any():
            scores[is_wide] = self._some(is_wide)._integrated(y[is_wide])
        if (few := ~is_wide).any():
            scores[few] = self._some(few)._summed(y[few], low[few], high[few])
        return scores

    def _summed(self, y: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Over the whole numbers from `low` to `high`. Beyond those, each term is 0 or 1."""
        total, below = abs(y - np.clip(y, low, high)), np.zeros_like(y)
        left, rest = np.arange(len(y)), self
        for count in range(int((high - low).max())):
            goes_on = low[left] + count < high[left]
            left, rest = left[goes_on], rest._some(goes_on)
            below[left] += rest.density(t := low[left] + count)
            total[left] += np.square(below[left] - (t >= y[left]))
        return total

    def _integrated(self, y: np.ndarray) -> np.ndarray:
        """The CRPS by Gauss-Legendre quadrature, between knots that are densest at the mean."""
        knots = self._mean + self._deviation * np.sinh(np.linspace(-6, 6, 64))[:, None]
        total, rule = np.zeros_like(y), np.transpose(np.polynomial.legendre.leggauss(4))
        for low, high in itertools.pairwise(np.sort([*knots, y], 0)):
            for node, weight in rule:
                t = low + (high - low) * (node + 1) / 2
                total += weight * (high - low) / 2 * np.square(self.cdf(t) - (t >= y))
        return total
