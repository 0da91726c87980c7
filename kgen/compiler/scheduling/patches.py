"""Schedules for loops whose length varies over a picture or a volume, as those of rays and fractals do.

A subgroup loops for as long as its slowest thread. Elements that lie close together tend to take the same path, and a
patch of 8 x 4 lies much closer together than a row of 32.
"""

from kgen.compiler.planning.dataflow import position
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.scheduling.constraints import most_thread_bits, register_tiles, snug_bits, unshared_axes
from kgen.compiler.scheduling.dims import Dims
from kgen.compiler.scheduling.schedule import Schedule, bits_for, registers
from kgen.ir.nodes import Axis, walk

_ACROSS, _DOWN = (0, 1, 2, 5), (3, 4, 6)
"""The thread bits along each side of the picture. Eight neighbours fill a sector, and a workgroup covers 16 x 8."""
_MOST_CHANNELS = 4
"""The most outputs that one thread takes if they share a loop, as the colours of a pixel do."""


def patch_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedule in patches.

    There is none unless each thread loops alone, for a time that varies along two long axes.
    """
    varying = memory_order(state, unshared_axes(stage) & (stage.grid - stage.singles), stage.nodes)
    channels, count = stage.grid.difference(varying), len(_ACROSS + _DOWN)
    if len(varying) < 2 or most_thread_bits(state) < count or state.points(channels) > _MOST_CHANNELS:
        return []
    *_, down, across = varying
    sides = {across: _ACROSS, down: _DOWN}
    is_snug = all(snug_bits(state.points([axis]), len(bits)) == len(bits) for axis, bits in sides.items())
    has_inner_axes = any(node.axes - stage.grid - stage.held for node in stage.nodes)
    if not is_snug or has_inner_axes or _reads_by_rows(state, stage, down, across):
        return []
    dims = Dims(state, stage, lambda axis: axis if axis in sides else axis in channels)
    tiles = register_tiles(stage, dims) | {dim: registers(bits_for(dim.points)) for dim in dims.of(channels)}
    return [Schedule(dims, 1 << count, tiles | {dims.holding[axis]: bits for axis, bits in sides.items()})]


def _reads_by_rows(state: PlanningState, stage: Stage, down: Axis, across: Axis) -> bool:
    """Whether a loop reads data that belong to one row, as in `table[row, middle]`.

    Threads along a row share those loads.
    """
    loops = (node for node in stage.nodes if node.block)
    loads = (node for loop in loops for node in walk(loop.body) if node.op == "load")
    places = (position(load) for load in loads if not state.placement[load.attrs["tensor"]].private)
    return any((down in place) != (across in place) for place in places)
