"""How a training step turns what it has computed into a change of the variables."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from bayesconv.network.table import Owners


@dataclass(frozen=True)
class TapedStep:
    """One batch's forward pass, on a tape that can be differentiated once.

    Attributes:
        tape: It has recorded the pass, from the trainable variables to the loss.
        loss: The whole loss, divided among the replicas.
        owners: The layers that hold random weights.
        kl_factor: What the summed KL is multiplied by: its weight over the size of the dataset,
            before any warm-up.
    """

    tape: tf.GradientTape
    loss: tf.Tensor
    owners: Owners
    kl_factor: tf.Tensor


class UpdateRule:
    """The default rule: the optimiser gets the gradient of the whole loss.

    An optimiser that needs more of the step inherits from this class too, and overrides it.
    """

    def callbacks(self) -> list[keras.callbacks.Callback]:
        """What a `fit` is to run beside the user's callbacks."""
        return []

    def check_outside_fit(self) -> None:
        """Refuses a step that is taken without those callbacks, if it needs them."""

    def gradients(
        self, step: TapedStep, optimizer: keras.Optimizer, variables: list[keras.Variable]
    ) -> list[tf.Tensor | None]:
        """What `optimizer.apply` is to get for each of `variables`."""
        with step.tape:
            scaled = optimizer.scale_loss(step.loss)
        return step.tape.gradient(scaled, variables)


def rule_of(optimizer: keras.Optimizer) -> UpdateRule:
    """The rule of an optimiser, which may be wrapped for loss scaling."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return inner if isinstance(inner, UpdateRule) else UpdateRule()
