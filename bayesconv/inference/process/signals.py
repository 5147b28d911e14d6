"""Features of signals, from thousands of kernels that are drawn and never trained.

Each kernel slides over the signal or its first difference, at one of several dilations. There are
four families, each of which is one batched convolution:

- Gaussian kernels with a threshold, as in MultiRocket (Tan et al. 2022).
- Gaussian kernels that compete in groups, as in Hydra (Dempster et al. 2023).
- Windows of the data, whose best match is sought, as in Guillaume et al. (2022).
- Sines and cosines, which give the spectrum.

Where the papers count, these features use a short ramp. So they have a gradient, and rounding
cannot flip a flat stretch from one side of a threshold to the other.
"""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesconv.inference.process import grids
from bayesconv.inference.process.fixed import FixedLayer, convolved
from bayesconv.utils import config

# Saved files rest on these: a kernel's taps, the kernels of a group, the most dilations, and the
# most samples in a frame of the spectrum.
_TAPS, _GROUP, _DILATIONS, _FRAME = 9, 8, 10, 512
# A kernel is read at so many places; in a long signal, at the stride at which windows half overlap.
_PLACES, _STRIDE = 384, 4
# The kernels of each family, over all the dilations.
_THRESHOLDED, _COMPETING, _MATCHED = 512, 256, 256
# A count's ramp is so many times narrower than the deviation of the responses.
_SHARPNESS = 20
# Thresholds and windows are taken from so many examples, or from so many numbers if they are long.
_SOURCES, _SOURCE_NUMBERS = 64, 2**15
# Keeps a root's gradient finite, and a flat window from being scaled up to noise.
_TINY = 1e-3


def _taps(length: int) -> np.ndarray:
    """`[2 * dilations, places, taps]`: indices into a signal, its difference, and then one zero."""
    longest = max((length - 1) / (_TAPS - 1), 1)
    dilations = np.unique(np.geomspace(1, longest, _DILATIONS).astype(int))
    places = (
        np.linspace(0, length - 1, min(length, max(_PLACES, length // _STRIDE))).round().astype(int)
    )
    taps = places[:, None] + dilations[:, None, None] * (np.arange(_TAPS) - _TAPS // 2)
    parts = [(0, length), (length, length - 1)]
    return np.concatenate(
        [
            np.where((taps >= 0) & (taps < size), first + taps, 2 * length - 1)
            for first, size in parts
        ]
    )


def _windows(x: tf.Tensor) -> tf.Tensor:
    """`[n, 2 * dilations, places, taps * channels]`. So the dilations are a batch of kernels."""
    taps = _taps(x.shape[1])
    series = tf.concat([x, x[:, 1:] - x[:, :-1], tf.zeros_like(x[:, :1])], 1)
    windows = tf.gather(series, taps.ravel().astype("int32"), axis=1)
    return tf.reshape(windows, [-1, *taps.shape[:2], _TAPS * x.shape[2]])


def _normalized(windows: tf.Tensor) -> tf.Tensor:
    centred = windows - tf.reduce_mean(windows, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_sum(centred * centred, -1, keepdims=True) + _TINY)


def _responses(windows: tf.Tensor, kernels: tf.Tensor) -> tf.Tensor:
    return convolved(windows, tf.expand_dims(kernels, 1), 1)


def _gaussian(windows: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`[batch, taps * channels, count]`. Each has a mean of zero, and reads a few channels."""
    batch, channels = windows.shape[1], windows.shape[-1] // _TAPS
    kernels = random.normal(size=(batch, _TAPS, channels, count))
    read = (min(channels, _TAPS) + 1) ** random.random((batch, 1, 1, count))
    is_read = random.random((batch, 1, channels, count)).argsort(2) < read.astype(int)
    kernels = ((kernels - kernels.mean(1, keepdims=True)) * is_read).reshape(batch, -1, count)
    kernels /= np.linalg.norm(kernels, axis=1, keepdims=True)
    size = (windows.swapaxes(0, 1).reshape(batch, -1, len(kernels[0])) @ kernels[..., :8]).std(
        (1, 2)
    )
    return kernels * _SHARPNESS / (size[:, None, None] + _TINY)


def _thresholds(
    windows: np.ndarray, kernels: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """`[batch, 1, count]`: each kernel's response at a random place, and so a random quantile."""
    return np.sum(_picked(windows, kernels.shape[-1], random) * kernels, 1, keepdims=True)


def _picked(windows: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`[batch, taps * channels, count]`: random windows."""
    examples, batch, places, _ = windows.shape
    rows, at = (random.integers(size, size=(batch, count)) for size in (examples, places))
    return windows[rows, np.arange(batch)[:, None], at].swapaxes(1, 2)


def _fourier(length: int) -> np.ndarray:
    """`[frame, 1, 2 * frequencies]`: the cosines, and then the sines."""
    frame = min(length, _FRAME)
    angles = np.outer(np.arange(frame), np.arange(1, frame // 2 + 1)) * (2 * math.pi / frame)
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)[:, None] / math.sqrt(frame)


def _spectrum(x: tf.Tensor) -> tf.Tensor:
    """`[n, frequencies, channels]`: the fourth root of the power, over frames that overlap."""
    (_, length, channels), waves = x.shape, _fourier(x.shape[1]).astype("float32")
    apart = tf.reshape(tf.transpose(x, [0, 2, 1]), [-1, length, 1])
    frames = math.ceil(2 * (length - len(waves)) / len(waves))
    stride = (length - len(waves)) // frames if frames else 1
    squares = tf.square(convolved(apart, waves, 1, stride))
    squares = tf.reshape(squares, [-1, channels, 2 * squares.shape[1], len(waves) // 2])
    power = 2 * tf.reduce_mean(squares, 2)
    return tf.transpose(tf.sqrt(tf.sqrt(power + _TINY**2)), [0, 2, 1])


@config.register
class SignalFeatures(FixedLayer):
    """From signals `[n, length, channels]` to blocks of features, each `[n, features]`."""

    @classmethod
    def drawn(cls, x: np.ndarray, random: np.random.Generator) -> Self:
        """For standardised signals like `x`."""
        windows = _windows(
            tf.constant(x[: min(_SOURCES, _SOURCE_NUMBERS // x[0].size + 8)])
        ).numpy()
        dilations = windows.shape[1] // 2
        counts = [
            _GROUP * math.ceil(n / dilations / _GROUP) for n in (_THRESHOLDED, _COMPETING, _MATCHED)
        ]
        kernels, near = _gaussian(windows, counts[0], random), _picked(windows, counts[2], random)
        return cls.holding(
            {
                "thresholded": np.concatenate([kernels, -_thresholds(windows, kernels, random)], 1),
                "competing": _gaussian(windows, counts[1], random),
                "near": near,
                "alike": _picked(_normalized(windows).numpy(), counts[2], random),
            }
        )

    def _over_thresholds(self, windows: tf.Tensor) -> list[tf.Tensor]:
        """How often a kernel is over its threshold, by how much, and where."""
        with_one = tf.concat([windows, tf.ones_like(windows[..., :1])], -1)
        excess = tf.nn.relu(_responses(with_one, self.thresholded))
        over, places = tf.minimum(excess, 1), windows.shape[2]
        moments = tf.constant(np.linspace(-1, 1, places) ** np.c_[:2], tf.float32)
        count, place = tf.unstack(tf.matmul(moments, over), axis=2)
        return [count, tf.reduce_sum(excess, 2) / (count + 1), place / (count + 1)]

    def _wins(self, windows: tf.Tensor) -> list[tf.Tensor]:
        """How often a kernel has the largest response of its group, and the sum of those."""
        responses = _responses(windows, self.competing)
        *sizes, count = responses.shape[1:]
        groups = tf.reshape(responses, [-1, *sizes, _GROUP, count // _GROUP])
        largest = tf.reduce_max(groups, 3, keepdims=True)
        wins = tf.nn.relu(groups - (largest - 1))
        sums = tf.reduce_sum(wins, 2), tf.reduce_sum(wins * tf.nn.relu(largest), 2)
        return [tf.sqrt(tf.reshape(each, [-1, sizes[0], count]) + 1) for each in sums]

    def _distances(self, windows: tf.Tensor) -> list[tf.Tensor]:
        """To the nearest window, as it is and normalised: `|w - k|² = |k|² - (2 w·k - |w|²)`."""
        squares = tf.reduce_sum(windows * windows, -1, keepdims=True)
        kernels = tf.concat([2 * self.near, -tf.ones_like(self.near[:, :1])], 1)
        best = tf.reduce_max(_responses(tf.concat([windows, squares], -1), kernels), 2)
        alike = tf.reduce_max(_responses(_normalized(windows), self.alike), 2)
        distances = tf.reduce_sum(tf.square(self.near), 1) - best, 1 - alike
        return [tf.sqrt(tf.nn.relu(each) + _TINY) for each in distances]

    def call(self, x: tf.Tensor) -> list[tf.Tensor]:
        windows = _windows(x)
        pooled = self._over_thresholds(windows) + self._wins(windows) + self._distances(windows)
        blocks = [half for each in pooled for half in tf.split(each, 2, 1)]
        return [*map(grids.flat, [*blocks, _spectrum(x)]), grids.values(x)]

    def compute_output_shape(self, input_shape: Any) -> list[Any]:
        """Seven poolings of the signal and of its difference, its spectrum, and its values."""
        return [(input_shape[0], None)] * 16
