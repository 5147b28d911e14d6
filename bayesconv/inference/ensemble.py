"""Separately trained models as the members of one network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesconv.conversion import convert as conversion
from bayesconv.layers.base import RandomLayer
from bayesconv.runtime import structure
from bayesconv.runtime.structure import Layer
from bayesconv.utils import checks

# What may differ between the configs of two layers that compute the same function.
_INCIDENTAL = ("name", "trainable", "seed", "_initializer", "_regularizer", "_constraint")


def _architecture(model: Layer) -> dict[str, Any]:
    def describe(layer: Layer) -> Any:
        shapes = [tuple(variable.shape) for variable in layer.weights]
        if structure.children(layer):
            return type(layer).__name__, shapes
        settings = {k: v for k, v in layer.get_config().items() if not k.endswith(_INCIDENTAL)}
        return type(layer).__name__, shapes, settings

    return {place: describe(layer) for place, layer in structure.walk(model).items()}


def stack(models: Sequence[Layer], *, logits: bool = False) -> Layer:
    """One network whose members are stock `models` of one architecture, with point weights.

    Wrap the result in a `BayesianModel`. `logits` drops a final softmax or sigmoid.
    """
    if (
        not isinstance(models, Sequence)
        or not models
        or any(map(structure.holds_random_layers, models))
    ):
        raise checks.refuse("models", "be a list of stock Keras models", models)
    first = _architecture(models[0])
    for index, other in enumerate(map(_architecture, models)):
        if differing := [p for p in first | other if first.get(p) != other.get(p)]:
            raise ValueError(
                f"`models` must share one architecture. Received: model {index}, which differs "
                f"from model 0 at the place '{differing[-1]}'"
            )
    net = conversion.convert(models[0], posterior="point", members=len(models), logits=logits)
    walks = [structure.walk(model) for model in models]
    for place, layer in structure.walk(net).items():
        sources = [walk[place] for walk in walks]
        if isinstance(layer, RandomLayer):
            for name, weight in layer.random_weights.items():
                weight.restart([getattr(source, name) for source in sources])
        elif not structure.holds_random_layers(layer):
            values = zip(*(source.get_weights() for source in sources), strict=True)
            if not all(np.array_equal(each[0], value) for each in values for value in each):
                raise ValueError(
                    "`models` may differ only in convolutional, dense and batch normalisation "
                    f"layers. Received: different weights in '{layer.name}'"
                )
    return net
