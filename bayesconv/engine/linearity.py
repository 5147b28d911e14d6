"""Tells by trial whether a network's outputs are linear in some of its weights.

The posterior is then close to a Gaussian whose curvature is known, and much can be had exactly.
"""

from collections.abc import Collection

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.network import table
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Params

# Weights of `_SIZE` take any activation beyond its linear part. `_EXAMPLES` bounds the trial's
# time, and `_ROUNDING` is the relative error that is put down to float32.
_SIZE, _EXAMPLES, _ROUNDING = 10, 16, 1e-4


def beside_means(program: Program, weights: Params) -> Snapshot:
    """The network under draws of some weights, with all the others at their means."""
    count, means = len(next(iter(weights.values()))), table.means(program.table_for(weights))
    others = {key: tf.broadcast_to(mean, [count, *mean.shape]) for key, mean in means.items()}
    given = {key: tf.cast(value, means[key].dtype) for key, value in weights.items()}
    return Snapshot.take(program, WeightSource.holding(others | given))


@execution.full_precision
def is_linear(program: Program, keys: Collection[str], x: Arrays) -> bool:
    """Whether the outputs `f` are affine in the weights `keys`: `f(3a - 2b) = 3f(a) - 2f(b)`."""
    entries, random, points = program.table_for(keys), np.random.default_rng(0), {}
    for key in keys:
        a, b = _SIZE * random.normal(size=(2, *entries[key].spec.shape))
        points[key] = np.stack([a, b, 3 * a - 2 * b])
    outputs = beside_means(program, points)(data.take(x, slice(_EXAMPLES)))
    with np.errstate(all="ignore"):
        return all(
            np.abs(3 * a - 2 * b - beyond).max() < _ROUNDING * np.abs(beyond).max()
            for a, b, beyond in (np.asarray(y, float) for y in keras.tree.flatten(outputs))
        )
