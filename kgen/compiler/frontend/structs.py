"""Structs: tuples, named tuples, lists and dataclasses. Loops, branches and scans take them apart, item by item."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from kgen.compiler.frontend.constants import state_of
from kgen.compiler.frontend.limits import MAX_STEPS
from kgen.errors import CompileError
from kgen.ir.types import DType


class ChosenList(tuple[Any, ...]):
    """A read-only copy of whichever list each element chose at run time. A change to it could not reach that list."""

    __slots__ = ()


def read_only(thing: Any) -> Any:
    """`thing`, with each list in it as a `ChosenList`."""
    if (inside := items(thing)) is None:
        return thing
    parts = list(map(read_only, inside))
    return ChosenList(parts) if isinstance(thing, list) else rebuilt(thing, parts)


def items(thing: Any) -> Sequence[Any] | None:
    """The items of a struct, or None if `thing` is none. Those of a dataclass are all of its attributes."""
    if isinstance(thing, tuple):
        return tuple(tuple.__iter__(thing))
    if isinstance(thing, list):
        return thing
    return list(state_of(thing).values()) if _is_dataclass(thing) else None


def field_names(thing: Any) -> Sequence[str]:
    """The names of a struct's items, if they have any."""
    return list(state_of(thing)) if _is_dataclass(thing) else getattr(thing, "_fields", ())


def are_alike(a: Any, b: Any) -> bool:
    """Whether two things are structs whose items correspond. A plain tuple or list goes with any other sequence."""
    first, second = items(a), items(b)
    if first is None or second is None or len(first) != len(second):
        return False
    if _is_dataclass(a) or _is_dataclass(b):
        return type(a) is type(b) and field_names(a) == field_names(b)
    return type(a) is type(b) or not {type(a), type(b)}.isdisjoint({tuple, list})


def rebuilt(like: Any, new_items: Sequence[Any]) -> Any:
    """A struct of the same class as `like` with other items. None of the class's own code runs."""
    if isinstance(like, list):
        return list(new_items)
    if isinstance(like, tuple):
        return tuple.__new__(type(like), new_items)
    result = copy.copy(like)
    for name, item in zip(field_names(like), new_items, strict=True):
        object.__setattr__(result, name, item)
    return result


def leaves(thing: Any) -> list[Any]:
    """All that is inside nested structs and is no struct itself, in order."""
    found: list[Any] = []
    pending = [thing]
    for _ in range(MAX_STEPS):
        if not pending:
            return found
        top = pending.pop()
        if (inside := items(top)) is None:
            found.append(top)
        else:
            pending += reversed(inside)
    raise CompileError(f"this holds more than {MAX_STEPS:,} items, nested ones included")


def with_leaves(like: Any, new_leaves: Iterator[Any]) -> Any:
    """`like`, with the next of `new_leaves` in the place of each of its own."""
    inside = items(like)
    return next(new_leaves) if inside is None else rebuilt(like, [with_leaves(item, new_leaves) for item in inside])


def have_same_form(a: Any, b: Any) -> bool:
    """Whether two things are nested alike, so that their leaves correspond."""
    first, second = items(a), items(b)
    if first is None or second is None:
        return first is None and second is None
    return are_alike(a, b) and all(map(have_same_form, first, second))


def _is_dataclass(thing: Any) -> bool:
    return dataclasses.is_dataclass(thing) and not isinstance(thing, type | DType)
