"""The Python state that a function can reach, with the value that each part of it had as a recording began."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from kgen.arrays.array import Array
from kgen.arrays.storage import Storage
from kgen.tracing import trees
from kgen.tracing.bytecode import PathUse
from kgen.tracing.places import Place, Summary, place_of


class Log(NamedTuple):
    """A list that the function appends to, and its length as the recording began."""

    name: str
    items: list[Any]
    length: int


class ReachableState:
    """The places of one recording. A `StateSearch` finds them while the function runs.

    Each `name` here is a path for a warning to show, such as `model.layers[0].scale`.
    """

    def __init__(self) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        """By the identity of the holder, and the key."""
        self.summaries: list[Summary] = []
        self.logs: dict[int, Log] = {}
        """The lists that are only appended to, by identity."""
        self.arrays: dict[Storage, list[tuple[str, Array]]] = {}
        """The arrays that were reached, each with its name."""
        self.held: set[int] = set()
        """The identities of the arrays that something other than a place leads to, such as a tuple."""
        self.objects: dict[int, tuple[str, Any]] = {}
        """All that was reached, by identity, each with its name."""
        self.integers: set[int] = set()
        """The integers that were reached. One may be the `id` of an array."""
        self.unwatchable: list[str] = []
        """Why the function may depend on more than the places, such as "it calls time.time"."""

    def watch(self, name: str, holder: Any, key: Any, use: PathUse) -> Place:
        """Watches one place, but not what it holds."""
        if (id(holder), key) not in self.places:
            self.places[id(holder), key] = place_of(name, holder, key, use)
        place = self.places[id(holder), key]
        place.use |= use
        return place

    def summarise(
        self, name: str, holder: Any, read: Callable[[], Any], restore: Callable[[], object] | None = None
    ) -> None:
        """Watches what `read` gives, which is compared by value. `restore` takes `holder` back to how it is now."""
        self.summaries.append(Summary(name, holder, read, read(), restore))

    def hold(self, name: str, value: Any) -> None:
        """Notes the arrays, lists and dicts in a value as known by their identity. It does not watch their content."""
        if isinstance(value, Array):
            self.held.add(id(value))
            if id(value) not in self.objects and value._storage is not None:
                self.arrays.setdefault(value._storage, []).append((name, value))
                self.objects[id(value)] = name, value
        elif isinstance(value, list | dict):
            self.objects.setdefault(id(value), (name, value))
        elif isinstance(value, tuple) or trees.is_frozen(value):
            for part in trees.parts_of(value) or ():
                self.hold(name, part)

    def undo(self) -> None:
        """Gives each container the members that it had, and each place its value."""
        for summary in self.summaries:
            if summary.restore and summary.has_changed():
                summary.restore()
        for _, log, length in self.logs.values():
            del log[length:]
        for place in self.places.values():
            if place.now() is not place.before:
                place.write(place.before)
