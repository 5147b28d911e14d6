"""Runs the methods one after another, and chooses among them."""

import math
import time
import warnings
from typing import Any, NamedTuple, cast

from bayesconv.calibration.by_example import standard_error
from bayesconv.fitting import thinning, views
from bayesconv.fitting.chains import Chains
from bayesconv.fitting.checkpoint import Checkpoint
from bayesconv.fitting.dropout import Dropout
from bayesconv.fitting.held_out import Others
from bayesconv.fitting.ivon import IVONRule
from bayesconv.fitting.job import Options
from bayesconv.fitting.method import Method
from bayesconv.fitting.rules import Rule
from bayesconv.fitting.run import Run
from bayesconv.fitting.scoring import HeldOutScore
from bayesconv.fitting.trainer import Trainer
from bayesconv.inference.input_views import MOST_VIEWS
from bayesconv.prediction.prediction import Predictions
from bayesconv.predictors.diagnostics import Diagnostics
from bayesconv.predictors.draws import Draws
from bayesconv.utils import data
from bayesconv.utils.progress import Bar, progress

# The rules that go on from the ensemble, and the names of all that is tried, in its order.
RULES = (IVONRule, Dropout)
METHODS = ("head", "ensemble", "chains", *(rule.name for rule in RULES), "mixture", "views")
# Unless it is asked for by name, a method after the first gets at most so many multiply-adds in its
# passes. It is not begun if the ensemble took more than that to reach its best.
_MOST_WORK = 2e12
# A method joins the mixture unless it loses to the best by so many standard errors.
_MIXED_ERRORS = 2.0
# About the seconds in which a new method's graphs are made.
_TRACING_SECONDS = 3.0
# A run that the budget ends before so many steps has hardly begun to learn.
_FEW_STEPS = 50
# The most seconds of work that a killed run loses, within a long round.
_SAVING_SECONDS = 60.0


class Entry(NamedTuple):
    """A method's result, and its row in the diagnostics."""

    method: str
    outcome: str
    sample: Any = None
    score: Any = None
    steps: int | None = None
    seconds: float = 0.0
    result: Any = None


class Selection:
    """The ensemble runs first. The other methods start from its best weights, fold by fold.

    Args:
        first: The ensemble's run, which may have begun.
        options: Those of `fit`.
    """

    def __init__(self, first: Run, options: Options, checkpoint: Checkpoint | None) -> None:
        self._first, self._task, self._scorer = first, first.method.task, first.scorer
        self._methods, self._deadline = options.methods, options.deadline
        self._verbose, self._checkpoint = options.verbose, checkpoint
        self._thins, self._entries = options.thin, list[Entry]()

    def _ranked(self) -> list[Entry]:
        scored = (entry for entry in self._entries if entry.score)
        return sorted(scored, key=lambda entry: entry.result.losses.mean())

    @property
    def _trails_head(self) -> bool:
        """Whether the head leads, so that a small gain of the members would hardly show."""
        return self._methods is None and self._ranked()[0].result.nll > self._task.nll_of_head

    def _add(self, entry: Entry) -> None:
        """Only the best keeps its held-out prediction, which may be large."""
        began = time.monotonic()
        result = entry.score and self._scorer.result(entry.sample, entry.score)
        seconds = entry.seconds + time.monotonic() - began
        self._entries.append(entry._replace(result=result, seconds=seconds))
        best = self._ranked()[0]
        for index, each in enumerate(self._entries):
            if each.result and each is not best:
                self._entries[index] = each._replace(result=each.result._replace(held_out=None))

    def _time_left(self, draws: int, other: float = 0.0) -> float:
        """The seconds left, less `other` ones and those for a last score and prediction."""
        folds = self._task.folds
        each = folds.scored, folds.unpaired, folds.held_out
        passes = sum(folds.validators_of(rows).size for rows in each)
        needed = other + passes * draws * self._scorer.held_out.pace
        return self._task.team.agreed(self._deadline - time.monotonic() - needed)

    def _finish(self, run: Run) -> Entry:
        method, leader = run.method, next((e.score for e in self._ranked()), None)
        if self._checkpoint:
            self._checkpoint.restore(run)
        saved, first = time.monotonic(), run.progress.steps
        with progress(None, f"Fitting: {method.name}", self._verbose) as bar:
            while not run.progress.outcome:
                ends_round = run.proceed(leader)
                left = self._time_left(method.draws, run.seconds_to_go_on)
                is_late = left <= 0 and not run.progress.outcome
                is_due = self._task.team.agreed(time.monotonic() > saved + _SAVING_SECONDS)
                if self._checkpoint and (ends_round or is_late or is_due):
                    self._checkpoint.save(run)
                    saved = time.monotonic()
                if is_late:
                    run.cut_short()
                _show(bar, run, first, left)
        done = run.progress
        return Entry(method.name, done.outcome, run.best, run.score, done.steps, done.seconds)

    def _after_ensemble(self, method: Method, ensemble: Entry, its_work: float) -> Entry:
        is_named = self._methods is not None
        reason_to_skip = method.reason_to_skip()
        if not reason_to_skip and not is_named and its_work > _MOST_WORK:
            reason_to_skip = "too costly unless named in `methods`"
        # Chains can gain far more than the rules do, and run only where they are cheap.
        if not reason_to_skip and self._trails_head and not isinstance(method, Chains):
            reason_to_skip = "the head leads"
        if not reason_to_skip and self._time_left(method.draws) < _TRACING_SECONDS:
            reason_to_skip = "out of time"
        if reason_to_skip:
            return Entry(method.name, f"not tried: {reason_to_skip}")
        affordable = math.inf if is_named else _MOST_WORK / method.step_work
        most_steps = int(min(method.most_steps, affordable))
        return self._finish(Run(method, self._scorer, ensemble.sample, most_steps))

    def _mixture(self) -> Entry:
        """The draws of all the methods that are not clearly worse than the best."""
        began, best = time.monotonic(), self._ranked()[0].score
        parts = [
            entry
            for entry in self._entries
            if entry.score
            and entry.score.nll - best.nll <= _MIXED_ERRORS * entry.score.error_beside(best)
        ]
        if len(parts) == 1:
            return Entry("mixture", "not tried: only one method did well")
        if self._time_left(sum(len(entry.sample.states) for entry in parts)) <= 0:
            return Entry("mixture", "not tried: out of time")
        noise = ([each.validators for each in entry.score.temperatures] for entry in parts)
        each = map(self._scorer.with_calibrated_scales, (entry.sample for entry in parts), noise)
        sample = data.concatenate([sample for sample, _ in each])
        outcome = "of " + ", ".join(entry.method for entry in parts)
        score = self._scorer.score(sample)
        return Entry("mixture", outcome, sample, score, None, time.monotonic() - began)

    def _views(self) -> Entry:
        began, best = time.monotonic(), self._ranked()[0]
        if self._trails_head:
            return Entry("views", "not tried: the head leads")
        if (left := self._time_left(MOST_VIEWS * len(best.sample.states))) <= 0:
            return Entry("views", "not tried: out of time")
        held_out = self._scorer.held_out
        chosen = views.chosen(self._task, held_out, best.sample, began + left, self._verbose)
        chosen = self._task.team.agreed(chosen)
        score = self._scorer.score(best.sample, chosen) if chosen[1:] else None
        outcome = f"{len(chosen)} views, with {best.method}" if score else "none helps"
        return Entry("views", outcome, best.sample, score, None, time.monotonic() - began)

    def predicted(self, others: Others) -> Predictions:
        """What the winner's `held_out` has for further examples."""
        winner = self._ranked()[0]
        return self._scorer.prediction(winner.sample, winner.score, others)

    def result(self) -> Draws:
        """The winner, with the table of all in its `diagnostics`."""
        task, plain = self._task, cast(Trainer, self._first.method)
        wanted = self._methods
        if wanted is None:
            wanted = () if task.recipe.is_given else METHODS
        ensemble = self._finish(self._first)
        if ensemble.score is None:
            raise FloatingPointError(
                "The network's outputs were not finite after its first steps. Likely cause: a "
                "layer overflows, or takes the logarithm or the root of a negative number."
            )
        is_cut = ensemble.outcome == "out of time" and (ensemble.steps or 0) < _FEW_STEPS
        if is_cut and not task.learned:
            warnings.warn(
                f"The `budget` ran out at training step {ensemble.steps}, so the result has "
                "learned next to nothing. Give it more seconds.",
                stacklevel=6,
            )
        self._add(ensemble)
        rules: list[type[Rule]] = [rule for rule in RULES if rule.name in wanted]
        rules += [own for own in wanted if not isinstance(own, str)]
        later: list[Method] = [Trainer(rule(task), plain.gradients) for rule in rules]
        if "chains" in wanted:
            later.insert(0, Chains(task, self._methods is not None))
        its_work = self._first.progress.best_step * plain.step_work
        for method in later:
            self._add(self._after_ensemble(method, ensemble, its_work))
        if "mixture" in wanted:
            self._add(self._mixture())
        if "views" in wanted and views.groups_for(task):
            self._add(self._views())
        winner = self._ranked()[0]
        kept = winner.sample
        if self._thins and self._time_left(len(kept.states)) > 0:
            kept = thinning.kept(task, self._scorer, kept, winner.score)
        draws = self._scorer.draws(kept, winner.score)
        draws.held_out = winner.result.held_out
        rows = [_row(entry, winner.result) for entry in self._entries]
        fitted = {name: value for name, value in draws.diagnostics.items() if "spread" not in name}
        draws.diagnostics = Diagnostics(method=winner.method, candidates=rows, **fitted)
        if winner.method == "views":
            draws.diagnostics["views"] = [view.name for view in winner.score.views]
        return draws


def _show(bar: Bar, run: Run, first: int, seconds: float) -> None:
    """The steps since `first`, of those until the run may end or its `seconds` are up."""
    steps = run.progress.steps
    affordable = max(seconds, 0) * steps / max(run.progress.seconds, 1e-3) if steps else 0
    bar.total = int(min(max(run.earliest_end(), steps), steps + affordable)) - first
    if run.score is not None:
        bar.set_postfix_str(f"score {run.score.nll:.3f}", refresh=False)
    bar.update(steps - first - bar.n)


def _row(entry: Entry, best: HeldOutScore) -> dict[str, Any]:
    result = entry.result
    return {
        "method": entry.method,
        "nll": result and result.nll,
        "standard_error": result and standard_error(result.losses, best.losses),
        "steps": entry.steps,
        "seconds": entry.seconds,
        "outcome": entry.outcome,
    }
