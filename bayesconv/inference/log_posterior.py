"""The unnormalised log posterior of a network, for a batch of weight vectors."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.inference import common
from bayesconv.ops.axes import product, shape_of
from bayesconv.prediction.draws import Draws
from bayesconv.prediction.outputs import Heads
from bayesconv.runtime import functions as network
from bayesconv.runtime import passes
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.structure import Layer
from bayesconv.utils import checks, data
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.spec import Params


class LogPosterior:
    """A `target_log_prob_fn` for any TFP kernel: states `[..., size]` give `[...]`, in one pass.

    A state is all the weights that have a prior, flattened. Stock layers, batch normalisation and a
    learned noise scale stay as they are.

    Args:
        model: A `BayesianModel`, a network of our layers, or a stock model, whose convolutional
            and dense layers then get the default prior.
        x: The training inputs, as arrays.
        y: Their targets.
        likelihood: Needed unless `model` is a `BayesianModel`.

    Attributes:
        size: The length of a state.
        examples: The number of training examples.
    """

    def __init__(self, model: Layer, x: Any, y: Any, *, likelihood: Any = None) -> None:
        self.network, self.likelihood = common.prepare(model, likelihood)
        self._engine, self._heads = Engine.of(self.network), Heads(self.network, self.likelihood)
        x, y = data.as_arrays(x), data.map_arrays(np.asarray, y)
        self.examples = data.count([x, y], "x` and `y")
        self._heads.check_targets(x, y)
        self._data = keras.tree.map_structure(tf.convert_to_tensor, (x, y))
        self._means = network.mean_weights(self.network)
        self._free = {key: w for key, w in self._engine.weights.items() if w.prior is not None}
        self._sizes = [math.prod(weight.spec.shape) for weight in self._free.values()]
        self.size = sum(self._sizes)

    def flatten(self, weights: Mapping[str, Any]) -> tf.Tensor:
        """A dict of weights, `shape + weight shape`, as states `shape + [size]`."""
        parts = [
            tf.reshape(weights[key], [*shape_of(weights[key])[: -len(weight.spec.shape)], size])
            for (key, weight), size in zip(self._free.items(), self._sizes, strict=True)
        ]
        return tf.concat(parts, -1)

    def unflatten(self, states: Any) -> Params:
        """States `shape + [size]` as a whole dict of weights."""
        states = tf.convert_to_tensor(states)
        if states.shape[-1:] != [self.size]:
            raise ValueError(
                f"`states` must end in an axis of {self.size}. Received: {states.shape}"
            )
        batch = shape_of(states)[:-1]
        parts = dict(zip(self._free, tf.split(states, self._sizes, -1), strict=True))
        return {
            key: tf.reshape(parts[key], [*batch, *mean.shape])
            if key in parts
            else tf.broadcast_to(mean, [*batch, *mean.shape])
            for key, mean in self._means.items()
        }

    def initial_states(
        self, chains: int, seed: int | None = None, jitter: float = 0.0
    ) -> tf.Tensor:
        """`[chains, size]`: draws from the layers' posteriors, plus noise of scale `jitter`."""
        fixed = as_seed(seed)
        states = self.flatten(
            network.draw_weights(self.network, checks.integer(chains, "chains"), fixed)
        )
        return states + jitter * Noise(fixed, "jitter", 0, chains, states.dtype).normal([self.size])

    @tf.autograph.experimental.do_not_convert
    def __call__(self, states: Any, rows: Any = None) -> tf.Tensor:
        """The log prior plus the log-likelihood; given `rows`, estimated from those examples.

        `states` may also be a dict of weights.
        """
        states = (
            self.flatten(states) if isinstance(states, Mapping) else tf.convert_to_tensor(states)
        )
        *batch, size = shape_of(states)
        weights = self.unflatten(tf.reshape(states, [product(batch), size]))
        x, y = self._data
        if rows is not None:
            x, y = keras.tree.map_structure(lambda a: tf.gather(a, rows), self._data)
        outputs = passes.run_folded(self.network, self._engine.layers, x, weights, product(batch))
        params = self._heads.parameters(outputs)
        terms = self._heads.log_likelihood(params, self._heads.observe(params, y))
        total = tf.cast(tf.reduce_mean(terms, 1) * self.examples, states.dtype)
        for key, weight in self._free.items():
            total += weight.prior.total_log_prob(weights[key])  # type: ignore[union-attr]
        return tf.reshape(total, batch)

    def draws(self, states: Any) -> Draws:
        """States `[draws, chains, size]` as `Draws`, whose `origin` is the chain."""
        return Draws(self.network, self.unflatten(states), self.likelihood)

    def predictions(self, draws: Draws, examples: int = 32) -> np.ndarray:
        """Each draw's predictive means on some training examples: `[len(draws), values]`."""
        rows = np.linspace(0, self.examples - 1, min(examples, self.examples)).astype(int)
        x = keras.tree.map_structure(lambda a: np.asarray(a)[rows], self._data[0])
        found = keras.tree.flatten(draws.predict_distribution(x, keep_draws=True, verbose=False))
        means = [
            np.reshape(p.likelihood.mean(tf.constant(p.draws)), (len(draws), -1)) for p in found
        ]
        return np.concatenate(means, 1)
