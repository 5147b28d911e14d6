"""Keeps the few draws that predict as well as all, since each costs a pass in every prediction."""

import numpy as np
import tensorflow as tf

from bayesconv.calibration.by_example import is_clearly_under
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.scoring import Score, Scorer
from bayesconv.fitting.task import Task

# So many draws are kept, or the most below that which the members share equally.
_FEW = 10
# What fewer draws may cost: this share of the NLL of classes. That of real values depends on their
# units, so there it is this share of the likelihood.
_TOLERANCE = 0.01
# Their cost is the mean over so many choices of them, if there are as many.
_CHOICES = 3


def thinned(sample: MemberDraws, count: int, offset: int = 0) -> MemberDraws:
    """So many evenly spaced draws of each member.

    Each member starts at another draw, so that the methods of a mixture keep their shares.
    """
    draws, members = sample.states.shape[:2]
    places = (np.arange(count)[:, None] + np.arange(members) / members) * draws / count
    chosen = np.stack(
        np.broadcast_arrays((places.astype(int) + offset) % draws, range(members)), -1
    )
    states, statistics = tf.nest.map_structure(lambda a: tf.gather_nd(a, chosen), sample[:2])
    return MemberDraws(states, statistics, sample.shared[-count:])


def kept(task: Task, scorer: Scorer, sample: MemberDraws, score: Score) -> MemberDraws:
    """A few draws, if their cost on held-out examples is within the tolerance; else all.

    Those examples show the cost under their `v` validators. It comes from the variance of a mean
    over draws, and so is `v / m` of that under all `m` members.

    Classes get the benefit of the doubt, and real values do not. Where their draws lie further
    apart than the noise, a few leave gaps, whose cost has no bound. That happens at the edge of the
    data, which few held-out examples reach, and so they cannot tell how many more would be enough.
    """
    draws, count = len(sample.states), max(_FEW // task.members, 1)
    if count >= draws or (whole := scorer.score(sample) if score.views[1:] else score) is None:
        return sample
    has_classes = all(one.has_classes for one in task.target.outputs.likelihoods)
    allowed = _TOLERANCE * (whole.nll if has_classes else 1)
    share = len(task.folds.validators_of(task.folds.scored)) / task.members
    offsets = range(min(draws // count, _CHOICES))
    scores = [scorer.score(thinned(sample, count, offset)) for offset in offsets]
    losses, bar = np.mean([one.losses for one in scores if one], 0), whole.losses + allowed / share
    suffice = not is_clearly_under(bar, losses) if has_classes else is_clearly_under(losses, bar)
    return thinned(sample, count) if suffice else sample
