"""What `fit` measures in the place of guessing: whose the weights are, and what to standardise."""

import itertools
import pickle
import time

import keras
import numpy as np
import pandas as pd
import pytest

import bayesconv as bc
from bayesconv.inference.streaming import survey
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, normal, slow

L = keras.layers
short = pytest.mark.usefixtures("short_runs")


def linear(n, seed=0):
    x = normal(n, 3, seed=seed)
    return x, 2 * x[:, 0] + x[:, 1] + 0.3 * normal(n, seed=seed + 50)


@short
@pytest.mark.parametrize("touch", ["bias", "statistics"])
def test_an_untrained_network_is_standardised_whatever_has_touched_it(touch):
    x = normal(600, 3)
    y, x = x[:, 0] > 0.67, x * np.float32([1e-3, 1e3, 1]) + 100
    layers = [L.Dense(16, "relu"), L.BatchNormalization(), L.Dense(2)]
    net = keras.Sequential([keras.Input((3,)), *layers])
    net(x, training=True) if touch == "statistics" else layers[2].bias.assign(np.log([0.75, 0.25]))
    assert fit(net, x[:300], y[:300]).evaluate(x[300:], y[300:])["accuracy"] > 0.93


@short
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_given_table_is_kept_under_a_new_head(is_loaded):
    vectors, tokens = normal(2000, 8), np.arange(600)[:, None]
    layers = [L.Embedding(2000, 8, weights=[vectors]), L.Flatten(), L.Dense(2)]
    net, y = keras.Sequential([keras.Input((1,), dtype="int32"), *layers]), vectors[:600, 0] > 0
    draws = fit(pickle.loads(pickle.dumps(net)) if is_loaded else net, tokens[:300], y[:300])
    assert draws.evaluate(tokens[300:], y[300:])["accuracy"] > 0.9


@short
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_copy_of_a_network_gives_the_result_of_the_original(is_frozen):
    (net := mlp(3, 3)).layers[0].trainable = not is_frozen
    x, y = blobs()
    assert_same(*(fit(each, x, y)(x) for each in (net, pickle.loads(pickle.dumps(net)))))


def embedding_column():
    inputs = keras.Input((4,))
    both = L.Concatenate()([inputs[:, :3], L.Embedding(5, 2)(inputs[:, 3])])
    return keras.Model(inputs, L.Dense(1)(L.Dense(16, "relu")(both)))


def never_adapted():
    return keras.Sequential([keras.Input((4,)), L.Normalization(), L.Dense(16, "relu"), L.Dense(1)])


@short
@pytest.mark.parametrize("make", [embedding_column, never_adapted])
def test_columns_are_standardised_behind_layers_that_do_not_scale_them(make):
    (x, y), kinds = linear(800), np.arange(800) % 5
    x, y = np.c_[x * [1e-3, 1e3, 1] + 2000, kinds], y + kinds
    assert fit(make(), x[:400], y[:400], "gaussian").evaluate(x[400:], y[400:])["rmse"] < 0.42


@short
def test_a_network_that_needs_raw_values_gets_them():
    x, y = linear(400)
    layers = [keras.Input((3,)), L.Lambda(keras.ops.log), L.Dense(16, "relu"), L.Dense(1)]
    draws = fit(keras.Sequential(layers), np.exp(x), y, "gaussian")
    assert bc.metrics.rmse(draws.held_out, y) < 0.42


@short
@pytest.mark.parametrize("wild", [999, 30, *slow(-1e9, 12)])
def test_one_wild_cell_costs_nothing(wild):
    (x, y), new = linear(400), linear(1000, seed=1)
    clean = fit(mlp(), x, y, "gaussian")
    x[7, 0] = wild
    draws = fit(mlp(), x, y, "gaussian")
    assert draws.evaluate(*new)["rmse"] < 1.1 * clean.evaluate(*new)["rmse"]
    assert float(draws.likelihood.scale) < 1.15 * float(clean.likelihood.scale)


@short
def test_a_far_value_with_a_far_target_is_no_wild_cell():
    x, y = linear(400)
    x[:4, 0], y[:4] = [20, 25, 30, 35], [40, 50, 60, 70]
    p = fit(mlp(), x, y, "gaussian").predict_distribution(np.float32([[28, 0, 0]]))
    assert p.mean.item() == pytest.approx(56, rel=0.15)


@short
def test_a_pixel_that_was_nearly_blank_may_be_bright_later():
    (x, y), (x_new, y_new) = (
        (np.uint8(255 * a.reshape(-1, 64)), b) for a, b in bc.datasets.digits()
    )
    x[:, 0], x[5, 0], x_new[:, 0] = 0, 1, 255
    assert fit(mlp(64, 10, 32), x, y).evaluate(x_new, y_new)["accuracy"] > 0.9


@short
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_column_that_is_constant_up_to_rounding_changes_nothing(dtype):
    x, y = table()
    x[:, 2] = np.nextafter(np.float32(0.1), np.float32(np.arange(200) % 2))
    draws = fit(mlp(), x := x.astype(dtype), y, "gaussian")
    assert_same(draws(x), draws(x + np.array([0, 0, 1e-4], dtype)))


@short
def test_predicted_noise_follows_small_units():
    x, y = linear(400)
    widths = [
        np.mean(fit(mlp(3, 2), x, unit * y, "heteroscedastic").held_out.total ** 0.5) / unit
        for unit in (1, 1e-6, 1e-15)
    ]
    np.testing.assert_allclose(widths, widths[0], 0.05)


@short
@pytest.mark.parametrize("seed", [0, *slow(1, 2, 3, 4, 5)])
def test_the_form_of_the_data_does_not_change_the_answer(seed):
    """Units, offsets, the columns' order, copies and the labels' spelling, all at once."""
    random, (x, y), (x_new, y_new) = np.random.default_rng(seed), blobs(150), blobs(1000, seed=1)
    units, offsets = 10 ** random.uniform(-6, 6, 3), 10 ** random.uniform(0, 5, 3)
    names = random.permutation(["a", "B", "10", "2", "ü", " "])[:3]
    rows = random.permutation(np.repeat(np.arange(150), random.integers(1, 4)))

    def frame(values):
        return pd.DataFrame((values + offsets) * units, columns=list("uvw")).sample(
            3, axis=1, random_state=random
        )

    clean = [
        fit(mlp(3, 3), x, y, seed=s).predict_distribution(x_new).mean for s in (seed, seed + 9)
    ]
    draws = fit(mlp(3, 3), frame(x[rows]), names[y[rows]], seed=seed)
    p = draws.predict_distribution(frame(x_new))
    found = p.mean[:, np.argsort(np.argsort(names))]
    assert np.abs(found - clean[0]).mean() < 3 * np.abs(clean[1] - clean[0]).mean()
    assert bc.metrics.accuracy(p, names[y_new]) > 0.95


@short
@pytest.mark.parametrize(
    "change",
    [{"penalty": 1e-6}, {"rate": 0.2}, {"kernel_constraint": "non_neg"}, {"frozen_seed": 1}],
    ids=lambda change: next(iter(change)),
)
def test_a_checkpoint_knows_the_whole_network(change, tmp_path):
    def network(penalty=1e-7, rate=0.1, frozen_seed=0, **options):
        start, l2 = keras.initializers.HeNormal(frozen_seed), keras.regularizers.L2(penalty)
        layers = [L.Dense(8, kernel_initializer=start, trainable=False), L.Dense(8, "relu")]
        layers += [L.Dropout(rate), L.Dense(3, kernel_regularizer=l2, **options)]
        return keras.Sequential([keras.Input((3,)), *layers])

    x, y = blobs()
    first, again = (fit(network(), x, y, checkpoint=tmp_path, members=3)(x) for _ in range(2))
    assert_same(first, again)
    with pytest.raises(ValueError, match="`checkpoint` must be a new folder"):
        fit(network(**change), x, y, checkpoint=tmp_path, members=3)


@pytest.mark.slow
def test_a_budget_is_not_given_up_for_the_time_that_tracing_took(monkeypatch):
    # The seconds of two cores, which other work on the machine does not use up.
    monkeypatch.setattr(time, "monotonic", lambda: time.process_time() / 2)
    x, y = linear(500_000)
    (row,) = fit(mlp(), x, y, "gaussian", budget=15).diagnostics["candidates"]
    assert row["steps"] > 100


@pytest.mark.parametrize("budget", [None, 0.5])
def test_a_stream_without_end_is_refused(budget, monkeypatch):
    monkeypatch.setattr(survey, "MOST_BATCHES", 10**9 if budget else 1000)
    with pytest.raises(ValueError, match="`x` must end within"):
        fit(mlp(3, 3), itertools.repeat(blobs(3)), budget=budget)


@short
def test_a_softmax_head_fits_beside_a_sigmoid_regression():
    (x, y), inputs = blobs(), keras.Input((3,))
    hidden = L.Dense(16, "relu")(inputs)
    heads = [
        L.Dense(3, "softmax", name="kind")(hidden),
        L.Dense(1, "sigmoid", name="share")(hidden),
    ]
    y = {"share": (y + 1) / 4, "kind": y}
    draws = fit(keras.Model(inputs, heads), x, y, {"share": "gaussian", "kind": "categorical"})
    scores = draws.evaluate(x, y)
    assert scores["kind"]["accuracy"] > 0.9
    assert scores["share"]["rmse"] < 0.1


class Linear(keras.Layer):
    kernel_initializer = "he_normal"

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3), self.kernel_initializer)

    def call(self, x):
        return x @ self.kernel


@short
def test_an_initialiser_may_be_a_name_or_a_function():
    first = L.Dense(8, kernel_initializer=lambda shape, dtype=None: keras.random.normal(shape))
    draws = fit(keras.Sequential([keras.Input((3,)), first, Linear()]), *blobs())
    assert bc.metrics.accuracy(draws.held_out, blobs()[1]) > 0.9


def test_inputs_that_the_network_casts_to_integers_are_never_standardised():
    layers = [keras.Input((3,), dtype="uint8"), keras.layers.Rescaling(0.1), keras.layers.Dense(3)]
    inputs, inner = keras.Input((3,), dtype="uint8"), keras.Sequential(layers)
    x, y = blobs()
    x = np.uint8(10 * x + 100)
    draws = fit(keras.Model(inputs, inner(inputs)), x, y, standardize=True, steps=1, members=2)
    kernel, bias = (np.asarray(weight)[0] for weight in draws.weights.values())
    found, expected = draws(x)[0].numpy(), 0.1 * x @ kernel + bias
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.999
