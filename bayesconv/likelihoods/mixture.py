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
# After `_NEWTON_STEPS`, every other step is a bisection. `_MOST_STEPS` then halves the bracket 67
# times, which is more than the 53 bits of a float64.
_NEWTON_STEPS, _MOST_STEPS = 6, 140
# The CRPS of whole numbers is a sum over all but a share `_TAIL` at either end. Past `_MOST_TERMS`
# terms it is an integral instead, which bounds the time.
_MOST_TERMS, _TAIL = 4096, 1e-6


def log_mean_exp(terms: np.ndarray) -> np.ndarray:
    """The log of the mean of `exp(terms)` over the first axis, without overflow."""
    top = np.nan_to_num(terms.max(0), neginf=0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(terms - top).mean(0))


class Mixture:
    """The mixture over draws of any likelihood, from each draw's probabilities.

    Each method takes and returns one float64 for each element.

    Args:
        likelihood: A `Likelihood`, whose module is built on this one.
        params: `[draws, elements, p]`.
        moments: The mixture's mean and variance.
    """

    def __init__(self, likelihood: Any, params: np.ndarray, moments: Moments) -> None:
        self._likelihood, self._parts = likelihood, self._split(params)
        self._mean = moments.mean.astype(float)
        self._deviation = np.sqrt(moments.variance, dtype=float)
        self._is_discrete = likelihood.is_discrete(likelihood.precise(params[:1, :1]))

    def _split(self, params: np.ndarray) -> list[np.ndarray]:
        """The parameters as the methods read them, each `[draws, elements, ...]`."""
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
        """Each draw's log-probability of `y`, `[draws, elements]`."""
        return self._ask(self._likelihood.log_prob, y)

    def density(self, y: np.ndarray) -> np.ndarray:
        return np.exp(self.log_probs(y)).mean(0)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._ask(self._likelihood.cdf, y).mean(0)

    def quantile(self, q: float) -> np.ndarray:
        """The least value whose CDF is at least `q`.

        Newton's method solves `g(y) = Φ⁻¹(q)` for the probit `g = Φ⁻¹(F)` of the CDF `F`, which is
        a straight line for a Gaussian. Its slope is `F' / φ(g)`. Whole numbers take a Gaussian's
        slope. A step that would leave the bracket of the values tried so far is a bisection.
        """
        from scipy.special import ndtri

        # By Chebyshev's inequality, at most a share `1 / k²` lies `k` deviations from the mean.
        # The margins allow for moments that were rounded to float32.
        reach = 1.01 * self._deviation / math.sqrt(min(q, 1 - q))
        reach += np.spacing(abs(np.float32(self._mean)))
        low, high = self._mean - reach, self._mean + reach
        y = self._mean + ndtri(q) * self._deviation
        if self._is_discrete:
            low, high, y = np.ceil(low) - 1, np.ceil(high), np.round(y)
        quantiles, left, rest = np.empty_like(y), np.arange(len(y)), self
        for count in range(_MOST_STEPS):
            below, deviation = np.clip(rest.cdf(y), 0, 1), rest._deviation
            low, high = np.where(below < q, y, low), np.where(below < q, high, y)
            gap, middle = ndtri(q) - (probit := ndtri(below)), (low + high) / 2
            bisects = count >= _NEWTON_STEPS and count % 2 == 0
            with np.errstate(all="ignore"):
                if self._is_discrete:
                    # The gap is infinite where the CDF is 0 or 1.
                    aim = middle if bisects else y + np.clip(gap, -2, 2) * deviation
                    is_done = high - low <= 1
                    y = np.where(is_done, high, np.clip(np.ceil(aim), low + 1, high - 1))
                else:
                    move = gap * np.exp(-(probit**2) / 2) / math.sqrt(2 * math.pi) / rest.density(y)
                    is_inside = (low <= y + move) & (y + move <= high)
                    is_near = is_inside & (np.maximum(abs(gap), abs(move) / deviation) < _LAST_STEP)
                    # Where the CDF is flat or jumps, only the bracket's width can end the search.
                    is_tight = high - low <= np.maximum(1e-10 * deviation, 2 * np.spacing(abs(y)))
                    y = np.where(is_near if bisects else is_inside, y + move, middle)
                    is_done = is_near | is_tight
            quantiles[left], goes_on = y, ~is_done & np.isfinite(y)
            if not goes_on.any():
                break
            left, y, low, high = (each[goes_on] for each in (left, y, low, high))
            rest = rest._some(goes_on)
        return quantiles + 0.0  # Turns -0.0 into 0.0.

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
        """The CRPS as a sum from `low` to `high`. Outside that range, each term is 0 or 1."""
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
        # The knots reach `sinh(6)`, or 200 deviations, and so take in heavy tails.
        knots = self._mean + self._deviation * np.sinh(np.linspace(-6, 6, 64))[:, None]
        total, rule = np.zeros_like(y), np.transpose(np.polynomial.legendre.leggauss(4))
        for low, high in itertools.pairwise(np.sort([*knots, y], 0)):
            for node, weight in rule:
                t = low + (high - low) * (node + 1) / 2
                total += weight * (high - low) / 2 * np.square(self.cdf(t) - (t >= y))
        return total
