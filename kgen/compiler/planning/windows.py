"""The pieces from which passes build a split: the windows of an axis, and the tensors of their partial results."""

from collections.abc import Sequence

from kgen.compiler.planning.dataflow import cone, duplicate, surface
from kgen.compiler.planning.products import find_product
from kgen.compiler.planning.state import PlanningState, extent_of
from kgen.compiler.planning.strides import memory_order, traffic
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr, ceil_div, product
from kgen.ir.nodes import Axis, Block, Node, in_order
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import boolean, divide_up, i32

_SHARE_MULTIPLE = 32
"""The shares of a span are multiples of this, so that few tiles overhang."""

Windows = dict[tuple[tuple[Axis, ...], tuple[Node, ...], int], Node]
"""The windows made so far, by the axes that they cut, the spans of those, and their length."""


def running_along(nodes: list[Node], axes: tuple[Axis, ...]) -> list[Node]:
    """The heavy nodes among `nodes` that run along any of `axes`, or that are computed from one that does."""
    heavy = [node for node in nodes if node.op == "reduce" or node.block]
    return [node for node in heavy if any(set(bound_axes(inner)) & set(axes) for inner in cone([node]))]


def window_of(state: PlanningState, node: Node, length: int, known: Windows, write: Writer) -> Node:
    """Writes the window or share for a node.

    Nodes that are cut alike get the same one, so they can share a dispatch.
    """
    over, limits = bound_axes(node), spans(node)
    if node.attrs["kind"] not in ("argmax", "argmin"):
        over = memory_order(state, over, surface(node.args))
    if (over, limits, length) in known:
        return known[over, limits, length]
    if limits:
        window = _share_of(state, limits[0], divide_up(state.points(over), length), write)
    else:
        total = product(map(extent_of, over))
        part = write.index(state.axis("part", ceil_div(total, length)))
        start = write.add("mul", i32, part, write.size(length))
        stop = write.add("minimum", i32, write.add("add", i32, start, write.size(length)), write.size(total))
        window = write.add("span", None, start, stop, over=over, length=length)
    known[over, limits, length] = window
    return window


def _share_of(state: PlanningState, span: Node, parts: int, write: Writer) -> Node:
    """Writes a span that is one of `parts` equal shares of another, along a new axis.

    The last may be short or empty.
    """

    op = write.index_op

    start, stop = span.args
    length = op("sub", op("maximum", stop, start), start)
    # The length of a share is `length / parts`, rounded up to a multiple.
    each = op("mul", op("add", op("floordiv", op("sub", length, 1), parts * _SHARE_MULTIPLE), 1), _SHARE_MULTIPLE)
    before = op("minimum", op("mul", write.index(state.axis("part", Expr(parts))), each), length)
    first = op("add", start, before)
    last = op("add", first, op("minimum", op("sub", length, before), each))
    return write.add("span", None, first, last, over=span.attrs["over"], parts=parts)


def partial_axes(state: PlanningState, node: Node, part: Axis) -> tuple[Axis, ...]:
    """The order of the axes in the tensor of partial results.

    The axis `part` takes the place that the axis which it cuts has in memory, so that both dispatches read well.
    """
    reached = surface(node.args)
    kept = memory_order(state, node.axes - set(bound_axes(node)), reached)
    moved = traffic(state, reached)
    if found := find_product(state, node):
        return (part, *sorted(in_order(kept), key=lambda axis: (axis in found.columns, axis in found.rows)))
    fastest = moved.most_common(1)[0][0] if moved else None
    return (part, *sorted(kept, key=lambda axis: axis is fastest)) if fastest in kept else (*kept, part)


def _copy_of(combine: Block) -> Block:
    """A copy of a scan's combining block, for use in another scan."""
    copies = {old: duplicate(old) for old in (*combine.params, *combine.nodes)}
    for new in copies.values():
        new.args = tuple(copies.get(arg, arg) for arg in new.args)
    results = tuple(copies.get(result, result) for result in combine.results)
    return Block([copies[node] for node in combine.nodes], tuple(copies[param] for param in combine.params), results)


def scan_like(
    scan: Node, operands: Sequence[Node], over: Axis, write: Writer, *limits: Node, is_total: bool = False
) -> list[Node]:
    """Writes a scan with the function of another, and gives its results.

    With `is_total`, the caller uses them only at the last position, so lowering need not get the others right.
    """
    node = write.add("scan", None, *operands, *limits, over=(over,), kind=scan.attrs["kind"])
    node.block, node.at = _copy_of(scan.body), scan.at
    if is_total:
        node.attrs["total"] = True
    results = [write.add("result", operand.dtype, node, position=n) for n, operand in enumerate(operands)]
    for result in results:
        result.axes = node.axes
    return results


def window_totals(state: PlanningState, scan: Node, window: Node, write: Writer) -> list[Node]:
    """Stores the values with which a scan of each window ends, and gives the loads of those."""
    (part,), (axis,), kind = window.axes, bound_axes(scan), scan.attrs["kind"]
    axes = partial_axes(state, scan, part)
    if kind:
        total = write.add("reduce", scan.args[0].dtype, scan.args[0], window, kind=kind, over=(axis,))
        return [through_memory(state, total, "totals", axes, write)]
    is_last = write.add("eq", boolean, write.index_op("add", write.index(axis), 1), window.args[1])
    results = scan_like(scan, scan.args, axis, write, window, is_total=True)
    homes = [state.scratch_over("totals", result.dtype, axes) for result in results]
    for home, result in zip(homes, results, strict=True):
        write.store(home, axes, result, is_last, window)
    return [write.load(home, axes) for home in homes]


def through_memory(state: PlanningState, value: Node, name: str, axes: tuple[Axis, ...], write: Writer) -> Node:
    """Stores a value in scratch that has its `axes` in this order, and gives a load of it."""
    home = state.scratch_over(name, value.dtype, axes)
    write.store(home, axes, value)
    return write.load(home, axes)
