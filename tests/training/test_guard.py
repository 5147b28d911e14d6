import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal


class Squashing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = bc.layers.Dense(3)

    def call(self, x):
        return keras.ops.softmax(self.dense(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([bc.layers.Dense(3, activation="softmax")]),
        lambda: keras.Sequential([bc.layers.Dense(3), keras.layers.Softmax()]),
        lambda: keras.Sequential([bc.layers.Dense(3), keras.layers.Activation("sigmoid")]),
        Squashing,
    ],
)
def test_probabilities_are_refused_where_logits_are_expected(make):
    with pytest.raises(ValueError, match="must end in logits"):
        compiled(make()).fit(normal(6, 2), np.arange(6) % 3)
    with pytest.raises(ValueError, match="must end in logits"):
        compiled(make()).predict(normal(6, 2))


def test_bad_arrays_are_refused_before_any_step():
    model, (x, y) = compiled(cnn()), images()
    for bad, message in [
        ((x, y + 1), r"`y` must be class indices.*\[3\] in example 2"),
        ((x, y - 0.5), "`y` must be class indices"),
        ((x, np.ones((24, 3))), "one-hot rows"),
        ((x, np.eye(4)[y]), r"y.shape=\(24, 4\)"),
        ((x, y[1:]), r"sizes \[24, 23\]"),
        ((x, y.astype(str)), "must be numeric"),
        ((np.where(x > 1.5, np.nan, x), y), "`x` must be finite"),
        ((x,), "y=None"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*bad, verbose=0)
    with pytest.raises(ValueError, match=r"y.shape=\(24,\)"):
        compiled(cnn(), "gaussian").fit(x, y)
    with pytest.raises(ValueError, match="draws=0"):
        bc.BayesianModel(cnn(), draws=0)
    with pytest.raises(ValueError, match="likelihood='softmax'"):
        bc.BayesianModel(cnn(), "softmax")
    assert model.optimizer.iterations == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"steps_per_execution": 3}, {"run_eagerly": True}]
)
def test_a_bad_step_changes_nothing(options):
    layers = [bc.layers.Conv2D(2, 3), keras.layers.Lambda(keras.ops.square)]
    layers += [keras.layers.BatchNormalization(), bc.layers.BatchNormalization()]
    net = keras.Sequential(
        [keras.Input((6, 6, 2)), *layers, keras.layers.Flatten(), bc.layers.Dense(3)]
    )
    model, (x, y) = bc.BayesianModel(net, dataset_size=24), images()
    model.compile("adam", **options)

    def fit(*batches):
        stream = tf.data.Dataset.from_tensor_slices(
            tuple(map(np.stack, zip(*batches, strict=True)))
        )
        model.fit(stream, shuffle=False, verbose=0)

    def state():
        return [variable.numpy() for variable in model.weights + model.optimizer.variables]

    for bad, error, message in [
        ((x * np.nan, y), ValueError, "`x` must be finite"),
        ((x, y + 5), ValueError, "`y` must be class indices.*5.0 to 7.0"),
        ((x * 1e30, y), FloatingPointError, "not finite. Likely cause"),
    ]:
        fit((x, y))
        before = state()
        with pytest.raises(error, match=message):
            fit(bad, (x, y))
        assert_same(state(), before, 0)
    assert model.optimizer.iterations == 3


def test_evaluate_refuses_bad_labels():
    model, (x, y) = compiled(cnn(), dataset_size=24), images()
    with pytest.raises(ValueError, match="`y` must be class indices"):
        model.evaluate(x, y + 1, verbose=0)
