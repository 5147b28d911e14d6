"""How work is run on a device: what is folded, in which chunks, under XLA, or in the C++ kernel."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from bayesconv.ops import native, support
from bayesconv.ops.compiled import graphs, library
from bayesconv.ops.compiled import normal as compiled_normal
from bayesconv.utils.context import setting

T = TypeVar("T")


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
        resident_bytes: Training inputs up to this size are kept on the device as one tensor.
        compiles: Whether whole steps and predictions go through XLA.
        groups_draws: Whether folded draws stand beside the channels, as a convolution's groups.
        least_work: A network of fewer multiply-adds for an example is trained on the CPU. On a GPU
            it would only wait for its kernels to start.
        gradient_bytes: The largest activation of a pass that is differentiated.
        cache_bytes: An activation that stays in the cache, for work that reads it many times.
        output_bytes: The outputs of all the draws that are held at once, before they are summed.
    """

    device: str
    batch_bytes: int
    fold_bytes: float
    training_fold_bytes: int
    resident_bytes: int = 2**28
    compiles: bool = False
    groups_draws: bool = False
    least_work: float = 0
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
            kernel: Whether the graph may hold the C++ kernel, and so is never exported. None
                hands on what holds in the graph that is being traced now.
            xla: Compile it, if this TensorFlow can. It then holds no kernel.
        """
        if not xla and kernel is not False:
            function = (graphs.privately if kernel else graphs.handing_on)(function)
        compiles = xla and tf.test.is_built_with_xla()
        return tf.function(function, autograph=False, jit_compile=compiles, **options)

    def compiled(self, make: Callable[[bool], Callable[..., T]]) -> Callable[..., T]:
        """`make(xla)`, under XLA where this device gains by it and XLA has all the ops.

        Only a call can tell the latter, which is then made again. So it must have no other effect.
        """
        if not (self.compiles and tf.executing_eagerly()):
            return make(False)
        chosen = [first := make(True)]

        def call(*arguments: Any) -> T:
            try:
                return chosen[0](*arguments)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                if chosen[0] is not first:
                    raise
            # If the arguments were at fault, this fails too, and XLA stays.
            result = (plain := make(False))(*arguments)
            chosen[0] = plain
            return result

        return call

    def placing(self, work: Callable[[], float]) -> contextlib.AbstractContextManager[Any]:
        """A block that runs on the CPU if an example's `work()` is too little for this device."""
        is_small = self.least_work and work() < self.least_work
        return tf.device("CPU") if is_small else contextlib.nullcontext()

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
    "GPU": Execution(
        "GPU",
        batch_bytes=2**27,
        fold_bytes=math.inf,
        training_fold_bytes=2**28,
        resident_bytes=2**31,
        compiles=True,
        groups_draws=True,
        least_work=1e5,
        gradient_bytes=2**27,
        cache_bytes=2**25,
    ),
}


def current() -> Execution:
    """The settings for the device on which TensorFlow runs ops now."""
    return BY_DEVICE[support.present_device()]


class _FullPrecision(contextlib.ContextDecorator):
    """Turns TF32 off for the whole process, while any thread is inside the block or function.

    A GPU's TF32 rounds a product's operands to ten bits. Training bears that, but not a sampler's
    energy, a curvature, or a variance that is the difference of two large numbers.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = has_tf32()
                tf.config.experimental.enable_tensor_float_32_execution(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                tf.config.experimental.enable_tensor_float_32_execution(self._was_on)


full_precision = _FullPrecision()
has_tf32 = tf.config.experimental.tensor_float_32_execution_enabled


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
