"""Imports point one way, those inside functions too."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kgen"
LAYERS = [
    "errors files interrupts pickles",
    "source",
    "ir",
    "language",
    "compiler codegen",
    "runtime arrays tracing",
    "export checkpoints",
    "ops testing",
    "nn optim data",
    "cli",
    "__main__",
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imported_parts(source, package):
    """The top-level parts of kgen that a module imports. Its public names count as `arrays`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for root, part, *_ in ([*name.split("."), ""] for name in names):
            if root == "kgen":
                yield part if part in HEIGHTS else "arrays"


def upward_imports(source, package, part):
    own = {"runtime", "arrays", "tracing"} if HEIGHTS[part] == HEIGHTS["runtime"] else {part}
    return {other for other in imported_parts(source, package) if other not in own and HEIGHTS[other] >= HEIGHTS[part]}


def test_imports_point_down():
    found = {}
    for path in MODULES:
        relative = path.relative_to(PACKAGE.parent).with_suffix("").parts
        assert relative[1] in HEIGHTS, f"give kgen.{relative[1]} a place in LAYERS"
        if upward := upward_imports(path.read_text(encoding="utf-8"), ".".join(relative[:-1]), relative[1]):
            found[".".join(relative)] = upward
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import kgen",
        "from kgen import runtime",
        "def f():\n from ..runtime.device import Device",
        "import kgen.codegen",
    ],
)
def test_an_upward_or_sideways_import_is_seen(source):
    assert upward_imports(source, "kgen.compiler", "compiler")
