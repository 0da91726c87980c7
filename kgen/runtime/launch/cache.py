"""The cache of one kernel's traces, plans and prepared calls."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.errors import DeviceError
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.plan import MAX_ELEMENTS, Fact, Facts
from kgen.ir.tensor import Hints
from kgen.runtime.backends.backend import WORD_BYTES
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import CompiledCall, CpuCall, GpuCall
from kgen.runtime.launch.facts import (
    ShapeHistory,
    Shapes,
    extents_of,
    literal_key,
    page_bytes,
    placement_of,
    unrolled_symbols,
)
from kgen.runtime.launch.runner import Executable, Outgrown
from kgen.runtime.launch.steering import attach_hints, warn_of
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, check_fits
from kgen.runtime.symbolic import plain

if TYPE_CHECKING:
    from kgen.compiler.frontend import ScalarArgument, TensorArgument

Tuner = Callable[[Traced, Facts, Device, Mapping[str, Layout], Sequence[Any]], Executable | None]
"""Searches for the best plan of a call, given its trace, facts, device, layouts and arguments."""

MOST_PLANS = 256
_MOST_TRACES = 256
_MOST_CALLS = 512

_compiling = threading.RLock()
"""One thread compiles at a time."""


class CacheInfo(NamedTuple):
    """The counts of a kernel's cache, named as `functools` names them. A miss is a compilation."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


class KernelCache:
    """All that is compiled for one kernel, at three levels, each of which is bounded.

    A trace serves all calls with the same types, ranks and constants. A plan serves one trace on one device, for a
    class of shapes. A call serves one plan with arguments of exact layouts.
    """

    def __init__(self, function: Callable[..., Any], shapes: Shapes, fast_math: bool, hints: Hints) -> None:
        self._function, self._shapes, self._fast_math = function, shapes, fast_math
        self._hints = hints
        self._warned: set[object] = set()
        self.calls: dict[Hashable, CompiledCall] = {}
        """The prepared calls, by the exact layouts of their arguments. The warm path reads it with no lock."""
        self._traces: OrderedDict[tuple[Hashable, Hashable], Traced] = OrderedDict()
        self._pinned: dict[Hashable, set[tuple[str, ...]]] = {}
        """For each key of `_traces`, the sets of extents that its traces used at compile time."""
        self._plans: OrderedDict[tuple[Traced, Device, Hashable], Executable | None] = OrderedDict()
        self.hits = self.misses = 0
        self.tuner: Tuner | None = None
        """What searches for the schedules of a plan that has none on file, if the kernel tunes itself."""
        self.retunes = False
        """Whether to pass over the tuned schedules on file."""

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, MOST_PLANS, len(self._plans))

    def clear(self) -> None:
        with _compiling:
            for table in self.calls, self._traces, self._pinned, self._plans:
                table.clear()
            self.hits = self.misses = 0

    def trace(
        self,
        key: Hashable,
        arguments: Sequence[TensorArgument | ScalarArgument],
        constants: Mapping[str, Any],
        extents: Mapping[str, int],
    ) -> Traced:
        """Finds or makes the trace of a call. `key` stands for the arguments and the constants."""
        from kgen.compiler.frontend import trace

        with _compiling:
            for symbols in self._pinned.get(key, ()):
                place = key, tuple((name, extents[name]) for name in symbols)
                if (known := self._traces.get(place)) and known.trace.is_current():
                    self._traces.move_to_end(place)
                    return known
            constants = {name: plain(value) for name, value in constants.items()}
            # Python that runs at compile time may set context variables, and an interrupt must not leave them set.
            run = copy_context().run
            traced = Traced(run(trace, self._function, arguments, constants, extents, fast_math=self._fast_math))
            attach_hints(traced.function, self._hints)
            pinned = tuple(sorted(traced.trace.pinned.items()))
            self._traces[key, pinned] = traced
            self._pinned.setdefault(key, set()).add(tuple(name for name, _ in pinned))
            if len(self._traces) > _MOST_TRACES:
                (oldest, _), _ = self._traces.popitem(last=False)
                if all(other != oldest for other, _ in self._traces):
                    del self._pinned[oldest]
            return traced

    def call(
        self, key: Hashable, traced: Traced, device: Device, layouts: Mapping[str, Layout], args: Sequence[Any]
    ) -> CompiledCall:
        """Prepares a call, compiling if need be, and keeps it under `key`. Unfit arguments compile nothing."""
        scalars, extents = traced.scalar_values(args), extents_of(layouts)
        for check in traced.checks:
            check.enforce(extents | scalars)
        with _compiling:
            call: CompiledCall
            if device._context:
                call = self._gpu_call(traced, device, layouts, args, scalars)
            else:
                call = CpuCall(traced, device, layouts)
                self._keep((traced, device, None), None, is_new=(traced, device, None) not in self._plans)
            if len(self.calls) >= _MOST_CALLS:
                del self.calls[next(iter(self.calls))]
            self.calls[key] = call
        return call

    def _gpu_call(
        self,
        traced: Traced,
        device: Device,
        layouts: Mapping[str, Layout],
        args: Sequence[Any],
        scalars: dict[str, Any],
    ) -> GpuCall:
        """Prepares a call on the plan for its class of shapes, which is compiled if it is missing or too small."""
        extents, placement = extents_of(layouts), placement_of(layouts)
        _check_call_fits(traced, device, layouts, extents | scalars)
        if device not in traced.histories:
            traced.histories[device] = ShapeHistory(
                self._shapes, traced.trace.pinned, unrolled_symbols(traced.function)
            )
        history = traced.histories[device]
        largest = _largest(traced, layouts, extents)
        shape_class, facts = history.classify(extents, placement, largest)
        pages = _pages(device, layouts)
        # A plan for exactly these shapes comes before one for their class.
        exact_key = traced, device, (literal_key(extents | placement), pages)
        class_key = traced, device, (shape_class, pages)
        key = exact_key if exact_key in self._plans else class_key
        if executable := self._plans.get(key):
            try:
                call = GpuCall(traced, executable, layouts)
                call.prepare(scalars)
                self._keep(key, executable, is_new=False)
                return call
            except Outgrown:
                key = class_key
        facts |= _typical_values(layouts, scalars)
        start = time.perf_counter()
        try:
            executable = self._compile(traced, facts, device, layouts, args)
        except DeviceError:
            # Only with literal shapes can a dispatch bind just the part of a tensor that it reaches.
            exact = {name: Fact(value, value, value) for name, value in (extents | placement).items()}
            makes_paged = pages and device.limits and WORD_BYTES * largest > device.limits.max_binding_bytes
            is_paged = any(pages) or makes_paged
            if not is_paged or exact.items() <= facts.items():
                raise
            key = exact_key
            executable = self._compile(traced, facts | exact, device, layouts, args)
        _log_compilation(executable, layouts, time.perf_counter() - start)
        self._keep(key, executable, is_new=True)
        warn_of(executable.plan, self._warned)
        call = GpuCall(traced, executable, layouts)
        try:
            call.prepare(scalars)
        except Outgrown as error:
            raise DeviceError(error.message, error.at, error.remedy) from None
        return call

    def _compile(
        self, traced: Traced, facts: Facts, device: Device, layouts: Mapping[str, Layout], args: Sequence[Any]
    ) -> Executable:
        """Compiles with the tuned schedules on file, else with the tuner's, else with the defaults."""
        from kgen.compiler.pipeline import compile_plan
        from kgen.runtime.launch.fallbacks import build_executable
        from kgen.runtime.launch.tuning.choices import remembered_plan

        assert device._target is not None
        if device._choose is not None:
            return Executable(compile_plan(traced.function, facts, device._target, device._choose), device)
        if not self.retunes and (plan := remembered_plan(traced.function, facts, device, layouts)):
            with contextlib.suppress(DeviceError):  # The driver refuses it.
                return Executable(plan, device)
        if self.tuner and (tuned := self.tuner(traced, facts, device, layouts, args)):
            return tuned
        return build_executable(traced.function, facts, device)

    def _keep(self, key: tuple[Traced, Device, Hashable], executable: Executable | None, *, is_new: bool) -> None:
        """Counts a use of a plan, and drops the least recently used one, with its calls, if there are too many."""
        if is_new:
            self.misses += 1
        else:
            self.hits += 1
        self._plans[key] = executable
        self._plans.move_to_end(key)
        if len(self._plans) > MOST_PLANS:
            (traced, device, _), dropped = self._plans.popitem(last=False)
            for place, call in list(self.calls.items()):
                if call.traced is traced and call.device is device and call.plan is (dropped and dropped.plan):
                    del self.calls[place]


def _check_call_fits(traced: Traced, device: Device, layouts: Mapping[str, Layout], values: Mapping[str, Any]) -> None:
    """Refuses a call whose types, arguments or results the device cannot hold, before anything is compiled for it."""
    function = traced.function
    if traced.needs_i64 and "i64" not in device.features:
        message = f"{function.name} uses i64, and {device.name} lacks the feature i64"
        raise DeviceError(message, function.at, "Use i32.")
    for name, layout in layouts.items():
        if layout.is_dense:
            check_fits(device, layout.dtype, layout.shape, name)
    for tensor in function.returns:
        if tensor in function.made:
            shape = tuple(max(0, extent.evaluate(values)) for extent in tensor.shape)
            check_fits(device, tensor.dtype, shape, f"the result of {function.name}")


def _typical_values(layouts: Mapping[str, Layout], scalars: Mapping[str, Any]) -> dict[str, Fact]:
    """Gives facts that promise nothing, but tell the planner this call's integer scalars and the spans of its views."""
    facts = {}
    for name, layout in layouts.items():
        if layout.offset or not layout.is_dense:
            facts[f"{name}.span"] = Fact(layout.reach[1], 0, MAX_ELEMENTS)
    for name, value in scalars.items():
        if type(value) is int and INT_MIN <= value <= INT_MAX:
            facts[name] = Fact(value, INT_MIN, INT_MAX)
    return facts


def _log_compilation(executable: Executable, layouts: Mapping[str, Layout], seconds: float) -> None:
    import logging

    shapes = ", ".join(f"{layout.dtype}{list(layout.shape)}" for layout in layouts.values())
    name, device = executable.plan.function.name, executable.device.name
    logging.getLogger("kgen.runtime").info("compiled %s(%s) for %s in %.2f s", name, shapes, device, seconds)


def _largest(traced: Traced, layouts: Mapping[str, Layout], extents: Mapping[str, int]) -> int:
    """Gives the elements of a call's largest tensor. One whose size a scalar decides is left out, lest it recompile."""
    sizes = [layout.size for layout in layouts.values()]
    for tensor in traced.function.made:
        if all(atom.text in extents for extent in tensor.shape for atom in extent.variables()):
            sizes.append(math.prod(max(0, extent.evaluate(extents)) for extent in tensor.shape))
    return max(sizes, default=0)


def _pages(device: Device, layouts: Mapping[str, Layout]) -> tuple[int, ...]:
    """Gives how many more bindings than one each argument takes."""
    if device.limits is None or "addresses" in device.features:
        return ()
    page = page_bytes(device.limits)
    return tuple(max(layout.reach[1] * layout.dtype.itemsize - 1, 0) // page for layout in layouts.values())


def _renew_lock() -> None:
    """Replaces the lock in a forked child, where the thread that held it is gone."""
    global _compiling
    _compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
