"""What the releases promise: their programs keep working, and their files keep opening."""

import hashlib
import json
import pickle

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.fixtures import make_methods, public_names
from tests.helpers import ROOT, assert_same

FIXTURES = ROOT / "tests/fixtures"
METHODS = FIXTURES / "v1/methods"


def serves(now, then):
    """Whether a function with the parameters `now` takes every call that it took `then`."""
    now, then = ([parameter.split() for parameter in each] for each in (now, then))
    kinds = {name: kind for name, kind, _ in now}

    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    def required(parameters):
        return {n for n, kind, optional in parameters if optional == "False" and "VAR" not in kind}

    return (
        all(name in kinds and kind in (kinds[name], "KEYWORD_ONLY") for name, kind, _ in then)
        and positional(now)[: len(positional(then))] == positional(then)
        and required(now) <= required(then)
    )


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("releases/*.json")), ids=lambda p: p.stem)
def test_released_names_take_the_same_calls(path):
    now, released = public_names.names(), json.loads(path.read_text())
    assert not released.keys() - now.keys()
    assert [name for name, then in released.items() if then and not serves(now[name], then)] == []


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=2, c=0, *, d=0, e=0: 0, True),
        (lambda a, c=0, b=1, *, d=0: 0, False),
        (lambda a, b, *, d=0: 0, False),
        (lambda a, *, b=1, d=0: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_broken_signature_is_noticed(function, compatible):
    then = public_names.parameters(lambda a, b=1, *, d=0: 0)
    assert serves(public_names.parameters(function), then) == compatible


def test_released_fixtures_are_never_rewritten():
    rows = [row.split() for row in (FIXTURES / "releases/SHA256SUMS").read_text().splitlines()]
    assert len(rows) >= 10
    for digest, name in rows:
        assert hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest() == digest, name


def assert_as_released(predictions, name):
    assert_same(make_methods.results(predictions), np.load(METHODS / "expected.npz")[name], 1e-4)


@pytest.mark.parametrize("name", ["laplace", "sghmc"])
def test_released_draws_open(name):
    draws = bc.Draws.load(METHODS / f"{name}.h5")
    assert_as_released(draws.predict_distribution(make_methods.data()[0]), name)


def test_a_released_ensemble_opens():
    rebuilt = make_methods.ensemble(make_methods.stock())
    rebuilt.compile("sgd")
    rebuilt.optimizer.build(rebuilt.trainable_weights)
    rebuilt.load_weights(METHODS / "ensemble.weights.h5")
    for model in (rebuilt, keras.saving.load_model(METHODS / "ensemble.keras")):
        assert_as_released(model.predict_distribution(make_methods.data()[0], 4, 0), "ensemble")


def test_a_released_prediction_unpickles():
    assert_as_released(pickle.loads((METHODS / "predictions.pickle").read_bytes()), "ensemble")
