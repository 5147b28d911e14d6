"""How work is run on a device: what is folded, in which chunks, under XLA, or in the C++ kernel."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from bayesconv.ops import native, support
from bayesconv.ops.compiled import graphs, library
from bayesconv.ops.compiled import normal as compiled_normal
from bayesconv.utils.context import setting


@dataclasses.dataclass(frozen=True)
class Execution:
    """The settings for one kind of device. All sizes are in bytes.

    Attributes:
        device: `"CPU"` or `"GPU"`.
        batch_bytes: The largest activation of a batch in prediction: enough to spread the cost of
            reading each draw's weights.
        fold_bytes: Draws share a pass in prediction if one example's activations are no larger. A
            CPU gains only where a loop's overhead would outweigh its work.
        training_fold_bytes: Members share a pass in training while its largest activation, over
            all their batches, is no larger.
        gradient_bytes: The largest activation of a pass that is differentiated.
        cache_bytes: An activation that stays in the cache, for work that reads it many times.
        output_bytes: The outputs of all the draws that are held at once, before they are summed.
    """

    device: str
    batch_bytes: int
    fold_bytes: float
    training_fold_bytes: int
    gradient_bytes: int = 2**24
    cache_bytes: int = 2**22
    output_bytes: int = 2**26

    def examples_per_block(self, draws: int, example_bytes: int) -> int:
        """For how many examples the outputs of so many draws may be held at once."""
        return max(self.output_bytes // (draws * example_bytes), 1)

    def traced(
        self,
        function: Callable[..., Any],
        *,
        kernel: bool | None = False,
        xla: bool = False,
        **options: Any,
    ) -> Any:
        """`function` as a `tf.function`, whose other `options` it takes.

        Args:
            kernel: Whether the graph may hold the C++ kernel, and so is never exported or compiled
                by XLA. None hands on what holds in the graph that is being traced now.
            xla: Compile it, if this TensorFlow can.
        """
        if kernel is None or kernel:
            function = (graphs.privately if kernel else graphs.handing_on)(function)
        compiles = xla and tf.test.is_built_with_xla()
        return tf.function(function, autograph=False, jit_compile=compiles, **options)

    def mapped(self, function: Callable[[Any], Any], elements: Any, most: int) -> Any:
        """`function` of each of the `elements`, stacked, in a loop that is traced once.

        Up to `most` run at once where that is safe, which keeps the cores busy between small ops.
        """
        first = tf.nest.map_structure(lambda a: tf.TensorSpec(a.shape[1:], a.dtype), elements)
        step = self.traced(function, kernel=None).get_concrete_function(first)
        dtypes = tf.nest.map_structure(lambda a: a.dtype, step.structured_outputs)
        at_once = 1 if native.may_keep_state(step.graph) else max(min(most, threads()), 1)
        return tf.map_fn(step, elements, parallel_iterations=at_once, fn_output_signature=dtypes)

    def graph(self, function: Callable[..., Any], xla: bool = False) -> Callable[..., Any]:
        """`function` of tensors, traced once for each of their shapes.

        TensorFlow would warn of retracing once a few objects had each traced the same code.
        """
        traced = self.traced(function, xla=xla)
        return lambda *arguments: traced.get_concrete_function(*arguments)(*arguments)


BY_DEVICE = {
    "CPU": Execution("CPU", batch_bytes=2**25, fold_bytes=2**10, training_fold_bytes=2**21),
    "GPU": Execution("GPU", batch_bytes=2**27, fold_bytes=math.inf, training_fold_bytes=2**28),
}


def current() -> Execution:
    """The settings for the device on which TensorFlow runs ops by default."""
    return BY_DEVICE[support.default_device()]


def without_kernel() -> contextlib.AbstractContextManager[None]:
    """Inside the block, not even eager code gets the C++ kernel."""
    return setting(graphs.portable, True)


# Whether the graph being traced may hold the C++ kernel; a block that says so of that graph; and
# two wrappers, for functions that others trace: one that allows it, and one that hands it on.
may_use_kernel, kernel_allowed = graphs.is_private, graphs.private
with_kernel, handing_on = graphs.privately, graphs.handing_on
# The kernel's generator of normal numbers, whether it can run, and how many threads it uses.
normal, has_normal = compiled_normal.draw, compiled_normal.is_usable
threads = library.threads
