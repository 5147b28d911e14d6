"""Which member trains on which examples.

Each member leaves out a fold, whose *validator* it is. Its prediction there shows how one member
does on new data. But a new input gets all the members, which do better together. So an example is
also kept from a second member, and the gain from one to two tells that from two to all.
"""

from typing import NamedTuple

import numpy as np

from bayesconv.inference.examples import LEAST_EXAMPLES

# The most examples that are scored in the course of a run.
_MOST_SCORED = 4000
# A member leaves out at most this share of the examples, unless its own fold is larger.
_MOST_LEFT_OUT = 0.25
# In the place of a member's number.
NOBODY = -1


class Folds(NamedTuple):
    """The examples' rows, dealt to the members.

    Attributes:
        trained: The rows that each member trains on.
        validators: `[2, n]`: two members that never see each row. The second may be `NOBODY`. With
            validation data, `[members, n]`: all of them, and `NOBODY` for the training rows.
        scored: The rows that stop a run and fit its temperature. All have as many validators.
        unpaired: Rows with a single validator that help in that, where few have two.
        compared: The rows that rank the methods: all that have a validator and can be scored.
        of_others: The `validators` of a stream's held-out examples beyond these rows.
    """

    trained: list[np.ndarray]
    validators: np.ndarray
    scored: np.ndarray
    unpaired: np.ndarray
    compared: np.ndarray
    of_others: np.ndarray = np.empty((2, 0), int)

    @property
    def held_out(self) -> np.ndarray:
        """The rows that have a validator."""
        return np.flatnonzero(self.validators[0] != NOBODY)

    def validators_of(self, rows: np.ndarray) -> np.ndarray:
        """The second validators are left out unless all the rows have one."""
        validators = self.validators[:, rows]
        return validators[:1] if NOBODY in validators else validators


def _paired_share(members: int, examples: int) -> float:
    """The share of the examples that get a second validator."""
    room = max(members * _MOST_LEFT_OUT - 1, 0)
    return 1 if room >= 1 else min(room, _MOST_SCORED / examples)


def stratified(
    members: int, strata: np.ndarray, groups: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The validators. Groups are sorted by their mean stratum, and dealt in shuffled rounds."""
    means = np.bincount(groups, strata) / np.bincount(groups)
    places = np.argsort(np.lexsort([random.random(len(means)), means]))
    rounds = random.permuted(np.tile(np.arange(members), [len(means) // members + 1, 1]), axis=1)
    first, second = (rounds[places // members, (places + by) % members] for by in (0, members // 2))
    share = _paired_share(members, len(strata))
    is_paired = np.floor((places + 1) * share) > np.floor(places * share)
    return np.stack([first, np.where(is_paired, second, NOBODY)])[:, groups]


def in_order(members: int, examples: int) -> np.ndarray:
    """The validators of a series. Each leaves out one unbroken stretch, as if the two ends met."""
    first, within = np.divmod(np.arange(examples) * members / examples, 1)
    is_paired = within >= 1 - _paired_share(members, examples)
    return np.stack([first, np.where(is_paired, (first + 1) % members, NOBODY)]).astype(int)


def of_validation(members: int, examples: int, training: int) -> np.ndarray:
    """The validators where the rows after the first so many are for validation."""
    return np.where(np.arange(examples) < training, NOBODY, np.arange(members)[:, None])


def from_validators(
    validators: np.ndarray,
    counts: np.ndarray,
    is_scorable: np.ndarray,
    labels: np.ndarray | None,
    copies: np.ndarray,
    gap: int,
    random: np.random.Generator,
) -> Folds:
    """The folds.

    Args:
        validators: As `Folds` has them.
        counts: Whether each row has a target.
        is_scorable: Whether its errors may stand for those of new examples.
        labels: Each row's class, if it has just one. A row is not scored where a validator of it
            never sees its class, since all the members together do.
        copies: Each row's number, which its copies share. A member trains on no copy of a row that
            it validates.
        gap: Nor does it train on a row whose number is this near to such a row's.
    """
    from scipy.ndimage import maximum_filter1d

    trained, is_fair = [], counts & is_scorable & (validators[0] != NOBODY)
    for member in range(validators.max() + 1):
        is_held_out = (validators == member).any(0)
        is_barred = maximum_filter1d(np.bincount(copies, is_held_out) > 0, 2 * gap + 1)[copies]
        trained.append(np.flatnonzero(counts & ~is_barred))
        if labels is not None:
            is_fair &= ~is_held_out | np.isin(labels, labels[trained[-1]])
    is_paired = is_fair & (validators[-1] != NOBODY)
    scored = np.flatnonzero(is_paired if is_paired.sum() >= LEAST_EXAMPLES else is_fair)
    if not (len(scored) and all(map(len, trained))):
        raise ValueError(
            "`y` must leave each fold targets to train on, and targets to score whose class is in "
            f"another fold too. Received: {counts.sum()} examples with targets, in too few groups "
            "or too many classes"
        )
    scored = np.sort(random.permutation(scored)[: 2 * _MOST_SCORED // len(validators)])
    unpaired = np.setdiff1d(np.flatnonzero(is_fair & ~is_paired), scored)
    unpaired = np.sort(random.permutation(unpaired)[: max(_MOST_SCORED - len(scored), 0)])
    return Folds(trained, validators, scored, unpaired, np.flatnonzero(is_fair))
