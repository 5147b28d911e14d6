"""The ready-made networks of `bayesconv.models`."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from bayesconv.layers.cropping import CropToMatch
from bayesconv.utils import checks

Shape = Sequence[int | None]

# By rank, the size of a filter.
_FILTERS = {1: 5, 2: 3, 3: 3}
# An axis is pooled while that leaves so many positions: in a convnet, and in a U-Net.
_LEAST_SIZE, _LEAST_MASK_SIZE = 3, 4
# An axis of open size counts as one of this size.
_OPEN_SIZE = 64
# By rank, the channels of a convnet's first level.
_WIDTHS = {1: 32, 2: 32, 3: 16}
# Each level for signals sees so many times as far. It pools while that leaves so many positions.
_REACH, _LEAST_LENGTH = 3, 48


def _spatial(
    input_shape: Shape, channels_first: bool = False
) -> tuple[list[int], keras.KerasTensor]:
    """The spatial sizes, and an input that leaves them open."""
    if not (isinstance(input_shape, Sequence) and 2 <= len(input_shape) <= 4):
        rule = "hold one to three spatial sizes and then the channels, as in (length, 1)"
        raise checks.refuse("input_shape", rule, input_shape)
    *sizes, channels = [*input_shape[1:], input_shape[0]] if channels_first else input_shape
    lengths = [checks.optional_integer(size, "input_shape") or _OPEN_SIZE for size in sizes]
    shape = [None] * len(sizes) + [checks.integer(channels, "input_shape")]
    return lengths, keras.Input(shape[::-1] if channels_first else shape)


def _poolings(sizes: list[int], depth: int | None, most: int, least: int) -> list[list[int]]:
    """The window of each pooling between `depth` levels. A thin axis is pooled less often."""
    halvings = [int(math.log2(max(size / least, 1))) for size in sizes]
    depth = checks.optional_integer(depth, "depth") or min(max(halvings) + 1, most)
    return [[2 if level < count else 1 for count in halvings] for level in range(depth - 1)]


def _ranked(name: str, x: Any, *args: Any, **options: Any) -> Any:
    """Keras's layer for the rank of `x`, applied to it."""
    return getattr(keras.layers, f"{name}{len(x.shape) - 2}D")(*args, **options)(x)


def _activated(x: Any) -> Any:
    return keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))


def _convolved(x: Any, channels: int, window: list[int] | None = None, **options: Any) -> Any:
    """A convolution with batch normalisation and a ReLU. With a `window`, it pools too."""
    size, options = window or _FILTERS[len(x.shape) - 2], options | {"use_bias": False}
    return _activated(_ranked("Conv", x, channels, size, window or 1, padding="same", **options))


def _residual_block(x: Any) -> Any:
    return keras.layers.Add()([x, _convolved(_convolved(x, x.shape[-1]), x.shape[-1])])


def mlp(input_shape: Shape | int, outputs: int, *, width: int = 50, depth: int = 2) -> keras.Model:
    """Builds a network of dense layers and ReLUs, for tables.

    Args:
        input_shape: That of one example, or the number of columns. Further axes are flattened.
        outputs: The number of classes, or of a regression's outputs.
        width: The units of each hidden layer.
        depth: The number of hidden layers.

    Returns:
        An ordinary Keras model with raw outputs `[n, outputs]`.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> import bayesconv as bc
        >>> bc.models.mlp(13, 1).output_shape
        (None, 1)
    """
    sizes = input_shape if isinstance(input_shape, Sequence) else [input_shape]
    inputs = keras.Input([checks.integer(size, "input_shape") for size in sizes])
    x = keras.layers.Flatten()(inputs) if len(sizes) != 1 else inputs
    for _ in range(checks.integer(depth, "depth", 0)):
        x = keras.layers.Dense(checks.integer(width, "width"), "relu")(x)
    y = keras.layers.Dense(checks.integer(outputs, "outputs"))(x)
    return keras.Model(inputs, y, name="mlp")


def may_be_channels_first(shape: Sequence[int | None]) -> bool:
    """Whether the first axis is shorter than all the others, as one of channels usually is."""
    sizes = [size or math.inf for size in shape]
    return len(sizes) > 1 and sizes[0] < min(sizes[1:])


def _dilated(x: Any, sizes: list[int], width: int, depth: int | None) -> Any:
    """Levels that each see three times as far: by pooling while that is long, then by dilation."""
    (length,), dilation = sizes, 1
    reaching = math.ceil(math.log(max(length / _FILTERS[1], 1), _REACH)) + 1
    x = _convolved(x, width)
    for _ in range((checks.optional_integer(depth, "depth") or min(max(reaching, 3), 6)) - 1):
        if length >= _REACH * _LEAST_LENGTH:
            x, length = keras.layers.MaxPooling1D(_REACH, padding="same")(x), length // _REACH
        else:
            dilation *= _REACH
        x = _convolved(x, width, dilation_rate=dilation)
    return x


def _residual(x: Any, sizes: list[int], width: int, depth: int | None) -> Any:
    """Levels that each convolve and pool, the last two with a residual block (Page 2018)."""
    windows = _poolings(sizes, depth and depth + 1, 5, _LEAST_SIZE) or [[1] * len(sizes)]
    for level, window in enumerate(windows):
        channels = width << min(level, 2)
        x = _ranked("Conv", x, channels, _FILTERS[len(sizes)], padding="same", use_bias=False)
        x = _activated(_ranked("MaxPooling", x, window, padding="same"))
        if level >= len(windows) - 2:
            x = _residual_block(x)
    return x


def convnet(
    input_shape: Shape,
    outputs: int,
    *,
    width: int | None = None,
    depth: int | None = None,
    data_format: str | None = None,
) -> keras.Model:
    """Builds a fully convolutional network, for whole signals, images or volumes.

    For signals, each level sees three times as far as the one before, by pooling or by dilation.
    For images and volumes, each level pools and doubles the channels, and the last two end in a
    residual block. All convolutions are batch-normalised, and the last is averaged over positions.

    Args:
        input_shape: That of one example: one to three spatial sizes, and the channels.
        outputs: The number of classes, or of a regression's outputs.
        width: The channels of the first level.
        depth: The number of levels; by default as many as the size of the input calls for.
        data_format: `"channels_last"`, or `"channels_first"` for shapes such as aeon's
            `(channels, time)`. It has to be given where the first axis is the shortest.

    Returns:
        An ordinary Keras model with raw outputs `[n, outputs]`, for inputs of any spatial size.

    Raises:
        ValueError: If `input_shape` has no axis of channels, or more than three spatial ones, or
            if its layout is in doubt.

    References:
        Ismail-Fawaz et al. (2023). LITE: light inception with boosting techniques.
        He et al. (2016). Deep residual learning for image recognition.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.models.convnet((150, 1), 4)(np.zeros((2, 150, 1))).shape
        TensorShape([2, 4])
    """
    is_first = data_format == "channels_first"
    sizes, inputs = _spatial(input_shape, is_first)
    if data_format is None and may_be_channels_first(input_shape):
        raise ValueError(
            "`data_format` must say whether the channels come first, as in (channels, time), or "
            "last, since the first axis is the shortest: pass 'channels_first' or 'channels_last'. "
            f"Received: input_shape={tuple(input_shape)}, data_format=None"
        )
    checks.one_of(
        data_format or "channels_last", "data_format", ["channels_last", "channels_first"]
    )
    x = keras.layers.Permute([*range(2, len(sizes) + 2), 1])(inputs) if is_first else inputs
    width = checks.optional_integer(width, "width") or _WIDTHS[len(sizes)]
    levels = _dilated if len(sizes) == 1 else _residual
    x = _ranked("GlobalAveragePooling", levels(x, sizes, width, depth))
    y = keras.layers.Dense(checks.integer(outputs, "outputs"))(x)
    return keras.Model(inputs, y, name="convnet")


def unet(
    input_shape: Shape, outputs: int, *, width: int = 8, depth: int | None = None
) -> keras.Model:
    """Builds a U-Net, with outputs at each position of its input.

    As in V-Net (Milletari et al. 2016), it pools by strided convolutions, has a residual block at
    each coarser level, and adds its skip connections.
    It crops by a layer of ours, so import `bayesconv` before you load its `.keras` file.

    Args:
        input_shape: That of one example: one to three spatial sizes, and the channels.
        outputs: The number of classes, or of a regression's channels.
        width: The channels of the first level. Each level has twice those of the one before.
        depth: The number of levels; by default 4, or fewer for a small input.

    Returns:
        An ordinary Keras model with raw outputs `[n, ..., outputs]`, for inputs of any size.

    Raises:
        ValueError: If `input_shape` has no axis of channels, or more than three spatial ones.

    References:
        Ronneberger et al. (2015). U-Net: convolutional networks for biomedical image segmentation.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.models.unet((15, 17, 1), 3)(np.zeros((2, 15, 17, 1))).shape
        TensorShape([2, 15, 17, 3])
    """
    sizes, inputs = _spatial(input_shape)
    x, skips = _convolved(inputs, checks.integer(width, "width")), []
    for level, window in enumerate(_poolings(sizes, depth, 4, _LEAST_MASK_SIZE), 1):
        skips.append((x, window))
        x = _residual_block(_convolved(x, width << level, window))
    for skip, window in reversed(skips):
        x = _ranked("Conv", x, skip.shape[-1], 1, use_bias=False)
        x = _ranked("UpSampling", x, window if len(window) > 1 else window[0])
        x = _convolved(keras.layers.Add()([CropToMatch()([x, skip]), skip]), skip.shape[-1])
    y = _ranked("Conv", x, checks.integer(outputs, "outputs"), 1)
    return keras.Model(inputs, y, name="unet")
