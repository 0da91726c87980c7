"""Reorders and resizes schedules to meet the hints that a kernel's author gave."""

import dataclasses

from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.constraints import most_thread_bits
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Schedule, bits_for, registers
from kgen.ir.tensor import Hints

_MOST_REGISTER_BITS = 8
"""No hint makes a thread hold more than 256 values of one node."""
_LONGEST_SLAB = 256
"""No hint makes a slab longer than this."""


def unmet_hints(hints: Hints, schedule: Schedule) -> list[str]:
    """Each hint that a schedule goes against, in words. A hint for an axis that the stage lacks does not count."""
    unmet = [f"threads={hints.threads}"] if hints.threads not in (None, schedule.threads) else []
    for dim, (name, size) in _hinted(hints, schedule).items():
        if size != (schedule.slab if dim in schedule.depths else schedule.tile_length(dim)):
            unmet.append(f"a tile of {size} along {name}")
    return unmet


def following_hints(state: PlanningState, schedules: list[Schedule]) -> list[Schedule]:
    """Adds a resized copy of each schedule, and sorts them all so that those which meet the most hints come first.

    Among equals, matrix units come before FMA, and tiled products before plain reductions. The last schedule, which
    fits every device, stays last.
    """
    *others, last = schedules
    resized = [(_resized(state, schedule), schedule) for schedule in others or [last]]

    def rank(pair: tuple[Schedule, Schedule]) -> tuple[int, bool, bool]:
        schedule, original = pair
        return len(unmet_hints(state.hints, schedule)), not original.slab, original.unit is None

    ranked = sorted([*((schedule, schedule) for schedule in others), *resized], key=rank)
    distinct = {str(schedule): schedule for schedule, _ in ranked}
    return [*distinct.values(), last]


def _hinted(hints: Hints, schedule: Schedule) -> dict[Dim, tuple[str, int]]:
    """The dimensions of a schedule that have a hint, each with the hint's axis name and tile size."""
    dims = [*schedule.dims.tiled, *schedule.dims.inner]
    return {dim: (name, size) for name, size in hints.tiles for dim in dims if any(a.name == name for a in dim.axes)}


def _resized(state: PlanningState, schedule: Schedule) -> Schedule:
    """A schedule with register bits added to its tiles, or taken from them, to give them the hinted sizes.

    Thread bits that the hints add go to the fastest dimension of the grid.
    """
    hints, tiles, slab, threads = state.hints, dict(schedule.tiles), schedule.slab, schedule.threads
    wanted = most_thread_bits(state, bits_for(hints.threads or threads))
    if schedule.dims.tiled and not slab and not schedule.bordered and 1 << wanted > threads:
        dim = schedule.dims.tiled[-1]
        if dim not in schedule.unrolled:
            tiles[dim], threads = (*tiles.get(dim, ()), *range(bits_for(threads), wanted)), 1 << wanted
    for dim, (_, size) in _hinted(hints, schedule).items():
        bits = list(tiles.get(dim, ()))
        if dim in schedule.depths:
            slab = size
        elif dim not in schedule.unrolled and dim not in schedule.bordered and not schedule.unit:
            bits += registers(bits_for(size) - len(bits))
            while len(bits) > bits_for(size) and None in bits:
                del bits[max(place for place, bit in enumerate(bits) if bit is None)]
            tiles[dim] = tuple(bits)
    is_small = sum(bits.count(None) for bits in tiles.values()) <= _MOST_REGISTER_BITS
    if not is_small or slab > _LONGEST_SLAB:
        return schedule
    return dataclasses.replace(schedule, threads=threads, tiles=tiles, slab=slab)
