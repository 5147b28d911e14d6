"""A prediction's main summaries as tensors, for an export or a gradient."""

import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.ops.axes import shape_of
from bayesconv.prediction import summaries
from bayesconv.prediction.sampling import Sampling


def _logs_of_draws(likelihood: Likelihood, params: tf.Tensor) -> tf.Tensor:
    """`[draws, all the elements, classes]`. TFLite lacks some ops on more axes."""
    return likelihood.class_log_probs(
        tf.reshape(params, [shape_of(params)[0], -1, params.shape[-1]])
    )


def summarized(
    sampling: Sampling, likelihood: Likelihood, outputs: tf.Tensor
) -> dict[str, tf.Tensor]:
    """`Prediction`'s main attributes, in ops that TFLite has."""
    draws, *elements, _ = shape_of(params := likelihood.read_outputs(outputs))
    values = likelihood.mean(params)
    if likelihood.has_classes:
        logs = tf.transpose(_logs_of_draws(likelihood, params), [2, 0, 1])
        probs, noise = summaries.moments(*summaries.softmax(logs))
        log_mean = tf.math.log(tf.maximum(probs.mean, summaries.NEGLIGIBLE))
        share, sampled = likelihood.epistemic_share(outputs), draws if sampling.is_sample else 0
        share = None if share is None else tf.reshape(share, [1, -1])
        total, aleatoric, epistemic = summaries.entropies(probs, log_mean, noise, sampled, share)
    else:
        variances = tf.reshape(likelihood.variance(params), [draws, -1])
        (_, epistemic), aleatoric = summaries.moments(tf.reshape(values, [1, draws, -1]), variances)
        total = aleatoric + epistemic
    parts = {"total": total, "aleatoric": aleatoric, "epistemic": epistemic}
    mean = likelihood.in_output_layout(tf.reduce_mean(values, 0))
    return {"mean": mean} | {name: tf.reshape(part, elements) for name, part in parts.items()}


def class_log_probs(likelihood: Likelihood, outputs: tf.Tensor) -> tf.Tensor:
    """`Prediction.class_log_probs`, as `[all the elements, classes]`."""
    logs = _logs_of_draws(likelihood, likelihood.read_outputs(outputs))
    largest = tf.reduce_max(logs, 0)
    return largest + tf.math.log(tf.reduce_mean(tf.exp(logs - largest), 0))
