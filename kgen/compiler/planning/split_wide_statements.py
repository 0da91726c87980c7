"""Splits a statement that reads more large tensors than the device has bindings. Small ones are pooled later."""

from collections.abc import Iterable

from kgen.compiler.planning.dataflow import cone, host_blocks, inputs, surface
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.stages import page_bytes, pages
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.strides import memory_order
from kgen.ir.nodes import Block, Node, walk
from kgen.ir.tensor import Tensor, bound_axes

Footprint = dict[Tensor | Node, int]
"""The typical bytes of each tensor, and of each value that is to go through memory."""

_POOLED_SHARE = 32
"""A tensor is small if this many would fit one binding."""


def split_wide_statements(state: PlanningState) -> None:
    if "addresses" not in state.target.features:
        send_to_memory(state, {node for block in host_blocks(state.body) for node in _cuts(state, block)})


def bindable_window(state: PlanningState, node: Node) -> int | None:
    """In sections, the longest window of a reduction down the rows of a large tensor that stays in one binding."""
    over, needed = bound_axes(node), 1
    for load in surface(node.args) if state.sectioned else ():
        if load.op == "load" and len(load.axes) > len(over) and memory_order(state, load.axes, [load])[0] in over:
            needed = max(needed, pages(state, load.attrs["tensor"]))
    length = state.points(over)
    if needed == 1 or length < 2 * needed:
        return None
    window = 1 << (length // needed).bit_length() - 1
    partial_bytes = 4 * -(-length // window) * state.points(node.axes - set(over))
    return window if partial_bytes <= 2 * page_bytes(state) else None


def _cuts(state: PlanningState, block: Block) -> list[Node]:
    crowded: dict[Node, int] = {}
    for statement in block.nodes:
        if statement.op == "store":
            nodes = cone([statement])
            has_flag = state.target.cuts_loops or any("fault" in node.attrs for node in nodes)
            room = state.target.limits.max_bindings - int(has_flag)
            if _bindings(state, _accessed(state, nodes)) > room:
                crowded.update({node: min(room, crowded.get(node, room)) for node in nodes})
    reads: dict[Node, Footprint] = {}
    cuts: list[Node] = []
    for node in filter(crowded.__contains__, block.nodes):
        operands = [operand for operand in inputs(node) if operand in reads]
        own = _accessed(state, walk(node.block) if node.block else [node])
        room = crowded[node] - _bindings(state, _result(state, node))
        while True:
            reads[node] = own | {key: size for operand in operands for key, size in reads[operand].items()}
            worth = [operand for operand in operands if _saves(state, operand, reads[operand])]
            if not worth or _bindings(state, reads[node]) <= room:
                break
            cuts.append(widest := max(worth, key=lambda operand: _bindings(state, reads[operand])))
            reads[widest] = _result(state, widest)
    return cuts


def _accessed(state: PlanningState, nodes: Iterable[Node]) -> Footprint:
    return {tensor: state.placement[tensor].typical_bytes for node in nodes if (tensor := node.attrs.get("tensor"))}


def _result(state: PlanningState, node: Node) -> Footprint:
    return {node: state.points(node.axes) * node.dtype.itemsize} if node.type and is_storable(node.axes) else {}


def _saves(state: PlanningState, value: Node, reads: Footprint) -> bool:
    """Whether a value takes fewer bindings than what it is computed from. A broadcast one might be huge."""
    result = _result(state, value)
    if not result or result[value] > 4 * max(reads.values(), default=0):
        return False
    return _bindings(state, result) < _bindings(state, reads)


def _bindings(state: PlanningState, buffers: Footprint) -> int:
    page = page_bytes(state)
    small = [size for size in buffers.values() if size <= page // _POOLED_SHARE]
    # In a pool, even a byte takes a word.
    taken = len(buffers) if state.sectioned else sum(max(-(-size // page), 1) for size in buffers.values())
    return taken - len(small) + 1 if small and 4 * sum(small) <= page else taken
