"""Mixtures of Gaussians and of Student's t, by formulas that are quick on millions of elements."""

import math

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods.mixture import Mixture

# For a whole number of degrees of freedom the CDF is a series of `df / 2` terms. This bounds them.
_MOST_SERIES_DF = 30
# Bounds the time of a CRPS whose draws lie very far apart.
_MOST_NODES = 1000


class _Symmetric(Mixture):
    """A subclass describes the standard member of its family, in terms of `z = (y - loc) / scale`.

    Attributes:
        _reach: The `z` beyond which its tails add nothing to an integral.
    """

    _reach: float

    def _split(self, params: np.ndarray) -> list[np.ndarray]:
        # Offsets from the first draw keep their digits in float32, however large the locations.
        loc = params[..., 0]
        return [loc[:1], loc - loc[:1], np.ascontiguousarray(params[..., 1])]

    def _z(self, y: np.ndarray, dtype: np.dtype | type | None = None) -> np.ndarray:
        first, offsets, scales = self._parts
        z = (y - first).astype(dtype or offsets.dtype) - offsets
        z /= scales
        return z

    def _log_density(self, z: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _central(self, z: np.ndarray) -> np.ndarray:
        """`2 F(z) - 1`, where `F` is the CDF."""
        raise NotImplementedError

    def _distance(self, z: np.ndarray) -> np.ndarray:
        """`E|Z - z|`, which by symmetry is `z (2 F(z) - 1) + 2 E[Z; Z > z]`."""
        raise NotImplementedError

    def log_probs(self, y: np.ndarray) -> np.ndarray:
        return self._log_density(self._z(y, float)) - np.log(self._parts[2])

    def density(self, y: np.ndarray) -> np.ndarray:
        return (np.exp(self._log_density(self._z(y))) / self._parts[2]).mean(0)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """`E|X - y| - E|X - X'| / 2` (Gneiting and Raftery 2007).

        The second term is the integral of `F (1 - F)`. That is smooth, so the trapezoid rule is
        exact to rounding once its nodes are closer together than the narrowest draw is wide. They
        thin out in the tails, as `sinh` does.
        """
        _, offsets, scales = self._parts
        scores = (scales * self._distance(self._z(y, float))).mean(0)
        low, high, least = offsets.min(0), offsets.max(0), scales.min(0)
        radius, widest = (high - low) / 2, scales.max(0)
        width = radius + 2 * widest
        end = np.arcsinh((radius + self._reach * widest) / width)
        # Central nodes are `2 end width / nodes` apart, so 2/3 of the least scale. Elements are
        # taken together if the numbers of nodes that they need are within a quarter.
        needed = np.minimum(3 * end * width / least, _MOST_NODES)
        counts = np.ceil(1.25 ** np.ceil(np.log(needed) / math.log(1.25)))
        for count in np.unique(counts):
            own = counts == count
            grid = (low + radius)[own], width[own], end[own]
            scores[own] -= self._some(own)._spread(int(count), *grid)
        return scores

    def _spread(
        self, nodes: int, middle: np.ndarray, width: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """`E|X - X'| / 2`, from nodes at `middle + width * sinh(u)` for `u` up to `end`."""
        (_, offsets, scales), total = self._parts, np.zeros(len(end))
        for share in np.linspace(-1, 1, nodes + 1).tolist():
            z = middle + width * np.sinh(share * end) - offsets
            z /= scales
            total += (1 - np.square(self._central(z).mean(0))) * np.cosh(share * end)
        return total * width * end / (2 * nodes)


class Gaussians(_Symmetric):
    """A mixture of Gaussians. TensorFlow's error functions are several times as fast as SciPy's."""

    _reach = 5.5  # A tail of 2e-8.

    def _log_density(self, z: np.ndarray) -> np.ndarray:
        return -0.5 * np.square(z) - math.log(2 * math.pi) / 2

    def _central(self, z: np.ndarray) -> np.ndarray:
        return np.asarray(tf.math.erf(z * math.sqrt(0.5)))

    def _distance(self, z: np.ndarray) -> np.ndarray:
        return z * self._central(z) + 2 * np.exp(self._log_density(z))

    def cdf(self, y: np.ndarray) -> np.ndarray:
        # Each draw's nearer tail, whose digits float32 keeps.
        z = self._z(y)
        tails = np.copysign(np.asarray(tf.math.erfc(abs(z) * math.sqrt(0.5))), z)
        return (len(z) - np.signbit(z).sum(0, np.int32) - tails.sum(0, float) / 2) / len(z)

    def _spread(
        self, nodes: int, middle: np.ndarray, width: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """Where the draws lie far apart, the closed form over all their pairs costs less."""
        _, offsets, scales = self._parts
        if nodes < min(2 * len(offsets), _MOST_NODES):
            return super()._spread(nodes, middle, width, end)
        # The difference of two draws is Gaussian. A draw with itself has `E|X - X'| = 2 σ / √π`.
        total = scales.sum(0, float) / math.sqrt(math.pi)
        for first in range(1, len(offsets)):
            both = np.hypot(scales[first:], scales[first - 1])
            z = (offsets[first:] - offsets[first - 1]) / both
            total += (both * self._distance(z)).sum(0, float)
        return total / len(offsets) ** 2


class StudentTs(_Symmetric):
    """A mixture of Student's t distributions, with the likelihood's degrees of freedom."""

    @property
    def _reach(self) -> float:  # type: ignore[override]
        # A Gaussian's reach, times the factor over which a tail like `z ** -df` falls to 1e-5.
        return 6 * 1e5 ** (1 / self._likelihood.df)

    def _log_density(self, z: np.ndarray) -> np.ndarray:
        df = self._likelihood.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        # `log` is several times as fast as `log1p`, whose digits only a large factor would show.
        excess = np.square(z) / df
        logs = np.log1p(excess) if df > _MOST_SERIES_DF else np.log(1 + excess)
        return constant - (df + 1) / 2 * logs

    def _central(self, z: np.ndarray) -> np.ndarray:
        """Abramowitz and Stegun, 26.7.3 and 26.7.4, where `tan(θ) = z / √df`."""
        from scipy.special import stdtr

        df, z = self._likelihood.df, np.clip(z, -1e18, 1e18)  # Its square fits in a float32.
        if df % 1 or df > _MOST_SERIES_DF:
            return 2 * stdtr(df, z) - 1
        tangent = z / math.sqrt(df)
        cosine_squared, series = 1 / (1 + np.square(tangent)), 1.0
        for k in range(int(df) - 2, 1, -2):
            series = 1 + (k - 1) / k * cosine_squared * series
        if df % 2:
            return 2 / math.pi * (np.arctan(tangent) + tangent * cosine_squared * series)
        return tangent * np.sqrt(cosine_squared) * series

    def _distance(self, z: np.ndarray) -> np.ndarray:
        df = self._likelihood.df
        return z * self._central(z) + 2 * np.exp(self._log_density(z)) * (df + z**2) / (df - 1)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return (1 + self._central(self._z(y, float)).mean(0)) / 2
