"""The format of TFLite, which is now called LiteRT."""

import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop.internals import flex_ops
from bayesconv.predictors.export.check import in_signature
from bayesconv.predictors.export.formats import SCHEMA_NAME, Endpoint, Format, Served, save_module
from bayesconv.utils import data
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.standardization import Standardization
from bayesconv.utils.types import Arrays, Data, Tensors

# Bounds the time to find the 8-bit scales, which runs the examples one by one.
_TYPICAL_EXAMPLES = 500
# In 8 bits, these ops would round small probabilities to zero, and inputs in small units too.
_KEPT_FLOAT = """
ADD SUB MUL DIV NEG ABS SQUARE SQRT RSQRT SQUARED_DIFFERENCE EXP LOG LOGISTIC TANH SOFTMAX
LOG_SOFTMAX MAXIMUM MINIMUM SUM MEAN REDUCE_MAX CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE
STRIDED_SLICE RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE GATHER TILE FILL SELECT SELECT_V2
"""
# `tf.lite.Interpreter` warns that it is deprecated, and the quantiser uses it too.
_quietly = partial(warnings.catch_warnings, action="ignore", category=UserWarning)


def _typical(x: Data) -> Arrays:
    """Some of the examples, but none with a wild value, which would take up all of the 8 bits."""
    sample = Reservoir()
    for block in data.blocks(x):
        sample.add(block, _TYPICAL_EXAMPLES)
    every = np.ones(data.count(sample.rows), bool)
    numeric = (a for a in keras.tree.flatten(sample.rows) if a.dtype.kind in "iuf")
    wild = [Standardization.of(a, every, -1 if a.ndim > 1 else None, None).is_wild for a in numeric]
    is_wild = np.any([~every, *wild], 0)
    # Where most examples have one, such values are the rule.
    return data.take(sample.rows, ~is_wild if is_wild.mean() < 0.5 else every)


def _converter(folder: str) -> Any:
    """With TensorFlow's own ops allowed, its result tells which of them the model needs."""
    converter, kinds = tf.lite.TFLiteConverter.from_saved_model(folder), tf.lite.OpsSet
    converter.target_spec.supported_ops = [kinds.TFLITE_BUILTINS, kinds.SELECT_TF_OPS]
    return converter


class TFLite(Format):
    """TFLite quantises only constant weights, so in 8 bits each draw gets a branch."""

    name, needs_float32 = "tflite", True

    def __init__(self, int8: Data | None) -> None:
        if not hasattr(tf, "lite"):
            raise ImportError("`format='tflite'` needs a TensorFlow that still has `tf.lite`.")
        self.typical = None if int8 is None else _typical(int8)
        self.style = "plain loop" if int8 is None else "branches"

    def write(self, endpoint: Endpoint, schema: str, path: str) -> Served:
        with tempfile.TemporaryDirectory() as folder:
            names = save_module(endpoint, folder)
            if self.typical is None:
                converted = _converter(folder).convert()
            else:
                converted = self._in_int8(folder, names, endpoint.signature)
        Path(path).write_bytes(self._without_flex(converted))
        # By TFLite's convention, a model's own files follow it as a zip archive.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(SCHEMA_NAME), schema)

        def run(x: Arrays) -> dict[str, np.ndarray]:
            with _quietly():
                lite = tf.lite.Interpreter(model_content=Path(path).read_bytes())
            return lite.get_signature_runner()(**_by_name(names, x))

        return run

    def _without_flex(self, converted: bytes) -> bytes:
        if ops := flex_ops(converted):
            raise self.refusal(f"TFLite has no ops of its own for {ops}")
        return converted

    def _in_int8(self, folder: str, names: list[str], signature: Tensors) -> bytes:
        def examples() -> Iterator[dict[str, np.ndarray]]:
            batches = data.Batch(self.typical).split(keras.tree.flatten(signature)[0].shape[0] or 1)
            return (_by_name(names, in_signature(batch.x, signature)) for batch in batches)

        converter = _converter(folder)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = examples
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_ops=_KEPT_FLOAT.split())
        try:
            with _quietly():  # Only the debugger can leave ops out.
                return tf.lite.experimental.QuantizationDebugger(
                    converter=converter, debug_dataset=examples, debug_options=options
                ).get_nondebug_quantized_model()
        except RuntimeError:
            # Calibration runs the model, so it fails on an op that TFLite lacks. Name any such op.
            self._without_flex(_converter(folder).convert())
            raise


def _by_name(names: list[str], x: Arrays) -> dict[str, np.ndarray]:
    return dict(zip(names, keras.tree.flatten(x), strict=True))
