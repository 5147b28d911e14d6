import numpy as np
import pytest
import tensorflow as tf

from bayesconv import ops
from tests.ops.reference import COMPILED, LAYOUTS, Case, assert_close, autodiff, grid, with_numpy

STRATEGIES = ["auto", "grouped", "loop", "matmul", *COMPILED]


def with_tf_nn(case, x, kernel, dy):
    def convolve(x, kernel):
        data_format = ["NWC", "NHWC", "NDHWC"][case.rank - 1]
        return tf.nn.convolution(x, kernel, case.strides, case.padding, data_format)

    return autodiff(convolve, *map(tf.constant, (x, kernel, dy)))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("x_batch", [(2, 3), (1, 1), (1, 3)])
@pytest.mark.parametrize(("padding", "stride"), [("SAME", 2), ("VALID", 1)])
def test_every_lowering_equals_a_loop_of_tf_nn(rank, layout, x_batch, padding, stride):
    window = ((6, 5, 4)[:rank], (3, 2, 3)[:rank], (stride,) * rank, (1,) * rank, padding)
    case = Case(*window, layout, (2, 2), x_batch, (2, 3))
    expected = case.per_kernel(with_tf_nn)
    for strategy in case.strategies():
        actual = autodiff(lambda x, k, s=strategy: case.convolve(x, k, s), *case.tensors("float32"))
        assert_close(actual, expected, 1e-5)


def test_equals_a_depthwise_convolution_summed_over_channels():
    case = Case((5, 6), (3, 3), (1, 1), (1, 1))
    x, kernel, _ = case.tensors("float32")
    per_channel = tf.nn.depthwise_conv2d(
        tf.reshape(x, [2, 5, 6, 3 * 2]),
        tf.reshape(tf.transpose(kernel, [1, 2, 0, 3, 4]), [3, 3, 3 * 2, 3]),
        [1, 1, 1, 1],
        "SAME",
    )
    expected = tf.reduce_sum(tf.reshape(per_channel, [2, 5, 6, 3, 2, 3]), -2)
    np.testing.assert_allclose(case.convolve(x, kernel), expected, atol=1e-5)


def unknown_but(tensor, known):
    return tf.TensorSpec([None] * (tensor.shape.rank - known) + list(tensor.shape[-known:]))


@pytest.mark.slow
@pytest.mark.parametrize("case", grid(16, seed=1))
def test_unknown_sizes(case):
    x, kernel, dy = case.tensors("float32")
    signature = [unknown_but(x, 1), unknown_but(kernel, case.rank + 2), unknown_but(dy, 1)]
    for strategy in STRATEGIES:

        def step(x, kernel, dy, strategy=strategy):
            return autodiff(lambda x, k: case.convolve(x, k, strategy), x, kernel, dy)

        function = tf.function(step, autograph=False).get_concrete_function(*signature)
        assert function.output_shapes[0][-1] == dy.shape[-1]
        assert_close(function(x, kernel, dy), case.per_kernel(with_numpy), 1e-5)


def test_one_trace_serves_every_size():
    signature = [tf.TensorSpec([None] * 4 + [2]), tf.TensorSpec([None, 3, 2, 2, 3])]

    @tf.function(input_signature=signature, autograph=False)
    def function(x, kernel):
        return ops.convolution_batch(x, kernel, 2, 2, "SAME")

    for size, n, a, b in [(5, 1, 1, 4), (8, 3, 2, 2), (3, 2, 3, 1)]:
        case = Case((size, 4), (3, 2), (2, 2), (1, 1), data=(n,), x_batch=(a,), kernel_batch=(b,))
        y = function(*case.tensors("float32")[:2])
        assert_close([y], case.per_kernel(with_numpy)[:1], 1e-5)
    assert function.experimental_get_tracing_count() == 1
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.ones([1, 4, 4, 2, 2]), tf.ones([4, 3, 2, 2, 3]))


def test_static_shape_is_as_known_as_the_inputs_allow():
    function = tf.function(lambda x, k: ops.convolution_batch(x, k, 2, 2, "SAME"), autograph=False)
    specs = tf.TensorSpec([None, 9, None, None, 2]), tf.TensorSpec([5, 3, 3, 2, 7])
    assert function.get_concrete_function(*specs).output_shapes.as_list() == [None, 5, None, 5, 7]


@pytest.mark.parametrize("case", grid(8, seed=2))
def test_jit_compile(case):
    def step(x, kernel, dy):
        return autodiff(case.convolve, x, kernel, dy)

    function = tf.function(step, jit_compile=True, autograph=False)
    assert_close(function(*case.tensors("float32")), case.per_kernel(with_numpy), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 4e-2), ("float16", 5e-3)])
@pytest.mark.parametrize("case", grid(12, seed=3))
def test_half_precision(case, dtype, tolerance):
    for strategy in case.strategies(dtype):
        actual = autodiff(lambda x, k, s=strategy: case.convolve(x, k, s), *case.tensors(dtype))
        assert actual[0].dtype == dtype
        assert_close(actual, case.per_kernel(with_numpy), tolerance)


def test_arrays_variables_and_lists():
    case = Case((5,), (2,), (1,), (1,))
    x, expected = case.lay(case.x), case.per_kernel(with_numpy)[:1]
    for pair, dtype in [
        ((x, case.kernel), "float64"),
        ((x.tolist(), case.kernel.tolist()), "float32"),
        ((x, tf.Variable(case.kernel, dtype="float32")), "float32"),
        ((tf.Variable(x), case.kernel.tolist()), "float64"),
    ]:
        y = case.convolve(*pair)
        assert y.dtype == dtype
        assert_close([y], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("groups", "dilation"), [(1, 1), (2, 2)])
def test_empty_data_gives_an_empty_result(rank, strategy, groups, dilation):
    case = Case((4,) * rank, (2,) * rank, (1,) * rank, (dilation,) * rank, data=(0,), groups=groups)
    x, kernel, dy = case.tensors("float32")

    def step(x):
        return autodiff(lambda x, k: case.convolve(x, k, strategy), x, kernel, dy)

    signature = [tf.TensorSpec([None, *x.shape[1:]])]
    for function in (step, tf.function(step, input_signature=signature, autograph=False)):
        y, _, dk = function(x)
        assert y.shape == (0, *[4] * rank, 3, 3 * groups)
        np.testing.assert_array_equal(dk, np.zeros_like(case.kernel))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("jit", [False, True])
def test_a_thousand_kernels_do_not_unroll(strategy, jit):
    case = Case((4,), (2,), (1,), (1,), x_batch=(1000,), kernel_batch=(1000,))

    def step(x, kernel, dy):
        return autodiff(lambda x, k: case.convolve(x, k, strategy), x, kernel, dy)

    tensors = case.tensors("float32")
    function = tf.function(step, jit_compile=jit, autograph=False).get_concrete_function(*tensors)
    assert len(function.graph.get_operations()) < 1000
    assert_close(function(*tensors), case.per_kernel(with_numpy), 1e-5)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "wide"])
def test_shared_input_is_never_copied_per_kernel(strategy):
    x, kernel = tf.ones([4, 16, 16, 1, 8]), tf.ones([20, 1, 1, 8, 1])
    function = tf.function(
        lambda x, k: ops.convolution_batch(x, k, 2, strategy=strategy), autograph=False
    )
    operations = function.get_concrete_function(x, kernel).graph.get_operations()
    sizes = [t.shape.num_elements() for op in operations for t in op.outputs]
    assert max(sizes) < 20 * x.shape.num_elements() / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 4}, "rank=4"),
        ({"rank": True}, "rank=True"),
        ({"strides": 0}, "strides=0"),
        ({"strides": 1.5}, "strides=1.5"),
        ({"strides": (1, 1, 1)}, r"strides=\(1, 1, 1\)"),
        ({"strides": (2, 1, 1, 1)}, "`strides` must be 1 in the batch and channel"),
        ({"dilations": -1}, "dilations=-1"),
        ({"padding": "full"}, "padding='full'"),
        ({"padding": "causal"}, "padding='causal'"),
        ({"padding": [(1, -1), (0, 0)]}, r"padding=\[\(1, -1\)"),
        ({"data_format": "NCHW"}, "data_format='NCHW'"),
        ({"strategy": "fast"}, "strategy='fast'"),
        ({"strategy": "wide"}, "strategy='wide'"),
        ({"x": np.ones((2, 5, 5, 3, 5))}, r"input depth.*x.shape=\(2, 5, 5, 3, 5\)"),
        ({"x": np.ones((2, 5, 5, 3, 8))}, "output depth.*4 groups"),
        ({"x": np.ones((2, 5, 5, 4, 2))}, r"batch sizes of `x`, \(4,\)"),
        ({"x": np.ones((5, 5, 3, 2))}, r"`x` must have 5 axes"),
        ({"x": np.ones((2, 2, 5, 3, 2))}, "no larger than the padded input"),
        ({"kernel": np.ones((3, 2, 6))}, r"kernel.shape=\(3, 2, 6\)"),
        ({"x": tf.ones((2, 5, 5, 3, 2), "int32")}, "x.dtype=int32"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": np.ones((2, 5, 5, 3, 2)), "kernel": np.ones((3, 3, 3, 2, 6)), "rank": 2}
    with pytest.raises(ValueError, match=message):
        ops.convolution_batch(**good | change)
