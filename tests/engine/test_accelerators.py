"""What a GPU's first run needs, as far as XLA, or forcing its branch, can show it on a CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import bayesconv as bc
from bayesconv.inference.mcmc.chains import Sampler, run_chains
from bayesconv.ops import support
from bayesconv.training import guard
from tests.helpers import cnn, images, normal


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(support, "default_device", lambda: "GPU")


def operations(function, *args):
    return (
        tf.function(function, autograph=False).get_concrete_function(*args).graph.get_operations()
    )


@pytest.mark.slow
def test_members_validate_and_predict_under_xla():
    net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2, members=3)])
    model, x = bc.BayesianModel(net), normal(16, 3)
    model.compile("adam", jit_compile=True)
    logs = model.fit(x, x[:, 0] > 0, validation_split=0.5, verbose=0).history
    assert np.isfinite(logs["val_nll"]).all()
    assert np.allclose(np.sum(tf.function(model, jit_compile=True)(x), 1), 1)


def test_the_guard_looks_for_a_fault_among_floats():
    watching = guard.Guard()
    ops = operations(lambda y: watching.record(y, loss=y[0] > 0), tf.ones(2))
    (search,) = (op for op in ops if op.type == "ArgMax")
    assert search.inputs[0].dtype == tf.float32
    built = kernels.get_registered_kernels_for_op("ArgMax").kernel
    for device in {kernel.device_type for kernel in built}:
        own = (c for k in built if k.device_type == device for c in k.constraint if c.name == "T")
        assert any(tf.float32.as_datatype_enum in c.allowed_values.list.type for c in own)


def test_replicas_pool_their_statistics_in_floats(monkeypatch):
    context, seen = type(tf.distribute.get_replica_context()), []
    monkeypatch.setattr(
        context, "all_reduce", lambda _, op, v: seen.extend(keras.tree.flatten(v)) or v
    )
    guard.pool(guard.read([keras.Variable(1.0)]), tf.constant(4))
    assert [each.dtype for each in seen] == [tf.float32] * 2


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_copies_of_recurrent_layers_do_without_cudnn(kind):
    recurrent = keras.layers.Bidirectional(kind(2))
    model = keras.Sequential([keras.Input((4, 1)), recurrent, keras.layers.Dense(2)])
    draws = bc.Draws(model, {"1/bias": normal(2, 2)})
    copy = draws.network.layers[0]
    assert [layer.use_cudnn for layer in (copy.forward_layer, copy.backward_layer)] == [False] * 2
    assert recurrent.forward_layer.use_cudnn == "auto"


def test_samplers_run_without_tf32():
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []

    class Still(Sampler):
        def step(self, target, state, index, seed):
            seen.append(is_on())
            return state

    run_chains(bc.inference.LogPosterior(bc.BayesianModel(cnn()), *images()), Still(), [1], 1)
    assert (seen, is_on()) == ([False], True)


def test_a_gpu_runs_the_trunk_once_for_all_draws(gpu):
    layers = [keras.layers.Conv2D(16, 3), bc.layers.Conv2D(16, 3), bc.layers.Conv2D(2, 1)]
    draws = bc.BayesianModel(keras.Sequential([keras.Input((32, 32, 1)), *layers])).draw(32)
    assert draws._runner.plan(np.zeros((1000, 32, 32, 1), "float32"), None)[0] == 32


def test_a_trace_under_a_cpu_scope_takes_the_cpus_lowering(gpu):
    def device():
        return tf.function(support.device_of, autograph=False)(tf.ones(1))

    with tf.device("CPU"):
        assert device() == "CPU"
    assert device() == "GPU"
