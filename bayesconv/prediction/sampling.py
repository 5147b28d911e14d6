"""How a predictor's draws depend on one another, and the Monte Carlo error that follows."""

import math
from typing import NamedTuple

import numpy as np

from bayesconv.likelihoods import Likelihood
from bayesconv.utils.types import Array

# Each group takes as much memory as a prediction's mean.
_MOST_GROUPS = 8
# So many chains give the error three degrees of freedom. Fewer are cut into stretches.
_ENOUGH_CHAINS = 4


class Sampling(NamedTuple):
    """The default is a fixed mixture, such as an ensemble.

    Attributes:
        is_sample: Whether the draws stand for a distribution, whose mutual information they
            understate by chance.
        groups: Where draws are dependent, each one's group. Groups are nearly independent.
    """

    is_sample: bool = False
    groups: list[int] | None = None

    @classmethod
    def of_chains(cls, draws: int, chains: int) -> "Sampling":
        """Groups draws `[draws, chains]` for the method of batch means."""
        stretches = 1 if chains >= _ENOUGH_CHAINS else min(math.ceil(_MOST_GROUPS / chains), draws)
        stretch = np.arange(draws)[:, None] * stretches // draws
        groups = np.arange(chains) % _MOST_GROUPS * stretches + stretch
        return cls(True, groups.ravel().tolist())

    @classmethod
    def of_pairs(cls, draws: int) -> "Sampling":
        """Groups draws in opposite pairs, of which an odd number ends in a set of three."""
        pairs = np.minimum(np.arange(draws) // 2, max(draws // 2 - 1, 0))
        return cls(False, (pairs % _MOST_GROUPS).tolist())


class GroupMeans:
    """Sums the predictive means of each group of draws, for a block of examples."""

    def __init__(self, likelihood: Likelihood, groups: list[int], examples: int) -> None:
        self._likelihood, self._groups, self._examples = likelihood, np.array(groups), examples
        self._sizes, self._sums = np.bincount(groups), np.empty(0)

    def add(self, first: int, rows: slice, params: Array) -> None:
        means = np.asarray(self._likelihood.mean(params))
        if not self._sums.size:
            self._sums = np.zeros([len(self._sizes), self._examples, *means.shape[2:]], means.dtype)
        groups = self._groups[first : first + len(means)]
        for group in np.unique(groups):
            self._sums[group, rows] += means[groups == group].sum(0, float)

    def squared_error(self) -> np.ndarray:
        """The squared standard error of the mean over all the draws. NaN for one group.

        If the mean `m_g` of a group of `n_g` draws has the variance `s² / n_g`, the sum of
        `n_g (m_g - m)²` over `G` groups estimates `(G - 1) s²`. The result is `s² / draws`.
        """
        mean = self._sums.sum(0, float) / (draws := len(self._groups))
        pairs = zip(self._sizes, self._sums, strict=True)
        squares = sum(size * np.square(total / size - mean) for size, total in pairs)
        return np.asarray(squares / (draws * (len(self._sizes) - 1) or np.nan), self._sums.dtype)
