"""The priors, and the base class that a user extends."""

import math
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop.copying import Shared
from bayesconv.utils import checks, config, lazy
from bayesconv.utils.types import Distribution, Params, TensorLike
from bayesconv.weights import tfp_config
from bayesconv.weights.spec import WeightSpec
from bayesconv.weights.units import Units

if TYPE_CHECKING:
    import tensorflow_probability as tfp

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# The priors made from TFP distributions, by their `id`s, which the priors keep in use.
_OF_SOURCE = weakref.WeakValueDictionary[int, Any]()


class Prior(config.Configurable):
    """The base of all priors. A subclass needs only `log_prob`.

    Each weight gets its own copy of the prior, on which two attributes are set.

    Attributes:
        spec: The weight's `name`, `shape`, `dtype` and `fan_in`.
        params: The variables made from what `build` returned. With `members`, each has one more,
            leading, axis.
        fixed: The names among `params` that training leaves alone.

    Examples:
        >>> import numpy as np
        >>> import tensorflow as tf
        >>> import bayesconv as bc
        >>> class Cauchy(bc.priors.Prior):
        ...     def log_prob(self, weights):
        ...         return -tf.math.log(np.pi * (1 + weights**2))
        >>> bc.layers.Dense(2, prior=Cauchy())(np.ones((1, 4))).shape
        TensorShape([1, 2])
    """

    spec: WeightSpec
    params: Params
    units: Units | None = None
    fixed: tuple[str, ...] = ()

    def build(self, initial: tf.Tensor) -> Params:
        """Gives initial values for the prior's own variables, by name.

        Args:
            initial: The weight's initial value.
        """
        return {}

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        """The log-density of each entry.

        Args:
            weights: Values of the weight, `[...] + shape`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `log_prob`.")

    def expected_log_prob(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor | None:
        """The mean of `log_prob` under Gaussian entries, or None where there is no closed form.

        Args:
            mean: The mean of each entry.
            variance: Its variance.
        """
        return None

    def precision(self) -> tf.Tensor | None:
        """One over the variance of Gaussian entries; None for any other prior."""
        return None

    def entries(self) -> Distribution:
        """The scalar TFP distribution of the entries, or None where TFP has none."""
        return None

    def total_log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        """The log-density of whole weights, `[...]`.

        Args:
            weights: Values of the weight, `[...] + shape`.
        """
        return tf.reduce_sum(self.log_prob(weights), list(range(-len(self.spec.shape), 0)))

    def distribution(self, batch: Sequence[int]) -> Distribution:
        """The prior as a TFP distribution whose event is the whole weight.

        Args:
            batch: Its batch shape: the number of members, or empty.
        """
        from bayesconv.interop.distributions import WeightDistribution

        entries = self.entries()
        if entries is None:
            settings = batch, self.spec.shape, self.spec.dtype, type(self).__name__
            return WeightDistribution(*settings, log_prob=self.total_log_prob)
        shape = [*batch, *self.spec.shape]
        if isinstance(entries, lazy.tfd().Normal | lazy.tfd().Laplace):
            # Full-size parameters keep the class, under which TFP looks up its closed-form KLs.
            entries = entries.copy(loc=tf.broadcast_to(entries.loc, shape))
        else:
            entries = lazy.tfd().BatchBroadcast(entries, to_shape=shape)
        return lazy.tfd().Independent(entries, len(self.spec.shape))

    def _constant(self, value: Any) -> tf.Tensor:
        return tf.convert_to_tensor(value, self.spec.dtype)


class _Gaussian(Prior):
    def loc_and_scale(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean of the entries, and their standard deviation."""
        raise NotImplementedError

    def expected_log_prob(self, mean: tf.Tensor, variance: Any) -> tf.Tensor:
        return _normal_log_prob(*self.loc_and_scale(), mean, variance)

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        return _normal_log_prob(*self.loc_and_scale(), weights)

    def precision(self) -> tf.Tensor:
        return self.loc_and_scale()[1] ** -2

    def entries(self) -> Distribution:
        return lazy.tfd().Normal(*self.loc_and_scale())


def _normal_log_prob(loc: Any, scale: tf.Tensor, mean: tf.Tensor, variance: Any = 0.0) -> tf.Tensor:
    """The mean log-density of N(loc, scale²) at a value with this `mean` and `variance`."""
    squared = tf.square(mean - loc) + variance
    return squared * (-0.5 / tf.square(scale)) - (tf.math.log(scale) + _LOG_ROOT_TWO_PI)


def mean_magnitude(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """The mean absolute value of a Gaussian."""
    # The mean of the folded normal: s sqrt(2 / π) exp(-m² / 2s²) + m erf(m / (s sqrt 2)).
    width = tf.sqrt(2 * variance)
    ratio = mean / width
    return width * tf.exp(-tf.square(ratio)) / math.sqrt(math.pi) + mean * tf.math.erf(ratio)


def _check_broadcasts(shape: Sequence[int], spec: WeightSpec, name: str) -> None:
    pairs = zip(reversed(shape), reversed(spec.shape), strict=False)
    if len(shape) > len(spec.shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"The shape of `{name}` must broadcast to that of the {spec.name}, {spec.shape}. "
            f"Received: shape {tuple(shape)}"
        )


@config.register
class Normal(_Gaussian):
    """Independent Gaussian entries. `Normal(1.0, relative=True)` is the layers' default.

    Args:
        scale: The standard deviation.
        loc: The mean: a number, an array of weights, or `"initial"` for the layer's own initial
            weights, which are then kept in a variable.
        fan_in: Divide `scale` by the root of the fan-in. Narrow priors underfit on small data.
        relative: Let the first `fit` of a `BayesianModel` widen it, where the units of the data
            call for weights far above 1. A layer's `priors` show the result.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(1, prior=bc.priors.Normal(1.0, fan_in=True))
        >>> layer.build((None, 4))
        >>> float(layer.kernel_prior.stddev()[0, 0])
        0.5
    """

    fixed = ("loc",)

    def __init__(
        self,
        scale: float = 1.0,
        *,
        loc: TensorLike | str = 0.0,
        fan_in: bool = False,
        relative: bool = False,
    ) -> None:
        self.scale, self.fan_in, self.relative = checks.positive(scale, "scale"), fan_in, relative
        self.loc: Any = loc
        if isinstance(loc, str):
            checks.one_of(loc, "loc", ["initial"])
        else:
            self.loc = np.array(keras.ops.convert_to_numpy(loc), "float64")
            if not np.isfinite(self.loc).all():
                raise checks.refuse("loc", "be finite", loc)
            self._arguments["loc"] = self.loc if self.loc.ndim else float(self.loc)

    def build(self, initial: tf.Tensor) -> Params:
        if isinstance(self.loc, str):
            return {"loc": initial}
        _check_broadcasts(self.loc.shape, self.spec, "loc")
        return {}

    @property
    def is_centred(self) -> bool:
        """Whether the prior's mean is zero."""
        return not isinstance(self.loc, str) and not self.loc.any() and "loc" not in self.params

    def loc_and_scale(self) -> tuple[tf.Tensor, tf.Tensor]:
        scale = self.scale / math.sqrt(self.spec.fan_in) if self.fan_in else self.scale
        if self.relative and self.units is not None:
            scale *= self.units.of_prior(self.spec.dtype)
        return self._constant(self.params.get("loc", self.loc)), self._constant(scale)


@config.register
class EmpiricalBayes(_Gaussian):
    """Zero-mean Gaussian entries, with one scale per weight tensor that is learned.

    The scale follows the weights down, so on small data it can shrink a network to nothing.

    Args:
        initial_scale: The standard deviation at the start.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(1, prior=bc.priors.EmpiricalBayes())
        >>> layer.build((None, 4))
        >>> "kernel_prior_log_scale" in [variable.name for variable in layer.trainable_weights]
        True
    """

    def __init__(self, initial_scale: float = 1.0) -> None:
        self.initial_scale = checks.positive(initial_scale, "initial_scale")

    def build(self, initial: tf.Tensor) -> Params:
        log_scale = self._constant(math.log(self.initial_scale))
        return {"log_scale": tf.fill([1] * len(self.spec.shape), log_scale)}

    def loc_and_scale(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self._constant(0.0), tf.exp(self.params["log_scale"])


@config.register
class Laplace(Prior):
    """Independent entries with density proportional to `exp(-|w| / scale)`.

    Args:
        scale: The mean absolute value of an entry.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(1, prior=bc.priors.Laplace(0.5))
        >>> layer.build((None, 4))
        >>> round(float(layer.kernel_prior.variance()[0, 0]), 2)
        0.5
    """

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = checks.positive(scale, "scale")

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        return -tf.abs(weights) / self.scale - math.log(2 * self.scale)

    def expected_log_prob(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        return self.log_prob(mean_magnitude(mean, variance))

    def entries(self) -> Distribution:
        return lazy.tfd().Laplace(self._constant(0.0), self.scale)


@config.register
class ScaleMixture(Prior):
    """A wide and a narrow zero-mean Gaussian, mixed per entry.

    Args:
        wide: The first standard deviation.
        narrow: The second.
        weight: The probability of the first.

    References:
        Blundell et al. (2015). Weight uncertainty in neural networks.

    Examples:
        >>> import bayesconv as bc
        >>> layer = bc.layers.Dense(1, prior=bc.priors.ScaleMixture(wide=2.0, weight=0.25))
        >>> layer.build((None, 4))
        >>> round(float(layer.kernel_prior.variance()[0, 0]), 2)
        1.0
    """

    def __init__(self, wide: float = 1.0, narrow: float = 0.0025, weight: float = 0.5) -> None:
        self.scales = [checks.positive(wide, "wide"), checks.positive(narrow, "narrow")]
        self.weights = [checks.fraction(weight, "weight"), 1 - weight]

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        terms = [
            math.log(weight) + _normal_log_prob(0.0, self._constant(scale), weights)
            for weight, scale in zip(self.weights, self.scales, strict=True)
        ]
        return tf.reduce_logsumexp(tf.stack(terms), 0)

    def entries(self) -> Distribution:
        tfd = lazy.tfd()
        choice = tfd.Categorical(probs=self._constant(self.weights))
        return tfd.MixtureSameFamily(choice, tfd.Normal(0.0, self._constant(self.scales)))


@config.register
class Horseshoe(Prior):
    """Gaussian entries whose scales are half-Cauchy: a spike at zero and heavy tails.

    The density has no closed form; this uses TFP's approximation to it.

    Args:
        scale: That of the half-Cauchy. Less makes more weights near zero.

    References:
        Carvalho et al. (2009). Handling sparsity via the horseshoe.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Dense(2, prior=bc.priors.Horseshoe(0.1))(np.ones((1, 4))).shape
        TensorShape([1, 2])
    """

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = checks.positive(scale, "scale")

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        # The density is infinite at zero, where biases start.
        return self.entries().log_prob(tf.maximum(tf.abs(weights), 1e-6 * self.scale))

    def entries(self) -> Distribution:
        return lazy.tfd().Horseshoe(self._constant(self.scale))


@config.register
class FromTFP(Prior, Shared):
    """A TFP distribution as a prior. Its batch and event shapes broadcast to the weight's."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._core = source
        while isinstance(self._core, lazy.tfd().Independent):
            self._core = self._core.distribution
        # They share the storage of the distribution's own variables, for Keras to train and save.
        self.variables = tuple(
            keras.Variable(v, dtype=v.dtype.name, trainable=v.trainable, autocast=False)
            for v in source.variables
        )

    @classmethod
    def of(cls, source: Any) -> "FromTFP":
        """One prior per distribution, so that layers that share it still do once loaded."""
        return _OF_SOURCE.get(id(source)) or _OF_SOURCE.setdefault(id(source), cls(source))

    def build(self, initial: tf.Tensor) -> Params:
        event, shape = tuple(self._core.event_shape), self.spec.shape
        _check_broadcasts([*self._core.batch_shape, *event], self.spec, "prior")
        if event != shape[len(shape) - len(event) :]:
            raise checks.refuse("prior", f"have an event shape that ends {shape}", self.source)
        if self._core.dtype != self.spec.dtype:
            raise checks.refuse("prior", f"have the dtype {self.spec.dtype}", self.source)
        return {}

    def log_prob(self, weights: tf.Tensor) -> tf.Tensor:
        event = self._core.event_shape
        # Spread over the event's entries, so that a sum over entries is still the total.
        share = self._core.log_prob(weights) / event.num_elements()
        return tf.broadcast_to(share[(..., *[None] * event.rank)], tf.shape(weights))

    def expected_log_prob(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor | None:
        if type(self._core) not in (lazy.tfd().Normal, lazy.tfd().Laplace):
            return None
        loc, scale = map(self._constant, (self._core.loc, self._core.scale))
        if type(self._core) is lazy.tfd().Laplace:
            return self._core.log_prob(loc + mean_magnitude(mean - loc, variance))
        return _normal_log_prob(loc, scale, mean, variance)

    def precision(self) -> tf.Tensor | None:
        is_normal = type(self._core) is lazy.tfd().Normal
        return self._constant(self._core.scale) ** -2 if is_normal else None

    def entries(self) -> Distribution:
        return None if self._core.event_shape.rank else self._core

    def distribution(self, batch: Sequence[int]) -> Distribution:
        ndims = len(self.spec.shape) - self._core.event_shape.rank
        if self.entries() is not None:
            return super().distribution(batch)
        spread = lazy.tfd().BatchBroadcast(self._core, to_shape=[*batch, *self.spec.shape[:ndims]])
        return lazy.tfd().Independent(spread, ndims)

    def get_config(self) -> dict[str, Any]:
        try:
            return {"source": tfp_config.encode(self.source)}
        except TypeError as error:
            raise ValueError(
                f"The prior {type(self.source).__name__} cannot be saved: {error}. Write it as a "
                "subclass of `bayesconv.priors.Prior`, or save only the weights."
            ) from None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FromTFP":
        return cls(tfp_config.decode(config["source"]))


# A prior, its name or a TFP distribution; None is the default.
PriorArgument = Union[Prior, str, "tfp.distributions.Distribution", None]

_NAMED = {
    "normal": Normal,
    "empirical_bayes": EmpiricalBayes,
    "laplace": Laplace,
    "scale_mixture": ScaleMixture,
    "horseshoe": Horseshoe,
}


def get(identifier: Any, name: str = "prior") -> Prior:
    """The prior that an argument stands for."""
    if identifier is None:
        return Normal(relative=True)
    known = (
        isinstance(identifier, Prior | str | dict) or "tensorflow_probability" not in sys.modules
    )
    if not known and isinstance(identifier, lazy.tfd().Distribution):
        return FromTFP.of(identifier)
    return config.resolve(identifier, name, Prior, _NAMED)
