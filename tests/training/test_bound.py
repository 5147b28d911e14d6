"""The default posterior's scales stay under a bound that follows the data."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests import architectures
from tests.helpers import assert_same, compiled, normal

# No input reaches the weights, so nothing but the bound keeps their scales from the prior's.
X, Y = np.zeros((8, 16), "float32"), np.zeros((8, 1), "float32")


def dense(**options):
    return keras.Sequential(
        [keras.Input((16,)), bc.layers.Dense(1, **{"kernel_initializer": "zeros"} | options)]
    )


def bound(examples, fan_in=16):
    return (0.6 + examples / 10_000) / np.sqrt(fan_in)


def scales(net):
    return np.ravel(net.layers[0].kernel_posterior.stddev())


def train(model, steps=120):
    model.fit(X, Y, batch_size=1, epochs=steps // 8, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"members": 2, "estimator": "local"}])
def test_the_bound_loosens_with_the_data(options):
    model = compiled(dense(**options), "gaussian", rate=0.05)
    train(model)
    assert np.allclose(scales(model.network), bound(8))
    model.dataset_size = 10_000
    model.compile(keras.optimizers.Adam(0.05))
    train(model)
    assert np.allclose(scales(model.network), bound(10_000))


@pytest.mark.parametrize(("examples", "share"), [(8, 0.8), (400, 0.4)])
def test_on_little_data_it_follows_each_members_weights(examples, share):
    net, optimizer = dense(members=2), keras.optimizers.SGD(1.0)
    bc.set_dataset_size(net, examples)
    variables = net.layers[0].random_weights["kernel"].variables
    variables["mean"].assign(np.stack([np.full((16, 1), 2.0), np.full((16, 1), -0.01)]))
    optimizer.apply([tf.fill([2, 16, 1], -100.0)], [variables["raw_scale"]])
    assert_same(scales(net), np.repeat([2 * share, bound(examples)], 16))


@pytest.mark.slow
def test_one_argument_removes_it():
    model = compiled(dense(posterior="mean_field"), bc.likelihoods.Gaussian(1.0), rate=0.05)
    train(model, 320)
    assert np.allclose(scales(model.network), 1, atol=0.05)


@pytest.mark.slow
def test_it_holds_under_plain_keras_and_after_loading(tmp_path):
    bc.set_dataset_size(net := dense(), 2000)
    net.save(tmp_path / "net.keras")
    for each in (net, keras.saving.load_model(tmp_path / "net.keras")):
        each.compile(keras.optimizers.Adam(0.05), "mse")
        train(each)
        assert np.allclose(scales(each), bound(2000))


def test_a_loop_that_gives_no_size_gets_the_tightest_bound():
    net, optimizer = dense(), keras.optimizers.SGD(100.0)
    with tf.GradientTape() as tape:
        kl = bc.kl_divergence(net)
    optimizer.apply(tape.gradient(kl, net.trainable_weights), net.trainable_weights)
    assert np.allclose(scales(net), bound(0))


def test_wider_weights_load_and_predict_as_they_were_saved(tmp_path):
    wide, net, x = dense(posterior=bc.posteriors.MeanField(0.9)), dense(), normal(4, 16)
    wide.save_weights(tmp_path / "wide.weights.h5")
    net.load_weights(tmp_path / "wide.weights.h5")
    bc.set_dataset_size(net, 8)
    assert_same(bc.sample_outputs(net, x, 3, seed=0), bc.sample_outputs(wide, x, 3, seed=0))


@pytest.mark.slow
def test_converted_and_pruned_networks_are_bounded_too():
    model = compiled(bc.convert(architectures.text(), include="all"), rate=0.3)
    model.fit(*architectures.data(architectures.text, 8), batch_size=1, epochs=6, verbose=0)
    spreads = {key: np.std(w, 0).max() for key, w in bc.draw_weights(model, 2000, 0).items()}
    assert_same(spreads["0/embeddings"] / bound(8, 100), 1.0, 0.05)
    size = np.sqrt(np.mean(bc.mean_weights(model)["1/cell/kernel"] ** 2))
    assert_same(spreads["1/cell/kernel"] / max(bound(8, 4), 0.8 * size), 1.0, 0.05)
    pruned = compiled(
        bc.prune(dense(kernel_initializer="random_normal"), 0.5), "gaussian", rate=0.05
    )
    train(pruned)
    assert_same(scales(pruned.network).max(), bound(8))


@pytest.mark.parametrize(
    ("posterior", "step", "share"),
    [(None, 0, 0), (None, 500, 0.25), (None, 1900, 1), ("mean_field", 0, 1)],
)
def test_the_prior_pulls_at_bounded_means_gradually_and_the_loss_is_whole(posterior, step, share):
    net = dense(posterior=posterior, use_bias=False, kernel_initializer="ones")
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(1.0), dataset_size=8)
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    model.optimizer.iterations.assign(step)
    before, kl = bc.mean_weights(net)["0/kernel"], bc.kl_divergence(net)
    assert_same(
        model.train_on_batch(X, Y, return_dict=True)["loss"], np.log(2 * np.pi) / 2 + kl / 8
    )
    assert_same(bc.mean_weights(net)["0/kernel"], before * (1 - share / 8))


def test_the_summary_shows_the_layers_and_the_bound():
    model, lines = compiled(dense(name="only"), "gaussian", rate=0.05), []
    train(model)
    model.summary(print_fn=lines.append)
    rows = [row.split() for row in "\n".join(lines).splitlines()]
    assert ["only", "0/kernel", "16", "MeanField", "Normal", f"{bound(8):.3g}", "100%"] in rows
    assert "only (Dense)" in lines[0]


def test_the_gains_are_saved(tmp_path):
    net = dense(posterior=bc.posteriors.MeanField(0.1, gain=2.0))
    model = compiled(net, bc.likelihoods.Gaussian(gain=3.0), rate=0.05)
    train(model, 8)
    raw = net.layers[0].variables_by_name()["kernel_raw_scale"]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(scales(loaded.network), np.exp(2 * np.ravel(raw)))
    assert_same(loaded.likelihood.scale, np.exp(3 * model.likelihood.log_scale.numpy()))
    assert bc.posteriors.MeanField().get_config()["gain"] == 1.3
    assert bc.likelihoods.StudentT().get_config()["gain"] == 5
