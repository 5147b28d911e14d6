"""Scores and calibrates the members by their held-out predictions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesconv.calibration.adjustment import Adjustment
from bayesconv.calibration.by_example import Picked, standard_error
from bayesconv.crossfit.candidate import Sample
from bayesconv.crossfit.gradients import Gradients
from bayesconv.crossfit.held_out import HeldOut
from bayesconv.crossfit.problem import Problem
from bayesconv.likelihoods import Likelihood
from bayesconv.network import table
from bayesconv.predictors.draws import Draws, under_views
from bayesconv.predictors.predictor import adjusted
from bayesconv.predictors.views.view import IDENTITY, View
from bayesconv.utils import data

# A second member lowers the temperature by at most this factor. More is the luck of a few errors.
_LEAST_RATIO = 0.75


class Temperatures(NamedTuple):
    """The temperature, or the factor on the noise, that suits a mixture of so many members."""

    one: np.ndarray
    two: np.ndarray
    all: np.ndarray


class Verdict(NamedTuple):
    """How a sample does.

    Attributes:
        score: The NLL per target that all the members together can be expected to have.
        losses: Each scored example's share in that, which is their mean.
        temperatures: Those of each output.
        views: Those under which it was scored.
    """

    score: float
    losses: np.ndarray
    temperatures: list[Temperatures]
    views: Sequence[View]

    def error_beside(self, other: "Verdict") -> float:
        """The standard error of the difference between the two scores."""
        return standard_error(self.losses, other.losses)


def extrapolated(
    likelihood: Likelihood, picked: Picked, judges: int, members: int
) -> tuple[np.ndarray, Temperatures]:
    """Each example's loss under all the members, from the draws of its judges.

    The loss and the logarithm of the temperature are taken to be linear in one over the number of
    members that are mixed. One judge gives a point of that line, and two give another.
    """
    is_free = not likelihood.has_given_scale
    each = [picked._replace(params=own) for own in np.split(picked.params, judges, 3)]
    alone = data.concatenate(each).fit(likelihood, is_free)
    one = np.asarray(alone.adjustment.temperature)
    both = picked.fit(likelihood, is_free, _LEAST_RATIO * one) if judges > 1 else alone
    two, onward = np.asarray(both.adjustment.temperature), 1 - 2 / members
    gain = alone.losses.reshape(judges, -1).mean(0) - both.losses
    return both.losses - onward * gain, Temperatures(one, two, two * (two / one) ** onward)


class Judge:
    """Gives a sample its verdict, and makes the result of it."""

    def __init__(self, problem: Problem, gradients: Gradients) -> None:
        self._problem, self.held_out = problem, HeldOut(problem, gradients)
        self._likelihoods = problem.target.outputs.likelihoods

    def verdict(self, sample: Sample, views: Sequence[View] = (IDENTITY,)) -> Verdict | None:
        """None if the members have diverged."""
        folds, members = self._problem.folds, self._problem.members
        picked = self.held_out.picked(sample, folds.scored, views)
        if not all(np.isfinite(each.params).all() for each in picked):
            return None
        judges = len(folds.judges_of(folds.scored))
        pairs = zip(self._likelihoods, picked, strict=True)
        found = [extrapolated(one, each, judges, members) for one, each in pairs]
        losses = np.sum([losses for losses, _ in found], 0)
        return Verdict(
            float(losses.mean()), losses, [temperatures for _, temperatures in found], views
        )

    def with_noise(self, sample: Sample, temperatures: list[Any]) -> tuple[Sample, list[float]]:
        """The sample with these factors in its learned noise scales; and the factors left over."""
        pairs = list(zip(self._likelihoods, temperatures, strict=True))
        logs = np.concatenate([[], *(np.log(b).ravel() for one, b in pairs if one.learns_scale)])
        added = np.pad(logs, (self._problem.target.size - len(logs), 0))
        left = [1.0 if one.learns_scale or one.has_given_scale else float(b) for one, b in pairs]
        return sample._replace(states=sample.states + added), left

    def draws(self, sample: Sample, verdict: Verdict) -> Draws:
        """All the members, calibrated; with a `held_out` that is calibrated for its few judges."""
        target = self._problem.target
        judges = len(self._problem.folds.judges_of(np.arange(target.examples)))
        few, temperatures = self.with_noise(
            sample, [each[judges - 1] for each in verdict.temperatures]
        )
        held_out = self.held_out.prediction(few, verdict.views, temperatures)
        sample, temperatures = self.with_noise(sample, [each.all for each in verdict.temperatures])
        likelihood = target.noise.likelihoods(np.asarray(target.split(sample.states)[-1]))
        weights = target.unflatten(sample.states) | sample.statistics
        # The network holds the first draw, so that it is a trained one for `Novelty` and the like.
        entries = table.all_entries(target.network)
        for key, values in weights.items():
            entries[key].home.assign(values[0, 0])
        made = Draws(target.network, weights, likelihood)
        made = adjusted(
            under_views(made, verdict.views), [Adjustment(temperature=b) for b in temperatures]
        )
        made.held_out = held_out
        return made
