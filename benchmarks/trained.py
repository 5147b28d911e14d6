"""Plain networks, trained as a user would train them, and kept in a folder for the next run."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras

from bayesconv import datasets
from benchmarks import methods, networks, pretrained, tasks


def fashion(examples, scored, prepare=lambda x: x):
    """Training, held-out and test data. The held-out images are the last of the training set."""
    (x, y), (x_test, y_test) = datasets.fashion_mnist()
    parts = [
        (x[:examples], y[:examples]),
        (x[-1000:], y[-1000:]),
        (x_test[:scored], y_test[:scored]),
    ]
    return [(prepare(x), y) for x, y in parts]


def digits(examples):
    (x, y), test = datasets.digits()
    return (x[:examples], y[:examples]), (x[1200:], y[1200:]), test


def stock(build):
    return lambda shape: networks.KerasKit(keras).model(build, shape)


class Case(NamedTuple):
    make: Callable
    load: Callable
    batch_size: int
    epochs: int


partial = functools.partial
CASES = {
    "digits100": Case(stock(networks.reference_cnn), partial(digits, 100), 20, 60),
    "digits1200": Case(stock(networks.reference_cnn), partial(digits, 1200), 32, 20),
    "lenet": Case(stock(methods.lenet), partial(fashion, 20_000, 2000), 128, 6),
    "unet": Case(stock(networks.unet), tasks.strokes, 4, 60),
    "resnet18": Case(
        lambda shape: pretrained.resnet18(10),
        partial(fashion, 320, 1000, pretrained.inputs),
        32,
        10,
    ),
}


def model(name, seed, train, folder):
    """The network of a case, trained on `train` unless `folder` already holds its weights."""
    case, path = CASES[name], Path(folder, f"{name}-{seed}.weights.h5")
    keras.utils.set_random_seed(seed)
    net = case.make(train[0].shape[1:])
    if path.exists():
        net.load_weights(path)
        return net
    twin = keras.Model(net.input, net.output)
    twin.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    twin.fit(*train, case.batch_size, case.epochs, verbose=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    net.save_weights(path)
    return net
