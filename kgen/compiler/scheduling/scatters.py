"""Schedules for stores that accumulate rows at positions which are data, as `out[ids[i], d] += x[i, d]` does.

An atomic moves one element, so neighbouring threads take neighbouring elements of a row, which the device then updates
a sector at a time. Each thread takes a run of rows, and lowering merges its updates of those that turn out to have the
same position.
"""

from kgen.compiler.planning.accumulation import accumulates, is_tally
from kgen.compiler.planning.dataflow import HEAVY, position
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis, strides
from kgen.compiler.scheduling.constraints import most_register_bits, most_thread_bits, snug_bits, unshared_axes
from kgen.compiler.scheduling.dims import Dims
from kgen.compiler.scheduling.schedule import LANE_BITS, Schedule, bits_for, registers
from kgen.ir.nodes import Axis, Node

_RUN_BITS = (3, 4, 2, 0)
"""The register bits to try for a thread's run of rows, the likeliest first."""
_FLAT_BITS = (2, 1, 3, 0)
"""The same for the points that a thread takes of a window, which are far apart and do not merge."""


def scatter_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules for atomics in device memory.

    There are none unless the stage accumulates along a contiguous axis.
    """
    store = stage.statements[0]
    if not accumulates(store) or is_tally(state, store) or not state.is_large:
        return []
    lane = contiguous_axis(state, store)
    if lane is None or unshared_axes(stage) or any(node.op in HEAVY for node in stage.nodes):
        return []
    steps = strides(state, store)
    if state.points([lane]) < 1 << LANE_BITS and _goes_on(state, store, lane):
        return _flat_schedules(state, stage)
    dims = Dims(state, stage, lambda axis: axis in position(store) and axis in steps)
    row = dims.holding[lane]
    others = [dim for dim in dims.tiled if dim is not row]
    if row not in dims.tiled or len(others) != 1:
        return []
    most = most_thread_bits(state)
    lanes = min(bits_for(row.points), max(snug_bits(row.points, most), LANE_BITS), most)
    runs = dict.fromkeys(min(bits, most_register_bits(stage)) for bits in _RUN_BITS)
    tiles = ({row: tuple(range(lanes)), others[0]: (*registers(bits), *range(lanes, most))} for bits in runs)
    return [Schedule(dims, 1 << most, each) for each in tiles]


def _goes_on(state: PlanningState, store: Node, lane: Axis) -> bool:
    """Whether the row along `lane` is followed in memory by the next one of a window, as a pixel's channels are."""
    steps = strides(state, store)
    after = steps[lane] * state.points([lane])
    return any(step == after and axis not in position(store) for axis, step in steps.items() if axis is not lane)


def _flat_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules in which neighbouring threads take neighbouring points of the store, if all are one dimension."""
    dims, most = Dims(state, stage), most_thread_bits(state)
    wide = [dim for dim in dims.tiled if dim.points > 1]
    unrolled = dict.fromkeys(min(bits, most_register_bits(stage)) for bits in _FLAT_BITS if len(wide) == 1)
    return [Schedule(dims, 1 << most, {wide[0]: (*range(most), *registers(bits))}) for bits in unrolled]
