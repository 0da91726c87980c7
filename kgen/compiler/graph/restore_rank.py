"""Splits the axes of a call that takes a buffer flattened, so that it sees the dimensions which the producer had.

Pointwise ops flatten their operands, so that one kernel serves every rank, and `reshape` merges dimensions too. So a
`relu` after a convolution is recorded with one axis. It needs four to become that convolution's epilogue.
"""

import dataclasses

from kgen.compiler.graph.accesses import is_inlinable, products
from kgen.compiler.graph.splicing import Splice
from kgen.ir.graph import Buffer, Call, Graph, View
from kgen.ir.index import Expr, at_most
from kgen.ir.nodes import Axis, Node, walk
from kgen.ir.tensor import Tensor, dense_strides, indices
from kgen.ir.types import i32


def restore_rank(graph: Graph) -> None:
    """Splits the axes of each call, and gives each buffer the shape in which its producer stores it.

    It goes forwards, so finer dimensions pass along a chain of calls.
    """
    made: set[Buffer] = set()
    calls = []
    for call in graph.calls:
        if call.runner:
            calls.append(call)
            continue
        if is_inlinable(call) and not products(graph, call):
            while split := _wanted_split(call, made):
                call = _with_split(call, *split)
        for tensor, buffer in zip(call.function.returns, call.results, strict=True):
            buffer.shape = tensor.shape
        made.update(call.results)
        calls.append(call)
    graph.calls = calls


def _wanted_split(call: Call, made: set[Buffer]) -> tuple[Axis, list[Expr]] | None:
    """An axis of a call that runs across several dimensions of a buffer and can be split, with their extents."""
    for node in call.nodes:
        view = call.views.get(node.attrs["tensor"]) if node.op in ("load", "store") else None
        if view is None or not (view.buffer in made or view.buffer.role in ("scratch", "result")):
            continue
        for dimension, index in enumerate(indices(node)):
            extents = _spanned(view, dimension) if index.op == "index" else []
            if len(extents) > 1 and _can_split(call, index.attrs["axis"]):
                return index.attrs["axis"], extents
    return None


def _spanned(view: View, dimension: int) -> list[Expr]:
    """The extents of the buffer's dimensions that one dimension of a view runs across.

    Only the first may be partial.
    """
    shape, length = view.buffer.shape, view.shape[dimension]
    extents: list[Expr] = []
    covered = Expr(1)
    for extent, stride in reversed(list(zip(shape, dense_strides(shape), strict=True))):
        if extent == 1 or not (extents or stride == view.strides[dimension]):
            continue
        if covered * extent == length:
            return [extent, *extents]
        if covered.literal and length.divisible_by(covered.literal) and at_most(length, covered * extent):
            return [length // covered.literal, *extents]
        extents.insert(0, extent)
        covered *= extent
    return []


def _dimensions_along(call: Call, axis: Axis) -> set[tuple[Tensor, int]]:
    """Each tensor and dimension that an axis indexes."""
    return {
        (node.attrs["tensor"], dimension)
        for node in call.nodes
        if node.op in ("load", "store")
        for dimension, index in enumerate(indices(node))
        if index.op == "index" and index.attrs["axis"] is axis
    }


def _can_split(call: Call, axis: Axis) -> bool:
    """Whether an axis is used only as the index of whole dimensions, which nothing else indexes."""
    dimensions = _dimensions_along(call, axis)
    for node in call.nodes:
        tensor = node.attrs.get("tensor")
        for position, arg in enumerate(node.args):
            is_axis = arg.op == "index" and arg.attrs["axis"] is axis
            if is_axis != ((tensor, position) in dimensions):
                return False
    return all(tensor.shape[dimension] == axis.extent for tensor, dimension in dimensions)


def _with_split(original: Call, old: Axis, extents: list[Expr]) -> Call:
    """A copy of a call in which the axis `old`, and each dimension along it, is split into these `extents`."""
    splice = Splice()
    part = splice.part(original)
    part.copy_all()
    call, axis, axes = splice.finish(), part.axes[old], list(part.axes.values())
    dimensions = _dimensions_along(call, axis)
    parts = [Axis(axis.number + n, f"{axis.name}{n}", extent) for n, extent in enumerate(extents)]
    for later in axes[axes.index(axis) + 1 :]:
        later.number += len(parts) - 1
    positions = [Node("index", i32, attrs={"axis": part}, axes=frozenset([part])) for part in parts]
    body = call.function.body
    body.nodes = positions + [node for node in body.nodes if node.attrs.get("axis") is not axis]
    for node in walk(body):
        node.args = tuple(new for arg in node.args for new in (positions if arg.attrs.get("axis") is axis else [arg]))
        if axis in node.axes:
            node.axes = node.axes - {axis} | set(parts)
        if "over" in node.attrs:
            node.attrs["over"] = tuple(new for own in node.attrs["over"] for new in (parts if own is axis else [own]))
    views = dict(call.views)
    for tensor, dimension in sorted(dimensions, key=lambda pair: -pair[1]):
        tensor.shape = (*tensor.shape[:dimension], *extents, *tensor.shape[dimension + 1 :])
        if view := views.get(tensor):
            steps = [view.strides[dimension] * stride for stride in dense_strides(extents)]
            strides = (*view.strides[:dimension], *steps, *view.strides[dimension + 1 :])
            views[tensor] = dataclasses.replace(view, shape=tensor.shape, strides=strides)
    pairs = zip(call.function.params, call.args, strict=True)
    return dataclasses.replace(call, args=tuple(views[p] if isinstance(p, Tensor) else arg for p, arg in pairs))
