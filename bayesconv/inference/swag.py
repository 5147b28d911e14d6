"""SWAG: a Gaussian fitted to the iterates of SGD (Maddox et al. 2019)."""

import collections
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.conversion import convert as conversion
from bayesconv.inference import common
from bayesconv.layers.base import RandomLayer
from bayesconv.layers.normalization import STATISTICS, BatchNormalization
from bayesconv.prediction.draws import Draws
from bayesconv.runtime import functions as network
from bayesconv.runtime import passes, structure
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.weight_source import WeightSource
from bayesconv.utils import checks, data
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import Params

_STOCK_WEIGHTS = ("kernel", "depthwise_kernel", "pointwise_kernel", "bias", "gamma", "beta")


def _iterate(model: Layer) -> dict[str, np.ndarray]:
    """The trained weights by key, from our layers or from their stock namesakes."""
    net = structure.unwrap(model)
    if structure.holds_random_layers(net):
        values = network.mean_weights(net)
    else:
        values = {
            place + name: getattr(layer, name)
            for place, layer in structure.walk(net).items()
            for name in _STOCK_WEIGHTS
            if type(layer) in conversion.OURS and getattr(layer, name, None) is not None
        }
    return {
        k: np.array(v.numpy(), "float64") for k, v in values.items() if not k.endswith(STATISTICS)
    }


class SWAG(keras.callbacks.Callback):
    """Collects weights during `fit`, for `draw`. Train with SGD at a constant, high rate.

    Args:
        start_epoch: The first epoch, from 0, at which to collect.
        every: Collect every so many steps; by default at the end of each epoch.
        rank: How many of the latest deviations make the covariance's low-rank half.
    """

    def __init__(self, start_epoch: int = 0, *, every: int | None = None, rank: int = 20) -> None:
        super().__init__()
        self.start_epoch = checks.integer(start_epoch, "start_epoch", 0)
        self.every = checks.optional_integer(every, "every")
        self._recent: Any = collections.deque(maxlen=checks.integer(rank, "rank", 2))
        self._mean: dict[str, Any] = collections.defaultdict(float)
        self._squares: dict[str, Any] = collections.defaultdict(float)
        self._count = self._steps = 0
        self._started = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._started = epoch >= self.start_epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += self._started
        if self._started and self.every and self._steps % self.every == 0:
            self._collect()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._started and not self.every:
            self._collect()

    def _collect(self) -> None:
        self._count += 1
        iterate = _iterate(self.model)
        for key, value in iterate.items():
            step = value - self._mean[key]
            self._mean[key] = self._mean[key] + step / self._count
            self._squares[key] = self._squares[key] + step * (value - self._mean[key])
        self._recent.append({key: value.astype("float32") for key, value in iterate.items()})

    def draw(
        self,
        draws: int = 32,
        seed: int | None = None,
        *,
        x: Any = None,
        likelihood: Any = None,
        batch_size: int = 256,
    ) -> Draws:
        """Draws whose covariance is half the iterates' diagonal and half their low-rank part.

        Args:
            draws: How many draws.
            seed: Fixes them.
            x: Training inputs, needed with batch normalisation: each draw's statistics are
                measured anew on them. A few thousand examples are enough.
            likelihood: Needed unless the model is a `BayesianModel`.
            batch_size: Examples per step of that measurement.
        """
        if self._count < 2:
            raise ValueError(
                "SWAG needs at least 2 iterates: train past `start_epoch`, or lower `every`. "
                f"Received: {self._count}"
            )
        net, likelihood = common.prepare(self.model, likelihood, split_statistics=True)
        means = network.mean_weights(net)
        keys, rank = [key for key in means if key in self._mean], len(self._recent)
        means |= {key: tf.cast(self._mean[key], means[key].dtype) for key in keys}
        scales = {key: np.float32(np.sqrt(self._squares[key] / (2 * self._count))) for key in keys}
        factors = {
            key: np.array([w[key] - self._mean[key] for w in self._recent], "float32")
            / math.sqrt(2 * (rank - 1))
            for key in keys
        }

        def deviations(noise_of: Callable[[str], Noise]) -> Params:
            shared = noise_of("low rank").normal([rank])
            return {
                key: noise_of(key).normal(scale.shape) * scale
                + tf.tensordot(shared, factors[key], 1)
                for key, scale in scales.items()
            }

        source = common.gaussian_draws(net, means, deviations, draws, seed)
        return common.as_draws(net, _with_statistics(net, source, x, batch_size), likelihood)


def _with_statistics(net: Layer, source: WeightSource, x: Any, batch_size: int) -> WeightSource:
    """`source` with each draw's batch statistics measured on `x`."""
    found: dict[str, RandomLayer] = structure.random_layers(net)
    trained = {place: layer for place, layer in structure.walk(net).items() if layer.trainable}
    if stock := [
        n.name for n in trained.values() if isinstance(n, keras.layers.BatchNormalization)
    ]:
        raise ValueError(
            "Each SWAG draw needs its own batch statistics, so the network must use "
            f"`bayesconv.layers.BatchNormalization`. Received: the stock layers {stock}"
        )
    norms = {
        place: layer for place, layer in trained.items() if isinstance(layer, BatchNormalization)
    }
    if not norms:
        return source
    if x is None:
        raise checks.refuse("x", "hold training inputs for a network with batch normalisation", x)
    x = data.concatenate(list(data.blocks(x)))

    @tf.function(autograph=False, reduce_retracing=True)
    def measure(batch: Any, weights: Params) -> dict[str, tf.Tensor]:
        current = Pass(structure.by_layer(found, weights), 1)
        passes.run(net, batch, current, training=True)
        return {place: tf.concat(current.statistics[layer], 0) for place, layer in norms.items()}

    spans, measured = data.spans(data.count(x), batch_size), collections.defaultdict(list)
    for index in range(source.size):
        weights = source.take(index, 1)
        parts = [measure(data.take(x, slice(a, a + n)), weights) for a, n in spans]
        for place in norms:
            means, variances = np.stack([part[place] for part in parts], 1)
            mean = np.average(means, 0, [n for _, n in spans])
            variance = np.average(variances + (means - mean) ** 2, 0, [n for _, n in spans])
            for name, value in zip(STATISTICS, (mean, variance), strict=True):
                measured[place + name].append(value.astype(means.dtype))
    own = WeightSource.holding({key: tf.stack(values) for key, values in measured.items()})
    return replace(source, take=lambda *span: source.take(*span) | own.take(*span))
