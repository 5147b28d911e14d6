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

# A probability below this adds nothing to an entropy, and its reciprocal is finite in float32.
NEGLIGIBLE = 1e-30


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

    `noise` is each draw's entropy or variance, `[draws, elements]`.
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
    # For p = e^g / (1 + e^g), the entropy is log(1 + e^g) - p g.
    entropy = np.log(total, out=total).sum(0) - np.einsum("de,de->e", probs, gaps)
    (mean, variance), noise = moments(probs[None], entropy[None] / len(gaps))
    both = np.concatenate([1 - mean, mean])
    return Moments(np.where(is_first, both[::-1], both), variance.repeat(2, 0)), noise


def entropies(
    probs: Moments, log_mean: Array, noise: Array, sampled: int, share: Array | None
) -> tuple[Array, Array, Array]:
    """The total, aleatoric and epistemic entropy, each `[1, elements]`.

    Args:
        probs: The moments of each class's probability over the draws.
        noise: The mean of the draws' own entropies.
        sampled: The number of the draws if they are a random sample; else 0.
        share: The epistemic share of the total, where a student states it.
    """
    math = _math(probs.mean)
    total = math.maximum(-_dot(probs.mean[:, None], log_mean[:, None], 0), 0)
    if share is not None:
        return total, total - share * total, share * total
    information = math.maximum(total - noise, 0)
    if sampled:
        # The mean p of S draws errs with the variance v / (S - 1), and (-p log p)'' = -1 / p. So to
        # second order its entropy is too low by the sum of v / (2 p (S - 1)) (Miller 1955).
        ratios = probs.variance / math.maximum(probs.mean, NEGLIGIBLE)
        information += math.sum(ratios, 0)[None] / (2 * max(sampled - 1, 1))
        # Where sure draws all disagree, that would exceed the whole of which it is a part.
        information = math.minimum(information, total)
    return total, noise, information
