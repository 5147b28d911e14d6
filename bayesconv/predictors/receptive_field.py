"""Finds by trial which sizes a network takes, how far it sees, and which shifts it follows.

It treats the network as a black box, so that subclassed models and custom layers are served too.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.runner import Runner
from bayesconv.utils.types import Arrays

Sizes = tuple[int, ...]

# The total strides that are tried: those of poolings by 2, with up to two by 3 or one by 5.
_STRIDES = sorted(2**n * odd for n in range(10) for odd in (1, 3, 5, 9) if 2**n * odd <= 512)
# A probe is long in one axis and thin in the others, and has at least so many lines along it.
_THIN, _LINES = (8, 16, 32, 64), 64
_SHORTEST, _LONGEST = 256, 4096
# A change under this share of the outputs is rounding.
_ROUNDING = 1e-6
# How many times the inputs' range a wild change goes past it. Its rounding grows alike, and a fast
# convolution such as Winograd's spreads that further than the filter sees.
_WILD = 20


class Axis(NamedTuple):
    """What a network does along one spatial axis.

    Attributes:
        stride: A shift of the input by this shifts the output alike.
        reach: How far an output sees past a cut at a multiple of the stride. It is endless for a
            network that pools over the whole axis, or whose outputs depend on the position itself.
        fixed: The one size that the network takes, or None if it takes others too.
    """

    stride: int
    reach: float
    fixed: int | None


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _with(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class Shapes:
    """Inputs like `x`, at other spatial sizes.

    Attributes:
        first: The first spatial axis.
        sizes: Those of `x` itself.
    """

    def __init__(self, x: Arrays, channel_axis: int) -> None:
        self.x, self.first = x, 2 if channel_axis == 1 else 1
        self._axes = slice(2, None) if channel_axis == 1 else slice(1, -1)
        self.sizes: Sizes = keras.tree.flatten(x)[0].shape[self._axes]

    def shape(self, like: Sequence[int], sizes: Sizes) -> list[int]:
        shape = list(like)
        shape[self._axes] = sizes
        return shape

    def blank(self, sizes: Sizes) -> Arrays:
        """One example, which takes no memory."""
        return keras.tree.map_structure(
            lambda a: np.broadcast_to(np.zeros((), a.dtype), self.shape([1, *a.shape[1:]], sizes)),
            self.x,
        )

    def _outputs(self, runner: Runner, sizes: Sizes) -> list[tf.TensorShape]:
        """Their shapes; none where the network refuses inputs of these sizes."""
        try:
            trace = runner.trace(self.blank(sizes))
        except (ValueError, tf.errors.InvalidArgumentError):
            return []
        return [spec.shape for spec in keras.tree.flatten(trace.outputs)]

    def _are(self, outputs: list[tf.TensorShape], sizes: Sizes) -> bool:
        return bool(outputs) and all(shape[self._axes] == sizes for shape in outputs)

    def fits(self, runner: Runner, sizes: Sizes) -> bool:
        """Whether the network takes inputs of these sizes, and gives outputs of the same."""
        return self._are(self._outputs(runner, sizes), sizes)

    def nearest(self, runner: Runner, tile: Sizes) -> Sizes:
        """Sizes that fit: `tile`, or else the first that rounding it up gives."""
        rounded = (tuple(rounded_up(size, stride) for size in tile) for stride in _STRIDES)
        for sizes in dict.fromkeys(rounded):
            if self._are(outputs := self._outputs(runner, sizes), sizes):
                return sizes
            if any(shape.rank != len(sizes) + 2 for shape in outputs):
                break
        specs = keras.tree.flatten(runner.trace(self.blank(tile)).outputs)
        raise ValueError(
            "`tile` needs a network whose outputs have the spatial shape of its inputs. "
            f"Received: outputs of shapes {[tuple(spec.shape) for spec in specs]} for tile={tile}"
        )


def _noise(like: np.ndarray, shape: list[int], seed: int, width: float) -> np.ndarray:
    """Values in the range of `like`. Floating ones pass its ends by `width` times that range."""
    random, low, high = np.random.default_rng(seed), min(like.min(), 0), max(like.max(), 1)
    if like.dtype.kind != "f":
        return random.integers(low, high, shape, endpoint=True).astype(like.dtype)
    beyond = width * (high - low)
    return random.uniform(low - beyond, high + beyond, shape).astype(like.dtype)


class _Probe:
    """Random inputs of one size, and the outputs of one draw along one axis of them."""

    def __init__(self, runner: Runner, shapes: Shapes, sizes: Sizes, axis: int) -> None:
        self._run = runner.under(0, 1)
        self._axis, self.length = shapes.first + axis, sizes[axis]
        examples = math.ceil(_LINES * self.length / math.prod(sizes))

        def noise(seed: int, width: float) -> Arrays:
            return keras.tree.map_structure(
                lambda a: _noise(a, shapes.shape([examples, *a.shape[1:]], sizes), seed, width),
                shapes.x,
            )

        # A wild change gets past maxima and through rectifiers.
        self._x, self._wild = noise(0, 0), noise(1, _WILD)
        self._y = self._outputs(self._x)

    def _outputs(self, x: Arrays) -> np.ndarray:
        """`[length, all the other numbers]`."""
        y = keras.tree.flatten(self._run(x))
        rows = (np.moveaxis(np.asarray(each, "float32"), 1 + self._axis, 0) for each in y)
        return np.concatenate([each.reshape(self.length, -1) for each in rows], 1)

    def _change(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """At each position, as a share of the outputs' size."""
        return np.abs(after - before).max(-1) / (np.abs(self._y).max() + 1e-30)

    def shift_error(self, shift: int) -> float:
        """How far the middle of the output fails to follow a shift of the input."""
        moved = keras.tree.map_structure(lambda a: np.roll(a, shift, self._axis), self._x)
        middle = (self.length - 1 - shift) // 2
        return float(self._change(self._y[middle], self._outputs(moved)[middle + shift]))

    def _changed_by(self, where: slice) -> np.ndarray:
        index = (*[slice(None)] * self._axis, where)

        def spoiled(x: np.ndarray, wild: np.ndarray) -> np.ndarray:
            (x := x.copy())[index] = wild[index]
            return x

        y = self._outputs(keras.tree.map_structure(spoiled, self._x, self._wild))
        return np.flatnonzero(~(self._change(self._y, y) <= _WILD * _ROUNDING))

    def reach(self, stride: int) -> float:
        """How far a change at either end of the axis spreads towards the other."""
        width = rounded_up(max(self.length // 8, 1), stride)
        room = self.length - width
        forwards = self._changed_by(slice(width)).max(initial=0) + 1 - width
        backwards = room - self._changed_by(slice(room, None)).min(initial=room)
        found = int(max(forwards, backwards, 0))
        return found if found < room - stride else math.inf


def _lengths(valid: int, size: int) -> Iterator[int]:
    """Sizes for a probe: long enough for any reach that matters, and a multiple of any stride."""
    wanted = max(min(max(4 * size, _SHORTEST), _LONGEST), 4 * valid)
    power = 2 ** math.ceil(math.log2(wanted))
    yield from (power, power * 9 // 8, power * 5 // 4, rounded_up(wanted, valid))


def _axis(runner: Runner, shapes: Shapes, valid: Sizes, thin: Sizes, axis: int) -> Axis:
    def at(length: int) -> Sizes:
        return _with(thin, axis, length)

    lengths = _lengths(valid[axis], shapes.sizes[axis])
    long = next((length for length in lengths if shapes.fits(runner, at(length))), None)
    length, fixed = long or thin[axis], None if long else thin[axis]
    probe, errors = _Probe(runner, shapes, at(length), axis), dict[int, float]()

    def takes(stride: int) -> bool:
        if fixed:
            return fixed % stride == 0
        return shapes.fits(runner, at(rounded_up(length, stride) + stride))

    strides = [s for s in range(1, length // 2 + 1) if length % s == 0 or s in _STRIDES]
    for stride in strides:
        errors[stride] = probe.shift_error(stride)
        if errors[stride] <= 10 * _ROUNDING and takes(stride):
            if length % stride:
                probe = _Probe(runner, shapes, at(rounded_up(length, stride)), axis)
            return Axis(stride, probe.reach(stride), fixed)
    # No shift is followed exactly, as where the outputs see the whole probe. Take a close one.
    close = (s for s in strides if errors[s] <= 2 * min(errors.values()) and takes(s))
    return Axis(next(close, valid[axis]), math.inf, fixed)


def measure(runner: Runner, shapes: Shapes, tile: Sizes) -> list[Axis]:
    """Each spatial axis of the network, under the runner's first draw."""
    valid = thin = shapes.nearest(runner, tile)
    if len(valid) > 1:
        smaller = dict.fromkeys(tuple(min(size, most) for size in valid) for most in _THIN)
        thin = next((sizes for sizes in smaller if shapes.fits(runner, sizes)), valid)
    return [_axis(runner, shapes, valid, thin, axis) for axis in range(len(valid))]
