"""Finds a way to run a self-paced loop inside one dispatch, where registers cannot hold all that it needs.

The host cannot repeat such a loop, since only the elements know when it ends. So each value that is larger than one
owner can keep is carried through memory instead, and the axes along which positions depend on each other stop being
owners. With no owners left, one workgroup runs the whole loop.
"""

from kgen.compiler.planning.dataflow import HEAVY, cone, duplicate, inputs, refresh_axes, stores_in, surface
from kgen.compiler.planning.materialize import to_memory
from kgen.compiler.planning.ownership import (
    Ownership,
    control_axes,
    coupled_axes,
    is_safe,
    loops_in,
    outliving_loads,
    safe_owners,
)
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Block, Node, in_order, walk
from kgen.ir.pacing import pace_axes
from kgen.ir.tensor import Tensor, axes_of, bound_axes, carried, initial_values, next_values


def detach_loops(state: PlanningState) -> None:
    """Stores beforehand each reduction that a self-paced loop with stores reads, if it runs along the loop's elements.

    Otherwise the loop's stage would have to run along those axes, and they could not be its owners. It must run before
    `place_loops`.
    """
    detach_loops_in(state, state.body)


def detach_loops_in(state: PlanningState, block: Block) -> None:
    """Does what `detach_loops` does, for the values of one block that the host runs."""
    chosen: set[Node] = set()
    for loop in walk(block):
        if (pace := pace_axes(loop)) and stores_in(loop):
            values = (node for node in surface(inputs(loop)) if node.op in HEAVY or node.op == "result")
            chosen.update(node for node in values if any(pace.intersection(bound_axes(n)) for n in cone([node])))
    write = Writer()
    for node in block.nodes:
        if node in chosen and node.type is not None and is_storable(node.axes):
            to_memory(state, node, write)
        else:
            write.nodes.append(node)
    block.nodes = write.nodes


def spill_loop(state: PlanningState, block: Block, loop: Node) -> Ownership | None:
    """Rewrites a loop of `block` until single threads can run it, and gives its ownership.

    It gives None if they never can. The loop is then left half rewritten, and must not be used.
    """
    nest = loops_in(loop)
    if not all(is_storable(param.axes) for inner in nest for param in carried(inner)):
        return None
    wide = [(inner, param) for inner in nest for param in carried(inner) if param.axes & coupled_axes(inner)]
    while True:
        for inner in dict.fromkeys(inner for inner, _ in wide):
            _spill(state, _block_of(block, inner), inner, [param for other, param in wide if other is inner])
        refresh_axes(block)
        owners = safe_owners(loop, results_in_use(block, loop))
        storing = [inner for inner in nest if stores_in(inner)]
        if not all(control_axes(inner) <= owners for inner in storing):
            return None
        wide = [(inner, param) for inner in storing for param in carried(inner) if not param.axes <= owners]
        loads = [] if wide else [load for load in outliving_loads(loop, owners) if _can_copy(nest, load)]
        for load in loads:
            _copy_aside(state, nest, _block_of(block, load), load)
        if not wide and not loads:
            return Ownership(owners) if is_safe(loop, Ownership(owners)) else None


def results_in_use(block: Block, loop: Node) -> list[int]:
    """The positions of the carried values that are read after a loop."""
    return sorted({node.attrs["position"] for node in block.nodes if node.op == "result" and node.args[0] is loop})


def load_results(block: Block, source: Node, homes: dict[int, Tensor]) -> None:
    """Turns each result of a loop or an atomic that has a home into a load of that home."""
    write = Writer()
    for node in block.nodes:
        if node.op == "result" and node.args[0] is source and node.attrs["position"] in homes:
            write.redefine(node, write.load(homes[node.attrs["position"]], in_order(node.axes)))
        else:
            write.nodes.append(node)
    block.nodes = write.nodes


def _block_of(outermost: Block, node: Node) -> Block:
    """The block, at any depth, that holds a node."""
    blocks = (outermost, *(each.block for each in walk(outermost) if each.block))
    return next(block for block in blocks if node in block.nodes)


def _spill(state: PlanningState, block: Block, loop: Node, params: list[Node]) -> None:
    """Makes a loop carry the values `params` in tensors, and no longer as parameters.

    A round first writes all the new values to a second set of tensors, since computing one may still read the old value
    of another.
    """
    before, head, aside, tail, homes = Writer(), Writer(), Writer(), Writer(), {}
    triples = list(zip(carried(loop), initial_values(loop), next_values(loop), strict=True))
    for position, (param, first, following) in enumerate(triples):
        if param in params:
            axes = in_order(param.axes)
            homes[position], later = (state.scratch_over(param.name, param.dtype, axes) for _ in range(2))
            before.store(homes[position], axes, first)
            aside.store(later, axes, following)
            tail.store(homes[position], axes, tail.load(later, axes))
            head.redefine(param, head.load(homes[position], axes))
    kept = [position for position in range(len(triples)) if position not in homes]

    def without_spilled(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        others = len(nodes) - len(triples)
        return (*nodes[:others], *(nodes[others + position] for position in kept))

    nodes = [*head.nodes, *loop.body.nodes, *aside.nodes, *tail.nodes]
    loop.block = Block(nodes, without_spilled(loop.body.params), without_spilled(loop.body.results))
    loop.args = without_spilled(loop.args)
    loop.axes = axes_of(loop)
    before.insert_before(loop, block)
    load_results(block, loop, homes)
    for node in block.nodes:
        if node.op == "result" and node.args[0] is loop:
            node.attrs["position"] = kept.index(node.attrs["position"])


def _can_copy(nest: list[Node], load: Node) -> bool:
    """Whether a load can be copied aside.

    One in the condition of a `while` cannot, as no store may come before that.
    """
    conditions = [loop.body.results[0] for loop in nest if loop.op == "while" and load in loop.body.nodes]
    return is_storable(load.axes) and load not in cone(conditions)


def _copy_aside(state: PlanningState, nest: list[Node], block: Block, load: Node) -> None:
    """Stores a load's value where the load stands, and reads that.

    Each element of the loops around gets its own copy.
    """
    around = (loop for loop in nest if load in walk(loop.body))
    axes: tuple[Axis, ...] = in_order(load.axes.union(*map(control_axes, around)))
    write, original = Writer(), duplicate(load)
    copy = state.scratch_over(f"old_{load.attrs.get('tensor', load).name}", load.dtype, axes)
    write.nodes.append(original)
    write.store(copy, axes, original)
    write.redefine(load, write.load(copy, axes))
    place = block.nodes.index(load)
    block.nodes[place : place + 1] = write.nodes
