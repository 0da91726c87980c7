"""Reduces each row of a picture or a volume first, where reducing all of its axes at once would need divisions.

A reduction over several axes runs along one fused index. An access that shifts an axis, as `x[i + 1, j]` does, must
take that index apart again for each element, which is cheap only if the rows are a power of two long.
"""

from kgen.compiler.planning.dataflow import surface
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.identities import REDUCING_OPS
from kgen.compiler.planning.products import find_contraction
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes, indices, spans

_BY_ROWS = Topic("{} reduces each row first", "{} runs along all of its axes at once")


def reduce_rows_first(state: PlanningState) -> None:
    """Turns such a reduction into two. The first guess is not to, so only the search does this.

    It needs `tiles` loops to be flattened, and must run before `materialize`.
    """
    if not state.is_large:
        return
    write = Writer()
    for node in state.body.nodes:
        row = _divided_row(state, node)
        if row and state.decisions.decide(_BY_ROWS, node, guess=False):
            kind, others = node.attrs["kind"], tuple(axis for axis in bound_axes(node) if axis is not row)
            rows = write.add("reduce", node.dtype, node.args[0], kind=kind, over=(row,))
            rows.at, rows.name = node.at, node.name
            write.redefine(node, write.add("reduce", node.dtype, rows, kind=kind, over=others))
        else:
            write.nodes.append(node)
    state.body.nodes = write.nodes


def _divided_row(state: PlanningState, node: Node) -> Axis | None:
    """The innermost axis of a reduction, if it is long and a shifted load would have to find it by a division."""
    if node.op != "reduce" or node.attrs["kind"] not in REDUCING_OPS or spans(node) or find_contraction(state, node):
        return None
    over, reached = bound_axes(node), surface(node.args)
    if len(over) < 2 or not is_storable(over) or not node.args[0].axes.issuperset(over):
        return None
    row = memory_order(state, over, reached)[-1]
    if state.points([row]) < state.sizes.shared_row or (extent_of(row).literal or 0).bit_count() == 1:
        return None
    shifted = (index for load in reached if load.op == "load" for index in indices(load) if index.op != "index")
    return row if any(not index.axes.isdisjoint(over) for index in shifted) else None
