"""Which libraries the watcher need not look into, and which built-in functions give the same answer every time."""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import io
import os
import random
import sys
import threading
import types
from collections.abc import Container
from typing import Any

import numpy as np

_TRUSTED = frozenset({
    # kgen reports its own state to the tracer, and these are what it runs on.
    "kgen", "numpy", "ml_dtypes", "wgpu", "vulkan", "cffi", "lark",
    # Nothing that these keep can change what a function computes.
    "abc", "builtins", "contextlib", "dataclasses", "enum", "functools", "importlib", "_frozen_importlib",
    "_frozen_importlib_external", "inspect", "logging", "re", "threading", "traceback", "typing", "warnings",
})  # fmt: skip
_WATCHED = ("kgen.nn", "kgen.data", "numpy.random")
"""The parts of trusted libraries that are watched all the same. They keep state that nothing reports."""

_PURE = frozenset({
    "builtins", "math", "cmath", "itertools", "collections", "numpy", "ml_dtypes", "re", "decimal", "unicodedata",
    "_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_json", "_operator", "_struct",
    "_string", "_thread", "_warnings", "_weakref", "types",
})  # fmt: skip
"""The modules whose built-in functions and methods depend on their arguments alone."""
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "__import__", "fromfile"})
_OUTPUTS = frozenset({"write", "flush", "__exit__"})
_READERS = {
    "numpy": ("load", "loadtxt", "genfromtxt", "fromregex", "memmap"),
    "kgen.checkpoints": ("load",),
    "kgen.ops.random": ("get_state",),
}
"""The functions and classes of trusted libraries that give what nothing reports: a file, or a stream's position."""
_INERT = frozenset({"logging", "threading", "_thread", "typing", "_abc", "operator", "decimal", "datetime", "re"})
"""The modules whose objects are constant, or hold nothing that a computation reads."""
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
"""CPython's bits for these in a type's `__flags__`."""
_STANDARD_FOLDERS = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


@functools.cache
def is_trusted(module: str | None) -> bool:
    """Whether the code of a module need not be watched."""
    name = module or ""
    return name.partition(".")[0] in _TRUSTED and not name.startswith(_WATCHED)


def is_trusted_class(kind: type) -> bool:
    """Whether a class is defined in a module whose code need not be watched."""
    return is_trusted(home_of(kind))


def is_watched(frame: types.FrameType, watched: Container[int]) -> bool:
    """Whether to watch a function that is entered, given the identities of the code that is watched already.

    The standard library counts only where such code calls it.
    """
    if is_trusted(frame.f_globals.get("__name__")):
        return False
    return not is_standard(frame) or (frame.f_back is not None and id(frame.f_back.f_code) in watched)


def is_library_entry(frame: types.FrameType, watched: Container[int]) -> bool:
    """Whether a function that is not watched, and is not kgen's, was called straight from code that is."""
    is_kgens = frame.f_globals.get("__name__", "").partition(".")[0] == "kgen"
    return not is_kgens and frame.f_back is not None and id(frame.f_back.f_code) in watched


def reads_any_attribute(frame: types.FrameType) -> bool:
    """Whether a trusted function, such as `dataclasses.asdict`, may read any attribute of its arguments."""
    return frame.f_globals.get("__name__") in ("dataclasses", "inspect")


def attributes_read_unseen(value: Any) -> list[str]:
    """Gives the attributes of an object that a trusted library's methods may read. kgen's own classes report theirs."""
    if isinstance(value, enum.Enum):
        return ["_value_"]
    if isinstance(value, threading.Event):
        return ["_flag"]
    libraries = {home_of(base).partition(".")[0] for base in type(value).__mro__ if is_written_in_python(base)}
    names = list(getattr(value, "__dict__", ())) if libraries & {"contextlib", "functools", "numpy"} else []
    if "contextlib" in libraries and "args" in names:
        # A context manager that decorates a function makes a new generator from `args` for each call.
        return [name for name in names if name != "gen"]
    return names


def is_context_decorator(function: types.FunctionType) -> bool:
    """Whether a function is the wrapper that a context manager makes when it is used as a decorator."""
    return function.__globals__ is vars(contextlib)


def is_single_dispatch(function: types.FunctionType) -> bool:
    """Whether a function was made by `functools.singledispatch`."""
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def is_library_namespace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of kgen's modules, a trusted library's or the standard library's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in _TRUSTED or package in sys.stdlib_module_names


def is_standard_module(value: Any) -> bool:
    """Whether a value is one of the standard library's modules."""
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in sys.stdlib_module_names


def is_standard(frame: types.FrameType) -> bool:
    """Whether a running function belongs to the standard library, or is a named tuple's constructor, which it wrote."""
    if str(frame.f_globals.get("__name__")).startswith("namedtuple_"):
        return True
    return frame.f_code.co_filename.startswith(_STANDARD_FOLDERS) and "-packages" not in frame.f_code.co_filename


def home_of(thing: Any) -> str:
    """The name of the module that defines a class or a function."""
    return str(getattr(thing, "__module__", ""))


def is_pure(builtin: Any) -> bool:
    """Whether a built-in function or method reads nothing but its arguments. To write to a stream is allowed."""
    owner = getattr(builtin, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        module = home_of(builtin)
        if builtin is os.fspath:
            return True
        return builtin.__name__ not in _IMPURE_BUILTINS and module.partition(".")[0] in (*_PURE, "None")
    kind = owner if isinstance(owner, type) else type(owner)
    definer = next((base for base in kind.__mro__ if builtin.__name__ in vars(base)), type)
    return builtin.__name__ in _OUTPUTS or home_of(definer).partition(".")[0] in _PURE


def name_of(builtin: Any) -> str:
    """Gives the name of a built-in function for a warning, such as "time.time"."""
    return f"{builtin.__module__}.{builtin.__name__}" if builtin.__module__ else str(builtin.__qualname__)


def reader_name(frame: types.FrameType) -> str | None:
    """Names a running function of a trusted library, if it reads what cannot be watched."""
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname.partition(".")[0]
    home = "numpy" if module.startswith("numpy.") else module
    return f"{home}.{name}" if name in _READERS.get(home, ()) else None


def is_written_in_python(kind: type) -> bool:
    """Whether a class keeps all the state that it adds in attributes, where it can be watched.

    A type that is written in C is told by being immutable, or by having a `__new__` of its own.
    """
    has_own_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not has_own_new


def is_cached_function(value: Any) -> bool:
    """Whether it is a user's function under `functools.cache`. A cached `partial` has `functools` for its home."""
    if not isinstance(value, functools._lru_cache_wrapper):
        return False
    return home_of(value) == "functools" or not is_trusted(home_of(value))


def is_table_of_links(part: Any, cached: Any) -> bool:
    """Whether a part of a bounded `lru_cache` is the dict in which it finds its entries."""
    if type(part) is not dict or part is vars(cached):
        return False
    return all(type(link).__name__ == "_lru_list_elem" for link in part.values())


def is_added_builtin(name: str) -> bool:
    """Whether a program has put something of its own under this name in `builtins`."""
    value = vars(builtins).get(name, len)
    is_stock = isinstance(value, types.BuiltinFunctionType | types.NotImplementedType | types.EllipsisType)
    return not is_stock and home_of(value) != "builtins"


def is_random_generator(value: Any) -> bool:
    """Whether it is one of Python's or NumPy's generators of random numbers, whose state `pickle` gives."""
    return type(value) in (random.Random, np.random.RandomState, np.random.Generator)


def is_output_stream(value: Any) -> bool:
    """Whether a value is a stream that a function can only print to."""
    if value is sys.stdout or value is sys.stderr:
        return True
    return isinstance(value, io.TextIOWrapper) and (value.closed or not value.readable())


def is_immutable(kind: type) -> bool:
    """Whether it is a class of the standard library whose instances never change."""
    return home_of(kind).partition(".")[0] in ("datetime", "decimal", "fractions", "pathlib")


def is_inert(kind: type) -> bool:
    """Whether the instances of a class hold nothing that can change a computation."""
    module = home_of(kind)
    if "cython_function" in kind.__name__:
        return True  # What it does is seen only where it calls back into Python.
    if module.startswith("numpy"):
        is_mutable = is_written_in_python(kind) or hasattr(kind, "__next__") or kind.__name__ == "ndarray"
        return not is_mutable and not module.startswith("numpy.random")
    is_descriptor = not is_written_in_python(kind) and hasattr(kind, "__get__")
    is_annotation = kind in (types.GenericAlias, types.UnionType)
    is_constant = module in _INERT and kind not in (threading.local, threading.Event)
    return is_constant or is_descriptor or is_annotation
