"""Rules of the source that ruff and import-linter cannot state."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def trees():
    paths = [path for path in ROOT.glob("moemesh/**/*.py") if not path.stem.endswith("_pb2")]
    return {module_name(path): ast.parse(path.read_text()) for path in paths}


def imported_names(tree):
    """The full name of each thing that is imported, inside functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_files_import_each_other(trees):
    graph = {}
    for module, tree in trees.items():
        graph[module] = {name if name in trees else name.rpartition(".")[0] for name in imported_names(tree)}
    del graph["moemesh"]  # it imports the public names only when they are first used
    graphlib.TopologicalSorter(graph).prepare()  # raises a CycleError that lists the circle


def test_no_file_imports_a_private_name(trees):
    names = [name for tree in trees.values() for name in imported_names(tree)]
    assert [name for name in names if name.startswith("moemesh.") and "._" in name and not name.endswith("__")] == []


def is_joined(assignment):
    """Whether it is like `a = b = 0` or `a, b = x, y`. A swap is one thought."""
    if len(assignment.targets) > 1:
        return True
    sides = [assignment.targets[0], assignment.value]
    if not all(isinstance(side, ast.Tuple) for side in sides):
        return False
    targets, values = (sorted(map(ast.unparse, side.elts)) for side in sides)
    return targets != values


def test_no_assignment_joins_values(trees):
    joined = []
    for module, tree in trees.items():
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        joined += [f"{module}:{node.lineno}" for node in assignments if is_joined(node)]
    assert joined == []
