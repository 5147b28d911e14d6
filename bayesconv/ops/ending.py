"""The steps after a convolution that can be done in the same op."""

import math
from typing import NamedTuple

import tensorflow as tf

# The most entries in a pooling's window; `compiled/core/geometry.h` refuses more.
LARGEST_WINDOW = 64


class Ending(NamedTuple):
    """What the kernel does to the sums before it stores them, in a private graph.

    An output is `factor * sum + bias + addend`, rectified and pooled.

    Attributes:
        bias: The kernel's batch shape, of at most one axis, and its last size.
        pool: The window of a maximum whose strides equal it. Only for a lone kernel.
        ceiling: The most that the ReLU gives, as 6 in a mobile network.
        factor: One for each output channel. Only for a lone kernel.
        addend: Of the outputs' shape. Only for a lone kernel, and without a pooling.
        pads_pool: The pooling has `"same"` padding.
        pools_first: The pooling comes before the factor.
        adds_last: The addend comes after the ReLU.
    """

    bias: tf.Tensor | None = None
    relu: bool = False
    pool: tuple[int, ...] | None = None
    ceiling: float = math.inf
    factor: tf.Tensor | None = None
    addend: tf.Tensor | None = None
    pads_pool: bool = False
    pools_first: bool = False
    adds_last: bool = False
