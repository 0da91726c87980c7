"""Rewrites sums that are nearly matrix products so that they become products, on matrix units where that can be.

`sum(0.5 * a * b / n)` becomes `0.5 * sum(a * b) / n`, and `sum(a * b - c * d)` becomes two sums. Either may round
differently, as any float sum may. Sums that gain nothing are left as they are.
"""

import functools

from kgen.compiler.planning.products import MOST_FACTORS, find_product
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer, rewrite_values
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import spans
from kgen.ir.types import DType, boolean, f16, f32, i32

_SPLIT_DEPTH = 2
"""How many levels of `+` and `-` in a term are split, which gives at most four sums."""
_CHOOSING = frozenset({"where", "maximum", "minimum", "neg", "abs"})
"""The ops whose result any narrow float holds exactly, if it holds their operands."""
_CHOICE_DEPTH = 3
"""Enough for a mask around a clip."""


def factor_sums(state: PlanningState) -> None:
    """Rewrites f32 sums so that more of them are products. It must run before the passes that act on products."""

    def rewrite(node: Node, write: Writer) -> Node | None:
        is_sum = node.op == "reduce" and node.attrs["kind"] == "sum" and node.type == f32
        total = _as_products(state, node, node.args[0], write, _SPLIT_DEPTH) if is_sum else None
        return total if total and total.axes == node.axes and _gains(state, node, write.nodes) else None

    rewrite_values(state.body, rewrite)


def _gains(state: PlanningState, old: Node, new: list[Node]) -> bool:
    """Whether the `new` nodes beat the `old` sum: that was no product, or only they can run on matrix units."""
    before = find_product(state, old)
    if before is None:
        return True
    narrow = {unit.operand for unit in state.target.matrix_units if unit.c.element == f32}
    after = [found for node in new if (found := find_product(state, node))]
    return before.narrow_type not in narrow and all(found.narrow_type in narrow for found in after)


def _as_products(state: PlanningState, total: Node, term: Node, write: Writer, depth: int) -> Node | None:
    """Writes the sum of `term`, along the axes of `total`, as products. Gives the last node, or None if it cannot."""
    over = total.attrs["over"]
    if term.op in ("add", "sub") and depth:
        parts = [part for arg in term.args if (part := _as_products(state, total, arg, write, depth - 1))]
        return write.add(term.op, f32, *parts) if len(parts) == 2 else None
    inner, outer = _factors(term, frozenset(over))
    if len(inner) < 2:
        return None
    product = functools.reduce(functools.partial(write.add, "mul", f32), _in_one_narrow_type(state, inner, write))
    result = write.add("reduce", f32, product, *spans(total), **total.attrs)
    result.at, result.name = total.at, total.name
    if not find_product(state, result):
        return None
    for op, factor in outer:
        result = write.add(op, f32, result, factor)
    for extent in (axis.extent for axis in over if outer and axis.extent is not None and axis.extent.low <= 0):
        # A sum of nothing is 0, even beside an infinite factor.
        has_terms = write.add("lt", boolean, write.size(0), write.size(extent))
        zero = write.add("const", f32, value=0.0)
        result = write.add("where", f32, has_terms, result, zero)
    return result


def _factors(term: Node, over: frozenset[Axis]) -> tuple[list[Node], list[tuple[str, Node]]]:
    """Splits a term into the factors that vary along `over`, and the others, each with "mul" or "div" to apply it."""
    inner: list[Node] = []
    outer: list[tuple[str, Node]] = []
    pending = [term]
    while pending:
        node = pending.pop()
        has_room = len(inner) + len(outer) + len(pending) < MOST_FACTORS
        if over.isdisjoint(node.axes):
            outer.append(("mul", node))
        elif node.op == "mul" and has_room:
            pending += node.args[::-1]
        elif node.op == "div" and has_room and over.isdisjoint(node.args[1].axes):
            outer.append(("div", node.args[1]))
            pending.append(node.args[0])
        else:
            inner.append(node)
    return inner, outer


def _in_one_narrow_type(state: PlanningState, factors: list[Node], write: Writer) -> list[Node]:
    """Recasts two factors as widenings of the same narrow float, which is the form that matrix units take.

    That is done only where it changes no value: each must come from that float type, or from an 8-bit integer, or
    be a choice between such values.
    """
    sources = [_narrow_source(factor) for factor in factors]
    floats = {dtype for source in sources for dtype in _types_held(source, _CHOICE_DEPTH) if dtype.itemsize > 1}
    dtype = floats.pop() if floats else f16
    if len(factors) != 2 or floats or not any(unit.operand == dtype for unit in state.target.matrix_units):
        return factors
    return [write.cast(write.cast(source, dtype), f32) for source in sources]


def _types_held(value: Node, depth: int) -> set[DType]:
    """The types that a value's numbers come from. It looks through `depth` levels of ops that only choose or negate."""
    value = _narrow_source(value)
    if value.op == "const" and value.attrs["value"] in (-1, 0, 1):
        return set()
    if value.op not in _CHOOSING or value.type != f32 or not depth:
        return {value.dtype}
    return set().union(*(_types_held(arg, depth - 1) for arg in value.args))


def _narrow_source(node: Node) -> Node:
    """The value from which a node was widened by exact casts, or the node itself."""
    while node.op == "cast" and node.type in (f32, i32) and node.args[0].type != f32:
        if node.type == i32 and node.args[0].dtype.kind == "f":
            break
        node = node.args[0]
    return node
