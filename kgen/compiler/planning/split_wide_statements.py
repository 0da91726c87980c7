"""Splits a statement that reads more large tensors than the device has bindings.

With eight bindings, the sum of twelve large tensors becomes a sum of some of them into scratch, and a sum of that and
the rest. Small tensors are not counted one by one, since `fit_bindings` can pool them.
"""

from collections.abc import Iterable

from kgen.compiler.planning.dataflow import cone, host_blocks, inputs, surface
from kgen.compiler.planning.join_phases import WORD_BYTES
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.stages import page_bytes, pages
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.strides import memory_order
from kgen.ir.nodes import Block, Node, contents
from kgen.ir.tensor import Tensor, bound_axes
from kgen.ir.types import divide_up

Footprint = dict[Tensor | Node, int]
"""The typical bytes of each tensor, and of each value that is to go through memory."""

_POOLED_SHARE = 32
"""A tensor counts as small if this many of its size would fit one binding."""
_MOST_GROWTH = 4
"""A value is stored only if it is at most this many times its largest input, which allows for bytes widened to f32."""
_MOST_PARTIAL_PAGES = 2
"""The most bindings that the partial results of a reduction in sections may take."""


def split_wide_statements(state: PlanningState) -> None:
    """Sends parts of each such statement through memory, until it fits. It needs loops to be placed."""
    if "addresses" not in state.target.features:
        send_to_memory(state, {node for block in host_blocks(state.body) for node in _cuts(state, block)})


def bindable_window(state: PlanningState, node: Node) -> int | None:
    """The longest window of a reduction down the rows of a large tensor that stays within one binding.

    `split_long` uses it when the plan is in sections. None if no such split is needed, or none would help.
    """
    if not state.sectioned:
        return None
    over, needed = bound_axes(node), 1
    for load in surface(node.args):
        if load.op == "load" and len(load.axes) > len(over) and memory_order(state, load.axes, [load])[0] in over:
            needed = max(needed, pages(state, load.attrs["tensor"]))
    length = state.points(over)
    if needed == 1 or length < 2 * needed:
        return None
    window = 1 << ((length // needed).bit_length() - 1)  # Rounded down to a power of two.
    partial_bytes = WORD_BYTES * divide_up(length, window) * state.points(node.axes - set(over))
    return window if partial_bytes <= _MOST_PARTIAL_PAGES * page_bytes(state) else None


def _cuts(state: PlanningState, block: Block) -> list[Node]:
    """The values of a block to send through memory, so that none of its stores needs too many bindings.

    It goes forwards through the cones of the crowded stores. Wherever a node reads too much, it cuts the widest
    operand.
    """
    crowded: dict[Node, int] = {}  # The nodes of stores that read too much, each with the bindings that it may use.
    for statement in block.nodes:
        if statement.op == "store":
            nodes = cone([statement])
            has_flag = state.target.cuts_loops or any("fault" in node.attrs for node in nodes)
            room = state.target.limits.max_bindings - int(has_flag)
            if _bindings(state, _accessed(state, nodes)) > room:
                crowded.update({node: min(room, crowded.get(node, room)) for node in nodes})
    reads: dict[Node, Footprint] = {}
    cuts: list[Node] = []
    for node in (node for node in block.nodes if node in crowded):
        operands = [operand for operand in inputs(node) if operand in reads]
        own = _accessed(state, contents(node))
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
    """The footprint of the loads and stores among `nodes`."""
    return {tensor: state.placement[tensor].typical_bytes for node in nodes if (tensor := node.attrs.get("tensor"))}


def _result(state: PlanningState, node: Node) -> Footprint:
    """The footprint of a node's own value if it were stored. It is empty for one that cannot be."""
    return {node: state.points(node.axes) * node.dtype.itemsize} if node.type and is_storable(node.axes) else {}


def _saves(state: PlanningState, value: Node, reads: Footprint) -> bool:
    """Whether storing a value would take fewer bindings than what it `reads`, and not far more memory."""
    result = _result(state, value)
    if not result or result[value] > _MOST_GROWTH * max(reads.values(), default=0):
        return False
    return _bindings(state, result) < _bindings(state, reads)


def _bindings(state: PlanningState, buffers: Footprint) -> int:
    """The bindings that a footprint takes, if its small buffers share one pool."""
    page = page_bytes(state)
    small = [size for size in buffers.values() if size <= page // _POOLED_SHARE]
    taken = len(buffers) if state.sectioned else sum(max(divide_up(size, page), 1) for size in buffers.values())
    # In a pool, even a byte takes a word.
    fit_a_pool = small and WORD_BYTES * sum(small) <= page
    return taken - len(small) + 1 if fit_a_pool else taken
