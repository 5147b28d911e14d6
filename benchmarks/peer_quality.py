"""The peers' quality under the protocol of `benchmarks.quality`, each with its own defaults.

python -m benchmarks.peer_quality [--seeds 1]
"""

import argparse
import multiprocessing

import numpy as np

from benchmarks import contenders, timing

ROWS = [
    (contenders.PLAIN, ""),
    ("tfp.layers", "reparameterization"),
    ("tfp.layers", "flipout"),
    ("keras-proba", "reparameterization"),
    ("bayesian-torch", "reparameterization"),
]


def main():
    # Imported here, to keep TensorFlow out of the process that runs PyTorch.
    from bayesconv import Prediction
    from benchmarks import fashion

    def prediction(logits):
        return Prediction.from_outputs(logits, "categorical")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds, data = parser.parse_args().seeds, fashion.test_split()
    timing.print_header("", *fashion.SCORES)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in ROWS:
            found = []
            for seed in range(seeds):
                work = (*row, seed, data.x, data.y, [data.x_eval, data.unfamiliar])
                logits = pool.apply(contenders.fitted_logits, work)
                found.append(fashion.scores(*map(prediction, logits), data.y_eval))
            timing.print_row(" ".join(row), *fashion.cells(np.mean(found, 0)))


if __name__ == "__main__":
    main()
