"""Guards: a record of what a trace read from outside its arguments.

The trace is reused only while all of that holds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any

from kgen.compiler.frontend.constants import snapshot
from kgen.interrupts import is_from_signal_handler

MISSING: Any = object()
"""Stands for a name that is not bound."""


class Guards:
    """Reads globals, attributes and the results of the user's Python, and remembers them for `hold`."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._attributes: dict[tuple[int, str], tuple[object, str, object]] = {}
        self._results: dict[Hashable, tuple[Callable[[], object], Hashable]] = {}

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        """Reads an entry of a dict, such as a global, or gives MISSING. It must stay the same object."""
        value = namespace.get(name, MISSING)
        self._entries[id(namespace), name] = namespace, name, value
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Reads an attribute. It must stay the same object, or an equal one if it is made afresh at each read."""
        value = getattr(owner, name)
        if getattr(owner, name) is value:
            self._attributes[id(owner), name] = owner, name, value
        else:
            self.result(getattr, (owner, name), {}, value)
        return value

    def cell(self, cell: CellType) -> Any:
        """Reads a variable of a closure, or gives MISSING."""
        try:
            return self.attribute(cell, "cell_contents")
        except ValueError:
            return MISSING

    def result(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], value: Any) -> None:
        """Notes that a call on constants gave `value`. It is made again at each check, since it may read anything."""
        call = functools.partial(function, *args, **keywords)
        self._results[snapshot(call)] = call, snapshot(value)

    def hold(self) -> bool:
        """Whether everything that was read is still as it was."""
        for namespace, name, value in self._entries.values():
            if namespace.get(name, MISSING) is not value:
                return False
        try:
            for owner, name, value in self._attributes.values():
                if getattr(owner, name) is not value:
                    return False
            for call, key in self._results.values():
                if snapshot(call()) != key:
                    return False
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            # A new trace meets the same error, and reports it at the user's line.
            return False
        return True
