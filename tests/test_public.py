"""The public names and their signatures are those in public_names.txt.

After a deliberate change, KGEN_UPDATE=1 rewrites that file. Removing or altering a line breaks users.
"""

import importlib
import inspect
import os
import re
from pathlib import Path

import pytest

import kgen as kg
from examples.kernels import matmul
from tests.support.devices import open_device

STORED = Path(__file__).with_name("public_names.txt")
ROOT = Path(__file__).parents[1]
MODULES = ["kgen", "kgen.ops", "kgen.ops.random", "kgen.nn", "kgen.optim", "kgen.data", "kgen.testing"]


def signature(function):
    """With no annotations, whose text depends on the versions of Python and NumPy."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(inspect.Signature([p for p in parameters if p.name != "self"])))


def members(label, kind, bases, instance=None):
    """What a class has of its own, or from a private base."""
    inherited = {name for base in kind.__mro__[1:] if base in bases for name in dir(base)} - set(vars(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kgen")]
    names = {name for base in ours for name in vars(base)} | set(getattr(instance, "__dict__", ()))
    for name in sorted(name for name in names - inherited if not name.startswith("_")):
        member = inspect.getattr_static(kind, name, None)
        yield f"{label}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def surface(instances, returned):
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
    }
    classes = {value for value in named.values() if inspect.isclass(value)}
    for label, value in named.items():
        if not inspect.isclass(value):
            yield label + (signature(value) if callable(value) else "")
            continue
        takes_arguments = value not in instances and inspect.isfunction(value.__init__)
        yield label + (signature(value.__init__) if takes_arguments else "")
        yield from members(label, value, classes, instances.get(value))
    for label, value in returned.items():
        yield from members(label, type(value), classes, value)


@pytest.fixture
def lines(tmp_path):
    with open_device("wgpu") as device, kg.profile() as profile:
        program = kg.compile(matmul)
        instances = [device, matmul, program, kg.asarray([1.0]), kg.Error("")]
        returned = {
            "kgen.capture(...)": kg.capture(lambda x: x),
            "kgen.compile(...).dispatches[0]": program.dispatches[0],
            "kgen.load_program(...)": kg.load_program(program.save(tmp_path)[-1]),
            "kgen.profile()": profile,
            "kgen.f32": kg.f32,
        }
    return list(surface({type(each): each for each in instances}, returned))


def test_the_public_names_are_the_stored_ones(lines):
    if os.environ.get("KGEN_UPDATE"):
        STORED.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    assert lines == STORED.read_text(encoding="utf-8").splitlines()


def test_every_other_package_says_that_it_is_private():
    others = [path for path in ROOT.glob("kgen/*/__init__.py") if f"kgen.{path.parent.name}" not in MODULES]
    others += [path for path in ROOT.glob("kgen/*.py") if not path.name.startswith("_")]
    assert [path for path in others if not path.read_text(encoding="utf-8").startswith('"""Private. ')] == []


def test_the_manual_lists_every_folder():
    manual = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [
        path.parent for pattern in ("*", "compiler/*", "runtime/*") for path in ROOT.glob(f"kgen/{pattern}/__init__.py")
    ]
    names = [f"`{folder.relative_to(ROOT / 'kgen').as_posix()}/" for folder in folders]
    assert [name for name in names if name not in manual] == []
