"""Joins the calls that each fill a part of an empty buffer, as those of `concatenate` do, into one pointwise call.

That call makes the whole buffer, so it can be fused with the calls that read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kgen.compiler.graph.accesses import is_map, whole_axes, window_of
from kgen.compiler.graph.splicing import Splice
from kgen.ir.graph import Buffer, Call
from kgen.ir.index import Expr, at_most
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import stored
from kgen.ir.types import boolean

MOST_PARTS = 4
"""The most parts that are joined, since each element of the joined call loads from every part."""


class _Box(NamedTuple):
    """The box that one part sets. For each dimension of the buffer, it has a start, an extent, and the store's axis."""

    store: Node
    starts: list[Expr]
    extents: list[Expr]
    axes: list[Axis | None]


def joined(parts: Sequence[Call], buffer: Buffer) -> Call | None:
    """Makes the pointwise call that gives `buffer`. None unless the parts fill it in order, along one dimension."""
    boxes = [box for part in parts if (box := _box_of(part, buffer))]
    if not 1 < len(boxes) == len(parts) <= MOST_PARTS or (along := _joining_dimension(boxes, buffer)) is None:
        return None
    if len({part.function.fast_math for part in parts}) > 1:
        return None
    splice = Splice()
    sources = [splice.part(part) for part in parts]
    place = [
        splice.number(0) if extent == 1 else splice.index(splice.axis(f"d{d}", extent))
        for d, extent in enumerate(buffer.shape)
    ]
    values = []
    for source, box in zip(sources, boxes, strict=True):
        for node in source.call.function.body.nodes:
            if node.op == "assert":
                source.inline(node, {})
        # Outside its own range a part gives its nearest element, so it loads only what it did before.
        own = splice.clamped(splice.affine(-box.starts[along], [(place[along], 1)]), box.extents[along])
        positions = {axis: splice.number(0) for axis in box.store.axes}
        positions |= {axis: own if d == along else place[d] for d, axis in enumerate(box.axes) if axis}
        values.append(source.inline(stored(box.store)[0], positions))
    value = values[0]
    for box, later in zip(boxes[1:], values[1:], strict=True):
        is_before = splice.emit("lt", boolean, place[along], splice.number(box.starts[along]))
        value = splice.emit("where", buffer.dtype, is_before, value, later)
    always = splice.emit("const", boolean, value=True)
    splice.emit("store", None, *place, value, always, tensor=splice.result("joined", buffer), mode="set")
    return splice.finish()


def _box_of(part: Call, buffer: Buffer) -> _Box | None:
    """The box of `buffer` that a call sets.

    None unless the call sets each element of it once, and does nothing else.
    """
    views = [(tensor, view) for tensor, view in part.views.items() if view.buffer is buffer]
    if part.runner or part.results or part.function.hints or len(views) != 1 or not is_map(part):
        return None
    tensor, view = views[0]
    store, *others = [node for node in part.nodes if node.op == "store" or node.attrs.get("tensor") is tensor]
    if others or store.op != "store" or store.attrs["tensor"] is not tensor or store.attrs["mode"] != "set":
        return None
    window, axes = window_of(view), whole_axes(store)
    if window is None or axes is None or any(axis.extent != 1 and axis not in axes for axis in store.axes):
        return None
    if any([step for _, step in terms] not in ([], [1]) for terms in window.terms):
        return None
    extents = [view.shape[terms[0][0]] if terms else Expr(1) for terms in window.terms]
    along = [axes[terms[0][0]] if terms else None for terms in window.terms]
    return _Box(store, window.starts, extents, along) if set(axes) <= {*along, None} else None


def _joining_dimension(boxes: list[_Box], buffer: Buffer) -> int | None:
    """The dimension along which the boxes follow each other and fill the buffer, or None if there is none."""
    partial = {d for box in boxes for d, extent in enumerate(box.extents) if extent != buffer.shape[d]}
    if len(partial) != 1:
        return None
    along, end = partial.pop(), Expr(0)
    for box in boxes:
        if box.starts[along] != end or not at_most(1, box.extents[along]):
            return None
        end += box.extents[along]
    return along if end == buffer.shape[along] else None
