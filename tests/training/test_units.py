"""A regression learns as well as plain Keras does, and says how well, in whatever units."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

import bayesconv as bc
from tests.helpers import assert_same, compiled, normal

pytestmark = pytest.mark.slow


def mlp(layers):
    hidden = layers.Dense(24, activation="relu")
    return keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1)])


def table():
    x = normal(2000, 3)
    return x, np.sin(2 * x[:, :1]) + np.abs(x[:, 1:2]) + 0.3 * normal(2000, 1, seed=1)


def rmse(found, y):
    return np.sqrt(np.mean(np.square(found - y)))


def twins(build, x, y, steps, seed=0, rate=0.01, loss="mse", likelihood="gaussian"):
    """A plain network and ours, from the same first weights, after the same batches."""
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed).repeat().batch(32)
    keras.utils.set_random_seed(seed)
    plain, net = build(keras.layers), build(bc.layers)
    means = [variable for variable in net.weights if variable.name.endswith("_mean")]
    for mean, start in zip(means, plain.weights, strict=True):
        mean.assign(start)
    both = plain, bc.BayesianModel(net, likelihood, dataset_size=len(x))
    for model, own in zip(both, (loss, None), strict=True):
        model.compile(keras.optimizers.Adam(rate), own, steps_per_execution=10)
        model.fit(rows, steps_per_epoch=steps, shuffle=False, verbose=0)
    return both


def random_units(case):
    """Factors from one quarter of the range from 1e-3 to 1e4, and shifts of up to 3 of them."""
    random = np.random.default_rng(case)
    factor = 10 ** (-3 + 7 * (case + random.random()) / 4)
    factors = factor, np.clip(factor * 10 ** random.uniform(-1, 1), 1e-3, 1e4)
    return [(each, each * random.uniform(-3, 3)) for each in factors]


@pytest.mark.parametrize("units", [random_units(case) for case in range(4)])
def test_units_do_not_matter(units):
    x, y = (
        np.float32(a * factor + shift) for a, (factor, shift) in zip(table(), units, strict=True)
    )
    scores = []
    for seed in range(3):
        plain, ours = twins(mlp, x[:1000], y[:1000], 1000, seed)
        p, held = ours.predict_distribution(x[1000:], seed=0), y[1000:]
        scores.append(
            [rmse(plain(x[1000:]), held), rmse(p.mean, held), bc.metrics.coverage(p, held)]
        )
    theirs, ours, coverage = np.mean(scores, 0)
    assert ours < 1.1 * theirs
    assert 0.85 < coverage < 0.96


@pytest.mark.parametrize("level", [0, 340])
def test_a_series_is_learned_at_any_level_and_its_mean_hardly_depends_on_the_seed(level):
    def convolutions(layers):
        three = [layers.Conv1D(8, 3, padding="causal", activation="relu") for _ in range(3)]
        return keras.Sequential(
            [keras.Input((24, 1)), *three, keras.layers.Flatten(), layers.Dense(1)]
        )

    weeks = np.arange(1200)
    series = 0.025 * weeks + 3 * np.sin(weeks * 2 * np.pi / 52) + 0.3 * normal(1200) - 15
    windows = np.lib.stride_tricks.sliding_window_view(
        np.float32(series + level if level else series / 9), 25
    )
    x, y = windows[:, :-1, None], windows[:, -1:]
    plain, ours = twins(convolutions, x[::2], y[::2], 1000, rate=0.001)
    found = [ours.predict_distribution(x[1::2], seed=seed) for seed in range(6)]
    errors = [rmse(p.mean, y[1::2]) for p in found]
    assert max(errors) < 1.1 * min(rmse(plain(x[1::2]), y[1::2]), *errors)
    assert 0.9 < np.sqrt(found[0].variance.mean()) / errors[0] < 1.3


@pytest.mark.parametrize(
    "likelihood",
    [lambda: "gaussian", lambda: bc.likelihoods.Gaussian(outputs=2), lambda: "student_t"],
)
def test_the_noise_scale_keeps_up_with_the_errors(likelihood):
    x, noise = normal(512, 3), 0.01 * normal(512, 2, seed=1)
    y = x @ np.float32([[1, 0], [-1, 0.5], [0.5, 0]]) + noise
    model = compiled(
        keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)]), likelihood(), rate=0.02
    )
    model.fit(x, y, epochs=30, verbose=0)
    p = model.predict_distribution(x, seed=0)
    assert 0.7 < np.mean(model.likelihood.scale) / 0.01 < 1.2
    assert 0.85 < bc.metrics.coverage(p, y) < 0.96


def test_predicted_noise_trains_as_well_as_the_plain_loss():
    def denoiser(layers):
        hidden = [layers.Conv2D(8, 3, padding="same", activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input((8, 8, 1)), *hidden, layers.Conv2D(2, 1)])

    def nll(y, outputs):
        scale = tf.nn.softplus(outputs[..., 1:]) + 1e-5
        return tf.square((y - outputs[..., :1]) / scale) / 2 + tf.math.log(scale)

    clean = ndimage.gaussian_filter(normal(400, 8, 8, 1), (0, 2, 2, 0))
    noisy = clean + 0.1 * normal(400, 8, 8, 1, seed=1)
    options = {"rate": 0.005, "loss": nll, "likelihood": "heteroscedastic"}
    plain, ours = twins(denoiser, noisy[:200], clean[:200], 600, **options)
    theirs = rmse(plain(noisy[200:])[..., :1], clean[200:])
    assert rmse(ours.predict(noisy[200:], verbose=0), clean[200:]) < 1.1 * theirs < 0.1


def test_a_classifier_of_tiny_inputs_gets_a_prior_to_match():
    x = normal(400, 3) / 100
    model = compiled(
        keras.Sequential([keras.Input((3,)), bc.layers.Dense(1)]), "bernoulli", rate=5.0
    )
    model.fit(x, x[:, 0] > 0, epochs=100, batch_size=400, verbose=0)
    # Under N(0, 1) the logits would stay within 0.1, and the NLL at that of a guess.
    assert bc.metrics.nll(model.predict_distribution(x), x[:, 0] > 0) < np.log(2) / 2


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_the_units_are_saved_and_a_given_prior_keeps_its_own(name, tmp_path):
    def built():
        given = bc.layers.Dense(1, prior=bc.priors.Normal(1.0))
        return compiled(
            keras.Sequential([keras.Input((3,)), bc.layers.Dense(4, "relu"), given]), "gaussian"
        )

    (x, y), model = table(), built()
    model.fit(x[:64], 1e4 * y[:64], verbose=0)
    widths = [np.mean(layer.kernel_prior.stddev()) for layer in model.network.layers]
    assert widths[0] > 50 > widths[1] == 1
    if name.endswith(".keras"):
        model.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    else:
        model.save_weights(tmp_path / name)
        (loaded := built()).optimizer.build(loaded.trainable_weights)
        loaded.load_weights(tmp_path / name)
    assert_same(bc.kl_divergence(loaded), bc.kl_divergence(model))
    loaded.fit(x[:64], 1e6 * y[:64], verbose=0)
    assert_same(np.mean(loaded.network.layers[0].kernel_prior.stddev()), widths[0])


def test_intervals_allow_for_the_noise_that_a_network_has_fitted():
    def wide(layers):
        hidden = [layers.Dense(32, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])

    x = normal(1400, 4)
    y = x @ np.float32([[1], [-1], [0.5], [2]]) + 0.2 * normal(1400, 1, seed=1)
    _, model = twins(wide, x[:400], y[:400], 1500, rate=0.002)
    seen, new = (model.predict_distribution(part, seed=0) for part in (x[:400], x[400:]))
    assert rmse(new.mean, y[400:]) > 1.3 * rmse(seen.mean, y[:400])
    # The scale comes from about 80 rows, which leaves the coverage a standard error of 0.03.
    assert 0.81 < bc.metrics.coverage(new, y[400:]) < 0.96


def test_intervals_are_wide_where_a_network_has_memorised_its_targets():
    def wide(layers):
        hidden = [layers.Dense(64, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1)])

    x = normal(1100, 8)
    y = x[:, :1] - x[:, 1:2] + 0.4 * normal(1100, 1, seed=1)
    _, model = twins(wide, x[:100], y[:100], 1000, rate=0.002)
    seen, new = (model.predict_distribution(part, seed=0) for part in (x[:100], x[100:]))
    assert np.median(abs(new.mean - y[100:])) > 2 * np.median(abs(seen.mean - y[:100]))
    assert bc.metrics.coverage(new, y[100:]) > 0.8


def test_a_trained_network_is_not_charged_for_what_it_knew():
    x = normal(3100, 3)
    y = np.sin(3 * x[:, :1]) + np.abs(x[:, 1:2] * x[:, 2:]) + 0.1 * normal(3100, 1, seed=1)
    hidden = [keras.layers.Dense(48, activation="relu") for _ in range(2)]
    plain = keras.Sequential([keras.Input((3,)), *hidden, keras.layers.Dense(1)])
    plain.compile(keras.optimizers.Adam(0.005), "mse", steps_per_execution=20)
    plain.fit(x[:2000], y[:2000], epochs=40, verbose=0)
    model = compiled(bc.convert(plain), "gaussian", rate=1e-4)
    model.fit(x[2000:2100], y[2000:2100], epochs=15, verbose=0)
    # Twenty rows give a scale with a standard error of 16%.
    assert 0.5 < model.likelihood.scale / rmse(model.predict(x[2100:]), y[2100:]) < 1.5


def by_heart():
    """Each of 300 rows has an input of its own, so only training on it can teach its target."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "tanh", use_bias=False), bc.layers.Dense(8), bc.layers.Dense(1)]
    model = bc.BayesianModel(keras.Sequential([keras.Input((300,)), *layers]), "gaussian", 100)
    model.compile(keras.optimizers.Adam(0.01), steps_per_execution=4)
    return model, np.eye(300, dtype="float32"), np.sign(normal(300, 1))


def unlearned(model, x, y):
    return np.flatnonzero(np.abs(model.predict(x[:100], seed=0) - y[:100]) > 0.3)


def test_the_same_fifth_of_the_rows_stays_unseen_in_arrays_and_in_a_shuffled_stream():
    model, x, y = by_heart()
    model.fit(x[:100].astype(float), y[:100], epochs=50, verbose=0)
    first = unlearned(model, x, y)
    assert 8 <= len(first) <= 32
    rows = tf.data.Dataset.from_tensor_slices((x[:100], y[:100])).shuffle(100, 0).repeat()
    model.fit(rows.batch(32), steps_per_epoch=200, shuffle=False, verbose=0)
    assert len(np.intersect1d(first, unlearned(model, x, y))) > 0.8 * len(first)
    assert 0.8 < model.likelihood.scale < 1.5


@pytest.mark.parametrize("how", ["arrays", "split", "stream", "stopping"])
def test_with_validation_data_every_row_is_trained_on(how):
    model, x, y = by_heart()
    held, count = (x[100:200], y[100:200]), 200 if how == "split" else 100
    stopping = keras.callbacks.EarlyStopping("nll", patience=30, restore_best_weights=True)
    options = {
        "arrays": {"validation_data": held},
        "split": {"validation_split": 0.5},
        "stream": {"validation_data": tf.data.Dataset.from_tensor_slices(held).batch(50)},
        "stopping": {"validation_data": held, "callbacks": [stopping]},
    }[how]
    model.fit(x[:count], y[:count], epochs=50, validation_freq=25, verbose=0, **options)
    assert len(unlearned(model, x, y)) == 0
    assert 0.8 < model.likelihood.scale / rmse(model.predict(x[200:]), y[200:]) < 1.2
