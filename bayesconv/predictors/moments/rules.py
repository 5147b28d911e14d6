"""How each operation without random weights changes a mean and a variance.

Entries are taken as independent. Where they are not, `corrections` makes up for it on average.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine.shortcuts import safety
from bayesconv.interop.internals import op_name
from bayesconv.interop.patching import has_own_call
from bayesconv.layers.cropping import CropToMatch
from bayesconv.predictors.moments import gaussian
from bayesconv.utils import checks
from bayesconv.utils.types import Tensors
from bayesconv.weights.spec import Moments


class OpCall(NamedTuple):
    """One use of a layer, of an operation of `keras.ops`, or of an activation.

    Attributes:
        arguments: The positional and keyword ones, with a `Slot` for each tensor.
    """

    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def fill(self, tensors: list[Any]) -> Any:
        given = iter(tensors)
        return keras.tree.map_structure(lambda a: next(given) if a is Slot else a, self.arguments)

    def __call__(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """The result on these tensors, in their own precision."""
        args, kwargs = self.fill(tensors)
        return getattr(self.operation, "call", self.operation)(*args, **kwargs)


class Slot:
    """Marks the place of a tensor among the arguments of an `OpCall`."""


Rule = Callable[[OpCall, list[Moments]], Moments]
UserRule = Callable[[Any, Tensors, Tensors], tuple[tf.Tensor, tf.Tensor]]


def _means(inputs: list[Moments]) -> list[tf.Tensor]:
    return [each.mean for each in inputs]


def _variances(inputs: list[Moments]) -> list[tf.Tensor]:
    return [tf.zeros_like(mean) if variance is None else variance for mean, variance in inputs]


def _rearranged(call: OpCall, inputs: list[Moments]) -> Moments:
    return Moments(call(_means(inputs)), call(_variances(inputs)))


def _interpolated(call: OpCall, inputs: list[Moments]) -> Moments:
    """Neighbours share their kernels' noise, so a blend of them has about their own variance."""
    mean, variance = _rearranged(call, inputs)
    is_copy = getattr(call.operation, "interpolation", "nearest") == "nearest"
    return Moments(mean, variance if is_copy else tf.nn.relu(variance))


def _averaged(call: OpCall, inputs: list[Moments]) -> Moments:
    mean, variance = _rearranged(call, inputs)
    if hasattr(call.operation, "pool_size"):
        return Moments(mean, variance / math.prod(call.operation.pool_size))
    share = tf.size(mean) / tf.maximum(tf.size(inputs[0].mean), 1)
    return Moments(mean, variance * tf.cast(share, mean.dtype))


def _largest(call: OpCall, inputs: list[Moments]) -> Moments:
    """Neighbours share their kernels' noise, so the largest tends to stay the largest.

    What else the maximum gains is left to the corrections.
    """
    return _rearranged(call, inputs)


def _operands(call: OpCall, inputs: list[Moments]) -> list[Moments]:
    """The operands of an arithmetic operation, constants included."""
    args, _ = call.fill(inputs)
    flat = args[0] if isinstance(call.operation, keras.Layer) else args
    dtype = next(each.mean.dtype for each in inputs if each.variance is not None)
    return [a if isinstance(a, Moments) else Moments(tf.cast(a, dtype)) for a in flat]


def _summed(call: OpCall, inputs: list[Moments]) -> Moments:
    mean = call(_means(inputs))
    first, *rest = (variance for _, variance in inputs if variance is not None)
    total = sum(rest, first)
    if type(call.operation) is keras.layers.Average:
        total /= len(inputs) ** 2
    return Moments(mean, total if total.shape[1:] == mean.shape[1:] else total + 0 * mean)


def _multiplied(call: OpCall, inputs: list[Moments]) -> Moments:
    return functools.reduce(gaussian.product, _operands(call, inputs))


def _divided(call: OpCall, inputs: list[Moments]) -> Moments:
    above, below = _operands(call, inputs)
    if below.variance is not None:
        raise missing(f"a division by a random value in '{call.operation.name}'")
    return gaussian.product(above, Moments(1 / below.mean))


def _scaled(call: OpCall, inputs: list[Moments]) -> Moments:
    """The moments after an operation that multiplies each entry by a constant, and adds another."""
    ((mean, variance),) = inputs
    # Far apart, so that the added constant takes no digits from the difference.
    far = tf.fill([1, *tf.unstack(tf.shape(mean))[1:]], tf.constant(2.0**20, mean.dtype))
    slope = (call([far]) - call([-far])) / 2.0**21
    return Moments(call([mean]), variance * tf.square(tf.cast(slope, mean.dtype)))


def _by_quadrature(call: OpCall, inputs: list[Moments]) -> Moments:
    return gaussian.by_quadrature(lambda x: call([x]), inputs[0])


def _rectified(call: OpCall, inputs: list[Moments]) -> Moments:
    operation, (x,) = call.operation, inputs
    cap, threshold = getattr(operation, "max_value", None), getattr(operation, "threshold", 0)
    if cap is not None or threshold:
        return _by_quadrature(call, inputs)
    if isinstance(operation, keras.layers.PReLU):
        return gaussian.rectified(x, tf.cast(operation.alpha, x.mean.dtype))
    default = 0.2 if operation is keras.activations.leaky_relu else 0.0  # Keras's own.
    return gaussian.rectified(x, float(getattr(operation, "negative_slope", default)))


def _table(rule: Rule, layers: str = "", ops: str = "", activations: str = "") -> dict[Any, Rule]:
    functions = [getattr(keras.activations, name) for name in activations.split()]
    return dict.fromkeys([*safety.ordinary(layers), *ops.split(), *functions], rule)


_RISING = "sigmoid tanh softplus softsign elu selu relu6 hard_sigmoid exponential"
# By a layer's exact class, the name of an operation of `keras.ops`, or an activation.
_RULES: dict[Any, Rule] = {
    **_table(
        _rearranged,
        "Flatten Reshape Permute RepeatVector ZeroPadding{}D Cropping{}D Concatenate",
        "Reshape Transpose ExpandDims Squeeze GetItem Concatenate Stack Repeat Tile Flip Sum",
    ),
    CropToMatch: _rearranged,
    **_table(_interpolated, "UpSampling{}D Resizing"),
    **_table(_averaged, "AveragePooling{}D GlobalAveragePooling{}D", "Mean"),
    **_table(_largest, "MaxPooling{}D GlobalMaxPooling{}D", "Max"),
    **_table(_summed, "Add Subtract Average", "Add Subtract Negative"),
    **_table(_multiplied, "Multiply", "Multiply"),
    **_table(_divided, ops="Divide TrueDivide"),
    **_table(_scaled, "Rescaling Normalization"),
    **_table(_rectified, "ReLU LeakyReLU PReLU", "Relu LeakyRelu", "relu leaky_relu"),
    **_table(
        _by_quadrature,
        "ELU",
        "Tanh Sigmoid Relu6 Elu Selu Gelu Silu Softplus HardSigmoid HardSilu Square Abs Absolute",
        f"{_RISING} gelu silu hard_silu mish",
    ),
}
# At inference these hand on their input.
_IDLE = safety.ordinary(
    "Identity Dropout SpatialDropout{}D GaussianNoise GaussianDropout ActivityRegularization"
)


def _kind(operation: Any) -> Any:
    is_function = not isinstance(operation, keras.Operation)
    return operation if is_function else op_name(operation) or type(operation)


def is_idle(operation: Any) -> bool:
    return _kind(operation) in _IDLE or operation is keras.activations.linear


def is_pooling(operation: Any) -> bool:
    return _RULES.get(_kind(operation)) in (_averaged, _largest)


def is_max_pooling(operation: Any) -> bool:
    return _RULES.get(_kind(operation)) is _largest and isinstance(operation, keras.Layer)


def never_falls(operation: Any) -> bool:
    """Whether it is an activation that may as well come after a maximum as before it."""
    if _RULES.get(kind := _kind(operation)) is _rectified and kind is not keras.layers.PReLU:
        return getattr(operation, "negative_slope", 0) >= 0
    return any(operation is getattr(keras.activations, name) for name in _RISING.split())


def missing(what: str) -> ValueError:
    return ValueError(
        "`model` must have a rule for the moments of each operation that a random weight reaches: "
        "give one to `bayesconv.inference.register_moments`, or use `model.draw()`. "
        f"Received: {what}, which has none"
    )


def rule_for(operation: Any) -> Rule:
    if (kind := _kind(operation)) not in _RULES or has_own_call(operation):
        name = getattr(operation, "name", None)
        label = getattr(kind, "__name__", str(kind))
        raise missing(f"the {label} '{name}'" if name else f"the activation '{label}'")
    return _RULES[kind]


def register_moments(kind: type | Callable[..., Any], rule: UserRule) -> None:
    """Tells `moments` how a kind of layer, or an activation, changes a mean and a variance.

    Args:
        kind: The layer's exact class, or the function. It must hold no random weight.
        rule: `rule(layer, mean, variance)` returns the mean and the variance of each entry of the
            output. Its arguments are tensors, or lists of them for a layer with several inputs.

    Raises:
        ValueError: If either argument is not a class or a function.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> class Halve(keras.layers.Layer):
        ...     def call(self, x):
        ...         return x / 2
        >>> bc.inference.register_moments(Halve, lambda _, mean, variance: (mean / 2, variance / 4))
    """
    for name, value in {"kind": kind, "rule": rule}.items():
        if not callable(value) or isinstance(value, keras.Layer):
            raise checks.refuse(name, "be a class or a function", value)

    def adapted(call: OpCall, inputs: list[Moments]) -> Moments:
        given = (
            each[0] if len(each) == 1 else each for each in (_means(inputs), _variances(inputs))
        )
        return Moments(*rule(call.operation, *given))

    _RULES[kind] = adapted
