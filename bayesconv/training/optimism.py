"""Estimates how much larger a regression's errors are on new data than on its training data.

A network fits its targets much as ridge regression does with the tangent kernel (Jacot et al.
2018). That removes the errors along the kernel's large eigenvectors, and leaves those along its
small ones. So the errors show the ridge, and generalised cross-validation then gives the factor.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import example_gradients
from bayesconv.engine.program import Program
from bayesconv.interop import workers
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.training import errors
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Strategy, Tensors

# The kernel is estimated from so many of the weights.
_COLUMNS = 4096
# It takes at least so many examples, with at most so many outputs each.
_LEAST_ROWS, _MOST_OUTPUTS = 20, 8
# A network also bends its kernel towards the noise, which hides part of the factor. This power
# makes up for that on synthetic tables. Beyond the second number, the estimate is erratic.
_POWER, _MOST = 1.5, 1.5


def _kernel(program: Program, outputs: Outputs, x: Arrays) -> np.ndarray:
    """That of the sum of each example's outputs."""
    free = table.trainable(program.whole)
    columns = np.random.default_rng(0).permutation(table.size(free))[:_COLUMNS]

    def rows(x: Tensors) -> tf.Tensor:
        found = example_gradients.at_means(program, outputs, free, x, lambda y: [tf.ones_like(*y)])
        flat = [tf.cast(tf.reshape(each, [each.shape[0], -1]), tf.float32) for each in found]
        return tf.gather(tf.concat(flat, 1), columns, axis=1)

    count = data.count(x)
    step = math.ceil(
        count / math.ceil(count / min(example_gradients.batch_size(program, free), 128))
    )
    # The last batch starts over, so that all have one shape.
    batches = np.resize(np.arange(count), [math.ceil(count / step), step])
    found = np.concatenate([program.call(rows, data.take(x, each)) for each in batches])[:count]
    # Adam moves a weight with small gradients further than plain descent would.
    found = found / (np.mean(np.square(found, dtype=float), 0) + 1e-60) ** 0.25
    return found @ found.T


def _factor(kernel: np.ndarray, misses: np.ndarray) -> float:
    """The factor on the root mean square of the errors `misses`, `[n, outputs]`."""
    if not (np.isfinite(kernel).all() and kernel.any() and misses.any()):
        return 1.0
    values, basis = np.linalg.eigh(kernel)
    ridges = np.geomspace(1e-12, 1, 60)[:, None] * values[-1]
    left = ridges / (ridges + np.maximum(values, 0))
    # The errors along the largest tenth are the optimiser's jitter.
    kept = slice(len(values) * 9 // 10)
    squares, expected = np.square(basis.T @ misses).mean(1)[kept], left[:, kept] ** 2 + 1e-3
    nll = np.log(np.mean(squares / expected, 1)) + np.log(expected).mean(1)
    return min(1 / left[nll.argmin()].mean(), _MOST) ** _POWER


def widen_noise(
    program: Program, outputs: Outputs, rows: data.Batch, examples: int, strategy: Strategy
) -> None:
    """Raises a learned noise scale to the errors that new data will have.

    It does nothing unless `rows` hold nearly all the `examples`, since each has shaped the fit.
    """
    likelihood: Any = outputs.likelihoods[0]
    is_served = outputs.single and likelihood.learns_scale and not table.members(program.owners)
    if not is_served or data.numbers(rows.y) > _MOST_OUTPUTS or examples > data.count(rows.x):
        return
    found = errors.measure(program, outputs, rows, strategy)
    (params,), (seen,) = found.params, found.observed
    misses = np.reshape(seen.values - np.mean(params[..., 0], (0, 1)), [len(seen.values), -1])
    counted = np.reshape(seen.weights, misses.shape).all(1)
    # A stream may have gone round more than once.
    kept = np.intersect1d(_distinct(rows), np.flatnonzero(counted))
    factor = 1.0
    if len(kept) >= max(_LEAST_ROWS, 0.9 * examples * counted.mean()):
        factor = _factor(_kernel(program, outputs, data.take(rows.x, kept)), misses[kept])
    # The scale holds both the errors and the weights' noise, which a prediction adds once more.
    wanted = found.squared[0] * workers.mean(strategy, factor) ** 2 - found.added[0]
    likelihood.set_scale(
        likelihood.scale * max(wanted / (found.squared + found.added)[0], 1) ** 0.5
    )


def _distinct(rows: data.Batch) -> list[int]:
    leaves = [each for each in keras.tree.flatten(rows) if each is not None]
    keys = (
        tuple(each.tobytes() for each in map(np.asarray, row)) for row in zip(*leaves, strict=True)
    )
    return list({key: index for index, key in enumerate(keys)}.values())
