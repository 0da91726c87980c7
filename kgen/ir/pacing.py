"""Loops in which each element goes at its own pace, and the tensors of which each keeps to its own entries.

Statements take effect in order, for all elements together. Two things in such a loop are exempt, since no device could
do otherwise: what `kg.atomic` updates, and a tensor that is only ever indexed through the loop's own variables, as the
rows of a ragged array are. For the latter, the kernel promises that no two elements meet, and the oracle watches that.
"""

from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.tensor import LOOPS, Tensor, carried, indices, running_flag


def pace_axes(loop: Node) -> frozenset[Axis]:
    """The axes along which the elements of a `range` or `while` take different numbers of rounds."""
    if loop.op == "while":
        return loop.body.results[0].axes
    if loop.op != "range":
        return frozenset()
    flag = running_flag(loop)
    return loop.args[0].axes | loop.args[1].axes | (flag.axes if flag else frozenset())


def is_self_paced(node: Node) -> bool:
    """Whether a node is a loop that its elements end themselves: a `while`, or a range with a `break` or own bounds."""
    return node.op == "while" or (node.op == "range" and bool(pace_axes(node) or running_flag(node)))


def takes_turns(node: Node) -> bool:
    """Whether a node is a store whose points must each see what the one before left."""
    return node.op == "store" and bool(node.attrs.get("fetches") or node.attrs["mode"] in ("exchange", "compare"))


def own_entries(loop: Node) -> dict[Tensor, frozenset[Axis]]:
    """The tensors that a loop stores into and indexes only through the variables of self-paced loops, its own included.

    Each comes with the axes along which all of its indices vary that way.
    """
    varying: dict[Node, frozenset[Axis]] = {}
    found: dict[Tensor, frozenset[Axis]] = {}
    written = set()
    for node in (loop, *walk(loop.body)):
        if node.op in LOOPS:
            outer = frozenset().union(*(varying.get(arg, ()) for arg in node.args))
            varying.update((param, param.axes & (pace_axes(node) | outer)) for param in node.body.params)
        elif node.op == "result" and node.args[0].op in LOOPS:
            varying[node] = varying[carried(node.args[0])[node.attrs["position"]]]
        elif node.op != "param":
            varying[node] = frozenset().union(*(varying.get(arg, ()) for arg in node.args))
        if node.op in ("load", "store"):
            tensor, axes = node.attrs["tensor"], frozenset().union(*(varying.get(x, ()) for x in indices(node)))
            found[tensor] = found.get(tensor, axes) & axes
            if node.op == "store":
                written.add(tensor)
    return {tensor: axes for tensor, axes in found.items() if axes and tensor in written}
