"""Proves that a loop can run inside one dispatch, where no workgroup waits for another.

Each point of a loop's **owners** runs all of its rounds, and touches nothing that another point writes. Along the
**held** axes, one round needs what other positions computed in the last, so an owner keeps them whole: in the registers
of one thread, or across a workgroup that meets at barriers.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY, cone, host_value, inputs, loop_bounds, position, stores_in
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.tensor import bound_axes, carried, indices, spans

REGISTER_POINTS = 64
"""The most held points that one thread keeps."""
_SHARED_POINTS = 16
"""The most that each thread keeps, where a whole workgroup holds them."""


class Ownership(NamedTuple):
    """A way to run a loop inside one dispatch."""

    owners: frozenset[Axis]
    held: frozenset[Axis] = frozenset()


def coupled_axes(loop: Node) -> frozenset[Axis]:
    """The axes of carried values along which the loop also reduces or scans them."""
    reaching = {param: param.axes for param in carried(loop)}
    coupled: set[Axis] = set()
    for node in walk(loop.body):
        axes = frozenset[Axis]().union(*(reaching.get(n, ()) for n in (node, *inputs(node))))
        reaching[node] = axes
        reaching.update(dict.fromkeys(node.block.params if node.block else (), axes))
        coupled |= axes & set(bound_axes(node))
    return frozenset(coupled)


def held_axes(loop: Node) -> frozenset[Axis]:
    """The axes that stay whole through all rounds of a loop that has been placed."""
    return coupled_axes(loop).union(loop.attrs.get("held", ()))


def owner_axes(loop: Node) -> frozenset[Axis]:
    """The owners of a loop that has stores.

    They are found once, as the loop is placed: what later passes leave of it might suggest others, which are unproved.
    """
    owners: frozenset[Axis] = loop.attrs["owners"]
    return owners


def most_points(axes: Iterable[Axis]) -> int:
    """The most points that some axes can span."""
    return math.prod(INT_MAX if axis.extent is None else axis.extent.high for axis in axes)


def by_threads(loop: Node, results: list[int]) -> Ownership | None:
    """How single threads can run the loop, if they can. `results` are the positions of the carried values in use."""
    for inner in _ranges(loop):
        coupled = coupled_axes(inner)
        if most_points(coupled) > REGISTER_POINTS or (coupled and stores_in(inner)):
            return None
    ownership = Ownership(common_axes(loop, results))
    return ownership if not stores_in(loop) or _is_safe(loop, ownership) else None


def by_workgroups(state: PlanningState, loop: Node, results: list[int]) -> Ownership | None:
    """How whole workgroups can run the loop, if they can."""
    owners = common_axes(loop, results)
    held = frozenset[Axis]().union(*map(coupled_axes, _ranges(loop)))
    for accesses in _written_tensors(loop):
        if any(node.op == "load" for node in accesses):
            owners = frozenset(axis for axis in owners if _keeps_apart(accesses, axis))
            held = held.union(*(node.axes for node in accesses if node.op == "store"))
    held = held.union(*(inner.axes for inner in _ranges(loop) if stores_in(inner))) - owners
    threads = min(state.target.limits.max_threads, state.machine.workgroup_threads)
    if most_points(held) > threads * _SHARED_POINTS:
        return None
    ownership = Ownership(owners, held)
    return ownership if not stores_in(loop) or _is_safe(loop, ownership) else None


def common_axes(loop: Node, results: list[int]) -> frozenset[Axis]:
    """The axes that every store of a loop has, and that nothing runs along."""
    stores = stores_in(loop)
    if not stores:
        return frozenset()
    axes = frozenset.intersection(*(store.axes for store in stores))
    axes -= {axis for node in cone([loop]) for axis in bound_axes(node)}
    axes -= {axis for store in stores for span in spans(store) for axis in span.attrs["over"]}
    # Along an empty axis no thread runs, but a result that lacks the axis must still be computed.
    kept = axes.intersection(*(carried(loop)[n].axes for n in results))
    return frozenset(axis for axis in axes if axis in kept or extent_of(axis).low > 0)


def _ranges(loop: Node) -> list[Node]:
    return [node for node in (loop, *walk(loop.body)) if node.op == "range"]


def _written_tensors(loop: Node) -> list[list[Node]]:
    """For each tensor that a loop stores to, all of its accesses there."""
    tensors = dict.fromkeys(store.attrs["tensor"] for store in stores_in(loop))
    return [[node for node in walk(loop.body) if node.attrs.get("tensor") is tensor] for tensor in tensors]


def _keeps_apart(accesses: list[Node], axis: Axis) -> bool:
    """Whether all of a tensor's accesses have the bare axis for one and the same dimension."""
    return any(set(column) == {axis} for column in zip(*map(position, accesses), strict=True))


def _is_safe(loop: Node, ownership: Ownership) -> bool:
    """Whether the owners can run the whole loop with no word between them."""
    owners, inside = ownership.owners, list(walk(loop.body))
    kept = owners | ownership.held
    for inner in filter(stores_in, _ranges(loop)):
        if not (inner.axes <= kept and all(bound.axes <= owners for bound in loop_bounds(inner))):
            return False
    has_loaded_bounds = any(host_value(bound) is None for bound in loop_bounds(loop))
    for accesses in _written_tensors(loop):
        modes = {node.attrs.get("mode", "load") for node in accesses}
        if all(_keeps_apart(accesses, axis) for axis in owners):
            wide_loads = (node for node in accesses if node.op == "load" and not node.axes <= kept)
            if any(_outlives(load, inside, kept) for load in wide_loads):
                return False
        elif modes == {"set"}:
            one_round_each = accesses[0] in loop.body.nodes and loop.body.params[0] in indices(accesses[0])
            if len(accesses) > 1 or not (one_round_each or has_loaded_bounds):
                return False
        elif len(modes) > 1:
            return False
    return True


def _outlives(load: Node, inside: list[Node], kept: frozenset[Axis]) -> bool:
    """Whether a load with more points than an owner keeps is still needed once its tensor is next written."""
    waiting, overwritten = {load}, False
    for node in inside[inside.index(load) + 1 :]:
        writes = any(store.attrs["tensor"] is load.attrs["tensor"] for store in stores_in(node))
        if not waiting.isdisjoint(inputs(node)):
            in_place = node.op == "store" and node.attrs["mode"] == "set" and position(node) == position(load)
            if overwritten or (writes and not (in_place and HEAVY.isdisjoint(n.op for n in waiting))):
                return True
            if not node.axes <= kept:
                waiting.add(node)
        overwritten |= writes
    return False
