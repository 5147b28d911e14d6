"""The samplers and the students take data in any units."""

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.fitting.cases import fit, mlp
from tests.helpers import normal, slow

X = normal(1200, 3).astype(float)
Y = X[:, 0] + np.sin(X[:, 1]) + 0.3 * normal(1200, seed=1)
SAMPLERS = {
    "mclmc": lambda *a, **k: bc.inference.mclmc(*a, steps=1000, warmup=1000, **k),
    "sghmc": bc.inference.sghmc,
}
FORMS = {
    "offset": (X, Y + 5000, 1),
    "year": (X + [2000, 0, 0], Y + 300, 1),
    "small": (X * 1e-5, Y * 1e-6, 1e-6),
}


@pytest.mark.parametrize(
    "case", [("mclmc", "year"), *slow(("mclmc", "offset"), ("mclmc", "small"), ("sghmc", "year"))]
)
@pytest.mark.parametrize("is_trained", [False, *slow(True)])
def test_a_sampler_finds_the_noise_in_any_units(case, is_trained):
    (x, y, unit), net = FORMS[case[1]], mlp(hidden=8)
    if is_trained and case[0] == "mclmc":
        net.compile("adam", "mse")
        net.fit(x[:200], y[:200], verbose=0)
    p = SAMPLERS[case[0]](
        net, x[:200], y[:200], likelihood="gaussian", seed=0
    ).predict_distribution(x[200:])
    low, high = p.interval(0.9)
    assert bc.metrics.rmse(p, y[200:]) / unit < 0.36
    assert np.mean(high - low) / unit == pytest.approx(1.03, rel=0.15)


@pytest.mark.slow
def test_a_linear_regression_beyond_its_prior_is_standardised():
    net, y = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), X[:, 0] + 5000
    y += 0.3 * normal(1200, seed=1)
    draws = bc.inference.sghmc(net, X[:200], y[:200], likelihood="gaussian", seed=0)
    assert bc.metrics.rmse(draws.predict_distribution(X[200:]), y[200:]) < 0.33


@pytest.mark.parametrize("likelihood", ["gaussian", *slow("poisson")])
def test_far_from_the_data_a_student_stays_near_its_teacher(likelihood):
    y = (
        Y
        if likelihood == "gaussian"
        else np.random.default_rng(0).poisson(np.exp(2 + X[:, 0] / 10))
    )
    teacher = fit(mlp(hidden=32), X[:300], y[:300], likelihood)
    student = bc.inference.distill(teacher, X[:300], seed=0, verbose=False)
    directions = normal(100, 3, seed=2)
    for distance in (5, 10, 50):
        far = distance * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        ours, theirs = (each.predict_distribution(far) for each in (student, teacher))
        assert np.abs(np.log(ours.epistemic / theirs.epistemic)).mean() < np.log(2)
        assert np.mean(np.abs(ours.mean - theirs.mean) / theirs.total**0.5) < 1


def test_an_offset_of_the_targets_does_not_reach_a_students_uncertainty():
    teacher = fit(mlp(), X[:300], Y[:300] + 1e6, "gaussian")
    student = bc.inference.distill(teacher, X[:300], steps=2000, seed=0, verbose=False)
    ours, theirs = (each.predict_distribution(X[300:]).epistemic for each in (student, teacher))
    assert ours.mean() / theirs.mean() == pytest.approx(1, abs=0.35)
    assert student.diagnostics["epistemic_error"] > 0.01
