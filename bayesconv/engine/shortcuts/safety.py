"""Which networks are known to treat each example on its own, with no mask, state or randomness.

Only such a network gives the same result when its draws are folded into the batch axis. The lists
hold exact classes, since a subclass may compute anything. What is missing from them is not wrong:
it runs one draw at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from bayesconv import layers
from bayesconv.engine import pooling
from bayesconv.interop.internals import is_rematerialized, op_name
from bayesconv.interop.patching import has_own_call
from bayesconv.layers.cropping import CropToMatch
from bayesconv.layers.scaling import FromRawUnits, LogDeviation, ToRawUnits
from bayesconv.network import graph, structure
from bayesconv.network.graph import Graph, Step
from bayesconv.utils.types import Network


def ordinary(names: str) -> set[type]:
    """Keras's layers of these names, where `{}` stands for each rank."""
    return {getattr(keras.layers, n.format(rank)) for n in names.split() for rank in (1, 2, 3)}


# These never touch the first axis, and may change the rank.
_PER_EXAMPLE_LAYERS = {getattr(layers, name) for name in layers.__all__} | ordinary(
    """Dense Conv{}D Conv{}DTranspose DepthwiseConv1D DepthwiseConv2D SeparableConv1D
    SeparableConv2D MaxPooling{}D AveragePooling{}D GlobalMaxPooling{}D GlobalAveragePooling{}D
    ZeroPadding{}D Cropping{}D UpSampling{}D SpatialDropout{}D Embedding Flatten Reshape Permute
    RepeatVector Resizing"""
)
# These keep the rank. They broadcast their arguments, or work along an `axis`.
_SAME_RANK_LAYERS = {CropToMatch, FromRawUnits, LogDeviation, ToRawUnits} | ordinary(
    """Activation ReLU LeakyReLU PReLU ELU Softmax Identity Rescaling Dropout Add Subtract Multiply
    Average Maximum Minimum Concatenate BatchNormalization LayerNormalization GroupNormalization
    UnitNormalization Normalization"""
)
_SAME_RANK_OPS = (
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Maximum", "Minimum", "Negative"),
    *("Absolute", "Abs", "Square", "Sqrt", "Exp", "Log", "Tanh", "Sigmoid", "Relu", "Relu6"),
    *("LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Softplus", "HardSigmoid", "HardSilu"),
    *("Softmax", "LogSoftmax", "Concatenate", "Cast"),
)
_REDUCTIONS = ("Mean", "Sum", "Max", "Min")


def is_listed(step: Step) -> bool:
    kind = op_name(step.operation) or type(step.operation)
    return kind in {*_PER_EXAMPLE_LAYERS, *_SAME_RANK_LAYERS, *_SAME_RANK_OPS, *_REDUCTIONS}


def has_ordinary_behaviour(step: Step) -> bool:
    """No method is replaced, and any activation is one of Keras's own."""
    home = getattr(getattr(step.operation, "activation", None), "__module__", "keras.activations")
    return not has_own_call(step.operation) and home.startswith("keras.") and "activations" in home


def keeps_the_batch_axis(step: Step) -> bool:
    """Every tensor has the batch axis first, of any size, and another axis after it."""
    return all(len(t.shape) > 1 and t.shape[0] is None for t in step.inputs + step.outputs)


def avoids_the_batch_axis(step: Step) -> bool:
    """No `axis` is the first one."""
    axis = getattr(step.operation, "axis", ())
    return axis is not None and all(each % len(step.inputs[0].shape) for each in np.ravel(axis))


def broadcasts_per_example(step: Step) -> bool:
    """Broadcasting pairs each example with itself, and no constant has an axis of examples."""
    operation, rank = step.operation, len(step.outputs[0].shape)
    if type(operation) in _PER_EXAMPLE_LAYERS or op_name(operation) in _REDUCTIONS:
        return len(step.inputs) == 1
    given = [*step.arguments[0], *step.arguments[1].values()]
    constants = [value for value in given if not graph.symbolic(value)]
    if type(operation) is keras.layers.Rescaling:
        constants += [operation.scale, operation.offset]
    shapes = [np.shape(constant) for constant in constants]
    return all(len(tensor.shape) == rank for tensor in step.inputs) and all(
        len(shape) < rank or shape[0] == 1 for shape in shapes
    )


def makes_no_mask(step: Step) -> bool:
    return not getattr(step.operation, "mask_zero", False)


def is_not_pinned(step: Step) -> bool:
    return not step.pinned


def trains_per_example(step: Step) -> bool:
    """Whether the step keeps the examples apart in training too."""
    operation = step.operation
    pools = type(operation) is keras.layers.BatchNormalization and operation.trainable
    shared_noise = (getattr(operation, "noise_shape", None) or [None])[0] is not None
    return not (pools or shared_noise or getattr(operation, "activity_regularizer", None))


# A step is safe if it meets all of these. Each may rely on those before it.
CONDITIONS: list[Callable[[Step], bool]] = [
    is_listed,
    has_ordinary_behaviour,
    keeps_the_batch_axis,
    avoids_the_batch_axis,
    broadcasts_per_example,
    makes_no_mask,
    is_not_pinned,
]


class Safe(NamedTuple):
    """The graph of a safe network, and its steps with those of the models among them."""

    net: Network
    graph: Graph
    steps: list[Step]

    @property
    def has_flags(self) -> bool:
        """Whether some step has a mode of its own, which Keras would hand on to the next."""
        return any(step.flags for step in self.steps)

    @property
    def needs_no_trace(self) -> bool:
        """Whether the network needs no `Overrides`, and has no output that could feed another."""
        layers = [self.net, *(step.operation for step in self.steps)]
        is_overridden = any(is_rematerialized(x) or type(x) in pooling.LAYERS for x in layers)
        return len(self.graph.model.outputs) == 1 and not (is_overridden or self.has_flags)


def read(net: Network) -> Safe | None:
    """None unless `net` is a graph model, each of whose steps is safe at inference."""
    if not structure.is_graph(net) or has_own_call(net):
        return None
    steps = list((flow := graph.read(net)).steps)
    for step in flow.steps:
        nested = structure.is_graph(step.operation)
        skipped = (is_listed, broadcasts_per_example) if nested else ()
        if not all(condition(step) for condition in CONDITIONS if condition not in skipped):
            return None
        if nested:
            if (inner := read(step.operation)) is None:
                return None
            steps += inner.steps
    return Safe(net, flow, steps)
