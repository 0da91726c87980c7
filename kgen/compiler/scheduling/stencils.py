"""Schedules for stencils, pools and small convolutions, where neighbouring outputs read much the same inputs.

Each thread holds a small block of outputs, and the **taps**, which are the positions of the window, are unrolled.
Lowering then finds equal addresses, so an input is loaded once for the whole block. Under a 3 x 3 window, a block of 4
x 2 outputs needs 24 inputs and not 72.
"""

import itertools
from collections import Counter

from kgen.compiler.planning.dataflow import cone, steering
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import NEAR, contiguous_axis, memory_order, slopes_of
from kgen.compiler.scheduling.constraints import (
    SMALL_THREAD_BITS,
    most_register_bits,
    most_thread_bits,
    snug_bits,
    unshared_axes,
)
from kgen.compiler.scheduling.dims import Dim, Dims, item_length, length_of, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, VECTOR_BITS, Bits, Schedule, bits_for, registers
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes, indices
from kgen.ir.types import divide_up, f32

_MOST_TERMS = 2048
"""The limit on outputs times taps in one thread, which bounds the time to compile."""
_SOFTWARE_TERMS = 64
"""The same limit on a software driver, whose compiler is far slower."""
_MOST_TAPS = 16
"""The longest dimension of a window that is unrolled whole. A longer one is a loop over half this many at a time."""
_FEW_CHANNELS = 4
"""A dimension this short, such as the colours of a pixel, is held whole by each thread."""
_WIDEST_BLOCK_BITS = 3
"""A block is at most 8 outputs wide, even where a vector holds 16."""
_BORDER_OPS = frozenset({"minimum", "maximum", "mod"})
"""The ops that clamp or wrap an index at the border, which keeps its loads from being vectors."""


def stencil_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The schedules of blocks. There are none unless some access slides along the grid."""
    if not state.is_large or stage.held or stage.window or stage.ragged or unshared_axes(stage):
        return []
    if any(node.block for node in stage.nodes):
        return []
    sliding = memory_order(state, _sliding_axes(state, stage), stage.statements)[::-1][:2]
    if not sliding:
        return []
    lane = contiguous_axis(state, stage.statements[0])
    taps = {axis for node in stage.nodes for axis in bound_axes(node)}
    # The axes that lie inside the sliding ones in memory are one run, as the pixels and colours of a row are.
    stored_order = memory_order(state, stage.grid, stage.statements)[::-1]
    run = {lane, *itertools.takewhile(lambda axis: axis not in sliding, stored_order)}
    dims = Dims(state, stage, lambda axis: axis if axis in sliding or axis in taps else axis in run)
    sides = [dims.holding[axis] for axis in sliding]
    channels = dims.holding[lane] if lane in stage.grid and lane not in sliding and lane else None
    # Each block is the register bits along the inner sliding axis, and along the outer one. The likeliest is first.
    if channels is None:
        vector = min(bits_for(item_length(stage.statements[0])), _WIDEST_BLOCK_BITS)
        blocks = [(vector, 1), (vector, 2), (vector, 0), (3, 0), (1, 1), (0, 2)]
    else:
        blocks = [(2, 1), (2, 0), (1, 1), (2, 2), (2, 3), (0, 0)]
    if channels and len(sides) == 1:
        blocks.insert(0, (3, 0))
    if stage.sampled:
        # A halo is computed twice, so taller blocks pay.
        blocks = [(2, 2), *(block for block in blocks if block != (2, 3))]
    found = (_schedule(state, stage, dims, channels, dict(zip(sides, block, strict=False))) for block in blocks)
    return list({str(schedule): schedule for schedule in found if schedule}.values())


def _sliding_axes(state: PlanningState, stage: Stage) -> set[Axis]:
    """The axes of the grid along which one step moves some index a little, onto what a neighbour reads."""
    reads = [node for node in stage.nodes if node.op in ("load", "sample") and node.axes.isdisjoint(stage.sampled)]
    sources = Counter(node.attrs.get("tensor") for node in reads)
    sliding = set()
    for node in reads:
        is_repeated = sources[node.attrs.get("tensor")] > 1
        for index in node.args[1:] if node.op == "sample" else indices(node):
            # Lowering cannot see that two taps fall on one input, if their places are rounded from floats.
            has_taps = bool(index.axes - stage.grid) and all(each.type != f32 for each in cone([index]))
            for axis, slope in slopes_of(state, index).items():
                overlaps = has_taps or node.op == "sample" or (is_repeated and _is_shifted(index))
                if axis in stage.grid and 0 < slope <= NEAR and overlaps and state.points([axis]) > _FEW_CHANNELS:
                    sliding.add(axis)
    return sliding


def _is_shifted(index: Node) -> bool:
    """Whether an index adds a small number to something."""
    sums = (node for node in cone([index], lambda node: node.op != "load") if node.op in ("add", "sub"))
    return any(arg.op == "const" and abs(arg.attrs["value"]) <= _MOST_TAPS for node in sums for arg in node.args)


def _schedule(
    state: PlanningState, stage: Stage, dims: Dims, channels: Dim | None, block: dict[Dim, int]
) -> Schedule | None:
    """The schedule for one `block`, which has the register bits of each sliding dimension.

    It is None if a thread could not hold the block and also unroll the innermost taps.
    """
    tiles = {dim: registers(min(count, bits_for(dim.points))) for dim, count in block.items()}
    unrolled = set()
    if channels and most_points(channels.axes) <= _FEW_CHANNELS:
        tiles[channels] = registers(bits_for(most_points(channels.axes)))
        unrolled.add(channels)
    elif channels:
        tiles[channels] = registers(min(bits_for(vector_length(state, dims, channels, stage.nodes)), VECTOR_BITS))
    held_bits = sum(map(len, tiles.values()))
    if held_bits > most_register_bits(stage) + 1:
        return None
    room = (_SOFTWARE_TERMS if state.target.cuts_loops else _MOST_TERMS) >> held_bits
    for node in stage.nodes:
        taps = _tap_tiles(dims.of(bound_axes(node)), room)
        if taps is None:
            return None
        tiles = taps | tiles
        unrolled |= {dim for dim, bits in taps.items() if most_points(dim.axes) <= 1 << len(bits)}
    order = [*([channels] if channels else []), *block, *reversed(dims.tiled)]
    count, most = 0, most_thread_bits(state, SMALL_THREAD_BITS)
    for dim in dict.fromkeys(order):
        held = tiles.get(dim, ())
        # A wide tile is also a flat one, whose rows share less of the cache.
        limit = LANE_BITS if count == 0 and len(block) > 1 else most - count
        threads = snug_bits(divide_up(dim.points, 1 << len(held)), min(limit, most - count))
        tiles[dim], count = (*held, *range(count, count + threads)), count + threads
    exact = frozenset(dim for dim in unrolled if dim.extent is not None and (dim.extent.literal or 0) > 1)
    addressing = steering(stage.nodes)
    # Inside the border a clamp drops out only if the index is a formula in integers.
    has_clamps = any(node.op in _BORDER_OPS for node in addressing) and all(node.type != f32 for node in addressing)
    splits_border = has_clamps and not state.sectioned
    tile_counts = {dim: (length_of(dim.axes).literal or 0) >> len(tiles[dim]) for dim in block}
    bordered = frozenset(dim for dim in block if tile_counts[dim] >= state.sizes.bordered_tiles and splits_border)
    return Schedule(dims, 1 << count, tiles, unrolled=exact, bordered=bordered)


def _tap_tiles(taps: tuple[Dim, ...], room: int) -> dict[Dim, Bits] | None:
    """The tiles that unroll the dimensions of one reduction, the innermost first, into at most `room` registers.

    Gives None if even the innermost does not fit.
    """
    tiles: dict[Dim, Bits] = {}
    for dim in reversed(taps):
        length = most_points(dim.axes)
        if length > _MOST_TAPS:
            length = _MOST_TAPS // 2 if not tiles else 1
        if length > room and not tiles:
            return None
        length = length if length <= room else 1
        tiles[dim], room = registers(bits_for(length)), room // max(length, 1)
    return tiles
