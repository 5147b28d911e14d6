"""Runs the snippets of the README and the docs, and the notebooks, at a reduced size."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest

import bayesconv as bc
from bayesconv import datasets
from tests.helpers import ROOT

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def write_leaves(rng):
    """Stands for the UCR archive's files: a label, and then a wave of that frequency."""
    for part in ("TRAIN", "TEST"):
        labels = np.arange(60)[:, None] % 3 + 1
        waves = np.sin(labels * np.arange(32) / 4) + rng.normal(size=(60, 32))
        np.savetxt(f"OSULeaf_{part}.tsv", np.hstack([labels, waves]), delimiter="\t")


def write_scans(rng):
    """Stands for the hippocampus's files, in their unequal sizes and intensities."""
    nibabel = pytest.importorskip("nibabel", reason="needs the `docs` extra")
    for index in range(12):
        mask = rng.integers(3, size=rng.integers(4, 7, 3), dtype="uint8")
        scan = (mask + rng.normal(size=mask.shape)) * 10 ** rng.uniform(0, 4)
        for folder, values in {"images": scan, "labels": mask, "new": scan[1:]}.items():
            Path(folder).mkdir(exist_ok=True)
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(f"{folder}/{index}.nii.gz")


def write_photos(rng):
    for name, level in {"daisy": 60, "rose": 190}.items():
        Path("photos", name).mkdir(parents=True)
        for index, image in enumerate(rng.normal(level, 20, (15, 9, 12, 3)).clip(0, 255)):
            keras.utils.save_img(f"photos/{name}/{index}.jpg", image, scale=False)


def small_base(shape, **_):
    """Stands for a pretrained network, whose weights would need a download."""
    features = keras.layers.Conv2D(8, 8, 8, activation="relu")(image := keras.Input(shape))
    return keras.Model(image, keras.layers.GlobalAveragePooling2D()(features))


FILES = {"signals.md": write_leaves, "volumes.md": write_scans, "images.md": write_photos}


def hurried(*arguments, fit=bc.fit, **options):
    """A few steps in place of any budget, so that no result depends on the machine's speed."""
    return fit(*arguments, **options | {"steps": 60, "epochs": None, "budget": None})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The level of .* holds only on average")
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bc, "fit", hurried)
    monkeypatch.setattr("bayesconv.sklearn.fit", hurried)
    monkeypatch.setattr(keras.applications, "MobileNetV3Small", small_base)
    if page.name in FILES:
        FILES[page.name](np.random.default_rng(0))
    exec(compile("\n".join(SNIPPET.findall(page.read_text())), page, "exec"), {"__name__": "page"})


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="needs the `docs` extra")
    import nbformat

    if "fashion_mnist" in path.read_text() and not datasets.DEBIAN_FASHION_MNIST.is_dir():
        pytest.skip("needs dataset-fashion-mnist")
    monkeypatch.setenv("BAYESCONV_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    client = nbclient.NotebookClient(nbformat.read(path, 4), timeout=600)
    cells = client.execute(cwd=tmp_path).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
