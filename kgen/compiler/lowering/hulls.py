"""Finds a hull: one stretch that covers the spans of all the elements of a workgroup.

In causal attention, row `i` sums over the keys up to `i`. A workgroup with the rows 64 to 127 then has the hull from 0
to 128. All its threads loop over that together, so they can share loads and wait at barriers, and each row masks out
the keys beyond its own.
"""

import functools
import math

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.tiles import Frame, Stretch, occupied
from kgen.compiler.planning.intervals import ANYTHING, Interval, Intervals
from kgen.compiler.scheduling.dims import Dim
from kgen.ir.index import INT_MAX, INT_MIN, Expr, maximum, minimum
from kgen.ir.nodes import Node
from kgen.ir.plan import MAX_ELEMENTS
from kgen.ir.tensor import indices
from kgen.ir.types import i32


def hull_of(context: Context, span: Node, frame: Frame) -> Stretch | None:
    """The stretch from the least start of a span to its greatest stop, over the elements of this workgroup.

    Returns None if finding it is not worth the cost, or if covering it could raise a fault that no element has.
    """
    checked = [n for n in context.stage.nodes if "fault" in n.attrs and not n.axes.isdisjoint(span.attrs["over"])]
    if not checked and (hull := _from_formulas(context, span, frame)):
        return hull
    # Only tiled products gain enough from looping together to be worth an exchange between threads.
    if not context.schedule.slab or not all(_is_checked_rightly(context, span, node, frame) for node in checked):
        return None
    key = "hull", context.key(span, frame)
    if context.emitter.recall(key) is None:
        context.emitter.remember(key, _from_values(context, span, frame))
    measured: Stretch = context.emitter.recall(key)
    return measured


def distance(context: Context, start: Expr, stop: Expr) -> Expr:
    """How many positions lie from `start` up to `stop`.

    If that may come near the end of i32, it is hidden behind a variable, so that what is worked out from it cannot be
    rearranged to overflow.
    """
    length = maximum(stop, start) - start
    if start == 0 or length.literal is not None or stop.high <= MAX_ELEMENTS:
        return length
    return context.index.name(context.index.node(length), 0, min(length.high, MAX_ELEMENTS))


def _from_formulas(context: Context, span: Node, frame: Frame) -> Stretch | None:
    """A hull found by interval arithmetic, where the bounds are formulas of the axes. It may be a little too wide."""

    def leaf(node: Node) -> Interval | None:
        tiles = [frame[dim] for dim in context.dims_of(node)]
        if all(tile.size == 1 for tile in tiles):
            value = context.index.expr(context.evaluate(node, frame)[0])
            return Interval(value, value)
        if node.op == "index" and len(tiles[0].dim.axes) == 1:
            return Interval(tiles[0].base, tiles[0].base + (tiles[0].size - 1))
        return None

    first, last = map(Intervals(leaf), span.args)
    if first.low == ANYTHING.low or last.high == ANYTHING.high:
        return None
    is_known = first.is_point and last.low != ANYTHING.low
    shared = distance(context, first.low, last.low) if is_known else None
    length = distance(context, first.low, last.high)
    return Stretch(first.low, length, last.high, span, loose=True, shared=shared, typical=mean_length(context, span))


def mean_length(context: Context, span: Node) -> float:
    """A guess at the length of one element's span. One that is not ragged is taken to cover half its axis."""
    (dim,) = context.dims.of(span.attrs["over"])
    return dim.covered if dim.axes[0] in context.planning.ragged else dim.covered / 2


def _wide_dims(context: Context, node: Node, frame: Frame) -> set[Dim]:
    """The dimensions of a node along which the workgroup holds more than one position."""
    return {dim for dim in context.dims_of(node) if dim in frame and frame[dim].size > 1}


def _is_checked_rightly(context: Context, span: Node, access: Node, frame: Frame) -> bool:
    """Whether a bounds check stays right over the exact hull, in that it fails only if some element's own would."""
    wide = _wide_dims(context, span, frame)
    if set(context.dims_of(span)) <= set(context.dims_of(access)):
        return True  # Each element masks it.
    if not wide.isdisjoint(context.dims_of(access)):
        return False
    # Spans with one start leave no gaps, and a bare index is furthest out at the ends.
    moving = [index for index in indices(access) if not index.axes.isdisjoint(span.attrs["over"])]
    return not _wide_dims(context, span.args[0], frame) or all(index.op == "index" for index in moving)


def _from_values(context: Context, span: Node, frame: Frame) -> Stretch:
    """The exact hull of the spans that are not empty, which the threads work out together."""
    emitter, index, dims = context.emitter, context.index, context.dims_of(span)
    starts, stops = (context.nodes(bound, dims, frame) for bound in span.args)
    present = context.present(dims, dims, frame)
    not_empty = [(*guard, emitter.op("lt", a, b)) for guard, a, b in zip(present, starts, stops, strict=True)]
    bits = sorted(occupied(frame[dim] for dim in dims))

    def extreme(op: str, values: list[Node], guards: list[Guard], typical: float) -> Expr:
        neutral = emitter.const(INT_MAX if op == "min" else INT_MIN, i32)
        pick = functools.partial(emitter.op, op)
        best = functools.reduce(pick, (index.masked(v, g, neutral) for v, g in zip(values, guards, strict=True)))
        for crossed in context.workgroup.rounds(bits):
            (copies,) = context.workgroup.gather([(best,)], crossed, ordered=False)
            best = functools.reduce(pick, (copy for (copy,) in copies))
        context.workgroup.guesses[best] = typical
        return index.name(best)

    typical = mean_length(context, span)
    if span.attrs["over"][0] in context.planning.ragged:
        typical *= math.prod(frame[dim].size for dim in dims)
    stop = extreme("max", stops, not_empty, typical)
    if _wide_dims(context, span.args[0], frame):
        start, shared = extreme("min", starts, not_empty, 0), None
    else:
        start = context.exprs(span.args[0], dims, frame)[0]
        shared = distance(context, start, minimum(extreme("min", stops, present, typical), stop))
    return Stretch(start, distance(context, start, stop), stop, span, loose=True, shared=shared, typical=typical)
