import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_within_errors, normal

ESTIMATORS = ["reparameterization", "flipout", "local"]
SCALE = 0.3


def layer_of(name, estimator, **options):
    sizes = {"Dense": (3,), "DepthwiseConv1D": (2,)}.get(name, (3, 2))
    posterior = bc.posteriors.MeanField(SCALE)
    return getattr(bc.layers, name)(
        *sizes, posterior=posterior, bias_posterior=posterior, estimator=estimator, **options
    )


def repeat(function, count):
    loop = tf.function(lambda: tf.map_fn(lambda _: function(), tf.zeros(count)), autograph=False)
    return np.float64(loop())


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    "name", ["Dense", "Conv1D", "Conv1DTranspose", "DepthwiseConv1D", "SeparableConv1D"]
)
def test_mean_and_variance_match_the_closed_form(name, estimator):
    layer, x, count = layer_of(name, estimator), tf.constant(normal(2, 4, 2)), 3000
    layer.build(x.shape)
    means = bc.mean_weights(layer)
    variances = {key: tf.fill(value.shape, SCALE**2) for key, value in means.items()}
    mean, variance = layer.apply(x, means), layer.apply(x**2, variances)
    if name == "SeparableConv1D":
        # Var(p h) = Var(p) Var(h) + E(p)² Var(h) + Var(p) E(h)², for h the depthwise output.
        def depthwise(x, kernel):
            return tf.nn.depthwise_conv2d(x[:, None], kernel[None], [1] * 4, "VALID")[:, 0]

        h, spread = (
            depthwise(x, means["depthwise_kernel"]),
            depthwise(x**2, variances["depthwise_kernel"]),
        )
        variance += spread @ means["pointwise_kernel"] ** 2 + h**2 @ variances["pointwise_kernel"]
    samples = repeat(lambda: layer(x, training=True), count)
    assert_within_errors(samples.mean(0), mean, samples.std(0) / count**0.5)
    squares = (samples - np.asarray(mean)) ** 2
    assert_within_errors(squares.mean(0), variance, squares.std(0) / count**0.5)


def test_flipout_and_local_lower_the_gradient_variance():
    x, variances = tf.constant(normal(64, 5, 4)), {}
    for estimator in ESTIMATORS:
        layer = layer_of("Conv1D", estimator, kernel_initializer="ones")
        layer.build(x.shape)

        def gradient(layer=layer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(layer(x, training=True) ** 2)
            return tape.gradient(loss, layer.trainable_weights[0])

        variances[estimator] = repeat(gradient, 400).var(0).mean()
    # Each variance is known to about 7%, and the theory's ratio is of the order of the batch size.
    assert max(variances["flipout"], variances["local"]) < variances["reparameterization"] / 4


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_prediction_uses_one_function_for_all_examples(estimator):
    layer, x = layer_of("Conv1D", estimator), np.repeat(normal(1, 4, 2), 2, 0)
    first, second = layer(x), layer(x)
    np.testing.assert_allclose(first[0], first[1], atol=1e-6)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_local_has_finite_gradients_on_zeros(dtype):
    layer, x = layer_of("Conv2D", "local", dtype=dtype), tf.zeros([2, 4, 4, 2])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    assert all(np.isfinite(g).all() for g in tape.gradient(y, [x, *layer.trainable_weights]))
