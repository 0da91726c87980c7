"""The places that hold a function's Python state, and the check that they still hold what a recording saw."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, NoneType
from typing import Any

import numpy as np

from kgen.arrays.autograd.history import Origin
from kgen.interrupts import is_from_signal_handler
from kgen.ir.types import DType
from kgen.runtime.device import Device
from kgen.runtime.symbolic import Placeholder
from kgen.tracing.bytecode import PathUse
from kgen.tracing.scalars import exact
from kgen.tracing.trees import item_setter

CONSTANTS = (NoneType, int, float, complex, str, bytes, range, np.generic, np.dtype, DType, Device, enum.Enum)
"""Values that hold no state and no memory to speak of."""


class _Missing:
    """The type of `MISSING`, which is what a place holds while it has no value."""


MISSING = _Missing()


@dataclass(eq=False, slots=True)
class Place:
    """A variable, an attribute or an item, and the value that it had before the function could change it.

    `read` is made of built-in functions alone, so it is quick, and runs none of the user's code.
    """

    name: str
    holder: Any
    key: Any
    read: Callable[[], Any]
    assign: Callable[[Any, Any], None]
    """Stores a value under a key of the holder."""
    before: Any
    use: PathUse

    def now(self) -> Any:
        """Gives the value that it holds now."""
        try:
            return self.read()
        except (IndexError, ValueError) as error:  # A list is shorter, or a cell is empty.
            if is_from_signal_handler(error):
                raise
            return MISSING

    def write(self, value: Any) -> None:
        """Sets its value, past any `__setattr__` or `__setitem__` of the user's. `MISSING` removes it."""
        if value is not MISSING:
            self.assign(self.key, value)
        elif isinstance(self.holder, dict):
            self.holder.pop(self.key, None)
        elif not isinstance(self.holder, list) and self.now() is not MISSING:
            delattr(self.holder, self.key)


def place_of(name: str, holder: Any, key: Any, use: PathUse) -> Place:
    """Makes the place of an item of a dict or a list, or of an attribute that a class, a cell or a slot holds."""
    read: Callable[[], Any]
    if isinstance(holder, dict):
        read, assign = functools.partial(dict.get, holder, key, MISSING), item_setter(holder)
    elif isinstance(holder, list):
        read, assign = functools.partial(list.__getitem__, holder, key), item_setter(holder)
    elif isinstance(holder, type):
        read, assign = functools.partial(vars(holder).get, key, MISSING), functools.partial(type.__setattr__, holder)
    else:
        read = functools.partial(getattr, holder, "cell_contents" if isinstance(holder, CellType) else key, MISSING)
        assign = functools.partial(object.__setattr__, holder)
    place = Place(name, holder, key, read, assign, None, use)
    place.before = place.now()
    return place


@dataclass(eq=False, slots=True)
class Summary:
    """Something about a container that is compared by value: its length, its keys, or the bytes of a NumPy array."""

    name: str
    holder: Any
    read: Callable[[], Any]
    before: Any
    restore: Callable[[], object] | None = None
    """Takes the container back to how it was, but for the items that have places of their own."""

    def has_changed(self) -> bool:
        return bool(self.read() != self.before)


def is_same(a: Any, b: Any) -> bool:
    """Whether no Python could tell two values apart, short of asking for their addresses."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Placeholder):
        return False
    if isinstance(a, int | float | complex | np.number | range):
        return exact(a) == exact(b)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, str | bytes | Origin) and a == b


def holds_no_memory(value: Any) -> bool:
    """Whether a value is so small that a recording which holds it may be kept after its place has moved on."""
    return (
        value is MISSING
        or isinstance(value, (*CONSTANTS, Origin))
        or (type(value) is tuple and all(map(holds_no_memory, value)))
    )


class ReplayGuards:
    """The places and summaries that a replay depends on."""

    def __init__(self, places: Sequence[Place], summaries: Sequence[Summary]) -> None:
        self._places, self._summaries = places, summaries
        self._readers = [place.read for place in places]
        self._values = [place.before for place in places]
        self._summary_readers = [summary.read for summary in summaries]
        self._summary_values = [summary.before for summary in summaries]

    def first_changed(self) -> Place | Summary | None:
        """Gives the first place or summary that is not as it was, or None.

        This runs before every replay, so the loops for the case of no change are all in C.
        """
        if list(map(operator.call, self._summary_readers)) != self._summary_values:
            return next(summary for summary in self._summaries if summary.has_changed())
        try:
            if all(map(operator.is_, map(operator.call, self._readers), self._values)):
                return None
        except (IndexError, ValueError) as error:
            if is_from_signal_handler(error):
                raise
        for number, place in enumerate(self._places):
            now = place.now()
            if not is_same(now, place.before):
                return place
            self._values[number] = now
        return None
