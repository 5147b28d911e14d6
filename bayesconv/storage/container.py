"""What our HDF5 files have in common: a kind, a format version and checksums."""

import contextlib
import io
import json
import math
import os
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from bayesconv import likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils import checks, config, files, versions
from bayesconv.utils.cache import TRACING
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import FilePath, Network

# A chunk is read and checked whole. So many numbers fit HDF5's chunk cache of 1 MiB in any type.
_CHUNK_NUMBERS = 2**16
# Zeros pass HDF5's Fletcher-32 checksum, but are no valid deflate stream. Level 0 only frames them.
_CHECKED: dict[str, Any] = {"fletcher32": True, "compression": "gzip", "compression_opts": 0}


class _Stream(io.FileIO):
    """A file that raises the error of a failed write only once it is closed.

    HDF5 would crash the process if it met a full disk while it flushes.
    """

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        while rest and self._error is None:
            try:
                rest = rest[super().write(rest) :]
            except OSError as error:
                self._error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self._error else super().truncate(size)

    def __exit__(self, *details: Any) -> None:
        self.close()
        if self._error is not None:
            raise self._error


def _variables(likelihood: likelihoods.Likelihoods) -> dict[str, keras.Variable]:
    variables = (v for each in Outputs(None, likelihood).likelihoods for v in each.weights)
    return {f"likelihood_weights/{index}": variable for index, variable in enumerate(variables)}


class Writer:
    """Adds entries to a new file."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> h5py.Dataset:
        """An entry to be filled, whose chunks run along its last axes."""
        chunks: list[int] = []
        room = _CHUNK_NUMBERS
        for size in reversed(shape):
            # Chunks are equal, since the last is stored whole however little of it is used.
            chunks.insert(0, math.ceil(size / math.ceil(size / room)) if size else 0)
            room = max(room // (size or 1), 1)
        options = _CHECKED | {"chunks": tuple(chunks)} if all(shape) else {}
        return self._file.create_dataset(name, shape, dtype, **options)

    def array(self, name: str, values: ArrayLike) -> None:
        """A scalar gets an axis, without which it could have no checksum."""
        array = np.atleast_1d(values)
        self.empty(name, array.shape, array.dtype)[...] = array

    def json(self, name: str, value: Any) -> None:
        self.array(name, np.frombuffer(json.dumps(value).encode(), "uint8"))

    def schema(self, schema: Schema) -> None:
        self.json("schema", schema.get_config())

    def likelihood(self, likelihood: likelihoods.Likelihoods) -> None:
        serialize = keras.saving.serialize_keras_object
        self.json("likelihood", keras.tree.map_structure(serialize, likelihood))
        for name, variable in _variables(likelihood).items():
            self.array(name, variable.numpy())


@contextlib.contextmanager
def writing(path: FilePath, kind: str, net: Network | None = None) -> Iterator[Writer]:
    """A new file that holds any `net`, and that replaces any old one if the block succeeds."""
    # From version 1.10 of HDF5 on, a file's own structure has checksums too.
    with (
        files.replacing(path) as draft,
        _Stream(draft, "w+") as stream,
        h5py.File(stream, "w", libver=("v110", "v110")) as file,
    ):
        file.attrs.update(kind=f"bayesconv.{kind}", format_version=config.FORMAT_VERSION)
        writer = Writer(file)
        if net is not None:
            with TRACING:
                archive = packed(partial(keras.saving.save_model, net), "network.keras")
            writer.array("network", np.frombuffer(archive, "uint8"))
        yield writer


def packed(save: Callable[[Path], None], name: str = "packed.h5") -> bytes:
    """The bytes of the file that `save` writes."""
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, name))
        return path.read_bytes()


class Reader:
    """A file that `save` of the class called `kind` wrote. Every fault raises an error naming it.

    It stays open for as long as this object lives, so replacing it on the disk changes nothing.

    Attributes:
        kind: Its own, which may also be one of the `others`.
        shapes: Each entry's shape, by name, known before any is read.
        keras_options: The options that loaded the network, for other objects of the user's.
    """

    def __init__(self, source: FilePath | bytes, kind: str, others: Collection[str] = ()) -> None:
        self._kind, self.keras_options = kind, dict[str, Any]()
        self._name = "<pickle>" if isinstance(source, bytes) else os.fspath(source)
        if not isinstance(source, bytes) and files.is_remote(source := files.local(source)):
            with tf.io.gfile.GFile(source, "rb") as remote:
                source = remote.read()
        size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
        # A file that h5py reads from a stream crashes the process if it is still open at exit.
        opened = contextlib.ExitStack()
        weakref.finalize(self, opened.close)
        with self.reading():
            # Given a path, HDF5 would answer from the cache of any reader that still has that file
            # open, even if it has been overwritten since. Streams share nothing.
            stream = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
            self._stream = opened.enter_context(stream)
            self._first_status = self._status()
            self._file = opened.enter_context(h5py.File(stream))
            saved_kind, version = map(self._file.attrs.get, ("kind", "format_version"))
        kinds = {f"bayesconv.{each}": each for each in (kind, *others)}
        self.require(str(saved_kind) in kinds and checks.is_integer(version), "it is not one")
        self.kind = kinds[str(saved_kind)]
        self.version = int(version)
        config.check_format(self.version)
        with self.reading():
            self._entries = self._list()
            self.shapes = {name: entry.shape for name, entry in self._entries.items()}
            needed = sum(entry.nbytes for entry in self._entries.values())
        self.require(needed <= size, f"it declares {needed:,} bytes and holds {size:,}")

    def _list(self) -> dict[str, h5py.Dataset]:
        links: dict[str, Any] = {}
        self._file.visititems_links(links.__setitem__)
        for name, link in links.items():
            self.require(isinstance(link, h5py.HardLink), f"'{name}' links to another place")
        items = {name: self._file[name] for name in links}
        entries = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
        for name, entry in entries.items():
            self.require(not (entry.external or entry.is_virtual), f"'{name}' is in another file")
            self.require(entry.id.get_storage_size() >= entry.nbytes, f"'{name}' lacks some data")
        return entries

    def _status(self) -> tuple[int, int] | None:
        if isinstance(self._stream, io.BytesIO):
            return None
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _fault(self, reason: object) -> ValueError:
        rule = f"be a whole file that `{self._kind}.save` wrote, but {reason}"
        return checks.refuse("path", rule, self._name)

    def require(self, holds: object, reason: str) -> None:
        if not holds:
            raise self._fault(reason)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file in the errors that damaged contents give."""
        damage = (OSError, RuntimeError, LookupError, TypeError, UnicodeError, json.JSONDecodeError)
        try:
            yield
        except PermissionError:
            raise
        except damage as error:
            raise self._fault(f"reading it failed: {error!r}") from error

    def names(self, group: str) -> list[str]:
        """The paths of the entries in a group."""
        return [n.removeprefix(f"{group}/") for n in self.shapes if n.startswith(f"{group}/")]

    def array(self, name: str, rows: slice | tuple[()] = ()) -> np.ndarray:
        with self.reading():
            values = self._entries[name][rows]
            self.require(self._status() == self._first_status, "it has changed since it was opened")
        return values

    def shaped(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """An entry that must have this shape."""
        stored = self.shapes.get(name)
        self.require(
            stored in (shape, shape or (1,)), f"'{name}' has the shape {stored}, not {shape}"
        )
        return self.array(name).reshape(shape)

    def json(self, name: str, default: Any = None) -> Any:
        """An entry of JSON. Any `default` stands for one that earlier versions lack."""
        if default is not None and name not in self.shapes:
            return default
        # Before version 5 these were strings, which come as bytes.
        with self.reading():
            return json.loads(bytes(self.array(name)))

    def schema(self) -> Schema:
        """The versions before 7 have none."""
        with self.reading():
            return Schema.from_config(self.json("schema")) if "schema" in self.shapes else Schema()

    def likelihood(self, custom_objects: Any) -> Any:
        with keras.saving.custom_object_scope(custom_objects):
            likelihood = likelihoods.get(self.json("likelihood"))
        for name, variable in _variables(likelihood).items():
            variable.assign(self.shaped(name, tuple(variable.shape)))
        return likelihood

    def network(self, custom_objects: Any, safe_mode: bool) -> Network:
        with tempfile.TemporaryDirectory() as folder:
            self.require(_unpacks(self.array("network"), folder), "its network is damaged")
            with self.reading():
                saved = json.loads((path := Path(folder, "config.json")).read_bytes())
            path.write_text(json.dumps(versions.readable(saved)))
            return keras.saving.load_model(folder, custom_objects, False, safe_mode)


def _unpacks(packed: np.ndarray, folder: str) -> bool:
    """Unpacks a `.keras` file, and returns whether it was whole. Keras does not compress them."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed.data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > packed.nbytes:
                return False
            archive.extractall(folder)
    except zipfile.BadZipFile:
        return False
    return True
