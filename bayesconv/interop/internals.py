"""Reads what Keras and TensorFlow know, and have no public way to tell."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from bayesconv.utils.types import Network


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(keras.Model(name="empty")))


def attributes(layer: Any) -> dict[str, Any]:
    """What a layer holds beside the bookkeeping of Keras and TensorFlow."""
    skipped, own = _bookkeeping(), vars(layer).items()
    return {name: v for name, v in own if name not in skipped and not name.startswith("_self_")}


def input_shapes(net: Network) -> Any:
    """The shapes of the inputs for which a subclassed model was built, or None."""
    built_for = net.get_build_config() or {}
    # After loading, Keras nests the shapes of a model's first argument once more.
    while isinstance(built_for, Mapping) and {"input_shape", "shapes_dict"} & set(built_for):
        built_for = built_for.get("input_shape") or next(iter(built_for["shapes_dict"].values()))
    return built_for or None


def op_name(operation: Any) -> str | None:
    """The name of an operation of `keras.ops`, whose classes are not public."""
    kind, is_layer = type(operation), isinstance(operation, keras.Layer)
    return kind.__name__ if kind.__module__.startswith("keras.") and not is_layer else None


def is_rematerialized(layer: Network) -> bool:
    """Whether the layer was made under a `keras.RematScope`."""
    return getattr(layer, "_remat_mode", None) is not None


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """A variable's index in the optimiser, also in the form that `update_step` is given."""
    return optimizer._get_variable_index(variable)


def shared_config(config: dict[str, Any], source: Any) -> dict[str, Any]:
    """A config whose copies in one file load as one object. Keras marks only layers so."""
    return config | {"shared_object_id": id(source)}


def has_custom_gradient(node: tf.compat.v1.NodeDef) -> bool:
    return "_gradient_op_type" in node.attr


def custom_gradient_arguments(op: tf.Operation) -> list[tf.Tensor]:
    """The arguments of a `tf.custom_gradient`, which follow its results among the op's inputs."""
    from tensorflow.python.framework.ops import get_gradient_function

    registered = get_gradient_function(op)
    inner = inspect.getclosurevars(registered).nonlocals["tape_grad_fn"]
    return list(op.inputs[inspect.getclosurevars(inner).nonlocals["flat_result_len"] :])


def run_if(condition: tf.Tensor, work: Callable[[], None]) -> None:
    """`tf.cond`, kept as one op. TensorFlow would give each variable that `work` uses its own
    switch, which takes time and memory. As one op it can only use the variables of one device."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.version
    tf.cond(condition, work, lambda: None)
    for op in graph.get_operations()[before:]:
        if op.type == "If":
            op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def flex_ops(model: bytes) -> list[str]:
    """The TensorFlow ops for which a TFLite file needs the Flex delegate."""
    from tensorflow.lite.python import schema_py_generated as schema

    root = schema.Model.GetRootAs(model)
    codes = (root.OperatorCodes(i).CustomCode() for i in range(root.OperatorCodesLength()))
    return sorted(code.decode().removeprefix("Flex") for code in codes if code)


def with_row(index: tf.Tensor, row: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`values` with `row` at `index`, by an op that only XLA and TFLite run, and can in place."""
    from tensorflow.compiler.tf2xla.python import xla

    updated = xla.dynamic_update_slice(values, row[None], tf.pad([index], [[0, row.shape.rank]]))
    updated.set_shape(values.shape)
    return updated
