import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal, run_with

WIDE = {"posterior": bc.posteriors.MeanField(0.2)}


class Block(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._convs = [bc.layers.Conv2D(2, 3, padding="same", **WIDE) for _ in range(2)]

    def build(self, shape):
        for conv in self._convs:
            conv.build(shape)

    def call(self, x):
        return x + self._convs[1](keras.ops.relu(self._convs[0](x)))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.heads = Block(), {"top": bc.layers.Dense(3, **WIDE)}

    def call(self, x):
        return self.heads["top"](keras.ops.mean(self.block(x), (1, 2)))


def functional():
    """A stock trunk that skips past the Bayesian part, a shared layer and a nested model."""
    inputs = keras.Input((6, 6, 2))
    trunk = keras.layers.BatchNormalization()(keras.layers.Conv2D(2, 1)(inputs))
    shared = bc.layers.Conv2D(2, 3, padding="same", **WIDE)
    x = keras.layers.Dropout(0.5)(shared(shared(trunk)) * 2 + trunk - inputs)
    return keras.Model(inputs, cnn(**WIDE)(x))


NETWORKS = [lambda: cnn(**WIDE), functional, Subclassed]


@pytest.mark.slow
@pytest.mark.parametrize("make", NETWORKS)
def test_every_kind_of_model_fits_and_predicts(make):
    x, y = images()
    model = compiled(make(), draws=2)
    history = model.fit(x, y, epochs=30, verbose=0).history
    assert history["nll"][-1] < history["nll"][0]
    assert np.mean(model.predict(x, seed=0).argmax(-1) == y) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("make", NETWORKS)
@pytest.mark.parametrize("folds", [False, True])
def test_chunks_never_change_the_result(make, folds, monkeypatch):
    net, (x, _) = make(), images(7)
    net(x)
    run_with(monkeypatch, fold_bytes=np.inf if folds else 0)
    weights = bc.draw_weights(net, 5, seed=1)
    expected = bc.apply(net, x, weights)
    assert_same(bc.sample_outputs(net, x, 4, seed=1), expected[:4], 1e-4)
    assert_same(expected[3], bc.apply(net, x, {key: w[3] for key, w in weights.items()}), 1e-4)
    for options in [{}, {"batch_size": 3}, {"memory_budget": 1}, {"memory_budget": 30_000}]:
        assert_same(bc.sample_outputs(net, x, 5, seed=1, **options), expected, 1e-4)
    dataset = tf.data.Dataset.from_tensor_slices((x, x)).batch(4)
    assert_same(bc.sample_outputs(net, dataset, 5, seed=1), expected, 1e-4)
    assert not np.allclose(bc.sample_outputs(net, x, 5, seed=2), expected)


@pytest.mark.parametrize("make", NETWORKS)
def test_keys_survive_rebuilding(make):
    first, second = make(), make()
    for net in (first, second):
        net(images()[0])
    second.set_weights(first.get_weights())
    assert_same(bc.draw_weights(first, (2, 3), seed=0), bc.draw_weights(second, (2, 3), seed=0))


def test_keys_name_places():
    net = Subclassed()
    net(images()[0])
    places = ["block/_convs/0/", "block/_convs/1/", "heads/top/"]
    assert list(bc.mean_weights(net)) == [p + name for p in places for name in ("kernel", "bias")]
    assert list(bc.mean_weights(functional()))[::2] == ["2/kernel", "4/0/kernel", "4/2/kernel"]


def test_dropout_that_stays_on_differs_between_draws():
    inputs = keras.Input((50,))
    dropped = keras.layers.Dropout(0.5)(inputs, training=True)
    net = keras.Model(inputs, bc.layers.Dense(1, posterior="point")(dropped))
    assert len(np.unique([bc.sample_outputs(net, np.ones((2, 50)), 4) for _ in range(2)])) == 16


@pytest.mark.parametrize("nested", [False, True])
def test_augmentation_after_a_bayesian_layer_is_off_in_prediction(nested):
    flip = keras.Sequential([keras.layers.RandomFlip()]) if nested else keras.layers.RandomFlip()
    layers = [keras.layers.Rescaling(2.0), bc.layers.Conv2D(2, 3), flip]
    net, (x, _) = keras.Sequential([keras.Input((6, 6, 2)), *layers]), images(8)
    expected = bc.apply(net, x, bc.draw_weights(net, 4, seed=0))
    assert_same(bc.sample_outputs(net, x, 4, seed=0), expected, 1e-4)


def test_repeated_predictions_of_a_residual_network_agree():
    # Loop steps that overlapped would race in oneDNN's fused convolution and addition.
    net, (x, _) = Subclassed(), images(4)
    net(x)
    draws = bc.BayesianModel(net).draw(16, seed=0)
    expected = bc.apply(net, x, draws.weights)
    for _ in range(200):
        assert_same(draws.predict_distribution(x, keep_draws=True).draws, expected, 1e-4)


def test_threads_take_turns_on_a_device_however_they_name_it():
    inside, overlaps = [], []

    def slow(a):
        inside.append(None)
        time.sleep(0.05)
        overlaps.append(len(inside) > 1)
        inside.pop()
        return a

    calling = keras.layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(slow, [x], x.dtype), x.shape), (3,)
    )
    net = keras.Sequential([keras.Input((3,)), calling, bc.layers.Dense(2)])
    (draws := bc.BayesianModel(net).draw(1))(x := normal(2, 3))

    def predict(device):
        with tf.device(device) if device else contextlib.nullcontext():
            draws(x)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(predict, [None, "CPU", "/device:CPU:0"]))
    assert overlaps == [False] * 4


def test_masks_reach_the_layers_after_a_bayesian_one():
    layers = [keras.layers.Embedding(5, 3, mask_zero=True), bc.layers.Dense(2)]
    net = keras.Sequential(
        [keras.Input((None,), dtype="int32"), *layers, keras.layers.GlobalAveragePooling1D()]
    )
    padded = bc.sample_outputs(net, np.array([[1, 2, 0, 0]]), 3, seed=0)
    assert_same(padded, bc.sample_outputs(net, np.array([[1, 2]]), 3, seed=0))


def test_apply_is_differentiable_and_takes_an_input_per_draw():
    net, x = cnn(**WIDE), tf.constant(normal(2, 3, 4, 6, 6, 2))
    weights = bc.draw_weights(net, (2, 3))
    with tf.GradientTape() as tape:
        tape.watch([x, weights])
        y = bc.apply(net, x, weights, per_draw=True)
        one = y[1, 2]
    assert_same(one, bc.apply(net, x[1, 2], {key: w[1, 2] for key, w in weights.items()}))
    for gradient in keras.tree.flatten(tape.gradient(one, [x, weights])):
        used = np.abs(gradient).reshape(6, -1).sum(1) > 0
        assert used.tolist() == [False] * 5 + [True]


def test_inside_a_graph_each_run_draws_anew():
    net, (x, _) = cnn(**WIDE), images(2)
    function = tf.function(lambda x: bc.sample_outputs(net, x, 3), autograph=False)
    assert not np.allclose(function(x), function(x))


def test_layers_with_one_seed_do_not_share_noise():
    options = {"kernel_initializer": "zeros", "use_bias": False, "seed": 1}
    inputs = keras.Input((3,))
    net = keras.Model(inputs, [bc.layers.Dense(3, **options)(inputs) for _ in range(2)])
    assert not np.allclose(*bc.draw_weights(net, 1, seed=0).values())
    bc.set_dataset_size(net, 10)
    assert not np.allclose(*net(normal(2, 3)))
    assert_same(*(bc.layers.Dense(3, **options)(normal(2, 3)) for _ in range(2)))


def test_bad_input_is_named():
    net, (x, _) = cnn(), images(2)
    weights = bc.draw_weights(net, 2)
    for call, message in [
        (lambda: bc.sample_outputs(net, x, 0), "draws=0"),
        (lambda: bc.sample_outputs(net, x, 2, batch_size=0), "batch_size=0"),
        (lambda: bc.sample_outputs(net, x, 2, seed=-1), "seed=-1"),
        (lambda: bc.sample_outputs(net, x * np.nan, 2), "`x` must be finite"),
        (lambda: bc.sample_outputs(net, x[:0], 2), "at least one example"),
        (lambda: bc.draw_weights(net, (2, 0)), r"shape=\(2, 0\)"),
        (lambda: bc.draw_weights(Subclassed(), 2), "must be built"),
        (lambda: bc.draw_weights(keras.Sequential([keras.layers.Dense(2)]), 2), "convert"),
        (lambda: bc.apply(net, x, {}), "`weights` must have the keys"),
        (lambda: bc.apply(net, x, weights | {"0/bias": np.zeros((1, 4))}), r"weights\['0/bias'\]"),
        (lambda: bc.apply(net, normal(3, 2, 6, 6, 2), weights, per_draw=True), "batch shape"),
        (lambda: bc.mean_weights(net, 0), "member=0"),
        (lambda: bc.mean_weights(cnn(members=2)), "member=None"),
        (lambda: bc.set_dataset_size(net, 0), "n=0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
