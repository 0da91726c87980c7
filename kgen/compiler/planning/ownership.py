"""Proves that a loop can run inside one dispatch, where no workgroup can wait for another.

    for _ in range(steps):
        u[item, x] = u.get(item, x - 1, fill=0) + u.get(item, x + 1, fill=0)

No `item` here reads what another writes, so each can run all the rounds by itself. Such axes are the loop's **owners**,
and they become the grid. Along `x`, a round needs what other positions computed in the round before. Such axes are
**held**: an owner keeps them whole, either in the registers of one thread or across a workgroup that meets at barriers.
If the held axes are too long for a workgroup, the host must dispatch each round.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY, cone, host_value, inputs, loop_bounds, position, stores_in
from kgen.compiler.planning.disjoint import are_disjoint, keeps_apart
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Axis, Node, all_axes, walk
from kgen.ir.pacing import own_entries, pace_axes, takes_turns
from kgen.ir.tensor import Tensor, bound_axes, carried, indices, spans

REGISTER_POINTS = 64
"""The most held points that one thread keeps, if it runs the loop alone."""
_SHARED_POINTS = 16
"""The most held points that each thread keeps, if a whole workgroup shares them."""


class Ownership(NamedTuple):
    """A way to run a loop inside one dispatch: its owner axes, and the axes that a workgroup holds."""

    owners: frozenset[Axis]
    held: frozenset[Axis] = frozenset()


def coupled_axes(loop: Node) -> frozenset[Axis]:
    """The axes along which a loop reduces or scans its own carried values, as `v = v / sum(v)` does.

    Positions along such an axis depend on each other from round to round, so it must be held.
    """
    reaching = {param: param.axes for param in carried(loop)}
    coupled: set[Axis] = set()
    for node in walk(loop.body):
        axes = frozenset[Axis]().union(*(reaching.get(n, ()) for n in (node, *inputs(node))))
        reaching[node] = axes
        reaching.update(dict.fromkeys(node.block.params if node.block else (), axes))
        coupled |= axes & set(bound_axes(node))
    return frozenset(coupled)


def held_axes(loop: Node) -> frozenset[Axis]:
    """The axes that stay whole through all rounds of a loop that `place_loops` has placed."""
    return coupled_axes(loop).union(loop.attrs.get("held", ()))


def owner_axes(loop: Node) -> frozenset[Axis]:
    """The owners of a placed loop that has stores.

    They are proved once, as the loop is placed. What later passes leave of the loop might suggest others, which are
    unproved.
    """
    owners: frozenset[Axis] = loop.attrs["owners"]
    return owners


def most_points(axes: Iterable[Axis]) -> int:
    """An upper bound on the number of points that some axes span, in any call that the plan admits.

    An empty axis counts as one point. It still gets a tile, and must not hide the length of the others.
    """
    return math.prod(INT_MAX if axis.extent is None else max(axis.extent.high, 1) for axis in axes)


def by_threads(loop: Node, results: list[int]) -> Ownership | None:
    """The ownership under which one thread runs the loop for each owner, or None if there is none.

    `results` are the positions of the carried values that are used after the loop.
    """
    for inner in loops_in(loop):
        coupled = coupled_axes(inner)
        if most_points(coupled) > REGISTER_POINTS or (coupled and stores_in(inner)):
            return None
    ownership = Ownership(common_axes(loop, results))
    return ownership if not stores_in(loop) or is_safe(loop, ownership) else None


def by_workgroups(state: PlanningState, loop: Node, results: list[int]) -> Ownership | None:
    """The ownership under which a whole workgroup runs the loop for each owner, or None if there is none."""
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
    """The candidates for a loop's owners: the axes that all of its stores have, and that nothing reduces or scans."""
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
    """Those of the candidates for owners along which positions do not depend on each other through memory."""
    owners = common_axes(loop, results)
    return owners.intersection(*(_unshared(loop, accesses, owners) for accesses in _written_tensors(loop)))


def shared_tensor(loop: Node) -> Tensor | None:
    """A tensor through which the elements of a self-paced loop depend on each other, if any. An error names it."""
    pace = frozenset[Axis]().union(*(control_axes(inner) for inner in loops_in(loop) if stores_in(inner)))
    found = (accesses for accesses in _written_tensors(loop) if _unshared(loop, accesses, pace) != pace)
    return next((accesses[0].attrs["tensor"] for accesses in found), None)


def loops_in(loop: Node) -> list[Node]:
    """A loop and all the loops inside it, leaving out `tiles` loops."""
    return [node for node in (loop, *walk(loop.body)) if node.op in ("range", "while")]


def control_axes(loop: Node) -> frozenset[Axis]:
    """The axes of a loop's bounds, or of its condition. Each point along them must run the loop for itself."""
    controls = loop.body.results[:1] if loop.op == "while" else loop_bounds(loop)
    return all_axes(controls)


def is_safe(loop: Node, ownership: Ownership) -> bool:
    """Whether the owners can each run the whole loop, with no waiting for one another."""
    owners, kept = ownership.owners, ownership.owners | ownership.held
    if not all(inner.axes <= kept and control_axes(inner) <= owners for inner in loops_in(loop) if stores_in(inner)):
        return False
    is_apart = all(_unshared(loop, accesses, owners) == owners for accesses in _written_tensors(loop))
    return is_apart and not outliving_loads(loop, kept)


def outliving_loads(loop: Node, kept: frozenset[Axis]) -> list[Node]:
    """The loads in a loop whose values are still needed after their tensor is next written, but cannot be kept.

    An owner can keep only a value whose axes are among `kept`. Any other is loaded where it is used, which is then too
    late. An inner loop with no stores also runs where its results are used, so each of those results counts as a load.
    """
    inside, written = list(walk(loop.body)), {store.attrs["tensor"] for store in stores_in(loop)}
    wide = (node for node in inside if not node.axes <= kept)
    return [node for node in wide if any(_outlives(node, each, inside, kept) for each in _read_by(node) & written)]


def _read_by(node: Node) -> set[Tensor]:
    """The tensors that evaluating a node reads: that of a load, or those of a result's loop if it has no stores."""
    if node.op == "result" and node.args[0].block and not stores_in(node.args[0]):
        return {inner.attrs["tensor"] for inner in walk(node.args[0].body) if inner.op == "load"}
    return {node.attrs["tensor"]} if node.op == "load" else set()


def is_busy_enough(state: PlanningState, loop: Node, owners: frozenset[Axis]) -> bool:
    """Whether a loop has enough owners to keep the device busy, or so little work in each that it does not matter."""
    inside, long_round = list(walk(loop.body)), state.sizes.long_round
    width = state.machine.subgroup_width
    if not stores_in(loop):
        longest = max((state.points(bound_axes(node)) for node in inside), default=1)
        return longest < long_round * width // 2 or state.points(loop.axes) >= state.units
    each = max(state.points(node.axes - owners) for node in inside)
    return each < long_round // width or (state.points(owners) >= state.sizes.loop_threads and each < long_round)


def _written_tensors(loop: Node) -> list[list[Node]]:
    """For each tensor that a loop stores to, all of its loads and stores in that loop."""
    accesses: dict[Tensor | None, list[Node]] = {store.attrs["tensor"]: [] for store in stores_in(loop)}
    for node in walk(loop.body):
        accesses.get(node.attrs.get("tensor"), []).append(node)
    return list(accesses.values())


def _unshared(loop: Node, accesses: list[Node], axes: frozenset[Axis]) -> frozenset[Axis]:
    """Those of `axes` whose points may run a loop's `accesses`, which are all of one tensor, in any order."""
    if loop.attrs.get("once"):
        # An enclosure adds no rounds, so a tensor that only one loop in it touches is judged by that loop.
        for inner in loop.body.nodes:
            if inner.block and set(accesses) <= set(walk(inner.block)):
                return _unshared(inner, accesses, axes)
    apart = frozenset(axis for axis in axes if keeps_apart(accesses, axis))
    if apart == axes or _is_order_free(loop, accesses):
        return axes
    if not pace_axes(loop):
        return apart
    # In a self-paced loop the language exempts two more kinds of tensor, as `ir/pacing.py` says.
    if any(map(takes_turns, accesses)):
        return axes
    return apart | (axes & own_entries(loop).get(accesses[0].attrs["tensor"], frozenset()))


def _is_order_free(loop: Node, accesses: list[Node]) -> bool:
    """Whether a loop only stores to a tensor, in a way whose result the language allows in any order of the points."""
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
    """Whether a load's value is still needed, by the nodes `inside` a loop, after its tensor is next written.

    `waiting` gathers the values that depend on the load and cannot be kept either.
    """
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
