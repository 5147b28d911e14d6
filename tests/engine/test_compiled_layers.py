"""Networks give the same with the compiled kernel as without, and only our own graphs hold it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.ops.compiled import calls, graphs, lowering
from bayesconv.ops.compiled.pooled import Pooling
from bayesconv.ops.ending import Ending
from tests.helpers import assert_same, normal

pytestmark = pytest.mark.skipif(not bc.ops.kernel_status().in_use, reason="needs the kernel")
B, L = bc.layers, keras.layers


@pytest.fixture(autouse=True)
def specs(monkeypatch):
    """The attributes of each forward op that is made; at any size, however small."""
    seen, call = [], calls.call

    def noting(role, spec, *rest):
        seen.extend([spec] * (role == calls.OUTPUT))
        return call(role, spec, *rest)

    monkeypatch.setattr(calls, "call", noting)
    monkeypatch.setattr(lowering, "_is_faster", lambda *_: True)
    return seen


def network(rank=2, **options):
    keras.utils.set_random_seed(0)
    conv, pool = getattr(B, f"Conv{rank}D"), getattr(L, f"MaxPooling{rank}D")
    options |= {"padding": "same", "bias_initializer": "random_normal"}
    inputs = keras.Input((*[(301,), (15, 13), (7, 9, 8)][rank - 1], 2))
    x = pool(2)(conv(5, 3, activation="relu", **options)(inputs))
    x = L.ReLU()(B.BatchNormalization(members=options.get("members"))(conv(20, 2, **options)(x)))
    x = pool(2, strides=1)(conv(3, 3, use_bias=False, **options)(pool(1 + (rank < 3))(x)))
    return keras.Model(inputs, B.Dense(3, members=options.get("members"))(L.Flatten()(x)))


def with_and_without(monkeypatch, work):
    found = work()
    monkeypatch.setenv("BAYESCONV_KERNEL", "off")
    assert_same(found, work(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_prediction_fuses_the_relu_and_the_pooling(rank, specs, monkeypatch):
    x = normal(3, *network(rank).input_shape[1:])
    with_and_without(
        monkeypatch, lambda: [bc.sample_outputs(network(rank), a, 3, 0) for a in (x, x[:1])]
    )
    fused = [(True, 2), (True, 1 + (rank < 3)), (False, 1)]
    assert [(spec.relu, spec.pool[0]) for spec in specs[:3]] == fused


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The moments agree badly")
def test_a_stock_trunk_moments_and_a_gradient_by_the_inputs(specs, monkeypatch):
    x = normal(16, 15, 13, 2)

    def results():
        head = bc.BayesianModel(bc.convert(bc.to_keras(network()), last=1, posterior="point"))
        with tf.GradientTape() as tape:
            tape.watch(inputs := tf.constant(x))
            y = head(inputs)[:, 0]
        p = bc.inference.moments(network(), x, 0, likelihood="gaussian").predict_distribution(x)
        return head.predict(x), tape.gradient(y, inputs), p.mean, p.epistemic / p.epistemic.mean()

    with_and_without(monkeypatch, results)
    assert {(spec.relu, spec.pool) for spec in specs} >= {(True, (2, 2)), (False, (2, 2))}


def test_every_draws_gradient_passes_through_a_fused_pooling(specs):
    layers = [B.Conv2D(8, 3, activation="relu"), L.MaxPooling2D(), B.Conv2D(2, 1)]
    net = keras.Sequential([keras.Input((30, 30, 8)), *layers])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(normal(3, 30, 30, 8)))
        both = bc.sample_outputs(net, x, 4, 0), bc.apply(net, x, bc.draw_weights(net, 4, 0))
    assert any(spec.pool == (2, 2) for spec in specs)
    assert_same(*(tape.gradient(y, x) for y in both), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"members": 2}, {"estimator": "flipout"}])
def test_training(options, specs, monkeypatch):
    def trained():
        model = bc.BayesianModel(network(**options))
        model.compile(keras.optimizers.SGD(0.1))
        model.fit(normal(8, 15, 13, 2), np.arange(8) % 3, 4, shuffle=False, verbose=0)
        return model.get_weights()

    with_and_without(monkeypatch, trained)
    assert len(specs) >= 3


@pytest.mark.parametrize("draws", [(), (3,)])
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_biases_gradient_is_taken_after_a_pooling_that_alone_reads_it(
    draws, is_direct, monkeypatch
):
    (layer := B.Conv1D(4, 2)).build((None, 9, 2))
    x, weights = normal(*draws, 2, 9, 2), layer.draw_weights(draws, seed=0)
    found, spread = [], Pooling.spread
    monkeypatch.setattr(Pooling, "spread", lambda *a: found.append(a) or spread(*a))

    def gradients():
        with tf.GradientTape() as tape:
            tape.watch(weights)
            y = layer.ended(tf.constant(x), weights, Ending(relu=True))
            y = tf.reshape(y if is_direct else y + normal(8, 4), [-1, 8, 4])
            y = tf.sin(tf.nn.max_pool1d(y, 3, 2, "SAME"))
        return tape.gradient(y, weights)

    assert_same(tf.function(graphs.privately(gradients), autograph=False)(), gradients())
    assert len(found) == is_direct


@pytest.mark.parametrize("layout", ["NHWBC", "NBHWC", "BNHWC"])
@pytest.mark.parametrize("inputs", [1, 3])
def test_a_layers_biases_in_each_layout(layout, inputs, specs, monkeypatch):
    (layer := B.Conv1D(4, 2)).build((None, 5, 2))
    x = np.moveaxis(normal(inputs, 2, 5, 2), 0, {"NHWBC": 2, "NBHWC": 1, "BNHWC": 0}[layout])
    weights = {"kernel": tf.constant(normal(3, 2, 2, 4)), "bias": tf.constant(normal(3, 4))}

    def with_gradients():
        with tf.GradientTape() as tape:
            tape.watch(weights)
            y = tf.sin(layer.apply(x, weights, layout))
        return y, tape.gradient(y, weights)

    with_and_without(monkeypatch, with_gradients)
    assert specs


class Inner(keras.Layer):
    @tf.function(jit_compile=True, autograph=False)
    def call(self, x):
        return bc.ops.convolution_batch(x, tf.ones([3, 3, 2, 2]), 2, 1, "SAME", strategy="compiled")


@pytest.mark.slow
def test_xla_and_exports_never_meet_it(specs, tmp_path):
    x, y = normal(4, 15, 13, 2), np.arange(4) % 3
    model = bc.BayesianModel(network())
    model.compile("sgd", jit_compile=True)
    model.fit(x, y, verbose=0)
    assert not specs
    model.compile("sgd")
    model.fit(x, y, validation_data=(x, y), verbose=0)
    (draws := model.draw(2)).predict_distribution(x)
    assert specs
    draws.export(tmp_path / "draws")
    tf.saved_model.save(model, tmp_path / "model")
    for name in ("draws", "model"):
        assert b"BayesconvForward" not in (tmp_path / name / "saved_model.pb").read_bytes()
    around = bc.BayesianModel(keras.Sequential([keras.Input(x.shape[1:]), Inner(), network()]))
    assert np.isfinite(around.predict(x, draws=2)).all()
