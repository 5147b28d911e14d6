"""The steps of a plan. Each gives its result under one real draw, and under moments."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.layers import masks
from bayesconv.layers.linear import LinearLayer
from bayesconv.layers.transposed import ConvTranspose
from bayesconv.likelihoods import targets
from bayesconv.ops.ending import Ending
from bayesconv.predictors.moments.rules import OpCall, Rule
from bayesconv.weights.spec import Moments

# Gives the standard normal numbers of a weight, in a shape. A shared weight gets the same again.
Normal = Callable[[Hashable, tuple[int, ...]], tf.Tensor]


@dataclass(eq=False)
class Node:
    """Reads some numbered tensors, and makes others."""

    inputs: list[int]
    outputs: list[int]

    def drawn(self, inputs: list[tf.Tensor], normal: Normal) -> list[tf.Tensor]:
        return [each.mean for each in self.moments(list(map(Moments, inputs)))]

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        raise NotImplementedError


@dataclass(eq=False)
class Fixed(Node):
    """Any operation that no random weight reaches."""

    call: OpCall

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        args, kwargs = self.call.fill([each.mean for each in inputs])
        if isinstance(self.call.operation, keras.Layer):
            kwargs |= {"training": False}
        return list(map(Moments, keras.tree.flatten(self.call.operation(*args, **kwargs))))


@dataclass(eq=False)
class Widen(Node):
    """Hands a tensor that is not random to the random part, which runs in one precision."""

    dtype: str

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        if masks.read(values := inputs[0].mean) is not None:
            raise ValueError(
                "`model` must hand no mask to a layer that a random weight reaches, since moments "
                f"carry none: use `model.draw()`. Received: a masked tensor of shape {values.shape}"
            )
        return [Moments(tf.cast(values, self.dtype))]


@dataclass(eq=False)
class Ruled(Node):
    """An operation on random inputs that has no random weight."""

    call: OpCall
    rule: Rule

    def drawn(self, inputs: list[tf.Tensor], normal: Normal) -> list[tf.Tensor]:
        return [self.call(inputs)]

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        return [self.rule(self.call, inputs)]


@dataclass(eq=False)
class Corrected(Node):
    """A node with a fitted factor on the variance that it inherits, and a fitted shift of its mean.

    Attributes:
        axis: The axis of the channels, each of which has its own factor and shift.
    """

    axis: int
    gain: Any = field(default=1.0, kw_only=True)
    shift: Any = field(default=0.0, kw_only=True)

    def along(self, values: Any, like: tf.Tensor) -> Any:
        """One value per channel, ready to broadcast."""
        after = like.shape.rank - 1 - self.axis % like.shape.rank
        return np.reshape(values, [-1] + [1] * after).astype(like.dtype.as_numpy_dtype)

    def passed_on(self, change: tf.Tensor) -> tf.Tensor:
        """What a change of the input does to the output."""
        raise NotImplementedError

    def inherited(self, variance: tf.Tensor) -> tf.Tensor:
        """The part of the output's variance that comes from the input's."""
        raise NotImplementedError


@dataclass(eq=False)
class Scale(Corrected):
    """A `factor` and an `offset` for each channel: a batch normalisation, or a bare correction."""

    factor: Any = 1.0
    offset: Any = 0.0

    def passed_on(self, change: tf.Tensor) -> tf.Tensor:
        return change * self.along(self.factor, change)

    def inherited(self, variance: tf.Tensor) -> tf.Tensor:
        return variance * self.along(self.gain * self.factor**2, variance)

    def drawn(self, inputs: list[tf.Tensor], normal: Normal) -> list[tf.Tensor]:
        return [self.passed_on(inputs[0]) + self.along(self.offset, inputs[0])]

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        ((mean, variance),) = inputs
        mean = self.passed_on(mean) + self.along(self.offset + self.shift, mean)
        return [Moments(mean, None if variance is None else self.inherited(variance))]


@dataclass(eq=False)
class Linear(Corrected):
    """One kernel of a dense or convolutional layer, and a bias. Both hold NumPy arrays.

    An input of mean `m` and variance `v`, times an independent weight of mean `μ` and variance
    `σ²`, has the variance `(m² + v) (μ² + σ²) - m² μ² = m² σ² + v (σ² + μ²)`. These terms add up.

    Attributes:
        source: The layer in the network. For a Keras layer, `layer` is our namesake of it.
    """

    layer: LinearLayer
    name: str
    kernel: Moments
    bias: Moments
    source: keras.Layer

    def by_output(self, kernel: np.ndarray, factors: Any) -> np.ndarray:
        """`kernel` with the part of each output channel multiplied by its factor."""
        if np.ndim(factors) == 0:
            return (kernel * factors).astype(kernel.dtype)
        factors = np.asarray(factors, kernel.dtype)
        if isinstance(self.layer, ConvTranspose):
            return kernel * factors[:, None]  # Its outputs are on the last axis but one.
        return (kernel.reshape(-1, len(factors)) * factors).reshape(kernel.shape)

    def absorb(self, norm: Scale) -> None:
        """Takes the place of a batch normalisation that follows it."""
        (mean, variance), square = self.kernel, norm.factor**2
        self.kernel = Moments(self.by_output(mean, norm.factor), self.by_output(variance, square))
        self.bias = Moments(self.bias.mean * norm.factor + norm.offset, self.bias.variance * square)
        self.outputs = norm.outputs

    @property
    def is_random(self) -> bool:
        return bool(self.kernel.variance.any() or self.bias.variance.any())

    def _apply(self, x: tf.Tensor, kernel: Any, bias: Any = None) -> tf.Tensor:
        layer = self.layer
        y = layer.affine(self.name, "BNHWC", layer.to_channels_last(x), kernel, bias)
        return targets.move(y, -1, self.axis)

    def passed_on(self, change: tf.Tensor) -> tf.Tensor:
        return self._apply(change, self.kernel.mean)

    def _inheriting_kernel(self) -> np.ndarray:
        return self.by_output(np.square(self.kernel.mean), self.gain)

    def inherited(self, variance: tf.Tensor) -> tf.Tensor:
        return self._apply(variance, self._inheriting_kernel())

    def drawn(self, inputs: list[tf.Tensor], normal: Normal) -> list[tf.Tensor]:
        kernel, bias = (
            mean + np.sqrt(variance) * normal((self.source, name), mean.shape)
            if variance.any()
            else mean
            for name, (mean, variance) in {self.name: self.kernel, "bias": self.bias}.items()
        )
        return [self._apply(inputs[0], kernel, bias)]

    def pooled(self, x: Moments, window: tuple[int, ...]) -> Moments | None:
        """`moments` and then a maximum pooling, as two compiled ops; None where there are none."""
        if self.axis == 1 or getattr(self.layer, "groups", None) != 1 or not self.is_random:
            return None

        def fused(values: tf.Tensor, kernel: np.ndarray, bias: np.ndarray) -> tf.Tensor | None:
            ending = Ending(tf.cast(bias, values.dtype), pool=window)
            return self.layer.fused(
                "kernel", values, tf.cast(kernel, values.dtype), "BNHWC", ending
            )

        squares, kernel = tf.square(x.mean), self.kernel.variance
        if x.variance is not None:
            squares = tf.concat([squares, x.variance], -1)
            kernel = np.concatenate([kernel, kernel + self._inheriting_kernel()], -2)
        mean = fused(x.mean, self.kernel.mean, self.bias.mean + self.shift)
        variance = fused(squares, kernel, self.bias.variance)
        return None if mean is None or variance is None else Moments(mean, variance)

    def moments(self, inputs: list[Moments]) -> list[Moments]:
        (x,) = inputs
        variance = None
        if self.is_random:
            variance = self._apply(tf.square(x.mean), self.kernel.variance, self.bias.variance)
        if x.variance is not None:
            kernel = self.kernel.variance + self._inheriting_kernel()
            inherited = self._apply(x.variance, kernel)
            variance = inherited if variance is None else variance + inherited
        return [
            Moments(self._apply(x.mean, self.kernel.mean, self.bias.mean + self.shift), variance)
        ]
