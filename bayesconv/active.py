"""Which examples to label next."""

import numpy as np

from bayesconv.metrics import scores
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import checks, data
from bayesconv.weights.noise import as_seed

__all__ = ["select"]

# `_WORK` bounds a pick's time, as combinations of labels × examples × classes. `_FEWEST` and
# `_MOST` combinations bound the sampling error and the memory.
_WORK, _FEWEST, _MOST = 2**26, 2**10, 2**16
# Bounds the memory: 4 MiB of float64 for an array of one block of candidates.
_BLOCK = 2**19


def select(p: Prediction, k: int, seed: int | None = 0) -> np.ndarray:
    """Picks the `k` examples whose labels together would tell the most about the weights.

    This is BatchBALD (Kirsch et al. 2019). Each pick is the example with the most mutual
    information left, given the labels of the picks before it. So it avoids their near-duplicates.
    The labels' combinations are listed while they are few, and sampled after that.

    Labels can at most tell the draws apart, so take several times as many draws as `k`.

    Args:
        p: A prediction of one class for each example of the pool, with `keep_draws=True`.
        k: How many to pick.
        seed: Fixes the sampled combinations.

    Returns:
        Their indices, `[k]`, in the order of picking.

    Raises:
        ValueError: If `p` has not kept two or more draws, or has fewer than `k` examples.

    References:
        Kirsch et al. (2019). BatchBALD: efficient and diverse batch acquisition for deep Bayesian
        active learning.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = [[[3, -3], [3, -3]], [[3, -3], [-3, 3]]]  # Two draws differ on example 1.
        >>> bc.active.select(bc.Prediction.from_outputs(np.float32(logits), "categorical"), 1)
        array([1])
    """
    from scipy.special import softmax

    scores.require(p, classes=True)
    if p.total.size != len(p):
        raise checks.refuse("p", "predict one label for each example", p)
    if not p.is_joint or p.num_draws < 2:
        rule = "come from two or more whole draws, not from moments or a Gaussian process"
        raise checks.refuse("p", f"{rule}. Of a mixture, take `parts['networks']`", p)
    if checks.integer(k, "k") > len(p):
        raise checks.refuse("k", f"be at most the pool's size, {len(p)}", k)
    params = p.draws.reshape(p.num_draws, len(p), -1)

    def probabilities(rows: np.ndarray) -> np.ndarray:
        logits = p.likelihood.logits(params[:, rows])
        return softmax(logits.astype("float64"), -1)

    classes = p.class_log_probs.shape[-1]
    count = int(np.clip(_WORK // (len(p) * classes), _FEWEST, _MOST))
    labels = _Labels(p.num_draws, count, np.random.default_rng(int(as_seed(seed))))
    bounds, picked = np.full(len(p), np.inf), list[int]()
    for _ in range(k):
        # Lazy greedy search: a gain can only fall as labels are added, so an old one bounds it.
        order, best = np.argsort(-bounds, kind="stable")[: len(p) - len(picked)], (-np.inf, 0)
        size = max(_BLOCK // (classes * max(labels.beliefs.shape)), 1)
        for start, length in data.spans(len(order), size):
            if bounds[order[start]] <= best[0]:
                break
            rows = order[start : start + length]
            bounds[rows] = gains = labels.gains(probabilities(rows))
            best = max(best, (gains.max(), -int(rows[gains.argmax()])))
        picked.append(-best[1])
        bounds[picked[-1]] = -np.inf
        labels.add(probabilities(np.array(picked[-1:]))[:, 0])
    return np.array(picked)


def _entropy(probs: np.ndarray) -> np.ndarray:
    return -np.einsum("...c,...c->...", probs, np.log(probs + 1e-300))


class _Labels:
    """Combinations of labels that the picked examples may have.

    Attributes:
        weights: The probability of each combination.
        beliefs: `[combinations, draws]`: the probability of each draw, given those labels.
    """

    def __init__(self, draws: int, most: int, random: np.random.Generator) -> None:
        self._most, self._random = most, random
        self.weights, self.beliefs = np.ones(1), np.full((1, draws), 1 / draws)

    def gains(self, probs: np.ndarray) -> np.ndarray:
        """The information in one more label, for each candidate of `[draws, n, classes]`."""
        # I(label; draw | picked labels) = H(label | picked labels) - H(label | draw).
        mixed = np.tensordot(self.beliefs, probs, 1)
        return self.weights @ _entropy(mixed) - (self.weights @ self.beliefs) @ _entropy(probs)

    def add(self, probs: np.ndarray) -> None:
        """Extends the combinations by the label of one example, `[draws, classes]`."""
        weights = np.ravel(self.weights[:, None] * (self.beliefs @ probs))
        if np.count_nonzero(weights) > self._most:
            # Systematic resampling: evenly spaced points along the cumulative probability.
            points = (np.arange(self._most) + self._random.random()) / self._most
            cumulative = np.cumsum(weights)
            chosen = np.searchsorted(cumulative, points * cumulative[-1])
            weights = np.bincount(chosen, minlength=len(weights)) / self._most
        (kept,) = np.nonzero(weights)
        before, label = np.divmod(kept, probs.shape[1])
        beliefs = self.beliefs[before] * probs.T[label]
        self.weights, self.beliefs = weights[kept], beliefs / beliefs.sum(1, keepdims=True)
