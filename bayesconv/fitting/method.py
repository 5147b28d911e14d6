"""What `fit` asks of a method."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.fitting.task import Task
from bayesconv.utils.types import Params


class MemberDraws(NamedTuple):
    """Draws of all the members. Each tensor is `[draws, members, ...]`.

    Attributes:
        states: Their trainable weights and noise scales, as states of the task's target.
        statistics: What else a member has of its own, such as batch statistics, by key.
        shared: The likelihoods' other variables, which all the members have in common.
    """

    states: tf.Tensor
    statistics: Params
    shared: tf.Tensor

    def last(self, draws: int) -> "MemberDraws":
        return keras.tree.map_structure(lambda a: a[-draws:], self)


class Method:
    """One way to train all the members at once. Its state is any structure of tensors.

    Attributes:
        draws: How many of its latest draws a member answers with.
        first_steps: After how many it is scored for the first time.
        least_steps: The shortest run, since a score can stand still before it falls.
        patience: After how many rounds without a gain it is stopped.
        most_steps: The longest run.
        is_fixed: Whether the user has set that length, so that it answers with its last draws.
        draw_steps: A draw takes as long as so many steps, or as all so far if those are fewer.
        step_work: The multiply-adds of one step's passes.
        is_first: Whether its members start untrained, and the other methods go on from them.
    """

    name: str
    draws, first_steps, least_steps, patience = 1, 20, 300, 2
    is_first = is_fixed = False
    draw_steps = 0
    most_steps: int
    step_work: float

    def __init__(self, task: Task) -> None:
        self.task = task

    def reason_to_skip(self) -> str | None:
        """Why it cannot serve this task, if it cannot."""
        return None

    def start(self, sample: MemberDraws) -> Any:
        """The state before the first step, from a single draw of each member."""
        raise NotImplementedError

    def advance(self, state: Any, start: int, stop: int) -> Any:
        """The state after these steps, which depends on nothing else."""
        raise NotImplementedError

    def revived(self, state: Any, dead: np.ndarray, step: int) -> Any:
        """The state with these members started afresh, where the method allows that."""
        return state

    def draw(self, state: Any, step: int) -> MemberDraws:
        """One draw of each member."""
        raise NotImplementedError
