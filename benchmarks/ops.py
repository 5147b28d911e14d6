"""Times `convolution_batch` against one plain convolution of equal work.

python -m benchmarks.ops [--all-layouts] [--shared]
"""

import argparse
import statistics
from typing import NamedTuple

import tensorflow as tf

from bayesconv import ops
from bayesconv.ops.geometry import LAYOUTS, Parts
from benchmarks import timing


class Workload(NamedTuple):
    kernels: int
    examples: int
    spatial: tuple
    depth_in: int
    depth_out: int
    filter_size: int

    @property
    def rank(self):
        return len(self.spatial)

    @property
    def kernel_shape(self):
        return [*[self.filter_size] * self.rank, self.depth_in, self.depth_out]


WORKLOADS = {
    "lenet1": Workload(16, 32, (28, 28), 1, 6, 5),
    "lenet2": Workload(16, 32, (14, 14), 6, 16, 5),
    "res16": Workload(8, 32, (32, 32), 16, 16, 3),
    "res64": Workload(8, 32, (8, 8), 64, 64, 3),
    "per-example": Workload(128, 1, (16, 16), 16, 16, 3),
    "sequence": Workload(16, 32, (256,), 32, 32, 5),
    "volume": Workload(4, 2, (24, 24, 24), 8, 16, 3),
}


def compiled(convolve, x, kernel, backward):
    """A call that runs `convolve`, and with `backward` also both its gradients, as a graph."""

    def both(x, kernel, upstream):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = convolve(x, kernel)
        return y, tape.gradient(y, [x, kernel], upstream)

    arguments = [x, kernel]
    if backward:
        shape = tf.function(convolve).get_concrete_function(x, kernel).output_shapes
        arguments.append(tf.random.normal(shape))
    function = tf.function(both if backward else convolve).get_concrete_function(*arguments)
    return lambda: function(*arguments)


def plain(w, backward):
    x = tf.random.normal([w.kernels * w.examples, *w.spatial, w.depth_in])
    kernel = tf.random.normal(w.kernel_shape)
    return compiled(lambda x, k: tf.nn.convolution(x, k, padding="SAME"), x, kernel, backward)


def batched(w, backward, layout, strategy="auto", shared=False):
    parts = Parts([w.examples], [1 if shared else w.kernels], w.spatial, w.depth_in)
    x, kernel = tf.random.normal(parts.join(layout)), tf.random.normal([w.kernels, *w.kernel_shape])

    def convolve(x, kernel):
        return ops.convolution_batch(x, kernel, w.rank, 1, "SAME", layout, strategy=strategy)

    return compiled(convolve, x, kernel, backward)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-layouts", action="store_true", help="not only the best layout")
    parser.add_argument("--shared", action="store_true", help="all kernels see the same input")
    options = parser.parse_args()
    forced = ["wide" if options.shared else "grouped", "loop", "matmul"]
    print(timing.machine())
    for backward in (False, True):
        title = "Forward + backward" if backward else "Forward"
        timing.print_header(title, "plain, ms", "layout", "auto", *forced, "auto / best forced")
        ratios = []
        for name, w in WORKLOADS.items():
            calls = {
                (layout, strategy): batched(w, backward, layout, strategy, options.shared)
                for layout in LAYOUTS
                for strategy in ["auto", *forced]
            }
            times = timing.interleaved({"plain": plain(w, backward), **calls}, 6, 0.03)
            best = min(LAYOUTS, key=lambda layout: times[layout, "auto"])
            ratios.append(times[best, "auto"] / times["plain"])
            for layout in LAYOUTS if options.all_layouts else [best]:
                row = [times[layout, s] / times["plain"] for s in ["auto", *forced]]
                timing.print_row(name, times["plain"] * 1e3, layout, *row, row[0] / min(row[1:]))
        print(f"\nGeometric mean of auto / plain: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
