"""Lays a prediction's arrays out by example, position and channel, wherever their channels are."""

import math
from typing import Any

import numpy as np

# A `Prediction`, whose own module is built on this one.
Summaries = Any


def are_elements(p: Summaries) -> bool:
    """Whether each channel is an element of its own. Under `Categorical` they are the classes."""
    return p.mean.ndim == p.aleatoric.ndim


def count(p: Summaries) -> int:
    return p.mean.shape[p.likelihood.axis] if p.mean.ndim > 1 else 1


def classes(p: Summaries) -> list[Any]:
    """What the user calls each class: its name, its column of one-hot rows, or else its index."""
    total, known = p.class_log_probs.shape[-1], p.likelihood.class_names or []
    if not known and p.aleatoric.ndim == 1 and len(p.likelihood.columns or ()) == total:
        known = p.likelihood.columns
    # A network may have outputs to spare.
    return [*known, *range(len(known), total)]


def names(p: Summaries) -> list[Any]:
    """What the user calls each channel of a classification's `p.mean`."""
    if not are_elements(p):
        return classes(p)
    if len(p.likelihood.columns or ()) == count(p):
        return list(p.likelihood.columns)
    return classes(p)[1:] if count(p) == 1 and p.likelihood.class_names else list(range(count(p)))


def last(p: Summaries, values: np.ndarray) -> np.ndarray:
    """An array shaped as `p.mean`, as `[n, positions, channels]`."""
    values = np.moveaxis(values, p.likelihood.axis, -1) if values.ndim > 1 else values
    return values.reshape(len(p), math.prod(p.mean.shape[1:]) // count(p), count(p))


def of_classes(p: Summaries, values: np.ndarray) -> np.ndarray:
    """`elements + [classes]`, shaped as `p.mean`: for a Bernoulli, only the yes."""
    return values[..., 1] if are_elements(p) else p.likelihood.in_output_layout(values)


def along(p: Summaries, values: Any) -> np.ndarray:
    """One value or row for each channel, ready to broadcast over the positions of `p.mean`."""
    after = p.mean.ndim - 2 if p.likelihood.axis == 1 and np.ndim(values) else 0
    return np.expand_dims(values, tuple(range(1, 1 + after)))
