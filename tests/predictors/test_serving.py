"""Exports in each format, and the example service."""

import http.client
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import ROOT, assert_same, cnn, images, normal, python, served, unet

X, NAMES = images(5)[0], ("mean", "total", "aleatoric", "epistemic")
WIDE = {"posterior": bc.posteriors.MeanField(0.05)}


def summaries(predictor, x=X):
    p = predictor.predict_distribution(x)
    return {name: getattr(p, name) for name in NAMES}


@pytest.fixture(scope="module")
def predictors():
    keras.utils.set_random_seed(0)
    classes = bc.BayesianModel(cnn(normalize=True, **WIDE))
    maps = bc.BayesianModel(unet(bc.layers, (6, 6, 2), **WIDE), "gaussian")
    norm = keras.layers.Normalization(mean=[0.5, 0], variance=[2, 3])
    return {
        "masks": bc.BayesianModel(unet(bc.layers, (None, None, 2), 1, **WIDE), "bernoulli").draw(2),
        "normalized": bc.BayesianModel(
            keras.Sequential([keras.Input((6, 6, 2)), norm, cnn()])
        ).draw(2),
        **{f"draws{i}": model.draw(3) for i, model in enumerate([classes, maps])},
        **{
            f"moments{i}": bc.inference.moments(m, images()[0], 0)
            for i, m in enumerate([classes, maps])
        },
    }


@pytest.mark.slow
def test_onnx_files_run_without_tensorflow(predictors, tmp_path):
    volumes = bc.BayesianModel(unet(bc.layers, (4, 4, 4, 1), **WIDE)).draw(2)
    for name, predictor in (predictors | {"volumes": volumes}).items():
        x = normal(3, 4, 4, 4, 1) if predictor is volumes else X
        predictor.export(tmp_path / f"{name}.onnx")
        np.savez(tmp_path / f"{name}.npz", x=x, **summaries(predictor, x))
    code = """
import pathlib, sys, numpy as np, onnxruntime
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    expected, session = np.load(path.with_suffix(".npz")), onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    for n in (0, 1, 3):
        for name, found in zip(names, session.run(None, {"x": expected["x"][:n]})):
            np.testing.assert_allclose(found, expected[name][:n], atol=1e-4, strict=True)
            print("checked")
assert "tensorflow" not in sys.modules
"""
    assert python(code, tmp_path).count("checked") == 7 * 3 * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("name", ["masks", "draws0", "moments0", "moments1"])
def test_saved_models_and_tflite(predictors, name, tmp_path):
    predictor = predictors[name]
    predictor.export(tmp_path / "saved")
    predictor.export(tmp_path / "lite", format="tflite")
    lite = tf.lite.Interpreter(str(tmp_path / "lite")).get_signature_runner()
    assert_same([served(tmp_path / "saved", X), lite(x=X)], [summaries(predictor)] * 2, 1e-4)


@pytest.mark.parametrize("is_joined", [False, True])
def test_onnx_holds_an_alarm_that_leaves_some_weights_unread(is_joined, tmp_path):
    import onnxruntime

    net, x = bc.models.mlp(3, 2), normal(40, 3)
    draws = bc.BayesianModel(bc.convert(net)).draw(2)
    p = draws.predict_distribution(x[:20]) if is_joined else None
    novelty = bc.Novelty(net, x).calibrate(x[:20], p)
    draws.export(tmp_path / "model.onnx", novelty=novelty)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert {each.name for each in session.get_outputs()} == {*NAMES, "novelty", "p_value"}
    p = draws.predict_distribution(x[20:]) if is_joined else None
    expected = novelty.score(x[20:], p), novelty.p_value(x[20:], p)
    assert_same(session.run(["novelty", "p_value"], {"x": x[20:]}), list(expected), 1e-4)


def test_a_format_that_lacks_an_op_says_so(tmp_path):
    layers = [keras.layers.Lambda(tf.math.lgamma), bc.layers.Dense(2)]
    draws = bc.BayesianModel(keras.Sequential([keras.Input((2,)), *layers])).draw(2)
    with pytest.raises(ValueError, match=r"no ops for \['Lgamma'\]"):
        draws.export(tmp_path / "model.onnx", format="onnx")
    plain = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(2)])
    flex = bc.inference.dropout(plain, likelihood="categorical", draws=2)
    with pytest.raises(ValueError, match="TFLite has no ops of its own"):
        flex.export(tmp_path / "model.tflite", int8=normal(4, 2))
    with pytest.raises(ValueError, match="`format` must be one of"):
        draws.export(tmp_path / "model", format="torch")
    assert not list(tmp_path.iterdir())


def test_the_example_service_answers_many_clients(predictors):
    fast = predictors["moments0"]
    server = runpy.run_path(ROOT / "examples/serve.py")["make_server"](fast, 0)

    def ask(x):
        connection = http.client.HTTPConnection(*server.server_address, timeout=60)
        connection.request("POST", "/", json.dumps({"x": x.tolist()}))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with server, ThreadPoolExecutor(4) as pool:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        *answers, refusal = pool.map(ask, [*X[:, None], X[0]])
        server.shutdown()
    assert_same(np.concatenate([reply["mean"] for _, reply in answers]), summaries(fast)["mean"])
    assert (refusal[0], "batch axis" in refusal[1]["error"]) == (400, True)
