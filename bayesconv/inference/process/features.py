"""The ways in which the examples may be turned into features. Held-out data chooses one."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.conversion import scaling
from bayesconv.engine import tracing
from bayesconv.engine.program import Program
from bayesconv.inference import layouts
from bayesconv.inference.process.depths import DepthFeatures
from bayesconv.inference.process.patches import PatchFeatures
from bayesconv.inference.process.signals import SignalFeatures
from bayesconv.network import structure
from bayesconv.predictors.gaussian_process import runner
from bayesconv.utils import data
from bayesconv.utils.standardization import Standardization
from bayesconv.utils.types import Arrays, Network

# Kernels are drawn from so many examples.
_SOURCES = 256


class Features:
    """A network from raw inputs to blocks of features, each `[n, features]`."""

    def __init__(self, name: str, inputs: Any, blocks: list[keras.KerasTensor]) -> None:
        self.name, self.inputs, self.blocks = name, inputs, blocks
        network = keras.Model(inputs, blocks)
        self._runner = runner(network, _as_one_draw)

    def __call__(self, x: Arrays) -> list[tf.Tensor]:
        return data.take(self._runner(x), 0)


def _as_one_draw(network: Network, x: Any) -> list[tf.Tensor]:
    return data.take(keras.tree.flatten(network(x, training=False)), None)


def of_prior(
    x: np.ndarray, rows: np.ndarray, targets: np.ndarray | None, random: np.random.Generator
) -> Iterator[Features]:
    """For each layout that `x` may have, the likeliest first.

    Args:
        rows: Those that may be learned from, in a random order.
        targets: For a regression, one number for each example.
    """
    counts, some = np.isin(np.arange(len(x)), rows), x[rows[:_SOURCES]]
    for layout in layouts.candidates(some):
        standardization = Standardization.of(
            x, counts, layouts.channel_axis(layout, x.shape[1:]), targets
        )
        scale: Any = scaling.Input(standardization, np.array([True]), True).layer()
        inputs = keras.Input(x.shape[1:], dtype=scale.dtype)
        arranged = layouts.arranging(layout, x.shape[1:])
        blocks = [arranged(scale(inputs))]
        if layout != "table":
            kind: Any = SignalFeatures if blocks[0].ndim == 3 else PatchFeatures
            sources = arranged(scale(tf.constant(some, scale.dtype))).numpy()
            blocks = kind.drawn(sources, random)(blocks[0])
        yield Features(layout, inputs, blocks)


def scalings(program: Program, x: Arrays, standardize: bool | None) -> dict[str, list[Any]]:
    """The ways to try: a layer or None for each input. A network may scale its inputs itself."""
    ways: dict[str, list[Any]] = {} if standardize else {"raw": [None] * len(keras.tree.flatten(x))}
    if standardize is not False:
        uses = scaling.of_inputs(program, x)
        layers = [each.layer() for each in uses] if standardize else scaling.direct_layers(uses)
        ways |= {"standardised": layers} if standardize or any(layers) else {}
    return ways


def scaled(x: Any, layers: list[Any]) -> Any:
    """The inputs under one of the `scalings`."""
    pairs = zip(keras.tree.flatten(x), layers, strict=True)
    return keras.tree.pack_sequence_as(x, [layer(a) if layer else a for a, layer in pairs])


def of_network(
    network: Network, program: Program, x: Arrays, ways: dict[str, list[Any]]
) -> Iterator[Features]:
    """For each of the `scalings`."""
    depths = DepthFeatures.of(network, program, x)
    specs = structure.input_specs(network) or tracing.specs_of(x)
    for name, layers in ways.items():
        each = []
        for (path, spec), layer in zip(keras.tree.flatten_with_path(specs), layers, strict=True):
            # Keras wants a dict's inputs to have the names of their keys.
            key = path[-1] if path and isinstance(path[-1], str) else None
            dtype = layer.dtype if layer else spec.dtype.name
            each.append(keras.Input(spec.shape[1:], dtype=dtype, name=key))
        inputs = keras.tree.pack_sequence_as(specs, each)
        yield Features(name, inputs, depths(scaled(inputs, layers)))
