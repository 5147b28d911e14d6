"""Runs the parts of a mixture, and joins their draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.calibration.adjustment import Adjustments
from bayesconv.engine import tracing
from bayesconv.engine.runner import Portable, Runner, Style, joined
from bayesconv.network import structure
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.progress import SILENT
from bayesconv.utils.types import Arrays, Network, Tensors


class Part(NamedTuple):
    """One predictor's outputs as calibrated, and how often each of its draws counts."""

    runner: Runner
    adjustments: Adjustments
    repeats: int

    def __call__(self, x: Arrays) -> Tensors:
        run = self.adjustments.applying(self.runner, lambda runner, _: runner.pieces(x))
        return joined(run(self.runner, SILENT))


@dataclass(frozen=True)
class Mixed(Runner):
    """Its program is the first part's, whose inputs and outputs are those of all.

    Attributes:
        draws: Their number, with the repeats.
    """

    parts: Sequence[Part]
    draws: int

    @classmethod
    def of(cls, parts: Sequence[Part], draws: int) -> "Mixed":
        return cls(parts[0].runner.program, parts[0].runner.values, parts, draws)

    @property
    def size(self) -> int:
        return self.draws

    @property
    def networks(self) -> list[Network]:
        return [net for part in self.parts for net in part.runner.networks]

    def _joined(self, outputs: Sequence[Tensors]) -> Tensors:
        """All the draws, in the first part's structure and in the widest of the parts' types."""
        pairs = zip(self.parts, outputs, strict=True)
        by_part = [
            part.adjustments.outputs.flat(y) for part, y in pairs for _ in range(part.repeats)
        ]
        each = []
        for own in zip(*by_part, strict=True):
            dtype = max([tf.float32, *(y.dtype for y in own)], key=lambda dtype: dtype.size)
            each.append(tf.concat([tf.cast(y, dtype) for y in own], 0))
        leaves = self.parts[0].adjustments.outputs.like_leaves(each, outputs[0])
        return keras.tree.pack_sequence_as(outputs[0], leaves)

    def trace(self, x: Arrays) -> tracing.Trace:
        """The first part's, if all of them take such inputs."""
        first, *_ = [part.runner.trace(x) for part in self.parts]
        return first

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        """All the draws come at once, and each part cuts the examples further as it needs."""
        fitting = execution.current().examples_per_block(self.size, self.trace(x).output_bytes)
        return self.size, batch_size or fitting

    def under(self, start: int, count: int) -> Callable[[Arrays], Tensors]:
        wanted = slice(start, start + count)
        return lambda x: data.take(self._joined([part(x) for part in self.parts]), wanted)

    def probe(self) -> Callable[[Arrays], Tensors]:
        probes = [part.runner.probe() for part in self.parts]
        return lambda x: keras.tree.map_structure(
            lambda y: tf.reduce_mean(y, 0, keepdims=True), self._joined([f(x) for f in probes])
        )

    def unseen(self, x: Arrays, axis: int) -> int:
        return max(part.runner.unseen(x, axis) for part in self.parts)

    def masks(self, x: Arrays) -> Arrays | None:
        return self.parts[0].runner.masks(x)

    def numbers(self) -> Any:
        return [(part.runner.numbers(), part.adjustments.each, part.repeats) for part in self.parts]

    def in_float32(self) -> "Mixed":
        parts = [part._replace(runner=part.runner.in_float32()) for part in self.parts]
        return replace(self, parts=parts)

    def portable(self, style: Style) -> Portable:
        each = (part.adjustments.portable(part.runner, style) for part in self.parts)
        numbers, runs = zip(*each, strict=True)

        def function(x: Tensors, flat: list[tf.Tensor]) -> Tensors:
            rest, outputs = iter(flat), []
            for part, run, own in zip(self.parts, runs, numbers, strict=True):
                given = structure.with_channel(part.runner.program.net, x)
                outputs.append(run(given, [next(rest) for _ in own]))
            return self._joined(outputs)

        return [number for own in numbers for number in own], function
