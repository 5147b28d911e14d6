"""The steps around a convolution that the compiled kernel runs as ops of their own.

All take their channels last, and only what `serve` accepts.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from bayesconv.ops import support
from bayesconv.ops.compiled import graphs, library, windows
from bayesconv.ops.compiled.normalization import normalized
from bayesconv.ops.compiled.windows import max_pool, repeated
from bayesconv.ops.ending import LARGEST_WINDOW

__all__ = ["max_pool", "normalized", "repeated", "serve"]


def serve(x: tf.Tensor, window: Sequence[int] | None = None) -> bool:
    """Whether the kernel can run here and now on `x`; with a `window`, to pool or to repeat it."""
    is_wide = (x.shape[-1] or 0) >= windows.LEAST_CHANNELS
    fits = window is None or (is_wide and math.prod(window) <= LARGEST_WINDOW)
    is_usable = graphs.is_private() and library.kernel_status().in_use
    return fits and is_usable and x.dtype == tf.float32 and support.device_of(x) == "CPU"
