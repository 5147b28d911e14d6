import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, normal

WINDOWS = [
    {"kernel_size": 3},
    {"kernel_size": 2, "strides": 2, "padding": "same", "activation": "relu"},
    {"kernel_size": 3, "dilation_rate": 2, "padding": "same", "use_bias": False},
]
CONVOLUTIONS = [name for name in bc.layers.__all__ if "Conv" in name]
GRID = [
    (name, window | ({"depth_multiplier": 2} if "Depthwise" in name else {"filters": 4}))
    for name in CONVOLUTIONS
    for window in WINDOWS
    if not ("Transpose" in name and "dilation_rate" in window)
] + [
    ("Conv1D", {"filters": 4, "kernel_size": 3, "padding": "causal", "dilation_rate": 2}),
    ("Conv1D", {"filters": 4, "kernel_size": 3, "groups": 2}),
    ("Conv2D", {"filters": 6, "kernel_size": (1, 7), "padding": "same", "groups": 2}),
    ("Conv3D", {"filters": 4, "kernel_size": 2, "groups": 4}),
    ("Conv2DTranspose", {"filters": 3, "kernel_size": 3, "strides": 2, "output_padding": 1}),
    ("SeparableConv2D", {"filters": 3, "kernel_size": 3, "depth_multiplier": 2}),
    ("Dense", {"units": 5, "activation": "softmax"}),
    ("Dense", {"units": 5, "use_bias": False}),
]


def inputs(name, n=3):
    rank = next((int(c) for c in name if c.isdigit()), 1)
    return normal(n, *(7, 6, 5)[:rank], 4)


def build(name, options, x, **ours):
    layer = getattr(bc.layers, name)(**options, **ours, bias_initializer="random_normal")
    layer.build(x.shape)
    return layer


def namesake(name, options, x, weights):
    stock = getattr(keras.layers, name)(**options)
    stock.build(x.shape)
    for key, value in weights.items():
        getattr(stock, key).assign(value)
    # XLA has the kernels that TensorFlow's CPU build lacks.
    return tf.function(stock, jit_compile=True, autograph=False)(x)


@pytest.mark.parametrize(("name", "options"), GRID)
def test_equals_keras_under_the_mean_and_under_each_draw(name, options):
    x = inputs(name)
    layer = build(name, options, x)
    weights = bc.mean_weights(layer)
    expected = namesake(name, options, x, weights)
    assert_same(bc.apply(layer, x, weights), expected, 1e-4)
    assert layer.compute_output_shape(x.shape) == expected.shape
    drawn = layer.draw_weights(2, seed=0)
    y = bc.apply(layer, x, drawn)
    assert_same(y[1], bc.apply(layer, x, {k: v[1] for k, v in drawn.items()}), 1e-4)
    for layout, axis in [("NHWBC", -2), ("NBHWC", 1), ("BNHWC", 0)]:
        direct = layer.apply(np.expand_dims(x, axis), drawn, layout)
        assert_same(np.moveaxis(direct, axis, 0), y, 1e-4)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_channels_first_is_the_transposed_result(name):
    options, x = dict(GRID)[name], inputs(name)
    moved = np.moveaxis(x, -1, 1)
    last, first = build(name, options, x), build(name, options, moved, data_format="channels_first")
    weights = last.draw_weights(2)
    expected = np.moveaxis(bc.apply(last, x, weights), -1, 2)
    assert_same(bc.apply(first, moved, weights), expected, 1e-4)
    assert first.compute_output_shape(moved.shape) == expected.shape[1:]


@pytest.mark.parametrize("name", bc.layers.__all__)
def test_takes_its_namesakes_arguments_in_their_order(name):
    def names(cls):
        return list(inspect.signature(cls.__init__).parameters)[1:]

    ours = [n for n in names(getattr(bc.layers, name)) if n not in ("args", "kwargs")]
    theirs = names(getattr(keras.layers, name))
    # An older Keras takes `output_padding` by keyword only.
    ours = [n for n in ours if n in theirs or n != "output_padding"]
    assert ours == theirs[: len(ours)]
    stock = getattr(keras.layers, name)(**dict(GRID).get(name, {})).get_config()
    layer = getattr(bc.layers, name)(**stock)
    assert type(layer).from_config(layer.get_config()).get_config() == layer.get_config()


def test_causal_padding_sees_no_later_input():
    layer = bc.layers.Conv1D(2, 3, padding="causal", dilation_rate=3)
    x = tf.constant(normal(1, 12, 2))
    with tf.GradientTape() as tape:
        tape.watch(x)
        early = layer(x)[:, :6]
    gradient = np.abs(tape.gradient(early, x)).sum((0, 2))
    assert gradient[:6].all()
    assert not gradient[6:].any()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("axis", [-1, 1])
def test_batch_normalization_equals_keras(training, axis):
    options = {
        "axis": axis,
        "momentum": 0.5,
        "gamma_initializer": keras.initializers.RandomNormal(seed=1),
    }
    ours, stock = (
        bc.layers.BatchNormalization(**options),
        keras.layers.BatchNormalization(**options),
    )
    x = normal(5, 3, 4) * 2 + 1
    for _ in range(2):
        assert_same(ours(x, training=training), stock(x, training=training))
    assert_same(ours.get_weights(), stock.get_weights())


@pytest.mark.parametrize("shape", [(6, 3), (2, 5, 3), (2, 3, 4, 3), (2, 2, 3, 2, 3)])
@pytest.mark.parametrize("options", [{}, {"center": False, "scale": False}])
def test_batch_normalization_trains_as_keras_does(shape, options):
    x, upstream = tf.constant(normal(*shape) * 2 + 1), tf.constant(normal(*shape, seed=1))

    def step(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *layer.trainable_weights], upstream)

    ours, stock = (m.BatchNormalization(momentum=0.5, **options) for m in (bc.layers, keras.layers))
    ours.build(shape)
    assert_same(tf.function(step, autograph=False)(ours), step(stock), 1e-4)
    assert_same(ours.get_weights(), stock.get_weights())


def test_batch_normalization_keeps_draws_apart_and_honours_a_mask():
    layer, x = (
        bc.layers.BatchNormalization(),
        normal(2, 5, 4, 3) * np.float32([1, 9])[:, None, None, None],
    )
    mask = normal(5, 4) > -0.5
    stock = keras.layers.BatchNormalization()
    assert_same(layer(x[0], training=True, mask=mask), stock(x[0], training=True, mask=mask), 1e-4)
    y = bc.apply(layer, x, layer.draw_weights(2), training=True, per_draw=True)
    assert_same(np.std(y, (1, 2)), np.ones((2, 3)), 1e-2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bc.layers.Conv2D(0, 3), "filters=0"),
        (lambda: bc.layers.Conv2D(4, 3, groups=3), "groups=3"),
        (lambda: bc.layers.Conv2D(4, 3, groups=4)(normal(1, 5, 5, 2)), "groups=4"),
        (lambda: bc.layers.Conv2D(4, 3, padding="causal"), "padding='causal'"),
        (lambda: bc.layers.Conv2D(4, 3, data_format="NHWC"), "data_format='NHWC'"),
        (lambda: bc.layers.Conv2D(4, 7)(normal(1, 5, 5, 2)), "no larger than the padded input"),
        (lambda: bc.layers.Dense(4, estimator="exact"), "estimator='exact'"),
        (lambda: bc.layers.Dense(4, prior=1.0), "prior=1.0"),
        (lambda: bc.layers.Dense(4, posterior=bc.posteriors.MeanField), "posterior="),
        (lambda: bc.layers.Dense(4, lora_rank=2), "lora_rank=2"),
        (lambda: bc.layers.Dense(4, posterior="low_rank", estimator="local"), "LowRank.*'local'"),
        (
            lambda: bc.layers.Dense(4, posterior="rank_one", estimator="flipout"),
            "RankOne.*'flipout'",
        ),
        (lambda: bc.layers.Dense(4).draw_weights(2), "no weights yet"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
