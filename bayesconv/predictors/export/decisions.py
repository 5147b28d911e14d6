"""Puts sets, masks, thresholds and intervals into an export."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.calibration.decision import ByClass, Decision, Summary
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.prediction import in_graph
from bayesconv.prediction.prediction import Prediction, has_padding
from bayesconv.utils import checks

_KINDS = {
    "sets": "a `ConformalSets`, `ConformalMasks` or `Thresholds`, of an output with classes",
    "intervals": "a `ConformalIntervals`, of a regression's output",
}


def _by_output(outputs: Outputs, name: str, given: Any) -> list[Any]:
    count = len(outputs.likelihoods)
    if given is None or outputs.single:
        return [given] * count
    keys = outputs.pack([None] * count)
    if isinstance(keys, Mapping) and isinstance(given, Mapping) and set(given) <= set(keys):
        return [given.get(key) for key in keys]
    if isinstance(keys, list) and isinstance(given, list | tuple) and len(given) == count:
        return list(given)
    raise checks.refuse(name, f"say which output each is for, as in {keys}", given)


def checked(outputs: Outputs, **given: Any) -> list[Decision | None]:
    """The decision of each output, from the arguments `sets` and `intervals`."""
    decisions: list[Decision | None] = [None] * len(outputs.likelihoods)
    for name, value in given.items():
        for index, one in enumerate(_by_output(outputs, name, value)):
            if one is None:
                continue
            kinds = name == "sets", outputs.likelihoods[index].has_classes
            if not isinstance(one, Decision) or kinds != (one._has_classes,) * 2:
                raise checks.refuse(name, f"be {_KINDS[name]}", type(one).__name__)
            decisions[index] = one
    return decisions


def verdicts(decision: Decision | None, p: Prediction) -> dict[str, np.ndarray]:
    """What the file must make of this prediction."""
    if isinstance(decision, ByClass) and has_padding(p):
        rule = "be a `ConformalSets` for a network that masks its padding, which a file would mark"
        raise checks.refuse("sets", rule, type(decision).__name__)
    return {} if decision is None else decision._answers(p)


def served(
    decision: Decision | None, likelihood: Likelihood, outputs: tf.Tensor, summaries: dict
) -> dict[str, tf.Tensor]:
    """One output's summaries, and what any decision makes of them."""
    if decision is None:
        return summaries
    logs = in_graph.class_log_probs(likelihood, outputs) if likelihood.has_classes else None
    return summaries | decision._decided(
        Summary(likelihood, summaries["mean"], summaries["total"], logs)
    )
