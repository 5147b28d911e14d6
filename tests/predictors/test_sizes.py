"""Networks whose outputs have other sizes than their inputs, or that refuse some sizes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.predictors.export import onnx_format
from tests.helpers import assert_same, normal, served

L, GAUSSIAN = keras.layers, bc.likelihoods.Gaussian(1.0)


def conv(*args, **options):
    return bc.layers.Conv2D(2, *args, activation="tanh", **options)


def drawn(build, shape=(None, None, 1)):
    inputs = keras.Input(shape)
    outputs = build(inputs)
    likelihood = [GAUSSIAN] * len(outputs) if isinstance(outputs, list) else GAUSSIAN
    return bc.BayesianModel(keras.Model(inputs, outputs), likelihood).draw(2, seed=0)


def unet(x):
    skips = [conv(3, padding="same")(x)]
    skips.append(conv(3, padding="same")(L.MaxPooling2D()(skips[0])))
    x = L.MaxPooling2D((2, 1))(skips[1])
    x = conv(3, padding="same")(L.Concatenate()([L.UpSampling2D((2, 1))(x), skips[1]]))
    return conv(3, padding="same")(L.Concatenate()([L.UpSampling2D()(x), skips[0]]))


RESIZING = {
    "valid": lambda x: conv(5)(conv(3)(x)),
    "half": lambda x: conv(3, 2, padding="same")(conv(3, padding="same")(x)),
    "valid and pooled": lambda x: conv(3)(L.MaxPooling2D()(conv(4)(x))),
    "doubled": lambda x: conv(3, padding="same")(L.UpSampling2D()(conv(3, padding="same")(x))),
    "transposed": lambda x: bc.layers.Conv2DTranspose(1, 3, 2)(conv(3)(x)),
    "two heads": lambda x: [conv(3, padding="same")(x), conv(3, 4, padding="same")(x)],
}


@pytest.mark.parametrize("name", RESIZING)
def test_tiles_give_the_untiled_result_at_any_output_size(name):
    draws = drawn(RESIZING[name])
    for x in (normal(1, 48, 40, 1), normal(2, 45, 51, 1)):
        both = (keras.tree.flatten(draws.predict_distribution(x, tile=t)) for t in (20, None))
        assert_same(*([p.draws for p in each] for each in both))


def test_tiles_serve_a_network_of_one_size_without_padding():
    draws, x = drawn(RESIZING["valid"], (24, 24, 1)), normal(1, 50, 61, 1)
    whole = keras.models.clone_model(draws.network, keras.Input((50, 61, 1)))
    assert_same(
        draws.predict_distribution(x, tile=24).draws[..., 0], bc.apply(whole, x, draws.weights)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_tiles_hand_a_vector_on_whole(order):
    image, vector = keras.Input((None, None, 1)), keras.Input((3,))
    outputs = conv(3, padding="same")(image) * L.Reshape((1, 1, 2))(bc.layers.Dense(2)(vector))
    model = bc.BayesianModel(keras.Model([image, vector][::order], outputs), GAUSSIAN)
    x = [normal(2, 30, 41, 1), normal(2, 3)][::order]
    assert_same(*(model.predict(x, seed=0, tile=tile, verbose=0) for tile in (16, None)))


def test_odd_sizes_are_padded_and_cropped_everywhere():
    draws, x = drawn(unet), normal(2, 13, 9, 1)
    expected = draws(np.pad(x, [(0, 0), (0, 3), (0, 1), (0, 0)]))[:, :, :13, :9]
    with tf.GradientTape() as tape:
        tape.watch(inputs := tf.constant(x))
        assert_same(found := draws(inputs), expected)
    assert tape.gradient(found, inputs).shape == x.shape
    mean = np.mean(expected, 0)
    assert_same(draws.predict_distribution(x, tile=8).mean, mean)
    model = bc.BayesianModel(draws.network, GAUSSIAN)
    assert_same(model.predict(x, draws=2, seed=0, verbose=0), mean)
    assert draws.calibrate(x, mean + 0.1).evaluate(x, mean)["rmse"] < 0.1


def test_a_network_of_one_size_is_not_padded():
    with pytest.raises(ValueError, match="`x` must hold a batch of examples, of shape"):
        drawn(unet, (16, 16, 1)).predict_distribution(normal(1, 15, 15, 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("name", ["served", "model.tflite", "model.onnx", "large.onnx"])
def test_an_export_pads_as_the_library_does(name, tmp_path, monkeypatch):
    if name.endswith("onnx"):
        runtime = pytest.importorskip("onnxruntime")
        monkeypatch.setattr(onnx_format, "_INLINE_BYTES", 100 if name == "large.onnx" else 2**29)
    # The last kernel is large enough to be stored apart.
    (draws := drawn(lambda x: conv(9, padding="same")(unet(x)))).export(path := tmp_path / name)
    assert (tmp_path / f"{name}.data").exists() == (name == "large.onnx")
    for x in (normal(2, 13, 9, 1), normal(1, 8, 8, 1)):
        if name == "served":
            found = served(path, x)["mean"]
        elif name.endswith("onnx"):
            (found,) = runtime.InferenceSession(path).run(["mean"], {"x": x})
        else:
            found = tf.lite.Interpreter(str(path)).get_signature_runner()(x=x)["mean"]
        assert_same(found, draws.predict_distribution(x).mean)
