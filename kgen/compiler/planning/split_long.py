"""Splits long reductions and scans that would leave most of the device idle.

A sum of a million elements has one output, so it would run on one workgroup. This pass cuts the axis into **windows**,
here of 4,096 elements. One dispatch stores the sum of each window, and a second adds those up in a fixed order, so no
workgroup ever waits for another. Where a span limits the axis, the host does not know its length, so the device cuts it
into a fixed number of equal **shares**.
"""

import math
from typing import NamedTuple

from kgen.compiler.planning.dataflow import (
    HEAVY,
    become,
    duplicate,
    host_blocks,
    inputs,
    is_part_of_axis,
    is_window,
    surface,
)
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.interleaving import find_interleaving
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.products import Product, find_contraction, find_product, shortest_side
from kgen.compiler.planning.split_wide_statements import bindable_window
from kgen.compiler.planning.state import PlanningState, is_storable
from kgen.compiler.planning.strides import traffic
from kgen.compiler.planning.windows import (
    Windows,
    partial_axes,
    running_along,
    scan_like,
    through_memory,
    window_of,
    window_totals,
)
from kgen.compiler.planning.writer import Writer
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import axes_of, bound_axes, spans
from kgen.ir.types import boolean, divide_up, i32

_COLUMNS_A_GROUP = 128
"""The outputs that one workgroup takes, in a reduction down the columns of a matrix."""
_FEWEST_COLUMNS = 8
"""With fewer outputs, threads lie along the reduced axis, whichever way memory runs."""
_FEWEST_WINDOWS, _FEWEST_PRODUCT_WINDOWS = 4, 8
"""A second dispatch pays only if the axis holds this many of the shortest windows. A product's needs more."""
_GROUPS_A_UNIT = 2
"""The workgroups that each compute unit needs to be busy, in a product or in a reduction along rows."""
_PRODUCT_TILE = 64
"""The side of the smallest tile at which a product runs well."""
_REDUCED_TILE = 128
"""The side of the tile at which a product runs best, if one of its sides is reduced."""
_REDUCED_GROUPS_A_UNIT = 8
"""With so many of those workgroups, which run two at a time, a compute unit idles for at most a quarter of the time."""
_MOST_PARTIALS = 2**24
"""The most partial results of a split, so that they fit one binding on any device."""

_MORE_PARTS = 4
"""The factor by which the search tries more parts than the first guess has."""

_SPLITS = Topic("{} is split into parts, which a second dispatch combines", "{} is not split")
_FINER = Topic("{} gets four times the usual number of parts", "{} gets the usual number of parts")


class _Split(NamedTuple):
    """A first guess at how to split a reduction or a scan."""

    parts: int
    """How many parts would fill the device. With 1 or less, the guess is not to split."""
    shortest: int
    longest: int
    """The limits on the length of a part."""
    is_starved: bool
    """Whether there is so little other work to share out that more parts might pay."""
    is_reduced_product: bool = False
    """Whether the reduction runs along the rows or the columns of a product."""


def _can_split(node: Node) -> bool:
    """Whether a node is a reduction or a scan whose partial results could be stored, and that is not split yet."""
    if node.op not in ("reduce", "scan") or not is_storable(node.axes):
        return False
    if node.op == "reduce" and len(spans(node)) == 1:
        (span,) = spans(node)
        return span.op == "span" and not is_part_of_axis(span) and span.axes <= node.axes
    return not spans(node) and is_storable(bound_axes(node))


def _first_guess(state: PlanningState, node: Node, length: int, outputs: int) -> _Split:
    """How to split a node that has `length` terms for each of its `outputs`."""
    if found := find_product(state, node):
        return _guess_for_product(state, found, length, outputs)
    if _reduces_side_of_product(state, node):
        return _guess_for_reduced_product(state, outputs)
    sizes, units = state.sizes, state.units
    reached, over = surface(node.args), bound_axes(node)
    moved = traffic(state, reached)
    is_along_rows = not moved or moved.most_common(1)[0][0] in over
    if interleaving := find_interleaving(state, reached, node.axes - set(over), over):
        is_along_rows, outputs = True, outputs // state.points([interleaving.channel])
    if is_along_rows or outputs < _FEWEST_COLUMNS:
        shortest, longest = sizes.row_window
        is_worthwhile = outputs < _GROUPS_A_UNIT * units and length > _FEWEST_WINDOWS * shortest
        if node.op == "reduce" and length >= shortest * shortest:
            shortest *= 2  # The partial results then fit one window.
        parts = length if is_worthwhile else 1  # As many as the shortest window allows.
        return _Split(parts, shortest, longest, is_starved=outputs < sizes.split_groups * units)
    parts = sizes.split_groups * units // divide_up(outputs, _COLUMNS_A_GROUP)
    is_worthwhile = parts >= _FEWEST_WINDOWS and length * outputs >= sizes.split_points
    return _Split(parts if is_worthwhile else 1, *sizes.column_window, is_starved=parts > 0)


def _guess_for_product(state: PlanningState, found: Product, length: int, outputs: int) -> _Split:
    """How to split the sum of a matrix product, by how many workgroups its smallest good tiles would make."""
    shortest, longest = state.sizes.product_window
    sides = [state.points(found.rows), state.points(found.columns)]
    groups = outputs // math.prod(sides) * math.prod(divide_up(side, _PRODUCT_TILE) for side in sides)
    units_of_type = (unit for unit in state.target.matrix_units if unit.operand == found.narrow_type)
    on_matrices = next(units_of_type, None) if state.machine.matrix_lanes else None
    if on_matrices and _slices_suffice(state, on_matrices, length, outputs):
        return _Split(1, shortest, longest, is_starved=False)
    units, parts = state.units, 1
    enough_groups = _GROUPS_A_UNIT * units
    if length >= _FEWEST_PRODUCT_WINDOWS * shortest:
        if groups <= units // 2:
            parts = enough_groups // groups
        elif not on_matrices and enough_groups < groups <= 3 * units + units // 8:
            # The best tiles are twice that size. With about three small ones to a unit, some units would get two
            # large ones and the rest one.
            parts = 2
    return _Split(parts, shortest, longest, is_starved=groups <= enough_groups)


def _reduces_side_of_product(state: PlanningState, node: Node) -> bool:
    """Whether a reduction runs along the rows or the columns of a product, as `max(q @ k.T, over=j)` does."""
    over = set(bound_axes(node))
    products = filter(None, (find_contraction(state, inner) for inner in surface(node.args)))
    return node.op == "reduce" and any(over <= found.rows or over <= found.columns for found in products)


def _guess_for_reduced_product(state: PlanningState, outputs: int) -> _Split:
    """How to split a reduction along one side of a product.

    Unsplit, each workgroup takes a whole row of tiles. With few such rows, most of the device idles during the last.
    """
    groups = divide_up(outputs, _REDUCED_TILE)
    parts = _REDUCED_GROUPS_A_UNIT * state.units // groups
    return _Split(parts, _REDUCED_TILE, state.sizes.row_window[1], is_starved=parts > 0, is_reduced_product=True)


def _slices_suffice(state: PlanningState, unit: MatrixUnit, length: int, outputs: int) -> bool:
    """Whether a product on matrix units is faster unsplit, with the subgroups of each workgroup sharing its sum."""
    side = max(math.isqrt(outputs // state.units), unit.c.rows)
    return not unit.is_opaque and side * length <= state.sizes.sliced_points


def window_length(state: PlanningState, node: Node) -> int | None:
    """The length of the windows to cut a reduction or a scan into, or None to leave it whole."""
    if not _can_split(node):
        return None
    over = bound_axes(node)
    length, outputs = state.points(over), state.points(node.axes - set(over))
    bindable = None if spans(node) else bindable_window(state, node)
    if length < _FEWEST_WINDOWS * state.sizes.column_window[0]:
        return bindable
    parts, shortest, longest, is_starved, is_reduced_product = _first_guess(state, node, length, outputs)
    splits = parts > 1 or length > longest
    if is_starved and 2 * shortest <= length <= longest:
        splits = state.decisions.decide(_SPLITS, node, splits)
    if not splits:
        return bindable
    if parts <= 1:
        # Either the axis is too long for one window, or the search has overruled the guess.
        parts = 1 if length > longest else _MORE_PARTS
    may_be_finer = is_starved and length // parts > shortest and not is_reduced_product
    if may_be_finer and state.decisions.decide(_FINER, node, guess=_has_small_tiles(state, node, outputs)):
        parts *= _MORE_PARTS
    if find_product(state, node) or is_reduced_product:
        # Each part is a few long workgroups, so their number must match the compute units closely.
        window = divide_up(length, parts * shortest) * shortest
    else:
        window = 1 << (length // parts - 1).bit_length()  # The next power of two.
    window = min(longest, max(shortest, window))
    window = max(window, 1 << ((length * outputs - 1) // _MOST_PARTIALS).bit_length())
    window = min(window, bindable or window)
    return window if window < length else None


def _has_small_tiles(state: PlanningState, node: Node, outputs: int) -> bool:
    """Whether a product has so few results that each workgroup is a subgroup or two, as a filter's gradient has."""
    found = find_product(state, node)
    return found is not None and shortest_side(state, found) < _PRODUCT_TILE and outputs < 2 * _PRODUCT_TILE**2


def split_long(state: PlanningState) -> bool:
    """Splits each long reduction and scan once, and says whether it changed anything.

    It needs `materialize` to have run. If it gives True, both must run again: the new values may repeat work, and the
    reduction of the partial results may itself be long.
    """
    hosted = [node for block in host_blocks(state.body) for node in block.nodes]
    lengths = {node: length for node in hosted if (length := window_length(state, node))}
    if not lengths:
        return False
    # A workgroup sees only its own window. So whatever else runs along the whole of the same axes blocks the split,
    # and goes through memory first.
    results = {node: node.args[0] for node in hosted if node.op == "result"}
    blocking = {inner for node in lengths for inner in running_along(surface(node.args), bound_axes(node))}
    for user in (node for node in hosted if node.op in HEAVY):
        # Only a store can take a scan's window for its own.
        blocking.update(node for node in surface(inputs(user)) if node.op == "scan" and node in lengths)
    for store in (node for node in hosted if node.op == "store"):
        reached = surface([store])
        scans = [node for node in reached if node.op == "scan" and node in lengths]
        if scans:
            fuses = len(scans) == 1 and store.axes == scans[0].axes and not spans(store) and "homes" not in store.attrs
            others = [node for node in running_along(reached, bound_axes(scans[0])) if node is not scans[0]]
            blocking.update(others if fuses else scans)
    chosen = {node for node in hosted if results.get(node, node) in blocking and node.type and is_storable(node.axes)}
    if chosen:
        send_to_memory(state, chosen)
        return True
    return _split(
        state, {n: length for n, length in lengths.items() if not running_along(surface(n.args), bound_axes(n))}
    )


def _split(state: PlanningState, lengths: dict[Node, int]) -> bool:
    """Cuts each node of `lengths` into windows of its length, and says whether there was any."""
    joined: dict[Node, list[Node]] = {}
    for block in list(host_blocks(state.body)):
        write = Writer()
        windows: Windows = {}
        for node in block.nodes:
            if node in lengths:
                window = window_of(state, node, lengths[node], windows, write)
                if node.op == "reduce":
                    _split_reduction(state, node, window, write)
                else:
                    joined[node] = _split_scan(state, node, window, write)
                continue
            if node.op == "result" and node.args[0] in joined:
                become(node, joined[node.args[0]][node.attrs["position"]])
            elif node.op == "store" and not spans(node):
                scans = (n for n in surface([node]) if n.op == "scan" and any(map(is_window, spans(n))))
                node.args += next(map(spans, scans), ())
            node.axes |= axes_of(node)
            write.nodes.append(node)
        block.nodes = write.nodes
    return bool(lengths)


def _split_reduction(state: PlanningState, node: Node, window: Node, write: Writer) -> None:
    """Stores the result of each part, and turns `node` into their reduction."""
    (part,), kind, value = window.axes - node.axes, node.attrs["kind"], node.args[0]
    axes = partial_axes(state, node, part)

    def partial(kind: str, like: Node) -> Node:
        reduced = write.add("reduce", like.dtype, value, window, kind=kind, over=node.attrs["over"])
        reduced.at, reduced.name = node.at, node.name
        return through_memory(state, reduced, f"{node.name or kind}_parts", axes, write)

    final = partial(kind, node)
    if kind.startswith("arg"):
        # Each part also stores its extreme. The part with the best one wins, and the result is its position.
        extreme = {"max": "any", "min": "all"}[kind[3:]] if value.type == boolean else kind[3:]
        winner = write.add("reduce", i32, partial(extreme, value), kind=kind, over=(part,))
        write.redefine(node, write.load(final.attrs["tensor"], [winner if axis is part else axis for axis in axes]))
    else:
        write.redefine(node, write.add("reduce", node.dtype, final, kind=kind, over=(part,)))


def _split_scan(state: PlanningState, scan: Node, window: Node, write: Writer) -> list[Node]:
    """Writes a scan in three steps, and gives the nodes that replace its results.

    The first reduces each window to a total. The second scans those totals. The third scans each window again, and
    combines that with the running total of the windows before it.
    """
    (part,), (axis,) = window.axes, bound_axes(scan)
    axes, totals, one = partial_axes(state, scan, part), window_totals(state, scan, window, write), write.size(1)
    previous = write.add("sub", i32, write.index(part), one)
    running = [through_memory(state, value, "running", axes, write) for value in scan_like(scan, totals, part, write)]
    earlier = [write.load(each.attrs["tensor"], [previous if a is part else a for a in axes]) for each in running]
    local = scan_like(scan, scan.args, axis, write, window)
    copies = dict(zip(scan.body.params, earlier + local, strict=True))
    for old in scan.body.nodes:
        new = copies[old] = duplicate(old)
        new.args = tuple(copies.get(arg, arg) for arg in old.args)
        new.axes = axes_of(new)
        write.nodes.append(new)
    is_first = write.add("lt", boolean, write.index(part), one)
    pairs = zip(local, scan.body.results, strict=True)
    return [write.add("where", alone.dtype, is_first, alone, copies.get(after, after)) for alone, after in pairs]
