"""The files that the releases wrote stay as they are, and keep opening."""

import hashlib
import shutil

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.fixtures import (
    make_decisions,
    make_fit,
    make_frozen,
    make_methods,
    make_mixture,
    make_schema,
    make_serving,
    make_stream,
)
from tests.helpers import ROOT, assert_same

FIXTURES = ROOT / "tests/fixtures"
METHODS = FIXTURES / "v1/methods"
FITTED = FIXTURES / "v6/fit"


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


def test_released_weights_of_a_converted_frozen_base_predict_as_they_did(tmp_path):
    (model := make_frozen.converted()).save_weights(tmp_path / "new.weights.h5")
    model.load_weights(tmp_path / "new.weights.h5")
    assert len(bc.draw_weights(model, 1)) == 2
    model.load_weights(FIXTURES / "v5/frozen.weights.h5")
    model.save(tmp_path / "again.keras")
    for each in (model, keras.saving.load_model(tmp_path / "again.keras")):
        found = each.predict_distribution(make_frozen.X, 4, 0, keep_draws=True).draws
        assert_same(found, np.load(FIXTURES / "v5/frozen.npy"))


@pytest.mark.parametrize("name", ["classes", "subclass"])
def test_the_draws_of_fit_open(name):
    draws, expected = bc.Draws.load(FITTED / f"{name}.h5"), np.load(FITTED / "expected.npz")[name]
    assert_same(draws(make_fit.X), expected, 1e-4)
    assert draws.diagnostics["members"] == 3


def test_a_checkpoint_of_fit_gives_its_result(tmp_path):
    draws = make_fit.classifier(shutil.copytree(FITTED / "checkpoint", tmp_path / "copy"))
    assert_same(draws(make_fit.X), np.load(FITTED / "expected.npz")["classes"], 1e-2)


@pytest.mark.parametrize(("name", "kind"), make_serving.KINDS.items())
def test_views_and_students_open(name, kind):
    found = make_serving.summaries(kind.load(FIXTURES / f"v6/serving/{name}.h5"))
    assert_same(found, np.load(FIXTURES / "v6/serving/expected.npz")[name], 1e-4)


def test_adaptive_intervals_open_and_go_on():
    live, p = make_serving.adaptive_intervals()
    loaded = bc.calibration.AdaptiveIntervals.load(FIXTURES / "v6/serving/intervals.h5")
    assert_same(*(each.update(p, make_serving.X[:, 3, :2, 0]) for each in (loaded, live)))


SCHEMAS = FIXTURES / "v7/schema"


@pytest.mark.parametrize(("name", "kind"), make_schema.KINDS.items())
def test_files_with_a_schema_open(name, kind):
    found = kind.load(SCHEMAS / f"{name}.h5")(make_schema.X.iloc[:, ::-1])
    np.testing.assert_allclose(found, np.load(SCHEMAS / "expected.npz")[name], 1e-3, 1e-9)


def test_a_checkpoint_with_a_setup_and_its_held_out_prediction_open(tmp_path):
    draws = make_schema.classifier(shutil.copytree(SCHEMAS / "checkpoint", tmp_path / "copy"))
    expected, held_out = (
        np.load(SCHEMAS / "expected.npz"),
        bc.Prediction.load(SCHEMAS / "held_out.h5"),
    )
    assert_same(draws(make_schema.X), expected["classes"], 1e-2)
    sets = bc.calibration.ConformalSets(held_out, make_schema.LABELS)
    assert_same(sets.threshold, expected["threshold"])


@pytest.mark.parametrize("name", make_mixture.X)
def test_heads_and_mixtures_open(name):
    found = bc.Draws.load(FIXTURES / f"v7/mixture/{name}.h5")(make_mixture.X[name] / 2)
    assert_same(found, np.load(FIXTURES / "v7/mixture/expected.npz")[name], 1e-2)


@pytest.mark.parametrize("name", make_decisions.KINDS)
def test_decisions_open(name):
    made, p = make_decisions.made(name)
    loaded = type(made).load(FIXTURES / f"v7/decisions/{name}.h5")
    assert_same(np.float32(loaded(p)), np.load(FIXTURES / "v7/decisions/expected.npz")[name])


def test_a_streams_survey_and_a_frame_open(tmp_path):
    folder = FIXTURES / "v7/stream"
    resumed = make_stream.classifier(shutil.copytree(folder / "checkpoint", tmp_path / "copy"))
    for draws in (resumed, bc.Draws.load(folder / "draws.h5")):
        assert_same(draws(make_stream.X), np.load(folder / "expected.npy"), 1e-2)
