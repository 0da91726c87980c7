"""Interval analysis: finds the least and the greatest value of an i32 node, as expressions that the host can work out.

With `i` below `n`, the index `2 * i + 1` lies in `1..2 * n - 1`. That interval is **exact**, since both ends are
reached, so the host may raise a BoundsError if it overhangs a tensor. The interval of `i - i // 2` is not exact, since
`i` appears twice. An inexact interval can prove an index right, but never wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

from kgen.compiler.planning.dataflow import INDEX_OPS, counter_of, fits_i32, host_value, index_op, loop_bounds
from kgen.compiler.planning.float_ranges import float_bounds
from kgen.ir.index import INT_MAX, INT_MIN, Expr, at_most, maximum, minimum
from kgen.ir.nodes import Axis, Node
from kgen.ir.types import f32, i32, integer_range


class Interval(NamedTuple):
    """The least and the greatest value that a node can have."""

    low: Expr
    high: Expr
    exact: frozenset[object] | None = None
    """None unless both ends are reached. If they are, it has the axes and loop counters that the value depends on."""

    @property
    def is_point(self) -> bool:
        return self.low == self.high


ANYTHING = Interval(Expr(INT_MIN), Expr(INT_MAX))
_LONGEST_TEXT = 400
"""An interval is given up once the text of one end is this long, so that long chains take linear time."""


class Intervals:
    """Finds and remembers the interval of any i32 node.

    `leaf` gives the interval of a node that the caller knows about, such as the position along an axis, and otherwise
    None.
    """

    def __init__(self, leaf: Callable[[Node], Interval | None]) -> None:
        self._leaf = leaf
        self._known: dict[Node, Interval] = {}

    def __call__(self, root: Node) -> Interval:
        pending = [root]
        while pending:
            node = pending[-1]
            operands = node.args if node.op in INDEX_OPS else ()
            if node.op == "where":
                operands = node.args[1:]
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
        """The interval of a node that needs no i32 operand's: a host value, a leaf, or a cast of a float.

        Otherwise None.
        """
        if node.op in ("const", "size", "scalar") and (value := host_value(node)):
            return Interval(value, value, frozenset()) if fits_i32(value) else ANYTHING
        if (found := self._leaf(node)) or node.op != "cast" or node.type != i32 or node.args[0].type != f32:
            return found
        low, high = float_bounds(node.args[0], lambda integer: (self(integer).low.low, self(integer).high.high))
        # The cast truncates and saturates, and makes 0 of NaN.
        return Interval(Expr(int(max(min(low, 0), INT_MIN))), Expr(int(min(max(high, 0), INT_MAX))))


def whole_axis(node: Node) -> Interval | None:
    """The interval of the position along an axis that has an extent. None for any other node."""
    extent = node.attrs["axis"].extent if node.op == "index" else None
    return None if extent is None else Interval(Expr(0), extent - 1)


def data_intervals() -> Intervals:
    """Intervals that hold whatever the data, and at positions past the end of an axis too.

    They know nothing of axes, nor of casts from floats, which only the device's own arithmetic keeps within bounds.
    """
    return Intervals(lambda node: ANYTHING if node.op == "cast" and node.args[0].dtype.kind == "f" else None)


class LoopIntervals(Intervals):
    """Intervals that know the range of every axis, and of the counter of each loop that `enter` has been given."""

    def __init__(self) -> None:
        super().__init__(self._counter)
        self._counters: dict[Node | Axis, Interval] = {}

    def _counter(self, node: Node) -> Interval | None:
        if node.op != "index":
            return self._counters.get(node)
        axis = node.attrs["axis"]
        return self._counters.get(axis) or Interval(Expr(0), axis.extent - 1, frozenset([axis]))

    def enter(self, loop: Node) -> Interval:
        """Gives the interval of the counter of a `range` or `tiles` loop over all elements, and remembers it."""
        start, stop = map(self, loop_bounds(loop))
        step = loop.attrs.get("step", 1)
        low, high = (start.low, stop.high - 1) if step > 0 else (stop.low + 1, start.high)
        # A bound that might wrap has no exact interval, although the host can work it out.
        is_exact = start.exact == stop.exact == frozenset()
        if loop.op == "tiles":
            is_exact = start.exact == frozenset() and stop.exact is not None and stop.exact <= loop.args[0].axes
        if is_exact:
            slack = (high - low) % abs(step)
            low, high = (low, high - slack) if step > 0 else (low + slack, high)
        counter = counter_of(loop)
        self._counters[counter] = Interval(low, high, frozenset([counter]) if is_exact else None)
        return self._counters[counter]


def _checked(result: Interval) -> Interval:
    """An interval as it is, or ANYTHING if the value might wrap or the ends have grown too long."""
    ends = result.low, result.high
    return result if all(fits_i32(end) and len(str(end)) < _LONGEST_TEXT for end in ends) else ANYTHING


def _combine(node: Node, operands: list[Interval]) -> Interval:
    """The interval of a node, from those of its operands."""
    if node.op == "cast" and node.type == i32 and node.args[0].dtype.itemsize < 4 and node.args[0].dtype.kind != "f":
        least, most = integer_range(node.args[0].dtype)
        return Interval(Expr(least), Expr(most))
    if not operands:
        return ANYTHING
    a, b = operands[0], operands[-1]
    # Both operands reach their ends together only if they depend on different axes.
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
    # The rest are monotonic. `corners` has the operands at which the result is least, and then greatest.
    if op in ("add", "minimum", "maximum") or (op == "mul" and a.low.low >= 0 and b.low.low >= 0):
        corners = (a.low, b.low), (a.high, b.high)
    elif op == "sub":
        corners = (a.low, b.high), (a.high, b.low)
    elif op == "neg":
        corners = (a.high, a.high), (a.low, a.low)
    elif op in ("mul", "floordiv", "shl", "shr") and b.is_point and b.low.low >= 0:
        corners = (a.low, b.low), (a.high, b.low)
    elif op == "mul" and b.is_point and b.low.high <= 0:
        corners = (a.high, b.low), (a.low, b.low)
    else:
        return ANYTHING
    low, high = (index_op(op, list(corner)) for corner in corners)
    return Interval(low, high, exact) if low and high else ANYTHING
