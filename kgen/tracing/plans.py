"""Finds the plan for each call of a captured graph. Equal calls share one, in all captured functions."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kgen.compiler.graph.facts import Fingerprint, fingerprint, generalised, placement, scalars, wide_fact
from kgen.compiler.pipeline import compile_plan
from kgen.errors import DeviceError, Error
from kgen.ir.graph import Call, Operand, RunTimeScalar, View
from kgen.ir.index import INT_MAX, INT_MIN, Expr, variable
from kgen.ir.plan import MAX_ELEMENTS, Fact, Facts, Plan
from kgen.ir.tensor import Function, Scalar
from kgen.ir.thread import Shader
from kgen.ir.types import i64
from kgen.runtime.device import Device
from kgen.runtime.launch.facts import ShapeHistory, page_bytes
from kgen.runtime.launch.fallbacks import build_executable, troubled_schedules
from kgen.runtime.launch.runner import Executable
from kgen.runtime.launch.steering import warn_of
from kgen.runtime.launch.traces import CONVERTERS
from kgen.runtime.layout import Layout, layout_of
from kgen.tracing.scalars import evaluate

_MOST_PLANS = 1024
_BAKED_RECORDINGS = 3
"""This many sets of shapes get plans with every size baked in. After that, the sizes that differ become uniforms."""
_SMALLEST_CLASS_BITS = 6
"""A size that a scalar decides is scheduled anew each time that it grows fourfold beyond 2 to this power."""


@dataclass(eq=False)
class SharedPlan:
    """A plan, and its pipelines once they are built."""

    function: Function
    facts: Facts
    plan: Plan
    executable: Executable | None = None


_plans: OrderedDict[Hashable, SharedPlan] = OrderedDict()
_warned: set[object] = set()
_plans_lock = threading.Lock()


class PlannedCall:
    """A call with its plan. `operands` has the value of each name in that plan, in terms of the graph."""

    def __init__(self, call: Call, shared: SharedPlan, operands: dict[str, Operand]) -> None:
        self.call, self.shared, self.operands = call, shared, operands
        params = call.function.params
        self._converters = {param.name: CONVERTERS[param.kind] for param in params if isinstance(param, Scalar)}

    @property
    def executable(self) -> Executable:
        assert self.shared.executable is not None
        return self.shared.executable

    def values(self, given: dict[str, Any]) -> dict[str, Any]:
        """Gives the value of each name in the plan, in one run."""
        return {name: self._converters.get(name, int)(evaluate(x, given)) for name, x in self.operands.items()}


class Planner:
    """Plans the calls of one captured function on one device, and remembers which sizes they have had."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._sizes: dict[Hashable, list[tuple[Expr, ...]]] = {}
        """For each function by its structure, the sizes and strides at which it was compiled with all baked in."""
        self._newest: list[tuple[Hashable, tuple[Expr, ...]]] = []
        """The same for the recording in progress, which `start_recording` adds to those."""
        self._baked_recordings = 0

    def start_recording(self) -> None:
        """Begins a recording. Its calls are compared with those of earlier recordings, and never with each other."""
        if self._newest and self._baked_recordings < _BAKED_RECORDINGS:
            self._baked_recordings += 1
        for structure, sizes in dict.fromkeys(self._newest):
            self._sizes.setdefault(structure, []).append(sizes)
        self._newest = []

    def estimate(self, call: Call, values: dict[str, Any]) -> float:
        """Gives the seconds that a call should take. The oracle has no plans, and there every call counts as one."""
        try:
            return self.plan(call, values).shared.plan.seconds if self.device._context else 1.0
        except Error:
            return math.inf

    def plan(self, call: Call, values: dict[str, Any], may_generalise: bool = True) -> PlannedCall:
        """Compiles a call unless an equal one has been. `values` has those of the graph's symbols."""
        structure, strides = fingerprint(call), placement(call)
        function, operands = call.function, dict(strides)
        facts = {name: wide_fact(value, values) for name, value in strides.items()}
        if may_generalise and (changed := self._changed_sizes(structure, strides)):
            function, sizes = generalised(call, structure, changed)
            steps = {name: value for name, value in strides.items() if value in changed}
            operands |= sizes
            facts |= self._classes(call, sizes, steps, values)
            structure = fingerprint(Call(function, call.args, call.results))
        for symbol in call.symbols:
            operands[symbol], facts[symbol] = variable(symbol, INT_MIN), Fact(values[symbol], INT_MIN, INT_MAX)
        layouts = layouts_of(call, self.device, values)
        ranges = tuple((name, fact.low, fact.high, fact.multiple) for name, fact in facts.items())
        key = structure, ranges, self.scale_of(call, layouts, values), self.device
        with _plans_lock:
            shared = _plans.get(key)
        if shared is None:
            shared = self._compile(call, function, facts, layouts, values)
        with _plans_lock:
            _plans[key] = shared
            _plans.move_to_end(key)
            if len(_plans) > _MOST_PLANS:
                _plans.popitem(last=False)
        return PlannedCall(call, shared, {**operands, **scalars(call)})

    def _changed_sizes(self, structure: Fingerprint, strides: dict[str, Expr]) -> set[Expr]:
        """Gives the sizes of a call that are to become uniforms.

        There are none in the first recordings. Later, they are those in which it differs from the most similar earlier
        call.
        """
        kind, sizes = (structure.skeleton, *strides), (*structure.sizes, *strides.values())
        earlier = self._sizes.get(kind, [])
        if sizes in earlier:
            return set()
        if not earlier or self._baked_recordings < _BAKED_RECORDINGS:
            self._newest.append((kind, sizes))
            return set()
        differences = [{new for old, new in zip(each, sizes, strict=True) if old != new} for each in earlier]
        return {size for size in min(differences, key=len) if size.literal is not None and size.literal > 1}

    def _classes(
        self, call: Call, sizes: dict[str, Expr], steps: dict[str, Expr], values: dict[str, Any]
    ) -> dict[str, Fact]:
        """Gives facts for the sizes and strides that become uniforms, as wide as a plain call's would be."""
        shapes = [tensor.shape for tensor in (*call.views, *call.function.made)]
        elements = max(math.prod(extent.evaluate(values) for extent in shape) for shape in shapes)
        numbers = [{name: value.constant for name, value in each.items()} for each in (sizes, steps)]
        return ShapeHistory("uniform", {}).classify(numbers[0], numbers[1], elements)[1]

    def scale_of(self, call: Call, layouts: dict[str, Layout], values: dict[str, Any]) -> Hashable:
        """Gives what a plan depends on in a run: roughly how large its symbols are, and the pages that it binds."""
        limits = self.device.limits
        is_paged = limits is not None and "addresses" not in self.device.features
        reaches = [layout.reach[1] * layout.dtype.itemsize for layout in layouts.values()]
        pages = [reach // page_bytes(limits) for reach in reaches] if limits and is_paged else []
        bits = [max(abs(values[symbol]).bit_length() + 1, _SMALLEST_CLASS_BITS) for symbol in call.symbols]
        return *pages, *(count // 2 for count in bits)

    def _compile(
        self, call: Call, function: Function, facts: dict[str, Fact], layouts: dict[str, Layout], values: dict[str, Any]
    ) -> SharedPlan:
        device, start = self.device, time.perf_counter()
        assert device._target is not None
        if "i64" not in device.features and any(node.type == i64 for node in call.nodes):
            message = f"{function.name} uses i64, and {device.name} lacks the feature i64"
            raise DeviceError(message, function.at, "Use i32.")
        hints = {f"{name}.span": Fact(layout.reach[1], 0, MAX_ELEMENTS) for name, layout in layouts.items()}
        for name, operand in scalars(call).items():
            if isinstance(operand, Expr) and INT_MIN <= (number := operand.evaluate(values)) <= INT_MAX:
                hints[name] = Fact(number, INT_MIN, INT_MAX)
        plan = compile_plan(function, facts | hints, device._target, device._choose)
        shapes = ", ".join(f"{layout.dtype}{list(layout.shape)}" for layout in layouts.values())
        seconds = time.perf_counter() - start
        logging.getLogger("kgen.runtime").info(
            "compiled %s(%s) for %s in %.2f s", function.name, shapes, device.name, seconds
        )
        return SharedPlan(function, facts | hints, plan)

    def build(self, calls: Iterable[PlannedCall], are_replayed: bool = False) -> None:
        """Builds the pipelines that these calls lack, side by side, while `calls` goes on to plan the next."""
        context, missing, changing = self.device._context, dict[SharedPlan, None](), set[Shader]()

        def shaders() -> Iterator[Shader]:
            for planned in calls:
                if planned.shared.executable is None:
                    missing[planned.shared] = None
                    own = [dispatch.shader for dispatch in planned.shared.plan.dispatches()]
                    changing.update(own if are_replayed and _changes(planned.call) else ())
                    yield from own

        if context:
            built = context.build_all(shaders(), changing)
            for shared in missing:
                if troubled_schedules(shared.plan, built, self.device) and self.device._choose is None:
                    executable = build_executable(shared.function, shared.facts, self.device)
                else:
                    executable = Executable(shared.plan, self.device, built)
                shared.plan, shared.executable = executable.plan, executable
                warn_of(shared.plan, _warned)


def _changes(call: Call) -> bool:
    """Whether a call's buffers or scalars differ from one run to the next."""
    has_scalars = bool(call.symbols) or any(isinstance(arg, RunTimeScalar) for arg in call.args)
    return has_scalars or any(buffer.role in ("argument", "result") for buffer in (*call.reads, *call.results))


def layout_of_view(view: View, device: Device, values: Mapping[str, Any]) -> Layout:
    """Gives the layout that a view has in one run."""
    shape, strides = (tuple(number.evaluate(values) for number in each) for each in (view.shape, view.strides))
    return layout_of(device, view.dtype, shape, strides, view.offset.evaluate(values))


def layouts_of(call: Call, device: Device, values: Mapping[str, Any]) -> dict[str, Layout]:
    """Gives the layouts of a call's tensor arguments in one run, by name."""
    return {tensor.name: layout_of_view(view, device, values) for tensor, view in call.views.items()}
