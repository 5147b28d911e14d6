"""The folders are layers: each imports only from those below it, and no modules form a circle."""

import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "bayesconv"
# From the top down. The modules at the top level stand above them all.
FOLDERS = [
    "fitting",
    *("inference", "conversion", "training", "predictors", "novelty", "calibration", "metrics"),
    *("prediction", "storage", "engine", "network", "likelihoods", "layers", "weights"),
    *("interop", "ops", "utils"),
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def folder(module):
    return f"{module}.".split(".")[1]


def imported(source):
    """Our modules that it imports, inside functions and for annotations too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                yield from [each for each in (name, prefix[:-1]) if each in SOURCES][:1]


def upward(sources):
    def height(module):
        return -FOLDERS.index(folder(module)) if folder(module) in FOLDERS else 1

    pairs = ((name, other) for name, source in sources.items() for other in imported(source))
    return [(name, other) for name, other in pairs if height(other) > height(name)]


def refuse_circles(sources):
    graphlib.TopologicalSorter({name: set(imported(s)) for name, s in sources.items()}).prepare()


def outside(name):
    return {module: source for module, source in SOURCES.items() if folder(module) != name}


def nodes(sources, kind):
    found = ((name, node) for name, s in sources.items() for node in ast.walk(ast.parse(s)))
    return [(name, node) for name, node in found if isinstance(node, kind)]


def test_imports_point_down_and_form_no_circle():
    assert upward(SOURCES) == []
    refuse_circles(SOURCES)


@pytest.mark.parametrize(
    "source",
    [
        "import os, bayesconv",
        "from bayesconv import plots",
        "def f(): from bayesconv.layers import Dense",
    ],
)
def test_every_form_of_an_upward_import_is_seen(source):
    assert len(upward({"bayesconv.ops.axes": source})) == 1


def test_a_circle_through_an_annotation_is_seen():
    added = "\nif TYPE_CHECKING: from bayesconv.ops import convolution"
    with pytest.raises(graphlib.CycleError):
        refuse_circles(SOURCES | {"bayesconv.ops.axes": SOURCES["bayesconv.ops.axes"] + added})


def test_the_top_level_is_small_and_the_tests_mirror_the_folders():
    assert sum(path.is_file() for path in PACKAGE.iterdir()) <= 14
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(FOLDERS)
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == set(FOLDERS) - {"utils"}


def test_only_likelihoods_ask_for_the_class_of_a_likelihood():
    own = {name: source for name, source in SOURCES.items() if folder(name) == "likelihoods"}
    classes = {node.name for _, node in nodes(own, ast.ClassDef)}
    tests = [node for _, node in nodes(outside("likelihoods"), ast.Call | ast.Compare)]
    asking = [
        text
        for text in map(ast.unparse, tests)
        if re.match(r"isinstance|issubclass|type\(\w+\) ", text)
    ]
    assert len(asking) > 50
    assert [text for text in asking if classes & set(re.findall(r"\w+", text))] == []


def test_only_interop_uses_private_names_of_other_packages():
    sources = outside("interop")
    ours = {node.name for _, node in nodes(sources, ast.FunctionDef)}
    ours |= {n.id for _, n in nodes(sources, ast.Name) if isinstance(n.ctx, ast.Store)}
    used = [node for _, node in nodes(sources, ast.Attribute) if re.match("_[a-z]", node.attr)]
    ours |= {node.attr for node in used if isinstance(node.ctx, ast.Store)}
    assert {node.attr for node in used} - ours == {"_asdict", "_fields", "_replace"}
    prying = (
        r"vars\((?!self|new)|__dict__|currentframe|keras\.src|tensorflow\.python|attr\(\w+, ._[a-z]"
    )
    assert [name for name, source in sources.items() if re.search(prying, source)] == []


def test_only_ops_know_the_kernel_the_device_and_how_to_trace():
    """`interop` remakes a user's own `tf.function` when it copies a layer."""
    sources = {name: s for name, s in outside("ops").items() if folder(name) != "interop"}
    assert [n for n, s in sources.items() if re.search(r"ops\.compiled|default_device", s)] == []
    calls = [(name, ast.unparse(node.func)) for name, node in nodes(sources, ast.Call)]
    assert [name for name, function in calls if function == "tf.function"] == []


def test_no_source_file_reads_a_frame():
    reading = r"currentframe|_getframe|inspect\.stack|f_back|f_locals|extract_stack"
    assert [name for name, source in SOURCES.items() if re.search(reading, source)] == []


def unexplained(source):
    """The lines of the module's numeric constants that have no comment above or beside them."""
    lines, parts = source.splitlines(), (ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator)

    def is_numeric(node):
        if isinstance(node, ast.Constant):
            return isinstance(node.value, int | float)
        return isinstance(node, (*parts, ast.unaryop, ast.Load))

    assignments = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    numeric = (
        node.lineno - 1 for node in assignments if all(map(is_numeric, ast.walk(node.value)))
    )
    return [lines[at] for at in numeric if "#" not in lines[at - 1][:1] + lines[at]]


def test_each_constant_says_what_it_is_for():
    assert unexplained("# Why.\nA = 1\nB, C = 2, -1e3\nD = 'text'") == ["B, C = 2, -1e3"]
    assert [line for source in SOURCES.values() for line in unexplained(source)] == []
