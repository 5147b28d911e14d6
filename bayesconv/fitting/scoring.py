"""Scores and calibrates the members by their held-out predictions."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesconv.calibration.adjustment import Adjustment
from bayesconv.calibration.by_example import Picked, standard_error
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.held_out import HeldOut, Others
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.task import Task
from bayesconv.inference.examples import LEAST_EXAMPLES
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
        losses: Each scored example's share in the NLL per target, under its validators.
        temperatures: Those of each output.
        views: Those under which it was scored.
    """

    losses: np.ndarray
    temperatures: list[Temperatures]
    views: Sequence[View]

    @property
    def nll(self) -> float:
        return float(self.losses.mean())

    def joined(self, unpaired: "Score") -> "Score":
        """With examples that have one validator. They correct the temperatures, by their share."""
        losses, temperatures = np.concatenate([self.losses, unpaired.losses]), []
        for own, other in zip(self.temperatures, unpaired.temperatures, strict=True):
            factor = (other.one / own.one) ** (len(unpaired.losses) / len(losses))
            temperatures.append(Temperatures(*(factor * each for each in own)))
        return Score(losses, temperatures, self.views)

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


def _apart(picked: Picked, validators: int) -> Picked:
    """The examples under their first validators, then again under their second, and so on."""
    each = np.split(picked.params, validators, 3)
    return data.concatenate([picked._replace(params=own) for own in each])


def extrapolated(
    likelihood: Likelihood, picked: Picked, validators: int, members: int
) -> tuple[np.ndarray, Temperatures]:
    """Each example's loss under its validators, and the temperatures.

    The variance of a mean of `k` members falls as `1 / k`, so to first order the best temperature
    is `log T(k) = a + b / k`. One validator gives `T(1)`, and all `v` of them `T(v)`. So
    `b = log(T(1) / T(v)) / (1 - 1 / v)`, and for all `m` members
    `log T(m) = log T(v) - b (1 / v - 1 / m)`.
    """
    is_free = not likelihood.has_given_scale
    alone = _apart(picked, validators).fit(likelihood, is_free)
    one = np.asarray(alone.adjustment.temperature)
    both, onward = alone, 0.0
    if validators > 1:
        both = picked.fit(likelihood, is_free, _LEAST_RATIO * one * (validators < members))
        onward = (1 / validators - 1 / members) / (1 - 1 / validators)
    few = np.asarray(both.adjustment.temperature)
    return both.losses, Temperatures(one, few, few * (few / one) ** onward)


class Scorer:
    """Scores the members' draws on the held-out examples, and makes a predictor of them."""

    def __init__(self, task: Task, gradients: Gradients) -> None:
        self._task, self.held_out = task, HeldOut(task, gradients)
        self._likelihoods = task.target.outputs.likelihoods

    @property
    def _row_sets(self) -> list[np.ndarray]:
        folds = self._task.folds
        return [folds.scored, *[folds.unpaired] * (len(folds.unpaired) >= LEAST_EXAMPLES)]

    def _score(self, sample: MemberDraws, views: Sequence[View], rows: np.ndarray) -> Score | None:
        picked = self.held_out.picked(sample, rows, views)
        if not all(np.isfinite(each.params).all() for each in picked):
            return None
        validators = len(self._task.folds.validators_of(rows))
        pairs = zip(self._likelihoods, picked, strict=True)
        fits = [extrapolated(one, each, validators, self._task.members) for one, each in pairs]
        losses, temperatures = zip(*fits, strict=True)
        return Score(np.sum(losses, 0), list(temperatures), views)

    def score(self, sample: MemberDraws, views: Sequence[View] = (IDENTITY,)) -> Score | None:
        """None if the members have diverged."""
        scores = [self._score(sample, views, rows) for rows in self._row_sets]
        score = functools.reduce(Score.joined, scores) if all(scores) else None  # type: ignore[arg-type]
        return self._task.team.agreed(score)

    def by_validator(self, sample: MemberDraws, kinds: np.ndarray) -> np.ndarray:
        """`[validators, scored]`: each one's own loss. Those of one kind share a temperature."""
        picked = self.held_out.picked(sample, self._task.folds.scored, (IDENTITY,))
        losses = np.zeros(kinds.size)
        for likelihood, each in zip(self._likelihoods, picked, strict=True):
            apart = _apart(each, len(kinds))
            for slots in (kinds.ravel() == kind for kind in np.unique(kinds)):
                is_free = not likelihood.has_given_scale
                losses[slots] += data.take(apart, slots).fit(likelihood, is_free).losses
        return losses.reshape(kinds.shape)

    def by_chance(self, sample: MemberDraws) -> np.ndarray:
        """The `losses` of a `Score`, were each example given the targets of another."""
        losses = []
        for rows in self._row_sets:
            order = np.random.default_rng(0).permutation(len(rows))
            picked = self.held_out.picked(sample, rows, (IDENTITY,))
            shuffled = (each._replace(params=each.params[order]) for each in picked)
            pairs = zip(self._likelihoods, shuffled, strict=True)
            losses.append(np.sum([p.fit(k, not k.has_given_scale).losses for k, p in pairs], 0))
        return np.concatenate(losses)

    def with_calibrated_scales(
        self, sample: MemberDraws, temperatures: list[Any]
    ) -> tuple[MemberDraws, list[float]]:
        """The sample with these factors in its learned noise scales; and the factors left over."""
        pairs = list(zip(self._likelihoods, temperatures, strict=True))
        logs = np.concatenate([[], *(np.log(b).ravel() for one, b in pairs if one.learns_scale)])
        added = np.pad(logs, (self._task.target.size - len(logs), 0))
        left = [1.0 if one.learns_scale or one.has_given_scale else float(b) for one, b in pairs]
        return sample._replace(states=sample.states + added), left

    def prediction(
        self, sample: MemberDraws, score: Score, others: Others | None = None
    ) -> Predictions:
        """That of the held-out examples, calibrated for their number of validators."""
        folds = self._task.folds
        self._task.target.outputs.name_columns(self._task.schema.targets)
        is_alone = len(folds.validators_of(folds.held_out)) == 1
        wanted = [each.one if is_alone else each.validators for each in score.temperatures]
        few, temperatures = self.with_calibrated_scales(sample, wanted)
        return self.held_out.prediction(few, score.views, temperatures, others)

    def result(self, sample: MemberDraws, score: Score) -> HeldOutScore:
        """Predicts and scores all the held-out examples that are in memory."""
        folds, held = self._task.folds, self._task.target.data
        held_out, rows = self.prediction(sample, score), folds.held_out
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
        figures = float(nll), np.sum(fair[:, 0] / fair[:, 1:].mean(2), 0)
        return HeldOutScore(held_out, *self._task.team.agreed(figures))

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
