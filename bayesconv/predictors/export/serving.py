"""Makes the function that an export serves, and has it written and checked."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from bayesconv.calibration.adjustment import Adjustments
from bayesconv.calibration.decision import Decision
from bayesconv.engine import fusion
from bayesconv.engine.runner import Runner, Style
from bayesconv.interop.internals import attributes
from bayesconv.network import stateful, structure
from bayesconv.novelty.novelty import Novelty, served
from bayesconv.ops import execution
from bayesconv.ops.axes import shape_of
from bayesconv.prediction.in_graph import summarized
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors import padding
from bayesconv.predictors.export import check, decisions
from bayesconv.predictors.export.formats import Endpoint, Format, SavedModel
from bayesconv.predictors.export.onnx_format import ONNX
from bayesconv.predictors.export.tflite import TFLite
from bayesconv.predictors.sizes import Shapes
from bayesconv.utils import checks, files
from bayesconv.utils.cache import TRACING, TraceCache
from bayesconv.utils.context import setting
from bayesconv.utils.frame import Frame
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, FilePath, Network, Tensors


def _not_empty(x: tf.Tensor) -> tf.Tensor:
    """`x`, or a blank example if it has none. Some kernels give an empty batch the wrong shape."""
    examples, *rest = shape_of(x)
    return tf.concat([x, tf.zeros([tf.maximum(1 - examples, 0), *rest], x.dtype)], 0)


def format_for(name: str | None, path: FilePath, int8: Data | None) -> Format:
    """The format of this name; or without a name, the one that the suffix of `path` picks."""
    names = ["saved_model", "tflite", "litert", "onnx"]
    kind = Path(path).suffix.lower()[1:] if name is None else checks.one_of(name, "format", names)
    if kind in ("tflite", "litert"):
        return TFLite(int8)
    if int8 is not None:
        raise checks.refuse("format", "be 'tflite' for `int8`", name or Path(path).suffix)
    return ONNX() if kind == "onnx" else SavedModel()


def _open_sizes(specs: Tensors) -> int:
    return sum(size is None for spec in keras.tree.flatten(specs) for size in spec.shape)


def default_signature(nets: list[Network], schema: Schema) -> Tensors:
    """The strictest network's inputs, less any channel axis that the fitted data came without."""
    declared = [specs for specs in map(structure.input_specs, nets) if specs is not None]
    if (specs := min(declared, key=_open_sizes, default=None)) is None:
        raise ValueError(
            "`input_signature` must be given for a network that has not recorded the shapes of its "
            "inputs. Received: input_signature=None"
        )
    spec, *others = keras.tree.flatten(specs)
    if frame := schema.frame:
        (shape := [None, *schema.inputs.shape])[frame.axes()] = [None] * len(frame.size)
        return tf.TensorSpec(shape, spec.dtype)
    rank = 1 + len(keras.tree.flatten(schema.inputs)[0].shape)
    if others or spec.shape[rank:] != [1]:
        return specs
    return keras.tree.pack_sequence_as(specs, [tf.TensorSpec(spec.shape[:rank], spec.dtype)])


def _endpoint(
    style: Style,
    runner: Runner,
    adjustments: Adjustments,
    sampling: Sampling,
    given: Tensors,
    novelty: Novelty | None,
    decided: list[Decision | None],
    frame: Frame | None,
) -> Endpoint:
    """From inputs of the `given` signature to the summaries of each output, and what is added."""
    outputs, net = adjustments.outputs, runner.program.net
    framed = tf.TensorSpec(frame.shape(given.shape), given.dtype) if frame else given
    signature = structure.with_channel(net, framed)
    axis, specs = outputs.likelihoods[0].axis, keras.tree.flatten(signature)
    if any(None in spec.shape[1:] for spec in specs):
        pad = padding.find(runner, Shapes(signature, axis))
    else:
        pad = padding.needed(runner, signature, axis, TraceCache())
    outputs.check(runner.trace(pad.blank() if pad else signature).heads)
    numbers, run = adjustments.portable(runner, style)

    def answer(x: Tensors, weights: Tensors) -> dict[str, tf.Tensor]:
        raw, x = x, structure.with_channel(net, frame(x) if frame else x)
        added, x = (pad.added(x), pad.padded(x)) if pad else ([], x)
        y = run(x, list(map(tf.convert_to_tensor, weights)))
        y = pad.cropped(y, added) if pad else y
        y = keras.tree.map_structure(lambda a: frame.cropped(a, raw), y) if frame else y
        each = map(partial(summarized, sampling), outputs.likelihoods, outputs.flat(y))
        each = map(decisions.served, decided, outputs.likelihoods, outputs.flat(y), each)
        results = outputs.named(list(each))
        return results | (served(novelty, x, results.get("epistemic")) if novelty else {})

    def serve(x: Tensors, weights: Tensors) -> dict[str, tf.Tensor]:
        examples = shape_of(keras.tree.flatten(x)[0])[0]
        if isinstance(examples, int):
            return answer(x, weights)
        answers = answer(keras.tree.map_structure(_not_empty, x), weights)
        return {name: values[:examples] for name, values in answers.items()}

    nets = [*runner.networks, *([novelty._network] if novelty else [])]
    held = (v for each in nets for x in structure.walk(each) for v in attributes(x).values())
    tables = [v for v in held if isinstance(v, tf.saved_model.experimental.TrackableResource)]
    return Endpoint(serve, given, numbers, tables)


@execution.full_precision
def export(
    path: FilePath,
    kind: Format,
    runner: Runner,
    adjustments: Adjustments,
    sampling: Sampling,
    schema: Schema,
    signature: Tensors,
    novelty: Novelty | None,
    decided: list[Decision | None],
    predict: check.Predict,
    real: Arrays | None,
) -> None:
    """See `Predictor.export`. The file must answer as `predict` does, on any `real` inputs."""
    if novelty is not None and not isinstance(novelty, Novelty):
        raise checks.refuse("novelty", "be None or a `bayesconv.Novelty`", novelty)
    for each in runner.networks:
        stateful.refuse(each, "an export")
    net = runner.program.net
    if not isinstance(signature, Mapping):
        kind.typical, real = (structure.by_position(net, x) for x in (kind.typical, real))
    is_coarse = kind.typical is not None or any(
        "16" in x.compute_dtype for each in runner.networks for x in structure.walk(each)
    )
    runner = runner.in_float32() if kind.needs_float32 else runner
    x, expected = check.answers(predict, net, signature, kind.typical if real is None else real)
    verdicts = list(map(decisions.verdicts, decided, expected.values()))
    endpoint = _endpoint(
        kind.style, runner, adjustments, sampling, signature, novelty, decided, schema.frame
    )
    with files.replacing(path, parents=True) as draft:
        with TRACING, setting(fusion.exporting, True):
            written = kind.write(endpoint, json.dumps(schema.get_config()), draft)
        if fault := check.disagreement(written, x, expected, verdicts, is_coarse):
            remedy = "Try another `format`"
            if kind.typical is not None:
                remedy = "Export without `int8`, or a student from `inference.distill`"
            raise ValueError(
                f"The {kind.name} file must answer as the predictor does, but {fault}. Nothing was "
                f"written. {remedy}."
            )
