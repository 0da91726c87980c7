"""Chooses the order of the dimensions in the buffers that a graph makes, and repacks weights to match.

A product loads whole vectors only if its sum runs along memory. In a convolution on `[batch, channels, rows, columns]`
it does not, so the image is stored with its channels last, and the filter is copied once into the same order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

from kgen.compiler.graph.accesses import accesses, bare_axis, points, products, window_of
from kgen.compiler.graph.bind import copying
from kgen.compiler.graph.hoist_constants import is_constant
from kgen.compiler.graph.splicing import Splice
from kgen.ir.graph import Buffer, Call, Graph, View
from kgen.ir.index import Expr, total
from kgen.ir.nodes import Axis, Node
from kgen.ir.target import Target
from kgen.ir.tensor import Tensor, dense_strides, indices

_VECTOR_BYTES = 16


class _Preference(NamedTuple):
    """A product that would be faster with `axis` as the last dimension of both its loads, `image` and `weight`."""

    call: Call
    product: Node
    axis: Axis
    image: Node
    weight: Node


def lay_out(graph: Graph, target: Target) -> None:
    """Moves one dimension to the end in each scratch buffer and each weight that a product would read faster that way.

    It runs after fusion, when few buffers are left. Arguments and results keep their order.
    """
    preferences = [
        preference for call in graph.calls if not is_constant(call) for preference in _preferences(graph, call)
    ]
    if not preferences:
        return
    movable = _movable(graph)
    last: dict[Buffer, int] = {}
    """The buffers that change, each with the dimension that goes last."""
    for preference in preferences:
        if (found := _dimension_along(preference.call, preference.image, preference.axis)) and found[0] in movable:
            last.setdefault(*found)
    _spread(graph, last, movable)
    repacked: dict[Call, dict[Tensor, int]] = {}
    for preference in preferences:
        found = _dimension_along(preference.call, preference.image, preference.axis)
        is_large = points(graph, preference.product.args[0].axes) >= target.machine.sizes.repack_products
        # For a large product on matrix units, the plan copies the image into that order by itself.
        if (found and last.get(found[0]) == found[1]) or (is_large and target.matrix_units):
            dimension = [bare_axis(index) for index in indices(preference.weight)].index(preference.axis)
            repacked.setdefault(preference.call, {})[preference.weight.attrs["tensor"]] = dimension
    graph.calls = _Rewriter(last).calls(graph.calls, repacked)


def _preferences(graph: Graph, call: Call) -> list[_Preference]:
    """The preference of each product in a call that multiplies a weight by an image, and sums over its channels."""
    if call.runner:
        return []
    found = []
    for product in products(graph, call):
        loads = [factor.args[0] if factor.op == "cast" else factor for factor in product.args[0].args]
        views = [call.views.get(load.attrs["tensor"]) if load.op == "load" else None for load in loads]
        are_weights = [view is not None and view.buffer.role in ("weight", "constant") for view in views]
        if None in views or sum(are_weights) != 1:
            continue
        image, weight = loads[::-1] if are_weights[0] else loads
        own, others = ([bare_axis(index) for index in indices(load)] for load in (image, weight))
        lanes = _VECTOR_BYTES // image.dtype.itemsize
        # With one dimension after it, the image is a plain transposed matrix, whose rows are vectors too.
        shared = [axis for axis in own[:-2] if axis and axis in product.attrs["over"] and axis in others]
        fitting = [axis for axis in shared if axis.extent and axis.extent.divisible_by(lanes)]
        if fitting and not _has_symbols(call.views[weight.attrs["tensor"]]):
            found.append(
                _Preference(call, product, max(fitting, key=lambda a: points(graph, frozenset([a]))), image, weight)
            )
    return found


def _has_symbols(view: View) -> bool:
    return any(value.literal is None for value in (*view.shape, *view.strides, view.offset))


def _movable(graph: Graph) -> set[Buffer]:
    """The buffers whose dimensions may be reordered: scratch that a call makes, and whose every view is a window."""
    movable = {buffer for call in graph.calls for buffer in call.results if buffer.role == "scratch"}
    for call in graph.calls:
        if call.runner:
            movable -= {*call.reads, *call.results}
        movable -= {view.buffer for view in call.views.values() if window_of(view) is None}
    return movable


def _view_of(call: Call, access: Node) -> View | None:
    """The view that a load or store goes through. None for a tensor that the call makes only for itself."""
    tensor = access.attrs["tensor"]
    if tensor in call.function.returns:
        return call.results[call.function.returns.index(tensor)].whole
    return call.views.get(tensor)


def _dimension_along(call: Call, access: Node, axis: Axis) -> tuple[Buffer, int] | None:
    """The buffer of a load or store, and the dimension of it that `axis` runs along. None if there is none."""
    view = _view_of(call, access)
    window = window_of(view) if view else None
    if view is None or window is None:
        return None
    axes = [bare_axis(index) for index in indices(access)]
    dimensions = (d for d, terms in enumerate(window.terms) for own, step in terms if axes[own] is axis and step == 1)
    return next(((view.buffer, d) for d in dimensions), None)


def _spread(graph: Graph, last: dict[Buffer, int], movable: set[Buffer]) -> None:
    """Adds to `last` the other buffers that a call takes along the same axis as one in it, such as a residual."""
    users: dict[Buffer, list[Call]] = {}
    for call in graph.calls:
        if not call.runner:
            for buffer in (*call.reads, *call.results):
                users.setdefault(buffer, []).append(call)
    pending, alignments = list(last), functools.cache(_alignments)
    while pending:
        buffer = pending.pop()
        groups = (along for call in users[buffer] for along in alignments(call) if (buffer, last[buffer]) in along)
        for other, dimension in itertools.chain.from_iterable(groups):
            if other in movable and other not in last and len(other.shape) == len(buffer.shape):
                last[other] = dimension
                pending.append(other)


def _alignments(call: Call) -> list[list[tuple[Buffer, int]]]:
    """For each axis of a call, the buffers that it runs along, each with that dimension."""
    every = [node for node in call.nodes if node.op in ("load", "store")]
    axes = dict.fromkeys(axis for access in every for axis in map(bare_axis, indices(access)) if axis)
    return [[found for access in every if (found := _dimension_along(call, access, axis))] for axis in axes]


def _order(rank: int, last: int) -> list[int]:
    """The dimensions of a tensor, with `last` moved to the end."""
    return [*(d for d in range(rank) if d != last), last]


def _reordered(buffer: Buffer, last: int) -> tuple[Buffer, list[Expr]]:
    """A buffer like this one with a dimension moved to the end, and the stride that each old dimension has in it."""
    order = _order(len(buffer.shape), last)
    new = Buffer(buffer.dtype, tuple(buffer.shape[d] for d in order), buffer.role)
    return new, [dense_strides(new.shape)[order.index(d)] for d in range(len(order))]


class _Rewriter:
    """Rewrites calls to use the reordered buffers and the repacked weights.

    `last` has each buffer's new last dimension.
    """

    def __init__(self, last: dict[Buffer, int]) -> None:
        self._last = last
        self._new = {buffer: _reordered(buffer, dimension) for buffer, dimension in last.items()}
        self._packed: dict[tuple[View, int], View] = {}
        self._calls: list[Call] = []

    def calls(self, calls: list[Call], repacked: dict[Call, dict[Tensor, int]]) -> list[Call]:
        """Gives the rewritten calls.

        `repacked` has the weights of each call, with the dimension that should go last.
        """
        for call in calls:
            views = {tensor: self._moved(view) for tensor, view in call.views.items()}
            for tensor, dimension in repacked.get(call, {}).items():
                views[tensor] = self._repacked(views[tensor], dimension, call)
            if views != call.views or not self._last.keys().isdisjoint(call.results):
                pairs = zip(call.function.params, call.args, strict=True)
                args = tuple(views[param] if isinstance(param, Tensor) else arg for param, arg in pairs)
                call = self._storing_reordered(dataclasses.replace(call, args=args))
            self._calls.append(call)
        return self._calls

    def _moved(self, view: View) -> View:
        """The view that shows the same elements in the reordered buffer."""
        window = window_of(view) if view.buffer in self._new else None
        if window is None:
            return view
        buffer, steps = self._new[view.buffer]
        strides = [Expr(0)] * len(view.shape)
        for terms, stride in zip(window.terms, steps, strict=True):
            for own, step in terms:
                strides[own] = stride * step
        offset = total(start * stride for start, stride in zip(window.starts, steps, strict=True))
        return View(buffer, view.dtype, view.shape, tuple(strides), offset)

    def _storing_reordered(self, original: Call) -> Call:
        """A copy of a call that stores each of its reordered results in the new order."""
        splice = Splice()
        splice.part(original).copy_all()
        call = splice.finish()
        for tensor, buffer in zip(call.function.returns, call.results, strict=True):
            if buffer in self._last:
                order = _order(len(tensor.shape), self._last[buffer])
                for access in (*accesses(call, "load", tensor), *accesses(call, "store", tensor)):
                    access.args = (*(access.args[d] for d in order), *access.args[len(order) :])
                tensor.shape = self._new[buffer][0].shape
        return dataclasses.replace(call, results=tuple(self._new[b][0] if b in self._new else b for b in call.results))

    def _repacked(self, view: View, dimension: int, user: Call) -> View:
        """A view of a constant that holds the same tensor with `dimension` last.

        It also adds the call that fills that.
        """
        if view.strides[dimension] == 1:
            return view
        if (view, dimension) not in self._packed:
            buffer, strides = _reordered(Buffer(view.dtype, view.shape, "constant"), dimension)
            self._calls.append(copying(view, buffer, _order(len(view.shape), dimension), user.sources[:1]))
            self._packed[view, dimension] = View(buffer, view.dtype, view.shape, tuple(strides), Expr(0))
        return self._packed[view, dimension]
