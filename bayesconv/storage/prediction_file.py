"""The file that holds a `Prediction`. `docs/saving.md` states its format."""

from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.storage import container
from bayesconv.utils.types import FilePath

_KIND = "Prediction"


class Contents(NamedTuple):
    """The arguments of a `Prediction`."""

    likelihood: Any
    num_draws: int
    sums: dict[str, np.ndarray]
    params: np.ndarray | None
    is_joint: bool


def write(path: FilePath, contents: Contents) -> None:
    with container.writing(path, _KIND) as file:
        file.likelihood(contents.likelihood)
        file.json("mixture", {"num_draws": contents.num_draws, "is_joint": contents.is_joint})
        for name, values in contents.sums.items():
            file.array(f"summaries/{name}", values)
        if contents.params is not None:
            file.array("draws", contents.params)


def read(path: FilePath, custom_objects: Any) -> Contents:
    file = container.Reader(path, _KIND)
    file.require(not keras.tree.is_nested(one := file.likelihood(custom_objects)), "it has several")
    names = ["mean", "spread", "noise"]
    names += ["log_mean", "entropy", "information"] * one.has_classes
    with file.reading():
        draws, is_joint = (file.json("mixture")[key] for key in ("num_draws", "is_joint"))
        elements = file.shapes["summaries/noise"]
        agree = all(file.shapes[f"summaries/{n}"][: len(elements)] == elements for n in names)
    has_draws = "draws" in file.shapes
    agree &= not has_draws or file.shapes["draws"][:-1] == (draws, *elements)
    file.require(agree, "the shapes of its entries disagree")
    sums = {name: file.array(f"summaries/{name}") for name in file.names("summaries")}
    return Contents(one, draws, sums, file.array("draws") if has_draws else None, is_joint)
