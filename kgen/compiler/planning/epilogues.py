"""Finds where to cut off the epilogue of a product on opaque matrices, so that it gets a dispatch of its own.

Such totals leave their fragments through shared memory, and WGSL rounds each to f16 in software. With a GELU
after that, NVIDIA's compiler makes the whole product twice as slow, where a second pass adds a sixth at most.
"""

from kgen.compiler.planning.dataflow import HEAVY, inputs, surface
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.ir.nodes import Block, Node


def epilogue_inputs(state: PlanningState, block: Block) -> list[Node]:
    """For each such product of a block that has an epilogue, the value that should go through memory."""
    narrow = {unit.operand for unit in state.target.matrix_units if unit.is_opaque}
    if not narrow or not state.is_large:
        return []
    users: dict[Node, set[Node]] = {}
    for node in block.nodes:
        for operand in inputs(node):
            users.setdefault(operand, set()).add(node)
    stored = surface(node for node in block.nodes if node.op == "store")
    reduced = set(surface(operand for node in block.nodes if node.op in HEAVY for operand in inputs(node)))
    totals = (node for node in stored if node in block.nodes and node not in reduced and is_storable(node.axes))
    products = (node for node in totals if (found := find_product(state, node)) and found.narrow_type in narrow)
    return [cut for total in products if (cut := _cut(total, users))]


def _cut(total: Node, users: dict[Node, set[Node]]) -> Node | None:
    """A product, or its rounding if nothing else uses it. None if that is only stored."""
    user, *others = users[total]
    last = user if user.op == "cast" and not others else total
    return None if all(node.op == "store" for node in users[last]) else last
