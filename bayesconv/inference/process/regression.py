"""The closed form (Rasmussen and Williams 2006, sections 5.4 and 8.3), in NumPy.

With the covariance `L Lᵀ` of `m` inducing examples, an input whose covariances with them are `k`
has the features `φ = L⁻¹ k`. Ridge regression on those is the Gaussian process itself if all the
examples are inducing, and else its projection, whose cost is linear in their number.

For the weights `W` of the examples, let `Φᵀ W Φ = V Λ Vᵀ`. That one decomposition serves every
ridge `σ²`: with `ψ = φᵀ V (Λ + σ²)^(-1/2)` and `b = Ψᵀ W t`, the mean is `ψ b`. The variance is
`σ² |ψ|²`, plus the part of the prior's that the inducing examples miss, `k** - |φ|²`.
"""

from typing import NamedTuple

import numpy as np

from bayesconv.weights.spec import Moments

# For each inducing example, so much is added to the diagonal: float32's rounding of a covariance.
_JITTER = 1e-7


class Observations(NamedTuple):
    """What is regressed on.

    Attributes:
        targets: `[n, outputs]`, about a prior mean of zero.
        weights: `[n]`: divides each example's noise variance. Zero keeps an example out.
        groups: `[n]`, from 0 on. The examples of a group are left out together.
        scores: `[n]`: the weight of each example's error in the choice of settings.
    """

    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    scores: np.ndarray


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
        features = solve_triangular(self._root, covariances.T, lower=True, check_finite=False).T
        # So the jitter is just a little more noise on the inducing examples.
        features[inducing] = self._root
        eigenvalues, self._eigenvectors = np.linalg.eigh((features.T * seen.weights) @ features)
        self._eigenvalues, self._rotated = np.maximum(eigenvalues, 0), features @ self._eigenvectors
        self._missed = np.maximum(prior - np.einsum("nm,nm->n", features, features), 0)
        self._projected = self._rotated.T @ (seen.weights[:, None] * seen.targets)

    def left_out(self, ridge: float) -> Moments:
        """Each example's mean `[n, outputs]` and variance `[n]`, given all but its own group.

        A group's rows `S = W^(1/2) Ψ` turn the precision from `I` into `I - SᵀS`, and take
        `Sᵀ W^(1/2) t` from `b`. With `S = U D Vᵀ`, the inverse is `I + V D² (I - D²)⁻¹ Vᵀ`. For one
        example, whose leverage is `h = w |ψ|²`, the mean so becomes `(ψ b - h t) / (1 - h)`.
        """
        targets, weights, groups, _ = self._seen
        scales = (self._eigenvalues + ridge) ** -0.5
        psi, b = self._rotated * scales, self._projected * scales[:, None]
        squares = np.einsum("nm,nm->n", psi, psi)
        leverage = (weights * squares)[:, None]
        mean, variance = (
            (psi @ b - leverage * targets) / (1 - leverage),
            squares / (1 - leverage[:, 0]),
        )
        order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
        for size in np.unique(sizes[sizes > 1]):
            rows = order[sizes[groups[order]] == size].reshape(-1, size)
            own, roots = psi[rows], np.sqrt(weights[rows])[..., None]
            _, values, vectors = np.linalg.svd(roots * own, full_matrices=False)
            rest = b - own.mT @ (roots**2 * targets[rows])
            along = own @ vectors.mT
            gained = along * (values**2 / (1 - values**2))[:, None]
            mean[rows] = own @ rest + gained @ (vectors @ rest)
            variance[rows] = squares[rows] + np.sum(gained * along, -1)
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
        return basis @ (inverse[:, None] * self._projected), basis * np.sqrt(
            self._eigenvalues * inverse
        )
