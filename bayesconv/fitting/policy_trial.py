"""Lets the members of one run try the policies of augmentation, and chooses on held-out examples.

Augmentation slows the first steps, and pays only once plain members overfit. So the members begin
without it, and the choice waits. A short run so loses nothing.
"""

import numpy as np

from bayesconv.fitting.augmentation import ByPolicies
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.scoring import Scorer
from bayesconv.fitting.task import Task

# The trial begins after so many steps and epochs, and is decided after so many of both.
_BEGINS, _ENDS = (40, 1), (300, 12)


def is_due(task: Task, steps: int, ends: bool) -> bool:
    """Whether it is time for the trial to begin, or else to end."""
    least_steps, epochs = _ENDS if ends else _BEGINS
    return steps >= max(least_steps, epochs * task.steps_per_epoch)


def dealt(source: ByPolicies) -> list[int]:
    """The candidates in turn, one for each member."""
    return np.resize(source.candidates, len(source.policies)).tolist()


def chosen(task: Task, scorer: Scorer, sample: MemberDraws, policies: list[int]) -> list[int]:
    """Each member's policy from now on: its own, unless the best beats it by a standard error.

    Members leave out different examples, so each loss is taken relative to the mean over the
    example's validators. Policies that cannot be told apart all stay, and make the members differ.
    """
    by_slot = np.array(policies)[task.folds.validators_of(task.folds.scored)]
    losses = scorer.by_validator(sample, by_slot)
    losses -= losses.mean(0) if len(losses) > 1 else 0
    own = {policy: losses[by_slot == policy] for policy in np.unique(by_slot).tolist()}
    best = min(own, key=lambda policy: own[policy].mean())

    def loses(policy: int) -> bool:
        variance = sum(own[each].var() / len(own[each]) for each in (policy, best))
        return own[policy].mean() - own[best].mean() > np.sqrt(variance)

    return [best if policy not in own or loses(policy) else policy for policy in policies]
