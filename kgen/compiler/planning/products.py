"""Finds matrix products: sums whose factors fall into two groups, each with axes that the other lacks."""

import itertools
from dataclasses import dataclass

from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.types import DType, f32, i32, u32


@dataclass(frozen=True, slots=True)
class Product:
    """`sum(prod(left) * prod(right))`. Only the left has the axes `rows`, and only the right has `columns`."""

    left: tuple[Node, ...]
    right: tuple[Node, ...]
    rows: frozenset[Axis]
    columns: frozenset[Axis]

    @property
    def narrow_type(self) -> DType | None:
        """The type from which both sides are widened, if each is one such value."""
        factors = self.left + self.right
        types = {factor.args[0].dtype if factor.op == "cast" else None for factor in factors}
        return types.pop() if len(factors) == 2 and len(types) == 1 else None


def find_product(state: PlanningState, node: Node) -> Product | None:
    if node.op != "reduce" or node.attrs["kind"] != "sum" or node.type not in (f32, i32, u32):
        return None
    term, over = node.args[0], frozenset(node.attrs["over"])
    if term.op != "mul" or state.points(over) < state.sizes.product_depth:
        return None
    free = [axis for axis in in_order(term.axes - over) if state.points([axis]) > 1]
    found = (_factorise(term, over, *pair) for pair in itertools.combinations(free, 2))

    def sides(product: Product) -> list[int]:
        return sorted((state.points(product.rows), state.points(product.columns)))

    best = max(filter(None, found), key=sides, default=None)
    return best if best and sides(best)[0] >= state.sizes.product_side else None


def _factorise(term: Node, over: frozenset[Axis], row: Axis, column: Axis) -> Product | None:
    factors, pending = [], [term]
    while pending:
        node = pending.pop()
        if not {row, column} <= node.axes:
            factors.append(node)
        elif node.op == "mul" and len(factors) + len(pending) < 16:
            pending += node.args[::-1]
        else:
            return None
    left, right = [f for f in factors if row in f.axes], [f for f in factors if column in f.axes]
    for factor in factors:
        if factor.axes.isdisjoint((row, column)):
            (right if factor.axes - over <= _axes(right) - _axes(left) and factor.axes - over else left).append(factor)
    if not (over & _axes(left) and over & _axes(right)):
        return None
    return Product(tuple(left), tuple(right), _axes(left) - _axes(right) - over, _axes(right) - _axes(left) - over)


def _axes(factors: list[Node]) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(factor.axes for factor in factors))
