"""Sends a heavy value through memory where computing it inside its consumers would repeat its work."""

from typing import NamedTuple

from kgen.compiler.planning.graph import HEAVY, become, duplicate, host_blocks, inputs, stores_in, surface
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.strides import memory_order
from kgen.compiler.planning.work import Work, Writer, is_storable
from kgen.ir.nodes import Axis, Block, Node, walk
from kgen.ir.tensor import bound_axes

_CHEAP = 8
"""A reduction over this many points costs less than a trip through memory."""
_TOLERATED_REPEATS = 4
_DISPATCH_POINTS = 2**22
"""A GPU reduces about this many cached points in the time that one more dispatch takes."""
_DEEPEST_NESTING = 16
_MOST_USES = 8
_FEWEST_ROWS, _MOST_ROWS = 64, 2**22


class _Use(NamedTuple):
    """A statement or heavy node that evaluates a value, and the axes that it ranges over while it does."""

    user: Node
    space: frozenset[Axis]
    block: Block
    depth: int = 0


def to_memory(work: Work, node: Node, write: Writer) -> None:
    """Writes the statements that compute `node` into scratch, and turns it into a load of that."""
    original = duplicate(node)
    axes = memory_order(work, node.axes, surface(inputs(node)))
    home = work.scratch_over(node.name, node.dtype, axes)
    write.nodes.append(original)
    write.store(home, axes, original)
    become(node, write.load(home, axes))
    write.nodes[-1] = node


def send_to_memory(work: Work, chosen: set[Node]) -> None:
    for block in list(host_blocks(work.body)):
        write = Writer()
        for node in block.nodes:
            if node in chosen:
                to_memory(work, node, write)
            else:
                write.nodes.append(node)
        block.nodes = write.nodes


def materialize(work: Work) -> None:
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
                any(_starves(work, node, use.user) for use in mine)
                or (source.op in HEAVY and _repeats_work(work, node, source, mine, block, scan_axes))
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

    visit(work.body)
    send_to_memory(work, chosen)


def _starves(work: Work, value: Node, user: Node) -> bool:
    """Whether a reduction with few outputs would take one after another the rows that `value` itself reduces."""
    if user.op != "reduce" or user.args[0] is not value or work.points(user.axes) >= work.units:
        return False
    over = value.axes.intersection(bound_axes(user))
    if work.points(over) < _FEWEST_ROWS or work.points(value.axes) > _MOST_ROWS:
        return False
    inner = (node for node in surface([value]) if node.op == "reduce" and node.axes == value.axes)
    return any(work.points(bound_axes(node)) > _CHEAP for node in inner)


def _is_extra_pass(work: Work, source: Node, use: _Use) -> bool:
    """Whether repeating a reduction only adds a pass over rows that a small user reduces anyway, as in norm(x) @ w."""
    if not source.op == use.user.op == "reduce" or find_product(work, source):
        return False
    return set(bound_axes(source)) == set(bound_axes(use.user)) and work.points(use.space) <= _DISPATCH_POINTS


def _repeats_work(
    work: Work, value: Node, source: Node, uses: list[_Use], block: Block, scan_axes: dict[Node, tuple[Axis, ...]]
) -> bool:
    if any(use.depth >= _DEEPEST_NESTING for use in uses):
        return True
    along = frozenset(axis for n in (source, *walk(source.block or Block())) for axis in bound_axes(n))
    if source.op in ("reduce", "scan") and work.points(along) <= _CHEAP:
        return False
    own = value.axes | along | source.axes
    if any(use.block is not block for use in uses):
        return True
    if any(work.points(u.space - own) > _TOLERATED_REPEATS and not _is_extra_pass(work, source, u) for u in uses):
        return True
    nested = [use.user for use in uses if use.depth]
    if source.op == "scan":
        # A store can carry a scan from chunk to chunk along one axis only.
        over = bound_axes(source)
        return bool(nested) or any(scan_axes.setdefault(use.user, over) != over for use in uses)
    if any(find_product(work, user) for user in nested):
        return True
    if source.op == "tiles":
        return bool(nested)
    if find_product(work, source):
        fuses = len(uses) == 1 and uses[0].user.op == "reduce" and len(bound_axes(uses[0].user)) == 1
        return (bool(nested) and not fuses) or len({use.space for use in uses}) > 1
    # Each user that loops along one of the value's axes would compute it afresh.
    return len(uses) > 1 and any(work.points(value.axes.intersection(bound_axes(user))) > 256 for user in nested)
