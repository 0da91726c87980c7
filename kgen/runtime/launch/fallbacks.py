"""Compiles a call again, with lighter schedules, if the driver refuses one of its shaders or spills heavily."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from kgen.compiler.pipeline import compile_plan
from kgen.compiler.scheduling.schedule import Schedule
from kgen.compiler.selection import SPILL_SLOWDOWN
from kgen.ir.plan import Facts, Plan
from kgen.ir.tensor import Function
from kgen.ir.thread import Shader
from kgen.runtime.device import Device
from kgen.runtime.launch.runner import Executable

HEAVY_SPILLS = 16
"""A driver that spills fewer registers mostly picks those that the inner loop does not touch."""
_MOST_RETRIES = 8
"""Each retry halves what a thread holds, and none holds more than 2**8 values."""

_log = logging.getLogger("kgen.runtime")


def build_executable(function: Function, facts: Facts, device: Device) -> Executable:
    """Builds the best plan that the driver compiles well. Raises ShaderRefused if it refuses them all."""
    target, context = device._target, device._context
    assert target is not None and context is not None
    plan = first_plan = compile_plan(function, facts, target)
    rejected: set[str] = set()
    tried: set[str] = set()
    spilling: Executable | None = None
    for _ in range(_MOST_RETRIES):
        built = context.build_all([dispatch.shader for dispatch in plan.dispatches()])
        troubled = troubled_schedules(plan, built, device)
        if not troubled:
            return Executable(plan, device, built)
        if spilling is None and all(dispatch.shader in built for dispatch in plan.dispatches()):
            spilling = Executable(plan, device, built)
        # A schedule that was asked for and is not in the plan did not fit the device.
        newly_rejected = (troubled | (tried - {dispatch.schedule for dispatch in plan.dispatches()})) - rejected
        if not newly_rejected:
            break
        rejected |= newly_rejected
        chooser = _LighterChooser(rejected)
        plan, tried = compile_plan(function, facts, target, chooser), chooser.chosen
        if spilling and plan.seconds > SPILL_SLOWDOWN * spilling.plan.seconds:
            break
    return spilling or Executable(first_plan, device)


def troubled_schedules(plan: Plan, built: dict[Shader, Any], device: Device) -> set[str]:
    """Gives the descriptions of the schedules whose shaders were refused, or spill heavily."""
    assert device._context is not None
    troubled = set()
    for dispatch in plan.dispatches():
        shader = dispatch.shader
        if shader not in built:
            _log.info("the driver refuses %s (%s)", shader.name, dispatch.schedule)
        elif (spills := device._context.backend.spills(built[shader])) > HEAVY_SPILLS:
            _log.info("%s spills %d registers (%s)", shader.name, spills, dispatch.schedule)
        else:
            continue
        troubled.add(dispatch.schedule)
    return troubled


class _LighterChooser:
    """A chooser that passes over some schedules, for the next one under which a thread holds less than under them."""

    def __init__(self, rejected: set[str]) -> None:
        self._rejected = rejected
        self.chosen: set[str] = set()

    def __call__(self, candidates: Sequence[Schedule]) -> int:
        failed = [schedule.register_bits for schedule in candidates if str(schedule) in self._rejected]
        if not failed:
            return 0
        lighter = (place for place, schedule in enumerate(candidates) if schedule.register_bits < min(failed))
        place = next(lighter, len(candidates) - 1)
        self.chosen.add(str(candidates[place]))
        return place
