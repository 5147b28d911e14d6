"""Sets, masks, thresholds and intervals in an exported file equal the library's."""

import json
import zipfile

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv import calibration
from tests.helpers import normal, slow

pytestmark = [
    pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated"),
    pytest.mark.filterwarnings("ignore:The level of"),
]
FORMATS = ["saved_model", *slow("onnx", "tflite")]
WIDE = {"posterior": bc.posteriors.MeanField(0.1)}


def run(path, x):
    """The file's outputs by name, and its schema."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(names, {"x": x}), strict=True))
        return outputs, session.get_modelmeta().custom_metadata_map["schema.json"]
    if path.suffix == ".tflite":
        outputs = tf.lite.Interpreter(str(path)).get_signature_runner()(x=x)
        return outputs, zipfile.ZipFile(path).read("schema.json")
    loaded = tf.saved_model.load(path)
    return loaded.serve(x), (path / "assets.extra/schema.json").read_text()


def by_position(shape, likelihood, draws=3):
    keras.utils.set_random_seed(0)
    layout = "channels_first" if likelihood.axis == 1 else "channels_last"
    conv = getattr(bc.layers, f"Conv{len(shape) - 1}D")(3, 1, data_format=layout, **WIDE)
    return bc.BayesianModel(keras.Sequential([keras.Input(shape), conv]), likelihood).draw(draws, 0)


def sampled_labels(p):
    gumbel = np.random.default_rng(0).gumbel(size=p.class_log_probs.shape)
    return (p.class_log_probs + gumbel).argmax(-1)


@pytest.fixture(scope="module")
def fitted():
    x = np.float32([100, 0.01] * normal(300, 2) + [5000, 0])
    y = np.array(["high", "low", "mid"])[(x[:, 0] > 4950).astype(int) + (x[:, 1] > 0)]
    return bc.fit(None, x[:200], y[:200], steps=50, members=3, seed=0, verbose=False), x, y


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"per_class": True}, {"score": "aps"}], ids=str)
def test_sets_of_a_mixture_on_raw_inputs(fitted, options, format, tmp_path):
    predictor, x, y = fitted
    sets = calibration.ConformalSets(predictor.held_out, y[:200], **options)
    predictor.export(path := tmp_path / f"model.{format}", sets=sets)
    # TFLite's interpreter cannot hand back an empty array.
    for rows in [x[200:], x[:1], x[:0]][: 2 if format == "tflite" else 3]:
        outputs, schema = run(path, rows)
        expected = (
            sets(predictor.predict_distribution(rows)) if len(rows) else np.ones((0, 3), bool)
        )
        np.testing.assert_array_equal(outputs["set"], expected, strict=True)
    assert json.loads(schema)["classes"] == sets.classes.tolist() == ["high", "low", "mid"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("likelihood", "shape"),
    [
        (bc.likelihoods.Categorical(), (None, None, None, 2)),
        (bc.likelihoods.Bernoulli(), (None, None, None, 2)),
        *(
            pytest.param(k(axis=1), (2, 5, 4), marks=pytest.mark.slow)
            for k in (bc.likelihoods.Categorical, bc.likelihoods.Bernoulli)
        ),
    ],
)
def test_masks_and_sets_by_position(likelihood, shape, format, tmp_path):
    draws, x = by_position(shape, likelihood), 3 * normal(80, *(n or 3 for n in shape))
    y = sampled_labels(p := draws.predict_distribution(x))
    for decision in (
        calibration.ConformalMasks(p[:60], y[:60], 0.7),
        calibration.ConformalSets(p[:60], y[:60], per_class=True),
    ):
        draws.export(path := tmp_path / f"model.{format}", sets=decision)
        expected = decision(p[60:])
        np.testing.assert_array_equal(run(path, x[60:])[0]["set"], expected, strict=True)
        assert 0.2 < expected.mean() < 0.9


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["Gaussian", "Poisson"])
def test_intervals_of_each_step_and_of_other_lengths(name, format, tmp_path):
    likelihood = bc.likelihoods.Gaussian(0.5) if name == "Gaussian" else bc.likelihoods.Poisson()
    draws, x = by_position((None, 2), likelihood), normal(60, 4, 2)
    y = np.random.default_rng(0).poisson(np.arange(1, 13).reshape(4, 3), (60, 4, 3))
    intervals = calibration.ConformalIntervals(draws.predict_distribution(x), y, per_output=True)
    draws.export(path := tmp_path / f"model.{format}", intervals=intervals)
    for rows in (x[:5], x[:5, :3]):
        outputs, expected = run(path, rows)[0], intervals(draws.predict_distribution(rows))
        np.testing.assert_allclose([outputs["low"], outputs["high"]], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_thresholds_and_intervals_of_two_outputs(format, tmp_path):
    inputs, x = keras.Input((2,)), normal(200, 2)
    heads = {name: bc.layers.Dense(2, **WIDE)(inputs) for name in ("signs", "size")}
    likelihoods = {"signs": "bernoulli", "size": bc.likelihoods.Gaussian(1.0)}
    draws = bc.BayesianModel(keras.Model(inputs, heads), likelihoods).draw(3, 0)
    p = draws.predict_distribution(x)
    flags = calibration.Thresholds(p["signs"], sampled_labels(p["signs"]), [0.9, 0.5])
    intervals = calibration.ConformalIntervals(p["size"], x)
    path = tmp_path / f"model.{format}"
    draws.export(path, sets={"signs": flags}, intervals={"size": intervals})
    outputs = run(path, x)[0]
    np.testing.assert_array_equal(outputs["signs_set"], flags(p["signs"]))
    np.testing.assert_allclose(outputs["size_high"], intervals(p["size"])[1], 1e-4, 1e-5)
    with pytest.raises(ValueError, match="`sets` must say which output"):
        draws.export(path, sets=flags)
    with pytest.raises(ValueError, match="`sets` must be a `ConformalSets`"):
        draws.export(path, sets={"size": flags})


@pytest.mark.filterwarnings("ignore:A level of")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("likelihood", [bc.likelihoods.Gaussian(0.5), bc.likelihoods.Poisson()])
def test_an_output_with_too_few_targets_gets_endless_intervals(likelihood, format, tmp_path):
    draws, x = by_position((None, 2), likelihood), normal(60, 4, 2)
    p, known = draws.predict_distribution(x), np.ones((60, 4, 3))
    known[1:, :, 0] = 0
    intervals = calibration.ConformalIntervals(p, known, mask=known, per_output=True)
    draws.export(path := tmp_path / f"model.{format}", intervals=intervals)
    high = run(path, x)[0]["high"]
    assert np.all(high[..., 0] > 1e30)
    np.testing.assert_allclose(high[..., 1:], intervals(p)[1][..., 1:], 1e-4, 1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_tied_scores_of_a_very_sure_network(format, tmp_path):
    draws = by_position((1, 2), bc.likelihoods.Bernoulli())
    rng = np.random.default_rng(0)
    x, y = np.float32(500 * rng.integers(-1, 2, (300, 1, 2))), rng.random((300, 1, 3)) < 0.4
    p = draws.predict_distribution(x)
    for decision in (
        calibration.ConformalMasks(p, y),
        calibration.ConformalSets(p, y, score="aps"),
    ):
        draws.export(path := tmp_path / f"model.{format}", sets=decision)
        np.testing.assert_array_equal(run(path, x)[0]["set"], decision(p))


def test_masks_of_padded_sequences_are_refused(tmp_path):
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), bc.layers.Dense(1)]
    net = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
    draws, x = bc.BayesianModel(net, "bernoulli").draw(2), np.tile(np.arange(8)[::-1], (20, 1))
    masks = calibration.ConformalMasks(draws.predict_distribution(x), x > 3)
    with pytest.raises(ValueError, match="a network that masks its padding"):
        draws.export(tmp_path / "model", sets=masks)


def test_sets_of_other_classes_are_refused(fitted, tmp_path):
    other = bc.likelihoods.Categorical(classes=["low", "mid", "high"])
    sets = calibration.ConformalSets(
        bc.Prediction.from_outputs(normal(1, 20, 3), other), ["low"] * 20
    )
    with pytest.raises(ValueError, match="held-out classes"):
        fitted[0].export(tmp_path / "model", sets=sets)
    assert not any(tmp_path.iterdir())


def test_a_file_whose_sets_differ_is_not_written(fitted, tmp_path, monkeypatch):
    predictor, x, y = fitted
    sets = calibration.ConformalSets(predictor.held_out, y[:200])
    wrong = bc.prediction.in_graph.class_log_probs
    monkeypatch.setattr(bc.prediction.in_graph, "class_log_probs", lambda *a: -wrong(*a))
    with pytest.raises(ValueError, match="its `set` is off"):
        predictor.export(tmp_path / "model", sets=sets, check=x)


@pytest.mark.slow
def test_a_tflite_file_grows_only_by_the_weights_of_more_draws(tmp_path):
    rests, x = [], normal(2, 5, 2)
    for count in (12, 120):
        draws = by_position((None, 2), bc.likelihoods.Categorical(), count)
        draws.export(path := tmp_path / "model.tflite")
        np.testing.assert_allclose(
            run(path, x)[0]["mean"], draws.predict_distribution(x).mean, atol=1e-5
        )
        rests.append(path.stat().st_size - sum(w.numpy().nbytes for w in draws.weights.values()))
    assert abs(rests[1] - rests[0]) < 100
