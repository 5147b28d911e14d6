"""Replaces a file, or the files of a folder, only once their successors are whole.

The new ones are written to a hidden *work folder* beside them, and then renamed. A save holds the
lock in its work folder, so one whose lock is free was left by a process that was killed.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf

_PREFIX = ".saving-"
_BLOCK = 2**20  # Bounds the memory with which `require_room` writes.
_NO_LOCK = (OSError, NotImplementedError)


def is_remote(path: str) -> bool:
    return "://" in path


def local(path: str | os.PathLike[str]) -> str:
    """`path`, or the one that a `file://` address names."""
    return os.fspath(path).removeprefix("file://")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], parents: bool = False) -> Iterator[str]:
    """Yields a path to write, which takes the place of `path` if the block succeeds.

    Files that the block writes beside it come along. Where `path` is a folder, only the entries
    that were written are replaced. For an address such as `gs://`, they are copied there.
    With `parents`, missing folders above it are made.
    """
    if is_remote(path := local(path)):
        with tempfile.TemporaryDirectory() as folder:
            address, _, name = path.rstrip("/").rpartition("/")
            yield str(Path(folder, name))
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                place = f"{address}/{file.relative_to(folder).as_posix()}"
                tf.io.gfile.makedirs(place.rpartition("/")[0])
                tf.io.gfile.copy(str(file), place, overwrite=True)
        return
    target = Path(path).resolve()
    if parents:
        target.parent.mkdir(parents=True, exist_ok=True)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"`path` must be in a folder that exists. Received: path='{path}'")
    home = target if target.is_dir() else target.parent
    _clear_litter(home)
    with tempfile.TemporaryDirectory(dir=home, prefix=_PREFIX) as name, _held(work := Path(name)):
        (new := work / "new").mkdir()
        # Under the given name, by whose ending Keras chooses a format.
        draft = new / (target.name if home is target else Path(path).name)
        yield str(draft)
        if home is not target:
            moves = {e: target if e == draft else home / e.name for e in new.iterdir()}
        elif draft.is_dir():
            moves = {entry: home / entry.name for entry in draft.iterdir()}
        else:
            raise IsADirectoryError(f"`path` must not be a folder. Received: path='{path}'")
        _move(moves, work)


def require_room(draft: str, size: int) -> None:
    """Raises the system's own error unless so many bytes can be written beside `draft`."""
    with tempfile.TemporaryFile(dir=Path(draft).parent) as file:
        for start in range(0, size, _BLOCK):
            file.write(bytes(min(_BLOCK, size - start)))


def _lock(work: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(work / "lock")


@contextlib.contextmanager
def _held(work: Path) -> Iterator[None]:
    """Locks a work folder. On a drive without locks it does not, and no litter is cleared."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_NO_LOCK):
            stack.enter_context(_lock(work))
        yield


def _move(moves: dict[Path, Path], work: Path) -> None:
    """Several old entries all leave before a new one comes, so that no mixture can be loaded."""
    for new, old in moves.items():
        _finish(new, old)
    if len(moves) == 1:
        os.replace(*moves.popitem())
        return
    (aside := work / "old").mkdir()
    try:
        for old in filter(Path.exists, moves.values()):
            old.rename(aside / old.name)
        for new, old in moves.items():
            new.rename(old)
        (work / "done").touch()
    finally:
        _roll_back(work)


def _roll_back(work: Path) -> None:
    """Puts back the old entries of a replacement that stopped halfway."""
    for old in [] if (work / "done").exists() else list(work.glob("old/*")):
        if (place := work.parent / old.name).exists():
            place.rename(work / f"undone-{old.name}")
        old.rename(place)


def _finish(new: Path, old: Path) -> None:
    """Puts `new` on the disk, with the permissions of `old`."""
    if new.is_dir():
        for entry in new.iterdir():
            _finish(entry, old / entry.name)
    else:
        with new.open("r+b") as file:
            os.fsync(file.fileno())
    if old.exists():
        # Only root may give a file away, and Windows has no owners of this kind.
        owners: list[dict[str, Any]] = [{"group": old.stat().st_gid}, {"user": old.stat().st_uid}]
        for owner in owners:
            with contextlib.suppress(PermissionError, AttributeError):
                shutil.chown(new, **owner)
        shutil.copymode(old, new)


def _clear_litter(home: Path) -> None:
    # A work folder gets its "new" only once it is locked.
    for work in [new.parent for new in home.glob(f"{_PREFIX}*/new")]:
        with contextlib.suppress(*_NO_LOCK), _lock(work).acquire(blocking=False):
            _roll_back(work)
            shutil.rmtree(work)
