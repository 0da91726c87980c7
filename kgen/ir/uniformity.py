"""Finds the control flow around barriers that a browser cannot prove to be uniform: the same for a whole workgroup.

The thread IR promises that it is uniform. But WGSL's analysis takes whatever is read from writable memory to differ
between threads, such as a loop bound that the workgroup has just reduced, and then rejects the barriers that depend on
it. Direct3D's compiler FXC does the same.
"""

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import Shader

AGREEMENT_BYTES = 16
"""The shared memory through which the WGSL printer proves such an operand uniform: one word, as WebGPU counts it."""


def needed_shared_bytes(shader: Shader) -> int:
    """The shared memory that a shader takes, in whichever of its possible languages needs the most."""
    if not shader.addressed and unproven_branches(shader.body):
        return shader.shared_bytes + AGREEMENT_BYTES
    return shader.shared_bytes


def unproven_branches(body: Block) -> set[Node]:
    """The `if`, `for`, `break_if` and `exit_if` nodes that decide on a barrier by an operand that seems to vary."""
    deciding = _deciding_on_barriers(body)
    if not deciding:
        return deciding
    varying: set[Node] = set()
    while True:  # A loop carries what varies back to its start, so repeat until nothing more is found.
        known = len(varying)
        _mark_varying(body, False, deciding, varying)
        if len(varying) == known:
            return {node for node in deciding if not varying.isdisjoint(node.args)}


def barrier_conditions(body: Block) -> set[Node]:
    """All values and variables that have a say in whether a thread reaches some barrier."""
    pending = [arg for node in _deciding_on_barriers(body) for arg in node.args]
    if not pending:
        return set()
    inputs: dict[Node, list[Node]] = {}

    def survey(block: Block, around: tuple[Node, ...]) -> None:
        """Notes for each variable the values that it is set to, and the conditions under which that happens."""
        breaks = tuple(node.args[0] for node in block.nodes if node.op == "break_if")
        for node in block.nodes:
            if node.op == "set":
                inputs.setdefault(node.args[0], []).extend((node.args[1], *around, *breaks))
            elif node.block:
                inputs.update((counter, list(node.args)) for counter in node.block.params)
                survey(node.block, (*around, *breaks, *node.args))

    survey(body, ())
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += (*node.args, *inputs.get(node, ()))
    return found


def _has_barrier(node: Node) -> bool:
    """Whether a node is a barrier, or holds one at any depth."""
    return node.op == "barrier" or (node.block is not None and any(map(_has_barrier, node.block.nodes)))


def _deciding_on_barriers(body: Block) -> set[Node]:
    """The control flow that decides whether a thread reaches some barrier, or how often."""
    deciding = set()
    for node in walk(body):
        if node.block and _has_barrier(node):
            deciding.add(node)
            deciding.update(inner for inner in node.block.nodes if inner.op == "break_if")
    last = max((place for place, node in enumerate(body.nodes) if _has_barrier(node)), default=0)
    return deciding | {node for node in body.nodes[:last] if node.op == "exit_if"}


def _varies_by_itself(node: Node) -> bool:
    """Whether WGSL's analysis takes a node to differ between threads, whatever its operands are."""
    if "buffer" in node.attrs and node.op not in ("fetch", "exchange"):
        return bool(node.attrs["buffer"].access != "read" or node.attrs["buffer"].length is not None)
    if node.op == "builtin":
        return node.attrs["name"] not in ("group_x", "group_y", "group_z", "groups_x")
    return node.op in ("shuffle", "fetch", "exchange")


def _mark_varying(block: Block, diverged: bool, deciding: set[Node], varying: set[Node]) -> None:
    """Adds to `varying` the nodes and variables of a block that seem to differ between threads.

    `diverged` says that only some threads seem to run the block. The nodes in `deciding` never cause that, since the
    printer will make their operands agree.
    """
    for node in block.nodes:
        varies = diverged or _varies_by_itself(node) or not varying.isdisjoint(node.args)
        if node.block:
            breaks = (inner for inner in node.block.nodes if inner.op == "break_if")
            diverges = node not in deciding and (varies or any(inner in varying for inner in breaks))
            _mark_varying(node.block, diverges, deciding, varying)
        elif varies:
            varying.add(node.args[0] if node.op == "set" else node)
