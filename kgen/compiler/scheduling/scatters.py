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

_RUN_BITS = (3, 4, 2, 0)
"""The register bits to try for a thread's run of rows, the likeliest first."""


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
