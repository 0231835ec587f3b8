"""The shape of the project: a root of scripts, over one package in layers."""

import ast
import graphlib
import subprocess
import sys

import pytest

from helpers import ROOT

# From the ground up. The modules that lie directly in the package come below all but the first two.
LAYERS = [
    "options",
    "job",
    "imaging",
    "tables",
    "scores",
    "data",
    "similarity",
    "splits",
    "migration",
    "models",
    "features",
    "pages",
    "runs",
    "training",
    "recipes",
    "audit",
    "export",
]
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("plainfit/**/*.py")}
MODULES = {name: path for name, path in FILES.items() if path.stem != "__init__"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def layer_of(module):
    parts = module.split(".")
    return max(LAYERS.index(parts[1]), LAYERS.index("job")) if len(parts) > 2 else LAYERS.index("job")


def test_the_root_holds_nine_scripts_at_most():
    assert len(SCRIPTS) <= 9


def test_the_package_stays_small_and_train_py_plain():
    assert len(MODULES) <= 104 and len(list(ROOT.glob("plainfit/*.py"))) <= 10
    assert len((MODULES.keys() | SCRIPTS) & set(imports_of(ROOT / "train.py"))) <= 15


def test_no_import_runs_upwards_or_in_a_circle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    assert [(name, used) for name in graph for used in graph[name] if layer_of(used) > layer_of(name)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_package_imports_no_script():
    assert [(name, used) for name, path in FILES.items() for used in imports_of(path) if used in SCRIPTS] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_holds_only_its_docstring(layer):
    assert len(ast.parse((ROOT / "plainfit" / layer / "__init__.py").read_text()).body) == 1


def test_options_tables_and_decoding_need_no_torch():
    modules = "config, plainfit.from_python, plainfit.files, plainfit.imaging.folders, plainfit.tables.label_tables"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )
