"""What `fit` chooses and reports, and how good that is."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.calibration.by_example import Picked
from bayesconv.calibration.fitting import fit_parameters
from bayesconv.conversion import starts
from bayesconv.fitting import run, scoring
from bayesconv.fitting.rules import AdamRule, Rule
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, assert_within_errors, normal, served


@pytest.fixture(scope="module")
def regression():
    x, y = table(400)
    return x * [1, 1e3, 1e-3] + [5, 0, 1], 50 * y + 1000


@pytest.fixture(scope="module")
def draws(regression):
    return fit(mlp(hidden=32), *regression, "gaussian", methods=None)


def test_a_raw_table_is_fitted_nearly_down_to_its_noise(draws):
    x, y = table(2000, seed=1)
    scores = draws.evaluate(x * [1, 1e3, 1e-3] + [5, 0, 1], 50 * y + 1000)
    assert scores["nll"] < np.log(5 * np.sqrt(2 * np.pi * np.e)) + 0.25
    assert_within_errors(scores["coverage"], 0.9, 0.3 / 400**0.5, errors=3)


def test_held_out_predictions_calibrate_intervals(draws, regression):
    x, y = table(2000, seed=1)
    intervals = bc.calibration.ConformalIntervals(draws.held_out, regression[1])
    low, high = intervals(draws.predict_distribution(x * [1, 1e3, 1e-3] + [5, 0, 1]))
    y = 50 * y[:, None] + 1000
    assert_within_errors(np.mean((low <= y) & (y <= high)), 0.9, 0.3 / 400**0.5, errors=3)


def test_the_best_held_out_score_wins_and_losers_are_dropped(draws):
    rows = {row["method"]: row for row in draws.diagnostics["candidates"]}
    assert list(rows) == ["ensemble", "chains", "ivon", "dropout", "mixture"]
    best = min((row for row in rows.values() if row["nll"] is not None), key=lambda row: row["nll"])
    assert draws.diagnostics["method"] == best["method"]
    dropped = [row["nll"] for row in rows.values() if row["outcome"] == "dropped early"]
    assert min(dropped) > best["nll"]
    lines = str(draws.diagnostics).splitlines()
    assert len(lines) == 7
    assert [best["method"], f"{best['nll']:.3f}"] in [line.split()[:2] for line in lines]


def test_files_and_exports_take_raw_inputs(draws, regression, tmp_path):
    x = np.float32(regression[0][:5])
    draws.save(tmp_path / "draws.h5")
    loaded, p = bc.Draws.load(tmp_path / "draws.h5"), draws.predict_distribution(x)
    for other in (loaded, pickle.loads(pickle.dumps(draws))):
        assert_same(other.predict_distribution(x).draws, p.draws)
        assert other.held_out is None
    assert str(loaded.diagnostics) == str(draws.diagnostics)
    assert json.loads(json.dumps(draws.diagnostics)) == draws.diagnostics


@pytest.mark.usefixtures("short_runs")
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic"])
def test_exports_answer_in_the_targets_units(regression, likelihood, tmp_path):
    draws = fit(mlp(outputs=1 + (likelihood != "gaussian")), *regression, likelihood, members=3)
    p = draws.predict_distribution(x := np.float32(regression[0][:5]))
    draws.export(tmp_path / "served")
    draws.export(tmp_path / "model.tflite")
    runner = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    for found in (
        served(tmp_path / "served", x),
        runner(**dict.fromkeys(runner.get_input_details(), x)),
    ):
        assert_same([found["mean"], found["total"]], [p.mean, p.total], 1e-3)
    assert abs(p.mean - regression[1][:5, None]).max() < 50


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("method", ["ensemble", "chains", "ivon", "dropout"])
def test_no_member_has_trained_on_what_it_judges(method, monkeypatch):
    """Each member learns its own random labels, and can only guess the others."""
    x, y, seen = normal(60, 40), np.random.default_rng(1).integers(0, 2, 60), []
    score = scoring.Scorer.score
    monkeypatch.setattr(scoring.Scorer, "score", lambda *a: seen.append(a) or score(*a))
    fit(mlp(40, 2, 32), x, y, methods=[method])
    (own, sample), scores = seen[-1], score(*seen[-1])
    last, held_out = own.draws(sample, scores), own.result(sample, scores).held_out
    assert last.evaluate(x, y)["accuracy"] > 0.75
    assert_within_errors(bc.metrics.accuracy(held_out, y), 0.5, 0.5 / 60**0.5, errors=3)


@pytest.mark.usefixtures("short_runs")
def test_the_rows_of_a_group_do_not_vouch_for_one_another():
    groups, options = np.arange(240) % 60, {"likelihood": "categorical"}
    x = normal(60, 40)[groups] + 0.01 * normal(240, 40, seed=1)
    y = np.random.default_rng(1).integers(0, 2, 60)[groups]
    leaky, apart = (fit(mlp(40, 2), x, y, groups=g, **options) for g in (None, groups.astype(str)))
    assert bc.metrics.accuracy(leaky.held_out, y) > 0.9
    assert_within_errors(bc.metrics.accuracy(apart.held_out, y), 0.5, 0.5 / 60**0.5, errors=3)


def test_two_validators_tell_the_noise_of_all_the_members():
    """Members that err on their own by 0.5, about a truth whose noise is 1."""
    random, noise = np.random.default_rng(0), bc.likelihoods.Gaussian()
    means, y = 0.5 * random.normal(size=(10, 20_000)), random.normal(size=(20_000, 1, 1))
    params = np.stack([means, np.ones_like(means)], -1)
    two = Picked(params[:2].swapaxes(0, 1)[:, None, None], y, np.ones_like(y))
    *_, temperatures = scoring.extrapolated(noise, two, 2, 10)
    truth = fit_parameters(noise, params, y.ravel(), np.ones(20_000), True)
    assert temperatures.one == pytest.approx(1.25**0.5, abs=0.02)
    assert temperatures.all == pytest.approx(truth.adjustment.temperature, abs=0.05)


@pytest.mark.usefixtures("short_runs")
class TestRepeating:
    @pytest.fixture
    def call(self):
        return lambda **options: fit(
            mlp(3, 3), *blobs(), **{"methods": None, "members": 4} | options
        )

    def test_the_seed_alone_fixes_the_result(self, call):
        first, again, other = (
            call(seed=seed, methods=["dropout"])(blobs()[0]) for seed in (0, 0, 1)
        )
        np.testing.assert_array_equal(first, again)
        assert not np.allclose(np.mean(first, 0), np.mean(other, 0))

    @pytest.mark.slow
    def test_an_interrupted_run_goes_on_to_the_same_result(self, call, tmp_path, monkeypatch):
        whole, proceed, made = call(), run.Run.proceed, []

        def interrupted(self, leader):
            made.append((self.method.name, self.progress.steps))
            if self.method.name == "ivon" and self.progress.steps > 100 and not stopped:
                raise KeyboardInterrupt
            return proceed(self, leader)

        monkeypatch.setattr(run.Run, "proceed", interrupted)
        stopped = False
        with pytest.raises(KeyboardInterrupt):
            call(checkpoint=tmp_path / "new")
        stopped, made[:] = True, []
        resumed = call(checkpoint=tmp_path / "new", seed=None)
        assert ("ivon", 100) <= made[0] < ("ivon", 300)
        np.testing.assert_array_equal(resumed(blobs()[0]), whole(blobs()[0]))

    @pytest.mark.filterwarnings("ignore:The `budget` ran out")
    def test_a_budget_ends_the_run_and_a_checkpoint_keeps_it(self, call, tmp_path):
        cut = call(budget=1e-3, checkpoint=tmp_path)
        first, *others = cut.diagnostics["candidates"]
        assert (first["outcome"], first["steps"], len(cut.held_out)) == ("out of time", 1, 90)
        assert all(row["outcome"].startswith("not tried") for row in others)
        again = call(budget=1e-3, checkpoint=tmp_path)
        assert again.diagnostics["candidates"][0]["steps"] == 2

    def test_the_checkpoint_of_another_call_is_refused_and_kept(self, tmp_path):
        x, y = blobs()
        fit(mlp(3, 3), x, y, checkpoint=tmp_path)
        before, other = (tmp_path / "ensemble.h5").read_bytes(), mlp(3, 3)
        other.layers[0].activation = keras.activations.tanh
        for net, labels in [(mlp(3, 3), y[::-1]), (other, y), (mlp(3, 3, 5), y)]:
            with pytest.raises(ValueError, match="`checkpoint` must be a new folder"):
                fit(net, x, labels, checkpoint=tmp_path)
        assert (tmp_path / "ensemble.h5").read_bytes() == before


@pytest.mark.parametrize(
    "option",
    [{"budget": 0}, {"methods": ["laplace"]}, {"members": 1}, {"batch_size": 0}, {"seed": -1}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must"):
        fit(mlp(3, 3), *blobs(), **option)


def test_a_member_whose_relus_are_dead_starts_afresh(monkeypatch):
    first_values = starts.first_values

    def with_a_dead_one(*arguments):
        values = first_values(*arguments)
        if len(arguments) == 4:
            next(each for key, each in values.items() if key.endswith("bias"))[0] = -100
        return values

    monkeypatch.setattr(starts, "first_values", with_a_dead_one)
    x, y = table(200)
    outputs = fit(mlp(), x, y, "gaussian")(x).numpy()[..., 0]
    assert np.mean(np.square(outputs - y), 1).max() < y.var() / 2


@pytest.mark.parametrize("base", [Rule, AdamRule])
def test_a_rule_needs_a_name_of_its_own(base):
    with pytest.raises(ValueError, match="`methods` must hold only rules with a `name`"):
        fit(mlp(), *table(40), "gaussian", methods=[type("Mine", (base,), {})])
