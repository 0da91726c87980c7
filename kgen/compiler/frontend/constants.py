"""Compile-time constants: which objects may be one, how they are told apart, and whether they have been rebound."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Hashable
from types import CellType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kgen.errors import CompileError
from kgen.ir.types import DType

MISSING: Any = object()
IMMUTABLE = "Use a tuple, a NamedTuple or a frozen dataclass, or pass an array as a positional argument."
_PLAIN = int | str | bytes | DType | enum.Enum | np.dtype | EllipsisType | None


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.thing is other.thing


def constant_key(value: object, name: str = "a constant") -> Hashable:
    """Equal for two values only if they compile to the same program. A mutable one is refused."""

    def key(part: Any) -> Any:
        kind = type(part)
        if kind is float:
            return part.hex()
        if isinstance(part, _PLAIN):
            return kind, part
        if kind is FunctionType and not (part.__closure__ or part.__defaults__ or part.__kwdefaults__):
            # A lambda written in a call is a new object each time, but the same program.
            return _Identity(part.__code__), id(part.__globals__)
        if isinstance(part, tuple):
            return kind, *map(key, part)
        if isinstance(part, frozenset):
            return kind, frozenset(map(key, part))
        if isinstance(part, np.generic):
            return kind, part.tobytes()
        if isinstance(part, float | complex | slice | range):
            return kind, repr(part)
        if isinstance(part, functools.partial):
            return kind, key(part.func), key(part.args), key(tuple(part.keywords.items()))
        if kind is MethodType:
            return kind, key(part.__func__), key(part.__self__)
        if isinstance(part, FunctionType | ModuleType | type | np.ufunc) or _is_library_function(part):
            return _Identity(part)
        if dataclasses.is_dataclass(part) and kind.__dataclass_params__.frozen:
            return kind, *(key(getattr(part, field.name)) for field in dataclasses.fields(part))
        if isinstance(part, np.finfo | np.iinfo):
            return kind, part.dtype
        article = "an" if kind.__name__[0] in "aeiouAEIOU" else "a"
        relation = "is" if part is value else "holds"
        message = f"{name} {relation} {article} {kind.__name__}, which could change after the kernel is compiled"
        raise CompileError(message, remedy=IMMUTABLE)

    result: Hashable = key(value)
    return result


def _is_library_function(thing: object) -> bool:
    """Kernels, built-in functions and the like, but not an instance of a user's class, or a method of a list."""
    owner = getattr(thing, "__self__", None)
    named = hasattr(thing, "__kgen_function__") or hasattr(thing, "__name__")
    return callable(thing) and named and (owner is None or isinstance(owner, ModuleType | type))


class Guards:
    """All that a trace read from outside its arguments."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._attributes: dict[tuple[int, str], tuple[object, str, object]] = {}

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        """A global, or MISSING."""
        value = namespace.get(name, MISSING)
        self._entries[id(namespace), name] = namespace, name, value
        return value

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        if getattr(owner, name) is value:
            self._attributes[id(owner), name] = owner, name, value
        return value

    def cell(self, cell: CellType) -> Any:
        try:
            return self.attribute(cell, "cell_contents")
        except ValueError:
            return MISSING

    def hold(self) -> bool:
        for namespace, name, value in self._entries.values():
            if namespace.get(name, MISSING) is not value:
                return False
        try:
            for owner, name, value in self._attributes.values():
                if getattr(owner, name) is not value:
                    return False
        except (AttributeError, ValueError):
            return False
        return True
