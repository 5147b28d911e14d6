"""The three ops, which are one another's gradients.

The sum of `gradient * convolution(x, kernel)` is linear in each of its three operands, and each op
is its derivative by one of them. An op's *role* is the index of that operand.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from bayesconv.ops.axes import shape_of, static
from bayesconv.ops.compiled import library, windows
from bayesconv.ops.compiled.library import nothing
from bayesconv.ops.compiled.pooled import Pooling

INPUT, KERNEL, OUTPUT = range(3)
_FACTOR = 3  # The index of the factor among the forward op's inputs.
_NAMES = ("BayesconvInputGradient", "BayesconvFilterGradient", "BayesconvForward")


class Spec(NamedTuple):
    """The attributes of an op."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str
    pads: tuple[int, ...]
    batch_axis: int
    groups: int
    relu: bool
    pool: tuple[int, ...]
    threads: int
    lanes: int
    ceiling: float = math.inf
    pads_pool: bool = False
    pools_first: bool = False
    adds_last: bool = False

    @classmethod
    def of(cls, op: tf.Operation) -> "Spec":
        values: Any = (
            tuple(v) if isinstance(v, list) else v for v in map(op.get_attr, cls._fields)
        )
        spec = cls(*values)
        return spec._replace(padding=tf.compat.as_str(spec.padding))


# Runs the op of a role on its three inputs, whose result has this static shape. In the place of its
# own operand an op takes that one's shape, or for the forward pass a bias, which may be empty.
# A factor and an addend may follow that.
Call = Callable[[int, Spec, Sequence[tf.Tensor], tuple[int | None, ...]], tf.Tensor]


def call(
    role: int, spec: Spec, inputs: Sequence[tf.Tensor], shape: tuple[int | None, ...]
) -> tf.Tensor:
    """A `Call` of the compiled op itself."""
    ops = library.loaded().ops
    name = ("bayesconv_input_gradient", "bayesconv_filter_gradient", "bayesconv_forward")[role]
    if role == OUTPUT and len(inputs) == 3:
        inputs = [*inputs, *[nothing()] * 2]
    return library.shaped(getattr(ops, name)(*inputs, **spec._asdict()), shape)


def _derivative(run: Call, role: int, spec: Spec, operands: list[tf.Tensor]) -> tf.Tensor:
    shape, axis = shape_of(operands[role]), spec.batch_axis
    is_shared = role == INPUT and axis >= 0 and operands[INPUT].shape[axis] == 1
    if is_shared:
        shape[axis] = shape_of(operands[KERNEL])[0]
    inputs = list(operands)
    inputs[role] = nothing() if role == OUTPUT else tf.stack(shape)
    derivative = run(role, spec, inputs, tuple(static(shape)))
    return tf.reduce_sum(derivative, axis, keepdims=True) if is_shared else derivative


def gradients(
    run: Call,
    role: int,
    spec: Spec,
    inputs: Sequence[tf.Tensor],
    upstream: tf.Tensor,
    skipped: Collection[int] = (),
) -> list[tf.Tensor | None]:
    """The gradients of an op without a ReLU or a pooling, by its two operands."""
    operands = list(inputs)
    operands[role] = tf.convert_to_tensor(upstream)
    wanted = (other != role and other not in skipped for other in range(3))
    return [
        _derivative(run, i, spec, operands) if is_so else None for i, is_so in enumerate(wanted)
    ]


def _in_steps(spec: Spec, inputs: list[tf.Tensor], upstream: tf.Tensor) -> list[Any]:
    """The gradients through a pooling or a last addition, by running the steps again, apart.

    The op's own outputs do not tell what was clipped or chosen. These are seldom needed.
    """
    shape = (*[None] * (inputs[0].shape.rank - 1), inputs[1].shape[-1])
    plain = spec._replace(pool=(1,) * len(spec.pool), adds_last=False)
    # A loop's gradient is a graph of its own, where a tape can miss a tensor of the forward graph.
    x, kernel, bias, factor, addend = inputs = list(map(tf.identity, inputs))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        if spec.adds_last:
            y = call(OUTPUT, plain, [x, kernel, bias, factor, nothing()], shape) + addend
        elif spec.pools_first and factor.shape != [0]:
            bare = plain._replace(relu=False, ceiling=math.inf)
            y = call(OUTPUT, bare, [x, kernel, nothing()], shape)
            y = windows.max_pool(y, spec.pool, spec.pads_pool) * factor
            y = y if bias.shape == [0] else y + bias
            y = tf.minimum(tf.nn.relu(y), spec.ceiling) if spec.relu else y
        else:
            y = windows.max_pool(call(OUTPUT, plain, inputs, shape), spec.pool, spec.pads_pool)
    return tape.gradient(y, inputs, upstream)


def _through_factor(
    spec: Spec, inputs: Sequence[tf.Tensor], upstream: tf.Tensor, skipped: Collection[int]
) -> list[Any]:
    """The gradients by the input, a lone kernel and a factor on the output channels.

    Since `factor * convolution(x, kernel) = convolution(x, kernel * factor)`, the last two follow
    from the gradient by that scaled kernel.
    """
    x, kernel, bias, factor, _ = inputs
    skipped = set(skipped) - (set() if _FACTOR in skipped else {KERNEL})
    by_x, by_scaled, _ = gradients(
        call, OUTPUT, spec, [x, kernel * factor, bias], upstream, skipped
    )
    if by_scaled is None:
        return [by_x, None, None]
    return [by_x, by_scaled * factor, tf.raw_ops.BiasAddGrad(out_backprop=by_scaled * kernel)]


def _unclipped(spec: Spec, outputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    if spec.relu:
        upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=outputs)
    if spec.ceiling < math.inf:
        upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=spec.ceiling - outputs)
    return upstream


def _registered(role: int, op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    spec, inputs, y = Spec.of(op), list(op.inputs), op.outputs[0]
    if max(spec.pool) > 1 or spec.adds_last:
        return _in_steps(spec, inputs, upstream)
    upstream = tf.convert_to_tensor(upstream)
    # `terms` sum to the bias's gradient.
    if spec.batch_axis <= 0 and (pooling := Pooling.after(y, upstream, spec.batch_axis + 2)):
        terms = _unclipped(spec, pooling.outputs, pooling.upstream)
        upstream = pooling.spread(terms, upstream)
        if spec.batch_axis == 0:
            terms = tf.reshape(terms, [shape_of(upstream)[0], -1, terms.shape[-1]])
    else:
        terms = upstream = _unclipped(spec, y, upstream)
    skipped = getattr(op, "skip_input_indices", None) or ()
    spec = spec._replace(relu=False, ceiling=math.inf)
    if role != OUTPUT:
        return gradients(call, role, spec, inputs, upstream, skipped)
    has_bias, has_factor, has_addend = (each.shape != [0] for each in inputs[2:])
    by_x, by_kernel, by_factor = (
        _through_factor(spec, inputs, upstream, skipped)
        if has_factor
        else gradients(call, role, spec, inputs[:3], upstream, skipped)
    )
    by_bias = _summed_by_channel(terms, spec.batch_axis) if has_bias else None
    return [by_x, by_kernel, by_bias, by_factor, upstream if has_addend else None]


def _summed_by_channel(values: tf.Tensor, batch_axis: int) -> tf.Tensor:
    axes = [axis for axis in range(values.shape.rank - 1) if axis != batch_axis]
    # TensorFlow sums long rows far faster than short ones, so the last axis waits.
    return tf.reduce_sum(tf.reduce_sum(values, axes[:-1], keepdims=True), axes)


for _role, _name in enumerate(_NAMES):
    tf.RegisterGradient(_name)(functools.partial(_registered, _role))
