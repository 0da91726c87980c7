"""Keeps a temporary tensor in each thread's private memory, where every owner uses only a small part of its own.

A ray tracer's `stack[ray, depth]` is such a local array. Each `ray` touches only its own row, so the thread that traces
it can hold that row, and the tensor needs no buffer.
"""

import math

from kgen.compiler.planning.dataflow import is_indirect, is_whole, position, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.enclosures import Enclosure, enclosures
from kgen.compiler.planning.ownership import is_busy_enough
from kgen.compiler.planning.state import Placement, PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, contents, walk
from kgen.ir.pacing import pace_axes, takes_turns
from kgen.ir.tensor import Tensor, axes_of, dense_strides, indices, stored
from kgen.ir.types import i64, u32

_MOST_ITEMS = 256
"""The most elements in one thread's array."""
_MOST_TRIED = 16
"""The most tensors that are tried. The limit keeps planning linear."""
_STAGED = Topic("{} is built apart, and then copied out", "{} is scattered into in place")
_PRIVATE = Topic("{} is an array in each thread's private memory", "{} is kept in device memory")


def keep_local_arrays(state: PlanningState) -> None:
    """Encloses all the accesses of each local array in a loop of one round, and takes the array's buffer away.

    It must run before `place_loops`.
    """
    _stage_results(state)
    accesses: dict[Tensor, list[Node]] = {tensor: [] for tensor in state.made if tensor not in state.returned}
    for node in walk(state.body):
        if node.attrs.get("tensor") in accesses:
            accesses[node.attrs["tensor"]].append(node)
    candidates: dict[Tensor, list[Axis | None]] = {}
    for tensor, own in accesses.items():
        bare = _bare_axes(own) if len(candidates) < _MOST_TRIED and _is_used_as_array(state, tensor, own) else []
        if any(bare) and _is_small(tensor, bare):
            _fill_by_owners(state, own, bare)
            candidates[tensor] = bare
    for tensor, bare in candidates.items():
        seeds = {node for node in state.body.nodes if not set(accesses[tensor]).isdisjoint(contents(node))}
        for enclosure in enclosures(state, seeds):
            owners = [axis if axis in enclosure.owners else None for axis in bare]
            if any(owners) and set(owners) >= enclosure.owners and _is_small(tensor, owners):
                _make_private(state, tensor, owners, enclosure)
                break


def _stage_results(state: PlanningState) -> None:
    """Builds in a temporary tensor each result that several statements scatter into, and then copies that out.

    Each of those statements would be a pass over the result. The temporary tensor can be a local array.
    """
    for result in [tensor for tensor in state.made if tensor in state.returned and state.is_large]:
        accesses = [node for node in walk(state.body) if node.attrs.get("tensor") is result]
        stores = (node for node in accesses if node.op == "store" and node in state.body.nodes)
        scatters = list(filter(is_indirect, stores))
        if len(scatters) < 2 or not _is_fill(accesses[0]) or result.dtype == i64 or any(map(takes_turns, scatters)):
            continue
        bare = _bare_axes(accesses)
        owners = set(filter(None, bare))
        fits = _is_shared_out(result, bare) and _is_small(result, bare) and all(s.axes == owners for s in scatters)
        if fits and state.decisions.decide(_STAGED, scatters[0], guess=True, subject=f"`{result.name}`"):
            staged, write = state.scratch(result.name, result.dtype, result.shape), Writer()
            for access in accesses:
                access.attrs["tensor"] = staged
            axes = [owner or own for owner, own in zip(bare, state.axes_along(result.shape), strict=True)]
            write.store(result, axes, write.load(staged, axes))
            state.body.nodes += write.nodes


def _is_shared_out(tensor: Tensor, owners: list[Axis | None]) -> bool:
    """Whether each element of a tensor has exactly one owner, so that a copy along the owners is a copy of it all."""
    owned = [(axis, extent) for axis, extent in zip(owners, tensor.shape, strict=True) if axis]
    return 0 < len(owned) == len(dict(owned)) and all(axis.extent == extent for axis, extent in owned)


def _is_used_as_array(state: PlanningState, tensor: Tensor, accesses: list[Node]) -> bool:
    """Whether a tensor is loaded, and is stored to in a loop or at positions that are data.

    Any other tensor is better spread over many threads.
    """
    stores = [node for node in accesses if node.op == "store"]
    if tensor.dtype == i64 or len(stores) == len(accesses) or any(map(takes_turns, stores)):
        return False
    return any(map(is_indirect, stores)) or not set(stores) <= set(state.body.nodes)


def _is_fill(access: Node) -> bool:
    """Whether an access gives every element the same value, as `kg.zeros` does."""
    covers = is_whole(access) and len(access.axes) == len(indices(access))
    return covers and access.attrs.get("mode") == "set" and not any(node.axes for node in stored(access))


def _bare_axes(accesses: list[Node]) -> list[Axis | None]:
    """For each dimension, the axis that indexes it in every access but the fills, or None if there is no such axis."""
    columns = zip(*(position(node) for node in accesses if not _is_fill(node)), strict=True)
    firsts = (column[0] if len(set(column)) == 1 else None for column in columns)
    return [first if isinstance(first, Axis) and first.extent is not None else None for first in firsts]


def _own_extents(tensor: Tensor, owners: list[Axis | None]) -> list[Expr]:
    """The shape of the part of a tensor that belongs to one owner. `owners` has an axis or None for each dimension."""
    return [Expr(1) if axis else extent for axis, extent in zip(owners, tensor.shape, strict=True)]


def _is_small(tensor: Tensor, owners: list[Axis | None]) -> bool:
    """Whether the part of one owner has a literal size, and fits in a thread."""
    return 0 < math.prod(extent.literal or 0 for extent in _own_extents(tensor, owners)) <= _MOST_ITEMS


def _fill_by_owners(state: PlanningState, accesses: list[Node], bare: list[Axis | None]) -> None:
    """Rewrites each top-level fill to run along the same axes as the other accesses, so that it has their owners."""
    for fill in filter(_is_fill, accesses):
        if fill in state.body.nodes and len(set(filter(None, bare))) == sum(map(bool, bare)):
            write = Writer()
            fresh = [write.index(axis) if axis else old for axis, old in zip(bare, indices(fill), strict=True)]
            fill.args, fill.axes = (*fresh, *stored(fill)), frozenset()
            fill.axes = axes_of(fill)
            write.insert_before(fill, state.body)


def _make_private(state: PlanningState, tensor: Tensor, owners: list[Axis | None], enclosure: Enclosure) -> None:
    """Applies an enclosure and moves the tensor to private memory, unless that would leave the device idle."""
    loop = enclosure.loop
    is_serial_anyway = any(pace_axes(node) == enclosure.owners and stores_in(node) for node in loop.body.nodes)
    # Rows that many points fill at once are better given to a workgroup each, as `join_phases` does.
    plain = [store for store in stores_in(loop) if store.attrs["mode"] == "set" and not _is_fill(store)]
    is_wide = any(state.points(store.axes - enclosure.owners) >= state.sizes.phase_points for store in plain)
    guess = is_serial_anyway or (not is_wide and is_busy_enough(state, loop, enclosure.owners))
    if not state.decisions.decide(_PRIVATE, loop, guess, subject=f"`{tensor.name}`"):
        return
    enclosure.apply()
    loop.attrs["alone"] = True
    extents = _own_extents(tensor, owners)
    strides = tuple(Expr(0) if axis else step for axis, step in zip(owners, dense_strides(extents), strict=True))
    size = math.prod(extent.constant for extent in extents) * u32.itemsize
    state.placement[tensor] = Placement(tensor.name, strides, Expr(0), size, made=False, pooled=True, private=True)
    state.made.remove(tensor)
