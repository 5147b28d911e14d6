"""An exported file answers as its predictor does, or is not written."""

import errno
import fcntl
import json
import zipfile

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import datasets

import bayesconv as bc
from tests.fitting.cases import fit, mlp, table
from tests.helpers import assert_same, normal, python, served, slow

L = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")


def mean_of(path, x):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["mean"], {"x": np.float32(x)})[0]
    return tf.lite.Interpreter(str(path)).get_signature_runner()(x=np.float32(x))["mean"]


def drawn(shape, *layers):
    head = bc.layers.Dense(3, posterior=bc.posteriors.MeanField(0.1))
    net = keras.Sequential([keras.Input(shape), *layers, L.Flatten(), head])
    return bc.BayesianModel(net).draw(3, seed=0)


@pytest.mark.parametrize("name", ["wine", *slow("breast_cancer")])
@pytest.mark.parametrize("has_wild_value", [False, True])
def test_int8_takes_raw_units(name, has_wild_value, tmp_path):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    draws, typical = fit(mlp(x.shape[1], y.max() + 1), x, y, members=3), x.copy()
    typical[3, 1] = 999 if has_wild_value else x[3, 1]
    draws.export(path := tmp_path / "model.tflite", int8=typical)
    assert np.mean(mean_of(path, x).argmax(1) == y) > 0.97


def test_int8_answers_in_the_targets_units(tmp_path):
    x, y = table()
    draws = fit(mlp(), x := x * [1, 1e3, 1e-3], y + 5000, "gaussian", members=3)
    draws.export(path := tmp_path / "model.tflite", int8=x)
    assert np.abs(mean_of(path, x) - draws.predict_distribution(x).mean).mean() < 0.05 * y.std()


def test_int8_gives_each_side_of_a_residual_sum_its_own_range(tmp_path):
    keras.utils.set_random_seed(0)
    net = bc.models.convnet((8, 8, 1), 3)
    *_, last = (each for each in net.layers if isinstance(each, L.BatchNormalization))
    last.gamma.assign(8 * last.gamma)
    draws = bc.BayesianModel(bc.convert(net, last=1)).draw(1, seed=0)
    draws.export(path := tmp_path / "model.tflite", int8=(x := normal(100, 8, 8, 1)))
    assert np.abs(mean_of(path, x) - draws.predict_distribution(x).mean).mean() < 0.01


def test_a_file_that_disagrees_leaves_the_old_one(tmp_path):
    """The network has learned the columns' units, which 8 bits cannot hold."""
    x = normal(100, 2) * np.float32([1e4, 1])
    draws = drawn(
        (2,), L.Dense(8, "relu", kernel_initializer=lambda s, dtype: normal(*s) / x.std(0)[:, None])
    )
    (path := tmp_path / "model.tflite").write_text("old")
    with pytest.raises(ValueError, match="its `mean` is off by.*without `int8`"):
        draws.export(path, int8=x)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_network_that_refuses_made_up_inputs_is_checked_on_real_ones(tmp_path):
    draws = drawn((2,), L.Lambda(lambda x: tf.math.log(x - 5)))
    with pytest.raises(ValueError, match="`check` must hold some real inputs"):
        draws.export(path := tmp_path / "model.onnx")
    draws.export(path, check=(x := normal(4, 2) + 20))
    assert_same(mean_of(path, x), draws.predict_distribution(x).mean)


ONNX = {
    "lstm": ((5, 2), lambda: L.LSTM(4)),
    "gelu": ((5, 2), lambda: bc.layers.Conv1D(4, 3, activation="gelu")),
    "gru": ((5, 2), lambda: L.GRU(4)),
    "conv_lstm": ((3, 5, 2), lambda: L.ConvLSTM1D(4, 3)),
    "ordinary groups": ((5, 5, 4), lambda: L.Conv2D(6, 3, groups=2)),
    "celu": ((5, 2), lambda: bc.layers.Conv1D(4, 3, activation="celu")),
    "bidirectional": ((5, 2), lambda: L.Bidirectional(L.SimpleRNN(4, return_sequences=True))),
}


@pytest.mark.parametrize("name", [*list(ONNX)[:2], *slow(*list(ONNX)[2:])])
def test_onnx_takes_recurrent_layers_and_smooth_activations(name, tmp_path):
    shape, layer = ONNX[name]
    (draws := drawn(shape, layer())).export(path := tmp_path / "model.onnx")
    for x in (normal(1, *shape), normal(7, *shape)):
        assert_same(mean_of(path, x), draws.predict_distribution(x).mean, 1e-4)


@pytest.mark.parametrize("name", ["model", *slow("model.tflite")])
def test_a_swish_behind_an_augmentation_is_exported(name, tmp_path):
    draws = drawn((6, 6, 3), L.RandomFlip(), L.Conv2D(4, 3), L.Activation("swish"))
    draws.export(path := tmp_path / name)
    x = normal(3, 6, 6, 3)
    mean = mean_of(path, x) if path.suffix else served(path, x)["mean"]
    assert_same(mean, draws.predict_distribution(x).mean, 1e-4)


@pytest.mark.slow
def test_what_a_format_lacks_is_refused_inside_a_loop_too(tmp_path):
    dropping = bc.inference.dropout(
        keras.Sequential([keras.Input((2,)), L.Dropout(0.5), L.Dense(2)]), likelihood="categorical"
    )
    with pytest.raises(ValueError, match="ONNX has no ops for"):
        dropping.export(tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="TFLite has no ops of its own"):
        drawn((5, 2), L.LSTM(4)).export(tmp_path / "model.tflite")


@pytest.mark.parametrize("policy", ["mixed_float16", *slow("mixed_bfloat16")])
@pytest.mark.parametrize("name", ["model.onnx", "model.tflite"])
def test_mixed_precision_gives_a_float32_file(policy, name, tmp_path):
    keras.config.set_dtype_policy(policy)
    draws, x = drawn((6, 6, 2), L.Conv2D(4, 3, activation="relu")), normal(5, 6, 6, 2)
    draws.export(tmp_path / name)
    assert_same(mean_of(tmp_path / name, x), draws.predict_distribution(x).mean, 0.03)


@pytest.mark.slow
def test_tflite_takes_volumes(tmp_path):
    net, x = bc.convert(bc.models.convnet((8, 8, 8, 1), 3, width=4)), normal(2, 9, 8, 11, 1)
    (draws := bc.BayesianModel(net).draw(2)).export(path := tmp_path / "model.tflite")
    assert_same(mean_of(path, x), draws.predict_distribution(x).mean, 1e-4)


@pytest.mark.slow
def test_a_large_onnx_export_takes_a_few_times_its_size(tmp_path):
    code = """
import resource, sys, keras, onnxruntime, tf2onnx, bayesconv as bc
layers = [bc.layers.Conv2D(256, 3, padding="same", activation="relu") for _ in range(12)]
draws = bc.BayesianModel(keras.Sequential([keras.Input((4, 4, 256)), *layers])).draw(5)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
draws.export(sys.argv[1])
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""
    growth = int(python(code, path := tmp_path / "model.onnx"))
    assert growth < 10 * path.stat().st_size


@pytest.mark.slow
def test_each_format_holds_the_schema(tmp_path):
    x, y = table()
    frame = pd.DataFrame(x, columns=["age", "<b>", "größe"])
    draws = fit(mlp(3, 2), frame, np.where(y > 0, "up", "down"), members=2)
    for name in ("served", "model.onnx", "model.tflite"):
        draws.export(tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    expected = {
        "inputs": {"shape": [3], "dtype": "float32", "columns": list(frame)},
        "targets": {"shape": [], "dtype": "string", "columns": None},
        "classes": ["down", "up"],
        "frame": None,
    }
    with zipfile.ZipFile(tmp_path / "model.tflite") as archive:
        texts = [
            (tmp_path / "served/assets.extra/schema.json").read_text(),
            session.get_modelmeta().custom_metadata_map["schema.json"],
            archive.read("schema.json"),
        ]
    assert list(map(json.loads, texts)) == [expected] * 3


@pytest.mark.parametrize("scheme", ["ram", "file"])
def test_an_address_gets_the_file(scheme, tmp_path):
    draws, x, home = drawn((2,)), normal(3, 2), f"{scheme}://{tmp_path}"
    draws.save(f"{home}/draws.h5")
    assert_same(bc.Draws.load(f"{home}/draws.h5")(x), draws(x))
    draws.export(f"{home}/model.onnx")
    tf.io.gfile.copy(f"{home}/model.onnx", tmp_path / "copy.onnx")
    draws.export(f"{home}/served")
    found = mean_of(tmp_path / "copy.onnx", x), served(f"{home}/served", x)["mean"]
    assert_same(found, (draws.predict_distribution(x).mean,) * 2)


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_drive_without_locks_gets_the_file(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    (draws := drawn((2,))).save(tmp_path / "draws.h5")
    assert_same(bc.Draws.load(tmp_path / "draws.h5")(x := normal(3, 2)), draws(x))


@pytest.mark.slow
def test_only_its_own_export_needs_tf_lite():
    code = """
import keras, tensorflow as tf
del tf.lite
import bayesconv as bc
try:
    bc.BayesianModel(bc.convert(bc.models.mlp(2, 2))).draw(2).export("model.tflite")
except ImportError as error:
    print(error)
"""
    assert "`tf.lite`" in python(code)


def test_named_inputs_are_matched_by_name(tmp_path):
    inputs = [keras.Input((4,), name="signal"), keras.Input((4,), name="age")]
    scaled = L.Concatenate()([inputs[0], L.Rescaling(1e-3)(inputs[1])])
    draws = bc.BayesianModel(keras.Model(inputs, bc.layers.Dense(3)(scaled))).draw(2, seed=0)
    x = {"age": 1e3 * normal(64, 4), "signal": normal(64, 4, seed=1)}
    draws.export(path := tmp_path / "model.tflite", int8=x)
    run = tf.lite.Interpreter(str(path)).get_signature_runner()
    given = dict(zip(sorted(run.get_input_details()), (x["signal"], x["age"]), strict=True))
    assert np.abs(run(**given)["mean"] - draws.predict_distribution(x).mean).max() < 0.05


@pytest.mark.parametrize("suffix", ["tflite", "onnx", *slow("saved_model")])
@pytest.mark.parametrize("form", ["list", "dict", "named"])
def test_several_inputs_pass_the_check(form, suffix, tmp_path):
    inputs = {"Signal": keras.Input((4,), name="Signal"), "age": keras.Input((1,), name="age")}
    y = bc.layers.Dense(3)(L.Concatenate()(list(inputs.values())))
    net = keras.Model(inputs if form == "dict" else list(inputs.values()), y)
    named = [tf.TensorSpec(a.shape, name=name) for name, a in inputs.items()]
    path, signature = tmp_path / f"model.{suffix}", named if form == "named" else None
    x = {"age": normal(5, 1), "Signal": normal(5, 4)}
    bc.BayesianModel(net).draw(2, seed=0).export(path, input_signature=signature, check=x)
    assert path.exists()
