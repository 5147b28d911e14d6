"""The data of the demo, the notebooks and the benchmarks, as images in [0, 1] and labels."""

import gzip
from pathlib import Path

import keras
import numpy as np

__all__ = ["digits", "fashion_mnist"]

Split = tuple[np.ndarray, np.ndarray]

# Where Debian's `dataset-fashion-mnist` package puts its files.
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def digits(seed: int = 0) -> tuple[Split, Split]:
    """scikit-learn's 8 × 8 digits (Alpaydin and Kaynak, CC BY 4.0), with a quarter for testing."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x = (x.reshape(-1, 8, 8, 1) / 16).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=seed)
    return (x_train, y_train), (x_test, y_test)


def fashion_mnist() -> tuple[Split, Split]:
    """Fashion-MNIST (Zalando SE, MIT licence): from Debian's package, or else downloaded."""

    def read(name: str, header: int) -> np.ndarray:
        packed = (DEBIAN_FASHION_MNIST / f"{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), "uint8", offset=header)

    if DEBIAN_FASHION_MNIST.is_dir():
        parts = [
            (read(f"{p}-images-idx3", 16), read(f"{p}-labels-idx1", 8)) for p in ("train", "t10k")
        ]
    else:
        parts = keras.datasets.fashion_mnist.load_data()
    train, test = (
        (x.reshape(-1, 28, 28, 1) / np.float32(255), y.astype("int64")) for x, y in parts
    )
    return train, test
