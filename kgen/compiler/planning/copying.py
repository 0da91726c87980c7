"""Copies and compares the nodes that compute a value, for passes that need it at other positions or places."""

import itertools
from collections.abc import Container, Hashable, Mapping, Sequence

from kgen.compiler.planning.dataflow import cone, host_value, stores_in
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import INT_MAX, Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Tensor, axes_of, bound_axes, spans

_LEAVES = frozenset({"const", "size", "scalar", "index"})
_MOST_NODES = 512
"""The largest cone that is copied or compared. The limit bounds both planning and the size of a shader."""


def can_copy(roots: Sequence[Node], before: Sequence[Node], most_terms: int = INT_MAX) -> bool:
    """Whether `roots` would have the same values if they were computed again, after the nodes `before`.

    That is not so if one of those nodes overwrites what they load. Their only loops may be reductions of at most
    `most_terms` terms.
    """
    nodes = cone(roots)
    for node in nodes:
        if not (node.op in POINTWISE or node.op in _LEAVES or node.op in ("load", "reduce", "sample")):
            return False
        if spans(node) or most_points(bound_axes(node)) > most_terms:
            return False
    loads = {node for node in nodes if node.op == "load"}
    written: set[Tensor] = set()
    for node in reversed(before):
        if node in loads and node.attrs["tensor"] in written:
            return False
        written.update(store.attrs["tensor"] for store in stores_in(node) if "tensor" in store.attrs)
    return len(nodes) <= _MOST_NODES


def copy_at(
    state: PlanningState, roots: Sequence[Node], before: Sequence[Node], positions: Mapping[Axis, Node], write: Writer
) -> list[Node]:
    """Writes a copy of `roots` in which some axes are replaced by `positions`, and gives the copied roots.

    The roots and their cone must be among the nodes `before`. Each reduction in the copy runs along a new axis, so that
    its axis cannot be confused with one that the positions use.
    """
    needed = set(cone(roots))
    nodes = [node for node in before if node in needed]
    inner = in_order({axis for node in nodes for axis in node.attrs.get("over", ())})
    copies: dict[tuple[Node, frozenset[Axis]], Node] = {}
    fresh = {axis: state.axis(axis.name, axis.extent) for axis in inner}
    # In `x[i] / sum(x[i], over=i)`, one node `x[i]` is used both where `i` is free and where the sum binds it. Only the
    # free `i` takes a new position. So a node is copied once for each set of its axes that is bound around some use.
    scopes: dict[Node, set[frozenset[Axis]]] = {root: {frozenset()} for root in roots}
    for node in reversed(nodes):
        for bound, arg in itertools.product(scopes[node], node.args):
            scopes.setdefault(arg, set()).add(_inside(node, arg, bound))
    for node in nodes:
        for bound in sorted(scopes[node], key=lambda axes: [axis.number for axis in in_order(axes)]):
            if node.op == "index":
                axis = node.attrs["axis"]
                copy = write.index(fresh[axis]) if axis in bound else positions.get(axis, node)
            elif node.args:
                args = (copies[arg, _inside(node, arg, bound)] for arg in node.args)
                copy = write.add(node.op, node.dtype, *args, **node.attrs)
                if "over" in node.attrs:
                    copy.attrs["over"] = tuple(fresh[axis] for axis in node.attrs["over"])
                    copy.axes = axes_of(copy)
                copy.at, copy.name = node.at, node.name
            else:
                copy = node
            copies[node, bound] = copy
    return [copies[root, frozenset()] for root in roots]


def _inside(user: Node, arg: Node, bound: frozenset[Axis]) -> frozenset[Axis]:
    """The axes of `arg` that are bound where `user` takes it, given those that are `bound` around `user`."""
    return arg.axes & (bound.union(user.attrs.get("over", ())) if arg is user.args[0] else bound)


def formula_of(root: Node, axes: Sequence[Axis], written: Container[Tensor]) -> Hashable:
    """A key that is equal for values that are the same function of their `axes`, whatever those axes are called.

    It is None for a value that has a loop, a span or an axis with no extent, or that loads a `written` tensor.
    """
    numbers: dict[Node, int] = {}
    renamed = {axis: n for n, axis in enumerate(axes)}
    steps: list[Hashable] = []

    def described(value: object) -> Hashable:
        if isinstance(value, Axis):
            return renamed.setdefault(value, len(renamed)), value.extent
        if isinstance(value, tuple):
            return tuple(map(described, value))
        return value if isinstance(value, Tensor | Expr) else repr(value)

    pending = [root]
    while pending and len(numbers) < _MOST_NODES:
        node = pending[-1]
        if missing := [arg for arg in node.args if arg not in numbers]:
            pending += missing[::-1]
        elif pending.pop() not in numbers:
            is_plain = node.op in POINTWISE or node.op in _LEAVES or node.op in ("load", "reduce")
            if not (is_plain and is_storable(node.axes)) or node.attrs.get("tensor") in written:
                return None
            numbers[node] = len(numbers)
            attributes = described(tuple(node.attrs.items()))
            steps.append((node.op, node.type, attributes, *(numbers[arg] for arg in node.args)))
    return None if pending else (tuple(axis.extent for axis in axes), *steps)


def offset_of(index: Node) -> tuple[Node | None, int]:
    """Splits an index into a node and a number that is added to it. The node is None if the index is only a number."""
    offset = 0
    while index.op in ("add", "sub"):
        first, second = (_literal(arg) for arg in index.args)
        if second is not None:
            index, offset = index.args[0], offset + (second if index.op == "add" else -second)
        elif first is not None and index.op == "add":
            index, offset = index.args[1], offset + first
        else:
            break
    literal = _literal(index)
    return (index, offset) if literal is None else (None, offset + literal)


def _literal(node: Node) -> int | None:
    value = host_value(node, 1)
    return None if value is None else value.literal
