"""Turns noted calls into something that runs them again on other storages and scalars."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.kernels import run_call
from kgen.arrays.storage import Storage
from kgen.ir.thread import parameter_layout
from kgen.ir.types import DType
from kgen.runtime.backends.backend import Step
from kgen.runtime.backends.context import DeviceContext, profiles
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.launch.runner import UNIFORM_CODES, narrowed
from kgen.tracing.recorder import Note, Slot, View
from kgen.tracing.scalars import Live


class GpuReplay:
    """`given` slots get their storages from each call, and `fresh` ones new storages; `kept` ones stay as they are.

    All other slots are scratch, and share a few buffers that the replay holds.
    """

    def __init__(
        self, link: DeviceContext, notes: list[Note], given: list[Slot], fresh: list[Slot], kept: Mapping[Slot, Storage]
    ) -> None:
        self._context, self._has_faults = link, any(note.call.plan and note.call.plan.faults for note in notes)
        self._fields: dict[tuple[int, DType], int] = {}
        self._words = 0
        with link.lock:
            self._shelves = [link.pool.shelf(slot.size or 0) for slot in fresh]
            numbers = {slot: n for n, slot in enumerate([*given, *fresh, *kept])}
            self._held = self._share_scratch(notes, numbers)
            fixed = [storage.allocation.handle for storage in (*kept.values(), *self._held)] + [link.flag]
            flag = len(given) + len(fresh) + len(fixed) - 1
            steps = [step for note in notes for step in self._steps(note, numbers, flag)]
            self._replay = link.backend.record(steps, len(given) + len(fresh), fixed)
            self._uploads = []
            for slot, number in numbers.items():
                if slot.data is None or not slot.data.size:
                    continue
                if slot.is_written or slot in fresh or slot in kept:
                    self._uploads.append((number, slot.data))
                else:
                    link.backend.write(fixed[number - len(given) - len(fresh)], slot.data)
        self._pack = struct.Struct("<" + "".join(UNIFORM_CODES[dtype.name] for _, dtype in self._fields)).pack
        self._places = [place for place, _ in self._fields]

    def _share_scratch(self, notes: list[Note], numbers: dict[Slot, int]) -> list[Storage]:
        """Numbers the scratch slots. One takes over the buffer of another that is not used again."""
        pool, first = self._context.pool, len(numbers)
        last = {slot: n for n, note in enumerate(notes) for slot in _slots(note) if slot not in numbers}
        held: list[Storage] = []
        idle: dict[int, list[int]] = {}
        for n, note in enumerate(notes):
            own = {slot: pool.shelf(slot.size or 0) for slot in _slots(note) if slot in last}
            for slot, shelf in own.items():
                if slot not in numbers and slot.data is None and idle.get(shelf.size):
                    numbers[slot] = idle[shelf.size].pop()
                elif slot not in numbers:
                    numbers[slot] = first + len(held)
                    held.append(Storage(pool.take(shelf)))
            for slot, shelf in own.items():
                if last[slot] == n and slot.data is None:
                    idle.setdefault(shelf.size, []).append(numbers[slot])
        return held

    def _steps(self, note: Note, numbers: Mapping[Slot, int], flag: int) -> list[Step]:
        assert note.launches is not None
        traced, steps = note.call.traced, []
        slots = [numbers[slot] for slot in _slots(note)] + [flag]
        live = {name: note.args[n]._place for n, name, _ in traced.scalars if isinstance(note.args[n], Live)}
        for step in note.launches.unrolled(traced.scalar_values(note.args)):
            shader, patches = step.dispatch.shader, []
            skipped = 8 * len(shader.buffers) * shader.addressed
            for uniform, offset in zip(shader.uniforms, parameter_layout(shader)[0], strict=True):
                if uniform.name in live:
                    word, at = self._word(live[uniform.name], uniform.dtype), offset - skipped
                    patches += [(at + 4 * n, word + n) for n in range(uniform.dtype.itemsize // 4)]
            steps.append(step._replace(slots=[slots[slot] for slot in step.slots], patches=patches))
        return steps

    def _word(self, place: int, dtype: DType) -> int:
        if (place, dtype) not in self._fields:
            self._fields[place, dtype] = self._words
            self._words += dtype.itemsize // 4
        return self._fields[place, dtype]

    def run(self, given: Sequence[Storage], values: Sequence[Any]) -> list[Storage]:
        """Gives the fresh storages."""
        link = self._context
        try:
            words = self._pack(*[values[place] for place in self._places])
        except (struct.error, OverflowError):
            numbers = [value.item() if isinstance(value, np.generic) else value for value in values]
            words = self._pack(*[narrowed(numbers[place], dtype) for place, dtype in self._fields])
        with link.lock:
            fresh = [Storage(link.pool.take(shelf)) for shelf in self._shelves]
            buffers = [storage.allocation.handle for storage in (*given, *fresh)]
            for number, data in self._uploads:
                link.backend.write([*buffers, *self._replay.fixed][number], data)
            if self._has_faults:
                link.may_have_faulted = link.has_replayed = True
            if profiles.get():
                for step, arguments in zip(self._replay.steps, self._replay.launches(buffers, words), strict=True):
                    link.launch(step, arguments)
            else:
                self._replay.run(buffers, words)
        return fresh


class CpuReplay:
    """The oracle has no launches, so this repeats the calls."""

    def __init__(self, notes: list[Note], given: list[Slot], fresh: list[Slot], kept: Mapping[Slot, Storage]) -> None:
        self._notes, self._given, self._fresh, self._kept = notes, given, fresh, list(kept)
        last = {slot: n for n, note in enumerate(notes) for slot in _slots(note)}
        self._ending = [[s for s in _slots(note) if last[s] == n and s not in fresh] for n, note in enumerate(notes)]

    def run(self, given: Sequence[Storage], values: Sequence[Any]) -> list[Storage]:
        storages: dict[Slot, Any] = dict(zip(self._given, given, strict=True))
        for slot in self._kept:
            storages[slot] = storage = slot.storage()
            if storage and slot.data is not None:
                storage.allocation.handle = slot.data.copy()

        def storage_of(slot: Slot) -> Any:
            if slot not in storages:
                storages[slot] = Storage(Allocation(slot.data.copy()))
            return storages[slot]

        def argument(arg: Any) -> Any:
            if type(arg) is View:
                return Array(storage_of(arg.slot), arg.layout)
            return values[arg._place] if isinstance(arg, Live) else arg

        for note, ending in zip(self._notes, self._ending, strict=True):
            for slot, result in zip(note.made, run_call(note.call, list(map(argument, note.args))), strict=True):
                storages.setdefault(slot, result._stored()).allocation = result._stored().allocation
            for slot in ending:
                storages.pop(slot, None)
        return list(map(storage_of, self._fresh))


def _slots(note: Note) -> list[Slot]:
    return [arg.slot for arg in note.args if type(arg) is View] + note.made
