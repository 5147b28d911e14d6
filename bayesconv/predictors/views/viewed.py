"""Runs each draw on its own view of the inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.runner import Portable, Style
from bayesconv.engine.snapshot import Snapshot
from bayesconv.layers.base import fold, unfold
from bayesconv.layers.scaling import FromRawUnits
from bayesconv.network import structure
from bayesconv.ops.axes import shape_of
from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views.view import View
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Network, Tensors

# From a batch to the outputs of some draws, `[draws, n, ...]`.
Run = Callable[[Tensors], Tensors]


def channel_axis(net: Network) -> int:
    """The channel axis of the network's inputs: 1 or -1."""
    layouts = (getattr(layer, "data_format", None) for layer in structure.walk(net))
    return 1 if "channels_first" in layouts or _moves_channels_last(net) else -1


def _moves_channels_last(net: Network) -> bool:
    """Whether it takes its channels first, moves them at once, and gives no positions back."""
    layers = [x for x in structure.walk(net) if not isinstance(x, keras.Model | FromRawUnits)]
    is_flat = all(len(y.shape) <= 2 for y in getattr(net, "outputs", []))
    return is_flat and any(type(x) is keras.layers.Permute and x.dims[-1] == 1 for x in layers[:1])


def has_positions(shapes: Shapes, output: Any, leading: int = 1) -> bool:
    """Whether an output has, after so many axes, as many spatial ones as the inputs."""
    return len(output.shape) - leading - 1 == len(shapes.sizes) > 0


def through(views: Sequence[View], runs: Sequence[Run], axis: int, x: Arrays) -> Tensors:
    """The outputs of each run on its view of `x`, mapped back, and joined along the draws.

    Where a view did not see a position, its draws get the mean output of those that did.
    """
    shapes = Shapes(x := data.to_tensors(x), axis)

    def seen_as(view: View) -> Tensors:
        return (
            view.function(x)
            if view.function
            else shapes.map(partial(view.applied, first=shapes.first), x)
        )

    def undone(view: View, y: tf.Tensor) -> tf.Tensor:
        return unfold(view.undone(fold(y), shapes.first), shape_of(y)[0])

    def joined(*each: tf.Tensor) -> tf.Tensor:
        if not has_positions(shapes, each[0], leading=2):
            return tf.concat(each, 0)
        y = tf.concat(list(map(undone, views, each)), 0)
        if not any(view.may_hide for view in views):
            return y
        seen = tf.round(tf.concat(list(map(undone, views, map(tf.ones_like, each))), 0))
        total, count = (tf.reduce_sum(a, 0, keepdims=True) for a in (seen * y, seen))
        return seen * y + (1 - seen) * (total / count)

    outputs = [run(seen_as(view)) for view, run in zip(views, runs, strict=True)]
    return keras.tree.map_structure(joined, *outputs)


class _Turn(NamedTuple):
    """A view, and the draws of the weights that get it."""

    view: View
    start: int
    size: int


@dataclass(frozen=True)
class Viewed(Snapshot):
    """A snapshot whose draws are shared out among the views, of which the first is the identity.

    Where there are more views than draws of the weights, those are used again in turn.

    Attributes:
        window: For a `part`, which of the draws it holds.
    """

    views: tuple[View, ...] = ()
    window: range | None = None

    @classmethod
    def of(cls, snapshot: Snapshot, views: Sequence[View]) -> Snapshot:
        """The snapshot under these views, which replace any earlier ones."""
        own = {field.name: getattr(snapshot, field.name) for field in fields(Snapshot)}
        return cls(**own, views=tuple(views)) if len(views) > 1 else Snapshot(**own)

    @cached_property
    def unviewed(self) -> Snapshot:
        return self.of(self, ())

    @property
    def plain(self) -> Snapshot:  # type: ignore[override]
        return self.unviewed.plain

    @cached_property
    def _turns(self) -> list[_Turn]:
        draws, views = self.source.size, len(self.views)
        if draws < views:
            return [_Turn(view, index % draws, 1) for index, view in enumerate(self.views)]
        ends = [-(-index * draws // views) for index in range(views + 1)]
        return [
            _Turn(view, a, b - a) for view, a, b in zip(self.views, ends, ends[1:], strict=False)
        ]

    @property
    def _draws(self) -> range:
        return self.window or range(max(self.source.size, len(self.views)))

    @property
    def size(self) -> int:
        return len(self._draws)

    def numbers(self) -> list[Any]:
        return [
            *super().numbers(),
            [(v.order, v.flips, v.shift, v.zoom, v.gain) for v in self.views],
        ]

    def part(self, start: int, count: int) -> "Viewed":
        return replace(self, window=self._draws[start : start + count])

    def plan(self, x: Arrays, batch_size: int | None) -> tuple[int, int]:
        """All the draws come at once, so there are fewer examples at a time."""
        draws, examples = super().plan(x, batch_size)
        return self.size, examples if batch_size else max(examples * draws // self.size, 1)

    def _through(self, runs: Sequence[Run], x: Arrays) -> Tensors:
        net = self.program.net
        return through(self.views, runs, channel_axis(net), structure.with_channel(net, x))

    def _in_chunks(self, turn: _Turn, x: Tensors) -> Tensors:
        spans = data.spans(turn.size, self.source.chunk_size(self.budget))
        return data.concatenate([self.unviewed.under(turn.start + a, n)(x) for a, n in spans])

    def under(self, start: int, count: int, own_inputs: bool = False) -> Run:
        """Draws with inputs of their own, as in a rollout, take no views."""
        wanted = self._draws[start : start + count]
        if own_inputs:
            each = [self.unviewed.under(draw % self.source.size, 1, True) for draw in wanted]
            return lambda x: data.concatenate(
                [run(data.take(x, slice(i, i + 1))) for i, run in enumerate(each)]
            )
        runs = [partial(self._in_chunks, turn) for turn in self._turns]
        return lambda x: data.take(self._through(runs, x), slice(wanted.start, wanted.stop))

    def probe(self) -> Run:
        runs = [self.unviewed.under(0, 1)] * len(self.views)
        mean = partial(tf.reduce_mean, axis=0, keepdims=True)
        return lambda x: keras.tree.map_structure(mean, self._through(runs, x))

    def unseen(self, x: Arrays, axis: int) -> int:
        shapes, shares = Shapes(x, channel_axis(self.program.net)), [0.0]
        for y in keras.tree.flatten(self.unviewed.under(0, 1)(x)):
            for view in (view for view in self.views if view.may_hide):
                seen = np.moveaxis(view.undone(tf.ones_like(y[0]), shapes.first), axis, 0)
                shares.append(sum(not line.any() for line in seen) / len(seen))
        return round(max(shares) * shapes.sizes[axis - shapes.first])

    def portable(self, style: Style) -> Portable:
        numbers, of_draws = self.unviewed.portable_draws(style)

        def function(x: Tensors, flat: list[tf.Tensor]) -> Tensors:
            spans = (range(start, start + size) for _, start, size in self._turns)
            return self._through([partial(of_draws, span, flat=flat) for span in spans], x)

        return numbers, function
