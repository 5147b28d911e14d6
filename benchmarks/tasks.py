"""Small, unlike learning tasks, each with training, validation and test data.

GunPoint, ArrowHead and OSULeaf are from the UCR archive (Dau et al. 2018), as `aeon` ships them.
MNIST-1D is Greydanus and Kobak's. The sunspot numbers are NOAA's, through statsmodels.

GunPoint and the strokes take no part in choosing a default.
"""

import functools
import math
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import numpy as np

from benchmarks import networks


def digits(size):
    from bayesconv import datasets

    (x, y), test = datasets.digits()
    return (x[:size], y[:size]), (x[1000:], y[1000:]), test


def mnist_1d():
    """The published split. The validation set is generated with another seed."""
    from mnist1d import data

    def generated(seed):
        settings = data.get_dataset_args()
        settings.seed = seed
        found = data.make_dataset(settings)
        return [(np.float32(found[f"x{s}"])[..., None], found[f"y{s}"]) for s in ("", "_test")]

    train, test = generated(42)
    return train, generated(1)[0], test


def ucr(name, every=1):
    """The archive has no validation sets, so its test set is dealt into two halves."""

    def read(part):
        text = (resources.files("aeon") / f"datasets/data/{name}/{name}_{part}.ts").read_text()
        rows = np.loadtxt(text.partition("@data")[2].replace(":", ",").split(), delimiter=",")
        labels = np.unique(rows[:, -1], return_inverse=True)[1]
        return np.float32(rows[:, :-1:every, None]), labels

    x, y = read("TEST")
    order = np.argsort(y, kind="stable")
    return read("TRAIN"), *((x[half], y[half]) for half in (order[::2], order[1::2]))


def sunspots(window=16):
    """Next year's number from the last 16, standardised. The parts follow one another in time."""
    from statsmodels.datasets import sunspots

    series = np.float32(sunspots.load_pandas().data["SUNACTIVITY"])
    series = (series - series[:200].mean()) / series[:200].std()
    rows = np.lib.stride_tricks.sliding_window_view(series, window + 1)
    return [(part[:, :-1, None], part[:, -1]) for part in np.split(rows, [193, 243])]


def strokes():
    """Which pixels of an enlarged digit hold ink, under heavy noise; 40 images to learn from."""
    from scipy import ndimage

    rng, parts = np.random.default_rng(0), []
    for x, _ in digits(40):
        ink = ndimage.zoom(x, (1, 2, 2, 1), order=1)
        parts.append((np.float32(ink + 0.5 * rng.normal(size=ink.shape)), 1 * (ink[..., 0] > 0.4)))
    return parts


def strided(outputs, k, x):
    for size in (5, 3, 3):
        x = k.conv(x, 32, size, stride=2, relu=True)
    return k.dense(k.flatten(x), outputs)


def pooled(outputs, k, x):
    for depth in (8, 16, 16):
        x = k.pool(k.conv(x, depth, 5, relu=True))
    return k.dense(k.dense(k.flatten(x), 32, relu=True), outputs)


def twelve(k, x):
    for index in range(12):
        x = k.conv(x, 12, 3, stride=2 if index == 1 else 1, relu=True)
    return k.dense(k.flatten(x), 10)


class Task(NamedTuple):
    build: Callable
    load: Callable | None  # None for Fashion-MNIST.
    batch_size: int
    steps: int  # Of the short run.
    likelihood: str = "categorical"
    rounds: int = 10  # The long run, in short ones.
    long_seeds: float = math.inf

    def data(self, split):
        """The fields of `fashion.Data`."""
        from benchmarks import fashion

        if self.load is None:
            return fashion.test_split() if split == "test" else fashion.validation_split()
        train, validation, test = self.load()
        return *train, *(test if split == "test" else validation), None


partial = functools.partial
TASKS = {
    "digits": Task(networks.reference_cnn, partial(digits, 300), 30, 500),
    "mnist1d": Task(partial(strided, 10), mnist_1d, 64, 2000),
    "gunpoint": Task(partial(pooled, 2), partial(ucr, "GunPoint"), 16, 600),
    "arrowhead": Task(partial(strided, 3), partial(ucr, "ArrowHead"), 16, 600),
    "osuleaf": Task(partial(pooled, 6), partial(ucr, "OSULeaf", 3), 16, 600),
    "sunspots": Task(partial(pooled, 1), sunspots, 16, 600, "gaussian"),
    "strokes": Task(networks.unet, strokes, 4, 400),
    "twelve": Task(twelve, partial(digits, 1000), 16, 500),
    "fashion": Task(networks.reference_cnn, None, 128, 5 * 469, rounds=3, long_seeds=1),
}
