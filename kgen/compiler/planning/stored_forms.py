"""Chooses what to store for a value that goes through memory, and in which layout.

In `h = relu(sum(x * w) + bias).astype(f16)`, it is the sum that must not be computed twice. But `h` takes half the
bytes, and a product that reads it can use matrix units with no work on each element. So `h` is what is stored.
"""

from kgen.compiler.planning.dataflow import HEAVY, Users, cone, host_blocks, inputs, surface, users_of
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.strides import contiguous_axis, memory_order
from kgen.ir.nodes import Axis, Block, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import bound_axes


def narrow_stored(state: PlanningState, chosen: set[Node]) -> set[Node]:
    """The values to store in place of the `chosen` ones. Each is that value, or a narrower one that is made from it."""
    stored = set(chosen)
    for block in host_blocks(state.body) if state.is_large and chosen else ():
        users = users_of(block)
        for value in reversed(block.nodes):
            if value in chosen and is_storable(value.axes) and (cast := _narrowing(value, block, users, stored)):
                stored.remove(value)
                stored.add(cast)
    return stored


def _narrowing(value: Node, block: Block, users: Users, stored: set[Node]) -> Node | None:
    """The first cast to a narrower type through which every use of `value` passes, or None.

    The ops on the way must be pointwise along the same axes, and need no heavy node that is not `stored` anyway.
    """
    waiting = set(users.get(value, ()))
    for node in block.nodes[block.nodes.index(value) + 1 :]:
        if node not in waiting:
            continue
        needed = set(cone([node], lambda each: each not in stored)) - stored
        if node.op not in POINTWISE or node.axes != value.axes or node in stored or any(n.op in HEAVY for n in needed):
            return None
        waiting.remove(node)
        if not waiting and node.op == "cast" and node.dtype.kind != "b" and node.dtype.itemsize < value.dtype.itemsize:
            return node
        waiting.update(users.get(node, ()))
    return None


def stored_order(state: PlanningState, value: Node, users: Users) -> tuple[Axis, ...]:
    """The axes of the scratch for a value, from the outermost in.

    A product's rows stay together, and so do its columns, each in their operand's order. The side that comes last is
    one along which its operand is contiguous, or else one that is summed next.
    """
    totals = (node for node in surface([value]) if node.axes == value.axes)
    product = next(filter(None, (find_product(state, node) for node in totals)), None)
    if product is None:
        return memory_order(state, value.axes, surface(inputs(value)))
    summed = _summed_next(value, users)
    sides = []
    for axes, factors in (product.rows, product.left), (product.columns, product.right):
        nodes = surface(factors)
        is_contiguous = any(contiguous_axis(state, node) in axes for node in nodes if node.op == "load")
        sides.append(((is_contiguous, not summed.isdisjoint(axes)), memory_order(state, axes, nodes)))
    (_, first), (_, last) = sorted(sides, key=lambda side: side[0])
    batch = memory_order(state, value.axes - product.rows - product.columns, surface(product.left + product.right))
    return *batch, *first, *last


def _summed_next(value: Node, users: Users) -> set[Axis]:
    """The axes of the nearest reductions and scans that take a value."""
    pending, seen, summed = [value], {value}, set[Axis]()
    while pending:
        fresh = [user for user in users.get(pending.pop(), ()) if user not in seen]
        seen.update(fresh)
        summed.update(axis for user in fresh for axis in bound_axes(user))
        pending += (user for user in fresh if user.op in POINTWISE)
    return summed
