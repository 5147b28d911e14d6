"""Keras's ways of saving a model, made to leave the old file whole when they fail."""

import math
from typing import Any

import keras
import tensorflow as tf

from bayesconv.network import structure
from bayesconv.utils import checks, files
from bayesconv.utils.types import FilePath

# More than HDF5 takes to describe one layer or variable.
_OVERHEAD = 2**13


class SafeSaving(keras.Model):
    """The part of `BayesianModel` that writes files."""

    def save(
        self, filepath: FilePath, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, except that a failure leaves an existing file whole."""
        if str(filepath).endswith((".h5", ".hdf5")):
            rule = "end in '.keras', since Keras's legacy HDF5 format cannot hold this model"
            raise checks.refuse("filepath", rule, str(filepath))
        self.get_config()
        if overwrite or _may_overwrite(filepath):
            with files.replacing(filepath, parents=zipped is False) as draft:
                if zipped is False:
                    self._require_room(draft)
                super().save(draft, True, zipped, **kwargs)

    def save_weights(
        self, filepath: FilePath, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `save_weights`, except that a failure leaves an existing file whole."""
        if overwrite or _may_overwrite(filepath):
            with files.replacing(filepath) as draft:
                self._require_room(draft)
                super().save_weights(draft, True, *args, **kwargs)

    def export(self, filepath: FilePath, *args: Any, **kwargs: Any) -> None:
        """Refuses, since a served model should hold fixed draws: use `model.draw().export`."""
        raise ValueError(
            "A `BayesianModel` is served as a fixed set of draws. Call "
            f"`model.draw(32).export({str(filepath)!r})`."
        )

    def _require_room(self, draft: str) -> None:
        """Where Keras lets HDF5 write to the disk itself, a full one would crash the process."""
        optimizer = getattr(self, "optimizer", None)
        variables = [*self.variables, *self.metrics_variables, *getattr(optimizer, "variables", [])]
        size = sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in variables)
        files.require_room(draft, size + _OVERHEAD * (len(variables) + len(structure.walk(self))))


def _may_overwrite(path: FilePath) -> bool:
    question = f"'{path}' already exists. Overwrite it? [y/n] "
    return not tf.io.gfile.exists(path) or input(question).strip().lower() == "y"
