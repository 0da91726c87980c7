"""Runs plans. All that follows from the layouts of the arguments is worked out once, in `Launches`."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kgen.errors import DeviceError, ShapeError
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.plan import FAULT_BASE, FLAG, MAX_ELEMENTS, Binding, Dispatch, OffsetBinding, Plan, Repeat
from kgen.ir.pointwise import evaluate_leaf
from kgen.ir.tensor import Tensor
from kgen.ir.thread import Shader, parameter_layout
from kgen.ir.types import DType, u32
from kgen.runtime.backends.backend import BUFFER_GRAIN, WORD_BYTES, Step, address_bytes
from kgen.runtime.backends.context import is_in_library, profiles
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.launch.checks import checks_of
from kgen.runtime.launch.facts import page_bytes
from kgen.runtime.layout import Layout, check_fits, layout_of
from kgen.source import note_site

UNIFORM_CODES = {"f32": "f", "i32": "i", "u32": "I", "i64": "q"}

Result = int | tuple[Allocation, Layout]
"""What a call returns: an argument, by its position, or a new tensor."""


class Outgrown(DeviceError):
    """A call is larger than its plan allowed for. A plan for its own sizes may still work."""


class Executable:
    """A plan, with its pipelines built on a device. `built` holds any that exist already."""

    def __init__(self, plan: Plan, device: Device, built: Mapping[Shader, Any] | None = None) -> None:
        assert device._context is not None
        self.plan, self.device, self.context = plan, device, device._context
        self.checks = checks_of(plan.function)
        self.fault_base = self.context.fault_base(plan.faults)
        dispatches = list(plan.dispatches())
        self.pipelines: dict[Shader, Any] = {}
        for shader in dict.fromkeys(dispatch.shader for dispatch in dispatches):
            with self.context.lock:
                self.pipelines[shader] = (
                    built[shader] if built and shader in built else self.context.backend.build(shader)
                )
        self.sizes = [*(e for t in plan.tensors for e in t.shape), *(e for d in dispatches for e in d.grid)]
        """The extents of its tensors and grids."""
        self.sizing_names = {name for size in (*plan.ranges, *self.sizes) for name in names_in(size)}
        """The symbols and scalars that decide buffers and grids."""
        self.offset_names = {b.offset for d in dispatches for b in d.bindings if isinstance(b, OffsetBinding)}
        self.sizing_names |= self.offset_names
        self.last_pages: dict[str, int] = {}
        """For each tensor that is bound in pages, the byte at which the last one starts."""
        for binding in (b for d in dispatches if not d.shader.addressed for b in d.bindings if not b.proved):
            self.last_pages[binding.tensor] = max(self.last_pages.get(binding.tensor, 0), binding.first_byte)


class Launches:
    """An executable, prepared for some layouts and for the values of the scalars among its `sizing_names`."""

    def __init__(
        self,
        executable: Executable,
        layouts: Mapping[str, Layout],
        symbols: Mapping[str, Any],
        scalars: Sequence[str],
        label: str = "",
    ) -> None:
        """`label` is what a profile calls it, if not by its function's name."""
        plan, device = executable.plan, executable.device
        assert device.limits is not None
        self._executable, self._context, self._limits = executable, executable.context, device.limits
        self._symbols = {**symbols, FAULT_BASE: executable.fault_base}
        self._scalars, self._label = frozenset(scalars), label or plan.function.name
        self._has_faults = bool(plan.faults)
        self._prints = plan.prints
        self._notes_site = any(map(is_in_library, plan.faults))
        self._depth = 0
        """How far up the stack the user's call was, the last time that it was noted."""
        self._counted_ranges = [size for size in plan.ranges if not names_in(size) <= symbols.keys()]
        """The sizes that depend on the counter of a repeat, and so are checked in each round."""
        self._check_ranges(plan.ranges, symbols)
        made = {tensor.name: self._layout(tensor) for tensor in plan.tensors}
        self._bytes = {name: _bytes_reached(layout) for name, layout in (*layouts.items(), *made.items())}
        # A page past the end of a smaller tensor is never touched, but it needs a buffer that no other binding writes.
        for binding in (b for dispatch in plan.dispatches() for b in dispatch.bindings):
            if (name := self._bound_name(binding)) != binding.tensor:
                made[name], self._bytes[name] = layout_of(device, u32, (BUFFER_GRAIN // WORD_BYTES,)), BUFFER_GRAIN
        self._bytes[FLAG] = WORD_BYTES
        self._check_pages()
        self._slots = {name: slot for slot, name in enumerate(self._bytes)}
        with self._context.lock:
            self._shelves = [self._context.pool.shelf(self._bytes[name]) for name in made]
        params = [param.name for param in plan.function.params]
        self._tensors = [params.index(name) for name in layouts]
        self._results = [
            (self._slots[t.name] - len(layouts), made[t.name]) if t.name in made else (params.index(t.name), None)
            for t in plan.function.returns
        ]
        self._steps = list(self._prepare(plan.steps))
        self._is_plain = all(isinstance(step, _Launch) and step.grid for step in self._steps)
        """Whether it has no repeats, and every grid is known."""
        self._plain = [
            (step, *step.grid, step.dispatch.estimate.seconds_for(math.prod(step.grid)))
            for step in self._steps
            if isinstance(step, _Launch) and step.grid and min(step.grid) > 0
        ]

    @property
    def buffer_sizes(self) -> Mapping[str, int]:
        """The bytes that each slot needs, by the name of its tensor, in the order of the slots."""
        return self._bytes

    def run(self, args: Sequence[Any], scalars: dict[str, Any]) -> list[Result]:
        """Queues the launches. Tensor arguments are Allocations, and a written one is passed only once."""
        context = self._context
        # These are loops, since a comprehension costs a call of its own before Python 3.12.
        handles = []
        for position in self._tensors:
            handles.append(args[position].handle)
        allocations = []
        with context.lock:
            for shelf in self._shelves:
                allocation = context.pool.take(shelf)
                allocations.append(allocation)
                handles.append(allocation.handle)
            if self._has_faults:
                context.may_have_faulted = True
                if self._notes_site:
                    self._depth = note_site(context.sites, self._executable.fault_base, self._depth)
            handles.append(context.flag)
            if self._is_plain and not profiles.get():
                for plain, x, y, seconds in self._plain:
                    buffers = []
                    for slot in plain.slots:
                        buffers.append(handles[slot])
                    uniforms = plain.pack(scalars) if plain.late else plain.uniforms
                    context.backend.launch(plain.pipeline, buffers, plain.starts, uniforms, x, y, seconds)
            else:
                for step in self.unrolled(scalars):
                    context.launch(step, step.arguments(handles))
            if self._prints:
                context.raise_fault()
        results: list[Result] = []
        for place, layout in self._results:
            results.append(place if layout is None else (allocations[place], layout))
        return results

    def unrolled(self, values: dict[str, Any], steps: Sequence[_Launch | _Loop] | None = None) -> Iterator[Step]:
        """Yields every launch for these scalars. Slots number the arguments, the plan's tensors, then the flag."""
        name = self._label
        for step in self._steps if steps is None else steps:
            if isinstance(step, _Loop):
                repeat, known = step.repeat, self._symbols | values
                for count in range(repeat.start.evaluate(known), repeat.stop.evaluate(known), repeat.step):
                    known[repeat.counter] = count
                    self._check_ranges(self._counted_ranges, known)
                    yield from self.unrolled(values | {repeat.counter: count}, step.steps)
                continue
            x, y = step.grid or self._grid(step.dispatch, self._symbols | values)
            if x > 0 and y > 0:
                dispatch, uniforms = step.dispatch, step.pack(values)
                seconds = dispatch.estimate.seconds_for(x * y)
                yield Step(name, dispatch, step.pipeline, step.slots, step.starts, uniforms, x, y, seconds=seconds)

    def _prepare(self, steps: Sequence[Dispatch | Repeat]) -> Iterator[_Launch | _Loop]:
        """Works out the slots, the uniforms and if it can the grid of each step."""
        for step in steps:
            if isinstance(step, Repeat):
                yield _Loop(step, list(self._prepare(step.steps)))
                continue
            launch = _Launch(step, self._executable.pipelines[step.shader], self._symbols, self._scalars)
            launch.slots = [self._slots[self._bound_name(binding)] for binding in step.bindings]
            starts = tuple(self._start(b) if self._bound_name(b) == b.tensor else 0 for b in step.bindings)
            launch.starts = starts if any(starts) else None
            if all(names_in(extent) <= self._symbols.keys() for extent in step.grid):
                launch.grid = self._grid(step, self._symbols)
            yield launch

    def _bound_name(self, binding: Binding) -> str:
        """Names the buffer of a binding: its tensor's, or a stand-in if the page lies past the tensor's end."""
        start = self._start(binding)
        is_absent = start and start >= self._bytes[binding.tensor]
        return f"{binding.tensor} from {start}" if is_absent else binding.tensor

    def _start(self, binding: Binding) -> int:
        """Gives the byte of its tensor at which a binding starts."""
        return binding.first_byte + (self._symbols[binding.offset] if isinstance(binding, OffsetBinding) else 0)

    def _layout(self, tensor: Tensor) -> Layout:
        """Gives the layout of one of the plan's own tensors."""
        device, shape = self._executable.device, tuple(max(0, e.evaluate(self._symbols)) for e in tensor.shape)
        check_fits(device, tensor.dtype, shape, f"the tensor {tensor.name} of {self._executable.plan.function.name}")
        return layout_of(device, tensor.dtype, shape)

    def _grid(self, dispatch: Dispatch, values: Mapping[str, Any]) -> tuple[int, int]:
        """Evaluates a dispatch's grid, and refuses one that is over the device's limit."""
        x, y = (extent.evaluate(values) for extent in dispatch.grid)
        if min(x, y) > 0 and max(x, y) > self._limits.max_groups:
            function, most = self._executable.plan.function, self._limits.max_groups
            # Once launches are queued, the call cannot start again.
            error = Outgrown if values is self._symbols else DeviceError
            raise error(f"{function.name} needs {x} by {y} workgroups, and max_groups is {most}", function.at)
        return x, y

    def _check_ranges(self, ranges: Sequence[Expr], values: Mapping[str, Any]) -> None:
        """Refuses an index space that is too large for an i32, among those that `values` decide."""
        for size in ranges:
            if names_in(size) <= values.keys() and (count := size.evaluate(values)) > MAX_ELEMENTS:
                function = self._executable.plan.function
                message = f"{function.name} would count to {count}, and kgen's indices end at {MAX_ELEMENTS}"
                raise ShapeError(message, function.at, "Split the work.")

    def _check_pages(self) -> None:
        """Refuses a tensor that is longer than the pages which the plan binds."""
        page, function = page_bytes(self._limits), self._executable.plan.function
        for name, last in self._executable.last_pages.items():
            if self._bytes[name] > last + page:
                message = f"{name} takes {self._bytes[name]} bytes in {function.name}, and max_binding_bytes is {page}"
                raise Outgrown(message, function.at, "Split the work, or use the Vulkan device.")


class _Launch:
    """A dispatch with its uniforms packed, but for the `late` ones, which are scalars and counters."""

    __slots__ = ("_fields", "_format", "dispatch", "grid", "late", "pipeline", "slots", "starts", "uniforms")
    slots: list[int]
    starts: tuple[int, ...] | None

    def __init__(self, dispatch: Dispatch, pipeline: Any, symbols: Mapping[str, Any], scalars: frozenset[str]) -> None:
        self.dispatch, self.pipeline = dispatch, pipeline
        self.grid: tuple[int, int] | None = None
        uniforms = dispatch.shader.uniforms
        symbols = {**symbols, **{name: value.evaluate(symbols) for name, value in dispatch.values.items()}}
        self.late = [(n, u.name) for n, u in enumerate(uniforms) if u.name in scalars or u.name not in symbols]
        self._format = _uniform_format(dispatch.shader)
        self._fields = [0 if u.name in scalars else symbols.get(u.name, 0) for u in uniforms]
        self.uniforms = self._format.pack(*self._fields)

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Packs the uniforms, with the late ones taken from `values`."""
        fields = self._fields.copy()
        for place, name in self.late:
            fields[place] = values[name]
        try:
            return self._format.pack(*fields)
        except (struct.error, OverflowError):
            for place, name in self.late:
                fields[place] = narrowed(values[name], self.dispatch.shader.uniforms[place].dtype)
            return self._format.pack(*fields)


class _Loop:
    """A repeat, with its steps prepared."""

    def __init__(self, repeat: Repeat, steps: list[_Launch | _Loop]) -> None:
        self.repeat, self.steps = repeat, steps


def narrowed(value: Any, dtype: DType) -> Any:
    """Converts a scalar that `struct` refuses to pack, as a uniform of `dtype` would hold it."""
    return evaluate_leaf(Node("scalar", dtype, attrs={"name": "value"}), {"value": value}).item()


def _uniform_format(shader: Shader) -> struct.Struct:
    """Gives the struct that packs a shader's uniforms at their offsets."""
    text, end = "<", address_bytes(shader)
    for uniform, offset in zip(shader.uniforms, parameter_layout(shader)[0], strict=True):
        text += "x" * (offset - end) + UNIFORM_CODES[uniform.dtype.name]
        end = offset + uniform.dtype.itemsize
    return struct.Struct(text)


def names_in(value: Expr) -> set[str]:
    """Gives the names of the variables of an expression."""
    return {atom.text for atom in value.variables()}


def _bytes_reached(layout: Layout) -> int:
    """Gives how far into its storage a layout reaches."""
    return layout.reach[1] * layout.dtype.itemsize
