"""Runs the snippets of the README and the docs, and the notebooks at a reduced size."""

import re

import pytest

from bayesconv import datasets
from tests.helpers import ROOT

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
