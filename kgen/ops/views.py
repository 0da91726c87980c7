"""Ops that only change how an array's memory is seen. A NumPy array gives a NumPy view, and goes to no device."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.array import Array, view
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import u8
from kgen.ops.arguments import Axes, Data, as_shape, axes_of, axis_of, integer, integers, is_sequence, op
from kgen.ops.shaping import narrowed
from kgen.runtime import discovery
from kgen.runtime.layout import Layout, ViewKind, broadcast, layout_of, resolve_shape

_ON_HOST: dict[ViewKind, Any] = {
    "index": np.ndarray.__getitem__,
    "permute": np.transpose,
    "reshape": np.reshape,
    "broadcast": np.broadcast_to,
}


def _array(x: Data) -> Any:
    """An Array as it is, and anything else as a NumPy array."""
    return x if type(x) is Array else conversion.as_host(x, "x")


def _view(x: Any, kind: ViewKind, how: Any) -> Any:
    """A view of an Array or of a NumPy array."""
    return view(x, kind, how) if type(x) is Array else _ON_HOST[kind](x, how)


def _outline(x: Any) -> Layout:
    """A layout of the shape of `x`, so that NumPy arrays are refused in the same words."""
    return x._layout if type(x) is Array else layout_of(discovery.device("cpu"), u8, x.shape)


@op()
def reshape(x: Data, shape: Any) -> Any:
    """`x` in another shape, of which one extent may be -1. It is a view where the strides allow one, else a copy."""
    x = _array(x)
    return _view(x, "reshape", resolve_shape(_outline(x), integers(shape, "shape")))


@op()
def transpose(x: Data, axes: Axes = None) -> Any:
    """A view whose dimension `n` is dimension `axes[n]` of `x`. With no `axes`, the dimensions are reversed."""
    x = _array(x)
    order = tuple(range(x.ndim)[::-1]) if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise CallArgumentError(f"axes must name each of the {x.ndim} dimensions, and is {axes}")
    return _view(x, "permute", order)


@op()
def permute_dims(x: Data, axes: Axes) -> Any:
    """`transpose`, by its name in the array API standard."""
    return transpose(x, axes)


@op()
def swapaxes(x: Data, axis1: int, axis2: int) -> Any:
    """A view of `x` with two dimensions exchanged."""
    x = _array(x)
    a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return _view(x, "permute", tuple({a: b, b: a}.get(d, d) for d in range(x.ndim)))


@op()
def moveaxis(x: Data, source: Axes, destination: Axes) -> Any:
    """A view of `x` with the dimensions `source` moved to the places `destination`. The others keep their order."""
    x = _array(x)
    moved, places = axes_of(source, x.ndim, "source"), axes_of(destination, x.ndim, "destination")
    if len(moved) != len(places):
        raise CallArgumentError(f"source names {len(moved)} dimensions, and destination {len(places)}")
    order = [d for d in range(x.ndim) if d not in moved]
    for place, dimension in sorted(zip(places, moved, strict=True)):
        order.insert(place, dimension)
    return _view(x, "permute", tuple(order))


@op()
def squeeze(x: Data, axis: Axes = None) -> Any:
    """A view of `x` without dimensions of extent 1: those that `axis` names, or all of them."""
    x = _array(x)
    dropped = [d for d in axes_of(axis, x.ndim) if axis is not None or x.shape[d] == 1]
    if any(x.shape[d] != 1 for d in dropped):
        raise ShapeError(f"axis {axis} of an array of shape {x.shape} does not have extent 1")
    return _view(x, "reshape", tuple(extent for d, extent in enumerate(x.shape) if d not in dropped))


@op()
def expand_dims(x: Data, axis: Axes) -> Any:
    """A view of `x` with new dimensions of extent 1, at the places in the result that `axis` names."""
    x = _array(x)
    shape = list(x.shape)
    for place in sorted(axes_of(axis, x.ndim + len(integers(axis, "axis")))):
        shape.insert(place, 1)
    return _view(x, "reshape", tuple(shape))


@op()
def broadcast_to(x: Data, shape: Any) -> Any:
    """A view that repeats `x` to fill `shape`. It cannot be written to."""
    x, shape = _array(x), as_shape(shape)
    if type(x) is not Array:
        broadcast(_outline(x), shape)
    return _view(x, "broadcast", shape)


@op()
def flip(x: Data, axis: Axes = None) -> Any:
    """A view of `x` that is reversed along `axis`, or along every dimension."""
    x = _array(x)
    flipped = axes_of(axis, x.ndim)
    return _view(x, "index", (*(slice(None, None, -1 if d in flipped else 1) for d in range(x.ndim)), ...))


def _parts(x: Any, axis: int, edges: Sequence[int]) -> list[Any]:
    """The views of `x` from each of `edges` to the next, along `axis`. The edges lie within it."""
    spans = [(start, max(stop - start, 0)) for start, stop in itertools.pairwise(edges)]
    if type(x) is Array:
        return [narrowed(x, axis, start, length) for start, length in spans]
    return [x[*[slice(None)] * axis, start : start + length] for start, length in spans]


@op()
def split(x: Data, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """Views that cut `x` along `axis`: into so many equal sections, or before each of some indices."""
    x = _array(x)
    axis = axis_of(axis, x.ndim)
    extent = x.shape[axis]
    if is_sequence(indices_or_sections):
        cuts = integers(list(indices_or_sections), "indices_or_sections")
        return _parts(x, axis, [0, *[max(cut + extent, 0) if cut < 0 else min(cut, extent) for cut in cuts], extent])
    sections = integer(indices_or_sections, "indices_or_sections", 1)
    if extent % sections:
        raise ShapeError(f"axis {axis} has {extent} elements, which do not divide into {sections} equal sections")
    return _parts(x, axis, [extent // sections * n for n in range(sections + 1)])


@op()
def chunk(x: Data, chunks: int, axis: int = 0) -> tuple[Any, ...]:
    """Views that cut `x` along `axis` into at most `chunks` parts. All but the last are of one length."""
    x = _array(x)
    axis, chunks = axis_of(axis, x.ndim), integer(chunks, "chunks", 1)
    extent = x.shape[axis]
    length = (extent + chunks - 1) // chunks
    starts = [n * length for n in range(chunks) if n * length < extent or not extent]
    return tuple(_parts(x, axis, [*starts, extent]))
