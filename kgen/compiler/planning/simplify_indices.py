"""Simplifies the indices of loads, so that more of them are seen to be bare axes."""

from kgen.compiler.planning.dataflow import host_value
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Node, walk
from kgen.ir.types import i32


def simplify_indices(state: PlanningState) -> None:
    """Drops terms that are always 0 and factors that are always 1 from the indices of loads.

    In a 1 x 1 convolution, `x[row * 1 + r]` with `r` of extent 1 becomes `x[row]`, which can be loaded in vectors.
    """
    simpler: dict[Node, Node] = {}
    for node in walk(state.body):
        if node.type == i32 and node.op in ("add", "sub", "mul"):
            a, b = (simpler.get(arg, arg) for arg in node.args)
            neutral = 1 if node.op == "mul" else 0
            if a.axes and _literal(b) == neutral:
                simpler[node] = a
            if b.axes and _literal(a) == neutral and node.op != "sub":
                simpler[node] = b
    for access in walk(state.body):
        if access.op == "load":
            # The load keeps its axes, so that nothing downstream changes its shape.
            access.args = tuple(simpler.get(arg, arg) for arg in access.args)


def _literal(node: Node) -> int | None:
    """The value of a node if it is plainly always the same number, and otherwise None."""
    if node.op == "index":
        return 0 if node.attrs["axis"].extent == 1 else None
    if node.op == "mul" and any(_literal(arg) == 0 for arg in node.args if not arg.args):
        return 0
    value = host_value(node, 1)
    return None if value is None else value.literal
