"""Forecasts a series by feeding predictions back in."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.calibration.adjustment import Adjustments
from bayesconv.engine.snapshot import Snapshot
from bayesconv.utils import checks, data

Advance = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def trajectories(
    runner: Snapshot,
    adjustments: Adjustments,
    x: np.ndarray,
    steps: int,
    random: np.random.Generator | None,
    advance: Advance | None,
) -> np.ndarray:
    """See `Draws.rollout`. Values are sampled with `random`, or without it taken at their mean."""
    outputs, paths = adjustments.outputs, []
    likelihood = likelihoods.single(outputs.pack(outputs.likelihoods))
    if likelihood.axis != -1:
        raise checks.refuse("likelihood", "have its channels last", likelihood)
    outputs.check(runner.trace(x).heads)
    for start, count in data.spans(runner.size, runner.plan(x, len(x))[0]):
        run, path = runner.under(start, count, own_inputs=True), []
        windows = np.stack([x] * count).astype(np.result_type(x.dtype, "float32"))
        for step in range(steps):
            y = adjustments.beside(runner, run(windows), tf.constant(windows), True)
            params = likelihood.read_outputs(y[:, :, -1] if y.shape.rank == 4 else y, start)
            values = likelihood.mean(params)
            if random is not None:
                key = random.integers(2**31, size=2, dtype="int32")
                values = likelihood.distribution(params).sample(seed=key)
            path.append(np.reshape(values, (*windows.shape[:2], -1)))
            windows = np.asarray((advance or _shift)(windows, path[-1], step), windows.dtype)
        paths.append(np.stack(path, 2))
    return np.concatenate(paths)


def _shift(windows: np.ndarray, values: np.ndarray, step: int) -> np.ndarray:
    if windows.ndim != 4 or windows.shape[-1] != values.shape[-1]:
        raise ValueError(
            "Without `advance`, `x` must be [n, time, c] and the network must predict its c "
            f"channels. Received: x.shape={windows.shape[1:]} and {values.shape[-1]} predicted"
        )
    return np.concatenate([windows[:, :, 1:], values[:, :, None]], 2)
