"""Compiles with schedules that are named by their descriptions, which outlive a change in their ranking."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kgen.compiler.pipeline import compile_plan
from kgen.compiler.scheduling.schedule import Schedule
from kgen.ir.plan import Facts, Plan
from kgen.ir.tensor import Function
from kgen.runtime.device import Device
from kgen.runtime.launch.tuning import records
from kgen.runtime.layout import Layout


class NamedChooser:
    """A chooser for one compilation. A stage whose name is missing or unknown keeps its default."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = iter(names)
        self.offered: list[Sequence[Schedule]] = []

    def __call__(self, candidates: Sequence[Schedule]) -> int:
        self.offered.append(list(candidates))
        name = next(self._names, None)
        return next((n for n, candidate in enumerate(candidates) if str(candidate) == name), 0) if name else 0


def names_of(plan: Plan) -> list[str]:
    """Gives the description of each stage's schedule."""
    return [dispatch.schedule for dispatch in plan.dispatches() if not dispatch.continues]


def remembered_plan(function: Function, facts: Facts, device: Device, layouts: Mapping[str, Layout]) -> Plan | None:
    """Compiles with the tuned schedules on file. Gives None unless an entry has one that fits for every stage."""
    assert device._target is not None
    for entry in records.find(function, device, layouts):
        plan = compile_plan(function, facts, device._target, NamedChooser(entry.schedules))
        if names_of(plan) == entry.schedules:
            return plan
        records.log.info("ignoring the tuned schedules of %s: they no longer fit", function.name)
    return None
