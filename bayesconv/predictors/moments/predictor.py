"""What `inference.moments` returns."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, Self

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from bayesconv.calibration import fitting
from bayesconv.calibration.adjustment import Adjustment, Adjustments
from bayesconv.engine import fusion
from bayesconv.metrics import tally
from bayesconv.network import structure
from bayesconv.prediction import accumulator
from bayesconv.prediction.prediction import Prediction, Predictions, joined
from bayesconv.predictors import export, sharding
from bayesconv.predictors.moments.moment_network import MomentNetwork
from bayesconv.predictors.moments.readout import Readout
from bayesconv.storage import container
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, FilePath, Strategy, Tensors

_KIND = "MomentPredictor"


class MomentPredictor:
    """Predicts with uncertainty in one pass of means and variances. `moments` makes these.

    No later change of the network reaches it. It gives the same answer each time, and any number of
    threads may predict from it at once.

    Attributes:
        likelihood: The observation model.
        diagnostics: How it agrees with 128 real draws, on examples that it was not fitted to:
            the `mean_error`; `equivalent_draws`, how many draws would have that error, up to 128;
            and for `epistemic`, the `epistemic_ratio` of the means, the `epistemic_error` as a
            share of that mean, and the `rank_correlation`.
    """

    def __init__(self, moments: MomentNetwork) -> None:
        self._moments, self._network, self._outputs = moments, moments.network, moments.outputs
        self.likelihood, self.diagnostics = moments.likelihood, dict[str, float]()

    def __repr__(self) -> str:
        return f"<MomentPredictor of '{self._network.name}'>"

    def calibrate(
        self,
        x: Data,
        y: Arrays | None = None,
        *,
        sample_weight: Arrays | None = None,
        verbose: bool = True,
    ) -> Self:
        """A new predictor that is fitted to held-out data, as from `Draws.calibrate`."""
        moments = self._moments

        def predicted(block: data.Batch, bar: tqdm) -> Iterator[data.Batch]:
            function, lock, size = moments.to_points(block.x)
            for batch in block.split(size):
                with lock.here():
                    found = function(data.to_tensors(batch.x))
                bar.update(data.count(batch.x))
                yield batch._replace(x=keras.tree.map_structure(np.asarray, found))

        batches = data.labelled(x, y, sample_weight)
        rows = fitting.sample_rows(predicted, self._outputs, batches, verbose)
        adjusted, figures = moments.under([fitting.fit_spread(r, has_plain=False) for r in rows])
        new = type(self)(adjusted)
        new.diagnostics = self.diagnostics | figures
        return new

    def predict_distribution(
        self,
        x: Data,
        *,
        batch_size: int | None = None,
        keep_draws: bool | None = None,
        temperature: float = 1.0,
        strategy: Strategy | None = None,
        verbose: bool = True,
    ) -> Predictions:
        """The `Prediction` for `x`, as from `Draws.predict_distribution` without tiles.

        Its `draws` are fixed points that stand for each element's own distribution. They say
        nothing of how elements vary together, so joint probabilities are refused.
        """
        if sharding.is_needed(strategy):
            options: Any = {"batch_size": batch_size, "keep_draws": keep_draws, "verbose": False}
            here = partial(self.predict_distribution, temperature=temperature, **options)
            fitted = self._moments.readouts, self._moments.adjustments.each
            numbers = self._network.weights, fitted, temperature
            return sharding.predict(strategy, here, self._outputs, numbers, x, verbose)
        each = self._outputs.likelihoods
        batch_size = checks.optional_integer(batch_size, "batch_size")
        done: list[list[Any]] = [[] for _ in each]
        with progress(None, "Predicting", verbose) as bar:
            for block in data.blocks(x):
                function, lock, size = self._moments.to_parameters(block)
                total, sums = data.count(block), list[accumulator.Accumulator]()
                for start, count in data.spans(total, batch_size or size):
                    batch = data.to_tensors(data.take(block, rows := slice(start, start + count)))
                    with lock.here():
                        params = self._outputs.tempered(function(batch), temperature)
                    pairs = zip(each, params, strict=True)
                    sums = sums or [
                        accumulator.Accumulator(one, len(p), total, keep_draws) for one, p in pairs
                    ]
                    for running, p in zip(sums, params, strict=True):
                        running.add(slice(0, len(p)), rows, p)
                    bar.update(count)
                for finished, running in zip(done, sums, strict=True):
                    finished.append(running.finish())
        found = zip(each, params, done, strict=True)
        return self._outputs.pack(
            [Prediction(one, len(p), *joined(parts), is_joint=False) for one, p, parts in found]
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
        """The scores on labelled data, as from `Draws.evaluate`."""
        predict = partial(self.predict_distribution, verbose=False, **options)
        batches = tally.in_pieces(data.labelled(x, y, mask))
        return tally.evaluate(predict, self._outputs, batches, verbose)

    def map(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: this needs whole draws."""
        raise _needs_draws("map")

    def rollout(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: this needs whole draws."""
        raise _needs_draws("rollout")

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole."""
        with container.writing(path, _KIND, self._network) as file:
            file.likelihood(self.likelihood)
            file.json("diagnostics", self.diagnostics)
            file.calibration(self._moments.adjustments.each)
            for index, node in enumerate(self._moments.plan.corrected):
                file.array(f"corrections/{index}", [node.gain, node.shift])
            for index, (points, tilt) in enumerate(self._moments.readouts):
                file.array(f"points/{index}", points)
                file.array(f"tilts/{index}", tilt)

    @classmethod
    def load(
        cls, path: FilePath, *, custom_objects: dict[str, Any] | None = None, safe_mode: bool = True
    ) -> Self:
        """Reads what `save` wrote, as `Draws.load` does. Register any rules of yours first."""
        file = container.Reader(path, _KIND)
        net = file.network(custom_objects, safe_mode)
        moments = MomentNetwork(net, file.likelihood(custom_objects))
        nodes = moments.plan.corrected
        file.require(len(file.names("corrections")) == len(nodes), "its corrections do not fit")
        for index, node in enumerate(nodes):
            node.gain, node.shift = file.array(f"corrections/{index}")
        for index in range(len(moments.axes)):
            points = file.array(f"points/{index}")
            tilt = file.shaped(f"tilts/{index}", (5, points.shape[-1]))
            moments.readouts.append(Readout(points, tilt))
        moments.adjustments = Adjustments(
            moments.outputs, [Adjustment(**one) for one in file.calibration(moments.outputs)]
        )
        new = cls(moments)
        new.diagnostics = file.json("diagnostics")
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        custom = structure.custom_objects([self._network, *self._outputs.likelihoods])
        return _unpickle, (type(self), container.packed(self.save), custom)

    def export(
        self,
        path: FilePath,
        input_signature: Tensors | None = None,
        *,
        format: str | None = None,
        temperature: float = 1.0,
    ) -> None:
        """Writes a model that runs without this library, as `Draws.export` does."""
        signature = export.signature_for(self._network, input_signature)
        self._outputs.check(self._moments.program.trace(signature))

        def answer(x: Tensors) -> dict[str, tf.Tensor]:
            y = fusion.guarded(lambda: self._moments.forward(x))
            return export.summarised(self._outputs, self._moments.parameters(y, temperature))

        export.write(path, format, export.holder([self._network], self._outputs), answer, signature)


def _needs_draws(name: str) -> ValueError:
    return ValueError(
        f"`{name}` needs whole draws of the network, and moments hold only each element's own mean "
        f"and variance. Use `model.draw().{name}`."
    )


def _unpickle(cls: type[MomentPredictor], file: Any, custom: dict[str, Any]) -> MomentPredictor:
    return cls.load(file, custom_objects=custom, safe_mode=False)
