import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal, unet

stock = keras.layers


def at_mean(net, x, member=None):
    return bc.apply(net, x, bc.mean_weights(net, member))


def settle(model, x):
    """Gives batch normalisation the data's statistics: with the initial ones, signals die out."""
    for layer in model.layers:
        if isinstance(layer, stock.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0", "Xception", "U-Net"])
def test_applications_keep_their_outputs_and_train(name):
    size = 72 if name == "Xception" else 64
    x, y = 50 * normal(8, size, size, 3) + 100, np.arange(8) % 2
    if name == "U-Net":
        model, y = unet(stock, x.shape[1:]), (x[..., 0] > 100).astype(int)
    else:
        model = getattr(keras.applications, name)(weights=None, input_shape=x.shape[1:], classes=2)
    settle(model, x)
    expected = np.asarray(model(x))
    assert expected.std(0).mean() > 3e-3
    net = bc.convert(model, logits=True)
    found = at_mean(net, x)
    assert_same(found if name == "U-Net" else tf.nn.softmax(found), expected, 3e-4)
    assert np.isfinite(bc.kl_divergence(net))
    bayesian = bc.BayesianModel(net)
    bayesian.compile(keras.optimizers.SGD(1e-5), run_eagerly=True)
    first = net.trainable_weights[0].numpy()
    assert np.isfinite(bayesian.fit(x, y, verbose=0).history["loss"]).all()
    assert not np.array_equal(net.trainable_weights[0].numpy(), first)
    assert_same(model(x), expected, 0)


def swish_twice(x):
    return 2 * keras.ops.silu(x)


def tangled():
    a, b = keras.Input((8, 8, 2), name="a"), keras.Input((3, 4), name="b")
    shared = stock.Conv2D(2, (1, 7), padding="same", activation=swish_twice, name="shared")
    inner = keras.Sequential(
        [keras.Input((8, 8, 2)), shared, stock.Normalization(mean=1.0, variance=4.0)]
    )
    x = stock.Lambda(lambda t: t * 3)(inner(shared(a))) + 1
    x = stock.GlobalAveragePooling2D()(
        stock.LayerNormalization(beta_initializer="random_normal")(x)
    )
    steps = stock.TimeDistributed(stock.Dense(2, activation="sigmoid", name="step"))(b)
    return keras.Model(
        {"a": a, "b": b}, {"p": keras.ops.softmax(stock.Dense(3, name="top")(x)), "q": steps}
    )


def test_nested_shared_and_several_inputs_and_outputs():
    model, x = tangled(), {"a": normal(2, 8, 8, 2), "b": normal(2, 3, 4)}
    expected, net = model(x), bc.convert(model)
    assert len(bc.mean_weights(net)) == 6
    assert not {id(v) for v in net.weights} & {id(v) for v in model.weights}
    assert_same(at_mean(net, x), expected)
    assert_same(bc.to_keras(net)(x), expected)
    logits = at_mean(bc.convert(model, logits=True), x)
    assert_same({"p": tf.nn.softmax(logits["p"]), "q": tf.sigmoid(logits["q"])}, expected)
    assert_same(model(x), expected, 0)


def test_a_dilated_transposed_layer():
    model = keras.Sequential(
        [keras.Input((5, 5, 2)), stock.Conv2DTranspose(3, 3, dilation_rate=2, padding="same")]
    )
    x = normal(2, 5, 5, 2)
    assert_same(at_mean(bc.convert(model), x), tf.function(model, jit_compile=True)(x))


def plain(activation=None):
    layers = [stock.Conv2D(4, 3, name="a"), stock.BatchNormalization(), stock.Flatten()]
    layers += [stock.Dense(5, name="b"), stock.Dense(3, activation, name="c")]
    return keras.Sequential([keras.Input((6, 6, 2)), *layers])


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"layers": ["a", "c"]}, "ac"),
        ({"last": 2}, "bc"),
        ({"layers": lambda x: x.name == "b"}, "b"),
    ],
)
def test_choosing_layers(options, names):
    net = bc.convert(plain(), **options)
    assert isinstance(net, keras.Sequential)
    assert [layer.name for layer in net.layers if hasattr(layer, "posteriors")] == list(names)


def test_scales_follow_the_weights_and_the_prior_can_be_centred():
    model = plain()
    layer, kernel = bc.convert(model, centre_prior=True).layers[0], model.layers[0].kernel.numpy()
    assert_same(layer.kernel_posterior.stddev(), np.maximum(0.05 * np.abs(kernel), 1e-4), 1e-6)
    assert_same(layer.posteriors["bias"].stddev(), np.full(4, 1e-5), 1e-7)
    assert_same(layer.kernel_prior.mean(), kernel)


class Custom(stock.Layer):
    def build(self, shape):
        self.inner = stock.Dense(3, name="inner")
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


class Whole(keras.Model):
    def call(self, x):
        return x


def test_what_cannot_be_reached_is_named():
    model = keras.Sequential([keras.Input((3,)), Custom(name="block"), stock.Dense(2)])
    with pytest.warns(UserWarning, match="'inner' in 'block'"):
        net = bc.convert(model)
    assert_same(at_mean(net, normal(2, 3)), model(normal(2, 3)))
    for call, message in [
        (lambda: bc.convert(model, ["inner"]), "'inner' in 'block'"),
        (lambda: bc.convert(model, ["absent"]), r"layers=\['absent'\]"),
        (lambda: bc.convert(model, last=3), "last=3"),
        (lambda: bc.convert(Whole()), "class Whole"),
        (lambda: bc.convert(keras.Sequential([stock.Dense(2)])), "must be built"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_draw_becomes_a_stock_model():
    net, (x, _) = cnn(normalize=True), images(3)
    weights = bc.draw_weights(net, (), seed=0)
    model = bc.to_keras(net, weights)
    assert all(type(layer).__module__.startswith("keras") for layer in model.layers)
    assert_same(model(x), bc.apply(net, x, weights))


def test_pruning_zeroes_the_lowest_signal_to_noise_for_good():
    net = cnn()
    for layer in net.layers[::2]:
        scale = layer.trainable_weights[1]
        scale.assign(normal(*scale.shape) - 3)
    ratios = [
        np.abs(q.mean() / q.stddev()) for q in (layer.kernel_posterior for layer in net.layers[::2])
    ]
    threshold = np.quantile(np.concatenate([r.ravel() for r in ratios]), 0.75)
    pruned = bc.prune(net, 0.75)
    assert_same(
        bc.mean_weights(pruned)["0/kernel"],
        bc.mean_weights(net)["0/kernel"] * (ratios[0] > threshold),
    )
    assert bc.kl_divergence(pruned) < bc.kl_divergence(net) / 2
    compiled(pruned).fit(*images(), epochs=2, verbose=0)
    drawn = bc.draw_weights(pruned, ())
    for key, ratio in zip(["0/kernel", "2/kernel"], ratios, strict=True):
        np.testing.assert_array_equal(drawn[key] == 0, ratio <= threshold)


@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.9])
def test_pruning_a_fresh_conversion_removes_the_smallest_weights(fraction):
    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(10), keras.layers.Dense(5)])
    pruned = bc.mean_weights(bc.prune(bc.convert(model), fraction))
    sizes = np.concatenate([np.abs(layer.kernel).ravel() for layer in model.layers])
    gone = np.concatenate([np.ravel(pruned[f"{index}/kernel"]) == 0 for index in range(2)])
    assert gone.sum() == round(250 * fraction)
    assert sizes[gone].max() < sizes[~gone].min()
