"""Writes docs/api.md from the docstrings of kgen's public names.

    python tools/api_reference.py

tests/test_api_reference.py fails while the page differs from what this would write.
"""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import kgen as kg
from kgen import data, language, nn, ops, optim, testing
from kgen.export.loading import LoadedProgram
from kgen.export.program import CompiledDispatch
from kgen.ir.types import DType
from kgen.onnx.model import Model
from kgen.runtime.backends.profiling import Profile
from kgen.tracing.captured import Captured

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"

OPENING = """\
# API reference

This page lists every public name with its docstring. The command `python tools/api_reference.py` writes
it, so edit the docstrings and not the page. The names are as these imports give them:

```python
import kgen as kg
from kgen import data, nn, ops, optim, testing
```
"""

MADE_BY_KGEN = (kg.Array, kg.Device, kg.Kernel, kg.Program, kg.Tensor, kg.Value)
"""The public classes whose constructors are private."""
RETURNED = (Captured, CompiledDispatch, DType, LoadedProgram, Model, Profile)
"""The classes that have no public name, but whose instances users get."""


class MissingDocstring(Exception):
    """A public name or member has no docstring."""


class Section(NamedTuple):
    """A part of the page: its title, the paragraph that opens it, and its functions and classes by their names."""

    title: str
    opening: str
    entries: dict[str, Any]


def sections() -> list[Section]:
    """The parts of the page, in order."""
    in_kernels = language.__all__
    values = [f"`kg.{name}`" for name in in_kernels if not callable(getattr(kg, name))]
    return [
        Section(
            "kgen",
            "Ordinary Python calls these, to make kernels and arrays, and to run, save and export them.",
            exported(kg, "kg", [name for name in kg.__all__ if name not in in_kernels]),
        ),
        Section(
            "Inside a kernel",
            "These functions work only inside a kernel, and [the language](language.md) shows how they fit together.\n"
            f"The element types and constants work anywhere: {', '.join(values)}.",
            exported(kg, "kg", in_kernels),
        ),
        Section(
            "kgen.ops",
            "These are ready-made functions of arrays. [Ops](ops.md) has the rules that all of them share.",
            exported(ops, "ops"),
        ),
        Section("kgen.ops.random", docstring(ops.random, "ops.random"), exported(ops.random, "ops.random")),
        Section("kgen.nn", docstring(nn, "nn"), exported(nn, "nn")),
        Section("kgen.optim", docstring(optim, "optim"), exported(optim, "optim")),
        Section("kgen.data", docstring(data, "data"), exported(data, "data")),
        Section("kgen.testing", docstring(testing, "testing"), exported(testing, "testing")),
        Section(
            "Objects that kgen returns",
            "These classes are not imported or constructed. You get their instances from the functions above.",
            {kind.__name__: kind for kind in RETURNED},
        ),
    ]


def exported(module: ModuleType, prefix: str, names: list[str] | None = None) -> dict[str, Any]:
    """A module's public functions and classes, or those among `names`, in alphabetical order."""
    ordered = sorted(names or module.__all__, key=lambda name: (name.lower(), name))
    return {f"{prefix}.{name}": getattr(module, name) for name in ordered if callable(getattr(module, name))}


def docstring(thing: Any, label: str) -> str:
    """The docstring that `thing` has of its own. One that it would inherit does not count."""
    if not thing.__doc__:
        raise MissingDocstring(f"{label} has no docstring")
    return inspect.cleandoc(thing.__doc__)


def parameters(function: Any) -> str:
    """A function's parameters in brackets, without `self` and the annotations."""
    given = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given if parameter.name != "self"]
    return str(inspect.Signature(bare))


@functools.cache
def attribute_docstrings(kind: type) -> dict[str, str]:
    """The strings that follow the attributes of a class, in its body or its `__init__`. Python does not keep them."""
    body = class_definition(kind).body
    initialisers = [node.body for node in body if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
    found = {}
    for statements in body, *initialisers:
        for assignment, following in itertools.pairwise(statements):
            match assignment, following:
                case ast.Assign([target]) | ast.AnnAssign(target), ast.Expr(ast.Constant(str(text))):
                    found[ast.unparse(target).removeprefix("self.")] = inspect.cleandoc(text)
    return found


def class_definition(kind: type) -> ast.ClassDef:
    """The syntax tree of a class.

    A public class gives its package as its `__module__`, so `inspect` would look for its source in the wrong file.
    """
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(kind.__name__) is kind:
            for node in ast.parse(inspect.getsource(module)).body:
                if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                    return node
    raise LookupError(f"no module defines {kind.__name__}")


def members(kind: type, label: str) -> Iterator[str]:
    """A list item for each public attribute, property and method that a class has, or takes from a private base."""
    private_bases = [base for base in kind.__mro__[1:] if base.__module__.startswith("kgen") and not is_public(base)]
    found: dict[str, tuple[str, str]] = {}
    for owner in *reversed(private_bases), kind:
        for name, member in vars(owner).items():
            if name.startswith("_"):
                continue
            if inspect.isfunction(member):
                found[name] = name + parameters(member), docstring(member, f"{label}.{name}")
            elif isinstance(member, property):
                found[name] = name, docstring(member, f"{label}.{name}")
        found |= {name: (name, text) for name, text in attribute_docstrings(owner).items() if not name.startswith("_")}
    for name in sorted(found, key=str.lower):
        usage, text = found[name]
        yield f"- `.{usage}`: {' '.join(text.split())}"


def is_public(kind: type) -> bool:
    """Whether a class has an entry of its own."""
    return any(getattr(module, kind.__name__, None) is kind for module in (kg, nn, optim, data, testing))


def heading(label: str, thing: Any) -> str:
    """The heading of an entry. The word "class" gives `kg.Device` another anchor than `kg.device`."""
    return f"class {label}" if inspect.isclass(thing) else label


def link(text: str, title: str) -> str:
    """A link to the heading `title`."""
    return f"[{text}](#{title.lower().replace('.', '').replace(' ', '-')})"


def entry(label: str, thing: Any) -> Iterator[str]:
    """The paragraphs that describe one function or class."""
    yield f"### {heading(label, thing)}"
    if not inspect.isclass(thing):
        yield f"`{label}{parameters(thing)}`"
        yield docstring(thing, label)
        return
    is_constructed = thing not in MADE_BY_KGEN + RETURNED and not issubclass(thing, BaseException)
    if is_constructed and inspect.isfunction(thing.__init__):
        yield f"`{label}{parameters(thing.__init__)}`"
    yield docstring(thing, label)
    bases = [base for base in thing.__mro__[1:] if is_public(base) or base in (ValueError, IndexError, AssertionError)]
    if bases:
        yield f"It is a subclass of {' and '.join(f'`{base.__name__}`' for base in bases)}."
    if items := list(members(thing, label)):
        yield "\n".join(items)


def page() -> str:
    """The text of docs/api.md."""
    parts = sections()
    paragraphs = [OPENING.rstrip(), "\n".join(f"- {link(part.title, part.title)}" for part in parts)]
    for part in parts:
        index = [link(label.rpartition(".")[2], heading(label, thing)) for label, thing in part.entries.items()]
        paragraphs += [f"## {part.title}", part.opening, ",\n".join(index)]
        for label, thing in part.entries.items():
            paragraphs += entry(label, thing)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
