"""The estimators keep scikit-learn's conventions, and work inside its tools and MAPIE's."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import average_precision_score, get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayesconv as bc
from bayesconv.fitting import trainer
from bayesconv.sklearn import BayesianClassifier, BayesianRegressor
from tests.fitting.cases import blobs, mlp, table
from tests.helpers import assert_same, normal, served

pytestmark = pytest.mark.slow
SMALL = {"methods": (), "members": 2, "random_state": 0}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows change the folds.",
    "check_methods_sample_order_invariance": "Rounding in float32 depends on a row's place.",
    "check_methods_subset_invariance": "Rounding in float32 depends on the size of the batch.",
}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(trainer, "_MOST_STEPS", 200)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 0)


@parametrize_with_checks(
    [BayesianClassifier(**SMALL), BayesianRegressor(**SMALL)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_data_frame_with_text_labels():
    x, y = blobs()
    frame, names = pd.DataFrame(x * [1, 1e4, 1e-3], columns=list("abc")), np.array(list("zyx"))[y]
    model = pickle.loads(pickle.dumps(BayesianClassifier(**SMALL).fit(frame, pd.Series(names))))
    assert model.score(frame, names) > 0.9
    assert bc.metrics.accuracy(model.predict_distribution(frame), names) == model.score(
        frame, names
    )
    assert_same(model.predict_proba(frame[::-3]), model.predict_proba(frame)[::-3], 1e-6)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[["b", "a", "c"]])


def test_scores_and_sets_read_numeric_labels_that_are_no_indices():
    x = np.random.default_rng(0).normal(size=(90, 2))
    indices = np.digitize(x[:, 0], [-0.5, 0.5])
    y = np.array([-1, 0, 2])[indices]
    model = BayesianClassifier(random_state=0, budget=1e-3).fit(x, y)
    loaded = pickle.loads(pickle.dumps(model))
    for p in (model.draws_.held_out, loaded.predict_distribution(x)):
        expected = np.log(p.mean[np.arange(90), indices])
        np.testing.assert_allclose(p.log_prob(y), expected, atol=1e-5)
        np.testing.assert_allclose(p.log_prob(np.eye(3)[indices]), expected, atol=1e-5)
    assert model.draws_.evaluate(x, y)["accuracy"] == pytest.approx(model.score(x, y))
    assert model.draws_.calibrate(x, y).evaluate(x, y)["nll"] <= -expected.mean() + 1e-3
    assert bc.compare({"only": model.draws_}, y)[0]["difference"] == 0
    with pytest.raises(ValueError, match="name the classes.*Received.*1"):
        bc.metrics.nll(p, indices)


def test_signals_of_unequal_lengths_are_sent_to_stack():
    signals = [normal(length, 2) for length in range(10, 22)]
    y, model = np.arange(12) % 2, BayesianClassifier(bc.models.mlp, **SMALL)
    with pytest.raises(ValueError, match="datasets.stack"):
        model.fit(signals, y)
    model.fit(x := bc.datasets.stack(signals)[0], y)
    with pytest.raises(ValueError, match=r"stack\(scans, size=\(21,\)\)"):
        model.predict(bc.datasets.stack(signals[:3])[0])
    later = bc.datasets.stack(signals[:3], size=(21,))[0]
    assert_same(model.predict_proba(later), model.predict_proba(x)[:3], 1e-5)
    with pytest.raises(ValueError, match=r"`size` must hold the largest scan, \(21,\)"):
        bc.datasets.stack(signals, size=20)


def test_signals_give_one_result_with_or_without_their_channel():
    y = np.arange(80) % 2
    phases = np.arange(64) * (0.3 + 0.1 * y[:, None]) + 9 * normal(80, 1)
    x = np.sin(phases) + 0.5 * normal(80, 64, seed=1)
    options = SMALL | {"methods": ["views"]}
    flat, deep = (BayesianClassifier(**options).fit(a[:50], y[:50]) for a in (x, x[..., None]))
    assert flat.draws_.network.name == "convnet"
    assert flat.score(x[50:], y[50:]) > 0.9
    assert_same(flat.predict_proba(x), deep.predict_proba(x[..., None]))


def test_a_wide_table_gets_the_dense_network_whatever_its_offsets():
    x = normal(400, 64)
    y, x = x[:, 5] > x[:, 40], x + 1000 * np.arange(64)
    model = BayesianClassifier(**SMALL).fit(x[:300], y[:300])
    assert (model.draws_.network.name, model.predict(x).dtype) == ("mlp", bool)
    assert model.score(x[300:], y[300:]) > 0.8


def test_pipelines_searches_and_mapie():
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor

    x, y = table(900)
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor(**SMALL))
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.8
    networks = [bc.models.mlp(3, 1, depth=0), bc.models.mlp]
    search = GridSearchCV(BayesianRegressor(**SMALL), {"network": networks}, cv=2)
    assert search.fit(x[:300], y[:300]).best_params_ == {"network": bc.models.mlp}
    mean, deviation = search.best_estimator_.predict(x[300:], return_std=True)
    assert 0.6 < np.std((mean - y[300:]) / deviation) < 1.4
    intervals = SplitConformalRegressor(search.best_estimator_).conformalize(x[300:600], y[300:600])
    low, high = intervals.predict_interval(x[600:])[1][..., 0].T
    # The standard error is 0.025.
    assert np.mean((low <= y[600:]) & (y[600:] <= high)) == pytest.approx(0.9, abs=0.08)
    x, y = blobs(900)
    sets = SplitConformalClassifier(BayesianClassifier(**SMALL), prefit=False).fit(x[:300], y[:300])
    found = sets.conformalize(x[300:600], y[300:600]).predict_set(x[600:])[1]
    assert found[np.arange(300), y[600:]].mean() == pytest.approx(0.9, abs=0.08)


def test_a_search_hands_the_groups_to_the_inner_folds():
    groups = np.arange(240) % 60
    x = normal(60, 12)[groups] + 0.01 * normal(240, 12, seed=1)
    y = np.random.default_rng(1).integers(2, size=60)[groups]
    with sklearn.config_context(enable_metadata_routing=True):
        model = BayesianClassifier(**SMALL).set_fit_request(groups=True)
        search = GridSearchCV(model, {"members": [5]}, cv=GroupKFold(2)).fit(x, y, groups=groups)
    # The labels are random, so 0.5 is right. Its standard error is 0.065.
    assert bc.metrics.accuracy(search.best_estimator_.draws_.held_out, y) < 0.7


def test_a_table_of_any_width_gets_a_trial_of_the_dense_network():
    y = np.arange(80) % 2
    x = normal(80, 4097) + 0.3 * y[:, None] * np.sign(normal(4097, seed=1))
    model = BayesianClassifier(**SMALL, budget=30).fit(x[:40], y[:40])
    assert model.score(x[40:], y[40:]) > 0.9


@pytest.mark.parametrize("channels", [1, 3])
def test_series_may_have_their_channels_first(channels):
    y = np.arange(80) % 2
    phases = np.arange(64) * (0.3 + 0.1 * y[:, None, None]) + 9 * normal(80, channels, 1)
    x = np.sin(phases) + 0.5 * normal(80, channels, 64, seed=1)
    assert BayesianClassifier(**SMALL).fit(x[:50], y[:50]).score(x[50:], y[50:]) > 0.9
    with pytest.raises(ValueError, match=r"`data_format` must say.*\(channels, time\)"):
        bc.models.convnet(x.shape[1:], 2)


@pytest.mark.parametrize("head", [(3, None), (1, None), (1, "sigmoid")])
def test_there_is_a_column_for_each_class_whatever_the_networks_outputs(head):
    x, y = (a[blobs(150)[1] != 1] for a in blobs(150))
    model = BayesianClassifier(mlp(3, head[0], last=head[1]), **SMALL)
    probs = cross_val_predict(model, x, y, cv=2, method="predict_proba")
    assert_same(probs.sum(1), np.ones(100))
    assert np.mean(2 * probs.argmax(1) == y) > 0.9
    assert model.fit(x, y).draws_.evaluate(x, y)["accuracy"] == pytest.approx(model.score(x, y))


@pytest.mark.parametrize("shape", [(8, 2), (32,)])
def test_the_draws_take_the_shape_that_was_given(shape, tmp_path):
    x = normal(100, *shape)
    y = x.reshape(100, -1)[:, 3] > 0 if len(shape) > 1 else x.std(1) > 1
    draws = (
        BayesianClassifier(None if len(shape) > 1 else bc.models.convnet, **SMALL).fit(x, y).draws_
    )
    assert bc.saliency(draws, x).shape == x.shape
    draws.export(tmp_path)
    assert_same(served(tmp_path, x)["mean"], draws.predict_distribution(x).mean, 1e-4)


def test_a_builder_gets_a_tables_shape_and_the_draws_its_columns():
    frame, shapes = pd.DataFrame(normal(60, 64)).add_prefix("c"), []

    def build(shape, outputs):
        shapes.append(shape)
        return keras.Sequential([keras.Input(shape), keras.layers.Dense(outputs)])

    draws = BayesianRegressor(build, **SMALL).fit(frame, frame.c3).draws_
    assert shapes == [(64,)]
    assert_same(draws(frame.iloc[:, ::-1]), draws(frame.values))


@pytest.mark.slow
def test_several_labels_at_once():
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = pd.DataFrame({"first": x[:, 0] > 0, "rare": x[:, 1] > 1}, dtype="int8")
    model = BayesianClassifier(methods=[], members=3, random_state=0).fit(x[:150], y[:150])
    flags, probs = model.predict(x[150:]), model.predict_proba(x[150:])
    assert (flags.dtype, probs.shape, np.shape(model.classes_)) == ("int8", (50, 2), (2, 2))
    for name, score in {
        "roc_auc": roc_auc_score,
        "average_precision": average_precision_score,
    }.items():
        assert get_scorer(name)(model, x[150:], y[150:]) == score(y[150:], probs)
    assert np.array_equal(flags, probs > 0.5)
    assert model.score(x[150:], y[150:]) > 0.85
    report = bc.metrics.report(model.draws_.held_out, y[:150], per_class=True)
    assert list(report["per_class"]) == ["first", "rare"]


@pytest.mark.parametrize("odd", [2, "yes"])
def test_several_labels_must_be_0_or_1(odd):
    y = pd.DataFrame({"first": [0, 1] * 10, "second": [0] * 19 + [odd]})
    with pytest.raises(ValueError, match=f"only 0 and 1 for several labels.*{odd}"):
        BayesianClassifier().fit(normal(20, 3), y)


def test_several_labels_are_cross_validated():
    x = normal(60, 3)
    model = BayesianClassifier(random_state=0, budget=1e-3)
    probs = cross_val_predict(model, x, x > 0, cv=2, method="predict_proba")
    assert np.mean((probs > 0.5) == (x > 0)) > 0.8
