"""Show how each kernel runs: its estimated time and what binds that, the reasons for its plan, and its tiles."""

import argparse
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kgen.cli import workloads
from kgen.cli.occupancy import ARCHITECTURES, architecture_of, occupancy
from kgen.cli.options import add_machine_option, open_device
from kgen.cli.roofline import scaled
from kgen.cli.workloads import Workload
from kgen.compiler.estimates.formula import costs_of
from kgen.compiler.pipeline import compile_plan
from kgen.compiler.scheduling.schedule import Schedule
from kgen.export.entry_points import plan_for
from kgen.export.targets import scheduled_for, target_of_profile
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.plan import Dispatch, Estimate, Fact, Facts, Remark, Repeat
from kgen.ir.target import Target
from kgen.ir.tensor import Function
from kgen.ir.thread import Shader
from kgen.runtime.device import Device
from kgen.runtime.launch.runner import names_in
from kgen.runtime.launch.tuning.choices import remembered_plan

_CANDIDATES = 8
"""How many schedules of each stage `--candidates` shows."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    add_machine_option(parser)
    parser.add_argument("--arch", choices=list(ARCHITECTURES), help="for the occupancy (default: the device's)")
    parser.add_argument("--candidates", action="store_true", help="estimate each chosen schedule and its rivals")


def run(options: argparse.Namespace) -> int:
    device = open_device(options)
    architecture = options.arch or architecture_of(device._adapter.name)
    return workloads.for_each(options, functools.partial(_explain, device, options, architecture))


def _explain(device: Device, options: argparse.Namespace, architecture: str | None, workload: Workload) -> str:
    """Gives the report on one kernel. On the CPU device, which has no plans, it shows the plan for a profile."""
    profile = options.profile or "webgpu"
    target = scheduled_for(device._target or target_of_profile(profile, "wgsl", ()), "wgsl", options.machine)
    traced, values = workload.traced(device)
    facts = {name: Fact(value, value, value) for name, value in values.items() if name not in workload.scalars}
    facts |= {name: Fact(v, INT_MIN, INT_MAX) for name, v in workload.scalars.items() if type(v) is int}
    is_own = device._target is not None and options.machine is None
    tuned = remembered_plan(traced.function, facts, device, workload.layouts(device)) if is_own else None
    plan = tuned or plan_for(traced.function, facts, target)
    flops, moved, is_exact = costs_of(traced.function, values)
    scratch = [t for t in plan.tensors if t.name not in {result.name for result in traced.function.returns}]
    count, place = len(list(plan.dispatches())), device.name if device._target else f"the profile {profile}"
    lines = [
        f"{workload} on {place}",
        f"  {count} {'dispatch' if count == 1 else 'dispatches'}, with {'tuned' if tuned else 'default'} schedules",
        f"  FLOPs           {'' if is_exact else 'at least '}{flops:,}",
        f"  bytes           {moved:,} read and written, {flops / max(moved, 1):.3g} FLOPs a byte",
        f"  scratch         {scaled(sum(max(t.size.evaluate(values), 0) * t.dtype.itemsize for t in scratch), 'B')}",
        f"  estimate        {_time(plan.seconds)} on the machine {target.machine.name}",
    ]
    if plan.least_seconds:
        lines[-1] += f", where the formula needs at least {_time(plan.least_seconds)}"
    lines += [_remark("warning", remark) for remark in plan.warnings]
    lines += [_remark("choice", remark) for remark in plan.choices]
    lines += _steps(plan.steps, values, device, architecture)
    if options.candidates:
        lines += _candidates(traced.function, facts, target)
    return "\n".join([*lines, ""])


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"


def _remark(kind: str, remark: Remark) -> str:
    place = f"{Path(remark.at.file).name}:{remark.at.line}: " if remark.at else ""
    return f"  {kind:16}{place}{remark.message}. {remark.remedy}".rstrip()


def _bottleneck(estimate: Estimate) -> str:
    """Describes a dispatch's time, with the resource that bounds it and those that take at least half as long."""
    ranked = sorted(estimate.limits.items(), key=lambda limit: -limit[1])
    others = [f"{name} {_time(seconds)}" for name, seconds in ranked[1:] if seconds >= ranked[0][1] / 2]
    return f"{_time(estimate.seconds)}, bound by {estimate.bound}" + (f" (then {', '.join(others)})" if others else "")


def _candidates(function: Function, facts: Facts, target: Target) -> Iterator[str]:
    """Yields the lines that list the first few schedules of each stage, with their estimates."""
    found: dict[str, dict[str, Estimate]] = {}
    for number in range(_CANDIDATES):
        plan = compile_plan(function, facts, target, functools.partial(_nth, number))
        for dispatch in plan.dispatches():
            found.setdefault(dispatch.shader.name, {})[dispatch.schedule] = dispatch.estimate
    for name, estimates in found.items():
        yield f"  candidates for {name}"
        for schedule, estimate in estimates.items():
            yield f"    {_time(estimate.seconds):>13}, bound by {estimate.bound}: {schedule}"


def _nth(number: int, schedules: Sequence[Schedule]) -> int:
    """A chooser that takes the schedule of this rank, or the last if there are fewer."""
    return min(number, len(schedules) - 1)


def _steps(
    steps: list[Dispatch | Repeat], values: Mapping[str, Any], device: Device, architecture: str | None
) -> Iterator[str]:
    """Yields the lines that describe each dispatch and repeat of a plan."""
    for step in steps:
        if isinstance(step, Repeat):
            yield f"  repeated for {step.counter} in range({step.start}, {step.stop}, {step.step}):"
            yield from (f"  {line}" for line in _steps(step.steps, values, device, architecture))
            continue
        shader, tiles = step.shader, step.schedule.split("; ")[1:]
        grid = [str(extent.evaluate(values) if names_in(extent) <= values.keys() else extent) for extent in step.grid]
        reported = device._context.backend.registers(shader) if device._context else None
        registers = reported or step.estimate.registers
        yield f"  dispatch {shader.name}"
        yield f"    estimate      {_bottleneck(step.estimate)}"
        yield f"    workgroups    {' x '.join(grid)}, of {shader.threads} threads"
        yield from (f"    {'' if n else 'tiles':14}{tile}" for n, tile in enumerate(tiles))
        yield f"    shared memory {shader.shared_bytes:,} bytes"
        yield f"    registers     {registers} a thread ({'from the driver' if reported else 'an estimate'})"
        yield f"    occupancy     {_occupancy(shader, registers, architecture)}"


def _occupancy(shader: Shader, registers: int, architecture: str | None) -> str:
    if architecture is None:
        return "unknown"
    groups, share, limiters = occupancy(architecture, shader.threads, registers, shader.shared_bytes)
    held = f"{groups} {'workgroup' if groups == 1 else 'workgroups'} a multiprocessor"
    return f"{share:.0%} on {architecture}: {held}, limited by {' and '.join(limiters)}"
