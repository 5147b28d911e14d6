"""Lays targets and their weights out like a likelihood's elements, never by broadcasting."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.ops.axes import Size, static
from bayesconv.utils import checks


def move(x: Any, source: int, target: int) -> Any:
    """`np.moveaxis`, for tensors too."""
    if isinstance(x, np.ndarray):
        return np.moveaxis(x, source, target)
    order = list(range(x.shape.rank))
    order.insert(target % x.shape.rank, order.pop(source))
    return x if order == sorted(order) else tf.transpose(x, order)


def fit_exactly(y: tf.Tensor, shape: Sequence[Size], name: str) -> tf.Tensor:
    """`y`, if it has `shape`. Sizes that are not static are checked when the graph runs."""
    if y.shape.rank is None or not y.shape.is_compatible_with(static(shape)):
        raise ValueError(
            f"`{name}` must have the shape {tuple(static(shape))} that the network's outputs "
            f"imply, give or take a channel axis of size 1. Received: {name}.shape={y.shape}"
        )
    return tf.reshape(y, shape)


def fit_elements(y: tf.Tensor, shape: Sequence[Size], axis: int, name: str) -> tf.Tensor:
    """`y` in `shape`, from which it may differ only by a channel axis of size 1."""
    if y.shape.rank == len(shape) + 1 and y.shape[axis] == 1:
        y = tf.squeeze(y, axis)
    elif y.shape.rank == len(shape) - 1 and static(shape)[axis] == 1:
        y = tf.expand_dims(y, axis)
    return fit_exactly(y, shape, name)


def fit_weights(weights: tf.Tensor, shape: Sequence[Size], axis: int) -> tf.Tensor:
    """Weights per example, per position or per element, ready to broadcast to `shape`."""
    rank, name = weights.shape.rank, "sample_weight"
    if rank == 1 or (rank == 2 and weights.shape[1] == 1):
        return tf.reshape(fit_elements(weights, shape[:1], -1, name), [-1] + [1] * (len(shape) - 1))
    if rank == len(shape) - 1 or (rank == len(shape) and weights.shape[axis] == 1):
        shape = [1 if i == axis % len(shape) else size for i, size in enumerate(shape)]
    return fit_elements(weights, shape, axis, name)


def class_weights(table: Any, name: str) -> dict[str, float] | None:
    """A list or dict of class weights, keyed by strings as JSON would key it."""
    if table is None:
        return None
    pairs = table.items() if isinstance(table, Mapping) else enumerate(table)
    weights = {str(key): checks.positive(value, name, or_zero=True) for key, value in pairs}
    if not all(key.isdigit() for key in weights):
        raise checks.refuse(name, "be keyed by class indices", table)
    return weights


def class_vector(table: Mapping[str, float], classes: int) -> list[float]:
    """One weight per class; 1 for a class that `table` leaves out."""
    if any(int(key) >= classes for key in table):
        raise checks.refuse("class_weight", f"name only the {classes} classes", dict(table))
    return [table.get(str(index), 1.0) for index in range(classes)]
