"""The shape arithmetic of a convolution: layouts, padding, output and gradient sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from bayesconv.ops import args
from bayesconv.ops.args import Padding
from bayesconv.ops.axes import Size
from bayesconv.utils.types import Ints

LAYOUTS = ("NHWBC", "NBHWC", "BNHWC")
_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
PLAIN = ("NWC", "NHWC", "NDHWC", *_CHANNELS_FIRST)


def at_least(size: Size, floor: int) -> Size:
    return max(size, floor) if isinstance(size, int) else tf.maximum(size, floor)


class SpatialDimension(NamedTuple):
    """One spatial axis of a convolution's gradient. A negative pad crops."""

    input_size: Size
    filter_size: Size
    output_size: Size
    stride: int
    dilation: int
    expanded_output_size: Size
    pad_before: Size
    pad_after: Size


@dataclass(frozen=True)
class Slide:
    """How a filter moves along one spatial axis."""

    stride: int
    dilation: int
    padding: str | tuple[int, int]

    def span(self, filter_size: Size) -> Size:
        """The length of input that the dilated filter covers."""
        return (filter_size - 1) * self.dilation + 1

    def pads(self, input_size: Size, filter_size: Size) -> tuple[Size, Size]:
        """The zeros added before and after the input."""
        if isinstance(self.padding, tuple):
            return self.padding
        if self.padding == "VALID":
            return 0, 0
        if self.padding == "CAUSAL":
            return self.span(filter_size) - 1, 0
        # SAME has ceil(input / stride) positions. The filter at the last must fit the padding.
        past_last_start = 1 if self.stride == 1 else (input_size - 1) % self.stride + 1
        total = at_least(self.span(filter_size) - past_last_start, 0)
        return total // 2, total - total // 2

    def output_size(self, input_size: Size, filter_size: Size) -> Size:
        """The number of filter positions; None if it depends on an unknown size."""
        if input_size is None:
            return None
        if self.padding in ("SAME", "CAUSAL"):
            return (input_size + self.stride - 1) // self.stride
        if filter_size is None:
            return None
        before, after = self.pads(input_size, filter_size)
        return (input_size + before + after - self.span(filter_size)) // self.stride + 1

    def transposed_size(self, size: Size, filter_size: int, output_padding: int | None) -> Size:
        """The output size of the transposed convolution, by Keras's convention."""
        if size is None:
            return None
        span = self.span(filter_size)
        if self.padding in ("SAME", "CAUSAL"):
            if output_padding is None:
                return size * self.stride
            overhang = span % 2 if self.padding == "SAME" else 1
        else:
            if output_padding is None:
                output_padding = max(self.stride - span, 0) if self.padding == "VALID" else 0
            overhang = span - sum(self.pads(size, filter_size))
        return (size - 1) * self.stride + overhang + output_padding

    def backprop(self, input_size: Size, filter_size: Size, output_size: Size) -> SpatialDimension:
        """How to expand and pad the output gradient.

        With stride - 1 zeros between its entries, a VALID convolution with the reversed filter
        gives the input's gradient. That needs input_size + span - 1 entries, of which
        span - 1 - (the forward padding before) precede the first.
        """
        expanded = None if output_size is None else (output_size - 1) * self.stride + 1
        before = after = None
        pads_need_input = self.padding == "SAME" and self.stride > 1
        if filter_size is not None and not (input_size is None and pads_need_input):
            before = self.span(filter_size) - 1 - self.pads(input_size, filter_size)[0]
            if input_size is not None and expanded is not None:
                after = input_size + self.span(filter_size) - 1 - expanded - before
        given = (input_size, filter_size, output_size, self.stride, self.dilation)
        return SpatialDimension(*given, expanded, before, after)


@dataclass(frozen=True)
class Window:
    """How a filter moves along every spatial axis."""

    strides: tuple[int, ...]
    padding: str | tuple[tuple[Size, Size], ...]
    dilations: tuple[int, ...]

    @classmethod
    def parse(
        cls, rank: int, strides: Ints, padding: Padding, dilations: Ints, data_format: str = ""
    ) -> "Window":
        """The window that a user's arguments describe."""
        rank = args.prepare_rank(rank)
        channels_first = data_format in _CHANNELS_FIRST
        return cls(
            args.spatial_steps(strides, rank, "strides", channels_first),
            args.prepare_padding(padding, rank),
            args.spatial_steps(dilations, rank, "dilations", channels_first),
        )

    @classmethod
    def unit(cls, rank: int) -> "Window":
        """No stride, padding or dilation."""
        return cls((1,) * rank, "VALID", (1,) * rank)

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def dilated(self) -> bool:
        return any(dilation > 1 for dilation in self.dilations)

    @property
    def slides(self) -> list[Slide]:
        paddings = [self.padding] * self.rank if isinstance(self.padding, str) else self.padding
        return list(map(Slide, self.strides, self.dilations, paddings))

    def pads(self, sizes: Sequence[Size], filters: Sequence[Size]) -> list[tuple[Size, Size]]:
        return list(map(Slide.pads, self.slides, sizes, filters))

    def output_sizes(self, sizes: Sequence[Size], filters: Sequence[Size]) -> list[Size]:
        return list(map(Slide.output_size, self.slides, sizes, filters))


class Parts(NamedTuple):
    """The axes of an input or output by role: `N`, `B`, `D` and the channels."""

    data: list[Any]
    batch: list[Any]
    spatial: list[Any]
    channels: Any

    def join(self, data_format: str) -> list[Any]:
        """The axes in the order of `data_format`."""
        if data_format in _CHANNELS_FIRST:
            return [*self.data, self.channels, *self.spatial]
        if data_format == "NBHWC":
            return [*self.data, *self.batch, *self.spatial, self.channels]
        if data_format == "BNHWC":
            return [*self.batch, *self.data, *self.spatial, self.channels]
        return [*self.data, *self.spatial, *self.batch, self.channels]


def split(shape: Sequence[Any], rank: int, batch_ndims: int, data_format: str) -> Parts:
    """The inverse of `Parts.join`."""
    counts = (len(shape) - rank - batch_ndims - 1, batch_ndims, rank)
    roles = Parts([0] * counts[0], [1] * counts[1], [2] * counts[2], 3).join(data_format)
    data, batch, spatial, channels = (
        [size for size, role in zip(shape, roles, strict=True) if role == wanted]
        for wanted in range(4)
    )
    return Parts(data, batch, spatial, channels[0])


def split_kernel(shape: Sequence[Size], rank: int) -> tuple[list[Size], list[Size], Size, Size]:
    """A kernel's `B`, its `F` and its two channel counts."""
    return list(shape[: -rank - 2]), list(shape[-rank - 2 : -2]), shape[-2], shape[-1]
