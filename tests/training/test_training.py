import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesconv as bc
from bayesconv import datasets
from tests.helpers import LinearGaussian, assert_same, cnn, compiled, images, normal, unet

# So narrow that every draw is the mean, which makes a loss reproducible by hand.
SHARP = {"posterior": bc.posteriors.MeanField(1e-7)}


def frozen_fit(model, *args, **options):
    """The logs of an epoch in which no weight moves."""
    model.compile(optimizer=keras.optimizers.SGD(0.0), **options.pop("compile", {}))
    return {k: v[0] for k, v in model.fit(*args, verbose=0, **options).history.items()}


def log_probs(net, x, y):
    logs = special.log_softmax(bc.apply(net, x, bc.mean_weights(net)), -1)
    return np.take_along_axis(logs, y[..., None], -1)[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "draws"), [(24, 1), (5, 3)])
def test_the_loss_equals_a_computation_by_hand(batch_size, draws):
    net, (x, y) = cnn(**SHARP, kernel_regularizer=keras.regularizers.L2(0.5)), images()
    model = bc.BayesianModel(net, draws=draws, kl_weight=0.25)
    logs = frozen_fit(model, x, y, batch_size=batch_size, compile={"metrics": ["accuracy"]})
    nll, kl = -log_probs(net, x, y).mean(), float(bc.kl_divergence(net)) / 24
    l2 = 0.5 * sum(np.sum(w**2) for k, w in bc.mean_weights(net).items() if "kernel" in k)
    accuracy = np.mean(model.predict(x).argmax(-1) == y)
    assert_same(logs, {"accuracy": accuracy, "kl": kl, "loss": nll + 0.25 * kl + l2, "nll": nll})
    assert_same(model.evaluate(x, y, verbose=0, return_dict=True), logs)


def test_a_compiled_loss_is_added_and_sees_the_mean():
    model, (x, y) = bc.BayesianModel(cnn(**SHARP)), images()
    logs = frozen_fit(model, x, y, compile={"loss": "sparse_categorical_crossentropy"})
    assert_same(logs["loss"], 2 * logs["nll"] + logs["kl"])
    logs = frozen_fit(model, x, y)
    assert_same(logs["loss"], logs["nll"] + logs["kl"])


@pytest.mark.slow
def test_sample_and_class_weights():
    net, (x, y) = cnn(**SHARP), images()
    terms, weights, classes = -log_probs(net, x, y), np.linspace(0, 2, 24), np.array([2.0, 1, 0.5])
    model = bc.BayesianModel(net)
    assert_same(frozen_fit(model, x, y, sample_weight=weights)["nll"], np.mean(terms * weights))
    assert_same(
        frozen_fit(model, x, y, class_weight={0: 2, 2: 0.5})["nll"], np.mean(terms * classes[y])
    )
    model.reset_metrics()
    assert_same(model.train_on_batch(x, y, return_dict=True)["nll"], terms.mean())


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return tuple(a[8 * index : 8 * index + 8] for a in images())


@pytest.mark.slow
@pytest.mark.parametrize(
    "stream", [lambda: tf.data.Dataset.from_tensor_slices(images()).batch(8), Batches]
)
def test_the_dataset_size_is_inferred_given_or_asked_for(stream):
    net, (x, y) = cnn(), images()
    model, kl = bc.BayesianModel(net), float(bc.kl_divergence(net))
    logs = frozen_fit(model, x, y, validation_split=0.25)
    assert_same([logs["kl"], logs["val_kl"]], [kl / 18] * 2)
    with pytest.raises(ValueError, match="set_dataset_size"):
        model.fit(stream(), verbose=0)
    bc.set_dataset_size(model, 100)
    assert_same(frozen_fit(model, stream(), shuffle=False)["kl"], kl / 100)
    assert_same(frozen_fit(model, x, y)["kl"], kl / 100)
    assert_same(model.predict(stream(), seed=0), model.predict(x, seed=0))


def test_plain_keras_training_needs_the_size_and_counts_each_layer_once():
    shared, inputs = bc.layers.Dense(2, **SHARP), keras.Input((4, 2))
    nested = keras.Sequential([keras.Input((4, 2)), bc.layers.Conv1D(2, 1, **SHARP)])
    net, x = keras.Model(inputs, nested(shared(shared(inputs)))), normal(8, 4, 2)
    with pytest.raises(ValueError, match="set_dataset_size"):
        frozen_fit(net, x, x, compile={"loss": "mse"})
    bc.set_dataset_size(net, 8, elements_per_example=4)
    kl = float(bc.kl_divergence(shared) + bc.kl_divergence(nested))
    error = np.mean((net(x) - x) ** 2)
    assert_same(frozen_fit(net, x, x, compile={"loss": "mse"})["loss"], error + kl / 32)
    bc.set_dataset_size(net, 2)
    assert_same(net.fit(x, x, verbose=0).history["loss"][0], error + kl / 2)
    warmup = [bc.callbacks.KLWarmup(steps=4)]
    assert_same(net.fit(x, x, callbacks=warmup, verbose=0).history["loss"][0], error + kl / 4)


@pytest.mark.parametrize("estimator", ["reparameterization", "flipout", "local"])
@pytest.mark.parametrize("draws", [1, 2])
def test_a_shared_layer_is_one_function_within_a_pass(estimator, draws):
    layer, inputs = bc.layers.Dense(2, estimator=estimator, use_bias=False), keras.Input((3,))
    net = keras.Model(inputs, 1000 * (layer(inputs) + layer(-inputs)))
    model = bc.BayesianModel(net, "gaussian", draws=draws)
    assert_same(model(normal(4, 3), training=True), np.zeros((4, 2)), 1e-3)
    assert np.abs(net(normal(4, 3))).max() > 1


def test_a_time_distributed_layer_is_one_function():
    inner = keras.layers.TimeDistributed(bc.layers.Conv1D(2, 2, estimator="local"))
    model = bc.BayesianModel(keras.Sequential([keras.Input((3, 4, 1)), inner]), "gaussian", draws=2)
    y = model(np.repeat(normal(2, 1, 4, 1), 3, 1), training=True)
    assert_same(y[:, 0], y[:, 2])


def test_the_loss_follows_an_annealed_weight():
    model, (x, y) = compiled(cnn(), kl_weight=0.5), images()
    history = model.fit(x, y, epochs=4, callbacks=[bc.callbacks.KLWarmup(2)], verbose=0).history
    weights = (np.array(history["loss"]) - history["nll"]) / history["kl"]
    assert_same(weights, 0.5 * np.array([0, 0.5, 1, 1]), 1e-4)
    anneal = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda e, _: setattr(model, "kl_weight", e)
    )
    history = model.fit(x, y, epochs=3, callbacks=[anneal], verbose=0).history
    assert_same((np.array(history["loss"]) - history["nll"]) / history["kl"], np.arange(3), 1e-4)


def test_constraints_and_frozen_layers():
    first = bc.layers.Conv2D(4, 3, trainable=False)
    last = bc.layers.Dense(3, kernel_constraint=keras.constraints.UnitNorm(), members=2)
    net = keras.Sequential([keras.Input((6, 6, 2)), first, keras.layers.Flatten(), last])
    before = first.get_weights()
    compiled(net).fit(*images(), verbose=0)
    assert_same(first.get_weights(), before, 0)
    assert_same(np.linalg.norm(last.kernel_posterior.mean(), axis=1), np.ones((2, 3)))


@pytest.mark.slow
def test_a_seed_makes_a_run_repeatable():
    def run(seed):
        keras.utils.set_random_seed(seed)
        model = compiled(cnn(estimator="flipout"))
        model.fit(*images(), batch_size=8, epochs=2, verbose=0)
        return model.predict(images()[0])

    first = run(1)
    assert_same(run(1), first, 1e-6)
    assert not np.allclose(run(2), first)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["reparameterization", "flipout", "local"])
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "float64", "jit"])
def test_precisions_and_xla(policy, estimator):
    keras.config.set_dtype_policy("float32" if policy == "jit" else policy)
    model, (x, y) = bc.BayesianModel(cnn(normalize=True, estimator=estimator), draws=2), images()
    model.compile(optimizer=keras.optimizers.Adam(0.02), jit_compile=policy == "jit")
    history = model.fit(x, y, epochs=25, verbose=0).history
    assert history["nll"][-1] < history["nll"][0] / 2
    dtype = "float64" if policy == "float64" else "float32"
    assert {variable.dtype for variable in model.network.weights} == {dtype}
    assert bc.kl_divergence(model).dtype == model.predict(x).dtype == dtype


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["mean_field", "low_rank"])
def test_training_recovers_the_exact_posterior(posterior):
    problem = LinearGaussian()
    model = problem.model(draws=64, posterior=posterior)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 1500)),
        steps_per_execution=100,
    )
    batches = tf.data.Dataset.from_tensors((problem.x, problem.y)).repeat()
    bc.set_dataset_size(model, len(problem.x))
    model.fit(batches, steps_per_epoch=1500, shuffle=False, verbose=0)
    q = model.network.layers[0].kernel_posterior
    exact = (
        np.diag(problem.covariance) if posterior == "low_rank" else 1 / np.diag(problem.precision)
    )
    # The last steps average about 10,000 draws: errors of 1% of a deviation, 1.4% of a variance.
    np.testing.assert_allclose(np.ravel(q.mean()), problem.mean, atol=0.05 * exact.min() ** 0.5)
    np.testing.assert_allclose(np.ravel(q.variance()), exact, rtol=0.07)


@pytest.mark.slow
def test_twelve_convolutions_learn_from_the_first_epoch():
    (x, y), _ = datasets.digits()
    convs = [bc.layers.Conv2D(16, 3, padding="same", activation="relu") for _ in range(12)]
    net = keras.Sequential(
        [keras.Input((8, 8, 1)), *convs, keras.layers.Flatten(), bc.layers.Dense(10)]
    )
    model = compiled(net, rate=1e-3)
    model.fit(x, y, batch_size=8, verbose=0)
    assert np.mean(model.predict(x[:300], draws=4).argmax(-1) == y[:300]) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, 3])
def test_a_unet_gives_uncertainty_per_pixel(rank):
    x = normal(16, *[8] * rank, 1)
    y = (x[..., 0] > 0).astype(int)
    net = unet(bc.layers, x.shape[1:])
    model = compiled(net, rate=0.02)
    model.fit(x, y, batch_size=8, epochs=25, verbose=0)
    p = model.predict_distribution(x, draws=8, seed=0)
    assert p.mutual_information.shape == y.shape
    assert bc.metrics.accuracy(p, y) > 0.9
    assert p.entropy[np.abs(x[..., 0]) < 0.1].mean() > 2 * p.entropy[np.abs(x[..., 0]) > 1].mean()
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert_same(logs["kl"], float(bc.kl_divergence(net)) / 16)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [-1, 1])
def test_per_pixel_losses_sum_over_pixels_with_masks_and_class_weights(axis):
    x, y = normal(6, 4, 5, 2), np.random.default_rng(0).integers(0, 3, (6, 4, 5))
    last = keras.Sequential([keras.Input((4, 5, 2)), bc.layers.Conv2D(3, 1, **SHARP)])
    terms, mask, classes = -log_probs(last, x, y), normal(6, 4, 5) > 0, np.array([1, 3.0, 0.5])
    net = (
        keras.Sequential([keras.Input((4, 5, 2)), last, keras.layers.Permute((3, 1, 2))])
        if axis == 1
        else last
    )
    model = bc.BayesianModel(net, bc.likelihoods.Categorical(axis=axis, ignore_label=255))
    masked = (terms * mask).sum((1, 2)).mean()
    assert_same(frozen_fit(model, x, y, sample_weight=mask)["nll"], masked)
    assert_same(frozen_fit(model, x, np.where(mask, y, 255))["nll"], masked)
    if axis == -1:
        options = {"metrics": ["accuracy"], "loss": "sparse_categorical_crossentropy"}
        logs = frozen_fit(model, x, np.where(mask, y, 255), compile=options)
        assert_same(logs["accuracy"], np.mean((model.predict(x).argmax(-1) == y)[mask]))
        assert_same(logs["loss"] - logs["kl"], 2 * masked, 1e-3)
    weighted = frozen_fit(model, x, y, class_weight=dict(enumerate(classes)))["nll"]
    assert_same(weighted, (terms * classes[y]).sum((1, 2)).mean())
    assert model.predict(x).shape == net(x).shape


def test_metrics_skip_missing_regression_targets():
    net, (x, _) = cnn(classes=1, **SHARP), images()
    y = np.where(np.arange(24) % 2, np.nan, 1.0)
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(ignore_label=np.nan))
    logs = frozen_fit(model, x, y, compile={"metrics": ["mae"]})
    assert_same(logs["mae"], np.nanmean(np.abs(net(x)[:, 0] - y)))


@pytest.mark.slow
@pytest.mark.parametrize("as_dict", [True, False])
def test_several_inputs_and_outputs(as_dict):
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    outputs = {"z": bc.layers.Dense(3, name="z")(a), "k": bc.layers.Dense(1, name="k")(b)}
    net = keras.Model({"a": a, "b": b}, outputs if as_dict else list(outputs.values()))
    x = {"a": normal(64, 3), "b": normal(64, 2)}
    y = {"z": x["a"].argmax(-1), "k": x["b"].sum(-1)}
    model = compiled(net, {"k": "gaussian", "z": "categorical"}, rate=0.05)
    model.fit(x, y, epochs=40, verbose=0)
    report = bc.metrics.report(model.predict_distribution(x, seed=0), y)
    assert report["z"]["accuracy"] > 0.8
    assert report["k"]["rmse"] < 0.3
