"""Laplace and SWAG."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special

import bayesconv as bc
from tests.conversion.test_conversion import plain
from tests.helpers import (
    LinearGaussian,
    assert_gaussian,
    assert_same,
    assert_within_errors,
    images,
    normal,
)


@pytest.mark.parametrize("curvature", ["full", "kronecker"])
def test_laplace_is_exact_on_a_linear_gaussian_convolution(curvature):
    problem = LinearGaussian()
    options = {"curvature": curvature, "prior_precision": 1, "draws": 20_000, "seed": 0}
    draws = bc.inference.laplace(problem.at_mode(), problem.x, batch_size=5, **options)
    assert_gaussian(problem.samples(draws), problem.mean, problem.covariance)


def test_the_prior_precision_maximises_the_marginal_likelihood():
    problem = LinearGaussian()

    def evidence(precision):
        logdet = np.linalg.slogdet(problem.precision + (precision - 1) * np.eye(3))[1]
        return 3 * np.log(precision) - precision * np.sum(problem.mean**2) - logdet

    best = optimize.minimize_scalar(lambda v: -evidence(v), bounds=(0.01, 100)).x
    found = bc.inference.laplace(problem.at_mode(), problem.x, curvature="full").diagnostics
    assert_same(found["prior_precision"], best, 1e-3)


def jacobian(model, x):
    """`[n * positions, classes, weights]`, and the probabilities."""
    with tf.GradientTape(persistent=True) as tape:
        logits = tf.reshape(model(x), [-1, 3])
    variables = [v.value for v in model.trainable_weights]
    parts = tape.jacobian(logits, variables)
    return np.concatenate([np.reshape(j, (*logits.shape, -1)) for j in parts], -1), special.softmax(
        logits, -1
    )


def gauss_newton(model, x):
    j, p = jacobian(model, x)
    return np.einsum("nki,nkl,nlj->ij", j, p[:, None] * np.eye(3) - p[:, :, None] * p[:, None], j)


def flat(draws):
    return np.concatenate([np.reshape(w, (len(draws), -1)) for w in draws.weights.values()], 1)


@pytest.mark.parametrize(
    "last", [lambda: keras.layers.Dense(3), lambda: keras.layers.Conv1DTranspose(3, 2, strides=2)]
)
def test_full_laplace_of_a_classifier(last):
    model, x = keras.Sequential([keras.Input((3, 2)), last()]), normal(10, 3, 2)
    options = {"curvature": "full", "prior_precision": 2, "draws": 20_000, "seed": 0}
    samples = flat(bc.inference.laplace(model, x, likelihood="categorical", **options))
    mean = np.concatenate([w.ravel() for w in model.get_weights()])
    assert_gaussian(samples, mean, np.linalg.inv(gauss_newton(model, x) + 2 * np.eye(len(mean))))


def test_diagonal_laplace_has_the_gauss_newton_diagonal_and_is_linearised(tmp_path):
    layers = [
        keras.layers.Conv1D(2, 2, activation="tanh"),
        keras.layers.MaxPooling1D(),
        keras.layers.Flatten(),
    ]
    model, x = (
        keras.Sequential([keras.Input((5, 1)), *layers, keras.layers.Dense(3)]),
        normal(8, 5, 1),
    )
    options = {"curvature": "diagonal", "prior_precision": 1, "draws": 4000, "seed": 0}
    many = np.tile(x, (500, 1, 1))
    draws = bc.inference.laplace(model, many, likelihood="categorical", dataset_size=80, **options)
    variance = 1 / (10 * np.diag(gauss_newton(model, x)) + 1)
    # One error of sqrt(2 / 4000) comes from the draws, and at most one more from the probes.
    assert_within_errors(flat(draws).var(0) / variance, 1, 2 / 4000**0.5 + 1 / 500**0.5 / 4.5)
    shifts = flat(draws) - np.concatenate([w.ravel() for w in model.get_weights()])
    expected = model(x) + np.einsum("nki,si->snk", jacobian(model, x)[0], shifts)
    draws.save(tmp_path / "draws.h5")
    loaded = bc.Draws.load(tmp_path / "draws.h5")
    assert_same(loaded.predict_distribution(x, keep_draws=True).draws, expected, 1e-4)
    assert loaded.diagnostics == {"prior_precision": 1}


def test_laplace_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match="'c' last"):
        bc.inference.laplace(plain("relu"), images()[0], likelihood="gaussian")
    with pytest.raises(ValueError, match="likelihood=None"):
        bc.inference.laplace(plain(), images()[0])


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
        problem.samples(swag.draw(20_000, 0, likelihood="gaussian")), kept.mean(0), covariance
    )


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
