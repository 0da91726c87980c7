"""Private. Keeps pickles loadable wherever the code that they name has moved to.

A pickle names its classes and functions by module. New ones name only public modules, which do not move.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "kgen.runtime.array": "kgen.arrays.array",
    "kgen.runtime.kernels": "kgen.arrays.kernels",
    "kgen.runtime.interop": "kgen.arrays.interop",
    "kgen.runtime.interop.pickling": "kgen.arrays.interop.pickling",
    "kgen.runtime.capturing": "kgen.tracing",
    "kgen.runtime.capturing.captured": "kgen.tracing.captured",
}
"""The modules that pickles of version 0.1 name, with their parents, and where their contents are now."""


def alias_moved_modules() -> None:
    """Makes the old names importable. Nothing is loaded until a pickle asks for it."""
    for old, new in _MOVED.items():
        alias = sys.modules[old] = ModuleType(old)
        vars(alias).update(__path__=[], __getattr__=functools.partial(_moved_attribute, new))


def _moved_attribute(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that look through sys.modules ask for these.
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def publish(package: str, *things: Any) -> None:
    """Makes pickles name these classes and functions by the public package that exports them."""
    for thing in things:
        thing.__module__ = package
