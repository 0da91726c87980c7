"""Simplifies the indices of loads, so that more of them are seen to be bare axes."""

from kgen.compiler.planning.dataflow import host_value
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Node, walk
from kgen.ir.types import i32


def simplify_indices(state: PlanningState) -> None:
    """Drops terms that are always 0 and factors that are 1, so that a window of one position leaves a bare axis."""
    new: dict[Node, Node] = {}

    def literal(node: Node) -> int | None:
        if node.op == "index":
            return 0 if node.attrs["axis"].extent == 1 else None
        if node.op == "mul" and 0 in map(literal, (arg for arg in node.args if not arg.args)):
            return 0
        value = host_value(node, 1)
        return None if value is None else value.literal

    for node in walk(state.body):
        if node.type == i32 and node.op in ("add", "sub", "mul"):
            args = [new.get(arg, arg) for arg in node.args]
            for kept, other in [args] if node.op == "sub" else [args, args[::-1]]:
                if literal(other) == (node.op == "mul") and kept.axes:
                    new[node] = kept
    for access in walk(state.body) if new else ():
        if access.op == "load":
            # The load keeps its axes, so that nothing downstream changes its shape.
            access.args = tuple(new.get(arg, arg) for arg in access.args)
