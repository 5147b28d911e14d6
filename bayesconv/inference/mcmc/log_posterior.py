"""The unnormalised log posterior of a network, for a batch of weight vectors."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.engine import live
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.inference import noise_scale, subjects
from bayesconv.likelihoods import LikelihoodArgument, Likelihoods
from bayesconv.network import stateful, table
from bayesconv.ops.axes import product, shape_of
from bayesconv.predictors.draws import Draws
from bayesconv.utils import arrays, checks, data, limits
from bayesconv.utils.types import Array, Arrays, Network, Params
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.priors import Normal
from bayesconv.weights.random_weight import check_weights

# So many of the draws are enough to fit a noise scale to.
_NOISE_DRAWS = 32


class LogPosterior:
    """A `target_log_prob_fn` for any TFP kernel: states `[..., size]` give `[...]`.

    A state is all the trainable variables, flattened. Those without a prior of their own get the
    default one. Frozen variables, batch statistics and a noise scale stay as they are. A scale that
    is neither given nor trained is first fitted to the errors of the model's present weights.

    Args:
        model: A `BayesianModel`, a Bayesian network or a stock model.
        x: The training inputs, as arrays.
        y: Their targets.
        likelihood: Needed unless `model` is a `BayesianModel`.

    Attributes:
        size: The length of a state.
        examples: The number of training examples.
    """

    def __init__(
        self, model: Network, x: Arrays, y: Arrays, *, likelihood: LikelihoodArgument | None = None
    ) -> None:
        x, y = data.as_arrays(x), data.to_numpy(y)
        self.examples = data.count([x, y], "x` and `y")
        subject = subjects.prepare(model, likelihood, subjects.with_normalizations, x)
        self.network, self._program = subject.network, Program(subject.network)
        stateful.refuse(self.network, "a sampler")
        self._unfitted, self._batch = subject.outputs, data.Batch(x, y)
        self._unfitted.check(heads := self._program.trace(x).heads)
        plain = Snapshot.at_means(self._program)
        masks = self._unfitted.under_masks(None, plain.masks(x))
        self._unfitted.check_targets(heads, y, masks)
        if noise_scale.is_missing(self._unfitted):
            fitted = noise_scale.fitted(plain, self._unfitted, [self._batch])
            subject = subject._replace(likelihood=fitted)
        self.likelihood, self._outputs = subject.likelihood, subject.outputs
        self._outputs.check(heads)
        self._data = arrays.map_arrays(tf.convert_to_tensor, {"x": x, "y": y, "masks": masks})
        self._free = subjects.trained(self._program)
        self._table = self._program.table_for(self._free)
        defaults = {key: Normal() for key, weight in self._free.items() if weight.prior is None}
        self._priors = table.priors_from(table.with_priors(self._free, defaults))
        self._means = table.means(self._table)
        self._sizes = [math.prod(weight.spec.shape) for weight in self._free.values()]
        self.size = sum(self._sizes)

    def _fitted_scales(self, fitted: Likelihoods) -> list[float]:
        pairs = zip(self._unfitted.likelihoods, self._unfitted.flat(fitted), strict=True)
        return [float(s) for old, new in pairs if old.lacks_scale for s in np.ravel(new.scale)]

    def flatten(self, weights: Mapping[str, Array]) -> tf.Tensor:
        """A dict of weights, `shape + weight shape`, as states `shape + [size]`.

        A stock variable that the dict lacks, as one from `draw_weights` does, keeps its value.
        """
        given = {key: value for key, value in weights.items() if key in self._table}
        given, batch = check_weights(given, {key: self._table[key] for key in given} or self._free)
        random = table.priors_from(self._program.own)
        if missing := [key for key in self._free if key in random and key not in given]:
            raise checks.refuse("weights", f"have the keys {missing} too", sorted(weights))
        whole, pairs = self._at_means(batch) | given, zip(self._free, self._sizes, strict=True)
        return tf.concat([tf.reshape(whole[key], [*batch, size]) for key, size in pairs], -1)

    def _at_means(self, batch: list[Any]) -> Params:
        return {key: tf.broadcast_to(m, [*batch, *m.shape]) for key, m in self._means.items()}

    def unflatten(self, states: Array) -> Params:
        """States `shape + [size]` as a whole dict of weights."""
        states = tf.convert_to_tensor(states)
        if states.shape[-1:] != [self.size]:
            raise ValueError(
                f"`states` must end in an axis of {self.size}. Received: {states.shape}"
            )
        batch = shape_of(states)[:-1]
        parts = zip(self._free.items(), tf.split(states, self._sizes, -1), strict=True)
        free = {key: tf.reshape(part, [*batch, *w.spec.shape]) for (key, w), part in parts}
        return self._at_means(batch) | free

    def initial_states(
        self, chains: int, seed: int | None = None, jitter: float = 0.0
    ) -> tf.Tensor:
        """`[chains, size]`: draws from the layers' posteriors, plus noise of scale `jitter`."""
        base, chains = as_seed(seed), limits.chains(chains)
        states = self.flatten({key: w.draw(base, key, 0, chains) for key, w in self._free.items()})
        return states + jitter * Noise(base, "jitter", 0, chains, states.dtype).normal([self.size])

    @tf.autograph.experimental.do_not_convert
    def __call__(self, states: Array | Mapping[str, Array], rows: Array | None = None) -> tf.Tensor:
        """The log prior plus the log-likelihood; given `rows`, estimated from those examples.

        `states` may also be a dict of weights.
        """
        states = (
            self.flatten(states) if isinstance(states, Mapping) else tf.convert_to_tensor(states)
        )
        *batch, size = shape_of(states)
        weights = self.unflatten(tf.reshape(states, [product(batch), size]))
        taken = self._data
        if rows is not None:
            taken = arrays.map_arrays(lambda a: tf.gather(a, rows), taken)
        x, y, masks = taken["x"], taken["y"], taken["masks"]
        outputs = live.run(self._program, self._table, x, weights, product(batch))
        params = self._outputs.parameters(outputs)
        terms = self._outputs.log_likelihood(params, self._outputs.observe(params, y, masks))
        total = tf.cast(tf.reduce_mean(terms, 1) * self.examples, states.dtype)
        for key, prior in self._priors.items():
            total += prior.total_log_prob(weights[key])
        return tf.reshape(total, batch)

    def draws(self, states: Array) -> Draws:
        """States `[draws, chains, size]` as `Draws`, whose `origin` is the chain.

        A noise scale that was fitted before sampling is fitted again, to the draws' errors.
        """
        weights, likelihood = self.unflatten(states), self.likelihood
        if noise_scale.is_missing(self._unfitted):
            flat = {k: tf.reshape(w, [-1, *self._means[k].shape]) for k, w in weights.items()}
            some = {k: w[:: math.ceil(len(w) / _NOISE_DRAWS)] for k, w in flat.items()}
            snapshot = Snapshot.take(self._program, WeightSource.holding(some))
            likelihood = noise_scale.fitted(snapshot, self._unfitted, [self._batch], False)
            before, after = map(self._fitted_scales, (self.likelihood, likelihood))
            if np.max(np.divide(before, after)) > 2:
                warnings.warn(
                    f"The chains ran under the noise scale {before} of the model's first weights, "
                    f"but fit the targets to {after}, so the draws are too wide. Train the model "
                    "first, or give the scale, as in `Gaussian(0.1)`.",
                    stacklevel=3,
                )
        return Draws(self.network, weights, likelihood)

    def predictions(self, draws: Draws, examples: int = 32) -> np.ndarray:
        """Each draw's predictive means on some training examples: `[len(draws), values]`."""
        rows = np.linspace(0, self.examples - 1, min(examples, self.examples)).astype(int)
        params = self._outputs.parameters(draws(data.take(self._batch.x, rows)))
        pairs = zip(self._outputs.likelihoods, params, strict=True)
        return np.concatenate([np.reshape(one.mean(p), (len(draws), -1)) for one, p in pairs], 1)


def least_fitted_scale(target: LogPosterior) -> float:
    """The least of the noise scales that `target` has fitted; 1 if none is under that."""
    return min([1.0, *target._fitted_scales(target.likelihood)])
