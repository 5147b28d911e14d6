import keras
import numpy as np
import pytest
import tensorflow as tf

from bayesconv import ops
from tests.ops.reference import grid


@pytest.mark.slow
@pytest.mark.parametrize("case", grid(60, seed=6))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-3)])
def test_is_the_adjoint(case, dtype, tolerance):
    x, kernel, y = case.tensors(dtype)
    back = ops.convolution_transpose_batch(
        y, kernel, *case.args, output_shape=case.spatial, groups=case.groups
    )
    left, right = np.sum(case.convolve(x, kernel) * y), np.sum(x * back)
    np.testing.assert_allclose(left, right, tolerance, tolerance)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("size", "stride", "extra"), [(3, 2, None), (2, 3, None), (3, 2, 0), (4, 2, 1)]
)
def test_default_sizes_are_those_of_keras(rank, padding, size, stride, extra):
    x, kernel = tf.random.normal([2, *[3] * rank, 2]), tf.random.normal([3, *[size] * rank, 4, 2])
    y = ops.convolution_transpose_batch(
        x[..., None, :], kernel, rank, stride, padding, output_padding=extra
    )
    for i in range(3):
        expected = keras.ops.conv_transpose(x, kernel[i], stride, padding, extra)
        np.testing.assert_allclose(y[..., i, :], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", grid(8, seed=7))
def test_in_graphs(case):
    _, kernel, y = case.tensors("float32")
    options = {"output_shape": case.spatial, "groups": case.groups}

    def transpose(y, kernel):
        return ops.convolution_transpose_batch(y, kernel, *case.args, **options)

    specs = [
        tf.TensorSpec([None] * (y.shape.rank - 1) + [y.shape[-1]]),
        tf.TensorSpec([None] * len(case.batch) + list(kernel.shape[len(case.batch) :])),
    ]
    for settings in ({"input_signature": specs}, {"jit_compile": True}):
        function = tf.function(transpose, autograph=False, **settings)
        np.testing.assert_allclose(function(y, kernel), transpose(y, kernel), atol=1e-4)


def test_whole_output_shape_and_empty_data():
    x, kernel = tf.ones([0, 4, 1, 2]), tf.ones([3, 3, 5, 2])
    y = ops.convolution_transpose_batch(x, kernel, 1, 2, "SAME", output_shape=(0, 7, 3, 5))
    assert y.shape == (0, 7, 3, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_padding": 2}, "output_padding=2"),
        ({"output_shape": (20,)}, r"output_shape=\(20,\)"),
        ({"output_shape": (2, 9, 3, 4)}, r"output_shape=\(2, 9, 3, 4\)"),
        ({"output_shape": (9,), "output_padding": 0}, "beside `output_shape`"),
        ({"groups": 3}, "groups=3"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ops.convolution_transpose_batch(
            tf.ones([2, 4, 1, 2]), tf.ones([3, 3, 5, 2]), 1, 2, **options
        )
