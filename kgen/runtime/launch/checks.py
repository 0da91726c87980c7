"""A function's asserts, made quick enough to run at every call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kgen.errors import BoundsError, ShapeError
from kgen.ir.nodes import Node
from kgen.ir.pointwise import evaluate_host
from kgen.ir.tensor import Function
from kgen.ir.types import boolean, i32

Values = Mapping[str, Any]

_EXACT = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
}
"""The ops that are evaluated on Python's own integers."""
_DEEPEST = 16
"""How many levels of a condition are turned into closures. Below that, the general evaluator runs."""


class Check:
    """One assert. `names` are the symbols and scalars that its condition reads."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.names = names_read(node.args[:1])
        self.holds = _evaluator(node.args[0], _DEEPEST)

    def enforce(self, values: Values) -> None:
        """Raises the assert's error unless it holds for these symbols and scalars."""
        if not self.holds(values):
            attrs = self.node.attrs
            message = attrs["message"].format(*(_evaluator(arg, _DEEPEST)(values) for arg in self.node.args[1:]))
            kind = BoundsError if attrs["error"] == "bounds" else ShapeError
            raise kind(message, self.node.at, attrs.get("remedy"))


def checks_of(function: Function) -> list[Check]:
    return [Check(node) for node in function.body.nodes if node.op == "assert"]


def names_read(nodes: Iterable[Node]) -> set[str]:
    """Gives the symbols and scalars that some host values depend on."""
    names: set[str] = set()
    seen = set(nodes)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node.op == "scalar":
            names.add(node.attrs["name"])
        elif node.op == "size":
            names.update(atom.text for atom in node.attrs["expr"].variables())
        pending += set(node.args) - seen
        seen.update(node.args)
    return names


def _evaluator(node: Node, depth: int) -> Callable[[Values], Any]:
    """Turns a host value into a function of the symbols and scalars.

    Sizes are compared as Python's integers. That is quick, and a size past 2^31 cannot wrap into range.
    """
    if node.op == "const":
        value = node.attrs["value"]
        return lambda _: value
    if node.op == "size":
        evaluate: Callable[[Values], int] = node.attrs["expr"].evaluate
        return evaluate
    if depth and node.op in _EXACT and node.args[0].type in (i32, boolean):
        apply, (left, right) = _EXACT[node.op], (_evaluator(arg, depth - 1) for arg in node.args)
        return lambda values: apply(left(values), right(values))
    return lambda values: evaluate_host(node, values)
