"""What all the methods share: the standardised network, its batches and its folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesconv.conversion.starts import Origin
from bayesconv.fitting.folds import Folds
from bayesconv.fitting.recipe import Recipe
from bayesconv.fitting.source import Source
from bayesconv.fitting.team import Team
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.utils.schema import Schema

# Data is large once an epoch takes so many multiply-adds, and has so many targets.
_LARGE_WORK, _LARGE_TARGETS = 1e10, 8000


class Setup(NamedTuple):
    """Whether the members start from the network's weights, and which inputs are standardised."""

    keeps_weights: bool
    standardized: tuple[bool, ...]

    def __str__(self) -> str:
        how = "standardised" if all(self.standardized) else "partly standardised"
        start = "given" if self.keeps_weights else "fresh"
        return f"{start} weights on {how if any(self.standardized) else 'raw'} inputs"


@dataclass
class Task:
    """One call of `fit`, made ready under one `Setup`.

    Attributes:
        target: The standardised network on its examples. A member is one of its states.
        source: The members' batches.
        origins: For each key of its weights, the variable of the user's network.
        starts: For each key, the first values, `[members] + shape`.
        kept: The keys of the weights that start from the values that the user gave them.
        learned: Those of them that were trained, and so move slowly.
        work: The multiply-adds of one pass of one example.
        targets: How many an example has, on average.
        factors: Under a Keras optimiser, those that make each output's NLL weigh the same.
        copies: The mean number of rows for each distinct held-out example.
        examples: How many there are. The `target` holds only a sample of a stream's.
        steps_per_epoch: For a stream that was not read to its end, those of what was read.
        length: How many steps the user has asked for, if any.
        is_streamed: Whether the batches come from a stream, and `is_open` if its length is unknown.
        nll_of_head: That of the head with which the members will be mixed; else infinite.
    """

    setup: Setup
    schema: Schema
    target: LogPosterior
    source: Source
    folds: Folds
    origins: dict[str, Origin]
    starts: dict[str, np.ndarray]
    kept: set[str]
    learned: set[str]
    work: float
    targets: float
    factors: list[float] | None
    copies: float
    batch_size: int
    examples: int
    steps_per_epoch: float
    length: int | None
    is_streamed: bool
    is_open: bool
    is_ordered: bool
    recipe: Recipe
    team: Team
    nll_of_head: float
    seed: int

    @property
    def members(self) -> int:
        return len(self.folds.trained)

    @property
    def is_large(self) -> bool:
        return is_large_data(self.examples, self.work, self.targets)


def is_large_data(examples: int, work: float, targets: float) -> bool:
    return examples * work > _LARGE_WORK and examples * targets > _LARGE_TARGETS
