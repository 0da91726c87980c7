"""Turns the counts of one workgroup into the time of a dispatch. The numbers here were fitted on an H200."""

from collections.abc import Mapping

from kgen.compiler.estimates.counts import Counts
from kgen.ir.machine import Machine
from kgen.ir.plan import Estimate
from kgen.ir.thread import Shader

_BASE_REGISTERS = 24
"""For addresses, counters and values in passing."""
_LOADS_IN_FLIGHT = 96
"""The most registers that a driver gives to loads which it has issued early."""
_HIT_CYCLES = 35
_DEPENDENT_CYCLES = 2.5
"""From one instruction of a subgroup to its next, which often needs the result."""
_LAUNCH_CYCLES = 300
"""From the end of one workgroup to the start of the next in its place."""
_CACHE_BURST = 1.5
"""While others idle, a compute unit gets up to this many times its share of the cache's bandwidth."""
_SHARPNESS = 4
"""Resources overlap, but not perfectly: the time is this norm of theirs, so two equal ones cost 19% more than one."""


def estimate(
    shader: Shader, counts: Counts, groups: int, units: int, machine: Machine, sizes: Mapping[str, int]
) -> Estimate:
    """The time of `groups` workgroups like the counted one, on so many compute `units`."""
    subgroups = -(-shader.threads // machine.subgroup_width)
    most_registers = min(machine.thread_registers, machine.unit_registers // shader.threads)
    registers = min(_BASE_REGISTERS + counts.held_words + min(counts.loaded_words, _LOADS_IN_FLIGHT), most_registers)
    spilled = max(_BASE_REGISTERS + counts.held_words - most_registers, 0)
    resident = _resident_groups(shader, registers, machine)
    turns = -(-groups // units)

    def on_busiest_unit(cycles_a_subgroup: float) -> float:
        return turns * subgroups * cycles_a_subgroup / machine.clock

    slots = max(counts.instructions, 2 * counts.half_rate, 8 * counts.special)
    spill_lines = counts.instructions * spilled / (registers + spilled)
    waits = counts.misses * machine.memory_latency + counts.hits * _HIT_CYCLES + _LAUNCH_CYCLES
    alone = waits + counts.instructions * _DEPENDENT_CYCLES + counts.lines
    touched = sum(map(sum, counts.sectors.values())) * machine.sector_bytes
    moved = _memory_bytes(counts, groups, min(groups, resident * units), machine, sizes)
    limits = {
        "memory": moved / (machine.memory_bandwidth * units),
        "the shared cache": max(groups / units, turns / _CACHE_BURST) * touched / machine.cache_bandwidth,
        "loads and stores": on_busiest_unit(counts.lines + spill_lines),
        "arithmetic": on_busiest_unit(slots * machine.subgroup_width / machine.lanes),
        "matrix units": on_busiest_unit(counts.matrix_products / max(machine.matrix_lanes, 1)),
        "atomics": on_busiest_unit(counts.atomic_sectors * machine.atomic_cycles),
        "starting workgroups": turns * machine.launch_cycles / machine.clock,
        "latency": -(-turns // resident) * alone / machine.clock,
    }
    busy = sum(seconds**_SHARPNESS for seconds in limits.values()) ** (1 / _SHARPNESS)
    limits["the dispatch"] = machine.dispatch_seconds
    return Estimate(busy + machine.dispatch_seconds, groups, registers, limits)


def _resident_groups(shader: Shader, registers: int, machine: Machine) -> int:
    """How many workgroups a compute unit holds at once."""
    threads = max(shader.threads, machine.subgroup_width)
    by_registers = machine.unit_registers // (registers * threads)
    by_shared = machine.unit_shared_bytes // max(shader.shared_bytes, 1)
    return max(min(machine.unit_groups, machine.unit_threads // threads, by_registers, by_shared), 1)


def _memory_bytes(counts: Counts, groups: int, resident: int, machine: Machine, sizes: Mapping[str, int]) -> float:
    """The traffic to device memory. Workgroups that share data are taken to find it in the cache."""
    total = 0.0
    for (name, _), passes in counts.sectors.items():
        size = sizes.get(name, 0)
        each = [min(sectors * machine.sector_bytes * groups, size) for sectors in passes]
        stays_cached = min(max(passes) * machine.sector_bytes * resident, size) <= machine.cache_bytes
        total += min(sum(each), size) if stays_cached else sum(each)
    return total
