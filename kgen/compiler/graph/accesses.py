"""Queries about one call of a graph: where its loads and stores fall, and what kind of work it does."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kgen.compiler.planning.dataflow import INDEX_OPS, index_op
from kgen.compiler.planning.disjoint import are_disjoint, is_injective
from kgen.ir.graph import Call, Graph, View
from kgen.ir.index import Expr, at_most, product, total, variable
from kgen.ir.nodes import Axis, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import Tensor, dense_strides, indices, spans, stored
from kgen.ir.types import i32

_DEEPEST_INDEX = 8
"""How many ops deep an index is followed. Anything further counts as data."""
_PRODUCT_SIDE = 8
"""With fewer rows or columns than this, a sum of products behaves like a plain reduction."""
_LONG_AXIS = 1024
"""The length that is assumed for the axis of a `tiles` loop, which has no extent."""
_MAP_OPS = frozenset({"const", "size", "scalar", "index", "load", "store", "assert", *POINTWISE})


def is_map(call: Call) -> bool:
    """Whether a call is only pointwise work, with no reduction, loop or scan, and no load of what it has stored."""
    return is_inlinable(call) and all(node.op != "reduce" for node in call.nodes)


def is_inlinable(call: Call) -> bool:
    """Whether a call's values can be computed at any position, inside another call.

    They can if it has only pointwise work and whole reductions, and loads nothing that it has stored.
    """
    stored_so_far = set()
    for node in call.nodes:
        if node.op not in _MAP_OPS and node.op != "reduce":
            return False
        if node.op == "load" and node.attrs["tensor"] in stored_so_far:
            return False
        if node.op == "store":
            stored_so_far.add(node.attrs["tensor"])
    return True


def points(graph: Graph, axes: frozenset[Axis]) -> int:
    """The typical number of points that some axes span."""
    return graph.size([Expr(_LONG_AXIS) if axis.extent is None else axis.extent for axis in axes])


def products(graph: Graph, call: Call) -> list[Node]:
    """A call's matrix products: its sums of two factors that each have many positions which the other lacks."""
    found = []
    for node in call.nodes:
        if node.op == "reduce" and node.attrs["kind"] == "sum" and node.args[0].op == "mul":
            left, right = (factor.axes for factor in node.args[0].args)
            if min(points(graph, left - right), points(graph, right - left)) >= _PRODUCT_SIDE:
                found.append(node)
    return found


def accesses(call: Call, op: str, tensor: Tensor) -> list[Node]:
    """A call's loads of one tensor, or its stores, as `op` says."""
    return [node for node in call.nodes if node.op == op and node.attrs["tensor"] is tensor]


def _position(axis: Axis) -> Expr | None:
    """The position along an axis as a variable, or None if the axis has no extent."""
    return None if axis.extent is None else variable(f"#{axis.number}", 0, max(axis.extent.high - 1, 0))


def _index_expression(node: Node, depth: int = _DEEPEST_INDEX) -> Expr | None:
    """An index in the index algebra, with a variable for each axis, or None if it is data.

    An axis of extent 1 drops out.
    """
    if node.op == "index":
        return _position(node.attrs["axis"])
    if node.type != i32 or depth == 0:
        return None
    if node.op in ("const", "size"):
        value: Expr = node.attrs["expr"] if node.op == "size" else Expr(node.attrs["value"])
        return value
    if node.op not in INDEX_OPS:
        return None
    operands = [each for arg in node.args if (each := _index_expression(arg, depth - 1)) is not None]
    return index_op(node.op, operands) if len(operands) == len(node.args) else None


def bare_axis(index: Node) -> Axis | None:
    """The axis whose position an index always equals. None if there is none, or if its extent is 1."""
    value = _index_expression(index)
    if value is None:
        return None
    return next((axis for axis in index.axes if axis.extent != 1 and value == _position(axis)), None)


def is_plain(access: Node) -> bool:
    """Whether a load or store has no fill or mask, and is proved to stay inside its tensor."""
    tensor = access.attrs["tensor"]
    if access.op == "load" and len(access.args) > len(tensor.shape):
        return False
    if access.op == "store" and (stored(access)[1].attrs.get("value") is not True or spans(access)):
        return False
    for index, extent in zip(indices(access), tensor.shape, strict=True):
        value, axis = _index_expression(index), bare_axis(index)
        is_whole = axis is not None and axis.extent == extent
        if not is_whole and (value is None or value.low < 0 or not at_most(value + 1, extent)):
            return False
    return True


def whole_axes(access: Node) -> list[Axis | None] | None:
    """The axis of each dimension, if an access takes each element of its tensor once. Otherwise None.

    A dimension of extent 1 has None in place of an axis.
    """
    if not is_plain(access):
        return None
    axes = [bare_axis(index) for index in indices(access)]
    extents = tuple(Expr(1) if axis is None else axis.extent for axis in axes)
    named = [axis for axis in axes if axis]
    return axes if extents == access.attrs["tensor"].shape and len(set(named)) == len(named) else None


def covering_stores(call: Call, tensor: Tensor) -> list[Node]:
    """The stores to a tensor, if together they set each element exactly once. Otherwise none."""
    stores = accesses(call, "store", tensor)
    top_level = set(call.function.body.nodes)
    for store in stores:
        is_set = store in top_level and store.attrs["mode"] == "set"
        if not (is_set and is_plain(store) and (_takes_all_axes(store) or is_injective(store))):
            return []
    count = total(product(axis.extent for axis in store.axes if axis.extent is not None) for store in stores)
    are_apart = all(are_disjoint(a, b) for a, b in itertools.combinations(stores, 2))
    return stores if are_apart and count == tensor.size else []


def _takes_all_axes(store: Node) -> bool:
    """Whether each axis of a store, but for those of extent 1, indexes a whole dimension."""
    return {axis for axis in store.axes if axis.extent != 1} <= set(whole_axes(store) or ())


class BufferWindow(NamedTuple):
    """A view, described along its buffer's own dimensions and not by flat strides.

    Along dimension `d` of the buffer, the index is `starts[d]`, plus the view's index along `own` times `step` for each
    `(own, step)` in `terms[d]`. For example, `x.T[1:, ::2]` is `x[2 * j, 1 + i]`, so its starts are `[0, 1]` and its
    terms are `[[(1, 2)], [(0, 1)]]`.
    """

    starts: list[Expr]
    terms: list[list[tuple[int, int]]]


def window_of(view: View) -> BufferWindow | None:
    """A view as a `BufferWindow`. None if one of its dimensions may run across several of the buffer's."""
    shape, offset = view.buffer.shape, view.offset
    dimensions = [(d, stride) for d, stride in enumerate(dense_strides(shape)) if shape[d] != 1]
    if view.dtype != view.buffer.dtype or 0 in shape:
        return None
    window = BufferWindow([Expr(0) for _ in shape], [[] for _ in shape])
    for d, stride in dimensions:
        window.starts[d] = offset // stride if stride.literal else Expr(ratio(offset, stride))
        offset -= window.starts[d] * stride
    for own, (extent, own_stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if extent == 1 or own_stride == 0:
            continue
        d, step = next(((d, step) for d, stride in dimensions if (step := ratio(own_stride, stride))), (0, 0))
        if not step:
            return None
        window.terms[d].append((own, step))
    for start, terms, extent in zip(window.starts, window.terms, shape, strict=True):
        lowest = start + total((view.shape[own] - 1) * step for own, step in terms if step < 0)
        highest = start + total((view.shape[own] - 1) * step for own, step in terms if step > 0)
        if not (at_most(0, lowest) and at_most(highest + 1, extent)):
            return None
    return window if offset == 0 else None


def ratio(a: Expr, b: Expr) -> int:
    """The integer that `b` must be multiplied by to give `a`, or 0 if there is none."""
    top, bottom = (value.terms[0][1] if value.terms else value.constant for value in (a, b))
    return top // bottom if bottom and b * (top // bottom) == a else 0


def is_rearrangement(view: View, window: BufferWindow) -> bool:
    """Whether a view holds each element of its buffer exactly once, as a transpose or a split of dimensions does."""
    for start, terms, extent in zip(window.starts, window.terms, view.buffer.shape, strict=True):
        covered = Expr(1)
        for own, step in sorted(terms, key=lambda term: term[1]):
            if covered != step:
                return False
            covered *= view.shape[own]
        if start != 0 or covered != extent:
            return False
    return sum(map(len, window.terms)) == sum(extent != 1 for extent in view.shape)
