"""Decides how the result of each atomic reaches its users: in registers, or through memory.

An atomic must run exactly once, whereas lowering computes a value wherever it is needed. So its result stays in
registers only inside a loop, whose statements each thread runs in order.
"""

from kgen.compiler.planning.dataflow import host_blocks, stores_in
from kgen.compiler.planning.enclosures import enclosures
from kgen.compiler.planning.ownership import held_axes, owner_axes
from kgen.compiler.planning.spill_loops import load_results
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.ir.nodes import Axis, Block, Node, in_order, walk

_MOST_ENCLOSED = 16
"""So many atomics are tried with their users, which keeps planning linear."""


def forget_unused_results(state: PlanningState) -> None:
    """Makes plain accumulations of the atomics whose results nothing reads."""
    used = {node.args[0] for node in walk(state.body) if node.op == "result"}
    for node in walk(state.body):
        if node.op == "store" and node not in used:
            node.attrs.pop("fetches", None)


def enclose_atomics(state: PlanningState) -> None:
    """Puts each atomic at the top level in one dispatch with its users, if each of its points can run them alone."""
    for store in [node for node in state.body.nodes if node.attrs.get("fetches")][:_MOST_ENCLOSED]:
        if store in state.body.nodes:
            enclosure = next(enclosures(state, {store}), None)
            if enclosure and not enclosure.exports and _fits_registers(state, enclosure.loop, store, enclosure.owners):
                enclosure.apply()


def home_atomics(state: PlanningState) -> None:
    """Sends results through memory where they cannot stay in registers. It needs loops to be placed."""
    for block in host_blocks(state.body):
        _home_in(state, block, None)


def _home_in(state: PlanningState, block: Block, stage: Node | None) -> None:
    """`stage` is the outermost loop around the block, if that is inside a dispatch."""
    for node in block.nodes:
        if node.block and node.op != "repeat" and stores_in(node):
            _home_in(state, node.block, stage or node)
        elif not node.attrs.get("fetches"):
            continue
        elif stage and not held_axes(stage) and _fits_registers(state, stage, node, owner_axes(stage)):
            stage.attrs["alone"] = True
        else:
            node.attrs["homes"] = {0: state.scratch_over("found", node.attrs["tensor"].dtype, in_order(node.axes))}
            load_results(block, node, node.attrs["homes"])


def _fits_registers(state: PlanningState, loop: Node, store: Node, owners: frozenset[Axis]) -> bool:
    """Whether each point of an atomic is an owner of a loop, with so little else to do that it needs no helpers."""
    widest = max(state.points(space_of(state, node) - owners) for node in walk(loop.body))
    return store.axes == owners and widest <= state.machine.subgroup_width
