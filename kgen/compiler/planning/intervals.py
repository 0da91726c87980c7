"""The least and greatest values of integer nodes, as expressions."""

from collections.abc import Callable
from typing import NamedTuple

from kgen.compiler.planning.dataflow import INDEX_OPS, fits_i32, host_value, index_op
from kgen.ir.index import INT_MAX, INT_MIN, Expr, at_most, maximum, minimum
from kgen.ir.nodes import Node
from kgen.ir.types import i32, integer_range


class Interval(NamedTuple):
    low: Expr
    high: Expr
    exact: frozenset[object] | None = None
    """If both ends are reached: the axes and counters that the value depends on."""

    @property
    def is_point(self) -> bool:
        return self.low == self.high


ANYTHING = Interval(Expr(INT_MIN), Expr(INT_MAX))
_LONGEST_TEXT = 400
"""Ends that grow past this are given up, so that long chains take linear time."""


class Intervals:
    """`leaf` gives the interval of a node that it knows about, such as an axis or a counter, else None."""

    def __init__(self, leaf: Callable[[Node], Interval | None]) -> None:
        self._leaf = leaf
        self._known: dict[Node, Interval] = {}

    def __call__(self, root: Node) -> Interval:
        pending = [root]
        while pending:
            node = pending[-1]
            operands = node.args[node.op == "where" :] if node.op in INDEX_OPS or node.op == "where" else ()
            if node in self._known:
                pending.pop()
            elif found := self._given(node):
                self._known[node] = found
            elif missing := [arg for arg in operands if arg not in self._known]:
                pending += missing
            else:
                self._known[node] = _checked(_combine(node, [self._known[arg] for arg in operands]))
        return self._known[root]

    def _given(self, node: Node) -> Interval | None:
        if node.op in ("const", "size", "scalar") and (value := host_value(node)):
            return Interval(value, value, frozenset()) if fits_i32(value) else ANYTHING
        return self._leaf(node)


def _checked(result: Interval) -> Interval:
    ends = result.low, result.high
    return result if all(fits_i32(end) and len(str(end)) < _LONGEST_TEXT for end in ends) else ANYTHING


def _combine(node: Node, operands: list[Interval]) -> Interval:
    if node.op == "cast" and node.type == i32 and node.args[0].dtype.itemsize < 4 and node.args[0].dtype.kind != "f":
        least, most = integer_range(node.args[0].dtype)
        return Interval(Expr(least), Expr(most))
    if not operands:
        return ANYTHING
    a, b = operands[0], operands[-1]
    exact = None
    if a.exact is not None and b.exact is not None and (len(operands) == 1 or not a.exact & b.exact):
        exact = a.exact | b.exact
    op = node.op
    if op in ("mul", "and") and a.is_point:
        a, b = b, a
    if op == "where":
        return Interval(minimum(a.low, b.low), maximum(a.high, b.high))
    if op == "and" and b.low.low >= 0:
        return Interval(Expr(0), b.high)
    if op == "mod" and b.low.low > 0:
        return Interval(Expr(0), minimum(a.high, b.high - 1) if at_most(0, a.low) else b.high - 1)
    if op in ("add", "minimum", "maximum") or (op == "mul" and a.low.low >= 0 and b.low.low >= 0):
        corners = (a.low, b.low), (a.high, b.high)
    elif op in ("sub", "neg"):
        corners = ((a.low, b.high), (a.high, b.low)) if op == "sub" else ((a.high, a.high), (a.low, a.low))
    elif op in ("mul", "floordiv", "shl", "shr") and b.is_point and b.low.low >= 0:
        corners = (a.low, b.low), (a.high, b.low)
    elif op == "mul" and b.is_point and b.low.high <= 0:
        corners = (a.high, b.low), (a.low, b.low)
    else:
        return ANYTHING
    low, high = (index_op(op, list(corner)) for corner in corners)
    return Interval(low, high, exact) if low and high else ANYTHING
