"""Turns the counts of one workgroup into the time of a dispatch.

Each resource, such as memory or arithmetic, is given the time that it would take if nothing else took any. The slowest
one mostly decides the total. The numbers here were fitted on an H200.
"""

from collections.abc import Mapping

from kgen.compiler.estimates.counts import Counts
from kgen.ir.machine import Machine
from kgen.ir.plan import Estimate
from kgen.ir.thread import Shader
from kgen.ir.types import divide_up

_BASE_REGISTERS = 24
"""The registers that every thread needs for addresses, counters and short-lived values."""
_LOADS_IN_FLIGHT = 96
"""The most registers that a driver gives to loads which it has issued early."""
_HIT_CYCLES = 35
"""The cycles of a short wait, such as for the compute unit's own cache."""
_HALF_RATE_SLOTS, _SPECIAL_SLOTS = 2, 8
"""How many times longer than a multiply-add these kinds of instruction keep their units busy."""
_DEPENDENT_CYCLES = 2.5
"""The cycles from one instruction of a subgroup to its next, which often needs the result."""
_HANDOVER_CYCLES = 300
"""The cycles from the end of one workgroup to the start of the next in its place."""
_CACHE_BURST = 1.5
"""While others idle, a compute unit gets up to this many times its share of the cache's bandwidth."""
_SHARPNESS = 4
"""The p of the p-norm that combines the times of the resources.

Resources overlap, but not perfectly. With this value, two that take equally long cost 19% more than one alone.
"""


def estimate(
    shader: Shader, counts: Counts, groups: int, units: int, machine: Machine, sizes: Mapping[str, int]
) -> Estimate:
    """Estimates the time of `groups` workgroups like the counted one, on so many compute `units`.

    `sizes` has the bytes of each buffer, by name.
    """
    subgroups = divide_up(shader.threads, machine.subgroup_width)
    most_registers = min(machine.thread_registers, machine.unit_registers // shader.threads)
    registers = min(_BASE_REGISTERS + counts.held_words + min(counts.loaded_words, _LOADS_IN_FLIGHT), most_registers)
    spilled = max(_BASE_REGISTERS + counts.held_words - most_registers, 0)
    resident = _resident_groups(shader, registers, machine)
    groups_a_unit = divide_up(groups, units)
    waves = divide_up(groups_a_unit, resident)

    def on_busiest_unit(cycles_a_subgroup: float) -> float:
        return groups_a_unit * subgroups * cycles_a_subgroup / machine.clock

    issue_slots = max(counts.instructions, _HALF_RATE_SLOTS * counts.half_rate, _SPECIAL_SLOTS * counts.special)
    # An instruction goes to memory as often as the register that it needs is a spilled one.
    spill_lines = counts.instructions * spilled / (registers + spilled)
    wait_cycles = counts.misses * machine.memory_latency + counts.hits * _HIT_CYCLES + _HANDOVER_CYCLES
    lone_subgroup_cycles = wait_cycles + counts.instructions * _DEPENDENT_CYCLES + counts.lines
    bytes_a_group = sum(map(sum, counts.sectors.values())) * machine.sector_bytes
    memory_bytes = _memory_bytes(counts, groups, min(groups, resident * units), machine, sizes)
    limits = {
        "memory": memory_bytes / (machine.memory_bandwidth * units),
        "the shared cache": max(groups / units, groups_a_unit / _CACHE_BURST) * bytes_a_group / machine.cache_bandwidth,
        "loads and stores": on_busiest_unit(counts.lines + spill_lines),
        "arithmetic": on_busiest_unit(issue_slots * machine.subgroup_width / machine.lanes),
        "matrix units": on_busiest_unit(counts.matrix_products / max(machine.matrix_lanes, 1)),
        "atomics": on_busiest_unit(counts.atomic_sectors * machine.atomic_cycles),
        "starting workgroups": groups_a_unit * machine.launch_cycles / machine.clock,
        "latency": waves * lone_subgroup_cycles / machine.clock,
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
    """The bytes that a dispatch moves to and from device memory, while `resident` workgroups run at once.

    Workgroups that share data are taken to find it in the cache, so one loop moves a buffer at most once. Several loops
    over one buffer move it again, unless what the running workgroups touch fits in the cache.
    """
    total = 0.0
    for (name, _), loops in counts.sectors.items():
        size = sizes.get(name, 0)
        bytes_by_loop = [min(sectors * machine.sector_bytes * groups, size) for sectors in loops]
        stays_cached = min(max(loops) * machine.sector_bytes * resident, size) <= machine.cache_bytes
        total += min(sum(bytes_by_loop), size) if stays_cached else sum(bytes_by_loop)
    return total
