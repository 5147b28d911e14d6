"""The weights of the pass in progress, which reach each layer without going through Keras."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from bayesconv.ops.axes import Size
from bayesconv.weights.spec import Params


@dataclass
class Pass:
    """One run of a network. Layers are the keys of its dicts.

    Attributes:
        weights: Each layer's weights, `[draws] + shape`.
        draws: How many draws are folded, draw-major, into the batch axis. None means one draw, and
            weights without the leading axis.
        seeds: Present for a layer that is to apply its estimator.
        updates: Whether batch normalisation moves its stored statistics.
        untiled: For an input that only repeats one batch for every draw, that batch, by `ref()`.
        inputs: Filled with each layer's inputs, one per call.
        statistics: Filled with each batch normalisation's mean and variance, in training mode.
    """

    weights: dict[Any, Params]
    draws: Size
    seeds: dict[Any, tf.Tensor] = field(default_factory=dict)
    updates: bool = False
    untiled: dict[Any, tf.Tensor] = field(default_factory=dict)
    inputs: dict[Any, list[tf.Tensor]] | None = None
    statistics: dict[Any, tuple[tf.Tensor, tf.Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A lone draw runs as a stock layer does, with no reshapes to stop ops from fusing.
        if isinstance(self.draws, int) and self.draws == 1:
            self.draws = None
            self.weights = {
                layer: {name: tf.squeeze(value, 0) for name, value in weights.items()}
                for layer, weights in self.weights.items()
            }


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)
# False while a `BayesianModel`, which adds the KL itself, collects the other losses.
kl_in_losses: ContextVar[bool] = ContextVar("kl_in_losses", default=True)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives `variable` a value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
