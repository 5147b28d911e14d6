"""Keeps a stream's survey beside a checkpoint, since another first pass may find another sample."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bayesconv.inference.framing import Framing
from bayesconv.inference.streaming.stream import Stream
from bayesconv.inference.streaming.survey import Seen, Survey, find
from bayesconv.storage import container
from bayesconv.utils import checks
from bayesconv.utils.arrays import as_text
from bayesconv.utils.frame import Frame

_KIND, _ARRAYS = "Survey", ("sample", "keys", "others", "seen")
# Copies of one input may differ in their targets, so this share of them need not be as saved.
_MOST_CHANGED = 0.1


def of_another_call(folder: Path) -> ValueError:
    rule = "be a new folder, or that of a call with the same network, data and options"
    return checks.refuse("checkpoint", rule, str(folder))


def save(survey: Survey, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (field.name for field in dataclasses.fields(survey))
    figures = {name: getattr(survey, name) for name in names if name not in ("stream", *_ARRAYS)}
    with container.writing(path, _KIND) as file:
        file.json("figures", figures)
        file.json("length", survey.stream.length)
        file.json("framing", survey.stream.framing and dataclasses.asdict(survey.stream.framing))
        for index, values in enumerate(keras.tree.flatten([getattr(survey, n) for n in _ARRAYS])):
            if values is not None and values.dtype.kind in "OSU":
                file.json(f"text/{index}", as_text(values).tolist())
            elif values is not None:
                file.array(f"arrays/{index}", values)


def _array(file: container.Reader, index: int) -> np.ndarray | None:
    if f"text/{index}" in file.shapes:
        return np.array(file.json(f"text/{index}"))
    return file.array(f"arrays/{index}") if f"arrays/{index}" in file.shapes else None


def load(stream: Stream, path: Path) -> Survey:
    """The saved survey, if the stream begins as one that gave it would."""
    if settings := (file := container.Reader(path, _KIND)).json("framing"):
        stream.framing = Framing(Frame.from_config(**settings["frame"]), settings["mask_value"])
    first = next(iter(stream)).batch
    like = [first, 0, 0, Seen(*np.zeros(3))]
    saved: Any = [_array(file, index) for index in range(len(keras.tree.flatten(like)))]
    pairs = zip(keras.tree.flatten(first), saved, strict=False)
    is_same = all(
        np.shape(a)[1:] == np.shape(b)[1:] and (a is None) == (b is None) for a, b in pairs
    )
    if is_same := is_same and file.json("length") == stream.length:
        arrays = dict(zip(_ARRAYS, keras.tree.pack_sequence_as(like, saved), strict=True))
        survey = Survey(stream, **arrays, **file.json("figures"))
    if is_same and survey.known_share == 1 and not stream.is_used_up:
        keys, targets = survey.second_start(math.inf, survey.examples * survey.is_whole)
        where, is_known = find(keys, survey.seen.keys)
        changed = np.sum(is_known & (survey.seen.targets[where] != targets))
        is_same = changed <= _MOST_CHANGED * len(keys) and not survey.are_too_new(keys)
    if not is_same:
        raise of_another_call(path.parent)
    return survey
