"""Whatever shortcut is taken, a draw's output is the stock twin's under that draw's weights."""

import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesconv as bc
from bayesconv.engine import executor, passes
from bayesconv.engine.program import Program
from bayesconv.engine.shortcuts import safety
from bayesconv.network import table
from bayesconv.ops import execution, support
from tests.engine import graphs
from tests.helpers import KERAS, assert_same, cnn, images, normal, plain_loop

stock = keras.layers
WIDE = {"posterior": bc.posteriors.MeanField(0.3)}


def check(recipe, folds=True, converts=False):
    """With `converts`, every variable of the twin is made random by `convert`."""
    twin, x = graphs.network(recipe, is_twin=True), graphs.inputs()
    if converts:
        net = bc.convert(twin, include="all", **WIDE)
    else:
        net, variables = graphs.network(recipe), table.ordinary_variables(twin)
        for key, variable in table.ordinary_variables(net).items():
            variables[key].assign(variable)
    weights = bc.draw_weights(net, 3, seed=1)
    expected = plain_loop(twin, x, weights)
    assert np.ptp(expected, 0).max() > 0.01
    policy = dataclasses.replace(execution.BY_DEVICE["CPU"], fold_bytes=np.inf if folds else 0)
    with (
        mock.patch.dict(execution.BY_DEVICE, CPU=policy),
        tempfile.TemporaryDirectory() as folder,
    ):
        assert_same(bc.sample_outputs(net, x, 3, seed=1), expected, 2e-4)
        assert_same(bc.apply(net, x, weights), expected, 2e-4)
        draws = bc.BayesianModel(net, "gaussian").draw(3, seed=1)
        draws.save(path := Path(folder, "draws.h5"))
        custom = {"OnBatchStatistics": graphs.OnBatchStatistics}
        for each in (draws, bc.Draws.load(path, custom_objects=custom)):
            p = each.predict_distribution(x)
            assert_same([p.mean, p.epistemic], [expected.mean(0), expected.var(0)], 2e-4)


@pytest.mark.slow
@settings(max_examples=16)
@given(graphs.recipes, st.booleans(), st.sampled_from([False, False, True]))
def test_random_graphs_equal_the_plain_loop(recipe, folds, converts):
    check(recipe, folds, converts)


@pytest.mark.slow
@pytest.mark.parametrize("step", graphs.AWKWARD)
def test_each_awkward_step_equals_the_plain_loop(step):
    check([("dense", 0), (step, 0)])


@pytest.mark.slow
def test_a_network_of_all_the_plain_steps_takes_the_shortcuts():
    recipe = [("stock conv", 0), *((step, 2) for step in graphs.PLAIN), ([("conv", 0)], 0)]
    program = Program(graphs.network(recipe))
    assert program.can_fold(program.own)
    assert program.split is not None
    check(recipe, folds=False)


# For each condition, a step that it alone keeps from being folded.
GUARDED = {
    "is_listed": "centre",
    "has_ordinary_behaviour": "activation",
    "keeps_the_batch_axis": "vector",
    "avoids_the_batch_axis": "batch softmax",
    "broadcasts_per_example": "lower rank",
    "makes_no_mask": "embedding mask",
    "is_not_pinned": "pinned",
}


@pytest.mark.parametrize("condition", safety.CONDITIONS, ids=lambda c: c.__name__)
def test_each_safety_condition_is_needed(condition, monkeypatch):
    if condition is safety.makes_no_mask and KERAS < (3, 16):
        pytest.skip("an older Keras may make the mask a step, which other conditions refuse")
    monkeypatch.setattr(safety, "CONDITIONS", [c for c in safety.CONDITIONS if c is not condition])
    with pytest.raises((AssertionError, ValueError, tf.errors.InvalidArgumentError)):
        check([("dense", 0), (GUARDED[condition.__name__], 0)])


@pytest.mark.parametrize("step", ["centre", "pinned", "batch norm", "swap axes", "dense"])
def test_training_too_runs_each_draw_on_the_unfolded_batch(step):
    recipe, x = [("dense", 0), (step, 0)], graphs.inputs()
    net, twin = graphs.network(recipe), graphs.network(recipe, is_twin=True)
    for key, variable in table.ordinary_variables(net).items():
        table.ordinary_variables(twin)[key].assign(variable)
    weights = bc.draw_weights(net, 3, seed=1)
    expected = plain_loop(twin, x, weights, training=True)
    assert_same(bc.apply(net, x, weights, training=True), expected, 2e-4)
    step = tf.function(lambda x, weights: bc.apply(net, x, weights, training=True))
    assert_same(step(x, weights), expected, 2e-4)


def test_the_loss_of_several_draws_is_that_of_each_on_its_own():
    def loss(draws):
        inputs = keras.Input((3,))
        hidden = bc.layers.Dense(2, posterior="point", kernel_initializer="ones")(inputs)
        model = bc.BayesianModel(
            keras.Model(inputs, keras.ops.cumsum(hidden, 0)), "gaussian", draws=draws
        )
        model.compile("sgd")
        return model.fit(normal(6, 3), normal(6, 2), shuffle=False, epochs=2, verbose=0).history

    assert_same(loss(3)["loss"], loss(1)["loss"])


@pytest.mark.parametrize("is_known", [True, False])
def test_a_stock_trunk_runs_once_for_all_draws(is_known):
    middle = stock.ReLU() if is_known else graphs.Centre()
    layers = [stock.Conv2D(2, 3), middle, stock.Flatten(), bc.layers.Dense(200)]
    net = keras.Sequential([keras.Input((6, 6, 2)), *layers, bc.layers.Dense(300)])
    runner = executor.Executor(program := Program(net), program.own)
    state = executor.State([tf.constant(variable) for variable in runner.ordinary], {})
    chunk = executor.Chunk(bc.draw_weights(net, 4), tf.zeros((4, 2), tf.int64))

    def three_draws():
        one = runner.per_draw(tf.constant(images(2)[0]), state)
        return [one(keras.tree.map_structure(lambda a, i=i: a[i], chunk)) for i in range(3)]

    graph = tf.function(three_draws, autograph=False).get_concrete_function().graph.as_graph_def()
    functions = {each.signature.name: each.node_def for each in graph.library.function}

    def count(op, nodes):
        calls = [functions[node.attr["f"].func.name] for node in nodes if "f" in node.attr]
        return sum(node.op == op for node in nodes) + sum(count(op, each) for each in calls)

    assert (count("Conv2D", graph.node), count("MatMul", graph.node)) == (1, 6)


def test_a_layer_with_state_runs_for_every_draw():
    counter = tf.Variable(0)

    class Counting(stock.Layer):
        def call(self, x):
            counter.assign_add(tf.shape(x)[0])
            return x + 1

    net = keras.Sequential([keras.Input((3,)), Counting(), bc.layers.Dense(2)])
    before = net.get_config()
    assert bc.sample_outputs(net, normal(4, 3), 10).shape == (10, 4, 2)
    assert counter == 40
    assert net.get_config() == before


def test_a_gpu_would_fold_a_static_number_of_draws(monkeypatch):
    layers = [bc.layers.Conv2D(8, 3, **WIDE) for _ in range(2)]
    net, x = keras.Sequential([keras.Input((16, 16, 2)), *layers]), normal(5, 16, 16, 2)
    expected = bc.sample_outputs(net, x, 4, seed=0)
    monkeypatch.setattr(support, "default_device", lambda: "GPU")
    monkeypatch.setattr(support, "device_of", lambda x: "GPU")
    monkeypatch.setattr(support, "has_groups", lambda x: True)
    with (
        mock.patch.object(passes, "looped") as looped,
        mock.patch.object(tf, "map_fn") as mapped,
        mock.patch.object(passes, "folded", wraps=passes.folded) as folded,
    ):
        assert_same(bc.sample_outputs(net, x, 4, seed=0), expected, 1e-4)
    assert folded.call_args.args[2].draws == 4
    assert not looped.called
    assert not mapped.called


def test_a_layer_may_take_gradients_of_its_own():
    class Slope(stock.Layer):
        def call(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = x**2
            return tape.gradient(y, x)

    head, (x, y) = cnn(**WIDE), images(6)
    net = keras.Sequential([keras.Input((6, 6, 2)), head, Slope()])
    model = bc.BayesianModel(net, dataset_size=6)
    model.compile("sgd")
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(3), shuffle=False, verbose=0)
    weights = {key[2:]: w for key, w in bc.draw_weights(net, 3, seed=0).items()}
    assert_same(bc.sample_outputs(net, x, 3, seed=0), 2 * bc.apply(head, x, weights), 1e-4)
