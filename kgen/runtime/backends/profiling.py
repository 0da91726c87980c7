"""`kg.profile`: the time that each launch takes on its device."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import NamedTuple

from kgen.errors import Error
from kgen.runtime.backends.context import DeviceContext, profiles
from kgen.runtime.scopes import Scopes

_scopes = Scopes(profiles)


class Event(NamedTuple):
    """A launch, or on the CPU device a whole call. `start` is in seconds, by the device's own clock."""

    kernel: str
    dispatch: str
    schedule: str
    device: str
    start: float
    seconds: float


class KernelTime(NamedTuple):
    """One row of a profile: all the launches of a kernel."""

    kernel: str
    launches: int
    seconds: float


class Profile:
    """The times of the launches that this thread makes in a `with` block.

    The launches run one at a time, and the end of the block waits for them.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        """Each launch, with its `kernel`, `dispatch`, `schedule`, `device`, `start` and `seconds`."""
        self._contexts: set[DeviceContext] = set()

    def __enter__(self) -> Profile:
        if self in profiles.get():
            raise Error("this profile is open already", remedy="Nest another one: with kg.profile().")
        _scopes.enter((*profiles.get(), self), after_exit=self._collect)
        return self

    __exit__ = _scopes.exit

    def _collect(self) -> None:
        """Fetches the times from each device that ran a launch."""
        while self._contexts:
            self._contexts.pop().report_times()

    def _add(self, *fields: str, start: float, seconds: float) -> None:
        kernel, dispatch, schedule, device = fields
        self.events.append(Event(kernel, dispatch, schedule, device, start, seconds))

    @property
    def seconds(self) -> float:
        """The total time of all launches."""
        return sum(event.seconds for event in self.events)

    @property
    def kernels(self) -> list[KernelTime]:
        """A row of `kernel`, `launches` and `seconds` for each kernel, with the greatest time first."""
        times = defaultdict(list)
        for event in self.events:
            times[event.kernel].append(event.seconds)
        rows = [KernelTime(kernel, len(each), sum(each)) for kernel, each in times.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def __str__(self) -> str:
        rows, total = self.kernels, self.seconds
        width = max(len(name) for name in ("kernel", *(row.kernel for row in rows)))
        lines = [f"{'kernel':{width}}  launches       total        mean  share"]
        for kernel, launches, seconds in [*rows, KernelTime("all", len(self.events), total)]:
            times = f"{duration(seconds):>10}  {duration(seconds / max(launches, 1)):>10}"
            lines.append(f"{kernel:{width}}  {launches:8}  {times}  {seconds / (total or 1):5.0%}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens. Each device is a track that starts at 0."""
        import json

        from kgen.files import write_file

        origins: dict[str, tuple[int, float]] = {}
        records: list[dict[str, object]] = []
        for event in self.events:
            track, origin = origins.setdefault(event.device, (len(origins) + 1, event.start))
            times = {"ts": (event.start - origin) * 1e6, "dur": event.seconds * 1e6}
            details = {"dispatch": event.dispatch, "schedule": event.schedule}
            records.append({"name": event.kernel, "ph": "X", "pid": 1, "tid": track, **times, "args": details})
        for device, (track, _) in origins.items():
            records.append({"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": device}})
        write_file(path, json.dumps({"traceEvents": records, "displayTimeUnit": "ns"}))


def profile() -> Profile:
    """Makes a `Profile`, which times every launch inside its `with` block.

    After the block, print it for a table by kernel, or `save` it as a Chrome trace.
    """
    return Profile()


def duration(seconds: float) -> str:
    """Gives a time as text, in the unit that suits it."""
    if seconds >= 1:
        scale, unit = 1.0, "s"
    elif seconds >= 1e-3:
        scale, unit = 1e-3, "ms"
    else:
        scale, unit = 1e-6, "us"
    return f"{seconds / scale:.2f} {unit}" if seconds < 10 * scale else f"{seconds / scale:.1f} {unit}"
