"""Example data, as images in [0, 1] and labels; and `stack`, for scans of your own."""

import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from bayesconv.ops import prepare_tuple_argument
from bayesconv.utils import checks
from bayesconv.utils.types import Ints

__all__ = ["digits", "fashion_mnist", "stack"]

Split = tuple[np.ndarray, np.ndarray]

# Where Debian's `dataset-fashion-mnist` package puts its files.
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def digits(seed: int = 0) -> tuple[Split, Split]:
    """Loads scikit-learn's 8 × 8 handwritten digits (Alpaydin and Kaynak, CC BY 4.0).

    Args:
        seed: Fixes which stratified quarter is set aside for testing.

    Returns:
        `(x, y), (x_test, y_test)`: images `[n, 8, 8, 1]` in [0, 1], and labels `[n]`.

    Examples:
        >>> import bayesconv as bc
        >>> (x, y), (x_test, y_test) = bc.datasets.digits()
        >>> x.shape, y_test.shape
        ((1347, 8, 8, 1), (450,))
    """
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x = (x.reshape(-1, 8, 8, 1) / 16).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=seed)
    return (x_train, y_train), (x_test, y_test)


def fashion_mnist() -> tuple[Split, Split]:
    """Loads Fashion-MNIST (Zalando SE, MIT licence).

    It reads Debian's `dataset-fashion-mnist` package. Without that, Keras downloads the files.

    Returns:
        `(x, y), (x_test, y_test)`: images `[n, 28, 28, 1]` in [0, 1], and labels `[n]`.

    Examples:
        >>> import bayesconv as bc
        >>> (x, y), (x_test, y_test) = bc.datasets.fashion_mnist()
        >>> x.shape, y_test.shape
        ((60000, 28, 28, 1), (10000,))
    """

    def read(name: str, header: int) -> np.ndarray:
        packed = (DEBIAN_FASHION_MNIST / f"{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), "uint8", offset=header)

    if DEBIAN_FASHION_MNIST.is_dir():
        # An IDX header has four bytes for its magic number, and four for each axis.
        parts = [
            (read(f"{p}-images-idx3", 16), read(f"{p}-labels-idx1", 8)) for p in ("train", "t10k")
        ]
    else:
        parts = keras.datasets.fashion_mnist.load_data()
    train, test = (
        (x.reshape(-1, 28, 28, 1) / np.float32(255), y.astype("int64")) for x, y in parts
    )
    return train, test


def stack(
    scans: Iterable[ArrayLike], *, standardize: bool = False, size: Ints | None = None
) -> Split:
    """Pads signals, images or volumes of unequal sizes with zeros at their far ends.

    Args:
        scans: Arrays of one rank, each with its channels last. Add an axis for a single channel.
        standardize: First give each channel of each scan mean 0 and deviation 1. That suits scans
            whose intensities have no fixed unit, as in MRI. Leave it off for labels.
        size: The spatial size to pad to; by default the largest. A network that answers for a whole
            scan also sees the padding, so give new scans the size that it was trained on.

    Returns:
        A pair: the array `[n, ..., channels]`, and `[n, ...]`, which is true inside each scan. Give
        the second to scores as their `mask`. Do not give it to training as a `sample_weight`, which
        would leave the network free to answer anything in the padding.

    Raises:
        ValueError: If the scans differ in rank or channels, exceed `size`, or are not finite.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x, inside = bc.datasets.stack([np.ones((2, 1)), np.ones((3, 1))])
        >>> x[..., 0].tolist(), inside.sum(1).tolist()
        ([[1.0, 1.0, 0.0], [1.0, 1.0, 1.0]], [2, 3])
    """
    each = [np.asarray(scan) for scan in scans]
    if len({(a.ndim, a.shape[-1:]) for a in each}) != 1 or each[0].ndim < 2:
        rule = "have one rank and one number of channels, last; `scan[..., None]` adds that axis"
        raise checks.refuse("scans", rule, list({a.shape: 0 for a in each})[:3])
    shape = np.max([a.shape for a in each], 0)
    if size is not None:
        wanted = prepare_tuple_argument(size, len(shape) - 1, "size")
        if (shape[:-1] > wanted).any():
            rule = f"hold the largest scan, {tuple(shape[:-1].tolist())}; crop any that is larger"
            raise checks.refuse("size", rule, size)
        shape[:-1] = wanted
    dtype = "float32" if standardize else np.result_type(*{a.dtype for a in each})
    x, inside = np.zeros((len(each), *shape), dtype), np.zeros((len(each), *shape[:-1]), bool)
    for index, scan in enumerate(each):
        if standardize:
            if not np.isfinite(scan).all():
                raise checks.refuse("scans", "be finite", f"a NaN or an infinity in scan {index}")
            axes = tuple(range(scan.ndim - 1))
            varies = scan.max(axes) > scan.min(axes)
            scan = (scan - scan.mean(axes, float)) / np.where(varies, scan.std(axes, float), np.inf)
        where: Any = (index, *map(slice, scan.shape[:-1]))
        x[where], inside[where] = scan, True
    return x, inside
