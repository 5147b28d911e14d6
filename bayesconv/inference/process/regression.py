"""The closed form (Rasmussen and Williams 2006, sections 5.4 and 8.3), in NumPy.

With the covariance `L Lᵀ` of `m` inducing examples, an input whose covariances with them are `k`
has the features `φ = L⁻¹ k`. Ridge regression on those is the Gaussian process itself if all the
examples are inducing, and else its projection, whose cost is linear in their number.

For the weights `W` of the examples, let `Φᵀ W Φ = V Λ Vᵀ`. That one decomposition serves every
ridge `σ²`: with `ψ = φᵀ V (Λ + σ²)^(-1/2)` and `b = Ψᵀ W t`, the mean is `ψ b`. The variance is
`σ² |ψ|²`, plus the part of the prior's that the inducing examples miss, `k** - |φ|²`.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np

from bayesconv.inference.process.observations import Observations
from bayesconv.weights.spec import Moments

# For each inducing example, so much is added to the diagonal: float32's rounding of a covariance.
_JITTER = 1e-7
# So many rows are worked on at once. More rows than that are held in float32, whose rounding is
# still far below the least ridge.
_BLOCK = 8192


class Regression:
    """The posterior, for any ridge.

    Args:
        covariances: `[n, m]`, of all the examples with the inducing ones.
        inducing: `[m]`, the rows of those.
        prior: The prior's variance at any input.
    """

    def __init__(
        self, covariances: np.ndarray, inducing: np.ndarray, prior: float, seen: Observations
    ) -> None:
        from scipy.linalg import solve_triangular

        self._seen, size = seen, len(inducing)
        among = covariances[inducing].astype(float) + _JITTER * size * prior * np.eye(size)
        self._root = np.linalg.cholesky(among)
        dtype = "float32" if len(covariances) > _BLOCK else "float64"
        self._rotated = np.empty(covariances.shape, dtype)
        blocks = [slice(start, start + _BLOCK) for start in range(0, len(covariances), _BLOCK)]
        for rows in blocks:
            self._rotated[rows] = solve_triangular(self._root, covariances[rows].T, lower=True).T
        # So the jitter is just a little more noise on the inducing examples.
        self._rotated[inducing] = self._root
        gram, projected, self._missed = 0.0, 0.0, np.empty(len(covariances))
        for rows in blocks:
            features = self._rotated[rows].astype(float)
            gram += (weighted := features.T * seen.weights[rows]) @ features
            projected += weighted @ seen.targets[rows]
            self._missed[rows] = np.maximum(prior - np.einsum("nm,nm->n", features, features), 0)
        eigenvalues, self._eigenvectors = np.linalg.eigh(gram)
        self._eigenvalues = np.maximum(eigenvalues, 0)
        self._projected = self._eigenvectors.T @ projected
        for rows in blocks:
            self._rotated[rows] = self._rotated[rows] @ self._eigenvectors

    def _sets(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Stacks of equally large sets of rows: those to leave out, and those then to predict."""
        groups, reach = self._seen.groups, self._seen.reach
        if reach is not None:
            for group in np.unique(groups):
                is_near = (reach[:, 0] <= group) & (group <= reach[:, 1])
                yield np.flatnonzero(is_near)[None], np.flatnonzero(groups == group)[None]
            return
        order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
        for size in np.unique(sizes[sizes > 1]):
            rows = order[sizes[groups[order]] == size].reshape(-1, size)
            for some in np.array_split(rows, min(rows.size // _BLOCK + 1, len(rows))):
                yield some, some

    def left_out(self, ridge: float) -> Moments:
        """Each example's mean `[n, outputs]` and variance `[n]`, given all but its own group.

        A group's rows `S = W^(1/2) Ψ` turn the precision from `I` into `I - SᵀS`, and take
        `Sᵀ W^(1/2) t` from `b`. The inverse is `I + Sᵀ (I - S Sᵀ)⁻¹ S`. For one example, whose
        leverage is `h = w |ψ|²`, the mean so becomes `(ψ b - h t) / (1 - h)`.
        """
        targets, weights, rotated = self._seen.targets, self._seen.weights, self._rotated
        scales = (self._eigenvalues + ridge) ** -0.5
        b = self._projected * scales[:, None]
        squares = np.einsum("nm,nm,m->n", rotated, rotated, scales**2)
        fitted, leverage = rotated @ (scales[:, None] * b).astype(rotated.dtype), weights * squares
        mean = (fitted - leverage[:, None] * targets) / (1 - leverage[:, None])
        variance = squares / (1 - leverage)
        for removed, rows in self._sets():
            roots = np.sqrt(weights[removed])[..., None]
            own, s = rotated[rows] * scales, roots * rotated[removed] * scales
            rest = b - s.mT @ (roots * targets[removed])
            # Only `SᵀS` counts, so a square factor of it can stand for many rows.
            s = cast(np.ndarray, np.linalg.qr(s, "r")) if s.shape[1] > s.shape[2] else s
            along = s @ own.mT
            gained = np.linalg.solve(np.eye(s.shape[1]) - s @ s.mT, along)
            mean[rows] = own @ rest + gained.mT @ (s @ rest)
            variance[rows] = squares[rows] + np.sum(gained * along, 1)
        return Moments(mean, ridge * variance + self._missed)

    def errors(self, ridge: float) -> np.ndarray:
        """The weighted squared error of each scored example, when it is left out."""
        squares = np.square(self.left_out(ridge).mean - self._seen.targets).mean(1)
        return (self._seen.scores * squares)[self._seen.scores > 0]

    def solved(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """`A` and `R`, which give a new input the mean `k A` and the variance `k** - |k R|²`."""
        from scipy.linalg import solve_triangular

        basis = solve_triangular(self._root.T, self._eigenvectors, check_finite=False)
        inverse = 1 / (self._eigenvalues + ridge)
        root = basis * np.sqrt(self._eigenvalues * inverse)
        return basis @ (inverse[:, None] * self._projected), root
