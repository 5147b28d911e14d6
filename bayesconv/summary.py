"""Builds a `Prediction` from chunks of draws × examples, in memory that no draw adds to."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv import data
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.classification import Classification
from bayesconv.prediction import Prediction


class Summary:
    """Running float64 statistics of one block of examples."""

    def __init__(
        self, likelihood: Likelihood, draws: int, examples: int, keep: bool | None
    ) -> None:
        self._likelihood, self._draws, self._examples = likelihood, draws, examples
        self._keep = not isinstance(likelihood, Classification) if keep is None else keep
        self._sums: dict[str, np.ndarray] = {}
        self._params: Any = None

    def _running(self, name: str, rows: slice, like: np.ndarray, start: float = 0.0) -> np.ndarray:
        if name not in self._sums:
            self._sums[name] = np.full((self._examples, *like.shape[2:]), start)
        return self._sums[name][rows]

    def add(self, draws: slice, rows: slice, params: tf.Tensor) -> None:
        """Takes in `params`. For any one example, the draws must come in order."""
        array = np.asarray(params)
        if not np.isfinite(array).all():
            raise FloatingPointError(
                "The network's outputs are not finite: its weights have diverged, or the inputs "
                "are far larger than those it was trained on."
            )
        self._dtype = array.dtype
        if self._keep:
            if self._params is None:
                self._params = np.empty(
                    (self._draws, self._examples, *array.shape[2:]), array.dtype
                )
            self._params[draws, rows] = array
        likelihood, params = self._likelihood, tf.constant(array.astype("float64"))
        values = np.asarray(likelihood.mean(params))
        if isinstance(likelihood, Classification):
            logs = np.asarray(likelihood.class_log_probs(params))
            noise = _entropy(logs)
            top, total = logs.max(0), self._running("log_mean", rows, logs, -np.inf)
            np.logaddexp(total, top + np.log(np.exp(logs - top).sum(0)), out=total)
        else:
            noise = np.asarray(likelihood.variance(params))
        self._running("noise", rows, noise)[...] += noise.sum(0)
        # Chan's update merges the chunk's squared deviations without losing precision.
        mean, spread = self._running("mean", rows, values), self._running("spread", rows, values)
        centre, share = values.mean(0), len(values) / draws.stop
        shift = centre - mean
        spread += np.square(values - centre).sum(0) + np.square(shift) * (draws.start * share)
        mean += shift * share

    def finish(self) -> tuple[dict[str, np.ndarray], Any]:
        """The statistics, and the draws if they were kept."""
        sums = self._sums
        sums["noise"] /= self._draws
        sums["spread"] /= self._draws
        if "log_mean" in sums:
            sums["log_mean"] -= np.log(self._draws)
            sums["entropy"] = np.maximum(_entropy(sums["log_mean"]), 0)
            sums["information"] = np.maximum(sums["entropy"] - sums["noise"], 0)
        return {name: sums.pop(name).astype(self._dtype) for name in [*sums]}, self._params


def _entropy(logs: np.ndarray) -> np.ndarray:
    return -np.einsum("...k,...k->...", np.exp(logs), logs)


def join(likelihood: Likelihood, draws: int, blocks: list[tuple[Any, Any]]) -> Prediction:
    """One prediction from the finished summaries of consecutive blocks."""
    sums, params = zip(*blocks, strict=True)
    kept = None if params[0] is None else data.concatenate(list(params), axis=1)
    return Prediction(likelihood, draws, data.concatenate(list(sums)), kept)


def summarize(likelihood: Likelihood, params: Any, keep: bool = True) -> Prediction:
    """The prediction of parameters `[draws, n] + elements + [p]` that are all at hand."""
    draws, examples = params.shape[:2]
    summary = Summary(likelihood, draws, examples, keep)
    summary.add(slice(0, draws), slice(0, examples), params)
    return join(likelihood, draws, [summary.finish()])
