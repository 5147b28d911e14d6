"""Random convolution problems, and derivations of their answers that share no code with the ops."""

import itertools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from bayesconv import ops

LAYOUTS = ["NHWBC", "NBHWC", "BNHWC"]
COMPILED = ["compiled"] * ops.kernel_status().in_use
# The input's B and the kernel's B.
BATCHES = [
    ((), ()),
    ((3,), (3,)),
    ((1,), (3,)),
    ((2,), (1,)),
    ((2, 3), (2, 3)),
    ((1, 2), (3, 2)),
    ((2, 1), (1, 3)),
]


@dataclass
class Case:
    """One problem. Its arrays are kept as `B + N + D + [c]`, and `lay` moves them to `layout`."""

    spatial: tuple
    filter: tuple
    strides: tuple
    dilations: tuple
    padding: object = "SAME"
    layout: str = "NHWBC"
    data: tuple = (2,)
    x_batch: tuple = (3,)
    kernel_batch: tuple = (3,)
    groups: int = 1
    inputs: int = 2
    outputs: int = 3

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.rank = len(self.spatial)
        self.batch = np.broadcast_shapes(self.x_batch, self.kernel_batch)
        self.spans = [(f - 1) * d + 1 for f, d in zip(self.filter, self.dilations, strict=True)]
        self.pads = [self._pads(axis) for axis in range(self.rank)]
        self.out = tuple(
            len(range(0, size + sum(pad) - span + 1, stride))
            for size, pad, span, stride in zip(
                self.spatial, self.pads, self.spans, self.strides, strict=True
            )
        )
        depth_in, depth_out = self.groups * self.inputs, self.groups * self.outputs
        self.x = rng.normal(size=(*self.x_batch, *self.data, *self.spatial, depth_in))
        self.kernel = rng.normal(size=(*self.kernel_batch, *self.filter, self.inputs, depth_out))
        self.dy = rng.normal(size=(*self.batch, *self.data, *self.out, depth_out))
        self.args = (self.rank, self.strides, self.padding, self.layout, self.dilations)

    def _pads(self, axis):
        size, span, stride = self.spatial[axis], self.spans[axis], self.strides[axis]
        if self.padding == "SAME":
            total = max((int(np.ceil(size / stride)) - 1) * stride + span - size, 0)
            return total // 2, (total + 1) // 2
        if self.padding in ("VALID", "CAUSAL"):
            return (span - 1 if self.padding == "CAUSAL" else 0), 0
        return self.padding[axis]

    def lay(self, array):
        count = len(self.batch)
        start = {"BNHWC": 0, "NBHWC": len(self.data), "NHWBC": len(self.data) + self.rank}
        target = range(start[self.layout], start[self.layout] + count)
        return np.moveaxis(array, range(count), target)

    def tensors(self, dtype):
        return [tf.constant(a, dtype) for a in (self.lay(self.x), self.kernel, self.lay(self.dy))]

    def convolve(self, x, kernel, strategy="auto"):
        return ops.convolution_batch(x, kernel, *self.args, strategy=strategy)

    def strategies(self, dtype="float32"):
        shared = all(1 in pair for pair in zip(self.x_batch, self.kernel_batch, strict=True))
        compiled = COMPILED * (dtype == "float32")
        return ["auto", "grouped", "loop", "matmul"] + ["wide"] * shared + compiled

    def per_kernel(self, solve):
        """Output and both gradients, from `solve(case, x, kernel, dy)` on one kernel at a time."""
        y, dx, dk = np.zeros_like(self.dy), np.zeros_like(self.x), np.zeros_like(self.kernel)
        for index in np.ndindex(*self.batch):
            i = tuple(j % size for j, size in zip(index, self.x_batch, strict=True))
            k = tuple(j % size for j, size in zip(index, self.kernel_batch, strict=True))
            x = self.x[i].reshape(-1, *self.spatial, self.x.shape[-1])
            dy = self.dy[index].reshape(-1, *self.out, self.dy.shape[-1])
            results = solve(self, x, self.kernel[k], dy)
            for total, at, value in zip((y, dx, dk), (index, i, k), results, strict=True):
                total[at] += np.reshape(value, total[at].shape)
        return self.lay(y), self.lay(dx), dk


def random_case(integers):
    """A case from `integers(low, high)`, whose bounds are inclusive."""
    rank = integers(1, 3)

    def sizes(low, high):
        return tuple(integers(low, high) for _ in range(rank))

    filters, strides = sizes(1, 4 if rank < 3 else 3), sizes(1, 3)
    dilations = sizes(1, 3 if rank < 3 else 2) if integers(0, 1) else (1,) * rank
    explicit = tuple(zip(sizes(0, 4), sizes(0, 4), strict=True))
    padding = ["VALID", "SAME", explicit, "CAUSAL"][integers(0, 3 if rank == 1 else 2)]
    floor = [(f - 1) * d + 1 for f, d in zip(filters, dilations, strict=True)]
    if padding in ("SAME", "CAUSAL"):
        floor = [1] * rank
    spatial = tuple(low + extra for low, extra in zip(floor, sizes(0, 5), strict=True))
    return Case(
        spatial,
        filters,
        strides,
        dilations,
        padding,
        LAYOUTS[integers(0, 2)],
        [(1,), (2,), (2, 3)][integers(0, 2)],
        *BATCHES[integers(0, len(BATCHES) - 1)],
        groups=[1, 1, 2, 3][integers(0, 3)],
        inputs=integers(1, 2),
        outputs=integers(1, 2),
    )


def grid(count, seed=0):
    rng = np.random.default_rng(seed)
    return [random_case(lambda a, b: int(rng.integers(a, b + 1))) for _ in range(count)]


def with_numpy(case, x, kernel, dy):
    """From the definition: one term per filter entry and group."""
    padded = np.pad(x, [(0, 0), *case.pads, (0, 0)])
    y, dx, dk = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(kernel)
    for entry, group in itertools.product(np.ndindex(*case.filter), range(case.groups)):
        rows = [
            slice(f * d, f * d + (size - 1) * s + 1, s)
            for f, d, size, s in zip(entry, case.dilations, case.out, case.strides, strict=True)
        ]
        seen = (slice(None), *rows, slice(group * case.inputs, (group + 1) * case.inputs))
        out = slice(group * case.outputs, (group + 1) * case.outputs)
        y[..., out] += padded[seen] @ kernel[entry][:, out]
        dx[seen] += dy[..., out] @ kernel[entry][:, out].T
        flat = padded[seen].reshape(-1, case.inputs)
        dk[entry][:, out] = flat.T @ dy[..., out].reshape(-1, case.outputs)
    crop = [slice(p[0], p[0] + size) for p, size in zip(case.pads, case.spatial, strict=True)]
    return y, dx[(slice(None), *crop)], dk


def raw_ops_accept(case):
    """Whether TensorFlow's own gradient ops take this case on any CPU."""
    depthwise = case.inputs == 1 and case.rank < 3 and len(set(case.strides)) == 1
    plain = case.padding in ("SAME", "VALID") and max(case.dilations) == 1
    # On a CPU, Conv3D's SAME padding is wrong where a stride exceeds the filter.
    skips = any(s > f for s, f in zip(case.strides, case.filter, strict=True))
    wrong = case.rank == 3 and case.padding == "SAME" and skips
    return plain and not wrong and (case.groups == 1 or depthwise)


def with_raw_ops(case, x, kernel, dy):
    strides, raw = case.strides, tf.raw_ops
    if case.rank == 1:
        x, kernel, dy, strides = x[:, None], kernel[None], dy[:, None], strides * 2
    forward, by_input, by_filter = raw.Conv2D, raw.Conv2DBackpropInput, raw.Conv2DBackpropFilter
    if case.rank == 3:
        forward, by_input = raw.Conv3D, raw.Conv3DBackpropInputV2
        by_filter = raw.Conv3DBackpropFilterV2
    elif case.groups > 1:
        kernel = kernel.reshape(*kernel.shape[:2], case.groups, case.outputs)
        forward, by_input = raw.DepthwiseConv2dNative, raw.DepthwiseConv2dNativeBackpropInput
        by_filter = raw.DepthwiseConv2dNativeBackpropFilter
    common = {"strides": [1, *strides, 1], "padding": case.padding}
    return (
        forward(input=x, filter=kernel, **common),
        by_input(input_sizes=x.shape, filter=kernel, out_backprop=dy, **common),
        by_filter(input=x, filter_sizes=kernel.shape, out_backprop=dy, **common),
    )


def autodiff(function, x, kernel, dy):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = function(x, kernel)
    return y, *map(tf.convert_to_tensor, tape.gradient(y, [x, kernel], dy))


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert tuple(got.shape) == tuple(wanted.shape)
        scale = max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(np.asarray(got, "float64"), wanted, 0, tolerance * scale)
