"""Hides a shader's infinities and NaNs from the driver."""

import math
import struct

from kgen.ir.nodes import Block, Node, walk
from kgen.ir.types import f32, i32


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
            node.name = "nan" if bits & 0x7FFFFF else "infinity" if bits > 0 else "minus_infinity"
    if hidden:
        body.nodes[:0] = [zero, *(node for pair in hidden.values() for node in pair)]
