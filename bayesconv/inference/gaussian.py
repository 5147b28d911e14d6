"""Draws of the weights from a Gaussian, for Laplace and SWAG."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.weight_source import WeightSource
from bayesconv.network import table
from bayesconv.utils import data, limits
from bayesconv.utils.types import Params
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.random_weight import Table


def _pairing(draws: int, start: int, count: int) -> tuple[int, np.ndarray]:
    """The first independent deviation that some draws need, and their mixture of those from it on.

    Draws come in opposite pairs. An odd number ends in three that are a third of a turn apart.
    """
    index = np.arange(start, start + count)
    in_three = (draws % 2 == 1) & (draws > 1) & (index >= draws - 3)
    source = np.where(in_three, (draws - 3) // 2, index // 2)
    angle = np.where(in_three, 2 * math.pi / 3, math.pi) * (index - 2 * source)
    columns = np.arange(source[0], source[-1] + 1 + in_three[-1]) - source[:, None]
    first, second = np.cos(angle)[:, None], (np.sin(angle) * in_three)[:, None]
    return int(source[0]), first * (columns == 0) + second * (columns == 1)


def gaussian_draws(
    entries: Table,
    means: Params,
    deviations: Callable[[Callable[[str], Noise]], Params],
    draws: int,
    seed: int | None,
    paired: bool = False,
) -> WeightSource:
    """Draws that are `means` plus `deviations(noise_of)`; keys that it leaves out stay fixed.

    With `paired`, the deviations of two or more draws add up to zero.
    """
    base = as_seed(seed)

    def shifts(start: int, count: int) -> Params:
        if not paired:
            return deviations(lambda name: Noise(base, name, start, count))
        parts = []
        # The mixture is a dense matrix, so it is kept small.
        for offset, size in data.spans(count, 256):
            first, mixture = _pairing(draws, start + offset, size)
            made = deviations(functools.partial(Noise, base, start=first, count=mixture.shape[1]))
            parts.append(
                {k: tf.tensordot(tf.cast(mixture, v.dtype), v, 1) for k, v in made.items()}
            )
        return keras.tree.map_structure(lambda *each: tf.concat(each, 0), *parts)

    def take(start: int, count: int) -> Params:
        offsets = shifts(start, count)
        drawn = {
            k: m + tf.cast(offsets[k], m.dtype) if k in offsets else m for k, m in means.items()
        }
        return {key: tf.broadcast_to(w, [count, *means[key].shape]) for key, w in drawn.items()}

    size = table.bytes_per_draw(entries.values())
    return WeightSource(tuple(entries), limits.draws(draws), take, size)
