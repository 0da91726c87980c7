"""Schedules for work on all pairs that loads straight from memory, such as the forces among N bodies.

Each thread holds a square of pairs, so every element that it loads is used several times.
"""

import math
from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import traffic
from kgen.compiler.scheduling.constraints import most_register_bits, most_thread_bits, register_tiles, unshared_axes
from kgen.compiler.scheduling.dims import Dim, Dims, vector_length
from kgen.compiler.scheduling.schedule import Bits, Schedule, bits_for, registers
from kgen.ir.types import divide_up

_SHORTEST_SIDE = 16
"""A shorter dimension cannot be a side of the square."""
_GROUPS_A_UNIT = 2
"""A schedule with fewer workgroups than this for each compute unit goes to the back of the list."""
_FEW_POINTS = 4
"""Along any other dimension, such as that of three coordinates, a thread holds at most this many positions."""


class _Square(NamedTuple):
    """The shape of one schedule, in bits."""

    first_held: int
    second_held: int
    """The register bits of each side."""
    lanes: int
    """The thread bits of the first side, which are the low ones. The second side gets the rest."""


def pairwise_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules of squares. There are none unless the stage computes far more values than it loads or stores."""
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
    # The sides are the two longest dimensions that some load lacks, since such a load is reused along them.
    lacked = [dim for dim in dims.of(space) if any(dim not in dims.of(load.axes) for load in loads)]
    sides = sorted((dim for dim in lacked if dim.points >= _SHORTEST_SIDE), key=lambda dim: dim.points)[-2:]
    if len(sides) < 2 or not set(sides) & set(dims.grid) or register_tiles(stage, dims):
        return []
    moved = traffic(state, stage.nodes)
    sides.sort(key=lambda dim: (dim in dims.grid, -sum(moved[axis] for axis in dim.axes)))
    most = most_thread_bits(state)
    half = most // 2
    squares = [_Square(2, 2, half), _Square(2, 1, half), _Square(1, 1, half), _Square(3, 2, half)]
    if sides[0] in dims.inner:
        squares += [_Square(2, 2, most - 2), _Square(2, 1, most), _Square(2, 0, most)]
    else:
        squares.append(_Square(0, 0, half))
    found = [_schedule(state, stage, dims, sides, square) for square in squares]
    return sorted(found, key=lambda schedule: -min(_groups(schedule), _GROUPS_A_UNIT * state.units))


def _groups(schedule: Schedule) -> int:
    """How many workgroups a schedule typically has."""
    return math.prod(divide_up(dim.points, schedule.tile_length(dim)) for dim in schedule.dims.grid)


def _schedule(state: PlanningState, stage: Stage, dims: Dims, sides: list[Dim], square: _Square) -> Schedule:
    """The schedule in which each thread holds a `square` of the two `sides`, as far as its registers allow."""
    spare = most_register_bits(stage) + 1
    tiles: dict[Dim, Bits] = {}
    count = 0
    wanted = (square.first_held, square.lanes), (square.second_held, most_thread_bits(state) - square.lanes)
    for dim, (held, threads) in zip(sides, wanted, strict=True):
        held = max(min(held, spare), 0)
        threads = min(threads, bits_for(dim.points) - held)
        below = held if vector_length(state, dims, dim, stage.nodes) > 1 else 0
        tiles[dim] = (*registers(below), *range(count, count + threads), *registers(held - below))
        count, spare = count + threads, spare - held
    for dim in dims.all:
        if dim in tiles or dim.extent is None or not (stage.singles | stage.sampled).isdisjoint(dim.axes):
            continue
        length = dim.extent.high
        if length > _FEW_POINTS:
            length = min(vector_length(state, dims, dim, stage.nodes), _FEW_POINTS)
        tiles[dim] = registers(bits_for(length) if bits_for(length) <= spare else 0)
        spare -= len(tiles[dim]) // 2  # Few nodes have such a dimension, so its bits count half.
    return Schedule(dims, 1 << count, tiles)
