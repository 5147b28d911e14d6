"""The method that samples: one MCLMC chain for each fold."""

from typing import Any

import tensorflow as tf

from bayesconv.fitting.method import MemberDraws, Method
from bayesconv.fitting.task import Task
from bayesconv.inference.mcmc.chains import State, stepper
from bayesconv.inference.mcmc.learned_priors import Coordinates, usual_scale
from bayesconv.inference.mcmc.microcanonical import Microcanonical
from bayesconv.ops import execution
from bayesconv.utils import data

# The variance of the energy's error at which a chain's step aims: far moves, with some bias.
_ENERGY_ERROR = 1e-2
# A run is cut off at so many steps, or at so many multiply-adds in their passes.
_MOST_STEPS, _MOST_WORK = 12_000, 1.5e11


class Chains(Method):
    """An MCMC chain for each member. Its step is tuned all along, since the score ends the run."""

    name, draws, first_steps, least_steps, patience = "chains", 12, 400, 3000, 4

    def __init__(self, task: Task, is_demanded: bool) -> None:
        super().__init__(task)
        self.step_work = sum(map(len, task.folds.trained)) * task.work
        affordable = int(_MOST_WORK / self.step_work)
        self.most_steps = min(max(affordable, is_demanded * self.least_steps), _MOST_STEPS)

    def reason_to_skip(self) -> str | None:
        task, each = self.task, self.task.origins.values()
        if task.is_streamed:
            return "the examples are a stream"
        if task.recipe.loss is not None:
            return "a posterior has no `loss`"
        if any(origin.variable.constraint for origin in each):
            return "the weights have constraints"
        if any(not w.home.trainable for w in task.target.data.table.values()):
            return "the network has batch normalisation"
        return None if self.most_steps >= self.least_steps else "too large a network or data"

    @execution.full_precision
    def start(self, sample: MemberDraws) -> State:
        task, target = self.task, self.task.target
        sampler = Microcanonical(
            target, task.folds.trained, task.members, _ENERGY_ERROR, _MOST_STEPS
        )
        usual = {key: usual_scale(weight.spec) for key, weight in target.data.free.items()}
        sampler.coordinates, self._first = Coordinates(target, usual), sample
        self._advance = stepper(target, sampler, tf.constant(task.seed, tf.int64))
        return sampler.init(target, sample.states[0])

    def advance(self, state: Any, start: int, stop: int) -> State:
        return self._advance(state, start, stop)

    def draw(self, state: Any, step: int) -> MemberDraws:
        return self._first._replace(states=data.take(state[0], None))
