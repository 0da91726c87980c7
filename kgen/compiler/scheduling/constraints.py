"""What every family of schedules must respect: the device's threads, and the loops of the stage."""

from kgen.compiler.planning.dataflow import host_value
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.compiler.scheduling.schedule import Bits, bits_for, registers
from kgen.ir.nodes import Axis
from kgen.ir.pacing import pace_axes

_UNROLLED_NODES = 4096
"""Registers times nodes stays below this, which bounds the time to compile."""
USUAL_THREAD_BITS = 8
"""Workgroups of 256 threads suit most work, on every vendor's hardware."""


def unshared_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which a loop's length varies, so that a thread can take only one position at a time."""
    axes: set[Axis] = set()
    for node in stage.nodes:
        if node.op == "while":
            axes |= node.body.results[0].axes
        elif node.op == "range" or (node.op == "span" and "length" not in node.attrs):
            axes.update(*(bound.axes for bound in node.args[:2] if host_value(bound) is None))
        if node.op == "range":
            axes |= pace_axes(node) - stage.held
    return frozenset(axes)


def register_tiles(stage: Stage, dims: Dims) -> dict[Dim, Bits]:
    """The tiles that keep the axes which loops hold whole, in each thread."""
    return {dim: registers(bits_for(most_points(dim.axes))) for dim in dims.of(stage.held)}


def most_thread_bits(state: PlanningState, wanted: int = USUAL_THREAD_BITS) -> int:
    """The bits of a thread's number, in the largest workgroup that is allowed and has at most `wanted` of them."""
    return min(wanted, min(state.target.limits.max_threads, state.machine.workgroup_threads).bit_length() - 1)


def most_register_bits(stage: Stage) -> int:
    """The register bits that all tiles may have together."""
    return max((_UNROLLED_NODES // len(stage.nodes)).bit_length() - 1, 0)


def snug_bits(points: int, most: int) -> int:
    """The most thread bits, up to `most`, with which tiles overhang so many points by no more than an eighth."""
    fitting = (bits for bits in range(most, 0, -1) if -points % (1 << bits) * 7 <= points)
    return next(fitting, 0)
