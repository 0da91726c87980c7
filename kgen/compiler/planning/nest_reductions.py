"""Reduces some axes first, where reducing all of them at once would lose what the schedules rely on.

A reduction over several axes runs along one fused index. That has three costs, each with its own order of reducing:

- An access that shifts an axis, as `x[i + 1, j]` does, must take that index apart again for each element. That is cheap
  only if the rows are a power of two long. So each row is reduced first.
- A sum over all pairs, of `f(p[i], p[j])`, has no grid along which threads could share their loads. So `j` goes first.
- A filter's gradient, which sums `x[n, i + u] * g[n, i]`, has only the few taps `u` for a grid. So the axes that slide
  go first, and `n` joins the grid of a result that is stored.
"""

from kgen.compiler.planning.dataflow import cone, surface
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.identities import REDUCING_OPS
from kgen.compiler.planning.materialize import to_memory
from kgen.compiler.planning.products import find_contraction
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes, indices, spans

_NESTED = Topic("{} reduces its inner axes first", "{} runs along all of its axes at once")


def nest_reductions(state: PlanningState) -> None:
    """Turns such a reduction into two. The first guess is not to, so only the search does this.

    It needs `tiles` loops to be flattened, and must run before `materialize`.
    """
    if not state.is_large:
        return
    write = Writer()
    for node in state.body.nodes:
        first, is_stored = _first_axes(state, node)
        if first and state.decisions.decide(_NESTED, node, guess=False):
            kind = node.attrs["kind"]
            inner = write.add("reduce", node.dtype, node.args[0], kind=kind, over=first)
            inner.at, inner.name = node.at, node.name
            if is_stored:
                to_memory(state, write.nodes.pop(), write)
            others = tuple(axis for axis in bound_axes(node) if axis not in first)
            write.redefine(node, write.add("reduce", node.dtype, inner, kind=kind, over=others))
        else:
            write.nodes.append(node)
    state.body.nodes = write.nodes


def _first_axes(state: PlanningState, node: Node) -> tuple[tuple[Axis, ...], bool]:
    """The axes that a node might better reduce first, if any, and whether the result of that is to be stored."""
    if not _can_nest(state, node):
        return (), False
    row = _long_row(state, node)
    return (row, False) if row else (_sliding_axes(state, node), True)


def _can_nest(state: PlanningState, node: Node) -> bool:
    """Whether a node is a reduction along several whole axes that could be two, and is not tiled as it is."""
    if node.op != "reduce" or node.attrs["kind"] not in REDUCING_OPS or spans(node) or find_contraction(state, node):
        return False
    over = bound_axes(node)
    return len(over) > 1 and is_storable(over) and node.args[0].axes.issuperset(over)


def _long_row(state: PlanningState, node: Node) -> tuple[Axis, ...]:
    """The innermost axis of a reduction, if it is long, and is one of a pair or has to be found by a division."""
    over = bound_axes(node)
    row = memory_order(state, over, surface(node.args))[-1]
    is_shifted = any(not index.axes.isdisjoint(over) for index in _shifted_indices(node))
    is_divided = is_shifted and (extent_of(row).literal or 0).bit_count() != 1
    is_over_pairs = not any(load.op == "load" and load.axes.issuperset(over) for load in cone(node.args))
    return (row,) if state.points([row]) >= state.sizes.shared_row and (is_divided or is_over_pairs) else ()


def _sliding_axes(state: PlanningState, node: Node) -> tuple[Axis, ...]:
    """The axes of a reduction that slide against those of its result, if they are long and it has others too."""
    over, slid = bound_axes(node), [index for index in _shifted_indices(node) if index.axes & node.axes]
    sliding = tuple(axis for axis in over if any(axis in index.axes for index in slid))
    is_long = state.points(sliding) >= state.sizes.shared_row
    return sliding if is_long and len(sliding) < len(over) and is_storable(node.axes) else ()


def _shifted_indices(node: Node) -> list[Node]:
    """The indices of a reduction's own loads that are more than a bare axis."""
    loads = (load for load in surface(node.args) if load.op == "load")
    return [index for load in loads for index in indices(load) if index.op != "index"]
