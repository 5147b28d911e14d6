import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, special, stats
from sklearn import metrics as sk

import bayesconv as bc
from bayesconv import likelihoods, metrics
from bayesconv.prediction.accumulator import Accumulator
from tests.helpers import assert_same, assert_within_errors, normal

GAUSSIAN = likelihoods.Gaussian(1.0)


def predict(likelihood, outputs):
    """The prediction for `outputs`, `[draws, n, ...]`."""
    return bc.Prediction.from_outputs(outputs, likelihood)


def test_class_summaries_and_scores():
    logits, y = 2 * normal(5, 60, 4), np.arange(60) % 4
    p, probs = predict("categorical", logits), special.softmax(np.float64(logits), -1)
    mean = probs.mean(0)
    entropy, expected = stats.entropy(mean, axis=-1), stats.entropy(probs, axis=-1).mean(0)
    assert_same(
        [p.mean, p.total, p.aleatoric, p.epistemic], [mean, entropy, expected, entropy - expected]
    )
    assert_same(p.standard_error, stats.sem(probs))
    assert_same(p.distribution().log_prob(y), np.log(mean[np.arange(60), y]))
    bins, error = np.digitize(mean.max(-1), np.linspace(0, 1, 16), right=True), 0
    for b in set(bins):
        error += abs(np.sum((mean.argmax(-1) == y)[bins == b] - mean.max(-1)[bins == b])) / 60
    report = {
        "accuracy": sk.accuracy_score(y, mean.argmax(-1)),
        "nll": sk.log_loss(y, mean),
        "ece": error,
        "brier": sum(sk.brier_score_loss(y == k, mean[:, k]) for k in range(4)),
    }
    for labels in (y, y[:, None], np.eye(4)[y], y.tolist()):
        assert_same(metrics.report(p, labels), report)
    kept, risk = metrics.risk_coverage(p, y)
    surest = np.argsort(entropy)[:30]
    assert_same([kept[29], risk[29]], [0.5, np.mean(mean.argmax(-1)[surest] != y[surest])])
    other = predict("categorical", 4 * normal(5, 9, 4, seed=1))
    assert_same(metrics.auroc(p, other), np.mean(other.epistemic[:, None] > p.epistemic))


def test_bernoulli():
    logits, y = normal(5, 30, 1), np.arange(30) % 2
    p, probs = predict("bernoulli", logits), special.expit(np.float64(logits))
    assert_same([p.mean, p.entropy], [probs.mean(0), stats.bernoulli(probs.mean(0)).entropy()])
    assert_same(p.distribution().mean(), p.mean)
    for labels in (y, y[:, None], np.eye(2)[y], y > 0):
        report = metrics.report(p, labels)
        assert_same(report["nll"], sk.log_loss(y, probs.mean(0)))
        assert_same(report["brier"], sk.brier_score_loss(y, probs.mean(0)))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_finite_at_extreme_logits(likelihood):
    p = predict(
        likelihood, np.float32([[[1000, -1000], [1000, -1000]], [[1000, -1000], [-1000, 1000]]])
    )
    y = np.array([[0, 1], [0, 1]])
    for value in [p.mean, p.entropy, p.mutual_information, *metrics.report(p, y).values()]:
        assert np.isfinite(value).all()
    assert_same(np.max(p.mutual_information), np.log(2))
    assert_same(np.min(p.log_prob(y)), -2000.0 if likelihood == "categorical" else -1000.0)


@pytest.mark.parametrize("centre", [-60, -1, 0, 25, 60])
def test_two_classes_keep_the_digits_of_a_small_probability(centre):
    logits = np.float64(normal(6, 50, 2) * 3) + [0, centre]
    p, logs = predict("categorical", logits), special.log_softmax(logits, -1)
    probs, rare = np.exp(logs), int(centre < 0)
    np.testing.assert_allclose(p.mean, probs.mean(0), 1e-9)
    np.testing.assert_allclose(p.epistemic_variance.T, [probs[..., rare].var(0)] * 2, 1e-6)
    np.testing.assert_allclose(p.aleatoric, -(probs * logs).sum(-1).mean(0), 1e-3)


def test_per_pixel_scores_are_marginal_unless_joint_is_asked_for():
    logits, y = normal(4, 3, 2, 5), np.array([[0, 1, 1, 0, 9]] * 3)
    p = predict(likelihoods.Categorical(axis=1, ignore_label=9), logits)
    logs = special.log_softmax(logits, 2)
    terms = np.where(y == 0, logs[:, :, 0], logs[:, :, 1]) * (y != 9)
    marginal = special.logsumexp(terms, 0) - np.log(4)
    assert_same(p.log_prob(y), marginal)
    assert_same(p.log_prob(y, joint=True), special.logsumexp(terms.sum(-1), 0) - np.log(4))
    assert_same(metrics.nll(p, y), -marginal[:, :4].mean())
    assert_same(p.mean, np.exp(logs).mean(0))
    assert p.distribution().batch_shape == (3, 5)


class Logistic(likelihoods.Likelihood):
    def distribution(self, params):
        import tensorflow_probability as tfp

        return tfp.distributions.Logistic(params[..., 0], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "channels", "components"),
    [
        (likelihoods.Gaussian(0.3), 1, lambda f: stats.norm(f, 0.3)),
        (
            likelihoods.Heteroscedastic(),
            2,
            lambda f: stats.norm(f[..., :1], np.logaddexp(0, f[..., 1:]) + 1e-5),
        ),
        (likelihoods.StudentT(0.5, df=3), 1, lambda f: stats.t(3, f, 0.5)),
        (likelihoods.Poisson(), 1, lambda f: stats.poisson(np.exp(f))),
        (Logistic(), 1, lambda f: stats.logistic(f, 0.5)),
    ],
)
def test_regression_equals_the_mixture(likelihood, channels, components):
    outputs, y = normal(6, 3, channels), np.array([[0.0], [1], [4]])
    p, parts = predict(likelihood, outputs), components(np.float64(outputs))
    assert_same([p.mean, p.epistemic], [parts.mean().mean(0), parts.mean().var(0)])
    assert_same([p.aleatoric, p.variance], [parts.var().mean(0), p.distribution().variance()], 1e-4)
    density = (parts.pmf if likelihood.discrete else parts.pdf)(y).mean(0)
    assert_same(
        [p.log_prob(y[:, 0]), p.distribution().log_prob(np.float32(y))], [np.log(density)] * 2, 1e-4
    )
    low, high = p.interval(0.8)
    for end, level in ((low, 0.1), (high, 0.9)):
        step = 1 if likelihood.discrete else 1e-4
        assert np.all(parts.cdf(end - step).mean(0) < level)
        assert np.all(parts.cdf(end + 1e-4).mean(0) >= level)

    def squared(t):
        return np.mean((parts.cdf(t).mean(0) - (t >= y)) ** 2)

    if likelihood.discrete:
        crps = sum(map(squared, range(200)))
    else:
        crps = integrate.quad(squared, -60, 60, points=y.ravel(), limit=200)[0]
    expected = {
        "rmse": sk.root_mean_squared_error(y, p.mean),
        "nll": -np.log(density).mean(),
        "crps": crps,
    }
    expected["coverage"] = np.mean((p.quantile(0.05) <= y) & (y <= p.quantile(0.95)))
    assert_same(metrics.report(p, y), expected, 2e-4)
    with pytest.raises(AttributeError, match="for classification"):
        _ = p.entropy
    with pytest.raises(ValueError, match=r"y.shape=\(1, 3\)"):
        p.log_prob(y.T)


@pytest.mark.parametrize(
    "name", ["categorical", "bernoulli", "gaussian", "heteroscedastic", "student_t", "poisson"]
)
def test_fisher_is_the_variance_of_the_score(name):
    likelihood, count = likelihoods.get(name), 20_000
    outputs = tf.tile([[0.3, -0.8]], [count, 1])
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        distribution = likelihood.distribution(likelihood.parameters(outputs))
        value = distribution.log_prob(tf.stop_gradient(distribution.sample(seed=(0, 0))))
    scores = np.float64(tape.gradient(value, outputs))
    products = scores[:, :, None] * scores[:, None]
    d, u = likelihood.fisher(outputs[:1])
    expected = np.diag(d[0]) - (0 if u is None else np.outer(u, u))
    assert_within_errors(products.mean(0), expected, products.std(0) / count**0.5)


def test_nan_targets_can_be_ignored():
    p = predict(likelihoods.Gaussian(1.0, ignore_label=float("nan")), normal(3, 4, 1))
    y = np.array([1, np.nan, 2, 3])
    assert_same(metrics.rmse(p, y), np.sqrt(np.nanmean((p.mean[:, 0] - y) ** 2)))
    with pytest.raises(ValueError, match="`y` must be finite"):
        metrics.rmse(predict(GAUSSIAN, normal(3, 4, 1)), y)


def test_chunks_keep_a_small_variance_beside_a_large_mean():
    likelihood = likelihoods.Gaussian(1.0)
    values = 1e9 + np.float64(normal(7, 2, 1))
    summary = Accumulator(likelihood, 7, 2, False)
    for draws in (slice(0, 3), slice(3, 4), slice(4, 7)):
        summary.add(draws.start, slice(0, 2), likelihood.parameters(tf.constant(values[draws])))
    p = bc.Prediction(likelihood, 7, *summary.finish())
    assert_same(p.epistemic_variance, values.var(0))
    with pytest.raises(ValueError, match="keep_draws=True"):
        p.interval()


def test_chunks_and_blocks_of_pixels_merge_exactly():
    logits = np.float64(normal(5, 3, 90, 90, 3))
    logits[:, 2, -1, :, 0] -= 900  # Underflows under every draw,
    logits[:2, 0, 0, :, 1] -= 900  # or only in the first chunk.
    likelihood = likelihoods.Categorical()
    summary = Accumulator(likelihood, 5, 3, False)
    for draws in (slice(0, 2), slice(2, 5)):
        for rows in (slice(0, 1), slice(1, 3)):
            summary.add(draws.start, rows, tf.constant(logits[draws, rows]))
    p, logs = bc.Prediction(likelihood, 5, *summary.finish()), special.log_softmax(logits, -1)
    assert_same(p.class_log_probs, special.logsumexp(logs, 0) - np.log(5), 1e-10)
    assert_same(p.epistemic_variance, np.exp(logs).var(0), 1e-10)
    assert_same(p.expected_entropy, stats.entropy(np.exp(logs), axis=-1).mean(0), 1e-10)


def test_a_subclass_keeps_its_own_class_probabilities():
    class Softened(likelihoods.Categorical):
        def class_log_probs(self, params):
            return tf.nn.log_softmax(params / 2)

    logits = normal(3, 4, 5)
    assert_same(predict(Softened(), logits).mean, special.softmax(logits / 2, -1).mean(0))


def test_temperature_undoes_overconfidence():
    logits, rng = 2 * normal(1, 20_000, 3), np.random.default_rng(1)
    y = np.argmax(logits[0] + rng.gumbel(size=(20_000, 3)), -1)
    probs = special.softmax(logits[0], -1)
    information = np.sum((probs * logits[0] ** 2).sum(-1) - (probs * logits[0]).sum(-1) ** 2)
    found = bc.calibration.fit_temperature(predict("categorical", 3 * logits), y)
    assert_within_errors(found / 3, 1, information**-0.5)


@pytest.mark.filterwarnings("ignore:The level of")
def test_conformal_coverage_is_exact_on_average():
    rng, splits, held = np.random.default_rng(0), 150, 19
    logits, noise = normal(2, 1000, 4), rng.standard_t(3, (1000, 1))
    labels, covered = rng.integers(0, 4, 1000), []
    p, q = predict("categorical", logits), predict(GAUSSIAN, logits[..., :1])
    for _ in range(splits):
        mask = rng.permutation(1000) < held
        sets = bc.calibration.ConformalSets(p, labels, 0.8, mask=mask)(p)
        low, high = bc.calibration.ConformalIntervals(q, noise, 0.8, mask=mask)(q)
        inside = (low <= noise) & (noise <= high)
        covered.append([sets[np.arange(1000), labels][~mask].mean(), inside[~mask].mean()])
    assert_within_errors(np.mean(covered, 0), 0.8, stats.sem(covered), 3.5)
    with pytest.raises(ValueError, match="at least 99 held-out"):
        bc.calibration.ConformalSets(p, labels, 0.99, mask=mask)
