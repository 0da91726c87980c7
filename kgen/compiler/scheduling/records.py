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
from kgen.ir.nodes import Axis, all_axes
from kgen.ir.tensor import bound_axes, indices, spans
from kgen.ir.types import divide_up

_MOST_OUTPUTS = 16
"""For one thread. More put the stores of neighbouring threads too far apart."""
_MOST_TERMS = 4
"""The longest axis of a reduction that is unrolled within a record."""
_LONGEST_LOOP = 256
"""The most terms that a thread adds up alone. More are better shared among threads."""


def record_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules with a record for each thread, the longest record first.

    There are none unless the innermost axes of what a large stage stores are short. The stage may have reductions.
    Short ones are unrolled, as in the product of two small matrices, and a thread loops along the others.
    """
    loops = [node for node in stage.nodes if node.op in HEAVY or node.block]
    inner = all_axes(stage.nodes).union(*map(bound_axes, loops)) - stage.grid
    is_map = all(node.op == "reduce" and not spans(node) for node in loops) and not stage.sampled
    if not (state.is_large and is_map) or stage.held or stage.window or stage.ragged or stage.singles:
        return []
    short = frozenset(axis for axis in inner if _is_literal(axis) and most_points([axis]) <= _MOST_TERMS)
    if state.points(inner - short) > _LONGEST_LOOP:
        return []
    schedules: list[Schedule] = []
    record: list[Axis] = []
    for axis in memory_order(state, all_axes(stage.statements), stage.statements)[:0:-1]:
        record.append(axis)
        if not _is_literal(axis) or most_points(record) > _MOST_OUTPUTS:
            break
        held = short.union(record)
        widest = max(sum(bits_for(most_points([each])) for each in node.axes & held) for node in stage.nodes)
        spare_bits = most_register_bits(stage) - widest
        if 1 << widest <= _MOST_OUTPUTS * _MOST_TERMS and _is_permuted(stage, record):
            spare_bits = max(spare_bits, 0)
        # Beside a loop, four records spill on Intel's cards, although their pressure is counted as low.
        takes_four = short == inner and most_points(record) << VECTOR_BITS <= _MOST_OUTPUTS
        runs = (VECTOR_BITS, 0) if takes_four else (0,)
        if most_points([axis]) > 1 and state.points(stage.grid - set(record)) > 1:
            schedules[:0] = [_schedule(state, stage, held, bits) for bits in runs if bits <= spare_bits]
    return schedules


def _is_literal(axis: Axis) -> bool:
    return axis.extent is not None and axis.extent.literal is not None


def _is_permuted(stage: Stage, record: list[Axis]) -> bool:
    """Whether a load takes a record's positions in another order, as `.at(i, (i + 1) % 3)` makes it do.

    Such a stage has a copy of its work for each order. With every position known, the copies become one again, so its
    shader is far shorter than its nodes suggest.
    """
    loads = (node for node in stage.nodes if node.op == "load")
    return any(i.op == "mod" and i.axes and i.axes <= set(record) for node in loads for i in indices(node))


def _schedule(state: PlanningState, stage: Stage, record: frozenset[Axis], run_bits: int) -> Schedule:
    """The schedule in which a thread makes `1 << run_bits` neighbouring records. Four always fill whole words."""
    dims = Dims(state, stage, lambda axis: axis if axis in record else None)
    held = dims.of(record)
    rest = max((dim for dim in dims.tiled if dim not in held), key=lambda dim: dim.points)
    count = snug_bits(divide_up(rest.points, 1 << run_bits), most_thread_bits(state))
    tiles = {dim: registers(bits_for(dim.points)) for dim in held} | {rest: (*registers(run_bits), *range(count))}
    return Schedule(dims, 1 << count, tiles, unrolled=frozenset(dim for dim in held if dim.points > 1))
