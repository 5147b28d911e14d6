"""A maximum pooling whose strides equal its window, and upsampling by repetition.

The pooling notes its *choices*, the place of each maximum. Its gradient spreads values to those
places, and the gradient of that gathers them again. With no choices, the two repeat and sum.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops.axes import Size, shape_of, static
from bayesconv.ops.compiled import library

# The fewest channels that the ops take, which fill the narrowest vector.
LEAST_CHANNELS = 4


def pooled_size(size: Size, window: int, pads: bool) -> Size:
    return size if window == 1 else (size + pads * (window - 1)) // window


def _settings(window: Sequence[int], pads: bool) -> dict[str, Any]:
    return {"pool": list(window), "pads_pool": pads, **library.resources()}


def _of(op: tf.Operation) -> dict[str, Any]:
    return _settings(op.get_attr("pool"), op.get_attr("pads_pool"))


def _spread(x: tf.Tensor, choices: tf.Tensor, shape: list[Size], settings: dict) -> tf.Tensor:
    y = library.loaded().ops.bayesconv_spread(x, choices, tf.stack(shape), **settings)
    return library.shaped(y, static(shape))


def max_pool(x: tf.Tensor, window: Sequence[int], pads: bool) -> tf.Tensor:
    """`tf.nn.max_pool`. Of several equal maxima, the first has the gradient."""
    y, _ = library.loaded().ops.bayesconv_max_pool(x, **_settings(window, pads))
    pairs = zip(x.shape[1:-1], window, strict=True)
    sizes = [size and pooled_size(size, each, pads) for size, each in pairs]
    return library.shaped(y, [x.shape[0], *sizes, x.shape[-1]])


def repeated(x: tf.Tensor, window: Sequence[int]) -> tf.Tensor:
    """Each position of `x`, so many times along each axis."""
    examples, *sizes, channels = shape_of(x)
    sizes = [size * count for size, count in zip(sizes, window, strict=True)]
    return _spread(x, library.nothing(), [examples, *sizes, channels], _settings(window, False))


@tf.RegisterGradient("BayesconvMaxPool")
def _of_max_pool(op: tf.Operation, upstream: tf.Tensor, _: Any) -> tf.Tensor:
    return _spread(upstream, tf.stop_gradient(op.outputs[1]), shape_of(op.inputs[0]), _of(op))


@tf.RegisterGradient("BayesconvGather")
def _of_gather(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    return [_spread(upstream, op.inputs[1], shape_of(op.inputs[0]), _of(op)), None]


@tf.RegisterGradient("BayesconvSpread")
def _of_spread(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    gathered = library.loaded().ops.bayesconv_gather(upstream, op.inputs[1], **_of(op))
    return [library.shaped(gathered, op.inputs[0].shape), None, None]
