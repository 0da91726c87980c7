"""Schedules for a stage with phases: a workgroup takes one row, and its threads share out each phase's points."""

from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.constraints import LARGEST_THREAD_BITS, most_thread_bits
from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, Schedule, bits_for, registers

_REGISTER_BITS = (1, 0), (1, 1), (2, 0), (2, 2), (0, 0)
"""For each schedule, the register bits that a thread has of a phase's points, and how many of those are the lowest.

Two points a thread, with neighbours in neighbouring threads, was the fastest for row sorts on an H200.
"""


def phase_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules of a stage with phases. Each has as many threads as the smallest phase can keep busy."""
    dims, most = Dims(state, stage), most_thread_bits(state, LARGEST_THREAD_BITS)
    fewest = min(bits_for(state.points(phase[0].axes - stage.grid)) for phase in stage.phases)
    return [_schedule(stage, dims, min(max(fewest - held, LANE_BITS), most), held, low) for held, low in _REGISTER_BITS]


def _schedule(stage: Stage, dims: Dims, thread_bits: int, held: int, low: int) -> Schedule:
    """The schedule in which a thread holds up to `held` bits of a phase's points, of which `low` are the lowest."""
    tiles: dict[Dim, Bits] = {}
    for phase in stage.phases:
        free, spare, below = list(range(thread_bits)), held, low
        for dim in reversed(dims.of(phase[0].axes - stage.grid)):
            size = bits_for(dim.points)
            first = min(below, size)
            threads = free[: size - first]
            last = min(size - first - len(threads), spare - first)
            tiles.setdefault(dim, (*registers(first), *threads, *registers(last)))
            free, spare, below = free[len(threads) :], spare - first - last, below - first
    # What is left are the short reductions, which each thread takes whole.
    tiles |= {dim: registers(bits_for(dim.points)) for dim in dims.inner if dim not in tiles}
    return Schedule(dims, 1 << thread_bits, tiles)
