"""Sends a value through memory where computing it inside its users would repeat its work.

Lowering computes each value wherever it is needed. In `x[i, j] - kg.sum(x[i, k], over=k)` that costs nothing extra,
because one workgroup takes a whole row. But if the sum of row `i` is a factor in a matrix product, every tile of that
product would add up the row again. This pass finds such values, and replaces each by a store to scratch and a load.
"""

from collections.abc import Hashable
from typing import NamedTuple

from kgen.compiler.planning.copying import formula_of
from kgen.compiler.planning.dataflow import (
    HEAVY,
    cone,
    duplicate,
    host_blocks,
    inputs,
    is_window,
    steering,
    stores_in,
    surface,
    users_of,
)
from kgen.compiler.planning.decisions import Topic, subject_of
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.products import find_contraction, find_product
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.stored_forms import narrow_stored, stored_order
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Axis, Block, Node, all_axes, walk
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Tensor, bound_axes, spans, written_tensors
from kgen.ir.types import i32

_DEEPEST_NESTING = 16
"""The most heavy nodes that may lie inside one another, since lowering recurses once for each."""
_MOST_USES = 8
"""The most uses of a value that are tracked. The limit keeps the pass linear."""
_COSTLY_OPS = frozenset({"div", "pow", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf"})
_STORED = Topic("{} is computed once, and kept in memory", "{} is computed wherever it is used")


class _Use(NamedTuple):
    """One place where a value is evaluated."""

    user: Node
    """The statement or heavy node that evaluates it."""
    space: frozenset[Axis]
    """The axes that the user ranges over while it does."""
    block: Block
    depth: int = 0
    """How many heavy nodes lie around the value there. It is 0 if a statement evaluates it directly."""


def to_memory(state: PlanningState, node: Node, write: Writer, axes: tuple[Axis, ...] | None = None) -> None:
    """Writes the statements that store the value of `node` in scratch, and turns `node` into a load of that.

    `axes` are those of the node, in the order that the scratch is to have.
    """
    original = duplicate(node)
    axes = axes or stored_order(state, node, {})
    ragged = [axis for axis in axes if axis.extent is None]
    home = state.scratch(node.name, node.dtype, (state.capacities[a] if a in ragged else extent_of(a) for a in axes))
    if ragged and "addresses" not in state.target.features:
        # `fit_bindings` may copy the whole tensor into a pool, so no part of it may be left unwritten.
        write.fill(state, home, write.cast(write.add("const", i32, value=0), node.dtype))
    write.nodes.append(original)
    store = write.store(home, axes, original)
    store.args += tuple(state.flattened[axis] for axis in ragged)
    write.redefine(node, write.load(home, axes))


def send_to_memory(state: PlanningState, chosen: set[Node]) -> None:
    """Applies `to_memory` to the `chosen` nodes, each of which must be in a block that the host runs.

    Values that differ only in the names of their axes, as the two means of a covariance do, are stored once.
    """
    if not chosen:
        return
    written = written_tensors(walk(state.body))
    for block in list(host_blocks(state.body)):
        write, homes, users = Writer(), dict[Hashable, Tensor](), users_of(block)
        for node in block.nodes:
            if node not in chosen:
                write.nodes.append(node)
                continue
            axes = stored_order(state, node, users)
            formula = formula_of(node, axes, written)
            if formula in homes:
                write.redefine(node, write.load(homes[formula], axes))
                continue
            to_memory(state, node, write, axes)
            if formula is not None:
                homes[formula] = node.attrs["tensor"]
        block.nodes = write.nodes


def materialize(state: PlanningState) -> None:
    """Chooses the values that go through memory, and sends them there. It needs loops to be placed.

    It walks from the statements back to their operands, and hands each operand the list of places where it is
    evaluated.
    """
    uses: dict[Node, dict[_Use, None]] = {}
    chosen: set[Node] = set()
    scan_axes: dict[Node, tuple[Axis, ...]] = {}
    broadcast = _broadcast_values(state) if state.is_large else set()

    def goes_to_memory(node: Node, own_uses: list[_Use], block: Block) -> bool:
        source = node.args[0] if node.op == "result" else node
        if node.type is None or not (source.op in HEAVY or node in broadcast or is_storable(node.axes)):
            return False
        if not is_storable(node.axes) and not _fits_capacity(state, node):
            return False
        if any(_starves(state, node, use.user) for use in own_uses):
            return state.decisions.decide(_STORED, node, guess=True)
        if source.op in HEAVY:
            return _repeats_work(state, node, source, own_uses, block, scan_axes)
        return node in broadcast and state.decisions.decide(_STORED, node, guess=False)

    def visit(block: Block) -> None:
        for node in reversed(block.nodes):
            if node.op == "repeat":
                visit(node.body)
                continue
            own_uses = list(uses.pop(node, ()))
            if goes_to_memory(node, own_uses, block):
                chosen.add(node)
                own_uses = [_Use(node, node.axes, block)]
            if stores_in(node):
                own_uses = [_Use(node, all_axes(stores_in(node)), block)]
            elif node.op in HEAVY:
                space = frozenset(bound_axes(node)).union(*(use.space for use in own_uses))
                own_uses = [_Use(node, space, block, 1 + max((use.depth for use in own_uses), default=0))]
            for operand in inputs(node):
                known = uses.setdefault(operand, {})
                known.update(dict.fromkeys(own_uses[: max(0, _MOST_USES - len(known))]))

    # An earlier run may have left a value alone, and `split_long` may since have made it worth storing.
    left_alone = [each for each, answer in state.decisions.answers.items() if each.topic is _STORED and not answer]
    visit(state.body)
    stored = {(node.at, subject_of(node)) for node in chosen}
    state.decisions.superseded.update(each for each in left_alone if (each.at, each.subject) in stored)
    send_to_memory(state, narrow_stored(state, chosen))


def _broadcast_values(state: PlanningState) -> set[Node]:
    """The costly pointwise values that some op pairs with many positions of other axes, as a product does."""
    found = set()
    for user in walk(state.body):
        if user.op not in POINTWISE:
            continue
        for value in user.args:
            if value.op in POINTWISE and value.axes and state.points(user.axes - value.axes) > state.sizes.shared_row:
                is_widened = value.op == "cast" and value.args[0].dtype.itemsize < value.dtype.itemsize
                ops = [node.op for node in surface([value]) if node.op in POINTWISE and node.axes == value.axes]
                if len(ops) >= state.sizes.long_chain // 2 or not _COSTLY_OPS.isdisjoint(ops):
                    found.add(value.args[0] if is_widened else value)
    return {value for value in found if value.op in POINTWISE}


def _fits_capacity(state: PlanningState, value: Node) -> bool:
    """Whether a value along the axis of a flattened `tiles` loop can be stored in no more room than its inputs take.

    Outside each element's span that room holds nothing meaningful, so the value must not decide an address.
    """
    axis, *others = (axis for axis in value.axes if axis.extent is None)
    if others or axis not in state.capacities or axis not in state.flattened:
        return False
    span, nodes = state.flattened[axis], list(walk(state.body))
    if span not in nodes or not span.axes <= value.axes or value in steering(nodes):
        return False
    read = (state.typical(node.attrs["tensor"].size) for node in cone([value]) if node.op == "load")
    return state.points(value.axes - {axis}) * state.typical(state.capacities[axis]) <= max(read, default=0)


def _starves(state: PlanningState, value: Node, user: Node) -> bool:
    """Whether fusing a value into the reduction `user` would leave most of the device idle.

    In `sum(max(x[i, j], over=j), over=i)` there is one output, so one workgroup would take all the rows in turn. With
    the maxima in memory, each row gets threads of its own.
    """
    if user.op != "reduce" or user.args[0] is not value or state.points(user.axes) >= state.units:
        return False
    over = value.axes.intersection(bound_axes(user))
    fewest, most = state.sizes.starved_rows
    if state.points(over) < fewest or state.points(value.axes) > most:
        return False
    inner = (node for node in surface([value]) if node.op == "reduce" and node.axes == value.axes)
    return any(state.points(bound_axes(node)) > state.sizes.cheap_reduction for node in inner)


def _is_extra_pass(state: PlanningState, source: Node, use: _Use) -> bool:
    """Whether repeating a reduction only adds a pass over rows that its user reduces anyway, as in `norm(x) @ w`."""
    if not source.op == use.user.op == "reduce" or find_product(state, source):
        return False
    return set(bound_axes(source)) == set(bound_axes(use.user))


def _one_for_each_pass(uses: list[_Use]) -> list[_Use]:
    """Counts as one use the reductions of one value over the same positions, since they share a loop.

    An extreme and its position are two such, and a split `argmax` needs both for each window.
    """
    passes: dict[Hashable, _Use] = {}
    for use in uses:
        key = use.user.args, bound_axes(use.user), use.space, use.block
        passes.setdefault(key if use.user.op == "reduce" else use, use)
    return list(passes.values())


def _repeats_work(
    state: PlanningState,
    value: Node,
    source: Node,
    uses: list[_Use],
    block: Block,
    scan_axes: dict[Node, tuple[Axis, ...]],
) -> bool:
    """Whether a value of the heavy node `source`, which stands in `block`, should go through memory.

    `scan_axes` has the axis of the scan that each statement has taken in so far, and is updated.
    """
    if any(use.depth >= _DEEPEST_NESTING for use in uses):
        return True
    along = frozenset(axis for node in (source, *walk(source.block or Block())) for axis in bound_axes(node))
    own = value.axes | along | source.axes
    if find_contraction(state, source):
        # Each window of a split reduction takes other tiles of the product, so none is repeated.
        windows = (span for use in uses for span in spans(use.user) if is_window(span))
        own |= all_axes(window for window in windows if own.issuperset(window.attrs["over"]))
        uses = _one_for_each_pass(uses)
    # A use repeats the work once for each point of the axes that it has and the value lacks.
    wasteful = [use for use in uses if state.points(use.space - own) > state.sizes.tolerated_repeats]
    repeated = max((state.points(use.space | own) for use in uses), default=0)
    is_little = state.points(along) <= state.sizes.phase_reduction and repeated <= state.sizes.idle_points * state.units
    if source.op in ("reduce", "scan") and (state.points(along) <= state.sizes.cheap_reduction or is_little):
        return any(use.depth for use in wasteful) and state.decisions.decide(_STORED, value, guess=False)
    if any(use.block is not block for use in uses):
        return True  # Each round of a host loop would compute it again.
    if not all(_is_extra_pass(state, source, use) for use in wasteful):
        return True

    nested = [use.user for use in uses if use.depth]
    if source.op == "scan":
        return _scan_needs_memory(state, value, source, uses, scan_axes)
    if any(find_product(state, user) for user in nested):
        return True
    if source.op == "tiles":
        return bool(nested)
    if find_product(state, source):
        fuses = len(uses) == 1 and uses[0].user.op == "reduce" and len(bound_axes(uses[0].user)) == 1
        guess = (bool(nested) and not fuses) or len({use.space for use in uses}) > 1
        is_a_choice = guess or bool(nested) or any(_has_other_product(state, use.user, source) for use in uses)
    else:
        # Each user that loops along one of the value's axes would compute it afresh.
        lengths = (state.points(value.axes.intersection(bound_axes(user))) for user in nested)
        guess = (
            (len(uses) > 1 and max(lengths, default=0) > state.sizes.shared_row)
            or (bool(wasteful) and repeated > state.sizes.extra_pass_points * state.units)
            or any(_is_quadratic(state, value, along, use) for use in uses if use.depth)
        )
        is_a_choice = bool(nested) or any(use.user.axes != value.axes for use in uses)
    return is_a_choice and state.decisions.decide(_STORED, value, guess)


def _scan_needs_memory(
    state: PlanningState,
    value: Node,
    scan: Node,
    uses: list[_Use],
    scan_axes: dict[Node, tuple[Axis, ...]],
) -> bool:
    """Whether a result of a scan should go through memory."""
    over = bound_axes(scan)
    if nested := [use.user for use in uses if use.depth]:
        # A reduction along the same axis carries it from chunk to chunk. Any other loop scans it afresh for each
        # chunk, unless one tile holds it all.
        is_carried = all(user.op == "reduce" and bound_axes(user) == over and not spans(user) for user in nested)
        if is_carried and "total" in scan.attrs:
            return False
        can_stay = is_carried or most_points(over) <= state.sizes.row_window[0]
        return not can_stay or state.decisions.decide(_STORED, value, guess=True)
    # A store can carry a scan from chunk to chunk along one axis only.
    return any(scan_axes.setdefault(use.user, over) != over for use in uses)


def _is_quadratic(state: PlanningState, value: Node, along: frozenset[Axis], use: _Use) -> bool:
    """Whether a value that runs `along` an axis would be computed for each position of that same axis.

    That is so in `sum(x[i, j] / sum(x[i, j], over=i), over=j)`: a loop over `j` keeps it from being computed first.
    """
    inner = bound_axes(use.user)
    repeats = state.points(along & use.space.difference(inner))
    return not value.axes.isdisjoint(inner) and repeats > state.sizes.cheap_reduction


def _has_other_product(state: PlanningState, user: Node, product: Node) -> bool:
    """Whether a user also evaluates another product.

    Two in one dispatch share its registers, so each gets half a tile.
    """
    return any(node is not product and find_product(state, node) for node in surface(inputs(user)))
