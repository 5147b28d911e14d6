"""Layers that two inputs share, layers that are frozen, and dropout of the user's own."""

import warnings

import keras
import numpy as np
import pytest

import bayesconv as bc
from bayesconv import inference
from tests.helpers import assert_same, images, normal

L = keras.layers


def difference(layer, *after):
    inputs = [keras.Input((3,)), keras.Input((3,))]
    return keras.Model(
        inputs, keras.Sequential([L.Identity(), *after])(L.Subtract()(list(map(layer, inputs))))
    )


@pytest.mark.parametrize("subset", ["last", "all"])
def test_laplace_sees_the_gradients_of_a_shared_layer_cancel(subset):
    first, model = normal(200, 3), difference(L.Dense(1, use_bias=False))
    x = [first, first + 0.1 * normal(200, 3, seed=1)]
    options = {"subset": subset, "curvature": "kronecker", "prior_precision": 1.0, "draws": 2000}
    draws = inference.laplace(model, x, likelihood=bc.likelihoods.Gaussian(0.3), seed=0, **options)
    exact = np.linalg.inv((x[0] - x[1]).T @ (x[0] - x[1]) / 0.09 + np.eye(3))
    (kernels,) = draws.weights.values()
    assert_same(np.var(kernels, 0)[:, 0] / np.diag(exact), np.ones(3), 0.1)


def test_moments_see_the_noise_of_a_shared_layer_cancel():
    shared = bc.layers.Dense(4, posterior=bc.posteriors.MeanField(0.3))
    net = difference(shared, bc.layers.Dense(1))
    model, x = bc.BayesianModel(net, bc.likelihoods.Gaussian(1.0)), [normal(64, 3)] * 2
    with warnings.catch_warnings(action="ignore"):
        fast = inference.moments(model, x, seed=0).predict_distribution(x).epistemic.mean()
    assert 0.5 < fast / model.predict_distribution(x, 256, seed=0).epistemic.mean() < 2


@pytest.mark.parametrize("together", [10, 7])
def test_swag_sees_every_step_of_an_execution(together):
    def drawn(steps_per_execution):
        keras.utils.set_random_seed(0)
        model, swag = keras.Sequential([keras.Input((3,)), L.Dense(1)]), inference.SWAG(every=1)
        model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=steps_per_execution)
        model.fit(normal(80, 3), normal(80, 1, seed=1), 4, 2, 0, [swag], shuffle=False)
        return swag.draw(4, 0, likelihood=bc.likelihoods.Gaussian(1.0)).weights

    assert_same(drawn(together), drawn(1))


@pytest.mark.parametrize("method", ["swag", "sghmc"])
def test_a_frozen_trunk_is_stored_once_and_stays_exact(method):
    trunk = keras.Sequential([L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), L.Flatten()])
    model, (x, y) = keras.Sequential([keras.Input((6, 6, 2)), trunk, L.Dense(3)]), images()
    trunk.trainable = False
    if method == "swag":
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(x, y, epochs=3, callbacks=[swag := inference.SWAG()], verbose=0)
        draws = swag.draw(4, likelihood="categorical")
    else:
        draws = inference.sghmc(
            model, x, y, likelihood="categorical", draws=4, chains=2, epochs=200
        )
        assert draws.evaluate(x, y)["accuracy"] == 1
    weights = draws.weights
    assert set(weights) == {"1/kernel", "1/bias"}
    assert_same(draws(x), trunk(x) @ weights["1/kernel"] + weights["1/bias"][:, None], 1e-4)


class Branch(L.Layer):
    """Stochastic depth around a normalisation, which has to stay at inference."""

    def __init__(self):
        super().__init__()
        self.norm, self.seeds = L.BatchNormalization(epsilon=1e-9), keras.random.SeedGenerator()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x, training=False):
        kept = keras.ops.round(keras.random.uniform([], seed=self.seeds)) * 2 if training else 1
        return x + kept * self.norm(x, training=training)


class Jitter(L.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(keras.ops.shape(x), seed=0) if training else x


@pytest.mark.parametrize("others", [[], [L.Dropout(1e-9)]])
def test_dropout_samples_a_users_stochastic_depth_and_not_their_augmentation(others):
    first = L.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), Jitter(), first, Branch(), *others])
    outputs = inference.dropout(model, bc.likelihoods.Gaussian(1.0), 64, seed=0)(np.ones((2, 1)))
    assert np.unique(np.round(outputs, 3)).tolist() == [1, 3]


def test_dropout_samples_the_drop_path_of_convnext():
    from keras.src.applications.convnext import StochasticDepth

    model = keras.Sequential(
        [keras.Input((1,)), L.Dense(1, kernel_initializer="ones"), StochasticDepth(0.5)]
    )
    outputs = inference.dropout(model, bc.likelihoods.Gaussian(1.0), 64, seed=0)(np.ones((2, 1)))
    assert np.unique(outputs).tolist() == [0, 2]
