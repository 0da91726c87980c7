"""Rewrites a finished shader for a driver that departs from the thread IR's meaning, as its Target says it does.

Some rewrites need a zero that the driver cannot see through. The builtin `group_z` is one, since no grid has a third
side.
"""

from kgen.ir.emit import Emitter
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.target import Target
from kgen.ir.thread import is_shared
from kgen.ir.types import f32, i32, u32

_HALF_SIGN, _HALF_EXPONENT, _HALF_FRACTION = 0x8000, 0x7C00, 0x03FF
"""The fields of an f16."""
_SMALLEST_HALF = 2.0**-24
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "fma"})
_NOT_COMPUTED = frozenset({"load", "uniform", "const", "extract", "bitcast"})
"""A compiler assumes nothing of the floats that these ops give."""
_SOFTWARE_LANES = 16
"""A driver that cuts loops runs up to so many lanes, and those that a smaller workgroup lacks keep its loops going."""


def work_around(body: Block, target: Target, threads: int) -> None:
    """Applies the rewrites that `target` needs, in place, to the shader of a workgroup of so many threads."""
    if target.cuts_loops and threads < _SOFTWARE_LANES:
        _stop_absent_lanes(body, threads)
    if target.flushes_halves:
        _keep_denormal_halves(body)
    if target.reassociates:
        _hide_from_fast_math(body)


def _stop_absent_lanes(body: Block, threads: int) -> None:
    """Makes the lanes that stand for no thread leave each loop that data ends, after its first round."""
    for loop in [node for node in walk(body) if node.op == "loop" and not is_shared(node)]:
        emitter = Emitter()
        emitter.add("break_if", None, emitter.op("le", threads, emitter.builtin("thread")))
        loop.body.nodes += emitter.root.nodes


def _keep_denormal_halves(block: Block) -> None:
    """Unpacks each denormal f16 by arithmetic on its fraction, since the hardware would give 0."""
    nodes = []
    for node in block.nodes:
        if node.block:
            _keep_denormal_halves(node.block)
        if node.op == "extract" and node.args[0].op == "unpack_half":
            emitter, (word,) = Emitter(), node.args[0].args
            unpacked = emitter.add("extract", f32, *node.args, **node.attrs)
            half = emitter.op("shr", word, 16 * node.attrs["position"])
            size = emitter.op("mul", emitter.convert(emitter.op("and", half, _HALF_FRACTION), f32), _SMALLEST_HALF)
            sign = emitter.op("shl", emitter.op("and", half, _HALF_SIGN), 16)
            denormal = emitter.bitcast(emitter.op("or", emitter.bitcast(size, u32), sign), f32)
            is_denormal = emitter.op("eq", emitter.op("and", half, _HALF_EXPONENT), 0)
            nodes += emitter.root.nodes
            node.op, node.args, node.attrs = "select", (is_denormal, denormal, unpacked), {}
        nodes.append(node)
    block.nodes = nodes


def _hide_from_fast_math(body: Block) -> None:
    """Hides floats from a compiler that would rearrange them, behind an exclusive or with an opaque zero.

    A sum is hidden from the arithmetic that uses it: `x * y + c * (1 - y)` would become `(x - c) * y + c`. A computed
    float is hidden from a test of its bits, which would be answered "finite". Sums of products, one after another, are
    left alone: they are the hot loops, and may round in any order already.
    """
    zero = Node("builtin", i32, attrs={"name": "group_z"}, name="zero")
    hidden = {
        operand
        for node in walk(body)
        for operand in node.args
        if operand.type == f32 and _must_be_hidden(operand, node)
    }

    def rewrite(block: Block) -> None:
        nodes: list[Node] = []
        for node in block.nodes:
            if node.block:
                rewrite(node.block)
            if node in hidden:
                # The node itself becomes the last step, so that all its users get the hidden value.
                plain = Node(node.op, f32, node.args, node.attrs)
                bits = Node("bitcast", i32, (plain,))
                mixed = Node("xor", i32, (bits, zero))
                nodes += plain, bits, mixed
                node.op, node.args, node.attrs = "bitcast", (mixed,), {}
            nodes.append(node)
        block.nodes = nodes

    if hidden:
        rewrite(body)
        body.nodes.insert(0, zero)


def _must_be_hidden(operand: Node, user: Node) -> bool:
    if user.op == "bitcast":
        return operand.op not in _NOT_COMPUTED
    is_sum = operand.op in ("add", "sub")
    return is_sum and user.op in _ARITHMETIC and not (_adds_a_product(operand) and _adds_a_product(user))


def _adds_a_product(node: Node) -> bool:
    return node.op == "fma" or (node.op in ("add", "sub") and any(arg.op == "mul" for arg in node.args))
