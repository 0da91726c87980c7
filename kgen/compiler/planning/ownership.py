"""Proves that a loop can run inside one dispatch, where no workgroup waits for another.

Each point of a loop's **owners** runs all of its rounds, and touches nothing that another point writes. Along the
**held** axes, one round needs what other positions computed in the last, so an owner keeps them whole: in the registers
of one thread, or across a workgroup that meets at barriers.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY, cone, host_value, inputs, loop_bounds, position, stores_in
from kgen.compiler.planning.disjoint import are_disjoint, keeps_apart
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.pacing import own_entries, pace_axes, takes_turns
from kgen.ir.tensor import Tensor, bound_axes, carried, indices, spans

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
    for inner in loops_in(loop):
        coupled = coupled_axes(inner)
        if most_points(coupled) > REGISTER_POINTS or (coupled and stores_in(inner)):
            return None
    ownership = Ownership(common_axes(loop, results))
    return ownership if not stores_in(loop) or is_safe(loop, ownership) else None


def by_workgroups(state: PlanningState, loop: Node, results: list[int]) -> Ownership | None:
    """How whole workgroups can run the loop, if they can."""
    owners = common_axes(loop, results)
    held = frozenset[Axis]().union(*map(coupled_axes, loops_in(loop)))
    for accesses in _written_tensors(loop):
        if any(node.op == "load" for node in accesses):
            owners = frozenset(axis for axis in owners if keeps_apart(accesses, axis))
            held = held.union(*(node.axes for node in accesses if node.op == "store"))
    held = held.union(*(inner.axes for inner in loops_in(loop) if stores_in(inner))) - owners
    threads = min(state.target.limits.max_threads, state.machine.workgroup_threads)
    if most_points(held) > threads * _SHARED_POINTS:
        return None
    ownership = Ownership(owners, held)
    return ownership if not stores_in(loop) or is_safe(loop, ownership) else None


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


def safe_owners(loop: Node, results: list[int]) -> frozenset[Axis]:
    """Those of the common axes along which positions do not depend on each other through memory."""
    owners = common_axes(loop, results)
    return owners.intersection(*(_unshared(loop, accesses, owners) for accesses in _written_tensors(loop)))


def shared_tensor(loop: Node) -> Tensor | None:
    """A tensor through which elements that go at their own pace depend on each other, if there is one."""
    pace = frozenset[Axis]().union(*(control_axes(inner) for inner in loops_in(loop) if stores_in(inner)))
    found = (accesses for accesses in _written_tensors(loop) if _unshared(loop, accesses, pace) != pace)
    return next((accesses[0].attrs["tensor"] for accesses in found), None)


def loops_in(loop: Node) -> list[Node]:
    """A loop and those inside it, but for `tiles` loops."""
    return [node for node in (loop, *walk(loop.body)) if node.op in ("range", "while")]


def control_axes(loop: Node) -> frozenset[Axis]:
    """The axes of a loop's bounds, or of its condition. Each point along them must run the loop for itself."""
    controls = loop.body.results[:1] if loop.op == "while" else loop_bounds(loop)
    return frozenset[Axis]().union(*(node.axes for node in controls))


def is_safe(loop: Node, ownership: Ownership) -> bool:
    """Whether the owners can run the whole loop with no word between them."""
    owners, kept = ownership.owners, ownership.owners | ownership.held
    if not all(inner.axes <= kept and control_axes(inner) <= owners for inner in loops_in(loop) if stores_in(inner)):
        return False
    is_apart = all(_unshared(loop, accesses, owners) == owners for accesses in _written_tensors(loop))
    return is_apart and not outliving_loads(loop, kept)


def outliving_loads(loop: Node, kept: frozenset[Axis]) -> list[Node]:
    """The loads with more points than an owner keeps that are still needed once their tensor is next written.

    An inner loop with no stores runs where its results are needed, so each of those counts as a load.
    """
    inside, written = list(walk(loop.body)), {store.attrs["tensor"] for store in stores_in(loop)}
    wide = (node for node in inside if not node.axes <= kept)
    return [node for node in wide if any(_outlives(node, each, inside, kept) for each in _read_by(node) & written)]


def _read_by(node: Node) -> set[Tensor]:
    """The tensor of a load, or those that are loaded inside the loop of a result, unless that has stores."""
    if node.op == "result" and node.args[0].block and not stores_in(node.args[0]):
        return {inner.attrs["tensor"] for inner in walk(node.args[0].body) if inner.op == "load"}
    return {node.attrs["tensor"]} if node.op == "load" else set()


def fits_bindings(state: PlanningState, loop: Node, results: int) -> bool:
    """Inputs can be pooled into one binding and the flag may need another, but each written tensor takes its own."""
    written = {store.attrs["tensor"] for store in stores_in(loop)}
    if not written or "addresses" in state.target.features:
        return True
    return len(written) + results + 2 <= state.target.limits.max_bindings


def is_busy_enough(state: PlanningState, loop: Node, owners: frozenset[Axis]) -> bool:
    """Whether the loop keeps the device busy from inside one dispatch, or has too little work to matter."""
    inside, long_round = list(walk(loop.body)), state.sizes.long_round
    width = state.machine.subgroup_width
    if not stores_in(loop):
        longest = max((state.points(bound_axes(node)) for node in inside), default=1)
        return longest < long_round * width // 2 or state.points(loop.axes) >= state.units
    each = max(state.points(node.axes - owners) for node in inside)
    return each < long_round // width or (state.points(owners) >= state.sizes.loop_threads and each < long_round)


def _written_tensors(loop: Node) -> list[list[Node]]:
    """For each tensor that a loop stores to, all of its accesses there."""
    accesses: dict[Tensor | None, list[Node]] = {store.attrs["tensor"]: [] for store in stores_in(loop)}
    for node in walk(loop.body):
        accesses.get(node.attrs.get("tensor"), []).append(node)
    return list(accesses.values())


def _unshared(loop: Node, accesses: list[Node], axes: frozenset[Axis]) -> frozenset[Axis]:
    """Those of `axes` whose points may run a loop's accesses of one tensor in any order."""
    for inner in loop.body.nodes if loop.attrs.get("once") else ():
        if inner.block and set(accesses) <= set(walk(inner.block)):
            return _unshared(inner, accesses, axes)
    apart = frozenset(axis for axis in axes if keeps_apart(accesses, axis))
    if apart == axes or _is_order_free(loop, accesses):
        return axes
    if not pace_axes(loop):
        return apart
    if any(map(takes_turns, accesses)):
        return axes
    return apart | (axes & own_entries(loop).get(accesses[0].attrs["tensor"], frozenset()))


def _is_order_free(loop: Node, accesses: list[Node]) -> bool:
    """Whether a tensor is only stored to, with a result that the language allows in whichever order points go."""
    modes, is_once = {node.attrs.get("mode", "load") for node in accesses}, loop.attrs.get("once", False)
    if modes != {"set"}:
        return len(modes) == 1 and not (is_once and len(accesses) > 1 and any(map(takes_turns, accesses)))
    if not all(are_disjoint(*pair) for pair in itertools.combinations(accesses, 2)):
        return False
    if loop.op == "while":
        return bool(pace_axes(loop))
    is_direct = all(node in loop.body.nodes and (is_once or loop.body.params[0] in indices(node)) for node in accesses)
    return is_direct or bool(pace_axes(loop)) or any(host_value(bound) is None for bound in loop_bounds(loop))


def _outlives(load: Node, tensor: Tensor, inside: list[Node], kept: frozenset[Axis]) -> bool:
    """Whether a load with more points than an owner keeps is still needed once its tensor is next written."""
    waiting, overwritten = {load}, False
    for node in inside[inside.index(load) + 1 :]:
        writes = any(store.attrs["tensor"] is tensor for store in stores_in(node))
        if not waiting.isdisjoint(inputs(node)):
            is_set = node.op == "store" and node.attrs["mode"] == "set"
            in_place = is_set and load.op == "load" and position(node) == position(load)
            if overwritten or (writes and not (in_place and HEAVY.isdisjoint(n.op for n in waiting))):
                return True
            if not node.axes <= kept:
                waiting.add(node)
        overwritten |= writes
    return False
