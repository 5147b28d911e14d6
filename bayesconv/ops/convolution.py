"""The convolution under a batch of kernels."""

import tensorflow as tf

from bayesconv.ops import args, lowerings, support
from bayesconv.ops.args import Padding
from bayesconv.ops.compiled import graphs
from bayesconv.ops.compiled import lowering as compiled
from bayesconv.ops.ending import Ending
from bayesconv.ops.geometry import LAYOUTS, Window
from bayesconv.ops.operands import Operands
from bayesconv.ops.problem import Problem
from bayesconv.utils import checks
from bayesconv.utils.types import Ints, TensorLike


def lower(problem: Problem, strategy: str = "auto") -> tf.Tensor:
    """Runs a checked problem. The private strategy `"portable"` is `"auto"` without the kernel."""
    if problem.known(problem.paired + problem.shared) == 0:
        return lowerings.matmul(problem)  # The only lowering that can run with no kernel at all.
    is_forced = strategy == "compiled" and support.device_of(problem.like) == "CPU"
    if is_forced and (need := compiled.lacks(problem)):
        raise ValueError(f"`strategy` 'compiled' needs {need}")
    if is_forced or (strategy == "auto" and compiled.wins(problem)):
        return compiled.run(problem)
    name = strategy if strategy in lowerings.LOWERINGS else lowerings.choose(problem)
    return lowerings.LOWERINGS[name](problem)


def _problem(
    x: TensorLike, kernel: TensorLike, window: Window, data_format: str, never_empty: bool = False
) -> Problem:
    checks.one_of(data_format, "data_format", LAYOUTS)
    x, kernel = args.prepare_tensors(x=x, kernel=kernel)
    operands = Operands(x.shape, kernel.shape, window, data_format)
    operands.output()
    if x.shape[-1] is None:
        x = tf.ensure_shape(x, [*x.shape[:-1], kernel.shape[-2]])
    return Problem(x, kernel, window, data_format, operands.groups(), never_empty=never_empty)


def fused(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, data_format: str, ending: Ending
) -> tf.Tensor | None:
    """The convolution and its ending as one compiled op, if that is the way to run it."""
    batch = kernel.shape[: -window.rank - 2]
    fits = batch.rank <= 1 and (ending.bias is None or ending.bias.shape[:-1] == batch)
    if not (fits and x.dtype == tf.float32 and graphs.is_private()):
        return None
    problem = _problem(x, kernel, window, data_format)
    if ending.pool and not compiled.can_pool(problem, ending.pool):
        return None
    return compiled.run(problem, ending) if compiled.wins(problem, is_fused=True) else None


def convolve(
    x: TensorLike,
    kernel: TensorLike,
    window: Window,
    data_format: str,
    strategy: str = "auto",
    never_empty: bool = False,
) -> tf.Tensor:
    """`convolution_batch` for a parsed window, which may have any rank under `"matmul"`."""
    return lower(_problem(x, kernel, window, data_format, never_empty), strategy)


@tf.autograph.experimental.do_not_convert
def convolution_batch(
    x: TensorLike,
    kernel: TensorLike,
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    data_format: str = "NHWBC",
    dilations: Ints = 1,
    name: str | None = None,
    *,
    strategy: str = "auto",
) -> tf.Tensor:
    """Convolves `x` with every kernel of a batch.

    Args:
        x: `N + D + B + [c]` for `"NHWBC"`, `N + B + D + [c]` for `"NBHWC"` and `B + N + D + [c]`
            for `"BNHWC"`. Its `B` broadcasts against the kernel's: 1 means that all the kernels see
            the same data. With a non-empty `B`, `N` has at least one axis.
        kernel: `B + F + [c / groups, c']`. The groups follow from the two channel counts.
        rank: The number of spatial axes: 1, 2 or 3.
        strides: One integer, or one per spatial axis.
        padding: `"VALID"`, `"SAME"`, `"CAUSAL"` (rank 1), or a `(before, after)` pair per axis.
        data_format: Where `B` stands; the three names serve at every rank.
        dilations: One integer, or one per spatial axis. May be combined with strides.
        name: A name scope for the ops.
        strategy: `"auto"`, or one of `"wide"` (shared input only), `"grouped"`, `"loop"`,
            `"matmul"` and `"compiled"` (see `kernel_status`). All agree, up to rounding.

    Returns:
        The layout of `x`, with the broadcast `B`, the output sizes `D'` and `c'` channels.

    Raises:
        ValueError: If the shapes do not fit one another, or the strategy does not serve them.

    Examples:
        >>> import tensorflow as tf
        >>> import bayesconv as bc
        >>> kernels = tf.ones([5, 3, 3, 2, 8])  # Five 3 × 3 kernels, from 2 channels to 8.
        >>> images = tf.ones([4, 16, 16, 1, 2])  # All the kernels see the same four images.
        >>> bc.ops.convolution_batch(images, kernels, rank=2).shape
        TensorShape([4, 14, 14, 5, 8])
    """
    window = Window.parse(rank, strides, padding, dilations)
    checks.one_of(strategy, "strategy", ["auto", *lowerings.LOWERINGS, "compiled"])
    with tf.name_scope(name or "convolution_batch"):
        return convolve(x, kernel, window, data_format, strategy)
