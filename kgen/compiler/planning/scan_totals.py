"""Turns a scan of which only the last position is used into a reduction. Every `kg.reduce` is such a scan.

The front end takes that position with a **pick**: `sum(where(j == n - 1, scanned[j], 0), over=j)`. As written, that
would work out every running value, and store them all if the axis is long.
"""

from typing import NamedTuple

from kgen.compiler.planning.dataflow import Users, host_blocks, host_value, surface, users_of
from kgen.compiler.planning.forward_stores import remove_unused
from kgen.compiler.planning.identities import NUMERIC_KINDS
from kgen.compiler.planning.split_long import window_length
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.windows import running_along, scan_like, window_of, window_totals
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import DType, boolean, i32


class _Pick(NamedTuple):
    """A reduction that takes the last value of one of a scan's results, after casting it to each of `casts`."""

    node: Node
    position: int
    casts: tuple[DType, ...]


def reduce_scans(state: PlanningState) -> None:
    """Rewrites each scan whose results are only picked. It needs loops to be placed, and must precede `materialize`."""
    for block in list(host_blocks(state.body)):
        if not any(node.op == "scan" for node in block.nodes):
            continue
        users, write = users_of(block), Writer()
        replaced: dict[Node, Node] = {}
        for node in block.nodes:
            if node in replaced:
                write.redefine(node, write.add("cast", node.dtype, replaced[node]))
                continue
            write.nodes.append(node)
            if node.op == "scan" and (picks := _picks_of(node, users)):
                totals = _totals(state, node, write)
                for pick in picks:
                    replaced[pick.node] = totals[pick.position]
                    for dtype in pick.casts:
                        replaced[pick.node] = write.cast(replaced[pick.node], dtype)
        block.nodes = write.nodes
        if replaced:
            remove_unused(state)


def _picks_of(scan: Node, users: Users) -> list[_Pick]:
    """The picks of a scan's results. There are none if anything else uses a result."""
    if spans(scan) or not is_storable(scan.axes):
        return []
    picks: list[_Pick] = []
    pending = [(result, result.attrs["position"], tuple[DType, ...]()) for result in users.get(scan, ())]
    while pending:
        value, position, casts = pending.pop()
        for user in users.get(value, ()):
            if user.op == "cast":
                pending.append((user, position, (*casts, user.dtype)))
                continue
            sums = users.get(user, [])
            if not _keeps_last(user, value, bound_axes(scan)[0]) or not all(_adds_up(each, scan) for each in sums):
                return []
            picks += (_Pick(each, position, casts) for each in sums)
    return picks


def _keeps_last(node: Node, value: Node, axis: Axis) -> bool:
    """Whether a node is `value` at the last position of an axis, and zero at the others."""
    if node.op != "where" or node.args[1] is not value or node.args[0].op != "eq":
        return False
    (index, end), other = node.args[0].args, node.args[2]
    is_last = index.op == "index" and index.attrs["axis"] is axis and host_value(end) == extent_of(axis) - 1
    return is_last and other.op == "const" and not other.attrs["value"]


def _adds_up(node: Node, scan: Node) -> bool:
    """Whether a node is a sum, or an `any`, along the whole of a scan's axis."""
    is_sum = node.op == "reduce" and node.attrs["kind"] in ("sum", "any")
    return is_sum and bound_axes(node) == bound_axes(scan) and not spans(node)


def _totals(state: PlanningState, scan: Node, write: Writer) -> list[Node]:
    """Writes the values that a scan ends with, which are zeros if its axis is empty."""
    (axis,), (first, *others) = bound_axes(scan), scan.body.results
    if not others and first.op in NUMERIC_KINDS and first.type != boolean and set(first.args) == set(scan.body.params):
        total = write.add("reduce", first.dtype, scan.args[0], kind=NUMERIC_KINDS[first.op], over=(axis,))
        total.at = scan.at
        exists = write.add("lt", boolean, write.size(0), write.size(extent_of(axis)))
        return [total if extent_of(axis).low else write.add("where", first.dtype, exists, total, _zero(first, write))]
    results = scan_like(scan, scan.args, axis, write, is_total=True)
    # A window sees only its own positions, so it cannot also run something else along the whole axis.
    while not running_along(surface(scan.args), (axis,)) and (length := window_length(state, scan)):
        window = window_of(state, scan, length, {}, write)
        (axis,) = window.axes
        results = scan_like(scan, window_totals(state, scan, window, write), axis, write, is_total=True)
        scan = results[0].args[0]
    is_last = write.add("eq", boolean, write.index(axis), write.size(extent_of(axis) - 1))
    return [_pick(result, is_last, axis, write) for result in results]


def _pick(result: Node, is_last: Node, axis: Axis, write: Writer) -> Node:
    kept = write.add("where", result.dtype, is_last, result, _zero(result, write))
    total = write.add("reduce", result.dtype, kept, kind="any" if result.type == boolean else "sum", over=(axis,))
    total.at = result.args[0].at
    return total


def _zero(like: Node, write: Writer) -> Node:
    return write.cast(write.add("const", i32, value=0), like.dtype)
