"""One method's training, in rounds that grow, with a score after each."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesconv.fitting import policy_trial
from bayesconv.fitting.augmentation import ByPolicies
from bayesconv.fitting.method import MemberDraws, Method
from bayesconv.fitting.scoring import Score, Scorer
from bayesconv.utils import data

# The factor by which a round lengthens the run, by whether the data is large and steps are dear.
_GROWTH = {False: 1.5, True: 1.25}
# A round gains if it lowers the best score by more than these nats and standard errors. Without
# the errors, `_LEAST_RATIO` and `_PLAIN_BATCH`, the suite's MNIST-1D has an NLL of 0.08 for 0.07.
_LEAST_GAIN, _GAIN_ERRORS = 0.002, 0.5
# In masks, whose easy background keeps the score near zero, this share of it is enough.
_LEAST_SHARE = 0.01
# A run is dropped if it would still lose, by so many standard errors, after so many times the gain
# of its last few rounds.
_LOSING_ERRORS, _GAIN_EXTRAPOLATION, _LAST_ROUNDS = 2.0, 2.0, 2
# Trained weights have no slow start, so they may fall behind a head after fewer steps than others.
_LEAST_TUNING_STEPS = 100
# No more multiply-adds than this are spent on waiting for a first gain.
_MOST_IDLE_WORK = 2e12
# The seconds that one call of a graph should take, between looks at the clock.
_CALL_SECONDS = 0.5


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        scores: That of each round so far; infinite where the members had diverged.
        best_step: The step of the least.
        idle_rounds: The rounds since the last gain.
        outcome: Why it has ended, once it has.
        policies: The number of each member's policy of augmentation; empty before their trial.
        is_on_trial: Whether those are still being tried.
    """

    steps: int = 0
    seconds: float = 0.0
    scores: list[float] = field(default_factory=list)
    best_step: int = 0
    idle_rounds: int = 0
    outcome: str = ""
    policies: list[int] = field(default_factory=list)
    is_on_trial: bool = False


class Run:
    """A method with its state, its latest draws, and its best draws with their score."""

    def __init__(self, method: Method, scorer: Scorer, start: MemberDraws, most_steps: int) -> None:
        began = time.monotonic()
        self.method, self.scorer, self.progress = method, scorer, Progress()
        self.state: Any = method.start(start)
        self.latest = self.best = start
        self.score: Score | None = None
        self._call_steps, self.progress.seconds = 1, time.monotonic() - began
        self._paces = list[float]()
        ends, growth = [0, min(method.first_steps, most_steps)], _GROWTH[method.task.is_large]
        while ends[-1] < most_steps:
            ends.append(min(math.ceil(ends[-1] * growth), most_steps))
        # The steps of each round at which it draws. The latest draws span two rounds.
        counts = [method.draws] + [math.ceil(method.draws / 2)] * (len(ends) - 2)
        spans = zip(ends, ends[1:], counts, strict=False)
        self._rounds = [np.linspace(a, b, n + 1)[1:].astype(int).tolist() for a, b, n in spans]

    def proceed(self, leader: Score | None) -> bool:
        """Takes a short while's steps, and returns whether they ended a round."""
        progress, stops = self.progress, self._rounds[len(self.progress.scores)]
        start, due = time.monotonic(), next(stop for stop in stops if stop > progress.steps)
        task = self.method.task
        count = min(task.team.agreed(self._call_steps), due - progress.steps)
        self.state = self.method.advance(self.state, progress.steps, progress.steps + count)
        progress.steps += count
        if task.source.end is not None:
            progress.steps, task.source.end = task.source.end, None
            self.cut_short("reached the end of the stream")
            return True
        pace = count / max(time.monotonic() - start, 1e-6)
        self._paces = [*self._paces[-1:], pace]
        self._call_steps = max(min(int(_CALL_SECONDS * pace), 8 * self._call_steps), 1)
        if progress.steps == due:
            self.latest = self._with_new_draw()
        if ends_round := progress.steps == stops[-1]:
            self._score(self.latest)
            self._review_policies()
            progress.outcome = self._outcome(leader)
            if (dead := task.team.agreed(self.scorer.held_out.are_dead(self.latest))).any():
                self.state = self.method.revived(self.state, dead, progress.steps)
        progress.seconds += time.monotonic() - start
        return ends_round

    def _review_policies(self) -> None:
        """Begins or decides the trial of augmentation, after which the run gets a new chance."""
        progress, task = self.progress, self.method.task
        if not (self.method.is_first and isinstance(source := task.source, ByPolicies)):
            return
        is_due = policy_trial.is_due(task, progress.steps, ends=progress.is_on_trial)
        is_due |= progress.is_on_trial and self._has_stopped_gaining
        if math.isinf(progress.scores[-1]) or not is_due:
            return
        if progress.is_on_trial:
            chosen = policy_trial.chosen(task, self.scorer, self.latest, progress.policies)
        elif progress.policies:
            return
        else:
            chosen = policy_trial.dealt(source)
        progress.is_on_trial, progress.idle_rounds = not progress.is_on_trial, 0
        progress.policies = source.policies = task.team.agreed(chosen)

    @property
    def _least_steps(self) -> float:
        return min(self.method.least_steps, _MOST_IDLE_WORK / self.method.step_work)

    @property
    def _has_stopped_gaining(self) -> bool:
        is_idle = self.progress.idle_rounds >= self.method.patience
        return is_idle and self.progress.steps >= self._least_steps

    def best_so_far(self) -> Score | None:
        """The score; or before the first round has ended, that of a draw made now."""
        return self.score if self.progress.scores else self.scorer.score(self._with_new_draw())

    @property
    def seconds_to_go_on(self) -> float:
        """Those of one more step, and of a draw after it. A first step is mostly tracing."""
        steps = 1 + min(self.method.draw_steps, self.progress.steps + 1)
        return steps / max(self._paces) if len(self._paces) > 1 else 0.0

    def earliest_end(self) -> int:
        """The step at which it will end, unless it gains again before."""
        method, progress = self.method, self.progress
        ends = [stops[-1] for stops in self._rounds]
        later = ends[len(progress.scores) + max(method.patience - progress.idle_rounds - 1, 0) :]
        due = (end for end in later if end >= self._least_steps and not method.is_fixed)
        return next(due, ends[-1])

    def cut_short(self, outcome: str = "out of time") -> None:
        """Ends the run where it is."""
        if self.progress.steps not in (0, *(stops[-1] for stops in self._rounds)):
            self._score(self._with_new_draw())
        self.progress.outcome = outcome

    def _with_new_draw(self) -> MemberDraws:
        new = self.method.draw(self.state, self.progress.steps)
        is_first = self.progress.steps <= self._rounds[0][0]
        return new if is_first else data.concatenate([self.latest, new]).last(self.method.draws)

    def _score(self, sample: MemberDraws) -> None:
        progress, best = self.progress, self.score
        score = self.scorer.score(sample)
        progress.scores.append(math.inf if score is None else score.nll)
        progress.idle_rounds += 1
        if score is None or (
            best is not None and score.nll >= best.nll and not self.method.is_fixed
        ):
            return
        if best is None or best.nll - score.nll > self._least_gain(score, best):
            progress.idle_rounds = 0
        self.best, self.score, progress.best_step = sample, score, progress.steps

    def _least_gain(self, score: Score, best: Score) -> float:
        task, least = self.method.task, _LEAST_GAIN
        if task.targets > 1 and all(k.has_classes for k in task.target.outputs.likelihoods):
            least = min(least, _LEAST_SHARE * best.nll)
        return max(least, _GAIN_ERRORS * score.error_beside(best))

    def _outcome(self, leader: Score | None) -> str:
        scores, own = self.progress.scores, self.score
        if math.isinf(scores[-1]):
            return "diverged"
        at_end = "ran its full length" if len(scores) == len(self._rounds) else ""
        if self.method.is_fixed:
            return at_end
        if own is not None and len(scores) > _LAST_ROUNDS:
            hoped = own.nll - _GAIN_EXTRAPOLATION * (min(scores[:-_LAST_ROUNDS]) - own.nll)
            if leader and hoped > leader.nll + _LOSING_ERRORS * own.error_beside(leader):
                return "dropped early"
            task, error = self.method.task, own.losses.std() / len(own.losses) ** 0.5
            least_steps = _LEAST_TUNING_STEPS if task.learned else self.method.least_steps
            is_behind = hoped > task.nll_of_head + _LOSING_ERRORS * error
            if is_behind and self.progress.steps >= least_steps:
                return "fell behind the head"
        return "stopped gaining" if self._has_stopped_gaining else at_end
