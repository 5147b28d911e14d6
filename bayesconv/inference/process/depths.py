"""Features from several depths of a trained network."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.inference.process import grids
from bayesconv.novelty import taps
from bayesconv.novelty.taps import Tap
from bayesconv.utils import config
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import current_pass

# A depth's positions are averaged down until it has so many features.
_FEATURES = 4096


def _root(values: tf.Tensor) -> tf.Tensor:
    """The signed square root, made smooth at zero. It tames the few large activations."""
    return values * tf.math.rsqrt(tf.abs(values) + 1e-3)


@config.register
class DepthFeatures(keras.layers.Layer):
    """Runs a network, and gives its activations as blocks of features, each `[n, features]`.

    It reads the calls that a `Program` records, and so runs only inside one.

    Args:
        network: Any model.
        places: Where to read it.
        cells: For each of those, the grids over which its positions are averaged.
    """

    def __init__(
        self, network: Network, places: Sequence[Sequence[Any]], cells: Any, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32", "autocast": False})
        self.network, self.built = network, True
        self.places = tuple(map(tuple, places))
        self.cells = tuple(tuple(map(tuple, each)) for each in cells)

    @classmethod
    def of(cls, network: Network, program: Program, x: Arrays) -> Self:
        """At evenly spaced depths. Each with positions is read both on a grid and as a whole."""
        places = taps.choose(program, x, None)

        def shapes(x: Tensors) -> list[tf.TensorShape]:
            _, calls = program.calls(x, needs_gradients=False)
            return [each.shape for each in taps.read(program.net, places, calls)]

        cells = []
        for _, *sizes, channels in program.inspect(shapes, x, program.trace(x).batch_size or 3):
            each = grids.fitting(sizes, _FEATURES / channels), [1] * len(sizes)
            cells.append(each[each[0] == each[1] :])
        return cls(network, places, cells)

    def call(self, x: Tensors) -> list[tf.Tensor]:
        self.network(x, training=False)
        current: Any = current_pass.get()
        places, blocks = [Tap(*each) for each in self.places], []
        activations = taps.read(self.network, places, current.calls)
        for tap, read, cells in zip(places, activations, self.cells, strict=True):
            values, mask = tap.split(read)
            values = values if mask is None else values * mask
            blocks += [_root(grids.flat(grids.means(values, grid))) for grid in cells]
        return blocks

    def compute_output_spec(self, x: Any) -> list[keras.KerasTensor]:
        return [keras.KerasTensor((None, None)) for each in self.cells for _ in each]

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        return super().get_config() | {
            "network": network,
            "places": self.places,
            "cells": self.cells,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        own = {key: config[key] for key in ("network", "places", "cells")}
        return cls(**config | keras.saving.deserialize_keras_object(own))
