"""The two updates of IVON (Shen et al. 2024), for `optimizers.IVON` and for the members of `fit`.

Each weight has a Gaussian posterior of mean `m` and precision `p`. By Stein's lemma, a draw
`m + e / sqrt(p)` with a gradient `g` gives `q = g e sqrt(p)` as an estimate of the curvature.
"""

from typing import NamedTuple

import tensorflow as tf

# The largest share of a precision that one step renews.
MAX_RENEWAL = 0.01
# The most that one entry may move in a step, in units of a typical entry's move.
_MAX_MOVE = 3.0


def precision_growth(change: tf.Tensor) -> tf.Tensor:
    """The share by which a precision grows, where `change` is the renewal times `q / p - 1`.

    A running mean would grow by `change` alone, and a negative `q` could take it below zero. With
    the square, the new precision is `p ((1 + change)² + 1) / 2`, which is always positive.
    """
    return change + tf.square(change) / 2


class Momenta(NamedTuple):
    """Running means of the gradient, and of the natural gradient's mean square."""

    gradient: tf.Tensor
    square: tf.Tensor


def natural_move(
    old: Momenta,
    gradient: tf.Tensor,
    variance: tf.Tensor,
    count: tf.Tensor,
    memories: tuple[float, float],
    axis: int | None = None,
) -> tuple[tf.Tensor, Momenta]:
    """The direction of the means' step, of about size 1, and the new running means.

    It is the natural gradient, `variance * gradient`, with momentum. The published method divides
    that by a constant which has to suit the size of the loss. This divides it by its running size.

    Args:
        old: The running means so far.
        gradient: That of the loss by the means.
        variance: Each weight's, up to a common factor.
        count: The number of this step, from 1 on.
        memories: The shares of the two running means that a step keeps.
        axis: The axis over which the size is measured; None for all.
    """
    square = tf.reduce_mean(tf.square(variance * gradient), axis, keepdims=axis is not None)
    each = zip(old, (gradient, square), memories, strict=True)
    new = Momenta(*(mean + (1 - memory) * (value - mean) for mean, value, memory in each))
    first, second = (1 - memory ** tf.cast(count, gradient.dtype) for memory in memories)
    move = tf.math.divide_no_nan(variance * new.gradient, tf.sqrt(new.square / second) * first)
    return tf.clip_by_value(move, -_MAX_MOVE, _MAX_MOVE), new
