"""Imports point one way: at the top of a file, inside functions, and for annotations."""

import ast
import importlib.util
from pathlib import Path

import pytest

import kgen

PACKAGE = Path(kgen.__file__).parent
LAYERS = {
    "kgen": [
        "errors files interrupts pickles", "source", "ir", "language", "compiler", "codegen", "runtime", "arrays",
        "ops", "tracing", "checkpoints", "export", "onnx nn optim data testing", "cli", "__main__",
    ],
    "kgen.compiler": [
        "faults", "frontend", "planning", "gradients", "scheduling", "estimates", "numerics", "lowering",
        "product_advice", "advice selection", "pipeline", "graph",
    ],
    "kgen.runtime": [
        "scopes symbolic", "backends", "device", "discovery layout", "oracle simulator", "launch",
    ],
}  # fmt: skip
"""The parts of each package, from the lowest up. Those in one string do not import each other."""


def imported_modules(source, package):
    """What a module imports, by full name. A public name of `kgen` counts as the part that defines it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ("kgen.arrays" if alias.name == "kgen" else alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                is_public = module == "kgen" and height("kgen", alias.name) is None
                yield "kgen.arrays" if is_public else f"{module}.{alias.name}"


def height(package, part):
    return next((number for number, layer in enumerate(LAYERS[package]) if part in layer.split()), None)


def part_of(package, module):
    return module.removeprefix(f"{package}.").split(".")[0] if module.startswith(f"{package}.") else None


def upward_imports(source, module):
    found = set()
    for package in LAYERS:
        own = part_of(package, module)
        if own in (None, "__init__"):
            continue
        assert height(package, own) is not None, f"give {package}.{own} a place in LAYERS"
        for imported in imported_modules(source, module.rpartition(".")[0]):
            other = part_of(package, imported)
            if other not in (None, own) and (height(package, other) or 0) >= height(package, own):
                found.add(imported)
    return found


def test_imports_point_down():
    found = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        if upward := upward_imports(path.read_text(encoding="utf-8"), module):
            found[module] = upward
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import kgen",
        "from kgen import runtime",
        "from kgen import Array",
        "def f():\n from ...runtime.device import Device",
        "if TYPE_CHECKING:\n from kgen.compiler.lowering.team import Team",
        "from ..scheduling import schedule",
    ],
)
def test_an_upward_import_is_seen(source):
    assert upward_imports(source, "kgen.compiler.planning.stages")


def test_only_one_file_walks_the_stack():
    walkers = [path.name for path in PACKAGE.rglob("*.py") if "_getframe" in path.read_text(encoding="utf-8")]
    assert walkers == ["source.py"]
