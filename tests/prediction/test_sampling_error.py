"""What few draws, or dependent ones, get wrong, and what a prediction says of it."""

import keras
import numpy as np
import pytest
from scipy.signal import lfilter

import bayesconv as bc
from tests.helpers import assert_same, normal, served


def line(outputs=1):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(outputs, use_bias=False)])


@pytest.mark.parametrize("chains", [1, 4])
def test_the_standard_error_of_chains_is_their_spread_over_seeds(chains):
    # Each of 200 outputs is a run of its own, whose draws are correlated by 0.8.
    walks = lfilter([0.6], [1, -0.8], normal(420, chains, 3, 200), 0)[20:]
    p = bc.Draws(line(200), {"0/kernel": walks}, bc.likelihoods.Gaussian(1.0)).predict_distribution(
        np.ones((2, 3))
    )
    assert 0.8 < np.sqrt(np.mean(p.standard_error**2) / np.mean(p.mean**2)) < 1.2
    assert p.standard_error.mean() > 2 * np.sqrt(p.epistemic_variance / p.num_draws).mean()
    assert_same(bc.Prediction.concatenate([p, p[0]]).standard_error[2], p.standard_error[0])


@pytest.mark.parametrize("count", [32, 7])
def test_paired_draws_have_no_error_in_a_linear_mean(count, tmp_path):
    x, likelihood = normal(20, 3), bc.likelihoods.Gaussian(1.0)
    bc.inference.laplace(line(), x, likelihood=likelihood, draws=count).save(tmp_path / "draws.h5")
    p = bc.Draws.load(tmp_path / "draws.h5").predict_distribution(x, batch_size=7)
    assert p.standard_error.max() < 1e-5 < 0.01 < p.epistemic_variance.mean()


@pytest.mark.parametrize(("count", "scale"), [(5, 0.1), (5, 1.0), (32, 2.0)])
def test_mutual_information_does_not_grow_with_the_number_of_draws(count, scale):
    # Each of 600 inputs meets weights of its own.
    layer = bc.layers.Dense(3, posterior=bc.posteriors.MeanField(scale), use_bias=False)
    model, x = bc.BayesianModel(keras.Sequential([keras.Input((600,)), layer])), np.eye(600)
    few, many = (model.predict_distribution(x, n, seed=0).epistemic.mean() for n in (count, 1000))
    assert 0.92 < few / many < 1.08


def test_an_export_corrects_it_too_and_an_ensemble_needs_no_correction(tmp_path):
    x, net = normal(4, 3), bc.convert(line(3), posterior=bc.posteriors.MeanField(1.0))
    (draws := bc.BayesianModel(net).draw(3)).export(tmp_path / "served")
    assert_same(
        served(tmp_path / "served", x)["epistemic"], draws.predict_distribution(x).epistemic
    )
    p = bc.BayesianModel(bc.inference.stack([line(3), line(3)])).predict_distribution(x)
    assert_same(p.epistemic, p.total - p.aleatoric)


def test_sure_draws_that_all_disagree_have_no_more_information_than_entropy():
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, use_bias=False)])
    draws = bc.Draws(network, {"0/kernel": 50 * np.eye(3, dtype="float32")[:, None]})
    p = draws.predict_distribution(np.ones((1, 1)))
    np.testing.assert_allclose([p.epistemic, p.total], np.log(3), rtol=1e-5)
