"""IVON finds the mean-field posterior, and works wherever another optimiser does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.optimizers import IVON
from tests import architectures
from tests.helpers import LinearGaussian, assert_same, cnn, images, slow


def with_ivon(net, optimizer=None, likelihood="categorical", **options):
    model = bc.BayesianModel(net, likelihood, **options)
    model.compile(optimizer or IVON())
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "weight", "accumulated"), [({}, 1, None), ({"members": 2}, 0.5, 2)]
)
def test_it_recovers_the_exact_mean_field_posterior(options, weight, accumulated):
    problem = LinearGaussian()
    model = problem.model(draws=32, **options)
    model.dataset_size, model.kl_weight = len(problem.x), weight
    model.compile(IVON(gradient_accumulation_steps=accumulated), steps_per_execution=100)
    batches = tf.data.Dataset.from_tensors((problem.x, problem.y)).repeat()
    model.fit(batches, steps_per_epoch=3000, shuffle=False, verbose=0)
    q = model.network.layers[0].kernel_posterior
    precision = (problem.precision - np.eye(3)) / weight + np.eye(3)
    mean = np.linalg.solve(precision, problem.precision @ problem.mean / weight)
    # The curvature averages over 10,000 draws, each with a relative error of about 1.7.
    assert np.abs(np.reshape(q.mean(), (-1, 3)) - mean).max() < 0.1 * precision.max() ** -0.5
    assert np.abs(np.reshape(q.variance(), (-1, 3)) * np.diag(precision) - 1).max() < 0.09


def test_a_step_moves_the_curvature_by_the_published_rule():
    problem, beta = LinearGaussian(), 0.9
    model, n = problem.model(posterior=bc.posteriors.MeanField(0.05)), len(problem.x)
    model.dataset_size, layer = n, model.network.layers[0]
    model.compile(IVON(beta_2=beta, steps=100))
    mean, state = np.ravel(layer.kernel_posterior.mean()), layer.seed_generator.state.numpy()
    draw = np.ravel(layer.random_weights["kernel"].draw(layer.next_seed("0/"), "0/kernel", 0, 1))
    layer.seed_generator.state.assign(state)
    model.train_on_batch(problem.x, problem.y)
    gradient = problem.design.T @ (problem.design @ draw - problem.y.ravel()) / problem.noise**2 / n
    h, estimate = (0.05**-2 - 1) / n, gradient * (draw - mean) / 0.05**2
    h = beta * h + (1 - beta) * estimate + ((1 - beta) * (h - estimate)) ** 2 / (2 * (h + 1 / n))
    assert_same(np.ravel(layer.kernel_posterior.variance()) * n * (h + 1 / n), np.ones(3), 1e-4)


def assert_learns(model, x, y, **options):
    model.fit(x, y, batch_size=6, epochs=25, verbose=0, **options)
    p = model.predict_distribution(x, 8, seed=0)
    assert bc.metrics.accuracy(p, y) > 0.8
    assert p.epistemic.max() > 0


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64", "jit"])
def test_precisions_and_xla(policy):
    keras.config.set_dtype_policy("float32" if policy == "jit" else policy)
    layers = [keras.Input((6, 6, 2)), keras.layers.Flatten(), bc.layers.Dense(3)]
    model = bc.BayesianModel(keras.Sequential(layers))
    model.compile(IVON(), jit_compile=policy == "jit")
    assert_learns(model, *images(), validation_split=0.25, validation_freq=25)


@pytest.mark.slow
def test_a_converted_model_trains_its_random_and_its_stock_variables():
    net = bc.convert(architectures.conv_lstm(), include="all", last=2)
    before = net.get_weights()
    assert_learns(with_ivon(net), *images())
    assert all(np.any(a != b) for a, b in zip(before, net.get_weights(), strict=True))


@pytest.mark.slow
def test_it_learns_a_noise_scale_under_a_warm_up():
    problem = LinearGaussian(200)
    model = with_ivon(problem.model().network, IVON(), "gaussian")
    warmup = [bc.callbacks.KLWarmup(2)]
    model.fit(problem.x, problem.y, 10, epochs=25, callbacks=warmup, verbose=0)
    # The standard error of a scale from 800 residuals is 2.5%.
    assert abs(model.likelihood.scale / problem.noise - 1) < 0.1


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model, options, states = with_ivon(cnn()), {"epochs": 6, "shuffle": False, "verbose": 0}, []

    def save(epoch, logs):
        if epoch == 2:
            model.save(tmp_path / "model.keras")
            states.extend(v.numpy() for v in model.network.variables)

    model.fit(
        *images(), 8, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)], **options
    )
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    # No file holds the state of the noise.
    for variable, value in zip(loaded.network.variables, states, strict=True):
        if "seed" in variable.name:
            variable.assign(value)
    loaded.fit(*images(), 8, initial_epoch=3, **options)
    assert_same(loaded.network.get_weights(), model.network.get_weights(), 1e-4)


# An older Keras warns at the end of any stream of unknown length.
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("is_known", [*slow(True), False])
def test_each_fit_has_a_whole_schedule(is_known):
    model, moves = with_ivon(cnn(), dataset_size=24), []
    batches = tf.data.Dataset.from_tensor_slices(images()).batch(4)
    batches = batches if is_known else batches.filter(lambda x, y: True)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: moves.append(model.network.get_weights()[0])
    )
    for _ in range(2):
        moves.clear()
        model.fit(batches, epochs=10, callbacks=[note], shuffle=False, verbose=0)
        sizes = np.abs(np.diff(moves[:60], axis=0)).mean((1, 2, 3, 4))
        assert sizes[-1] < sizes[50] / 5 < sizes[22] / 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "flipout"}, "`estimator`.*IVON.*flipout"),
        ({"estimator": "local"}, "`estimator`.*IVON.*local"),
        ({"posterior": "low_rank"}, "`posterior`.*IVON.*LowRank"),
        ({"posterior": "rank_one"}, "`posterior`.*IVON.*RankOne"),
        ({"posterior": "point"}, "IVON needs a trainable MeanField"),
    ],
)
def test_what_it_cannot_train_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        with_ivon(cnn(**options)).fit(*images(), verbose=0)


def test_other_uses_are_refused():
    net, (x, y) = cnn(), images()
    with pytest.raises(ValueError, match="`kl_weight` must be positive for IVON"):
        with_ivon(net, kl_weight=0).fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="`steps` must be given"):
        with_ivon(net, dataset_size=24).train_on_batch(x, y)
    with pytest.raises(ValueError, match="`clipnorm` must be None"):
        IVON(clipnorm=1.0)
    bc.set_dataset_size(net, 24)
    net.compile(IVON(), "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="must train a `bayesconv.BayesianModel`"):
        net.fit(x, y, verbose=0)
