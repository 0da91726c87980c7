"""Finds bounds on float values, which prove an index in range where it is rounded from a float, as in resampling."""

import math
import operator
from collections.abc import Callable

from kgen.ir.nodes import Node
from kgen.ir.types import f32, i32

Bounds = tuple[float, float]

_UNBOUNDED = -math.inf, math.inf
_DEPTH = 12
"""How many ops deep a value is followed. Anything further counts as unbounded."""
_SLACK = 2.0**-20
"""Each result may be off by this share of itself. That is eight ulps, and a device's division keeps within three."""
_SAFE_MAGNITUDES = 2.0**-100, 2.0**100
"""Outside this range, a bound is too near to where an f32 overflows or is flushed to 0."""
_ROUNDINGS: dict[str, Callable[[float], float]] = {
    "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round,
}  # fmt: skip
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def float_bounds(root: Node, integer_bounds: Callable[[Node], Bounds]) -> Bounds:
    """The least and the greatest value that a node has, wherever it is not NaN.

    `integer_bounds` gives those of an i32.
    """
    known: dict[Node, Bounds] = {}

    def visit(node: Node, depth: int) -> Bounds:
        if node not in known:
            if node.op == "cast" and node.type == f32 and node.args[0].type == i32:
                known[node] = _widened(*integer_bounds(node.args[0]))
            elif node.type != f32 or depth == _DEPTH:
                known[node] = _UNBOUNDED
            else:
                known[node] = _combined(node, lambda arg: visit(arg, depth + 1))
        return known[node]

    return visit(root, 0)


def _combined(node: Node, bounds: Callable[[Node], Bounds]) -> Bounds:
    """The bounds of a float op, given a function for the bounds of its operands."""
    op = node.op
    if op == "const" and math.isfinite(value := node.attrs["value"]):
        return value, value
    if op in _ROUNDINGS:
        low, high = (_ROUNDINGS[op](end) if math.isfinite(end) else end for end in bounds(node.args[0]))
        return low, high
    if op not in _ARITHMETIC and op not in ("minimum", "maximum", "where"):
        return _UNBOUNDED
    a, b = map(bounds, node.args[-2:])
    if op == "where":
        return min(a[0], b[0]), max(a[1], b[1])
    if op in ("minimum", "maximum"):
        pick = min if op == "minimum" else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    if not all(map(math.isfinite, (*a, *b))) or (op == "div" and b[0] <= 0 <= b[1]):
        return _UNBOUNDED
    ends = [_ARITHMETIC[op](x, y) for x in a for y in b]
    return _widened(min(ends), max(ends))


def _widened(low: float, high: float) -> Bounds:
    """Widens exact bounds to allow for rounding, or gives them up if they are near the ends of f32's range."""
    smallest, largest = _SAFE_MAGNITUDES
    if any(end and not smallest < abs(end) < largest for end in (low, high)):
        return _UNBOUNDED
    return low - abs(low) * _SLACK, high + abs(high) * _SLACK
