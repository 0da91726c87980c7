"""Splits long reductions and scans that would leave most of the device idle.

Each part of the long axis is a window. One dispatch reduces the windows, and another combines them in a fixed
order, so no workgroup ever waits for another.
"""

import math

from kgen.compiler.planning.dataflow import HEAVY, become, cone, duplicate, host_blocks, inputs, surface
from kgen.compiler.planning.materialize import send_to_memory
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.split_wide_statements import bindable_window
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable
from kgen.compiler.planning.strides import memory_order, traffic
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, ceil_div, product
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.tensor import axes_of, bound_axes, spans
from kgen.ir.types import boolean, i32

_COLUMNS_A_GROUP = 128
"""The outputs that one workgroup takes, in a reduction across memory."""
_PRODUCT_TILE = 64
"""The side of the smallest tile at which a product runs well."""
_MOST_PARTIALS = 2**24
"""So that the partial results fit one binding on any device."""

Windows = dict[tuple[tuple[Axis, ...], int], Node]


def _window_length(state: PlanningState, node: Node) -> int | None:
    """The length of the parts that a reduction or scan is best cut into, if it is."""
    over = bound_axes(node)
    if node.op not in ("reduce", "scan") or spans(node) or not is_storable([*node.axes, *over]):
        return None
    length, outputs = state.points(over), state.points(node.axes - set(over))
    bindable = bindable_window(state, node)
    sizes = state.sizes
    if length < 4 * sizes.column_window[0]:
        return bindable
    moved = traffic(state, surface(node.args))
    if found := find_product(state, node):
        shortest, longest = sizes.product_window
        sides = [state.points(found.rows), state.points(found.columns)]
        groups = outputs // math.prod(sides) * math.prod(-(-side // _PRODUCT_TILE) for side in sides)
        parts = 2 * state.units // groups if groups <= state.units // 2 and length >= 8 * shortest else 1
    elif not moved or moved.most_common(1)[0][0] in over or outputs < 8:
        shortest, longest = sizes.row_window
        parts = length if outputs < 2 * state.units and length > 4 * shortest else 1
        if node.op == "reduce" and length >= shortest * shortest:
            shortest *= 2  # The partial results then fit one window.
    else:
        shortest, longest = sizes.column_window
        parts = sizes.split_groups * state.units // -(-outputs // _COLUMNS_A_GROUP)
        parts = parts if parts >= 4 and length * outputs >= sizes.split_points else 1
    if parts <= 1 and length <= longest:
        return bindable
    window = min(longest, max(shortest, 1 << (length // max(parts, 1) - 1).bit_length()))
    window = max(window, 1 << ((length * outputs - 1) // _MOST_PARTIALS).bit_length())
    window = min(window, bindable or window)
    return window if window < length else None


def split_long(state: PlanningState) -> bool:
    """Splits each long reduction and scan once. True if there was one; the new, shorter ones may need it again."""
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
            fuses = len(scans) == 1 and store.axes == scans[0].axes and not spans(store)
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
    windows: Windows = {}
    joined: dict[Node, list[Node]] = {}
    for block in list(host_blocks(state.body)):
        write = Writer()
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
            elif node.op == "store" and (scans := [n for n in surface([node]) if n.op == "scan" and _is_windowed(n)]):
                node.args += () if spans(node) else spans(scans[0])
            node.axes |= axes_of(node)
            write.nodes.append(node)
        block.nodes = write.nodes
    return bool(lengths)


def _is_windowed(scan: Node) -> bool:
    return any("length" in span.attrs for span in spans(scan))


def _window(state: PlanningState, node: Node, length: int, known: Windows, write: Writer) -> Node:
    """Reductions that are cut alike get the same window, so that they can share a dispatch."""
    over = bound_axes(node)
    if node.attrs["kind"] not in ("argmax", "argmin"):
        over = memory_order(state, over, surface(node.args))
    if (over, length) not in known:
        total = product(map(extent_of, over))
        part = write.index(state.axis("part", ceil_div(total, length)))
        start = write.add("mul", i32, part, write.size(Expr(length)))
        stop = write.add("minimum", i32, write.add("add", i32, start, write.size(Expr(length))), write.size(total))
        known[over, length] = write.add("span", None, start, stop, over=over, length=length)
    return known[over, length]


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
    (part,), kind, value = window.axes, node.attrs["kind"], node.args[0]
    axes = _partial_axes(state, node, part)

    def partial(kind: str, like: Node) -> Node:
        home = state.scratch_over(f"{node.name or kind}_parts", like.dtype, axes)
        write.store(home, axes, write.add("reduce", like.dtype, value, window, kind=kind, over=node.attrs["over"]))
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
