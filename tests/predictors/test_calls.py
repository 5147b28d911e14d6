"""A predictor's call gives what its predictions summarise, and all outputs have gradients."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, images, normal

L, WIDE = keras.layers, {"posterior": bc.posteriors.MeanField(0.2)}
X, Y = images(40)


class Broadened(bc.likelihoods.Likelihood):
    """A user's own, whose calibration no output can hold."""

    def parameters(self, outputs):
        return tf.stack([outputs, tf.ones_like(outputs)], -1)

    def distribution(self, params):
        import tensorflow_probability as tfp

        return tfp.distributions.Laplace(params[..., 0], params[..., 1])

    def broaden(self, params, factor):
        return params * [1.0, factor]


def stock(*layers):
    start = [L.Conv2D(3, 3, activation="tanh"), L.Flatten()]
    return keras.Sequential([keras.Input((6, 6, 2)), *start, *layers, L.Dense(3)])


def calibrated(likelihood, outputs, y, **options):
    return bc.BayesianModel(cnn(outputs, **WIDE), likelihood).draw(6, 0, **options).calibrate(X, y)


OPTIONS = {"likelihood": "categorical", "seed": 0}
PREDICTORS = {
    "classes, in chunks": lambda: calibrated("categorical", 3, Y, memory_budget=20_000),
    "gaussian": lambda: calibrated("gaussian", 1, 3 * normal(40, 1)),
    "heteroscedastic": lambda: calibrated("heteroscedastic", 2, 3 * normal(40, 1)),
    "own likelihood": lambda: calibrated(Broadened(), 1, 3 * normal(40, 1)),
    "linearised": lambda: bc.inference.laplace(
        stock(), X, subset="all", prior_precision=1, draws=6, **OPTIONS
    ),
    "dropout": lambda: bc.inference.dropout(
        stock(L.Dropout(0.3), L.Dense(4, "silu")), draws=6, **OPTIONS
    ),
    "moments": lambda: bc.inference.moments(
        cnn(posterior=bc.posteriors.MeanField(0.05)), X, **OPTIONS
    ),
}


def assert_differentiates(function, x=X[:3]):
    """Against a central difference along one direction."""
    with tf.GradientTape() as tape:
        tape.watch(inputs := tf.constant(x))
        total = tf.reduce_sum(tf.sin(function(inputs)))
    step = 1e-3 * normal(*x.shape, seed=5)
    after, before = (np.sin(np.float64(function(x + sign * step))).sum() for sign in (1, -1))
    assert np.sum(tape.gradient(total, inputs) * step) == pytest.approx((after - before) / 2, 0.03)


@pytest.mark.parametrize("name", PREDICTORS)
def test_the_call_is_what_is_summarised(name):
    predictor = PREDICTORS[name]()
    y, p = predictor(X), predictor.predict_distribution(X, keep_draws=True)
    # Calibrated logits reach 400, and their rounding differs with the size of the batch.
    close = partial(assert_same, tolerance=max(1e-5, 5e-7 * np.abs(y).max()))
    close(bc.Prediction.from_outputs(y, predictor.likelihood).draws, p.draws)
    close(tf.function(predictor, input_signature=[tf.TensorSpec([None, 6, 6, 2])])(X), y)
    close(predictor(tf.data.Dataset.from_tensor_slices(X).batch(30), batch_size=7), y)
    assert_differentiates(predictor)
    if name not in ("dropout", "moments"):
        weights = predictor.weights
        close(bc.apply(predictor.network, X, weights), y)
        close(bc.apply(predictor.network, X, {k: w[1] for k, w in weights.items()}), y[1])


def test_a_calibration_that_only_the_likelihood_holds_is_saved(tmp_path):
    (draws := PREDICTORS["own likelihood"]()).save(tmp_path / "draws.h5")
    loaded = bc.Draws.load(tmp_path / "draws.h5", custom_objects={"Broadened": Broadened})
    factor = draws.diagnostics["noise_factor"]
    assert factor > 1.5
    assert_same(loaded.predict_distribution(X).aleatoric, np.full((40, 1), 2 * factor**2))


def test_sampled_outputs_have_the_gradients_of_apply():
    net, x = cnn(**WIDE), tf.constant(X[:5])

    def gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(function())
        return tape.gradient(y, [x, *net.trainable_weights])

    expected = gradients(lambda: bc.apply(net, x, bc.draw_weights(net, 4, 0)))
    assert_same(gradients(lambda: bc.sample_outputs(net, x, 4, 0, batch_size=2)), expected, 1e-4)


def test_a_gradient_that_would_lose_the_draw_is_refused():
    class Recomputed(keras.Model):
        def call(self, x):
            return keras.remat(self.dense)(x)

    (net := Recomputed()).dense = bc.layers.Dense(2)
    net.dense.build(X.shape)
    net(X)
    with pytest.raises((LookupError, ValueError), match="keras.remat"):
        assert_differentiates(bc.BayesianModel(net).draw(2))


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("middle", [L.ReLU, lambda: L.Lambda(tf.nn.relu)], ids=["folded", "looped"])
def test_grad_cam_through_apply(middle, in_graph):
    """The gradients by two layers' features are those of each draw's stock model."""
    inputs = keras.Input((6, 6, 2))
    first = bc.layers.Conv2D(3, 3, **WIDE)(inputs)
    second = bc.layers.Conv2D(2, 3, activation="tanh", **WIDE)(middle()(first))
    net = keras.Model(inputs, [second, bc.layers.Dense(3, **WIDE)(L.Flatten()(second)), first])
    weights, x = bc.draw_weights(net, 2, seed=0), tf.constant(X[:3])

    def gradients(call, watched=()):
        with tf.GradientTape() as tape:
            tape.watch(watched)
            second, logits, first = call()
            score = tf.sin(logits[..., 1])
        return tape.gradient(score, [first, second, *watched])

    def ours(*watched):
        return gradients(lambda: bc.apply(net, x, weights), watched)

    twins = [bc.to_keras(net, {k: w[i] for k, w in weights.items()}) for i in range(2)]
    each = zip(*(gradients(lambda twin=twin: twin(x), [x]) for twin in twins), strict=True)
    *by_features, by_inputs = map(np.stack, each)
    assert_same((tf.function(ours) if in_graph else ours)(), by_features)
    assert_same(ours(x)[2], by_inputs.sum(0))


def test_a_users_graph_gets_no_warning_from_autograph(caplog):
    model = bc.BayesianModel(cnn(**WIDE))
    draws = model.draw(2, seed=0)

    @tf.function
    def outputs(x):
        weights = bc.draw_weights(model, 2, seed=0)
        return [bc.sample_outputs(model, x, 2, seed=0), bc.apply(model, x, weights), draws(x)]

    assert_same(outputs(X), [draws(X)] * 3)
    assert "AutoGraph" not in caplog.text


def test_the_direct_call_of_a_model_of_volumes():
    net = keras.Sequential([keras.Input((2, 2, 2, 1)), bc.layers.Conv3D(2, 1, posterior="point")])
    x = normal(3, 2, 2, 2, 1)
    assert_same(bc.BayesianModel(net)(x), tf.nn.softmax(net(x)))
