"""Saliency is the gradient of what `predict_distribution` gives."""

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.helpers import assert_same, normal

WIDE = {"posterior": bc.posteriors.MeanField(0.3), "dtype": "float64"}


def draws_of(likelihood, pooled=True):
    layers = [
        keras.Input((5, 2), dtype="float64"),
        bc.layers.Conv1D(3, 3, activation="tanh", **WIDE),
    ]
    layers += [keras.layers.Flatten(dtype="float64")] * pooled + [bc.layers.Dense(3, **WIDE)]
    return bc.BayesianModel(keras.Sequential(layers), likelihood).draw(6, seed=0)


def differences(function, x, step=1e-3):
    def total(x):
        return function(x).reshape(len(x), -1).sum(1, float)

    moves = step * np.eye(x[0].size).reshape(-1, *x.shape[1:])
    slopes = [(total(x + move) - total(x - move)) / (2 * step) for move in moves]
    return np.transpose(slopes).reshape(x.shape)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", bc.likelihoods.Gaussian(1.0)])
def test_it_matches_finite_differences(likelihood, pooled):
    draws, x = draws_of(likelihood, pooled), np.float64(normal(3, 5, 2))
    predict = draws.predict_distribution
    top = np.max if likelihood == "categorical" else np.sum
    for options, function in [
        ({}, lambda x: top(predict(x).mean, -1)),
        ({"target": 1}, lambda x: predict(x).mean[..., 1]),
        ({"of": "epistemic"}, lambda x: predict(x).epistemic),
    ]:
        expected = differences(function, x)
        assert np.abs(expected).max() > 0.01
        assert_same(bc.saliency(draws, x, **options), expected, 1e-3)


@pytest.mark.slow
def test_it_finds_a_planted_patch_in_bytes():
    random, y = np.random.default_rng(0), np.array(["plain", "marked"] * 100)
    x = random.integers(150, size=(200, 12, 12, 1), dtype="uint8")
    x[1::2, 2:5, 7:10] += 100
    net = bc.models.mlp(x.shape[1:], 2, depth=1)
    draws = bc.fit(net, x, y, methods=[], members=3, seed=0, verbose=False)
    for of in ("mean", "epistemic"):
        found = np.abs(bc.saliency(draws, x[1::2], of)).mean(0)
        assert found[2:5, 7:10].mean() > 2 * np.median(found)
    values = bc.saliency(draws, x[:2], target="marked")
    assert values[:, 2:5, 7:10].sum((1, 2, 3)).min() > 0
    assert_same(
        bc.plots.saliency_map(values, x[:2], 1).images[1].get_array().data, abs(values[1, ..., 0])
    )


def test_several_inputs_and_outputs_and_tokens():
    inputs = {"t": keras.Input((2,), dtype="int32", name="t"), "v": keras.Input((2,), name="v")}
    words = keras.layers.Flatten()(keras.layers.Embedding(5, 1)(inputs["t"]))
    both = keras.layers.Concatenate()([inputs["v"], words])
    net = keras.Model(inputs, {"a": bc.layers.Dense(1)(both), "b": bc.layers.Dense(2)(words)})
    draws = bc.BayesianModel(net, {"a": bc.likelihoods.Gaussian(1.0), "b": "categorical"}).draw(4)
    x = {"t": np.array([[0, 4]]), "v": normal(1, 2)}
    kernel = next(w for w in draws.weights.values() if w.shape == (4, 4, 1))
    expected = {"t": np.zeros((1, 2)), "v": np.mean(kernel, 0)[:2].T}
    assert_same(bc.saliency(draws, x, output="a"), expected)
    for options, message in [
        ({}, "`output` must be one of"),
        ({"output": "b", "target": 2}, "`target` must be one of the 2"),
        ({"output": "a", "of": "doubt"}, "`of` must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            bc.saliency(draws, x, **options)
    tokens = bc.BayesianModel(keras.Model(inputs["t"], net.output["b"])).draw(2)
    with pytest.raises(ValueError, match="`x` must hold quantities"):
        bc.saliency(tokens, x["t"])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_pooling_of_volumes_counts_a_tie_once(data_format):
    pooling = keras.layers.MaxPooling3D((2, 3, 2), (2, 2, 1), "same", data_format)
    net = keras.Sequential([keras.Input((4, 5, 4, 3)), pooling, keras.layers.Flatten()])
    net.add(bc.layers.Dense(1, posterior="point"))
    draws = bc.Draws(net, bc.draw_weights(net, 1), bc.likelihoods.Gaussian(1.0))
    assert_same(draws(x := normal(2, 4, 5, 4, 3))[0], net(x))
    x[0] = 0
    difference = (draws(x + 0.5) - draws(x))[0, :, 0] / 0.5
    assert_same(bc.saliency(draws, x).sum((1, 2, 3, 4)), difference, 1e-4)
