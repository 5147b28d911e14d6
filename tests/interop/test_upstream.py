"""Each test names one behaviour of Keras, TensorFlow or TFP on which `interop` rests."""

import contextlib
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from bayesconv.interop import decay, epochs, internals, optimizers, patching, running, workers
from bayesconv.interop.copying import Copier
from bayesconv.interop.scope import Scope, is_seed_state
from tests.helpers import assert_same, normal

L, X = keras.layers, normal(4, 3)


def dense(**options):
    return keras.Sequential([keras.Input((3,)), L.Dense(2, **options)])


def test_an_empty_model_has_all_the_bookkeeping_of_a_layer():
    (layer := keras.Layer()).own = [1]
    assert list(internals.attributes(layer)) == ["own"]


def test_a_build_config_holds_the_input_shapes_after_loading_too():
    class Twice(keras.Model):
        def call(self, x):
            return 2 * x

    (model := Twice())(X)
    (loaded := Twice()).build_from_config(model.get_build_config())
    assert [tuple(internals.input_shapes(each)) for each in (model, loaded)] == [(4, 3)] * 2


def test_a_step_of_keras_ops_is_an_object_of_a_class_named_after_it():
    model = keras.Model(x := keras.Input((3,)), L.ReLU()(keras.ops.tanh(x)))
    assert list(map(internals.op_name, model.operations)) == [None, "Tanh", None]


def test_a_layer_remembers_its_remat_scope_and_asks_a_method_to_apply_it():
    with keras.RematScope("full"):
        layer = L.ReLU()
    assert [internals.is_rematerialized(each) for each in (layer, L.ReLU())] == [True, False]
    patching.patch(layer, "rematerialized_call", lambda *_, **__: lambda *_, **__: tf.ones(1))
    assert_same(layer(X), np.ones(1))


def test_remat_is_a_custom_gradient_whose_op_takes_the_results_and_then_the_arguments():
    traced = tf.function(keras.remat(lambda x: (2 * x, 3 * x)), autograph=False)
    graph = traced.get_concrete_function(tf.constant(X)).graph
    (op,) = (op for op in graph.get_operations() if internals.has_custom_gradient(op.node_def))
    assert [each.ref() for each in internals.custom_gradient_arguments(op)] == [
        graph.inputs[0].ref()
    ]


def test_an_optimiser_keeps_its_schedule_and_what_it_spares_outside_its_config():
    theirs, ours = ([keras.Variable([1.0], name=name) for name in "abc"] for _ in range(2))
    optimizer = keras.optimizers.SGD(lambda: 0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(theirs[:1], ["b"])
    optimizers.fresh_copy(optimizer, theirs, ours).apply([tf.zeros(1)] * 3)
    assert np.concatenate(ours).tolist() == [1, 1, 0.5]


def test_an_optimiser_numbers_its_variables_in_the_order_given():
    (optimizer := keras.optimizers.SGD()).build(variables := dense().weights)
    assert [internals.variable_index(optimizer, v.value) for v in variables] == [0, 1]


def test_configs_with_one_id_load_as_one_object(tmp_path):
    class Pair(keras.Model):
        def get_config(self):
            part = internals.shared_config(keras.saving.serialize_keras_object(L.ReLU()), self)
            return {"parts": [part, part]}

        @classmethod
        def from_config(cls, config):
            (new := cls()).parts = keras.saving.deserialize_keras_object(config["parts"])
            return new

    (model := Pair()).built = True
    model.save(tmp_path / "pair.keras")
    first, second = keras.saving.load_model(tmp_path / "pair.keras", {"Pair": Pair}).parts
    assert first is second


def test_tflite_lists_a_foreign_op_under_a_custom_code():
    (module := tf.Module()).run = tf.function(lambda x: tf.linalg.det(x[:3]) + 1, autograph=False)
    trace = module.run.get_concrete_function(tf.constant(X))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([trace], module)
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    assert internals.flex_ops(converter.convert()) == ["MatrixDeterminant"]


def test_keras_looks_a_method_up_on_the_object_at_each_call():
    layer = L.ReLU()
    with patching.patched(layer, "call", lambda x: -x):
        assert patching.has_own_call(layer)
        assert_same([layer(X), Copier()(layer)(X)], [-X, X.clip(0)])
    assert_same(layer(X), X.clip(0))


def test_a_tf_function_keeps_its_python_function():
    class Traced(keras.Layer):
        @tf.function
        def call(self, x):
            return tf.executing_eagerly()

    assert patching.traced_methods(Traced())["call"](X) is True


def test_fit_reads_its_step_anew_after_each_callback():
    model, seen = dense(), []

    @contextlib.contextmanager
    def noting():
        before = int(model.optimizer.iterations)
        yield
        seen.append((before, int(model.optimizer.iterations)))

    begin = lambda batch, logs: batch == 1 and patching.around_next_step(model, noting())  # noqa: E731
    model.compile("sgd", "mse")
    model.fit(
        X,
        X[:, :2],
        1,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=begin)],
    )
    assert seen == [(1, 2)]


def test_a_stateless_scope_is_asked_for_each_read_and_each_assignment():
    kept, passed = keras.Variable(1.0), keras.Variable(1.0)

    class Sevens(Scope):
        def read(self, variable):
            return tf.constant(7.0) if variable is kept else None

        def catch(self, variable, value):
            return variable is kept

    with Sevens():
        passed.assign(kept + passed)
        kept.assign(0.0)
    with keras.StatelessScope([(passed, 2.0)]), Sevens():
        assert float(kept + passed) == 9
    assert (float(kept), float(passed)) == (1, 8)
    assert [is_seed_state(v) for v in (keras.random.SeedGenerator().state, kept)] == [True, False]


def test_a_layer_is_its_attributes_and_a_graph_model_those_and_its_graph():
    model = dense(kernel_regularizer="l2")
    model.compile("adam", "mse")
    copy, expected = Copier()(model), model(X)
    model.set_weights([0 * w for w in model.get_weights()])
    assert_same(copy(X), expected)
    assert (copy.compiled, len(copy.losses)) == (False, 1)
    saved = tf.train.TrackableView(copy).descendants()
    assert not any(v is each for v in model.weights for each in saved)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Lion", "Adafactor"])
def test_every_optimiser_decays_through_one_method(kind):
    variables = [keras.Variable(1.0, name=name) for name in ("theirs", "ours", "other")]
    optimizer = getattr(keras.optimizers, kind)(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=variables[:1])
    decay.spare(variables[1:2])
    optimizer.apply([tf.zeros([])] * 3, variables)
    assert list(map(float, variables)) == [1, 1, 0.5]


def test_a_copy_is_spared_too():
    decay.spare([variable := keras.Variable(1.0)])
    contents = Copier()(variable).value
    keras.optimizers.SGD(1.0, weight_decay=0.5).apply([tf.zeros([])], [contents])
    assert float(contents) == 1


def test_a_variable_that_is_made_symbolically_gets_its_contents_later():
    with keras.StatelessScope():
        variable = keras.Variable("ones", ())
        decay.spare([variable])
    assert decay.is_spared(variable.value)


def test_a_compiled_model_lists_its_losses():
    model = dense()
    model.compile("sgd", "mse")
    model.train_on_batch(X, X[:, :2])
    assert running.elements_in_loss(model) == 2


def test_keras_notes_the_outermost_layer_of_a_call():
    seen = []
    layer = L.Lambda(lambda x: seen.append((running.model(), running.index_of(layer))) or x, (3,))
    (model := keras.Sequential([L.ReLU(), layer]))(X)
    layer(X)
    assert seen[-2][0] is model
    assert seen[-2][1] > 0
    assert seen[-1] == (None, None)


def test_a_train_function_takes_one_step_on_a_python_iterator_of_one_batch():
    model, seen = dense(), []
    model.compile("sgd", "mse", steps_per_execution=3)
    note = partial(
        patching.after_each_step, model, lambda: seen.append(int(model.optimizer.iterations))
    )
    each = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: note())
    model.fit(X[:4], X[:4, :2], batch_size=1, epochs=2, callbacks=[each], verbose=0)
    assert seen == list(range(1, 9))


def test_a_device_scope_around_a_trace_shows_in_the_eager_context():
    name = tf.function(lambda: tf.__internal__.eager_context.get_device_name(), autograph=False)
    with tf.device("CPU"):
        assert b"CPU" in name().numpy()


def test_keras_tells_a_strategy_of_several_workers_by_its_class():
    """`tests/training/test_workers.py` runs the reductions that this avoids."""
    from keras.src.backend.tensorflow.trainer import _collective_all_reduce_multi_worker as is_so

    strategy = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)
    with pytest.raises(AttributeError, match="extended"):
        is_so(strategy)
    assert not is_so(workers.for_keras(strategy))


def test_tfp_calls_the_underscored_methods_of_a_subclass():
    from bayesconv.interop.distributions import WeightDistribution

    methods = {
        "sample": lambda n, seed: tf.ones(n * 6),
        "log_prob": tf.reduce_sum,
        "mean": lambda: 5.0,
    }
    found = WeightDistribution([2], [3], "float32", "Own", **methods)
    assert (found.batch_shape, found.event_shape, found.mean()) == ([2], [3], 5)
    assert found.log_prob(found.sample(4)) == 24
    bare = WeightDistribution([2], [3], "float32", "Own")
    for method in (bare.sample, bare.mean, bare.stddev, partial(bare.log_prob, 0.0)):
        with pytest.raises(NotImplementedError):
            method()


def test_the_batches_of_fit_come_from_an_adapter_that_shuffles_each_epoch():
    rows = np.arange(25)
    options = epochs.as_dataset(
        {"x": rows, "y": -rows, "batch_size": 8, "validation_split": 0.2}, is_endless=True
    )
    batches = [x for x, _ in options["x"].take(2 * options["steps_per_epoch"])]
    assert list(map(len, batches)) == [8, 8, 4] * 2
    first, second = np.concatenate(batches).reshape(2, 20).tolist()
    assert first != sorted(first)
    assert sorted(first) == sorted(second) == list(range(20))
    assert_same(options["validation_data"][:2], (rows[20:], -rows[20:]))
