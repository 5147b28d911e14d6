"""A network under a fixed batch of weights."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import passes, tracing
from bayesconv.engine.executor import Chunk, Executor, State
from bayesconv.engine.program import Program
from bayesconv.engine.runner import Piece, Portable, Runner, Style
from bayesconv.engine.scope import Substitution
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.network import stateful, table
from bayesconv.ops import execution
from bayesconv.utils import checks, data, limits
from bayesconv.utils.progress import SILENT, Bar
from bayesconv.utils.types import Arrays, Network, Params, Tensors
from bayesconv.weights.noise import as_seed

# However many the draws, a batch's largest activation may fill 1 MiB, lest each pass be all
# overhead. `_MAX_BATCH` bounds a batch of a network so small that the memory would allow any.
_LEAST_ROOM, _MAX_BATCH = 2**20, 4096
# Summarising takes float64 copies of a piece's outputs, so pieces stay well under budget.
_OUTPUT_SHARE = 128
# An export keeps the draws apart past so many bytes, since an ONNX tensor must be under 2 GiB.
_MOST_STACKED = 2**30
# TFLite accelerates only constant weights, so up to so many draws get a branch each there.
_MOST_BRANCHES = 10


@dataclass(frozen=True)
class Snapshot(Runner):
    """The runner of draws of the weights.

    Attributes:
        source: The drawn weights.
        budget: The bytes that weights and pieces of work may take.
        seed: Fixes any randomness in the network itself, such as dropout, draw by draw.
        first: The number of the first draw, which is not 0 in a `part`.
    """

    executor: Executor
    state: State
    source: WeightSource
    budget: int
    seed: int
    first: int = 0

    @classmethod
    def take(
        cls,
        program: Program,
        source: WeightSource,
        budget: int = DEFAULT_BUDGET,
        centre: Params | None = None,
        seed: int = 0,
    ) -> "Snapshot":
        """The program under `source`, with its other variables as they are now.

        With a `centre`, the network is linearised about those weights.
        """
        runs = Executor(program, program.table_for(source.keys))
        state = State(list(map(tf.convert_to_tensor, runs.ordinary)), centre or {})
        budget = checks.integer(budget, "memory_budget")
        return cls(program, program.values(), runs, state, source, budget, seed)

    @classmethod
    def of_posterior(
        cls, program: Program, draws: int, seed: int | None, budget: int = DEFAULT_BUDGET
    ) -> "Snapshot":
        """So many draws of the program's own table."""
        table.members(program.owners)
        seed = int(as_seed(seed))
        source = WeightSource.drawing(program.own, limits.draws(draws), seed)
        return cls.take(program, source, budget=budget, seed=seed)

    @classmethod
    def at_means(cls, program: Program) -> "Snapshot":
        """The plain network, as a single draw: each random weight is at its mean."""
        return cls.take(program, WeightSource.at_means(program.own))

    @property
    def size(self) -> int:
        return self.source.size

    @cached_property
    def plain(self) -> "Snapshot":
        """The network at the means that it had when the snapshot was taken, without dropout."""
        program = Program(self.program.net) if self.program.dropout else self.program
        with tf.init_scope(), Substitution(self.values):
            return self.take(program, WeightSource.at_means(self.executor.table))

    def freeze(self) -> None:
        """Fixes what the network's own code computes, whatever that code reads."""
        self.program.freeze(self.executor.table)
        if self.program.dropout:
            self.plain.program.like = self.program.like
            self.plain.freeze()

    def numbers(self) -> list[Any]:
        # A seed's last digits, which a comparison of floats would otherwise overlook.
        settings = [self.size, self.seed % 1000, self.seed // 1000 % 1000]
        return [settings, self.source.take(0, 1), self.state]

    def trace(self, x: Arrays) -> tracing.Trace:
        return self.executor.trace(x)

    def masks(self, x: Arrays) -> Arrays | None:
        if not (trace := self.trace(x)).is_masked:
            return None
        parts = data.Batch(x).split(
            self.program.batch_size(trace, execution.current().batch_bytes, _MAX_BATCH)
        )
        how = self.state, self._draw(0), "masks"
        joined = data.concatenate([self.executor.recorded(part.x, *how) for part in parts])
        return keras.tree.map_structure(lambda a: a if a is None else a.numpy(), joined)

    def of_network(self, net: Network) -> "Snapshot":
        new = self.take(Program(net, self.program.dropout), self.source, centre=self.state.centre)
        network_fields = ("program", "values", "executor", "state")
        return replace(self, **{name: getattr(new, name) for name in network_fields})

    def kept(self) -> "Snapshot":
        """The same snapshot, with its weights in memory if they fit."""
        return replace(self, source=self.source.kept(self.budget))

    def part(self, start: int, count: int) -> "Snapshot":
        """Draws `start` to `start + count`."""
        return replace(self, source=self.source.part(start, count), first=self.first + start)

    def _chunk(self, start: int, count: int) -> Chunk:
        numbers = np.arange(count, dtype="int64") + self.first + start
        seeds = np.stack([np.full_like(numbers, self.seed), numbers], 1)
        return Chunk(self.source.take(start, count), tf.constant(seeds))

    def _draw(self, index: int) -> Chunk:
        return data.take(self._chunk(index, 1), 0)

    def under(
        self, start: int, count: int, own_inputs: bool = False
    ) -> Callable[[Arrays], Tensors]:
        """The network under these draws. With `own_inputs`, it takes `[draws, n, ...]`."""
        if self.program.states:
            stateful.refuse(self.program.net, "tiles and rollouts")
        return partial(self.executor, self.state, self._chunk(start, count), own_inputs)

    def portable(self, style: Style) -> Portable:
        numbers, of_draws = self.portable_draws(style)
        return numbers, partial(of_draws, range(self.size))

    def portable_draws(self, style: Style) -> tuple[list[tf.Tensor], Callable[..., Tensors]]:
        """`portable` for any range of the draws."""
        most = _MOST_BRANCHES if style == "plain loop" else 1
        is_huge = self.size * self.source.bytes_per_draw > _MOST_STACKED
        unrolls = style == "branches" or self.size <= most or is_huge
        draws = list(map(self._draw, range(self.size))) if unrolls else self._chunk(0, self.size)
        numbers = (self.state, draws)

        def function(wanted: range, x: Tensors, flat: list[tf.Tensor]) -> Tensors:
            state, held = keras.tree.pack_sequence_as(numbers, flat)
            one = self.executor.per_draw(x, state)
            if unrolls:
                return passes.stack([one(held[i]) for i in wanted])

            def step(i: tf.Tensor) -> Tensors:
                return one(keras.tree.map_structure(partial(_row, wanted[0] + i), held))

            if style == "plain loop":
                return passes.filled(step, len(wanted))
            return passes.looped(step, len(wanted), self.trace(x).outputs)

        return keras.tree.flatten(numbers), function

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        trace = self.trace(x)
        # The largest activation gets a sixteenth of the budget, since a pass holds many at once.
        room = min(execution.current().batch_bytes, self.budget // 16)
        draws = min(self.size, self.source.chunk_size(self.budget))
        outputs = self.budget // (_OUTPUT_SHARE * trace.output_bytes)
        # Examples are cut before draws, since any trunk runs again for each chunk of draws.
        enough = max(outputs // draws, math.ceil(_LEAST_ROOM / trace.activation_bytes))
        fitting = self.program.batch_size(trace, room, min(enough, _MAX_BATCH))
        # How many pairs of a draw and an example fit the room, where they share one pass.
        folds = self.executor.always_folds(trace)
        pairs = room // self.executor.folded_bytes(trace) if folds else sys.maxsize
        examples = min(batch_size or min(fitting, max(pairs // draws, 1)), data.count(x))
        draws = min(draws, min(outputs, pairs) // examples)
        return max(1, draws), examples

    def pieces(
        self, x: Arrays, batch_size: int | None = None, bar: Bar = SILENT
    ) -> Iterator[Piece]:
        if not self.program.states:
            yield from super().pieces(x, batch_size, bar)
            return
        # Each draw of a stateful network starts from the stored state, and carries its own.
        size, total = self.program.states[0].shape[0], data.count(x)
        if total % size:
            rule = f"hold whole batches of {size} examples, as the stateful layers need"
            raise checks.refuse("x", rule, f"{total} examples")
        for index in range(self.size):
            draw, state = self._draw(index), self.state
            for first in range(0, total, size):
                batch = data.take(x, rows := slice(first, first + size))
                y, moved = self.executor.recorded(batch, state, draw, "outputs", "states")
                state = state._replace(
                    ordinary=[moved.get(i, v) for i, v in enumerate(state.ordinary)]
                )
                yield index, rows, data.take(y, None)
                bar.update(size)


def _row(index: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`values[index]`, with the static shape that the ONNX converter would lose inside a loop."""
    return tf.reshape(tf.gather(values, [index]), values.shape[1:])
