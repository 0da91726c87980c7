"""A kernel on one device, ready for arguments of exact layouts."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.errors import ShapeError
from kgen.ir.plan import Plan
from kgen.runtime.backends.context import profiles
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.device import Device
from kgen.runtime.launch.checks import Check
from kgen.runtime.launch.facts import extents_of, placement_of
from kgen.runtime.launch.runner import Executable, Launches, Outgrown, Result
from kgen.runtime.launch.traces import Traced
from kgen.runtime.layout import Layout, check_fits, layout_of
from kgen.runtime.symbolic import is_concrete, typical

Host = NDArray[Any]

_OVERLAP_EFFORT = 100_000
"""How many cases NumPy may try, to tell whether two views overlap. That takes a few milliseconds."""
_MOST_SIZINGS = 256
"""How many values of the scalars that decide sizes are remembered, for one set of layouts."""


class CompiledCall(ABC):
    """A kernel that is ready to run on one device, for arguments of exact layouts."""

    plan: Plan | None = None
    symbols: dict[str, int]
    """The extents, strides and offsets of the arguments, by name."""
    checks: list[Check]

    def __init__(self, traced: Traced, device: Device) -> None:
        self.traced, self.device = traced, device
        self.is_current, self.single = traced.trace.is_current, traced.trace.single
        self.pairs = [(w, other) for w in traced.written for other in traced.tensors if other != w]
        """The pairs of arguments that must not share a storage, by position. The first of each is written."""
        self.repeats_results = len(set(traced.function.returns)) < len(traced.function.returns)

    def admits(self, args: Sequence[Any]) -> bool:
        """Whether it can run these arguments. Their scalars may call for a larger plan."""
        return True

    @abstractmethod
    def run(self, args: Sequence[Any]) -> list[Result]:
        """Runs it on an Allocation for each tensor argument, and a number for each scalar."""


class CpuCall(CompiledCall):
    """A call that the oracle interprets."""

    def __init__(self, traced: Traced, device: Device, layouts: Mapping[str, Layout]) -> None:
        super().__init__(traced, device)
        self.symbols, self.checks, self._layouts = extents_of(layouts), traced.checks, layouts

    def run(self, args: Sequence[Any]) -> list[Result]:
        given = list(args)
        for n in self.traced.tensors:
            given[n] = self._layouts[self.traced.names[n]].over(args[n].handle)
        known: dict[int, Result] = {id(given[n]): n for n in self.traced.tensors}
        results = self.interpret(given)
        for tensor, elements in zip(self.traced.function.returns, results, strict=True):
            if id(elements) not in known:
                layout = layout_of(self.device, tensor.dtype, elements.shape)
                known[id(elements)] = Allocation(elements.reshape(-1)), layout
        return [known[id(elements)] for elements in results]

    def interpret(self, args: Sequence[Any]) -> list[Host]:
        """Runs the kernel on NumPy arrays of stored elements."""
        from kgen.runtime import oracle

        function, scalars = self.traced.function, self.traced.scalar_values(args)
        values = self.symbols | scalars
        for check in self.traced.checks:
            check.enforce(values)
        for tensor in function.made:
            shape = tuple(max(0, extent.evaluate(values)) for extent in tensor.shape)
            check_fits(self.device, tensor.dtype, shape, f"the tensor {tensor.name} of {function.name}")
        given = [scalars.get(name, arg) for name, arg in zip(self.traced.names, args, strict=True)]
        start = time.perf_counter()
        results = oracle.run(function, given, self.device._chunk)
        for profile in profiles.get():
            profile._add(function.name, function.name, "", "cpu", start=start, seconds=time.perf_counter() - start)
        return results


class GpuCall(CompiledCall):
    """A call that launches a plan."""

    def __init__(self, traced: Traced, executable: Executable, layouts: Mapping[str, Layout]) -> None:
        super().__init__(traced, executable.device)
        self.executable, self.plan, self._layouts = executable, executable.plan, layouts
        self.symbols, self.checks = extents_of(layouts) | placement_of(layouts), executable.checks
        self._scalars = [name for _, name, _ in traced.scalars]
        self._sizing = [name for name in self._scalars if name in executable.sizing_names]
        """The scalars that decide sizes. Each set of their values has launches of its own."""
        self._late_checks: list[Check] = [c for c in executable.checks if not c.names.isdisjoint(self._scalars)]
        """The asserts that read a scalar, and so run in every call."""
        self._by_sizing: dict[tuple[int, ...], Launches] = {}
        self._fixed: Launches | None = None
        """The launches of every run, if no scalar changes them or is checked."""

    def run(self, args: Sequence[Any]) -> list[Result]:
        scalars = self.traced.scalar_values(args) if self._scalars else {}
        return (self._fixed or self.prepare(scalars)).run(args, scalars)

    def admits(self, args: Sequence[Any]) -> bool:
        try:
            return bool(self._fixed or self.prepare(self.traced.scalar_values(args)))
        except Outgrown:
            return False

    def prepare(self, scalars: dict[str, Any]) -> Launches:
        """Gives the launches for these scalars, after running the asserts that are not yet known to hold."""
        key = tuple([scalars[name] for name in self._sizing])
        launches = self._by_sizing.get(key)
        values = self.symbols | scalars
        for check in self._late_checks if self._by_sizing else self.executable.checks:
            check.enforce(values)
        if launches is None:
            known = self.symbols | {name: scalars[name] for name in self._sizing}
            launches = Launches(self.executable, self._layouts, known, self._scalars)
            if len(self._by_sizing) >= _MOST_SIZINGS:
                self._by_sizing.clear()
            self._by_sizing[key] = launches
        if not self._sizing and not self._late_checks:
            self._fixed = launches
        return launches


def overlap(a: Host, b: Host) -> bool:
    """Whether two NumPy views share an element. It says yes where that is too hard to tell."""
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def refuse_overlap(traced: Traced, first: int, second: int) -> ShapeError:
    """Makes the error for two written arguments that overlap."""
    a, b = (traced.names[position] for position in sorted((first, second)))
    message = f"{a} and {b} overlap, and {traced.function.name} writes to both"
    return ShapeError(message, traced.function.at, "Pass a copy of one.")


def check_distinct(traced: Traced, position: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Refuses a written argument in which one element may stand at several positions."""
    if not is_concrete([*shape, *strides]):
        shape, strides = typical(shape), typical(strides)
    reach = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach and 0 not in shape:
            name, function = traced.names[position], traced.function
            message = f"{function.name} writes to {name}, a broadcast view whose elements share memory"
            raise ShapeError(message, function.at, "Pass a copy.")
        reach += stride * (extent - 1)
