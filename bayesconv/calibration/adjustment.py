"""What `calibrate` has fitted, and how it changes the draws' outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from bayesconv.engine.executor import Chunk
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Piece, Snapshot, mean_over_draws
from bayesconv.likelihoods.classification import Classification
from bayesconv.likelihoods.outputs import Outputs, widen
from bayesconv.likelihoods.regression import OneScale, rescaled
from bayesconv.utils import data
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import Arrays, Tensors

# Runs any snapshot on inputs that are already chosen.
Run = Callable[[Snapshot, tqdm], Iterator[Piece]]


class Adjustment(NamedTuple):
    """The calibration of one output. The defaults change nothing.

    Attributes:
        spread: Multiplies each draw's distance from the centre.
        breadth: A temperature, or a factor on the noise: see `Likelihood.broaden`. While it is
            being fitted, a tuple for a likelihood with a scale for each output.
        about_plain: Whether the centre is the plain network's output, or the draws' mean.
    """

    spread: float = 1.0
    breadth: Any = 1.0
    about_plain: bool = False


@dataclass(frozen=True)
class Adjustments:
    """A network's likelihoods, and an adjustment for each."""

    outputs: Outputs
    each: list[Adjustment]

    def under(self, each: list[Adjustment]) -> tuple[Self, dict[str, float]]:
        """The same under other adjustments, and their figures by name.

        A factor on a likelihood's own noise scale goes into that likelihood.
        """
        likelihoods, kept, figures = [], [], []
        for likelihood, one in zip(self.outputs.likelihoods, each, strict=True):
            is_logits = isinstance(likelihood, Classification)
            noise = {"temperature" if is_logits else "noise_factor": one.breadth}
            if isinstance(likelihood, OneScale):
                likelihood, one = rescaled(likelihood, one.breadth), one._replace(breadth=1.0)
                scales = np.ravel(likelihood.scale).tolist()
                suffixes = [f"_{i}" for i in range(len(scales))] if likelihood.outputs else [""]
                noise = {f"noise_scale{k}": v for k, v in zip(suffixes, scales, strict=True)}
            likelihoods.append(likelihood)
            kept.append(one)
            figures.append({"spread": one.spread} | noise)
        outputs = self.outputs.with_likelihoods(likelihoods)
        return replace(self, outputs=outputs, each=kept), outputs.named(figures)

    def spread_out(self, y: Arrays, centre: Callable[[bool], Arrays]) -> Tensors:
        """Outputs `[draws, n, ...]` at their fitted spread about `centre(about_plain)`."""
        leaves = keras.tree.flatten(y)
        for index, one in zip(self.outputs.order(y), self.each, strict=True):
            if one.spread != 1:
                own = widen(tf.convert_to_tensor(leaves[index]))
                middle = tf.cast(keras.tree.flatten(centre(one.about_plain))[index], own.dtype)
                leaves[index] = middle + one.spread * (own - middle)
        return keras.tree.pack_sequence_as(y, leaves)

    def parameters(self, y: Arrays, temperature: float = 1.0) -> list[tf.Tensor]:
        """`Outputs.parameters`, each at its fitted breadth."""
        y = keras.tree.map_structure(tf.convert_to_tensor, y)
        params = self.outputs.parameters(y, temperature)
        return [
            p if one.breadth == 1 else likelihood.broaden(p, one.breadth)
            for likelihood, one, p in zip(self.outputs.likelihoods, self.each, params, strict=True)
        ]

    def tempered(self, y: Arrays) -> Arrays:
        """Raw outputs, with any logits at their fitted temperature."""
        leaves, order = keras.tree.flatten(y), self.outputs.order(y)
        for index, likelihood, one in zip(order, self.outputs.likelihoods, self.each, strict=True):
            if isinstance(likelihood, Classification) and one.breadth != 1:
                leaves[index] = leaves[index] / one.breadth
        return keras.tree.pack_sequence_as(y, leaves)


@dataclass(frozen=True)
class Adjusted(Adjustments):
    """Those of a snapshot, which gives the centres."""

    snapshot: Snapshot

    @cached_property
    def plain(self) -> Snapshot:
        """The network as it was trained: no dropout, and any random weight at its mean."""
        with TRACING:
            return Snapshot.at_means(Program.of(self.snapshot.network()))

    def _centre(self, x: Arrays, about_plain: bool, run: Run) -> Arrays:
        snapshot = self.plain if about_plain else self.snapshot
        pieces = run(snapshot, snapshot.bar(x, verbose=False))
        return mean_over_draws(pieces, snapshot.source.size, data.count(x))

    def spreading(self, x: Arrays, run: Run) -> Run:
        """`run`, which is on `x`, at the fitted spread; for the snapshot or any part of it."""
        centres = cache(lambda about_plain: self._centre(x, about_plain, run))

        def spread_out(draws: slice, rows: slice, y: Arrays) -> Piece:
            def centre(about_plain: bool) -> Arrays:
                if not about_plain and draws.stop - draws.start == self.snapshot.source.size:
                    return mean_of(y)
                return data.take(centres(about_plain), rows)

            return draws, rows, self.spread_out(y, centre)

        return lambda snapshot, bar: (spread_out(*piece) for piece in run(snapshot, bar))

    def on_own_inputs(self, x: np.ndarray, chunk: Chunk) -> tf.Tensor:
        """The one output of each draw of `chunk` on its own inputs `[draws, n, ...]`."""
        y = self.snapshot.run(x, chunk, own_inputs=True)

        def centre(about_plain: bool) -> np.ndarray:
            flat = np.concatenate(x)
            found = self._centre(flat, about_plain, lambda each, bar: each.pieces(flat, None, bar))
            return np.asarray(found).reshape(y.shape)

        return self.spread_out(y, centre)


def mean_of(y: Arrays) -> Tensors:
    """The mean of outputs `[draws, n, ...]` over the draws."""
    return keras.tree.map_structure(lambda a: tf.reduce_mean(widen(tf.convert_to_tensor(a)), 0), y)
