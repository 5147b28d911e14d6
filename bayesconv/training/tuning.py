"""Measures a regression's errors from time to time in `fit`, and sets what has to follow them."""

import math
from typing import Any

import keras
import numpy as np

from bayesconv.engine.program import Program
from bayesconv.interop import workers
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.training import errors, noise_limit, units, unseen
from bayesconv.training.linear import LinearHead
from bayesconv.training.noise import NoiseTracker
from bayesconv.training.noise_limit import Record
from bayesconv.training.sample import TrainingSample
from bayesconv.training.tail_average import TailAverage
from bayesconv.utils import data
from bayesconv.weights.posteriors import MeanField

# The steps between two measurements: a fifth of those so far, within these.
_SPACING = (20, 200)
# How many targets a measurement takes in training, and at its end.
_TARGETS, LAST_TARGETS = 256, 2048
# The factor on a bound that is to hold nothing back.
_UNBOUNDED = 1e30
# With so many targets for each weight, a linear model fits a quarter of their noise's variance.
_SAFE_TARGETS = 4


class Tuning(keras.callbacks.Callback):
    """Serves one `fit` of a `BayesianModel`, whose parts the arguments are.

    `growth` is the factor by which `units.measure` expects the kernels to grow. `validation` holds
    some of the user's validation examples, if there are any.
    """

    def __init__(
        self,
        program: Program,
        outputs: Outputs,
        noise: NoiseTracker,
        record: Record,
        kept_back: unseen.KeptBack,
        sample: TrainingSample,
        validation: data.Batch | None,
        growth: float,
    ) -> None:
        super().__init__()
        self._program, self._outputs, self._noise = program, outputs, noise
        self._record, self._sample, self._growth = record, sample, growth
        self._bounded = {
            key: weight
            for key, weight in program.own.items()
            if isinstance(weight.posterior, MeanField) and weight.posterior.bound
            if weight.variables["raw_scale"].trainable
        }
        trained = table.trainable(program.whole)
        self._weights = table.size(trained)
        self._average = TailAverage(
            [w.variables["mean"] for w in trained.values() if self._bounded]
        )
        self._elements = data.numbers(sample.rows.y)
        self._head: LinearHead | None = None
        self._kept_back, self._unseen = kept_back, validation
        self._steps = self._measured_at = self._epoch = 0

    @property
    def _targets_per_weight(self) -> float:
        return self.model.dataset_size * self._elements / max(self._weights, 1)

    @property
    def _can_overfit(self) -> bool:
        return bool(self._bounded) and not self._head and self._targets_per_weight < _SAFE_TARGETS

    def _rows(self, targets: int) -> data.Batch:
        """Neighbouring elements tell much the same, so it takes several examples in any case."""
        return self._sample.first(targets // min(self._elements, 64))

    def _errors(self, rows: data.Batch) -> errors.Errors:
        return errors.measure(self._program, self._outputs, rows, self.model.distribute_strategy)

    def _begin(self) -> None:
        """Runs just before the first step, and so after any backup is restored."""
        if not self._record:
            self._first_sight(self._errors(self._rows(_TARGETS)))
        if "deviation" not in self._record:
            return
        self._noise.set_damping(self._record["deviation"][0], self._record["first_errors"][0])
        if self.model.kl_weight.numpy() > 0:
            x = self._sample.rows.x
            targets = min(self.model.dataset_size, data.count(x)) * self._elements
            self._head = LinearHead.find(self._program, self._outputs, self._bounded, x, targets)
        for weight in self._bounded.values() if self._head else ():
            weight.units.set(bound=_UNBOUNDED)
        if self._can_overfit and self._unseen is None:
            seen, self._unseen = self._kept_back.split(self._sample.rows, self.model.dataset_size)
            self._sample = self._sample._replace(rows=seen)
        self._set_scales(_TARGETS)
        self._fit_to_training_rows(_TARGETS)

    def _first_sight(self, measured: errors.Errors) -> None:
        each = self._outputs.likelihoods
        sizes = [
            units.size_of(seen.values, seen.weights, one.axis) if one.has_location else (1, 1)
            for one, seen in zip(each, measured.observed, strict=True)
        ]
        own = [deviation or rms or 1 for rms, deviation in sizes]
        deviation = workers.mean(self.model.distribute_strategy, own)
        if not np.isfinite([deviation, first := np.sqrt(measured.squared)]).all():
            return
        is_untrained = first > noise_limit.UNTRAINED * deviation
        self._record |= {
            "passes": np.zeros(()),
            "deviation": deviation,
            "first_errors": first,
            "honest_errors": np.where(is_untrained, first, np.inf),
            "room": np.array(units.beyond_slack(self._growth) if is_untrained.all() else 1.0),
        }
        if not is_untrained.all() and any(one.lacks_scale for one in each):
            # The first scales of a converted network know nothing of the data.
            errors.narrow(self._bounded, noise_limit.MOST_SHARE * measured.squared, measured)

    def _set_scales(self, targets: int) -> None:
        """Gives a linear head its exact scales, and keeps any others within the limit."""
        steps, self._measured_at = self._steps - self._measured_at, self._steps
        if "deviation" not in self._record or not self._bounded:
            return
        examples, unseen = self.model.dataset_size, self._can_overfit and self._unseen
        self._record["passes"] += steps * self._sample.batch_size / examples
        measured = self._errors(rows := unseen or self._rows(targets))
        if measured.are_finite and self._head is not None:
            factor = examples / data.count(rows.x) / self.model.kl_weight.numpy()
            weights = factor * np.asarray(measured.observed[0].weights, float)
            self._head.set_scales(rows.x, weights, self.model.distribute_strategy)
        elif measured.are_finite:
            is_honest = bool(unseen) or not self._can_overfit
            noise_limit.apply(self._record, self._bounded, measured, examples, is_honest)

    def _fit_to_training_rows(self, targets: int) -> None:
        if (measured := self._errors(self._rows(targets))).are_finite:
            errors.fit_noise(self._outputs, measured, self.model.distribute_strategy)

    def _length(self, name: str) -> float:
        return (self.params or {}).get(name) or math.inf

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._steps:
            self._begin()
        elif self._steps - self._measured_at >= np.clip(self._steps / 5, *_SPACING):
            self._set_scales(_TARGETS)
        left = (self._length("epochs") - self._epoch) * self._length("steps") - batch
        self._average.note(self._steps, left)
        self._steps += int(
            np.clip(self._length("steps") - batch, 1, self.model.steps_per_execution)
        )

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_epoch_end(self._epoch)
        if self._steps - self._measured_at >= _SPACING[0]:
            self._set_scales(_TARGETS)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """The last measurement comes before the last validation and checkpoint."""
        if epoch + 1 == self._length("epochs"):
            self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self._steps == self._measured_at:
            return
        rows = self._rows(LAST_TARGETS)
        self._average.adopt_if_better(lambda: self._errors(rows).squared.prod())
        self._set_scales(LAST_TARGETS)
        self._fit_to_training_rows(LAST_TARGETS)
        self.fit_noise_scale()

    def fit_noise_scale(self) -> None:
        """Fits it to the present weights, on unseen examples if the network can overfit."""
        if self._steps and self._can_overfit and self._unseen is not None:
            job = self._program, self._outputs, self._bounded, self._unseen
            unseen.fit_noise_scale(*job, self.model.distribute_strategy)
