"""The formulas behind a prediction's summaries, for NumPy arrays and for tensors in an export.

An array is `[values, draws, elements]`, with one value per class or else just one. NumPy is slow
along a short last axis, so the classes come first. NumPy arguments are overwritten.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.utils.types import Array
from bayesconv.weights.spec import Moments


def _math(like: Array) -> Any:
    return np if isinstance(like, np.ndarray) else keras.ops


def _dot(a: Array, b: Array, axis: int) -> Array:
    if isinstance(a, np.ndarray):
        return np.einsum("kde,kde->" + ("de", "ke")[axis], a, b)
    return tf.reduce_sum(a * b, axis)


def softmax(logits: Array) -> tuple[Array, Array]:
    """Each draw's probabilities, and their entropy, `[draws, elements]`."""
    math = _math(logits)
    logits -= math.max(logits, 0)
    probs = math.exp(logits)
    total = math.sum(probs, 0)
    probs *= 1 / total
    return probs, math.log(total) - _dot(probs, logits, 0)


def moments(values: Array, noise: Array) -> tuple[Moments, Array]:
    """Over the draws, the moments of their means `values`, and the mean of their `noise`.

    That is their entropy or their variance, `[draws, elements]`.
    """
    math = _math(values)
    mean = math.mean(values, 1)
    values -= mean[:, None]
    return Moments(mean, _dot(values, values, 1) / values.shape[1]), math.mean(noise, 0)[None]


def of_two_classes(gaps: np.ndarray) -> tuple[Moments, Array]:
    """`moments(*softmax(logits))` in half the time, from the second logit less the first.

    It follows only the class that the first draw finds less likely, which keeps all the digits of
    a small probability. The gaps, `[draws, elements]`, must be too small for `exp` to overflow.
    """
    is_first = gaps[0] > 0
    gaps *= np.where(is_first, -1.0, 1.0)
    probs = np.exp(gaps)
    total = probs + 1
    probs /= total
    entropy = np.log(total, out=total).sum(0) - np.einsum("de,de->e", probs, gaps)
    (mean, variance), noise = moments(probs[None], entropy[None] / len(gaps))
    both = np.concatenate([1 - mean, mean])
    return Moments(np.where(is_first, both[::-1], both), variance.repeat(2, 0)), noise


def information(mean: Array, log_mean: Array, noise: Array) -> tuple[Array, Array]:
    """The entropy of the mean probabilities, and its excess over the draws' own mean entropy."""
    math = _math(mean)
    entropy = math.maximum(-_dot(mean[:, None], log_mean[:, None], 0), 0)
    return entropy, math.maximum(entropy - noise, 0)


def information_bias(mean: Array, variance: Array, draws: int) -> Array:
    """How far the entropy of the mean of so many independent draws is too low, on average.

    This is the second-order term, from each class's `variance` across the draws (Miller 1955).
    """
    math = _math(mean)
    return math.sum(variance / math.maximum(mean, 1e-30), 0)[None] / (2 * max(draws - 1, 1))
