"""Standardises the inputs and the targets inside the network, which so takes raw data."""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.layers.scaling import FromRawUnits, ToRawUnits
from bayesconv.likelihoods.base import Likelihood, Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import graph, structure
from bayesconv.ops import execution
from bayesconv.utils import config, data
from bayesconv.utils.standardization import ChannelStatistics, Standardization
from bayesconv.utils.types import Arrays, Network, Tensors

# Ops that only move values about, or pick among them.
_MOVING = {
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "ConcatV2", "Pack", "Unpack"),
    *("Split", "SplitV", "Slice", "StridedSlice", "Pad", "MirrorPad", "Tile", "ReverseV2", "Mean"),
    *("Max", "MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D", "ResizeBilinear", "SpaceToBatchND"),
    *("ResizeNearestNeighbor", "Cast"),
}
_CONVOLVING = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
# Ops that take values of any size: weights, a residual sum, a recurrent loop, or just the shape.
_TAKING = _CONVOLVING | {
    *("MatMul", "BatchMatMulV2", "Einsum", "Conv2DBackpropInput", "Conv3DBackpropInputV2"),
    *("AddV2", "TensorListFromTensor", "Shape", "Size", "ZerosLike"),
}
# Outputs from these ops have a range that a shift would move, or that a scale would stretch too.
_POSITIVE, _BOUNDED = ("Relu", "Softplus", "Exp", "Abs"), ("Sigmoid", "Tanh", "Softmax", "Relu6")
# Beside positions, a longer channel axis of the targets counts as positions, and gets one scale.
_MOST_CHANNELS = 16
# An output stays unscaled if its RMSE on 64 examples is then under half, and its MSE a quarter.
_TRIED, _NEARER = 64, 4.0
# Targets are checked against so many of the likelihoods' parameters at once: 32 MiB in float64.
_NUMBERS = 2**22


def _readers(tensor: tf.Tensor) -> list[tf.Operation]:
    """The first ops that do more with the values than to move them."""
    readers = []
    for op in tensor.consumers():
        moves = op.type in _MOVING and op.outputs[0].dtype.is_floating
        readers += [end for each in op.outputs for end in _readers(each)] if moves else [op]
    return readers


def _channel_axis(tensor: tf.Tensor, readers: list[tf.Operation]) -> int | None:
    """A convolution's positions must share one scale, whatever the input's shape suggests."""
    depths = {op.inputs[1].shape[-2] for op in readers if op.type in _CONVOLVING}
    axes = [-1, 1] if tensor.shape.rank > 1 else []
    return next((axis for axis in axes if not depths or tensor.shape[axis] in depths), None)


def _is_lookup(op: tf.Operation) -> bool:
    return op.type == "Cast" and op.outputs[0].dtype.is_integer


def _have_gradients(program: Program, x: Arrays) -> list[np.ndarray]:
    """Whether the outputs have a gradient by each input value, on 8 probes. An index has none."""
    random = np.random.default_rng(0)

    def probe(a: np.ndarray) -> tf.Tensor:
        is_text = a.dtype.kind not in "biuf"
        return tf.constant(a if is_text else random.random(a.shape, "float32"))

    leaves = keras.tree.flatten(x := keras.tree.map_structure(probe, data.take(x, slice(8))))
    with tf.GradientTape() as tape:
        tape.watch(floats := [a for a in leaves if a.dtype.is_floating])
        y = Snapshot.at_means(program)(x)
    gradients = dict(zip(map(id, floats), tape.gradient(y, floats), strict=True))
    slopes = (
        np.zeros(a.shape) if gradients.get(id(a)) is None else gradients[id(a)] for a in leaves
    )
    return [np.any(each, 0, keepdims=True) for each in slopes]


class Input(NamedTuple):
    """One array of a network's inputs.

    Attributes:
        standardization: The statistics of the array's values; None for text.
        is_quantity: For each channel, False if the network looks its values up.
        is_direct: The network weighs the values as they come. Otherwise it may scale them itself.
    """

    standardization: Standardization | None
    is_quantity: np.ndarray
    is_direct: bool

    def layer(self) -> FromRawUnits | None:
        """A new layer that standardises the array, and lets indices through."""
        if self.standardization is None or not self.is_quantity.any():
            return None
        (mean, deviation, axis), *ends, _ = self.standardization
        ends = [np.ma.array(end, mask=~self.is_quantity | np.isinf(end)).tolist() for end in ends]
        return FromRawUnits(
            np.where(self.is_quantity, mean, 0).tolist(),
            np.where(self.is_quantity, deviation, 1).tolist(),
            axis,
            limits=ends if any(end is not None for end in ends[0] + ends[1]) else None,
            dtype=self.standardization.moments.dtype,
        )


def of_inputs(
    program: Program, x: Arrays, counts: np.ndarray | None = None, targets: np.ndarray | None = None
) -> list[Input]:
    """How the network uses each array in `x`. The last two arguments are `Standardization`'s."""

    def look(inputs: Tensors) -> list[tuple[bool, bool, int | None]]:
        program.calls(inputs, needs_gradients=False)
        each = [(tensor, _readers(tensor)) for tensor in keras.tree.flatten(inputs)]
        return [
            (
                all(op.type in _TAKING for op in ops),
                any(map(_is_lookup, ops)),
                _channel_axis(t, ops),
            )
            for t, ops in each
        ]

    def floating(a: np.ndarray) -> np.ndarray:
        return a[:1].astype("float32") if a.dtype.kind in "biuf" else a[:1]

    with execution.without_kernel():
        uses = program.inspect(look, keras.tree.map_structure(floating, x), 2)
    counts = np.ones(data.count(x), bool) if counts is None else counts
    has_lookup = any(is_looked_up for _, is_looked_up, _ in uses)
    gradients, usages = _have_gradients(program, x) if has_lookup else [], []
    for index, values in enumerate(keras.tree.flatten(x)):
        is_direct, is_looked_up, axis = uses[index]
        if values.dtype.kind not in "biuf":
            usages.append(Input(None, np.array([False]), False))
            continue
        is_quantity = np.array([True])
        if is_looked_up:
            is_quantity = ChannelStatistics.of(gradients[index], np.ones(()), axis).mean > 0
        usages.append(
            Input(Standardization.of(values, counts, axis, targets), is_quantity, is_direct)
        )
    return usages


def direct_layers(inputs: list[Input]) -> list[Any]:
    """A layer for each input that the network weighs as it comes, and None for the others."""
    return [each.layer() if each.is_direct else None for each in inputs]


def observed(program: Program, outputs: Outputs, batch: data.Batch) -> list[Observed]:
    """The checked targets of each output and their weights, as arrays. A class is its number."""
    heads, plain = program.trace(batch.x).heads, Snapshot.at_means(program)
    outputs.check(heads)
    weights = outputs.under_masks(batch.sample_weight, plain.masks(batch.x))
    outputs.check_targets(heads, batch.y, weights)
    shapes = [p.shape[2:] for p in outputs.parameters(plain(data.take(batch.x, slice(1))))]
    parts, size = [], _NUMBERS // sum(shape.num_elements() for shape in shapes)
    for piece in batch._replace(sample_weight=weights).split(max(size, 1)):
        like = [tf.zeros([1, data.count(piece.y), *shape], tf.float64) for shape in shapes]
        targets = outputs.observe(like, piece.y, piece.sample_weight)
        parts.append(list(map(_as_arrays, outputs.likelihoods, targets)))
    return data.concatenate(parts)


def _as_arrays(likelihood: Likelihood, seen: Observed) -> Observed:
    values = np.argmax(seen.values, -1).astype("int32") if likelihood.has_classes else seen.values
    return Observed(np.asarray(values), np.asarray(seen.weights, "float32"), None)


def _of_targets(likelihood: Likelihood, observed: Observed) -> ChannelStatistics:
    """The mean and deviation of a regression's targets. A constant's deviation is its own size."""
    values, axis = observed.values, likelihood.axis
    has_channels = values.ndim == 2 or (values.ndim > 2 and values.shape[axis] <= _MOST_CHANNELS)
    statistics = ChannelStatistics.of(values, observed.weights, axis if has_channels else None)
    stand_in = np.where(statistics.mean != 0, np.abs(statistics.mean), 1)
    return statistics._replace(
        deviation=np.where(statistics.deviation > 0, statistics.deviation, stand_in)
    )


def _of_output(likelihood: Likelihood, targets: ChannelStatistics, last_op: str) -> Network | None:
    """The layer that takes standardised outputs to the targets' units, if there is one."""
    mean, deviation = targets.mean, targets.deviation
    if last_op in _POSITIVE:
        mean, deviation = 0 * mean, np.hypot(mean, deviation)
    if last_op in _BOUNDED or (units := likelihood.output_units(mean, deviation)) is None:
        return None
    return ToRawUnits(**units, axis=targets.axis, dtype=targets.dtype)


def _squared_error(likelihood: Likelihood, y: tf.Tensor, seen: Observed) -> float:
    mean = likelihood.mean(likelihood.parameters(tf.cast(y, tf.float64)))
    return float(np.sum(seen.weights * np.square(mean - seen.values)))


def of_outputs(
    network: Network, before: list[Any], outputs: Outputs, x: Arrays, observed: list[Observed]
) -> tuple[list[Any], list[Likelihood]]:
    """A layer or None for each output, in the network's order; and the likelihoods to start from.

    An output is left alone if it is much nearer to the targets as it is, as a trained one may be.
    """
    layers: list[Any] = [None] * len(observed)
    if all(one.has_classes for one in outputs.likelihoods):
        return layers, outputs.likelihoods
    program, likelihoods = Program(wrapped(network, before, layers)), list(outputs.likelihoods)
    rows, heads = np.linspace(0, data.count(x) - 1, _TRIED).astype(int), program.trace(x).heads
    raw = outputs.flat(data.take(Snapshot.at_means(program)(data.take(x, rows)), 0))
    for index, one in enumerate(outputs.likelihoods):
        if one.has_classes:
            continue
        targets, seen = _of_targets(one, observed[index]), data.take(observed[index], rows)
        likelihoods[index] = one.for_deviation(targets.deviation)
        if layer := _of_output(one, targets, outputs.flat(heads.last_ops)[index]):
            errors = [_squared_error(one, y, seen) for y in (raw[index], layer(raw[index]))]
            layers[index] = None if _NEARER * errors[0] < errors[1] else layer
    return outputs.like_leaves(layers, heads.specs), likelihoods


def _through(layers: list[Any], values: Tensors) -> Tensors:
    pairs = zip(layers, keras.tree.flatten(values), strict=True)
    return keras.tree.pack_sequence_as(values, [a if f is None else f(a) for f, a in pairs])


@config.register
class InRawUnits(structure.Transparent):
    """A built model between a layer, or None, for each of its inputs and each of its outputs."""

    def __init__(
        self, base: Network, before: list[Any], after: list[Any], name: str | None = None
    ) -> None:
        super().__init__(name=name or base.name, dtype="float32", autocast=False)
        self.base, self.before, self.after = base, before, after
        self.built = True

    def call(self, inputs: Tensors) -> Tensors:
        given = keras.tree.flatten(inputs)
        # An optional input that is absent had no array to measure.
        layers = iter(self.before)
        before = [None if a is None else next(layers) for a in given]
        return _through(self.after, self.base(_through(before, inputs)))

    def get_config(self) -> dict[str, Any]:
        layers = {"before": list(self.before), "after": list(self.after)}
        return super().get_config() | keras.saving.serialize_keras_object(layers)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        layers = {side: config[side] for side in ("before", "after")}
        layers = keras.saving.deserialize_keras_object(layers)
        return super().from_config(config | layers, custom_objects)


def wrapped(network: Network, before: list[Any], after: list[Any]) -> Network:
    """A model of the layers `before`, then those of `network` itself, and then `after`.

    A graph model stays one flat graph, for the sake of the engine's shortcuts.
    """
    if not any(layer is not None for layer in before + after):
        return network
    if not structure.is_graph(network):
        return InRawUnits(network, before, after)
    model, steps = graph.read(network)
    if any(after) and (names := graph.released_output_names(network)):
        after = [layer or keras.layers.Identity() for layer in after]
        for layer, name in zip(after, names, strict=True):
            layer.name = name
    inputs = [
        keras.Input(batch_shape=t.shape, dtype=layer.dtype if layer else t.dtype, name=t.name)
        for t, layer in zip(model.inputs, before, strict=True)
    ]
    outputs = graph.replay(steps, model.inputs, model.output, _through(before, inputs))
    inputs = keras.tree.pack_sequence_as(model.input, inputs)
    return keras.Model(inputs, _through(after, outputs), name=network.name)
