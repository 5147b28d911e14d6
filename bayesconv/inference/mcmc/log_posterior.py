"""The unnormalised log posterior of a network, for a batch of weight vectors."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.engine import linearity
from bayesconv.inference import subjects
from bayesconv.inference.mcmc.sampled_noise import SampledNoise
from bayesconv.inference.training_set import TrainingSet
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import stateful, table
from bayesconv.ops.axes import product, shape_of
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.predictor import with_schema
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Array, Arrays, Network, Params, Tensors
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.priors import Normal
from bayesconv.weights.random_weight import check_weights


class LogPosterior:
    """A network's log posterior, as a `target_log_prob_fn` for any MCMC kernel of TFP.

    A state is all the trainable variables, flattened, and then the logarithm of any noise scale
    that was not given. Variables without a prior of their own get `Normal(1.0)`. Frozen variables
    and batch statistics stay as they are.

    Args:
        model: A `BayesianModel`, a Bayesian network or an ordinary model.
        x: The training inputs, as arrays.
        y: Their targets.
        likelihood: Needed unless `model` is a `BayesianModel`.
        sample_weight: A factor on the log-likelihood of each example, or of each element.

    Attributes:
        size: The length of a state.
        sources: For an ordinary model, the key that each weight has there.
        batch: The training examples, as arrays.
        schema: Their form, as they were given.
        data: The network on its training examples.
        examples: The number of training examples.
        outputs: The likelihoods, beside the network's outputs.
        noise: The end of a state, which holds the noise scales.
        priors: The prior of each weight in a state, in their order.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> target = bc.inference.LogPosterior(net, x, y, likelihood="gaussian")
        >>> states = target.initial_states(chains=4, seed=0)  # A weight, a bias and the noise.
        >>> states.shape, target(states).shape
        (TensorShape([4, 3]), TensorShape([4]))
    """

    # Whether the network is inside layers that take the data to sizes of about 1.
    is_standardized = False

    def __init__(
        self,
        model: Network,
        x: Arrays,
        y: Arrays,
        *,
        likelihood: LikelihoodArgument | None = None,
        sample_weight: Arrays | None = None,
    ) -> None:
        self.schema = subjects.schema_of(model, x, y)
        x, y, sample_weight = self.schema.weighted(x, y, sample_weight)
        self.batch = batch = data.Batch(data.as_arrays(x), data.to_numpy(y), sample_weight)
        self.examples = data.count([batch.x, batch.y], "x` and `y")
        subject = subjects.prepare(model, likelihood, subjects.unfrozen, batch.x)
        stateful.refuse(subject.network, "a sampler")
        self.network, self.data = subject.network, TrainingSet(subject, batch)
        self.sources = subject.sources
        self.outputs, self._free = self.data.outputs, self.data.free
        defaults = {key: Normal() for key, weight in self._free.items() if weight.prior is None}
        self.priors = table.priors_from(table.with_priors(self._free, defaults))
        self._means = table.means(self.data.table)
        self.noise = SampledNoise(self.outputs, batch.y)
        self._sizes = [math.prod(weight.spec.shape) for weight in self._free.values()]
        self.size = sum(self._sizes) + self.noise.size

    @cached_property
    def is_linear(self) -> bool:
        """Whether the network's outputs are linear in the weights of a state."""
        return linearity.is_linear(self.data.program, self._free, self.data.x)

    @property
    def spare_targets(self) -> float:
        """The degrees of freedom that the weights leave to the worst served noise scale."""
        return max(self.noise.targets.min(initial=math.inf) - sum(self._sizes), 1)

    def pieces(self) -> list[tf.Tensor]:
        """The examples' rows, in pieces of which one chain's pass fits the memory."""
        spans = data.spans(self.examples, self.data.piece)
        return [tf.range(start, start + count, dtype=tf.int64) for start, count in spans]

    def flatten(self, weights: Mapping[str, Array]) -> tf.Tensor:
        """Turns a dict of weights into states.

        Args:
            weights: Each key's `shape + weight shape`. An ordinary variable that the dict lacks
                keeps its value, and so does a noise scale.

        Returns:
            States `shape + [size]`.
        """
        given = {key: value for key, value in weights.items() if key in self.data.table}
        given, batch = check_weights(
            given, {key: self.data.table[key] for key in given} or self._free
        )
        random = table.priors_from(self.data.program.own)
        if missing := [key for key in self._free if key in random and key not in given]:
            raise checks.refuse("weights", f"have the keys {missing} too", sorted(weights))
        whole, pairs = self._at_means(batch) | given, zip(self._free, self._sizes, strict=True)
        parts = [tf.reshape(whole[key], [*batch, size]) for key, size in pairs]
        noise = tf.broadcast_to(
            tf.cast(self.noise.first, parts[0].dtype), [*batch, self.noise.size]
        )
        return tf.concat([*parts, noise], -1)

    def _at_means(self, batch: list[Any]) -> Params:
        return {key: tf.broadcast_to(m, [*batch, *m.shape]) for key, m in self._means.items()}

    def split(self, states: Array) -> list[tf.Tensor]:
        """Cuts states into the part of each weight, and then that of the noise.

        Args:
            states: Flattened weights, `shape + [size]`.
        """
        states = tf.convert_to_tensor(states)
        if states.shape[-1:] != [self.size]:
            raise ValueError(
                f"`states` must end in an axis of {self.size}. Received: {states.shape}"
            )
        return tf.split(states, [*self._sizes, self.noise.size], -1)

    def unflatten(self, states: Array) -> Params:
        """Turns states into a whole dict of weights, for `bayesconv.apply`.

        Args:
            states: Flattened weights, `shape + [size]`.
        """
        *parts, noise = self.split(states)
        batch, pairs = shape_of(noise)[:-1], zip(self._free.items(), parts, strict=True)
        free = {key: tf.reshape(part, [*batch, *w.spec.shape]) for (key, w), part in pairs}
        return self._at_means(batch) | free

    def initial_states(
        self, chains: int, seed: int | None = None, jitter: float = 0.0
    ) -> tf.Tensor:
        """Draws a start for each chain from the layers' posteriors.

        Args:
            chains: How many.
            seed: Fixes them.
            jitter: The standard deviation of further noise on each weight.

        Returns:
            States `[chains, size]`. Each noise scale starts at the errors of its own chain.
        """
        base, chains = as_seed(seed), limits.chains(chains)
        states = self.flatten({key: w.draw(base, key, 0, chains) for key, w in self._free.items()})
        states += jitter * Noise(base, "jitter", 0, chains, states.dtype).normal([self.size])
        return self.with_likeliest_noise(states)

    def with_likeliest_noise(self, states: tf.Tensor) -> tf.Tensor:
        """Moves each state's noise scale to its errors on some of the examples.

        Args:
            states: `[chains, size]`.
        """
        if not self.noise.size:
            return states
        rows = np.random.default_rng(0).permutation(self.examples)[: self.data.piece]
        *weights, noise = self.split(states)
        params = self.outputs.parameters(self.run(states, rows))
        log_scales = self.noise.likeliest(params, self.data.observe(params, rows))
        return tf.concat([*weights, tf.cast(log_scales, noise.dtype)], -1)

    def run(self, states: tf.Tensor, rows: Array | None) -> Tensors:
        """Gives the network's outputs, `[draws, n, ...]`.

        Args:
            states: `[draws, size]`.
            rows: The indices of some training examples; None for all.
        """
        return self.data.run(self.unflatten(states), rows)

    def log_likelihood(self, states: tf.Tensor, rows: Array | None) -> tf.Tensor:
        """Gives the log-likelihood of each example, `[draws, n]`.

        Args:
            states: `[draws, size]`.
            rows: The examples' indices, or None for all. With `[draws, n]`, each state has its own.
        """
        params = self.outputs.parameters(self.run(states, rows))
        return self.data.log_likelihood(self.noise.applied(params, self.split(states)[-1]), rows)

    def log_prior(self, states: tf.Tensor) -> tf.Tensor:
        """Gives the log prior of each state.

        Args:
            states: Flattened weights, `shape + [size]`.
        """
        weights = self.unflatten(states)
        terms = [prior.total_log_prob(weights[key]) for key, prior in self.priors.items()]
        return tf.add_n(terms) + self.noise.log_prior(self.split(states)[-1])

    @tf.autograph.experimental.do_not_convert
    def __call__(self, states: Array | Mapping[str, Array], rows: Array | None = None) -> tf.Tensor:
        """Gives the log prior plus the log-likelihood.

        Args:
            states: `shape + [size]`, or a dict of weights.
            rows: Estimate the log-likelihood from these examples alone.

        Returns:
            A tensor of `shape`.
        """
        states = (
            self.flatten(states) if isinstance(states, Mapping) else tf.convert_to_tensor(states)
        )
        *batch, size = shape_of(states)
        states = tf.reshape(states, [product(batch), size])
        terms = self.log_likelihood(states, None if rows is None else tf.convert_to_tensor(rows))
        total = tf.cast(tf.reduce_mean(terms, 1) * self.examples, states.dtype)
        return tf.reshape(total + self.log_prior(states), batch)

    def draws(self, states: Array) -> Draws:
        """Turns the states of a run into `Draws`, each with its own noise scale.

        Args:
            states: `[draws, chains, size]`.

        Returns:
            Draws whose `origin` is the chain.
        """
        likelihood = self.noise.likelihoods(np.asarray(self.split(states)[-1]))
        return with_schema(Draws(self.network, self.unflatten(states), likelihood), self.schema)

    def predictions(self, draws: Draws, examples: int = 32) -> np.ndarray:
        """Gives each draw's predictive means on some training examples, to judge the mixing by.

        Args:
            draws: The result of the method `draws`.
            examples: The most examples to predict.

        Returns:
            `[len(draws), values]`.
        """
        rows = np.linspace(0, self.examples - 1, min(examples, self.examples)).astype(int)
        params = self.outputs.parameters(draws(data.take(self.data.x, rows)))
        pairs = zip(self.outputs.likelihoods, params, strict=True)
        return np.concatenate([np.reshape(one.mean(p), (len(draws), -1)) for one, p in pairs], 1)
