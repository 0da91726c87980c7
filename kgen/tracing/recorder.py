"""Listens while a captured function runs, and notes its kernel calls and the memory that they use."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.arrays.autograd.history import next_number
from kgen.arrays.storage import Storage
from kgen.errors import DeviceError
from kgen.ir.plan import MAX_ELEMENTS
from kgen.runtime.launch.runner import Launches, names_in
from kgen.runtime.layout import Layout
from kgen.runtime.symbolic import peek
from kgen.tracing.scalars import Tape

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.runtime.backends.context import DeviceContext
    from kgen.runtime.launch.calls import Call


@dataclass(eq=False, slots=True)
class Slot:
    """One storage, from its first use in a recording to its last. `size` is None if it was there before."""

    storage: Callable[[], Storage | None]
    size: int | None = None
    data: Any = None
    """What was uploaded to it."""
    is_written: bool = False


class View(NamedTuple):
    slot: Slot
    layout: Layout


class Note(NamedTuple):
    """A kernel call. Each argument is a View, a number or a Live; `made` is in the order of the call's own tensors."""

    call: Call
    launches: Launches | None
    args: list[Any]
    made: list[Slot]


class Recorder:
    """Holds no storage alive, so that memory is reused as in any other call."""

    def __init__(self, name: str) -> None:
        self.name, self.tape = name, Tape()
        self.first_step = next_number()
        """Steps of a history with greater numbers were made while it listened."""
        self.notes: list[Note] = []
        self.slots: list[Slot] = []
        self.link: DeviceContext | None = None
        self._by_storage: weakref.WeakKeyDictionary[Storage, Slot] = weakref.WeakKeyDictionary()
        self._guards: dict[object, Any] = {}

    def slot(self, storage: Storage) -> Slot:
        if (slot := self._by_storage.get(storage)) is None:
            slot = self._by_storage[storage] = Slot(weakref.ref(storage))
            self.slots.append(slot)
        return slot

    def made(self, storage: Storage, size: int) -> None:
        self.slot(storage).size = size

    def uploaded(self, storage: Storage, data: Any) -> None:
        slot = self.slot(storage)
        slot.size, slot.data = data.nbytes, data.copy()

    def note(self, call: Call, launches: Launches | None, args: Sequence[Any], results: list[Array]) -> None:
        """Notes a call that has run."""
        if self.notes and call.device._context is not self.link:
            message = f"{self.name} is captured, and uses both {self.notes[0].call.device.name} and {call.device.name}"
            raise DeviceError(message, remedy="Capture a function for each device.")
        self.link, traced = call.device._context, call.traced
        noted = [arg if self.tape.owns(arg) else peek(arg) for arg in args]
        for n in traced.tensors:
            noted[n] = View(self.slot(args[n]._stored()), args[n]._layout)
            noted[n].slot.is_written |= n in traced.written
        made = [self.slot(result._stored()) for result in results]
        for slot, result, tensor in zip(made, results, traced.function.returns, strict=True):
            if tensor in traced.function.made:
                slot.size = result.nbytes
        if launches is not None:
            returned = {place: slot for (place, layout), slot in zip(launches._results, made, strict=True) if layout}
            made = [returned.get(n) or Slot(lambda: None) for n in range(len(launches._shelves))]
            for slot, shelf in zip(made, launches._shelves, strict=True):
                slot.size = shelf.size
        self.notes.append(Note(call, launches, noted, made))
        if any(map(self.tape.owns, args)):
            self._guard(call, [(n, args[n]) for n, _, _ in traced.scalars])

    def _guard(self, call: Call, scalars: list[tuple[int, Any]]) -> None:
        """A replay must pass the call's asserts, and have its sizes."""
        live = frozenset(call.traced.names[n] for n, value in scalars if self.tape.owns(value))
        if (call, live) not in self._guards:
            self._guards[call, live] = _sizer(call, live)
        if guard := self._guards[call, live]:
            self.tape.guard(guard, *(value for _, value in scalars))


def _sizer(call: Call, live: frozenset[str]) -> Callable[..., Any] | None:
    """From a call's scalars to the sizes that the `live` ones decide. It raises what the call would."""
    traced, symbols = call.traced, call.symbols
    checks = [check for check in call.checks if check.names & live]
    sizes, ranges = ([e for e in exprs if names_in(e) & live] for exprs in call.sizes())
    if not (checks or sizes or ranges or any(name in live for name, *_ in traced.integer_limits)):
        return None
    positions, known = [n for n, _, _ in traced.scalars], {*symbols, *traced.names}
    # A size that changes from round to round of a repeat is the same only for the same scalars.
    exact = sorted(
        {name for size in (*sizes, *ranges) if not names_in(size) <= known for name in names_in(size) & live}
    )
    sizes, ranges = ([e for e in exprs if names_in(e) <= known] for exprs in (sizes, ranges))

    def sizer(*scalars: Any) -> list[object]:
        values = traced.scalar_values(dict(zip(positions, scalars, strict=True)))
        if not (checks or sizes or ranges or exact):
            return []
        values |= symbols
        for check in checks:
            check.enforce(values)
        fits = [size.evaluate(values) <= MAX_ELEMENTS for size in ranges]
        return [*fits, *(size.evaluate(values) for size in sizes), *(values[name] for name in exact)]

    return sizer
