"""Three passes that decide how the result of `kg.atomic` reaches its users: in registers, or through memory.

An atomic must run exactly once, whereas lowering computes a value wherever it is needed. So its result can stay in
registers only inside a loop, whose statements each thread runs in order.
"""

from kgen.compiler.planning.dataflow import host_blocks, stores_in
from kgen.compiler.planning.enclosures import enclosures
from kgen.compiler.planning.ownership import held_axes, owner_axes
from kgen.compiler.planning.spill_loops import load_results
from kgen.compiler.planning.state import PlanningState, space_of
from kgen.ir.nodes import Axis, Block, Node, in_order, walk

_MOST_ENCLOSED = 16
"""The most atomics that `enclose_atomics` tries. The limit keeps planning linear in the size of the kernel."""


def forget_unused_results(state: PlanningState) -> None:
    """Turns each atomic whose result nothing uses into a plain accumulating store."""
    used = {node.args[0] for node in walk(state.body) if node.op == "result"}
    for node in walk(state.body):
        if node.op == "store" and node not in used:
            node.attrs.pop("fetches", None)


def enclose_atomics(state: PlanningState) -> None:
    """Puts each top-level atomic and its users into a loop of one round, if one thread can run them for each point.

    It must run before `place_loops`. `home_atomics` deals with the atomics that it leaves.
    """
    atomics = [node for node in state.body.nodes if node.attrs.get("fetches")]
    for store in atomics[:_MOST_ENCLOSED]:
        if store not in state.body.nodes:
            continue  # It has been enclosed with an earlier one.
        enclosure = next(enclosures(state, {store}), None)
        if enclosure and not enclosure.exports and _fits_registers(state, enclosure.loop, store, enclosure.owners):
            enclosure.apply()


def home_atomics(state: PlanningState) -> None:
    """Sends the result of an atomic through a scratch tensor, its home, wherever it cannot stay in registers.

    It needs loops to be placed. It leaves every atomic that has a result either with `homes`, or in a loop marked
    `alone`.
    """
    for block in host_blocks(state.body):
        _home_in(state, block, None)


def _home_in(state: PlanningState, block: Block, outermost: Node | None) -> None:
    """Deals with the atomics of one block. `outermost` is the outermost loop around it that is inside a dispatch."""
    for node in block.nodes:
        if node.block and node.op != "repeat" and stores_in(node):
            _home_in(state, node.block, outermost or node)
        elif not node.attrs.get("fetches"):
            continue
        elif outermost and not held_axes(outermost) and _fits_registers(state, outermost, node, owner_axes(outermost)):
            outermost.attrs["alone"] = True
        else:
            node.attrs["homes"] = {0: state.scratch_over("found", node.attrs["tensor"].dtype, in_order(node.axes))}
            load_results(block, node, node.attrs["homes"])


def _fits_registers(state: PlanningState, loop: Node, store: Node, owners: frozenset[Axis]) -> bool:
    """Whether each point of an atomic is one owner of a loop, and that owner's work is little enough for one thread."""
    widest = max(state.points(space_of(state, node) - owners) for node in walk(loop.body))
    return store.axes == owners and widest <= state.machine.subgroup_width
