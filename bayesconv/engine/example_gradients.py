"""Each example's own gradient, from one backward pass: the examples ride the axis of the draws."""

from collections.abc import Callable, Collection

import keras
import tensorflow as tf

from bayesconv.engine import live
from bayesconv.engine.program import Program
from bayesconv.engine.weight_source import DEFAULT_BUDGET
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.utils import data
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Tensors


def batch_size(program: Program, keys: Collection[str]) -> int:
    """How many examples' gradients by the weights `keys` fit in 1/32 of the memory budget."""
    return max(1, DEFAULT_BUDGET // (32 * table.bytes_per_draw(program.table_for(keys).values())))


def at_means(
    program: Program,
    outputs: Outputs,
    keys: Collection[str],
    x: Tensors,
    along: Callable[[list[tf.Tensor]], list[tf.Tensor]],
) -> list[tf.Tensor]:
    """For each key, `[n] + shape`: the gradients of the outputs' products with `along(outputs)`."""
    n, entries = data.count(x), program.table_for(keys)
    copies = {key: tf.broadcast_to(m, [n, *m.shape]) for key, m in table.means(entries).items()}
    free = [copies[key] for key in keys]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(free)
        own = keras.tree.map_structure(lambda a: a[:, None], x)
        y = live.run(program, entries, own, copies, n, per_draw=True)
        flat = [widen(output[:, 0]) for output in outputs.flat(y)]
    return list(map(tf.convert_to_tensor, tape.gradient(flat, free, along(flat), "zero")))
