"""Computes a temporary tensor's elements where they are loaded, so that the tensor is never made.

This is how a stencil fuses with the stage before it. A thread computes each element that its tile reads just once,
so neighbouring outputs share them, and only the halo around the tile is computed twice.
"""

from kgen.compiler.planning.dataflow import cone, duplicate, position, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.forward_stores import always_lands
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.state import PlanningState
from kgen.ir.nodes import Axis, Node, in_order, remove_dead, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Tensor, bound_axes, has_effect, indices, stored

_INLINED = Topic("{} is computed in the tiles that read it", "{} goes through memory")
_MOST_TAPS = 128
"""A producer's reductions are unrolled, so they must be short."""
_MOST_NODES = 512
_COPIED_OPS = frozenset({"const", "size", "scalar", "index", "load", "reduce", "sample"})


def inline_tensors(state: PlanningState) -> None:
    """Turns loads into samples. It runs after `materialize`, which would send their reductions back to memory."""
    for store in list(state.body.nodes) if state.is_large else ():
        loads = _loads_of(state, store) if store.op == "store" else []
        if loads and _can_recompute(state, store):
            name = store.attrs["tensor"].name
            if state.decisions.decide(_INLINED, store, guess=False, subject=f"`{name}`"):
                _inline(state, store, loads)


def _loads_of(state: PlanningState, store: Node) -> list[Node]:
    """The loads of a tensor that this store alone fills, if nothing else needs it to be in memory."""
    tensor = store.attrs["tensor"]
    if tensor in state.returned or not state.placement[tensor].made or state.is_scratch(tensor):
        return []
    extents = tuple(axis.extent if isinstance(axis, Axis) else None for axis in position(store))
    if not always_lands(store) or extents != tensor.shape or len(store.axes) != len(extents):
        return []
    others = [node for node in walk(state.body) if node.attrs.get("tensor") is tensor and node is not store]
    later = set(state.body.nodes[state.body.nodes.index(store) :])
    return others if all(n.op == "load" and n in later and "fault" not in n.attrs for n in others) else []


def _can_recompute(state: PlanningState, store: Node) -> bool:
    """Whether the stored value is short to compute, and would come out the same later."""
    nodes = cone(stored(store)[:1])
    if len(nodes) > _MOST_NODES or any(node.op not in POINTWISE and node.op not in _COPIED_OPS for node in nodes):
        return False
    if any("fault" in node.attrs or most_points(bound_axes(node)) > _MOST_TAPS for node in nodes):
        return False
    written: set[Tensor] = set()
    loads = {node for node in nodes if node.op == "load"}
    for node in reversed(state.body.nodes):
        if node in loads and node.attrs["tensor"] in written:
            return False
        written.update(later.attrs["tensor"] for later in stores_in(node))
    return True


def _inline(state: PlanningState, store: Node, loads: list[Node]) -> None:
    """Puts a copy of the value in the store's place. It has axes of its own, which no other node runs along."""
    value, nodes = stored(store)[0], state.body.nodes
    needed = set(cone([value]))
    axes = store.axes.union(*(node.axes.union(node.attrs.get("over", ())) for node in needed))
    fresh = {axis: state.axis(axis.name, axis.extent) for axis in in_order(axes)}
    copies: dict[Node, Node] = {}
    for node in filter(needed.__contains__, nodes):
        copy = copies[node] = duplicate(node)
        copy.args, copy.axes = tuple(copies[arg] for arg in node.args), frozenset(fresh[axis] for axis in node.axes)
        if "axis" in node.attrs:
            copy.attrs["axis"] = fresh[node.attrs["axis"]]
        if "over" in node.attrs:
            copy.attrs["over"] = tuple(fresh[axis] for axis in node.attrs["over"])
    over = tuple(fresh[index.attrs["axis"]] for index in indices(store))
    for load in loads:
        load.op, load.args, load.attrs = "sample", (copies[value], *load.args), {"over": over}
    place = nodes.index(store)
    nodes[place : place + 1] = copies.values()
    remove_dead(state.body, has_effect)
