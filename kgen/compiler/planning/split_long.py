"""Splits long reductions and scans that would leave most of the device idle.

Each part of the long axis is a window. One dispatch reduces the windows, and another combines them in a fixed
order, so no workgroup ever waits for another. Where a span limits the axis, the device works out its equal shares.
"""

import math
from typing import NamedTuple

from kgen.compiler.planning.dataflow import (
    HEAVY,
    become,
    cone,
    duplicate,
    host_blocks,
    inputs,
    is_part_of_axis,
    surface,
)
from kgen.compiler.planning.decisions import Topic
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.products import find_product, shortest_side
from kgen.compiler.planning.split_wide_statements import bindable_window
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import memory_order, traffic
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, ceil_div, product
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import axes_of, bound_axes, spans
from kgen.ir.types import boolean, i32

_COLUMNS_A_GROUP = 128
"""The outputs that one workgroup takes, in a reduction across memory."""
_PRODUCT_TILE = 64
"""The side of the smallest tile at which a product runs well."""
_MOST_PARTIALS = 2**24
"""So that the partial results fit one binding on any device."""

_SHARE_MULTIPLE = 32
"""The shares of a span are multiples of this, so that few tiles overhang."""
_MORE_PARTS = 4
"""How many times the parts of the first guess are tried next."""

_SPLITS = Topic("{} is split into parts, which a second dispatch combines", "{} is not split")
_FINER = Topic("{} gets four times the usual number of parts", "{} gets the usual number of parts")

Windows = dict[tuple[tuple[Axis, ...], tuple[Node, ...], int], Node]


class _Split(NamedTuple):
    """The parts that would fill the device, and the limits of their length."""

    parts: int
    shortest: int
    longest: int
    is_starved: bool
    """There is so little else to share out that more parts might pay."""


def _can_split(node: Node) -> bool:
    if node.op not in ("reduce", "scan") or not is_storable(node.axes):
        return False
    if node.op == "reduce" and len(spans(node)) == 1:
        (span,) = spans(node)
        return span.op == "span" and not is_part_of_axis(span) and span.axes <= node.axes
    return not spans(node) and is_storable(bound_axes(node))


def _first_guess(state: PlanningState, node: Node, length: int, outputs: int) -> _Split:
    sizes, units = state.sizes, state.units
    moved = traffic(state, surface(node.args))
    if found := find_product(state, node):
        shortest, longest = sizes.product_window
        sides = [state.points(found.rows), state.points(found.columns)]
        groups = outputs // math.prod(sides) * math.prod(-(-side // _PRODUCT_TILE) for side in sides)
        units_of_type = (unit for unit in state.target.matrix_units if unit.operand == found.narrow_type)
        on_matrices = next(units_of_type, None) if state.machine.matrix_lanes else None
        if on_matrices and _slices_suffice(state, on_matrices, length, outputs):
            return _Split(1, shortest, longest, is_starved=False)
        parts = 2 * units // groups if groups <= units // 2 and length >= 8 * shortest else 1
        if not on_matrices and 2 * units < groups <= 3 * units + units // 8 and length >= 8 * shortest:
            parts = 2  # The best tiles are twice that size, and would give some units two of them and the rest one.
        return _Split(parts, shortest, longest, is_starved=groups <= 2 * units)
    if not moved or moved.most_common(1)[0][0] in bound_axes(node) or outputs < 8:
        shortest, longest = sizes.row_window
        parts = length if outputs < 2 * units and length > 4 * shortest else 1
        if node.op == "reduce" and length >= shortest * shortest:
            shortest *= 2  # The partial results then fit one window.
        return _Split(parts, shortest, longest, is_starved=outputs < sizes.split_groups * units)
    parts = sizes.split_groups * units // -(-outputs // _COLUMNS_A_GROUP)
    is_worthwhile = parts >= 4 and length * outputs >= sizes.split_points
    return _Split(parts if is_worthwhile else 1, *sizes.column_window, is_starved=parts > 0)


def _slices_suffice(state: PlanningState, unit: MatrixUnit, length: int, outputs: int) -> bool:
    """Whether a product on matrix units ends sooner if each workgroup cuts its sum into slices by itself."""
    side = max(math.isqrt(outputs // state.units), unit.c.rows)
    return not unit.is_opaque and side * length <= state.sizes.sliced_points


def _window_length(state: PlanningState, node: Node) -> int | None:
    """The length of the parts that a reduction or scan is best cut into, if it is."""
    if not _can_split(node):
        return None
    over = bound_axes(node)
    length, outputs = state.points(over), state.points(node.axes - set(over))
    bindable = None if spans(node) else bindable_window(state, node)
    if length < 4 * state.sizes.column_window[0]:
        return bindable
    parts, shortest, longest, is_starved = _first_guess(state, node, length, outputs)
    splits = parts > 1 or length > longest
    if is_starved and 2 * shortest <= length <= longest:
        splits = state.decisions.decide(_SPLITS, node, splits)
    if not splits:
        return bindable
    parts = parts if parts > 1 or length > longest else _MORE_PARTS
    if is_starved and length // max(parts, 1) > shortest:
        parts *= _MORE_PARTS if state.decisions.decide(_FINER, node, _has_small_tiles(state, node, outputs)) else 1
    window = 1 << (length // max(parts, 1) - 1).bit_length()
    if find_product(state, node):
        # Each part is a few long workgroups, so their number must match the compute units closely.
        window = -(-length // (max(parts, 1) * shortest)) * shortest
    window = min(longest, max(shortest, window))
    window = max(window, 1 << ((length * outputs - 1) // _MOST_PARTIALS).bit_length())
    window = min(window, bindable or window)
    return window if window < length else None


def _has_small_tiles(state: PlanningState, node: Node, outputs: int) -> bool:
    """Whether a product has so few results that each workgroup is a subgroup or two, as a filter's gradient has."""
    found = find_product(state, node)
    return found is not None and shortest_side(state, found) < _PRODUCT_TILE and outputs < 2 * _PRODUCT_TILE**2


def split_long(state: PlanningState) -> bool:
    """Splits each long reduction and scan once. True if there was one; the new, shorter ones may need it again.

    It needs `materialize` to have run, and leaves values that it must run on again.
    """
    hosted = [node for block in host_blocks(state.body) for node in block.nodes]
    lengths = {node: length for node in hosted if (length := _window_length(state, node))}
    if not lengths:
        return False
    # Inside a window, nothing else can run along the whole of its axes.
    results = {node: node.args[0] for node in hosted if node.op == "result"}
    blocking = {inner for node in lengths for inner in _along(surface(node.args), bound_axes(node))}
    for user in (node for node in hosted if node.op in HEAVY):
        # Only a store can take a scan's window for its own.
        blocking.update(node for node in surface(inputs(user)) if node.op == "scan" and node in lengths)
    for store in (node for node in hosted if node.op == "store"):
        reached = surface([store])
        scans = [node for node in reached if node.op == "scan" and node in lengths]
        if scans:
            fuses = len(scans) == 1 and store.axes == scans[0].axes and not spans(store) and "homes" not in store.attrs
            others = [node for node in _along(reached, bound_axes(scans[0])) if node is not scans[0]]
            blocking.update(others if fuses else scans)
    chosen = {node for node in hosted if results.get(node, node) in blocking and node.type and is_storable(node.axes)}
    if chosen:
        send_to_memory(state, chosen)
        return True
    return _split(state, {n: length for n, length in lengths.items() if not _along(surface(n.args), bound_axes(n))})


def _along(nodes: list[Node], axes: tuple[Axis, ...]) -> list[Node]:
    """The heavy ones of `nodes` that run along any of `axes`, at any depth."""
    heavy = [node for node in nodes if node.op == "reduce" or node.block]
    return [node for node in heavy if any(set(bound_axes(inner)) & set(axes) for inner in cone([node]))]


def _split(state: PlanningState, lengths: dict[Node, int]) -> bool:
    """Cuts each node into windows of its length."""
    joined: dict[Node, list[Node]] = {}
    for block in list(host_blocks(state.body)):
        write = Writer()
        windows: Windows = {}
        for node in block.nodes:
            if node in lengths:
                window = _window(state, node, lengths[node], windows, write)
                if node.op == "reduce":
                    _split_reduction(state, node, window, write)
                else:
                    joined[node] = _split_scan(state, node, window, write)
                continue
            if node.op == "result" and node.args[0] in joined:
                become(node, joined[node.args[0]][node.attrs["position"]])
            elif node.op == "store" and not spans(node):
                scans = (n for n in surface([node]) if n.op == "scan" and _is_windowed(n))
                node.args += next(map(spans, scans), ())
            node.axes |= axes_of(node)
            write.nodes.append(node)
        block.nodes = write.nodes
    return bool(lengths)


def _is_windowed(scan: Node) -> bool:
    return any("length" in span.attrs for span in spans(scan))


def _window(state: PlanningState, node: Node, length: int, known: Windows, write: Writer) -> Node:
    """Reductions that are cut alike get the same window, so that they can share a dispatch."""
    over, limits = bound_axes(node), spans(node)
    if node.attrs["kind"] not in ("argmax", "argmin"):
        over = memory_order(state, over, surface(node.args))
    if (over, limits, length) in known:
        return known[over, limits, length]
    if limits:
        window = share_of(state, limits[0], -(-state.points(over) // length), write)
    else:
        total = product(map(extent_of, over))
        part = write.index(state.axis("part", ceil_div(total, length)))
        start = write.add("mul", i32, part, write.size(Expr(length)))
        stop = write.add("minimum", i32, write.add("add", i32, start, write.size(Expr(length))), write.size(total))
        window = write.add("span", None, start, stop, over=over, length=length)
    known[over, limits, length] = window
    return window


def share_of(state: PlanningState, span: Node, parts: int, write: Writer) -> Node:
    """One of so many equal `parts` of a span, along a new axis. The last ones may be short, or empty."""

    def op(name: str, a: Node, b: Node | int) -> Node:
        return write.add(name, i32, a, b if isinstance(b, Node) else write.size(Expr(b)))

    start, stop = span.args
    length = op("sub", op("maximum", stop, start), start)
    each = op("mul", op("add", op("floordiv", op("sub", length, 1), parts * _SHARE_MULTIPLE), 1), _SHARE_MULTIPLE)
    before = op("minimum", op("mul", write.index(state.axis("part", Expr(parts))), each), length)
    first = op("add", start, before)
    last = op("add", first, op("minimum", op("sub", length, before), each))
    return write.add("span", None, first, last, over=span.attrs["over"], parts=parts)


def _partial_axes(state: PlanningState, node: Node, part: Axis) -> tuple[Axis, ...]:
    """Parts lie in memory as the axis that they cut does, so that both dispatches read well."""
    reached = surface(node.args)
    kept = memory_order(state, node.axes - set(bound_axes(node)), reached)
    moved = traffic(state, reached)
    if found := find_product(state, node):
        return (part, *sorted(in_order(kept), key=lambda axis: (axis in found.columns, axis in found.rows)))
    fastest = moved.most_common(1)[0][0] if moved else None
    return (part, *sorted(kept, key=lambda axis: axis is fastest)) if fastest in kept else (*kept, part)


def _split_reduction(state: PlanningState, node: Node, window: Node, write: Writer) -> None:
    """Stores the result of each part, and turns `node` into their reduction."""
    (part,), kind, value = window.axes - node.axes, node.attrs["kind"], node.args[0]
    axes = _partial_axes(state, node, part)

    def partial(kind: str, like: Node) -> Node:
        home = state.scratch_over(f"{node.name or kind}_parts", like.dtype, axes)
        reduced = write.add("reduce", like.dtype, value, window, kind=kind, over=node.attrs["over"])
        reduced.at, reduced.name = node.at, node.name
        write.store(home, axes, reduced)
        return write.load(home, axes)

    final = partial(kind, node)
    if kind.startswith("arg"):
        extreme = {"max": "any", "min": "all"}[kind[3:]] if value.type == boolean else kind[3:]
        winner = write.add("reduce", i32, partial(extreme, value), kind=kind, over=(part,))
        become(node, write.load(final.attrs["tensor"], [winner if axis is part else axis for axis in axes]))
    else:
        become(node, write.add("reduce", node.dtype, final, kind=kind, over=(part,)))
    write.nodes[-1] = node


def _copy_of(combine: Block) -> Block:
    """A scan's block, for another scan."""
    copies = {old: duplicate(old) for old in (*combine.params, *combine.nodes)}
    for new in copies.values():
        new.args = tuple(copies.get(arg, arg) for arg in new.args)
    results = tuple(copies.get(result, result) for result in combine.results)
    return Block([copies[node] for node in combine.nodes], tuple(copies[param] for param in combine.params), results)


def _split_scan(state: PlanningState, scan: Node, window: Node, write: Writer) -> list[Node]:
    """Reduces each window, scans those totals, then scans each window again from the total before it."""
    (part,), (axis,), kind, values = window.axes, bound_axes(scan), scan.attrs["kind"], scan.args
    axes = _partial_axes(state, scan, part)

    def scanned(operands: list[Node], over: Axis, *limits: Node) -> list[Node]:
        node = write.add("scan", None, *operands, *limits, over=(over,), kind=kind)
        node.block = _copy_of(scan.body)
        results = [write.add("result", v.dtype, node, position=n) for n, v in enumerate(values)]
        for result in results:
            result.axes = node.axes
        return results

    def through_memory(value: Node, hint: str, *rest: Node) -> Node:
        home = state.scratch_over(hint, value.dtype, axes)
        write.store(home, axes, value, *rest)
        return write.load(home, axes)

    one = write.size(Expr(1))
    if kind:
        total = write.add("reduce", values[0].dtype, values[0], window, kind=kind, over=(axis,))
        totals = [through_memory(total, "totals")]
    else:
        is_last = write.add("eq", boolean, write.add("add", i32, write.index(axis), one), window.args[1])
        totals = [through_memory(v, "totals", is_last, window) for v in scanned(list(values), axis, window)]
    previous = write.add("sub", i32, write.index(part), one)
    homes = [through_memory(v, "running").attrs["tensor"] for v in scanned(totals, part)]
    earlier = [write.load(home, [previous if a is part else a for a in axes]) for home in homes]
    local = scanned(list(values), axis, window)
    copies = dict(zip(scan.body.params, earlier + local, strict=True))
    for old in scan.body.nodes:
        new = copies[old] = duplicate(old)
        new.args = tuple(copies.get(arg, arg) for arg in old.args)
        new.axes = axes_of(new)
        write.nodes.append(new)
    is_first = write.add("lt", boolean, write.index(part), one)
    pairs = zip(local, scan.body.results, strict=True)
    return [write.add("where", alone.dtype, is_first, alone, copies.get(after, after)) for alone, after in pairs]
