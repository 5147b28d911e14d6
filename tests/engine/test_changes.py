"""No trace outlives a change to the network, and traces do not pile up."""

import gc
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.engine.recording import Recording
from tests.helpers import assert_same, compiled, normal

stock = keras.layers
X = normal(6, 4)


def by_hand(model, features=X, activation=lambda y: y, place="1"):
    """The mean output of a last dense layer under the model's draws for the seed 0."""
    w = bc.draw_weights(model, 3, seed=0)
    return np.mean(activation(features @ w[f"{place}/kernel"] + w[f"{place}/bias"][:, None]), 0)


def predicted(model, x=X):
    return model.predict(x, draws=3, seed=0)


def regression(*layers):
    return compiled(keras.Sequential([keras.Input((4,)), *layers, bc.layers.Dense(3)]), "gaussian")


@pytest.mark.parametrize("how", ["load_weights", "adapt"])
def test_a_normalization_is_read_anew(how, tmp_path):
    model, other, data = regression(stock.Normalization()), regression(stock.Normalization()), X * 9
    predicted(model)
    (other if how == "load_weights" else model).network.layers[0].adapt(data)
    if how == "load_weights":
        other.network.save_weights(tmp_path / "a.weights.h5")
        model.network.load_weights(tmp_path / "a.weights.h5")
    assert_same(predicted(model), by_hand(model, (X - data.mean(0)) / data.std(0)), 1e-4)


def test_a_new_activation_is_used():
    model = regression(stock.Identity())
    predicted(model)
    model.network.layers[1].activation = keras.activations.tanh
    assert_same(predicted(model), by_hand(model, activation=np.tanh))


def test_an_error_is_forgotten_with_its_cause():
    model = bc.BayesianModel(keras.Sequential([keras.Input((4,)), bc.layers.Dense(3, "softmax")]))
    with pytest.raises(ValueError, match="must end in logits"):
        predicted(model)
    model.network.layers[0].activation = keras.activations.linear
    assert_same(predicted(model), by_hand(model, activation=tf.nn.softmax, place="0"))


def test_a_new_dtype_policy_is_used():
    model = regression(stock.Activation("linear"))
    exact = predicted(model)
    model.network.layers[0].dtype_policy = "mixed_bfloat16"
    assert_same(predicted(model), by_hand(model, np.float32(tf.cast(X, tf.bfloat16))))
    assert np.abs(predicted(model) - exact).max() > 1e-4


FACTOR = 1.0


class Scaled(stock.Layer):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.settings, self.array = {"factor": 1.0}, np.ones(4, "float32")
        self.bare = tf.Variable(1.0)

    def call(self, x):
        return x * self.factor * self.settings["factor"] * self.array * self.bare * FACTOR


@pytest.mark.slow
@pytest.mark.parametrize(
    "double",
    [
        lambda layer, patch: setattr(layer, "factor", 2.0),
        lambda layer, patch: patch.setattr(Scaled, "factor", 2.0),
        lambda layer, patch: patch.setitem(globals(), "FACTOR", 2.0),
        lambda layer, patch: layer.settings.update({"factor": 2.0}),
        lambda layer, patch: layer.array.fill(2.0),
        lambda layer, patch: layer.bare.assign(2.0),
        lambda layer, patch: setattr(layer, "call", lambda x: 2 * x),
    ],
    ids=["attribute", "class", "global", "dict", "array", "tf.Variable", "method"],
)
def test_any_setting_of_a_custom_layer_is_read_anew(double, monkeypatch):
    model = regression(layer := Scaled())
    assert_same(predicted(model), by_hand(model))
    double(layer, monkeypatch)
    assert_same(predicted(model), by_hand(model, 2 * X))


def test_evaluate_follows_a_change_too():
    net = keras.Sequential([keras.Input((4,)), Scaled(), bc.layers.Dense(3, posterior="point")])
    model, y = compiled(net, "gaussian", dataset_size=6), normal(6, 3)
    expected = model.evaluate(2 * X, y, verbose=0)
    net.layers[0].factor = 2.0
    assert_same(model.evaluate(X, y, verbose=0), expected)


def test_a_repeated_call_traces_once_and_compiles_nothing():
    calls = []

    class Noting(stock.Layer):
        def call(self, x):
            calls.append(x.shape)
            return x + 1

        def compute_output_shape(self, shape):
            return shape

    model = regression(Noting())
    predicted(model)
    calls.clear()
    model.network.layers[1].weights[0].assign(np.ones((4, 3)))
    assert_same(predicted(model, X[:5]), by_hand(model, X[:5] + 1))
    assert len(calls) == 1
    (draws := model.draw(3)).predict_distribution(X)
    draws.predict_distribution(X[:2])
    assert len(calls) == 2


def test_an_unchanged_network_of_known_layers_is_not_even_traced(monkeypatch):
    model = regression(stock.Dropout(0.5), stock.Normalization(mean=0.0, variance=1.0))
    model.fit(X, normal(6, 3), verbose=0)
    predicted(model)
    monkeypatch.setattr(Recording, "__init__", lambda *_: pytest.fail("It was traced."))
    model.fit(X, normal(6, 3), verbose=0)
    assert_same(predicted(model), by_hand(model, place="2"))


@pytest.mark.parametrize(
    "factor",
    [
        np.ones,
        lambda n: [1.0] * n,
        lambda n: tf.Variable(tf.ones(n)),
        lambda n: pd.Series([1.0] * n),
    ],
    ids=["array", "list", "tf.Variable", "unknown kind"],
)
def test_what_a_known_layer_holds_is_read_anew(factor):
    model = regression(layer := stock.Rescaling(1.0))
    vars(layer)["scale"] = scale = factor(4)
    assert_same(predicted(model), by_hand(model))
    if isinstance(scale, tf.Variable):
        scale.assign(2 * scale)
    else:
        scale[:] = [2.0] * 4
    assert_same(predicted(model), by_hand(model, 2 * X))


def test_a_constant_in_the_graph_and_a_new_layer_are_noticed():
    inputs, factor = keras.Input((4,)), np.ones(4, "float32")
    inner = keras.Model(inputs, inputs * factor)
    predicted(model := regression(inner))
    factor.fill(2)
    assert_same(predicted(model), by_hand(model, np.asarray(inner(X))))
    model.network.add(stock.Activation("tanh"))
    assert_same(predicted(model), by_hand(model, np.asarray(inner(X)), np.tanh))


def test_a_replaced_method_of_a_known_class_is_noticed(monkeypatch):
    predicted(model := regression(stock.Identity()))
    monkeypatch.setattr(stock.Identity, "call", lambda self, inputs: 2 * inputs)
    assert_same(predicted(model), by_hand(model, 2 * X))


def test_the_graphs_of_a_network_go_with_it():
    predicted(model := regression(Scaled()))
    network = weakref.ref(model.network)
    del model
    gc.collect()
    assert network() is None


@pytest.mark.slow
def test_many_input_shapes_leave_a_bounded_number_of_graphs():
    draws = bc.BayesianModel(
        keras.Sequential([keras.Input((None, 1)), bc.layers.Conv1D(2, 1)])
    ).draw(2)

    def graphs_after(lengths):
        for length in lengths:
            draws.predict_distribution(normal(2, length, 1))
        gc.collect()
        return sum(
            isinstance(item, tf.Graph) for item in gc.get_objects() if type(item) is not type
        )

    first = graphs_after(range(1, 21))
    assert graphs_after(range(21, 41)) <= first
