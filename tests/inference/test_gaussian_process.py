"""The closed-form head, against explicit refits, scikit-learn, and data whose answer is known."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import bayesconv as bc
from bayesconv.inference import layouts
from bayesconv.inference.process import fitting, regression
from bayesconv.inference.process.observations import Observations
from bayesconv.inference.process.regression import Regression
from tests.helpers import assert_same, normal, served, slow


def fit(*arguments, **options):
    return bc.inference.gaussian_process(*arguments, **{"seed": 0, "verbose": False} | options)


def waves(n, *shape, channels=1, seed=0):
    """Noisy waves along the first axis, of a random phase. The class is their frequency."""
    y, along = np.arange(n) % 2, np.arange(shape[0]).reshape(-1, *[1] * len(shape))
    phases = np.multiply.outer(0.6 + 0.6 * y, along) + 9 * normal(
        n, *[1] * (len(shape) + 1), seed=seed
    )
    x = 0.4 * normal(n, *shape, channels, seed=seed + 1)
    x[..., -1:] += np.sin(phases)
    return x, y


def curve(n, seed=0):
    x = normal(n, 2, seed=seed)
    return x, np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * normal(n, seed=seed + 1)


ROWS = np.arange(30)


@pytest.mark.parametrize(("inducing", "block"), [(30, 30), (12, 30), (12, 7)])
@pytest.mark.parametrize(("size", "gap"), [(1, 0), (4, 0), (20, 0), (6, 4)])
def test_leaving_out_equals_an_explicit_refit(size, gap, inducing, block, monkeypatch):
    monkeypatch.setattr(regression, "_BLOCK", block)
    x, targets, weights, ridge = normal(30, 3), normal(30, 2, seed=1), ROWS % 4 / 2, 0.1
    full, groups = 1 + kernels.RBF(1.5)(x), ROWS // size
    reach = (ROWS[:, None] + [-gap, gap]) // size if gap else None
    seen = Observations(targets, weights, groups, weights, reach)
    mean, variance = Regression(full[:, :inducing], np.arange(inducing), 2, seen).left_out(ridge)
    projected = full[:, :inducing] @ np.linalg.solve(full[:inducing, :inducing], full[:inducing])
    for row in range(30):
        distances = abs(ROWS[:, None] - ROWS[groups == groups[row]]).min(1)
        kept = (distances > gap) & (weights > 0)
        noisy = projected[kept][:, kept] + np.diag(ridge / weights[kept])
        gains = np.linalg.solve(noisy, projected[kept, row])
        assert_same(mean[row], gains @ targets[kept], 1e-3)
        assert_same(variance[row], 2 - gains @ projected[kept, row], 1e-3)


def test_a_table_gets_scikit_learns_gaussian_process():
    (x, y), new = curve(60), 2 * normal(20, 2, seed=5)
    head = fit(None, x, y, "gaussian")
    ridge, sharpness = (head.diagnostics[key] for key in ("ridge", "sharpness"))
    jitter = 2e-7 * len(x)
    # Standardised columns are scaled to a mean squared norm of 1.
    length = x.std(0) * np.sqrt(x.shape[1] / (2 * sharpness))
    theirs = GaussianProcessRegressor(kernels.RBF(length) + 1, alpha=ridge + jitter, optimizer=None)
    mean, deviation = theirs.fit(x, y - y.mean()).predict(new, return_std=True)
    p = head.predict_distribution(new)
    assert_same(p.mean[:, 0], mean + y.mean(), 2e-3)
    amplitude = np.median(p.epistemic[:, 0] / deviation**2)
    np.testing.assert_allclose(p.epistemic[:, 0], amplitude * deviation**2, 0.01)
    for row in range(5):
        theirs.fit(np.delete(x, row, 0), np.delete(y, row) - y.mean())
        mean, deviation = theirs.predict(x[[row]], return_std=True)
        assert_same(head.held_out.mean[row], mean + y.mean(), 2e-3)
        expected = amplitude * (deviation**2 + jitter)
        np.testing.assert_allclose(head.held_out.epistemic[row], expected, 0.01)


@pytest.mark.parametrize("shape", [(40,), *slow((12, 12), (10, 8, 8))], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
def test_kernels_of_the_prior_serve_each_rank(shape, channels):
    (x, y), (x_new, y_new) = (waves(n, *shape, channels=channels, seed=n) for n in (40, 100))
    head = fit(None, x, y)
    p, strange = (head.predict_distribution(each) for each in (x_new, 5 * normal(*x_new.shape)))
    assert min(bc.metrics.accuracy(p, y_new), bc.metrics.accuracy(head.held_out, y)) > 0.9
    assert bc.metrics.auroc(p.epistemic, strange.epistemic) > 0.9


@pytest.mark.slow
def test_units_labels_and_layouts_change_nothing():
    x, y = waves(40, 30, channels=2)
    x, y[:4] = np.round(40 * x + 128).clip(0, 255), 1 - y[:4]
    expected, names = fit(None, x, y).predict_distribution(x + 1).mean, np.array(["a", "b"])
    forms = [lambda a: a.astype("uint8"), lambda a: 1e9 + a * [1e3, 1], lambda a: a.swapaxes(1, 2)]
    for form in forms:
        p = fit(None, form(x.astype(float)), names[y]).predict_distribution(
            form(x.astype(float) + 1)
        )
        assert_same(p.mean[x.max((1, 2)) < 255], expected[x.max((1, 2)) < 255], 2e-3)


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t"])
def test_a_regression_holds_its_level_in_raw_units(likelihood):
    def raw(x, y):
        return pd.DataFrame(x * [1e4, 1e-3], columns=["a", "b"]), np.c_[
            1e9 + y.astype(float), -1e-3 * y
        ]

    (x, y), (x_new, y_new) = raw(*curve(300)), raw(*curve(2000, seed=5))
    p = fit(None, x, y, likelihood).predict_distribution(x_new[["b", "a"]])
    assert (np.sqrt(np.mean(np.square(p.mean - y_new), 0)) < [0.4, 0.4e-3]).all()
    # A scale from 300 rows leaves the coverage a standard error of 0.015.
    assert bc.metrics.coverage(p, y_new) == pytest.approx(0.9, abs=0.05)


def test_several_labels_are_calibrated_however_rare():
    x = normal(3400, 2)
    y = x + 0.5 * normal(3400, 2, seed=1) > [0, 1.7]
    p = fit(None, x[:400], y[:400], "bernoulli").predict_distribution(x[400:])
    assert (abs(p.mean.mean(0) - y[400:].mean(0)) < 3 * y.std(0) / 20).all()
    # The true probabilities have 0.237.
    assert bc.metrics.nll(p, y[400:]) < 0.27


@pytest.mark.parametrize("way", ["groups", "copies", "ordered"])
def test_rows_that_belong_together_do_not_vouch_for_one_another(way):
    groups = np.arange(300) // 3
    x = normal(100, 6)[groups] + 0.01 * (way != "copies") * normal(300, 6, seed=1)
    y = np.random.default_rng(1).integers(2, size=100)[groups]
    options = {"groups": {"groups": groups}, "copies": {}, "ordered": {"ordered": True}}[way]
    # The labels are random, so 0.5 is right. Its standard error is 0.05.
    assert bc.metrics.accuracy(fit(None, x, y, **options).held_out, y) < 0.68


def windows(seed):
    """Overlapping windows of noise, and a smooth target that has nothing to do with them."""
    slide = np.lib.stride_tricks.sliding_window_view
    x = slide(normal(139, seed=seed).cumsum(), 20)
    return (x - x.mean(1, keepdims=True))[..., None], slide(normal(129, seed=seed + 50), 10).mean(1)


@pytest.mark.slow
def test_overlapping_windows_do_not_vouch_for_one_another():
    ratios = []
    for x, y in map(windows, range(6)):
        p = fit(None, x, y, "gaussian", ordered=True).held_out
        ratios.append(bc.metrics.rmse(p, y) / y.std())
    assert np.mean(ratios) > 0.95


def test_a_series_may_have_validation_data():
    x, y = curve(125)
    head = fit(None, x[:105], y[:105], "gaussian", ordered=True, validation_data=(x[105:], y[105:]))
    assert_same(head.held_out.mean, head.predict_distribution(x[105:]).mean, 1e-3)


@pytest.mark.parametrize("shape", [(200, 65), (200, 128), (9, 9, 200), (4100,)], ids=str)
def test_a_wide_example_is_still_tried_in_its_own_layout(shape):
    assert ("channels_last" if shape[1:] else "table") in layouts.candidates(normal(4, *shape))


def test_a_network_that_learned_standardised_inputs_is_known_by_their_raw_units():
    z, y = normal(60, 20), np.arange(60) % 2
    net = bc.models.mlp(20, 2)
    net.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
    net.fit(z, y, epochs=20, verbose=0)
    with pytest.raises(ValueError, match="predicts these already"):
        fit(net, z * np.geomspace(0.01, 100, 20) + 5000, y)


def test_weights_count_and_a_weight_of_zero_leaves_no_trace():
    x, y = curve(80)
    weights, spoiled = 1.0 * (np.arange(80) < 60), np.r_[y[:60], y[60:] + 50]
    part = fit(None, x[:60], y[:60], "gaussian").predict_distribution(x)
    ignored = fit(None, x, spoiled, "gaussian", sample_weight=7 * weights).predict_distribution(x)
    assert_same([ignored.mean, ignored.total], [part.mean, part.total], 1e-3)
    light = fit(None, x, spoiled, "gaussian", sample_weight=weights + 1e-6).predict_distribution(x)
    assert abs(light.mean - part.mean).max() < 0.3


def test_few_inducing_examples_stand_for_many(monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_INDUCING", 64)
    (x, y), (x_new, y_new) = curve(3000), curve(1000, seed=5)
    head = fit(None, x, y, "gaussian")
    assert head.diagnostics["inducing"] == 64
    for p, truth in [(head.held_out, y), (head.predict_distribution(x_new), y_new)]:
        # The noise alone has 0.215.
        assert bc.metrics.nll(p, truth) < 0.3


def trained(x, y):
    hidden = [keras.layers.Conv1D(8, 5, activation="relu") for _ in range(2)]
    layers = [keras.Input((None, 1)), *hidden, keras.layers.GlobalAveragePooling1D()]
    net = keras.Sequential([*layers, keras.layers.Dense(2)])
    net.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
    net.fit(x, y, epochs=25, verbose=0)
    return net


def test_a_network_that_knows_the_labels_needs_other_data_or_the_users_word(tmp_path):
    (x, y), validation = waves(60, 30), waves(40, 30, seed=5)
    net = trained(x, y)
    with pytest.raises(ValueError, match="predicts these already.*validation_data"):
        fit(net, x, y)
    head = fit(net, x, y, validation_data=validation)
    assert_same(head.held_out.mean, head.predict_distribution(validation[0]).mean, 1e-3)
    head = fit(net, *validation, unseen=True)
    longer, labels = waves(50, 45, seed=9)
    expected = head.predict_distribution(longer)
    assert bc.metrics.accuracy(expected, labels) > 0.9
    net.set_weights([0 * each for each in net.get_weights()])
    head.save(tmp_path / "head.h5")
    for each in (head, bc.Draws.load(tmp_path / "head.h5")):
        assert_same(each.predict_distribution(longer).mean, expected.mean)


@pytest.mark.slow
def test_a_subclass_with_two_inputs_is_read_at_its_depths():
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = (
                keras.layers.Conv1D(16, 5, activation="relu"),
                keras.layers.Dense(16),
            )

        def call(self, x):
            return self.second(
                keras.ops.concatenate([keras.ops.mean(self.first(x["a"]), 1), x["b"]], 1)
            )

    signals, y = waves(160, 30)
    x, net = {"a": signals, "b": normal(160, 1)}, Towers()
    net(x)
    head = fit(net, x, y)
    assert bc.metrics.accuracy(head.held_out, y) > 0.85


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("shape", [(), (40,), (12, 12), (10, 8, 8)], ids=str)
def test_files_exports_and_gradients(shape, tmp_path):
    x, y = waves(30, *shape, channels=2) if shape else curve(30)
    head = fit(None, x, y, "categorical" if shape else "gaussian")
    p = head.predict_distribution(new := x + 0.3 * normal(*x.shape, seed=7))
    assert_same(pickle.loads(pickle.dumps(head)).predict_distribution(new).epistemic, p.epistemic)
    for name in ("served", "head.onnx", "head.tflite"):
        head.export(tmp_path / name, check=new)
    assert_same(served(tmp_path / "served", new)["epistemic"], p.epistemic, 1e-3)
    slopes = bc.saliency(head, x[:2], "epistemic")
    assert np.isfinite(slopes).all()
    assert slopes.any()


def test_a_dataset_gives_the_result_of_its_arrays():
    x, y = curve(40)
    streamed = fit(None, tf.data.Dataset.from_tensor_slices((x, y)).batch(7), likelihood="gaussian")
    assert_same(streamed.held_out.mean, fit(None, x, y, "gaussian").held_out.mean)


@pytest.mark.parametrize(
    ("x", "y", "likelihood", "message"),
    [
        (normal(20, 3), np.arange(20), "poisson", "`likelihood` must be 'categorical'.*Poisson"),
        (normal(20, 8, 1), normal(20, 8, 1), "gaussian", r"`y` must be one array.*\(20, 8, 1\)"),
        (normal(9, 3), normal(9), "gaussian", "at least 10 examples"),
        (normal(20, 3), normal(20), "categorical", "`y` must be class indices"),
        (normal(20, 3), 1000 * np.arange(20), "categorical", "class indices from 0 on.*19000"),
        ([normal(20, 3), normal(20, 2)], normal(20), "gaussian", "`x` must be one array"),
        (np.full((20, 3), np.nan), normal(20), "gaussian", "`x` must be finite"),
        (normal(20, 3), np.eye(20)[:, :2], bc.likelihoods.Bernoulli(ignore_label=1), "or none"),
    ],
)
def test_bad_arguments_are_named(x, y, likelihood, message):
    with pytest.raises(ValueError, match=message):
        fit(None, x, y, likelihood)
