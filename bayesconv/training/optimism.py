"""Estimates how much larger a regression's errors are on new data than on its training data.

A network fits its targets much as ridge regression does with the tangent kernel (Jacot et al.
2018). That regression's leave-one-out errors have a closed form. They are taken at the ridge under
which it fits the training data as closely as the network does.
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
# makes up for that, on tables and series of 40 to 600 examples.
_POWER = 1.35


def _kernel(program: Program, outputs: Outputs, x: Arrays) -> np.ndarray:
    """The empirical tangent kernel `[n, n]` of the summed outputs."""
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


def _factor(kernel: np.ndarray, targets: np.ndarray, misses: np.ndarray) -> float:
    """The factor on the root mean square of `misses`, the errors at `targets`, `[n, outputs]`."""
    sizes = np.sqrt(np.mean(np.square(misses, dtype=float), 0))
    if not (np.isfinite(kernel).all() and kernel.any() and sizes.all()):
        return 1.0
    # In these units the network's own errors have a size of 1.
    targets = (targets - targets.mean(0, float)) / sizes
    values, basis = np.linalg.eigh(kernel)
    ridges = np.geomspace(1e-9, 1, 50)[:, None] * values[-1]
    # The share of the targets that each ridge leaves along each eigenvector.
    left, along = ridges / (ridges + np.maximum(values, 0)), basis.T @ targets
    squared = left**2 @ np.square(along).mean(1) / len(targets)
    left = left[np.abs(np.log(squared + 1e-30)).argmin()]
    held_out = basis @ (left[:, None] * along) / (np.square(basis) @ left)[:, None]
    found, of_guess = (np.sqrt(np.mean(np.square(each))) for each in (held_out, targets))
    return max(min(found**_POWER, of_guess), 1.0)


def is_served(program: Program, outputs: Outputs, rows: data.Batch, examples: int) -> bool:
    """Whether the estimate applies: one learned noise scale, and all the `examples` in `rows`."""
    has_scale = outputs.single and outputs.likelihoods[0].learns_scale
    is_small = data.numbers(rows.y) <= _MOST_OUTPUTS and examples <= data.count(rows.x)
    return has_scale and is_small and not table.members(program.owners)


def misses_of(found: errors.Errors) -> np.ndarray:
    """The targets less their predictions, `[n, outputs]`."""
    (params,), (seen,) = found.params, found.observed
    return np.reshape(seen.values - np.mean(params[..., 0], (0, 1)), [len(seen.values), -1])


def widen_noise(
    program: Program,
    outputs: Outputs,
    rows: data.Batch,
    examples: int,
    strategy: Strategy,
    to_learn: np.ndarray | None,
) -> None:
    """Raises a learned noise scale, that `is_served`, to the errors that new data will have.

    `to_learn` holds the misses with which a trained network began. Any other had to learn it all.
    """
    likelihood: Any = outputs.likelihoods[0]
    found = errors.measure(program, outputs, rows, strategy)
    misses, (seen,) = misses_of(found), found.observed
    targets = np.reshape(seen.values, misses.shape) if to_learn is None else to_learn
    counted = np.reshape(seen.weights, misses.shape).all(1)
    # A stream may have gone round more than once.
    kept = np.intersect1d(_distinct(rows), np.flatnonzero(counted))
    factor = 1.0
    if len(kept) >= max(_LEAST_ROWS, 0.9 * examples * counted.mean()):
        kernel = _kernel(program, outputs, data.take(rows.x, kept))
        factor = _factor(kernel, targets[kept], misses[kept])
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
