"""Views of the input: the way back is exact, and held-out data chooses them."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesconv as bc
from bayesconv.predictors.draws import under_views
from bayesconv.predictors.views.candidates import candidates
from bayesconv.predictors.views.view import IDENTITY, View
from tests.helpers import assert_same, normal, served


def pointwise(shape, layout="channels_last"):
    """It treats all positions alike, and a gain leaves its outputs as they are."""
    conv = getattr(keras.layers, f"Conv{len(shape) - 1}D")(3, 1, data_format=layout)
    unit = keras.layers.UnitNormalization(1 if layout == "channels_first" else -1)
    return keras.Sequential([keras.Input(shape), unit, conv])


def one_draw(net, likelihood="categorical"):
    return bc.Draws(
        net, {k: w[None] for k, w in bc.mean_weights(bc.convert(net)).items()}, likelihood
    )


def lopsided(n, seed=0):
    """Signals whose class is the sign of their sum, and a network that reads only one half."""
    x = normal(n, 8, 1, seed=seed)
    kernel = np.repeat([1.0, 0.0], 4)[:, None] * [-1, 1]
    net = keras.Sequential([keras.Input((8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    net.set_weights([kernel, np.zeros(2)])
    return net, x, 1 * (x.sum((1, 2)) > 0)


def views(*arguments, **options):
    return bc.inference.views(*arguments, verbose=False, **options)


@pytest.mark.parametrize("sizes", [(33,), (7, 7), (9, 4), (5, 5, 5), (3, 5, 4)], ids=str)
@pytest.mark.parametrize("axis", [-1, 1])
def test_every_view_of_an_equivariant_network_gives_the_identitys_output(sizes, axis):
    x = np.moveaxis(normal(2, *sizes, 2), -1, axis)
    net = pointwise(x.shape[1:], "channels_first" if axis == 1 else "channels_last")
    each = [IDENTITY, *(view for group in candidates(sizes, [sizes]) for view in group)]
    assert len(each) > 7
    draws = under_views(one_draw(net, bc.likelihoods.Categorical(axis=axis)), each)
    assert_same(draws(x), np.stack([net(x)] * len(each)))


def test_a_view_has_no_say_where_it_did_not_see():
    net = keras.Sequential([keras.Input((6, 1)), keras.layers.Conv1D(1, 3, padding="same")])
    x, each = normal(2, 6, 1), [IDENTITY, View("on", shift=(2,)), View("flip", flips=(0,))]
    plain, shifted, flipped = under_views(one_draw(net, bc.likelihoods.Gaussian(1.0)), each)(x)
    assert_same(flipped, net(x[:, ::-1])[:, ::-1])
    assert_same(shifted[:, :4], net(x[:, [0, 0, 0, 1, 2, 3]])[:, 2:])
    assert_same(shifted[:, 4:], (plain + flipped)[:, 4:] / 2)


@pytest.fixture(scope="module")
def flipped():
    net, x, y = lopsided(400)
    return views(net, (x, y), "categorical", most=2)


def test_a_view_that_helps_is_chosen_with_its_temperature(flipped):
    net, x, y = lopsided(400)
    found = flipped.diagnostics
    assert found["views"] == ["identity", "flip 0"]

    def nll(temperature):
        probs = special.softmax(np.stack([net(x), net(x[:, ::-1])]) / temperature, -1).mean(0)
        return -np.log(probs[np.arange(400), y]).mean()

    best = found["temperature"]
    assert_same([found["nll"], flipped.evaluate(x, y)["nll"]], [nll(best)] * 2, 1e-3)
    assert nll(best) < min(nll(best * 1.3), nll(best / 1.3), 0.8 * found["nll_without"])


def test_the_identity_is_left_alone_where_every_view_harms():
    net, x, _ = lopsided(400)
    net.set_weights([np.float32((-1) ** np.arange(8))[:, None] * [-1, 1], np.zeros(2)])
    y = np.argmax(net(x) + np.random.default_rng(0).gumbel(size=(400, 2)), 1)
    draws = views(net, tf.data.Dataset.from_tensor_slices((x, y)).batch(64), "categorical")
    assert (draws.diagnostics["views"], len(draws)) == (["identity"], 1)
    assert_same(draws(x)[0], net(x) / draws.diagnostics["temperature"], 1e-4)


def test_no_view_is_taken_that_the_labels_do_not_support():
    """The class is the sign of a signal's mean, and the network reads every fourth value."""
    kernel = (np.arange(64) % 4 == 0)[:, None] * [-0.5, 0.5]
    net = keras.Sequential([keras.Input((64, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    net.set_weights([kernel, np.zeros(2)])
    y = np.arange(2000) % 2
    x = normal(2000, 64, 1) + np.float32(0.3 * (2 * y - 1))[:, None, None]
    easiest = np.argsort(-np.asarray(net(x))[np.arange(2000), y])[:10]
    alone, draws = (views(net, (x[easiest], y[easiest]), "categorical", most=m) for m in (1, 9))
    assert draws.diagnostics["views"] == ["identity"]
    assert_same(draws(x), alone(x))


def test_draws_are_shared_out_among_the_views():
    net, x, y = lopsided(400)
    kernels = net.get_weights()[0] * np.float32([1, 2, 3, 4])[:, None, None]
    draws = views(bc.Draws(net, {"1/kernel": kernels}), (x, y), most=2)
    inputs = np.stack([x, x, x[:, ::-1], x[:, ::-1]])[..., 0]
    assert_same(draws(x), inputs @ kernels / draws.diagnostics["temperature"], 1e-4)
    assert_same(draws.map(lambda y: y, x), draws(x))


def test_signals_without_their_channel_get_the_same_views(flipped):
    net, x, y = lopsided(400)
    assert_same(views(net, (x[..., 0], y), "categorical", most=2)(x), flipped(x))
    zoomed = under_views(flipped, [IDENTITY, View("zoom", zoom=1.5)])
    assert_same(zoomed(x[..., 0]), zoomed(x))


def test_a_regression_on_bytes_gets_its_noise_scale():
    x = np.random.default_rng(0).integers(256, size=(400, 8, 1), dtype="uint8")
    net, y = lopsided(1)[0], x.sum((1, 2))[:, None] * [-0.5, 0.5]
    draws = views(net, (x, y + 200 * normal(400, 2)), "gaussian", most=2)
    assert draws.diagnostics["views"] == ["identity", "flip 0"]
    assert_same(draws.predict_distribution(x).mean, y, 1e-4)
    assert 140 < draws.diagnostics["noise_scale"] < 200  # The views' spread explains the rest.


def swap_halves(x):
    return tf.concat([x[:, 4:], x[:, :4]], 1)


def test_a_function_of_the_user_is_chosen_saved_and_pickled(tmp_path):
    net, x, _ = lopsided(400)
    weights = np.float32([4, 3, 0, 0])
    net.set_weights([np.r_[weights, np.zeros(4)][:, None] * [-1, 1], np.zeros(2)])
    y = 1 * (x[..., 0] @ np.tile(weights, 2) > 0)
    draws = views(net, (x, y), "categorical", extra=[swap_halves], most=2)
    assert draws.diagnostics["views"] == ["identity", "swap_halves"]
    draws.save(tmp_path / "draws.h5")
    loaded = bc.Draws.load(tmp_path / "draws.h5", custom_objects={"swap_halves": swap_halves})
    assert_same([loaded(x), pickle.loads(pickle.dumps(draws))(x)], [draws(x)] * 2)


def test_tiles_give_what_one_pass_does():
    net = keras.Sequential(
        [keras.Input((None, None, 1)), keras.layers.Conv2D(2, 3, padding="same")]
    )
    each = [IDENTITY, View("flip", flips=(1,)), View("shift", shift=(2, -1)), View("turn", (1, 0))]
    draws, x = under_views(one_draw(net), each), normal(1, 37, 29, 1)
    assert_same(draws.predict_distribution(x, tile=16).mean, draws.predict_distribution(x).mean)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_files_and_exports_agree_with_the_live_views(flipped, tmp_path):
    import onnxruntime

    more = [View("shift", shift=(1,)), View("zoom", zoom=1.1), View("gain", gain=1.1)]
    draws, x = under_views(flipped, [IDENTITY, View("flip", flips=(0,)), *more]), normal(3, 8, 1)
    draws.save(tmp_path / "draws.h5")
    for name in ("served", "draws.tflite", "draws.onnx"):
        draws.export(tmp_path / name)
    found = [
        bc.Draws.load(tmp_path / "draws.h5").predict_distribution(x).epistemic,
        served(tmp_path / "served", x)["epistemic"],
        tf.lite.Interpreter(str(tmp_path / "draws.tflite")).get_signature_runner()(x=x)[
            "epistemic"
        ],
        *onnxruntime.InferenceSession(tmp_path / "draws.onnx").run(["epistemic"], {"x": x}),
    ]
    assert_same(found, [draws.predict_distribution(x).epistemic] * 4, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"most": 0}, "`most` must"),
        ({"extra": ["flip"]}, "`extra` must hold functions"),
        ({"validation_data": normal(4, 8, 1)}, "`validation_data` must be .*x, y.* or a dataset"),
        ({"likelihood": None}, "`likelihood` must"),
    ],
)
def test_bad_arguments_are_named(options, message):
    net, *held = lopsided(20)
    with pytest.raises(ValueError, match=message):
        views(net, **{"validation_data": tuple(held), "likelihood": "categorical"} | options)
