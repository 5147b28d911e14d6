"""Finds by trial how far a network sees, and which shifts it follows.

It treats the network as a black box, so that subclassed models and custom layers are served too.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import keras
import numpy as np

from bayesconv.engine.runner import Runner
from bayesconv.ops import execution
from bayesconv.predictors.sizes import STRIDES, Shapes, Sizes, replaced, rounded_up
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays

# A probe is long in one axis, and in the others of the first of these sizes that the network takes.
# It has at least so many lines along it, so that some line gets a change past every rectifier.
_THIN, _LINES = (8, 16, 32, 64), 64
# Bound a probe's length, and with it the reach that can be found and the time that it takes.
_SHORTEST, _LONGEST = 256, 4096
# A change under this share of the outputs is rounding: about eight times float32's epsilon.
_ROUNDING = 1e-6
# How many times the inputs' range a wild change goes past it. Its rounding grows alike, and a fast
# convolution such as Winograd's spreads that further than the filter sees.
_WILD = 20


class Axis(NamedTuple):
    """What a network does along one spatial axis.

    Attributes:
        stride: A shift of the input by this shifts each output by whole positions.
        reach: How far from a cut at a multiple of the stride the outputs are spoiled, in positions
            of the input. It is endless for a network that pools over the whole axis, or whose
            outputs depend on the position itself.
        fixed: The one size that the network takes, or None if it takes others too.
        ratios: See `Shapes.ratios`.
        lost: How much of the input gives no output, as under convolutions without padding.
    """

    stride: int
    reach: float
    fixed: int | None
    ratios: list[Fraction]
    lost: int

    @property
    def keeps_size(self) -> bool:
        return not self.lost and set(self.ratios) == {1}


def _noise(like: np.ndarray, shape: list[int], seed: int, width: float) -> np.ndarray:
    """Values in the range of `like`. Floating ones pass its ends by `width` times that range."""
    random, low, high = np.random.default_rng(seed), min(like.min(), 0), max(like.max(), 1)
    if like.dtype.kind != "f":
        return random.integers(low, high, shape, endpoint=True).astype(like.dtype)
    beyond = width * (high - low)
    return random.uniform(low - beyond, high + beyond, shape).astype(like.dtype)


class _Probe:
    """Random inputs of one size, and the outputs of one draw along one axis of them."""

    def __init__(
        self, runner: Runner, shapes: Shapes, sizes: Sizes, axis: int, ratios: list[Fraction]
    ) -> None:
        self._run, self._shapes, self._ratios = runner.probe(), shapes, ratios
        self._axis, self.length = shapes.first + axis, sizes[axis]
        examples = math.ceil(_LINES * self.length / math.prod(sizes))

        def noise(seed: int, width: float) -> Arrays:
            return keras.tree.map_structure(
                lambda a, like: _noise(a, [examples, *like.shape[1:]], seed, width),
                shapes.x,
                shapes.blank(sizes),
            )

        # A wild change gets past maxima and through rectifiers.
        self._x, self._wild = noise(0, 0), noise(1, _WILD)
        self._y, self._unseen = self._outputs(self._x), runner.unseen(self._x, self._axis)

    def _outputs(self, x: Arrays) -> list[np.ndarray]:
        """Each as `[its length, all the other numbers]`."""
        y = keras.tree.flatten(self._run(x))
        rows = (np.moveaxis(np.asarray(each, "float32"), 1 + self._axis, 0) for each in y)
        return [each.reshape(len(each), -1) for each in rows]

    def shift_error(self, shift: int) -> float:
        """How far the middle of an output fails to follow a shift of the input, over its size."""
        moved = self._shapes.map(lambda a: np.roll(a, shift, self._axis), self._x)
        errors = []
        for before, after, ratio in zip(self._y, self._outputs(moved), self._ratios, strict=True):
            if (steps := int(shift * ratio)) >= len(before):
                return math.inf
            middle = (len(before) - 1 - steps) // 2
            errors.append(np.abs(after[middle + steps] - before[middle]).max() / _size(before))
        return float(max(errors))

    def _changed_by(self, where: slice) -> list[np.ndarray]:
        index = (*[slice(None)] * self._axis, where)

        def spoiled(x: np.ndarray, wild: np.ndarray) -> np.ndarray:
            (x := x.copy())[index] = wild[index]
            return x

        pairs = zip(
            self._y, self._outputs(self._shapes.map(spoiled, self._x, self._wild)), strict=True
        )
        changes = (np.abs(after - before).max(-1) / _size(before) for before, after in pairs)
        return [np.flatnonzero(~(change <= _WILD * _ROUNDING)) for change in changes]

    def reach(self, stride: int) -> float:
        """How far a change at either end of the axis spreads towards the other."""
        width, farthest = rounded_up(max(self.length // 8, 1), stride), 0
        ends = self._changed_by(slice(width)), self._changed_by(slice(self.length - width, None))
        for y, ratio, after_start, before_end in zip(self._y, self._ratios, *ends, strict=True):
            # The output that is left once either end is cut off.
            left = len(y) - int(width * ratio)
            forwards = after_start.max(initial=0) + 1 - int(width * ratio)
            spoiled = int(max(forwards, left - before_end.min(initial=left), 0))
            if spoiled and spoiled >= left - stride * ratio:
                return math.inf
            farthest = max(farthest, math.ceil(spoiled / ratio))
        return farthest + self._unseen


def _size(values: np.ndarray) -> float:
    return np.abs(values).max() + 1e-30


def _lengths(valid: int, size: int) -> Iterator[int]:
    """Sizes for a probe: long enough for any reach that matters, and a multiple of any stride."""
    wanted = max(min(max(4 * size, _SHORTEST), _LONGEST), 4 * valid)
    power = 2 ** math.ceil(math.log2(wanted))
    # With a factor of 9 or 5, for poolings by 3 or by 5.
    yield from (power, power * 9 // 8, power * 5 // 4, rounded_up(wanted, valid))


def _axis(runner: Runner, shapes: Shapes, valid: Sizes, thin: Sizes, axis: int) -> Axis:
    def at(length: int) -> Sizes:
        return replaced(thin, axis, length)

    lengths = _lengths(valid[axis], shapes.sizes[axis])
    long = next((length for length in lengths if shapes.outputs(runner, at(length))), None)
    length, fixed = long or thin[axis], None if long else thin[axis]
    if not all(ratios := shapes.ratios(runner, at(length), axis)):
        raise checks.refuse(
            "tile", "be None for an output that does not grow with the input", valid
        )
    probe, errors = _Probe(runner, shapes, at(length), axis, ratios), dict[int, float]()
    pairs = zip(shapes.outputs(runner, at(length)), ratios, strict=True)
    lost = max(0, *(math.ceil(length - sizes[axis] / ratio) for sizes, ratio in pairs))

    def takes(stride: int) -> bool:
        if fixed:
            return fixed % stride == 0
        return bool(shapes.outputs(runner, at(rounded_up(length, stride) + stride)))

    strides = [s for s in range(1, length // 2 + 1) if length % s == 0 or s in STRIDES]
    strides = [s for s in strides if all((s * ratio).denominator == 1 for ratio in ratios)]
    for stride in strides:
        errors[stride] = probe.shift_error(stride)
        if errors[stride] <= 10 * _ROUNDING and takes(stride):
            if length % stride:
                probe = _Probe(runner, shapes, at(rounded_up(length, stride)), axis, ratios)
            return Axis(stride, probe.reach(stride), fixed, ratios, lost)
    # No shift is followed exactly, as where the outputs see the whole probe. Take a close one.
    close = (s for s in strides if errors[s] <= 2 * min(errors.values()) and takes(s))
    return Axis(next(close, valid[axis]), math.inf, fixed, ratios, lost)


@execution.full_precision
def measure(runner: Runner, shapes: Shapes, tile: Sizes) -> list[Axis]:
    """Each spatial axis of the network, under the runner's first draw."""
    valid = thin = shapes.nearest(runner, tile)
    if len(valid) > 1:
        smaller = dict.fromkeys(tuple(min(size, most) for size in valid) for most in _THIN)
        thin = next((sizes for sizes in smaller if shapes.outputs(runner, sizes)), valid)
    return [_axis(runner, shapes, valid, thin, axis) for axis in range(len(valid))]
