"""Show how each kernel runs: dispatches, tiles, shared memory, occupancy, bytes and FLOPs."""

import argparse
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from kgen.cli import workloads
from kgen.cli.costs import costs_of
from kgen.cli.occupancy import ARCHITECTURES, architecture_of, estimate_registers, occupancy
from kgen.cli.options import open_device
from kgen.cli.roofline import scaled
from kgen.cli.workloads import Workload
from kgen.export.subjects import plan_for
from kgen.ir.index import INT_MAX, INT_MIN
from kgen.ir.plan import Dispatch, Fact, Repeat
from kgen.ir.target import PROFILES
from kgen.ir.thread import Shader
from kgen.runtime.device import Device
from kgen.runtime.launch.runner import names_in
from kgen.runtime.launch.tuning.choices import remembered_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    parser.add_argument("--arch", choices=list(ARCHITECTURES), help="for the occupancy (default: the device's)")


def run(options: argparse.Namespace) -> int:
    device = open_device(options)
    architecture = options.arch or architecture_of(device._adapter.name)
    return workloads.for_each(options, functools.partial(_explain, device, options.profile or "webgpu", architecture))


def _explain(device: Device, profile: str, architecture: str | None, workload: Workload) -> str:
    """With the CPU for a device, the plan is that for `profile`."""
    traced, values = workload.traced(device)
    facts = {name: Fact(value, value, value) for name, value in values.items() if name not in workload.scalars}
    facts |= {name: Fact(v, INT_MIN, INT_MAX) for name, v in workload.scalars.items() if type(v) is int}
    tuned = remembered_plan(traced.function, facts, device, workload.layouts(device)) if device._target else None
    plan = tuned or plan_for(traced.function, facts, device._target or PROFILES[profile])
    flops, moved, is_exact = costs_of(traced.function, values)
    scratch = [t for t in plan.tensors if t.name not in {result.name for result in traced.function.returns}]
    count, place = len(list(plan.dispatches())), device.name if device._target else f"the profile {profile}"
    lines = [
        f"{workload} on {place}",
        f"  {count} dispatch{'es' * (count != 1)}, with {'tuned' if tuned else 'default'} schedules",
        f"  FLOPs           {'at least ' * (not is_exact)}{flops:,}",
        f"  bytes           {moved:,} read and written, {flops / max(moved, 1):.3g} FLOPs a byte",
        f"  scratch         {scaled(sum(max(t.size.evaluate(values), 0) * t.dtype.itemsize for t in scratch), 'B')}",
    ]
    return "\n".join([*lines, *_steps(plan.steps, values, device, architecture), ""])


def _steps(
    steps: list[Dispatch | Repeat], values: Mapping[str, Any], device: Device, architecture: str | None
) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Repeat):
            yield f"  repeated for {step.counter} in range({step.start}, {step.stop}, {step.step}):"
            yield from (f"  {line}" for line in _steps(step.steps, values, device, architecture))
            continue
        shader, tiles = step.shader, step.schedule.split("; ")[1:]
        grid = [str(extent.evaluate(values) if names_in(extent) <= values.keys() else extent) for extent in step.grid]
        reported = device._context.backend.registers(shader) if device._context else None
        registers = reported or estimate_registers(shader)
        yield f"  dispatch {shader.name}"
        yield f"    workgroups    {' x '.join(grid)}, of {shader.threads} threads"
        yield from (f"    {'' if n else 'tiles':14}{tile}" for n, tile in enumerate(tiles))
        yield f"    shared memory {shader.shared_bytes:,} bytes"
        yield f"    registers     {registers} a thread ({'from the driver' if reported else 'an estimate'})"
        yield f"    occupancy     {_occupancy(shader, registers, architecture)}"


def _occupancy(shader: Shader, registers: int, architecture: str | None) -> str:
    if architecture is None:
        return "unknown"
    groups, share, limiters = occupancy(architecture, shader.threads, registers, shader.shared_bytes)
    held = f"{groups} workgroup{'s' * (groups != 1)} a multiprocessor"
    return f"{share:.0%} on {architecture}: {held}, limited by {' and '.join(limiters)}"
