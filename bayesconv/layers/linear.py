"""The base of the dense and convolutional layers: kernels, then a bias, then an activation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import RandomLayer, fold, unfold
from bayesconv.layers.owner import serialize_part
from bayesconv.ops.axes import shape_of
from bayesconv.ops.ending import Ending
from bayesconv.ops.geometry import LAYOUTS
from bayesconv.utils import checks
from bayesconv.utils.types import Activation, Array, Distribution, Params
from bayesconv.weights import estimators, posteriors, priors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.estimators import Drawn
from bayesconv.weights.noise import Noise
from bayesconv.weights.random_weight import check_weights
from bayesconv.weights.spec import Moments


class LinearLayer(RandomLayer):
    """The base of the dense and convolutional layers, which all take these arguments.

    Initialisers, regularisers and constraints act on the posterior's mean.

    Args:
        activation: A function of the outputs, or its name.
        use_bias: Whether to add a random bias.
        posterior: For the kernels; `MeanField(bound=1.0)` by default.
        prior: For the kernels: a `Prior` or a TFP distribution; `Normal(1.0, relative=True)` by
            default.
        bias_posterior: By default `Point` beside a `Point` or `RankOne` kernel, else `MeanField`.
        bias_prior: `Normal(1.0, relative=True)` by default.
        estimator: `"reparameterization"`, `"flipout"` or `"local"`; shapes training noise only.
        **kwargs: `members`, the number of independent posteriors that the layer holds; the `seed`
            of its own noise; and Keras's own, such as `name`.

    Raises:
        ValueError: If Flipout or local noise meets a posterior whose entries are not independent.

    References:
        Wen et al. (2018). Flipout: efficient pseudo-independent weight perturbations on
        mini-batches. Kingma et al. (2015). Variational dropout and the local reparameterization
        trick.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> layer = bc.layers.Conv2D(8, 3, prior="laplace", estimator="flipout")
        >>> layer.build((None, 10, 10, 1))
        >>> layer.apply(np.ones((4, 10, 10, 1, 1)), layer.draw_weights(5)).shape
        TensorShape([4, 8, 8, 5, 8])
    """

    setting_names: tuple[str, ...] = ("use_bias", "estimator")
    channels_first = False
    # The number of axes between the examples and the channels, as `apply` sees them.
    rank: int
    input_spec: Any

    def __init__(
        self,
        *,
        activation: Activation,
        use_bias: bool,
        posterior: posteriors.PosteriorArgument = None,
        prior: priors.PriorArgument = None,
        bias_posterior: posteriors.PosteriorArgument = None,
        bias_prior: priors.PriorArgument = None,
        estimator: str = "reparameterization",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation, self.use_bias = keras.activations.get(activation), use_bias
        self._posterior, self._prior = posteriors.get(posterior), priors.get(prior)
        if bias_posterior is None:
            bias_posterior = self._posterior.for_bias()
        self._bias_posterior = posteriors.get(bias_posterior, "bias_posterior")
        self._bias_prior = priors.get(bias_prior, "bias_prior")
        self.estimator = checks.one_of(estimator, "estimator", estimators.NAMES)
        if estimator in estimators.DECORRELATING and not self._posterior.factorized:
            raise ValueError(
                f"`estimator` must be 'reparameterization' for the posterior "
                f"{type(self._posterior).__name__}, whose entries are not independent. "
                f"Received: estimator={estimator!r}"
            )

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        """Each kernel's shape and fan-in for `depth` input channels, in the order of use."""
        raise NotImplementedError

    def output_depth(self, depth: int) -> int:
        """The number of output channels."""
        raise NotImplementedError

    def linear(self, name: str, x: tf.Tensor, kernel: tf.Tensor, data_format: str) -> tf.Tensor:
        """Applies the kernel called `name`, which has any batch shape."""
        raise NotImplementedError

    def build(self, input_shape: Sequence[int | None]) -> None:
        axis = 1 if self.channels_first else -1
        depth = input_shape[axis]
        if depth is None:
            raise checks.refuse("input_shape", "have a known number of channels", input_shape)
        self.input_depth = depth
        self.input_spec = keras.layers.InputSpec(
            ndim=self.input_spec.ndim, min_ndim=self.input_spec.min_ndim, axes={axis: depth}
        )
        for name, (shape, fan_in) in self.kernels(depth).items():
            self.add_random_weight(name, shape, self._posterior, self._prior, fan_in)
        if self.use_bias:
            shape = [self.output_depth(depth)]
            self.add_random_weight("bias", shape, self._bias_posterior, self._bias_prior)

    @property
    def kernel_names(self) -> list[str]:
        return list(self.kernels(self.input_depth))

    @property
    def kernel_posterior(self) -> Distribution:
        """The kernel's posterior now, as a TFP distribution whose event is the whole kernel."""
        return self.posteriors[self.kernel_names[-1]]

    @property
    def kernel_prior(self) -> Distribution:
        """The kernel's prior now, as a TFP distribution whose event is the whole kernel."""
        return self.priors[self.kernel_names[-1]]

    def fused(
        self, name: str, x: tf.Tensor, kernel: tf.Tensor, layout: str, ending: Ending
    ) -> tf.Tensor | None:
        """`linear` and an ending as one compiled op; None where there is none, or it is slower."""
        return None

    def affine(
        self, name: str, data_format: str, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None
    ) -> tf.Tensor:
        """`linear`, plus any bias."""
        kernel, bias = tf.cast(kernel, x.dtype), None if bias is None else tf.cast(bias, x.dtype)
        if (y := self.fused(name, x, kernel, data_format, Ending(bias))) is not None:
            return y
        x = self.linear(name, x, kernel, data_format)
        if bias is None:
            return x
        *batch, depth = shape_of(bias)
        if not batch and 2 <= x.shape.rank <= 5:
            return tf.nn.bias_add(x, bias)
        between = {"NHWBC": 0, "NBHWC": self.rank, "BNHWC": x.shape.rank - len(batch) - 1}
        return x + tf.reshape(bias, [*batch, *[1] * between[data_format], depth])

    def pre_activation(
        self, x: tf.Tensor, weights: Params, data_format: str = "BNHWC"
    ) -> tf.Tensor:
        """The output before the activation, channels last. The bias goes with the last kernel."""
        for name in self.kernel_names:
            bias = weights.get("bias") if name == self.kernel_names[-1] else None
            x = self.affine(name, data_format, x, weights[name], bias)
        return x

    def as_kernel(self, matrix: tf.Tensor) -> tf.Tensor:
        """A matrix `[..., patch size, outputs]` as a kernel with that batch shape."""
        shape = self.random_weights["kernel"].spec.shape
        return tf.reshape(matrix, [*shape_of(matrix)[:-2], *shape])

    def patches(self, x: tf.Tensor) -> tf.Tensor:
        """What each output position sees of `x`: `as_kernel(m)` gives `patches(x) @ m`.

        It serves a layer with one kernel, and takes one group's channels. Both `x` and the result
        are channels last.
        """
        return self.linear("kernel", x, self._identity_kernel(x.dtype), "BNHWC")

    def _identity_kernel(self, dtype: tf.DType) -> tf.Tensor:
        """A kernel with one output for each entry of a patch."""
        patch = self.random_weights["kernel"].spec.shape[:-1]
        return tf.reshape(tf.eye(math.prod(patch), dtype=dtype), [*patch, -1])

    def _drawn(self, name: str, current: Pass) -> Drawn:
        weight = self.random_weights[name]
        draw = current.read(weight)
        if not weight.posterior.factorized:
            return Moments(draw), None
        params = weight.posterior.per_draw(weight.params(), current.index, current.draws or 1)
        leading = [] if current.draws is None else [current.draws if self.members else 1]
        mean, variance = (
            tf.reshape(moment(params), [*leading, *weight.spec.shape])
            for moment in (weight.posterior.mean, weight.posterior.variance)
        )
        return Moments(mean, variance), draw - mean

    def _decorrelated(self, x: tf.Tensor, current: Pass) -> tf.Tensor:
        """`pre_activation`, with noise of its own for each example."""
        estimator = estimators.DECORRELATING[self.estimator]
        seed = current.seeds[self.random_weights[self.kernel_names[0]]]
        noise = Noise(seed, "estimator", current.index, 1)
        example_axes = 1 if current.draws is None else 2
        for name in self.kernel_names:
            biased = self.use_bias and name == self.kernel_names[-1]
            bias = self._drawn("bias", current) if biased else (Moments(None), None)
            affine = functools.partial(self.affine, name, "BNHWC")
            x = estimator(affine, x, self._drawn(name, current), bias, noise, example_axes)
        return x

    def decorrelates(self, current: Pass) -> bool:
        """Whether each example has noise of its own in this pass."""
        is_seeded = self.random_weights[self.kernel_names[0]] in current.seeds
        return is_seeded and self.estimator in estimators.DECORRELATING

    def run(self, x: tf.Tensor, current: Pass, training: bool, **kwargs: Any) -> tf.Tensor:
        decorrelates = self.decorrelates(current)
        # A first layer convolves its one input with all the draws' kernels.
        shared = None if decorrelates else current.untiled.get(x.ref())
        x = self.to_channels_last(tf.cast(x if shared is None else shared, self.compute_dtype))
        if current.draws is not None:
            x = unfold(x, current.draws if shared is None else 1)
        rectified = None
        if decorrelates:
            y = self._decorrelated(x, current)
        else:
            weights = self.weights_in(current)
            if self.activation is keras.activations.relu:
                rectified = self.ended(x, weights, Ending(relu=True))
            y = self.pre_activation(x, weights) if rectified is None else rectified
        if current.draws is not None:
            y = fold(y)
        if self.channels_first:
            y = tf.transpose(y, [0, self.rank + 1, *range(1, self.rank + 1)])
        return self.activation(y) if rectified is None else y

    def ended(self, x: tf.Tensor, weights: Params, ending: Ending) -> tf.Tensor | None:
        """`pre_activation` and an ending as one compiled op; None where `fused` gives none."""
        if "kernel" not in weights:
            return None
        cast = {name: tf.cast(value, x.dtype) for name, value in weights.items()}
        return self.fused(
            "kernel", x, cast["kernel"], "BNHWC", ending._replace(bias=cast.get("bias"))
        )

    def to_channels_last(self, x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(x, [0, *range(2, self.rank + 2), 1]) if self.channels_first else x

    @tf.autograph.experimental.do_not_convert
    def apply(self, x: Array, weights: Params, data_format: str = "NHWBC") -> tf.Tensor:
        """Runs the layer, activation included, under a batch of weights.

        Args:
            x: Laid out as for `convolution_batch`, so with its channels last.
            weights: Each weight by name, as `B + weight shape`; see `draw_weights`.
            data_format: `"NHWBC"`, `"NBHWC"` or `"BNHWC"`.

        Returns:
            The outputs, in the layout of `x`.
        """
        self.require_built()
        checks.one_of(data_format, "data_format", LAYOUTS)
        x = tf.cast(x, self.compute_dtype)
        if x.shape[-1] not in (None, self.input_depth):
            raise ValueError(
                f"`x` must have {self.input_depth} channels, last. Received: x.shape={x.shape}"
            )
        weights, _ = check_weights(weights, self.random_weights)
        return self.activation(self.pre_activation(x, weights, data_format))

    def get_config(self) -> dict[str, Any]:
        parts = ("posterior", "prior", "bias_posterior", "bias_prior")
        settings: dict[str, Any] = {p: serialize_part(getattr(self, f"_{p}")) for p in parts}
        settings["activation"] = keras.activations.serialize(self.activation)
        return super().get_config() | settings
