"""Loads the kernel, and says whether it is in use."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from bayesconv.ops.compiled import build
from bayesconv.utils import checks

_SETTING = "BAYESCONV_KERNEL"
_NARROWEST = "neon" if platform.machine() in ("aarch64", "arm64") else "sse2"
# The floats in a vector of each instruction set.
LANES = {"avx512": 16, "avx2": 8, _NARROWEST: 4}


class KernelStatus(NamedTuple):
    """Whether the compiled kernel is in use, with which `instructions`, and the `reason`."""

    in_use: bool
    instructions: str | None
    reason: str


class _Loaded(NamedTuple):
    ops: Any
    lanes: int = 0
    failure: str = ""


@functools.cache
def loaded() -> _Loaded:
    """Loads the binary. TensorFlow does so once, however many threads ask, so no lock is needed."""
    if not (path := build.binary()).exists():
        why = build.FAILURE.read_text() if build.FAILURE.exists() else "it has no binary."
        return _Loaded(
            None, 0, f"It was not built; install again with a C++17 compiler. Why: {why}"
        )
    try:
        ops, lanes = tf.load_op_library(str(path)), ctypes.CDLL(str(path)).bayesconv_lanes()
    except (OSError, tf.errors.OpError) as error:
        return _Loaded(None, 0, f"It cannot be loaded here: {error}")
    return _Loaded(ops, lanes, "" if lanes else "This TensorFlow lacks the C API that it needs.")


def kernel_status() -> KernelStatus:
    """Says whether convolutions can run in the compiled kernel, and why.

    The environment variable `BAYESCONV_KERNEL` turns it `off`, or holds it to narrower vectors,
    such as `avx2`. A graph that is already traced keeps what it has.

    Returns:
        A named tuple of `in_use`, the `instructions`, such as `"avx2"`, and the `reason`.

    Raises:
        ValueError: If `BAYESCONV_KERNEL` holds an unknown value.

    Examples:
        >>> import bayesconv as bc
        >>> in_use, instructions, reason = bc.ops.kernel_status()
    """
    setting = os.environ.get(_SETTING) or "auto"
    if checks.one_of(setting, _SETTING, ["auto", "off", *LANES]) == "off":
        return KernelStatus(False, None, f"{_SETTING} is 'off'.")
    if (library := loaded()).failure:
        return KernelStatus(False, None, library.failure)
    most = min(library.lanes, LANES.get(setting, library.lanes))
    name = next(name for name, lanes in LANES.items() if lanes == most)
    limit = "this processor has" if most == library.lanes else f"{_SETTING} allows"
    return KernelStatus(True, name, f"It is built, and runs on the widest vectors that {limit}.")


def threads() -> int:
    """The number of threads that TensorFlow gives one op."""
    given = tf.config.threading.get_intra_op_parallelism_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(given or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or cores or 1, 1)


def lanes() -> int:
    """The floats in a vector of the instructions that are in use."""
    return LANES[str(kernel_status().instructions)]


def resources() -> dict[str, int]:
    """The attributes that every op takes."""
    return {"threads": threads(), "lanes": lanes()}


def nothing() -> tf.Tensor:
    """Stands for an optional input that is left out."""
    return tf.constant([], tf.float32)


def shaped(y: tf.Tensor, shape: Iterable[int | None]) -> tf.Tensor:
    """An op's output with its static shape, which the op itself does not infer."""
    return y if tf.executing_eagerly() else tf.ensure_shape(y, list(shape))
