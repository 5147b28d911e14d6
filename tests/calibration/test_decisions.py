import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import bayesconv as bc
from bayesconv.calibration import ConformalIntervals, ConformalMasks, ConformalSets, Thresholds
from tests.fixtures import make_decisions


def findings(seed, count, rates=(0.03, 0.4)):
    """A rare and a common label, whose scores are too high for their rates."""
    rng = np.random.default_rng(seed)
    y = rng.random((count, len(rates))) < rates
    return bc.Prediction.from_outputs((2 * y + rng.normal(size=y.shape))[None], "bernoulli"), y


def test_thresholds_hold_their_sensitivity_over_100_seeds():
    p, y = findings(100, 100_000)
    found = [Thresholds(*findings(seed, 1200))(p).T[y.T] for seed in range(100)]
    rare = np.array([each[: y[:, 0].sum()].mean() for each in found])
    common = np.array([each[y[:, 0].sum() :].mean() for each in found])
    # A rank of `n` scores can exceed its level by `1 / (n + 1)`, for about 36 and 480 positives.
    for shares, excess in ((rare, 1 / 30), (common, 1 / 400)):
        error = 3 * np.hypot(shares.std() / 10, np.sqrt(0.05 / len(found[0]) * 14))
        assert 0.95 - error < shares.mean() < 0.95 + excess + error


def test_a_threshold_is_the_score_of_its_rank_and_reports_its_specificity():
    probs = np.arange(1, 50) / 50
    p = bc.Prediction.from_outputs(logit(probs)[None, :, None], "bernoulli")
    flags = Thresholds(p, probs > 0.21, sensitivity=0.9)  # Of 39 positives, the 36th from the top.
    assert flags.threshold == pytest.approx([0.28], 1e-4)
    assert flags(p)[:, 0].tolist() == (probs > 0.27).tolist()
    assert flags.specificity.tolist() == [1]


def test_too_few_positives_are_named_and_counted():
    pets = bc.likelihoods.Categorical(classes=["cat", "dog"])
    p, y = bc.Prediction.from_outputs(np.zeros((1, 40, 2)), pets), ["cat"] * 33 + ["dog"] * 7
    with pytest.raises(ValueError, match=r"at least 19 held-out positives.* 7 of the label 'dog'"):
        Thresholds(p, y)
    assert Thresholds(p, y, [0.95, 0.8])(p).all()
    for bad in (1, [0.9] * 3, "high"):
        with pytest.raises(ValueError, match="`sensitivity` must"):
            Thresholds(p, y, bad)


def slices(seed, count):
    """Half are empty. A small object's probabilities are hardly above the background's."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 30, count) * (np.arange(count) % 2)
    y = np.arange(100) < sizes[:, None]
    logits = rng.normal(-7, 1, y.shape) + y * rng.uniform(0, 10, y.shape)
    return bc.Prediction.from_outputs(logits[None, ..., None], "bernoulli"), y


def test_masks_leave_empty_images_alone_and_still_hold_their_level():
    p, y = slices(100, 4000)
    has_object, held, marked, ungated = y.any(1), [], [], []
    for seed in range(20):
        masks = ConformalMasks(*slices(seed, 300), level=0.8)
        found = masks(p)[..., 0]
        held.append(np.mean((found & y)[has_object].sum(1) / y[has_object].sum(1)))
        marked.append(found[~has_object].any(1).mean())
        ungated.append((p.mean[~has_object] >= masks.threshold).any(1).mean())
    assert np.mean(held) > 0.8 - 3 * np.std(held) / 20**0.5
    assert np.mean(marked) < 0.05 < 0.5 < np.mean(ungated)


@pytest.mark.parametrize("name", make_decisions.KINDS)
def test_decisions_save_and_load(name, tmp_path):
    made, p = make_decisions.made(name)
    made.save(path := tmp_path / "decision.h5")
    loaded = type(made).load(path)
    np.testing.assert_array_equal(loaded(p), made(p), strict=True)
    np.testing.assert_array_equal(loaded.threshold, made.threshold)
    with pytest.raises(ValueError, match="be a whole file"):
        (Thresholds if type(made) is ConformalSets else ConformalSets).load(path)


def test_sets_of_unnamed_classes_number_them_and_serve_named_ones():
    logits, y = np.log([[[0.6, 0.3, 0.1]] * 20]), [0] * 12 + [1] * 7 + [2]
    sets = ConformalSets(bc.Prediction.from_outputs(logits, "categorical"), y)
    named = bc.Prediction.from_outputs(logits, bc.likelihoods.Categorical(classes=list("abc")))
    assert sets.classes[sets(named)[0]].tolist() == [0, 1]
    assert repr(sets) == "<ConformalSets: level=0.9, score=probability>"


def named(p, columns):
    """The same prediction, with its labels under these names."""
    return bc.Prediction.from_outputs(
        logit(p.mean)[None], bc.likelihoods.Bernoulli(columns=columns)
    )


def test_labels_in_another_order_are_refused_also_by_a_saved_file(tmp_path):
    p, y = findings(0, 2000)
    Thresholds(named(p, ["rare", "common"]), y).save(tmp_path / "flags.h5")
    flags = Thresholds.load(tmp_path / "flags.h5")
    assert flags.columns.tolist() == ["rare", "common"]
    np.testing.assert_array_equal(flags(named(p, ["rare", "common"])), flags(p))
    with pytest.raises(ValueError, match=r"the held-out columns, \['rare', 'common'\]"):
        flags(named(p, ["common", "rare"]))


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_sensitivities_are_read_by_name(kind):
    p, y = findings(0, 2000)
    p = named(p, ["rare", "common"])
    assert Thresholds(p, y, kind({"common": 0.5, "rare": 0.9})).sensitivity.tolist() == [0.9, 0.5]
    with pytest.raises(ValueError, match="`sensitivity` must name each of the labels"):
        Thresholds(p, y, kind({"rare": 0.9}))


@pytest.mark.parametrize(
    ("kind", "fitted", "given", "shape", "words"),
    [
        (ConformalSets, "categorical", "bernoulli", (40, 2), "one class of several"),
        (Thresholds, "bernoulli", "categorical", (40, 2), "a yes or no for each label"),
        (Thresholds, "bernoulli", "bernoulli", (40, 5, 2), "no label at each position"),
        (ConformalIntervals, "poisson", bc.likelihoods.Gaussian(1.0), (40, 2), "whole numbers"),
    ],
)
def test_a_prediction_of_another_kind_is_refused(kind, fitted, given, shape, words):
    outputs = np.random.default_rng(0).normal(size=(1, *shape))
    y = np.eye(2)[np.arange(40) % 2]
    decision = kind(bc.Prediction.from_outputs(3 * y[None], fitted), y)
    with pytest.raises(ValueError, match=words):
        decision(bc.Prediction.from_outputs(outputs, given))


def test_pixels_that_are_left_out_do_not_show_an_objects_presence():
    p, y = slices(0, 300)
    logits = np.pad(logit(p.mean), [(0, 0), (0, 5), (0, 0)], constant_values=1.0)
    padded = bc.Prediction.from_outputs(logits[None], "bernoulli")
    inside = np.pad(np.ones_like(y), [(0, 0), (0, 5)])
    masks = ConformalMasks(padded, np.pad(y, [(0, 0), (0, 5)]), 0.8, mask=inside)
    assert masks.presence == pytest.approx(ConformalMasks(p, y, 0.8).presence, 1e-4)


@pytest.mark.parametrize("as_given", [pd.DataFrame, np.asarray, lambda a: a[["rare", "common"]]])
def test_a_mask_moves_with_the_columns_of_its_targets(as_given):
    p, y = findings(0, 200)
    known = pd.DataFrame({"common": np.arange(200) < 50, "rare": True})
    table = pd.DataFrame({"common": y[:, 1], "rare": y[:, 0]})
    report = bc.metrics.report(
        named(p, ["rare", "common"]), table, mask=as_given(known), per_class=True
    )
    assert [each["count"] for each in report["per_class"].values()] == [
        y[:, 0].sum(),
        y[:50, 1].sum(),
    ]


def test_classes_are_named_by_one_hot_columns_and_spare_outputs_by_number():
    logits, y = 3 * np.eye(3)[None, np.arange(60) % 2], np.array(["cat", "dog"] * 30)
    spare = bc.Prediction.from_outputs(logits, bc.likelihoods.Categorical(classes=["cat", "dog"]))
    assert list(bc.metrics.report(spare, y, per_class=True)["per_class"]) == ["cat", "dog", 2]
    assert ConformalSets(spare, y).classes.tolist() == ["cat", "dog", "2"]
    rows = pd.get_dummies(y)
    for known in ("columns", "classes"):
        likelihood = bc.likelihoods.Categorical(**{known: ["cat", "dog"]})
        p = bc.Prediction.from_outputs(logits[..., :2], likelihood)
        assert ConformalSets(p, rows).classes.tolist() == ["cat", "dog"]
        assert bc.metrics.accuracy(p, rows[["dog", "cat"]]) == 1
