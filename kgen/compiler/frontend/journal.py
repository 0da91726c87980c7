"""Records writes to variables, lists and dicts, so that those of an arm or of a loop's round can be taken back."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.values import describe
from kgen.errors import Source

Container = dict[Any, Any] | list[Any]
"""A list, a dict, or the variables of a scope."""
PlaceKey = tuple[int, Any]
"""The `id` of a container, and a key in it."""


@dataclass(eq=False, slots=True)
class Change:
    """A write to one place, which is a variable or an item: what it held before, and where it was last written."""

    container: Container
    key: Any
    old: Any
    at: Source | None

    @property
    def name(self) -> str:
        return self.key if isinstance(self.key, str) else f"item {self.key} of {describe(self.container)}"


@dataclass(eq=False, slots=True)
class Log:
    """The changes that a stretch of code has made to the containers that existed before it began."""

    older: int
    """How many containers there were when it began."""
    run_time: str = ""
    """"loop" or "condition" if how often the rest of that code runs is known only at run time. Otherwise empty."""
    changes: dict[PlaceKey, Change] = field(default_factory=dict)
    has_reshaped: bool = False
    """Whether an older container has grown, shrunk or been reordered, which cannot be taken back."""


class Journal:
    """A stack of logs. Every write goes through it."""

    def __init__(self, graph: BodyGraph) -> None:
        self._graph = graph
        self.logs: list[Log] = []
        self._births: dict[int, tuple[int, object]] = {}

    def note(self, thing: Any) -> Any:
        """Records when a list, dict or set first appeared, and gives it back. One that is never noted counts as old."""
        if isinstance(thing, list | dict | set):
            self._births.setdefault(id(thing), (len(self._births), thing))
        return thing

    def is_older(self, container: object, log: Log) -> bool:
        """Whether a container was there before a log began."""
        birth = self._births.get(id(container))
        return birth is None or birth[0] < log.older

    def open(self, run_time: str = "") -> Log:
        """Begins a log inside the current one."""
        self.logs.append(Log(len(self._births), run_time))
        return self.logs[-1]

    def write(self, container: Container, key: Any, value: object) -> None:
        """Assigns `container[key] = value`, and logs the change."""
        old = container[key] if isinstance(container, list) else container.get(key, MISSING)
        self._record(Change(container, key, old, self._graph.at))
        container[key] = value

    def _record(self, change: Change) -> None:
        if self.logs and self.is_older(change.container, self.logs[-1]):
            self.logs[-1].changes.setdefault((id(change.container), change.key), change).at = change.at

    def keep(self) -> None:
        """Ends the innermost log. Its changes stay, and now belong to the log around it."""
        for change in self.logs.pop().changes.values():
            self._record(change)

    def rewind(self) -> None:
        """Ends the innermost log, and takes back its changes."""
        for change in self.logs.pop().changes.values():
            change.container[change.key] = change.old
            if change.old is MISSING:
                del change.container[change.key]

    def changes_since(self, log: Log) -> dict[PlaceKey, Change]:
        """The changes of an open log and of all those inside it, to containers that are older than it."""
        found: dict[PlaceKey, Change] = {}
        for inner in reversed(self.logs[self.logs.index(log) :]):
            found |= {key: change for key, change in inner.changes.items() if self.is_older(change.container, log)}
        return found

    def require_reshapable(self, container: object) -> None:
        """Refuses to let a container grow, shrink or be reordered by code that runs an unknown number of times."""
        logs = list(itertools.takewhile(lambda log: self.is_older(container, log), reversed(self.logs)))
        for log, outer in itertools.zip_longest(logs, logs[1:]):
            log.has_reshaped = True
            if log.run_time and any(each.run_time == "loop" for each in logs):
                self._graph.frames[-1].unroll()
            # The test of a `while` may be a condition on the whole round, though all elements agree on it.
            if log.run_time == "loop" or (log.run_time and outer and outer.run_time == "loop"):
                self._graph.fail(
                    f"{describe(container)} from outside a run-time loop cannot grow, shrink or be reordered in it",
                    "Store into a tensor, or give the range literal bounds so that it can be unrolled.",
                )
            if log.run_time:
                self._graph.fail(
                    f"{describe(container)} cannot grow, shrink or be reordered for only some elements",
                    "Assign to its items instead, or store into a tensor.",
                )
