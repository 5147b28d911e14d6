"""Chooses the `Frame` for examples of unequal sizes, and puts them into it for training."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.network import structure
from bayesconv.ops.args import prepare_tuple_argument
from bayesconv.predictors import padding
from bayesconv.utils import checks, data, unequal
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.data import Batch
from bayesconv.utils.frame import Frame
from bayesconv.utils.types import Network

# A last axis of at most this size, which all the examples share, holds channels.
_MOST_CHANNELS = 4
# The frame is at most so many times the median size, so that a few long examples cost little.
_MOST_RATIO = 2
# A patch has at most so many positions, as 64³ or 512² do. So does a frame of masks.
PATCH = 2**18
# Scans have gains of their own if their deviations vary so many times as much as their ratios of
# mean to deviation do, on a logarithmic scale. Raw MRI passes that, and images of garments do not.
_GAIN_OVER_CONTENT = 2
# The values are measured on so many examples, at about so many positions of each.
_MEASURED_EXAMPLES, _MEASURED_POSITIONS = 512, 2**16


class Needs(NamedTuple):
    """What the network and the user ask of a frame.

    Attributes:
        shape: That of the network's input, without the axis of examples, if it is known.
        mask_value: The value that the network itself takes for padding, if there is one.
        may_standardize: Whether examples may each get units of their own.
        patch: The user's size of a patch.
        network: The one that will be trained, if it is known.
    """

    shape: tuple[int | None, ...] | None = None
    mask_value: float | None = None
    may_standardize: bool = False
    patch: Any = None
    network: Any = None

    @classmethod
    def of(cls, network: Network | None, may_standardize: bool, patch: Any = None) -> "Needs":
        if network is None:
            return cls(None, None, may_standardize, patch)
        specs, values = keras.tree.flatten(structure.input_specs(network) or []), []
        for layer in structure.walk(network):
            values += [layer.mask_value] if isinstance(layer, keras.layers.Masking) else []
            values += [0] * isinstance(layer, keras.layers.Embedding)
        shape = tuple(specs[0].shape[1:]) if len(specs) == 1 else None
        return cls(shape, next(iter(values), None), may_standardize, patch, network)

    def examples_in(self, x: Any, y: Any) -> list[np.ndarray] | None:
        """Those of a list of examples. Arrays that each have a row for each target are inputs."""
        inputs = 1 if self.network is None else structure.input_count(self.network)
        each = unequal.listed(x) if unequal.may_be_examples(x, inputs) else None
        has_inputs = (
            each and hasattr(y, "shape") and {len(a) for a in each} == {len(y)} - {len(each)}
        )
        return None if has_inputs else each


def mask_rank(x: Sequence[np.ndarray], y: Any) -> int:
    """How many leading axes each example shares with its targets; 0 unless those are masks."""
    if not isinstance(y, list) or len(y) != len(x):
        return 0
    for rank in range(min(x[0].ndim, y[0].ndim, 4), 0, -1):
        if all(a.shape[:rank] == b.shape[:rank] for a, b in zip(x, y, strict=True)):
            last = {a.shape[-1] for a in x}
            is_channel = rank == x[0].ndim > 1 and len(last) == 1 and min(last) <= _MOST_CHANNELS
            return min(rank - is_channel, 3)
    if len({b.shape for b in y}) > 1:
        index = next(i for i, a in enumerate(x) if a.shape[: y[i].ndim] != y[i].shape[: a.ndim])
        given = f"{y[index].shape} beside {x[index].shape}, at index {index}"
        raise checks.refuse(
            "y", "hold masks of their examples' sizes, with any channels last", given
        )
    return 0


def _spatial_axes(shapes: np.ndarray, needs: Needs) -> slice:
    """Those of one example. An axis of channels is the same in all, and comes last or first."""
    rank, is_same = shapes.shape[1], np.ptp(shapes, axis=0) == 0
    if needs.shape and len(needs.shape) == 1 and needs.mask_value is None:
        rule = f"give examples of one shape to a network without positions, {needs.shape}"
        raise checks.refuse("x", rule, np.unique(shapes, axis=0)[:3].tolist())
    if rank == 1 or (needs.shape and len(needs.shape) > rank):
        return slice(0, rank)
    is_likely: Any = is_same & ((shapes[0] <= _MOST_CHANNELS) | (rank != 3) | bool(needs.shape))
    if is_likely[-1] or is_likely[0]:
        return slice(0, rank - 1) if is_likely[-1] else slice(1, rank)
    if needs.shape or rank > 3:
        given = f"examples of the shapes {np.unique(shapes, axis=0)[[0, -1]].tolist()}"
        raise checks.refuse("x", "hold examples with one number of channels", given)
    return slice(0, rank)


def _patch_size(sizes: np.ndarray) -> np.ndarray:
    """About as long on each axis, as far as the examples are."""
    size = np.median(sizes, 0).astype(int)
    while size.prod(dtype=float) > PATCH:
        # The next smaller multiple of 8, which a U-Net's poolings divide.
        size[size.argmax()] = (size.max() - 1 - size.max() // 16) // 8 * 8
    return size


def _accepted(network: Network, size: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    """The size, rounded up if the network refuses it, as a U-Net does odd ones."""
    blank = np.broadcast_to(np.float32(0), (1, *size, *channels))
    found = padding.needed(Snapshot.at_means(Program(network)), blank, -1, TraceCache())
    return size + found.added(blank) if found else size


def _moments(example: np.ndarray, axes: slice) -> np.ndarray:
    """`[2, channels]`: the mean and the deviation."""
    rank = axes.stop - axes.start
    step = math.ceil((math.prod(example.shape[axes]) / _MEASURED_POSITIONS) ** (1 / rank))
    some = example[*[slice(None)] * axes.start, *[slice(None, None, step)] * rank].astype(float)
    over = tuple(range(axes.start, axes.stop))
    return np.stack([some.mean(over), some.std(over)]).reshape(2, -1)


def _lack_a_unit(means: np.ndarray, deviations: np.ndarray) -> bool:
    """Whether each scan has an offset or a gain of its own, by one channel's moments in each."""
    if means.std() > np.median(deviations):
        return True
    is_used = (means != 0) & (deviations > 0)
    if not is_used.any():
        return False
    # A gain moves the mean and the deviation together. What a scan shows moves their ratio too.
    gains, ratios = np.log(deviations[is_used]), np.log(abs(means[is_used]) / deviations[is_used])
    return gains.std() > _GAIN_OVER_CONTENT * ratios.std()


def chosen(x: Sequence[np.ndarray], y: Any, needs: Needs, may_crop: bool = True) -> Frame:
    """The frame for these examples. Large masks are trained on in patches, if it `may_crop`."""
    unequal.check(x)
    shapes, rank = np.array([a.shape for a in x]), mask_rank(x, y)
    rank = min(rank, max(len(needs.shape) - 1, 1)) if needs.shape else rank
    layers = [] if needs.network is None else structure.walk(needs.network)
    if any(isinstance(each, keras.layers.Embedding) and not each.mask_zero for each in layers):
        rule = "give examples of one shape to an `Embedding` that lacks `mask_zero=True`"
        raise checks.refuse("x", rule, np.unique(shapes, axis=0)[:3].tolist())
    axes = slice(0, rank) if rank else _spatial_axes(shapes, needs)
    if np.ptp(np.delete(shapes, axes, 1), axis=0).any():
        raise checks.refuse("x", "hold examples with one number of channels", shapes[:3].tolist())
    sizes = shapes[:, axes]
    size, is_patch = sizes.max(0), False
    if not rank and needs.mask_value is None:
        size = np.minimum(size, _MOST_RATIO * np.median(sizes, 0).astype(int))
    elif rank and may_crop and needs.patch is not None:
        size, is_patch = np.array(prepare_tuple_argument(needs.patch, len(size), "patch")), True
    elif rank and may_crop and size.prod(dtype=float) > PATCH:
        size, is_patch = _patch_size(sizes), True
    if len(fixed := (needs.shape or ())[axes]) == len(size):
        size = np.array([given or own for given, own in zip(fixed, size, strict=True)])
        is_patch |= bool(rank and (sizes > size).any())
    if is_patch and not may_crop:
        rule = f"fit the network's input, {needs.shape}, or be a list, to be cut into patches"
        raise checks.refuse("x", rule, f"a dataset of masks up to the size {sizes.max(0).tolist()}")
    if rank and needs.shape and None in fixed and needs.mask_value is None:
        size = _accepted(needs.network, size, x[0].shape[rank:] or (1,))
    rows = np.unique(np.linspace(0, len(x) - 1, _MEASURED_EXAMPLES, dtype=int))
    means, deviations = np.stack([_moments(x[row], axes) for row in rows], 1)
    is_own = rank and needs.may_standardize and all(map(_lack_a_unit, means.T, deviations.T))
    fill = 0 * means[0] if is_own else np.median(means, 0)
    settings = bool(axes.start), bool(rank), bool(is_own), is_patch
    return Frame(tuple(size.tolist()), tuple(np.nan_to_num(fill).tolist()), *settings)


def trimmed(example: np.ndarray) -> np.ndarray:
    """Without the zeros at the far end of its first axis, which `padded_batch` has added."""
    is_used: Any = example.reshape(len(example), -1).any(1)
    return example[: len(example) - is_used[::-1].argmax()]


def masks(frame: Frame, y: Sequence[np.ndarray], weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """The targets in the frame, and weights that are zero on the padding."""
    rank = len(frame.size)
    weights = [np.ones((), "float32")] * len(y) if weights is None else map(np.asarray, weights)
    pairs = zip(y, weights, strict=True)
    spread = [np.broadcast_to(w, a.shape[:rank]) if w.ndim == 0 else w for a, w in pairs]
    padded = [unequal.edged(mask, frame.size) for mask in y]
    return unequal.stacked(padded, frame.size), unequal.stacked(spread, frame.size)


@dataclasses.dataclass(frozen=True)
class Framing:
    """How the examples of training get one shape.

    A network that masks its own padding needs no more than that padding, and no frame later.
    """

    frame: Frame
    mask_value: float | None

    @property
    def for_predictor(self) -> Frame | None:
        return self.frame if self.mask_value is None else None

    def __call__(self, x: Sequence[np.ndarray], y: Any, weights: Any) -> Batch:
        """From the lists of `unequal.by_example`."""
        frame, parts = self.frame, []
        size = [len(frame.fill)] * frame.channels_first + list(frame.size)
        for rows in unequal.pieces(x, is_padded=True):
            if self.mask_value is not None:
                parts.append(unequal.stacked(x[rows], size, self.mask_value))
            else:
                padded = unequal.stacked(x[rows], size if frame.has_masks else ())
                parts.append(frame(data.as_arrays(padded)).numpy())
        if frame.has_masks:
            return Batch(data.concatenate(parts), *masks(frame, y, weights))
        return Batch(
            data.concatenate(parts), *(unequal.rows_of(a, slice(0, len(x))) for a in (y, weights))
        )
