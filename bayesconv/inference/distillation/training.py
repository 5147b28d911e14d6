"""Trains a student on its soft targets, and keeps the weights that agree best on held-out ones."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.utils import arrays, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Network

# A step takes at most so many inputs and so many targets, which bounds its time for large masks.
_BATCH, _BATCH_TARGETS = 64, 2**11
# A run is scored so many times, and ends after so many scores without a gain.
ROUNDS, _PATIENCE = 20, 6
# The highest learning rate, as a share of a typical kernel's entries, and its limits.
_RELATIVE_RATE, _RATE_LIMITS = 0.04, (1e-4, 1e-2)
# A round that ends worse than the start, or so many times worse than the best, is undone. The
# learning rate is then divided by the second number. A deep network's ReLUs can all die in one.
_SETBACK, _SLOWING = 1.5, 3


def batch_size(taught: list[np.ndarray]) -> int:
    positions = max(math.prod(target.shape[1:-1]) for target in taught)
    return min(max(_BATCH_TARGETS // positions, 2), _BATCH)


def _schedule(net: Network, steps: int) -> Callable[[tf.Tensor], tf.Tensor]:
    sizes = [np.sqrt(np.mean(np.square(v))) for v in net.trainable_weights if v.ndim > 1]
    rate = np.clip(_RELATIVE_RATE * np.median([size for size in sizes if size] or 1), *_RATE_LIMITS)
    warmup = steps // ROUNDS
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=float(rate), warmup_steps=warmup
    )


def train(
    net: Network,
    losses: list[Callable[[tf.Tensor, tf.Tensor], tf.Tensor]],
    sets: tuple[data.Batch, data.Batch],
    steps: int,
    is_new: bool,
    random: np.random.Generator,
    verbose: bool,
) -> int:
    """Learns from the first set, is judged on the second, and returns the steps that it took.

    A network that is not new runs as at inference, so its dropout and batch statistics rest.
    """
    examples, schedule = list(map(data.to_tensors, sets[0][:2])), _schedule(net, steps)
    (optimizer := keras.optimizers.Adam(beta_2=0.99)).build(net.trainable_weights)
    length, size = steps // ROUNDS, batch_size(sets[0].y)

    def loss(x: Arrays, taught: list[tf.Tensor], training: bool) -> tf.Tensor:
        y = keras.tree.flatten(net(arrays.for_network(x), training=training))
        return sum(f(target, own) for f, target, own in zip(losses, taught, y, strict=True))

    def run(rows: tf.Tensor, pace: tf.Tensor) -> tf.Tensor:
        def step(index: tf.Tensor) -> list[tf.Tensor]:
            x, taught = keras.tree.map_structure(lambda a: tf.gather(a, rows[index]), examples)
            with tf.GradientTape() as tape:
                value = loss(x, taught, is_new)
            gradients = tape.gradient(value, net.trainable_weights, unconnected_gradients="zero")
            optimizer.learning_rate.assign(pace * schedule(optimizer.iterations))
            optimizer.apply(gradients)
            return [index + 1]

        return tf.while_loop(lambda index: index < length, step, [0], parallel_iterations=1)

    run_round = execution.current().graph(run)
    score = execution.current().graph(lambda x, taught: loss(x, taught, False))
    held = [list(map(data.to_tensors, each[:2])) for each in sets[1].split(4 * size)]

    def held_out_loss() -> float:
        return float(np.mean([score(*piece) for piece in held]))

    scores, best, pace = [held_out_loss()], net.get_weights(), 1.0
    with progress(steps, "Distilling", verbose) as bar:
        while len(scores) <= min(ROUNDS, int(np.nanargmin(scores)) + _PATIENCE):
            rows = random.integers(data.count(sets[0].x), size=[length, size])
            run_round(tf.constant(rows), tf.constant(pace))
            scores.append(held_out_loss())
            if scores[-1] == np.nanmin(scores):
                best = net.get_weights()
            elif not scores[-1] <= min(scores[0], _SETBACK * np.nanmin(scores)):
                net.set_weights(best)
                pace /= _SLOWING
            bar.update(length)
    net.set_weights(best)
    return length * (len(scores) - 1)
