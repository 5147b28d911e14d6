"""Scores and calibrates the members by their held-out predictions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesconv.calibration.adjustment import Adjustment
from bayesconv.calibration.by_example import Picked, standard_error
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.held_out import HeldOut
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.task import Task
from bayesconv.likelihoods import Likelihood
from bayesconv.network import table
from bayesconv.prediction.prediction import Predictions
from bayesconv.predictors.draws import Draws, under_views
from bayesconv.predictors.predictor import adjusted, with_schema
from bayesconv.predictors.views.view import IDENTITY, View
from bayesconv.utils import data

# A second member lowers the temperature by at most this factor. More is the luck of a few errors.
_LEAST_RATIO = 0.75
# The held-out prediction is scored in pieces of about so many targets.
_TARGETS = 2**20


class Temperatures(NamedTuple):
    """The temperature or factor on the noise that suits one member, a row's validators, and all."""

    one: np.ndarray
    validators: np.ndarray
    all: np.ndarray


class Score(NamedTuple):
    """The cross-validation score of some draws.

    Attributes:
        nll: The NLL per target of the scored examples, each under its validators.
        alone: The same under one validator at a time.
        losses: Each scored example's share in that, which is their mean.
        temperatures: Those of each output.
        views: Those under which it was scored.
    """

    nll: float
    alone: float
    losses: np.ndarray
    temperatures: list[Temperatures]
    views: Sequence[View]

    def error_beside(self, other: "Score") -> float:
        """The standard error of the difference between the two scores."""
        return standard_error(self.losses, other.losses)


class HeldOutScore(NamedTuple):
    """A sample's held-out prediction, and how good that is.

    Attributes:
        nll: What `metrics.nll` gives for it; for several outputs, the sum.
        losses: Each fair example's share in the NLL of those examples, which is their mean.
    """

    held_out: Predictions
    nll: float
    losses: np.ndarray


def extrapolated(
    likelihood: Likelihood, picked: Picked, validators: int, members: int
) -> tuple[np.ndarray, float, Temperatures]:
    """Each example's loss under its validators, the mean under one alone, and the temperatures.

    The variance of a mean of `k` members falls as `1 / k`, so to first order the best temperature
    is `log T(k) = a + b / k`. One validator gives `T(1)`, and all `v` of them `T(v)`. So
    `b = log(T(1) / T(v)) / (1 - 1 / v)`, and for all `m` members
    `log T(m) = log T(v) - b (1 / v - 1 / m)`.
    """
    is_free = not likelihood.has_given_scale
    each = [picked._replace(params=own) for own in np.split(picked.params, validators, 3)]
    alone = data.concatenate(each).fit(likelihood, is_free)
    one = np.asarray(alone.adjustment.temperature)
    both, onward = alone, 0.0
    if validators > 1:
        both = picked.fit(likelihood, is_free, _LEAST_RATIO * one * (validators < members))
        onward = (1 / validators - 1 / members) / (1 - 1 / validators)
    few = np.asarray(both.adjustment.temperature)
    return both.losses, alone.losses.mean(), Temperatures(one, few, few * (few / one) ** onward)


class Scorer:
    """Scores the members' draws on the held-out examples, and makes a predictor of them."""

    def __init__(self, task: Task, gradients: Gradients) -> None:
        self._task, self.held_out = task, HeldOut(task, gradients)
        self._likelihoods = task.target.outputs.likelihoods

    def score(self, sample: MemberDraws, views: Sequence[View] = (IDENTITY,)) -> Score | None:
        """None if the members have diverged."""
        folds, members = self._task.folds, self._task.members
        picked = self.held_out.picked(sample, folds.scored, views)
        if not all(np.isfinite(each.params).all() for each in picked):
            return None
        validators = len(folds.validators_of(folds.scored))
        pairs = zip(self._likelihoods, picked, strict=True)
        fits = [extrapolated(one, each, validators, members) for one, each in pairs]
        losses, alone, temperatures = zip(*fits, strict=True)
        total = np.sum(losses, 0)
        return Score(float(total.mean()), float(sum(alone)), total, list(temperatures), views)

    def by_chance(self, sample: MemberDraws) -> np.ndarray:
        """The `losses` of a `Score`, were each example given the targets of another."""
        picked = self.held_out.picked(sample, self._task.folds.scored, (IDENTITY,))
        order = np.random.default_rng(0).permutation(len(picked[0].params))
        pairs = zip(self._likelihoods, picked, strict=True)
        fits = (p._replace(params=p.params[order]).fit(k, not k.has_given_scale) for k, p in pairs)
        return np.sum([fit.losses for fit in fits], 0)

    def with_calibrated_scales(
        self, sample: MemberDraws, temperatures: list[Any]
    ) -> tuple[MemberDraws, list[float]]:
        """The sample with these factors in its learned noise scales; and the factors left over."""
        pairs = list(zip(self._likelihoods, temperatures, strict=True))
        logs = np.concatenate([[], *(np.log(b).ravel() for one, b in pairs if one.learns_scale)])
        added = np.pad(logs, (self._task.target.size - len(logs), 0))
        left = [1.0 if one.learns_scale or one.has_given_scale else float(b) for one, b in pairs]
        return sample._replace(states=sample.states + added), left

    def result(self, sample: MemberDraws, score: Score) -> HeldOutScore:
        """Predicts all the held-out examples, calibrated for their number of validators."""
        folds, held = self._task.folds, self._task.target.data
        held.outputs.name_columns(self._task.schema.targets)
        is_alone = len(folds.validators_of(rows := folds.held_out)) == 1
        wanted = [each.one if is_alone else each.validators for each in score.temperatures]
        few, temperatures = self.with_calibrated_scales(sample, wanted)
        held_out = self.held_out.prediction(few, score.views, temperatures)
        sums = np.zeros((len(self._likelihoods), 2, len(rows)))
        for start, count in data.spans(len(rows), int(_TARGETS // self._task.targets) + 1):
            part = slice(start, start + count)
            targets = held.outputs.targets(*held.targets(rows[part]))
            for own, p, y, mask in zip(sums, held.outputs.unpack(held_out), *targets, strict=True):
                weights = p[part].observe(y, mask).weights
                both = np.stack([-p[part].log_prob(y, mask=mask) * weights, weights])
                own[:, part] = both.reshape(2, count, -1).sum(2)
        nll = np.sum(sums[:, 0].sum(1) / sums[:, 1].sum(1))
        fair = sums[:, :, folds.compared - rows[0]]
        return HeldOutScore(held_out, float(nll), np.sum(fair[:, 0] / fair[:, 1:].mean(2), 0))

    def draws(self, sample: MemberDraws, score: Score) -> Draws:
        """All the members, calibrated."""
        target = self._task.target
        sample, temperatures = self.with_calibrated_scales(
            sample, [each.all for each in score.temperatures]
        )
        likelihood = target.noise.likelihoods(np.asarray(target.split(sample.states)[-1]))
        weights = target.unflatten(sample.states) | sample.statistics
        # The network holds the first draw, so that it is a trained one for `Novelty` and the like.
        entries = table.all_entries(target.network)
        for key, values in weights.items():
            entries[key].home.assign(values[0, 0])
        made = under_views(Draws(target.network, weights, likelihood), score.views)
        each = self._likelihoods, target.outputs.flat(target.data.trace.outputs), temperatures
        return with_schema(adjusted(made, list(map(_adjustment, *each))), self._task.schema)


def _adjustment(likelihood: Likelihood, output: Any, temperature: float) -> Adjustment:
    """The temperature was fitted under any class weights, whose tilt is taken off after it."""
    tilt = likelihood.training_bias((output.shape.rank > 1 and output.shape[likelihood.axis]) or 1)
    return Adjustment(
        temperature=temperature, shift=tuple(-temperature * tilt) if tilt.any() else ()
    )
