"""The ways to run a batched convolution in TensorFlow's own ops, and the choice among them.

All of them compile under XLA, can be exported, and have second derivatives.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from bayesconv.ops import native, support
from bayesconv.ops.axes import Size, each, regroup, shape_of
from bayesconv.ops.geometry import at_least
from bayesconv.ops.problem import Problem


def _convolve(p: Problem, x: tf.Tensor, kernel: tf.Tensor, groups: Size) -> tf.Tensor:
    # Given no examples, oneDNN returns the input's shape; so it gets a blank one to work on.
    n = shape_of(x)[0]
    guarded = n == 0 if isinstance(n, int) else not p.never_empty
    if guarded:
        x = tf.pad(x, [(0, at_least(1 - n, 0))] + [(0, 0)] * (x.shape.rank - 1))
    if p.transposed_sizes is None:
        y = native.convolve(x, kernel, p.window, groups)
    else:
        y = native.convolve_transposed(x, kernel, p.window, p.transposed_sizes)
    return tf.slice(y, [0] * y.shape.rank, [n, *shape_of(y)[1:]]) if guarded else y


def grouped(p: Problem) -> tf.Tensor:
    """One convolution in which each kernel with its own input is a group of channels."""
    groups = [*p.paired, "g"]
    outputs = [*groups, *p.shared, "o"]
    x = p.x([p.data, *each(p.spatial), [*groups, "i"]])
    kernel = p.kernel([*each(p.filter), ["i"], outputs])
    return p.result(_convolve(p, x, kernel, p.size(groups)), [p.data, *each(p.output), outputs])


def wide(p: Problem) -> tf.Tensor:
    """One convolution, to which each kernel adds output channels. The input must be shared."""
    if p.paired:
        raise ValueError(
            "`strategy` 'wide' needs an input that all kernels share: size 1 in its batch axes. "
            f"Received: strategy='wide' with {p.known(p.paired) or 'several'} inputs"
        )
    return grouped(p)


def loop(p: Problem) -> tf.Tensor:
    """One convolution per kernel."""
    # Cutting and stacking where the layout has its `B` axes saves a transpose on each side.
    axis = {"BNHWC": 0, "NBHWC": 1, "NHWBC": p.window.rank + 1}[p.data_format]
    x_axes = [p.data, *each(p.spatial), ["g", "i"]]
    y_axes = [p.data, *each(p.output), ["g", "o"]]
    kernel_axes = [*each(p.filter), ["i"], ["g", "o"]]

    def one(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _convolve(p, x, kernel, p.sizes["g"])

    def on_shared(x: tf.Tensor, kernels: tf.Tensor) -> tf.Tensor:
        return native.map_kernels(lambda kernel: one(x, kernel), kernels, axis)

    step: Callable[..., tf.Tensor] = one
    if p.known(p.shared) != 1:
        step = on_shared
        kernel_axes.insert(0, p.shared)
        y_axes.insert(axis, p.shared)
    if not p.paired:
        return p.result(step(p.x(x_axes), p.kernel(kernel_axes)), y_axes)
    x_axes.insert(axis, p.paired)
    y_axes.insert(axis, p.paired)
    y = native.map_kernels(step, p.kernel([p.paired, *kernel_axes]), axis, p.x(x_axes))
    return p.result(y, y_axes)


def matmul(p: Problem) -> tf.Tensor:
    """One batched matrix product of input patches and flattened kernels."""
    if p.known(p.filter) is None:
        raise ValueError(
            "`strategy` 'matmul' needs a static filter shape. Received: an unknown filter size"
        )
    groups, rows, columns = [*p.paired, "g"], [*p.data, *p.output], [*p.shared, "o"]
    # Without batch axes the product is a plain one, which TensorFlow can fuse with a bias.
    batch = [] if p.known(groups) == 1 else [groups]
    filters = [p.sizes[name] for name in p.filter]
    x = p.x([[*groups, *p.data], *each(p.spatial), ["i"]])
    x, window = native.pad(x, p.window, filters)
    for axis in range(window.rank, 0, -1):
        slide, size = window.slides[axis - 1], filters[axis - 1]
        taps = [native.tap(x, axis, slide, size, index) for index in range(size)]
        x = tf.concat(taps, -1) if size > 1 else taps[0]
    patch = [*p.filter, "i"]
    x = regroup(x, [[*groups, *p.data], *each(p.output), patch], [*batch, rows, patch], p.sizes)
    return p.result(tf.matmul(x, p.kernel([*batch, patch, columns])), [*batch, rows, columns])


LOWERINGS = {"wide": wide, "grouped": grouped, "loop": loop, "matmul": matmul}

# Multiply-adds per kernel below which a loop's overhead outweighs its faster convolutions. The
# limit is higher where `B` stands beside the channels, since the loop then has to transpose.
_SMALL_WORK, _SMALL_WORK_BESIDE_CHANNELS = 2e6, 5e7
# Stands in for a size that is known only at run time.
TYPICAL_SIZE = 32


def choose(p: Problem) -> str:
    """The name of the lowering that should be fastest. `benchmarks/ops.py` checks the choice."""
    if p.known(p.paired + p.shared) == 1:
        return "wide"
    beside_channels = p.data_format == "NHWBC"
    on_cpu = support.device_of(p.like) == "CPU"
    is_product = p.known(p.filter) == 1 and p.known(["i"]) != 1
    if (p.paired or p.known(["g"]) != 1) and is_product and (on_cpu or not beside_channels):
        return "matmul"
    names = [*p.data, *p.output, *p.filter, "g", "i", "o"]
    work = math.prod(p.known([name]) or TYPICAL_SIZE for name in names)
    if not p.paired:
        transpose_is_cheap = beside_channels or work < 4 * _SMALL_WORK or not on_cpu
        return "wide" if transpose_is_cheap else "loop"
    if p.window.rank == 3 or p.known(p.paired) is None:
        return "loop"
    if not support.has_groups(p.like):
        return "grouped" if p.known(["i"]) == 1 and work < _SMALL_WORK else "loop"
    limit = _SMALL_WORK_BESIDE_CHANNELS if beside_channels else _SMALL_WORK
    return "grouped" if work < limit or not on_cpu else "loop"
