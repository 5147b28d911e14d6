"""The weights of the pass in progress, which reach each layer without going through Keras."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from bayesconv.ops.axes import Size
from bayesconv.weights.random_weight import RandomWeight


@dataclass
class Call:
    """One call of a layer: its first argument, and once it is over, its result.

    Attributes:
        ops: In a graph, the indices of the operations that it added.
    """

    layer: Any
    inputs: Any
    outputs: Any = None
    ops: range = range(0)


@dataclass
class Pass:
    """One run of a network.

    Attributes:
        weights: The value of each random weight, `[draws] + shape`.
        draws: How many draws are folded, draw-major, into the batch axis. None means one draw, and
            weights without the leading axis.
        index: The number of that one draw, which tells its member.
        seeds: Present for a kernel whose layer is to apply its estimator.
        updates: Whether our batch normalisation moves its stored statistics at once.
        needs_gradients: False where the result will not be differentiated.
        untiled: For an input that only repeats one batch for every draw, that batch, by `ref()`.
        written: Filled with the new values of statistics that were not moved at once.
        writes: Filled with how often each of those was moved: a shared layer moves at each call.
        used: Filled with the weights that were read.
        calls: If a list, filled with the layers' calls, in the order in which they begin.
        outputs: If a list, the network's result is added to it, before any draws are unfolded.
        assigned: Filled with what one draw assigned to other variables, by their `id`.
        losses: Filled with what one draw's layers gave to `add_loss`.
        reads: If a list, each read of a weight gets an op of its own, whose result is added to it.
        draws_seeds: Set once one draw has used a seed generator, as dropout does.
    """

    weights: dict[RandomWeight, tf.Tensor]
    draws: Size = None
    index: int = 0
    seeds: dict[RandomWeight, tf.Tensor] = field(default_factory=dict)
    updates: bool = False
    needs_gradients: bool = True
    untiled: dict[Any, tf.Tensor] = field(default_factory=dict)
    written: dict[RandomWeight, tf.Tensor] = field(default_factory=dict)
    writes: Counter[RandomWeight] = field(default_factory=Counter)
    used: set[RandomWeight] = field(default_factory=set)
    calls: list[Call] | None = None
    outputs: list[Any] | None = None
    assigned: dict[int, tf.Tensor] = field(default_factory=dict)
    losses: list[tf.Tensor] = field(default_factory=list)
    reads: list[tf.Tensor] | None = None
    draws_seeds: bool = False

    def __post_init__(self) -> None:
        # A single draw runs as an ordinary layer does, with no reshapes to stop ops from fusing.
        if isinstance(self.draws, int) and self.draws == 1:
            self.draws = None
            self.weights = {weight: tf.squeeze(value, 0) for weight, value in self.weights.items()}

    def read(self, weight: RandomWeight) -> tf.Tensor:
        """The value of `weight` in this pass."""
        self.used.add(weight)
        if self.reads is None:
            return self.weights[weight]
        self.reads.append(tf.identity(self.weights[weight]))
        return self.reads[-1]


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)
# False while a `BayesianModel`, which adds the KL itself, collects the other losses.
kl_in_losses: ContextVar[bool] = ContextVar("kl_in_losses", default=True)
