"""SWAG: a Gaussian fitted to the iterates of SGD (Maddox et al. 2019)."""

import collections
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import passes
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.inference import noise_scale, subjects
from bayesconv.inference.gaussian import gaussian_draws
from bayesconv.interop.patching import after_each_step
from bayesconv.layers.normalization import STATISTICS, BatchNormalization
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure, table
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.predictor import with_schema
from bayesconv.utils import checks, data
from bayesconv.utils.types import Arrays, Data, Params, Tensors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.noise import Noise
from bayesconv.weights.random_weight import Table


class SWAG(keras.callbacks.Callback):
    """A callback that fits a Gaussian to the weights that training passes through.

    Train with SGD at a constant, high rate, and then call `draw`.

    Args:
        start_epoch: The first epoch, from 0, at which to collect.
        every: Collect every so many steps; by default at the end of each epoch. While it does,
            `fit` takes its steps one at a time, whatever `steps_per_execution` is.
        rank: How many of the latest deviations make the covariance's low-rank half.

    References:
        Maddox et al. (2019). A simple baseline for Bayesian uncertainty in deep learning.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> net.compile(keras.optimizers.SGD(0.1), "mse")
        >>> swag = bc.inference.SWAG(start_epoch=5, every=1)
        >>> history = net.fit(x, y, epochs=10, callbacks=[swag], verbose=0)
        >>> len(swag.draw(16, x=x, y=y, likelihood="gaussian"))
        16
    """

    def __init__(self, start_epoch: int = 0, *, every: int | None = None, rank: int = 20) -> None:
        super().__init__()
        self.start_epoch = checks.integer(start_epoch, "start_epoch", 0)
        self.every = checks.optional_integer(every, "every")
        self._recent: Any = collections.deque(maxlen=checks.integer(rank, "rank", 2))
        self._mean: dict[str, Any] = collections.defaultdict(float)
        self._squares: dict[str, Any] = collections.defaultdict(float)
        self._count = self._steps = 0
        self._started, self._next_epoch = False, self.start_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch > self._next_epoch:
            warnings.warn(
                f"SWAG has no iterates from before epoch {epoch}, where training resumed, since no "
                f"backup holds them. Train for longer, or accept that with `start_epoch={epoch}`.",
                stacklevel=1,
            )
        self._started = epoch >= self.start_epoch
        self._next_epoch = max(self._next_epoch, epoch + 1)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._started and self.every:
            after_each_step(self.model, self._count_step)

    def _count_step(self) -> None:
        self._steps += 1
        if self.every and self._steps % self.every == 0:
            self._collect()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._started and not self.every:
            self._collect()

    def _collect(self) -> None:
        self._count += 1
        means = table.means(table.trainable(table.all_entries(structure.unwrap(self.model))))
        iterate = {key: np.array(mean, "float64") for key, mean in means.items()}
        # Welford's (1962) running mean, and sum of squared deviations.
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
        x: Data | None = None,
        y: Arrays | None = None,
        likelihood: LikelihoodArgument | None = None,
        batch_size: int = 256,
    ) -> Draws:
        """Draws whose covariance is half the iterates' diagonal and half their low-rank part.

        Args:
            draws: How many draws.
            seed: Fixes them.
            x: Training inputs, needed with batch normalisation: each draw's statistics are measured
                anew on them. A few thousand examples are enough.
            y: Their targets, unless a dataset yields those. They fit a noise scale that is neither
                given nor trained.
            likelihood: Needed unless the model is a `BayesianModel`.
            batch_size: Examples per step of that measurement.

        Returns:
            The draws.

        Raises:
            ValueError: If fewer than two sets of weights were collected.
        """
        if self._count < 2:
            raise ValueError(
                "SWAG needs at least 2 iterates: train past `start_epoch`, or lower `every`. "
                f"Received: {self._count}"
            )
        subject = subjects.prepare(self.model, likelihood, subjects.unfrozen)
        program, rank = subject.program, len(self._recent)
        collected = {key: subject.sources.get(key, key) for key in program.whole}
        collected = {key: source for key, source in collected.items() if source in self._mean}
        momenta = _momenta(program)
        entries = program.table_for([*collected, *momenta])
        means, scales, factors = table.means(entries), {}, {}
        # The covariance is `(diag(variances) + D D' / (rank - 1)) / 2`, for the deviations `D`.
        for key, source in collected.items():
            mean = self._mean[source]
            means[key] = tf.cast(tf.constant(mean), means[key].dtype)
            scales[key] = np.float32(np.sqrt(self._squares[source] / (2 * self._count)))
            recent = np.array([iterate[source] - mean for iterate in self._recent], "float32")
            factors[key] = recent / math.sqrt(2 * (rank - 1))

        def deviations(noise_of: Callable[[str], Noise]) -> Params:
            shared = noise_of("low rank").normal([rank])
            return {
                key: noise_of(key).normal(scale.shape) * scale
                + tf.tensordot(shared, factors[key], 1)
                for key, scale in scales.items()
            }

        drawn = gaussian_draws(entries, means, deviations, draws, seed)
        lacks_noise, schema = noise_scale.is_missing(subject), subjects.schema_of(self.model, x, y)
        is_read = x is not None and (momenta or lacks_noise)
        batches = list(data.labelled(*schema.arranged(x, y))) if is_read else []
        if momenta:
            drawn = _with_statistics(program, entries, momenta, drawn, batches, batch_size)
        snapshot = Snapshot.take(program, drawn).kept()
        if lacks_noise and batches and batches[0].y is not None:
            noise_scale.fit(subject, snapshot, batches)
        noise_scale.warn_if_missing(subject, "Pass `x` and `y`")
        return with_schema(subject.draws(snapshot), schema)


def _momenta(program: Program) -> dict[str, float]:
    """The momentum of each batch statistic that training moves, by key."""
    places = structure.walk(program.net)
    kinds = BatchNormalization | keras.layers.BatchNormalization
    norms = (x for x in places if isinstance(x, kinds) and x.built and x.trainable)
    return {places[x] + name: x.momentum for x in norms if x.momentum < 1 for name in STATISTICS}


def _with_statistics(
    program: Program,
    entries: Table,
    momenta: dict[str, float],
    source: WeightSource,
    batches: list[data.Batch],
    batch_size: int,
) -> WeightSource:
    """`source` with each draw's batch statistics measured on `batches`."""
    if not batches:
        raise checks.refuse("x", "hold training inputs, for the batch normalisation", None)
    pieces = list(data.Batch(data.concatenate([batch.x for batch in batches])).split(batch_size))

    @partial(execution.current().traced, reduce_retracing=True)
    def measure(batch: Tensors, weights: Params, seed: tf.Tensor) -> Params:
        """A batch's statistics `b`, from the update `stored ← m stored + (1 - m) b`."""
        current = Pass(passes.by_weight(entries, weights), 1, needs_gradients=False)
        passes.one_draw(program.net, batch, current, seed=seed, training=True)
        stored = {key: weights[key][0] for key in momenta}
        # A shared layer makes an update at each call, and one that is pinned to inference none.
        kept = {
            key: m**calls for key, m in momenta.items() if (calls := current.writes[entries[key]])
        }
        moves = {key: current.written[entries[key]] - stored[key] for key in kept}
        return {key: stored[key] + moves[key] / (1 - share) for key, share in kept.items()}

    sizes, measured = [data.count(piece.x) for piece in pieces], collections.defaultdict(list)
    for index in range(source.size):
        weights = source.take(index, 1)
        seeds = (tf.constant([index, i * batch_size], tf.int64) for i in range(len(pieces)))
        by_piece = passes.stack([measure(piece.x, weights, next(seeds)) for piece in pieces])
        for place in {key[: key.rfind("/") + 1] for key in by_piece}:
            means, variances = (by_piece[place + name].numpy() for name in STATISTICS)
            mean = np.average(means, 0, sizes)
            # The law of total variance.
            variance = np.average(np.maximum(variances, 0) + (means - mean) ** 2, 0, sizes)
            for name, value in zip(STATISTICS, (mean, variance), strict=True):
                measured[place + name].append(value.astype(means.dtype))
    own = {key: tf.stack(values) for key, values in measured.items()}

    def take(start: int, count: int) -> Params:
        return source.take(start, count) | data.take(own, slice(start, start + count))

    return replace(source, take=take)
