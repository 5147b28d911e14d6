"""Recurrent layers with `stateful=True`, which carry a state from each batch to the next."""

import keras

from bayesconv.network import structure
from bayesconv.utils.types import Network


def states(net: Network) -> list[keras.Variable]:
    """The variables that hold those states. Keras does not count them among the weights."""
    layers = (layer for layer in structure.walk(net) if isinstance(layer, keras.layers.RNN))
    held = keras.tree.flatten([layer.states for layer in layers if layer.stateful])
    return [state for state in held if state is not None]


def refuse(net: Network, what: str) -> None:
    """Refuses a stateful network for work that does not go through the batches in their order."""
    if states(net):
        raise ValueError(
            f"The network must have no stateful layer for {what}, where no state can be carried "
            "from batch to batch. Build it with `stateful=False`, copy its weights, and give whole "
            f"sequences. Received: '{net.name}', with `stateful=True`"
        )
