"""Whether `inference.views` does harm beside a temperature alone, where labels are few.

python -m benchmarks.views FOLDER [--sets ...]

The folder holds `<name>.npz` with the arrays `x`, `y`, `xt` and `yt`: a set of the UCR time series
archive (Dau et al. 2018) under its own split. None of the default sets played a part in the design
of `views`. A `models.convnet` learns four fifths of the training series, and the rest choose.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from sklearn.model_selection import train_test_split

import bayesconv as bc
from benchmarks import rivals, timing

SETS = [
    "BME",
    "Chinatown",
    "Coffee",
    "CricketX",
    "CricketZ",
    "DistalPhalanxOutlineAgeGroup",
    "DistalPhalanxTW",
    "GunPointAgeSpan",
    "GunPointMaleVersusFemale",
    "GunPointOldVersusYoung",
]
STEPS = 600


def run(path):
    arrays = np.load(path)
    x, x_test = (np.float32(arrays[k]).reshape(len(arrays[k]), -1, 1) for k in ("x", "xt"))
    classes, y = np.unique(arrays["y"], return_inverse=True)
    y_test = np.searchsorted(classes, arrays["yt"])
    x, x_held, y, y_held = train_test_split(x, y, test_size=0.2, random_state=0)
    keras.utils.set_random_seed(0)
    net = bc.models.convnet(x.shape[1:], len(classes))
    rate = keras.optimizers.schedules.CosineDecay(3e-3, STEPS)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=100)
    net.fit(rivals.batches(x, y, 16), steps_per_epoch=STEPS, shuffle=False, verbose=0)
    both = [bc.inference.views(net, (x_held, y_held), "categorical", most=n) for n in (1, 9)]
    plain, viewed = (-each.predict_distribution(x_test).log_prob(y_test) for each in both)
    error = np.std(viewed - plain, ddof=1) / len(plain) ** 0.5
    return len(y_held), len(both[1]), *map(float, (plain.mean(), viewed.mean(), error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    options = parser.parse_args()
    timing.print_header(
        "Set", "labels", "views", "NLL, temperature", "NLL, views", "error of the gap"
    )
    for name in options.sets:
        timing.print_row(name, *run(options.folder / f"{name}.npz"))


if __name__ == "__main__":
    main()
