"""Exports a predictor as a graph that runs without this library."""

from functools import partial

import keras
import tensorflow as tf

from bayesconv.calibration.adjustment import Adjustments, mean_of
from bayesconv.engine import fusion
from bayesconv.engine.runner import Runner
from bayesconv.interop.internals import attributes
from bayesconv.network import structure
from bayesconv.novelty.novelty import Novelty, served
from bayesconv.ops.axes import shape_of
from bayesconv.prediction.in_graph import summarized
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors import formats, padding
from bayesconv.predictors.sizes import Shapes
from bayesconv.utils import checks, files
from bayesconv.utils.cache import TRACING, TraceCache
from bayesconv.utils.context import setting
from bayesconv.utils.types import FilePath, Network, Tensors


def _not_empty(x: tf.Tensor) -> tf.Tensor:
    """`x`, or a blank example if it has none. Some kernels give an empty batch the wrong shape."""
    examples, *rest = shape_of(x)
    return tf.concat([x, tf.zeros([tf.maximum(1 - examples, 0), *rest], x.dtype)], 0)


def export(
    path: FilePath,
    writer: formats.Writer,
    runner: Runner,
    adjustments: Adjustments,
    sampling: Sampling,
    signature: Tensors | None,
    novelty: Novelty | None,
) -> None:
    """See `Predictor.export`."""
    outputs = adjustments.outputs
    if novelty is not None and not isinstance(novelty, Novelty):
        raise checks.refuse("novelty", "be None or a `bayesconv.Novelty`", novelty)
    signature = structure.input_specs(runner.program.net) if signature is None else signature
    if signature is None:
        raise ValueError(
            "`input_signature` must be given for a network that has not recorded the shapes of its "
            "inputs. Received: input_signature=None"
        )
    axis, specs = outputs.likelihoods[0].axis, keras.tree.flatten(signature)
    if any(None in spec.shape[1:] for spec in specs):
        pad = padding.find(runner, Shapes(signature, axis))
    else:
        pad = padding.needed(runner, signature, axis, TraceCache())
    outputs.check(runner.trace(pad.blank() if pad else signature).heads)
    plain = runner.plain if any(one.about_plain for one in adjustments.each) else None
    parts = [each.portable(formats.unrolls(writer)) for each in filter(None, [runner, plain])]
    module = tf.Module()
    module.numbers = formats.held(writer, [numbers for numbers, _ in parts])

    def answer(x: Tensors) -> dict[str, tf.Tensor]:
        values = (list(map(tf.convert_to_tensor, each)) for each in module.numbers)
        added, x = (pad.added(x), pad.padded(x)) if pad else ([], x)
        found = [run(x, own) for (_, run), own in zip(parts, values, strict=True)]
        found = [pad.cropped(y, added) for y in found] if pad else found
        y = adjustments.apply(found[0], lambda about_plain: mean_of(found[about_plain]))
        each = map(partial(summarized, sampling), outputs.likelihoods, outputs.flat(y))
        results = outputs.named(list(each))
        return results | (served(novelty, x, results.get("epistemic")) if novelty else {})

    def serve(x: Tensors) -> dict[str, tf.Tensor]:
        examples = shape_of(keras.tree.flatten(x)[0])[0]
        if isinstance(examples, int):
            return answer(x)
        found = answer(keras.tree.map_structure(_not_empty, x))
        return {name: values[:examples] for name, values in found.items()}

    module.serve = tf.function(serve, input_signature=[signature], autograph=False)
    with TRACING, setting(fusion.exporting, True), files.replacing(path, parents=True) as draft:
        nets = [runner.program.net, *([novelty._network] if novelty else [])]
        module.held = [*module.serve.get_concrete_function().variables, *_lookup_tables(nets)]
        writer(module, draft)


def _lookup_tables(nets: list[Network]) -> list[object]:
    held = (v for net in nets for layer in structure.walk(net) for v in attributes(layer).values())
    return [v for v in held if isinstance(v, tf.saved_model.experimental.TrackableResource)]
