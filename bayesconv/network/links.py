"""What the last ops of a traced network say about its outputs."""

from collections.abc import Iterable

import tensorflow as tf

from bayesconv.weights.current_pass import Call

_PASS_THROUGH = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose")
# These pick or average the values of their first input, so probabilities stay probabilities.
_PICKING = (
    *("StridedSlice", "Slice", "GatherV2", "Tile", "ReverseV2", "Unpack", "Mean", "Max"),
    *("AvgPool", "AvgPool3D", "ResizeBilinear", "ResizeNearestNeighbor"),
)
_LINKS = ("Softmax", "Sigmoid", "Exp")
# After these the channels may be on another axis, even where the shape is the same.
_REARRANGING = ("Transpose", "Reshape", "MatMul", "BatchMatMulV2", "Einsum")


def source_of(tensor: tf.Tensor) -> tf.Operation:
    """The op that computes the values of `tensor`, looking past those that only rearrange them."""
    while tensor.op.type in _PASS_THROUGH:
        tensor = tensor.op.inputs[0]
    return tensor.op


def _sources(tensor: tf.Tensor) -> list[tf.Operation]:
    """The same, looking past those too that pick, average or join values."""
    op = source_of(tensor)
    parts = {"Pack": op.inputs, "ConcatV2": op.inputs[:-1]}.get(op.type)
    parts = op.inputs[:1] if op.type in _PICKING else parts
    return [source for part in parts for source in _sources(part)] if parts else [op]


def last_op(output: tf.Tensor) -> str:
    """The type of the link, such as a softmax, that all the values come from; else of their op."""
    direct, sources = source_of(output), _sources(output)
    kind = sources[0].type
    if direct.type == kind or kind not in _LINKS or any(op.type != kind for op in sources):
        return direct.type
    # Some columns of a softmax are probabilities each on their own, as a sigmoid's are.
    is_part = kind == "Softmax" and sources[0].outputs[0].shape[-1] not in output.shape[1:]
    return "Sigmoid" if is_part else kind


def is_channels_first(output: tf.Tensor, calls: Iterable[Call]) -> bool:
    """Whether `output` still has the layout that a channels-first layer gave it."""
    made = {
        call.outputs.ref()
        for call in calls
        if getattr(call.layer, "data_format", None) == "channels_first"
        and isinstance(call.outputs, tf.Tensor)
    }
    waiting, seen = [output] if made and (output.shape.rank or 0) > 2 else [], set()
    while waiting:
        if (tensor := waiting.pop()).ref() in made:
            return True
        if tensor.ref() not in seen and tensor.op.type not in _REARRANGING:
            seen.add(tensor.ref())
            waiting += [each for each in tensor.op.inputs if each.shape.rank == output.shape.rank]
    return False
