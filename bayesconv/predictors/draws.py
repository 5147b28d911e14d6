"""A network, a fixed batch of weights and a likelihood: what every inference method yields."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tqdm import tqdm

from bayesconv import likelihoods
from bayesconv.calibration import fitting
from bayesconv.calibration.adjustment import Adjusted, Adjustment, Run
from bayesconv.engine import tracing
from bayesconv.engine.executor import Chunk
from bayesconv.engine.functions import program_for
from bayesconv.engine.snapshot import Piece, Snapshot, gather
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.metrics import tally
from bayesconv.network import stateful, structure
from bayesconv.novelty.novelty import Novelty
from bayesconv.ops.args import Ints
from bayesconv.prediction import accumulator
from bayesconv.prediction.prediction import Prediction, Predictions, joined
from bayesconv.predictors import receptive_field, sharding, tiling
from bayesconv.predictors.export import export
from bayesconv.predictors.receptive_field import Shapes
from bayesconv.predictors.rollout import Advance, trajectories
from bayesconv.storage import container, draws_file
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.cache import TRACING, TraceCache
from bayesconv.utils.types import Arrays, Data, FilePath, Network, Strategy, Tensors
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import check_weights
from bayesconv.weights.spec import Params

D = TypeVar("D", bound="Draws")


class Draws:
    """A snapshot of a network under a batch of weights.

    No later training or change of the network reaches it. It can be pickled, and any number of
    threads may predict from it at once.

    Args:
        network: A built network.
        weights: Each key's `[draws] + weight shape`, or `[draws, chains] + weight shape`.
            Beside the keys of the network's random weights, any stock variable's may be given.
        likelihood: As for `BayesianModel`.
        origin: For each draw, the chain or member that it came from.
        memory_budget: The bytes that weights and chunks of work may take.

    Attributes:
        diagnostics: Numbers that the inference method reports, such as `"r_hat"`.
        likelihood: A copy of the one that was given.
    """

    def __init__(
        self,
        network: Network,
        weights: Params | Snapshot,
        likelihood: LikelihoodArgument = "categorical",
        *,
        origin: ArrayLike | None = None,
        memory_budget: int = DEFAULT_BUDGET,
    ) -> None:
        chains = 1
        if not isinstance(weights, Snapshot):
            program, table = program_for(network, weights)
            weights, shape = check_weights(weights, table)
            chains = shape[-1] if len(shape) > 1 else 1
            flat = {k: tf.reshape(w, [-1, *w.shape[len(shape) :]]) for k, w in weights.items()}
            weights = Snapshot.take(program, WeightSource.holding(flat), budget=memory_budget)
        self._snapshot = weights.kept()
        self.likelihood = Copier()(likelihoods.get(likelihood))
        self.diagnostics: dict[str, float] = {}
        outputs = Outputs(self._snapshot.layout, self.likelihood)
        self._adjusted = Adjusted(
            outputs, [Adjustment()] * len(outputs.likelihoods), self._snapshot
        )
        self._fields = TraceCache()
        self.origin = np.arange(len(self)) % chains if origin is None else np.asarray(origin)
        if self.origin.shape != (len(self),):
            raise checks.refuse("origin", f"have one entry for each of {len(self)} draws", origin)

    def __len__(self) -> int:
        return self._snapshot.source.size

    def __repr__(self) -> str:
        return f"<Draws: {len(self)} of '{self._snapshot.layout.name}'>"

    @cached_property
    def network(self) -> Network:
        """A copy of the network as it was when the draws were made."""
        with TRACING:
            return self._snapshot.network()

    @property
    def weights(self) -> Params:
        """All the weights, `[draws] + weight shape`, whether or not they fit the budget.

        `calibrate` leaves them as they are, since it acts on the outputs.
        """
        return dict(self._snapshot.source.take(0, len(self)))

    @property
    def _outputs(self) -> Outputs:
        return self._adjusted.outputs

    def _tiling(self, x: Arrays, tile: Ints | None, margin: Ints | None) -> tiling.Tiling | None:
        """None where `x` is to run whole."""
        if tile is None:
            return None
        shapes, snapshot = Shapes(x, self._outputs.likelihoods[0].axis), self._snapshot
        margins = tiling.margins_of(shapes, tiles := tiling.sizes_of(shapes, tile), margin)
        if np.less_equal(shapes.sizes, tiles).all() and shapes.fits(snapshot, shapes.sizes):
            return None
        probed = self._adjusted.plain if snapshot.dropout else snapshot
        key = tracing.signature(x), tiles
        axes = self._fields.get(key, lambda: receptive_field.measure(probed, shapes, tiles))
        found = tiling.Tiling(shapes, tiles, margins, axes)
        # Randomness that cannot be switched off differs from tile to tile, whatever the margin.
        if not probed.trace(found.piece).is_random:
            found.warn_of_seams()
        return found

    def _runner(self, x: Arrays, batch_size: int | None, tiles: tiling.Tiling | None) -> Run:
        def run(snapshot: Snapshot, bar: tqdm) -> Iterator[Piece]:
            return tiles.pieces(snapshot, x, bar) if tiles else snapshot.pieces(x, batch_size, bar)

        return self._adjusted.spreading(x, run)

    def calibrate(
        self,
        x: Data,
        y: Arrays | None = None,
        *,
        sample_weight: Arrays | None = None,
        verbose: bool = True,
    ) -> Self:
        """New draws whose spread, and temperature or noise scale, give the least NLL on `x`.

        The draws' outputs move towards their centre or away from it. The centre is their mean or
        the plain network's output, whichever does better. No spread at all is among the choices,
        so on these examples the result does not lose to the plain network. The fitted values are
        in `diagnostics`, and replace those of an earlier call.

        Args:
            x: Inputs that training never saw: arrays, or a dataset that yields their targets too.
            y: The targets of arrays.
            sample_weight: As in `fit`.
            verbose: Show a progress bar on long runs.
        """
        batches = data.labelled(x, y, sample_weight)
        snapshots = [self._snapshot, self._adjusted.plain]
        found = fitting.collect(snapshots, self._outputs, batches, verbose)
        return adjusted(self, list(map(fitting.fit_spread, found)))

    def predict_distribution(
        self,
        x: Data,
        *,
        batch_size: int | None = None,
        keep_draws: bool | None = None,
        temperature: float = 1.0,
        tile: Ints | None = None,
        margin: Ints | None = None,
        strategy: Strategy | None = None,
        verbose: bool = True,
    ) -> Predictions:
        """The `Prediction` for `x`; a dict of them for a dict of likelihoods.

        Args:
            x: An array, a dict or list of arrays, or a batched `tf.data.Dataset`.
            batch_size: Examples per chunk; by default chosen for the device.
            keep_draws: Keep each draw's result. By default only regression does, whose intervals
                and scores need the mixture.
            temperature: Divides every draw's logits; see `calibration.fit_temperature`.
            tile: Predict in tiles of about this spatial shape, all under the same draws. The result
                is that of one pass over `x`, padded with zeros at its far ends to a multiple of the
                network's stride. A tile that is too small for its margins is enlarged.
            margin: How much of each tile's edge to discard; by default as far as the network sees.
            strategy: A `tf.distribute` strategy, whose replicas share the examples. Every worker
                must make the call, with the same draws and the same `x`, and gets the whole result.
            verbose: Show a progress bar once a run has taken two seconds.
        """
        each, snapshot = self._outputs.likelihoods, self._snapshot
        if sharding.is_needed(strategy):
            stateful.refuse(snapshot.layout, "a `strategy`")
            options: Any = {"batch_size": batch_size, "keep_draws": keep_draws, "verbose": False}
            options |= {"temperature": temperature, "tile": tile, "margin": margin}
            here = partial(self.predict_distribution, **options)
            numbers = snapshot.numbers(), self._adjusted.each, temperature
            return sharding.predict(strategy, here, self._outputs, numbers, x, verbose)
        done: list[list[Any]] = [[] for _ in each]
        with snapshot.bar(x, verbose) as bar:
            for block in snapshot.blocks(x):
                tiles = self._tiling(block, tile, margin)
                self._outputs.check(snapshot.trace(tiles.piece if tiles else block))
                shape = len(self), data.count(block)
                sums = [accumulator.Accumulator(one, *shape, keep_draws) for one in each]
                for draws, rows, y in self._runner(block, batch_size, tiles)(snapshot, bar):
                    found = self._adjusted.parameters(y, temperature)
                    for total, params in zip(sums, found, strict=True):
                        total.add(draws, rows, params)
                masks = self._outputs.flat(None if tiles else snapshot.masks(block))
                for finished, total, mask in zip(done, sums, masks, strict=True):
                    finished.append(total.finish(mask))
        pairs = zip(each, done, strict=True)
        return self._outputs.pack(
            [Prediction(one, len(self), *joined(parts)) for one, parts in pairs]
        )

    def evaluate(
        self,
        x: Data,
        y: Arrays | None = None,
        *,
        mask: Arrays | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> Any:
        """The scores of `metrics.report` on labelled data; one dict for each of several outputs.

        A dataset is read once, and each batch is scored against the labels that come with it. So
        it may shuffle, its batches may differ in shape, and memory does not grow with it.

        Args:
            x: Arrays, or a dataset that yields inputs and targets, and perhaps a mask.
            y: The targets of arrays.
            mask: Zero, per example or per element, where a target is to be ignored.
            verbose: Show a progress bar on long runs.
            **options: Those of `predict_distribution`, such as `tile`.
        """
        batches = data.labelled(x, y, mask)
        is_stateful = stateful.states(self._snapshot.layout)
        pieces = tally.as_one(batches) if is_stateful else tally.in_pieces(batches)
        predict = partial(self.predict_distribution, verbose=False, **options)
        return tally.evaluate(predict, self._outputs, pieces, verbose)

    def map(
        self,
        fn: Callable[[Arrays], Arrays],
        x: Data,
        *,
        batch_size: int | None = None,
        tile: Ints | None = None,
        margin: Ints | None = None,
        verbose: bool = True,
    ) -> Arrays:
        """The posterior of any quantity: `fn` of each draw's outputs, stacked as `[draws, ...]`.

        `fn` gets one draw's raw outputs for all of `x`, `[n, ...]`, as NumPy arrays. The other
        arguments are those of `predict_distribution`. A calibrated spread and temperature apply.
        """
        x = data.concatenate(list(data.blocks(x)))
        results: list[Any] = []
        size = 1
        with self._snapshot.bar(x, verbose) as bar:
            run = self._runner(x, batch_size, self._tiling(x, tile, margin))
            while len(results) < len(self):
                count = min(size, len(self) - len(results))
                pieces = run(self._snapshot.part(len(results), count), bar)
                y = self._adjusted.tempered(gather(pieces, count, data.count(x)))
                results += [arrays.map_arrays(np.array, fn(data.take(y, i))) for i in range(count)]
                used = sum(a.nbytes for a in keras.tree.flatten(y)) // count
                size = max(1, self._snapshot.budget // (8 * used))
        return keras.tree.map_structure(lambda *values: np.stack(values), *results)

    def rollout(
        self,
        x: ArrayLike,
        steps: int,
        *,
        seed: int | None = None,
        noise: bool = True,
        advance: Advance | None = None,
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
        likelihood, snapshot = self.likelihood, self._snapshot
        if not isinstance(likelihood, likelihoods.Likelihood) or likelihood.axis != -1:
            raise checks.refuse("likelihood", "be a single one, channels last", likelihood)
        first, steps = data.as_arrays(x), checks.integer(steps, "steps")
        self._outputs.check(snapshot.trace(first))
        dtype = np.result_type(first.dtype, "float32")
        random, paths = np.random.default_rng(int(as_seed(seed))) if noise else None, []
        for start, count in data.spans(len(self), snapshot.plan(first, len(first))[0]):
            predict = partial(self._next_values, snapshot.chunk(start, count))
            windows = np.stack([first] * count).astype(dtype)
            paths.append(trajectories(predict, likelihood, windows, steps, random, advance))
        return np.concatenate(paths)

    def _next_values(self, chunk: Chunk, windows: np.ndarray) -> tf.Tensor:
        """The parameters of what follows each draw's own windows."""
        y = self._adjusted.on_own_inputs(windows, chunk)
        return self._adjusted.parameters(y[:, :, -1] if y.shape.rank == 4 else y)[0]

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole."""
        extras = draws_file.Extras(
            self.likelihood, self.origin, self.diagnostics, self._adjusted.each
        )
        draws_file.write(path, self._snapshot, extras)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        custom_objects: dict[str, Any] | None = None,
        memory_budget: int = DEFAULT_BUDGET,
        safe_mode: bool = True,
    ) -> Self:
        """Reads what `save` wrote. Weights beyond the budget stay in the file until needed.

        `custom_objects` and `safe_mode` are Keras's. Turn the latter off only for a file that you
        trust, since a `Lambda` layer in it can then run any code.
        """
        file = container.Reader(path, draws_file.KIND)
        return cls._from_file(file, custom_objects, memory_budget, safe_mode)

    @classmethod
    def _from_file(
        cls, file: container.Reader, custom_objects: Any, budget: int, safe_mode: bool
    ) -> Self:
        snapshot, extras = draws_file.read(file, custom_objects, budget, safe_mode)
        draws = cls(snapshot.layout, snapshot, extras.likelihood, origin=extras.origin)
        draws.diagnostics = extras.diagnostics
        draws._adjusted = replace(
            draws._adjusted, each=[Adjustment(**one) for one in extras.adjustments]
        )
        return draws

    def __reduce__(self) -> tuple[Any, ...]:
        custom = structure.custom_objects([self._snapshot.layout, *self._outputs.likelihoods])
        return _unpickle, (type(self), container.packed(self.save), custom, self._snapshot.budget)

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The snapshot never changes, so the two can share it.
        new = type(self)(self._snapshot.layout, self._snapshot, self.likelihood)
        new.origin, new.diagnostics = copy.deepcopy((self.origin, self.diagnostics), memo)
        new._adjusted = replace(new._adjusted, each=self._adjusted.each)
        return new

    def export(
        self,
        path: FilePath,
        input_signature: Tensors | None = None,
        *,
        format: str | None = None,
        temperature: float = 1.0,
        novelty: Novelty | None = None,
    ) -> None:
        """Writes a model that runs without this library.

        It returns `mean`, `total`, `aleatoric` and `epistemic`, as in a `Prediction`. A SavedModel
        does so from its function `serve(x)`, which is also its default signature.

        Args:
            path: The directory of a SavedModel, or the file of another format.
            input_signature: `TensorSpec`s in the structure of `x`; by default the network's inputs.
            format: `"saved_model"`; `"tflite"` or `"litert"`, which are one; or `"onnx"`, which
                needs the extra `bayesconv[onnx]`. By default the suffix `.tflite` or `.onnx` picks
                its format, and any other path is a SavedModel.
            temperature: As for `predict_distribution`.
            novelty: Adds its score as `novelty`, and once it is calibrated, `p_value`. If it was
                calibrated beside a prediction, both are joined with these draws' `epistemic`.
        """
        export(path, format, self._adjusted, input_signature, temperature, novelty)


def adjusted(draws: D, each: list[Adjustment]) -> D:
    """A copy of `draws` under other adjustments."""
    new = copy.copy(draws)
    new._adjusted, figures = draws._adjusted.under(each)
    new.likelihood = new._outputs.pack(new._outputs.likelihoods)
    new.diagnostics = draws.diagnostics | figures
    return new


def _unpickle(cls: type[Draws], file: bytes, custom: dict[str, Any], budget: int) -> Draws:
    # A pickle can run any code as it is, so safe mode would guard nothing.
    return cls._from_file(container.Reader(file, draws_file.KIND), custom, budget, safe_mode=False)
