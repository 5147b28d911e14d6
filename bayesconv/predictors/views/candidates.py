"""The views that are worth a try on inputs of some shape."""

import itertools
from collections.abc import Sequence

from bayesconv.predictors.views.view import View

# The candidates of `docs/methods.md`, among which held-out data chooses. Shifts are in positions
# and in shares of an axis, and none hides more than `_MOST_SHARE` of the axis.
_SHIFTS, _SHARES, _MOST_SHARE = (1, 2), (1 / 32, 1 / 16), 1 / 4
# The factors by which views enlarge an input, and by which they scale its values.
_ZOOMS, _GAIN = (1.04, 1.1), 1.1

# Views that are taken or left together: a change and its opposite, whose biases cancel.
Group = tuple[View, ...]


def _flips(rank: int) -> list[Group]:
    subsets = (
        s for count in range(1, rank + 1) for s in itertools.combinations(range(rank), count)
    )
    return [(View(f"flip {', '.join(map(str, axes))}", flips=axes),) for axes in subsets]


def _turns(sizes: Sequence[int]) -> list[Group]:
    """Quarter turns, and the flips about the diagonals, in each plane that is a square."""
    groups: list[Group] = []
    for a, b in itertools.combinations(range(len(sizes)), 2):
        order = tuple({a: b, b: a}.get(axis, axis) for axis in range(len(sizes)))
        if sizes[a] == sizes[b]:
            groups.append(tuple(View(f"turn {i} to {j}", order, (i,)) for i, j in [(a, b), (b, a)]))
            groups.append(
                (View(f"swap {a}, {b}", order), View(f"swap and flip {a}, {b}", order, (a, b)))
            )
    return groups


def _shifts(sizes: Sequence[int]) -> list[Group]:
    def both_ways(offsets: Sequence[int]) -> Group:
        each = (tuple(sign * offset for offset in offsets) for sign in (1, -1))
        return tuple(View(f"shift {', '.join(map(str, shift))}", shift=shift) for shift in each)

    groups = []
    for axis, size in enumerate(sizes):
        steps = {*_SHIFTS, *(round(share * size) for share in _SHARES)}
        for step in sorted(step for step in steps if 0 < step <= _MOST_SHARE * size):
            groups.append(both_ways([step * (other == axis) for other in range(len(sizes))]))
    if len(sizes) > 1 and min(sizes) * _MOST_SHARE >= 1:
        groups.append(both_ways([1] * len(sizes)))
    return groups


def candidates(sizes: Sequence[int], outputs: Sequence[Sequence[int]]) -> list[Group]:
    """The views to try, given the spatial sizes of the inputs and of each output with positions.

    Such outputs could not be mapped back exactly from a zoom, nor from a shift if they are of
    another size.
    """
    if not sizes:
        return []
    groups = _flips(len(sizes)) + _turns(sizes)
    if all(tuple(each) == tuple(sizes) for each in outputs):
        groups += _shifts(sizes)
    for zoom in () if outputs else _ZOOMS:
        groups.append(tuple(View(f"zoom {each:.2f}", zoom=each) for each in (zoom, 1 / zoom)))
    return [*groups, tuple(View(f"gain {each:.2f}", gain=each) for each in (_GAIN, 1 / _GAIN))]
