"""Splits a statement that reads more large tensors than the device has bindings. Small ones are pooled later."""

from collections.abc import Iterable

from kgen.compiler.planning.graph import cone, host_blocks, inputs, surface
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.stages import page_bytes, pages
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.planning.work import Work, is_storable
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.tensor import Tensor, bound_axes

Buffers = dict[Tensor | Node, int]
"""The typical bytes of each tensor, and of each value that is to go through memory."""

_POOLED_SHARE = 32
"""A tensor is small if this many would fit one binding."""


def split_wide_statements(work: Work) -> None:
    if "addresses" not in work.target.features:
        send_to_memory(work, {node for block in host_blocks(work.body) for node in _cuts(work, block)})


def bindable_window(work: Work, node: Node) -> int | None:
    """In sections, the longest window of a reduction down the rows of a large tensor that stays in one binding."""
    over, needed = bound_axes(node), 1
    for load in surface(node.args) if work.sectioned else ():
        if load.op == "load" and len(load.axes) > len(over) and memory_order(work, load.axes, [load])[0] in over:
            needed = max(needed, pages(work, load.attrs["tensor"]))
    length = work.points(over)
    if needed == 1 or length < 2 * needed:
        return None
    window = 1 << (length // needed).bit_length() - 1
    partial_bytes = 4 * -(-length // window) * work.points(node.axes - set(over))
    return window if partial_bytes <= 2 * page_bytes(work) else None


def _cuts(work: Work, block: Block) -> list[Node]:
    crowded: dict[Node, int] = {}
    for statement in block.nodes:
        if statement.op == "store":
            nodes = cone([statement])
            has_flag = work.target.cuts_loops or any("fault" in node.attrs for node in nodes)
            room = work.target.limits.max_bindings - has_flag
            if _bindings(work, _accessed(work, nodes)) > room:
                crowded.update({node: min(room, crowded.get(node, room)) for node in nodes})
    reads: dict[Node, Buffers] = {}
    cuts: list[Node] = []
    for node in filter(crowded.__contains__, block.nodes):
        operands = [operand for operand in inputs(node) if operand in reads]
        own = _accessed(work, walk(node.block) if node.block else [node])
        room = crowded[node] - _bindings(work, _result(work, node))
        while True:
            reads[node] = own | {key: size for operand in operands for key, size in reads[operand].items()}
            worth = [operand for operand in operands if _saves(work, operand, reads[operand])]
            if not worth or _bindings(work, reads[node]) <= room:
                break
            cuts.append(widest := max(worth, key=lambda operand: _bindings(work, reads[operand])))
            reads[widest] = _result(work, widest)
    return cuts


def _accessed(work: Work, nodes: Iterable[Node]) -> Buffers:
    return {tensor: work.storage[tensor].typical_bytes for node in nodes if (tensor := node.attrs.get("tensor"))}


def _result(work: Work, node: Node) -> Buffers:
    return {node: work.points(node.axes) * node.dtype.itemsize} if node.type and is_storable(node.axes) else {}


def _saves(work: Work, value: Node, reads: Buffers) -> bool:
    """Whether a value takes fewer bindings than what it is computed from. A broadcast one might be huge."""
    result = _result(work, value)
    if not result or result[value] > 4 * max(reads.values(), default=0):
        return False
    return _bindings(work, result) < _bindings(work, reads)


def _bindings(work: Work, buffers: Buffers) -> int:
    page = page_bytes(work)
    small = [size for size in buffers.values() if size <= page // _POOLED_SHARE]
    # In a pool, even a byte takes a word.
    taken = len(buffers) if work.sectioned else sum(max(-(-size // page), 1) for size in buffers.values())
    return taken - len(small) + 1 if small and 4 * sum(small) <= page else taken
