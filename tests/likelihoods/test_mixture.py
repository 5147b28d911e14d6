"""Quantiles and the CRPS of mixtures that are far from a Gaussian, against SciPy."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import bayesconv as bc
from bayesconv import likelihoods, metrics
from tests.helpers import normal


def cases(draws, spread):
    """Predictions, each with the distributions that it mixes."""
    outputs = np.float32(1000 + spread * normal(draws, 7, 1))
    exact, raw = np.float64(outputs), 2 * normal(draws, 7, 1, seed=1)
    both = bc.Prediction.from_outputs(np.concatenate([outputs, raw], -1), "heteroscedastic")
    yield both, stats.norm(exact, np.float64(both.draws[..., 1]))
    yield bc.Prediction.from_outputs(outputs, likelihoods.Gaussian(0.5)), stats.norm(exact, 0.5)
    for df in (3, 4, 4.5, 7, 10):
        noise = likelihoods.StudentT(0.5, df)
        yield bc.Prediction.from_outputs(outputs, noise), stats.t(df, exact, 0.5)


@pytest.mark.parametrize("spread", [0, 0.3, 30])
@pytest.mark.parametrize("draws", [1, 2, 40])
def test_quantiles_of_narrow_and_of_separate_draws(draws, spread):
    for p, parts in cases(draws, spread):
        for q in (1e-6, 0.05, 0.5, 0.7, 1 - 1e-6):
            found = p.quantile(q)
            margin = 2 * np.spacing(found) + 1e-5 * np.sqrt(p.variance, dtype=float)
            assert np.all(parts.cdf(found - margin).mean(0) <= q + 1e-9)
            assert np.all(parts.cdf(found + margin).mean(0) >= q - 1e-9)


@pytest.mark.parametrize(("draws", "spread"), [(1, 0), (3, 10), (20, 0.3), (20, 3)])
def test_the_crps_is_its_integral(draws, spread):
    # The grid is finest at the target, and has a node on either side of it.
    u = np.linspace(-14, 14, 2800)
    t, widths = 1001 + np.sinh(u) / 100, np.cosh(u) / 100 * (u[1] - u[0])
    for p, parts in cases(draws, spread):
        below = parts.cdf(t).mean(0)
        expected = np.mean(np.square(below - (u > 0)) @ widths)
        np.testing.assert_allclose(metrics.crps(p, np.full(7, 1001)), expected, 3e-4)


@pytest.mark.parametrize("rate", [1e-3, 3, 2000, 1e6])
def test_counts_of_any_size(rate):
    outputs = np.log(rate) + np.float64(normal(3, 2, 1)) / np.sqrt(rate + 1)
    p, parts = bc.Prediction.from_outputs(outputs, "poisson"), stats.poisson(np.exp(outputs))
    for q in (1e-4, 0.5, 0.95):
        found = p.quantile(q)
        assert np.all((parts.cdf(found - 1).mean(0) < q) & (q <= parts.cdf(found).mean(0)))
    y, reach = round(rate) + 2, 12 * int(np.sqrt(rate) + 5)
    t = np.arange(max(y - reach, 0), y + reach)
    expected = np.square(parts.cdf(t).mean(0) - (t >= y)).sum(-1).mean()
    np.testing.assert_allclose(metrics.crps(p, [y, y]), expected, 1e-3)


def test_a_large_prediction_agrees_with_its_examples_one_by_one():
    """The whole is summarised in several pieces, which do not end where its examples do."""
    outputs, y = normal(32, 7, 1500, 4) / 2, normal(7, 1500, 2, seed=1)
    p = bc.Prediction.from_outputs(outputs, "heteroscedastic")

    def summaries(p, y):
        return *p.interval(), p.cdf(y), p.log_prob(y)

    each = [(p[row], y[[row]]) for row in range(7)]
    expected = np.concatenate([summaries(*pair) for pair in each], 1)
    np.testing.assert_allclose(summaries(p, y), expected, 1e-5, 1e-6)
    scores = [metrics.crps(*pair) for pair in each]
    np.testing.assert_allclose(metrics.crps(p, y), np.mean(scores), 1e-5)


@pytest.mark.parametrize(
    ("kind", "truth"),
    [(likelihoods.Gaussian, stats.norm), (likelihoods.StudentT, partial(stats.t, 4))],
)
def test_a_subclass_with_its_own_log_prob_has_quantiles(kind, truth):
    class Own(kind):
        def log_prob(self, params, y):
            return super().log_prob(params, y)

    outputs = np.float64(normal(5, 7, 1))
    quantiles = bc.Prediction.from_outputs(outputs, Own(0.5)).quantile(0.9)
    np.testing.assert_allclose(truth(outputs, 0.5).cdf(quantiles).mean(0), 0.9, 1e-6)


@pytest.mark.parametrize("rate", [1e-4, 1.0, 50.0])
def test_the_table_of_small_counts_agrees_with_scipy(rate):
    rates = rate * np.random.default_rng(0).uniform(0.2, 1.25, (8, 6, 1))
    p = bc.Prediction.from_outputs(np.log(rates), "poisson")
    y, counts = np.array([0, 1, 3, 40, 70, 500.0])[:, None], np.arange(600)
    cdf = stats.poisson.cdf(counts, rates).mean(0)
    np.testing.assert_allclose(p.cdf(y), stats.poisson.cdf(y, rates).mean(0), rtol=1e-5)
    for q in (1e-6, 0.05, 0.95, 1 - 1e-10):
        np.testing.assert_array_equal(p.quantile(q)[:, 0], (cdf < q).sum(1))
    expected = np.square(cdf - (counts >= y)).sum(1).mean()
    assert bc.metrics.crps(p, y) == pytest.approx(expected, rel=1e-5)
