"""The file from which an interrupted `fit` goes on. `docs/formats.md` states its format."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from bayesconv.fitting.augmentation import ByPolicies
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.run import Progress, Run
from bayesconv.fitting.scoring import Score
from bayesconv.fitting.source import UNCHANGED
from bayesconv.fitting.task import Setup
from bayesconv.inference.streaming import resuming
from bayesconv.interop.optimizers import settings_of
from bayesconv.storage import container
from bayesconv.utils import arrays, data
from bayesconv.utils.types import FilePath

_KIND = "Checkpoint"
_CONFIGURED = keras.Initializer | keras.Regularizer | keras.constraints.Constraint
# Another processor rounds differently, by less than this.
_TOLERANCE = 1e-3


def _digest(values: Any) -> str:
    total = hashlib.blake2b(digest_size=16)
    for value in map(np.asarray, keras.tree.flatten(values)):
        total.update(
            np.ascontiguousarray(arrays.as_text(value) if value.dtype == object else value).data
        )
    return total.hexdigest()


def _described(part: Any) -> str:
    """An initialiser, a regulariser or a constraint, by its name and its numbers."""
    is_keras = isinstance(part, _CONFIGURED) and type(part).__module__.startswith("keras.")
    # Settings of None are left out, since later versions of Keras add some.
    config = {k: v for k, v in (part.get_config() if is_keras else {}).items() if v is not None}
    return json.dumps([getattr(part, "__name__", type(part).__name__), config], default=str)


def _network_digest(gradients: Gradients) -> str:
    """A digest of the given weights, initialisers, regularisers, constraints and recipe."""
    task = gradients.task
    settings = [
        _described(part)
        for origin in task.origins.values()
        for part in (origin.initializer, origin.variable.regularizer, origin.variable.constraint)
    ]
    settings += map(str, filter(None, task.recipe[2:]))
    if optimizer := task.recipe.optimizer:
        config = settings_of(optimizer)
        settings.append(json.dumps([type(optimizer).__name__, config | {"name": ""}], default=str))
    return _digest([settings, [task.starts[key][0] for key in sorted(task.learned)]])


def _behaviour(gradients: Gradients, sample: Any) -> list[float]:
    """Sizes from one step of training, which change with the network's dropout, losses or code."""
    examples = data.take(gradients.task.source.steps(UNCHANGED, 0, 1), 0)
    states, statistics, shared = data.take(sample, -1)
    step = gradients(states, statistics, shared, examples, [0, 0])[:2]
    return [float(tf.norm(each)) for each in keras.tree.flatten(step)]


def _tensors_of_version_6(tensors: list[np.ndarray], run: Run) -> list[np.ndarray]:
    """A trainer's state then ended in a precision, which now follows IVON's running means."""
    end = len(tensors) - len(keras.tree.flatten([run.latest, run.best])) - 1
    if run.method.name == "chains" or end < 3:
        return tensors
    precision = tensors.pop(end)
    return [*tensors[:3], precision, *tensors[3:]] if run.method.name == "ivon" else tensors


class SavedCall(NamedTuple):
    """What an earlier call chose. Format 6's runs go on as they began: by Adam, on plain data."""

    seed: int | None = None
    setup: Setup | None = None
    is_of_version_6: bool = False


def saved_call(folder: FilePath | None) -> SavedCall:
    """That of the call which wrote to this folder, if one did."""
    if folder is None or not (path := Path(folder, "ensemble.h5")).exists():
        return SavedCall()
    call = (file := container.Reader(path, _KIND)).json("call")
    setup = call.get("setup") and Setup(call["setup"][0], tuple(call["setup"][1]))
    return SavedCall(call["seed"], setup, call.get("is_of_version_6", file.version < 7))


def _contents(path: Path) -> tuple[int, Any, Any, list[np.ndarray]] | None:
    """A file's version, its call, its progress and its tensors, if it exists."""
    if not path.exists():
        return None
    file = container.Reader(path, _KIND)
    tensors = [file.array(f"tensors/{index}") for index in range(len(file.names("tensors")))]
    return file.version, file.json("call"), file.json("progress"), tensors


class Checkpoint:
    """A folder with one file for each method that has begun.

    Args:
        folder: Where they are. It is made if need be.
        call: Arrays and numbers that tell the data and the options from any others.
        gradients: Those of the network.
    """

    def __init__(self, folder: FilePath, call: Any, gradients: Gradients) -> None:
        self._folder, self._gradients, task = Path(folder), gradients, gradients.task
        self._call = {
            "digest": _digest(call),
            "network": _network_digest(gradients),
            "seed": task.seed,
            "setup": task.setup,
            "is_of_version_6": task.team.by_chief(lambda: saved_call(folder)).is_of_version_6,
        }
        self._folder.mkdir(parents=True, exist_ok=True)

    def save(self, run: Run) -> None:
        if not self._gradients.task.team.is_chief:
            return
        with container.writing(self._folder / f"{run.method.name}.h5", _KIND) as file:
            file.json("call", self._call | {"behaviour": _behaviour(self._gradients, run.best)})
            file.json("progress", dataclasses.asdict(run.progress))
            for index, value in enumerate(keras.tree.flatten([run.state, run.latest, run.best])):
                file.array(f"tensors/{index}", value)

    def restore(self, run: Run) -> None:
        """Takes a run to where the saved one was. Its best draws must train and score as then."""
        path, like = self._folder / f"{run.method.name}.h5", [run.state, run.latest, run.best]
        if (contents := self._gradients.task.team.by_chief(lambda: _contents(path))) is None:
            return
        (version, call, progress, saved), wanted = contents, keras.tree.flatten(like)
        self._require(all(call[k] == self._call[k] for k in call.keys() & {"digest", "network"}))
        saved = saved if version > 6 else _tensors_of_version_6(saved, run)
        self._require(len(saved) == len(wanted))
        saved = [
            tf.constant(a if old.shape.rank else a[0]) for a, old in zip(saved, wanted, strict=True)
        ]
        self._require(all(a.shape[1:] == b.shape[1:] for a, b in zip(saved, wanted, strict=True)))
        run.state, run.latest, run.best = keras.tree.pack_sequence_as(like, saved)
        run.progress, run.score = Progress(**progress), None
        if run.progress.policies:
            self._require(isinstance(source := run.method.task.source, ByPolicies))
            cast(ByPolicies, source).policies = run.progress.policies
        if "behaviour" in call:
            now = _behaviour(self._gradients, run.best)
            self._require(np.allclose(now, call["behaviour"], _TOLERANCE, 0, equal_nan=True))
        if run.progress.best_step:
            run.score = score = run.scorer.score(run.best)
            self._require(score is not None)
            self._check_scores(run, cast(Score, score), version)

    def _check_scores(self, run: Run, best: Score, version: int) -> None:
        """Format 6 scored by another rule, so its scores are only shifted to meet the present."""
        progress, finite = run.progress, list(filter(math.isfinite, run.progress.scores))
        shift = best.nll - (finite[-1] if run.method.is_fixed else min(finite))
        self._require(version < 7 or abs(shift) < _TOLERANCE)
        progress.scores = [score + shift for score in progress.scores]

    def _require(self, holds: bool) -> None:
        if not holds:
            raise resuming.of_another_call(self._folder)
