"""Finds the nodes that compute the same value, so that `.at` copies each value once.

`.at` copies all that lies behind a value. In a Python loop, each round copies the copies of the round before, and their
number would grow exponentially. But a 3 by 3 matrix has only nine cyclic shifts, so most of the copies are twins.

`share_equal_nodes` would merge them too, but only once the body is finished and the copies have been made.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from kgen.ir.nodes import Node
from kgen.ir.plan import MOST_SHIFT
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import checked_where
from kgen.ir.types import i32

_PURE = frozenset({*POINTWISE, "const", "index", "reduce", "load"})


class Twins:
    """Numbers nodes, so that those with one number have one value. `era` tells apart loads with a store between."""

    def __init__(self, era: Callable[[Node], Hashable]) -> None:
        self._era = era
        self._numbers: dict[Node, int] = {}
        self._formulas: dict[Hashable, int] = {}

    def number(self, root: Node) -> int:
        """The number of a node."""
        numbers, pending = self._numbers, [root]
        while pending:
            node = pending[-1]
            if node in numbers:
                pending.pop()
            elif _is_pure(node) and (missing := [arg for arg in node.args if arg not in numbers]):
                pending += missing
            else:
                numbers[node] = self._formulas.setdefault(self._formula(node), len(self._formulas))
        return numbers[root]

    def _formula(self, node: Node) -> Hashable:
        """The key that twins share. The node's arguments must have their numbers."""
        if not _is_pure(node):
            return node
        details = repr(node.attrs["value"]) if node.op == "const" else tuple(node.attrs.values())
        era = self._era(node) if node.op == "load" else None
        return node.op, node.type, node.axes, details, era, *(self._numbers[arg] for arg in node.args)


def _is_pure(node: Node) -> bool:
    """Whether a node's formula says what it is. The mask of a load may still be widened, so that one's does not."""
    return node.op in _PURE and not (node.op == "load" and checked_where(node))


class CyclicShift(NamedTuple):
    """Stands for `(position + shift) % period`. The position is that along an axis, or None for 0."""

    position: Node | None
    shift: int


def cyclic_shift(dividend: Node, period: int) -> CyclicShift | None:
    """Sees `dividend % period` as one cyclic shift, or gives None. `((i + 2) % 3 + 2) % 3` is `(i + 1) % 3`."""
    node, shift, reach = dividend, 0, period
    while node.op in ("add", "sub", "mod") and node.type == i32 and node.args[1].op == "const":
        number = node.args[1].attrs["value"]
        if node.op == "mod" and number != period:
            return None
        shift += {"add": number, "sub": -number, "mod": 0}[node.op]
        node, reach = node.args[0], reach + abs(number)
    if node.op == "const":
        shift, reach = shift + node.attrs["value"], reach + abs(node.attrs["value"])
    if node.type != i32 or node.op not in ("index", "const") or period <= 0 or reach >= MOST_SHIFT:
        return None
    if node.op == "const":
        return CyclicShift(None, shift % period)
    # An axis of `kg.tiles` has no extent, and its positions may lie so near the end of i32 that a shift overflows.
    return None if node.attrs["axis"].extent is None else CyclicShift(node, shift % period)
