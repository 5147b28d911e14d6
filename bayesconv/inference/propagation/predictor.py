"""What `inference.moments` returns."""

import threading
from typing import Any, NoReturn, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.inference.propagation.gaussian import Moments
from bayesconv.inference.propagation.plan import Plan
from bayesconv.inference.propagation.readout import at_points
from bayesconv.prediction import accumulator, draws_file, export, storage
from bayesconv.prediction.outputs import Outputs
from bayesconv.prediction.prediction import Predictions
from bayesconv.runtime import fusion, structure, tracing
from bayesconv.runtime.program import Program
from bayesconv.runtime.scope import Substitution
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, FilePath, Network, Tensors

_KIND = "MomentPredictor"
# The largest activation of a batch. The rules pass over it many times, so it is kept in the cache.
_ACTIVATION_BYTES, _MAX_BATCH = 2**22, 1024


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

    def __init__(self, network: Network, likelihood: likelihoods.Likelihoods) -> None:
        """Takes over a network and likelihoods that nothing else holds."""
        self.likelihood, self.diagnostics = likelihood, dict[str, float]()
        self._network, self._outputs = network, Outputs(network, likelihood)
        self._program, self._plan = Program.of(network), Plan(network)
        self._axes = self._outputs.like_leaves(
            [each.axis for each in self._outputs.likelihoods], self._plan.outputs
        )
        self._plan.add_corrections(self._axes)
        # For each of the network's outputs, `[points, channels]`.
        self._points: list[np.ndarray] = []
        self._functions = TraceCache()

    def __repr__(self) -> str:
        return f"<MomentPredictor of '{self._network.name}'>"

    def _forward(self, x: Tensors) -> Tensors:
        """Each output at its points, `[points, n, ...]`."""
        plan = self._plan
        with Substitution(plan.constants()):
            inputs = list(map(Moments, plan.in_order(x)))
            values = plan.run(inputs, lambda node, given: node.moments(given))
        each = zip(keras.tree.flatten(plan.outputs), self._points, self._axes, strict=True)
        found = [at_points(values[number], points, axis) for number, points, axis in each]
        return keras.tree.pack_sequence_as(plan.outputs, found)

    def _traced(self, x: Arrays) -> tuple[Any, threading.Lock, int]:
        """The graph for inputs like `x`, its lock, and how many examples to give it at once."""
        self._outputs.check(trace := self._program.trace(x))
        specs = keras.tree.map_structure(lambda a: tracing.spec_of(a, [trace.batch_size]), x)
        function = tf.function(
            lambda x: self._outputs.parameters(self._forward(x)), autograph=False
        )
        largest = max(trace.activation_bytes, trace.output_bytes * max(map(len, self._points)))
        size = trace.batch_size or min(max(_ACTIVATION_BYTES // largest, 1), _MAX_BATCH)
        return function.get_concrete_function(specs), threading.Lock(), size

    def predict_distribution(
        self,
        x: Data,
        *,
        batch_size: int | None = None,
        keep_draws: bool | None = None,
        temperature: float = 1.0,
        verbose: bool = True,
    ) -> Predictions:
        """The `Prediction` for `x`, with the arguments of `Draws.predict_distribution`.

        Its `draws` are fixed points that stand for each element's own distribution. They say
        nothing of how elements vary together, so joint probabilities are refused.
        """
        each, batch_size = (
            self._outputs.likelihoods,
            checks.optional_integer(batch_size, "batch_size"),
        )
        done: list[list[Any]] = [[] for _ in each]
        with progress(None, "Predicting", verbose) as bar:
            for block in data.blocks(x):
                function, lock, size = self._functions.get(
                    tracing.signature(block), lambda block=block: self._traced(block)
                )  # type: ignore[misc]
                total, sums = data.count(block), list[accumulator.Accumulator]()
                for start, count in data.spans(total, batch_size or size):
                    batch = data.to_tensors(data.take(block, rows := slice(start, start + count)))
                    with lock:  # See `fusion`.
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
            [accumulator.join(one, len(p), parts, is_joint=False) for one, p, parts in found]
        )

    def map(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: this needs whole draws."""
        raise _needs_draws("map")

    def rollout(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: this needs whole draws."""
        raise _needs_draws("rollout")

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole."""
        with storage.writing(path, _KIND, self._network) as file:
            draws_file.write_likelihood(file, self._network, self.likelihood)
            file.json("diagnostics", self.diagnostics)
            for index, node in enumerate(self._plan.corrected):
                file.array(f"corrections/{index}", [node.gain, node.shift])
            for index, points in enumerate(self._points):
                file.array(f"points/{index}", points)

    @classmethod
    def load(
        cls, path: FilePath, *, custom_objects: dict[str, Any] | None = None, safe_mode: bool = True
    ) -> Self:
        """Reads what `save` wrote, as `Draws.load` does. Register any rules of yours first."""
        file = storage.Reader(path, _KIND)
        net = file.network(custom_objects, safe_mode)
        new = cls(net, draws_file.read_likelihood(file, net, custom_objects))
        nodes = new._plan.corrected
        file.require(len(file.names("corrections")) == len(nodes), "its corrections do not fit")
        for index, node in enumerate(nodes):
            node.gain, node.shift = file.array(f"corrections/{index}")
        new._points = [file.array(f"points/{index}") for index in range(len(new._axes))]
        new.diagnostics = file.json("diagnostics")
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        custom = structure.custom_objects([self._network, *self._outputs.likelihoods])
        return _unpickle, (type(self), storage.packed(self.save), custom)

    def export(
        self,
        path: FilePath,
        input_signature: Tensors | None = None,
        *,
        format: str = "saved_model",
        temperature: float = 1.0,
    ) -> None:
        """Writes a model that runs without this library, as `Draws.export` does."""
        signature = export.signature_for(self._network, input_signature)
        self._outputs.check(self._program.trace(signature))

        def answer(x: Tensors) -> dict[str, tf.Tensor]:
            y = fusion.guarded(lambda: self._forward(x))
            return export.summarised(self._outputs, self._outputs.parameters(y, temperature))

        export.write(path, format, export.holder([self._network], self._outputs), answer, signature)


def _needs_draws(name: str) -> ValueError:
    return ValueError(
        f"`{name}` needs whole draws of the network, and moments hold only each element's own mean "
        f"and variance. Use `model.draw().{name}`."
    )


def _unpickle(cls: type[MomentPredictor], file: Any, custom: dict[str, Any]) -> MomentPredictor:
    return cls.load(file, custom_objects=custom, safe_mode=False)
