"""Small jobs for `fit`."""

import keras
import numpy as np

import bayesconv as bc
from tests.helpers import normal


def mlp(inputs=3, outputs=1, hidden=16, last=None, **options):
    layers = [keras.layers.Dense(hidden, "relu", **options), keras.layers.Dense(outputs, last)]
    return keras.Sequential([keras.Input((inputs,)), *layers])


def table(n=200, seed=0, noise=0.1):
    x = normal(n, 3, seed=seed)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + noise * normal(n, seed=seed + 100)


def blobs(n=90, seed=0):
    y = np.arange(n) % 3
    return normal(n, 3, seed=seed) + 3 * np.eye(3, dtype="float32")[y], y


def fit(*arguments, **options):
    """By default the ensemble alone."""
    return bc.fit(
        *arguments, **{"methods": [], "optimizer": "auto", "seed": 0, "verbose": False} | options
    )
