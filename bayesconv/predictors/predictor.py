"""What every predictor offers, written once."""

import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, Self, TypeVar, cast

import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.calibration import fitting
from bayesconv.calibration.adjustment import Adjustment, Adjustments, Run
from bayesconv.engine import runner as runners
from bayesconv.engine.runner import OneCall, Piece, Runner
from bayesconv.engine.weight_source import DEFAULT_BUDGET
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument, Likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.metrics.tally import Tally
from bayesconv.network import stateful, structure
from bayesconv.novelty.novelty import Novelty
from bayesconv.prediction.accumulator import Accumulator
from bayesconv.prediction.prediction import Prediction, Predictions
from bayesconv.prediction.sampling import Sampling
from bayesconv.prediction.unequal import joined
from bayesconv.predictors import sharding, tiling
from bayesconv.predictors.diagnostics import Diagnostics
from bayesconv.predictors.export import decisions, serving
from bayesconv.predictors.padding import Framed, Padded, cropped
from bayesconv.predictors.sizes import Shapes
from bayesconv.storage import container
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.progress import SILENT, Bar, progress
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, FilePath, Ints, Network, Strategy, Tensors

P = TypeVar("P", bound="Predictor")

# Bounds the memory of `evaluate`: how many numbers of the inputs it predicts and scores at once.
_NUMBERS = 2**23


class Predictor:
    """A network with a likelihood, which answers with a `Prediction`.

    No later training or change of the network reaches it. It can be pickled, and any number of
    threads may predict from it at once.

    A subclass needs only `forward`, which is traced when this constructor runs. To save more than
    its network and its likelihood, it adds `_write` and `_read`.

    Attributes:
        diagnostics: Numbers that the method reports.
    """

    # Whether each draw is one whole function, and so tells how elements vary together.
    is_joint = True
    # The kind of its files; by default the name of its class.
    _kind = ""
    # Other kinds of file that `load` opens; and whether its own files hold a network.
    _other_kinds: tuple[str, ...] = ()
    _has_network = True
    _sampling = Sampling()
    _schema = Schema()
    held_out: Predictions | None = None
    held_out_targets: Arrays | None = None

    def __init__(
        self, network: Network, likelihood: LikelihoodArgument, runner: Runner | None = None
    ) -> None:
        self._runner = runner or OneCall.of(structure.unwrap(network), self.forward)
        outputs = Outputs(self._runner.program.net, Copier()(likelihoods.get(likelihood)))
        self._adjustments = Adjustments(outputs, [Adjustment()] * len(outputs.likelihoods))
        # What trials have shown of the sizes that the network takes, and of how far it sees.
        self._measured = TraceCache()
        self.diagnostics: dict[str, Any] = Diagnostics()

    def forward(self, network: Network, x: Tensors) -> Tensors:
        """Computes the outputs of all the draws for one batch, in TensorFlow's ops.

        Args:
            network: A private copy of the network.
            x: The batch, `[n, ...]`.

        Returns:
            The raw outputs, `[draws, n, ...]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `forward`.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of '{self._runner.program.net.name}'>"

    @property
    def _outputs(self) -> Outputs:
        return self._adjustments.outputs

    @property
    def likelihood(self) -> Likelihoods:
        """A copy of the one that was given, with any noise scale as calibrated."""
        return self._outputs.pack(self._outputs.likelihoods)

    @property
    def schema(self) -> Schema:
        """The shapes, types, columns and classes of its data; or else what its network declares."""
        inputs = (
            self._schema.inputs or Schema.of(structure.input_specs(self._runner.program.net)).inputs
        )
        names = self._outputs.pack([one.class_names for one in self._outputs.likelihoods])
        return dataclasses.replace(self._schema, inputs=inputs, classes=names)

    @property
    def _inputs(self) -> int | None:
        return structure.input_count(self._runner.program.net)

    def _arranged(self, x: Data) -> Any:
        """A user's inputs as the network takes them."""
        return self._schema.as_stream(self._inputs, x) or self._schema.arranged(x)[0]

    def _padded(self, runner: Runner) -> Runner:
        """The runner that takes inputs of any size."""
        padded = Padded.of(runner, self._outputs.likelihoods[0].axis, self._measured)
        return Framed.of(padded, frame) if (frame := self._schema.frame) else padded

    def _run(
        self,
        x: Arrays,
        batch_size: int | None = None,
        tile: Ints | None = None,
        margin: Ints | None = None,
        temperature: float = 1.0,
    ) -> tuple[Run, tiling.Tiling | None]:
        """The one way from a block of inputs to adjusted outputs, and any tiles that it takes."""
        runner, size, tiles = self._runner, checks.optional_integer(batch_size, "batch_size"), None
        frame, framed = self._schema.frame, x
        if frame and frame.is_patch and tile is None and not tf.is_tensor(x):
            tile = frame.size
        if tile is not None:
            framed = structure.with_channel(runner.program.net, frame(x).numpy()) if frame else x
            shapes = Shapes(framed, self._outputs.likelihoods[0].axis)
            tiles = tiling.choose(runner, shapes, tile, margin, self._measured)
        self._outputs.check(self._padded(runner).trace(tiles.piece if tiles else x).heads)

        def whole(part: Runner, bar: Bar) -> Iterator[Piece]:
            return self._padded(part).pieces(x, size, bar)

        def tiled(part: Runner, bar: Bar) -> Iterator[Piece]:
            pieces = cast(tiling.Tiling, tiles).pieces(framed, part, bar)
            return cropped(frame, pieces, x) if frame else pieces

        run: Run = tiled if tiles else whole
        return self._adjustments.at(temperature).applying(runner, run), tiles

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x: Data, *, batch_size: int | None = None) -> Tensors:
        """Gives each draw's raw outputs, with any calibration and linearisation.

        Args:
            x: Inputs, as for `predict_distribution`.
            batch_size: Examples per chunk; by default chosen for the device.

        Returns:
            A tensor `[draws, n, ...]`, differentiable in `x`.
        """
        blocks = self._runner.blocks(data.tensor_blocks(self._arranged(x)))
        pieces = (self._run(block, batch_size)[0](self._runner, SILENT) for block in blocks)
        return data.concatenate(list(map(runners.joined, pieces)), axis=1)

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
        """Predicts with uncertainty.

        Sizes that a per-position network refuses, as a U-Net does odd ones, are padded with zeros
        at their far ends, and the outputs are cropped.

        Args:
            x: An array `[n, ...]`; a dict or list of those for several inputs; a batched dataset;
                or a list of examples of any sizes, whose masks get padding that no score counts.
            batch_size: Examples per chunk; by default chosen for the device.
            keep_draws: Keep each draw's result. By default only regression does, whose intervals
                and scores need the mixture.
            temperature: Divides every draw's logits; see `calibration.fit_temperature`.
            tile: Predict in tiles of about this spatial shape, all under the same draws. The result
                is that of one pass. A tile that is too small for its margins is enlarged.
            margin: How much of each tile's edge to discard; by default as far as the network sees.
            strategy: A `tf.distribute` strategy, whose replicas share the examples. Every worker
                must make the call, with the same draws and the same `x`, and gets the whole result.
            verbose: Show a progress bar once a run has taken two seconds.

        Returns:
            A `Prediction`; a dict or list of them for several outputs.

        Raises:
            ValueError: If `x` does not fit the network, or is not finite.
        """
        each, runner, x = self._outputs.likelihoods, self._runner, self._arranged(x)
        if sharding.is_needed(strategy):
            stateful.refuse(runner.program.net, "a `strategy`")
            options: Any = {"batch_size": batch_size, "keep_draws": keep_draws, "verbose": False}
            options |= {"temperature": temperature, "tile": tile, "margin": margin}
            here = partial(self.predict_distribution, **options)
            numbers = self._numbers(), self._adjustments.each, temperature
            return sharding.predict(strategy, here, self._outputs, numbers, x, verbose)
        done = []
        with runner.bar(x, verbose) as bar:
            for block in runner.blocks(data.blocks(x)):
                run, tiles = self._run(block, batch_size, tile, margin, temperature)
                how = runner.size, data.count(block), keep_draws, self._sampling
                sums = [Accumulator(likelihood, *how) for likelihood in each]
                for first, rows, y in run(runner, bar):
                    for total, own in zip(sums, self._outputs.flat(y), strict=True):
                        total.add_outputs(first, rows, own)
                masks = self._outputs.flat(None if tiles else self._padded(runner).masks(block))
                made = zip(each, sums, map(Accumulator.finish, sums, masks), strict=True)
                done.append(
                    [Prediction(k, a.draws, *summaries, self.is_joint) for k, a, summaries in made]
                )
        parts = map(joined, zip(*done, strict=True))
        return self._outputs.pack(list(parts))

    def _labelled(self, x: Data, y: Arrays | None, weights: Arrays | None) -> Iterator[data.Batch]:
        return self._schema.labelled(self._inputs, x, self._outputs.one_hot_by_name(y), weights)

    def _numbers(self) -> Any:
        """Values by which the workers of a strategy can tell that they hold the same predictor."""
        return self._runner.numbers()

    def evaluate(
        self,
        x: Data,
        y: Arrays | None = None,
        *,
        mask: Arrays | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> Any:
        """Predicts labelled data, and scores it.

        A dataset is read once, and each batch is scored against the labels that come with it. So it
        may shuffle, its batches may differ in shape, and memory does not grow with it.

        Args:
            x: Arrays, or a dataset that yields inputs and targets, and perhaps their weights.
            y: The targets of arrays.
            mask: A weight per example or per element. Zero ignores a target.
            verbose: Show a progress bar on long runs.
            **options: Those of `predict_distribution`, such as `tile`.

        Returns:
            The scores of `metrics.report`; for several outputs, a dict of them for each. For those
            of each class, give a prediction to `metrics.report(p, y, per_class=True)`.

        Raises:
            ValueError: If there are no targets, or they do not fit the outputs.
        """
        runner, outputs = self._runner, self._outputs
        tallies = [Tally() for _ in outputs.likelihoods]
        predict: Any = partial(self.predict_distribution, verbose=False, **options)
        with progress(None, "Evaluating", verbose) as bar:
            for block in runner.blocks(self._labelled(x, y, mask)):
                if block.y is None:
                    raise checks.refuse("y", "hold the targets, unless a dataset yields them", None)
                size = max(_NUMBERS // data.numbers(block.x), 1)
                for batch in [block] if runner.program.states else block.split(size):
                    predictions = outputs.unpack(predict(batch.x))
                    each = zip(tallies, predictions, *outputs.targets(*batch[1:]), strict=True)
                    for tally, *parts in each:
                        tally.add(*parts)
                    bar.update(data.count(batch.x))
        return outputs.pack([tally.result() for tally in tallies])

    def calibrate(
        self,
        x: Data,
        y: Arrays | None = None,
        *,
        sample_weight: Arrays | None = None,
        verbose: bool = True,
    ) -> Self:
        """Fits a temperature or a noise scale, and the spread of the draws, for the least NLL.

        The spread is a factor on how far the draws' outputs lie from their centre, which is their
        mean or the output at the mean weights, whichever does better. It changes only for a gain of
        more than two standard errors, since inputs like `x` tell little of it. By the same
        rule each class's logit is shifted, which undoes training on weighted or resampled classes.

        Args:
            x: Inputs that training never saw: arrays, or a dataset that yields their targets too.
            y: The targets of arrays.
            sample_weight: A weight for each example or each element.
            verbose: Show a progress bar on long runs.

        Returns:
            A new predictor. The fitted values are in its `diagnostics`, and replace earlier ones.
        """
        runner, batches = self._runner, self._labelled(x, y, sample_weight)
        both = [self._padded(each) for each in (runner, runner.plain) if each]
        collected = fitting.collect(both, self._outputs, batches, verbose)
        return adjusted(
            self, [fitting.best_adjustment(rows, has_plain=len(both) > 1) for rows in collected]
        )

    def _write(self, file: container.Writer) -> None:
        """Adds what `_read` needs beside the network and the likelihood."""

    @classmethod
    def _read(
        cls, file: container.Reader, network: Network, likelihood: Likelihoods, budget: int
    ) -> Self:
        return cls(network, likelihood)

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole.

        Args:
            path: Where to write, such as `"draws.h5"`.
        """
        network = self._runner.network() if self._has_network else None
        with container.writing(path, self._kind or type(self).__name__, network) as file:
            file.likelihood(self.likelihood)
            file.json("diagnostics", self.diagnostics)
            file.json("calibration", [one.get_config() for one in self._adjustments.each])
            file.schema(self._schema)
            self._write(file)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        custom_objects: dict[str, Any] | None = None,
        memory_budget: int = DEFAULT_BUDGET,
        safe_mode: bool = True,
    ) -> Self:
        """Reads a file that `save` wrote, in this release or an earlier one.

        `Draws.load` opens whatever `bayesconv.fit` returns, which may be a mixture or its head.

        Args:
            path: The file.
            custom_objects: Your own classes and functions, by name, as for Keras's `load_model`.
            memory_budget: In bytes. Weights beyond it stay in the file until they are needed.
            safe_mode: Refuse a `Lambda` layer, which can run any code. Turn it off only for a file
                that you trust.

        Returns:
            The predictor.

        Raises:
            ValueError: If the file is damaged, of another kind, or from a later release.
        """
        file = container.Reader(path, cls._kind or cls.__name__, cls._other_kinds)
        file.keras_options = {"custom_objects": custom_objects, "safe_mode": safe_mode}
        ours = (c for c in Predictor.__subclasses__() if c.__module__.startswith("bayesconv."))
        kind: Any = (
            {c.__name__: c for c in ours}[file.kind] if file.kind in cls._other_kinds else cls
        )
        net = file.network(custom_objects, safe_mode) if kind._has_network else None
        new = kind._read(file, net, file.likelihood(custom_objects), memory_budget)
        with file.reading():
            # The versions before 4 have no calibration.
            each = [Adjustment.from_config(**one) for one in file.json("calibration", [])]
        new = adjusted(new, each) if any(one != Adjustment() for one in each) else new
        new.diagnostics, new._schema = Diagnostics(file.json("diagnostics")), file.schema()
        return new

    def _custom_objects(self) -> dict[str, Any]:
        """The user's own classes and functions, which `load` has to be given."""
        return structure.custom_objects([self._runner.program.net, *self._outputs.likelihoods])

    def __reduce__(self) -> tuple[Any, ...]:
        custom = self._custom_objects()
        budget = getattr(self._runner, "budget", DEFAULT_BUDGET)
        # A pickle can run any code as it is, so safe mode would guard nothing.
        load = partial(self.load, custom_objects=custom, memory_budget=budget, safe_mode=False)
        return load, (container.packed(self.save),)

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self), diagnostics=Diagnostics(self.diagnostics))
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # All but the diagnostics never changes, so the two can share it.
        return copy.copy(self)

    def export(
        self,
        path: FilePath,
        input_signature: Tensors | None = None,
        *,
        format: str | None = None,
        temperature: float = 1.0,
        sets: Any = None,
        intervals: Any = None,
        novelty: Novelty | None = None,
        int8: Data | None = None,
        check: Data | None = None,
    ) -> None:
        """Writes a model that runs without this library.

        It returns `mean`, `total`, `aleatoric` and `epistemic`, as in a `Prediction`. A SavedModel
        does so from its function `serve(x)`, which is also its default signature. The file holds
        the `schema`, with the names of any classes. Before it takes its name, it is run, and must
        answer as this predictor does.

        Args:
            path: The directory of a SavedModel, or the file of another format.
            input_signature: `TensorSpec`s in the structure of `x`; by default the network's inputs.
            format: `"saved_model"`; `"tflite"` or `"litert"`, which are one; or `"onnx"`, which
                needs the extra `bayesconv[onnx]`. By default the suffix `.tflite` or `.onnx` picks
                its format, and any other path is a SavedModel.
            temperature: As for `predict_distribution`.
            sets: A `ConformalSets`, `ConformalMasks` or `Thresholds`, whose booleans become the
                output `set`. For several outputs, a dict of them, or a list with None for the rest.
            intervals: Likewise a `ConformalIntervals`, for the outputs `low` and `high`.
            novelty: Adds its score as `novelty`, and once it is calibrated, `p_value`. If it was
                calibrated beside a prediction, both are joined with this predictor's `epistemic`.
            int8: For TFLite, some typical inputs. The convolutions and dense layers then run in
                8-bit integers, scaled to the range of up to 500 of these. All else stays float.
            check: Some real inputs on which to run the file. By default those of `int8`, or a few
                that are made up.

        Raises:
            ValueError: For another `format`, a graph with an op that the format lacks, or a file
                that cannot be run or answers differently.
        """
        adjustments, outputs, schema = self._adjustments.at(temperature), self._outputs, self.schema
        kind = serving.format_for(format, path, None if int8 is None else self._arranged(int8))
        decided = decisions.checked(outputs, sets=sets, intervals=intervals)
        signature = input_signature
        if signature is None:
            signature = serving.default_signature(self._runner.networks, schema)
        real = None if check is None else next(data.blocks(self._arranged(check)))

        def predict(x: Arrays) -> dict[str, Prediction]:
            options: Any = {"keep_draws": False, "temperature": temperature, "verbose": False}
            predictions = self.predict_distribution(x, batch_size=data.count(x), **options)
            return outputs.named([{"": p} for p in outputs.unpack(predictions)])

        parts = self._runner, adjustments, self._sampling, schema
        serving.export(path, kind, *parts, signature, novelty, decided, predict, real)


def adjusted(predictor: P, each: list[Adjustment]) -> P:
    """A copy of `predictor` under other adjustments."""
    new = copy.copy(predictor)
    new._adjustments, figures = predictor._adjustments.under(each)
    new.diagnostics |= figures
    new.held_out = new.held_out_targets = None
    return new


def with_schema(predictor: P, schema: Schema) -> P:
    """Records the schema of the training data in a predictor that has just been made."""
    predictor._schema = schema
    if schema.targets is not None:
        predictor._outputs.name_columns(schema.targets)
    return predictor
