"""Ways of calling a layer that could lose a draw: flags, traces, recomputation and nesting."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, assert_within_errors, compiled, normal

stock = keras.layers
X = normal(6, 4)


def pinned_dropout():
    inputs = keras.Input((4,))
    return keras.Model(inputs, stock.Dropout(0.5)(inputs, training=True))


def identity():
    return bc.layers.Dense(4, posterior="point", kernel_initializer="identity")


def test_nested_dropout_that_stays_on_has_a_mask_per_draw():
    net = keras.Sequential([keras.Input((4,)), pinned_dropout(), identity()])
    y = np.asarray(bc.sample_outputs(net, np.ones((2, 4), "float32"), 200, seed=0))
    assert set(np.unique(y)) == {0, 2}
    assert_within_errors(y.mean(0), 1, 200**-0.5)
    assert_same(bc.sample_outputs(net, np.ones((2, 4), "float32"), 200, seed=0), y)


@pytest.mark.parametrize(
    ("first", "count"),
    [
        (pinned_dropout, 32),
        (lambda: stock.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (4,)), 32),
        (lambda: stock.Dropout(0.5), 1),
        (lambda: stock.Lambda(lambda x: x + 1), 1),
    ],
)
def test_point_weights_get_32_draws_only_if_something_else_is_random(first, count):
    model = bc.BayesianModel(keras.Sequential([keras.Input((4,)), first(), identity()]))
    p = model.predict_distribution(X)
    assert len(model.draw()) == p.num_draws == count
    assert (p.epistemic.min() > 1e-3) == (count > 1)


@pytest.mark.parametrize("normalization", [stock.BatchNormalization, bc.layers.BatchNormalization])
def test_a_pinned_flag_does_not_reach_the_next_layer(normalization):
    inputs = keras.Input((4,))
    hidden = stock.Dropout(1e-9)(identity()(inputs), training=True)
    net = keras.Model(inputs, normalization(epsilon=0.0)(hidden))
    assert_same(bc.sample_outputs(net, X, 2), np.stack([X, X]))
    assert_same(bc.apply(net, X, bc.mean_weights(net)), X)
    assert_same(bc.BayesianModel(net, "gaussian").predict(X[:1]), X[:1])


def test_a_bayesian_model_as_a_layer_keeps_its_uncertainty():
    dense = bc.layers.Dense(2, posterior=bc.posteriors.MeanField(0.5), use_bias=False)
    inner = bc.BayesianModel(keras.Sequential([keras.Input((4,)), dense]), "gaussian")
    outer = keras.Sequential([keras.Input((4,)), inner, stock.Rescaling(3.0)])
    p = bc.BayesianModel(outer, "gaussian").predict_distribution(X, 2000, seed=0)
    variance = 9 * 0.25 * np.square(X).sum(1, keepdims=True)
    assert_within_errors(p.epistemic, variance, variance * np.sqrt(2 / 2000))


class Compiled(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.dense = layer

    @tf.function
    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("converted", [False, True])
def test_a_compiled_call_reads_the_weights_that_it_is_given(converted):
    net = Compiled(stock.Dense(2) if converted else bc.layers.Dense(2))
    net(X)
    net = bc.convert(net) if converted else net
    weights = bc.draw_weights(net, 3, seed=0)
    expected = X @ weights["dense/kernel"] + weights["dense/bias"][:, None]
    assert_same(bc.apply(net, X, weights), expected)
    assert_same(bc.sample_outputs(net, X, 3, seed=0), expected)
    assert not np.any(bc.apply(net, X, {key: 0 * w for key, w in weights.items()}))


def test_a_compiled_function_beside_the_layers_is_refused():
    dense = bc.layers.Dense(2)
    function = tf.function(lambda x: dense(x))

    class Outside(keras.Model):
        def call(self, x):
            return function(x)

    net = Outside()
    net.dense = dense
    net(X)
    with pytest.raises(ValueError, match="inside a `tf.function`"):
        bc.apply(net, X, bc.draw_weights(net, 3))


class Around(keras.Model):
    """`how(dense, x)` on the outputs of a first layer."""

    def __init__(self, how, layers=bc.layers):
        super().__init__()
        self.first, self.dense, self.how = layers.Dense(4), layers.Dense(2), how
        self.first.build((None, 4))
        self.dense.build((None, 4))
        self(X)

    def call(self, x):
        return self.how(self.dense, self.first(x))

    def compute_output_shape(self, shape):
        return (None, 2)


def recomputed(dense, x):
    used, _ = keras.remat(lambda x: (2 * (y := dense(x)), y))(x)
    return used


def test_remat_around_a_random_layer_is_refused_in_training_only():
    net, y = Around(recomputed), normal(6, 2)
    assert_same(bc.sample_outputs(net, X, 3, seed=0).shape.as_list(), [3, 6, 2])
    converted = bc.convert(Around(recomputed, stock), include="all")
    for train in (
        lambda: compiled(net, "gaussian").fit(X, y, verbose=0),
        lambda: bc.apply(net, X, bc.draw_weights(net, 3)),
        lambda: converted(X, training=True),
        lambda: bc.fit(
            Around(recomputed, stock), normal(20, 4), normal(20, 2), likelihood="gaussian"
        ),
    ):
        with pytest.raises(ValueError, match="inside `keras.remat`"):
            train()


def test_a_custom_gradient_between_random_layers_is_kept():
    def gradient(factor):
        scaled = tf.custom_gradient(lambda x: (tf.identity(x), lambda up: factor * up))
        keras.utils.set_random_seed(0)
        net = Around(lambda dense, x: dense(scaled(x)))
        with tf.GradientTape() as tape:
            y = bc.apply(net, X, bc.draw_weights(net, 3, seed=0))
        return tape.gradient(y, net.first.trainable_weights[0])

    assert_same(gradient(3.0), 3 * gradient(1.0))


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("mode", ["full", "activations"])
def test_a_network_built_under_a_remat_scope_trains_as_without(mode, converted):
    def trained(mode):
        keras.utils.set_random_seed(0)
        with keras.RematScope(mode):
            if converted:
                layers = [stock.Dense(3, "tanh"), stock.LayerNormalization(), stock.Dense(2)]
                net = bc.convert(keras.Sequential([keras.Input((4,)), *layers]), include="all")
            else:
                inner = keras.Sequential([bc.layers.Dense(3, "tanh")])
                net = keras.Sequential([keras.Input((4,)), inner, bc.layers.Dense(2)])
        compiled(net, "gaussian").fit(X, normal(6, 2), epochs=3, shuffle=False, verbose=0)
        return bc.mean_weights(net)

    assert_same(trained(mode), trained(None))
