"""Steps of training through the fused blocks equal those of the stock Keras twin."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.ops import blocks
from bayesconv.utils import versions
from tests.helpers import assert_same, normal

pytestmark = pytest.mark.skipif(not bc.ops.kernel_status().in_use, reason="needs the kernel")
stock = keras.layers
SIZES = {1: (41,), 2: (11, 10), 3: (5, 6, 7)}


def ranked(name, x, *args, **options):
    return getattr(stock, f"{name}{len(x.shape) - 2}D")(*args, **options)(x)


def conv(x, channels=12, **options):
    return ranked("Conv", x, channels, 3, padding="same", bias_initializer="ones", **options)


def norm(x, **options):
    gains = keras.initializers.RandomNormal(0.5, 1)
    return stock.BatchNormalization(momentum=0.5, gamma_initializer=gains, **options)(x)


def pooled_first(x):
    x = stock.ReLU()(norm(ranked("MaxPooling", conv(x, use_bias=False), 2, padding="same")))
    return stock.Add()([x, stock.ReLU(1.5)(norm(conv(x), center=False))])


def residual(x):
    x = ranked("MaxPooling", stock.ReLU()(norm(conv(x), scale=False)), 3, padding="same")
    return stock.Activation("relu")(norm(conv(x)) + x)


def unnormalized(x):
    x = ranked("MaxPooling", conv(x, activation="relu"), 2)
    x = ranked("UpSampling", stock.ReLU()(ranked("MaxPooling", conv(x), 2, padding="same")), 2)
    return stock.ReLU()(conv(x) + x) + conv(x, activation="relu")


def frozen_and_nested(x):
    inner = keras.Input((*x.shape[1:-1], 12))
    block = keras.Model(inner, conv(stock.ReLU()(norm(inner))))
    return stock.ReLU()(norm(conv(block(block(conv(x)))), trainable=False))


def pinned(x):
    """A base, a normalisation and a dropout that stay at inference, among steps that do not."""
    inner = keras.Input((*x.shape[1:-1], 12))
    base = keras.Model(inner, ranked("MaxPooling", stock.ReLU()(norm(conv(inner)) + inner), 2))
    x = base(stock.ReLU()(norm(conv(x))), training=False)
    x = stock.ReLU()(stock.BatchNormalization()(conv(x), training=False))
    return x if versions.OVERRIDES_PINNED_FLAGS else stock.Dropout(0.5)(x, training=False)


def network(build, rank):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((*SIZES[rank], 3))
    return keras.Model(inputs, stock.Dense(3)(ranked("GlobalAveragePooling", build(inputs))))


@pytest.fixture
def fused(monkeypatch):
    calls, run = [], blocks.normalized
    monkeypatch.setattr(blocks, "normalized", lambda *a: calls.append(a) or run(*a))
    return calls


@pytest.mark.parametrize(
    ("build", "rank", "last"),
    [
        (pooled_first, 1, None),
        (pooled_first, 2, 1),
        (pooled_first, 3, None),
        (residual, 1, 1),
        (residual, 2, None),
        (unnormalized, 2, None),
        (frozen_and_nested, 1, None),
        (pinned, 1, None),
        (pinned, 2, 1),
    ],
)
def test_two_steps_move_weights_and_statistics_as_in_keras(build, rank, last, fused):
    twin, x, y = network(build, rank), 3 + normal(6, *SIZES[rank], 3), np.arange(6) % 3
    model = bc.BayesianModel(bc.convert(twin, last=last, posterior="point"), "categorical", 6, 1, 0)
    model.compile(keras.optimizers.SGD(0.1))
    twin.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    for each in (model, twin) * 2:
        each.train_on_batch(x, y)
    assert fused
    for ours, theirs in zip(bc.to_keras(model.network).weights, twin.weights, strict=True):
        assert_same(ours, theirs, 2e-4)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(x))
        both = model.draw(2)(x)[0], twin(x)
    assert_same(*both, 2e-4)
    assert_same(*(tape.gradient(outputs, x) for outputs in both), 2e-4)


@pytest.mark.parametrize("options", [{"members": 3}, {"estimator": "flipout"}])
def test_folded_and_decorrelated_draws_train_as_without_the_kernel(options, monkeypatch, fused):
    def trained():
        net = bc.convert(network(residual, 1), **options)
        model = bc.BayesianModel(net, dataset_size=6)
        model.compile(keras.optimizers.SGD(0.1))
        model.train_on_batch(normal(6, 41, 3), np.arange(6) % 3)
        return [v for v in net.get_weights() if v.dtype.kind == "f"]

    with_kernel = trained()
    assert fused
    monkeypatch.setenv("BAYESCONV_KERNEL", "off")
    for ours, plain in zip(with_kernel, trained(), strict=True):
        assert_same(ours, plain, 2e-4)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("window", [(3, 4), (2, 1)])
def test_a_pooling_and_two_of_its_derivatives(window, padding):
    x, found = tf.constant(normal(2, 7, 10, 13)), []
    for pool in (
        lambda: blocks.max_pool(x, window, padding == "SAME"),
        lambda: tf.nn.max_pool(x, window, window, padding),
    ):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(pool())
            first = inner.gradient(y, x)
        found.append((y, first, outer.gradient(first, x)))
    for ours, theirs in zip(*found, strict=True):
        assert_same(ours, theirs, 1e-6)


def test_equal_maxima_share_one_gradient_and_a_nan_wins():
    x = tf.zeros([1, 2, 2, 2, 4])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = blocks.max_pool(x, (2, 2, 2), False)
    assert np.sum(tape.gradient(y, x)) == 4
    assert np.isnan(blocks.max_pool(np.float32([[[1] * 4, [np.nan] * 4]]), (2,), False)).all()


def test_statistics_far_from_zero_do_not_cancel():
    x = 1e4 + normal(64, 500, 5)
    ending = bc.ops.ending.Ending(tf.zeros([1, 5]), factor=tf.ones([1, 5]))
    _, mean, variance = blocks.normalized(tf.constant(x), ending, 1e-3)
    assert_same(mean[0], np.mean(x, (0, 1), "float64"), 1e-3)
    assert_same(variance[0], np.var(np.float64(x), (0, 1)), 1e-4)
