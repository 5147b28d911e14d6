"""The ONNX format. Its packages are an extra, and are imported on use."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.predictors.export.formats import SCHEMA_NAME, Endpoint, Format, Served
from bayesconv.utils import arrays
from bayesconv.utils.types import Arrays, Tensors

# The latest that tf2onnx 1.17 supports.
_OPSET = 18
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


def _unmark_compiled(graph: Any) -> bool:
    """Lets functions under XLA be inlined, such as Keras's grouped convolution. Says if any are."""
    functions = graph.library.function
    holders = [*graph.node, *functions, *(node for each in functions for node in each.node_def)]
    marked = [holder for holder in holders if "_XlaMustCompile" in holder.attr]
    for holder, key in itertools.product(marked, ["_XlaMustCompile", "_noinline"]):
        holder.attr.pop(key, None)
    return bool(marked)


def _converted(endpoint: Endpoint) -> Any:
    """The ONNX model. Large weights pass the converter as inputs, and then become constants."""
    import onnx
    from tf2onnx import convert, optimizer, tf_loader, tfonnx

    weights = {f"weights_{i}": a for i, a in enumerate(keras.tree.flatten(endpoint.weights))}
    large = {k: a for k, a in weights.items() if arrays.example_bytes(a, 0) > _CONVERTED_BYTES}

    def serve(x: Tensors, given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        # A tensor that was captured instead would lose its shape in a loop, once it is frozen.
        flat = [given[k] if k in given else tf.constant(a.numpy()) for k, a in weights.items()]
        values = keras.tree.pack_sequence_as(endpoint.weights, flat)
        # As a function of its own, its ops get a prefix. Else some share their names with those in
        # the body of a loop, which ONNX forbids.
        return execution.current().traced(endpoint.function)(x, values)

    specs = endpoint.signature, {k: tf.TensorSpec(a.shape, a.dtype, k) for k, a in large.items()}
    traced = execution.current().traced(serve, input_signature=specs).get_concrete_function()
    # These are the steps of `convert.from_function`, which takes captured tensors for inputs too.
    inputs = [a.name for a in traced.inputs[: len(keras.tree.flatten(specs))]]
    outputs = [a.name for a in traced.outputs]
    with tf.device("CPU"):
        frozen = tf_loader.from_function(traced, inputs, outputs)
    with tf.Graph().as_default() as graph:
        if _unmark_compiled(frozen):
            frozen = tf_loader.tf_optimize(inputs, outputs, frozen)
        tf.import_graph_def(frozen, name="")
        converted = tfonnx.process_tf_graph(
            graph,
            continue_on_error=True,
            opset=_OPSET,
            custom_op_handlers={op: (_less_one, []) for op in _LESS_ONE},
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=convert.tensor_names_from_structed(traced, inputs, outputs),
        )
        model = optimizer.optimize_graph(converted).make_model("bayesconv")
    for given in [each for each in model.graph.input if each.name in large]:
        model.graph.input.remove(given)
        values = large[given.name].numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, given.name))
    return model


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

    def write(self, endpoint: Endpoint, schema: str, path: str) -> Served:
        import onnx

        # It warns of each transposition that an unknown size keeps it from removing.
        logging.getLogger("tf2onnx.optimizer.TransposeOptimizer").setLevel(logging.ERROR)
        model = _converted(endpoint)
        # The converter passes on an op that it does not know, and only logs that.
        ops = {(node.op_type, node.domain) for graph in _graphs(model.graph) for node in graph.node}
        if unknown := sorted(op for op, domain in ops if not onnx.defs.has(op, domain)):
            raise self.refusal(f"ONNX has no ops for {unknown}")
        onnx.helper.set_model_props(model, {SCHEMA_NAME: schema})
        size = sum(each.ByteSize() for each in model.graph.initializer)
        options = {"save_as_external_data": size > _INLINE_BYTES}
        onnx.save(model, path, "protobuf", location=f"{Path(path).name}.data", **options)
        return partial(_run, path)


def _run(path: str, x: Arrays) -> dict[str, np.ndarray]:
    import onnxruntime

    (options := onnxruntime.SessionOptions()).log_severity_level = 4  # Only fatal errors.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    given = zip((a.name for a in session.get_inputs()), keras.tree.flatten(x), strict=True)
    names = [a.name for a in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(given)), strict=True))
