"""No write loses the old file, and no damaged file gives a wrong number."""

import os
import shutil
import stat

import h5py
import keras
import numpy as np
import pytest

import bayesconv as bc
from bayesconv.utils import files
from tests.helpers import ROOT, assert_same, cnn, images, normal, python, served

X = images(3)[0]
# Each writes one path, and makes new weights first.
WRITERS = {
    "m.keras": lambda model, path: model.save(path),
    "m.weights.h5": lambda model, path: model.save_weights(path),
    "m.weights.json": lambda model, path: model.save_weights(path, max_shard_size=4e-5),
    "unzipped": lambda model, path: model.save(path, zipped=False),
    "draws.h5": lambda model, path: model.draw(2).save(path),
    "novelty.h5": lambda model, path: bc.Novelty(model, images()[0]).save(path),
    "served": lambda model, path: model.draw(2).export(path),
}


def wide():
    layers = [keras.layers.Flatten(), bc.layers.Dense(100), bc.layers.Dense(50), bc.layers.Dense(3)]
    return bc.BayesianModel(keras.Sequential([keras.Input((6, 6, 2)), *layers]))


def contents(folder):
    return {str(p): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.slow
def test_a_full_disk_leaves_every_old_file_whole(tmp_path):
    code = """
import pathlib, resource, signal, sys
from tests.storage.test_files import WRITERS, contents, wide
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
folder, (_, most) = pathlib.Path(sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
for name, write in WRITERS.items():
    (home := folder / name).mkdir()
    write(wide(), home / name)
    before = contents(home)
    largest = max(len(each or "") for each in before.values())
    for limit in (100, largest // 2, largest * 9 // 10):
        model = wide()
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
        try:
            write(model, home / name)
        except Exception:
            print("failed", contents(home) == before)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
"""
    assert python(code, tmp_path).splitlines() == ["failed True"] * 3 * len(WRITERS)


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_keeps_permissions_and_other_files(name, tmp_path):
    WRITERS[name](wide(), path := tmp_path / name)
    ((path if path.is_dir() else tmp_path) / "notes.txt").write_text("mine")
    for each in tmp_path.rglob("*"):
        each.chmod(0o700 if each.is_dir() else 0o600)
    before = contents(tmp_path)
    WRITERS[name](wide(), path)
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert after != before
    assert {stat.S_IMODE(os.stat(each).st_mode) for each in after} <= {0o600, 0o700}


def test_a_link_is_written_through_and_overwriting_is_asked(tmp_path, monkeypatch):
    (target := tmp_path / "target").write_text("old")
    (link := tmp_path / "link.keras").symlink_to(target)
    for answer in "ny":
        monkeypatch.setattr("builtins.input", lambda question, answer=answer: answer)
        wide().save(link, overwrite=False)
        assert (target.read_bytes() == b"old") == (answer == "n")
    assert link.is_symlink()


@pytest.mark.slow
def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    code = """
import os, pathlib, sys
from bayesconv.utils import files
with files.replacing(sys.argv[1]) as draft:
    pathlib.Path(draft).write_text("half")
    os._exit(0)
"""
    python(code, tmp_path / "first.h5")
    assert len(list(tmp_path.iterdir())) == 1
    with files.replacing(tmp_path / "busy") as draft:
        shutil.copy(__file__, draft)
        wide().draw(2).save(tmp_path / "second.h5")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["busy", "second.h5"]


@pytest.mark.parametrize("renames", range(4))
def test_a_folder_is_never_left_half_replaced(renames, tmp_path, monkeypatch):
    def write(text):
        with files.replacing(tmp_path / "folder") as draft:
            os.mkdir(draft)
            for name in "ab":
                type(tmp_path)(draft, name).write_text(text)

    write("old")
    before, rename, calls = contents(tmp_path), os.rename, []

    def failing(*paths):
        calls.append(paths)
        if len(calls) == renames + 1:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    draws, path = wide().draw(8, seed=0), tmp_path_factory.mktemp("saved") / "draws.h5"
    draws.save(path)
    return path, draws.predict_distribution(X).mean


@pytest.mark.slow
def test_no_damaged_block_goes_unnoticed(saved, tmp_path):
    whole, path, refused = saved[0].read_bytes(), tmp_path / "damaged.h5", 0
    rng = np.random.default_rng(0)
    spots = [
        (start, size) for size in (1, 512, 2**17) for start in rng.integers(len(whole), size=8)
    ]
    with h5py.File(saved[0]) as file:
        # A whole chunk of zeros has a valid Fletcher-32 checksum.
        chunk = file["weights/1/kernel"].id.get_chunk_info(0)
    for start, size in [*spots, (chunk.byte_offset, chunk.size), (0, 4096)]:
        path.write_bytes((whole[:start] + bytes(size) + whole[start + size :])[: len(whole)])
        try:
            mean = bc.Draws.load(path).predict_distribution(X).mean
        except ValueError as error:
            refused += str(path) in str(error)
            assert str(path) in str(error)  # noqa: PT017
        else:
            assert_same(mean, saved[1], 1e-6)
    assert refused > 15


@pytest.mark.parametrize("old", [False, True])
def test_a_file_that_shrinks_under_lazy_draws(saved, old, tmp_path):
    source = ROOT / "tests/fixtures/v1/draws.h5" if old else saved[0]
    draws = bc.Draws.load(path := shutil.copy(source, tmp_path), memory_budget=1)
    assert draws.weights
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(ValueError, match=path):
        _ = draws.weights


def test_a_file_overwritten_in_place_loads_as_it_is_now(saved, tmp_path):
    earlier = bc.Draws.load(path := shutil.copy(saved[0], tmp_path), memory_budget=1)
    assert earlier.weights
    (new := wide().draw(8, seed=1)).save(tmp_path / "new.h5")
    shutil.copy(tmp_path / "new.h5", path)
    assert_same(bc.Draws.load(path).weights, new.weights)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        _ = earlier.weights


@pytest.mark.slow
def test_a_process_ends_cleanly_with_a_file_still_open(saved):
    code = """
import ctypes, pickle, sys, bayesconv as bc
draws = bc.Draws.load(sys.argv[1], memory_budget=1)
both = [draws, pickle.loads(pickle.dumps(draws))]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(both))  # Never freed, as when a cache holds them.
print(len(draws))
"""
    assert python(code, saved[0]).strip() == "8"


def tamperings(other):
    """Changes to a file of eight draws. `other` holds the same draws."""
    key, shape = "weights/3/bias", (8, 3)
    layout = h5py.VirtualLayout(shape, "f")
    layout[:] = h5py.VirtualSource(other, key, shape)
    return {
        "another file": (
            key,
            lambda f: f.create_dataset(key, shape, "f", external=[(other, 0, 96)]),
        ),
        "is in another file": (key, lambda f: f.create_virtual_dataset(key, layout)),
        "links to": (key, lambda f: f.update({key: h5py.ExternalLink(other, key)})),
        "lacks some data": (
            "origin",
            lambda f: f.create_dataset("origin", [10**8], "i8", chunks=True),
        ),
        "4 origins": ("origin", lambda f: f.update(origin=np.zeros(4, int))),
        "its network has": (key, lambda f: f.update({key: np.zeros((8, 1), "f")})),
        "its draws": (key, lambda f: None),
        "over the limit": ("origin", lambda f: f.update(origin=np.zeros(10**6 + 1, "i1"))),
    }


@pytest.mark.slow
def test_refusals_are_quick_and_small(saved, tmp_path):
    for words, (name, change) in tamperings(str(saved[0])).items():
        with h5py.File(shutil.copy(saved[0], tmp_path / words), "r+") as file:
            del file[name]
            change(file)
    code = """
import pathlib, resource, signal, sys, numpy as np, pytest, bayesconv as bc
from tests.helpers import cnn, images
model, (x, y) = bc.BayesianModel(cnn()), images()
stock = bc.to_keras(model)
bc.Draws.load(sys.argv[2]).predict_distribution(x)
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
signal.alarm(60)
for path in pathlib.Path(sys.argv[1]).iterdir():
    with pytest.raises(ValueError, match=f"{path.name}.*{path}"):
        bc.Draws.load(path)
    print("refused")
for call in [
    lambda: model.draw(10**9),
    lambda: model.predict(x, draws=10**9),
    lambda: bc.draw_weights(model, [10**5, 10**4]),
    lambda: bc.sample_outputs(model, x, 10**9),
    lambda: bc.BayesianModel(model, draws=10**6),
    lambda: bc.BayesianModel(model, validation_draws=10**9),
    lambda: bc.layers.Dense(1, members=10**6),
    lambda: bc.convert(stock, members=10**6),
    lambda: bc.inference.laplace(model, x, draws=10**9),
    lambda: bc.inference.hmc(model, x, y, chains=10**6),
    lambda: bc.inference.nuts(model, x, y, draws=10**6, chains=100),
    lambda: bc.inference.sgld(model, x, y, chains=10**6),
]:
    with pytest.raises(ValueError, match="within the limit of"):
        call()
    print("refused")
"""
    assert python(code, tmp_path, saved[0]).count("refused") == 8 + 12


def test_the_legacy_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"`filepath` must end in '\.keras'"):
        wide().save(tmp_path / "model.h5")
    assert not contents(tmp_path)


def test_a_lambda_layer_loads_only_when_trusted(tmp_path):
    net = keras.Sequential(
        [keras.Input((2,)), keras.layers.Lambda(lambda x: 2 * x, (2,)), bc.layers.Dense(3)]
    )
    (draws := bc.BayesianModel(net).draw(2)).save(path := tmp_path / "draws.h5")
    with pytest.raises(ValueError, match="safe_mode=False"):
        bc.Draws.load(path)
    both = (draws, bc.Draws.load(path, safe_mode=False))
    assert_same(*(each.predict_distribution(normal(3, 2)).mean for each in both))


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_an_export_answers_an_empty_batch(likelihood, tmp_path):
    for name, net in {
        "dense": cnn(),
        "map": keras.Sequential([keras.Input((6, 6, 2)), bc.layers.Conv2D(3, 3)]),
    }.items():
        bc.BayesianModel(net, likelihood).draw(2).export(path := tmp_path / "new" / name)
        some, none = (served(path, x) for x in (X, X[:0]))
        assert_same(none, {key: values[:0] for key, values in some.items()})


def linearised():
    layers = [
        keras.layers.Conv2D(2, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
    ]
    stock = keras.Sequential([keras.Input((6, 6, 2)), *layers, keras.layers.Dense(3)])
    return bc.inference.laplace(stock, X, likelihood="categorical", curvature="diagonal", draws=2)


def dilated():
    net = keras.Sequential([keras.Input((6, 6, 6, 1)), bc.layers.Conv3D(2, 2, dilation_rate=2)])
    return bc.BayesianModel(net).draw(2)


@pytest.mark.slow
@pytest.mark.parametrize("make", [linearised, dilated])
def test_what_tflite_has_no_ops_for_is_refused(make, tmp_path):
    with pytest.raises(ValueError, match="TFLite has no ops of its own"):
        make().export(tmp_path / "lite", format="tflite")
    assert not list(tmp_path.iterdir())
