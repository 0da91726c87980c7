"""The limits that every family of schedules must respect: those of the device, and those that the stage's loops set."""

from kgen.compiler.planning.dataflow import host_value, is_window
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.compiler.scheduling.schedule import Bits, bits_for, registers
from kgen.ir.nodes import Axis, Node
from kgen.ir.pacing import pace_axes
from kgen.ir.types import u32

_UNROLLED_NODES = 4096
"""The limit on a stage's nodes times the registers of each, which bounds the time to compile its shader."""
USUAL_THREAD_BITS = 8
"""Workgroups of 256 threads suit most work, on every vendor's hardware."""
SMALL_THREAD_BITS, LARGEST_THREAD_BITS = 7, 10
"""Workgroups of 128 threads, which every device allows, and of 1,024, which is the most that any does."""
_FULL_POSITIONS = 7
"""Tiles fit snugly if they have at least this many real positions for each one that overhangs."""


def unshared_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which some loop's length varies. A thread can take only one position of them at a time."""
    axes: set[Axis] = set()
    for node in stage.nodes:
        if node.op == "while":
            axes |= node.body.results[0].axes
        elif node.op == "range" or (node.op == "span" and not is_window(node)):
            axes.update(*(bound.axes for bound in node.args[:2] if host_value(bound) is None))
        if node.op == "range":
            axes |= pace_axes(node) - stage.held
    return frozenset(axes)


def register_tiles(stage: Stage, dims: Dims) -> dict[Dim, Bits]:
    """The tiles that keep each axis that a loop holds whole, in the registers of every thread."""
    return {dim: registers(bits_for(most_points(dim.axes))) for dim in dims.of(stage.held)}


def most_thread_bits(state: PlanningState, wanted: int = USUAL_THREAD_BITS) -> int:
    """The number of thread bits to use: `wanted`, or fewer if the device or the machine limits its workgroups."""
    return min(wanted, min(state.target.limits.max_threads, state.machine.workgroup_threads).bit_length() - 1)


def most_register_bits(stage: Stage) -> int:
    """The most register bits that all tiles together may have."""
    return max((_UNROLLED_NODES // len(stage.nodes)).bit_length() - 1, 0)


def snug_bits(points: int, most: int) -> int:
    """The most thread bits, up to `most`, at which no more than an eighth of the threads fall beyond `points`."""
    for bits in range(most, 0, -1):
        overhang = -points % (1 << bits)
        if overhang * _FULL_POSITIONS <= points:
            return bits
    return 0


def word_bits(store: Node) -> int:
    """The register bits with which a thread holds a whole word of a store. Part of a word would need an atomic."""
    return bits_for(u32.itemsize // store.attrs["tensor"].dtype.itemsize)
