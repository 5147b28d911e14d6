import numpy as np
import pytest
import tensorflow as tf

from bayesconv import ops
from tests.ops.reference import grid


def test_arguments_are_normalised():
    prepared = ops.prepare_conv_args((3, 3), rank=2, strides=2, padding="same", dilations=(1, 1))
    assert prepared == ((3, 3), 2, (2, 2), "SAME", (1, 1))
    assert ops.prepare_tuple_argument(np.int64(2), 3, "size") == (2, 2, 2)
    assert ops.prepare_strides(2, 4) == ops.prepare_strides([1, 2, 2, 1], 4) == (1, 2, 2, 1)
    with pytest.raises(ValueError, match=r"size=\(1, 2\)"):
        ops.prepare_tuple_argument((1, 2), 3, "size")
    with pytest.raises(ValueError, match=r"steps=\(1, 2, 2, 2\)"):
        ops.prepare_strides((1, 2, 2, 2), 4, "steps")


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_any_leading_axes(leading):
    x, kernel = tf.random.normal([*leading, 6, 5, 2]), tf.random.normal([3, 3, 2, 4])
    expected = tf.nn.conv2d(tf.reshape(x, [-1, 6, 5, 2]), kernel, 2, "SAME")
    expected = tf.reshape(expected, [*leading, 3, 3, 4])
    np.testing.assert_allclose(ops.batchify_op(tf.nn.conv2d, 3, x, kernel, 2, "SAME"), expected)
    np.testing.assert_allclose(
        ops.make_convolution_fn(2, 2, "SAME", 1)(x, kernel), expected, 0, 1e-5
    )


@pytest.mark.parametrize("case", grid(40, seed=8))
def test_shapes_and_backprop_dimensions(case):
    shapes = case.lay(case.x).shape, case.kernel.shape, case.lay(case.dy).shape
    assert ops.conv_output_shape(*shapes[:2], *case.args) == shapes[2]
    dims = ops.conv_backprop_dimensions(*shapes, *case.args)
    assert dims[:3] == (np.prod(case.data), case.x.shape[-1], case.dy.shape[-1])
    for axis, dim in enumerate(dims.spatial_dims):
        assert dim.expanded_output_size == (case.out[axis] - 1) * case.strides[axis] + 1
        assert dim.pad_before == case.spans[axis] - 1 - case.pads[axis][0]
        padded = dim.pad_before + dim.expanded_output_size + dim.pad_after
        assert padded - case.spans[axis] + 1 == dim.input_size == case.spatial[axis]


def test_unknown_sizes_and_plain_layouts():
    shape = ops.conv_output_shape((None, 9, None, 1, 2), (None, 3, 3, 2, 4), 2, 2, "VALID")
    assert shape.as_list() == [None, 4, None, None, 4]
    assert ops.conv_output_shape((5, 9, 8, 2), (3, 3, 2, 4), 2, 2, "SAME", "NHWC") == (5, 5, 4, 4)
    strides = (1, 1, 2, 1)
    assert ops.conv_output_shape((5, 2, 9, 8), (3, 3, 2, 4), 2, strides, "SAME", "NCHW") == (
        5,
        4,
        5,
        8,
    )
    dims = ops.conv_backprop_dimensions((None, None, 2), (3, 2, 4), (None, None, 4), 1, 2, "SAME")
    assert dims.batch_size is dims.spatial_dims[0].pad_before is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_shape": (2, 8, 4)}, "`input_shape` must have 4 axes"),
        ({"kernel_shape": (2, 3, 3, 4, 6)}, "`kernel_shape` must have exactly"),
        ({"out_backprop_shape": (2, 6, 6)}, "number of axes"),
        ({"out_backprop_shape": (3, 6, 6, 6)}, "batch sizes"),
        ({"input_shape": (2, 8, 8, 6)}, "input depth"),
        ({"out_backprop_shape": (2, 6, 6, 5)}, "output depth"),
        ({"out_backprop_shape": (2, 7, 6, 6)}, "spatial sizes"),
        ({"strides": (1, 1, 1, 2)}, "batch and channel"),
        ({"dilations": 4}, "no larger than the padded input"),
        ({"input_shape": (2, -8, 8, 4)}, "input_shape="),
    ],
)
def test_refusals(change, message):
    good = {"input_shape": (2, 8, 8, 4), "kernel_shape": (3, 3, 4, 6), "rank": 2}
    good |= {"out_backprop_shape": (2, 6, 6, 6), "data_format": "NHWC"}
    with pytest.raises(ValueError, match=message):
        ops.conv_backprop_dimensions(**good | change)
