import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from bayesconv import ops
from tests.ops import reference
from tests.ops.reference import Case, assert_close, autodiff, grid, with_numpy

CORNERS = [
    Case((7, 6), (2, 4), (1, 1), (1, 1)),  # Even filters: uneven SAME padding.
    Case((8, 9), (3, 3), (2, 2), (1, 1)),
    Case((9, 8), (2, 1), (4, 3), (1, 1)),  # Strides larger than the filter.
    Case((10, 9), (3, 2), (3, 4), (1, 1), "VALID"),  # Rows that the stride leaves unused.
    Case((6, 5, 7), (2, 3, 1), (3, 1, 2), (1, 1, 1), "VALID"),
    Case((7, 6), (2, 3), (2, 2), (1, 1), groups=3, inputs=1),  # Depthwise.
    Case((9,), (3,), (2,), (1,), "VALID", groups=2, inputs=1),
    Case((5, 4, 5), (2, 2, 2), (2, 1, 2), (2, 2, 1), groups=2),
    Case((4,), (2,), (1,), (1,), ((5, 4),)),  # Padding beyond the filter: the gradient crops.
    Case((5, 6, 1), (2, 1, 3), (3, 3, 3), (1, 1, 1)),  # TensorFlow's own Conv3D gets this wrong.
    # One channel and an output one wide, which oneDNN got wrong before TensorFlow 2.22.
    Case((8, 4), (3, 3), (1, 3), (1, 1), "VALID", inputs=1),
    Case((3, 2, 1), (3, 2, 3), (1, 1, 2), (1, 1, 1), inputs=1),
]


def explicit(case, x, kernel, dy, shape=lambda t: t.shape):
    return (
        ops.convolution_batch_backprop_input(shape(x), kernel, dy, *case.args),
        ops.convolution_batch_backprop_filter(x, shape(kernel), dy, *case.args),
    )


def check_three_derivations(case, dtype, tolerance):
    expected = case.per_kernel(with_numpy)
    if reference.raw_ops_accept(case):
        raw = case.per_kernel(reference.with_raw_ops)
        assert_close(raw, expected, 1e-12)
        expected = raw
    tensors = case.tensors(dtype)
    for strategy in case.strategies(dtype):
        actual = autodiff(lambda x, k, s=strategy: case.convolve(x, k, s), *tensors)
        assert_close(actual, expected, tolerance)
    assert_close(explicit(case, *tensors), expected[1:], tolerance)


@pytest.mark.parametrize("case", CORNERS + grid(100))
def test_three_derivations_agree(case):
    check_three_derivations(case, "float32", 1e-5)
    check_three_derivations(case, "float64", 1e-12)


@given(st.data())
def test_three_derivations_agree_on_generated_cases(data):
    case = reference.random_case(lambda low, high: data.draw(st.integers(low, high)))
    check_three_derivations(case, "float32", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", grid(10, seed=4))
def test_explicit_gradients_with_unknown_sizes(case):
    x, kernel, dy = case.tensors("float32")

    def shape(tensor):
        return [*tf.unstack(tf.shape(tensor))[:-2], tf.shape(tensor)[-2], tensor.shape[-1]]

    def step(x, dy):
        return explicit(case, x, kernel, dy, lambda t: t.shape if t is kernel else shape(t))

    specs = [tf.TensorSpec([None] * (t.shape.rank - 1) + [t.shape[-1]]) for t in (x, dy)]
    function = tf.function(step, input_signature=specs, autograph=False)
    assert_close(function(x, dy), case.per_kernel(with_numpy)[1:], 1e-5)


def test_examples_on_the_batch_axis_give_per_example_gradients():
    x, dy = tf.random.normal([5, 6, 6, 2]), tf.random.normal([5, 6, 6, 3])
    gradients = ops.convolution_batch_backprop_filter(
        x[:, None], (5, 3, 3, 2, 3), dy[:, None], 2, 1, "SAME", "BNHWC"
    )
    for i in range(5):
        expected = autodiff(
            lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"),
            x[i, None],
            tf.ones([3, 3, 2, 3]),
            dy[i, None],
        )
        np.testing.assert_allclose(gradients[i], expected[2], atol=1e-4)


def check_by_finite_differences(function, x, kernel):
    """First and second derivatives along a random direction, in reverse and forward mode."""
    direction = [tf.random.normal(t.shape, dtype="float64") for t in (x, kernel)]

    def value(x, kernel):
        return tf.reduce_sum(tf.sin(function(x, kernel)))

    def slope(x, kernel):
        _, *gradients = autodiff(value, x, kernel, None)
        return sum(tf.reduce_sum(g * v) for g, v in zip(gradients, direction, strict=True))

    def difference(f, h=1e-6):
        ends = [f(x + s * direction[0], kernel + s * direction[1]) for s in (h, -h)]
        return (ends[0] - ends[1]) / (2 * h)

    with tf.autodiff.ForwardAccumulator([x, kernel], direction) as forward:
        result = value(x, kernel)
    _, *second = autodiff(slope, x, kernel, None)
    curvature = sum(tf.reduce_sum(g * v) for g, v in zip(second, direction, strict=True))
    np.testing.assert_allclose([slope(x, kernel), forward.jvp(result)], difference(value), 1e-5)
    np.testing.assert_allclose(curvature, difference(slope), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [CORNERS[5], CORNERS[7], *grid(5, seed=5)])
def test_finite_differences_and_forward_mode(case):
    x, kernel, dy = case.tensors("float64")
    for strategy in case.strategies("float64")[1:]:
        check_by_finite_differences(lambda x, k, s=strategy: case.convolve(x, k, s), x, kernel)
    options = {"output_shape": case.spatial, "groups": case.groups}
    check_by_finite_differences(
        lambda y, k: ops.convolution_transpose_batch(y, k, *case.args, **options), dy, kernel
    )


def test_empty_data():
    case = Case((5, 4), (2, 3), (2, 1), (1, 1), data=(0,))
    dx, dk = explicit(case, *case.tensors("float32"))
    assert dx.shape == (0, 5, 4, 3, 2)
    np.testing.assert_array_equal(dk, np.zeros_like(case.kernel))


def test_a_gradient_of_the_wrong_size_is_refused():
    x, kernel, dy = CORNERS[0].tensors("float32")
    with pytest.raises(ValueError, match="`out_backprop` must have the spatial sizes"):
        ops.convolution_batch_backprop_input(x.shape, kernel, dy[:, 1:], *CORNERS[0].args)

    @tf.function(input_signature=[tf.TensorSpec([2, None, *dy.shape[2:]])], autograph=False)
    def in_graph(dy):
        return ops.convolution_batch_backprop_input(x.shape, kernel, dy, *CORNERS[0].args)

    with pytest.raises(tf.errors.InvalidArgumentError, match="spatial sizes"):
        in_graph(dy[:, 1:])
    with pytest.raises(ValueError, match="`out_backprop` must have the batch sizes"):
        ops.convolution_batch_backprop_filter(x, kernel.shape, dy[1:], *CORNERS[0].args)
