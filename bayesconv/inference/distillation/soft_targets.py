"""What a student is taught of each output, and the loss by which it learns that.

A soft target has the channels that the student is to give, last: see `predictors.student.Student`.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood, targets
from bayesconv.ops import execution
from bayesconv.prediction.prediction import Prediction
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils import data
from bayesconv.utils.progress import SILENT, Bar
from bayesconv.utils.types import Arrays

# The epistemic share of an entropy is taught as a logit, which these limits keep finite.
_SHARES = (1e-3, 0.98)
# Log-probabilities are taught down to this, so that a class of probability 0 has a finite target.
_LEAST_LOG = -20.0
# At this temperature unlikely classes count too, which rank the inputs that the teacher is sure of
# (Hinton et al. 2015).
_SOFTENING = 4.0
# The weight of the epistemic share's error, beside that of the classes.
_SHARE_WEIGHT = 0.05


def _of_classes(p: Prediction) -> np.ndarray:
    logs = np.maximum(p.class_log_probs, _LEAST_LOG)
    share = np.clip(p.epistemic / np.maximum(p.total, 1e-30), *_SHARES)
    share = np.log(share / (1 - share))
    if p.likelihood.joins_channels:
        return np.concatenate([logs, share[..., None]], -1)
    each = (a[:, None] if a.ndim == 1 else a for a in (logs[..., 1] - logs[..., 0], share))
    return np.concatenate([np.moveaxis(a, p.likelihood.axis, -1) for a in each], -1)


def _of_values(likelihood: Likelihood, outputs: np.ndarray) -> np.ndarray:
    y = np.moveaxis(np.atleast_3d(outputs), 2 if likelihood.axis == 1 else -1, -1)
    mean, deviation = y.mean(0, float), y.std(0, float)
    if likelihood.link_op == "Exp":
        # The log-normal with the rates' mean m and variance v, which one tiny rate hardly changes:
        # σ² = log(1 + v / m²), and μ = log m - σ² / 2.
        shares = np.exp(y - (top := y.max(0)), dtype=float)
        variance = np.log1p(shares.var(0) / shares.mean(0) ** 2)
        mean, deviation = top + np.log(shares.mean(0)) - variance / 2, np.sqrt(variance)
    log_deviation = np.log(deviation + np.finfo(y.dtype).eps * np.abs(mean) + 1e-30)
    return np.concatenate([mean, log_deviation], -1).astype(y.dtype)


def of(teacher: Predictor, x: Arrays, bar: Bar = SILENT) -> list[np.ndarray]:
    """The soft targets of `x`, in the order of the leaves of the teacher's outputs."""
    outputs, parts, trace = teacher._outputs, [], teacher._runner.trace(x)
    each = outputs.of(trace.heads).by_leaf()
    size = execution.current().examples_per_block(teacher._runner.size, trace.output_bytes)
    for piece in data.Batch(x).split(size):
        if any(one.has_classes for one in each):
            predicted = outputs.unpack(teacher.predict_distribution(piece.x, verbose=False))
            predicted = outputs.like_leaves(predicted, trace.outputs)
        if not all(one.has_classes for one in each):
            raw = keras.tree.flatten(teacher(piece.x))
        parts.append(
            [
                _of_classes(predicted[i]) if one.has_classes else _of_values(one, raw[i])
                for i, one in enumerate(each)
            ]
        )
        bar.update(data.count(piece.x))
    return data.concatenate(parts)


def _huber(errors: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.sqrt(1 + tf.square(errors)) - 1)


def _divergence(wanted: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The mean KL between the classes of two tensors of logits."""
    logs = tf.nn.log_softmax(tf.reshape(wanted, [-1, wanted.shape[-1]]))
    gaps = logs - tf.nn.log_softmax(tf.reshape(logits, [-1, logits.shape[-1]]))
    return tf.reduce_mean(tf.reduce_sum(tf.exp(logs) * gaps, -1))


def loss_for(
    likelihood: Likelihood, some: np.ndarray
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """The loss of a student's output against soft targets like `some`."""
    width = some.shape[-1]
    answers = width - 1 if likelihood.has_classes and likelihood.joins_channels else width // 2
    # An error of a regression's mean counts against the draws' deviation there, and a typical one.
    typical = np.exp(np.median(some.reshape(-1, width)[:, answers:], 0))

    def loss(target: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        wanted, uncertainty = tf.split(tf.cast(target, y.dtype), [answers, -1], -1)
        predicted, own = tf.split(targets.move(y, likelihood.axis, -1), [answers, -1], -1)
        if not likelihood.has_classes:
            errors = (predicted - wanted) / (tf.exp(uncertainty) + typical)
            return tf.cast(_huber(errors) + _huber(own - uncertainty) / 2, tf.float32)
        if not likelihood.joins_channels:
            wanted, predicted = (tf.stack([0 * a, a], -1) for a in (wanted, predicted))
        softened = _SOFTENING * _divergence(wanted / _SOFTENING, predicted / _SOFTENING)
        return _divergence(wanted, predicted) + softened + _SHARE_WEIGHT * _huber(own - uncertainty)

    return loss
