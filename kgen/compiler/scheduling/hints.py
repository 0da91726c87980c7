"""Bends schedules to the hints of a kernel's author."""

import dataclasses

from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.constraints import most_thread_bits
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Schedule, bits_for, registers
from kgen.ir.tensor import Hints

_MOST_REGISTER_BITS = 8
"""No hint makes a thread hold more than 256 values of one node."""


def unmet_hints(hints: Hints, schedule: Schedule) -> list[str]:
    """Each hint that a schedule goes against, in words. An axis that the stage lacks is not one."""
    unmet = [f"threads={hints.threads}"] if hints.threads not in (None, schedule.threads) else []
    for dim, (name, size) in _hinted(hints, schedule).items():
        if size != (schedule.slab if dim in schedule.depths else schedule.tile_length(dim)):
            unmet.append(f"a tile of {size} along {name}")
    return unmet


def following_hints(state: PlanningState, schedules: list[Schedule]) -> list[Schedule]:
    """The schedules that meet most hints come first: those that did already, then others resized to."""
    *others, last = schedules
    resized = [_resized(state, schedule) for schedule in others or [last]]
    engine = [(not schedule.slab, schedule.unit is None) for schedule in schedules]
    ranked = sorted(
        zip([*others, *resized], engine[: len(others)] + engine, strict=False),
        key=lambda pair: (len(unmet_hints(state.hints, pair[0])), pair[1]),
    )
    return [*{str(schedule): schedule for schedule, _ in ranked}.values(), last]


def _hinted(hints: Hints, schedule: Schedule) -> dict[Dim, tuple[str, int]]:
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
    return (
        dataclasses.replace(schedule, threads=threads, tiles=tiles, slab=slab) if is_small and slab <= 256 else schedule
    )
