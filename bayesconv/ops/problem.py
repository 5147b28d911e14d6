"""A batched convolution with every axis named, so that each lowering is a few rearrangements."""

from collections.abc import Sequence

import tensorflow as tf

from bayesconv.ops import geometry, support
from bayesconv.ops.axes import Axes, Size, each, is_one, product, regroup, shape_of, static
from bayesconv.ops.geometry import Parts, Window


class Problem:
    """The operands of one call, and the role of each of their axes.

    Every `B` axis has one of three roles, which is how broadcasting avoids copies:

    - `shared`: 1 in the input. The kernels see the same data, and can act as more output channels.
    - `data`: 1 in the kernel. The axis is only more examples, and joins `N`.
    - `paired`: each kernel has its own input.

    Channels are named `g` (groups), `i` (inputs per group) and `o` (outputs per group).

    `never_empty` promises that an unknown number of examples is not 0. That drops a guard which
    would keep TensorFlow from fusing the convolution with a bias and an activation.
    """

    def __init__(
        self,
        x: tf.Tensor,
        kernel: tf.Tensor,
        window: Window,
        data_format: str,
        groups: int = 1,
        transposed_sizes: Sequence[Size] | None = None,
        never_empty: bool = False,
    ) -> None:
        self.window, self.data_format, self.dtype = window, data_format, x.dtype
        self.transposed_sizes, self.never_empty = transposed_sizes, never_empty
        dtype = support.working_dtype(x)
        self._x, self._kernel = tf.cast(x, dtype), tf.cast(kernel, dtype)
        batch, filters, depth_in, depth_out = geometry.split_kernel(shape_of(kernel), window.rank)
        parts = geometry.split(shape_of(x), window.rank, len(batch), data_format)
        if transposed_sizes is None:
            self.sizes = {"g": groups, "i": depth_in, "o": depth_out // groups}
            outputs, channels = window.output_sizes(parts.spatial, filters), [["i"], ["g", "o"]]
        else:
            self.sizes = {"g": groups, "i": depth_out // groups, "o": depth_in}
            outputs, channels = list(transposed_sizes), [["o"], ["g", "i"]]
        examples = self._name("n", parts.data)
        self.spatial = self._name("d", parts.spatial)
        self.filter = self._name("f", filters)
        self.output = self._name("e", outputs)

        names = self._name("b", list(map(_broadcast_size, parts.batch, batch)))
        self.shared = [b for b, size in zip(names, parts.batch, strict=True) if is_one(size)]
        unbatched = [b for b, size in zip(names, batch, strict=True) if is_one(size)]
        self.paired = [b for b in names if b not in self.shared + unbatched]
        self.data = examples + [b for b in unbatched if b not in self.shared]

        def absent(missing: list[str]) -> list[list[str]]:
            return [[] if b in missing else [b] for b in names]

        layout = Parts(each(examples), absent(self.shared), each(self.spatial), ["g", "i"])
        self._x_axes = layout.join(data_format)
        self._kernel_axes = absent(unbatched) + each(self.filter) + channels
        layout = Parts(each(examples), each(names), each(self.output), ["g", "o"])
        self._y_axes = layout.join(data_format)
        if None in static(parts.batch + batch) and self.paired:
            # An unknown size may turn out to be 1. If it does not, this copies nothing.
            self._x = tf.broadcast_to(self._x, list(map(self.size, self._x_axes)))
            self._kernel = tf.broadcast_to(self._kernel, list(map(self.size, self._kernel_axes)))
        self.like = self._x  # A tensor with the dtype and device that the work will have.

    def _name(self, prefix: str, sizes: Sequence[Size]) -> list[str]:
        names = [f"{prefix}{i}" for i in range(len(sizes))]
        self.sizes.update(zip(names, sizes, strict=True))
        return names

    def size(self, names: Sequence[str]) -> Size:
        """The product of the named sizes."""
        return product(self.sizes[name] for name in names)

    def known(self, names: Sequence[str]) -> int | None:
        """The product of the named sizes, if it is static."""
        sizes = static(self.sizes[name] for name in names)
        return None if None in sizes else product(sizes)

    def x(self, axes: Axes) -> tf.Tensor:
        """The input, arranged as `axes`."""
        return regroup(self._x, self._x_axes, axes, self.sizes)

    def kernel(self, axes: Axes) -> tf.Tensor:
        """The kernel, arranged as `axes`."""
        return regroup(self._kernel, self._kernel_axes, axes, self.sizes)

    def result(self, y: tf.Tensor, axes: Axes) -> tf.Tensor:
        """`y`, which is arranged as `axes`, in the caller's layout and dtype."""
        y = tf.cast(regroup(y, axes, self._y_axes, self.sizes), self.dtype)
        y.set_shape([self.known(axis) for axis in self._y_axes])
        return y


def _broadcast_size(a: Size, b: Size) -> Size:
    if is_one(a) or is_one(b):
        return b if is_one(a) else a
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return tf.where(tf.equal(a, 1), b, a)
