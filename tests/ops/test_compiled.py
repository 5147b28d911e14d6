"""The compiled kernel: at each vector width, under bad arguments, and out of the way of exports."""

import functools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from bayesconv import ops
from bayesconv.ops.compiled import build, calls, library, twins
from bayesconv.ops.compiled.normal import draw
from tests.helpers import ROOT, normal, python
from tests.ops.reference import COMPILED, Case, assert_close, autodiff, grid, with_numpy
from tests.ops.test_gradients import CORNERS, check_three_derivations

needs_kernel = pytest.mark.skipif(not COMPILED, reason=ops.kernel_status().reason)
WIDTHS = [name for name, lanes in library.LANES.items() if lanes <= library.loaded().lanes]
# Enough channels for several panels, and enough work for several blocks and threads.
LARGE = [
    Case((40, 33), (3, 3), (1, 1), (1, 1), inputs=16, outputs=70, layout="BNHWC"),
    Case((3000,), (5,), (2,), (1,), "CAUSAL", x_batch=(1,), inputs=6, outputs=8),
    Case((13, 20, 17), (3, 2, 3), (1, 2, 1), (2, 1, 1), inputs=8, outputs=3, layout="NBHWC"),
    Case((19, 23), (3, 3), (2, 1), (1, 1), inputs=1, outputs=1, groups=45, layout="BNHWC"),
    Case((41,), (3,), (1,), (1,), inputs=32, outputs=40),
    Case((300,), (5,), (1,), (1,), "CAUSAL", layout="BNHWC", inputs=35, outputs=32),
    Case((70,), (5,), (1,), (2,), "CAUSAL", x_batch=(1,), inputs=1, outputs=1, groups=20),
    Case((5, 6, 7), (2, 3, 3), (1, 1, 3), (2, 1, 1), "VALID", inputs=1, outputs=1, groups=8),
]


def compiled(case):
    return lambda x, kernel: case.convolve(x, kernel, "compiled")


@pytest.mark.slow
@needs_kernel
@pytest.mark.parametrize("width", WIDTHS)
def test_each_vector_width(width, monkeypatch):
    monkeypatch.setenv("BAYESCONV_KERNEL", width)
    assert ops.kernel_status().instructions == width
    for case in CORNERS + grid(100) + LARGE:
        monkeypatch.setattr(case, "strategies", lambda _: ["compiled"])
        check_three_derivations(case, "float32", 1e-5)


@pytest.mark.slow
@needs_kernel
@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("case", [CORNERS[7], *grid(3, seed=5)])
def test_higher_derivatives_and_forward_mode(case, is_graph):
    def derivatives(strategy, x, kernel):
        def value(x, kernel):
            return tf.reduce_sum(tf.sin(case.convolve(x, kernel, strategy)))

        def penalty(x, kernel):
            return sum(tf.reduce_sum(g**2) for g in autodiff(value, x, kernel, None)[1:])

        with tf.autodiff.ForwardAccumulator([x, kernel], [tf.cos(x), tf.cos(kernel)]) as forward:
            result = value(x, kernel)
        return forward.jvp(result), *autodiff(penalty, x, kernel, None)

    ours = tf.function(derivatives, autograph=False) if is_graph else derivatives
    expected = derivatives("matmul", *case.tensors("float64")[:2])
    assert_close(ours("compiled", *case.tensors("float32")[:2]), expected, 1e-4)


@needs_kernel
def test_a_traced_function_is_differentiated_and_vectorised_from_outside():
    case, found = Case((5,), (2,), (2,), (1,), x_batch=(1,)), []
    x, kernel, dy = case.tensors("float32")
    for strategy in ("compiled", "matmul"):
        function = tf.function(functools.partial(case.convolve, strategy=strategy), autograph=False)
        with tf.autodiff.ForwardAccumulator([x, kernel], [tf.cos(x), kernel]) as forward:
            y = function(x, kernel)
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            z = case.convolve(x, kernel, strategy)
        mapped = tf.vectorized_map(lambda k, f=function: f(x, k), tf.stack([kernel, -kernel]))
        found.append(
            [forward.jvp(y), *autodiff(function, x, kernel, dy), tape.jacobian(z, kernel), mapped]
        )
    assert_close(*found, 1e-5)


@needs_kernel
def test_calls_from_four_threads_equal_serial_ones():
    def run(case):
        return [np.asarray(each) for each in autodiff(compiled(case), *case.tensors("float32"))]

    serial = list(map(run, LARGE))
    with ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(run, LARGE * 8), serial * 8, strict=True):
            assert_close(found, expected, 0)


@needs_kernel
def test_a_nan_stays_in_its_own_example():
    x, kernel, _ = (case := LARGE[0]).tensors("float32")
    spoiled = tf.tensor_scatter_nd_update(x, [[1, 1, 0, 0, 0]], [np.nan])
    assert np.argwhere(np.isnan(compiled(case)(spoiled, kernel)).any((2, 3, 4))).tolist() == [
        [1, 1]
    ]


@needs_kernel
@pytest.mark.parametrize("depth", [1, 16])
def test_a_nan_outlives_the_fused_relu_and_pooling(depth):
    spec = calls.Spec((1, 1), (1, 1), "SAME", (), -1, 1, True, (2, 2), 1, library.loaded().lanes)
    # One example for each place of a window.
    x = normal(4, 16, 16, depth)
    x[range(4), [3, 3, 6, 6], [3, 6, 3, 6]] = np.nan
    y = calls.call(calls.OUTPUT, spec, (x, normal(3, 3, depth, 16), []), ())
    assert np.isnan(y[:, 2, 2]).all()
    assert np.isfinite(y[:, 6:]).all()


@needs_kernel
@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("offset", [0, 3])
def test_the_rounding_error_of_winograds_transform(size, offset):
    x, kernel = normal(4, 24, 24, 64) + offset, normal(size, size, 64, 32, seed=1)
    exact = tf.nn.conv2d(np.float64(x), np.float64(kernel), 1, "SAME").numpy()
    error = ops.convolution_batch(x, kernel, 2, 1, "SAME", strategy="compiled").numpy() - exact
    assert error.std() < 1.5e-6 * exact.std()


@needs_kernel
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 72)])
def test_a_factor_and_an_addend_and_their_gradients(size, groups):
    lanes = library.loaded().lanes
    spec = calls.Spec((1, 1), (1, 1), "SAME", (), -1, groups, True, (1, 1), 2, lanes, 6.0)
    shapes = [(2, 9, 7, 72), (size, size, 72 // groups, 72), (72,), (72,), (2, 9, 7, 72)]
    inputs = [tf.constant(normal(*shape, seed=i)) for i, shape in enumerate(shapes)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        x, kernel, bias, factor, addend = inputs
        sums = ops.convolution_batch(x, kernel, 2, 1, "SAME", strategy="matmul")
        both = calls.call(2, spec, inputs, ()), tf.nn.relu6(sums * factor + bias + addend)
    assert_close(*([y, *tape.gradient(y, inputs)] for y in both), 1e-4)


GOOD = calls.Spec((1,), (1,), "EXPLICIT", (0, 0), 0, 1, False, (1,), 2, 4)
X, KERNEL, DY = tf.ones([2, 3, 5, 4]), tf.ones([2, 2, 4, 6]), tf.ones([2, 3, 4, 6])


@needs_kernel
@pytest.mark.parametrize(
    ("role", "change", "inputs", "words"),
    [
        (2, {"strides": (0,)}, None, "`strides`"),
        (2, {"strides": (1,) * 4}, None, "`strides`"),
        (2, {"dilations": (2**31,)}, None, "`dilations`"),
        (2, {"dilations": (9,)}, None, "fit the padded input"),
        (2, {"dilations": (2**30,), "padding": "SAME", "pads": ()}, None, r"under 2\^28"),
        (2, {"pads": (0, -1)}, None, "`pads`"),
        (2, {"pool": ()}, None, "`pool`"),
        (2, {"batch_axis": 3}, None, "`batch_axis`"),
        (2, {"groups": 3}, None, "agree with the groups"),
        (2, {"threads": 0}, None, "`threads`"),
        (2, {"lanes": 5}, None, "`lanes`"),
        (2, {}, (X[0], KERNEL, []), r"rank \+ 2 axes"),
        (2, {}, (X, KERNEL[:1], []), "batch size"),
        (2, {}, (X, KERNEL[:, :0], []), "no empty"),
        (2, {}, (X, KERNEL, tf.ones([6])), "`bias`"),
        (2, {}, (X, KERNEL, [], tf.ones([2, 5]), []), "`factor`"),
        (2, {}, (X, KERNEL, [], [], DY[:1]), "`addend`"),
        (2, {"pool": (2,)}, (X, KERNEL, [], [], DY[:, :, :2]), "no `pool`"),
        (0, {}, ([2, 3, -5, 4], KERNEL, DY), "between 0 and"),
        (0, {}, ([1, 3, 5, 4], KERNEL, DY), "kernel's batch size"),
        (0, {}, (5, KERNEL, DY), "must be a vector"),
        (0, {"relu": True}, ([2, 3, 5, 4], KERNEL, DY), "no `relu`"),
        (1, {}, (X, [2, 3, 4, 6], DY), "shape of the forward output"),
        (1, {}, (X, [2**31 - 1] * 4, DY), r"under 2\^56"),
    ],
)
def test_the_raw_ops_refuse_bad_arguments(role, change, inputs, words):
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        calls.call(role, GOOD._replace(**change), inputs or (X, KERNEL, []), ())


@needs_kernel
@pytest.mark.parametrize(
    ("stream", "shape", "mean", "words"),
    [
        ([1], [2, 3], None, "number of integers"),
        ([1, 0], [], None, "number of draws"),
        ([1, 0], [2, -3], None, "between 0 and"),
        ([1, 0], [2, 3], tf.ones(2), "`mean`"),
    ],
)
def test_the_raw_normal_op_refuses_bad_arguments(stream, shape, mean, words):
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        draw(tf.constant(0, tf.int64), stream, shape, mean)


@pytest.mark.skipif("BAYESCONV_SANITIZE" not in os.environ, reason="set BAYESCONV_SANITIZE")
def test_random_geometries_under_sanitizers(tmp_path):
    options = ["-Og", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    files = [f"-I{build.SOURCES}", ROOT / "tests/ops/fuzz.cc", "-o", tmp_path / "fuzz"]
    subprocess.run([*build.compiler(), *build.FLAGS, *options, *files], check=True)
    compared, refused = map(int, subprocess.check_output([tmp_path / "fuzz", "600"]).split())
    assert compared > 300
    assert refused > 100


@needs_kernel
def test_a_users_graph_runs_the_kernel_and_xla_does_not(monkeypatch):
    def marked(role, spec, inputs, shape):
        return tf.fill(shape, 7.0)

    monkeypatch.setattr(twins, "portable", marked)
    monkeypatch.setattr(twins, "_pair", functools.cache(twins._pair.__wrapped__))
    case = Case((11, 31), (3, 3), (1, 1), (1, 1), inputs=16, outputs=48)

    def step(*tensors):
        return autodiff(case.convolve, *tensors)

    tensors = case.tensors("float32")
    assert_close(tf.function(step, autograph=False)(*tensors), case.per_kernel(with_numpy), 1e-5)
    for each in tf.function(step, autograph=False, jit_compile=True)(*tensors):
        assert np.all(each == 7)


@pytest.mark.slow
@needs_kernel
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_a_graph_that_has_run_the_kernel_exports_without_it(tmp_path):
    case, module = Case((6, 5), (3, 3), (1, 1), (1, 1), layout="BNHWC"), tf.Module()
    x, kernel, _ = case.tensors("float32")
    module.run = tf.function(lambda x: compiled(case)(x, kernel), autograph=False)
    np.savez(tmp_path / "data.npz", x=x, y=(y := module.run(x)))
    tf.saved_model.save(module, tmp_path, signatures=(trace := module.run.get_concrete_function(x)))
    lite = tf.lite.TFLiteConverter.from_concrete_functions([trace], module).convert()
    assert_close(
        tf.lite.Interpreter(model_content=lite).get_signature_runner()(x=x).values(), [y], 1e-5
    )
    code = """
import sys, numpy as np, tensorflow as tf
data, loaded = np.load(sys.argv[1] + "/data.npz"), tf.saved_model.load(sys.argv[1])
print(np.abs(loaded.run(data["x"]) - data["y"]).max())
"""
    assert float(python(code, tmp_path)) < 1e-5


def test_the_status_says_why_it_is_not_in_use(monkeypatch, tmp_path):
    x, kernel = normal(2, 8, 3), normal(3, 3, 4)
    monkeypatch.setattr(library, "loaded", library.loaded.__wrapped__)
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    monkeypatch.setattr(build, "FAILURE", tmp_path / "failure.txt")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.build() == build.FAILURE
    for setting, words in [
        ("off", "is 'off'"),
        ("auto", "no-such-compiler"),
        ("", "cannot be loaded"),
    ]:
        if not setting:
            build.binary().write_text("Not a library.")
        monkeypatch.setenv("BAYESCONV_KERNEL", setting)
        assert not ops.kernel_status().in_use
        assert_close(
            [ops.convolution_batch(x, kernel, 1)], [tf.nn.conv1d(x, kernel, 1, "VALID")], 1e-5
        )
        with pytest.raises(ValueError, match=f"needs the compiled kernel.*{words}"):
            ops.convolution_batch(x, kernel, 1, strategy="compiled")
    monkeypatch.setenv("BAYESCONV_KERNEL", "fast")
    with pytest.raises(ValueError, match="`BAYESCONV_KERNEL` must be one of"):
        ops.kernel_status()
