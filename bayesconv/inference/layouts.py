"""What the axes of an array of examples may mean, where no network says."""

import math

import keras
import numpy as np

from bayesconv.network import architectures
from bayesconv.utils.types import Network

NAMES = ("table", "no_channels", "channels_first", "channels_last")

# An axis of positions has at least so many, unless another one has.
_LEAST_POSITIONS = 8
# An array of three axes or more is tried as a table too, up to so many values an example.
_MOST_COLUMNS = 4096
# A last axis of up to so many entries may always hold channels. A longer one is dear to try.
_FEW_CHANNELS = 64


def is_smooth(x: np.ndarray, axis: int) -> bool:
    """Whether neighbours along this axis go together, as the columns of a table do not."""
    x = np.moveaxis(np.asarray(x, float), axis, 1)
    z = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), np.inf)
    return np.sum(z[:, 1:] * z[:, :-1]) > np.sum(z**2) / 2


def candidates(x: np.ndarray) -> list[str]:
    """The layouts that examples like these may have, the likeliest first."""
    shape, spatial = x.shape[1:], dict[str, tuple[int, ...]]()
    if architectures.may_be_channels_first(shape) or (len(shape) > 1 and shape[0] == 1):
        spatial["channels_first"] = shape[1:]
    if shape and min(shape) >= _LEAST_POSITIONS:
        spatial["no_channels"] = shape
    is_narrow = len(shape) > 1 and shape[-1] < min(shape[:-1])
    is_square = len(shape) == 3 and shape[0] == shape[1] != shape[2]
    may_be_last = bool(shape) and (shape[-1] <= _FEW_CHANNELS or is_narrow or is_square)
    if shape and shape[0] > 1 and (may_be_last or not spatial):
        spatial["channels_last"] = shape[:-1]
    if is_narrow and shape[-1] <= max(_FEW_CHANNELS, min(shape[:-1]) / 2):
        spatial = {"channels_last": shape[:-1]} | spatial
    layouts = [k for k, sizes in spatial.items() if 1 <= len(sizes) <= 3 and max(sizes) > 2]
    if layouts and len(shape) > 1 and math.prod(shape) > _MOST_COLUMNS:
        return layouts
    has_order = bool(layouts) and (
        np.squeeze(x[0]).ndim > 1 or is_smooth(x, 1 + shape.index(max(shape)))
    )
    return [*layouts, "table"] if has_order else ["table", *layouts]


def channel_axis(layout: str, shape: tuple[int, ...]) -> int | None:
    """The axis whose entries are standardised apart, if any. A table's are its columns."""
    if layout == "no_channels" or not shape:
        return None
    return 1 if layout == "channels_first" or (layout == "table" and shape[1:] == (1,)) else -1


def arranging(layout: str, shape: tuple[int, ...]) -> keras.Layer:
    """A layer that makes rows of a table, or else puts the channels last."""
    if layout == "channels_first":
        return keras.layers.Permute([*range(2, len(shape) + 1), 1])
    shapes = {"table": (math.prod(shape),), "channels_last": shape, "no_channels": (*shape, 1)}
    return keras.layers.Reshape(shapes[layout])


def network(layout: str, shape: tuple[int, ...], outputs: int) -> Network:
    """The default network for examples of this layout and shape."""
    if layout == "table":
        return architectures.mlp(shape or (1,), outputs)
    if layout == "no_channels":
        shape, layout = (*shape, 1), "channels_last"
    return architectures.convnet(shape, outputs, data_format=layout)
