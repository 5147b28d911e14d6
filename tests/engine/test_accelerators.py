"""What a GPU's first run needs, as far as XLA, or forcing its branch, can show it on a CPU."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import bayesconv as bc
from bayesconv.fitting import muon, rules
from bayesconv.inference.mcmc.chains import Sampler, run_chains
from bayesconv.ops import execution, support
from bayesconv.training import guard
from benchmarks import members, networks
from tests.helpers import assert_same, cnn, images, normal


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


def residual_network(shape=(8, 8, 2)):
    keras.utils.set_random_seed(0)
    return networks.KerasKit(keras).model(lambda k, x: networks.resnet(k, x, blocks=1), shape)


def network_of_blocks():
    inputs = keras.Input((4, 4, 2))
    return keras.Model(inputs, bc.models.convnet((4, 4, 2), 10, width=4)(inputs))


def two_steps(net, rule):
    x, y = members.examples((4, *net.input_shape[1:]))
    ensemble, state = members.trainer_of(net, x, y, 4, rule)
    return ensemble, ensemble.advance(state, 0, 2)


class Plain(rules.Rule):
    """Plain descent, since Adam would blow up the rounding of gradients that are zero."""

    name = "plain"

    def update(self, weights, state, gradient, noise, step):
        return weights - 0.01 * gradient, state


@pytest.fixture
def programs(monkeypatch):
    """The functions that are made for XLA, by the name of what they run."""
    made, traced = {}, execution.Execution.traced

    def noting(self, function, **options):
        result = traced(self, function, **options)
        if options.get("xla"):
            made[getattr(function, "func", function).__name__] = result
        return result

    monkeypatch.setattr(execution.Execution, "traced", noting)
    return made


def compiled_step(programs, ensemble, state):
    """The lines of a step's XLA program."""
    batch = ensemble.task.source.batch(ensemble.task.source.steps("", 0, 1)[0])
    compile_ = programs["_step"].experimental_get_compiler_ir(
        state, tf.constant(0, tf.int64), batch
    )
    return compile_().splitlines()


@pytest.mark.slow
def test_a_step_of_members_is_one_program_that_transposes_no_activation(request, programs):
    _, expected = two_steps(residual_network(), Plain)
    request.getfixturevalue("gpu")
    ensemble, found = two_steps(residual_network(), Plain)
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        assert_same(ours, theirs, 1e-3)
    assert programs["_step"].experimental_get_tracing_count() == 1
    lines = compiled_step(programs, ensemble, found)
    transposed = [line.split(" = ")[1] for line in lines if " transpose(" in line]
    # A feature map begins with the batch's 4 examples, or with the 5 members and then those.
    maps = [line for line in transposed if re.match(r"f32\[(5,)?4,(8,8|4,4|2,2),", line)]
    assert [line.split("{")[0] for line in maps] == ["f32[4,8,8,5,2]"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 2), (9, 8, 1), (6, 6, 6, 1)])
def test_predictions_compile_and_equal_the_cpus(shape, request, programs):
    build = bc.models.unet if len(shape) == 3 else bc.models.convnet
    model, x = bc.BayesianModel(bc.convert(build(shape, 3, width=4, depth=2))), normal(3, *shape)
    draws = model.draw(3, seed=0)
    expected = draws(x)
    request.getfixturevalue("gpu")
    assert_same(draws(x), expected, 1e-4)
    assert programs["_folded"].experimental_get_tracing_count() == 1


def test_what_xla_lacks_runs_without_it(gpu):
    negated = keras.layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.negative, [x], x.dtype), x.shape),
        output_shape=(3,),
    )
    net = keras.Sequential([keras.Input((3,)), negated, bc.layers.Dense(2)])
    draws, x = bc.BayesianModel(net).draw(2, seed=0), normal(4, 3)
    found = draws.predict_distribution(x, keep_draws=True).draws
    assert_same(found, bc.apply(net, x, draws.weights), 1e-5)


def test_a_small_table_is_fitted_on_the_cpu(gpu, programs):
    x = normal(40, 3)
    result = bc.fit(bc.models.mlp(3, 2), x, x[:, 0] > 0, steps=5, seed=0, verbose=False)
    assert not programs
    assert result.predict_distribution(x).mean.shape == (40, 2)
    assert programs


def test_float16_keeps_gradients_that_it_could_not_hold_unscaled():
    def moves(policy):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(10, dtype=policy), keras.layers.Rescaling(1e-7)]
        ensemble, state = two_steps(keras.Sequential([keras.Input((3,)), *layers]), Plain)
        # The biases began at zero, so they show even such small moves.
        return np.ravel(ensemble.task.target.split(state.weights)[1])

    assert np.corrcoef(moves("mixed_float16"), moves("float32"))[0, 1] > 0.9


@pytest.mark.slow
def test_a_compiled_step_convolves_in_the_precision_of_the_layers(gpu, programs):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        ensemble, state = two_steps(network_of_blocks(), muon.Muon)
    finally:
        keras.config.set_dtype_policy("float32")
    lines = [line for line in compiled_step(programs, ensemble, state) if " convolution(" in line]
    assert {line.split(" = ")[1].split("[")[0] for line in lines} == {"bf16"}
    assert state.weights.dtype == tf.float32
    assert np.isfinite(state.weights).all()


@pytest.mark.parametrize("method", ["laplace", "gaussian_process", "moments"])
def test_closed_forms_run_without_tf32(method):
    seen = []

    class Noting(bc.likelihoods.Categorical):
        def parameters(self, *args):
            seen.append(execution.has_tf32())
            return super().parameters(*args)

        def check_targets(self, *args, **kwargs):
            seen.append(execution.has_tf32())
            return super().check_targets(*args, **kwargs)

    x, y = images()
    model = bc.BayesianModel(cnn(), Noting())
    seen.clear()
    {
        "laplace": lambda: bc.inference.laplace(model, x, y, verbose=False),
        "gaussian_process": lambda: bc.inference.gaussian_process(
            None, x, y, Noting(), verbose=False
        ),
        "moments": lambda: bc.inference.moments(model, x, verbose=False),
    }[method]()
    assert False in seen
    assert execution.has_tf32()
