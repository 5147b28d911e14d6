"""The format of TFLite, which is now called LiteRT."""

import contextlib
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop.internals import flex_ops
from bayesconv.predictors.export.formats import SCHEMA_NAME, Format, SavedModel, Served, input_names
from bayesconv.utils import data
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.standardization import Standardization
from bayesconv.utils.types import Arrays, Data

_TYPICAL_EXAMPLES = 500
# In 8 bits, these ops would round small probabilities to zero, and inputs in small units too.
_KEPT_FLOAT = """
ADD SUB MUL DIV NEG ABS SQUARE SQRT RSQRT SQUARED_DIFFERENCE EXP LOG LOGISTIC TANH SOFTMAX
LOG_SOFTMAX MAXIMUM MINIMUM SUM MEAN REDUCE_MAX CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE
STRIDED_SLICE RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE GATHER TILE FILL SELECT SELECT_V2
"""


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


@contextlib.contextmanager
def _despite_deprecation() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*Warning: tf.lite.Interpreter is deprecated")
        yield


class TFLite(Format):
    """TFLite quantises and accelerates only constant weights, so each draw gets a branch."""

    name, unrolls, needs_float32 = "tflite", True, True

    def __init__(self, int8: Data | None) -> None:
        if not hasattr(tf, "lite"):
            raise ImportError("`format='tflite'` needs a TensorFlow that still has `tf.lite`.")
        self.typical = None if int8 is None else _typical(int8)

    def write(self, module: tf.Module, schema: str, path: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            SavedModel().write(module, schema, folder)
            converter = tf.lite.TFLiteConverter.from_saved_model(folder)
            # With TensorFlow's ops allowed, the converter tells which of them it needed.
            kinds = tf.lite.OpsSet
            converter.target_spec.supported_ops = [kinds.TFLITE_BUILTINS, kinds.SELECT_TF_OPS]
            if ops := flex_ops(converted := converter.convert()):
                raise self.refusal(f"TFLite has no ops of its own for {ops}")
            if self.typical is not None:
                converted = self._in_int8(tf.lite.TFLiteConverter.from_saved_model(folder), module)
        Path(path).write_bytes(converted)
        # By TFLite's convention, a model's own files follow it as a zip archive.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(SCHEMA_NAME), schema)

    def _in_int8(self, converter: Any, module: tf.Module) -> bytes:
        specs = keras.tree.flatten(module.serve.input_signature)

        def examples() -> Iterator[dict[str, np.ndarray]]:
            size = specs[0].shape[0] or 1
            for batch in data.Batch(self.typical).split(size):
                each = zip(input_names(module), specs, keras.tree.flatten(batch.x), strict=True)
                yield {
                    name: np.resize(a, (size, *a.shape[1:])).astype(spec.dtype.as_numpy_dtype)
                    for name, spec, a in each
                }

        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = examples
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_ops=_KEPT_FLOAT.split())
        # Only the debugger can leave ops out.
        with _despite_deprecation():
            quantizer = tf.lite.experimental.QuantizationDebugger(
                converter=converter, debug_dataset=examples, debug_options=options
            )
            return quantizer.get_nondebug_quantized_model()

    def open(self, module: tf.Module, path: str) -> Served:
        with _despite_deprecation():
            run = tf.lite.Interpreter(model_content=Path(path).read_bytes()).get_signature_runner()
        return lambda x: run(**dict(zip(input_names(module), keras.tree.flatten(x), strict=True)))
