"""Unrolls a loop in which each thread walks along a row, so that several rounds load and store one vector.

In `for t in range(n): state = f(state, x[row, t])`, neighbouring threads are a whole row apart in memory. Taken one
round at a time, each would use 4 bytes of every sector that it loads.

Stores suffer more than loads, since no cache near the threads joins them. So a loop that stores along its rows takes
enough rounds to fill a cache line, and lowering has neighbouring threads trade their items (`lowering/exchanges.py`).
"""

import itertools

from kgen.compiler.planning.copying import offset_of
from kgen.compiler.planning.dataflow import HEAVY, cone, duplicate, fits_i32, host_value, loop_bounds, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, ceil_div
from kgen.ir.nodes import Block, Node
from kgen.ir.tensor import carried, indices, initial_values, next_values, running_flag, spans, stored
from kgen.ir.types import boolean, i32

_UNROLLED = Topic("{} takes several rounds at a time", "{} takes one round at a time")
_MOST_NODES = 512
"""The most nodes in an unrolled body."""
_FACTORS = (8, 4)
"""The numbers of rounds to try taking at a time. Eight f32 fill a sector of memory, and four a vector.

Sixteen made three loops of five slower on an H200.
"""
_TRADED_FACTORS = (32, 16)
"""The same for a loop whose stores are traded.

In a CUDA copy of such a loop on an H200, 32 rounds took 0.63 of the time of 8 with no trade, and 16 took 0.72.
"""
_MOST_TRADED_NODES = 1024
"""The most nodes in the unrolled body of such a loop, which bounds the time to compile."""
_GROUP = 4
"""The rounds must be a multiple of this many, so that a vector is either all there or all past the end."""


def unroll_loops(state: PlanningState) -> None:
    """Unrolls each top-level loop in which a thread walks along a row.

    It must run after `place_loops`, since unrolling hides the counter from the proofs of ownership.
    """
    if not state.is_large:
        return
    write = Writer()
    for node in state.body.nodes:
        factor = _factor(state, node) if node.op == "range" else None
        if factor and state.decisions.decide(_UNROLLED, node, guess=True):
            if longer := _traded_factor(state, node):
                for store in _row_stores(state, node):
                    store.attrs["traded"] = True
            _unroll(state, node, longer or factor, write)
        write.nodes.append(node)
    state.body.nodes = write.nodes


def _rounds(loop: Node) -> Expr | None:
    """The number of rounds of a range, if its step is 1 or -1 and the host knows its bounds. Otherwise None."""
    start, stop = map(host_value, loop_bounds(loop))
    if start is None or stop is None or abs(loop.attrs["step"]) != 1:
        return None
    rounds: Expr = (stop - start) * loop.attrs["step"]
    return rounds if fits_i32(rounds + max(_TRADED_FACTORS)) else None


def _factor(state: PlanningState, loop: Node) -> int | None:
    """How many rounds to take at a time.

    None unless the loop can be unrolled, and an access moves along memory with it.
    """
    nodes, rounds = loop.body.nodes, _rounds(loop)
    if rounds is None or any(node.block or "fetches" in node.attrs for node in nodes):
        return None
    # A copy of a round takes the last one's values for its parameters, so they must have the same axes.
    if any(p.axes != v.axes for p, v in zip(carried(loop), next_values(loop), strict=True)):
        return None
    written = {store.attrs["tensor"] for store in stores_in(loop) if "tensor" in store.attrs}
    if any(node.op == "load" and node.attrs["tensor"] in written for node in nodes):
        return None
    if not any(_walks(state, node, loop) for node in nodes) or not rounds.divisible_by(_GROUP):
        return None
    return _first_filled(state, loop, _FACTORS, most=_MOST_NODES // len(nodes))


def _traded_factor(state: PlanningState, loop: Node) -> int | None:
    """How many rounds to take at a time if the threads are to trade their stores, or None if they are not."""
    rounds, walking = _rounds(loop), sum(_walks(state, node, loop) for node in loop.body.nodes)
    if "subgroups" not in state.target.features or not _row_stores(state, loop) or running_flag(loop):
        return None
    # The loads of all the rounds are held at once, and must leave half of the registers for other things.
    most = min(_MOST_TRADED_NODES // len(loop.body.nodes), state.machine.thread_registers // 2 // walking)
    whole = rounds.literal if rounds is not None else None
    if whole is not None and max(_FACTORS) < whole <= min(most, max(_TRADED_FACTORS)):
        return whole
    return _first_filled(state, loop, _TRADED_FACTORS, most)


def _first_filled(state: PlanningState, loop: Node, factors: tuple[int, ...], most: int) -> int | None:
    """The first of `factors` that is at most `most`, and that the loop's rounds fill."""
    return next((factor for factor in factors if factor <= most and _is_filled(state, loop, factor)), None)


def _walks(state: PlanningState, node: Node, loop: Node) -> bool:
    """Whether a node is an access that moves along memory with a loop's counter, in a row of each thread's own."""
    if not ((tensor := node.attrs.get("tensor")) and node.axes and tensor.shape):
        return False
    return offset_of(indices(node)[-1])[0] is loop.body.params[0] and state.placement[tensor].strides[-1] == 1


def _row_stores(state: PlanningState, loop: Node) -> list[Node]:
    """The stores of a loop that walk along rows, and can wait for the end of several rounds."""
    return [node for node in loop.body.nodes if _is_apart(node, loop) and _walks(state, node, loop)]


def _is_filled(state: PlanningState, loop: Node, factor: int) -> bool:
    """Whether few or none of the rounds would lie past the end, if a loop took `factor` at a time.

    Such rounds are computed and thrown away, so they must not be able to fail.
    """
    rounds = _rounds(loop)
    if rounds is not None and rounds.divisible_by(factor):
        return True
    can_overhang = not any("fault" in node.attrs or node.attrs.get("mode") == "report" for node in loop.body.nodes)
    return can_overhang and state.rounds[loop] >= _GROUP * factor


def _is_apart(store: Node, loop: Node) -> bool:
    """Whether nothing else in a loop touches what a store sets, so that it can wait for the end of several rounds."""
    if store.op != "store" or store.attrs["mode"] != "set" or loop.body.params[0] not in indices(store):
        return False
    accesses = [node for node in loop.body.nodes if node.attrs.get("tensor") is store.attrs["tensor"]]
    return accesses == [store] and not spans(store)


def _unroll(state: PlanningState, loop: Node, factor: int, before: Writer) -> None:
    """Rewrites a loop in place to take `factor` rounds at a time. Its new bounds are written to `before`.

    The stores that can wait are moved to the end of the body, side by side, so that lowering can merge them into a
    vector.
    """
    counter, step, rounds, write = loop.body.params[0], loop.attrs["step"], _rounds(loop), Writer()
    assert rounds is not None
    turn, values = Node("param", i32, name=counter.name), carried(loop)
    waiting: dict[Node, list[Node]] = {node: [] for node in loop.body.nodes if _is_apart(node, loop)}
    for earlier in range(0, factor, _GROUP):
        done, exists = write.index_op("add", write.index_op("mul", turn, factor), earlier), None
        if earlier and not rounds.divisible_by(factor):
            # A group past the end repeats the last one's positions, and has no effect.
            exists = write.add("lt", boolean, done, write.size(rounds))
            done = _at_most_last_group(done, rounds, write)
        first, kept = write.index_op("add", loop.args[0], write.index_op("mul", done, step)), values
        for number in range(_GROUP):
            copies = dict(zip(carried(loop), values, strict=True))
            copies[counter] = write.index_op("add", first, number * step)
            for node in loop.body.nodes:
                copy = copies[node] = duplicate(node)
                copy.args = tuple(copies.get(arg, arg) for arg in node.args)
                if exists and copy.op == "store":
                    _restrict(copy, exists, write)
                waiting.get(node, write.nodes).append(copy)
            values = tuple(copies.get(value, value) for value in next_values(loop))
        if exists:
            values = tuple(
                write.add("where", new.dtype, exists, new, old) for new, old in zip(values, kept, strict=True)
            )
    for store in itertools.chain(*waiting.values()):
        store.attrs["apart"] = True
        write.nodes.append(store)
    loop.block = Block(_loads_first(write.nodes, carried(loop)), (turn, *carried(loop)), values)
    loop.args = (before.size(0), before.size(ceil_div(rounds, factor)), *initial_values(loop))
    loop.attrs["step"] = 1
    state.rounds[loop] /= factor


def _at_most_last_group(done: Node, rounds: Expr, write: Writer) -> Node:
    """Writes `min(done, rounds - _GROUP)`, in a form that shows it to be a whole number of groups."""
    groups = write.index_op("floordiv", done, _GROUP)
    return write.index_op("mul", write.index_op("minimum", groups, write.size(rounds // _GROUP - 1)), _GROUP)


def _restrict(store: Node, condition: Node, write: Writer) -> None:
    """Makes a store run only where a condition holds too."""
    place, where = len(indices(store)) + 1, stored(store)[1]
    both = condition if where.attrs.get("value") is True else write.add("and", boolean, where, condition)
    store.args = (*store.args[:place], both, *store.args[place + 1 :])


def _loads_first(nodes: list[Node], params: tuple[Node, ...]) -> list[Node]:
    """Moves ahead the loads that need no carried value, so that those of all the rounds are in flight together."""
    late = set(params)
    for node in nodes:
        if node.op in HEAVY or not late.isdisjoint(node.args):
            late.add(node)
    early = set(cone(node for node in nodes if node.op == "load" and node not in late and "fault" not in node.attrs))
    return sorted(nodes, key=lambda node: node not in early)
