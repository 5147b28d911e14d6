import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.engine.shortcuts import chains
from tests.helpers import assert_same, normal

NORMS = [keras.layers.BatchNormalization, bc.layers.BatchNormalization]


def randomized(net):
    rng = np.random.default_rng(0)
    for layer in net.layers:
        if isinstance(layer, tuple(NORMS)):
            layer.set_weights([rng.uniform(0.5, 2, w.shape) for w in layer.get_weights()])
    return net


@pytest.fixture
def absorbed(monkeypatch):
    """The convolutions that have taken in a normalisation."""
    seen, run = set(), chains.Chain.__call__

    def noting(chain, *inputs, **flags):
        seen.update([chain.conv.name] if chain.norm and chain.conv else [])
        return run(chain, *inputs, **flags)

    monkeypatch.setattr(chains.Chain, "__call__", noting)
    return seen


def assert_equals_apply(net, x):
    expected = bc.apply(net, x, bc.draw_weights(net, 4, seed=0))
    assert_same(bc.sample_outputs(net, x, 4, seed=0), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("examples", [1, 3])
def test_a_residual_network_predicts_the_same(norm, plain, examples, absorbed):
    x = inputs = keras.Input((12, 12, 2))
    for _ in range(2):
        y = bc.layers.Conv2D(2, 3, padding="same", groups=1 + plain, use_bias=not plain)(x)
        x = keras.layers.ReLU()(x + norm(center=not plain, scale=not plain)(y))
    assert_equals_apply(randomized(keras.Model(inputs, x)), normal(examples, 12, 12, 2))
    assert len(absorbed) == 2


@pytest.mark.parametrize("last", [None, 1])
def test_a_mobile_network_predicts_as_its_keras_twin(last, absorbed):
    stock, x = keras.layers, normal(3, 21, 21, 12)
    layers = [keras.Input(x.shape[1:])]
    for multiplier, stride in [(1, 2), (2, 1), (1, 1)]:
        layers += [stock.DepthwiseConv2D(3, stride, "same", multiplier), stock.BatchNormalization()]
        layers += [stock.ReLU(6 if multiplier == 1 else None)]
    layers += [stock.DepthwiseConv2D(2, activation="relu"), stock.MaxPooling2D()]
    plain = randomized(keras.Sequential([*layers, stock.SeparableConv2D(5, 3)]))
    net = bc.convert(plain, last=last)
    first = {key: each[0] for key, each in bc.draw_weights(net, 2, seed=0).items()}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(9 * x))
        both = bc.sample_outputs(net, x, 2, seed=0)[0], bc.to_keras(net, first)(x)
    assert_same(*both, 1e-4)
    assert_same(*(tape.gradient(y, x) for y in both), 1e-4)
    assert len(absorbed) == 3


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("policy", ["float64", "bfloat16", "mixed_float16"])
def test_other_precisions(norm, policy, absorbed):
    layers = [bc.layers.Conv1D(3, 2, dtype=policy), norm(dtype=policy)]
    net, x = randomized(keras.Sequential([keras.Input((400, 2)), *layers])), normal(2, 400, 2)
    expected = bc.apply(net, x, bc.draw_weights(net, 2, seed=0))
    # Rounding differs by a few units in the last place, of values up to about 8.
    tolerance = {"float64": 1e-12, "bfloat16": 0.1, "mixed_float16": 0.02}[policy]
    assert_same(np.float64(bc.sample_outputs(net, x, 2, seed=0)), np.float64(expected), tolerance)
    assert absorbed


def test_members_and_snapshots_keep_their_own_statistics(absorbed):
    layers = [bc.layers.Conv1D(3, 2), NORMS[0](), bc.layers.Conv1D(3, 2), NORMS[1](members=2)]
    net, x = randomized(keras.Sequential([keras.Input((200, 2)), *layers])), normal(2, 200, 2)
    draws = bc.BayesianModel(net).draw(4, seed=0)
    expected = bc.apply(net, x, draws.weights)
    layers[1].moving_mean.assign(tf.zeros(3))
    assert_same(draws.predict_distribution(x, keep_draws=True).draws, expected, 1e-4)
    assert len(absorbed) == 2


@pytest.mark.parametrize("norm", NORMS)
def test_what_cannot_be_absorbed_is_left_alone(norm, absorbed):
    def conv(**options):
        return bc.layers.Conv2D(12, 1, **options)(inputs)

    inputs = keras.Input((12, 12, 12))
    read_twice, returned = conv(), conv()
    outputs = [
        norm()(conv(activation="relu")),
        norm(axis=1)(conv()),
        norm()(conv(data_format="channels_first")),
        norm()(read_twice) + read_twice,
        norm()(returned),
        returned,
    ]
    assert_equals_apply(randomized(keras.Model(inputs, outputs)), normal(2, 12, 12, 12))
    assert not absorbed


def test_a_normalization_pinned_to_training_uses_the_batch():
    inputs = keras.Input((200, 2))
    net = keras.Model(inputs, NORMS[0]()(bc.layers.Conv1D(3, 2)(inputs), training=True))
    y = bc.sample_outputs(net, 5 + normal(3, 200, 2), 2)
    assert_same(np.mean(y, (1, 2)), np.zeros((2, 3)), 1e-3)


def inverted_residuals(rank):
    """MobileNetV2's blocks, whose normalisations have gains of either sign."""
    stock = keras.layers

    def layer(name, *args, **kwargs):
        return getattr(stock, name.format(rank))(*args, **kwargs)

    def normalized(conv, x):
        return stock.BatchNormalization(gamma_initializer="random_normal")(conv(x))

    x = inputs = keras.Input((*[(70,), (19, 18)][rank - 1], 24))
    for stride in (1, 2, 1):
        y = stock.ReLU(6)(normalized(layer("Conv{}D", 72, 1), x))
        y = layer("ZeroPadding{}D", [(1, 1), (0, 2)][:rank] if rank > 1 else (0, 2))(y)
        y = normalized(layer("Conv{}D", 24, 1), normalized(layer("DepthwiseConv{}D", 3, stride), y))
        x = stock.Add()([x, y]) if stride == 1 else y
    x = stock.ReLU()(normalized(layer("Conv{}D", 24, 3, padding="same"), x) + x)
    pooled = layer("MaxPooling{}D", 2)(normalized(layer("Conv{}D", 8, 3), x))
    return keras.Model(inputs, layer("Conv{}D", 2, 1)(pooled))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["auto", "off"])
@pytest.mark.parametrize(("rank", "last"), [(1, None), (2, None), (2, 1)])
def test_paddings_and_additions_join_as_in_the_keras_twin(rank, last, kernel, monkeypatch):
    seen, run = [], chains.Chain.__call__
    monkeypatch.setattr(chains.Chain, "__call__", lambda *a, **k: seen.append(a[0]) or run(*a, **k))
    monkeypatch.setenv("BAYESCONV_KERNEL", kernel)
    plain = inverted_residuals(rank)
    for variable in (v for v in plain.weights if v.name == "gamma"):
        variable.assign(20 * variable)
    net = bc.convert(plain, last=last)
    first = {key: each[0] for key, each in bc.draw_weights(net, 2, seed=0).items()}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(normal(3, *plain.input_shape[1:])))
        both = bc.sample_outputs(net, x, 2, seed=0)[0], bc.to_keras(net, first)(x)
    assert_same(*both, 1e-4)
    assert_same(*(tape.gradient(y, x) for y in both), 1e-4)
    assert len({c.conv for c in seen if c.pad}) == len({c.conv for c in seen if c.add}) == 3


def test_an_addition_that_broadcasts_or_comes_after_a_relu_keeps_its_meaning():
    inputs = keras.Input((None, 16))
    conv = functools.partial(bc.layers.Conv1D, 16, 1)
    summary = keras.layers.MaxPooling1D(300)(inputs)
    outputs = conv()(inputs) + summary, conv(activation="relu")(inputs) + inputs
    assert_equals_apply(keras.Model(inputs, outputs), normal(3, 300, 16))
