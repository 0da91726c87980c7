"""The function that `kg.capture` gives: it chooses between replaying a recording and making one."""

from __future__ import annotations

import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from kgen.arrays import conversion, deferred
from kgen.arrays.array import Array, asarray, download
from kgen.arrays.autograd.history import tracking
from kgen.arrays.storage import Storage
from kgen.arrays.tracer import listening
from kgen.errors import ShapeError
from kgen.runtime import discovery
from kgen.runtime.device import entered
from kgen.runtime.symbolic import peek
from kgen.tracing import trees
from kgen.tracing.recorder import Recorder
from kgen.tracing.recordings import Forgotten, Recording
from kgen.tracing.scalars import exact, is_scalar
from kgen.tracing.variables import Variables

_MOST_FORMS, _MOST_RECORDINGS = 64, 16
_PATIENCE = 8
"""So many calls in a row that cannot replay give a warning."""


class CaptureInfo(NamedTuple):
    replays: int
    recordings: int


@dataclass(eq=False, slots=True)
class _Entry:
    recording: Recording
    variables: list[tuple[Callable[[], Any], Any]]
    """How to read each variable that the function names, and what it held."""
    suspects: list[int]
    """Arguments that the function may also have closed over. The recording cannot tell the two roles apart."""
    is_trusted: bool
    """Not if it left arrays behind, until a second run has shown that they are no state that it set up or rebinds."""
    is_searched: bool = False


@dataclass(slots=True)
class _Form:
    """The recordings for one form of the arguments, the last used first."""

    objects: list[Any]
    """The arguments that the form knows by their identity."""
    entries: list[_Entry] = field(default_factory=list)
    misses: int = 0
    cause: str = ""


class Captured:
    """A function whose launches are recorded once for each set of shapes, and then replayed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._captured, self._name = function, getattr(function, "__name__", type(function).__name__)
        self._variables = Variables(function)
        self._forms: dict[Hashable, _Form] = {}
        self._left: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._replays = self._recordings = 0
        self._has_warned = False

    def cache_info(self) -> CaptureInfo:
        """How many calls were replayed, and how many ran the function."""
        return CaptureInfo(self._replays, self._recordings)

    def cache_clear(self) -> None:
        """Makes the next call run the function, as it must after a change in Python that the function reads."""
        with self._lock:
            self._forms.clear()
            self._replays = self._recordings = 0

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<kgen captured {self._name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy records anew, since recordings hold this process's memory."""
        from kgen.arrays.interop.pickling import looked_up

        return self._captured.__qualname__ if looked_up(self._captured) is self else (kg.capture, (self._captured,))

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if listening.get():
            return self._captured(*args, **keywords)
        # Deferred work must be neither recorded with the function, nor overtaken by a replay's writes.
        deferred.launch_all()
        leaves: list[Any] = []
        key: list[object] = [entered.get(), tracking.get()]
        trees.flatten((args, keywords) if keywords else args, leaves, key)
        hosts = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}
        stays = not hosts or _upload(leaves, hosts)
        numbers: dict[Storage, int] = {}
        scalars, objects = [], []
        for leaf in leaves:
            if isinstance(leaf, Array):
                key += leaf._layout, leaf.requires_grad, numbers.setdefault(leaf._stored(), len(numbers))
                # What a backward pass launches for an argument belongs to that very argument.
                storage = leaf._stored()
                step = storage.leaf or (leaf.requires_grad and storage.origin and storage.origin.step)
                if step and type(step) is not Forgotten:
                    key.append(step)
            elif is_scalar(leaf):
                scalars.append(peek(leaf))
                key.append(leaf.__class__)
            else:
                objects.append(leaf)
                key.append(_constant_key(leaf))
        given = list(numbers)
        with self._lock:
            form = self._form(tuple(key), objects)
            entry, values = self._find(form, given, scalars)
            if entry and entry.is_trusted and values is not None:
                form.misses, self._replays = 0, self._replays + 1
                recording = entry.recording
                result = recording.replay(given, values)
            else:
                recording, result = self._record(form, entry, (args, keywords), leaves, given)
        for n, host in hosts.items():
            if recording.given[numbers[leaves[n]._stored()]].is_written:
                _write_back(host, leaves[n], self._name)
        return result if stays or recording.closed_over else _downloaded(result)

    def _form(self, key: Hashable, objects: list[Any]) -> _Form:
        form = self._forms[key] = self._forms.pop(key) if key in self._forms else _Form(objects)
        if len(self._forms) > _MOST_FORMS:
            del self._forms[next(iter(self._forms))]
        return form

    def _find(self, form: _Form, given: list[Storage], scalars: list[Any]) -> tuple[_Entry | None, list[Any] | None]:
        for entry in form.entries.copy():
            recording = entry.recording
            if cause := _outdated(entry):
                form.entries.remove(entry)
                form.cause = cause
            elif recording.clashes(given) or (entry.suspects and self._is_ambiguous(form, entry, given)):
                form.cause = "an argument is also an array that it closes over"
            elif (values := recording.tape.run(scalars, rehearsal=not entry.is_trusted)) is None:
                at = recording.tape.fixed_at
                form.cause = (
                    f"Python needs the value of a scalar at {at}" if at else "a scalar decides a size or a branch"
                )
            else:
                if entry is not form.entries[0]:
                    form.entries.remove(entry)
                    form.entries.insert(0, entry)
                return entry, values
        return None, None

    def _is_ambiguous(self, form: _Form, entry: _Entry, given: list[Storage]) -> bool:
        firsts = [(entry.recording.given[n].storage(), given[n]) for n in entry.suspects]
        if not any(first is not None and first is not now for first, now in firsts):
            return False
        if not entry.is_searched:
            alive = {n: storage for n in entry.suspects if (storage := entry.recording.given[n].storage())}
            reached = trees.reached([self._captured, *form.objects], list(alive.values()))
            entry.suspects, entry.is_searched = [n for n in alive if alive[n] in reached], True
        return any(entry.recording.given[n].storage() not in (None, given[n]) for n in entry.suspects)

    def _record(
        self, form: _Form, before: _Entry | None, arguments: Any, leaves: list[Any], given: list[Storage]
    ) -> tuple[Recording, Any]:
        """`before` is an untrusted recording that these arguments fit."""
        recorder, self._recordings = Recorder(self._name), self._recordings + 1
        slots = list(map(recorder.slot, given))
        live = (recorder.tape.live(peek(leaf)) if is_scalar(leaf) else leaf for leaf in leaves)
        args, keywords = trees.replaced(arguments, live)
        readers = self._variables.readers(args, keywords, form.objects)
        first = [_identity(read()) for read in readers]
        outer = listening.get()
        try:
            listening.set(recorder)
            outcome = [self._captured(*args, **keywords)]
            deferred.launch_all()
        finally:
            recorder.tape.is_open = False
            listening.set(outer)
        recording = Recording(recorder, slots, outcome, collects=form.misses < _PATIENCE // 2)
        if recording.is_replayable:
            # A variable that the function rebinds itself, such as a count of its runs, would outdate every recording.
            variables = [(r, r()) for r, was in zip(readers, first, strict=True) if _identity(r()) == was]
            suspects = [n for n in range(len(given)) if not any(_clears(e, n, given[n]) for e in form.entries)]
            self._keep(form, before, _Entry(recording, variables, suspects, not recording.left))
        return recording, outcome[0]

    def _keep(self, form: _Form, before: _Entry | None, entry: _Entry) -> None:
        recording = entry.recording
        if before:
            form.entries.remove(before)
            self._left.update(storage for slot in before.recording.left if (storage := slot.storage()))
            entry.is_trusted |= not any(map(recording.uses, self._left))
        if recording.is_stale() or (before and not entry.is_trusted):
            form.cause = "it replaces an array that it reads, where a replay needs an update in place"
        self._left = weakref.WeakSet(storage for slot in recording.left if (storage := slot.storage()))
        form.entries = [entry, *form.entries[: _MOST_RECORDINGS - 1]]
        form.misses += 1
        if form.misses == _PATIENCE and not self._has_warned:
            self._has_warned = True
            message = f"{self._name} is captured, but has run {_PATIENCE} times in a row with no replay: {form.cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _clears(entry: _Entry, position: int, storage: Storage) -> bool:
    """Whether an earlier recording, which had another argument there, shows that `storage` is not closed over."""
    recording = entry.recording
    was_given = any(slot.storage() is storage for slot in recording.given)
    return entry.is_searched and position in entry.suspects and not was_given and not recording.uses(storage)


def _outdated(entry: _Entry) -> str | None:
    for read, value in entry.variables:
        if (now := read()) is not value and _identity(now) != _identity(value):
            return "a variable or attribute that it reads is rebound between calls"
    if entry.recording.is_stale():
        return "an array that it uses is replaced, where a replay needs an update in place"
    return None


def _identity(value: Any) -> Hashable:
    return exact(peek(value)) if is_scalar(value) else id(value)


def _constant_key(value: Any) -> object:
    """An object that cannot be hashed is known by its identity."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _upload(leaves: list[Any], hosts: dict[int, Any]) -> bool:
    """Puts Arrays in the place of NumPy's, and says whether any argument was one already."""
    devices = [leaf.device for leaf in leaves if isinstance(leaf, Array)]
    uploaded: dict[int, Array] = {}
    for n, host in hosts.items():
        if id(host) not in uploaded:
            uploaded[id(host)] = asarray(host, device=devices[0] if devices else discovery.current_device())
        leaves[n] = uploaded[id(host)]
    return bool(devices)


def _write_back(host: Any, array: Array, name: str) -> None:
    if not host.flags.writeable:
        raise ShapeError(f"{name} writes to an argument that is read-only", remedy="Pass a copy.")
    conversion.write_back(host, conversion.to_elements(host, array.dtype, name), download(array))


def _downloaded(result: Any) -> Any:
    leaves: list[Any] = []
    build = trees.builder_of(result, leaves)
    return build(leaf.numpy() if isinstance(leaf, Array) else leaf for leaf in leaves)
