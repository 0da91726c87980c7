"""The last passes over a shader's body."""

import math
import struct

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.thread import has_effect
from kgen.ir.types import f32, i32


def prune(body: Block) -> None:
    """Drops what no effect needs, variables that only feed themselves included."""
    parents: dict[Node, Node] = {}
    followers: dict[Node, list[Node]] = {}
    pending: list[Node] = []

    def survey(block: Block, parent: Node | None) -> None:
        for node in block.nodes:
            if parent:
                parents[node] = parent
            if node.op == "set":
                followers.setdefault(node.args[0], []).append(node)
            elif node.op == "break_if" and parent:
                followers.setdefault(parent, []).append(node)
            elif has_effect(node):
                pending.append(node)
            if node.block:
                survey(node.block, node)

    survey(body, None)
    live = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            pending += followers.get(node, ())
            if node in parents:
                pending.append(parents[node])

    def sweep(block: Block) -> None:
        block.nodes = [node for node in block.nodes if node in live]
        for node in block.nodes:
            if node.block:
                sweep(node.block)

    sweep(body)


def hide_infinities(body: Block) -> None:
    """Computes infinities and NaNs at run time.

    A driver may assume that there are none. Given one as a constant, Mesa's does, and drops the code that uses it.
    """
    zero = Node("builtin", i32, attrs={"name": "group_z"}, name="zero")
    hidden: dict[int, list[Node]] = {}
    for node in walk(body):
        if node.op == "const" and node.type == f32 and not math.isfinite(node.attrs["value"]):
            (bits,) = struct.unpack("i", struct.pack("f", node.attrs["value"]))
            if bits not in hidden:
                literal = Node("const", i32, attrs={"value": bits})
                hidden[bits] = [literal, Node("or", i32, (literal, zero))]
            node.op, node.args, node.attrs = "bitcast", (hidden[bits][1],), {}
            node.name = node.name or ("nan" if bits & 0x7FFFFF else "infinity" if bits > 0 else "minus_infinity")
    if hidden:
        body.nodes[:0] = [zero, *(node for pair in hidden.values() for node in pair)]
