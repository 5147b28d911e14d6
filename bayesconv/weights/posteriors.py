"""The variational families, and the base class that a user extends."""

import math
from typing import Any

import tensorflow as tf

from bayesconv.ops.axes import Size, is_one
from bayesconv.utils import checks, config, lazy
from bayesconv.utils.types import Distribution, Params
from bayesconv.weights.noise import Noise, gaussian
from bayesconv.weights.priors import Prior
from bayesconv.weights.spec import WeightSpec
from bayesconv.weights.units import Units

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # The entropy of N(0, 1).
# A first standard deviation that is small beside most first means, so training starts as usual.
DEFAULT_SCALE = 0.01
# A bound of 1 lets each weight's noise reach this over the root of its fan-in: the first number for
# any dataset, plus the second for each example. `docs/variational.md` gives the whole formula.
_LEAST_NOISE, _NOISE_PER_EXAMPLE = 0.6, 1e-4
# On very little data a network memorises by growing its weights until that noise no longer matters.
# So the noise may also reach this share of their size, a share that fades beyond so many examples.
_RELATIVE_NOISE, _FEW_EXAMPLES = 0.8, 200.0
# Biases, gains and embeddings have no fan-in to spread their noise over, so they get this one.
_NOMINAL_FAN_IN = 100


class Posterior(config.Configurable):
    """The base of all posteriors. A subclass needs `build`, `sample` and `entropy`.

    The methods take `params`, the current values of what `build` returned. These may have one extra
    leading axis, for members or draws, so index them from the end.

    Attributes:
        spec: The weight's `name`, `shape`, `dtype` and `fan_in`; set on each weight's own copy.
        fixed: The names among `params` that training leaves alone.
        factorized: Whether entries are independent and symmetric about the mean, which Flipout and
            local reparameterisation need. If so, `variance` must be implemented.

    Examples:
        >>> import numpy as np
        >>> import tensorflow as tf
        >>> import bayesconv as bc
        >>> class Box(bc.posteriors.Posterior):  # Each weight is uniform around its mean.
        ...     def build(self, initial):
        ...         return {"mean": initial, "log_width": tf.zeros_like(initial) - 4}
        ...
        ...     def sample(self, params, noise):
        ...         offsets = noise.uniform(self.spec.shape) - 0.5
        ...         return params["mean"] + tf.exp(params["log_width"]) * offsets
        ...
        ...     def entropy(self, params):
        ...         return tf.reduce_sum(params["log_width"])
        >>> bc.layers.Dense(2, posterior=Box())(np.ones((1, 4))).shape
        TensorShape([1, 2])
    """

    spec: WeightSpec
    units: Units | None = None
    fixed: tuple[str, ...] = ()
    factorized = False

    def build(self, initial: tf.Tensor) -> Params:
        """Gives the initial parameters, by name.

        `"mean"` is required, and takes the layer's regulariser and constraint.

        Args:
            initial: The weight's initial value.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `build`.")

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        """Draws `[noise.count] + shape`, differentiably in `params`.

        Args:
            params: The current values of what `build` returned.
            noise: The source of all randomness. Its numbers are `[noise.count] + shape`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `sample`.")

    def mean(self, params: Params) -> tf.Tensor:
        """The mean of each entry.

        Args:
            params: The current values of what `build` returned.
        """
        return params["mean"]

    def variance(self, params: Params) -> tf.Tensor:
        """The variance of each entry.

        Args:
            params: The current values of what `build` returned.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement `variance`.")

    def entropy(self, params: Params) -> tf.Tensor:
        """A scalar: the entropy, summed over everything in `params`.

        Args:
            params: The current values of what `build` returned.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `entropy` or `kl`.")

    def expected_log_prior(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        """The mean of each entry's log prior; by default estimated from one draw.

        Args:
            params: The current values of what `build` returned.
            prior: The weight's prior.
            noise: The source of all randomness. Its numbers are `[noise.count] + shape`.
        """
        return prior.log_prob(self.sample(params, noise))

    def kl(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        """A scalar: the KL divergence to `prior`, summed over everything in `params`.

        Args:
            params: The current values of what `build` returned.
            prior: The weight's prior.
            noise: The source of all randomness. Its numbers are `[noise.count] + shape`.
        """
        return -self.entropy(params) - tf.reduce_sum(self.expected_log_prior(params, prior, noise))

    def distribution(self, params: Params) -> Distribution:
        """A TFP distribution whose event is the whole weight.

        Args:
            params: The current values of what `build` returned.
        """
        return self._distribution(params)

    def _distribution(self, params: Params, **methods: Any) -> Distribution:
        from bayesconv.interop.distributions import WeightDistribution

        name, shape, dtype, _ = self.spec
        batch = params["mean"].shape[: params["mean"].shape.rank - len(shape)]

        def sample(n: Size, seed: tf.Tensor) -> tf.Tensor:
            return self.draw(params, Noise(seed, name, 0, n * math.prod(batch), dtype))

        methods["sample"] = sample
        methods |= {"mean": lambda: self.mean(params), "variance": lambda: self.variance(params)}
        return WeightDistribution(batch, shape, dtype, type(self).__name__, **methods)

    def per_draw(self, params: Params, start: Size, count: Size) -> Params:
        """With members, the parameters of each draw: draw `i` has those of member `i mod E`.

        Args:
            params: The current values of what `build` returned.
            start: The number of the first draw.
            count: How many draws.
        """
        if params["mean"].shape.rank == len(self.spec.shape):
            return params
        members = params["mean"].shape[0]
        if isinstance(start, int) and isinstance(count, int) and (start, count) == (0, members):
            return params
        if isinstance(start, int):
            # Training comes this way: `gather` would hand the optimiser sparse gradients.
            first = start % members
            repeats = (first + count + members - 1) // members
            return {
                name: tf.tile(v, [repeats] + [1] * (v.shape.rank - 1))[first : first + count]
                for name, v in params.items()
            }
        # XLA needs the ends of a range to be constants.
        index = (start + tf.cast(tf.range(count), start.dtype)) % members
        return {name: tf.gather(value, index) for name, value in params.items()}

    def draw(self, params: Params, noise: Noise) -> tf.Tensor:
        """`sample`, with the members taking turns.

        Args:
            params: The current values of what `build` returned.
            noise: The source of all randomness. Its numbers are `[noise.count] + shape`.
        """
        return self.sample(self.per_draw(params, noise.start, noise.count), noise)

    def ceilings(self, params: Params, examples: tf.Tensor) -> Params:
        """The most that training may raise some of the parameters to, by name.

        Args:
            params: The current values of what `build` returned.
            examples: The number of training examples.
        """
        return {}

    def narrowed(self, params: Params, factor: float | tf.Tensor) -> Params:
        """The parameters that change when each entry's deviation is multiplied by `factor`.

        `BayesianModel.update` leaves a posterior alone that returns none.

        Args:
            params: The current values of what `build` returned.
            factor: A number, or one for each entry.
        """
        return {}

    def pulled(self, params: Params, pull: tf.Tensor) -> Params:
        """`params` as the KL is to see them early in training.

        Args:
            params: The current values of what `build` returned.
            pull: The share of its gradient with which the prior pulls at the means, from 0 to 1.
        """
        return params

    def for_bias(self) -> "Posterior":
        """The posterior of the bias, where a layer is given none."""
        return MeanField()


@config.register
class Point(Posterior):
    """One value, as in an ordinary layer. It adds `-log prior` to the loss in place of a KL.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(2, posterior=bc.posteriors.Point())
        >>> np.array_equal(layer(np.ones((1, 4))), layer(np.ones((1, 4))))
        True
    """

    factorized = True

    def build(self, initial: tf.Tensor) -> Params:
        return {"mean": initial}

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        # A reshape copies nothing, and has a simpler gradient.
        repeat = tf.reshape if is_one(noise.count) else tf.broadcast_to
        return repeat(params["mean"], [noise.count, *self.spec.shape])

    def variance(self, params: Params) -> tf.Tensor:
        return tf.zeros_like(params["mean"])

    def kl(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        return -tf.reduce_sum(prior.log_prob(params["mean"]))

    def distribution(self, params: Params) -> Distribution:
        return lazy.tfd().Independent(
            lazy.tfd().Deterministic(params["mean"]), len(self.spec.shape)
        )

    def for_bias(self) -> Posterior:
        return Point()


@config.register
class MeanField(Posterior):
    """Independent Gaussian entries. The layers' default is `MeanField(bound=1.0)`.

    Args:
        initial_scale: The standard deviation at the start.
        relative_scale: Start each entry at `relative_scale * |mean|` where that is larger.
        bound: Training holds each standard deviation under `largest_scale`, which is in proportion
            to this. With None, a long run on little data lets the noise drown the network.
        gain: A standard deviation is `exp(gain * raw_scale)`, so Adam moves its logarithm this much
            faster than a mean. A weights file must be loaded under the gain that wrote it.

    References:
        Blundell et al. (2015). Weight uncertainty in neural networks.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(1, posterior=bc.posteriors.MeanField(0.05))
        >>> layer.build((None, 4))
        >>> round(float(layer.kernel_posterior.stddev()[0, 0]), 3)
        0.05
    """

    factorized = True

    def __init__(
        self,
        initial_scale: float = DEFAULT_SCALE,
        *,
        relative_scale: float = 0.0,
        bound: float | None = None,
        gain: float = 1.3,
    ) -> None:
        self.initial_scale = checks.positive(initial_scale, "initial_scale")
        self.relative_scale = checks.positive(relative_scale, "relative_scale", or_zero=True)
        self.bound = None if bound is None else checks.positive(bound, "bound")
        self.gain = checks.positive(gain, "gain")

    def build(self, initial: tf.Tensor) -> Params:
        scale = tf.maximum(self.relative_scale * tf.abs(initial), self.initial_scale)
        return {"mean": initial, "raw_scale": tf.math.log(scale) / self.gain}

    def largest_scale(self, params: Params, examples: float | tf.Tensor) -> tf.Tensor:
        """The bound on this weight's standard deviations; with members, on each one's.

        Args:
            params: The current values of what `build` returned.
            examples: The number of training examples.
        """
        spec, mean = self.spec, self.mean(params)
        examples = tf.cast(examples, mean.dtype)
        has_fan_in = spec.name.endswith("kernel") or (spec.fan_in > 1 and not spec.is_bias)
        fan_in = spec.fan_in if has_fan_in else _NOMINAL_FAN_IN
        largest = (_LEAST_NOISE + _NOISE_PER_EXAMPLE * examples) / math.sqrt(fan_in)
        if has_fan_in:
            square = tf.reduce_mean(tf.square(mean), range(-len(spec.shape), 0), keepdims=True)
            share = _RELATIVE_NOISE * _FEW_EXAMPLES / tf.maximum(examples, _FEW_EXAMPLES)
            largest = tf.maximum(largest, share * tf.sqrt(square))
        unit = 1.0 if self.units is None else self.units.of_bound(spec.dtype)
        return (self.bound or math.inf) * unit * largest

    def narrowed(self, params: Params, factor: float | tf.Tensor) -> Params:
        change = tf.math.log(tf.cast(factor, self.spec.dtype)) / self.gain
        return {"raw_scale": params["raw_scale"] + change}

    def ceilings(self, params: Params, examples: tf.Tensor) -> Params:
        if self.bound is None:
            return {}
        return {"raw_scale": tf.math.log(self.largest_scale(params, examples)) / self.gain}

    def pulled(self, params: Params, pull: tf.Tensor) -> Params:
        if self.bound is None:
            return params
        held = tf.stop_gradient(params["mean"])
        return params | {"mean": held + tf.cast(pull, held.dtype) * (params["mean"] - held)}

    def _log_scale(self, params: Params) -> tf.Tensor:
        return self.gain * params["raw_scale"]

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        return gaussian(noise, self.spec.shape, params["mean"], tf.exp(self._log_scale(params)))

    def variance(self, params: Params) -> tf.Tensor:
        return tf.square(tf.exp(self._log_scale(params)))

    def entropy(self, params: Params) -> tf.Tensor:
        return tf.reduce_sum(self._log_scale(params) + _UNIT_ENTROPY)

    def expected_log_prior(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        exact = prior.expected_log_prob(params["mean"], self.variance(params))
        return super().expected_log_prior(params, prior, noise) if exact is None else exact

    def distribution(self, params: Params) -> Distribution:
        entries = lazy.tfd().Normal(self.mean(params), tf.sqrt(self.variance(params)))
        return lazy.tfd().Independent(entries, len(self.spec.shape))

    def for_bias(self) -> Posterior:
        # A bias's noise does not shrink with the signal, which at first fades with depth. At the
        # kernel's scale it keeps a deep network from starting to learn.
        options: Any = {name: getattr(self, name) for name in ("relative_scale", "bound", "gain")}
        return MeanField(self.initial_scale / 10, **options)


@config.register
class Pruned(MeanField):
    """A mean-field posterior whose masked entries are exactly zero and add no KL."""

    fixed = ("mask",)

    def build(self, initial: tf.Tensor) -> Params:
        return super().build(initial) | {"mask": tf.ones_like(initial)}

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        return params["mask"] * super().sample(params, noise)

    def mean(self, params: Params) -> tf.Tensor:
        return params["mask"] * params["mean"]

    def variance(self, params: Params) -> tf.Tensor:
        return params["mask"] * super().variance(params)

    def kl(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        unmasked = params | {"mask": tf.ones_like(params["mask"])}
        entries = self._log_scale(params) + self.expected_log_prior(unmasked, prior, noise)
        return -tf.reduce_sum(params["mask"] * (entries + _UNIT_ENTROPY))


@config.register
class LowRank(MeanField):
    """A Gaussian whose covariance is diagonal plus `factor.T @ factor`, over one weight tensor.

    Args:
        rank: The number of rows of `factor`.
        initial_scale: The diagonal's standard deviation at the start.
        relative_scale: Start each entry at `relative_scale * |mean|` where that is larger.
        gain: As for `MeanField`.

    References:
        Tomczak et al. (2020). Efficient low rank Gaussian variational inference for neural
        networks.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(2, posterior=bc.posteriors.LowRank(rank=3))
        >>> layer.build((None, 4))
        >>> layer.draw_weights(5)["kernel"].shape
        TensorShape([5, 4, 2])
    """

    factorized = False

    def __init__(
        self,
        rank: int = 2,
        initial_scale: float = DEFAULT_SCALE,
        *,
        relative_scale: float = 0.0,
        gain: float = 1.3,
    ) -> None:
        super().__init__(initial_scale, relative_scale=relative_scale, gain=gain)
        self.rank = checks.integer(rank, "rank")

    def build(self, initial: tf.Tensor) -> Params:
        # Zero is a stationary point of the factor, so it starts small but random.
        shape = [self.rank, math.prod(self.spec.shape)]
        factor = tf.random.normal(shape, stddev=0.1 * self.initial_scale, dtype=initial.dtype)
        return super().build(initial) | {"factor": factor}

    def _unflatten(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.reshape(flat, [-1] * (flat.shape.rank - 1) + list(self.spec.shape))

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        diagonal = super().sample(params, noise)
        # Not `einsum`, which broadcasts wrongly under oneDNN in TensorFlow 2.18.
        shared = tf.matmul(noise.normal([self.rank])[:, None], params["factor"])
        return diagonal + self._unflatten(shared[:, 0])

    def variance(self, params: Params) -> tf.Tensor:
        shared = tf.reduce_sum(tf.square(params["factor"]), -2)
        return super().variance(params) + self._unflatten(shared)

    def narrowed(self, params: Params, factor: float | tf.Tensor) -> Params:
        each = tf.cast(factor, self.spec.dtype) * tf.ones_like(params["mean"])
        shared = params["factor"] * self._flat(each)[..., None, :]
        return super().narrowed(params, factor) | {"factor": shared}

    def _flat(self, values: tf.Tensor) -> tf.Tensor:
        leading = values.shape.rank - len(self.spec.shape)
        return tf.reshape(values, [*values.shape[:leading], -1])

    def entropy(self, params: Params) -> tf.Tensor:
        # The entropy holds half of log det(S² + FᵀF), for the scales S and the factor F. By the
        # matrix determinant lemma that is log det S² + log det(I + GGᵀ), with G = F / S.
        scaled = params["factor"] * self._flat(tf.exp(-self._log_scale(params)))[..., None, :]
        inner = tf.eye(self.rank, dtype=scaled.dtype) + tf.matmul(scaled, scaled, transpose_b=True)
        return super().entropy(params) + 0.5 * tf.reduce_sum(tf.linalg.logdet(inner))

    def distribution(self, params: Params) -> Distribution:
        tfp = lazy.tfp()
        flat = tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance(
            self._flat(params["mean"]),
            self._flat(tf.exp(2 * self._log_scale(params))),
            tf.linalg.matrix_transpose(params["factor"]),
        )
        whole = tfp.bijectors.Reshape(self.spec.shape, flat.event_shape)(flat)
        return self._distribution(params, log_prob=whole.log_prob)


@config.register
class RankOne(Posterior):
    """A point kernel times the outer product of two Gaussian vectors.

    There is one vector for each of the kernel's last two axes. The KL is theirs, to
    `N(1, factor_prior_scale²)`. The layer's `prior` acts on the point kernel, as for `Point`.

    Args:
        initial_scale: The vectors' standard deviation at the start; their means start at 1.
        factor_prior_scale: The standard deviation of the vectors' prior.

    References:
        Dusenberry et al. (2020). Efficient and scalable Bayesian neural nets with rank-1 factors.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(2, posterior=bc.posteriors.RankOne())
        >>> layer.build((None, 4))
        >>> layer.draw_weights(5)["kernel"].shape
        TensorShape([5, 4, 2])
    """

    _SIDES = ("rows", "columns")

    def __init__(self, initial_scale: float = 0.05, factor_prior_scale: float = 0.1) -> None:
        self.initial_scale = checks.positive(initial_scale, "initial_scale")
        self.factor_prior_scale = checks.positive(factor_prior_scale, "factor_prior_scale")

    def _shapes(self) -> list[list[int]]:
        *filters, rows, columns = self.spec.shape
        return [[1] * len(filters) + [rows, 1], [1] * len(filters) + [1, columns]]

    def build(self, initial: tf.Tensor) -> Params:
        if len(self.spec.shape) < 2:
            raise checks.refuse("bias_posterior", "not be RankOne, which needs two axes", self)
        params = {"mean": initial}
        for side, shape in zip(self._SIDES, self._shapes(), strict=True):
            params[f"{side}_mean"] = tf.ones(shape, initial.dtype)
            params[f"{side}_log_scale"] = params[f"{side}_mean"] * math.log(self.initial_scale)
        return params

    def _factors(self, params: Params) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [(params[f"{s}_mean"], tf.exp(params[f"{s}_log_scale"])) for s in self._SIDES]

    def sample(self, params: Params, noise: Noise) -> tf.Tensor:
        rows, columns = (
            mean + scale * noise.normal(shape)
            for (mean, scale), shape in zip(self._factors(params), self._shapes(), strict=True)
        )
        return params["mean"] * (rows * columns)

    def mean(self, params: Params) -> tf.Tensor:
        return params["mean"] * params["rows_mean"] * params["columns_mean"]

    def variance(self, params: Params) -> tf.Tensor:
        # For independent N(a, s²) and N(b, t²), the product's variance is (a²+s²)(b²+t²) - a²b².
        (a, s), (b, t) = self._factors(params)
        return tf.square(params["mean"]) * ((a * t) ** 2 + (b * s) ** 2 + (s * t) ** 2)

    def kl(self, params: Params, prior: Prior, noise: Noise) -> tf.Tensor:
        total = -tf.reduce_sum(prior.log_prob(params["mean"]))
        for mean, scale in self._factors(params):
            ratio, shift = scale / self.factor_prior_scale, (mean - 1) / self.factor_prior_scale
            total += tf.reduce_sum(0.5 * (ratio**2 + shift**2 - 1) - tf.math.log(ratio))
        return total

    def for_bias(self) -> Posterior:
        return Point()


# A posterior or its name; None is the default.
PosteriorArgument = Posterior | str | None

_NAMED = {"mean_field": MeanField, "low_rank": LowRank, "rank_one": RankOne, "point": Point}


def get(identifier: Any, name: str = "posterior") -> Posterior:
    """The posterior that an argument stands for."""
    if identifier is None:
        return MeanField(bound=1.0)
    return config.resolve(identifier, name, Posterior, _NAMED)
