"""The rank of a held-out score at which a split conformal guarantee holds."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from bayesconv.metrics.scores import as_counts
from bayesconv.prediction.prediction import Prediction, copies_if_reused

# A warning needs a group's coverage to be `_SHORTFALL` under the level, by binomial tests that
# together have at most this chance of a false alarm (Bonferroni).
_SHORTFALL, _CHANCE = 0.1, 0.05
# Thresholds give way by this share. Scores that tie with one then pass however they are rounded,
# as they are in an exported model.
ROUNDING = 4e-6


def loosened(limit: Any) -> Any:
    """A limit on minus a log-probability, which gives way as its probability and its size round."""
    return limit * (1 + ROUNDING) + ROUNDING


def least_count(level: float) -> int:
    """How many held-out scores a finite threshold needs: the least `n >= (n + 1) level`."""
    return math.ceil(level / (1 - level) - 1e-9)


def too_few(level: float, count: float, what: str) -> ValueError:
    return ValueError(
        f"`level` needs at least {least_count(level)} held-out {what}. "
        f"Received: level={level} with {count:g}"
    )


class Scores(NamedTuple):
    """Held-out scores, and how many examples each stands for."""

    values: np.ndarray
    counts: np.ndarray

    @property
    def size(self) -> float:
        return round(float(self.counts.sum()), 6)

    def threshold(self, level: float, is_reused: bool) -> float:
        """The least score that a new one stays under with probability `level`; else infinity.

        A new score is equally likely to take any of `n + 1` ranks, so this is the score of rank
        `(n + 1) level`. Examples that have also stopped the training and chosen the method score a
        little better than new ones. The next rank makes up for that (`benchmarks.coverage`).
        """
        if (size := self.size) < least_count(level):
            return math.inf
        values, counts = (each[self.counts > 0] for each in self)
        rank, order = (size + 1) * level - 1e-6 + is_reused, np.argsort(values)
        return float(values[order[np.searchsorted(np.cumsum(counts[order])[:-1], rank)]])


def by_channel(values: np.ndarray, counts: np.ndarray, what: str) -> dict[str, Scores]:
    """A group for each index of the last axis, named as messages name it."""
    return {f"{what} {i}": Scores(values[..., i], counts[..., i]) for i in range(values.shape[-1])}


def example_counts(p: Prediction, weights: np.ndarray) -> np.ndarray:
    """Weights as numbers of examples. Rows that are copies of one share its count."""
    return as_counts(weights) / (copies_if_reused(p) or 1)


def of_each(groups: dict[str, Scores], level: float, is_reused: bool, what: str) -> np.ndarray:
    """Each group's threshold. A group that is too small lets everything in, with a warning."""
    small = {name: each.size for name, each in groups.items() if each.size < least_count(level)}
    if len(small) == len(groups):
        raise too_few(level, max(small.values()), what)
    if small:
        sizes = {name: int(size) for name, size in small.items()}
        warnings.warn(
            f"A level of {level} needs at least {least_count(level)} held-out {what} of each kind, "
            f"and these have fewer: {sizes}. Their results will leave nothing out.",
            stacklevel=3,
        )
    return np.array([each.threshold(level, is_reused) for each in groups.values()])


def pooled(groups: dict[str, Scores], level: float, is_reused: bool, remedy: str) -> float:
    """One threshold for all the groups, with a warning of any group that it covers badly."""
    from scipy.stats import binom

    pooled = {"all": Scores(*map(np.stack, zip(*groups.values(), strict=True)))}
    limit = of_each(pooled, level, is_reused, "targets").item()
    bar, chance, bad = max(level - _SHORTFALL, 0), _CHANCE / len(groups), []
    for name, (values, counts) in ((k, each) for k, each in groups.items() if each.size):
        share = np.average(values <= limit, weights=counts)
        # Copies of one score are no further evidence, so this is Kish's effective sample size.
        trials = round(min(counts.sum(), counts.sum() ** 2 / np.square(counts).sum()))
        if binom.cdf(round(share * trials), trials, bar) < chance:
            bad.append(f"{share:.0%} of {name}")
    if bad:
        warnings.warn(
            f"The level of {level} holds only on average: on the held-out data it covers "
            f"{', '.join(bad)}. Pass `{remedy}=True` for a guarantee on each.",
            stacklevel=3,
        )
    return limit
