"""The function that `kg.capture` gives: it chooses between replaying a recording, making one, and a plain call."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import kgen as kg
from kgen.arrays import deferred
from kgen.arrays.array import Array
from kgen.arrays.autograd.history import Origin
from kgen.arrays.tracer import tracer
from kgen.runtime.device import Device
from kgen.source import warn
from kgen.tracing import trees
from kgen.tracing.arguments import Arguments, ForgottenHistory
from kgen.tracing.executor import Workspace
from kgen.tracing.recordings import Recording

_MOST_FORMS, _MOST_RECORDINGS = 128, 16
"""For how many forms of the arguments recordings are kept, and how many for each."""
_MOST_MISSES = 8
"""After this many calls in a row that find no recording, it warns, and most later calls are plain ones."""
_MOST_OBSTACLES = 3
"""The same holds after this many recordings in a row that cannot be replayed. The first ones may only set up state."""


class CaptureInfo(NamedTuple):
    """How often a captured function has been replayed, and how often recorded."""

    replays: int
    recordings: int


@dataclass(eq=False, slots=True)
class _Entry:
    """A recording, and the objects that it was given. They are kept alive, so that no other takes one's identity."""

    recording: Recording
    identities: Hashable
    objects: list[Any]


@dataclass(eq=False, slots=True)
class _FormCache:
    """The recordings for one form of the arguments, the last used first, and how the latest calls have fared."""

    entries: list[_Entry] = field(default_factory=list)
    misses: int = 0
    """How many calls in a row have not been replays."""
    obstacles: int = 0
    """How many recordings in a row could not be replayed."""
    cause: str = ""
    """Why the last call was no replay, for the warning."""
    gives_arrays: bool = False
    """Whether results stay on the device even for NumPy arguments, as they do if it uses any other array."""

    @property
    def is_hopeless(self) -> bool:
        return self.misses >= _MOST_MISSES or self.obstacles >= _MOST_OBSTACLES


class Captured:
    """A function whose launches are recorded once for each set of shapes, and then replayed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._captured, self._name = function, getattr(function, "__name__", type(function).__name__)
        self._forgotten = Origin(ForgottenHistory(self._name), 0)
        self._forms: dict[Hashable, _FormCache] = {}
        self._workspaces: dict[Device, Workspace] = {}
        self._lock = threading.RLock()
        self._replays = self._runs = 0
        self._has_warned = False

    def cache_info(self) -> CaptureInfo:
        """How many calls were replayed, and how many ran the function."""
        return CaptureInfo(self._replays, self._runs)

    def cache_clear(self) -> None:
        """Drops the recordings, and frees their memory."""
        with self._lock:
            self._forms.clear()
            self._workspaces.clear()
            self._replays = self._runs = 0

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<kgen captured {self._name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles the function without its recordings, which hold this process's memory."""
        from kgen.arrays.interop.pickling import looked_up

        return self._captured.__qualname__ if looked_up(self._captured) is self else (kg.capture, (self._captured,))

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if tracer.get():
            return self._captured(*args, **keywords)
        # Deferred work must be neither recorded with the function, nor overtaken by a replay's writes.
        deferred.launch_all()
        arguments = Arguments(args, keywords)
        with self._lock:
            form = self._forms.pop(arguments.form, None) or _FormCache()
            self._forms[arguments.form] = form  # The least recently used form is now the first.
            if len(self._forms) > _MOST_FORMS:
                del self._forms[next(iter(self._forms))]
            result = self._call(form, arguments)
        if not arguments.has_hosts:
            return result
        arguments.write_back(self._name)
        return _downloaded(result) if arguments.are_on_host and not form.gives_arrays else result

    def _call(self, form: _FormCache, arguments: Arguments) -> Any:
        """Replays the first recording that fits the call, or else runs the function."""
        cause = "an argument is a new object in each call"
        for entry in form.entries.copy():
            if entry.identities != arguments.identities:
                continue
            recording = entry.recording
            if changed := recording.changed_place():
                cause = changed.cause
                if changed.is_final:
                    self._drop_outdated()
            elif isinstance(storages := recording.inputs(arguments), str):
                cause = storages
            elif (values := recording.values(arguments)) is None:
                at = recording.fixed_at
                cause = f"Python needs the value of a scalar at {at}" if at else "a scalar decides a branch"
            else:
                if entry is not form.entries[0]:
                    form.entries.sort(key=lambda other: other is not entry)
                form.misses = form.obstacles = 0
                self._replays += 1
                return recording.replay(arguments, storages, values)
        if not form.obstacles:
            form.cause = cause
        return self._run(form, arguments)

    def _drop_outdated(self) -> None:
        """Frees the recordings that can never be replayed again, which may hold old weights."""
        for form in self._forms.values():
            form.entries = [entry for entry in form.entries if not entry.recording.is_outdated()]

    def _run(self, form: _FormCache, arguments: Arguments) -> Any:
        """Runs the function's Python. Once recording seems hopeless, it tries again ever more rarely."""
        self._runs += 1
        is_power_of_two = form.misses.bit_count() <= 1
        is_plain = form.is_hopeless and not is_power_of_two
        form.misses += 1
        if is_plain:
            return arguments.call(lambda args, keywords: self._captured(*args, **keywords), lambda scalar: scalar)[0]
        recording = Recording(self._captured, self._name, arguments, self._forgotten, self._workspace)
        result, recording.result = recording.result, None
        form.gives_arrays = recording.uses_other_arrays
        if recording.obstacle:
            form.obstacles, form.cause = form.obstacles + 1, recording.obstacle
        else:
            form.obstacles = 0
            form.entries.insert(0, _Entry(recording, arguments.identities, arguments.objects))
            del form.entries[_MOST_RECORDINGS:]
        if (form.is_hopeless or (recording.is_unwatchable and form.obstacles > 1)) and not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} is captured, but runs with no replay: {form.cause}", RuntimeWarning)
        return result

    def _workspace(self, device: Device) -> Workspace:
        if device not in self._workspaces:
            self._workspaces[device] = Workspace(device)
        return self._workspaces[device]


def _downloaded(result: Any) -> Any:
    """Gives the result with NumPy arrays in the place of kgen's."""
    leaves: list[Any] = []
    build = trees.builder_of(result, leaves)
    return build(leaf.numpy() if isinstance(leaf, Array) else leaf for leaf in leaves)
