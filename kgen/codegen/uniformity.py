"""Finds the control flow around barriers that a browser cannot prove to be the same for a whole workgroup.

The thread IR promises that it is. But WGSL's analysis takes whatever is read from writable memory to differ between
threads, such as a loop bound that the workgroup has just reduced, and then rejects the barriers that depend on it.
"""

from kgen.ir.nodes import Block, Node, walk


def unproven_branches(body: Block) -> set[Node]:
    """The `if`, `for`, `break_if` and `exit_if` nodes that decide on a barrier by an operand that seems to vary."""
    deciding = _deciding_on_barriers(body)
    if not deciding:
        return deciding
    varying: set[Node] = set()
    while True:
        known = len(varying)
        _spread(body, False, deciding, varying)
        if len(varying) == known:
            return {node for node in deciding if not varying.isdisjoint(node.args)}


def _has_barrier(node: Node) -> bool:
    return node.op == "barrier" or (node.block is not None and any(map(_has_barrier, node.block.nodes)))


def _deciding_on_barriers(body: Block) -> set[Node]:
    deciding = set()
    for node in walk(body):
        if node.block and _has_barrier(node):
            deciding.add(node)
            deciding.update(inner for inner in node.block.nodes if inner.op == "break_if")
    last = max((place for place, node in enumerate(body.nodes) if _has_barrier(node)), default=0)
    return deciding | {node for node in body.nodes[:last] if node.op == "exit_if"}


def _is_source(node: Node) -> bool:
    if node.op == "load":
        return bool(node.attrs["buffer"].access != "read" or node.attrs["buffer"].length is not None)
    if node.op == "builtin":
        return node.attrs["name"] not in ("group_x", "group_y", "group_z")
    return node.op in ("shuffle", "exchange")


def _spread(block: Block, diverged: bool, deciding: set[Node], varying: set[Node]) -> None:
    for node in block.nodes:
        varies = diverged or _is_source(node) or not varying.isdisjoint(node.args)
        if node.block:
            breaks = (inner for inner in node.block.nodes if inner.op == "break_if")
            diverges = node not in deciding and (varies or any(inner in varying for inner in breaks))
            _spread(node.block, diverges, deciding, varying)
        elif varies:
            varying.add(node.args[0] if node.op == "set" else node)
