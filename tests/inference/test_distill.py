"""A student answers as its teacher does, on inputs that neither has seen."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import spearmanr

import bayesconv as bc
from bayesconv.inference.distillation import distill, training
from bayesconv.network import table
from tests.helpers import assert_same, normal, served, slow
from tests.predictors.test_calls import Broadened

layers, NAMES = keras.layers, ("mean", "total", "aleatoric", "epistemic")


@pytest.fixture(autouse=True, scope="module")
def few_inputs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distill, "_MOST_INPUTS", 3000)
        yield


def teacher(net, likelihood, spread=0.15):
    """Eight draws about the network's weights."""
    each = enumerate(table.ordinary_variables(net).items())
    weights = {k: v.numpy() + spread * normal(8, *v.shape, seed=i) for i, (k, v) in each}
    return bc.Draws(net, weights, likelihood)


def mlp(outputs, hidden=32, last=None):
    made = [keras.Input((3,)), layers.Dense(hidden, "tanh"), layers.Dense(outputs, last)]
    return keras.Sequential(made)


def maps(outputs, layout="channels_last"):
    shape = (None, 1) if layout == "channels_last" else (1, None)
    options = {"padding": "same", "data_format": layout}
    made = [
        layers.Conv1D(24, 3, activation="relu", **options),
        layers.Conv1D(outputs, 1, **options),
    ]
    return keras.Sequential([keras.Input(shape), *made])


class Subclass(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = mlp(3)

    def call(self, x):
        return self.inner(x)


def called(net):
    net(normal(2, 3))
    return net


def student_of(draws, x, steps=1500, **options):
    return bc.inference.distill(draws, x, steps=steps, seed=0, verbose=False, **options)


def assert_learned(ours, theirs):
    """A single draw's mean is off by the draws' deviation; the student is to be well within it."""
    assert np.mean((ours.mean - theirs.mean) ** 2) < 0.1 * theirs.epistemic_variance.mean()
    assert spearmanr(ours.epistemic.ravel(), theirs.epistemic.ravel())[0] > 0.7
    for name in NAMES[1:]:
        assert getattr(ours, name).shape == getattr(theirs, name).shape
        assert getattr(ours, name).mean() == pytest.approx(getattr(theirs, name).mean(), rel=0.2)


CASES = {
    "classes": (lambda: mlp(3), "categorical", (3,)),
    "values": (lambda: mlp(2), bc.likelihoods.Gaussian([0.5, 2.0], outputs=2), (3,)),
    "labels": (lambda: mlp(2), "bernoulli", (3,)),
    "noise": (lambda: mlp(2), "heteroscedastic", (3,)),
    "counts": (lambda: mlp(1), "poisson", (3,)),
    "masks": (lambda: maps(2), "categorical", (9, 1)),
    "channels_first": (lambda: maps(2, "channels_first"), bc.likelihoods.Bernoulli(axis=1), (1, 9)),
    "subclass": (lambda: called(Subclass()), "categorical", (3,)),
}


@pytest.mark.parametrize("name", [*list(CASES)[:2], *slow(*list(CASES)[2:])])
def test_it_learns_the_mean_and_both_uncertainties(name):
    make, likelihood, shape = CASES[name]
    draws, x = teacher(make(), likelihood), normal(300, *shape, seed=1)
    student = student_of(draws, normal(500, *shape))
    assert_learned(ours := student.predict_distribution(x), draws.predict_distribution(x))
    assert student.diagnostics["rank_correlation"] > 0.7
    assert_same(pickle.loads(pickle.dumps(student)).predict_distribution(x).total, ours.total)


@pytest.mark.slow
def test_a_smaller_student_takes_raw_units_and_is_left_untouched():
    ends = layers.Normalization(mean=500, variance=100**2), layers.Rescaling(1000, 7000)
    inner = teacher(mlp(1), "gaussian")
    net = keras.Sequential([keras.Input((3,)), ends[0], *inner.network.layers, ends[1]])
    weights = {f"{int(key[0]) + 1}{key[1:]}": w for key, w in inner.weights.items()}
    draws, small = bc.Draws(net, weights, bc.likelihoods.Gaussian(50.0)), mlp(1, hidden=24)
    x, before = 500 + 100 * normal(800, 3), small.get_weights()
    student = student_of(draws, x[:500], 4000, student=small)
    assert_learned(*(each.predict_distribution(x[500:]) for each in (student, draws)))
    assert_same(small.get_weights(), before, 0)


@pytest.mark.slow
def test_several_inputs_and_outputs_from_a_dataset():
    inputs = {"b": keras.Input((1,), name="b"), "a": keras.Input((2,), name="a")}
    hidden = layers.Dense(32, "tanh")(layers.Concatenate()([inputs["a"], inputs["b"]]))
    net = keras.Model(inputs, {"size": layers.Dense(1)(hidden), "kind": layers.Dense(3)(hidden)})
    draws = teacher(net, {"size": bc.likelihoods.Gaussian(1.0), "kind": "categorical"})
    x, new = ({"a": normal(500, 2, seed=i), "b": normal(500, 1, seed=i + 2)} for i in (0, 1))
    student = student_of(draws, tf.data.Dataset.from_tensor_slices(x).batch(64), 3000)
    ours, theirs = student.predict_distribution(new), draws.predict_distribution(new)
    for name in ("size", "kind"):
        assert_learned(ours[name], theirs[name])


def test_augmentation_rests_in_a_student():
    net = keras.Sequential([keras.Input((4, 4, 1)), layers.RandomZoom(0.5), layers.Flatten()])
    net.add(layers.Dense(2))
    x = normal(9, 4, 4, 1)
    student = bc.inference.Student(net, bc.likelihoods.Gaussian(1.0))
    assert_same(student.predict_distribution(x).mean, net(x, training=False)[:, :1], 1e-4)


def test_a_student_does_not_start_from_a_dead_member():
    draws, x = teacher(mlp(3), "categorical", spread=0.03), normal(300, 3, seed=1)
    weights = {key: np.concatenate([0 * w[:1], w[1:]]) for key, w in draws.weights.items()}
    draws = bc.Draws(draws.network, weights)
    ours, theirs = (p.predict_distribution(x) for p in (student_of(draws, x, 200), draws))
    assert np.mean(ours.labels == theirs.labels) > 0.9


def test_a_rate_that_wrecks_the_student_is_lowered(monkeypatch):
    monkeypatch.setattr(training, "_RATE_LIMITS", (3.0, 3.0))
    draws, x = teacher(mlp(3), "categorical"), normal(300, 3, seed=1)
    ours, theirs = (p.predict_distribution(x) for p in (student_of(draws, normal(500, 3)), draws))
    assert np.mean((ours.mean - theirs.mean) ** 2) < 0.5 * theirs.epistemic_variance.mean()


def test_a_student_of_masks_calibrates_tiles_and_explains():
    x, long = normal(200, 9, 1), normal(1, 90, 1)
    student = student_of(teacher(maps(2), "categorical"), x, 100)
    y = np.argmax(
        3 * student(x)[0, ..., :2] + np.random.default_rng(0).gumbel(size=(200, 9, 2)), -1
    )
    calibrated = student.calibrate(x, y)
    assert calibrated.diagnostics["temperature"] == pytest.approx(1 / 3, rel=0.25)
    whole = calibrated.predict_distribution(long)
    assert_same(calibrated.predict_distribution(long, tile=32).epistemic, whole.epistemic)
    move = 1e-3 * normal(1, 90, 1, seed=1)
    up, down = (calibrated.predict_distribution(long + a).epistemic.sum() for a in (move, -move))
    slope = np.sum(bc.saliency(calibrated, long, "epistemic") * move)
    assert slope == pytest.approx((up - down) / 2, rel=0.1)


def test_the_calibration_of_a_users_likelihood_is_kept_and_saved(tmp_path):
    x = normal(200, 3)
    draws = teacher(mlp(1), Broadened()).calibrate(x, 9 * normal(200, 1, seed=1))
    student_of(draws, x, 20).save(tmp_path / "student.h5")
    loaded = bc.inference.Student.load(
        tmp_path / "student.h5", custom_objects={"Broadened": Broadened}
    )
    found = loaded.predict_distribution(x).aleatoric
    assert found.min() > 20
    assert_same(found, draws.predict_distribution(x).aleatoric, 1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("name", ["classes", "values", "masks"])
def test_exports_agree_with_the_live_student(name, tmp_path):
    import onnxruntime

    make, likelihood, shape = CASES[name]
    x, spec = normal(300, *shape), tf.TensorSpec([None, *shape])
    student = student_of(teacher(make(), likelihood), x, 200)
    for path in ("served", "float.tflite", "student.onnx"):
        student.export(tmp_path / path, spec)
    student.export(tmp_path / "int8.tflite", spec, int8=x)
    p = student.predict_distribution(x)
    expected = {name: getattr(p, name) for name in NAMES}
    exact, rounded = (tf.lite.Interpreter(str(tmp_path / f"{n}.tflite")) for n in ("float", "int8"))
    onnx = onnxruntime.InferenceSession(tmp_path / "student.onnx").run(NAMES, {"x": x})
    found = [served(tmp_path / "served", x), exact.get_signature_runner()(x=x)]
    assert_same([*found, dict(zip(NAMES, onnx, strict=True))], [expected] * 3, 1e-4)
    assert_same(rounded.get_signature_runner()(x=x), expected, 0.06)
    assert any(each["dtype"] == np.int8 for each in rounded.get_tensor_details())


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    draws, x = teacher(mlp(3), "categorical"), normal(20, 3)
    for arguments, options, message in [
        ((mlp(3), x), {}, "`draws` must be `Draws` of two draws or more"),
        ((draws, x[:1]), {}, "`x` must hold two examples"),
        ((draws, x), {"steps": 3}, "`steps` must"),
        ((draws, x), {"student": mlp(2)}, "`student` must have outputs of the teacher's shapes"),
        ((draws, np.where(x > 1, np.nan, x)), {}, "`x` must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            bc.inference.distill(*arguments, **options)
    with pytest.raises(ValueError, match="`format` must be 'tflite' for `int8`"):
        draws.export(tmp_path / "draws.onnx", int8=x)
