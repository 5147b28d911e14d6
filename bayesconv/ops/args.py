"""Turns the many spellings of a convolution's arguments into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.utils import checks
from bayesconv.utils.types import Ints

Padding = str | Sequence[Sequence[int]]


def _python(value: Any) -> Any:
    """Constant tensors, arrays and shapes as Python values; anything else as it is."""
    if type(value) in (int, tuple, list, str):  # `tf.is_tensor` is slow to say no.
        return value
    if isinstance(value, tf.TensorShape):
        return value.as_list()
    if tf.is_tensor(value) and tf.get_static_value(value) is not None:
        value = np.asarray(tf.get_static_value(value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def prepare_tuple_argument(
    arg: Ints, n: int, arg_name: str, validate_args: bool = False, *, minimum: int = 1
) -> tuple[int, ...]:
    """Checks a size that is given once or for each axis.

    Args:
        arg: One integer, or `n` of them.
        n: The number of axes.
        arg_name: What an error calls the argument.
        validate_args: Changes nothing, since arguments are always checked. It is TFP's.
        minimum: The least value allowed.

    Returns:
        A tuple of `n` integers.

    Raises:
        ValueError: For another length, or a value that is too small or no integer.

    Examples:
        >>> import bayesconv as bc
        >>> bc.ops.prepare_tuple_argument(2, 3, "kernel_size")
        (2, 2, 2)
    """
    value = _python(arg)
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) == 1:
        values *= n
    if len(values) != n or not all(checks.is_integer(v) and v >= minimum for v in values):
        raise checks.refuse(arg_name, f"be one integer or {n}, each at least {minimum}", arg)
    return tuple(int(v) for v in values)


def spatial_steps(
    steps: Ints, rank: int, arg_name: str, channels_first: bool = False
) -> tuple[int, ...]:
    """One stride or dilation per spatial axis, also from `tf.nn`'s `rank + 2` form."""
    value = _python(steps)
    if not isinstance(value, Sequence) or len(value) != rank + 2:
        return prepare_tuple_argument(steps, rank, arg_name)
    batch, *rest = prepare_tuple_argument(steps, rank + 2, arg_name)
    channel = rest.pop(0 if channels_first else -1)
    if batch != 1 or channel != 1:
        raise checks.refuse(arg_name, "be 1 in the batch and channel axes", steps)
    return tuple(rest)


def prepare_strides(
    strides: Ints, n: int, arg_name: str = "strides", validate_args: bool = False
) -> tuple[int, ...]:
    """Checks strides, and gives them the form that `tf.nn` takes.

    Args:
        strides: One integer, one per spatial axis, or all `n`.
        n: The rank plus 2.
        arg_name: What an error calls the argument.
        validate_args: Changes nothing, since arguments are always checked. It is TFP's.

    Returns:
        `(1, *spatial, 1)`.

    Raises:
        ValueError: If the stride of the batch or of the channels is not 1.

    Examples:
        >>> import bayesconv as bc
        >>> bc.ops.prepare_strides(2, 4)
        (1, 2, 2, 1)
    """
    return (1, *spatial_steps(strides, checks.integer(n, "n", 3) - 2, arg_name), 1)


def prepare_rank(rank: int) -> int:
    """`rank`, if it is 1, 2 or 3."""
    value = _python(rank)
    if not checks.is_integer(value) or value not in (1, 2, 3):
        raise checks.refuse("rank", "be 1, 2 or 3", rank)
    return int(value)


def prepare_padding(padding: Padding, rank: int) -> str | tuple[tuple[int, int], ...]:
    """An upper-case padding name, or one `(before, after)` pair per spatial axis."""
    value = _python(padding)
    if isinstance(value, str):
        if value.upper() in ("VALID", "SAME") or (value.upper() == "CAUSAL" and rank == 1):
            return value.upper()
    elif isinstance(value, Sequence) and len(value) == rank:
        pairs = [_python(pair) for pair in value]
        if all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs) and all(
            checks.is_integer(pad) and pad >= 0 for pair in pairs for pad in pair
        ):
            return tuple((int(before), int(after)) for before, after in pairs)
    rule = f"be 'VALID', 'SAME', 'CAUSAL' (rank 1 only) or {rank} (before, after) pair(s) of sizes"
    raise checks.refuse("padding", rule, padding)


def prepare_conv_args(
    filter_shape: Ints,
    rank: int,
    strides: Ints,
    padding: Padding,
    dilations: Ints,
    is_transpose: bool = False,
    validate_args: bool = False,
) -> tuple[tuple[int, ...], int, tuple[int, ...], Padding, tuple[int, ...]]:
    """Checks a convolution's arguments, and gives each one spelling.

    Args:
        filter_shape: One integer, or one per spatial axis.
        rank: The number of spatial axes: 1, 2 or 3.
        strides: One integer, or one per spatial axis.
        padding: `"VALID"`, `"SAME"`, `"CAUSAL"` (rank 1), or a `(before, after)` pair per axis.
        dilations: One integer, or one per spatial axis.
        is_transpose: Changes nothing, since both kinds take any strides and dilations. It is TFP's.
        validate_args: Changes nothing, since arguments are always checked. It is TFP's.

    Returns:
        `(filter_shape, rank, strides, padding, dilations)`. Sizes are tuples of length `rank`, and
        a padding's name is in upper case.

    Raises:
        ValueError: If one of them is not valid.

    Examples:
        >>> import bayesconv as bc
        >>> bc.ops.prepare_conv_args(3, 2, 1, "same", 1)
        ((3, 3), 2, (1, 1), 'SAME', (1, 1))
    """
    rank = prepare_rank(rank)
    return (
        prepare_tuple_argument(filter_shape, rank, "filter_shape"),
        rank,
        spatial_steps(strides, rank, "strides"),
        prepare_padding(padding, rank),
        spatial_steps(dilations, rank, "dilations"),
    )


def prepare_tensors(**arguments: Any) -> list[tf.Tensor]:
    """The arguments as tensors of one floating dtype and known rank.

    Tensors and variables fix the dtype and must agree. Arrays and lists follow them; where there
    is no tensor, the widest floating array decides, and float32 where there is none.
    """
    tensors = {
        name: tf.convert_to_tensor(value)
        for name, value in arguments.items()
        if not isinstance(value, np.ndarray | list | tuple)
    }
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) > 1 or not all(dtype.is_floating for dtype in dtypes):
        received = ", ".join(f"{name}.dtype={t.dtype.name}" for name, t in tensors.items())
        names = " and ".join(f"`{name}`" for name in arguments)
        raise ValueError(f"{names} must share one floating dtype. Received: {received}")
    dtypes = dtypes or {
        tf.as_dtype(value.dtype) for value in arguments.values() if isinstance(value, np.ndarray)
    }
    dtype = max((d for d in dtypes if d.is_floating), key=lambda d: d.size, default=tf.float32)
    for name, value in arguments.items():
        if name not in tensors:
            tensors[name] = tf.convert_to_tensor(value, dtype)
        if tensors[name].shape.rank is None:
            raise checks.refuse(name, "have a known number of axes", value)
    return [tensors[name] for name in arguments]
