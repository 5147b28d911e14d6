"""Checks the shapes of a convolution's operands against each other."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops import args
from bayesconv.ops.axes import Size, static
from bayesconv.ops.geometry import PLAIN, Parts, Slide, Window, split, split_kernel
from bayesconv.utils import checks
from bayesconv.utils.types import Ints, Shape


def as_sizes(shape: Shape, name: str) -> list[Size]:
    """A user's shape (a sequence, `TensorShape` or tensor) as a list of sizes."""
    rule = "be a sequence of sizes, each None or at least 0"
    if tf.is_tensor(shape) and tf.convert_to_tensor(shape).shape.rank == 1:
        known = tf.get_static_value(shape)
        shape = tf.unstack(tf.cast(shape, tf.int32)) if known is None else known
    try:
        sizes: list[Any] = list(shape)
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
        if batch_ndims < 0 or (batch_ndims and data_format in PLAIN):
            count = "exactly" if data_format in PLAIN else "at least"
            raise self.error(f"`{kernel}` must have {count} rank + 2 = {rank + 2} axes")
        needed = rank + 1 + batch_ndims + (batch_ndims > 0 or data_format in PLAIN)
        if len(input_shape) < needed or (data_format in PLAIN and len(input_shape) > needed):
            raise self.error(
                f"`{x}` must have {needed} axes{'' if data_format in PLAIN else ' or more'}: the "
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
