"""Draws of the weights from a Gaussian, for Laplace and SWAG."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from bayesconv.engine.weight_source import WeightSource
from bayesconv.network import table
from bayesconv.utils import limits
from bayesconv.utils.types import Params
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.random_weight import Table


def _antithetic(independent: Callable[..., Params], draws: int, start: int, count: int) -> Params:
    """Some of `draws` deviations that sum to zero, made from `independent` Gaussian ones.

    Each is `a cos θ + b sin θ` for independent `a` and `b`, and so has their distribution. Pairs
    take θ = 0 and π. An odd number ends in three that are a third of a turn apart.
    """
    index = np.arange(start, start + count)
    in_three = (draws % 2 == 1) & (index >= draws - 3)
    pair = np.where(in_three, (draws - 3) // 2, index // 2)
    angle = np.where(in_three, 2 * math.pi / 3, math.pi) * (index - 2 * pair)
    rows = np.stack([pair, pair + in_three], 1) - pair[0]
    factors = np.stack([np.cos(angle), np.sin(angle) * in_three], 1)
    made = independent(start=int(pair[0]), count=int(rows.max()) + 1)
    return {
        key: tf.einsum("dp,dp...->d...", tf.cast(factors, values.dtype), tf.gather(values, rows))
        for key, values in made.items()
    }


def gaussian_draws(
    entries: Table,
    means: Params,
    deviations: Callable[[Callable[[str], Noise]], Params],
    draws: int,
    seed: int | None,
    paired: bool = False,
) -> WeightSource:
    """Draws that are `means` plus `deviations(noise_of)`. Keys without a deviation stay fixed.

    With `paired`, the deviations of two or more draws add up to zero.
    """
    base = as_seed(seed)

    def independent(start: int, count: int) -> Params:
        return deviations(lambda name: Noise(base, name, start, count))

    shifts = partial(_antithetic, independent, draws) if paired and draws > 1 else independent

    def take(start: int, count: int) -> Params:
        moved = {k: means[k] + tf.cast(v, means[k].dtype) for k, v in shifts(start, count).items()}
        return {k: tf.broadcast_to(moved.get(k, m), [count, *m.shape]) for k, m in means.items()}

    size = table.bytes_per_draw(entries.values())
    return WeightSource(tuple(entries), limits.draws(draws), take, size)
