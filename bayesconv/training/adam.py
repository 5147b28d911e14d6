"""Adam (Kingma and Ba 2015) on a tensor, for loops that keep their state out of variables."""

from typing import NamedTuple

import tensorflow as tf

# The paper's first rate, and a shorter memory than its 0.999, for runs of a few hundred steps.
MOMENTUM, MEMORY = 0.9, 0.99


def correction(index: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The factor on this step that makes up for the running means' start at zero."""
    count = tf.cast(index + 1, dtype)
    return tf.sqrt(1 - MEMORY**count) / (1 - MOMENTUM**count)


class Adam(NamedTuple):
    """Some values, and running means of their gradient and of its square."""

    values: tf.Tensor
    momentum: tf.Tensor
    square: tf.Tensor

    @classmethod
    def at(cls, values: tf.Tensor) -> "Adam":
        return cls(values, tf.zeros_like(values), tf.zeros_like(values))

    def stepped(self, gradient: tf.Tensor, rate: tf.Tensor | float, index: tf.Tensor) -> "Adam":
        """After the step with this number, counting from 0."""
        momentum = MOMENTUM * self.momentum + (1 - MOMENTUM) * gradient
        # The constant keeps the squares of idle weights out of the slow subnormal range.
        square = MEMORY * self.square + (1 - MEMORY) * tf.square(gradient) + 1e-18
        move = correction(index, gradient.dtype) * rate * momentum * tf.math.rsqrt(square)
        return Adam(self.values - move, momentum, square)
