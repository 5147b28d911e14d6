"""Random numbers addressed by seed, name and draw index, so that any draw can be made again."""

import functools
import hashlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.ops.axes import Size, product, static
from bayesconv.utils import checks

# Philox 4x32 gives four 32-bit words for each value of its counter (Salmon et al. 2011).
_WORDS_PER_COUNT = 4
# How a word is split for Box-Muller. The largest radius is sqrt(-2 log 2^-21), or 5.4.
_ANGLE_BITS = 12
_RADIUS_BITS = 32 - _ANGLE_BITS


def hash_name(name: str) -> int:
    """A 63-bit number that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big") >> 1


def as_seed(seed: Any) -> tf.Tensor:
    """A user's seed as an int64 scalar. None gives a fresh one, in a graph on every run."""
    if seed is None:
        if not tf.executing_eagerly():
            return tf.random.uniform([], maxval=2**62, dtype=tf.int64)
        # Python's generator is the one that `keras.utils.set_random_seed` sets.
        seed = random.getrandbits(62)
    if tf.is_tensor(seed) and seed.dtype.is_integer and seed.shape.rank == 0:
        return tf.cast(seed, tf.int64)
    if not checks.is_integer(seed) or not 0 <= seed < 2**63:
        raise checks.refuse("seed", "be None or an integer in [0, 2**63)", seed)
    return tf.constant(int(seed), tf.int64)


class Noise:
    """The randomness of draws `start` to `start + count` of one weight.

    Each call of `normal`, `uniform` or `signs` gives new, independent numbers, of shape
    `[count] + shape`. Row `i` depends only on the seed, the name, the number of earlier calls and
    `start + i`: the Philox counter is set to where that draw's numbers begin.

    A posterior of your own is handed one, and takes all its randomness from it.

    Args:
        seed: An int64 scalar.
        name: The weight's key.
        start: The number of the first draw.
        count: How many draws.
        dtype: The type of the numbers.

    Examples:
        >>> import numpy as np
        >>> import tensorflow as tf
        >>> import bayesconv as bc
        >>> seed = tf.constant(0, tf.int64)
        >>> five = bc.Noise(seed, "kernel", start=0, count=5).normal([3])
        >>> last = bc.Noise(seed, "kernel", start=4, count=1).normal([3])
        >>> np.allclose(five[4], last[0])
        True
    """

    def __init__(
        self, seed: tf.Tensor, name: str, start: Size, count: Size, dtype: Any = "float32"
    ) -> None:
        self._seed, self._name, self._calls = seed, name, 0
        self.start, self.count, self.dtype = start, count, dtype

    def _next_salt(self) -> int:
        self._calls += 1
        return hash_name(f"{self._name}#{self._calls}")

    def _make(self, kind: Callable[..., tf.Tensor], shape: Sequence[Size]) -> tf.Tensor:
        salt = tf.constant([self._next_salt()], tf.int64)
        # Run eagerly, the twenty ops cost more to dispatch, and to allocate for, than to compute.
        make = _as_graph(kind) if tf.executing_eagerly() else kind
        values = make(self._seed, salt, tf.cast(self.start, tf.int64), self.count, product(shape))
        return tf.cast(tf.reshape(values, [self.count, *shape]), self.dtype)

    def uniform(self, shape: Sequence[Size]) -> tf.Tensor:
        """Uniform numbers strictly between 0 and 1.

        Args:
            shape: The shape of one draw's numbers.
        """
        return self._make(_uniform, shape)

    def signs(self, shape: Sequence[Size]) -> tf.Tensor:
        """Plus or minus one, with equal odds.

        Args:
            shape: The shape of one draw's numbers.
        """
        return self._make(_signs, shape)

    def normal(self, shape: Sequence[Size]) -> tf.Tensor:
        """Standard normal numbers, which reach to 5.4.

        Args:
            shape: The shape of one draw's numbers.
        """
        if is_compiled(self._seed, self.dtype):
            return self._compiled(shape)
        return self._make(_normal, shape)

    def _compiled(self, shape: Sequence[Size], *mean_and_scale: tf.Tensor) -> tf.Tensor:
        start = tf.cast(self.start, tf.int64) if tf.is_tensor(self.start) else self.start
        whole = [self.count, *shape]
        values = execution.normal(self._seed, [self._next_salt(), start], whole, *mean_and_scale)
        return values if tf.executing_eagerly() else tf.ensure_shape(values, static(whole))


def is_compiled(seed: tf.Tensor, dtype: Any) -> bool:
    """Whether the compiled kernel makes the normal numbers, here and now."""
    return dtype == "float32" and execution.has_normal(seed)


def gaussian(noise: Noise, shape: Sequence[int], mean: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`mean + scale * noise.normal(shape)`. The compiled kernel needs no temporary for it."""
    whole = static([noise.count, *shape])
    fits = all(each.shape.as_list() in (whole, whole[1:]) for each in (mean, scale))
    if fits and is_compiled(noise._seed, noise.dtype):
        return noise._compiled(shape, mean, scale)
    return mean + scale * noise.normal(shape)


@functools.cache
def _as_graph(kind: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    integers = [([], "int64"), ([1], "int64"), ([], "int64"), ([], "int32"), ([], "int32")]
    specs = [tf.TensorSpec(*each) for each in integers]
    # A call of the trace itself skips the slow search for one that fits the arguments.
    trace = execution.current().traced(kind).get_concrete_function(*specs)
    return lambda *arguments: trace(*map(tf.convert_to_tensor, arguments))


def _words(seed: tf.Tensor, salt: tf.Tensor, start: Size, count: Size, size: Size) -> tf.Tensor:
    """At least `size` random 32-bit words per draw."""
    blocks = (size + _WORDS_PER_COUNT - 1) // _WORDS_PER_COUNT
    first = start * tf.cast(blocks, tf.int64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[count, blocks * _WORDS_PER_COUNT],
        key=tf.bitcast(tf.bitwise.bitwise_xor(seed, salt), tf.uint64),
        counter=tf.bitcast(tf.stack([first, tf.zeros_like(first)]), tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int32,
    )


def _uniform(seed: tf.Tensor, salt: tf.Tensor, start: Size, count: Size, size: Size) -> tf.Tensor:
    # With its added half, a number of 23 bits is exact in float32.
    return _unit_interval(_words(seed, salt, start, count, size), 23)[:, :size]


def _signs(seed: tf.Tensor, salt: tf.Tensor, start: Size, count: Size, size: Size) -> tf.Tensor:
    return 2 * tf.bitwise.bitwise_and(_words(seed, salt, start, count, size), 1)[:, :size] - 1


def _normal(seed: tf.Tensor, salt: tf.Tensor, start: Size, count: Size, size: Size) -> tf.Tensor:
    # Box-Muller, with both numbers of a pair cut from one word, since the words are most of the
    # cost. Evenly spaced angles leave every moment below their number exact. The compiled kernel's
    # `normal.inc` makes the same numbers.
    words = _words(seed, salt, start, count, (size + 1) // 2)
    radius = tf.sqrt(-2 * tf.math.log(_unit_interval(words, _RADIUS_BITS)))
    turn = tf.cast(tf.bitwise.right_shift(words, _RADIUS_BITS), tf.float32) + 0.5
    angle = turn * (2 * math.pi / 2**_ANGLE_BITS)
    return tf.concat([radius * tf.sin(angle), radius * tf.cos(angle)], 1)[:, :size]


def _unit_interval(words: tf.Tensor, bits: int) -> tf.Tensor:
    return (tf.cast(tf.bitwise.bitwise_and(words, 2**bits - 1), tf.float32) + 0.5) * 2.0**-bits
