"""Finds how a network ends: in which link, such as a softmax, and in which layout."""

from collections.abc import Collection, Iterable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.network import graph, structure
from bayesconv.weights.current_pass import Call

# The links that make probabilities, by the name of their op, their layer and their Keras operation.
TO_PROBABILITIES = {"Softmax": keras.activations.softmax, "Sigmoid": keras.activations.sigmoid}
IN_PLACE = ("Identity", "Cast")
_PASS_THROUGH = (*IN_PLACE, "Reshape", "Squeeze", "ExpandDims", "Transpose")
# These pick or average the values of their first input, so probabilities stay probabilities.
_PICKING = (
    *("StridedSlice", "Slice", "GatherV2", "Tile", "ReverseV2", "Unpack", "Mean", "Max"),
    *("AvgPool", "AvgPool3D", "ResizeBilinear", "ResizeNearestNeighbor"),
)
_LINKS = (*TO_PROBABILITIES, "Exp")
# After these the channels may be on another axis, even where the shape is the same.
_REARRANGING = ("Transpose", "Reshape", "MatMul", "BatchMatMulV2", "Einsum")


def source_of(tensor: tf.Tensor, passing: Collection[str] = _PASS_THROUGH) -> tf.Tensor:
    """The tensor from which `tensor` has its values, through any ops in `passing`."""
    while tensor.op.type in passing:
        tensor = tensor.op.inputs[0]
    return tensor


def _sources(tensor: tf.Tensor) -> list[tf.Operation]:
    """The ops that make `tensor`, looking past any that only pick, average or join values."""
    op = source_of(tensor).op
    parts = {"Pack": op.inputs, "ConcatV2": op.inputs[:-1]}.get(op.type)
    parts = op.inputs[:1] if op.type in _PICKING else parts
    return [source for part in parts for source in _sources(part)] if parts else [op]


def last_op(output: tf.Tensor) -> str:
    """The type of the link, such as a softmax, that all the values come from; else of their op."""
    direct, sources = source_of(output).op, _sources(output)
    kind = sources[0].type
    if direct.type == kind or kind not in _LINKS or any(op.type != kind for op in sources):
        return direct.type
    # Some columns of a softmax are probabilities each on their own, as a sigmoid's are.
    is_part = kind == "Softmax" and sources[0].outputs[0].shape[-1] not in output.shape[1:]
    return "Sigmoid" if is_part else kind


def is_channels_first(output: tf.Tensor, calls: Iterable[Call]) -> bool:
    """Whether `output` still has the layout that a channels-first layer gave it."""
    first = (c.outputs for c in calls if getattr(c.layer, "data_format", "") == "channels_first")
    made = {tensor.ref() for tensor in first if isinstance(tensor, tf.Tensor)}
    waiting, seen = [output] if made and (output.shape.rank or 0) > 2 else [], set()
    while waiting:
        if (tensor := waiting.pop()).ref() in made:
            return True
        if tensor.ref() not in seen and tensor.op.type not in _REARRANGING:
            seen.add(tensor.ref())
            waiting += [each for each in tensor.op.inputs if each.shape.rank == output.shape.rank]
    return False


def final_links(model: Any) -> list[Any]:
    """The layers and ops that apply a softmax or sigmoid as the last step to an output."""
    if type(model) is keras.layers.TimeDistributed:
        return final_links(model.layer)
    if not structure.is_graph(model):
        # What a custom layer does with its `activation` is unknown, and a recurrent one reuses it.
        ends_in_it = type(model).__module__.startswith(("keras.", "bayesconv."))
        ends_in_it &= not isinstance(model, keras.layers.RNN)
        named = type(model).__name__ in TO_PROBABILITIES
        is_link = named or getattr(model, "activation", None) in TO_PROBABILITIES.values()
        return [model] if ends_in_it and is_link else []
    copy, steps = graph.read(model)
    outputs = set(map(id, copy.outputs))
    last = [step for step in steps if outputs & set(map(id, step.outputs))]
    read = {id(tensor) for step in steps for tensor in step.inputs}
    links = []
    for step in last:
        step_links = final_links(step.operation)
        calls = [other for other in steps if other.operation is step.operation]
        if step_links and any(
            id(t) in read or id(t) not in outputs for c in calls for t in c.outputs
        ):
            raise ValueError(
                "`logits` must be False where other layers read the last activation too. "
                f"Received: logits=True, with '{step.operation.name}' feeding other layers"
            )
        links += step_links
    return links
