"""A weight counts as copies of its element, a soft label as its classes, and ties in no order."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure

import bayesconv as bc
from bayesconv import calibration, metrics
from tests.helpers import assert_same, normal

RANDOM = np.random.default_rng(0)
COPIES = RANDOM.integers(4, size=60)
ROWS = np.repeat(np.arange(60), COPIES)
CASES = {
    "classes": (normal(4, 60, 3), "categorical", RANDOM.integers(3, size=60)),
    "pixels": (normal(4, 60, 3, 3, 2), "bernoulli", RANDOM.integers(2, size=(60, 3, 3, 2))),
    "values": (normal(4, 60, 2), bc.likelihoods.Gaussian(1.0), normal(60, 2, seed=1)),
}


def threshold(kind, p, y, **options):
    return kind(p, y, 0.7, **options).threshold


def curve(p, y, **options):
    """Where the weighted curve has its points, both are the same."""
    return np.interp([0.5, 1], *metrics.risk_coverage(p, y, **options)).round(1)


def plotted(p, y, **options):
    return (
        bc.plots.reliability_diagram(p, y, ax=Figure().subplots(), **options).lines[1].get_xydata()
    )


@pytest.mark.parametrize(
    ("case", "score"),
    [
        *((case, score) for case in CASES for score in (metrics.report, curve)),
        ("classes", metrics.reliability),
        ("classes", plotted),
        ("classes", calibration.fit_temperature),
        ("classes", partial(threshold, calibration.ConformalSets, per_class=True)),
        ("pixels", partial(threshold, calibration.ConformalSets, per_class=True)),
        ("pixels", partial(threshold, calibration.ConformalMasks)),
        ("pixels", metrics.foreground_ece),
        ("values", partial(threshold, calibration.ConformalIntervals, per_output=True)),
    ],
)
def test_a_weight_counts_as_copies(case, score):
    outputs, likelihood, y = CASES[case]
    p = bc.Prediction.from_outputs(outputs, likelihood)
    assert_same(score(p, y, mask=COPIES), score(p[ROWS], y[ROWS]), 1e-4)


def test_a_datasets_weights_count():
    layer = bc.layers.Dense(2, posterior="point", use_bias=False)
    model = bc.BayesianModel(keras.Sequential([keras.Input((1,)), layer]))
    layer.set_weights([np.log([[0.9, 0.1]])])
    rows = tf.data.Dataset.from_tensor_slices((np.ones((2, 1)), [0, 1], [9.0, 1.0])).batch(1)
    scores = model.draw().evaluate(rows)
    assert_same([scores[name] for name in ("accuracy", "nll", "ece")], [0.9, 0.325, 0], 1e-3)


def test_true_probabilities_as_labels_are_calibrated():
    p = bc.Prediction.from_outputs(normal(1, 2000, 4), "categorical")
    scores = metrics.report(p, p.mean)
    assert_same([scores["ece"], scores["accuracy"]], [0, p.mean.max(-1).mean()])
    assert_same(scores["brier"], 1 - np.square(p.mean).sum(-1).mean())
    sets = calibration.ConformalSets(p, p.mean)(p)
    assert_same((sets * p.mean).sum(-1).mean(), 0.9, 1e-3)


@pytest.mark.parametrize("rate", [0.05, 0.5, 3, 50])
def test_counts_get_intervals_in_whole_numbers(rate):
    y = np.random.default_rng(0).poisson(rate, (4000, 1))
    p = bc.Prediction.from_outputs(np.full((1, 4000, 1), np.log(rate), "float32"), "poisson")
    for kind in (calibration.ConformalIntervals, calibration.AdaptiveIntervals):
        low, high = kind(p[:2000], y[:2000])(p[2000:])
        assert low.min() >= 0
        assert not np.any(np.r_[low, high] % 1)
        assert np.mean((low <= y[2000:]) & (y[2000:] <= high)) > 0.88


@pytest.mark.parametrize("seed", range(10))
def test_the_serving_rule_gives_the_same_sets_with_ties(seed):
    logits = np.tile(normal(3, 2, 4, seed=seed), (1, 13, 1))
    p = bc.Prediction.from_outputs(logits, "categorical")
    sets = calibration.ConformalSets(p, np.arange(26) // 7, 0.5, per_class=seed > 4)
    for rounding in (1, 1 - 2e-7):
        assert np.array_equal(p.mean * np.float32(rounding) >= sets.threshold, sets(p))


def test_each_step_of_a_forecast_is_an_output():
    y = normal(4000, 2, 1) * np.float32([[0.1], [2]])
    p = bc.Prediction.from_outputs(np.zeros((1, *y.shape)), bc.likelihoods.Gaussian(1.0))
    low, high = calibration.ConformalIntervals(p[:2000], y[:2000], per_output=True)(p[2000:])
    assert_same(np.mean((low <= y[2000:]) & (y[2000:] <= high), (0, 2)), np.full(2, 0.9), 0.015)


@pytest.mark.parametrize("order", [1, -1])
def test_tied_scores_share_their_errors(order):
    p = bc.Prediction.from_outputs(np.tile([2.0, 0], (1, 50, 1)), "categorical")
    assert_same(metrics.risk_coverage(p, (np.arange(50) < 10)[::order])[1], np.full(50, 0.2))


def test_auroc_refuses_labels():
    p = bc.Prediction.from_outputs(np.random.default_rng(0).normal(size=(3, 8, 2)), "categorical")
    y = np.arange(8) % 2
    for given in [(p, y), (p, np.eye(2)[y]), (y, p.mean[:, 1]), (p.mean[:, 1], y > 0)]:
        with pytest.raises(ValueError, match="roc_auc_score"):
            bc.metrics.auroc(*given)
