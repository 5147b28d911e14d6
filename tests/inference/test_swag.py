"""SWAG."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.conversion.test_conversion import plain
from tests.helpers import (
    LinearGaussian,
    assert_gaussian,
    assert_same,
    assert_within_errors,
    images,
)


def test_swag_has_the_moments_of_its_iterates():
    problem, iterates = LinearGaussian(), []
    model = keras.Sequential([keras.Input((6, 1)), keras.layers.Conv1D(1, 3, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    swag = bc.inference.SWAG(start_epoch=2, rank=4)
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: iterates.append(model.get_weights()[0].ravel())
    )
    with pytest.raises(ValueError, match="at least 2 iterates"):
        swag.draw()
    model.fit(problem.x, problem.y, batch_size=2, epochs=10, callbacks=[swag, record], verbose=0)
    kept = np.float64(iterates[2:])
    recent = kept[-4:] - kept.mean(0)
    covariance = (np.diag(kept.var(0)) + recent.T @ recent / 3) / 2
    assert_gaussian(
        problem.samples(swag.draw(20_000, 0, likelihood=bc.likelihoods.Gaussian(1.0))),
        kept.mean(0),
        covariance,
    )


def steps_drawn(swag, together=1, **options):
    """Draws of a bias that counts the steps of training, of which an epoch has 20."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: -y, steps_per_execution=together)
    model.fit(np.zeros((20, 1)), np.ones(20), 1, callbacks=[swag], verbose=0, **options)
    return swag.draw(100_000, 0, likelihood=bc.likelihoods.Gaussian(1.0)).weights["0/bias"]


def assert_centred_on(drawn, steps):
    """One iterate more or less at either end would move the mean by over six standard errors."""
    assert_within_errors(np.mean(drawn), np.mean(steps), np.std(drawn) / len(drawn) ** 0.5)


@pytest.mark.parametrize("every", [8, 1])
def test_swag_counts_the_steps_inside_an_execution(every):
    drawn = steps_drawn(bc.inference.SWAG(every=every, rank=80), together=8, epochs=4)
    assert_centred_on(drawn, range(every, 81, every))


def test_swag_warns_of_iterates_lost_before_a_resumed_run():
    with pytest.warns(UserWarning, match="no iterates from before epoch 7"):
        steps_drawn(bc.inference.SWAG(2), initial_epoch=7, epochs=10)
    assert_centred_on(steps_drawn(bc.inference.SWAG(7), initial_epoch=7, epochs=10), [20, 40, 60])


def test_each_swag_draw_has_its_own_batch_statistics():
    model, (x, y) = plain("softmax"), images()
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    swag = bc.inference.SWAG(every=2)
    model.fit(x, y, batch_size=4, epochs=2, callbacks=[swag], verbose=0)
    draws = swag.draw(3, 0, x=x, likelihood="categorical", batch_size=10)
    w = draws.weights
    features = bc.ops.convolution_batch(x[..., None, :], w["0/kernel"], 2) + w["0/bias"]
    assert_same(
        [w["1/moving_mean"], w["1/moving_variance"]], list(tf.nn.moments(features, [0, 1, 2])), 1e-4
    )
    assert bc.metrics.accuracy(draws.predict_distribution(x), y) > 0.6
    with pytest.raises(ValueError, match="x=None"):
        swag.draw(likelihood="categorical")


def test_swag_measures_a_shared_normalisation_on_all_its_calls():
    inputs, norm = keras.Input((3,)), keras.layers.BatchNormalization()
    model = keras.Model(inputs, keras.layers.Dense(2)(norm(inputs) + norm(inputs + 2)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, swag = 5 + np.random.default_rng(0).normal(size=(20, 3)), bc.inference.SWAG(every=1)
    model.fit(x, np.arange(20) % 2, batch_size=5, callbacks=[swag], verbose=0)
    weights = swag.draw(2, 0, x=x, likelihood="categorical", batch_size=20).weights
    (means,) = (value for key, value in weights.items() if key.endswith("moving_mean"))
    np.testing.assert_allclose(means, np.tile(x.mean(0) + 1, (2, 1)), atol=0.01)
