"""What a model does in `fit` to suit the scale of its data, and what it keeps of that."""

import math
from typing import Any

import numpy as np

from bayesconv.engine.program import Program
from bayesconv.interop import workers
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.training import tuning, units, unseen
from bayesconv.training.noise import NoiseTracker
from bayesconv.training.noise_limit import Record
from bayesconv.training.sample import TrainingSample
from bayesconv.utils import data
from bayesconv.utils.types import Strategy

# The units of the data are measured on one batch, within these sizes.
_UNIT_EXAMPLES = (8, 32)


class Adaptation:
    """A first `fit` sets the priors' units, and each one tunes a regression's noise."""

    def __init__(self, outputs: Outputs, noise: NoiseTracker, kept_back: unseen.KeptBack) -> None:
        self._outputs, self._noise, self._record = outputs, noise, Record()
        self._kept_back = kept_back
        self._is_regression = any(each.has_location for each in outputs.likelihoods)

    @property
    def sample_size(self) -> int:
        """How many examples the next `fit` is to measure; 0 if it needs none."""
        if self._is_regression:
            return tuning.LAST_TARGETS
        return 0 if self._record else _UNIT_EXAMPLES[1]

    @property
    def validation_size(self) -> int:
        """How many validation examples it needs, to fit a noise scale to."""
        return tuning.LAST_TARGETS * any(each.learns_scale for each in self._outputs.likelihoods)

    @property
    def examples(self) -> int:
        """How many the weights that were last loaded had learned from; 0 if that is unknown."""
        return int(self._record.get("examples", 0))

    def nll_of_guess(self) -> float:
        """The NLL of a target under a Gaussian fitted to them all; minus infinity if unknown."""
        if "deviation" not in self._record or not self._outputs.single:
            return -math.inf
        return math.log(self._record["deviation"][0] * math.sqrt(2 * math.pi * math.e))

    def begin(
        self,
        program: Program,
        sample: TrainingSample,
        validation: TrainingSample | None,
        strategy: Strategy,
    ) -> list[tuning.Tuning]:
        """Does what comes before the first step, and returns the callbacks for the rest."""
        if program.states:  # A sample has no order, which a stateful layer needs.
            return []
        growth = 1.0
        if not self._record:
            batch = sample.first(np.clip(sample.batch_size, *_UNIT_EXAMPLES))
            needs = units.measure(program, self._outputs, batch, sample.batch_size)
            growth, offset = workers.mean(strategy, needs)
            units.widen(program, growth, offset)
        if self._is_regression:
            is_enough = validation and data.count(validation.rows.x) >= unseen.LEAST_ROWS
            parts = self._outputs, self._noise, self._record, self._kept_back
            held = validation.rows if validation and is_enough else None
            return [tuning.Tuning(program, *parts, sample, held, growth)]
        self._record["passes"] = np.zeros(())
        return []

    def save(self, store: Any, examples: int | None) -> None:
        """Adds its entries to a model's own in a weights file."""
        entries = self._record | {"examples": examples or self.examples} if self._record else {}
        for name, value in entries.items():
            store[name] = np.asarray(value, "float64")

    def load(self, entries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes its entries, and returns the others, which Keras numbers."""
        self._record.clear()
        self._record |= {name: value for name, value in entries.items() if not name.isdigit()}
        return {name: value for name, value in entries.items() if name.isdigit()}
