"""Conditions on shapes and scalars, which the host checks before each call."""

from __future__ import annotations

from collections.abc import Iterable

from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.operands import Operands
from kgen.compiler.frontend.statics import Statics
from kgen.compiler.frontend.values import Operand, Value
from kgen.errors import ShapeError
from kgen.ir.nodes import Node


class ShapeChecks:
    """Collects the `assert` nodes of a function."""

    def __init__(self, graph: BodyGraph, operands: Operands, statics: Statics) -> None:
        self._graph, self._operands, self._statics = graph, operands, statics
        self.nodes: list[Node] = []

    def require(
        self, condition: Operand, message: str, shown: Iterable[Operand] = (), remedy: str | None = None
    ) -> None:
        """Checks a condition at each call, or now if it is a number. `message` is formatted with `shown`."""
        graph = self._graph
        if not isinstance(condition, Value):
            if not condition:
                raise ShapeError(message.format(*map(self._statics.shown, shown)), graph.at, remedy)
            return
        pending, details = [self._operands.as_bool(condition)], list(map(self._operands.as_carrier, shown))
        while pending:
            node = pending.pop()
            if node.op == "and":
                # The planner learns from each part on its own, as that two extents are equal.
                pending += node.args[::-1]
            else:
                attrs = {"error": "shape", "message": message, "remedy": remedy}
                self.nodes.append(Node("assert", None, (node, *details), attrs, at=graph.at))
                graph.undo.append(self.nodes.pop)
