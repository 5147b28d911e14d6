"""Small networks and exact answers that several test files use."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.network import table
from bayesconv.ops import execution

ROOT = Path(__file__).parents[1]
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))


def slow(*cases):
    """Cases of a test that `-m 'not slow'` leaves out."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def run_with(monkeypatch, **settings):
    """Changes the execution policy of the CPU, for one test."""
    changed = dataclasses.replace(execution.BY_DEVICE["CPU"], **settings)
    monkeypatch.setitem(execution.BY_DEVICE, "CPU", changed)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def images(n=24, classes=3):
    """Images whose brightness tells their class."""
    y = np.arange(n) % classes
    return normal(n, 6, 6, 2) * 0.3 + np.float32(y - 1)[:, None, None, None], y


def cnn(classes=3, normalize=False, **options):
    norm = [bc.layers.BatchNormalization(members=options.get("members"))] if normalize else []
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            bc.layers.Conv2D(4, 3, activation="relu", **options),
            *norm,
            keras.layers.Flatten(),
            bc.layers.Dense(classes, **options),
        ]
    )


def compiled(net, *args, rate=0.01, **options):
    model = bc.BayesianModel(net, *args, **options)
    model.compile(optimizer=keras.optimizers.Adam(rate))
    return model


def unet(layers, shape, classes=2, **options):
    """A U-Net of `bc.layers` or `keras.layers`, at rank 2 or 3."""
    rank = len(shape) - 1
    conv, up = (getattr(layers, f"Conv{rank}D{kind}") for kind in ("", "Transpose"))

    def block(x, depth):
        x = conv(depth, 3, padding="same", use_bias=False, **options)(x)
        return keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.8)(x))

    inputs = keras.Input(shape)
    skip = block(inputs, 4)
    x = block(getattr(keras.layers, f"MaxPooling{rank}D")(2)(skip), 8)
    x = keras.layers.Concatenate()([up(4, 2, strides=2, **options)(x), skip])
    return keras.Model(inputs, conv(classes, 1, **options)(block(x, 4)))


def assert_same(actual, expected, tolerance=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    for a, b in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def plain_loop(model, x, weights, training=False):
    """A stock model's outputs with each draw assigned to its variables in turn, and then undone."""
    variables, before, outputs = table.ordinary_variables(model), model.get_weights(), []
    for index in range(len(next(iter(weights.values())))):
        for key, value in weights.items():
            variables[key].assign(value[index])
        outputs.append(model(x, training=training))
        model.set_weights(before)
    return keras.tree.map_structure(lambda *each: np.stack(each), *outputs)


def assert_within_errors(estimate, truth, standard_error, errors=4.5):
    assert np.max(np.abs(np.asarray(estimate) - truth) / standard_error) < errors


def assert_gaussian(samples, mean, covariance, effective=None, bias=0.0):
    """The samples' mean and covariance, within Monte Carlo error and a relative `bias`."""
    count, variance = effective or len(samples), np.diag(covariance)
    assert_within_errors(samples.mean(0), mean, np.sqrt(variance / count))
    outer = np.outer(variance, variance)
    error = np.sqrt((outer + covariance**2) / count) + bias * np.sqrt(outer) / 4.5
    assert_within_errors(np.cov(samples.T), covariance, error)


class LinearGaussian:
    """`y = conv(x, w) + noise` under the prior N(0, 1), whose posterior is known exactly."""

    noise = 0.5

    def __init__(self, n=16):
        raw = normal(n, 7, 1)
        self.x = raw[:, 1:] + 0.7 * raw[:, :-1]  # Correlated inputs give a correlated posterior.
        design = np.stack([self.x[:, i : i + 4, 0] for i in range(3)], -1).astype("float64")
        self.y = np.float32(design @ [0.8, -0.5, 0.3] + self.noise * normal(n, 4, seed=1))[
            ..., None
        ]
        self.design = design.reshape(-1, 3)
        self.precision = self.design.T @ self.design / self.noise**2 + np.eye(3)
        self.covariance = np.linalg.inv(self.precision)
        self.mean = self.covariance @ self.design.T @ self.y.ravel() / self.noise**2

    def model(self, draws=1, **options):
        layer = bc.layers.Conv1D(1, 3, use_bias=False, **options)
        net = keras.Sequential([keras.Input((6, 1)), layer])
        return bc.BayesianModel(net, bc.likelihoods.Gaussian(self.noise), draws=draws)

    def at_mode(self):
        start = lambda shape, dtype=None: tf.reshape(tf.cast(self.mean, dtype), shape)  # noqa: E731
        return self.model(posterior="point", kernel_initializer=start)

    @staticmethod
    def samples(draws):
        return np.float64(draws.weights["0/kernel"]).reshape(-1, 3)


def served(folder, x):
    """What an exported model returns. It has to be held while it is called."""
    model = tf.saved_model.load(folder)
    return model.serve(x)


def python(code, *args, **options):
    """Runs `code` in a new process, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, timeout=600, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
