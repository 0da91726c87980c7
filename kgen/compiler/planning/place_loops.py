"""Decides where each loop runs: inside one dispatch, or as dispatches that the host repeats."""

from kgen.compiler.planning.dataflow import HEAVY, become, cone, host_value, inputs, position, stores_in
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.errors import CompileError
from kgen.ir.index import INT_MAX, INT_MIN, Expr, variable
from kgen.ir.nodes import Axis, Block, Node, in_order, walk
from kgen.ir.tensor import LOOPS, Tensor, bound_axes, carried, indices, initial_values, next_values, spans
from kgen.ir.types import i32

REGISTER_POINTS = 64
"""The most points of a carried value that one thread holds, when the loop reduces along them."""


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


def place_loops(state: PlanningState) -> None:
    """Turns into repeats the loops that cannot run inside one dispatch, or should not.

    A loop that stays and has stores gives its results through memory, since it must run exactly once.
    """
    _place_in(state, state.body)


def _place_in(state: PlanningState, block: Block) -> None:
    write = Writer()
    homes: dict[Node, dict[int, Tensor]] = {}
    wanted: dict[Node, set[int]] = {}
    for node in block.nodes:
        if node.op == "result":
            wanted.setdefault(node.args[0], set()).add(node.attrs["position"])
    for node in block.nodes:
        results = sorted(wanted.get(node, ()))
        if node.op in LOOPS and stores_in(node):
            node.attrs["owners"] = _find_owners(node, results)
        if node.op == "range" and _should_repeat(state, node, len(results)):
            homes[node] = dict(enumerate(_to_repeat(state, node, write)))
        elif node.op in LOOPS and stores_in(node):
            homes[node] = node.attrs["homes"] = {n: _home(state, carried(node)[n]) for n in results}
            write.nodes.append(node)
        else:
            if node.op == "result" and node.args[0] in homes:
                become(node, write.load(homes[node.args[0]][node.attrs["position"]], in_order(node.axes)))
                write.nodes.pop()
            write.nodes.append(node)
    block.nodes = write.nodes


def _home(state: PlanningState, param: Node) -> Tensor:
    return state.scratch_over(param.name, param.dtype, in_order(param.axes))


def _should_repeat(state: PlanningState, loop: Node, results: int) -> bool:
    nested = [loop, *(node for node in walk(loop.body) if node.op == "range")]
    can_stay = all(map(_fits_registers, nested)) and (not stores_in(loop) or _has_owners(loop))
    has_homes = all(is_storable(param.axes) for param in carried(loop))
    can_repeat = has_homes and all(host_value(bound) is not None for bound in loop.args[:2])
    if not can_stay and not can_repeat:
        raise CompileError(
            "one round of this loop reads what other positions computed in another, so each round is a dispatch",
            loop.at,
            "Take its bounds from shapes and scalar arguments alone, and keep it out of kg.tiles.",
        )
    return can_repeat and not (can_stay and _is_busy_enough(state, loop) and _fits_bindings(state, loop, results))


def _fits_bindings(state: PlanningState, loop: Node, results: int) -> bool:
    """Inputs can be pooled into one binding and the flag may need another, but each written tensor takes its own."""
    written = {store.attrs["tensor"] for store in stores_in(loop)}
    if not written or "addresses" in state.target.features:
        return True
    return len(written) + results + 2 <= state.target.limits.max_bindings


def _fits_registers(loop: Node) -> bool:
    points = 1
    for axis in coupled_axes(loop):
        points *= INT_MAX if axis.extent is None else axis.extent.high
    return points <= REGISTER_POINTS and not (coupled_axes(loop) and stores_in(loop))


def owner_axes(loop: Node) -> frozenset[Axis]:
    """The axes along which threads share out a loop that has stores. Each runs its own part, start to end.

    They are found once, as the loop is placed: what later passes leave of it might suggest others, which are unproved.
    """
    owners: frozenset[Axis] = loop.attrs["owners"]
    return owners


def _find_owners(loop: Node, results: list[int]) -> frozenset[Axis]:
    stores = stores_in(loop)
    axes = frozenset.intersection(*(store.axes for store in stores))
    axes -= {axis for node in cone([loop]) for axis in bound_axes(node)}
    axes -= {axis for store in stores for span in spans(store) for axis in span.attrs["over"]}
    # Along an empty axis no thread runs, but a result that lacks the axis must still be computed.
    kept = axes.intersection(*(carried(loop)[n].axes for n in results))
    return frozenset(axis for axis in axes if axis in kept or extent_of(axis).low > 0)


def _has_owners(loop: Node) -> bool:
    """Whether threads can run the whole loop with no word between them."""
    owners, inside = owner_axes(loop), list(walk(loop.body))
    if any(not node.axes <= owners for node in (loop, *inside) if node.op == "range" and stores_in(node)):
        return False
    has_loaded_bounds = any(host_value(bound) is None for bound in loop.args[:2])
    for tensor in dict.fromkeys(store.attrs["tensor"] for store in stores_in(loop)):
        accesses = [node for node in inside if node.attrs.get("tensor") is tensor]
        modes = {node.attrs.get("mode", "load") for node in accesses}
        columns = list(zip(*map(position, accesses), strict=True))
        if all(any(set(column) == {axis} for column in columns) for axis in owners):
            if any(
                node.op == "load" and not node.axes <= owners and _outlives(node, inside, owners) for node in accesses
            ):
                return False
        elif modes == {"set"}:
            one_round_each = accesses[0] in loop.body.nodes and loop.body.params[0] in indices(accesses[0])
            if len(accesses) > 1 or not (one_round_each or has_loaded_bounds):
                return False
        elif len(modes) > 1:
            return False
    return True


def _outlives(load: Node, inside: list[Node], owners: frozenset[Axis]) -> bool:
    """Whether a load with more points than a thread keeps is still needed once its tensor is next written."""
    waiting, overwritten = {load}, False
    for node in inside[inside.index(load) + 1 :]:
        writes = any(store.attrs["tensor"] is load.attrs["tensor"] for store in stores_in(node))
        if not waiting.isdisjoint(inputs(node)):
            in_place = node.op == "store" and node.attrs["mode"] == "set" and position(node) == position(load)
            if overwritten or (writes and not (in_place and HEAVY.isdisjoint(n.op for n in waiting))):
                return True
            if not node.axes <= owners:
                waiting.add(node)
        overwritten |= writes
    return False


def _is_busy_enough(state: PlanningState, loop: Node) -> bool:
    """Whether the loop keeps the device busy from inside one dispatch, or has too little work to matter."""
    inside = list(walk(loop.body))
    if not stores_in(loop):
        longest = max((state.points(bound_axes(node)) for node in inside), default=1)
        return longest < 16 * state.sizes.long_round or state.points(loop.axes) >= state.units
    owners = owner_axes(loop)
    each = max(state.points(node.axes - owners) for node in inside)
    return each < state.sizes.long_round // 32 or (
        state.points(owners) >= state.sizes.loop_threads and each < state.sizes.long_round
    )


def _to_repeat(state: PlanningState, loop: Node, write: Writer) -> list[Tensor]:
    start, stop = (host_value(bound) or Expr() for bound in loop.args[:2])
    step, name = loop.attrs["step"], f"<round {len(state.typical_values)}>"
    low, high = (start.low, stop.high - 1) if step > 0 else (stop.low + 1, start.high)
    counter = variable(name, max(low, INT_MIN), min(max(low, high), INT_MAX))
    state.typical_values[name] = (state.typical(start) + state.typical(stop)) // 2
    homes = [_home(state, param) for param in carried(loop)]
    head, tail = Writer(), Writer()
    become(loop.body.params[0], Node("size", i32, attrs={"expr": counter}))
    head.nodes.append(loop.body.params[0])
    for param, home, first, last in zip(carried(loop), homes, initial_values(loop), next_values(loop), strict=True):
        axes = in_order(param.axes)
        write.store(home, axes, first)
        become(param, head.load(home, axes))
        head.nodes[-1] = param
        tail.store(home, axes, last)
    body = Block(head.nodes + loop.body.nodes + tail.nodes)
    _place_in(state, body)
    attrs = {"counter": name, "start": start, "stop": stop, "step": step}
    write.nodes.append(Node("repeat", attrs=attrs, block=body, at=loop.at))
    return homes
