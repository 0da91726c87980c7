"""The backward pass, and the steps that are no kernel calls. It only launches: nothing here reads an array back."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from kgen.arrays import deferred
from kgen.arrays.array import Array, asarray, view
from kgen.arrays.autograd.history import Edge, GradientPiece, HistoryStep, Origin, edge_of, no_grad
from kgen.arrays.methods import library
from kgen.arrays.tracer import note_access
from kgen.errors import CallGradientError
from kgen.runtime.layout import Layout


def backward(array: Array, gradient: Any, retain_graph: bool) -> None:
    """Runs the steps that `array` came from, the latest first, and adds to the `.grad` of each leaf that it reaches."""
    edge = edge_of(array)
    if edge is None:
        remedy = "Make its inputs with kg.asarray(x, requires_grad=True), and compute it outside kg.no_grad()."
        raise CallGradientError("backward was called on an array that does not require a gradient", remedy=remedy)
    if gradient is None and array.size != 1:
        message = f"backward needs a gradient to start from, since the array has the shape {array.shape}"
        raise CallGradientError(message, remedy="Reduce it to one number first, or pass an array of that shape.")
    with no_grad():
        seed = library.ones(array.shape, array.dtype, device=array.device) if gradient is None else gradient
        # The gradients that have reached each step, by result, and a heap of those steps with the latest on top.
        waiting = {edge.origin.step: {edge.origin.position: [GradientPiece(edge, _as_gradient(seed, array._layout))]}}
        order = [(-edge.origin.step.number, edge.origin.step)]
        leaves = []
        while order:
            _, step = heapq.heappop(order)
            if isinstance(step, Leaf):
                leaves.append(step)
                continue
            for piece in step.propagate(waiting.pop(step)):
                source, position = piece.edge.origin
                if source not in waiting:
                    heapq.heappush(order, (-source.number, source))
                waiting.setdefault(source, {}).setdefault(position, []).append(piece)
            if not retain_graph:
                step.release()
        # Last, so that a pass that raises changes no `.grad`.
        for leaf in leaves:
            leaf.propagate(waiting.pop(leaf))


def _as_gradient(value: Any, layout: Layout) -> Array:
    """Gives `value` as an untracked array of the shape, type and device of `layout`."""
    array = asarray(value, layout.dtype, layout.device)
    if array.shape != layout.shape:
        raise CallGradientError(f"a gradient of shape {array.shape} does not fit an array of shape {layout.shape}")
    return array.detach() if array.requires_grad else array


def total_gradient(whole: Layout, pieces: Sequence[GradientPiece]) -> tuple[Array, bool]:
    """Adds up the gradient of a row-major array from those of its views.

    It also says whether the total is owned: whether nothing else holds its memory, so that it may be written to.
    """
    total: Array | None = None
    is_owned, parts = False, []
    for piece in pieces:
        layout, gradient = _without_repeats(piece.edge.layout, piece.gradient)
        if layout.size < whole.size:
            parts.append((layout, gradient))
        elif total is None:
            total, is_owned = _in_memory_order(layout, gradient, whole), piece.is_owned
        else:
            total, is_owned = total + _in_memory_order(layout, gradient, whole), True
    if total is None:
        total = library.zeros(whole.shape, whole.dtype, device=whole.device)
    elif parts:
        total = _owned(total, is_owned)
    else:
        return total, is_owned
    for layout, gradient in parts:
        region = Array(total._stored(), layout)
        region += gradient
    return total, True


def _without_repeats(layout: Layout, gradient: Array) -> tuple[Layout, Array]:
    """Gives a view and its gradient with the dimensions that a broadcast repeats summed away."""
    over = [] if layout.is_dense else [d for d, n in enumerate(layout.shape) if n > 1 and not layout.strides[d]]
    if not over:
        return layout, gradient
    gradient = library.sum(gradient, tuple(over), keepdims=True)
    return layout.view(gradient.shape, layout.strides, layout.offset), gradient


def _in_memory_order(layout: Layout, gradient: Array, whole: Layout) -> Array:
    """Rearranges the gradient of a view that holds every element of `whole` once into the gradient of `whole`."""
    if not layout.is_dense:
        gradient = view(gradient, "index", tuple(slice(None, None, -1 if s < 0 else 1) for s in layout.strides))
        gradient = view(gradient, "permute", tuple(sorted(range(gradient.ndim), key=lambda d: -abs(layout.strides[d]))))
    return gradient if gradient.shape == whole.shape else view(gradient, "reshape", whole.shape)


def _is_plain(layout: Layout) -> bool:
    """Whether a layout is row-major from the start of its storage."""
    return layout.is_dense and not layout.offset


def _owned(array: Array, is_owned: bool) -> Array:
    """Gives `array` if it is row-major and may be written to, and else a copy."""
    return array if is_owned and _is_plain(array._layout) else array.copy()


class Leaf(HistoryStep):
    """The origin of an array whose gradient is kept. `is_whole` if that is known to be all of its storage."""

    def __init__(self, layout: Layout, is_whole: bool) -> None:
        super().__init__()
        self.layout, self.is_whole = layout, is_whole
        self._grad: Array | None = None

    @property
    def grad(self) -> Array | None:
        note_access(self, "_grad")
        return self._grad

    @grad.setter
    def grad(self, value: Array | None) -> None:
        note_access(self, "_grad")
        self._grad = value

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> list[GradientPiece]:
        total, is_owned = total_gradient(self.layout, pieces[0])
        if self.grad is None:
            self.grad = _owned(total, is_owned)
            deferred.eval(self.grad)
        else:
            self.grad += total
        return []

    def grad_of(self, layout: Layout) -> Array | None:
        """Gives the part of the gradient that belongs to a view."""
        if self.grad is None or layout is self.layout:
            return self.grad
        return Array(self.grad._stored(), layout) if layout.reach[1] <= self.layout.size else None


def make_leaf(array: Array) -> None:
    """Makes a new row-major array keep its gradient."""
    if array.dtype.kind != "f":
        raise CallGradientError(f"only floats can require a gradient, not {array.dtype}", remedy="Pass dtype=kg.f32.")
    storage = array._stored()
    storage.leaf = Leaf(array._layout, True)
    storage.origin = Origin(storage.leaf, 0)


def set_requires_grad(array: Array, wanted: bool) -> None:
    """Freezes or thaws a leaf."""
    storage = array._stored()
    note_access(storage, "origin")
    if wanted == array.requires_grad:
        return
    if array._is_detached or not (storage.leaf and storage.leaf.is_whole):
        remedy = "Use kg.asarray(x, requires_grad=True)." if wanted else "Use x.detach()."
        raise CallGradientError("requires_grad can be set only on an array that was made with it", remedy=remedy)
    deferred.launch_readers(storage)
    storage.origin = Origin(storage.leaf, 0) if wanted else None


def set_grad(array: Array, value: Any) -> None:
    """Replaces the gradient of a leaf. An untracked array may be given one too, for an optimiser to apply."""
    storage, layout = array._stored(), array._layout
    if value is None and not storage.leaf:
        return
    leaf = storage.leaf or (None if storage.origin else Leaf(layout, False))
    if leaf is None or array._is_detached or not _is_plain(layout) or layout.size != leaf.layout.size:
        raise CallGradientError("grad cannot be set on a view, or on an array that is computed from tracked ones")
    with no_grad():
        grad = None if value is None else _owned(_as_gradient(value, layout), True)
        leaf.grad = grad if grad is None or grad.shape == leaf.layout.shape else grad.reshape(leaf.layout.shape)
    storage.leaf = leaf


class _Overwrite(HistoryStep):
    """The step of a write to `region` of a storage. Elsewhere the storage holds what it did `before`."""

    def __init__(self, before: Origin | None, region: Layout, source: Edge | None) -> None:
        super().__init__()
        self._before, self._region, self._source = before, region, source

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> Iterator[GradientPiece]:
        region = self._region
        size = max(region.reach[1], *(piece.edge.layout.reach[1] for piece in pieces[0]))
        flat = region.view((size,), None, 0)
        total, is_owned = total_gradient(flat, pieces[0])
        keeps_some = self._before is not None and region.size < size
        total = _owned(total, is_owned or not keeps_some)
        written = Array(total._stored(), region)
        if self._source:
            dtype = self._source.layout.dtype
            is_copied = keeps_some or dtype != written.dtype
            yield GradientPiece(self._source, library.astype(written, dtype) if is_copied else written, is_copied)
        if self._before and keeps_some:
            written[...] = 0
            yield GradientPiece(Edge(self._before, flat), total, True)


def check_writable(target: Array) -> None:
    """Refuses a recorded write that no history can describe."""
    if target._is_detached or target._stored().leaf:
        what = "a detached array" if target._is_detached else "an array whose gradient is kept"
        remedy = "Update it inside `with kg.no_grad():`, or compute a new array."
        raise CallGradientError(f"{what} cannot be overwritten while gradients are recorded", remedy=remedy)


def overwritten(target: Array, before: Origin | None, source: Edge | None) -> None:
    """Records that `target` now holds the elements of `source`, or with None, some that need no gradient.

    `before` is the origin that its storage had before the write.
    """
    if target.dtype.kind == "f":
        target._stored().origin = Origin(_Overwrite(before, target._layout, source), 0)


class _Transfer(HistoryStep):
    """The step of a copy to another device."""

    def __init__(self, source: Edge, layout: Layout) -> None:
        super().__init__()
        self._source, self._layout = source, layout

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> list[GradientPiece]:
        total, _ = total_gradient(self._layout, pieces[0])
        return [GradientPiece(self._source, _as_gradient(total, self._source.layout), True)]


def transferred(source: Array, copy: Array) -> None:
    """Records that `copy` is `source` on another device."""
    if (edge := edge_of(source)) and copy.dtype.kind == "f":
        copy._stored().origin = Origin(_Transfer(edge, copy._layout), 0)
