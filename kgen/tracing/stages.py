"""The parts of a replay: runs of launches that the backend records once, and calls that Python must make each time."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.arrays.array import Array
from kgen.arrays.storage import Storage
from kgen.compiler.frontend import Trace
from kgen.compiler.graph.assign_buffers import DispatchUse
from kgen.compiler.graph.facts import fingerprint, with_function_of
from kgen.ir.graph import Buffer, Call, Operand, RunTimeScalar, View
from kgen.ir.index import Expr, total
from kgen.ir.plan import FLAG, MAX_ELEMENTS, Dispatch, Repeat
from kgen.ir.pointwise import storage_type
from kgen.ir.tensor import Scalar
from kgen.ir.thread import parameter_layout
from kgen.ir.types import DType, u8
from kgen.runtime.backends.backend import WORD_BYTES, Replay, Step, address_bytes
from kgen.runtime.backends.context import DeviceContext, profiles
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import CpuCall
from kgen.runtime.launch.checks import checks_of
from kgen.runtime.launch.facts import page_bytes
from kgen.runtime.launch.runner import UNIFORM_CODES, Launches, names_in, narrowed
from kgen.runtime.launch.traces import CONVERTERS, Traced
from kgen.tracing.plans import PlannedCall, Planner, layout_of_view, layouts_of
from kgen.tracing.scalars import evaluate

Values = dict[str, Any]
Memory = dict[Buffer, Allocation]
"""The memory of the buffers that are live in a run, but for the scratch that recorded launches share."""

_MOST_PREPARED = 64
"""For how many values of its symbols a direct call stays prepared."""


def label_of(call: Call) -> str:
    """Gives a call's name in a profile: its kernel's, or the ops and lines of a fused call."""
    return " + ".join(call.sources) if len(call.sources) > 1 else call.function.name


class DirectCall:
    """A call that Python makes in each run: on the oracle, of a tuned kernel, or with sizes that scalars decide."""

    def __init__(self, call: Call, planner: Planner, prepared: dict[Hashable, Any]) -> None:
        """Calls that are given the same `prepared` work out their launches once, if they are equal."""
        self.call, self._planner, self._device, self._prepared = call, planner, planner.device, prepared
        self.buffers = [*call.reads, *call.results]
        numbers = [(view.strides, view.offset) for view in call.views.values()]
        scalars = [repr(arg) for arg in call.args if not isinstance(arg, View)]
        self.kind = prepared.setdefault((fingerprint(call), *numbers, *scalars, label_of(call)), object())
        """The same object for calls that differ only in their buffers."""
        self._names = [*call.symbols, *(arg.name for arg in call.args if isinstance(arg, RunTimeScalar))]
        self._planned: dict[Hashable, PlannedCall] = {}

    def run(self, memory: Memory, values: Values) -> None:
        call = self.call
        for buffer in call.reads:
            if buffer not in memory:
                memory[buffer] = allocate(self._device, buffer, values)
        if call.runner is not None:
            memory.update(zip(call.results, self._run_kernel(memory, values), strict=True))
            return
        key = self.kind, *[repr(values[name]) for name in self._names]
        if key not in self._prepared:
            runs = [other for other in self._prepared if isinstance(other, tuple) and other[0] is self.kind]
            for old in runs[:-_MOST_PREPARED]:
                del self._prepared[old]
            self._prepared[key] = self._on_gpu(values) if self._device._context else self._on_oracle(values)
        args = [memory[arg.buffer] if isinstance(arg, View) else evaluate(arg, values) for arg in call.args]
        for buffer, (allocation, _) in zip(call.results, self._prepared[key](args), strict=True):
            memory[buffer] = allocation

    def _run_kernel(self, memory: Memory, values: Values) -> list[Allocation]:
        runner: Any = self.call.runner
        storages = {buffer: Storage(memory[buffer]) for buffer in self.call.reads}
        args = [
            Array(storages[arg.buffer], layout_of_view(arg, self._device, values))
            if isinstance(arg, View)
            else evaluate(arg, values)
            for arg in self.call.args
        ]
        return [array._stored().allocation for array in runner(args)]

    def _on_oracle(self, values: Values) -> Callable[[Sequence[Any]], Any]:
        """Prepares the call for the oracle, at these values of its symbols."""
        call, function = self.call, self.call.function
        if call.symbols:
            function = with_function_of(call, {size: Expr(size.evaluate(values)) for size in fingerprint(call).sizes})
        trace = Trace(dataclasses.replace(function, name=label_of(call)), {}, False, frozenset(), frozenset(), bool)
        return CpuCall(Traced(trace), self._device, layouts_of(call, self._device, values)).run

    def _on_gpu(self, values: Values) -> Callable[[Sequence[Any]], Any]:
        """Prepares the call's launches, at these values of its symbols."""
        layouts = layouts_of(self.call, self._device, values)
        scale = self._planner.scale_of(self.call, layouts, values)
        if scale not in self._planned:
            planned = self._planner.plan(self.call, values)
            self._planner.build([planned])
            self._planned[scale] = planned
        executable, own = self._planned[scale].executable, self._planned[scale].values(values)
        for check in executable.checks:
            check.enforce(own)
        launches = Launches(executable, layouts, own, (), label_of(self.call))
        return functools.partial(launches.run, scalars={})


def allocate(device: Device, buffer: Buffer, values: Values) -> Allocation:
    """Gives memory for a buffer, with any content."""
    size = buffer.bytes.evaluate(values)
    if context := device._context:
        return context.pool.take(context.pool.shelf(size))
    return Allocation(np.zeros(size // buffer.dtype.itemsize, storage_type(buffer.dtype)))


def is_recordable(planned: PlannedCall) -> bool:
    """Whether its launches are the same in every run, but for their uniforms."""
    varying = _varying(planned).keys()
    sizes = [*planned.executable.sizes, *_bounds(planned.shared.plan.steps)]
    return all(varying.isdisjoint(names_in(size)) for size in sizes)


def _bounds(steps: Sequence[Dispatch | Repeat]) -> Iterator[Expr]:
    """Yields the start and the stop of every repeat."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from (step.start, step.stop, *_bounds(step.steps))


def _varying(planned: PlannedCall) -> dict[str, Operand]:
    """The names in a plan whose values change from run to run."""
    items = planned.operands.items()
    return {name: x for name, x in items if isinstance(x, RunTimeScalar) or (isinstance(x, Expr) and x.terms)}


class CallGuard:
    """The checks that a recorded call needs before each replay: its asserts, and the limits of its sizes.

    It is false if the call needs none.
    """

    def __init__(self, planned: PlannedCall, values: Values) -> None:
        executable, self._planned = planned.executable, planned
        varying, limits = _varying(planned).keys(), executable.device.limits
        assert limits is not None
        self._checks = [check for check in executable.checks if not varying.isdisjoint(check.names)]
        ranges = (size for size in executable.plan.ranges if names_in(size) <= planned.operands.keys())
        self._ranges = [size for size in ranges if not varying.isdisjoint(names_in(size))]
        self._ends = []
        """For each view that a scalar moves, the byte at which it ends, and that at which its last binding ends."""
        for tensor, view in planned.call.views.items():
            last = view.offset + total((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True) if s.low >= 0)
            if last.terms and tensor.name in executable.last_pages:
                self._ends.append(
                    ((last + 1) * view.dtype.itemsize, executable.last_pages[tensor.name] + page_bytes(limits))
                )
        self.key = planned.shared, tuple(map(repr, planned.operands.items())), tuple(self._ends)
        """Equal for guards that check the same."""

    def __bool__(self) -> bool:
        return bool(self._checks or self._ranges or self._ends)

    def admits(self, values: Values) -> bool:
        own = self._planned.values(values)
        if not all(check.holds(own) for check in self._checks):
            return False
        if any(size.evaluate(own) > MAX_ELEMENTS for size in self._ranges):
            return False
        return all(end.evaluate(values) <= limit for end, limit in self._ends)


class DirectGuard:
    """The asserts of a direct call that scalars decide. It is false if there are none.

    They are checked before a replay starts, so that the function itself runs and raises in the right place.
    """

    def __init__(self, call: Call) -> None:
        pairs = zip(call.function.params, call.args, strict=True)
        self._scalars = [(p.name, CONVERTERS[p.kind], arg) for p, arg in pairs if isinstance(p, Scalar)]
        self._checks = [check for check in checks_of(call.function) if check.names and call.runner is None]

    def __bool__(self) -> bool:
        return bool(self._checks)

    def admits(self, values: Values) -> bool:
        own = values | {name: convert(evaluate(arg, values)) for name, convert, arg in self._scalars}
        return all(check.holds(own) for check in self._checks)


class _Launch(NamedTuple):
    """A step, with the buffer of each of its bindings. None is the error flag."""

    step: Step
    buffers: list[Buffer | None]


class RecordedCalls:
    """Consecutive calls whose launches the backend records once. Scalars reach them as patches to their uniforms."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._launches: list[_Launch] = []
        self._fields: dict[tuple[Operand, DType], int] = {}
        """The values that patches take, each with the number of its first word."""
        self._format = "<"
        self._has_faults = self._prints = False
        self._replay: Replay | None = None
        self._given: list[tuple[Buffer, Any]] = []
        self.buffers: list[Buffer] = []

    def add(self, planned: PlannedCall, values: Values) -> None:
        """Appends a call's launches. It raises what that call would with these values."""
        call, executable = planned.call, planned.executable
        own = planned.values(values)
        for check in executable.checks:
            check.enforce(own)
        launches = Launches(executable, layouts_of(call, executable.device, values), own, (), label_of(call))
        named: dict[str, Buffer | None] = {tensor.name: view.buffer for tensor, view in call.views.items()}
        named.update(zip((tensor.name for tensor in call.function.returns), call.results, strict=True), **{FLAG: None})
        slots = [named.get(name, Buffer(u8, (Expr(size),))) for name, size in launches.buffer_sizes.items()]
        for step in launches.unrolled({}):
            patched = step._replace(patches=self._patches(step, planned))
            self._launches.append(_Launch(patched, [slots[slot] for slot in step.slots]))
        self.buffers += (*call.reads, *call.results)
        self._has_faults |= bool(executable.plan.faults)
        self._prints |= executable.plan.prints

    def _patches(self, step: Step, planned: PlannedCall) -> list[tuple[int, int]]:
        shader, patches = step.dispatch.shader, []
        extents = {name: operand for name, operand in planned.operands.items() if isinstance(operand, Expr)}
        derived = {name: value.substitute(extents) for name, value in step.dispatch.values.items()}
        varying = _varying(planned) | {name: value for name, value in derived.items() if value.terms}
        for uniform, offset in zip(shader.uniforms, parameter_layout(shader)[0], strict=True):
            if uniform.name in varying:
                field = varying[uniform.name], uniform.dtype
                if field not in self._fields:
                    self._fields[field] = struct.calcsize(self._format) // WORD_BYTES
                    self._format += UNIFORM_CODES[uniform.dtype.name]
                for word in range(uniform.dtype.itemsize // WORD_BYTES):
                    patches.append((offset - address_bytes(shader) + WORD_BYTES * word, self._fields[field] + word))
        return patches

    def uses(self) -> Iterator[DispatchUse[Buffer]]:
        """Yields the buffers that each launch binds and writes."""
        for step, buffers in self._launches:
            pairs = [(b, own.access) for b, own in zip(buffers, step.dispatch.shader.buffers, strict=True) if b]
            yield DispatchUse([buffer for buffer, _ in pairs], [buffer for buffer, access in pairs if access != "read"])

    def forget(self) -> None:
        """Drops the backend's recording, whose memory is about to move."""
        self._replay = None

    def record(self, homes: Mapping[Buffer, tuple[Allocation, int]]) -> None:
        """Records the launches. `homes` has the memory and the first byte of each buffer that stays in one place."""
        context = self._context
        bound = dict.fromkeys(buffer for launch in self._launches for buffer in launch.buffers if buffer)
        given = [buffer for buffer in bound if buffer not in homes]
        fixed = list(dict.fromkeys(homes[buffer][0] for buffer in bound if buffer in homes))
        numbers: dict[Any, int] = {each: number for number, each in enumerate([*given, *fixed, None])}
        steps = []
        for step, buffers in self._launches:
            places = [homes[buffer] if buffer and buffer in homes else (buffer, 0) for buffer in buffers]
            starts = [first + own for (_, first), own in zip(places, step.starts or [0] * len(places), strict=True)]
            slots = [numbers[memory] for memory, _ in places]
            regions = {
                position: range(homes[buffer][1], homes[buffer][1] + buffer.bytes.constant)
                for position, buffer in enumerate(buffers)
                if buffer and buffer.role == "scratch" and buffer in homes
            }
            steps.append(step._replace(slots=slots, starts=tuple(starts) if any(starts) else None, regions=regions))
        self._given = [(b, None if b.bytes.terms else context.pool.shelf(b.bytes.constant)) for b in given]
        self._replay = context.backend.record(steps, len(given), [*(each.handle for each in fixed), context.flag])

    def run(self, memory: Memory, values: Values) -> None:
        context, replay = self._context, self._replay
        assert replay is not None
        handles = []
        for buffer, shelf in self._given:
            if buffer not in memory:
                memory[buffer] = context.pool.take(
                    context.pool.shelf(buffer.bytes.evaluate(values)) if shelf is None else shelf
                )
            handles.append(memory[buffer].handle)
        words = self._words(values) if self._fields else b""
        if self._has_faults:
            context.may_have_faulted = context.has_replayed = True
        if profiles.get():
            for step, arguments in zip(replay.steps, replay.launches(handles, words), strict=True):
                context.launch(step, arguments)
        elif replay.steps:
            replay.run(handles, words)
        if self._prints:
            context.raise_fault()

    def _words(self, values: Values) -> bytes:
        """Packs the values that the patches take in one run."""
        numbers = [evaluate(operand, values) for operand, _ in self._fields]
        try:
            return struct.pack(self._format, *numbers)
        except (struct.error, OverflowError):
            plain = (number.item() if isinstance(number, np.generic) else number for number in numbers)
            return struct.pack(self._format, *map(narrowed, plain, (dtype for _, dtype in self._fields)))
