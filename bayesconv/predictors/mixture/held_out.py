"""The prediction of a mixture, from its parts' predictions of the same examples."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, logsumexp

from bayesconv.likelihoods import Likelihood
from bayesconv.prediction.accumulator import Accumulator
from bayesconv.prediction.prediction import Prediction, contents, copies_if_reused, reused
from bayesconv.predictors.mixture import stacking

Summaries = dict[str, np.ndarray]


def _of_classes(each: Sequence[Summaries], shares: np.ndarray) -> Summaries:
    """The draws of classes are not kept, but their summaries mix exactly."""

    def average(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.average(values, 0, shares).astype(values[0].dtype)

    mean, noise = (average([own[name] for own in each]) for name in ("mean", "noise"))
    spread = average([own["spread"] + np.square(own["mean"] - mean) for own in each])
    logs = np.stack([own["log_mean"] for own in each], -1)
    log_mean = logsumexp(logs, -1, shares).astype(mean.dtype)
    entropy = entr(np.exp(log_mean)).sum(-1)
    figures = {"mean": mean, "spread": spread, "noise": noise, "log_mean": log_mean}
    return figures | {"entropy": entropy, "information": np.maximum(entropy - noise, 0)}


def mixed(likelihood: Likelihood, parts: Sequence[Prediction], shares: np.ndarray) -> Prediction:
    """`shares` are the parts' weights, none of which is zero."""
    sizes, each, params, are_joint = zip(*map(contents, parts), strict=True)
    repeats = stacking.repeats(shares, sizes)
    draws, mask = int(np.dot(repeats, sizes)), {k: each[0][k] for k in each[0].keys() & {"mask"}}
    if likelihood.has_classes:
        summaries, kept = _of_classes(each, shares), None
    else:
        sums = Accumulator(likelihood, draws, len(parts[0]), True)
        copies = [own for own, count in zip(params, repeats, strict=True) for _ in range(count)]
        sums.add(0, slice(0, len(parts[0])), np.concatenate(copies))
        summaries, kept = sums.finish()
    p = Prediction(likelihood, draws, summaries | mask, kept, all(are_joint))
    return reused(p, max(*map(copies_if_reused, parts), 1))
