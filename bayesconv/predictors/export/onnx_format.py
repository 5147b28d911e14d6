"""The ONNX format. Its packages are an extra, and are imported on use."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.predictors.export.formats import SCHEMA_NAME, Format, Served
from bayesconv.utils import arrays
from bayesconv.utils.types import Tensors

_OPSET = 18
_UNREAD = "unread/"
# Weights of more bytes go into a second file, since one file holds only 2 GiB.
_INLINE_BYTES = 2**29
# A weight of more bytes is kept from the converter, which copies what it is given many times over.
_CONVERTED_BYTES = 2**18
# Ops that the converter lacks, which GELU and CELU use, each as `sign * (op(x) - 1)`.
_LESS_ONE = {"Erfc": ("Erf", -1), "Expm1": ("Exp", 1)}


def _less_one(context: Any, node: Any, name: str, arguments: list[Any]) -> None:
    from tf2onnx import utils

    op, sign = _LESS_ONE[node.type]
    dtype = utils.map_onnx_to_numpy_type(context.get_dtype(node.output[0]))
    one = context.make_const(utils.make_name("one"), np.ones((), dtype))
    terms = [context.make_node(op, node.input).output[0], one.output[0]]
    node.type = "Sub"
    context.replace_inputs(node, terms[::sign])


def _converted(module: tf.Module) -> Any:
    """The converter's model, for which the large weights are inputs, and only then constants."""
    import onnx
    import tf2onnx

    numbers = [list(each) for each in module.numbers]
    flat = keras.tree.flatten(numbers)
    large = {f"weights_{i}": a for i, a in enumerate(flat) if _size(a) > _CONVERTED_BYTES}

    def serve(x: Tensors, given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        values = [given.get(f"weights_{i}", a) for i, a in enumerate(flat)]
        # As a function of its own, its ops get a prefix. Else some share their names with those in
        # the body of a loop, which ONNX forbids.
        inner = execution.current().traced(module.serve_under)
        outputs = inner(x, keras.tree.pack_sequence_as(numbers, values))
        # The converter takes a captured tensor for an input, and fails on one that no output needs,
        # such as a weight beyond the layers that a `Novelty` reads. So each gets a reader.
        captured = tf.compat.v1.get_default_graph().internal_captures
        return outputs | {
            f"{_UNREAD}{i}": tf.identity(a)
            for i, a in enumerate(captured)
            if a.dtype != tf.resource
        }

    specs = {name: tf.TensorSpec(a.shape, a.dtype, name) for name, a in large.items()}
    signature = [*module.serve.input_signature, specs]
    whole = execution.current().traced(serve, input_signature=signature)
    handlers: dict[str, Any] = {op: (_less_one, []) for op in _LESS_ONE}
    model, _ = tf2onnx.convert.from_function(whole, signature, _OPSET, custom_op_handlers=handlers)
    graph, traced = model.graph, whole.get_concrete_function()
    for output in [each for each in graph.output if each.name.startswith(_UNREAD)]:
        graph.output.remove(output)
    # The converter may have merged a reader with a tensor that the network needs.
    needed = _read_names(graph)
    named = [(graph.initializer, a, a.name) for a in graph.initializer]
    for entries, each, name in named + [(graph.node, n, n.output[0]) for n in graph.node]:
        if name.startswith(_UNREAD) and name not in needed:
            entries.remove(each)
    needed = _read_names(graph)
    inputs, held = traced.inputs[::-1], traced.captured_inputs[::-1]
    constants = large | {tensor.name: value for tensor, value in zip(inputs, held, strict=False)}
    for stray in [each for each in graph.input if each.name in constants]:
        graph.input.remove(stray)
        if stray.name in large or stray.name in needed:
            values = constants[stray.name].numpy()
            graph.initializer.append(onnx.numpy_helper.from_array(values, stray.name))
    return model


def _read_names(graph: Any) -> set[str]:
    """The tensors that some node reads."""
    return {name for each in _graphs(graph) for node in each.node for name in node.input}


def _size(weights: Any) -> int:
    return arrays.example_bytes(weights, 0)


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph, and the bodies of the loops and branches in it."""
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


class ONNX(Format):
    name, needs_float32 = "onnx", True

    def __init__(self) -> None:
        try:
            import onnxruntime  # noqa: F401 (fails before any work is done)
            import tf2onnx  # noqa: F401
        except ImportError as error:
            raise ImportError("`format='onnx'` needs the extra `bayesconv[onnx]`.") from error

    def held(self, numbers: Tensors) -> Tensors:
        """The small ones are variables, which the converter freezes into its graph."""
        small = super().held
        return keras.tree.map_structure(
            lambda a: a if _size(a) > _CONVERTED_BYTES else small(a), numbers
        )

    def write(self, module: tf.Module, schema: str, path: str) -> None:
        import onnx

        # It warns of each transposition that an unknown size keeps it from removing.
        logging.getLogger("tf2onnx.optimizer.TransposeOptimizer").setLevel(logging.ERROR)
        model = _converted(module)
        # The converter passes on an op that it does not know, and only logs that.
        ops = {(node.op_type, node.domain) for graph in _graphs(model.graph) for node in graph.node}
        if unknown := sorted(op for op, domain in ops if not onnx.defs.has(op, domain)):
            raise self.refusal(f"ONNX has no ops for {unknown}")
        onnx.helper.set_model_props(model, {SCHEMA_NAME: schema})
        size = sum(each.ByteSize() for each in model.graph.initializer)
        options = {"save_as_external_data": size > _INLINE_BYTES}
        onnx.save(model, path, "protobuf", location=f"{Path(path).name}.data", **options)

    def open(self, module: tf.Module, path: str) -> Served:
        import onnxruntime

        (options := onnxruntime.SessionOptions()).log_severity_level = 4
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        given, made = (
            [a.name for a in each] for each in (session.get_inputs(), session.get_outputs())
        )

        def run(x: Any) -> dict[str, Any]:
            outputs = session.run(made, dict(zip(given, keras.tree.flatten(x), strict=True)))
            return dict(zip(made, outputs, strict=True))

        return run
