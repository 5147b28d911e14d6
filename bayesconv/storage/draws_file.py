"""The file that holds a `Draws`. `docs/saving.md` states its format."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network.table import bytes_per_draw
from bayesconv.storage import container
from bayesconv.utils import data, limits
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import FilePath
from bayesconv.weights.spec import Params

KIND = "Draws"


class Extras(NamedTuple):
    """What a `Draws` holds beside its snapshot."""

    likelihood: likelihoods.Likelihoods
    origin: np.ndarray
    diagnostics: dict[str, float]
    adjustments: list[Any]


def write(path: FilePath, snapshot: Snapshot, extras: Extras) -> None:
    source = snapshot.source
    with TRACING:
        net = snapshot.network()
    with container.writing(path, KIND, net) as file:
        file.likelihood(extras.likelihood)
        file.json("diagnostics", extras.diagnostics)
        file.calibration(extras.adjustments)
        file.json("masks", {"seed": snapshot.seed, "dropout": sorted(snapshot.dropout)})
        file.array("origin", extras.origin)
        for key, value in snapshot.centre.items():
            file.array(f"centre/{key}", value)
        entries = {
            key: file.empty(f"weights/{key}", (source.size, *weight.spec.shape), weight.spec.dtype)
            for key, weight in snapshot.table.items()
        }
        for start, count in data.spans(source.size, source.chunk_size(snapshot.budget)):
            for key, value in source.take(start, count).items():
                entries[key][start : start + count] = value


def _number_of_draws(file: container.Reader) -> int:
    shape = file.shapes.get("origin", ())
    file.require(len(shape) == 1 and shape[0], "it has no `origin` of its draws")
    file.require(shape[0] <= limits.DRAWS, f"its draws are over the limit of {limits.DRAWS:,}")
    for key in file.names("weights"):
        found = file.shapes[f"weights/{key}"]
        file.require(found[:1] == shape, f"it has {shape[0]} origins for '{key}' of shape {found}")
    return shape[0]


def read(
    file: container.Reader, custom_objects: Any, budget: int, safe_mode: bool
) -> tuple[Snapshot, Extras]:
    draws, net = _number_of_draws(file), file.network(custom_objects, safe_mode)
    likelihood = file.likelihood(custom_objects)
    # Version 1 has no masks.
    seed, dropout = 0, frozenset[str]()
    with file.reading():
        if "masks" in file.shapes:
            seed, dropout = (masks := file.json("masks"))["seed"], frozenset(masks["dropout"])
    adjustments = file.calibration(Outputs(net, likelihood))
    program, keys = Program.of(net, dropout), file.names("weights")
    table = program.table_for(keys)
    wanted = {key: weight.spec.shape for key, weight in table.items()}
    found = {key: file.shapes[f"weights/{key}"][1:] for key in keys}
    file.require(found == wanted, f"its network has the weights {wanted}, and its draws {found}")

    def take(start: int, count: int) -> Params:
        rows = slice(start, start + count)
        return {
            key: tf.constant(file.array(f"weights/{key}", rows), weight.spec.dtype)
            for key, weight in table.items()
        }

    source = WeightSource(tuple(table), draws, take, bytes_per_draw(table.values()))
    centre = None
    if file.names("centre"):
        centre = {key: tf.constant(file.shaped(f"centre/{key}", wanted[key])) for key in table}
    snapshot = Snapshot.take(program, source, budget=budget, centre=centre, seed=seed)
    return snapshot, Extras(likelihood, file.array("origin"), file.json("diagnostics"), adjustments)
