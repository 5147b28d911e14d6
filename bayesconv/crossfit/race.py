"""Runs the candidates one after another, and chooses among them."""

import math
import time
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple, cast

from bayesconv.calibration.by_example import standard_error
from bayesconv.crossfit import views
from bayesconv.crossfit.candidate import Candidate
from bayesconv.crossfit.chains import Chains
from bayesconv.crossfit.checkpoint import Checkpoint
from bayesconv.crossfit.dropout import Dropout
from bayesconv.crossfit.ivon import IVON
from bayesconv.crossfit.judge import Result
from bayesconv.crossfit.members import Ensemble
from bayesconv.crossfit.run import Run
from bayesconv.inference.input_views import MOST_VIEWS
from bayesconv.predictors.diagnostics import Diagnostics
from bayesconv.predictors.draws import Draws
from bayesconv.utils import data
from bayesconv.utils.progress import progress

METHODS = ("ensemble", "chains", "ivon", "dropout", "mixture", "views")
# Unless it is asked for by name, a method after the first gets at most so many multiply-adds in its
# passes. It is not begun if the ensemble took more than that to reach its best.
_MOST_WORK = 2e12
# A candidate joins the mixture unless it loses to the best by so many standard errors.
_MIXED_ERRORS = 2.0
# About the seconds in which a new candidate's graphs are made.
_TRACING_SECONDS = 3.0
# A run that the budget ends before so many steps has hardly begun to learn.
_FEW_STEPS = 50


class Entry(NamedTuple):
    """A candidate's result, and its row in the diagnostics."""

    method: str
    outcome: str
    sample: Any = None
    verdict: Any = None
    steps: int | None = None
    seconds: float = 0.0
    result: Any = None


class Race:
    """The ensemble runs first. The other methods start from its best weights, fold by fold.

    Args:
        first: The ensemble's run, which may have begun.
        methods: Those that the user named, or None.
        deadline: When the result is due, by `time.monotonic`.
    """

    def __init__(
        self,
        first: Run,
        methods: Collection[str] | None,
        deadline: float,
        checkpoint: Checkpoint | None,
        verbose: bool,
    ) -> None:
        self._first, self._problem, self._judge = first, first.candidate.problem, first.judge
        self._methods, self._deadline = methods, deadline
        self._checkpoint, self._verbose, self._entries = checkpoint, verbose, list[Entry]()

    def _ranked(self) -> list[Entry]:
        scored = (entry for entry in self._entries if entry.verdict)
        return sorted(scored, key=lambda entry: entry.result.losses.mean())

    def _add(self, entry: Entry) -> None:
        """Only the best keeps its held-out prediction, which may be large."""
        began = time.monotonic()
        result = entry.verdict and self._judge.result(entry.sample, entry.verdict)
        seconds = entry.seconds + time.monotonic() - began
        self._entries.append(entry._replace(result=result, seconds=seconds))
        for index, each in enumerate(self._entries):
            if each.result and each is not self._ranked()[0]:
                self._entries[index] = each._replace(result=each.result._replace(held_out=None))

    def _time_left(self, draws: int) -> float:
        """Before a last score and the held-out prediction of so many draws have to begin."""
        folds = self._problem.folds
        passes = sum(folds.judges_of(rows).size for rows in (folds.scored, folds.held_out))
        return self._deadline - time.monotonic() - passes * draws * self._judge.held_out.pace

    def _finish(self, run: Run) -> Entry:
        candidate, leader = run.candidate, next((e.verdict for e in self._ranked()), None)
        if self._checkpoint:
            self._checkpoint.restore(run)
        with progress(None, f"Fitting: {candidate.name}", self._verbose) as bar:
            while not run.progress.outcome:
                ends_round = run.proceed(leader)
                is_late = self._time_left(candidate.draws) <= 0 and not run.progress.outcome
                if self._checkpoint and (ends_round or is_late):
                    self._checkpoint.save(run)
                if is_late:
                    run.cut_short()
                if run.verdict is not None:
                    bar.set_postfix_str(f"score {run.verdict.score:.3f}", refresh=False)
                bar.update(run.progress.steps - bar.n)
        done = run.progress
        return Entry(candidate.name, done.outcome, run.best, run.verdict, done.steps, done.seconds)

    def _after_ensemble(self, candidate: Candidate, ensemble: Entry, its_work: float) -> Entry:
        is_named = self._methods is not None
        obstacle = candidate.obstacle()
        if not obstacle and not is_named and its_work > _MOST_WORK:
            obstacle = "too costly unless named in `methods`"
        if not obstacle and self._time_left(candidate.draws) < _TRACING_SECONDS:
            obstacle = "out of time"
        if obstacle:
            return Entry(candidate.name, f"not tried: {obstacle}")
        affordable = math.inf if is_named else _MOST_WORK / candidate.step_work
        most_steps = int(min(candidate.most_steps, affordable))
        return self._finish(Run(candidate, self._judge, ensemble.sample, most_steps))

    def _mixture(self) -> Entry:
        """The draws of all the candidates that are not clearly worse than the best."""
        began, best = time.monotonic(), self._ranked()[0].verdict
        parts = [
            entry
            for entry in self._entries
            if entry.verdict
            and entry.verdict.score - best.score <= _MIXED_ERRORS * entry.verdict.error_beside(best)
        ]
        if len(parts) == 1:
            return Entry("mixture", "not tried: no other method came close")
        if self._time_left(sum(len(entry.sample.states) for entry in parts)) <= 0:
            return Entry("mixture", "not tried: out of time")
        noise = ([each.judges for each in entry.verdict.temperatures] for entry in parts)
        each = map(self._judge.with_noise, (entry.sample for entry in parts), noise)
        sample = data.concatenate([sample for sample, _ in each])
        outcome = "of " + ", ".join(entry.method for entry in parts)
        verdict = self._judge.verdict(sample)
        return Entry("mixture", outcome, sample, verdict, None, time.monotonic() - began)

    def _views(self) -> Entry:
        began, best = time.monotonic(), self._ranked()[0]
        if (left := self._time_left(MOST_VIEWS * len(best.sample.states))) <= 0:
            return Entry("views", "not tried: out of time")
        held_out = self._judge.held_out
        chosen = views.chosen(self._problem, held_out, best.sample, began + left, self._verbose)
        verdict = self._judge.verdict(best.sample, chosen) if chosen[1:] else None
        outcome = f"{len(chosen)} views, with {best.method}" if verdict else "none helps"
        return Entry("views", outcome, best.sample, verdict, None, time.monotonic() - began)

    def result(self) -> Draws:
        """The winner, with the table of all in its `diagnostics`."""
        problem, plain = self._problem, cast(Ensemble, self._first.candidate)
        wanted = METHODS if self._methods is None else self._methods
        ensemble = self._finish(self._first)
        if ensemble.verdict is None:
            raise FloatingPointError(
                "The network's outputs were not finite after its first steps. Likely cause: a "
                "layer overflows, or takes the logarithm or the root of a negative number."
            )
        is_cut = ensemble.outcome == "out of time" and (ensemble.steps or 0) < _FEW_STEPS
        if is_cut and not problem.learned:
            warnings.warn(
                f"The `budget` ran out at training step {ensemble.steps}, so the result has "
                "learned next to nothing. Give it more seconds.",
                stacklevel=3,
            )
        self._add(ensemble)
        later = (
            Chains(problem, self._methods is not None),
            IVON(problem, plain.gradients),
            Dropout(problem, plain.gradients),
        )
        its_work = self._first.progress.best_step * plain.step_work
        for candidate in (each for each in later if each.name in wanted):
            self._add(self._after_ensemble(candidate, ensemble, its_work))
        if "mixture" in wanted:
            self._add(self._mixture())
        if "views" in wanted and views.groups_for(problem):
            self._add(self._views())
        winner = self._ranked()[0]
        draws = self._judge.draws(winner.sample, winner.verdict)
        draws.held_out = winner.result.held_out
        rows = [_row(entry, winner.result) for entry in self._entries]
        fitted = {name: value for name, value in draws.diagnostics.items() if "spread" not in name}
        draws.diagnostics = Diagnostics(method=winner.method, candidates=rows, **fitted)
        if winner.method == "views":
            draws.diagnostics["views"] = [view.name for view in winner.verdict.views]
        return draws


def _row(entry: Entry, best: Result) -> dict[str, Any]:
    result = entry.result
    return {
        "method": entry.method,
        "nll": result and result.nll,
        "standard_error": result and standard_error(result.losses, best.losses),
        "steps": entry.steps,
        "seconds": entry.seconds,
        "outcome": entry.outcome,
    }
