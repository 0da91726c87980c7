"""Sends a heavy value through memory where computing it inside its consumers would repeat its work."""

from typing import NamedTuple

from kgen.compiler.planning.dataflow import HEAVY, become, duplicate, host_blocks, inputs, stores_in, surface
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.tensor import bound_axes

_DEEPEST_NESTING = 16
_MOST_USES = 8


class _Use(NamedTuple):
    """A statement or heavy node that evaluates a value, and the axes that it ranges over while it does."""

    user: Node
    space: frozenset[Axis]
    block: Block
    depth: int = 0


def to_memory(state: PlanningState, node: Node, write: Writer) -> None:
    """Writes the statements that compute `node` into scratch, and turns it into a load of that."""
    original = duplicate(node)
    axes = memory_order(state, node.axes, surface(inputs(node)))
    home = state.scratch_over(node.name, node.dtype, axes)
    write.nodes.append(original)
    write.store(home, axes, original)
    become(node, write.load(home, axes))
    write.nodes[-1] = node


def send_to_memory(state: PlanningState, chosen: set[Node]) -> None:
    for block in list(host_blocks(state.body)):
        write = Writer()
        for node in block.nodes:
            if node in chosen:
                to_memory(state, node, write)
            else:
                write.nodes.append(node)
        block.nodes = write.nodes


def materialize(state: PlanningState) -> None:
    uses: dict[Node, dict[_Use, None]] = {}
    chosen: set[Node] = set()
    scan_axes: dict[Node, tuple[Axis, ...]] = {}

    def visit(block: Block) -> None:
        for node in reversed(block.nodes):
            if node.op == "repeat":
                visit(node.body)
                continue
            mine = list(uses.pop(node, ()))
            source = node.args[0] if node.op == "result" else node
            is_value = node.type is not None and is_storable(node.axes)
            if is_value and (
                any(_starves(state, node, use.user) for use in mine)
                or (source.op in HEAVY and _repeats_work(state, node, source, mine, block, scan_axes))
            ):
                chosen.add(node)
                mine = [_Use(node, node.axes, block)]
            if stores_in(node):
                mine = [_Use(node, frozenset[Axis]().union(*(s.axes for s in stores_in(node))), block)]
            elif node.op in HEAVY:
                space = frozenset(bound_axes(node)).union(*(use.space for use in mine))
                mine = [_Use(node, space, block, 1 + max((use.depth for use in mine), default=0))]
            for operand in inputs(node):
                known = uses.setdefault(operand, {})
                known.update(dict.fromkeys(mine[: max(0, _MOST_USES - len(known))]))

    visit(state.body)
    send_to_memory(state, chosen)


def _starves(state: PlanningState, value: Node, user: Node) -> bool:
    """Whether a reduction with few outputs would take one after another the rows that `value` itself reduces."""
    if user.op != "reduce" or user.args[0] is not value or state.points(user.axes) >= state.units:
        return False
    over = value.axes.intersection(bound_axes(user))
    fewest, most = state.sizes.starved_rows
    if state.points(over) < fewest or state.points(value.axes) > most:
        return False
    inner = (node for node in surface([value]) if node.op == "reduce" and node.axes == value.axes)
    return any(state.points(bound_axes(node)) > state.sizes.cheap_reduction for node in inner)


def _is_extra_pass(state: PlanningState, source: Node, use: _Use) -> bool:
    """Whether repeating a reduction only adds a pass over rows that a small user reduces anyway, as in norm(x) @ w."""
    if not source.op == use.user.op == "reduce" or find_product(state, source):
        return False
    return (
        set(bound_axes(source)) == set(bound_axes(use.user)) and state.points(use.space) <= state.sizes.dispatch_points
    )


def _repeats_work(
    state: PlanningState,
    value: Node,
    source: Node,
    uses: list[_Use],
    block: Block,
    scan_axes: dict[Node, tuple[Axis, ...]],
) -> bool:
    if any(use.depth >= _DEEPEST_NESTING for use in uses):
        return True
    along = frozenset(axis for n in (source, *walk(source.block or Block())) for axis in bound_axes(n))
    if source.op in ("reduce", "scan") and state.points(along) <= state.sizes.cheap_reduction:
        return False
    own = value.axes | along | source.axes
    if any(use.block is not block for use in uses):
        return True
    if any(
        state.points(u.space - own) > state.sizes.tolerated_repeats and not _is_extra_pass(state, source, u)
        for u in uses
    ):
        return True
    nested = [use.user for use in uses if use.depth]
    if source.op == "scan":
        # A store can carry a scan from chunk to chunk along one axis only.
        over = bound_axes(source)
        return bool(nested) or any(scan_axes.setdefault(use.user, over) != over for use in uses)
    if any(find_product(state, user) for user in nested):
        return True
    if source.op == "tiles":
        return bool(nested)
    if find_product(state, source):
        fuses = len(uses) == 1 and uses[0].user.op == "reduce" and len(bound_axes(uses[0].user)) == 1
        return (bool(nested) and not fuses) or len({use.space for use in uses}) > 1
    # Each user that loops along one of the value's axes would compute it afresh.
    return len(uses) > 1 and any(
        state.points(value.axes.intersection(bound_axes(user))) > state.sizes.shared_row for user in nested
    )
