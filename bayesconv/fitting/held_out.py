"""Predicts each example with the members that never trained on it."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.calibration.by_example import Picked, pick
from bayesconv.engine import live, tracing
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.task import Task
from bayesconv.ops import execution
from bayesconv.ops.native import map_serially
from bayesconv.prediction.accumulator import Accumulator
from bayesconv.prediction.prediction import Prediction, Predictions, reused
from bayesconv.predictors.views import viewed
from bayesconv.predictors.views.view import IDENTITY, View
from bayesconv.utils import data
from bayesconv.utils.types import Tensors

# A member is dead if its outputs vary by less than this share of what is typical.
_DEAD_SHARE = 1e-4


class Others(NamedTuple):
    """Held-out examples of a stream that are not in memory: their inputs, and their validators."""

    x: Any
    validators: np.ndarray


class HeldOut:
    """An example's draws are its validators', under each view: `[validators, views, draws]`."""

    def __init__(self, task: Task, gradients: Gradients) -> None:
        self._task, self.gradients, self._data = task, gradients, task.target.data
        self._traced = execution.current().traced(self._of_member, kernel=True)
        self._paces, self._tracing_seconds = list[float](), 0.0

    @property
    def pace(self) -> float:
        """The seconds that one draw of one member takes for one example; 0 until that is known.

        It is the least that was measured after the first pass, which warms up. A brief delay, once
        it is scaled to all the examples, would else end a run with most of its budget left.
        """
        return min(self._paces[1:], default=0.0)

    def _of_member(self, is_raw: bool, own: Any, x: Tensors) -> list[tf.Tensor]:
        """The outputs of its draws, on raw inputs or on those that the training set holds."""
        target, program = self._task.target, self._data.program

        def one(draw: Any) -> list[tf.Tensor]:
            state, statistics = data.take(draw, None)
            weights = target.unflatten(state) | statistics
            if is_raw:
                y = live.run(
                    program, program.table_for(weights), x, weights, 1, needs_gradients=False
                )
            else:
                y = self._data.run_on(weights, x, needs_gradients=False)
            return data.take(target.outputs.flat(y), 0)

        dtypes = [spec.dtype for spec in target.outputs.flat(self._data.trace.outputs)]
        return map_serially(one, own, dtypes)

    def _run(self, is_raw: bool, own: Any, x: Tensors) -> list[tf.Tensor]:
        specs = tracing.specs_of(own), tracing.specs_of(x)
        began, traces = time.monotonic(), self._traced.experimental_get_tracing_count()
        outputs = self._traced.get_concrete_function(is_raw, *specs)(is_raw, own, x)
        if self._traced.experimental_get_tracing_count() > traces:
            self._tracing_seconds += time.monotonic() - began
        return outputs

    def _parameters(
        self, own: Any, rows: np.ndarray, views: Sequence[View], x: Any = None
    ) -> list[tf.Tensor]:
        """One member's, `[views * draws, rows, ...]`, for each likelihood.

        Here and below, the rows are those of any `x`, and by default of the examples in memory.
        """
        target = self._task.target
        if list(views) == [IDENTITY] and x is None:
            y = self._run(False, own, self._data.inputs(rows))
        elif list(views) == [IDENTITY]:
            y = self._run(False, own, self._data.features(data.to_tensors(data.take(x, rows))))
        else:
            runs = [partial(self._run, True, own)] * len(views)
            axis = viewed.channel_axis(target.network)
            y = viewed.through(views, runs, axis, data.take(self._data.x if x is None else x, rows))
        pairs = zip(target.outputs.likelihoods, y, strict=True)
        params = [likelihood.read_outputs(each) for likelihood, each in pairs]
        return target.noise.applied(params, tf.tile(target.split(own[0])[-1], [len(views), 1]))

    def _of_rows(
        self,
        sample: MemberDraws,
        rows: np.ndarray,
        validators: np.ndarray,
        views: Sequence[View],
        x: Any,
    ) -> list[np.ndarray]:
        parts, places = [], []
        for member in np.unique(validators):
            own = data.take(sample[:2], (slice(None), member))
            places.append(slots := np.flatnonzero(validators == member))
            for start, count in data.spans(len(slots), self._data.piece):
                some = rows[slots[start : start + count] % len(rows)]
                parts.append(self._parameters(own, some, views, x))
        order = np.argsort(np.concatenate(places))
        by_slot = (p.numpy()[:, order] for p in data.concatenate(parts, 1))
        return [np.concatenate(np.split(p, len(validators), 1)) for p in by_slot]

    def _blocks(
        self,
        sample: MemberDraws,
        rows: np.ndarray,
        validators: np.ndarray,
        views: Sequence[View],
        x: Any = None,
    ) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Pieces of `rows`, each with every likelihood's parameters, `[draws, rows, ...]`."""
        for variable, value in self.gradients.shared_values(sample.shared[-1]):
            variable.assign(value)
        draws = len(validators) * len(views) * len(sample.states)
        size = execution.current().examples_per_block(draws, self._data.trace.output_bytes)
        for start, count in data.spans(len(rows), size):
            part = slice(start, start + count)
            began = time.monotonic() - self._tracing_seconds
            params = self._of_rows(sample, rows[part], validators[:, part], views, x)
            self._paces.append((time.monotonic() - self._tracing_seconds - began) / (count * draws))
            yield part, params

    def are_dead(self, sample: MemberDraws) -> np.ndarray:
        """Which members give one answer for all inputs, as after the death of a layer's ReLUs."""
        scored, spreads = self._task.folds.scored, []
        rows = scored[np.linspace(0, len(scored) - 1, np.clip(self._data.piece, 2, 16), dtype=int)]
        for member in range(self._task.members):
            own = data.take(sample[:2], (slice(-1, None), member))
            spreads.append(max(np.ptp(p, 1).max() for p in self._parameters(own, rows, [IDENTITY])))
        return np.array(spreads) < _DEAD_SHARE * np.median(spreads)

    def picked(self, sample: MemberDraws, rows: np.ndarray, views: Sequence[View]) -> list[Picked]:
        """What is needed to score each output on these rows."""
        parts, validators = [], self._task.folds.validators_of(rows)
        for part, params in self._blocks(sample, rows, validators, views):
            observed = self._data.observe([tf.constant(p[:1]) for p in params], rows[part])
            likelihoods = self._data.outputs.likelihoods
            pairs = zip(likelihoods, observed, strict=True)
            observed = [seen._replace(weights=one.training_weights(seen)) for one, seen in pairs]
            each = zip(likelihoods, params, observed, strict=True)
            parts.append([pick(*output, rows[part], len(rows)) for output in each])
        return data.concatenate(parts)

    def prediction(
        self,
        sample: MemberDraws,
        views: Sequence[View],
        temperatures: list[float],
        others: Others | None,
    ) -> Predictions:
        """Predicts the examples that have a validator, without the tilt of any class weights."""
        rows, likelihoods, x = self._task.folds.held_out, self._data.outputs.likelihoods, None
        validators = self._task.folds.validators_of(rows)
        if others is not None:
            x, validators = others.x, others.validators[: len(validators)]
            rows = np.arange(validators.shape[1])
        draws = len(validators) * len(views) * len(sample.states)
        sums = [Accumulator(one, draws, len(rows), None) for one in likelihoods]
        for part, block in self._blocks(sample, rows, validators, views, x):
            for one, total, params, temperature in zip(
                likelihoods, sums, block, temperatures, strict=True
            ):
                params = one.broaden(tf.constant(params), temperature)
                tilt = one.training_bias(params.shape[-1])
                total.add(0, part, params - tilt if tilt.any() else params)
        x = data.take(self._data.x, slice(rows[0], None)) if x is None else x
        masks = self._data.outputs.flat(self._data.plain.masks(x))
        each = zip(likelihoods, map(Accumulator.finish, sums, masks), strict=True)
        made = (Prediction(one, draws, *summaries) for one, summaries in each)
        return self._data.outputs.pack([reused(p, self._task.copies) for p in made])
