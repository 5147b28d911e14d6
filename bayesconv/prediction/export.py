"""Exports draws as a SavedModel that runs without this library."""

import os
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.classification import Classification
from bayesconv.prediction.outputs import Heads
from bayesconv.runtime import tracing as inspection
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.utils import data


def _summaries(likelihood: Likelihood, params: tf.Tensor) -> dict[str, tf.Tensor]:
    """`Prediction`'s main attributes, in ops that TFLite has."""
    values = likelihood.mean(params)
    mean = tf.reduce_mean(values, 0)
    if isinstance(likelihood, Classification):
        logs = likelihood.class_log_probs(params)
        top = tf.reduce_max(logs, 0)
        log_mean = top + tf.math.log(tf.reduce_mean(tf.exp(logs - top), 0))
        total = -tf.reduce_sum(tf.exp(log_mean) * log_mean, -1)
        aleatoric = -tf.reduce_mean(tf.reduce_sum(tf.exp(logs) * logs, -1), 0)
        epistemic = tf.maximum(total - aleatoric, 0)
    else:
        aleatoric = tf.reduce_mean(likelihood.variance(params), 0)
        epistemic = tf.reduce_mean(tf.square(values - mean), 0)
        total = aleatoric + epistemic
    mean = likelihood.in_output_layout(mean)
    return {"mean": mean, "total": total, "aleatoric": aleatoric, "epistemic": epistemic}


def _default_signature(net: Any) -> Any:
    inputs = getattr(net, "inputs", None)
    if not inputs:
        raise ValueError(
            "`input_signature` must be given for a network without a `keras.Input`. "
            "Received: input_signature=None"
        )
    inputs = inputs[0] if isinstance(net, keras.Sequential) else net.input
    return keras.tree.map_structure(inspection.spec_of, inputs)


def export(
    path: str | os.PathLike[str],
    fixed: Snapshot,
    heads: Heads,
    noise: Any,
    signature: Any,
    temperature: float,
) -> None:
    engine = fixed.engine
    signature = _default_signature(engine.net) if signature is None else signature
    heads.check(signature)
    trunk, head = engine.parts()
    # A graph with one branch per draw, each with its own variables, is one that TFLite can freeze.
    draws = [data.take(fixed.source.take(i, 1), 0) for i in range(fixed.source.size)]
    values = [draws, fixed.stock, [value for _, value in noise], fixed.centre or {}]
    module = tf.Module()
    module.values = [tf.Variable(v, trainable=False) for v in keras.tree.flatten(values)]

    def serve(x: Any) -> dict[str, tf.Tensor]:
        read = [tf.convert_to_tensor(variable) for variable in module.values]
        draws, stock, scales, centre = keras.tree.pack_sequence_as(values, read)
        with engine.scope(stock):
            features = trunk(x, training=False)
            outputs = [engine.one_draw(head, features, w, centre or None) for w in draws]
        with keras.StatelessScope([(v, s) for (v, _), s in zip(noise, scales, strict=True)]):
            params = heads.parameters(
                keras.tree.map_structure(lambda *y: tf.stack(y), *outputs), temperature
            )
        results = heads.pack(list(map(_summaries, heads.likelihoods, params)))
        if heads.single:
            return results
        named = results.items() if isinstance(results, Mapping) else enumerate(results)
        return {f"{name}_{key}": value for name, result in named for key, value in result.items()}

    module.serve = tf.function(serve, input_signature=[signature], autograph=False)
    tf.saved_model.save(module, os.fspath(path), signatures=module.serve)
