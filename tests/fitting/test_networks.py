"""`fit` on any Keras model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.conversion import starts
from bayesconv.fitting import gradients, task, trainer
from bayesconv.fitting.job import Job, Options
from bayesconv.inference import reader
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, images, normal, run_with

pytestmark = pytest.mark.usefixtures("short_runs")
L = keras.layers


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm, self.drop = (
            L.Dense(16, "relu"),
            L.BatchNormalization(),
            L.Dropout(0.1),
        )
        self.last = L.Dense(1)

    def call(self, x, training=False):
        return self.last(self.drop(self.norm(self.hidden(x))))


def prepared(net, x, y, likelihood="categorical"):
    options = Options(seed=0, members=3)
    job = Job(net, reader.read(x, y), likelihood, options)
    return job.task(task.Setup(False, (job.inputs[0].is_direct and not job.is_frozen,)))


def test_a_subclass_is_standardised_trained_and_saved(tmp_path):
    x, y = table()
    x, y = 100 * x + 300, 50 * y - 400
    draws = fit(Subclassed(), x, y, "gaussian", methods=["ivon", "dropout", "mixture"], members=4)
    assert draws.evaluate(x, y)["rmse"] < 0.5 * y.std()
    draws.save(tmp_path / "draws.h5")
    assert_same(bc.Draws.load(tmp_path / "draws.h5")(x), draws(x))


@pytest.mark.parametrize("folds", [True, False])
def test_each_members_gradient_and_statistics_are_those_of_keras(folds, monkeypatch):
    run_with(monkeypatch, training_fold_bytes=2**30 * folds)
    layers = [
        L.Rescaling(2.0),
        L.Conv2D(4, 3, kernel_regularizer="l2"),
        L.BatchNormalization(momentum=0.5),
    ]
    layers += [L.Flatten(), L.Dense(3, activity_regularizer=None if folds else "l1")]
    net, (x, y) = keras.Sequential([keras.Input((6, 6, 2)), *layers]), images()
    ready = prepared(net, x, y)
    found, rows = gradients.Gradients(ready), ready.source.steps("any", 0, 1)[0].numpy()
    states, statistics, shared = keras.tree.map_structure(
        lambda a: a[0], trainer.first_draws(found)
    )
    slopes, moved, _ = found(states, statistics, shared, tf.constant(rows), [0, 0])
    for member in range(3):
        layers[2].set_weights([np.ones(4), np.zeros(4), np.zeros(4), np.ones(4)])
        for key, origin in ready.origins.items():
            origin.variable.assign(ready.starts[key][member])
        with tf.GradientTape() as tape:
            logits = net(x[rows[member]], training=True)
            nll = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
                y[rows[member]], logits
            )
            loss = nll + sum(net.losses)
        wanted = tape.gradient(loss, [origin.variable for origin in ready.origins.values()])
        assert_same(slopes[member], np.concatenate([np.ravel(each) for each in wanted]), 1e-4)
        assert_same(moved["2/moving_variance"][member], layers[2].moving_variance.numpy())


def test_batches_cover_each_epoch_and_do_not_depend_on_how_a_run_is_cut():
    ready = prepared(mlp(3, 3), *blobs(96))
    whole = ready.source.steps("any", 0, 1200).numpy()
    assert_same(
        np.concatenate([ready.source.steps("any", *s) for s in [(0, 511), (511, 1200)]]),
        whole,
    )
    for member, rows in enumerate(ready.folds.trained):
        assert sorted(whole[:8, member].ravel()) == rows.tolist()


class TestPretrained:
    @pytest.fixture
    def trained(self):
        net = mlp(3, 3)
        net.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
        net.fit(*blobs(300, seed=2), epochs=3, verbose=0)
        return net

    def test_it_starts_from_its_weights_on_its_own_inputs_and_is_left_untouched(self, trained):
        x, y = blobs()
        before = trained.get_weights()
        draws = fit(trained, x, y, budget=1e-3, pretrained=True, unseen=True, standardize=False)
        assert draws.diagnostics["pretrained"]
        assert_same(draws(x)[0] * draws.diagnostics["temperature"], trained(x), 0.05)
        assert_same(trained.get_weights(), before, 0)

    @pytest.mark.parametrize("augments", [False, True])
    def test_a_frozen_base_stays_and_each_member_has_a_new_head(self, trained, augments):
        trained.trainable = False
        noise = [L.GaussianNoise(0.1)] * augments
        net, (x, y) = keras.Sequential([keras.Input((3,)), *noise, trained, L.Dense(3)]), blobs()
        ready = prepared(net, x, y)
        assert ready.target.data.skips_trunk != augments
        assert not ready.learned
        draws = fit(net, x, y, methods=["dropout", "chains"], members=3, standardize=False)
        kernel, bias = (value for _, value in sorted(draws.weights.items(), reverse=True))
        expected = (trained(x) @ kernel + bias[:, None]) / draws.diagnostics["temperature"]
        assert_same(draws(x), expected, 1e-3)
        assert bc.metrics.accuracy(draws.held_out, y) > 0.85

    def test_a_trained_regression_keeps_its_units(self):
        net, x = keras.Sequential([keras.Input((3,)), L.Dense(1)]), normal(50, 3)
        net.set_weights([np.full((3, 1), 100.0), np.full(1, 500.0)])
        y = net(x) + normal(50, 1, seed=1)
        assert fit(net, x, y, "gaussian", budget=1e-3, unseen=True).evaluate(x, y)["rmse"] < 1.5

    def test_signs_of_training(self, trained, tmp_path):
        fresh = keras.Sequential(
            [keras.Input((4, 3)), L.LSTM(3), L.BatchNormalization(), L.Dense(1)]
        )
        bare = keras.Sequential([keras.Input((3,)), L.Dense(3, use_bias=False)])
        for net, is_so in [(trained, True), (fresh, False)]:
            net.save(tmp_path / "net.keras")
            loaded = keras.saving.load_model(tmp_path / "net.keras", compile=False)
            assert starts.is_pretrained(net) == starts.is_pretrained(loaded) == is_so
        assert not starts.is_pretrained(bare)
        bare.set_weights([np.eye(3)])
        assert starts.is_pretrained(bare)


def adapted():
    layer = L.Normalization()
    layer.adapt(normal(9, 5, 2))
    return layer


@pytest.mark.parametrize(
    ("shape", "layers", "scales"),
    [
        ((5, 2), lambda: [L.Conv1D(2, 3, padding="causal", dilation_rate=2)], 2),
        ((5, 2), lambda: [L.Dropout(0.1), L.LSTM(2)], 2),
        ((6, 6, 3), lambda: [L.RandomFlip(), L.ZeroPadding2D(), L.SeparableConv2D(2, 3)], 3),
        ((2, 7), lambda: [L.Conv1D(2, 3, data_format="channels_first")], 2),
        ((9,), lambda: [L.Reshape((9, 1)), L.Conv1D(2, 3)], 1),
        ((5, 2), lambda: [L.Rescaling(1 / 255), L.Conv1D(2, 3)], None),
        ((5, 2), lambda: [adapted(), L.Conv1D(2, 3)], None),
        ((5, 2), lambda: [L.Masking(), L.GlobalAveragePooling1D()], None),
        ((5,), lambda: [L.Embedding(9, 2)], None),
    ],
)
def test_inputs_are_standardised_unless_the_network_reads_their_values(shape, layers, scales):
    net = keras.Sequential([keras.Input(shape), *layers(), L.Flatten(), L.Dense(2)])
    x = np.random.default_rng(0).integers(0, 9, (12, *shape))
    first = prepared(net, x, np.arange(12) % 2).target.network.layers
    assert next((len(each.shift) for each in first if hasattr(each, "shift")), None) == scales


def test_masked_tokens_are_tagged():
    x = np.random.default_rng(0).integers(1, 9, (40, 6)) * (
        np.arange(6) < np.arange(40)[:, None] % 4 + 3
    )
    layers = [L.Embedding(9, 4, mask_zero=True), L.Dense(2)]
    y = np.where(x > 0, x % 2, 7)
    draws = fit(keras.Sequential([keras.Input((6,), dtype="int32"), *layers]), x, y, members=2)
    assert bc.metrics.accuracy(draws.held_out, y) > 0.95


@pytest.mark.parametrize("last", ["sigmoid", "softplus"])
def test_a_regression_that_ends_in_a_bounded_activation_keeps_its_range(last):
    x, unit = normal(200, 3), 1 if last == "sigmoid" else 1000
    y = unit / (1 + np.exp(-2 * x[:, 0]))
    assert fit(mlp(last=last), x, y, "gaussian").evaluate(x, y)["rmse"] < 0.07 * unit


def test_constraints_hold_in_every_draw():
    draws = fit(
        mlp(kernel_constraint="non_neg"),
        *table(),
        "gaussian",
        methods=["ivon", "chains", "mixture"],
    )
    assert np.min(draws.weights["1/kernel"]) == 0
    assert "constraints" in draws.diagnostics["candidates"][1]["outcome"]


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (lambda: bc.layers.Dense(3), ValueError, "ordinary Keras model"),
        (lambda: L.SpectralNormalization(L.Dense(3)), ValueError, "assign to a trainable"),
        (lambda: L.Dense(3, tf.math.log), FloatingPointError, "not finite"),
    ],
)
def test_networks_that_cannot_be_served_are_refused(layer, error, message):
    with pytest.raises(error, match=message):
        fit(keras.Sequential([keras.Input((3,)), layer()]), *blobs())


def test_the_network_of_the_result_is_its_first_member():
    (x, y), net = blobs(), bc.models.convnet((3, 1), 3, width=4)
    draws = fit(net, x := x[..., None], y, members=2)
    assert_same(draws.network(x) / draws.diagnostics["temperature"], draws(x)[0], 1e-4)


def test_a_normalization_behind_frozen_layers_trains_on_its_batch():
    stock, x = keras.layers, np.random.default_rng(0).normal(size=(40, 12, 2))
    tuned = [stock.Conv1D(4, 3), stock.BatchNormalization(), stock.ReLU()]
    head = [stock.GlobalAveragePooling1D(), stock.Dense(2)]
    net = keras.Sequential(
        [keras.Input((12, 2)), stock.Conv1D(4, 3, trainable=False), *tuned, *head]
    )
    draws = bc.fit(net, x, x[:, 5, 0] > 0, members=2, steps=12, methods=[], seed=0, verbose=False)
    (variance,) = (w for key, w in draws.weights.items() if key.endswith("moving_variance"))
    assert np.min(variance) > 0.01
