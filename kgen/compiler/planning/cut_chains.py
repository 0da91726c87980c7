"""Cuts long chains of pointwise ops that many statements or reductions would each compute again from the start.

Take a Python loop of 100 rounds that updates `x` and stores it each time. Left alone, the last store would redo all 100
updates, and the one before it 99. With a cut every few rounds, each value is evaluated a bounded number of times, so
both the shaders and their work grow in line with the kernel.
"""

from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY, host_blocks, inputs, stores_in
from kgen.compiler.planning.disjoint import are_disjoint
from kgen.compiler.planning.epilogues import epilogue_inputs
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.ir.nodes import Block, Node
from kgen.ir.tensor import Tensor

_MOST_USERS = 8
"""A costly value may be computed by this many statements and reductions before it goes through memory."""
_MOST_SHARING = 16
"""The most stores that are taken to share one dispatch, which is also `form_stages`' limit."""


class _Origin(NamedTuple):
    """How a value relates to the data that it is computed from."""

    ops: int = 0
    """The number of ops between the data and the value. Counting stops at the length of a long chain."""
    points: int = 0
    """The points of the largest such data. A value that has more is a broadcast, and might be huge to store."""


def cut_chains(state: PlanningState) -> None:
    """Sends through memory each costly pointwise value that has too many users.

    It also cuts a product on opaque matrices from its epilogue, for the reason in `epilogues.py`. It needs loops to be
    placed.
    """
    send_to_memory(state, {node for block in host_blocks(state.body) for node in epilogue_inputs(state, block)})
    send_to_memory(state, {node for block in host_blocks(state.body) for node in _cuts(state, block)})


def _cuts(state: PlanningState, block: Block) -> list[Node]:
    """The values of a block to send through memory. The walk goes backwards, and gathers who evaluates each value."""
    origins, cuts = _origins(state, block), []
    users: dict[Node, set[Node]] = {}
    latest: dict[Tensor, list[Node]] = {}
    leaders: dict[Node, Node] = {}
    for node in reversed(block.nodes):
        own_users, origin = users.pop(node, set()), origins[node]
        is_costly = node.type is not None and origin.ops >= state.sizes.long_chain and is_storable(node.axes)
        is_repeated = len(own_users) > _MOST_USERS and len({leaders.get(user, user) for user in own_users}) > 1
        if is_repeated and is_costly and state.points(node.axes) <= origin.points:
            cuts.append(node)
            own_users = {node}
        if node.op in HEAVY or stores_in(node):
            own_users, leaders[node] = {node}, _leader_of(node, latest)
        for operand in inputs(node):
            if len(known := users.setdefault(operand, set())) <= _MOST_SHARING:
                known |= own_users
    return cuts


def _leader_of(node: Node, latest: dict[Tensor, list[Node]]) -> Node:
    """The statement whose dispatch a node is expected to share. Stores into different parts of one tensor share one.

    `latest` has the current group of such stores for each tensor, and is updated.
    """
    if node.op != "store":
        return node
    group = latest.get(node.attrs["tensor"], [])
    joins = 0 < len(group) < _MOST_SHARING and all(s.axes == node.axes and are_disjoint(s, node) for s in group)
    latest[node.attrs["tensor"]] = [*group, node] if joins else [node]
    return latest[node.attrs["tensor"]][0]


def _origins(state: PlanningState, block: Block) -> dict[Node, _Origin]:
    """The origin of each node of a block."""
    origins: dict[Node, _Origin] = {}
    for node in block.nodes:
        data = [origin for arg in node.args if (origin := origins.get(arg, _Origin())).points]
        points = state.points(node.axes) if node.op in ("load", "reduce", "result") else 0
        ops = min(sum(origin.ops + 1 for origin in data), state.sizes.long_chain)
        origins[node] = _Origin(ops, max([points, *(origin.points for origin in data)]))
    return origins
