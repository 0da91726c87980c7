"""Computes a temporary tensor's elements where they are loaded, so that the tensor is never made.

This is how a stencil fuses with the stage before it. A thread computes each element that its tile reads just once,
so neighbouring outputs share them, and only the halo around the tile is computed twice.
"""

from collections.abc import Sequence

from kgen.compiler.planning.copying import can_copy, copy_at
from kgen.compiler.planning.dataflow import cone, is_whole
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.forward_stores import always_lands
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Node, remove_dead, walk
from kgen.ir.tensor import has_effect, indices, stored

_INLINED = Topic("{} is computed in the tiles that read it", "{} goes through memory")
_MOST_TAPS = 128
"""The most terms that a reduction in an inlined value may have, since it is unrolled."""


def inline_tensors(state: PlanningState) -> None:
    """Turns the loads of a temporary tensor into samples. The first guess is not to, so only the search does this.

    It must run after `materialize`, which would send the reductions in those samples back to memory.
    """
    if not state.is_large:
        return
    for store in [node for node in state.body.nodes if node.op == "store"]:
        loads = _loads_of(state, store)
        if loads and can_recompute(stored(store)[0], state.body.nodes):
            name = store.attrs["tensor"].name
            if state.decisions.decide(_INLINED, store, guess=False, subject=f"`{name}`"):
                _inline(state, store, loads)


def _loads_of(state: PlanningState, store: Node) -> list[Node]:
    """The loads of the tensor that a store fills. There are none if anything else needs that tensor to be in memory."""
    tensor = store.attrs["tensor"]
    if tensor in state.returned or not state.placement[tensor].made or state.is_scratch(tensor):
        return []
    if not fills_tensor(store):
        return []
    others = [node for node in walk(state.body) if node.attrs.get("tensor") is tensor and node is not store]
    later = set(state.body.nodes[state.body.nodes.index(store) :])
    return others if all(n.op == "load" and n in later and "fault" not in n.attrs for n in others) else []


def fills_tensor(store: Node) -> bool:
    """Whether a store sets every element of its tensor once, with a bare axis for each index."""
    return always_lands(store) and is_whole(store) and len(store.axes) == len(indices(store))


def can_recompute(value: Node, before: Sequence[Node]) -> bool:
    """Whether a value can be computed again at other positions: it is short enough to unroll, and raises no fault."""
    return can_copy([value], before, _MOST_TAPS) and not any("fault" in node.attrs for node in cone([value]))


def _inline(state: PlanningState, store: Node, loads: list[Node]) -> None:
    """Replaces a store by a copy of its value, along axes of its own, and turns the loads into samples of that copy."""
    nodes, write = state.body.nodes, Writer()
    axes = [index.attrs["axis"] for index in indices(store)]
    over = tuple(state.axis(axis.name, axis.extent) for axis in axes)
    positions = dict(zip(axes, map(write.index, over), strict=True))
    (value,) = copy_at(state, stored(store)[:1], nodes, positions, write)
    for load in loads:
        load.op, load.args, load.attrs = "sample", (value, *load.args), {"over": over}
    place = nodes.index(store)
    nodes[place : place + 1] = write.nodes
    remove_dead(state.body, has_effect)
