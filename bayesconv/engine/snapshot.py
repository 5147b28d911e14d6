"""A network under a fixed batch of weights, before any likelihood reads its outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from bayesconv.engine import executor, passes, tracing
from bayesconv.engine.executor import Chunk, Executor, State
from bayesconv.engine.program import Program
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.interop.copying import Copier
from bayesconv.network import stateful
from bayesconv.network.table import first_means
from bayesconv.ops import support
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, Network, Tensors
from bayesconv.weights.random_weight import Table
from bayesconv.weights.spec import Params

# Which draws, which examples, and their outputs `[draws, examples, ...]`.
Piece = tuple[slice, slice, Arrays]

# The largest activation of a batch: enough to spread the cost of reading each draw's weights.
_ACTIVATION_BYTES = {"CPU": 2**25, "GPU": 2**27}
_LEAST_ACTIVATION_BYTES, _MAX_BATCH = 2**20, 4096
# Summarising takes float64 copies of a piece's outputs, so pieces stay well under budget.
_OUTPUT_SHARE = 128


@dataclass(frozen=True)
class Snapshot:
    """All that prediction needs of a network. No later change to the network reaches it.

    Attributes:
        source: The drawn weights.
        budget: The bytes that weights and pieces of work may take.
        seed: Fixes any randomness in the network itself, such as dropout, draw by draw.
        first: The number of the first draw, which is not 0 in a `part`.
    """

    _executor: Executor
    _state: State
    # Of all the variables, the posteriors' included.
    _values: list[tuple[keras.Variable, tf.Tensor]] = field(repr=False)
    source: WeightSource
    budget: int
    seed: int
    first: int = 0

    @classmethod
    def take(
        cls,
        program: Program,
        source: WeightSource,
        *,
        budget: int = DEFAULT_BUDGET,
        centre: Params | None = None,
        seed: int = 0,
    ) -> "Snapshot":
        """The program under `source`, with its other variables as they are now.

        With a `centre`, the network is linearised about those weights.
        """
        runner = Executor(program, program.table_for(source.keys))
        values = [(variable, tf.convert_to_tensor(variable)) for variable in program.variables]
        by_id = {id(variable): value for variable, value in values}
        state = State([by_id[id(variable)] for variable in runner.stock], centre or {})
        return cls(runner, state, values, source, checks.integer(budget, "memory_budget"), seed)

    @classmethod
    def at_means(cls, program: Program) -> "Snapshot":
        """The plain network, as a single draw: each random weight is at its mean."""
        means = {key: mean[None] for key, mean in first_means(program.own).items()}
        source = WeightSource.holding(means) if means else WeightSource.drawing({}, 1, 0)
        return cls.take(program, source)

    @property
    def table(self) -> Table:
        """The entries that `source` has weights for."""
        return self._executor.table

    @property
    def centre(self) -> Params:
        """The weights about which the network is linearised; empty if it is not."""
        return self._state.centre

    @property
    def dropout(self) -> frozenset[str]:
        """The places of the layers whose dropout stays on."""
        return self._executor.program.dropout

    @property
    def layout(self) -> Network:
        """The network's layers, to be read and not changed. Its variables may have moved on."""
        return self._executor.program.net

    def numbers(self) -> list[Any]:
        """Enough of its values to tell it from a snapshot of other weights or other draws."""
        # A seed's last digits, which a comparison of floats would otherwise overlook.
        settings = [self.source.size, self.seed % 1000, self.seed // 1000 % 1000]
        return keras.tree.flatten([settings, self.source.take(0, 1), self._state])

    def network(self) -> Network:
        """A new network, equal to the one that was snapshotted."""
        return Copier(values=self._values)(self.layout)

    def trace(self, x: Arrays) -> tracing.Trace:
        return self._executor.trace(x)

    def masks(self, x: Arrays) -> Arrays | None:
        return passes.output_masks(self._executor.program, x)

    def blocks(self, x: Data) -> Iterator[Arrays]:
        """`data.blocks`. A stateful network gets them as one, since it carries its state along."""
        blocks = data.blocks(x)
        return iter([data.concatenate(list(blocks))]) if self._executor.program.states else blocks

    def kept(self) -> "Snapshot":
        """The same snapshot, with its weights in memory if they fit."""
        return replace(self, source=self.source.kept(self.budget))

    def part(self, start: int, count: int) -> "Snapshot":
        """Draws `start` to `start + count`."""
        return replace(self, source=self.source.part(start, count), first=self.first + start)

    def chunk(self, start: int, count: int) -> Chunk:
        """The weights and seeds of draws `start` to `start + count`."""
        numbers = np.arange(count, dtype="int64") + self.first + start
        seeds = np.stack([np.full_like(numbers, self.seed), numbers], 1)
        return Chunk(self.source.take(start, count), tf.constant(seeds))

    def run(self, x: Arrays, chunk: Chunk, own_inputs: bool = False) -> Tensors:
        """`[draws, n, ...]` in one call. With `own_inputs`, `x` is `[draws, n, ...]` too."""
        if self._executor.program.states:
            stateful.refuse(self.layout, "tiles and rollouts")
        return self._executor(x, self._state, chunk, own_inputs)

    def portable(self) -> tuple[list[tf.Tensor], Callable[[Tensors, list[tf.Tensor]], Tensors]]:
        """All the numbers that a run needs, and the run as a function of inputs and of those.

        Its graph has one branch per draw and no loop, which lets TFLite freeze it.
        """
        stateful.refuse(self.layout, "an export")
        draws = [data.take(self.chunk(i, 1), 0) for i in range(self.source.size)]
        numbers = (self._state, [draw.weights for draw in draws])

        def function(x: Tensors, flat: list[tf.Tensor]) -> Tensors:
            state, weights = keras.tree.pack_sequence_as(numbers, flat)
            one = self._executor.per_draw(x, state)
            seeds = [tf.constant(draw.seeds.numpy()) for draw in draws]
            outputs = [one(Chunk(*each)) for each in zip(weights, seeds, strict=True)]
            return keras.tree.map_structure(lambda *each: tf.stack(each), *outputs)

        return keras.tree.flatten(numbers), function

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        """How many draws and how many examples go into one call."""
        trace = self.trace(x)
        room = min(_ACTIVATION_BYTES[support.default_device()], self.budget // 16)
        fitting = min(max(1, room // trace.activation_bytes), _MAX_BATCH)
        draws = min(self.source.size, self.source.chunk_size(self.budget))
        outputs = self.budget // (_OUTPUT_SHARE * trace.output_bytes)
        # Examples are cut before draws, since any trunk runs again for each chunk of draws.
        least = math.ceil(_LEAST_ACTIVATION_BYTES / trace.activation_bytes)
        fitting = min(fitting, max(outputs // draws, least))
        examples = min(checks.optional_integer(batch_size, "batch_size") or fitting, data.count(x))
        draws = min(draws, outputs // examples)
        if self._executor.always_folds(trace):
            draws = min(draws, room // (self._executor.folded_bytes(trace) * examples))
        if draws < self.source.size:
            draws -= draws % executor.DRAWS_PER_STEP
        return max(1, draws), examples

    def pieces(self, x: Arrays, batch_size: int | None, bar: tqdm) -> Iterator[Piece]:
        """The outputs for `x`, piece by piece. Each draw is made once."""
        if self._executor.program.states:
            yield from self._pieces_in_order(x, bar)
            return
        draws, examples = self.plan(x, batch_size)
        for start, count in data.spans(self.source.size, draws):
            chunk = self.chunk(start, count)
            for first, size in data.spans(data.count(x), examples):
                rows = slice(first, first + size)
                yield slice(start, start + count), rows, self.run(data.take(x, rows), chunk)
                bar.update(count * size)

    def _pieces_in_order(self, x: Arrays, bar: tqdm) -> Iterator[Piece]:
        """Each draw of a stateful network starts from the stored state, and carries its own."""
        size, total = self._executor.program.states[0].shape[0], data.count(x)
        if total % size:
            rule = f"hold whole batches of {size} examples, as the stateful layers need"
            raise checks.refuse("x", rule, f"{total} examples")
        for index in range(self.source.size):
            draw, state = data.take(self.chunk(index, 1), 0), self._state
            for first in range(0, total, size):
                rows = slice(first, first + size)
                y, state = self._executor.advance(data.take(x, rows), state, draw)
                yield slice(index, index + 1), rows, data.take(y, None)
                bar.update(size)

    def bar(self, x: Data, verbose: bool) -> tqdm:
        """A progress bar over draws × examples."""
        known = None if data.is_stream(x) else data.length(x)
        return progress(known and known * self.source.size, "Predicting", verbose)

    def outputs(self, x: Arrays, batch_size: int | None, bar: tqdm) -> Arrays:
        """All the outputs for arrays `x`, as NumPy arrays `[draws, n, ...]`."""
        return gather(self.pieces(x, batch_size, bar), self.source.size, data.count(x))


def mean_over_draws(pieces: Iterator[Piece], draws: int, examples: int) -> Arrays:
    """The mean of `gather`'s result, without holding all of that."""
    means: list[np.ndarray] = []
    for _, rows, piece in pieces:
        parts = [np.asarray(a) for a in keras.tree.flatten(piece)]
        means = means or [np.zeros((examples, *part.shape[2:])) for part in parts]
        for mean, part in zip(means, parts, strict=True):
            mean[rows] += part.sum(0, "float64") / draws
    return keras.tree.pack_sequence_as(piece, means)


def gather(pieces: Iterator[Piece], draws: int, examples: int) -> Arrays:
    """The pieces put together, as NumPy arrays `[draws, examples, ...]`."""
    whole = None
    for which, rows, piece in pieces:
        piece = keras.tree.map_structure(np.asarray, piece)
        if whole is None:
            whole = keras.tree.map_structure(
                lambda a: np.empty((draws, examples, *a.shape[2:]), a.dtype), piece
            )
        for target, part in zip(*map(keras.tree.flatten, (whole, piece)), strict=True):
            target[which, rows] = part
    return whole
