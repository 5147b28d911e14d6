"""Forecasts a series by feeding predictions back in."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood

Advance = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def trajectories(
    predict: Callable[[np.ndarray], tf.Tensor],
    likelihood: Likelihood,
    windows: np.ndarray,
    steps: int,
    random: np.random.Generator | None,
    advance: Advance | None,
) -> np.ndarray:
    """`[draws, n, steps, k]`, from `windows` `[draws, n, time, c]`.

    `predict(windows)` gives the likelihood's parameters for the next values. These are sampled with
    `random`, or without it taken at their mean.
    """
    path = []
    for step in range(steps):
        params = predict(windows)
        values = likelihood.mean(params)
        if random is not None:
            key = random.integers(2**31, size=2, dtype="int32")
            values = likelihood.distribution(params).sample(seed=key)
        path.append(np.reshape(values, (*windows.shape[:2], -1)))
        windows = np.asarray((advance or _shift)(windows, path[-1], step), windows.dtype)
    return np.stack(path, 2)


def _shift(windows: np.ndarray, values: np.ndarray, step: int) -> np.ndarray:
    if windows.ndim != 4 or windows.shape[-1] != values.shape[-1]:
        raise ValueError(
            "Without `advance`, `x` must be [n, time, c] and the network must predict its c "
            f"channels. Received: x.shape={windows.shape[1:]} and {values.shape[-1]} predicted"
        )
    return np.concatenate([windows[:, :, 1:], values[:, :, None]], 2)
