"""A model follows whatever its code reads, and what was drawn from it before does not."""

import argparse
import math
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, normal, served

L = keras.layers
FACTOR, OPTIONS, VARIABLE = 1.0, argparse.Namespace(factor=1.0), tf.Variable(1.0)


class Settings:
    @property
    def factor(self):
        return FACTOR


def set_global(patch):
    patch.setitem(globals(), "FACTOR", 5.0)


# How the code reads a factor of 1, and how that becomes 5.
SOURCES = {
    "an inner lambda": (lambda: (lambda: FACTOR)(), set_global),
    "a property": (lambda: Settings().factor, set_global),
    "a namespace": (lambda: OPTIONS.factor, lambda patch: patch.setattr(OPTIONS, "factor", 5.0)),
    "a module": (
        lambda: getattr(math, "own", 1.0),
        lambda patch: patch.setattr(math, "own", 5.0, False),
    ),
    "the environment": (
        lambda: float(os.environ.get("OWN", 1)),
        lambda patch: patch.setenv("OWN", "5"),
    ),
    "a variable": (lambda: VARIABLE, lambda patch: VARIABLE.assign(5.0)),
}


@pytest.fixture(autouse=True)
def first_value():
    VARIABLE.assign(1.0)


def scaled(read=lambda: FACTOR):
    return L.Lambda(lambda x: x * read(), output_shape=lambda shape: shape)


def summing():
    return bc.layers.Dense(1, posterior="point", kernel_initializer="ones")


def sequential(*layers):
    return keras.Sequential([keras.Input((None, 3)), *layers])


class Subclass(keras.Model):
    def __init__(self, *layers):
        super().__init__()
        self.parts = list(layers)
        self(ones(2))

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def ones(length, examples=2):
    return np.ones((examples, length, 3), "float32")


def assert_all(values, expected):
    for each in values if isinstance(values, list) else [values]:
        np.testing.assert_allclose(each, expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "source"), [*((sequential, source) for source in SOURCES), (Subclass, "a namespace")]
)
def test_the_model_follows_a_change_and_its_draws_do_not(kind, source, monkeypatch):
    read, change = SOURCES[source]
    model = bc.BayesianModel(kind(scaled(read), summing()), "gaussian")
    used, unused = model.draw(2), model.draw(2)
    assert_all([model.predict(ones(2)), used.predict_distribution(ones(2)).mean], 3)
    change(monkeypatch)
    assert_all([model.network(ones(2)), model.predict(ones(2)), model(ones(2))], 15)
    assert_all(bc.apply(model, ones(2), bc.mean_weights(model)), 15)
    assert_all([bc.sample_outputs(model, ones(2), 2), model.draw(2)(ones(2))], 15)
    for draws, x in [(used, ones(2)), (used, ones(7, 1)), (unused, ones(2)), (unused, ones(4))]:
        assert_all(draws.predict_distribution(x).mean, 3)


@pytest.mark.parametrize("source", ["a property", "a variable"])
def test_tiles_gradients_and_exports_of_old_draws_keep_the_old_code(source, monkeypatch, tmp_path):
    read, change = SOURCES[source]
    draws = bc.BayesianModel(sequential(scaled(read), summing()), "gaussian").draw(2)
    change(monkeypatch)
    assert_all(draws.predict_distribution(ones(40), tile=16).mean, 3)
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(ones(5)))
        y = draws(x)
    assert_all(tape.gradient(y, x), 2)
    draws.export(tmp_path)
    assert_all(served(tmp_path, ones(3))["mean"], 3)


def test_every_other_predictor_keeps_the_old_code(monkeypatch):
    x, y = normal(40, 4, 3), normal(40, 4, 1, seed=1)
    plain = sequential(scaled(), L.Dense(4, "tanh"), L.Dropout(0.5), L.Dense(1))
    options = {"likelihood": bc.likelihoods.Gaussian(1.0), "seed": 0}
    random = bc.convert(plain, last=1)

    def answers():
        linearised = bc.inference.laplace(plain, x, subset="all", prior_precision=1, **options)
        moments, dropout = (
            bc.inference.moments(random, x, **options),
            bc.inference.dropout(plain, **options),
        )
        novelty = bc.Novelty(plain, x)
        return lambda x: [
            linearised(x),
            moments(x),
            dropout.calibrate(x, y[:, :2])(x),
            novelty.score(x),
        ]

    expected, untouched = answers()(x[:, :2]), answers()
    set_global(monkeypatch)
    assert_same(untouched(x[:, :2]), expected, 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_code_that_needs_its_sizes_runs_and_is_refused_once_it_has_changed(axis, monkeypatch):
    def sized(x):
        return x * FACTOR * (x.shape[axis] / x.shape[axis])

    net = Subclass(L.Lambda(sized, output_shape=lambda shape: shape), summing())
    draws = bc.BayesianModel(net, "gaussian").draw(2)
    assert_all(draws(ones(5, 3)), 3)
    set_global(monkeypatch)
    assert_all(draws(ones(5, 3)), 3)
    assert_all(draws(ones(2)), 3)
    with pytest.raises(ValueError, match="code has changed"):
        draws(ones(6, 4))


def test_a_call_back_into_python_is_never_taken_for_an_earlier_one():
    def calling(factor):
        return lambda x: tf.ensure_shape(
            tf.numpy_function(lambda a: factor * a, [x], x.dtype), x.shape
        )

    model = bc.BayesianModel(sequential(first := scaled(), summing()), "gaussian")
    for factor in (1, 5):
        first.function = calling(factor)
        assert_all(model.predict(ones(2), draws=1), 3 * factor)
