"""Each guarantee over repeated splits: at its level, and at most three points over."""

import pickle

import numpy as np
import pytest
from scipy import ndimage, special

import bayesconv as bc
from bayesconv.calibration import (
    AdaptiveIntervals,
    ConformalIntervals,
    ConformalMasks,
    ConformalSets,
)
from bayesconv.likelihoods import Bernoulli, Categorical, Gaussian
from bayesconv.prediction.prediction import reused
from tests.helpers import assert_same, assert_within_errors, normal

predicted = bc.Prediction.from_outputs


def assert_at_level(covered, level=0.9):
    """`covered` is `[splits, groups]`."""
    mean, error = np.mean(covered, 0), np.std(covered, 0) / np.sqrt(len(covered))
    assert np.all((mean > level - 3.5 * error) & (mean < level + 0.03)), mean


def rare(n, seed):
    """Three classes, the last of them 2%, under their true probabilities."""
    rng, shares = np.random.default_rng(seed), [0.58, 0.4, 0.02]
    y = rng.choice(3, n, p=shares)
    logits = 1.5 * (1.5 * np.eye(3)[y] + rng.normal(size=(n, 3))) + np.log(shares)
    return predicted(np.float32(logits)[None], "categorical"), y


@pytest.mark.parametrize("score", ["probability", "aps"])
def test_each_class_is_covered(score):
    covered = []
    for seed in range(40):
        p, y = rare(8000, seed)
        sets = ConformalSets(p[:4000], y[:4000], per_class=True, score=score)(p[4000:])
        covered.append([sets[y[4000:] == label, label].mean() for label in range(3)])
    assert_at_level(covered)
    with pytest.warns(UserWarning, match=r"covers \d+% of class 2. Pass `per_class=True`"):
        ConformalSets(p, y, score=score)


@pytest.mark.filterwarnings("ignore:The level of")
def test_adaptive_sets_cover_easy_and_hard_examples_alike():
    p, y = rare(40_000, 0)
    made = ConformalSets(p[:20_000], y[:20_000], score="aps")
    sets, mean = made(p), p.mean
    hits, parts = sets[np.arange(len(y)), y], np.array_split(np.argsort(p.entropy), 4)
    # Under the true probabilities, APS holds its level for every kind of example.
    assert_same([hits[part].mean() for part in parts], [0.9] * 4, 0.008)
    assert abs(made.threshold - 0.9) < 0.01
    ahead = (mean[:, None, :] * (mean[:, None, :] > mean[..., None])).sum(-1)
    assert sets[ahead + mean < made.threshold - 1e-5].all()
    assert not sets[ahead > made.threshold + 1e-5].any()
    assert (made(p) == sets).all()


@pytest.mark.filterwarnings("ignore:The level of")
def test_the_randomness_of_adaptive_sets_is_a_seed():
    """With equal predictions, only independent random numbers can hold the level."""
    n, probs = 4000, np.float32([0.6, 0.25, 0.15])
    logits, y = np.tile(np.log(probs), (1, n, 1)), np.random.default_rng(0).choice(3, n, p=probs)
    p, rounded = (predicted(each, "categorical") for each in (logits, np.nextafter(logits, 0)))
    first, again, other = (ConformalSets(p, y, 0.7, score="aps", seed=s) for s in (1, 1, 2))
    assert_within_errors((first(p) @ probs).mean(), 0.7, np.sqrt(2 * 0.7 * 0.3 / n))
    assert (first(p) == again(p)).all()
    assert (first(p) == first(rounded)).mean() > 0.999
    assert (first(p) != other(p)).any(1).mean() > 0.2


@pytest.mark.filterwarnings("ignore:The level of")
def test_adaptive_sets_hold_their_level_when_served_one_at_a_time():
    p, y = rare(6000, 0)
    made = ConformalSets(p[:3000], y[:3000], 0.7, score="aps")
    hits = [made(p[i])[0, y[i]] for i in range(3000, 6000)]
    assert_within_errors(np.mean(hits), 0.7, np.sqrt(2 * 0.7 * 0.3 / 3000))


def test_each_label_of_a_bernoulli_has_its_own_thresholds():
    logits = normal(1, 600, 2, 20) + np.float32([[-3], [1]])
    y = np.random.default_rng(1).random(logits.shape[1:]) < special.expit(logits[0])
    p = predicted(logits, Bernoulli(axis=1))
    sets = ConformalSets(p, y, per_class=True)(p)
    covered = [sets[:, c, :, k][y[:, c] == k].mean() for c in (0, 1) for k in (0, 1)]
    assert_same(covered, [0.9] * 4, 0.002)


def test_a_class_with_too_few_examples_is_in_every_set():
    p, y = rare(200, 0)
    with pytest.warns(UserWarning, match="these have fewer: {'class 2'"):
        made = ConformalSets(p, y, per_class=True)
    assert made.threshold[2] == 0
    assert made(p)[:, 2].all()
    with pytest.raises(ValueError, match="at least 9 held-out targets"):
        ConformalSets(p[:6], y[:6], per_class=True)
    with pytest.raises(ValueError, match="held-out prediction's 3 channels"):
        made(predicted(normal(1, 5, 4), "categorical"))


@pytest.mark.parametrize("axis", [-1, 1])
def test_each_output_is_covered(axis):
    covered, p = [], predicted(np.zeros((1, 200, 2, 2)), Gaussian(1.0, axis=axis))
    for seed in range(40):
        y = np.moveaxis(normal(200, 2, 2, seed=seed) * [0.1, 2], -1, axis)
        low, high = ConformalIntervals(p[:100], y[:100], per_output=True)(p[100:])
        covered.append(np.moveaxis((low <= y[100:]) & (y[100:] <= high), axis, -1).mean((0, 1)))
    assert_at_level(covered)
    with pytest.warns(UserWarning, match="of output 1. Pass `per_output=True`"):
        ConformalIntervals(p, y, 0.75)


def blobs(n, seed):
    """Logits and labels of three classes. Images differ in difficulty, and some lack a class."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=(n, 12, 12)), (0, 2, 2))
    y = np.digitize(field / field.std(), [0.5, 1.5])
    signal = rng.uniform(0, 4, (n, 1, 1, 1)) * np.eye(3)[y]
    return np.float32(signal + rng.normal(size=signal.shape))[None], y


def test_masks_hold_their_share_of_each_object():
    covered = []
    for seed in range(30):
        logits, y = blobs(400, seed)
        p = predicted(logits, "categorical")
        masks, true = ConformalMasks(p[:200], y[:200])(p[200:]), np.eye(3)[y[200:]]
        areas, found = true.sum((1, 2)), (true * masks).sum((1, 2))
        covered.append((found / np.maximum(areas, 1)).sum(0) / (areas > 0).sum(0))
    assert_at_level(covered)


def test_a_masks_threshold_is_the_strictest_that_controls_the_risk():
    logits, y = blobs(30, 0)
    p, y = predicted(logits[..., 1:2], "bernoulli"), y == 1
    made = ConformalMasks(p, y, 0.8)

    def risk(threshold):
        missed = [
            np.mean(a[b] < threshold) for a, b in zip(p.mean[..., 0], y, strict=True) if b.any()
        ]
        return (sum(missed) + 1) / (len(missed) + 1)

    strictest = max(t for t in p.mean[y][:, 0] if risk(t) <= 0.2)
    assert_same(made.threshold, np.array([strictest]))
    assert (made(p) == (p.mean >= strictest)).all()
    first = predicted(np.moveaxis(logits, -1, 2), Categorical(axis=1))
    last = predicted(logits, "categorical")
    expected = np.moveaxis(ConformalMasks(last, y * 1 + (logits[0, ..., 2] > 1))(last), -1, 1)
    assert (ConformalMasks(first, y * 1 + (logits[0, ..., 2] > 1))(first) == expected).all()
    with pytest.raises(ValueError, match="9 held-out images with an object"):
        ConformalMasks(p[:8], y[:8])
    with pytest.raises(ValueError, match="label at each position"):
        ConformalMasks(*rare(20, 0))


def test_intervals_follow_a_series_whose_noise_doubles():
    # Each of 100 outputs is a series of its own.
    p = predicted(np.zeros((1, 1200, 100)), Gaussian(1.0))
    y = normal(1200, 100) * np.repeat([1, 2], [700, 500])[:, None]
    made = AdaptiveIntervals(p[:200], y[:200])
    twin = pickle.loads(pickle.dumps(made))
    low, high = made.update(p[200:], y[200:])
    inside = (low <= y[200:]) & (y[200:] <= high)
    assert_at_level(np.stack([inside.mean(0), inside[-300:].mean(0)], 1))
    assert np.mean(np.abs(y[700:]) <= ConformalIntervals(p[:200], y[:200]).threshold) < 0.62
    for step in range(200, 230):
        assert_same(twin(p[step])[1][0], high[step - 200])
        twin.update(p[step], y[step : step + 1])
    before = twin.threshold
    twin.update(p[:5], y[:5] * np.nan, mask=np.zeros(5))
    assert_same(twin.threshold, before, 0)


def test_intervals_stay_finite_and_catch_up_with_any_growth():
    p, y = predicted(np.zeros((1, 1100)), Gaussian(1.0)), normal(1100) * 1.02 ** np.arange(1100)
    low, high = AdaptiveIntervals(p[:20], y[:20]).update(p[20:], y[20:])
    assert np.isfinite(high).all()
    assert np.mean((low <= y[20:]) & (y[20:] <= high)) > 0.88


def test_adaptive_intervals_go_on_after_a_restart_as_if_there_were_none(tmp_path):
    y = np.random.default_rng(0).normal(size=(300, 2)) * np.linspace(1, 3, 300)[:, None]
    p = bc.Prediction.from_outputs(np.zeros((1, 300, 2)), bc.likelihoods.Gaussian(1.0))
    running = bc.calibration.AdaptiveIntervals(p[:40], y[:40], 0.8, mask=np.full(40, 2.0))
    running.update(p[40:150], y[40:150])
    running.save(tmp_path / "state.h5")
    loaded = bc.calibration.AdaptiveIntervals.load(tmp_path / "state.h5")
    np.testing.assert_array_equal(*(each.update(p[150:], y[150:]) for each in (loaded, running)))


@pytest.mark.parametrize("copies", [1, 3])
def test_examples_that_chose_the_method_take_the_next_rank_however_often_they_are_there(copies):
    y = np.repeat(np.arange(1.0, 41), copies)
    p = bc.Prediction.from_outputs(np.zeros((1, len(y), 1)), bc.likelihoods.Gaussian(1.0))
    assert ConformalIntervals(p, y).threshold == 37
    assert ConformalIntervals(reused(p, copies)[::-1], y[::-1]).threshold == 38
