"""The weights of a mixture, from its parts' predictions of held-out examples (Yao et al. 2018)."""

from collections.abc import Sequence

import numpy as np

# The prior on the weights counts as so many examples, which all the parts predict equally well.
_PRIOR_EXAMPLES = 20
# A part with less weight is not worth the time that its predictions take.
_LEAST_WEIGHT = 0.05
# Whole draws stand for the weights, to within so much of each, if the most draws allow it.
_TOLERANCE, _MOST_DRAWS = 0.02, 512
# The search ends once no weight moves by so much, or after so many rounds.
_SETTLED, _MOST_ROUNDS = 1e-5, 500


def weights(log_probs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The most probable weights, by expectation maximisation.

    The mixture's log-likelihood is concave in the weights, and so is a Dirichlet prior's. Each
    round gives a part its share in the probability of each target, plus the prior's examples.

    Args:
        log_probs: `[parts, targets]`.
        counts: `[targets]`: how many examples each is worth.
    """
    probs, parts = np.exp(log_probs - log_probs.max(0)), len(log_probs)
    shares = np.full(parts, 1 / parts)
    for _ in range(_MOST_ROUNDS):
        totals = shares * (probs @ (counts / (shares @ probs))) + _PRIOR_EXAMPLES / parts
        shares, last = totals / totals.sum(), shares
        if np.abs(shares - last).max() < _SETTLED:
            break
    shares *= shares >= min(_LEAST_WEIGHT, shares.max())
    return shares / shares.sum()


def repeats(shares: np.ndarray, draws: Sequence[int]) -> list[int]:
    """How often to repeat each part's draws, so that their equal mixture has these shares."""
    totals = np.arange(1, max(_MOST_DRAWS, 2 * sum(draws)))[:, None]
    options = np.maximum(np.round(totals * shares / draws), shares > 0)
    errors = np.abs(options * draws / (options @ draws)[:, None] - shares).max(1)
    return options[np.argmax(errors <= max(_TOLERANCE, errors.min()))].astype(int).tolist()
