"""The file that holds a `Draws`. `docs/saving.md` states its format."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.prediction.outputs import Heads
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.runtime.weight_source import WeightSource, bytes_per_draw
from bayesconv.utils import checks, config, data, files
from bayesconv.weights.spec import Params

_KIND = "bayesconv.Draws"


class Extras(NamedTuple):
    """What a `Draws` holds beside its snapshot. `noise` pairs likelihood variables with values."""

    likelihood: Any
    noise: list[tuple[Any, Any]]
    origin: np.ndarray
    diagnostics: dict[str, float]


def write(path: str | os.PathLike[str], fixed: Snapshot, extras: Extras) -> None:
    engine, source = fixed.engine, fixed.source
    with files.replacing(path) as draft, h5py.File(draft, "w") as file:
        network = draft.with_name(f"{draft.name}.keras")
        with engine.scope(fixed.stock):
            keras.saving.save_model(engine.net, network)
        file["network"] = np.fromfile(network, "uint8")
        file.attrs["kind"], file.attrs["format_version"] = _KIND, config.FORMAT_VERSION
        serialize = keras.saving.serialize_keras_object
        file["likelihood"] = json.dumps(keras.tree.map_structure(serialize, extras.likelihood))
        file["diagnostics"] = json.dumps(extras.diagnostics)
        file["origin"] = extras.origin
        for index, (_, value) in enumerate(extras.noise):
            file[f"likelihood_weights/{index}"] = np.asarray(value)
        for key, weight in engine.weights.items():
            spec = weight.spec
            file.create_dataset(f"weights/{key}", (source.size, *spec.shape), spec.dtype)
            if fixed.centre is not None:
                file[f"centre/{key}"] = np.asarray(fixed.centre[key])
        for start, count in data.spans(source.size, source.chunk_size(fixed.budget)):
            for key, value in source.take(start, count).items():
                file[f"weights/{key}"][start : start + count] = value


def read(path: str | os.PathLike[str], custom_objects: Any, budget: int) -> tuple[Snapshot, Extras]:
    wrong = checks.refuse("path", "be a whole file that `Draws.save` wrote", str(path))
    if Path(path).stat().st_size == 0 or not h5py.is_hdf5(path):
        raise wrong
    try:
        # It stays open while weights may still be read from it, so replacing it changes nothing.
        file = h5py.File(path, "r")
    except OSError as error:
        raise wrong from error
    if file.attrs.get("kind") != _KIND:
        raise wrong
    config.check_format(file.attrs["format_version"])
    with tempfile.TemporaryDirectory() as folder, keras.saving.custom_object_scope(custom_objects):
        file["network"][()].tofile(Path(folder, "network.keras"))
        net = keras.saving.load_model(Path(folder, "network.keras"), compile=False)
        likelihood = likelihoods.get(json.loads(file["likelihood"][()]))
    variables = [v for head in Heads(net, likelihood).likelihoods for v in head.weights]
    for index, variable in enumerate(variables):
        variable.assign(file[f"likelihood_weights/{index}"][()])
    engine, origin = Engine.of(net), file["origin"][()]

    def group(name: str, rows: Any) -> Params:
        return {key: tf.constant(file[f"{name}/{key}"][rows]) for key in engine.weights}

    def take(start: int, count: int) -> Params:
        return group("weights", slice(start, start + count))

    source = WeightSource(len(origin), take, bytes_per_draw(engine.weights))
    centre = group("centre", ()) if "centre" in file else None
    fixed = Snapshot(engine, source, engine.stock_values(), budget, centre).kept()
    extras = Extras(likelihood, [], origin, json.loads(file["diagnostics"][()]))
    if fixed.source.in_memory:
        file.close()
    return fixed, extras
