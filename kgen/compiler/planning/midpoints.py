"""Estimates the mean number of rounds of loops whose bounds are formulas of axes and extents."""

import math
import operator
from collections.abc import Callable

from kgen.compiler.planning.dataflow import counter_of, host_value, loop_bounds
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node

_BOUND_OPS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": lambda a, b: a // b if b else 0,
    "minimum": min,
    "maximum": max,
}
_DEEPEST_BOUND = 16
"""How many ops deep a bound is followed. Anything further counts as data."""


class Midpoints:
    """Evaluates loop bounds with each axis at its middle, so that a causal loop such as `range(i + 1)` counts half.

    `value_of` gives the value of an expression. Loops must be asked about from the outside in.
    """

    def __init__(self, value_of: Callable[[Expr], int]) -> None:
        self._value_of = value_of
        self._middles: dict[Axis | Node, float] = {}

    def rounds(self, loop: Node) -> float | None:
        """The mean length of a `range` or `tiles` loop, or None if data decides it."""
        start, stop = (self._middle(bound, _DEEPEST_BOUND) for bound in loop_bounds(loop))
        if start is None or stop is None:
            return None
        self._middles[counter_of(loop)] = (start + stop - 1) / 2
        step = loop.attrs.get("step", 1)
        rounds = (stop - start) / step
        return max(rounds if abs(step) == 1 else math.ceil(rounds), 0)

    def _middle(self, node: Node, depth: int) -> float | None:
        """The value of a node at the middle of its axes and of the loops around it, or None if it is data."""
        if (known := host_value(node, 1)) is not None:
            return self._value_of(known)
        if node.op == "index":
            axis = node.attrs["axis"]
            return self._middles.get(axis) if axis.extent is None else (max(self._value_of(axis.extent), 0) - 1) / 2
        if node.op not in _BOUND_OPS or depth == 0:
            return self._middles.get(node)
        operands = [self._middle(arg, depth - 1) for arg in node.args]
        return None if None in operands else _BOUND_OPS[node.op](*operands)
