"""Peak memory, and how time and memory grow with the work. Linux only.

python -m benchmarks.scaling
"""

import ctypes
import re
import time
from pathlib import Path

import numpy as np

import bayesconv as bc
from benchmarks import networks, ops, timing

LIBC = ctypes.CDLL("libc.so.6")
_MMAP_THRESHOLD = -3


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(function, warm=None):
    """Seconds, and the megabytes that a call adds to the process at its peak."""
    (warm or function)()
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _status("VmRSS"), time.perf_counter()
    function()
    return np.array([time.perf_counter() - start, _status("VmHWM") - before])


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
    # Freed blocks go straight back to the system, so that the resident size is what is in use.
    LIBC.mallopt(_MMAP_THRESHOLD, 2**16)
    print(timing.machine())
    op_memory()
    volume = networks.TASKS["unet3d"]._replace(shape=(48, 48, 48, 1))
    prediction("3-D U-Net, 48³ voxels", volume, [(16, 1), (160, 1)])
    prediction("Reference CNN", networks.TASKS["reference"], [(32, 256), (320, 256), (32, 2560)])


if __name__ == "__main__":
    main()
