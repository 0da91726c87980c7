"""Schedules in which many threads run a loop for one owner together, with what it carries spread over them.

They suit a loop that reduces its own state in each round, such as a power iteration on each matrix of a batch.
"""

from kgen.compiler.planning.ownership import REGISTER_POINTS, most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.constraints import LARGEST_THREAD_BITS, most_thread_bits, unshared_axes
from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, Schedule, bits_for, registers
from kgen.ir.nodes import Axis

_UNROLL_BITS = 2
"""The register bits of an inner dimension, so that each thread has four loads in flight."""


def cooperative_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules that share a loop's state among threads. There are none unless the loop has inner axes."""
    if not stage.held and not stage.statements[0].block:
        return []
    unshared = unshared_axes(stage)
    dims = Dims(state, stage, lambda axis: axis in unshared)
    if not dims.inner:
        return []
    held = bits_for(most_points(stage.held))
    most = most_thread_bits(state, LARGEST_THREAD_BITS)
    longest = max(bits_for(dim.points) - _UNROLL_BITS for dim in dims.inner)
    # The thread bits to give one owner. With too few, a thread would hold more than its registers can.
    wanted = [max(held, longest), held, held + longest, held - _UNROLL_BITS, LANE_BITS]
    counts = dict.fromkeys(min(count, most) for count in wanted if min(count, most) >= held - bits_for(REGISTER_POINTS))
    return [_schedule(state, stage, dims, count, unshared) for count in counts if count > 0]


def _schedule(state: PlanningState, stage: Stage, dims: Dims, sharers: int, unshared: frozenset[Axis]) -> Schedule:
    """The schedule in which `sharers` thread bits work on each owner."""
    tiles: dict[Dim, Bits] = {}
    count = 0
    for dim in reversed(dims.of(stage.held)):
        size = bits_for(most_points(dim.axes))
        threads = min(size, sharers - count)
        tiles[dim], count = (*range(count, count + threads), *registers(size - threads)), count + threads
    for dim in dims.inner:
        if dim not in tiles:
            # Beside a held dimension, this one gives up the low bits. So those come last.
            unroll = 0 if not unshared.isdisjoint(dim.axes) else min(_UNROLL_BITS, bits_for(dim.points))
            bits = [*range(count, sharers), *range(count)][: bits_for(dim.points) - unroll]
            tiles[dim] = (*registers(unroll), *bits)
    owners = max((dim for dim in dims.tiled if unshared.isdisjoint(dim.axes)), key=lambda d: d.points, default=None)
    # If an owner takes no more than a subgroup, a workgroup takes several owners, up to two subgroups in all.
    if owners is None or sharers > LANE_BITS or stage.shared:
        return Schedule(dims, 1 << sharers, tiles)
    together = min(most_thread_bits(state, LANE_BITS + 1) - sharers, bits_for(owners.points))
    return Schedule(dims, 1 << (sharers + together), tiles | {owners: tuple(range(sharers, sharers + together))})
