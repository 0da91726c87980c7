"""Decides where each loop runs: inside one dispatch, or as dispatches that the host repeats."""

from kgen.compiler.planning.dataflow import become, host_value, loop_bounds, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.ownership import (
    REGISTER_POINTS,
    Ownership,
    by_threads,
    by_workgroups,
    is_busy_enough,
    loops_in,
    most_points,
    owner_axes,
    shared_tensor,
)
from kgen.compiler.planning.spill_loops import detach_loops_in, load_results, results_in_use, spill_loop
from kgen.compiler.planning.stages import fits_bindings
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.errors import CompileError
from kgen.ir.index import INT_MAX, INT_MIN, Expr, variable
from kgen.ir.nodes import Block, Node, in_order
from kgen.ir.pacing import is_self_paced
from kgen.ir.tensor import Tensor, carried, initial_values, next_values, running_flag
from kgen.ir.types import i32

_STAYS = Topic("{} runs inside one dispatch", "each round of {} is dispatched by the host")
_MOST_IDLE_ROUNDS = 1024
"""A range with a `break` and more rounds than this stays in its dispatch if it can."""


def place_loops(state: PlanningState) -> None:
    """Turns into repeats the loops that cannot run inside one dispatch, or would be slower there.

    It needs every `tiles` loop that has stores to be flattened. Each loop that stays and has stores is left with
    `owners`, `held` and `homes`. Such a loop must run exactly once, so its results go through memory, in those homes.
    """
    _place_in(state, state.body)


def _place_in(state: PlanningState, block: Block) -> None:
    """Places the loops of one block that the host runs."""
    for loop in [node for node in block.nodes if node.op in ("range", "while")]:
        ownership, write = _ownership(state, block, loop), Writer()
        if ownership is None:
            homes = dict(enumerate(_to_repeat(state, loop, write)))
            place = block.nodes.index(loop)
            block.nodes[place : place + 1] = write.nodes
        elif stores_in(loop):
            loop.attrs["owners"], loop.attrs["held"] = ownership
            homes = loop.attrs["homes"] = {n: _home(state, carried(loop)[n]) for n in results_in_use(block, loop)}
        else:
            continue
        load_results(block, loop, homes)


def _home(state: PlanningState, param: Node) -> Tensor:
    """Makes the scratch tensor that holds one carried value."""
    return state.scratch_over(param.name, param.dtype, in_order(param.axes))


def _ownership(state: PlanningState, block: Block, loop: Node) -> Ownership | None:
    """How the loop runs inside a dispatch, or None if the host is to repeat it."""
    if loop.attrs.get("once"):
        return Ownership(owner_axes(loop))
    results = results_in_use(block, loop)
    alone = by_threads(loop, results)
    ownership = alone or by_workgroups(state, loop, results)
    has_homes = all(is_storable(param.axes) for param in carried(loop))
    # The host can repeat only a range whose bounds it knows, and whose carried values fit in tensors.
    if loop.op == "while" or not has_homes or any(host_value(bound) is None for bound in loop_bounds(loop)):
        # A workgroup that holds much cannot be sure of a schedule in which its threads leave a `while` together.
        has_while = any(inner.op == "while" for inner in loops_in(loop))
        if ownership and not (has_while and most_points(ownership.held) > REGISTER_POINTS):
            return ownership
        refusal = cannot_repeat(loop)  # Made now, since `spill_loop` rewrites the loop even where it fails.
        if any(map(is_self_paced, loops_in(loop))) and (spilled := spill_loop(state, block, loop)):
            return spilled
        raise refusal
    if ownership is None:
        return None
    # The host would dispatch every round, also once all elements have left.
    ends_early = running_flag(loop) is not None and state.rounds[loop] > _MOST_IDLE_ROUNDS
    is_busy = alone is not None and is_busy_enough(state, loop, alone.owners)
    # A loop that writes too many tensors can stay only if they fit one pool, which is left for the search to try.
    guess = (ends_early or is_busy) and fits_bindings(state, loop, len(results))
    if guess and is_busy and running_flag(loop):
        return ownership  # The estimate cannot see what a `break` saves, so the search is not asked.
    return ownership if state.decisions.decide(_STAYS, loop, guess) else None


def cannot_repeat(loop: Node) -> CompileError:
    """The error for a loop that can neither stay in a dispatch nor be repeated by the host."""
    tensor = shared_tensor(loop)
    if tensor is None:
        reason = "one round of this loop reads what other positions computed in another"
    else:
        reason = f"one element of this loop may use what another stores in {tensor.name.partition('#')[0]}"
    return CompileError(
        f"{reason}, so each round is a dispatch",
        loop.at,
        "Loop over range(most), with a bound made of shapes and scalar arguments, and leave it with break. "
        "Keep it out of kg.tiles.",
    )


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
        head.redefine(param, head.load(home, axes))
        tail.store(home, axes, last)
    body = Block(head.nodes + loop.body.nodes + tail.nodes)
    detach_loops_in(state, body)
    _place_in(state, body)
    attrs = {"counter": name, "start": start, "stop": stop, "step": step}
    write.nodes.append(repeat := Node("repeat", attrs=attrs, block=body, at=loop.at))
    state.rounds[repeat] = state.rounds[loop]
    return homes
