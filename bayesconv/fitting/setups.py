"""Decides on held-out examples whether to keep the network's weights, and what to standardise.

Each setup that may be right gets a short trial of the ensemble, and the best one's run goes on.

Weights that have been trained on the examples would win any such trial, and make `held_out` a lie.
Nothing in the examples tells them from weights that learned the same task elsewhere. So weights
that predict the examples already are used only on the user's word, or with validation data.
"""

import math
import time
import warnings
from typing import Any

from bayesconv.calibration.by_example import is_clearly_under
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.job import LARGE_SIZE, Job
from bayesconv.fitting.keras_rule import KerasRule
from bayesconv.fitting.muon import Muon, normalized_kernels
from bayesconv.fitting.rules import AdamRule, Rule
from bayesconv.fitting.run import Run
from bayesconv.fitting.scoring import Score, Scorer
from bayesconv.fitting.task import Setup, Task
from bayesconv.fitting.trainer import Trainer, first_draws

# The steps of a trial; and the share of any budget that all the trials may take.
_TRIAL_STEPS, _BUDGET_SHARE = 100, 0.5

_REMEDY = (
    "Pass `validation_data` that it has never been trained on; or `unseen=True`, if it was trained "
    "on other examples only; or `pretrained=False`, to start afresh."
)


def _standardizations(job: Job, is_pretrained: bool) -> list[tuple[bool, ...]]:
    """Which inputs to standardise, in each way that is worth a trial."""
    if job.options.standardize is not None:
        return [(job.options.standardize,) * len(job.inputs)]
    least = tuple(each.is_direct and not is_pretrained for each in job.inputs)
    # A shift would move the value that marks padding.
    most = tuple(
        each.is_direct or (bool(each.is_quantity.any()) and not job.is_masking)
        for each in job.inputs
    )
    is_settled = is_pretrained and job.options.keeps_inputs
    return list(dict.fromkeys([least] if is_settled else [least, most]))


def _begun(job: Job, setup: Setup) -> Run:
    gradients = Gradients(task := job.task(setup))
    rule: type[Rule] = Muon if job.options.may_use_muon and normalized_kernels(task) else AdamRule
    rule = rule if task.recipe.optimizer is None else KerasRule
    ensemble, start = Trainer(rule(task), gradients, is_first=True), first_draws(gradients)
    return Run(ensemble, Scorer(task, gradients), start, ensemble.most_steps)


def _has_new_head(task: Task) -> bool:
    """Whether the last kernel before the only output starts afresh."""
    held = task.target.data
    kernels = [key for key, origin in task.origins.items() if origin.is_kernel]
    return held.outputs.single and max(kernels, key=held.turn) not in task.kept


def _score_if_above_chance(run: Run) -> Score | None:
    """How the members do before their first step, if that is better than chance."""
    if _has_new_head(run.method.task) or not (score := run.scorer.score(run.best)):
        return None
    return score if is_clearly_under(score.losses, run.scorer.by_chance(run.best)) else None


class _Trials:
    """The best of some runs after their first steps. Only it is kept."""

    def __init__(self, count: int, deadline: float) -> None:
        self._seconds = _BUDGET_SHARE * (deadline - time.monotonic()) / count
        self.run: Any = None
        self.score: Score | None = None
        self.scores: dict[str, float | None] = {}

    def add(self, run: Run) -> None:
        deadline = time.monotonic() + self._seconds
        while not run.progress.outcome:
            # Only a round's end does not depend on the clock.
            is_done = run.proceed(self.score) and run.progress.steps >= _TRIAL_STEPS
            if is_done or run.method.task.team.agreed(time.monotonic() > deadline):
                break
        score = run.best_so_far()
        self.scores[str(run.method.task.setup)] = score and score.nll
        if self.score is None or (score and score.nll < self.score.nll):
            self.run, self.score = run, score


def choose(job: Job, deadline: float, known: Setup | None) -> tuple[Run, dict[str, float | None]]:
    """The ensemble's run under the best setup, unless that is `known`; and each trial's score."""
    options, is_trusted = job.options, job.options.unseen or job.has_validation
    size = sum(math.prod(origin.variable.shape) for origin in job.given_weights if origin.is_kernel)
    given, fresh = (
        [Setup(keeps, each) for each in _standardizations(job, keeps or job.is_frozen)]
        for keeps in (True, False)
    )
    if not size or options.pretrained is False:
        given = []
    elif options.pretrained or size > LARGE_SIZE or (is_trusted and options.recipe.optimizer):
        fresh = []
    setups = [known] if known in given + fresh else given + fresh
    given, fresh = ([each for each in setups if each.keeps_weights == k] for k in (True, False))

    runs = [_begun(job, setup) for setup in given]
    is_trusted = is_trusted or known in given
    suspects = [] if is_trusted else list(filter(None, map(_score_if_above_chance, runs)))
    if suspects and not fresh:
        raise ValueError(
            "`network` must not have been trained on the examples that are held out, and it "
            f"predicts these already. {_REMEDY} Received: validation_data=None"
        )
    # A frozen trunk that has a head is plainly pretrained, and so are the given layers above it.
    if given and not suspects and job.is_frozen and math.isfinite(options.nll_of_head):
        fresh = []
    if len(given + fresh) == 1:
        return runs[0] if runs else _begun(job, fresh[0]), {}

    trials = _Trials(len(given + fresh), deadline)
    while runs and not suspects:
        trials.add(runs.pop(0))
    for setup in fresh:
        trials.add(_begun(job, setup))
    # Weights that fresh members beat after so few steps cannot have learned the examples by heart.
    best = trials.score
    if best is not None and all(is_clearly_under(best.losses, each.losses) for each in suspects):
        while runs:
            trials.add(runs.pop(0))
    elif suspects:
        warnings.warn(
            "The network predicts these examples already, and may have been trained on them. So "
            f"that `held_out` is honest, its trainable layers start afresh. {_REMEDY}",
            stacklevel=6,
        )
    return trials.run, trials.scores


def described(job: Job, task: Task, scores: dict[str, float | None]) -> dict[str, Any]:
    """What the diagnostics say of the choice, and of what it could not check."""
    diagnostics: dict[str, Any] = {"setup": str(task.setup), "trials": scores} if scores else {}
    if (task.learned or job.is_frozen) and not (job.options.unseen or job.has_validation):
        diagnostics["assumes"] = (
            "that no pretrained layer was trained on these examples; else pass `validation_data`"
        )
    return diagnostics
