"""Converts indices to and from the index algebra, and moves forward values to other positions."""

from __future__ import annotations

from collections.abc import Mapping

from kgen.compiler.gradients.backward_graph import BackwardGraph
from kgen.compiler.planning.dataflow import INDEX_OPS, cone, host_value, index_op
from kgen.compiler.planning.state import extent_of
from kgen.ir.index import INT_MAX, INT_MIN, Atom, Expr, product, variable
from kgen.ir.nodes import Axis, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import checked_where, fill_of, indices
from kgen.ir.types import i32

_OPERATORS = {"//": "floordiv", "%": "mod", "min": "minimum", "max": "maximum"}
_DEEPEST, _MOST_TERMS = 16, 32
"""An index that is nested deeper than this, or has more terms, counts as data. The limits keep the algebra quick."""
_LARGEST_COEFFICIENT = 2**24
"""An index with a larger coefficient is taken to be a hash, which relies on wrapping, as the algebra does not."""


class Positions:
    """Translates between index nodes and expressions of axes, and knows which extents are equal.

    An axis has two variables. The `old` one is its position in a forward value, and is what `Inversion` solves for. The
    `new` one is its position in the gradient, in terms of which the solution is given.
    """

    def __init__(self, graph: BackwardGraph) -> None:
        self.graph = graph
        self._axes: dict[str, Axis] = {}
        self._forms: dict[Node, Expr | None] = {}
        self._stand_ins: dict[str, Node] = {}
        self._equal: dict[str, Expr] = {}

    def learn(self, condition: Node) -> None:
        """Records what the condition of an assert says of extents: that two are equal, or that one is a multiple."""
        a, b = map(host_value, condition.args) if condition.op == "eq" else (None, None)
        if a is None or b is None:
            return
        a, b = self.canonical(a), self.canonical(b)
        if b == 0 and a.atom and a.atom.operator == "%" and (step := a.atom.operands[1].literal):
            if (whole := a.atom.operands[0].atom) and not whole.operator:
                self.equate(whole.text, a.atom.operands[0] // step * step)
            return
        for symbol, value in (b.atom, a), (a.atom, b):
            if symbol and not symbol.operator and symbol not in value.variables():
                self.equate(symbol.text, value)
                return

    def equate(self, symbol: str, value: Expr) -> None:
        """Notes that a symbol always has this value."""
        self._equal = {name: known.substitute({symbol: value}) for name, known in self._equal.items()}
        self._equal.setdefault(symbol, value)

    def canonical(self, extent: Expr) -> Expr:
        """An extent in the one spelling that it shares with all that the asserts make equal to it."""
        return extent.substitute(self._equal)

    def same(self, a: Expr, b: Expr) -> bool:
        """Whether two extents are known to be equal."""
        return a == b or self.canonical(a) == self.canonical(b)

    def old(self, axis: Axis) -> Expr:
        """The variable of an axis in a forward value."""
        return self._variable(old_name(axis), axis)

    def new(self, axis: Axis) -> Expr:
        """The variable of an axis in the gradient."""
        return self._variable(f"<new {axis.number}>", axis)

    def _variable(self, name: str, axis: Axis) -> Expr:
        self._axes[name] = axis
        return variable(name, 0, min(max(extent_of(axis).high - 1, 1), INT_MAX))

    def standing_for(self, position: Node) -> Expr:
        """A new variable for any position in the gradient, even one that the algebra cannot express."""
        if position.op == "index":
            return self.new(position.attrs["axis"])
        name = f"<node {self.graph.places[position]}>"
        self._stand_ins[name] = position
        return variable(name, INT_MIN)

    def axis_of(self, value: Expr) -> Axis | None:
        """The axis that `value` is, if it is nothing more."""
        return self._axes.get(value.atom.text) if value.atom else None

    def has_axes(self, value: Expr) -> bool:
        """Whether an expression has the variable of some axis."""
        return any(atom.text in self._axes or atom.text in self._stand_ins for atom in value.variables())

    def unknowns(self, value: Expr) -> list[Axis]:
        """The axes whose old variables are in `value`."""
        return list(dict.fromkeys(self._axes[a.text] for a in value.variables() if a.text.startswith("<old")))

    def linear(self, value: Expr) -> tuple[dict[Axis, Expr], Expr] | None:
        """Splits `value` into the coefficient of each old variable, and the rest. None unless it is affine in them."""
        coefficients: dict[Axis, Expr] = {}
        rest = Expr(value.constant)
        for monomial, number in value.terms:
            factors = [_lone(atom) for atom in monomial]
            moving = [factor for factor in factors if self.has_axes(factor)]
            if not any(map(self.unknowns, moving)):
                rest += product(factors) * number
            elif len(moving) == 1 and (axis := self.axis_of(moving[0])):
                factors.remove(moving[0])
                coefficients[axis] = product(factors) * number + coefficients.get(axis, 0)
            else:
                return None
        return coefficients, rest

    def form(self, node: Node, depth: int = _DEEPEST) -> Expr | None:
        """An index as an expression in the old variables. None unless it is arithmetic on axes, extents and scalars."""
        if node not in self._forms:
            found = self.old(node.attrs["axis"]) if node.op == "index" else None
            if node.op in INDEX_OPS and node.type == i32 and depth:
                operands = [form for arg in node.args if (form := self.form(arg, depth - 1)) is not None]
                found = index_op(node.op, operands) if len(operands) == len(node.args) else None
            elif not node.args and not node.axes:
                found = host_value(node)
            self._forms[node] = found if found is not None and _is_modest(found) else None
        return self._forms[node]

    def node(self, value: Expr) -> Node:
        """An expression in the new variables, as a node."""
        graph, parts = self.graph, []
        rest = Expr(value.constant)
        for monomial, number in value.terms:
            moving = [atom for atom in monomial if self.has_axes(_lone(atom))]
            scale = product(_lone(atom) for atom in monomial if atom not in moving) * number
            if moving:
                parts.append(graph.fold("mul", [*map(self._atom, moving), graph.size(scale)]))
            else:
                rest += scale
        return graph.fold("add", parts if parts and rest == 0 else [*parts, graph.size(rest)])

    def _atom(self, atom: Atom) -> Node:
        if atom.operator:
            return self.graph.op(_OPERATORS[atom.operator], *map(self.node, atom.operands))
        return self._stand_ins.get(atom.text) or self.graph.index(self._axes[atom.text])

    def renamed(self, axis: Axis, place: Expr) -> Axis | None:
        """The axis that `place` is, if it has the same extent as `axis`, so that the move only renames.

        Otherwise None.
        """
        other = self.axis_of(place)
        return other if other and self.same(extent_of(other), extent_of(axis)) else None

    def moved(self, value: Node, places: Mapping[Axis, Expr]) -> Node:
        """Copies `value` with each axis in `places` replaced by an expression in the new variables.

        Where such an expression is out of range, the copy may have any value, but raises nothing. A part that cannot be
        computed again is stored, and loaded at the new position.
        """
        graph = self.graph
        places = {axis: place for axis, place in places.items() if self.axis_of(place) is not axis}
        shifted = {axis for axis, place in places.items() if not self.renamed(axis, place)}
        by_name = {old_name(axis): place for axis, place in places.items()}

        def is_repeatable(node: Node) -> bool:
            return node.op in POINTWISE or (node.op == "load" and node not in graph.stale)

        def touches(node: Node) -> bool:
            return not node.axes.isdisjoint(places)

        copies: dict[Node, Node] = {}
        reached = cone([value], lambda node: touches(node) and is_repeatable(node))
        for node in sorted(filter(touches, reached), key=graph.places.__getitem__):
            if node.op == "index":
                copies[node] = self.node(places[node.attrs["axis"]])
            elif node.op in POINTWISE:
                copies[node] = graph.add(node.op, node.dtype, *(copies.get(arg, arg) for arg in node.args))
            elif is_repeatable(node):
                args = [copies.get(arg, arg) for arg in node.args]
                if checked_where(node):
                    del args[-2]  # The forward pass has checked it.
                for d, index in enumerate(indices(node)):
                    if touches(index) and (form := self.form(index)) is not None:
                        args[d] = self.node(form.substitute(by_name))
                if node.axes & shifted and fill_of(node) is None:
                    args.append(graph.const(0, node.dtype))
                copies[node] = graph.add("load", node.dtype, *args, **node.attrs)
            elif node.op == "reduce" and not node.axes & shifted:
                copies[node] = self._renamed_reduction(node, places)
            else:
                copies[node] = self.moved(graph.spill(node), places)
        return copies.get(value, value)

    def _renamed_reduction(self, node: Node, places: Mapping[Axis, Expr]) -> Node:
        """Copies a reduction whose free axes are only renamed.

        The axes that it runs along get new names where they clash.
        """
        inner = {axis: place for axis, place in places.items() if axis in node.axes}
        taken = {self.axis_of(place) for place in inner.values()}
        over = [self.graph.axis(a.name, extent_of(a)) if a in taken else a for a in node.attrs["over"]]
        inner.update(zip(node.attrs["over"], map(self.new, over), strict=True))
        return self.graph.reduce(node.attrs["kind"], self.moved(node.args[0], inner), over)


def old_name(axis: Axis) -> str:
    """The name of an axis's old variable."""
    return f"<old {axis.number}>"


def _lone(atom: Atom) -> Expr:
    """An atom as an expression."""
    return Expr(0, (((atom,), 1),))


def _is_modest(value: Expr) -> bool:
    """Whether an expression is short, and has no coefficient so large that it might rely on wrapping."""
    numbers = [value.constant, *(number for _, number in value.terms)]
    return len(numbers) <= _MOST_TERMS and max(map(abs, numbers)) <= _LARGEST_COEFFICIENT
