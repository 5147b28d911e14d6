"""The entries that a `Draws` adds to a predictor's file. `docs/formats.md` states the format."""

import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.network.table import bytes_per_draw
from bayesconv.storage import container
from bayesconv.utils import data, limits
from bayesconv.utils.types import Network, Params


def write(file: container.Writer, snapshot: Snapshot, origin: np.ndarray) -> None:
    source = snapshot.source
    file.json("masks", {"seed": snapshot.seed, "dropout": sorted(snapshot.program.dropout)})
    file.array("origin", origin)
    for key, value in snapshot.state.centre.items():
        file.array(f"centre/{key}", value)
    entries = {
        key: file.empty(f"weights/{key}", (source.size, *weight.spec.shape), weight.spec.dtype)
        for key, weight in snapshot.executor.table.items()
    }
    for start, count in data.spans(source.size, source.chunk_size(snapshot.budget)):
        for key, value in source.take(start, count).items():
            entries[key][start : start + count] = value


def read(file: container.Reader, net: Network, budget: int) -> Snapshot:
    shape = file.shapes.get("origin", ())
    file.require(len(shape) == 1 and shape[0], "it has no `origin` of its draws")
    (draws,) = shape
    file.require(draws <= limits.DRAWS, f"its draws are over the limit of {limits.DRAWS:,}")
    with file.reading():
        masks = file.json("masks", {"seed": 0, "dropout": []})  # Version 1 has none.
        seed, dropout = masks["seed"], frozenset(masks["dropout"])
    program, keys = Program(net, dropout), file.names("weights")
    table = program.table_for(keys)
    wanted = {key: weight.spec.shape for key, weight in table.items()}
    stored = {key: file.shapes[f"weights/{key}"] for key in keys}
    file.require(
        stored == {key: (draws, *shape) for key, shape in wanted.items()},
        f"it has {draws} origins, its network has the weights {wanted}, and its draws {stored}",
    )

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
    return Snapshot.take(program, source, budget=budget, centre=centre, seed=seed)
