"""Schedules for maps whose outputs come in small records, such as the colours of a pixel or the texels of a block.

Each thread makes whole records. Their short axes are then known when compiling, so no thread divides to find its place
along them, tables that they index fold away, and what a record's outputs share is computed once.
"""

from kgen.compiler.planning.dataflow import HEAVY
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.scheduling.constraints import most_register_bits, most_thread_bits, snug_bits
from kgen.compiler.scheduling.dims import Dims
from kgen.compiler.scheduling.schedule import VECTOR_BITS, Schedule, bits_for, registers
from kgen.ir.nodes import Axis
from kgen.ir.types import divide_up

_MOST_OUTPUTS = 16
"""For one thread. More put the stores of neighbouring threads too far apart."""


def record_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules with a record for each thread, the longest record first.

    There are none unless the stage is a large map, and the innermost axes of what it stores are short.
    """
    is_map = not any(node.op in HEAVY or node.block or node.axes - stage.grid for node in stage.nodes)
    if not (state.is_large and is_map) or stage.held or stage.window or stage.ragged or stage.singles:
        return []
    schedules: list[Schedule] = []
    record: list[Axis] = []
    for axis in memory_order(state, stage.grid, stage.statements)[:0:-1]:
        record.append(axis)
        if axis.extent is None or axis.extent.literal is None or most_points(record) > _MOST_OUTPUTS:
            break
        spare_bits = most_register_bits(stage) - sum(bits_for(most_points([each])) for each in record)
        runs = (VECTOR_BITS, 0) if most_points(record) << VECTOR_BITS <= _MOST_OUTPUTS else (0,)
        if axis.extent.literal > 1:
            schedules[:0] = [_schedule(state, stage, list(record), bits) for bits in runs if bits <= spare_bits]
    return schedules


def _schedule(state: PlanningState, stage: Stage, record: list[Axis], run_bits: int) -> Schedule:
    """The schedule in which a thread makes `1 << run_bits` neighbouring records. Four always fill whole words."""
    dims = Dims(state, stage, lambda axis: axis if axis in record else None)
    held = dims.of(record)
    rest = max((dim for dim in dims.tiled if dim not in held), key=lambda dim: dim.points)
    count = snug_bits(divide_up(rest.points, 1 << run_bits), most_thread_bits(state))
    tiles = {dim: registers(bits_for(dim.points)) for dim in held} | {rest: (*registers(run_bits), *range(count))}
    return Schedule(dims, 1 << count, tiles, unrolled=frozenset(dim for dim in held if dim.points > 1))
