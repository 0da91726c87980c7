"""The Python state that a function names in its own code: `rate`, `self.scale`, `options["rate"]`.

A replay is made only while each still holds what it did. What the functions that it calls read is not seen.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Path = tuple[str, str, tuple[tuple[bool, Any], ...]]
"""The scope of a variable, its name, then the attributes (True) and constant subscripts that follow."""

_SCOPES = {"LOAD_GLOBAL": "global", "LOAD_DEREF": "local"}


class Variables:
    def __init__(self, function: Any) -> None:
        self._args: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}
        if isinstance(function, functools.partial):
            function, self._args, self._keywords = function.func, function.args, function.keywords
        if not isinstance(function, types.FunctionType | types.MethodType):
            function = function.__call__
        if isinstance(function, types.MethodType):
            function, self._args = function.__func__, (function.__self__, *self._args)
        self._function = function if isinstance(function, types.FunctionType) else None
        self._paths = list(dict.fromkeys(_paths(function.__code__))) if self._function else []

    def readers(self, args: Sequence[Any], keywords: Mapping[str, Any], objects: list[Any]) -> list[Callable[[], Any]]:
        """Of the arguments, only `objects` and those that are bound to the function are looked into."""
        if (function := self._function) is None:
            return []
        code, known = function.__code__, {*map(id, (*objects, *self._args, *self._keywords.values()))}
        given = dict(zip(code.co_varnames[: code.co_argcount], (*self._args, *args), strict=False))
        given |= {**self._keywords, **keywords}
        cells = {name: types.CellType(value) for name, value in given.items() if id(value) in known}
        cells |= zip(code.co_freevars, function.__closure__ or (), strict=True)
        readers: list[Callable[[], Any]] = []
        for scope, name, steps in self._paths:
            if scope == "global" and name in function.__globals__:
                root: Callable[[], Any] = functools.partial(function.__globals__.get, name)
            elif scope == "local" and name in cells:
                root = functools.partial(_contents, cells[name])
            else:
                continue
            readers.append(functools.partial(_follow, root, steps) if steps else root)
        return readers


def _paths(code: types.CodeType) -> Iterator[Path]:
    """Each with all of its prefixes."""
    path: Path | None = None
    key: list[Any] = []
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        if op == "EXTENDED_ARG":
            continue
        if path and not key and op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            key = [value]
            continue
        if op in _SCOPES or "LOAD_FAST" in op:
            path = _SCOPES.get(op, "local"), value if isinstance(value, str) else value[-1], ()
        elif path and not key and op == "LOAD_ATTR":
            path = path[0], path[1], (*path[2], (True, value))
        elif path and key and (op == "BINARY_SUBSCR" or instruction.argrepr == "[]") and type(key[0]) in (int, str):
            path = path[0], path[1], (*path[2], (False, key[0]))
        else:
            path = None
        key = []
        if path:
            yield path
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _paths(inner)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _follow(root: Callable[[], Any], steps: Sequence[tuple[bool, Any]]) -> Any:
    """Runs none of the user's code, so a property reads as None."""
    value = root()
    for is_attribute, name in steps:
        if is_attribute:
            value = getattr(value, "__dict__", {}).get(name)
        elif type(value) is dict:
            value = value.get(name)
        else:
            is_there = type(value) in (list, tuple) and type(name) is int and -len(value) <= name < len(value)
            value = value[name] if is_there else None
    return value
