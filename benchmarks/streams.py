"""`bayesconv.fit` on data that does not fit the memory: its peak, its pace and its budget.

python -m benchmarks.streams FOLDER --jobs jpegs generated decoding fashion budgets [--folder ...]

`FOLDER` holds `cifar10-jpeg.tar.gz`, as for `benchmarks.images`. Its images are enlarged to
224 x 224, and written to the `--folder`. Run a job alone where its peak of memory is wanted.
"""

import argparse
import functools
import tarfile
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import bayesconv as bc
from benchmarks import networks, pretrained, timing

SIZE = 224


def folder_of_jpegs(options, split, count):
    """The first images of each class of CIFAR-10, as Keras's dataset of a folder."""
    if not (folder := options.folder / f"jpegs-{split}-{count}").exists():
        with tarfile.open(options.data / "cifar10-jpeg.tar.gz") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                part, label, name = Path(member.name).parts[-3:]
                if part == split and int(Path(name).stem) < count // 10:
                    (folder / label).mkdir(parents=True, exist_ok=True)
                    image = Image.open(archive.extractfile(member))
                    image.resize((SIZE, SIZE), Image.Resampling.BICUBIC).save(folder / label / name)
    return functools.partial(
        keras.utils.image_dataset_from_directory, folder, image_size=(SIZE, SIZE), verbose=False
    )


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def jpegs(options):
    """10,000 JPEGs under a pretrained ResNet-18, whose members take only a few steps."""
    images, test = (
        folder_of_jpegs(options, "train", 10_000)(),
        folder_of_jpegs(options, "test", 500)(),
    )
    predictor, seconds = timed(
        bc.fit, pretrained.resnet18(10, SIZE, takes_pixels=True), images, steps=40, seed=0
    )
    peak, scores = timing.peak_megabytes(), predictor.evaluate(test)
    timing.print_header("Seconds", "Peak MB", "Held out", "Accuracy", "NLL")
    timing.print_row(
        round(seconds), round(peak), len(predictor.held_out), scores["accuracy"], scores["nll"]
    )


class Generated(keras.utils.PyDataset):
    """Noisy signals of 64 kB, whose level is their class. Each pass gives the same ones."""

    LENGTH, BATCH = 2**14, 64

    def __init__(self, gigabytes):
        super().__init__()
        self._batches = round(gigabytes * 1e9 / (4 * self.LENGTH * self.BATCH))
        self._noise = np.random.default_rng(0).normal(size=(self.BATCH, self.LENGTH, 1)).astype("f")

    def __len__(self):
        return self._batches

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        y = random.integers(2, size=self.BATCH)
        return self._noise + (y + random.normal(0, 0.4, self.BATCH)).astype("f")[:, None, None], y


def averaging(length):
    layers = [keras.layers.Conv1D(2, 256, 256), keras.layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((length, 1)), *layers, keras.layers.Dense(2)])


def generated(options):
    """One epoch, with the first pass and that for `held_out`."""
    timing.print_header("GB", "Seconds", "Peak MB", "Held out", "Its accuracy")
    for gigabytes in (4, 40):
        settings = {"epochs": 1, "members": 2, "augment": None, "seed": 0, "verbose": False}
        draws, seconds = timed(
            bc.fit, averaging(Generated.LENGTH), Generated(gigabytes), **settings
        )
        accuracy = bc.metrics.accuracy(draws.held_out, draws.held_out_targets)
        timing.print_row(
            gigabytes, round(seconds), round(timing.peak_megabytes()), len(draws.held_out), accuracy
        )
        del draws


def decoding(options):
    """Five epochs of a network that costs less than decoding its images."""

    def network():
        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(16, 3, 2, activation="relu")]
        layers += [keras.layers.Flatten(), keras.layers.Dense(10)]
        return keras.Sequential([keras.Input((32, 32, 3)), *layers])

    train, held = (
        folder_of_jpegs(options, *each)(image_size=(32, 32), batch_size=64).prefetch(2)
        for each in [("train", 10_000), ("test", 500)]
    )

    def by_keras():
        for _ in range(5):
            (net := network()).compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
            net.fit(train, epochs=5, shuffle=False, verbose=0)
        return net.evaluate(held, verbose=0)

    settings = {"optimizer": "adam", "epochs": 5, "members": 5, "augment": None, "verbose": False}
    ours = timed(bc.fit, network(), train, validation_data=held, standardize=False, **settings)[1]
    timing.print_header("Ours", "Five Keras fits", "Speed-up")
    timing.print_row(ours, theirs := timed(by_keras)[1], theirs / ours)


def fashion(options):
    """One epoch of the reference CNN. The sample is made so small that the dataset is streamed."""
    (x, y), (x_test, y_test) = bc.datasets.fashion_mnist()
    stream = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(10_000).batch(128)
    timing.print_header("Data", "Accuracy", "NLL", "Coverage", "Held out", "Seconds")
    for name, given in {"arrays": (x, y), "stream": (stream,)}.items():
        net = networks.KerasKit(keras).model(networks.reference_cnn, x.shape[1:])
        with mock.patch("bayesconv.inference.streaming.survey.SAMPLE_BYTES", 2**24):
            draws, seconds = timed(
                bc.fit, net, *given, epochs=1, augment=None, seed=0, verbose=False
            )
        p = draws.predict_distribution(x_test, verbose=False)
        sets = bc.calibration.ConformalSets(draws.held_out, draws.held_out_targets)(p)
        scores = bc.metrics.accuracy(p, y_test), bc.metrics.nll(p, y_test)
        timing.print_row(
            name, *scores, sets[np.arange(len(p)), y_test].mean(), len(draws.held_out), seconds
        )


def budgets(options):
    """The seconds that a call takes, reading included."""
    images = folder_of_jpegs(options, "train", 10_000)
    mapped = np.lib.format.open_memmap(
        options.folder / "mapped.npy", "w+", "uint8", (35_000, 2**14, 1)
    )
    y = np.arange(len(mapped)) % 2
    for rows in np.array_split(np.arange(len(mapped)), 100):
        mapped[rows] = (
            np.random.default_rng(rows[0]).integers(200, size=(len(rows), 2**14, 1))
            + y[rows, None, None]
        )
    calls = {
        "40 GB, generated": lambda: (averaging(2**14), Generated(40)),
        "A memory map of 573 MB": lambda: (averaging(2**14), mapped, y),
        "Small JPEGs, no network": lambda: (None, images(image_size=(32, 32))),
        "JPEGs, a ResNet-18": lambda: (pretrained.resnet18(10, SIZE, takes_pixels=True), images()),
    }
    timing.print_header("Data", "Budget", "Seconds", "Held out", "Its accuracy")
    for name, arguments in calls.items():
        predictor, seconds = timed(
            bc.fit, *arguments(), budget=options.budget, seed=0, verbose=False
        )
        accuracy = bc.metrics.accuracy(predictor.held_out, predictor.held_out_targets)
        timing.print_row(name, options.budget, seconds, len(predictor.held_out), accuracy)


def main():
    jobs = {job.__name__: job for job in (jpegs, generated, decoding, fashion, budgets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--budget", type=float, default=15)
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    for name in options.jobs:
        jobs[name](options)


if __name__ == "__main__":
    main()
