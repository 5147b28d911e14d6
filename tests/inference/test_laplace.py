"""The Laplace approximation: its curvatures, its prior, and what it takes from the targets."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special

import bayesconv as bc
from tests.helpers import (
    LinearGaussian,
    assert_gaussian,
    assert_same,
    assert_within_errors,
    normal,
    slow,
)

stock, laplace, Gaussian = keras.layers, bc.inference.laplace, bc.likelihoods.Gaussian


def sequential(shape, *layers):
    return keras.Sequential([keras.Input(shape), *layers])


def jacobian(model, x):
    """`[rows, channels, weights]`, and the outputs as `[rows, channels]`."""
    with tf.GradientTape(persistent=True) as tape:
        y = model(x)
        y = tf.reshape(y, [-1])
    variables = [v.value for v in model.trainable_weights]
    rows = [np.concatenate(list(map(np.ravel, g))) for g in _gradients(tape, y, variables)]
    channels = model.output_shape[-1]
    return np.float64(rows).reshape(-1, channels, len(rows[0])), np.reshape(y, (-1, channels))


def _gradients(tape, y, variables):
    return (tape.gradient(y, variables, tf.constant(row)) for row in np.eye(len(y), dtype="f4"))


def gauss_newton(model, x, likelihood="categorical"):
    j, y = jacobian(model, x)
    if likelihood != "categorical":
        return np.einsum("nki,nkj->ij", j, j)
    p = special.softmax(np.float64(y), -1)
    fisher = p[:, None] * np.eye(p.shape[1]) - p[:, :, None] * p[:, None]
    return np.einsum("nki,nkl,nlj->ij", j, fisher, j)


def flat(draws):
    """The weights in the order of the layers. A table begins with those that ours replaced."""
    weights = draws.weights
    keys = sorted(weights, key=lambda key: key.rpartition("/")[0])
    return np.concatenate([np.reshape(weights[key], (len(draws), -1)) for key in keys], 1)


@pytest.fixture
def precision_of(monkeypatch):
    """The posterior's exact precision, less the prior's, from draws whose noise is a basis."""

    def found(model, x, y=None, **options):
        size, offsets = sum(np.prod(v.shape) for v in model.trainable_weights), {}

        def basis(noise, shape):
            name, count = noise._name, int(np.prod(shape))
            first = offsets.setdefault(name, (sum(n for _, n in offsets.values()), count))[0]
            rows = np.eye(size, dtype="float32")[noise.start : noise.start + noise.count]
            return tf.reshape(rows[:, first : first + count], [noise.count, *shape])

        monkeypatch.setattr("bayesconv.weights.noise.Noise.normal", basis)
        draws = laplace(model, x, y, prior_precision=1, draws=2 * int(size), seed=0, **options)
        shifts = np.float64(flat(draws)[::2] - flat(draws)[1::2]) / 2
        shifts = shifts[:, shifts.any(0)]
        return np.linalg.inv(shifts.T @ shifts) - np.eye(shifts.shape[1])

    return found


def assert_close(actual, expected, tolerance=1e-3):
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("options", [{}, {"curvature": "full"}, *slow({"subset": "all"})])
def test_it_is_exact_on_a_linear_gaussian_convolution(options):
    problem = LinearGaussian()
    options = options | {"prior_precision": 1, "draws": 4000, "seed": 0}
    draws = laplace(problem.at_mode(), problem.x, batch_size=8, **options)
    assert_gaussian(problem.samples(draws), problem.mean, problem.covariance, effective=2000)


def test_the_prior_precision_maximises_the_marginal_likelihood():
    problem = LinearGaussian()

    def evidence(precision):
        logdet = np.linalg.slogdet(problem.precision + (precision - 1) * np.eye(3))[1]
        return 3 * np.log(precision) - precision * np.sum(problem.mean**2) - logdet

    best = optimize.minimize_scalar(lambda v: -evidence(v), bounds=(0.01, 100)).x
    assert_same(laplace(problem.at_mode(), problem.x).diagnostics["prior_precision"], best, 1e-3)


@pytest.mark.parametrize(
    "last", [lambda: stock.Conv1DTranspose(3, 2, strides=2), *slow(lambda: stock.Dense(3))]
)
def test_the_full_curvature_of_a_classifier(last, precision_of):
    model, x = sequential((3, 2), last()), normal(4, 3, 2)
    found = precision_of(model, x, likelihood="categorical", curvature="full")
    assert_close(found, gauss_newton(model, x))


# With kernels of zero the probabilities are the same everywhere, and the factorisation is exact.
FLAT = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.RandomNormal(0, 1)}


@pytest.mark.parametrize(
    ("layer", "subset"),
    [
        (lambda: stock.Conv1D(3, 2, **FLAT), "last"),
        (lambda: stock.Conv1DTranspose(3, 3, strides=2, **FLAT), "all"),
        pytest.param(lambda: stock.Dense(3, **FLAT), "all", marks=pytest.mark.slow),
    ],
)
def test_kronecker_factors_for_classes_with_biases(layer, subset, precision_of):
    model, x = sequential((3, 2), layer()), normal(4, 3, 2) + 1
    found = precision_of(model, x, likelihood="categorical", subset=subset)
    assert_close(found, gauss_newton(model, x))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [stock.Conv1D(4, 2, groups=2, strides=2)],
        lambda: [stock.DepthwiseConv1D(2, depth_multiplier=2, padding="same")],
        *slow(
            lambda: [stock.Conv1D(2, 2, padding="causal", dilation_rate=2, use_bias=False)],
            lambda: [stock.Permute((2, 1)), stock.Conv1D(2, 2, data_format="channels_first")],
            lambda: [stock.Reshape((2, 2, 4)), stock.DepthwiseConv2D(2, padding="same")],
            lambda: [stock.Reshape((2, 2, 2, 2)), stock.Conv3DTranspose(1, 2)],
        ),
    ],
)
def test_kronecker_factors_of_each_kind_of_layer(layers, precision_of):
    model, x = sequential((4, 4), *layers(), stock.Flatten()), normal(3, 4, 4) + 0.5
    found = precision_of(model, x, likelihood=Gaussian(1.0), subset="all")
    assert_close(found, gauss_newton(model, x, "gaussian"))


def test_over_all_layers_where_the_factorisation_is_not_exact(precision_of):
    keras.utils.set_random_seed(0)
    first, norm = stock.Conv1D(2, 2, activation="tanh"), stock.BatchNormalization()
    rest = sequential((3, 2), norm, stock.Flatten(), stock.Dense(3))
    model, x = sequential((4, 2), first, rest), normal(12, 4, 2)
    options = {"likelihood": "categorical", "subset": "all", "dataset_size": 12}
    found = precision_of(model, np.tile(x, (40, 1, 1)), batch_size=480, **options)
    dense = gauss_newton(model, x)
    # The factors leave out how positions vary together, so a block only resembles the dense one.
    for block in (np.s_[:10, :10], np.s_[14:, 14:]):
        assert np.corrcoef(found[block].ravel(), dense[block].ravel())[0, 1] > 0.7
        assert 1 / 2 < np.trace(found[block]) / np.trace(dense[block]) < 2
    # The normalisation's diagonal is from 480 random probes.
    assert_within_errors(np.diag(found)[10:14] / np.diag(dense)[10:14], 1, (2 / 480) ** 0.5)
    assert np.abs(found[:10, 10:]).max() < 1e-3
    # The convolution's factors, by hand. The layers after it are affine.
    patches = np.c_[np.concatenate([x[:, :-1], x[:, 1:]], -1).reshape(-1, 4), np.ones(36)]
    slopes = np.asarray(rest.layers[-1].kernel).reshape(3, 2, 3) / np.sqrt(1 + norm.epsilon)
    back = (1 - np.asarray(first(x))[..., None] ** 2) * slopes
    p = special.softmax(model(x), -1)
    fisher = p[:, None] * np.eye(3) - p[:, :, None] * p[:, None]
    gradients = np.einsum("ntik,nkl,ntjl->ij", back, fisher, back)
    assert_close(found[:10, :10], np.kron(patches.T @ patches / 36, gradients))


def after(tail):
    inputs = keras.Input((4, 2))
    x = stock.Conv1D(2, 1, activation="tanh", trainable=False)(inputs)
    return keras.Model(inputs, tail(x, stock.Conv1D(2, 2, padding="same")(x)))


@pytest.mark.parametrize(
    "tail",
    [
        lambda x, y: x + y,
        *slow(
            lambda x, y: stock.Flatten()(y),
            lambda x, y: stock.GlobalAveragePooling1D()(y),
            lambda x, y: stock.Activation("sigmoid")(y),
        ),
    ],
)
def test_the_last_layer_need_not_make_the_outputs(tail, precision_of, monkeypatch):
    model, x = after(tail), normal(3, 4, 2)
    found = precision_of(model, x, likelihood=Gaussian(1.0), curvature="full")
    assert_close(found, gauss_newton(model, x, "gaussian"))
    monkeypatch.undo()
    draws = laplace(model, x, likelihood=Gaussian(1.0), draws=5, seed=0)
    assert_is_linearised(draws, model, x)


def assert_is_linearised(draws, model, x):
    """So the mean of the draws, which come in pairs or a three, is the plain network's output."""
    shifts = flat(draws) - np.concatenate([np.ravel(w) for w in model.trainable_weights])
    changes = np.einsum("nki,si->snk", jacobian(model, x)[0], shifts)
    y = draws.map(lambda y: y, x)
    assert_same(y, model(x) + changes.reshape(y.shape), 1e-4)
    assert_same(y.mean(0), model(x), 1e-4)
    assert y.std(0).min() > 0


@pytest.mark.parametrize("interpolation", ["bilinear", *slow("nearest", "bicubic")])
def test_an_image_to_image_network(interpolation, tmp_path):
    down = [stock.Conv2D(2, 2, activation="tanh", padding="same"), stock.MaxPooling2D()]
    up = [stock.UpSampling2D(interpolation=interpolation), stock.Conv2D(1, 1, activation="sigmoid")]
    model, x = sequential((4, 4, 1), *down, *up), normal(2, 4, 4, 1)
    draws = laplace(model, x, likelihood=Gaussian(0.1), subset="all", draws=4, seed=0)
    draws.save(tmp_path / "draws.h5")
    assert_is_linearised(loaded := bc.Draws.load(tmp_path / "draws.h5"), model, x)
    assert loaded.diagnostics == draws.diagnostics


def test_resizing_inside_a_loop_is_refused():
    looped = stock.Lambda(lambda x: tf.map_fn(lambda a: tf.image.resize(a, (4, 4)), x), (4, 4, 1))
    model, x = sequential((2, 2, 1), stock.Conv2D(1, 1), looped), normal(2, 2, 2, 1)
    with pytest.raises(ValueError, match="must not resize images inside a loop"):
        laplace(model, x, likelihood=Gaussian(1.0))


def test_the_diagonal_is_over_all_layers(precision_of):
    model = sequential(
        (3, 1), stock.Conv1D(2, 2, activation="tanh"), stock.Flatten(), stock.Dense(3)
    )
    x, options = normal(8, 3, 1), {"likelihood": "categorical", "curvature": "diagonal"}
    found = precision_of(model, np.tile(x, (256, 1, 1)), dataset_size=80, **options)
    assert_within_errors(np.diag(found) / np.diag(gauss_newton(model, x)), 10, 10 * 1024**-0.5)


@pytest.mark.parametrize("draws", [2, 3, 7, 300])
def test_paired_draws_are_the_same_in_any_chunks(draws):
    from bayesconv.inference.gaussian import gaussian_draws

    source = gaussian_draws(
        {}, {"w": tf.zeros(4000)}, lambda of: {"w": of("w").normal([4000])}, draws, 0, paired=True
    )
    whole = np.asarray(source.take(0, draws)["w"])
    assert_same(whole.sum(0), np.zeros(4000), 1e-4)
    assert_within_errors(whole.var(1), 1, (2 / 4000) ** 0.5)
    for start in range(max(0, draws - 5), draws):
        assert_same(source.take(start, 1)["w"][0], whole[start])


@pytest.mark.parametrize(
    "options",
    [{}, *slow({"curvature": "full"}, {"subset": "all"}, {"subset": "all", "curvature": "full"})],
)
@pytest.mark.parametrize("how", ["ignored", "weighted stream"])
def test_ignored_labels_and_sample_weights_count_as_in_training(options, how, precision_of):
    problem, model = LinearGaussian(8), sequential((6, 1), stock.Conv1D(1, 3, use_bias=False))
    weights = np.float32(normal(8, 4, 1, seed=3) > 0.5)
    if how == "ignored":
        given = problem.x, np.where(weights, problem.y, np.nan)
    else:
        weights *= 3
        given = [iter([(problem.x, problem.y, weights)])]
    found = precision_of(model, *given, likelihood=Gaussian(1.0, ignore_label=np.nan), **options)
    assert_close(found, problem.design.T * weights.ravel() @ problem.design)


def test_class_weights_count_and_missing_labels_are_refused(precision_of):
    model, x, y = sequential((2,), stock.Dense(3)), normal(4, 2), np.array([0, 1, 2, 1])
    likelihood = bc.likelihoods.Categorical(class_weights=[0, 2, 1])
    found = precision_of(model, x, y, likelihood=likelihood, curvature="full")
    assert_close(found, gauss_newton(model, x[[1, 1, 2, 3, 3]]))
    with pytest.raises(ValueError, match="`y` must hold the targets, since the likelihood"):
        precision_of(model, x, likelihood=likelihood)


def memorising(sharpness):
    """A classifier that fits its 30 training examples, and fresh data, a tenth mislabelled."""
    x, truth = normal(2030, 20), normal(20, 3, seed=1)
    y = (x @ truth).argmax(1)
    y[30::10] = 0
    model = sequential((20,), stock.Dense(3))
    model.set_weights([sharpness * truth, np.zeros(3)])
    return model, x[:30], (x[30:1030], y[30:1030]), (x[1030:], y[1030:])


def nll(logits, y):
    return -special.log_softmax(np.float64(logits), -1)[np.arange(len(y)), y].mean()


@pytest.mark.parametrize("curvature", ["kronecker", *slow("full", "diagonal")])
@pytest.mark.parametrize("sharpness", [0.4, 300])
def test_the_default_prior_does_no_harm(curvature, sharpness):
    model, x, _, (x_test, y_test) = memorising(sharpness)
    draws = laplace(model, x, likelihood="categorical", curvature=curvature, seed=0)
    p = draws.predict_distribution(x_test, keep_draws=True)
    assert bc.metrics.nll(p, y_test) < 1.02 * nll(model(x_test), y_test)
    assert np.mean(p.labels != np.argmax(model(x_test), 1)) <= 0.005
    assert 0.05 < p.draws.var(0).mean() < 1.5


def test_held_out_data_picks_the_precision_and_a_temperature():
    model, x, (x_held, y_held), _ = memorising(3)
    logits = np.asarray(model(x_held))
    best = optimize.minimize_scalar(lambda t: nll(logits / t, y_held), bounds=(0.1, 100))
    batches = iter([(x[:15],), (x[15:],)])
    draws = laplace(
        model, batches, likelihood="categorical", validation_data=(x_held, y_held), seed=0
    )
    assert bc.metrics.nll(draws.predict_distribution(x_held), y_held) < 1.001 * best.fun
    assert {"prior_precision", "temperature"} <= set(draws.diagnostics)


def test_what_it_cannot_serve_is_refused():
    x, options = normal(4, 3, 2), {"likelihood": "categorical"}
    model = sequential((3, 2), stock.SeparableConv1D(3, 2, name="apart"))
    with pytest.raises(ValueError, match="`subset` must be 'all'.*'apart' last"):
        laplace(model, x, **options)
    with pytest.raises(ValueError, match="likelihood=None"):
        laplace(model, x)
    with pytest.raises(ValueError, match="`subset` must be one of"):
        laplace(model, x, subset="first", **options)
    with pytest.raises(ValueError, match="`validation_data` must be"):
        laplace(model, x, validation_data=x, **options)
    with pytest.raises(ValueError, match="`sample_weight` must be finite and at least 0"):
        laplace(model, x, subset="all", sample_weight=-np.ones(4), **options)
    with pytest.raises(ValueError, match="be 'kronecker' for over 10000"):
        laplace(sequential((3, 2), stock.Dense(4000)), x, curvature="full", **options)


@pytest.mark.parametrize(
    ("link", "wrong", "right"),
    [("sigmoid", "categorical", "bernoulli"), ("softmax", "bernoulli", "categorical")],
)
def test_a_likelihood_with_another_link_is_refused(link, wrong, right):
    model, x = sequential((2,), stock.Dropout(0.5), stock.Dense(3, link)), normal(4, 2)
    for method in (
        lambda: laplace(model, x, likelihood=wrong),
        lambda: bc.inference.dropout(model, wrong),
    ):
        with pytest.raises(ValueError, match=f"`likelihood` must be '{right}'.*{link}"):
            method()
