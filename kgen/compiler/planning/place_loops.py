"""Decides where each loop runs: inside one dispatch, or as dispatches that the host repeats."""

from kgen.compiler.planning.dataflow import become, host_value, loop_bounds, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.ownership import Ownership, by_threads, by_workgroups, common_axes
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.errors import CompileError
from kgen.ir.index import INT_MAX, INT_MIN, Expr, variable
from kgen.ir.nodes import Axis, Block, Node, in_order, walk
from kgen.ir.tensor import LOOPS, Tensor, bound_axes, carried, initial_values, next_values
from kgen.ir.types import i32

_STAYS = Topic("{} runs inside one dispatch", "each round of {} is dispatched by the host")


def place_loops(state: PlanningState) -> None:
    """Turns into repeats the loops that cannot run inside one dispatch, or should not.

    It needs every `tiles` loop that has stores to be flattened.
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
        ownership = _ownership(state, node, results) if node.op in LOOPS else None
        if node.op == "range" and ownership is None:
            homes[node] = dict(enumerate(_to_repeat(state, node, write)))
        elif ownership and stores_in(node):
            node.attrs["owners"], node.attrs["held"] = ownership
            homes[node] = node.attrs["homes"] = {n: _home(state, carried(node)[n]) for n in results}
            write.nodes.append(node)
        else:
            if node.op == "result" and node.args[0] in homes:
                become(node, write.load(homes[node.args[0]][node.attrs["position"]], in_order(node.axes)))
                write.nodes.pop()
            write.nodes.append(node)
    block.nodes = write.nodes


def _home(state: PlanningState, param: Node) -> Tensor:
    """A tensor for one carried value."""
    return state.scratch_over(param.name, param.dtype, in_order(param.axes))


def _ownership(state: PlanningState, loop: Node, results: list[int]) -> Ownership | None:
    """How the loop runs inside a dispatch, or None if the host is to repeat it."""
    if loop.op != "range":
        return Ownership(common_axes(loop, results))
    alone = by_threads(loop, results)
    ownership = alone or by_workgroups(state, loop, results)
    has_homes = all(is_storable(param.axes) for param in carried(loop))
    if not has_homes or any(host_value(bound) is None for bound in loop_bounds(loop)):
        if ownership is None:
            raise cannot_repeat(loop)
        return ownership
    if ownership is None or not _fits_bindings(state, loop, len(results)):
        return None
    guess = alone is not None and _is_busy_enough(state, loop, alone.owners)
    return ownership if state.decisions.decide(_STAYS, loop, guess) else None


def cannot_repeat(loop: Node) -> CompileError:
    """The error for a loop that can neither stay in a dispatch nor be repeated by the host."""
    return CompileError(
        "one round of this loop reads what other positions computed in another, so each round is a dispatch",
        loop.at,
        "Take its bounds from shapes and scalar arguments alone, and keep it out of kg.tiles.",
    )


def _fits_bindings(state: PlanningState, loop: Node, results: int) -> bool:
    """Inputs can be pooled into one binding and the flag may need another, but each written tensor takes its own."""
    written = {store.attrs["tensor"] for store in stores_in(loop)}
    if not written or "addresses" in state.target.features:
        return True
    return len(written) + results + 2 <= state.target.limits.max_bindings


def _is_busy_enough(state: PlanningState, loop: Node, owners: frozenset[Axis]) -> bool:
    """Whether the loop keeps the device busy from inside one dispatch, or has too little work to matter."""
    inside, long_round = list(walk(loop.body)), state.sizes.long_round
    width = state.machine.subgroup_width
    if not stores_in(loop):
        longest = max((state.points(bound_axes(node)) for node in inside), default=1)
        return longest < long_round * width // 2 or state.points(loop.axes) >= state.units
    each = max(state.points(node.axes - owners) for node in inside)
    return each < long_round // width or (state.points(owners) >= state.sizes.loop_threads and each < long_round)


def _to_repeat(state: PlanningState, loop: Node, write: Writer) -> list[Tensor]:
    """Writes a repeat in the loop's place, and gives the tensors that carry its values from round to round."""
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
    write.nodes.append(repeat := Node("repeat", attrs=attrs, block=body, at=loop.at))
    state.rounds[repeat] = state.rounds[loop]
    return homes
