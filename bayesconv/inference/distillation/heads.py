"""Gives a network one more head for each output, which is to predict its epistemic uncertainty."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.layers.scaling import FromRawUnits, LogDeviation
from bayesconv.likelihoods import Likelihood
from bayesconv.network import graph, structure
from bayesconv.utils.types import Network, Tensors

# A head's hidden layer has at most so many units, and this share of the network's weights, which
# keeps a student near one network's size. With fewer units than the last number, it is left out.
_MOST_UNITS, _WEIGHT_SHARE, _LEAST_UNITS = 32, 0.1, 4


def _keeps_positions(layer: Any) -> bool:
    is_plain = set(getattr(layer, "strides", [1])) == {1} and not structure.children(layer)
    return is_plain and (getattr(layer, "padding", "") != "valid" or set(layer.kernel_size) == {1})


def _features(steps: list[graph.Step], output: keras.KerasTensor, axis: int) -> Any:
    """The input of the last layer with weights, if it has the output's positions; else None."""
    makers = {id(tensor): step for step in steps for tensor in step.outputs}
    step = makers.get(id(output))
    while step and len(step.inputs) == 1 and not getattr(step.operation, "weights", None):
        step = makers.get(id(step.inputs[0]))
    if not step or len(step.inputs) > 1 or not step.inputs[0].dtype.startswith(("float", "bfloat")):
        return None
    theirs, ours = (np.delete(t.shape, axis).tolist() for t in (step.inputs[0], output))
    is_known = None not in ours[1:] or _keeps_positions(step.operation)
    return step.inputs[0] if theirs == ours and is_known else None


def _head(
    features: Any, first: np.ndarray, likelihood: Likelihood, units: int, seed: int, name: str
) -> Any:
    """An output layer that starts at the values `first`, one for each channel."""
    axis = likelihood.axis
    x, order = features, [*range(2, len(features.shape)), 1]
    if axis == 1:
        x = keras.layers.Permute(order, name=f"{name}_channels_last")(x)
    if units >= _LEAST_UNITS:
        start = keras.initializers.GlorotUniform(seed)
        x = keras.layers.Dense(units, "relu", kernel_initializer=start, name=f"{name}_hidden")(x)
    y = (last := keras.layers.Dense(len(first), kernel_initializer="zeros", name=name))(x)
    if likelihood.has_classes:
        last.bias.assign(first)
    else:
        y = LogDeviation(first.tolist(), name=f"{name}_log")(y)
    if axis == 1:
        y = keras.layers.Permute((np.argsort(order) + 1).tolist(), name=f"{name}_channels_first")(y)
    return y


def _called(network: Network, specs: Tensors, axes: list[int]) -> tuple[Any, Any, list[Any]]:
    """New inputs, the network's outputs on them, and the `_features` of each."""

    def fresh(a: Any) -> Any:
        dtype = tf.as_dtype(a.dtype).name
        return keras.Input(batch_shape=(None, *a.shape[1:]), dtype=dtype, name=a.name)

    if not structure.is_graph(network):
        inputs = keras.tree.map_structure(fresh, specs)
        return inputs, network(inputs), [None] * len(axes)
    model, steps = graph.read(network)
    read = [_features(steps, y, axis) for y, axis in zip(model.outputs, axes, strict=True)]
    inputs = keras.tree.map_structure(fresh, model.input)
    return inputs, *graph.replay(steps, model.inputs, [model.output, read], inputs)


def with_heads(
    network: Network,
    specs: Tensors,
    likelihoods: list[Likelihood],
    taught: list[np.ndarray],
    random: np.random.Generator,
) -> Network:
    """A model on the same layers, whose outputs have the channels of a student's.

    A head reads the last layer's input, where a graph shows that; and else the layer's output.

    Args:
        specs: The specs of the network's inputs.
        likelihoods: One for each output, in the order of the outputs' leaves.
        taught: For each output, some examples of what the student is to give, channels last.
    """
    inputs, outputs, features = _called(network, specs, [one.axis for one in likelihoods])
    names, joined = graph.released_output_names(network), []
    for index, y in enumerate(keras.tree.flatten(outputs)):
        axis, own, values = likelihoods[index].axis, features[index], taught[index]
        name = f"epistemic_{index}"
        y = keras.layers.Reshape([1], name=f"{name}_channel")(y) if len(y.shape) == 1 else y
        answers, uncertainties = np.split(values.reshape(-1, values.shape[-1]), [y.shape[axis]], 1)
        # At each position, a hidden layer on the features would take as long as a convolution.
        units = 0 if own is not None and len(y.shape) > 2 else _MOST_UNITS
        if own is None:
            moments = answers.mean(0, float).tolist(), answers.std(0, float).tolist()
            own = FromRawUnits(*moments, axis, name=f"{name}_input", dtype=y.dtype)(y)
        units = min(units, int(_WEIGHT_SHARE * network.count_params() / own.shape[axis]))
        seed = int(random.integers(2**31))
        head = _head(own, uncertainties.mean(0), likelihoods[index], units, seed, name)
        options = {"name": names[index] if names else f"{name}_joined"}
        options["dtype"] = "float64" if y.dtype == "float64" else "float32"
        joined.append(keras.layers.Concatenate(axis, **options)([y, head]))
    outputs = keras.tree.pack_sequence_as(outputs, joined)
    return keras.Model(inputs, outputs, name=f"{network.name}_student")
