"""A network, a fixed batch of weights and a likelihood: what every inference method yields."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.ops.args import Ints
from bayesconv.prediction import accumulator as summary
from bayesconv.prediction import draws_file
from bayesconv.prediction import export as serving
from bayesconv.prediction.outputs import Heads
from bayesconv.runtime import structure, tiling
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.snapshot import Chunk, Snapshot, gather
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.utils import checks, data
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import check_weights
from bayesconv.weights.spec import Params

Path = str | os.PathLike[str]


class Draws:
    """A snapshot of a network under a batch of weights. Later training does not change it.

    Args:
        network: A network that holds our layers.
        weights: Each key's `[draws] + weight shape`, or `[draws, chains] + weight shape`.
        likelihood: As for `BayesianModel`.
        origin: For each draw, the chain or member that it came from.
        memory_budget: The bytes that weights and chunks of work may take.

    Attributes:
        diagnostics: Numbers that the inference method reports, such as `"r_hat"`.
    """

    def __init__(
        self,
        network: Layer,
        weights: Params | Snapshot,
        likelihood: Any = "categorical",
        *,
        origin: Any = None,
        memory_budget: int = DEFAULT_BUDGET,
    ) -> None:
        self.network = structure.unwrap(network)
        self.likelihood = likelihoods.get(likelihood)
        self.diagnostics: dict[str, float] = {}
        self._heads = Heads(self.network, self.likelihood)
        chains = 1
        if not isinstance(weights, Snapshot):
            engine = Engine.of(self.network)
            weights, shape = check_weights(weights, engine.weights)
            chains = shape[-1] if len(shape) > 1 else 1
            flat = {k: tf.reshape(w, [-1, *w.shape[len(shape) :]]) for k, w in weights.items()}
            budget = checks.integer(memory_budget, "memory_budget")
            weights = Snapshot(engine, WeightSource.holding(flat), engine.stock_values(), budget)
        self._fixed = weights.kept()
        self._noise = [
            (variable, tf.convert_to_tensor(variable))
            for likelihood in self._heads.likelihoods
            for variable in likelihood.weights
        ]
        self.origin = np.arange(len(self)) % chains if origin is None else np.asarray(origin)
        if self.origin.shape != (len(self),):
            raise checks.refuse("origin", f"have one entry for each of {len(self)} draws", origin)

    def __len__(self) -> int:
        return self._fixed.source.size

    def __repr__(self) -> str:
        return f"<Draws: {len(self)} of '{self.network.name}'>"

    @property
    def weights(self) -> Params:
        """All the weights, `[draws] + weight shape`, whether or not they fit the budget."""
        return dict(self._fixed.source.take(0, len(self)))

    def _parameters(self, outputs: Any, temperature: float = 1.0) -> list[tf.Tensor]:
        with keras.StatelessScope(self._noise):
            outputs = keras.tree.map_structure(tf.convert_to_tensor, outputs)
            return self._heads.parameters(outputs, temperature)

    def _chunks(
        self, fixed: Snapshot, x: Any, batch_size: int | None, tile: Any, margin: Ints, bar: Any
    ) -> Iterator[Chunk]:
        if tile is None:
            return fixed.chunks(x, batch_size, bar)
        return tiling.tiled_chunks(fixed, x, tile, margin, self._heads.likelihoods[0].axis, bar)

    def predict_distribution(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        keep_draws: bool | None = None,
        temperature: float = 1.0,
        tile: Ints | None = None,
        margin: Ints = 0,
        verbose: bool = True,
    ) -> Any:
        """The `Prediction` for `x`; a dict of them for a dict of likelihoods.

        Args:
            x: An array, a dict or list of arrays, or a batched `tf.data.Dataset`.
            batch_size: Examples per chunk; by default chosen for the device.
            keep_draws: Keep each draw's result. By default only regression does, whose intervals
                and scores need the mixture.
            temperature: Divides every draw's logits; see `calibration.fit_temperature`.
            tile: Predict in tiles of this spatial shape, all under the same draws.
            margin: How much of each tile's edge to discard. The result is that of one pass if this
                covers the receptive field, and tiles start at multiples of the network's stride.
            verbose: Show a progress bar once a run has taken two seconds.
        """
        heads = self._heads.likelihoods
        done: list[list[Any]] = [[] for _ in heads]
        with self._fixed.bar(x, verbose) as bar:
            for block in data.blocks(x):
                self._heads.check(tiling.first_tile(block, tile, heads[0].axis))
                sums = [summary.Summary(h, len(self), data.count(block), keep_draws) for h in heads]
                for draws, rows, y in self._chunks(
                    self._fixed, block, batch_size, tile, margin, bar
                ):
                    for total, params in zip(sums, self._parameters(y, temperature), strict=True):
                        total.add(draws, rows, params)
                for finished, total in zip(done, sums, strict=True):
                    finished.append(total.finish())
        return self._heads.pack(
            [
                summary.join(head, len(self), blocks)
                for head, blocks in zip(heads, done, strict=True)
            ]
        )

    def map(
        self,
        fn: Callable[[Any], Any],
        x: Any,
        *,
        batch_size: int | None = None,
        tile: Ints | None = None,
        margin: Ints = 0,
        verbose: bool = True,
    ) -> Any:
        """The posterior of any quantity: `fn` of each draw's outputs, stacked as `[draws, ...]`.

        `fn` gets one draw's raw outputs for all of `x`, `[n, ...]`, as NumPy arrays. The other
        arguments are those of `predict_distribution`.
        """
        x = data.concatenate(list(data.blocks(x)))
        results: list[Any] = []
        size = 1
        with self._fixed.bar(x, verbose) as bar:
            while len(results) < len(self):
                count = min(size, len(self) - len(results))
                part = replace(self._fixed, source=self._fixed.source.part(len(results), count))
                y = gather(
                    self._chunks(part, x, batch_size, tile, margin, bar), count, data.count(x)
                )
                results += [data.map_arrays(np.array, fn(data.take(y, i))) for i in range(count)]
                used = sum(a.nbytes for a in keras.tree.flatten(y)) // count
                size = max(1, self._fixed.budget // (8 * used))
        return keras.tree.map_structure(lambda *values: np.stack(values), *results)

    def rollout(
        self,
        x: Any,
        steps: int,
        *,
        seed: int | None = None,
        noise: bool = True,
        advance: Callable[[np.ndarray, np.ndarray, int], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Forecasts by feeding predictions back in. Each trajectory keeps one draw throughout.

        Args:
            x: Windows `[n, time, c]`. The network predicts the next value, `[n, k]`, or the next
                at every step, `[n, time, k]`, of which the last is used.
            steps: How far to forecast.
            seed: Fixes the noise.
            noise: Sample each value from the likelihood; if False, take its mean.
            advance: `advance(windows, values, step)` gives the next windows `[draws, n, time, c]`
                from `values` `[draws, n, k]`. By default it appends them and drops the oldest.

        Returns:
            `[draws, n, steps, k]`.
        """
        likelihood, fixed = self.likelihood, self._fixed
        if not isinstance(likelihood, likelihoods.Likelihood) or likelihood.axis != -1:
            raise checks.refuse("likelihood", "be a single one, channels last", likelihood)
        x, steps = data.as_arrays(x), checks.integer(steps, "steps")
        self._heads.check(x)
        dtype = np.result_type(x.dtype, "float32")
        random, paths = np.random.default_rng(int(as_seed(seed))), []
        size = fixed.engine.plan(x, fixed.source, len(x), fixed.budget)[0]
        for start, count in data.spans(len(self), size):
            weights, windows = fixed.source.take(start, count), np.stack([x] * count).astype(dtype)
            path = []
            for step in range(steps):
                y = fixed.engine(windows, weights, fixed.stock, fixed.centre, True)
                (params,) = self._parameters(y[:, :, -1] if y.shape.rank == 4 else y)
                values = likelihood.mean(params)
                if noise:
                    key = random.integers(2**31, size=2, dtype="int32")
                    values = likelihood.distribution(params).sample(seed=key)
                path.append(np.reshape(values, (count, len(x), -1)))
                windows = np.asarray((advance or _shift)(windows, path[-1], step), dtype)
            paths.append(np.stack(path, 2))
        return np.concatenate(paths)

    def save(self, path: Path) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole."""
        extras = draws_file.Extras(self.likelihood, self._noise, self.origin, self.diagnostics)
        draws_file.write(path, self._fixed, extras)

    @classmethod
    def load(
        cls, path: Path, *, custom_objects: Any = None, memory_budget: int = DEFAULT_BUDGET
    ) -> "Draws":
        """Reads what `save` wrote. Weights beyond the budget stay in the file until needed."""
        fixed, extras = draws_file.read(path, custom_objects, memory_budget)
        draws = cls(fixed.engine.net, fixed, extras.likelihood, origin=extras.origin)
        draws.diagnostics = extras.diagnostics
        return draws

    def export(self, path: Path, input_signature: Any = None, *, temperature: float = 1.0) -> None:
        """Writes a SavedModel that needs only TensorFlow, and that converts to TFLite.

        Its function `serve(x)`, also the default signature, returns `mean`, `total`, `aleatoric`
        and `epistemic`, as in a `Prediction`.

        Args:
            path: The directory to write.
            input_signature: `TensorSpec`s in the structure of `x`; by default the network's inputs.
            temperature: As for `predict_distribution`.
        """
        serving.export(path, self._fixed, self._heads, self._noise, input_signature, temperature)


def _shift(windows: np.ndarray, values: np.ndarray, step: int) -> np.ndarray:
    if windows.ndim != 4 or windows.shape[-1] != values.shape[-1]:
        raise ValueError(
            "Without `advance`, `x` must be [n, time, c] and the network must predict its c "
            f"channels. Received: x.shape={windows.shape[1:]} and {values.shape[-1]} predicted"
        )
    return np.concatenate([windows[:, :, 1:], values[:, :, None]], 2)
