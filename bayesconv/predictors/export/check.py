"""Runs an exported file, and compares its answers with the predictor's."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.layers.scaling import FromRawUnits
from bayesconv.network import graph, structure
from bayesconv.prediction.prediction import Prediction, has_whole_values
from bayesconv.predictors.export.formats import Served
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Network, Tensors

# So many inputs are made up. Their open sizes are the first of these that the network takes: an
# odd one, which tries any padding, and then sizes that deep poolings divide.
_PROBES, _OPEN_SIZES = 3, (33, 32, 256)
# Bound the time and memory of a check on real inputs.
_MOST_EXAMPLES, _MOST_NUMBERS = 64, 2**20
# Errors, in the units of `_errors`: the largest from float32's rounding; and the mean where numbers
# have 8 or 16 bits. Sound files in 8 bits are near 0.01, and broken ones over 0.2.
_EXACT, _COARSE = 2e-3, 0.05
_SUMMARIES = ("mean", "total", "aleatoric", "epistemic")
_ENDS = ("low", "high")
# TFLite holds its results to finite numbers, so there an endless interval ends beyond this one.
_ENDLESS = 1e30
# The share of a file's sets or whole-numbered ends that may differ, as `_EXACT` is for the rest.
_TIPPED = 0.01

# From inputs to the predictions of each output, by the prefix of their names in the file.
Predict = Callable[[Arrays], dict[str, Prediction]]


def _scalings(net: Network) -> list[Any]:
    """For each input, the layer by which `bayesconv.fit` standardises it, or None."""
    if not structure.is_graph(net):
        return list(getattr(net, "before", []))
    model, steps = graph.read(net)
    by_input = {id(s.inputs[0]): s.operation for s in steps if type(s.operation) is FromRawUnits}
    return [by_input.get(id(tensor)) for tensor in model.inputs]


def _probes(net: Network, signature: Tensors, open_size: int) -> Arrays:
    """Values from 0 to 1, which are valid token ids too; in standard units where `fit` scales."""
    random, scalings = np.random.default_rng(0), iter(_scalings(net))

    def probe(spec: tf.TensorSpec) -> np.ndarray:
        shape = [_PROBES, *(size or open_size for size in spec.shape[1:])]
        scaling = next(scalings, None)
        if spec.dtype == tf.string:
            return random.choice(["a", "b"], shape).astype(object)
        values = random.random(shape) * (1 if spec.dtype.is_floating else 2)
        return values if scaling is None else scaling.inverse(values)

    return keras.tree.map_structure(probe, signature)


def in_signature(x: Arrays, signature: Tensors) -> Arrays:
    """`x` in the signature's structure and types, with any number of examples that it fixes."""

    def signed(a: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        rest = a.shape[1 : spec.shape.rank] + (1,) * (spec.shape.rank - a.ndim)
        return np.resize(a, (spec.shape[0] or len(a), *rest)).astype(spec.dtype.as_numpy_dtype)

    pairs = zip(keras.tree.flatten(x), keras.tree.flatten(signature), strict=True)
    return keras.tree.pack_sequence_as(signature, [signed(*pair) for pair in pairs])


def answers(
    predict: Predict, net: Network, signature: Tensors, real: Arrays | None
) -> tuple[Arrays, dict[str, Prediction]]:
    """Some real inputs, or else made-up ones, and the predictor's answers for them."""
    if real is not None:
        count = np.clip(_MOST_NUMBERS // data.numbers(real), 1, _MOST_EXAMPLES)
        return (x := in_signature(data.take(real, slice(count)), signature)), predict(x)
    for size in _OPEN_SIZES:
        try:
            return (x := in_signature(_probes(net, signature, size), signature)), predict(x)
        except (ValueError, FloatingPointError, tf.errors.InvalidArgumentError) as error:
            cause = error
    raise ValueError(
        "`check` must hold some real inputs, since the network refuses those that were made up to "
        "check the file. Received: check=None"
    ) from cause


def _errors(p: Prediction, name: str, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """A file's errors: for classes in probabilities or nats, else relative to the spread."""
    unit = 1.0
    if actual.shape != expected.shape:
        return np.array([np.inf])
    if name in _ENDS:
        expected, actual = (np.clip(ends, -_ENDLESS, _ENDLESS) for ends in (expected, actual))
    if name == "set" or (name in _ENDS and has_whole_values(p)):
        # Rounding can tip an answer that lies at its threshold, so one may always differ.
        return np.array([max(np.sum(actual != expected) - 1, 0) / actual.size * _EXACT / _TIPPED])
    if not p.is_classification:
        # With this term, an error of 100 roundings of a large mean stays within `_EXACT`.
        rounding = 100 * np.finfo(actual.dtype).eps * np.abs(p.mean) / _EXACT
        unit = np.sqrt(p.total, dtype=float) + p.mean.std(0, float) + rounding
    errors = np.abs(np.subtract(actual, expected, dtype=float))
    errors /= unit ** (1 if name in ("mean", *_ENDS) else 2)
    is_by_class = name == "mean" and p.is_classification and p.likelihood.joins_channels
    return np.nan_to_num(errors.max(p.likelihood.axis) if is_by_class else errors, nan=np.inf)


def disagreement(
    served: Served,
    x: Arrays,
    expected: dict[str, Prediction],
    verdicts: list[dict[str, np.ndarray]],
    is_coarse: bool,
) -> str | None:
    """How the file's answers differ from these predictions and their `verdicts`, if they do."""
    try:
        outputs = served(x)
    except Exception as error:  # Each runtime has errors of its own, with no common base.
        return f"it cannot be run: {str(error)[:500]}"
    for (prefix, p), decided in zip(expected.items(), verdicts, strict=True):
        # In 8 bits an entropy errs as much as the probabilities do, which then tell enough.
        names = ("mean",) if is_coarse and p.is_classification else _SUMMARIES
        for name, values in ({name: getattr(p, name) for name in names} | decided).items():
            errors = _errors(p, name, values, outputs[prefix + name])
            size, limit = (errors.mean(), _COARSE) if is_coarse else (errors.max(), _EXACT)
            if size > limit:
                return f"its `{prefix}{name}` is off by {size:.2g}, where {limit} is allowed"
    return None
