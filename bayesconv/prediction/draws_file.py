"""The file that holds a `Draws`. `docs/saving.md` states its format."""

import json
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.prediction import storage
from bayesconv.prediction.adjustment import Adjustment
from bayesconv.prediction.outputs import Outputs
from bayesconv.runtime.program import Program
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.runtime.table import bytes_per_draw
from bayesconv.runtime.weight_source import WeightSource
from bayesconv.utils import data
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import FilePath, Network
from bayesconv.weights.spec import Params

KIND = "Draws"


class Extras(NamedTuple):
    """What a `Draws` holds beside its snapshot."""

    likelihood: likelihoods.Likelihoods
    origin: np.ndarray
    diagnostics: dict[str, float]
    adjustments: list[Adjustment]


def _likelihood_variables(net: Network, likelihood: likelihoods.Likelihoods) -> dict[str, Any]:
    found = (v for each in Outputs(net, likelihood).likelihoods for v in each.weights)
    return {f"likelihood_weights/{index}": variable for index, variable in enumerate(found)}


def write(path: FilePath, snapshot: Snapshot, extras: Extras) -> None:
    source = snapshot.source
    with TRACING:
        net = snapshot.network()
    with storage.writing(path, KIND, net) as file:
        serialize = keras.saving.serialize_keras_object
        file["likelihood"] = json.dumps(keras.tree.map_structure(serialize, extras.likelihood))
        file["diagnostics"] = json.dumps(extras.diagnostics)
        file["origin"] = extras.origin
        file["calibration"] = json.dumps([one._asdict() for one in extras.adjustments])
        file["masks"] = json.dumps({"seed": snapshot.seed, "dropout": sorted(snapshot.dropout)})
        for name, variable in _likelihood_variables(snapshot.layout, extras.likelihood).items():
            file[name] = variable.numpy()
        for key, weight in snapshot.table.items():
            spec = weight.spec
            file.create_dataset(f"weights/{key}", (source.size, *spec.shape), spec.dtype)
        for key, value in snapshot.centre.items():
            file[f"centre/{key}"] = np.asarray(value)
        for start, count in data.spans(source.size, source.chunk_size(snapshot.budget)):
            for key, value in source.take(start, count).items():
                file[f"weights/{key}"][start : start + count] = value


def read(
    file: h5py.File, custom_objects: Any, budget: int, safe_mode: bool
) -> tuple[Snapshot, Extras]:
    """The file stays open while weights may be read from it, so replacing it changes nothing."""
    net = storage.read_network(file, custom_objects, safe_mode)
    with keras.saving.custom_object_scope(custom_objects):
        likelihood = likelihoods.get(json.loads(file["likelihood"][()]))
    for name, variable in _likelihood_variables(net, likelihood).items():
        variable.assign(file[name][()])
    # Version 1 has no masks.
    masks: Any = json.loads(file["masks"][()]) if "masks" in file else {"seed": 0, "dropout": []}
    program, origin = Program.of(net, frozenset(masks["dropout"])), file["origin"][()]
    keys: list[str] = []
    if "weights" in file:
        file["weights"].visititems(
            lambda key, item: keys.append(key) if isinstance(item, h5py.Dataset) else None
        )
    table = program.table_for(keys)
    if set(table) != set(keys):
        raise ValueError(
            f"The file must hold draws of its network's weights, {sorted(table)}. Received: "
            f"'{file.filename}', with draws of {sorted(keys)}"
        )

    def group(name: str, rows: Any) -> Params:
        return {key: tf.constant(file[f"{name}/{key}"][rows]) for key in table}

    def take(start: int, count: int) -> Params:
        return group("weights", slice(start, start + count))

    source = WeightSource(tuple(table), len(origin), take, bytes_per_draw(table.values()))
    centre = group("centre", ()) if "centre" in file else None
    snapshot = Snapshot.take(
        program, source, budget=budget, centre=centre, seed=masks["seed"]
    ).kept()
    adjustments = [Adjustment()] * len(Outputs(net, likelihood).likelihoods)
    if "calibration" in file:
        adjustments = [Adjustment(**one) for one in json.loads(file["calibration"][()])]
    extras = Extras(likelihood, origin, json.loads(file["diagnostics"][()]), adjustments)
    if snapshot.source.in_memory or not table:
        file.close()
    return snapshot, extras
