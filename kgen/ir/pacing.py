"""Self-paced loops, in which each element takes its own number of rounds, and the rules for memory in them.

In the language, statements take effect in order, for all elements together. But on a device one element may be in its
tenth round while another is in its first. So two kinds of tensor are exempt from that order in such a loop:

- one that `kg.atomic` updates;
- one that is only ever indexed through the loop's own variables, as the entries of ragged rows are. Here the kernel
  promises that no two elements use the same entry, and the oracle warns if they do.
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
    """Whether elements end a loop themselves, as in a `while`, or a range with a `break` or with varying bounds."""
    return node.op == "while" or (node.op == "range" and bool(pace_axes(node) or running_flag(node)))


def takes_turns(node: Node) -> bool:
    """Whether a node is an atomic whose points must each see what the one before left, unlike a plain accumulation."""
    return node.op == "store" and bool(node.attrs.get("fetches") or node.attrs["mode"] in ("exchange", "compare"))


def own_entries(loop: Node) -> dict[Tensor, frozenset[Axis]]:
    """The tensors that a loop stores into, and indexes only through the variables of self-paced loops, itself included.

    Each comes with the axes along which every one of its accesses varies in that way.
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
