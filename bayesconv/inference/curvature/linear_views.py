"""Sees a dense or convolutional layer, ordinary or ours, as a matrix that multiplies patches."""

import math
from typing import Any

import tensorflow as tf

from bayesconv.inference.subjects import Subject
from bayesconv.layers import namesakes
from bayesconv.layers.depthwise import DepthwiseConv
from bayesconv.layers.linear import LinearLayer
from bayesconv.likelihoods import targets
from bayesconv.network import structure
from bayesconv.ops.axes import shape_of
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Network, Params, Tensors

LINEAR = (LinearLayer, *namesakes.LINEAR)


class LinearView:
    """Before its activation, each group of a layer's outputs is `patches @ matrix`.

    The bias is the matrix's last row.

    Attributes:
        layer: The layer in the program's network.
        keys: The keys of its kernel and of any bias. The first is its `name`.
        is_shared: Whether the network calls it more than once.
        shape: The shape of the matrices, `[groups, patch size, outputs per group]`.
    """

    def __init__(self, layer: Network, namesake: LinearLayer, place: str, is_shared: bool) -> None:
        self.layer, self._namesake, self.is_shared = layer, namesake, is_shared
        self.is_channels_first = namesake.channels_first
        self.keys = [place + name for name in namesake.random_weights]
        self.name = self.keys[0]
        is_depthwise = isinstance(namesake, DepthwiseConv)
        groups = namesake.input_depth if is_depthwise else getattr(namesake, "groups", 1)
        depth = namesake.output_depth(namesake.input_depth)
        patch = math.prod(namesake.random_weights["kernel"].spec.shape) // depth
        self.shape = (groups, patch + namesake.use_bias, depth // groups)

    def by_group(self, values: tf.Tensor) -> tf.Tensor:
        """The layer's inputs or outputs as `[groups, n, ..., channels per group]`."""
        *leading, depth = shape_of(values := self._namesake.to_channels_last(values))
        groups = self.shape[0]
        return targets.move(tf.reshape(values, [*leading, groups, depth // groups]), -2, 0)

    def patches(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[groups, n] + output positions + [patch size]`."""
        _, n, *rest = shape_of(x := self.by_group(inputs))
        seen = self._namesake.patches(tf.reshape(x, [self.shape[0] * n, *rest]))
        seen = tf.reshape(seen, [self.shape[0], n, *shape_of(seen)[1:]])
        ones = [(0, 0)] * (seen.shape.rank - 1) + [(0, int(self._namesake.use_bias))]
        return tf.pad(seen, ones, constant_values=1)

    def weights(self, matrices: tf.Tensor) -> Params:
        """Matrices `[draws] + shape` as a kernel and any bias."""
        groups, rows, columns = self.shape
        joined = tf.reshape(tf.transpose(matrices, [0, 2, 1, 3]), [-1, rows, groups * columns])
        kernel = self._namesake.as_kernel(joined[:, : rows - self._namesake.use_bias])
        return dict(zip(self.keys, [kernel, joined[:, -1]], strict=False))


def find(subject: Subject, x: Arrays) -> dict[str, LinearView | None]:
    """The linear layers by place, in the order of their last calls on inputs like `x`.

    None stands for one that has no view: it has two kernels or code of its own, or a loop calls it.
    """
    program, original = subject.program, subject.network
    places, looped, shared = structure.walk(program.net), set(), set()
    shapes: dict[Network, Any] = {}

    def look(x: Tensors) -> None:
        for call in program.calls(x)[1]:
            if isinstance(call.layer, LINEAR):
                shared.update({call.layer} & shapes.keys())
                shapes.pop(call.layer, None)
                shapes[call.layer] = getattr(call.inputs, "shape", None)
                if getattr(call.inputs, "graph", None) is not tf.compat.v1.get_default_graph():
                    looped.add(call.layer)

    program.inspect(look, x, data.count(x))
    originals = {place: layer for layer, place in reversed(structure.walk(original).items())}

    def view(layer: Network) -> LinearView | None:
        namesake, source = layer, originals[places[layer]]
        if layer in looped or not (
            type(layer) in namesakes.ORDINARY or namesakes.has_namesake(source)
        ):
            return None
        if not isinstance(layer, LinearLayer):
            namesake = namesakes.ours(source, posterior="point")
            namesake.build(tuple(shapes[layer]))
        if namesake.kernel_names != ["kernel"]:
            return None
        linear = LinearView(layer, namesake, places[layer], layer in shared)
        return linear if all(key in program.whole for key in linear.keys) else None

    return {places[layer]: view(layer) for layer in shapes}
