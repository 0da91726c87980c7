"""Finds where to cut the epilogue off a product on opaque matrices, so that it gets a dispatch of its own.

WGSL's matrices are opaque: totals can leave their fragments only through shared memory, and each is then rounded to f16
in software. With a GELU fused after that, NVIDIA's compiler makes the whole product twice as slow, whereas a second
dispatch adds a sixth at most.
"""

from kgen.compiler.planning.dataflow import HEAVY, Users, inputs, surface, users_of
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.ir.nodes import Block, Node


def epilogue_inputs(state: PlanningState, block: Block) -> list[Node]:
    """The values to send through memory: one for each product of the block that is opaque and has an epilogue."""
    narrow = {unit.operand for unit in state.target.matrix_units if unit.is_opaque}
    if not narrow or not state.is_large:
        return []
    users = users_of(block)
    stored = surface(node for node in block.nodes if node.op == "store")
    reduced = set(surface(operand for node in block.nodes if node.op in HEAVY for operand in inputs(node)))
    totals = (node for node in stored if node in block.nodes and node not in reduced and is_storable(node.axes))
    products = (node for node in totals if (found := find_product(state, node)) and found.narrow_type in narrow)
    return [cut for total in products if (cut := _cut(total, users))]


def _cut(total: Node, users: Users) -> Node | None:
    """The value at which to cut: the product, or its cast if that is its only user.

    None if the value is only stored.
    """
    user, *others = users[total]
    last = user if user.op == "cast" and not others else total
    return None if all(node.op == "store" for node in users[last]) else last
