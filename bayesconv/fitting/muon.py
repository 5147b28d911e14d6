"""Muon (Jordan et al. 2024) for the kernels of normalised convolutions, and Adam for the rest."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.fitting.rules import AdamRule
from bayesconv.fitting.task import Task
from bayesconv.training import adam

# A step's size, as a share of the kernel's.
_RATE = 0.02
# The authors' polynomial, three rounds of which take the larger singular values to about 1.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 3


def normalized_kernels(task: Task) -> list[str]:
    """The keys of the fresh kernels of convolutions whose next weights are a normalisation's.

    The size of such a kernel changes nothing, so it can be held fixed.
    """
    turn, origins = task.target.data.turn, task.origins
    keys = []
    for key, origin in origins.items():
        later = [other for other in origins if turn(other) > turn(key)]
        is_dense_filter = len(shape := origin.variable.shape) > 2 and shape[-1] > 1
        if is_dense_filter and later and key not in task.kept:
            is_normalized = hasattr(origins[min(later, key=turn)].layer, "moving_mean_initializer")
            keys += [key] * is_normalized
    return keys


def _norm(matrices: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(matrices), (1, 2), keepdims=True) + 1e-30)


def orthogonalized(matrices: tf.Tensor) -> tf.Tensor:
    """About `U Vᵀ` of each matrix `U S Vᵀ`, by Newton-Schulz iteration.

    With `B = Aᵀ A`, a round `A (a + b B + c B²)` keeps the singular vectors, and takes each
    singular value `s` to `a s + b s³ + c s⁵`. The Frobenius norm first brings all of them under 1.
    A round's factor `P` takes `B` to `P B P`, so only two products need the long side of `A`.
    """
    if matrices.shape[1] < matrices.shape[2]:
        return tf.linalg.matrix_transpose(orthogonalized(tf.linalg.matrix_transpose(matrices)))
    matrices, (a, b, c) = matrices / _norm(matrices), _POLYNOMIAL
    gram, product = tf.matmul(matrices, matrices, transpose_a=True), None
    for _ in range(_ROUNDS):
        factor = a * tf.eye(gram.shape[-1], dtype=gram.dtype) + b * gram + c * gram @ gram
        gram, product = factor @ gram @ factor, factor if product is None else product @ factor
    return matrices @ product


class Muon(AdamRule):
    """Moves a kernel equally far in all the directions of its momentum, and keeps its size."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._kernels = normalized_kernels(task)

    def update(
        self, weights: tf.Tensor, state: Any, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        by_adam, state = super().update(weights, state, gradient, noise, step)
        # Nesterov's momentum, from Adam's running mean of the gradient.
        ahead = adam.MOMENTUM * state[0] + (1 - adam.MOMENTUM) * gradient
        target = self.task.target
        parts, old, directions = map(target.split, (by_adam, weights, ahead))
        for index, (key, weight) in enumerate(target.data.free.items()):
            if key in self._kernels:
                shape = self.task.members, -1, weight.spec.shape[-1]
                kernel, direction = (tf.reshape(each[index], shape) for each in (old, directions))
                # An orthogonal matrix has a norm of the root of its shorter side.
                size = _norm(kernel)
                move = _RATE * size / np.sqrt(min(kernel.shape[1:])) * orthogonalized(direction)
                parts[index] = tf.reshape(size * (kernel - move) / _norm(kernel - move), shape[:2])
        return tf.concat(parts, 1), state
