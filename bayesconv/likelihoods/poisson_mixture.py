"""The mixture of Poisson draws, whose CDF is quickest as a table where the counts are small."""

import math
from functools import cached_property

import numpy as np

from bayesconv.likelihoods.mixture import Mixture
from bayesconv.weights.spec import Moments

# Beyond this rate a table takes longer than the few values of the CDF that a search needs.
MOST_RATE = 64
# A table that ends at `rate + 7 √rate + 8` leaves out less probability than this.
_LEFT_OUT = 1e-9


class Poissons(Mixture):
    """A mixture of Poisson distributions, given by the logarithms of rates up to `MOST_RATE`."""

    @cached_property
    def _table(self) -> np.ndarray:
        """The CDF at 0, 1, 2 and so on, `[counts, elements]`."""
        rates = np.exp(self._parts[0][..., 0], dtype=float)
        # Each draw's `rate ** count * exp(-rate)`. The factorials are divided out afterwards.
        largest, terms, sums = rates.max(), np.exp(-rates), []
        for count in range(int(largest + 7 * math.sqrt(largest) + 8)):
            sums.append(terms.sum(0) / (len(rates) * float(math.factorial(count))))
            terms *= rates
        return np.cumsum(sums, 0)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        if np.isnan(y).any():
            return super().cdf(y)
        rows = np.clip(y, 0, len(self._table) - 1).astype(int)
        return np.where(y < 0, 0, np.minimum(self._table[rows, np.arange(len(y))], 1))

    def quantile(self, q: float) -> np.ndarray:
        if q > 1 - _LEFT_OUT:
            moments = Moments(self._mean, self._deviation**2)
            return Mixture(self._likelihood, self._parts[0], moments).quantile(q)
        return np.count_nonzero(self._table < q, 0).astype(float)

    def crps(self, y: np.ndarray) -> np.ndarray:
        is_above = np.arange(len(self._table))[:, None] >= y
        return np.square(self._table - is_above).sum(0) + np.maximum(y - len(self._table), 0)
