"""Rewrites integer products of bools, of u8 and of shifted bytes as products of i8, which matrix units take.

Each factor becomes an i8 plus an offset that is the same for all terms. A u8 is `i8 + 128`, and a quantised value less
its zero point is `i8 - zero`. Then `sum((p + a) * (q + b))` is `sum(p * q) + b * sum(p) + a * sum(q + b)`, in which
only the first sum has both rows and columns. Integers wrap, so this is exact.
"""

from typing import NamedTuple

from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer, rewrite_values
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import boolean, i8, i32, u8

_AS_BYTES = Topic("{} is rewritten as a product of i8", "{} is computed as it is written")
_MIDDLE_OF_U8 = 128


class _Centred(NamedTuple):
    """A factor as `byte + offset`. The byte is an i8 widened to i32, and an offset of None is 0."""

    byte: Node
    offset: Node | None = None


def centre_bytes(state: PlanningState) -> None:
    """Rewrites each such sum that gains by it. It must run before the passes that act on products."""

    def rewrite(node: Node, write: Writer) -> Node | None:
        total = _as_product_of_bytes(state, node, write)
        is_taken = total and total.axes == node.axes and state.decisions.decide(_AS_BYTES, node, guess=True)
        return total if is_taken else None

    if state.is_large:
        rewrite_values(state.body, rewrite)


def _as_product_of_bytes(state: PlanningState, node: Node, write: Writer) -> Node | None:
    """Writes a sum as a product of i8 with its corrections, and gives the last node. None if that is no gain."""
    if node.op != "reduce" or node.attrs["kind"] != "sum" or node.type != i32:
        return None
    term, over = node.args[0], frozenset(bound_axes(node))
    has_units = any(unit.operand == i8 for unit in state.target.matrix_units)
    if term.op == "cast" and term.args[0].op == "and" and term.args[0].type == boolean:
        # As a product, this is tiled even with no matrix units.
        factors = [write.cast(factor, i32) for factor in term.args[0].args]
    elif has_units and (written := find_product(state, node)) and written.narrow_type != i8:
        factors = list(term.args)
    else:
        return None
    left, right = (_centred(factor, over, write) for factor in factors)
    if left is None or right is None:
        return None

    def sum_of(value: Node) -> Node:
        total = write.add("reduce", i32, value, *spans(node), **node.attrs)
        total.at = node.at
        return total

    total = sum_of(write.add("mul", i32, left.byte, right.byte))
    total.name = node.name
    if not find_product(state, total):
        return None
    for offset, other in (right.offset, left.byte), (left.offset, factors[1]):
        if offset:
            total = write.add("add", i32, total, write.add("mul", i32, offset, sum_of(other)))
    return total


def _centred(factor: Node, over: frozenset[Axis], write: Writer) -> _Centred | None:
    """Writes a factor as an i8 and an offset that lacks the axes `over`. None if it is not known to be that."""
    if factor.op == "cast" and factor.args[0].type in (i8, boolean):
        return _Centred(write.cast(write.cast(factor.args[0], i8), i32))
    if factor.op == "cast" and factor.args[0].type == u8:
        middle = write.add("const", i32, value=_MIDDLE_OF_U8)
        return _Centred(write.cast(write.cast(write.add("sub", i32, factor, middle), i8), i32), middle)
    if factor.op in ("add", "sub") and factor.args[0].op == "cast" and over.isdisjoint(factor.args[1].axes):
        centred = _centred(factor.args[0], over, write)
        if centred:
            offset = centred.offset or write.add("const", i32, value=0)
            return _Centred(centred.byte, write.add(factor.op, i32, offset, factor.args[1]))
    return None
