"""What one run of a captured function leaves behind, and whether a later call may replay it."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.autograd.history import Origin, Piece, Step
from kgen.arrays.storage import Storage
from kgen.errors import CompileGradientError, ShapeError
from kgen.ir.types import DType
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.layout import Layout
from kgen.runtime.symbolic import peek
from kgen.tracing.recorder import Recorder, Slot
from kgen.tracing.replays import CpuReplay, GpuReplay
from kgen.tracing.trees import builder_of

_CONSTANTS = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, DType, Device, Enum)


class _Result(NamedTuple):
    slot: Slot
    layout: Layout
    array: weakref.ref[Array]
    is_detached: bool


class _Scalar(NamedTuple):
    place: int


class Forgotten(Step):
    """Stands for the history of a result, which a replay lacks. Without it, a gradient would be silently lost."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def pull(self, pieces: dict[int, list[Piece]]) -> NoReturn:
        remedy = "Call backward inside the captured function, or detach its result."
        raise CompileGradientError(
            f"{self._name} is captured, so no gradient flows back through its results", remedy=remedy
        )


class Recording:
    """Its slots are of four kinds.

    given       the storages of the arguments
    fresh       made by the function and held only by its result: each replay makes new ones
    kept        those that Python holds on to: closed over, or `left` behind by the function, like gradients. A replay
                uses the same memory, so the recording is of no use once Python drops one.
    scratch     the rest
    """

    def __init__(self, recorder: Recorder, given: list[Slot], outcome: list[Any], collects: bool) -> None:
        """`outcome` holds the only reference to the function's result, which is replaced by one built anew.

        Unless it `collects` garbage, which is slow, arrays that only cycles hold count as left behind.
        """
        self._recorder, self.tape, self.given = recorder, recorder.tape, given
        held = self._take_apart(outcome)
        self._tracked = [slot for slot in held if slot.size is not None and held[slot].origin and not held[slot].leaf]
        self._origin = Origin(Forgotten(recorder.name), 0)
        for slot in self._tracked:
            held[slot].origin = self._origin
        for slot in recorder.slots:
            if slot.size is None and slot.is_written and _forget_since(recorder.first_step, slot, self._origin):
                self._tracked.append(slot)
        made = [slot for slot in recorder.slots if slot.size is not None]
        if collects and self._find_left(made, held):
            gc.collect()
        self.left = self._find_left(made, held)
        self._fresh = [slot for slot in held if slot.size is not None and slot not in self.left]
        self.closed_over = [slot for slot in recorder.slots if slot.size is None and slot not in given]
        self._kept = self.closed_over + self.left
        self._dropped: list[object] = [slot for slot in self._kept if slot.storage() is None]
        self._watchers = [weakref.ref(s, self._dropped.append) for slot in self._kept if (s := slot.storage())]
        self._closed_over = {id(slot.storage()): slot for slot in self.closed_over}
        self._are_current = list({note.call.traced: note.call.is_current for note in recorder.notes}.values())
        self._leaves = [(s.storage, _gradient_state(s.storage())) for s in (*given, *self.closed_over) if _has_leaf(s)]
        self._written = [slot for slot in (*given, *self.closed_over) if slot.is_written] + self.left
        self._replay: CpuReplay | GpuReplay | None = None
        self.is_replayable = bool(recorder.notes) and all(
            result.layout.device._context is recorder.link for result in self._results if type(result) is _Result
        )
        outcome.append(self._rebuild(held.__getitem__, self.tape.values))

    def _take_apart(self, outcome: list[Any]) -> dict[Slot, Storage]:
        leaves: list[Any] = []
        self._build = builder_of(outcome.pop(), leaves)
        self._results: list[Any] = []
        held = {}
        for leaf in leaves:
            if isinstance(leaf, Array):
                slot = self._recorder.slot(leaf._stored())
                held[slot] = leaf._stored()
                self._results.append(_Result(slot, leaf._layout, weakref.ref(leaf), leaf._is_detached))
            elif self.tape.owns(leaf):
                self._results.append(_Scalar(leaf._place))
            elif isinstance(leaf, _CONSTANTS):
                self._results.append(peek(leaf))
            else:
                raise ShapeError(
                    f"{self._recorder.name} returns a {type(leaf).__name__}, which a replay cannot make",
                    remedy="Return kg.Arrays and numbers, alone or in tuples, lists, dicts and dataclasses.",
                )
        return held

    @staticmethod
    def _find_left(made: list[Slot], held: dict[Slot, Storage]) -> list[Slot]:
        """The slots whose storages have any other holder than `held`."""
        control = {"storage": Storage(Allocation(None))}
        alone = sys.getrefcount(control["storage"])
        return [s for s in made if (sys.getrefcount(held[s]) > alone if s in held else s.storage() is not None)]

    def _rebuild(self, storage_of: Callable[[Slot], Any], values: Sequence[Any]) -> Any:
        leaves = []
        for result in self._results:
            if type(result) is _Result:
                storage, array = storage_of(result.slot), result.array()
                if array is None or array._stored() is not storage:
                    array = Array(storage, result.layout, result.is_detached)
                leaves.append(array.copy() if result.slot in self.left else array)
            else:
                leaves.append(values[result.place] if type(result) is _Scalar else result)
        return self._build(iter(leaves))

    def is_stale(self) -> bool:
        if self._dropped:
            return True
        for is_current in self._are_current:
            if not is_current():
                return True
        for reference, (origin, gradient) in self._leaves:
            storage = reference()
            if storage and storage.leaf and (storage.origin is not origin or storage.leaf.grad is not gradient()):
                return True
        return False

    def uses(self, storage: Storage) -> bool:
        """Whether the function reached this storage other than by an argument."""
        return id(storage) in self._closed_over

    def clashes(self, given: Sequence[Storage]) -> bool:
        """Whether an argument is also kept, and written in either role. Launches were ordered as if it were not."""
        for slot, storage in zip(self.given, given, strict=True):
            other = self._closed_over.get(id(storage))
            if other and (other.is_written or slot.is_written):
                return True
        return bool(self.left) and any(slot.storage() is storage for slot in self.left for storage in given)

    def replay(self, given: Sequence[Storage], values: Sequence[Any]) -> Any:
        if self._replay is None:
            kept = {slot: storage for slot in self._kept if (storage := slot.storage())}
            notes, link = self._recorder.notes, self._recorder.link
            parts = notes, self.given, self._fresh, kept
            self._replay = GpuReplay(link, *parts) if link else CpuReplay(*parts)
        storages = dict(zip(self._fresh, self._replay.run(given, values), strict=True))
        storages.update(zip(self.given, given, strict=True))
        for slot in self._written:
            if storage := storages.get(slot) or slot.storage():
                storage.version += 1
        for slot in self._tracked:
            if storage := storages.get(slot) or (slot.storage() if slot.size is None else None):
                storage.origin = self._origin
        return self._rebuild(lambda slot: storages.get(slot) or slot.storage(), values)


def _forget_since(first_step: int, slot: Slot, forgotten: Origin) -> bool:
    """Replaces a history that the function gave to an array by writing to it, and says whether there was one."""
    storage = slot.storage()
    if not (storage and storage.origin and not storage.leaf and storage.origin.step.number > first_step):
        return False
    storage.origin = forgotten
    return True


def _has_leaf(slot: Slot) -> bool:
    return bool(getattr(slot.storage(), "leaf", None))


def _gradient_state(storage: Any) -> tuple[object, Callable[[], object]]:
    """Whether a parameter is frozen, and which `.grad` it has, decide what a step launches."""
    gradient = storage.leaf.grad
    return storage.origin, (lambda: None) if gradient is None else weakref.ref(gradient)
