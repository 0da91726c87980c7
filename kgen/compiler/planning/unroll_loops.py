"""Unrolls a loop in which each thread walks along a row, so that several rounds load and store one vector.

In `for t in range(n): state = f(state, x[row, t])`, neighbouring threads are a whole row apart in memory. Taken one
round at a time, each would use 4 bytes of every sector that it loads.
"""

import itertools

from kgen.compiler.planning.copying import offset_of
from kgen.compiler.planning.dataflow import duplicate, fits_i32, host_value, loop_bounds, stores_in
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Block, Node
from kgen.ir.tensor import carried, indices, initial_values, next_values, spans
from kgen.ir.types import i32

_UNROLLED = Topic("{} takes several rounds at a time", "{} takes one round at a time")
_MOST_NODES = 512
"""The most nodes in an unrolled body."""
_FACTORS = (8, 4)
"""The numbers of rounds to try taking at a time. Eight f32 fill a sector of memory, and four a vector."""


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
            _unroll(state, node, factor, write)
        write.nodes.append(node)
    state.body.nodes = write.nodes


def _rounds(loop: Node) -> Expr | None:
    """The number of rounds of a range, if its step is 1 or -1 and the host knows its bounds. Otherwise None."""
    start, stop = map(host_value, loop_bounds(loop))
    if start is None or stop is None or abs(loop.attrs["step"]) != 1:
        return None
    rounds: Expr = (stop - start) * loop.attrs["step"]
    return rounds if fits_i32(rounds) else None


def _factor(state: PlanningState, loop: Node) -> int | None:
    """How many rounds to take at a time.

    None unless the loop can be unrolled, and an access moves along memory with it.
    """
    nodes, rounds = loop.body.nodes, _rounds(loop)
    if rounds is None or any(node.block or "fetches" in node.attrs for node in nodes):
        return None
    # A copy of a round takes the last one's values for its parameters, so they must have the same axes.
    if any("running" in p.attrs or p.axes != v.axes for p, v in zip(carried(loop), next_values(loop), strict=True)):
        return None
    written = {store.attrs["tensor"] for store in stores_in(loop) if "tensor" in store.attrs}
    if any(node.op == "load" and node.attrs["tensor"] in written for node in nodes):
        return None
    walks = (
        offset_of(indices(node)[-1])[0] is loop.body.params[0] and state.placement[tensor].strides[-1] == 1
        for node in nodes
        if (tensor := node.attrs.get("tensor")) and node.axes and tensor.shape
    )
    fitting = (factor for factor in _FACTORS if rounds.divisible_by(factor) and factor * len(nodes) <= _MOST_NODES)
    return next(fitting, None) if any(walks) else None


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
    turn = Node("param", i32, name=counter.name)
    first = write.add("add", i32, loop.args[0], write.add("mul", i32, turn, write.size(factor * step)))
    values = carried(loop)
    waiting: dict[Node, list[Node]] = {node: [] for node in loop.body.nodes if _is_apart(node, loop)}
    for number in range(factor):
        copies = dict(zip(carried(loop), values, strict=True))
        copies[counter] = write.add("add", i32, first, write.size(number * step))
        for node in loop.body.nodes:
            copy = copies[node] = duplicate(node)
            copy.args = tuple(copies.get(arg, arg) for arg in node.args)
            waiting.get(node, write.nodes).append(copy)
        values = tuple(copies.get(value, value) for value in next_values(loop))
    for store in itertools.chain(*waiting.values()):
        store.attrs["apart"] = True
        write.nodes.append(store)
    loop.block = Block(write.nodes, (turn, *carried(loop)), values)
    loop.args = (before.size(0), before.size(rounds // factor), *initial_values(loop))
    loop.attrs["step"] = 1
    state.rounds[loop] /= factor
