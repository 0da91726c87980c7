"""Moves values between lanes before a store, so that neighbouring lanes write neighbouring addresses.

In a matrix unit's fragment, four neighbouring lanes hold two columns each, and a lane's next two lie eight further on.
So lane 0 has columns 0, 1, 8 and 9. As f16, one store by the four lanes is only half a sector. After the exchange, lane
0 has columns 0 to 3. Each step swaps a thread bit of the tile with a register bit above it.

In a loop along rows, each lane has several items of its own row. After the exchange, each store of eight lanes writes
eight items of one row.
"""

from collections.abc import Sequence

from kgen.compiler.lowering.buffers import ItemWrite
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.tiles import Frame, run_length
from kgen.compiler.planning.strides import contiguous_axis
from kgen.compiler.scheduling.dims import Dim, vector_length
from kgen.compiler.scheduling.schedule import bits_for
from kgen.ir.nodes import Node
from kgen.ir.tensor import indices, stored
from kgen.ir.types import f32, i32, i64

_LONGEST_RUN = 4
"""Four lanes with so many f16 each fill a sector."""
_TEAM_BITS = 3
"""Eight lanes with a vector each fill a cache line."""


def widened(context: Context, store: Node, dims: Sequence[Dim], frame: Frame) -> tuple[Frame, list[Node]] | None:
    """Gives each thread longer runs along a store's contiguous dimension.

    Returns the new frame and the store's values in it, or None if the store would gain nothing.
    """
    (value, where), axis = stored(store), contiguous_axis(context.planning, store)
    if not context.schedule.unit or axis is None or value.op != "cast" or value.args[0].type != f32:
        return None
    dim = context.dims.holding[axis]
    is_plain = where.op == "const" and all(index.op == "index" for index in indices(store))
    if not is_plain or dim not in dims or vector_length(context.planning, context.dims, dim, [store]) < _LONGEST_RUN:
        return None
    bits, order = list(frame[dim].bits), [*(other for other in dims if other is not dim), dim]
    # The two highest bits of a trimmed tile must stay register bits.
    values, end = None, -2 if frame[dim].trimmed else None
    while (run := run_length(tuple(bits))) < _LONGEST_RUN and None in bits[bits_for(run) : end]:
        place, lane = bits_for(run), bits[bits_for(run)]
        if lane is None or not context.workgroup.shuffles(lane):
            break
        values = _swapped(context, values or context.nodes(value.args[0], order, frame), run, lane)
        bits[bits.index(None, place)], bits[place] = lane, None
    if values is None:
        return None
    rounded = [context.index.node(context.apply(value, [each])) for each in values]
    return frame | {dim: frame[dim].placed(tuple(bits))}, list(context.spread(rounded, order, dims, frame))


def transposed(context: Context, writes: list[ItemWrite]) -> list[ItemWrite]:
    """Trades a thread's stores with its neighbours', so that each of them is made by all of those lanes together.

    The index of an item travels with its words, and is negative where nothing is to be stored.
    """
    emitter, index, workgroup = context.emitter, context.index, context.workgroup
    bits = min(bits_for(len(writes)), _TEAM_BITS, bits_for(workgroup.threads))
    buffer, team = writes[0].buffer, 1 << bits
    is_one_buffer = all(write.buffer is buffer for write in writes) and buffer.length is None
    if not (bits and workgroup.shuffles(bits - 1) and workgroup.is_together and is_one_buffer) or buffer.element == i64:
        return writes
    nowhere, traded = emitter.const(-1, i32), []
    with emitter.phase("Trade items with the neighbouring threads, so that each store fills a cache line of one row."):
        for first in range(0, len(writes), team):
            own = writes[first : first + team]
            places = [index.masked(write.place, write.guard, nowhere) for write in own] + [nowhere] * (team - len(own))
            items = [write.item for write in own] + [own[0].item] * (team - len(own))
            columns = [places, *([emitter.extract(item, n) for item in items] for n in range(buffer.width))]
            for bit in range(bits):
                columns = [_swapped(context, column, 1 << bit, bit) for column in columns]
            for place, *words in zip(*columns, strict=True):
                traded.append(ItemWrite((emitter.op("lt", nowhere, place),), place, emitter.vector(words), buffer))
    return traded


def _swapped(context: Context, values: list[Node], run: int, lane: int) -> list[Node]:
    """Trades runs of `run` registers between the two lanes that differ in the thread bit `lane`.

    If the lower lane has the runs (a, b) and the upper has (c, d), the lower ends with (a, c) and the upper with (b,
    d).
    """
    emitter, index = context.emitter, context.index
    is_upper = index.holds(index.less(0, context.workgroup.thread // (1 << lane) % 2))
    swapped = values.copy()
    for first in (register for register in range(len(values)) if not register & run):
        low, high = values[first], values[first + run]
        ((_, (theirs,)),) = context.workgroup.gather([(emitter.select(is_upper, low, high),)], (lane,), ordered=False)
        swapped[first], swapped[first + run] = (
            emitter.select(is_upper, theirs, low),
            emitter.select(is_upper, high, theirs),
        )
    return swapped
