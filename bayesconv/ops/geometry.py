"""All the shape arithmetic of a convolution: layouts, padding, output and gradient sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from bayesconv import checks
from bayesconv.ops import args
from bayesconv.ops.args import Ints, Padding
from bayesconv.ops.axes import Size, static

LAYOUTS = ("NHWBC", "NBHWC", "BNHWC")
_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
_PLAIN = ("NWC", "NHWC", "NDHWC", *_CHANNELS_FIRST)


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
        """How to expand and pad the output gradient."""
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


def as_sizes(shape: Any, name: str) -> list[Size]:
    """A user's shape (a sequence, `TensorShape` or tensor) as a list of sizes."""
    rule = "be a sequence of sizes, each None or at least 0"
    if tf.is_tensor(shape) and shape.shape.rank == 1:
        known = tf.get_static_value(shape)
        shape = tf.unstack(tf.cast(shape, tf.int32)) if known is None else known
    try:
        sizes = list(shape)
    except (TypeError, ValueError):
        raise checks.refuse(name, rule, shape) from None
    for i, size in enumerate(sizes):
        if tf.is_tensor(size):
            known = tf.get_static_value(size)
            sizes[i] = tf.cast(size, tf.int32) if known is None else int(known)
        elif checks.is_integer(size) and size >= 0:
            sizes[i] = int(size)
        elif size is not None:
            raise checks.refuse(name, rule, shape)
    return sizes


def _differ(a: int | None, b: int | None) -> bool:
    return a is not None and b is not None and a != b


class Operands:
    """The static shapes of an input and a kernel, with ranks and batch axes checked.

    `names` are the two arguments as the caller's user knows them.
    """

    def __init__(
        self,
        input_shape: Sequence[Size],
        kernel_shape: Sequence[Size],
        window: Window,
        data_format: str,
        names: tuple[str, str] = ("x", "kernel"),
    ) -> None:
        shapes = tuple(static(input_shape)), tuple(static(kernel_shape))
        self.window, self.data_format, self.names, self.shapes = window, data_format, names, shapes
        (x, kernel), rank = names, window.rank
        batch_ndims = len(kernel_shape) - rank - 2
        if batch_ndims < 0 or (batch_ndims and data_format in _PLAIN):
            count = "exactly" if data_format in _PLAIN else "at least"
            raise self.error(f"`{kernel}` must have {count} rank + 2 = {rank + 2} axes")
        needed = rank + 1 + batch_ndims + (batch_ndims > 0 or data_format in _PLAIN)
        if len(input_shape) < needed or (data_format in _PLAIN and len(input_shape) > needed):
            raise self.error(
                f"`{x}` must have {needed} axes{'' if data_format in _PLAIN else ' or more'}: the "
                f"examples, {rank} spatial (the rank), the channels, and {batch_ndims} for the "
                "kernel's batch shape (of size 1 where all kernels share the data)"
            )
        self.input = split(shapes[0], rank, batch_ndims, data_format)
        kernel_batch, self.filter, self.kernel_in, self.kernel_out = split_kernel(shapes[1], rank)
        if 0 in shapes[1][batch_ndims:]:
            raise self.error(f"`{kernel}` must have no empty filter or channel axis")
        self.batch: list[int | None] = []
        for a, b in zip(self.input.batch, kernel_batch, strict=True):
            if _differ(a, b) and 1 not in (a, b):
                raise self.error(
                    f"The batch sizes of `{x}`, {tuple(self.input.batch)}, and of `{kernel}`, "
                    f"{tuple(kernel_batch)}, must be equal or 1 in each axis"
                )
            self.batch.append(b if a == 1 or (a is None and b != 1) else a)

    def error(self, rule: str, **more: Any) -> ValueError:
        """An error that gives `rule` and all that was received."""
        labels = [name if name.endswith("shape") else f"{name}.shape" for name in self.names]
        received = dict(zip(labels, self.shapes, strict=True)) | more
        received |= {"rank": self.window.rank, "data_format": self.data_format}
        return ValueError(f"{rule}. Received: {', '.join(f'{k}={v}' for k, v in received.items())}")

    def groups(self) -> int:
        """The number of channel groups; 1 where a depth is unknown."""
        depth, (x, kernel) = self.input.channels, self.names
        if depth is None or self.kernel_in is None:
            return 1
        if depth == 0 or depth % self.kernel_in:
            raise self.error(
                f"The input depth of `{x}`, {depth} channels, must be a multiple of the filter "
                f"depth of `{kernel}`, {self.kernel_in}"
            )
        groups = depth // self.kernel_in
        if self.kernel_out is not None and self.kernel_out % groups:
            raise self.error(
                f"The output depth of `{kernel}`, {self.kernel_out} channels, must be a multiple "
                f"of the {groups} groups that the channels of `{x}` imply"
            )
        return groups

    def output(self) -> Parts:
        """The forward convolution's output."""
        self.groups()
        spatial = self.window.output_sizes(self.input.spatial, self.filter)
        if any(size is not None and size < 1 for size in spatial):
            raise self.error(
                f"The filter of `{self.names[1]}`, once dilated, must be no larger than the "
                f"padded input `{self.names[0]}`",
                padding=self.window.padding,
                dilations=self.window.dilations,
            )
        return Parts(self.input.data, self.batch, spatial, self.kernel_out)

    def gradient(self, shape: Sequence[Size], name: str) -> Parts:
        """The parts of an output gradient's `shape`, checked against the forward output."""
        expected, known = self.output(), tuple(static(shape))
        full = tuple(expected.join(self.data_format))
        wrong = "number of axes (rank)"
        if len(known) == len(full):
            got = split(known, self.window.rank, len(self.batch), self.data_format)
            if any(map(_differ, got.data + got.batch, expected.data + expected.batch)):
                wrong = "batch sizes"
            elif _differ(got.channels, expected.channels):
                wrong = "output depth (channels)"
            elif any(map(_differ, got.spatial, expected.spatial)):
                wrong = "spatial sizes"
            else:
                return got
        rule = f"`{name}` must have the {wrong} of the forward output, whose shape is {full}"
        raise self.error(rule, **{name: known}, strides=self.window.strides)

    def transposed_sizes(self, sizes: Sequence[Size], output_padding: Ints | None) -> list[Size]:
        """The spatial sizes that a transposed convolution gives on input `sizes`."""
        extra: Sequence[int | None] = [None] * self.window.rank
        if output_padding is not None:
            rank = self.window.rank
            extra = args.prepare_tuple_argument(output_padding, rank, "output_padding", minimum=0)
            if any(pad >= step for pad, step in zip(extra, self.window.strides, strict=True)):
                rule = f"be smaller than the strides, {self.window.strides}"
                raise checks.refuse("output_padding", rule, output_padding)
        return list(map(Slide.transposed_size, self.window.slides, sizes, self.filter, extra))

    def transposed_depth(self, groups: int) -> int:
        """The channels that a transposed convolution gives."""
        if _differ(self.input.channels, self.kernel_out) or self.kernel_out % groups:
            raise self.error(
                "The last axis of `kernel` must equal the channels of `x`, and `groups` must "
                "divide it",
                groups=groups,
            )
        return self.kernel_in * groups

    def check_transposed(self, spatial: Sequence[Size], name: str, value: Any) -> None:
        """Refuses output sizes from which the forward convolution would not give the input's."""
        known = static(spatial)
        forward = self.window.output_sizes(known, self.filter)
        if any(map(_differ, forward, self.input.spatial)) or any(
            size is not None and size < 1 for size in known
        ):
            raise self.error(
                f"`{name}` must give an output that the forward convolution maps back to the "
                f"sizes of `x`, but {tuple(known)} maps to {tuple(forward)}",
                **{name: value},
                strides=self.window.strides,
            )


class BackpropDimensions(NamedTuple):
    """What `conv_backprop_dimensions` returns. `batch_size` is the product of `N`."""

    batch_size: int | None
    in_depth: int | None
    out_depth: int | None
    spatial_dims: tuple[SpatialDimension, ...]


def _operands(input_shape: Any, kernel_shape: Any, data_format: str, *window: Any) -> Operands:
    checks.one_of(data_format, "data_format", LAYOUTS + _PLAIN)
    rank, strides, padding, dilations = window
    return Operands(
        as_sizes(input_shape, "input_shape"),
        as_sizes(kernel_shape, "kernel_shape"),
        Window.parse(rank, strides, padding, dilations, data_format),
        data_format,
        ("input_shape", "kernel_shape"),
    )


def conv_output_shape(
    input_shape: Any,
    kernel_shape: Any,
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    data_format: str = "NHWBC",
    dilations: Ints = 1,
) -> tf.TensorShape:
    """The shape that `convolution_batch` returns, with None where a size is unknown.

    `data_format` may also be `"NHWC"` or `"NCHW"`, at any rank, with an unbatched kernel.
    """
    operands = _operands(input_shape, kernel_shape, data_format, rank, strides, padding, dilations)
    return tf.TensorShape(operands.output().join(data_format))


def conv_backprop_dimensions(
    input_shape: Any,
    kernel_shape: Any,
    out_backprop_shape: Any,
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    data_format: str = "NHWBC",
    dilations: Ints = 1,
) -> BackpropDimensions:
    """Checks the three shapes against each other, and says how to pad the output gradient.

    Returns:
        `batch_size`, `in_depth`, `out_depth` and `spatial_dims`: one record per spatial axis with
        `input_size`, `filter_size`, `output_size`, `stride`, `dilation`, `expanded_output_size`,
        `pad_before` and `pad_after`. A value that depends on an unknown size is None.
    """
    operands = _operands(input_shape, kernel_shape, data_format, rank, strides, padding, dilations)
    name = "out_backprop_shape"
    gradient = operands.gradient(as_sizes(out_backprop_shape, name), name)
    x = operands.input
    return BackpropDimensions(
        None if None in x.data else math.prod(x.data),
        x.channels,
        operands.kernel_out,
        tuple(
            map(
                Slide.backprop, operands.window.slides, x.spatial, operands.filter, gradient.spatial
            )
        ),
    )
