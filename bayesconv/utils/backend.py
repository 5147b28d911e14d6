"""Refuses, on import, a Keras that does not run on TensorFlow."""

import os
import sys


def _refuse(backend: str) -> ImportError:
    return ImportError(
        "bayesconv needs Keras 3's TensorFlow backend: set KERAS_BACKEND=tensorflow before Keras "
        f"is imported. Received: backend={backend!r}"
    )


# Asked first, because importing Keras fails obscurely where the chosen backend is not installed.
_chosen = os.environ.get("KERAS_BACKEND") or "tensorflow"
if _chosen != "tensorflow" and "keras" not in sys.modules:
    raise _refuse(_chosen)

import keras  # noqa: E402

if keras.backend.backend() != "tensorflow":
    raise _refuse(keras.backend.backend())
