"""Compile-time constants: which objects may be one, and how they are told apart."""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import enum
import functools
import struct
from collections.abc import Hashable
from types import EllipsisType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, cast

import numpy as np

from kgen.errors import CompileError
from kgen.ir.types import DType

IMMUTABLE = "Use a tuple, a NamedTuple or a frozen dataclass, or pass an array as a positional argument."
_PLAIN = frozenset({int, bool, str, bytes, DType, EllipsisType, NoneType})
_NUMBERS = (int, float, np.number)
_HOLD_VALUES = (int, float, complex, str, bytes, tuple, frozenset, list, set, dict)
"""A dataclass that derives from one of these is more than its fields."""

compared_by_identity: set[type] = set()
"""The classes whose instances some kernel has compared with `is`, which tells even equal ones apart."""


class _Identity:
    """A key that is equal only for the same object, which it keeps alive."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.thing is other.thing


class _Mutable(Exception):
    """Raised on finding a part of a constant that could change. That part is its argument."""


def constant_key(value: object, name: str = "a constant") -> Hashable:
    """A key that is equal for two values only if no kernel can tell them apart. A mutable value is refused."""
    try:
        return _key(value, None)
    except _Mutable as refusal:
        kind = type(refusal.args[0]).__name__
        article = "an" if kind[0] in "aeiouAEIOU" else "a"
        relation = "is" if refusal.args[0] is value else "holds"
        message = f"{name} {relation} {article} {kind}, which could change after the kernel is compiled"
        raise CompileError(message, remedy=IMMUTABLE) from None


def is_constant(value: object) -> bool:
    """Whether `constant_key` accepts a value."""
    try:
        _key(value, None)
    except _Mutable:
        return False
    return True


def snapshot(value: object) -> Hashable:
    """A key like that of `constant_key`, for any value. A mutable part is keyed by what it holds now."""
    return _key(value, frozenset())


def state_of(thing: object) -> dict[str, Any]:
    """The attributes that an instance holds itself, in its `__dict__` or in slots."""
    state = dict(getattr(thing, "__dict__", ()))
    for kind in type(thing).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    state[name] = slot.__get__(thing)
    return state


def _key(part: Any, around: frozenset[int] | None) -> Hashable:
    """The key of a constant, or of a part of one.

    If `around` is None, a mutable part raises _Mutable. Otherwise it has the `id` of each object that holds `part`, so
    that a cycle ends.
    """
    kind: Any = type(part)
    if kind in _PLAIN:
        return kind, part
    if kind is float:
        return struct.pack("d", part)
    if kind is tuple:
        return kind, *[_key(item, around) for item in part]
    if isinstance(part, _NUMBERS) and not issubclass(kind, _NUMBERS):
        # Capture and export stand in for numbers. To convert one tells them that its value matters.
        return _key(cast(Any, part.__class__)(part), around)
    if kind is FunctionType and not (part.__closure__ or part.__defaults__ or part.__kwdefaults__ or part.__dict__):
        # A lambda written in a call is a new object each time, but the same program.
        return _Identity(part.__code__), id(part.__globals__), part.__name__, part.__qualname__, part.__doc__
    if isinstance(part, FunctionType | ModuleType | type | np.ufunc | enum.Enum) or _is_library_function(part):
        return _Identity(part)
    if around is not None:
        if id(part) in around:
            return _Identity(part)
        around |= {id(part)}
    contents, fields = _contents(part, around)
    # An attribute that is not a field may be mutable, such as a table that `__post_init__` works out.
    holders = around or frozenset([id(part)])
    extras = [(name, _key(item, holders)) for name, item in state_of(part).items() if name not in fields]
    has_identity = kind in compared_by_identity or (dataclasses.is_dataclass(part) and kind.__eq__ is object.__eq__)
    return kind, contents, *extras, _Identity(part) if has_identity else None


def _contents(part: Any, around: frozenset[int] | None) -> tuple[Hashable, list[str]]:
    """The key of what an object is made of, and the names of the attributes that this covers."""

    def keys(*things: object) -> Hashable:
        return tuple(_key(thing, around) for thing in things)

    is_frozen = dataclasses.is_dataclass(part) and type(part).__dataclass_params__.frozen  # type: ignore[union-attr]
    if is_frozen and not isinstance(part, _HOLD_VALUES):
        names = [field.name for field in dataclasses.fields(part) if hasattr(part, field.name)]
        return keys(*(getattr(part, name) for name in names)), names
    match part:
        case np.generic():
            return (part.dtype, part.tobytes()), []
        # The built-in methods give the plain value, whatever a subclass takes to be equal.
        case int():
            return int.__int__(part), []
        case str():
            return str.__str__(part), []
        case bytes():
            return bytes.hex(part), []
        case np.dtype():
            # Equality leaves out the metadata.
            return (part, snapshot(part.metadata)), []
        case float() | complex():
            return struct.pack("dd", part.real, part.imag), []
        case tuple():
            return keys(*tuple.__iter__(part)), []
        case frozenset():
            # Equal sets may give their items in different orders.
            return keys(*part), []
        case slice() | range():
            return keys(part.start, part.stop, part.step), []
        case functools.partial():
            return keys(part.func, part.args, *part.keywords.items()), []
        case MethodType():
            return keys(part.__func__, part.__self__), []
        case np.finfo() | np.iinfo():
            return part.dtype, list(state_of(part))
        case _ if around is None:
            raise _Mutable(part)
        case list() | set() | collections.deque() | bytearray() | array.array():
            return keys(*part), []
        case collections.defaultdict():
            return keys(part.default_factory, *part.items()), []
        case dict() | MappingProxyType():
            return keys(*part.items()), []
        case np.ndarray():
            return (part.dtype, part.shape, part.tobytes()), []
    return None if state_of(part) else _Identity(part), []


def _is_library_function(thing: object) -> bool:
    """Whether something is a kernel, a built-in function or the like.

    A list's method is not, and nor is a dataclass.
    """
    if not callable(thing) or dataclasses.is_dataclass(thing):
        return False
    owner = getattr(thing, "__self__", None)
    named = hasattr(thing, "__kgen_function__") or hasattr(thing, "__name__")
    return named and (owner is None or isinstance(owner, ModuleType | type))
