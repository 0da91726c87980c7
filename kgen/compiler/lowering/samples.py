"""Evaluates samples: values that are computed at the positions which a load would have read.

In a blur of a blur, the outer one reads the inner at `i - 1`, `i` and `i + 1`. If a thread holds four neighbouring
positions of `i`, those are twelve reads but only six distinct positions, and the inner blur is computed at those six.
"""

import functools
import itertools
import math

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import both
from kgen.compiler.lowering.tiles import Frame, listed_tile, occupied
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node

_MOST_WASTE = 2
"""A box around the wanted points is computed whole if it has at most this many times as many points."""


def sample(context: Context, node: Node, frame: Frame) -> list[Node]:
    """The registers of a sample. Those with equal indices share one evaluation."""
    over, dims = node.attrs["over"], context.dims_of(node)
    value, fills = node.args[0], node.args[len(over) + 1 :]
    columns = [context.exprs(index, dims, frame) for index in node.args[1 : len(over) + 1]]
    points = [tuple(column[n] for column in columns) for n in range(context.count(dims, frame))]
    in_box = functools.partial(_in_box, context, value, over, frozenset(occupied(frame[dim] for dim in dims)))
    box = [list(dict.fromkeys(column)) for column in columns]
    if math.prod(map(len, box)) <= _MOST_WASTE * len(points):
        # A slice at a time, so that a driver which keeps this order needs few registers.
        slices = [[[at], *box[1:]] for at in box[0]] if len(box) > 1 else [box]
        found = {point: each for part in slices for point, each in in_box(part).items()}
    else:
        found = {point: in_box([[at] for at in point])[point] for point in dict.fromkeys(points)}
    values = [found[point] for point in points]
    if not fills:
        return values
    inside = [both(*(context.index.within(at, extent_of(a)) for at, a in zip(p, over, strict=True))) for p in points]
    return list(map(context.index.masked, values, inside, context.nodes(fills[0], dims, frame)))


def _in_box(
    context: Context, value: Node, over: tuple[Axis, ...], follows: frozenset[int], box: list[list[Expr]]
) -> dict[tuple[Expr, ...], Node]:
    """Evaluates `value` at every combination of the positions in `box`, which has a list of them for each axis.

    The positions differ along the thread bits that they `follow`, so no reduction in `value` can share out over those.
    """
    frame: Frame = {}
    for axis, positions in zip(over, box, strict=True):
        guards = [context.index.within(at, extent_of(axis)) for at in positions]
        frame[context.dims.holding[axis]] = listed_tile(context.dims.holding[axis], positions, guards, follows)
    return dict(zip(itertools.product(*box), context.nodes(value, list(frame), frame), strict=True))
