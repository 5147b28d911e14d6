"""The folders are layers: each imports only from those below it."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "bayesconv"
# From the top down. The modules at the top level stand above them all.
FOLDERS = [
    *("inference", "conversion", "training", "prediction", "runtime"),
    *("likelihoods", "layers", "weights", "ops", "utils"),
]


def height(name):
    return -FOLDERS.index(name) if name in FOLDERS else 1


def imported(source):
    """The first name after `bayesconv` in each import, those inside functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = (f"{prefix}{alias.name}.".split(".") for alias in node.names)
            yield from (path[1] for path in paths if path[0] == "bayesconv")


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports '{name}'"
        for folder in FOLDERS
        for path in (PACKAGE / folder).rglob("*.py")
        for name in imported(path.read_text())
        if height(name) > height(folder)
    ]
    assert upward == []


def test_every_form_of_import_is_seen():
    source = "import bayesconv, os\nfrom bayesconv import plots\ndef f(): import bayesconv.ops.axes"
    assert list(imported(source)) == ["", "plots", "ops"]


def test_the_top_level_is_small_and_the_tests_mirror_the_folders():
    assert sum(path.is_file() for path in PACKAGE.iterdir()) <= 14
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(FOLDERS)
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} <= set(FOLDERS)
