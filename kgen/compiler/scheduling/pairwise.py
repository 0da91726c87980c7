"""Schedules for work on all pairs that loads straight from memory, such as the forces among N bodies.

Each thread holds a square of pairs, so every element that it loads is used several times.
"""

from kgen.compiler.planning.dataflow import HEAVY
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import traffic
from kgen.compiler.scheduling.constraints import most_register_bits, most_thread_bits, register_tiles, unshared_axes
from kgen.compiler.scheduling.dims import Dim, Dims, vector_length
from kgen.compiler.scheduling.schedule import Bits, Schedule, bits_for, registers

_SHORTEST_SIDE = 16


def pairwise_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules of squares: none unless the stage computes far more values than it loads or stores."""
    accesses = [node for node in stage.nodes if node.op in ("load", "store")]
    space = max((node.axes for node in stage.nodes), key=state.points) - stage.sampled - stage.singles
    rounds = max((state.rounds.get(node, 1) for node in stage.nodes if node.op == "range"), default=1)
    largest = max(state.points(node.axes) for node in accesses)
    if rounds > 1 or not any(node.op in HEAVY for node in stage.nodes):
        # A loop stores only at its end, and a map's stores are the same under any schedule.
        largest = max((state.points(node.axes) for node in accesses if node.op == "load"), default=1)
    is_large = state.points(space) * rounds >= state.sizes.pair_points
    if not is_large or state.points(space) < state.sizes.pair_reuse * largest or unshared_axes(stage):
        return []
    loads = [node for node in accesses if node.op == "load" and state.points(node.axes) >= _SHORTEST_SIDE]
    dims = Dims(state, stage, lambda axis: tuple(axis in load.axes for load in loads))
    lacked = [dim for dim in dims.of(space) if any(dim not in dims.of(load.axes) for load in loads)]
    sides = sorted((dim for dim in lacked if dim.points >= _SHORTEST_SIDE), key=lambda dim: dim.points)[-2:]
    if len(sides) < 2 or not set(sides) & set(dims.grid) or register_tiles(stage, dims):
        return []
    moved = traffic(state, stage.nodes)
    sides.sort(key=lambda dim: (dim in dims.grid, -sum(moved[axis] for axis in dim.axes)))
    most = most_thread_bits(state)
    shapes = [(2, 2, most // 2), (2, 1, most // 2), (1, 1, most // 2), (3, 2, most // 2)]
    shapes += [(2, 2, most - 2), (2, 1, most), (2, 0, most)] if sides[0] in dims.inner else [(0, 0, most // 2)]
    found = [_schedule(state, stage, dims, sides, *shape) for shape in shapes]
    return sorted(found, key=lambda schedule: -min(_groups(schedule), 2 * state.units))


def _groups(schedule: Schedule) -> int:
    """How many workgroups a schedule typically has."""
    groups = 1
    for dim in schedule.dims.grid:
        groups *= -(-dim.points >> len(schedule.tiles.get(dim, ())))
    return groups


def _schedule(
    state: PlanningState, stage: Stage, dims: Dims, sides: list[Dim], first_held: int, second_held: int, lanes: int
) -> Schedule:
    """A square with so many register bits `held` on each side. The first has the low thread bits, `lanes` of them."""
    left = most_register_bits(stage) + 1
    tiles: dict[Dim, Bits] = {}
    count = 0
    for dim, held, threads in (sides[0], first_held, lanes), (sides[1], second_held, most_thread_bits(state) - lanes):
        held = max(min(held, left), 0)
        threads = min(threads, bits_for(dim.points) - held)
        below = held if vector_length(state, dims, dim, stage.nodes) > 1 else 0
        tiles[dim] = (*registers(below), *range(count, count + threads), *registers(held - below))
        count, left = count + threads, left - held
    for dim in dims.all:
        if (
            dim not in tiles
            and dim.extent is not None
            and stage.singles.isdisjoint(dim.axes)
            and stage.sampled.isdisjoint(dim.axes)
        ):
            wanted = dim.extent.high if dim.extent.high <= 4 else min(vector_length(state, dims, dim, stage.nodes), 4)
            tiles[dim] = registers(bits_for(wanted) if bits_for(wanted) <= left else 0)
            left -= len(tiles[dim]) // 2
    return Schedule(dims, 1 << count, tiles)
