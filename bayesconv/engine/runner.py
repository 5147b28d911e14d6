"""The outputs of a network under some draws, in pieces that fit the memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from bayesconv.engine import fusion, tracing
from bayesconv.engine.program import Program
from bayesconv.engine.recorder import Recorder
from bayesconv.interop.copying import Copier
from bayesconv.network import structure
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.progress import SILENT, Bar, progress
from bayesconv.utils.types import Arrays, Data, Network, Tensors

# For an export: all the numbers that a run needs, and the run as a function of inputs and those.
Portable = tuple[list[tf.Tensor], Callable[[Tensors, list[tf.Tensor]], Tensors]]
# How an export goes through the draws: a branch for each, a loop, or a loop that TFLite can run.
Style = Literal["branches", "loop", "plain loop"]

# Bounds a batch of a network so small that its activations would allow any size.
_MAX_BATCH = 1024

# The number of a first draw, some examples, and their outputs `[draws, examples, ...]`.
Piece = tuple[int, slice, Tensors]


@dataclass(frozen=True)
class Runner:
    """Gives a network's outputs, before any likelihood reads them. No later change reaches it."""

    program: Program
    # Each variable of the program, with the value that it had.
    values: list[tuple[keras.Variable, tf.Tensor]] = field(repr=False)

    @property
    def size(self) -> int:
        """The number of draws, or 1 if they can only be made all at once."""
        return 1

    @property
    def plain(self) -> "Runner | None":
        """The network as it was trained, as a single draw, where that is known."""
        return None

    @property
    def networks(self) -> list[Network]:
        """All that it runs."""
        return [self.program.net]

    def trace(self, x: Arrays) -> tracing.Trace:
        raise NotImplementedError

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        """How many draws and how many examples go into one call."""
        raise NotImplementedError

    def under(self, start: int, count: int) -> Callable[[Arrays], Tensors]:
        """The function from a batch to its outputs under draws `start` to `start + count`."""
        raise NotImplementedError

    def probe(self) -> Callable[[Arrays], Tensors]:
        """A cheap function from a batch to outputs `[draws, n, ...]` that see as far as any do."""
        return self.under(0, 1)

    def unseen(self, x: Arrays, axis: int) -> int:
        """How many positions along this axis of `x` are out of some draw's sight."""
        return 0

    def portable(self, style: Style) -> Portable:
        """The draws as a graph to export."""
        raise NotImplementedError

    def masks(self, x: Arrays) -> Arrays | None:
        """The mask of each output, or None for it; just None if no output has one."""
        return None

    def numbers(self) -> Any:
        """The tensors by which workers check that they hold the same weights."""
        return [value for _, value in self.values]

    def network(self) -> Network:
        """A new network, equal to the one that was given."""
        return Copier(values=self.values)(self.program.net)

    def of_network(self, net: Network) -> "Runner":
        """The same draws of another network, which has the same weights."""
        raise NotImplementedError

    def in_float32(self) -> "Runner":
        """The same draws, without any mixed precision."""
        if all(x.compute_dtype == x.variable_dtype for x in structure.walk(self.program.net)):
            return self
        for layer in structure.walk(net := self.network()):
            if layer.compute_dtype != layer.variable_dtype:
                layer.dtype_policy = layer.variable_dtype
        return self.of_network(net)

    def blocks(self, blocks: Iterable[Any]) -> Iterable[Any]:
        """A stateful network gets all the blocks as one, since it carries its state along."""
        return [data.concatenate(list(blocks))] if self.program.states else blocks

    def bar(self, x: Data, verbose: bool) -> Bar:
        """A progress bar over draws × examples."""
        known = None if data.is_stream(x) else data.length(x)
        return progress(known and known * self.size, "Predicting draws × examples", verbose)

    def pieces(
        self, x: Arrays, batch_size: int | None = None, bar: Bar = SILENT
    ) -> Iterator[Piece]:
        """The outputs for `x`, piece by piece. Each draw is made once."""
        if not tf.executing_eagerly():
            yield 0, slice(0, None), self.under(0, self.size)(x)
            return
        (draws, examples), total = self.plan(x, batch_size), data.count(x)
        for start, count in data.spans(self.size, draws):
            run = self.under(start, count)
            for first, size in data.spans(total, examples):
                rows = slice(first, first + size)
                yield start, rows, run(x if size == total else data.take(x, rows))
                bar.update(count * size)

    def __call__(self, x: Arrays, batch_size: int | None = None, bar: Bar = SILENT) -> Tensors:
        """All the outputs, `[draws, n, ...]`. They are differentiable if `x` holds tensors."""
        return joined(self.pieces(x, batch_size, bar))


@dataclass(frozen=True)
class OneCall(Runner):
    """A function of the network and its inputs that gives all its draws at once."""

    _recorder: Recorder
    _forward: Callable[[Tensors], Tensors]
    _given: Callable[[Network, Tensors], Tensors]
    _least_batch: int

    @classmethod
    def of(
        cls,
        net: Network,
        forward: Callable[[Network, Tensors], Tensors],
        least_batch: int = 1,
        is_ours: bool = False,
    ) -> "OneCall":
        """With `is_ours`, `forward` and the network hold no user's code, which could change."""
        program = Program(net)
        recorder = Recorder(program.net, program.own, lambda x, **_: forward(program.net, x), 2)
        recorder.is_constant = is_ours
        if not is_ours:
            recorder.freeze(None)
        return cls(program, program.values(), recorder, recorder.at_means(), forward, least_batch)

    def of_network(self, net: Network) -> "OneCall":
        return self.of(net, self._given, self._least_batch, self._recorder.is_constant)

    def trace(self, x: Arrays) -> tracing.Trace:
        return self._recorder.trace(x)

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        # Moments read each activation many times, so a batch's must fit the cache.
        here, trace = execution.current(), self.trace(x)
        least = self.program.batch_size(trace, here.batch_bytes, self._least_batch)
        fitting = self.program.batch_size(trace, here.cache_bytes, _MAX_BATCH)
        return 1, batch_size or max(fitting, least)

    def under(self, start: int, count: int) -> Callable[[Arrays], Tensors]:
        @execution.full_precision
        def run(x: Arrays) -> Tensors:
            # With its size known, one example's graph has no shapes to work out.
            is_single = keras.tree.flatten(x)[0].shape[0] == 1
            size = 1 if is_single else self.trace(x).batch_size
            return self.program.compiled("forward", self._forward, x, [size])(x)

        return run

    def portable(self, style: Style) -> Portable:
        return [], lambda x, _: fusion.guarded(lambda: self._forward(x))


def joined(pieces: Iterable[Piece]) -> Tensors:
    """The pieces put together, `[draws, n, ...]`. Pieces of the same draws must be adjacent."""
    chunks = itertools.groupby(pieces, lambda piece: piece[0])
    return data.concatenate([data.concatenate([y for *_, y in each], 1) for _, each in chunks])


def mean_over_draws(pieces: Iterable[Piece]) -> Tensors:
    """The mean of `joined(pieces)` over the draws, holding one piece at a time."""
    sums: dict[int, list[tf.Tensor]] = {}
    for first, rows, y in pieces:
        leaves = keras.tree.flatten(y)
        new = [tf.reduce_sum(tf.cast(each, tf.float64), 0) for each in leaves]
        sums[rows.start] = list(map(tf.add, sums[rows.start], new)) if first else new
    each = zip(data.concatenate(list(sums.values())), leaves, strict=True)
    return keras.tree.pack_sequence_as(y, [total / (first + last.shape[0]) for total, last in each])
