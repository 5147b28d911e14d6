import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import bayesconv as bc
from bayesconv.inference.propagation import corrections, readouts
from bayesconv.predictors.moments import rules
from bayesconv.weights.spec import Moments
from tests.engine.test_functions import Subclassed
from tests.helpers import assert_same, cnn, images, normal, served, unet

B, L = bc.layers, keras.layers
WIDE = {"posterior": bc.posteriors.MeanField(0.05)}


def pooled():
    """Its positions share their noise, so the bare rules find little of it."""
    layers = [B.Conv1D(8, 3, activation="relu", **WIDE), L.MaxPooling1D(), B.Conv1D(8, 3, **WIDE)]
    head = [L.BatchNormalization(), L.ReLU(), L.GlobalAveragePooling1D(), L.Dense(3)]
    return keras.Sequential([keras.Input((64, 2)), *layers, *head])


def varied(net, n=128):
    """Examples of unlike size, so that some are more uncertain than others."""
    shape = net.inputs[0].shape[1:]
    return (normal(n, *shape) + 1) * np.float32(np.geomspace(0.3, 3, n)).reshape(
        -1, *[1] * len(shape)
    )


def converted():
    layers = [L.Rescaling(0.5), L.Conv1D(4, 3, activation="tanh"), L.Flatten(), L.Dense(3)]
    return bc.convert(keras.Sequential([keras.Input((8, 2)), *layers]), include="all", **WIDE)


def first_channels():
    options = WIDE | {"data_format": "channels_first"}
    layers = [B.Conv1D(4, 3, activation="relu", **options), B.Conv1D(3, 1, **options)]
    return keras.Sequential([keras.Input((2, 8)), *layers])


NETWORKS = {
    "pooled": (pooled, "categorical"),
    "unet": (lambda: unet(B, (8, 8, 1), **WIDE), "categorical"),
    "converted": (converted, "gaussian"),
    "channels first": (first_channels, bc.likelihoods.Categorical(axis=1)),
    **{
        name: (lambda: cnn(2, **WIDE), name)
        for name in ("bernoulli", "heteroscedastic", "student_t", "poisson")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_it_agrees_with_many_draws(name):
    make, likelihood = NETWORKS[name]
    model = bc.BayesianModel(make(), likelihood)
    # Rates on the whole inputs are the next test's.
    x = varied(model.network) / (4 if name == "poisson" else 1)
    fast = bc.inference.moments(model, x[::2], seed=0)
    p, truth = fast.predict_distribution(x[1::2]), model.predict_distribution(x[1::2], 1024, seed=1)
    # 32 draws would err by this much.
    assert np.mean((p.mean - truth.mean) ** 2) < truth.epistemic_variance.mean() / 32
    assert stats.spearmanr(p.epistemic.ravel(), truth.epistemic.ravel()).statistic > 0.9
    assert 0.7 < p.epistemic.mean() / truth.epistemic.mean() < 1.3
    assert 0.6 < fast.diagnostics["epistemic_ratio"] < 1.6


def test_rates_that_span_many_orders_of_magnitude_agree_too():
    """One rate of e^19 holds 99.9% of the summed variance, and 1,024 draws do not settle it.

    The sum varies fourfold with the seed, so the median ratio stands for the ratio of the sums.
    """
    model = bc.BayesianModel(cnn(2, **WIDE), "poisson")
    x = varied(model.network)
    with pytest.warns(UserWarning, match="agree badly"):
        p = bc.inference.moments(model, x[::2], seed=0).predict_distribution(x[1::2])
    truth = model.predict_distribution(x[1::2], 1024, seed=1)
    assert np.mean((p.mean - truth.mean) ** 2) < truth.epistemic_variance.mean() / 32
    assert stats.spearmanr(p.epistemic.ravel(), truth.epistemic.ravel()).statistic > 0.9
    assert 0.7 < np.median(p.epistemic / truth.epistemic) < 1.3


@pytest.mark.parametrize("slope", [0, 1])
def test_a_variance_that_grows_with_the_mean_is_found_and_none_is_made_up(slope):
    mean, noise = normal(16, 50, 2), normal(2, 8, 16, 50, 2, seed=1)
    pairs = mean + noise * np.sqrt(1 + slope * np.maximum(mean, 0))
    sample = readouts.OutputRows(pairs, Moments(mean, np.ones_like(mean)), None)
    made = readouts.fit(bc.likelihoods.Gaussian(1.0), tf.TensorSpec([None, 2]), sample, 0)
    found = np.var(made(Moments(tf.constant([[-2.0, 2.0]]), tf.ones([1, 2])), -1), 0)
    # 6,400 squares for each channel give a fitted end a standard error of about 6%.
    np.testing.assert_allclose(found, [[1, 1 + 2 * slope]], 0.2 if slope else 1e-5)


def test_without_its_corrections_it_warns(monkeypatch):
    monkeypatch.setattr(corrections, "_shrunk", lambda errors: np.zeros(errors.shape[1]))
    monkeypatch.setattr(readouts, "_is_clearly_positive", lambda *_: False)
    with pytest.warns(UserWarning, match="agree badly"):
        fast = bc.inference.moments(net := pooled(), varied(net), 0, likelihood="categorical")
    assert fast.diagnostics["epistemic_ratio"] < 0.5


def test_a_linear_model_is_exact_for_each_of_several_outputs():
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    layer = B.Dense(2, use_bias=False, posterior=bc.posteriors.MeanField(0.5), name="z")
    net = keras.Model({"b": b, "a": a}, [layer(a), L.Dense(2, name="k")(b)])
    model = bc.BayesianModel(net, {"k": "categorical", "z": bc.likelihoods.Gaussian(2.0)})
    x = {"a": normal(40, 3), "b": normal(40, 2)}
    p = bc.inference.moments(
        model, tf.data.Dataset.from_tensor_slices(x).batch(7), 0
    ).predict_distribution(x)
    mean, variance = (
        x["a"] @ layer.kernel_posterior.mean(),
        4 + 0.25 * (x["a"] ** 2).sum(1, keepdims=True),
    )
    assert_same([p["z"].mean, p["z"].variance], [mean, variance.repeat(2, 1)])
    assert_same(p["z"].interval(0.9)[1], stats.norm.ppf(0.95, mean, variance**0.5), 0.01)
    assert_same([p["k"].mean, p["k"].epistemic], [tf.nn.softmax(net(x)[1]), np.zeros(40)])


@pytest.fixture(scope="module")
def fitted():
    keras.utils.set_random_seed(0)
    layers = [L.Conv2D(2, 1), L.BatchNormalization(), cnn(**WIDE)]
    model = bc.BayesianModel(keras.Sequential([keras.Input((6, 6, 2)), *layers]))
    return model, bc.inference.moments(model, images()[0], seed=0)


def test_the_answer_is_always_the_same(fitted, tmp_path):
    (model, fast), x = fitted, images()[0]

    def answer(predictor, **options):
        p = predictor.predict_distribution(x, **options)
        return [p.mean, p.epistemic]

    expected = answer(fast)
    model.set_weights([w + 1 for w in model.get_weights()])
    fast.save(tmp_path / "fast.h5")
    loaded = bc.inference.MomentPredictor.load(tmp_path / "fast.h5")
    assert loaded.diagnostics == fast.diagnostics
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(answer, [fast] * 4 + [loaded, pickle.loads(pickle.dumps(fast))]))
    assert_same([*found, answer(fast, batch_size=5)], [expected] * 7)


def test_what_needs_whole_draws_is_refused(fitted):
    fast, (x, y) = fitted[1], images()
    for call in (lambda: fast.map(np.sum, x), lambda: fast.rollout(x, 2)):
        with pytest.raises(ValueError, match="needs whole draws"):
            call()
    with pytest.raises(ValueError, match="`joint` must be False"):
        fast.predict_distribution(x, keep_draws=True).log_prob(y, joint=True)


class Tripled(L.Layer):
    def call(self, x):
        return 3 * x


def test_an_operation_is_refused_by_name_until_it_has_a_rule(monkeypatch):
    monkeypatch.setattr(rules, "_RULES", dict(rules._RULES))
    net, x = (
        keras.Sequential([keras.Input((2,)), Tripled(), B.Dense(2), Tripled(name="late")]),
        normal(16, 2),
    )
    with pytest.raises(ValueError, match="register_moments.*the Tripled 'late'"):
        bc.inference.moments(net, x, likelihood="gaussian")
    bc.inference.register_moments(Tripled, lambda layer, mean, variance: (3 * mean, 9 * variance))
    p = bc.inference.moments(net, x, 0, likelihood="gaussian").predict_distribution(x)
    expected = 9 * (1e-4 * (9 * x**2).sum(1, keepdims=True) + 1e-6)
    assert_same(p.epistemic / expected, np.ones((16, 2)), 0.05)


def after(*layers, **options):
    return keras.Sequential([keras.Input((6, 6, 2)), *layers, L.Flatten(), B.Dense(3, **options)])


def always_dropping():
    x = keras.Input((6, 6, 2))
    return keras.Model(x, cnn()(L.Dropout(0.5, name="on")(x, training=True)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: after(members=2), "`members` must be None"),
        (lambda: after(posterior="low_rank"), "must be mean-field"),
        (lambda: after(B.Dense(2), L.LayerNormalization(name="n")), "LayerNormalization 'n'"),
        (lambda: after(B.Dense(2, "softmax")), "the activation 'softmax'"),
        (lambda: after(L.TimeDistributed(B.Dense(2), name="t")), "'t', with random weights"),
        (lambda: keras.Sequential([keras.Input((6, 6, 2)), L.Masking(), B.Dense(3)]), "no mask"),
        (always_dropping, "'on' with `training=True`"),
        (Subclassed, "a subclassed"),
    ],
)
def test_what_it_cannot_serve_is_refused(make, words):
    (net := make())(x := images()[0])
    with pytest.raises(ValueError, match=words):
        bc.inference.moments(net, x, likelihood="categorical")


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_it_is_calibrated_like_many_draws_and_stays_so(likelihood, tmp_path):
    net = keras.Sequential([keras.Input((4,)), B.Dense(2, **WIDE)])
    model, x, rng = bc.BayesianModel(net, likelihood), normal(3000, 4), np.random.default_rng(1)
    means = np.asarray(bc.to_keras(net)(x))
    # The truth is a temperature of 3, or noise of 3.
    y = means + 3 * rng.normal(size=means.shape)
    y = y if likelihood == "gaussian" else (means + 3 * rng.gumbel(size=means.shape)).argmax(-1)
    before = bc.inference.moments(model, x, seed=0)
    fast, draws = before.calibrate(x, y), model.draw(64, seed=0).calibrate(x, y)
    nll = fast.evaluate(x, y)["nll"]
    assert nll < before.evaluate(x, y)["nll"] - 0.02
    assert_same(nll, draws.evaluate(x, y)["nll"], 2e-3)
    fast.export(tmp_path / "served")
    total = fast.predict_distribution(x).total
    assert_same(served(tmp_path / "served", x)["total"], total, 1e-4)
    assert_same(pickle.loads(pickle.dumps(fast)).predict_distribution(x).total, total)
    with pytest.raises(ValueError, match="not its draws"):
        bc.inference.moments(draws, x)
