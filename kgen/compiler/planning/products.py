"""Recognises matrix products: sums whose factors fall into two groups, each with axes that the other lacks.

In `sum(a[m, k] * scale[k] * b[k, n], over=k)`, the left group is `a` and `scale`, with the rows `m`. The right group is
`b`, with the columns `n`. Nothing here looks at what a factor is, so a convolution's shifted load or a dequantised
weight is a factor like any other.

A **contraction** is either such a product or a reduction of pairs, such as `min(a[m, k] + b[k, n], over=k)`, which can
be tiled in the same way.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kgen.compiler.planning.dataflow import HEAVY, cone
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node, all_axes, in_order, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import DType, f32, i32, u32


@dataclass(frozen=True, slots=True)
class Product:
    """A reduction seen as `sum(prod(left) * prod(right))`. Only `left` has the axes `rows`, and only `right` `columns`.

    If it has `joins`, it is a reduction of pairs. Each side is then one value, and those ops take the place of the
    multiplication.
    """

    left: tuple[Node, ...]
    right: tuple[Node, ...]
    rows: frozenset[Axis]
    columns: frozenset[Axis]
    joins: tuple[Node, ...] = ()
    """In order, the pointwise nodes from the two sides to the term that is reduced."""

    @property
    def narrow_type(self) -> DType | None:
        """The narrow type, such as f16, of which both sides are plain casts. Matrix units need one. Otherwise None."""
        factors = self.left + self.right
        types = {factor.args[0].dtype if factor.op == "cast" else None for factor in factors}
        return types.pop() if len(factors) == 2 and len(types) == 1 and not self.joins else None


_TILED_TYPES = (f32, i32, u32)
MOST_FACTORS = 16
"""The most factors that a term is taken apart into. Repeated squaring would otherwise double them at each level."""
_MOST_JOINS = 8
"""The most ops that may combine the two sides of a reduction of pairs."""
_THIN = Topic("{} is tiled as a product, although it has few rows", "{} has too few rows to be tiled as a product")


def allow_thin_products(state: PlanningState) -> None:
    """Decides whether sums with only a few rows or columns count as products, whose tiles are then mostly padding.

    The first guess is yes only for a sum in a `tiles` loop, since a product lets that loop stay fused, and only if the
    batch alone can fill the device. It sets `state.thin_products`, so it must run before any pass calls `find_product`.
    """
    looped = {node for loop in walk(state.body) if loop.op == "tiles" for node in loop.body.nodes}
    for node in walk(state.body):
        found = _widest(state, node, _factorise) if is_sum_of_products(state, node) else None
        if found and 1 < shortest_side(state, found) < state.sizes.product_side:
            batch = state.points(node.axes - found.rows - found.columns)
            state.thin_products |= state.decisions.decide(_THIN, node, guess=node in looped and batch >= state.units)


def find_product(state: PlanningState, node: Node) -> Product | None:
    """A node seen as a matrix product, or None unless it is one and is large enough to be worth tiling."""
    found = _widest(state, node, _factorise) if is_sum_of_products(state, node) else None
    shortest = 2 if state.thin_products else state.sizes.product_side
    return found if found and shortest_side(state, found) >= shortest else None


def find_contraction(state: PlanningState, node: Node) -> Product | None:
    """A node seen as a matrix product or as a reduction of pairs, such as a distance. None if it is neither."""
    if found := find_product(state, node):
        return found
    if node.op != "reduce" or node.attrs["kind"] not in ("sum", "max", "min") or node.type not in _TILED_TYPES:
        return None
    if spans(node) or state.points(bound_axes(node)) < state.sizes.pair_depth:
        return None
    found = _widest(state, node, _pair_up)
    return found if found and shortest_side(state, found) >= state.sizes.pair_reuse else None


def are_siblings(nodes: Sequence[Node], a: Node, b: Node) -> bool:
    """Whether two products among the `nodes` of a stage could run in one loop, since they share a narrow factor."""
    if a is b or (a.axes, a.type, bound_axes(a), spans(a)) != (b.axes, b.type, bound_axes(b), spans(b)):
        return False
    if any((node.attrs["kind"], node.args[0].op) != ("sum", "mul") for node in (a, b)):
        return False
    factors = {factor for node in (a, b) for factor in node.args[0].args}
    if len(factors) != 3 or len({factor.args[0].type if factor.op == "cast" else None for factor in factors}) > 1:
        return False
    return not any(node.block for node in nodes) and not any(node.op in HEAVY for node in cone(factors))


def shortest_side(state: PlanningState, product: Product) -> int:
    """The typical number of rows or of columns of a product, whichever is smaller."""
    return min(state.points(product.rows), state.points(product.columns))


def is_sum_of_products(state: PlanningState, node: Node) -> bool:
    """Whether a node is a sum of products that is long enough to be tiled, whatever the axes of its factors."""
    if node.op != "reduce" or node.attrs["kind"] != "sum" or node.type not in _TILED_TYPES:
        return False
    return node.args[0].op == "mul" and state.points(node.attrs["over"]) >= state.sizes.product_depth


def _widest(
    state: PlanningState, node: Node, split: Callable[[Node, frozenset[Axis], Axis, Axis], Product | None]
) -> Product | None:
    """Tries each two axes of a reduction as its row and column, and gives the split whose shorter side is longest."""
    term, over = node.args[0], frozenset(node.attrs["over"])
    free = [axis for axis in in_order(term.axes - over) if state.points([axis]) > 1]
    found = (split(term, over, *pair) for pair in itertools.combinations(free, 2))

    def sides(product: Product) -> list[int]:
        return sorted((state.points(product.rows), state.points(product.columns)))

    return max(filter(None, found), key=sides, default=None)


def _pair_up(term: Node, over: frozenset[Axis], row: Axis, column: Axis) -> Product | None:
    """Splits a term into a value that has `row`, one that has `column`, and a few ops that combine them, or None."""
    joins: dict[Node, None] = {}
    operands: dict[Node, None] = {}

    def visit(node: Node, depth: int) -> bool:
        if not {row, column} <= node.axes:
            if node.axes:
                operands[node] = None
            return True
        if node.op not in POINTWISE or depth == _MOST_JOINS:
            return False
        fits = node in joins or all(visit(arg, depth + 1) for arg in node.args)
        joins[node] = None
        return fits

    if not visit(term, 0) or len(joins) > _MOST_JOINS or len(operands) != 2:
        return None
    left, right = sorted(operands, key=lambda operand: column in operand.axes)
    if not all(side.type in _TILED_TYPES and over <= side.axes for side in (left, right)):
        return None
    return Product((left,), (right,), left.axes - right.axes, right.axes - left.axes, tuple(joins))


def _factorise(term: Node, over: frozenset[Axis], row: Axis, column: Axis) -> Product | None:
    """Splits a term into factors of which none has both `row` and `column`, or gives None."""
    factors, pending = [], [term]
    while pending:
        node = pending.pop()
        if not {row, column} <= node.axes:
            factors.append(node)
        elif node.op == "mul" and len(factors) + len(pending) < MOST_FACTORS:
            pending += node.args[::-1]
        else:
            return None
    left, right = [f for f in factors if row in f.axes], [f for f in factors if column in f.axes]
    # A factor with neither axis goes left, unless all of its free axes are ones that only the right side has.
    for factor in factors:
        if factor.axes.isdisjoint((row, column)):
            kept = factor.axes - over
            side = right if kept and kept <= all_axes(right) - all_axes(left) else left
            side.append(factor)
    if not (over & all_axes(left) and over & all_axes(right)):
        return None
    return Product(
        tuple(left), tuple(right), all_axes(left) - all_axes(right) - over, all_axes(right) - all_axes(left) - over
    )
