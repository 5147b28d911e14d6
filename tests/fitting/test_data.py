"""`fit` on data as users hold it."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.utils import lazy
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, images, normal, unet

pytestmark = pytest.mark.usefixtures("short_runs")


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e6, 1e7), (1.0, 1.7e9)])
def test_other_units_give_the_same_result(scale, shift):
    x, y = (a.astype(float) for a in table())
    clean = fit(mlp(), x, y, "gaussian").predict_distribution(x)
    raw = fit(mlp(), x * scale + shift, y * scale + shift, "gaussian")
    p = raw.predict_distribution(x * scale + shift)
    assert_same(
        [(p.mean - shift) / scale, p.total**0.5 / scale], [clean.mean, clean.total**0.5], 0.03
    )


def test_bytes_without_a_channel_axis_and_text_labels_give_the_result_of_clean_data(tmp_path):
    x, y = images(60)
    x, names = np.uint8(np.clip(60 * x[..., 0] + 128, 0, 255)), np.array(["ant", "bee", "cat"])

    def net():
        layers = [
            keras.layers.Conv2D(4, 3),
            keras.layers.Flatten(),
            keras.layers.Dense(3, "softmax"),
        ]
        return keras.Sequential([keras.Input((6, 6, 1)), *layers])

    clean, raw = fit(net(), x[..., None] / 255, y), fit(net(), x, pd.Series(names[y]))
    assert_same(
        raw.predict_distribution(x).mean, clean.predict_distribution(x[..., None] / 255).mean, 0.01
    )
    raw.save(tmp_path / "draws.h5")
    loaded = bc.Draws.load(tmp_path / "draws.h5")
    assert loaded.likelihood.classes.tolist() == names.tolist()
    assert loaded.evaluate(x, names[y])["accuracy"] == 1
    assert bc.calibration.ConformalSets(raw.held_out, names[y])(raw.held_out).shape == (60, 3)
    with pytest.raises(ValueError, match="`y` must name the classes.*dog"):
        loaded.evaluate(x[:1], ["dog"])


def test_a_dataset_and_a_table_give_the_result_of_arrays():
    x, y = blobs()
    names = np.array(["a", "é", "ü"])[y]
    given = [
        (x, y),
        (tf.data.Dataset.from_tensor_slices((x, names)).batch(7),),
        (pd.DataFrame(x), list(y)),
    ]
    first, *others = (fit(mlp(3, 3), *each)(x) for each in given)
    assert_same(others, [first, first])


def test_a_shuffled_dataset_tells_the_order_of_its_targets():
    draws = fit(mlp(3, 3), tf.data.Dataset.from_tensor_slices(blobs()).shuffle(90).batch(8))
    assert bc.metrics.accuracy(draws.held_out, draws.held_out_targets) > 0.85


def test_a_constant_column_changes_nothing():
    x, y = table()
    x[:, 2] = 0.1
    draws = fit(mlp(), x, y, "gaussian")
    assert_same(draws(x), draws(x + np.float32([0, 0, 1e4])))
    assert draws.evaluate(x, y)["rmse"] < 0.8 * y.std()


def test_a_constant_target_is_predicted():
    p = fit(mlp(), table()[0], np.full(200, 7.0), "gaussian").predict_distribution(table(seed=1)[0])
    assert np.median(np.abs(p.mean - 7)) < 0.2


def test_each_output_gets_its_own_units_and_noise():
    x, y = table(400, noise=0.5)
    y = np.c_[1000 * y, 1e-3 * (x[:, 0] + 0.2 * normal(400, seed=5))]
    np.testing.assert_allclose(fit(mlp(3, 2), x, y, "gaussian").likelihood.scale, [500, 2e-4], 0.25)


def test_a_given_noise_scale_is_kept():
    assert fit(mlp(), *table(), bc.likelihoods.Gaussian(0.7)).likelihood.scale == 0.7


def test_missing_and_unweighted_targets_do_not_count():
    x, y = table()
    is_known = np.arange(200) % 4 > 0
    missing = bc.likelihoods.Gaussian(ignore_label=np.nan)
    without = fit(mlp(), x, np.where(is_known, y, np.nan), missing)
    wrong = np.where(is_known, y, 1e6)
    weighted = fit(mlp(), x, wrong, "gaussian", sample_weight=30.0 * is_known)
    assert_same(without(x), weighted(x), 1e-3)
    assert without.evaluate(x, y)["rmse"] < 0.3


def test_weights_settle_a_contradiction():
    x, y = np.zeros((80, 3), "float32"), np.arange(80) % 2
    draws = fit(mlp(3, 1), x, y, "bernoulli", sample_weight=1 + 2 * y)
    assert draws.predict_distribution(x[:1]).mean.item() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "student_t", "poisson"])
def test_other_likelihoods_reach_raw_targets(likelihood):
    x = normal(400, 3)
    rate = 500 * np.exp(x[:, 0] / 3)
    y = np.random.default_rng(0).poisson(rate)
    draws = fit(mlp(3, 1 + (likelihood == "heteroscedastic")), x, y, likelihood)
    assert np.median(np.abs(draws.held_out.mean[:, 0] / rate - 1)) < 0.04
    assert bc.metrics.coverage(draws.held_out, y) == pytest.approx(0.9, abs=0.08)


def test_the_variables_of_a_users_likelihood_are_trained_on_a_copy():
    class Noisy(bc.likelihoods.Likelihood):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.log = self.add_weight(shape=(), initializer="zeros")

        def parameters(self, outputs):
            return tf.stack([outputs, 0 * outputs + tf.exp(self.log)], -1)

        def distribution(self, params):
            return lazy.tfd().Normal(params[..., 0], params[..., 1])

    x, given = normal(400, 3), Noisy()
    draws = fit(mlp(), x, x[:, 0] + 0.3 * normal(400, seed=1), given, methods=["dropout"])
    assert np.exp(draws.likelihood.log) == pytest.approx(0.3, rel=0.25)
    assert given.log.numpy() == 0


def test_several_inputs_and_outputs_are_matched_by_name():
    (x, y), (picture, label) = table(90), images(90)
    inputs = [keras.Input((3,), name="table"), keras.Input((6, 6, 2), name="picture")]
    hidden = keras.layers.Dense(32, "relu")(
        keras.layers.Concatenate()([inputs[0], keras.layers.GlobalAveragePooling2D()(inputs[1])])
    )
    heads = [
        keras.layers.Dense(units, name=name)(hidden) for name, units in [("size", 1), ("kind", 3)]
    ]
    x, y = {"picture": 99 * picture, "table": x + 1000}, {"kind": label, "size": 50 * y}
    draws = fit(keras.Model(inputs, heads), x, y, {"kind": "categorical", "size": "gaussian"})
    scores = draws.evaluate(x, y)
    assert scores["kind"]["accuracy"] > 0.95
    assert scores["size"]["rmse"] < 0.6 * y["size"].std()
    assert set(draws.held_out) == {"kind", "size"}


def test_pixels_are_labelled_under_each_members_batch_statistics():
    x = normal(24, 8, 8, 1)
    y, net = (
        np.where(normal(24, 8, 8, seed=1) > 1, 255, x[..., 0] > 0.3),
        unet(keras.layers, (None, None, 1)),
    )
    draws = fit(net, 40 * x + 100, y, bc.likelihoods.Categorical(ignore_label=255), members=3)
    assert bc.metrics.accuracy(draws.held_out, y) > 0.85
    odd = normal(2, 11, 13, 1, seed=2)
    assert draws.evaluate(40 * odd + 100, odd[..., 0] > 0.3)["accuracy"] > 0.85
    means = next(value for key, value in draws.weights.items() if key.endswith("moving_mean"))
    assert not np.allclose(means[0], means[1])


def test_a_class_with_one_example_does_not_spoil_the_temperature():
    x, y = blobs()
    draws = fit(mlp(3, 4), np.r_[x, [[-9, -9, -9]]], np.r_[y, 3])
    assert draws.evaluate(*blobs(300, seed=1))["nll"] < 0.25


def test_two_groups_are_enough():
    assert len(fit(mlp(3, 3), *blobs(), groups=np.arange(90) // 45)) == 2


def test_a_series_is_forecast():
    windows = np.lib.stride_tricks.sliding_window_view(400 + 30 * np.sin(np.arange(200) / 3), 9)
    net = keras.Sequential(
        [keras.layers.Conv1D(8, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    draws = fit(net, windows[:, :8, None], windows[:, 8], "gaussian", ordered=True)
    assert not net.built
    path = draws.rollout(windows[:1, :8, None], 5, noise=False).mean(0)
    np.testing.assert_allclose(path.ravel(), windows[:5, 8], atol=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:7], y[:7]), "at least 10 examples.*7 examples"),
        (lambda x, y: (np.where(x > 4, np.nan, x), y), "`x` must be finite"),
        (lambda x, y: (x, y / 2), "`y` must be class indices"),
        (lambda x, y: (x, y[1:]), "as many in each"),
        (lambda x, y: (x, None), "`y` must hold the targets"),
        (lambda x, y: (x[:, :2], y), "of shape"),
        (lambda x, y: ([x, x], y), "an array for each of the inputs"),
        (lambda x, y: (iter([(x, y), (x[:, :2], y)]), None), "examples of one shape"),
    ],
)
def test_bad_data_is_refused_with_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        fit(mlp(3, 3), *change(*blobs()))


def test_class_weights_leave_the_probabilities_calibrated():
    x = normal(2000, 3)
    y = x[:, 0] - 3.4 > np.random.default_rng(1).logistic(size=2000)
    draws = fit(mlp(3, 2), x, y, bc.likelihoods.Categorical(class_weights=[1, 19]))
    for p in (draws.held_out, draws.predict_distribution(x)):
        assert p.mean[:, 1].mean() == pytest.approx(y.mean(), abs=0.015)
