"""Finds the rows that are copies of one example, and so must not vouch for one another.

Equal inputs are not always copies. Two binary columns have only four values, and a new example
will repeat one of them too. Such inputs are *common*, and their rows stay separate examples.
"""

from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from bayesconv.utils import checks
from bayesconv.utils.arrays import as_text

# With fewer different rows than this, all are common.
_FEW_ROWS = 10
# Published splits share a few examples, which training then leaves out. More are refused.
_MOST_SHARED = 0.1


def _tables(arrays: Any) -> list[np.ndarray]:
    """Each array as `[n, values]`."""
    each = (as_text(a) if a.dtype == object else a for a in keras.tree.flatten(arrays))
    return [a.reshape(len(a), -1) for a in each]


def _numbered(tables: list[np.ndarray]) -> np.ndarray:
    """A number for each row, in order of first appearance, which equal rows share."""
    hashes = ([hash(row.tobytes()) for row in table] for table in tables)
    numbers: dict[tuple[int, ...], int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in zip(*hashes, strict=True)])


def _is_expected(tables: list[np.ndarray], numbers: np.ndarray, size: int = 0) -> np.ndarray:
    """For each number, whether chance alone would put its row into data of this size.

    That is the size, times the product of the shares that the row's values have in their columns.
    The shares are taken among different rows, so that copies do not make themselves likely.
    With a `size`, the rows are a sample of so many.
    """
    _, firsts, sizes = np.unique(numbers, return_index=True, return_counts=True)
    if len(firsts) < _FEW_ROWS:
        return np.ones(len(firsts), bool)
    expected = np.where(sizes > 1, float(len(numbers)), size)
    for table in tables:
        # In a random order, since the first columns of an image are often blank.
        for column in np.random.default_rng(0).permutation(table.shape[1]):
            if expected.max() < 1:
                break
            _, value, counts = np.unique(
                table[firsts, column], return_inverse=True, return_counts=True
            )
            expected *= counts[value] / len(firsts)
    return expected >= 1


def are_common(x: Any, size: int) -> bool:
    """Whether chance would repeat most of these different inputs, among so many."""
    tables = _tables(x)
    return bool(_is_expected(tables, np.arange(len(tables[0])), size).mean() > 1 / 2)


def numbers(x: Any, y: Any) -> np.ndarray:
    """A number for each row, in order of first appearance, which copies share."""
    inputs = _numbered(x_tables := _tables(x))
    if inputs.max() + 1 == len(inputs):
        return inputs
    examples = _numbered(tables := [*x_tables, *_tables(y)])
    answers = np.bincount(inputs[np.unique(examples, return_index=True)[1]])
    # An input that is this frequent, and comes with several targets, was observed again and again.
    is_observed = (answers > 1) & (np.bincount(inputs) ** 2 >= len(inputs))
    is_expected = _is_expected(x_tables, inputs)
    # Under a common input, rows can still be copies by their targets, if those are real numbers.
    is_copy = ~_is_expected(tables, examples)[examples] & _has_real_targets(y)
    kinds = np.select([~(is_expected | is_observed)[inputs], is_copy], [0, 1], 2)
    within = np.choose(kinds, [inputs, examples, np.arange(len(inputs))])
    return _numbered([np.c_[kinds, within]])


def _has_real_targets(y: Any) -> bool:
    """Whether equal targets would be a coincidence, unlike equal labels or counts."""
    return any(a.dtype.kind == "f" and (a != np.round(a)).any() for a in _tables(y))


def joined(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The groups, with those merged that hold copies of one example.

    An input that links most of the groups, as a blank slice does patients, is left to be common.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, pairs = groups.max() + 1, np.unique(np.c_[groups, copies], axis=0)
    pairs = pairs[np.bincount(pairs[:, 1])[pairs[:, 1]] <= max(count / 2, 2)]
    size = count + copies.max() + 1
    links = coo_array((np.ones(len(pairs)), (pairs[:, 0], count + pairs[:, 1])), (size, size))
    return np.unique(connected_components(links, directed=False)[1][groups], return_inverse=True)[1]


def group_numbers(groups: ArrayLike, examples: int) -> np.ndarray:
    """Each row's group, from 0 on."""
    from sklearn.utils import check_array

    if np.shape(groups) != (examples,):
        raise checks.refuse("groups", f"have the shape {(examples,)}", f"shape {np.shape(groups)}")
    names = check_array(groups, dtype=None, ensure_2d=False, input_name="groups")
    numbers = np.unique(names.astype(str) if names.dtype == object else names, return_inverse=True)
    if len(numbers[0]) < 2:
        raise checks.refuse("groups", "hold two groups or more, to hold one out", numbers[0])
    return numbers[1]


def left_out_together(copies: np.ndarray, groups: ArrayLike | None) -> np.ndarray:
    """A number for each row, from the `numbers` of its copies and from any groups of the user's."""
    if groups is None:
        return copies
    together = joined(group_numbers(groups, len(copies)), copies)
    if not together.any():
        rule = "hold two groups or more that share no example"
        raise checks.refuse("groups", rule, "groups that hold copies of one another's rows")
    return together


def refuse_shared(copies: np.ndarray, training: int) -> None:
    """Refuses validation data, the rows after the first so many, that repeats the others."""
    if (share := np.isin(copies[training:], copies[:training]).mean()) > _MOST_SHARED:
        rule = "hold other examples than `x`"
        raise checks.refuse("validation_data", rule, f"examples of which {share:.0%} are in `x`")
