"""What our HDF5 files have in common: a kind, a format version and a network."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from bayesconv.utils import checks, config, files
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import FilePath, Network


@contextlib.contextmanager
def writing(path: FilePath, kind: str, net: Network) -> Iterator[h5py.File]:
    """A new file that holds `net`, and that replaces any old one if the block succeeds."""
    with files.replacing(path) as draft, h5py.File(draft, "w") as file:
        network = draft.with_name(f"{draft.name}.keras")
        with TRACING:
            keras.saving.save_model(net, network)
        file["network"] = np.fromfile(network, "uint8")
        file.attrs["kind"] = f"bayesconv.{kind}"
        file.attrs["format_version"] = config.FORMAT_VERSION
        yield file


def open_file(path: FilePath, kind: str) -> h5py.File:
    """The file, if `save` of the class called `kind` wrote it."""
    wrong = checks.refuse("path", f"be a whole file that `{kind}.save` wrote", str(path))
    if Path(path).stat().st_size == 0 or not h5py.is_hdf5(path):
        raise wrong
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise wrong from error
    if file.attrs.get("kind") != f"bayesconv.{kind}":
        raise wrong
    return file


def read_network(file: h5py.File, custom_objects: Any, safe_mode: bool) -> Network:
    config.check_format(file.attrs["format_version"])
    with tempfile.TemporaryDirectory() as folder:
        file["network"][()].tofile(path := Path(folder, "network.keras"))
        return keras.saving.load_model(path, custom_objects, compile=False, safe_mode=safe_mode)
