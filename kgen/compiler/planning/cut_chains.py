"""Cuts long chains of pointwise ops that many statements or reductions would each compute again from the start.

Each value is then evaluated a bounded number of times, so both the shaders and their work grow in line with the kernel.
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
_MOST_SHARING = 16


class _Origin(NamedTuple):
    """Where a value comes from."""

    ops: int = 0
    """Between a value and the data that it comes from, up to a long chain."""
    points: int = 0
    """Of the largest such data. A value with more is a broadcast, and might be huge."""


def cut_chains(state: PlanningState) -> None:
    """Sends through memory each costly value that has too many users. It needs loops to be placed.

    It also cuts a product on opaque matrices from its epilogue.
    """
    send_to_memory(state, {node for block in host_blocks(state.body) for node in epilogue_inputs(state, block)})
    send_to_memory(state, {node for block in host_blocks(state.body) for node in _cuts(state, block)})


def _cuts(state: PlanningState, block: Block) -> list[Node]:
    origins, cuts = _origins(state, block), []
    users: dict[Node, set[Node]] = {}
    latest: dict[Tensor, list[Node]] = {}
    leaders: dict[Node, Node] = {}
    for node in reversed(block.nodes):
        mine, origin = users.pop(node, set()), origins[node]
        is_costly = node.type is not None and origin.ops >= state.sizes.long_chain and is_storable(node.axes)
        is_repeated = len(mine) > _MOST_USERS and len({leaders.get(user, user) for user in mine}) > 1
        if is_repeated and is_costly and state.points(node.axes) <= origin.points:
            cuts.append(node)
            mine = {node}
        if node.op in HEAVY or stores_in(node):
            mine, leaders[node] = {node}, _leader_of(node, latest)
        for operand in inputs(node):
            if len(known := users.setdefault(operand, set())) <= _MOST_SHARING:
                known |= mine
    return cuts


def _leader_of(node: Node, latest: dict[Tensor, list[Node]]) -> Node:
    """The statement whose dispatch a node will be in. Stores into different parts of one tensor share theirs."""
    if node.op != "store":
        return node
    group = latest.get(node.attrs["tensor"], [])
    joins = 0 < len(group) < _MOST_SHARING and all(s.axes == node.axes and are_disjoint(s, node) for s in group)
    latest[node.attrs["tensor"]] = [*group, node] if joins else [node]
    return latest[node.attrs["tensor"]][0]


def _origins(state: PlanningState, block: Block) -> dict[Node, _Origin]:
    origins: dict[Node, _Origin] = {}
    for node in block.nodes:
        data = [origin for arg in node.args if (origin := origins.get(arg, _Origin())).points]
        points = state.points(node.axes) if node.op in ("load", "reduce", "result") else 0
        ops = min(sum(origin.ops + 1 for origin in data), state.sizes.long_chain)
        origins[node] = _Origin(ops, max([points, *(origin.points for origin in data)]))
    return origins
