"""Exports a predictor as a graph that runs without this library."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.calibration.adjustment import Adjusted, mean_of
from bayesconv.engine import fusion
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.classification import Classification
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.novelty.novelty import Novelty, portable
from bayesconv.ops.axes import shape_of
from bayesconv.prediction import summaries
from bayesconv.predictors import formats
from bayesconv.utils import checks, files
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import FilePath, Network, Tensors
from bayesconv.weights.current_pass import setting

# Near the least normal float32. A probability below it adds nothing to an entropy.
_SMALLEST = 1e-37


def _served(likelihood: Likelihood, params: tf.Tensor) -> dict[str, tf.Tensor]:
    """`Prediction`'s main attributes, in ops that TFLite has."""
    draws, *elements, _ = shape_of(params)
    values = likelihood.mean(params)
    if isinstance(likelihood, Classification):
        logs = likelihood.class_log_probs(params)
        logs = tf.transpose(tf.reshape(logs, [draws, -1, logs.shape[-1]]), [2, 0, 1])
        found = summaries.moments(*summaries.softmax(logs))
        aleatoric, log_mean = found.noise / draws, tf.math.log(tf.maximum(found.mean, _SMALLEST))
        total, epistemic = summaries.information(found.mean, log_mean, aleatoric)
    else:
        variances = tf.reshape(likelihood.variance(params), [draws, -1])
        found = summaries.moments(tf.reshape(values, [1, draws, -1]), variances)
        aleatoric, epistemic = found.noise / draws, found.squares / draws
        total = aleatoric + epistemic
    parts = {"total": total, "aleatoric": aleatoric, "epistemic": epistemic}
    mean = likelihood.in_output_layout(tf.reduce_mean(values, 0))
    return {"mean": mean} | {name: tf.reshape(part, elements) for name, part in parts.items()}


def _not_empty(x: tf.Tensor) -> tf.Tensor:
    """`x`, or a blank example if it has none. Some kernels give an empty batch the wrong shape."""
    examples, *rest = shape_of(x)
    return tf.concat([x, tf.zeros([tf.maximum(1 - examples, 0), *rest], x.dtype)], 0)


def _resources(net: Network) -> list[object]:
    """The lookup tables and bare TensorFlow variables that a call of `net` may read."""
    kinds = tf.saved_model.experimental.TrackableResource | tf.Variable
    held = (value for layer in structure.walk(net) for value in vars(layer).values())
    return [value for value in held if isinstance(value, kinds)]


def signature_for(net: Network, given: Tensors | None) -> Tensors:
    if (signature := structure.input_specs(net) if given is None else given) is None:
        raise ValueError(
            "`input_signature` must be given for a network that has not recorded the shapes of its "
            "inputs. Received: input_signature=None"
        )
    return signature


def holder(nets: list[Network], outputs: Outputs) -> tf.Module:
    """A module that holds what a graph of these may read beside their weights."""
    module = tf.Module()
    module.resources = [resource for net in nets for resource in _resources(net)]
    module.scales = [v.value for likelihood in outputs.likelihoods for v in likelihood.weights]
    return module


def summarised(outputs: Outputs, params: list[tf.Tensor]) -> dict[str, tf.Tensor]:
    """What an export returns, from the likelihoods' parameters."""
    return outputs.named(list(map(_served, outputs.likelihoods, params)))


def write(
    path: FilePath,
    format: str | None,
    module: tf.Module,
    answer: Callable[[Tensors], dict[str, tf.Tensor]],
    signature: Tensors,
) -> None:
    """Exports `answer`, which may read what `module` holds."""

    def serve(x: Tensors) -> dict[str, tf.Tensor]:
        examples = shape_of(keras.tree.flatten(x)[0])[0]
        if isinstance(examples, int):
            return answer(x)
        found = answer(keras.tree.map_structure(_not_empty, x))
        return {name: values[:examples] for name, values in found.items()}

    writer = formats.writer(format, path)
    module.serve = tf.function(serve, input_signature=[signature], autograph=False)
    with TRACING, setting(fusion.exporting, True), files.replacing(path, parents=True) as draft:
        writer(module, draft)


def export(
    path: FilePath,
    format: str | None,
    draws: Adjusted,
    signature: Tensors | None,
    temperature: float,
    novelty: Novelty | None,
) -> None:
    snapshot, outputs = draws.snapshot, draws.outputs
    outputs.check(snapshot.trace(signature := signature_for(snapshot.layout, signature)))
    needs_plain = any(one.about_plain for one in draws.each)
    snapshots = [snapshot, draws.plain] if needs_plain else [snapshot]
    parts: list[Any] = [(each.layout, *each.portable()) for each in snapshots]
    if novelty is not None:
        if not isinstance(novelty, Novelty):
            raise checks.refuse("novelty", "be None or a `bayesconv.Novelty`", novelty)
        parts.append(portable(novelty))
    module = holder([net for net, _, _ in parts], outputs)
    module.numbers = [[tf.Variable(v, trainable=False) for v in numbers] for _, numbers, _ in parts]

    def run(index: int, *arguments: object) -> Tensors:
        return parts[index][2](*arguments, list(map(tf.convert_to_tensor, module.numbers[index])))

    def answer(x: Tensors) -> dict[str, tf.Tensor]:
        own = run(0, x)
        plain = run(1, x) if needs_plain else None
        y = draws.spread_out(own, lambda about_plain: mean_of(plain if about_plain else own))
        results = summarised(outputs, draws.parameters(y, temperature))
        return results if novelty is None else results | run(-1, x, results.get("epistemic"))

    write(path, format, module, answer, signature)
