"""Uses the compiled ops in a graph that is not ours, and that may yet be exported or use XLA.

The graph itself calls a portable function. A compiled *twin* under the same `api_implements` name
is only made known to the process. TensorFlow's graph optimiser swaps it in just before it runs the
graph on a CPU, so no saved or converted form of that graph ever holds it.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops import lowerings
from bayesconv.ops.compiled import calls
from bayesconv.ops.compiled.calls import OUTPUT, Spec
from bayesconv.ops.geometry import Window
from bayesconv.ops.problem import Problem

StaticShape = tuple[int | None, ...]


def _convolve(spec: Spec, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    pads = tuple(zip(spec.pads[::2], spec.pads[1::2], strict=True))
    padding = spec.padding if spec.padding != "EXPLICIT" else pads if any(spec.pads) else "VALID"
    layout = {-1: "BNHWC", 0: "BNHWC", 1: "NBHWC"}.get(spec.batch_axis, "NHWBC")
    problem = Problem(x, kernel, Window(spec.strides, padding, spec.dilations), layout, spec.groups)
    return lowerings.LOWERINGS[lowerings.choose(problem)](problem)


def portable(role: int, spec: Spec, inputs: Sequence[tf.Tensor], shape: StaticShape) -> tf.Tensor:
    """A `Call` in TensorFlow's own ops, inside a graph."""
    operands = list(inputs)
    if role == OUTPUT:
        return _convolve(spec, *operands[:2])
    operands[role] = tf.ensure_shape(tf.zeros(operands[role]), shape)
    return tf.gradients(_convolve(spec, *operands[:2]), operands[role], operands[OUTPUT])[0]


# The size bounds the memory of the traces that are kept.
@functools.lru_cache(maxsize=256)
def _pair(role: int, spec: Spec, specs: tuple[tf.TensorSpec, ...], shape: StaticShape) -> list[Any]:
    """The portable function and its twin. Once a twin leaves the cache, graphs do without it."""
    # A saved graph keeps the name, which must therefore mean the same in every process.
    name = "bayesconv_" + hashlib.sha256(repr((role, spec, specs, shape)).encode()).hexdigest()[:32]

    def traced(run: calls.Call, **more: str) -> Any:
        attributes = {"api_implements": name} | more
        function = tf.function(
            lambda *inputs: tf.ensure_shape(run(role, spec, inputs, shape), shape),
            autograph=False,
            experimental_attributes=attributes,
        )
        return function.get_concrete_function(*specs)

    with tf.init_scope():
        return [traced(portable), traced(calls.call, api_preferred_device="CPU")]


def call(role: int, spec: Spec, inputs: Sequence[tf.Tensor], shape: StaticShape) -> tf.Tensor:
    """A `Call` without a bias, a ReLU or a pooling."""
    function = _pair(role, spec, tuple(tf.TensorSpec(t.shape, t.dtype) for t in inputs), shape)[0]

    is_made = is_forward_mode = False

    # TensorFlow would differentiate a function into another one, which has no twin.
    @tf.custom_gradient
    def differentiable(*given: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            nonlocal is_forward_mode
            is_forward_mode |= not is_made
            return calls.gradients(call if is_made else portable, role, spec, given, upstream)

        return function(*map(tf.stop_gradient, given)), backward

    # The gradient must find its tensors in this graph, not in one around it.
    y, is_made = differentiable(*map(tf.identity, inputs)), True
    # Only a `ForwardAccumulator` asks for the gradient so early. In a graph it then ignores the
    # answer, and would silently give zero.
    return portable(role, spec, inputs, shape) if is_forward_mode else y
