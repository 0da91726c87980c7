"""Finds the driver's objects whose Python owners are gone, so that a backend can destroy them at a safe time."""

import weakref
from typing import Any, Generic, TypeVar

_Handle = TypeVar("_Handle")


class Orphans(Generic[_Handle]):
    """The handles of a backend's objects, each watched through the Python object that owns it.

    A `__del__` would not do: it may run on any thread, at exit or in a forked child, and it swallows what a signal
    handler raises. Here an owner's death only appends to a list.
    """

    def __init__(self) -> None:
        self._handles: dict[weakref.ref[Any], _Handle] = {}
        self._dead: list[weakref.ref[Any]] = []

    def __len__(self) -> int:
        """Counts the handles that have not been taken, whether their owners live or not."""
        return len(self._handles)

    def watch(self, owner: object, handle: _Handle) -> None:
        self._handles[weakref.ref(owner, self._dead.append)] = handle

    @property
    def has_any(self) -> bool:
        return bool(self._dead)

    def take(self) -> list[_Handle]:
        """Gives up the handles whose owners are gone."""
        taken = []
        while self._dead:
            taken.append(self._handles.pop(self._dead.pop()))
        return taken

    def take_all(self) -> list[_Handle]:
        """Gives up every handle, for a device that is closing."""
        taken, self._handles, self._dead = list(self._handles.values()), {}, []
        return taken
