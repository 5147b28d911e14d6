"""A bounded sample of an output's targets that keeps each example's together.

The pixels of one image err together, so a standard error has to count examples.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesconv.calibration.fitting import Fit, fit_parameters
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.base import Observed

# Bounds a fit's time: about so many targets of each output are read, at random positions.
_TARGETS = 16_000


class Picked(NamedTuple):
    """Some targets and their weights, as `[examples, positions, channels, ...]`.

    Attributes:
        params: The likelihood's parameters, `[examples, positions, channels, draws, p]`.
    """

    params: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    def fit(self, likelihood: Likelihood, is_free: bool = True, least: Any = 0.0) -> Fit:
        """`fit_parameters`, with a loss for each example."""
        params = np.moveaxis(self.params, 3, 0)
        return fit_parameters(likelihood, params, self.values, self.weights, is_free, least)

    def joined(self, others: Sequence["Picked"]) -> "Picked":
        """These targets under their own draws and those of `others`."""
        return self._replace(params=np.concatenate([each.params for each in (self, *others)], 3))


def standard_error(first: np.ndarray, second: np.ndarray) -> float:
    """The standard error of the mean difference between two losses on the same examples."""
    return float(np.std(first - second) / math.sqrt(len(first)))


def is_clearly_under(losses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the mean loss is lower by two standard errors, which is no chance."""
    return others.mean() - losses.mean() > 2 * standard_error(losses, others)


def pick(
    likelihood: Likelihood, params: Any, observed: Observed, rows: np.ndarray, total: int
) -> Picked:
    """Picks targets from the examples `rows`, of `total` in all. `params` is `[draws, n, ...]`.

    Channels count as positions, unless each has a noise scale of its own.
    """
    weights = np.asarray(observed.weights, float)
    channels, rank = len(likelihood.per_output()) or 1, weights.ndim

    def by_position(a: np.ndarray) -> np.ndarray:
        a = np.moveaxis(a, 1, rank - 1) if channels > 1 and likelihood.axis == 1 else a
        return a.reshape(len(a), -1, channels, *a.shape[rank:])

    parts = np.moveaxis(params, 0, -2), np.asarray(observed.values), weights
    whole = Picked(*map(by_position, parts))
    count, is_present = max(_TARGETS // (total * channels), 1), whole.weights.any(2)
    if count >= is_present.shape[1]:
        return whole
    # Positions with targets are picked first, and weighted up for the example's other targets.
    lots = np.array([np.random.default_rng(row).random(is_present.shape[1]) for row in rows])
    lots -= is_present
    chosen = np.arange(len(rows))[:, None], np.argpartition(lots, count)[:, :count]
    factors = np.maximum(is_present.sum(1) / count, 1)[:, None, None]
    return Picked(whole.params[chosen], whole.values[chosen], whole.weights[chosen] * factors)
