"""Peak memory, and how time and memory grow with the work.

python -m benchmarks.scaling
"""

import time
import tracemalloc

import numpy as np
import tensorflow as tf

import bayesconv as bc
from benchmarks import networks, ops, timing


def measure(function, warm=None):
    """Seconds, and the peak megabytes that a call takes from TensorFlow, Python and NumPy.

    The process's resident size would not show this: oneDNN's allocator keeps what it once had.
    """
    (warm or function)()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    tracemalloc.start()
    start = time.perf_counter()
    function()
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    peak += tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
    return np.array([seconds, peak / 2**20])


def op_memory():
    header = ["plain, MB", "NHWBC / plain", "BNHWC / plain"]
    growth = [f"{axis} × 10: {what}" for axis in "BN" for what in ("time", "memory")]
    timing.print_header("Forward + backward", *header, *growth)
    for name, w in ops.WORKLOADS.items():

        def cost(make, *args):
            function = make(*args)
            return np.median([measure(function) for _ in range(3)], 0)

        plain = cost(ops.plain, w, True)[1]
        found = {layout: cost(ops.batched, w, True, layout) for layout in ("NHWBC", "BNHWC")}
        larger = w._replace(kernels=10 * w.kernels), w._replace(examples=10 * w.examples)
        ratios = [cost(ops.batched, each, True, "NHWBC") / found["NHWBC"] for each in larger]
        timing.print_row(name, plain, *(f[1] / plain for f in found.values()), *np.ravel(ratios))


def prediction(title, task, sizes):
    model = bc.BayesianModel(networks.bayesian(task.build, task.shape))
    timing.print_header(title, "examples", "seconds", "added peak, MB")
    for draws, examples in sizes:
        x = task.data(examples)[0]
        seconds, memory = measure(
            lambda x=x, draws=draws: model.predict_distribution(x, draws, verbose=False),
            warm=lambda x=x: model.predict_distribution(x[:1], 2),
        )
        timing.print_row(f"{draws} draws", examples, seconds, round(memory))


def main():
    print(timing.machine())
    op_memory()
    volume = networks.TASKS["unet3d"]._replace(shape=(48, 48, 48, 1))
    prediction("3-D U-Net, 48³ voxels", volume, [(16, 1), (160, 1)])
    prediction("Reference CNN", networks.TASKS["reference"], [(32, 256), (320, 256), (32, 2560)])


if __name__ == "__main__":
    main()
