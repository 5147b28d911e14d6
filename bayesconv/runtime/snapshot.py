"""A network under a fixed batch of weights, before any likelihood reads its outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.runtime.executor import Engine, progress
from bayesconv.runtime.weight_source import WeightSource
from bayesconv.utils import data
from bayesconv.weights.spec import Params

Chunk = tuple[slice, slice, Any]


@dataclass(frozen=True)
class Snapshot:
    """
    Attributes:
        engine: Runs the network.
        source: The drawn weights.
        stock: The values of the network's other variables.
        budget: The bytes that weights and chunks of work may take.
        centre: If set, the network is linearised about these weights.
    """

    engine: Engine
    source: WeightSource
    stock: list[tf.Tensor]
    budget: int
    centre: Params | None = None

    def kept(self) -> "Snapshot":
        """The same snapshot, with its weights in memory if they fit."""
        return replace(self, source=self.source.kept(self.budget))

    def chunks(self, x: Any, batch_size: int | None, bar: Any) -> Iterator[Chunk]:
        """Yields which draws, which examples, and their outputs `[draws, examples, ...]`."""
        work = (self.source, self.stock, self.centre, batch_size, self.budget)
        for draws, rows, outputs in self.engine.chunks(x, *work):
            yield draws, rows, outputs
            bar.update((draws.stop - draws.start) * (rows.stop - rows.start))

    def bar(self, x: Any, verbose: bool) -> Any:
        """A progress bar over draws × examples."""
        known = None if data.is_stream(x) else data.count(data.map_arrays(np.asarray, x))
        return progress(known and known * self.source.size, "Predicting", verbose)

    def outputs(self, x: Any, batch_size: int | None, bar: Any) -> Any:
        """All the outputs for arrays `x`, as NumPy arrays `[draws, n, ...]`."""
        return gather(self.chunks(x, batch_size, bar), self.source.size, data.count(x))


def gather(chunks: Iterator[Chunk], draws: int, examples: int) -> Any:
    """The chunks put together, as NumPy arrays `[draws, examples, ...]`."""
    whole = None
    for which, rows, chunk in chunks:
        chunk = keras.tree.map_structure(np.asarray, chunk)
        if whole is None:
            whole = keras.tree.map_structure(
                lambda a: np.empty((draws, examples, *a.shape[2:]), a.dtype), chunk
            )
        for target, part in zip(*map(keras.tree.flatten, (whole, chunk)), strict=True):
            target[which, rows] = part
    return whole
