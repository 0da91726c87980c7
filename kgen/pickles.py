"""Private. Keeps pickles loadable wherever the code that they name has moved to.

A pickle names its classes and functions by module. New ones name the public packages, which do not move.
"""

import functools
import importlib
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_MOVED = {
    "kgen.kernel": "kgen",
    "kgen.ops.attending": "kgen.ops",
    "kgen.ops.indexing": "kgen.ops",
    "kgen.ops.pointwise": "kgen.ops.arithmetic kgen.ops.activations",
    "kgen.program": "kgen kgen.export.program",
    "kgen.runtime.array": "kgen.arrays.array",
    "kgen.runtime.autograd": "kgen",
    "kgen.runtime.autograd.history": "kgen",
    "kgen.runtime.cache": "kgen.runtime.launch.cache",
    "kgen.runtime.capturing": "kgen",
    "kgen.runtime.capturing.captured": "kgen.tracing.captured",
    "kgen.runtime.deferred": "kgen",
    "kgen.runtime.gpu": "kgen",
    "kgen.runtime.gpu.backend": "kgen.runtime.backends.backend",
    "kgen.runtime.gpu.profiling": "kgen",
    "kgen.runtime.interop": "kgen",
    "kgen.runtime.interop.pickling": "kgen.arrays.interop.pickling",
    "kgen.runtime.interop.wrapping": "kgen",
    "kgen.runtime.kernels": "kgen",
}
"""The modules that pickles of version 0.1 name, with their parents, and those that hold their contents now."""


class _MovedModules:
    """An importer of stand-ins for the modules that have moved. It is asked last, so it hides no real module."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_moved_attribute, _MOVED[module.__name__])


def _moved_attribute(homes: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that look through sys.modules ask for these.
        raise AttributeError(name)
    for module in map(importlib.import_module, homes.split()):
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(name)


def find_moved_modules() -> None:
    """Makes the old names of the modules that have moved importable."""
    sys.meta_path.append(_MovedModules())
    # To import this one would put a module in the place of the decorator of the same name.
    sys.modules["kgen.kernel"] = stand_in = ModuleType("kgen.kernel")
    _MovedModules().exec_module(stand_in)


def publish(package: str, names: Iterable[str]) -> None:
    """Makes pickles name these classes and functions by the public package that exports them."""
    for name in names:
        thing = getattr(sys.modules[package], name)
        if isinstance(thing, type | FunctionType) and thing.__qualname__ == name:
            thing.__module__ = package
