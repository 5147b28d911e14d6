"""Networks to start from: ordinary Keras models that end in raw outputs, such as logits.

A shape is that of one example, with its channels last. It sets the depth of a convolutional
network, which then takes inputs of any spatial size.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras

from bayesconv.layers.cropping import CropToMatch
from bayesconv.utils import checks

__all__ = ["convnet", "mlp", "unet"]

Shape = Sequence[int | None]

# By rank, the size of a filter.
_FILTERS = {1: 5, 2: 3, 3: 3}
# An axis is pooled while that leaves so many positions. One of open size counts as the second.
_LEAST_SIZE, _OPEN_SIZE = 4, 64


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


def _poolings(sizes: list[int], depth: int | None, most: int) -> list[list[int]]:
    """The window of each pooling between `depth` levels. A thin axis is pooled less often."""
    halvings = [int(math.log2(max(size / _LEAST_SIZE, 1))) for size in sizes]
    depth = checks.optional_integer(depth, "depth") or min(max(halvings) + 1, most)
    return [[2 if level < count else 1 for count in halvings] for level in range(depth - 1)]


def _ranked(name: str, x: Any, *args: Any, **options: Any) -> Any:
    """Keras's layer for the rank of `x`, applied to it."""
    return getattr(keras.layers, f"{name}{len(x.shape) - 2}D")(*args, **options)(x)


def _convolved(x: Any, channels: int, window: list[int] | None = None) -> Any:
    """A convolution with batch normalisation and a ReLU. With a `window`, it pools too."""
    size = window or _FILTERS[len(x.shape) - 2]
    x = _ranked("Conv", x, channels, size, window or 1, padding="same", use_bias=False)
    return keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))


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


def may_be_channels_first(shape: Shape) -> bool:
    """Whether the first axis is shorter than all the others, as one of channels usually is."""
    first, *others = (size or math.inf for size in shape)
    return bool(others) and first < min(others)


def convnet(
    input_shape: Shape,
    outputs: int,
    *,
    width: int = 16,
    depth: int | None = None,
    data_format: str | None = None,
) -> keras.Model:
    """Builds a fully convolutional network, for whole signals, images or volumes.

    Each level has convolutions with batch normalisation, and twice the channels of the one before.
    The last is averaged over its positions.

    Args:
        input_shape: That of one example: one to three spatial sizes, and the channels.
        outputs: The number of classes, or of a regression's outputs.
        width: The channels of the first level.
        depth: The number of levels; by default 3, or fewer for a small input.
        data_format: `"channels_last"`, or `"channels_first"` for shapes such as aeon's
            `(channels, time)`. It has to be given where the first axis is the shortest.

    Returns:
        An ordinary Keras model with raw outputs `[n, outputs]`, for inputs of any spatial size.

    Raises:
        ValueError: If `input_shape` has no axis of channels, or more than three spatial ones, or
            if its layout is in doubt.

    References:
        Wang et al. (2017). Time series classification from scratch with deep neural networks.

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
    x = _convolved(x, checks.integer(width, "width"))
    poolings = _poolings(sizes, depth, most=3)
    for level, window in enumerate(poolings, 1):
        x = _convolved(_ranked("MaxPooling", x, window, padding="same"), width << level)
    x = _ranked("GlobalAveragePooling", _convolved(x, width << len(poolings)))
    y = keras.layers.Dense(checks.integer(outputs, "outputs"))(x)
    return keras.Model(inputs, y, name="convnet")


def unet(
    input_shape: Shape, outputs: int, *, width: int = 8, depth: int | None = None
) -> keras.Model:
    """Builds a U-Net, with outputs at each position of its input.

    For speed it pools by strided convolutions, and adds its skip connections (Milletari et al.
    2016). It crops by a layer of ours, so import `bayesconv` before you load its `.keras` file.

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
    for level, window in enumerate(_poolings(sizes, depth, most=4), 1):
        skips.append((x, window))
        x = _convolved(_convolved(x, width << level, window), width << level)
    for skip, window in reversed(skips):
        x = _ranked("Conv", x, skip.shape[-1], 1, use_bias=False)
        x = _ranked("UpSampling", x, window if len(window) > 1 else window[0])
        x = _convolved(keras.layers.Add()([CropToMatch()([x, skip]), skip]), skip.shape[-1])
    y = _ranked("Conv", x, checks.integer(outputs, "outputs"), 1)
    return keras.Model(inputs, y, name="unet")
