import numpy as np
import pytest

from bayesconv.fitting import folds
from bayesconv.inference import copies


def dealt(members, labels, groups=None, counts=None):
    random, n = np.random.default_rng(0), len(labels)
    groups = copies.left_out_together(np.arange(n), groups)
    validators, every = folds.stratified(members, labels, groups, random), np.ones(n, bool)
    counts = every if counts is None else counts
    return folds.from_validators(validators, counts, every, labels, groups, 0, random)


@pytest.mark.parametrize(("members", "n"), [(10, 36), (10, 1003), (5, 60_000), (3, 30)])
def test_each_member_trains_on_all_that_it_does_not_validate_in_each_class_alike(members, n):
    labels = np.random.default_rng(1).choice(3, n, p=[0.5, 0.3, 0.2])
    found = dealt(members, labels)
    assert (found.validators[0] != found.validators[1]).all()
    for member, rows in enumerate(found.trained):
        assert rows.tolist() == np.flatnonzero((found.validators != member).all(0)).tolist()
        assert len(rows) >= min(0.72 * n, n - n // members)
        sizes = np.bincount(labels)
        np.testing.assert_allclose(np.bincount(labels[rows]), sizes * len(rows) / n, 0.01, 2.5)
    assert len(found.validators_of(found.scored)) == (2 if members > 4 else 1)
    assert len(found.scored) == pytest.approx(min(n, 4000), abs=1)


def test_a_group_is_left_out_as_a_whole():
    groups = np.random.default_rng(0).choice(list("abcdefghijklmnop"), 200)
    found = dealt(10, np.arange(200) % 2, groups)
    for member, rows in enumerate(found.trained):
        assert not set(groups[rows]) & set(groups[(found.validators == member).any(0)])


def test_a_class_with_one_example_is_trained_on_but_not_scored():
    found = dealt(10, np.r_[np.arange(40) % 2, 2])
    assert found.scored.tolist() == list(range(40))
    assert sum(40 in rows for rows in found.trained) == 8


def test_rows_without_targets_are_neither_trained_on_nor_scored():
    found = dealt(10, np.arange(40) % 2, counts=np.arange(40) < 30)
    assert max(map(max, [found.scored, *found.trained])) == 29


@pytest.mark.parametrize(("members", "n"), [(10, 200), (5, 50_000)])
def test_a_series_is_left_out_in_stretches_with_a_gap_on_each_side(members, n):
    validators = folds.in_order(members, n)
    every, random = np.ones(n, bool), np.random.default_rng(0)
    found = folds.from_validators(validators, every, every, None, np.arange(n), 4, random)
    for member, rows in enumerate(found.trained):
        is_held_out = (validators == member).any(0)
        assert (is_held_out != np.roll(is_held_out, 1)).sum() == 2
        edges = np.flatnonzero(is_held_out & ~(np.roll(is_held_out, 1) & np.roll(is_held_out, -1)))
        assert np.abs(rows[:, None] - edges).min() == 5


@pytest.mark.parametrize("groups", [[1, 2], [1] * 12, [np.nan, *range(11)]])
def test_bad_groups_are_named(groups):
    with pytest.raises(ValueError, match="groups"):
        copies.left_out_together(np.arange(12), groups)


def test_classes_that_no_other_fold_has_are_refused():
    with pytest.raises(ValueError, match="too many classes"):
        dealt(10, np.arange(12))
