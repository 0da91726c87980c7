"""Splits an axis in two where one operand of a product sees only its quotient, or only its remainder.

In a grouped convolution, the image is read at `o // 32 * 32 + c` and the filters at `o`. Both operands have `o`, so
there is no product along it. With `o = 32 * o_high + o_low`, the image lacks `o_low`, which gives the product its
columns. A transposed convolution, whose filters are read at `y % 2`, gains its rows in the same way.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kgen.compiler.planning.copying import offset_of
from kgen.compiler.planning.dataflow import cone, host_value, refresh_axes
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.products import is_sum_of_products
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, all_axes, contents, walk
from kgen.ir.plan import MOST_SHIFT
from kgen.ir.types import i32

_SPLIT = Topic("{} is split in two, to give a product a side", "{} is left whole")


class _Gain(NamedTuple):
    """What a split of one axis by `period` would gain: a side of the product grows `growth` times as long."""

    period: int
    growth: int


def split_axes(state: PlanningState) -> None:
    """Splits such axes. It must run after `check_bounds`, and before the passes that act on products."""
    if not state.is_large:
        return
    for total in [node for node in state.body.nodes if is_sum_of_products(state, node)]:
        for axis, (period, growth) in _gains(state, total).items():
            is_side = growth >= state.sizes.product_side
            if _is_free(state, axis) and state.decisions.decide(_SPLIT, total, is_side, f"the axis {axis.name}"):
                _split(state, axis, period)


def _division(node: Node) -> tuple[Axis, int, int] | None:
    """The axis, the offset and the period of `(axis + offset) // period` or its remainder. None for other nodes."""
    if node.op not in ("floordiv", "mod") or node.type != i32:
        return None
    (position, offset), divisor = offset_of(node.args[0]), host_value(node.args[1])
    period = divisor.literal if divisor else None
    if position is None or position.op != "index" or not period or period < 2 or abs(offset) > MOST_SHIFT:
        return None
    return position.attrs["axis"], offset, period


def _distinct_factors(term: Node) -> list[Node]:
    """The nodes that a term is the product of. Each is listed once, however often it is multiplied in."""
    return [node for node in cone([term], lambda node: node.op == "mul" and node.type == term.type) if node.op != "mul"]


def _gains(state: PlanningState, total: Node) -> dict[Axis, _Gain]:
    """The best split of each axis whose split would lengthen a side of a sum."""
    factors = _distinct_factors(total.args[0])
    best: dict[Axis, _Gain] = {}
    for factor in factors:
        for axis, period, op in _only_divided(factor):
            others = [other for other in factors if other is not factor and axis in other.axes]
            has_side = bool((factor.axes & total.axes) - all_axes(others))
            if others and has_side and axis in total.axes and axis.extent and axis.extent.divisible_by(period):
                growth = period if op == "floordiv" else state.points([axis]) // period
                if axis not in best or growth > best[axis].growth:
                    best[axis] = _Gain(period, growth)
    return {axis: gain for axis, gain in best.items() if gain.growth > 1 and state.points([axis]) > gain.period}


def _only_divided(factor: Node) -> Iterator[tuple[Axis, int, str]]:
    """Each axis of which a factor sees only the quotient or only the remainder, with that period and op."""
    # How the factor sees each axis: as a period and an op, or as None if it sees the whole position.
    ways: dict[Axis, set[tuple[int, str] | None]] = {}
    for node in cone([factor], lambda node: _division(node) is None):
        if node.op == "index":
            ways.setdefault(node.attrs["axis"], set()).add(None)
        elif division := _division(node):
            axis, offset, period = division
            # With an offset, a quotient depends on the remainder too.
            ways.setdefault(axis, set()).add((period, node.op) if node.op == "mod" or offset % period == 0 else None)
    for axis, (way, *more) in ways.items():
        if way and not more:
            yield axis, *way


def _is_free(state: PlanningState, axis: Axis) -> bool:
    """Whether two axes can stand in for an axis: no block uses it, nothing runs along it, and nothing names it."""
    if axis.name in dict(state.hints.tiles):
        return False
    for node in walk(state.body):
        if axis in node.attrs.get("over", ()) or (node.block and axis in all_axes([node, *contents(node)])):
            return False
        if axis in node.axes and ("fault" in node.attrs or "fetches" in node.attrs or node.op == "span"):
            return False
    return True


def _split(state: PlanningState, axis: Axis, period: int) -> None:
    """Replaces an axis by its quotient and its remainder, everywhere."""
    high = state.axis(f"{axis.name}_high", extent_of(axis) // period)
    low, write = state.axis(f"{axis.name}_low", Expr(period)), Writer()
    divisions = {node: division for node in state.body.nodes if (division := _division(node))}
    for node in state.body.nodes:
        divided, offset, by = divisions.get(node, (None, 0, 0))
        if divided is axis and by == period:
            write.redefine(node, _divide(node.op, high, low, offset, period, write))
        elif node.op == "index" and node.attrs["axis"] is axis:
            first = write.index_op("mul", write.index(high), period)
            write.redefine(node, write.index_op("add", first, write.index(low)))
        else:
            write.nodes.append(node)
            if node.op == "store" and axis in node.axes:
                node.axes = node.axes - {axis} | {high, low}
    state.body.nodes = write.nodes
    refresh_axes(state.body)


def _divide(op: str, high: Axis, low: Axis, offset: int, period: int, write: Writer) -> Node:
    """Writes the quotient or the remainder of `high * period + low + offset`, and gives the last node."""
    whole, rest = divmod(offset, period)
    if not rest and op == "mod":
        return write.index(low)
    if op == "mod":
        return write.index_op("mod", write.index_op("add", write.index(low), rest), period)
    quotient = write.index_op("add", write.index(high), whole) if whole else write.index(high)
    if not rest:
        return quotient
    carry = write.index_op("floordiv", write.index_op("add", write.index(low), rest), period)
    return write.index_op("add", quotient, carry)
