"""One kernel on one batch of images, rewritten into ops that the device can differentiate.

Throughout, `x` is `[n] + D + [c]` and `kernel` is `F + [c / groups, c']`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from bayesconv.ops import support
from bayesconv.ops.axes import Size, is_one, shape_of, static
from bayesconv.ops.compiled import graphs
from bayesconv.ops.geometry import Slide, Window
from bayesconv.utils import versions

# A longer loop becomes a `while` op: slower per step, but traced once.
MAX_UNROLLED = 64


def unrolls(count: Size) -> bool:
    """Whether a loop of `count` steps runs in Python."""
    return (
        isinstance(count, int) and count > 0 and (count <= MAX_UNROLLED or tf.executing_eagerly())
    )


def map_serially(fn: Callable[[Any], Any], elements: Any, dtypes: Any) -> Any:
    """`tf.map_fn`, one step at a time.

    Steps in flight together share a kernel. oneDNN's, once fused with a bias and a residual
    addition, then returns wrong values or crashes.
    """
    step = graphs.handing_on(fn)
    return tf.map_fn(step, elements, fn_output_signature=dtypes, parallel_iterations=1)


def may_keep_state(graph: tf.Graph) -> bool:
    """Whether oneDNN could fuse an addition into one of the graph's products, or a called one's."""

    def is_product(tensor: tf.Tensor) -> bool:
        return tensor.op.type == "BiasAdd" or "Conv" in tensor.op.type

    ops = graph.get_operations()
    sums = (op for op in ops if op.type in ("Add", "AddV2", "AddN"))
    calls = any(value.HasField("func") for op in ops for value in op.node_def.attr.values())
    return calls or any(is_product(tensor) for op in sums for tensor in op.inputs)


def map_kernels(
    fn: Callable[..., tf.Tensor], kernels: tf.Tensor, axis: int, *inputs: tf.Tensor
) -> tf.Tensor:
    """Stacks `fn(*inputs[j], kernels[j])`. `j` runs along `axis` of any inputs and the result."""
    if unrolls(kernels.shape[0]):
        own = (tf.unstack(x, axis=axis) for x in inputs)
        return tf.stack(list(map(fn, *own, tf.unstack(kernels))), axis)
    operands = (*(tf.experimental.numpy.moveaxis(x, axis, 0) for x in inputs), kernels)
    y = map_serially(lambda each: fn(*each), operands, kernels.dtype)
    return tf.experimental.numpy.moveaxis(y, 0, axis)


def pad(x: tf.Tensor, window: Window, filters: Sequence[Size]) -> tuple[tf.Tensor, Window]:
    """Applies the window's padding, and returns the window that remains."""
    pads = window.pads(shape_of(x)[1:-1], filters)
    if not all(isinstance(size, int) and size == 0 for pair in pads for size in pair):
        x = tf.pad(x, [(0, 0), *pads, (0, 0)])
    return x, replace(window, padding="VALID")


def tap(x: tf.Tensor, axis: int, slide: Slide, filter_size: Size, index: Size) -> tf.Tensor:
    """The entries along `axis` of the padded `x` that meet entry `index` of the filter."""
    if is_one(filter_size) and slide.stride == 1:
        return x
    start = index * slide.dilation
    stop = start + shape_of(x)[axis] - slide.span(filter_size) + 1
    return x[(slice(None),) * axis + (slice(start, stop, slide.stride),)]


def _op_can_pad(window: Window, filters: Sequence[Size]) -> bool:
    """Whether the padding can be left to TensorFlow's op."""
    if window.padding == "SAME" and window.rank == 3:
        # Where a stride exceeds the filter, the CPU kernel pads by a negative amount, and so
        # silently reads the wrong voxels.
        return all(s <= (f or 1) for s, f in zip(window.strides, static(filters), strict=True))
    return window.padding in ("VALID", "SAME")


def _needs_blank_channel(depth: Size, window: Window, width: Size, filter_width: Size) -> bool:
    """Whether images of this `depth` and `width` may meet `MISREADS_NARROW_IMAGES`."""
    slide = window.slides[-1]
    if not (versions.MISREADS_NARROW_IMAGES and is_one(depth) and slide.stride > 1):
        return False
    is_known = isinstance(width, int) and isinstance(filter_width, int)
    return not is_known or width < slide.span(filter_width) + slide.stride


def _with_blank_channel(values: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.concat([values, tf.zeros_like(values)], axis)


def convolve(x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: Size) -> tf.Tensor:
    """`[n] + D' + [c']`, for any window and number of groups."""
    if not _op_can_pad(window, shape_of(kernel)[:-2]):
        x, window = pad(x, window, shape_of(kernel)[:-2])
    if window.rank == 1:
        planar = Window((1, *window.strides), window.padding, (1, *window.dilations))
        y = convolve(tf.expand_dims(x, 1), tf.expand_dims(kernel, 0), planar, groups)
        return tf.squeeze(y, 1)
    if _needs_blank_channel(x.shape[-1], window, x.shape[-2], kernel.shape[-3]):
        x, kernel = _with_blank_channel(x, -1), _with_blank_channel(kernel, -2)
    if window.rank == 3 and not is_one(groups):
        return _by_planes(x, kernel, window, groups)
    depthwise = not is_one(groups) and kernel.shape[-2] == 1
    if window.dilated and (window.rank == 3 or depthwise or not support.has_dilation(x)):
        return _undilated(x, kernel, window, groups)
    if window.rank == 3:
        return tf.nn.conv3d(x, kernel, [1, *window.strides, 1], window.padding)
    if depthwise:
        return _depthwise(x, kernel, window, groups)
    if is_one(groups) or support.has_groups(x):
        return tf.nn.conv2d(x, kernel, window.strides, window.padding, dilations=window.dilations)
    return _by_groups(x, kernel, window, groups)


def _subsample(y: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    if max(strides) == 1:
        return y
    return y[(slice(None), *(slice(None, None, stride) for stride in strides))]


def _undilated(x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: Size) -> tf.Tensor:
    """A dilated convolution is a plain one on each of the interleaved sub-grids."""
    x, window = pad(x, window, shape_of(kernel)[:-2])
    unit = Window.unit(window.rank)
    y = tf.nn.with_space_to_batch(
        x, window.dilations, "VALID", lambda grids, *_: convolve(grids, kernel, unit, groups)
    )
    return _subsample(y, window.strides)


def _depthwise(x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: Size) -> tf.Tensor:
    *filters, _, depth = shape_of(kernel)
    kernel = tf.reshape(kernel, [*filters, groups, depth // groups])
    # The op wants one stride for both axes; along a single row, the first has no effect.
    stride = window.strides[1]
    if window.strides[0] == stride or (x.shape[1] == 1 and is_one(filters[0])):
        return tf.nn.depthwise_conv2d(x, kernel, [1, stride, stride, 1], window.padding)
    x, _ = pad(x, window, filters)
    return _subsample(tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID"), window.strides)


def _by_groups(x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: Size) -> tf.Tensor:
    *filters, depth_in, depth_out = shape_of(kernel)
    x = tf.reshape(x, [*shape_of(x)[:-1], groups, depth_in])
    kernel = tf.reshape(kernel, [*filters, depth_in, groups, depth_out // groups])
    kernels = tf.transpose(kernel, [3, 0, 1, 2, 4])
    y = map_kernels(lambda part, k: convolve(part, k, window, 1), kernels, 3, x)
    return tf.reshape(y, [*shape_of(y)[:3], depth_out])


def _by_planes(x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: Size) -> tf.Tensor:
    """A grouped 3-D convolution, as a sum of 2-D ones over the filter's first axis."""
    filters = shape_of(kernel)[:3]
    x, window = pad(x, window, filters)
    planar = Window(window.strides[1:], "VALID", window.dilations[1:])

    def term(index: Size) -> tf.Tensor:
        planes = tap(x, 1, window.slides[0], filters[0], index)
        n, depth, *plane = shape_of(planes)
        y = convolve(tf.reshape(planes, [n * depth, *plane]), kernel[index], planar, groups)
        return tf.reshape(y, [n, depth, *shape_of(y)[1:]])

    if unrolls(filters[0]):
        return tf.add_n([term(index) for index in range(filters[0])])
    return tf.reduce_sum(map_serially(term, tf.range(filters[0]), x.dtype), 0)


def convolve_transposed(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, sizes: Sequence[Size]
) -> tf.Tensor:
    """`[n] + sizes + [c']`, for one group and no dilation. `kernel` is `F + [c, c']`."""
    *filters, _, depth = shape_of(kernel)
    if not _op_can_pad(window, filters):
        pads = window.pads(sizes, filters)
        padded = [size + sum(pair) for size, pair in zip(sizes, pads, strict=True)]
        y = convolve_transposed(x, kernel, replace(window, padding="VALID"), padded)
        crop = (slice(pair[0], pair[0] + size) for size, pair in zip(sizes, pads, strict=True))
        return y[(slice(None), *crop)]
    if _needs_blank_channel(depth, window, sizes[-1], filters[-1]):
        # The gradient is a convolution of images like the result.
        return convolve_transposed(x, _with_blank_channel(kernel, -1), window, sizes)[..., :1]
    op = (tf.nn.conv1d_transpose, tf.nn.conv2d_transpose, tf.nn.conv3d_transpose)[window.rank - 1]
    shape = [shape_of(x)[0], *sizes, depth]
    return op(x, tf.linalg.matrix_transpose(kernel), shape, window.strides, window.padding)
