"""Schedules for resampling, where an address takes much arithmetic and is the same for every channel.

Neighbouring threads take neighbouring outputs, and each takes its output in several channels. So it works out each
address, and each weight, once for them all. With no channels, it still takes all of an output's taps by itself.
"""

from kgen.compiler.planning.dataflow import cone, depends_on_data
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis
from kgen.compiler.scheduling.constraints import (
    most_register_bits,
    most_thread_bits,
    snug_bits,
    unshared_axes,
    word_bits,
)
from kgen.compiler.scheduling.dims import Dims
from kgen.compiler.scheduling.schedule import Schedule, bits_for, registers
from kgen.ir.nodes import all_axes
from kgen.ir.tensor import indices
from kgen.ir.types import f32

_CHANNEL_BITS = 3, 2
"""The register bits to try for the channels: a thread takes eight of them, or four."""
_MOST_TAPS = 16
"""The most points around a position that are unrolled."""
_LOOPED_TAP_BITS = 2
"""More points are a loop, which takes one vector of weights at a time."""


def follows_coordinates(stage: Stage) -> bool:
    """Whether some address is rounded from a float that is data, as in a warp or the lookup of a texture.

    Neighbouring outputs then mostly read neighbouring inputs, which the estimate cannot know. On an H200, a thread for
    each output is twice as fast as sharing its taps where they do, and takes a fifth longer where they do not.
    """
    addressing = cone(index for node in stage.nodes if node.op == "load" for index in indices(node))
    return depends_on_data(node for node in addressing if node.op == "cast" and node.args[0].type == f32)


def gather_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules for resampling. There are none unless addresses come from floats, data or remainders."""
    if not state.is_large or stage.sampled or stage.window or unshared_axes(stage):
        return []
    addressing = cone(index for node in stage.nodes if node.op == "load" for index in indices(node))
    costly = [node for node in addressing if node.op in ("load", "mod") or node.type == f32]
    addressed = frozenset(axis for node in costly for axis in node.axes)
    if contiguous_axis(state, stage.statements[0]) not in addressed or any(node.block for node in stage.nodes):
        return []
    dims = Dims(state, stage, lambda axis: axis in addressed)
    wide = [dim for dim in dims.tiled if dim.points > 1]
    outputs = [dim for dim in wide if dim.axes[0] in addressed]
    channels = [dim for dim in wide if dim not in outputs]
    is_long = most_points(axis for dim in dims.inner for axis in dim.axes) > _MOST_TAPS
    if len(outputs) != 1 or len(channels) > 1 or (is_long and not channels):
        return []
    count = snug_bits(outputs[0].points, most_thread_bits(state))
    word = registers(max(map(word_bits, stage.statements)))
    taps = {dim: registers(bits_for(dim.points)) for dim in dims.inner}
    if is_long:
        # Every inner dimension is a loop. The one along the rows of the weights takes a vector at a time.
        along_rows = all_axes(indices(node)[-1] for node in stage.nodes if node.op == "load" and node.axes > addressed)
        innermost = max(dims.inner, key=lambda dim: not along_rows.isdisjoint(dim.axes))
        taps = dict.fromkeys(dims.inner, ()) | {innermost: registers(_LOOPED_TAP_BITS)}
    tiles = {outputs[0]: (*word, *range(count))} | taps
    if not channels:
        return [Schedule(dims, 1 << count, tiles)] if taps else []
    most = min(bits_for(channels[0].points), most_register_bits(stage) - len(word))
    held = dict.fromkeys(min(bits, most) for bits in _CHANNEL_BITS if most > 0)
    return [Schedule(dims, 1 << count, tiles | {channels[0]: registers(bits)}) for bits in held]
