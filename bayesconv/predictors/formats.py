"""Writes a module's function `serve` as a SavedModel, for TFLite or as ONNX."""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from bayesconv.interop.internals import flex_ops
from bayesconv.utils import arrays, checks
from bayesconv.utils.types import FilePath, Tensors

_ONNX_OPSET = 18
# Weights of more bytes go into a second file. One file holds 2 GiB, and converting copies them.
_ONNX_INLINE = 2**29


def _saved_model(module: tf.Module, path: str) -> None:
    tf.saved_model.save(module, path, signatures=module.serve)


def _tflite(module: tf.Module, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _saved_model(module, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        kinds = tf.lite.OpsSet
        converter.target_spec.supported_ops = [kinds.TFLITE_BUILTINS, kinds.SELECT_TF_OPS]
        converted = converter.convert()
    Path(path).write_bytes(converted)
    if ops := flex_ops(converted):
        warnings.warn(
            f"TFLite has no ops of its own for {ops}, so this file needs its Flex delegate.",
            stacklevel=4,
        )


def _onnx(module: tf.Module, path: str) -> None:
    try:
        import onnx
        import tf2onnx
    except ImportError as error:
        raise ImportError("`format='onnx'` needs the extra `bayesconv[onnx]`.") from error

    # It warns of each transposition that an unknown size keeps it from removing.
    logging.getLogger("tf2onnx.optimizer.TransposeOptimizer").setLevel(logging.ERROR)
    (signature,) = module.serve.input_signature
    model, _ = tf2onnx.convert.from_function(module.serve, [signature], _ONNX_OPSET)
    # The converter makes an input of each tensor that a layer holds, as `Normalization` does.
    traced = module.serve.get_concrete_function()
    inputs, held = traced.inputs[::-1], traced.captured_inputs[::-1]
    constants = {tensor.name: value for tensor, value in zip(inputs, held, strict=False)}
    for stray in [each for each in model.graph.input if each.name in constants]:
        value = constants[stray.name].numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, stray.name))
        model.graph.input.remove(stray)
    # The converter passes on an op that it does not know, and only logs that.
    if unknown := sorted(
        {n.op_type for n in model.graph.node if not onnx.defs.has(n.op_type, n.domain)}
    ):
        raise ValueError(
            "`format` must be 'saved_model' for this predictor, since ONNX has no ops for "
            f"{unknown}. Received: format='onnx'"
        )
    is_large = sum(math.prod(each.dims) for each in model.graph.initializer) * 4 > _ONNX_INLINE
    beside = f"{Path(path).name}.data"
    onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=beside)
    onnx.checker.check_model(path, full_check=True)


_WRITERS = {"saved_model": _saved_model, "tflite": _tflite, "litert": _tflite, "onnx": _onnx}


def writer(format: str | None, path: FilePath) -> Callable[[tf.Module, str], None]:
    """The writer of `format`; or without one, of the format that the suffix of `path` names."""
    if format is None:
        return _WRITERS.get(Path(path).suffix.lower()[1:], _saved_model)
    return _WRITERS[checks.one_of(format, "format", _WRITERS)]


def held(write: Callable[[tf.Module, str], None], numbers: Tensors) -> Tensors:
    """`numbers` as a module is to hold them for this writer.

    The ONNX converter freezes variables into one graph, which has a limit. It leaves tensors out.
    """
    size = sum(arrays.example_bytes(each, 0) for each in keras.tree.flatten(numbers))
    if write is _onnx and size > _ONNX_INLINE:
        return numbers
    return keras.tree.map_structure(lambda value: tf.Variable(value, trainable=False), numbers)
