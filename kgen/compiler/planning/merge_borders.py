"""Merges the fill of a tensor with a store that overwrites most of it, so that the tensor is written only once.

A stencil that leaves its border at 0 is the usual case. `out = kg.zeros(...)` and then `out[i + 1] = v` become one
store of `where(inside, v, 0)`.
"""

from kgen.compiler.planning.copying import copy_at, offset_of
from kgen.compiler.planning.forward_stores import always_lands
from kgen.compiler.planning.inline_tensors import can_recompute, fills_tensor
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Block, Node, remove_dead, walk
from kgen.ir.tensor import Tensor, has_effect, indices, stored
from kgen.ir.types import boolean, carrier, i32


def merge_borders(state: PlanningState) -> None:
    """Merges each fill with the store over it. It runs after `forward_stores`, which drops useless fills."""
    fills: dict[Tensor, Node] = {}
    write = Writer()
    for node in state.body.nodes:
        fill = fills.get(node.attrs["tensor"]) if node.op == "store" else None
        if fill and _can_merge(state, fill, node, write.nodes):
            write.nodes.remove(fill)
            write.redefine(node, _merged(state, fill, node, write))
        else:
            write.nodes.append(node)
        for access in (node, *walk(node.block or Block())):
            if "tensor" in access.attrs:
                fills.pop(access.attrs["tensor"], None)
        if node.op == "store" and state.is_large and fills_tensor(node):
            fills[node.attrs["tensor"]] = node
    state.body.nodes = write.nodes
    remove_dead(state.body, has_effect)


def _can_merge(state: PlanningState, fill: Node, store: Node, before: list[Node]) -> bool:
    """Whether a store sets a box that is at least half of the tensor, and both values can be computed all over it."""
    bases = [offset_of(index)[0] for index in indices(store)]
    if not always_lands(store) or not all(base and base.op == "index" for base in bases):
        return False
    if len(bases) != len(store.axes) or 2 * state.points(store.axes) < state.points(fill.axes):
        return False
    values = [_unrounded(stored(each)[0]) for each in (fill, store)]
    # Widening a narrow float and rounding it again would change the bits of a NaN.
    keeps_bits = all(value.op == "const" or value.type == carrier(value.dtype) for value in values)
    return keeps_bits and all(can_recompute(value, before) for value in values)


def _unrounded(value: Node) -> Node:
    """A value as it was before it was narrowed for a store."""
    return value.args[0] if value.op == "cast" and value.args[0].type == carrier(value.dtype) else value


def _merged(state: PlanningState, fill: Node, store: Node, write: Writer) -> Node:
    """Writes one store over the whole tensor: of the second store's value inside its box, and of the fill outside."""
    tensor, inside = fill.attrs["tensor"], write.add("const", boolean, value=True)
    whole, box = {}, {}
    for outer, inner in zip(indices(fill), indices(store), strict=True):
        base, offset = offset_of(inner)
        assert base is not None
        axis = base.attrs["axis"]
        at = whole[outer.attrs["axis"]] = write.index(state.axis(axis.name, outer.attrs["axis"].extent))
        box[axis] = write.add("sub", i32, at, write.add("const", i32, value=offset)) if offset else at
        for low, high in (write.size(-1), box[axis]), (box[axis], write.size(extent_of(axis))):
            inside = write.add("and", boolean, inside, write.add("lt", boolean, low, high))
    arms = [
        write.cast(copy_at(state, [_unrounded(stored(each)[0])], write.nodes, at, write)[0], carrier(tensor.dtype))
        for each, at in ((store, box), (fill, whole))
    ]
    value = write.cast(write.add("where", carrier(tensor.dtype), inside, *arms), tensor.dtype)
    return write.store(tensor, whole.values(), value)
