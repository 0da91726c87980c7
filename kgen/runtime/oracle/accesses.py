"""Loads and stores. Linear indices make strided views; any others gather and scatter."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kgen.errors import BoundsError
from kgen.ir.index import INT_MAX
from kgen.ir.nodes import Node, in_order
from kgen.ir.pointwise import Array, from_storage, storage_type, to_storage
from kgen.ir.reports import Report, bounds_template
from kgen.ir.turns import take_turns
from kgen.ir.types import DType, carrier, i32
from kgen.runtime.oracle.reductions import UFUNCS, accumulator, reduce_all, value_range
from kgen.runtime.oracle.values import (
    BUDGET,
    Dims,
    Held,
    LinearIndex,
    Value,
    apply,
    as_linear,
    both,
    hold,
    hold_if_fits,
    scalar,
    select,
    shape_of,
    size_of,
    slices,
    union,
    windows,
)
from kgen.source import is_library_file

_MOST_PADDING_RATIO = 2
"""A load past the edges reads a padded copy, if that has at most this many times the elements that are loaded."""
_SPARSE_SCATTER_RATIO = 16
"""A scatter sorts its positions, if the tensor has over this many times as many elements as there are updates."""


def load(node: Node, array: Array, indices: Sequence[Value], fill: Value | None, snapshot: bool) -> Value:
    """Gives the elements at some indices. Outside the array it gives `fill`, or anything if there is none.

    With `snapshot`, the result does not depend on `array` afterwards.
    """
    indices = [hold_if_fits(index) for index in indices]
    ranges = [value_range(index) for index in indices]
    strays = _stray_dimensions(array, ranges)
    wide = storage_type(carrier(node.dtype))
    if not array.size:
        return fill or scalar(0, wide)
    size = size_of(union(index.dims for index in indices))
    if snapshot and size > array.size:
        array, snapshot = array.copy(), False
    linear = _all_linear(indices)
    if linear is not None and not strays:
        view = _view(array, linear)
        return _widen(Held(view.dims, view.array.copy(order="K")) if snapshot else view, node.dtype)
    margins = [(max(0, -low), max(0, high + 1 - n)) for (low, high), n in zip(ranges, array.shape, strict=True)]
    padded_size = math.prod(before + n + after for (before, after), n in zip(margins, array.shape, strict=True))
    padding_pays = size > BUDGET.eager and padded_size <= _MOST_PADDING_RATIO * size
    if linear is not None and padding_pays and not (fill and fill.dims):
        border = to_storage(hold(fill).array, node.dtype) if fill else 0
        return _widen(_padded_view(array, linear, margins, border), node.dtype)
    inside = both(*(_inside(indices[n], array.shape[n]) for n in strays)) if fill else None
    for n in strays:
        indices[n] = apply(np.minimum, np.int32, indices[n], scalar(array.shape[n] - 1, np.int32))
        indices[n] = apply(np.maximum, np.int32, indices[n], scalar(0, np.int32))
    value = apply(lambda *position: array[position], array.dtype, *indices)
    value = _widen(hold(value) if snapshot else value, node.dtype)
    return select(inside, value, fill) if fill else value


def store(node: Node, array: Array, dims: Dims, indices: Sequence[Value], value: Value, mask: Value | None) -> None:
    """Stores at each point of `dims` where `mask` holds."""
    indices = [hold_if_fits(index) for index in indices]
    strays = _stray_dimensions(array, [value_range(index) for index in indices])
    if not array.size:
        return
    dtype = node.attrs["tensor"].dtype
    kind = {"add": "sum", "exchange": "set"}.get(node.attrs["mode"], node.attrs["mode"])
    linear = _all_linear(indices)
    if linear is not None and not strays and _distinct(linear, dims):
        _store_view(_view(array, linear), dtype, kind, value, mask)
    elif not indices:
        _scatter(array[None], dtype, kind, dims, [LinearIndex(0, {})], value, mask)
    else:
        _scatter(array, dtype, kind, dims, indices, value, mask)


def _stray_dimensions(array: Array, ranges: Sequence[tuple[int, int]]) -> list[int]:
    """Gives the dimensions whose index leaves the array somewhere, given the least and greatest of each index."""
    return [n for n, (low, high) in enumerate(ranges) if low < 0 or high >= array.shape[n]]


def first_stray(array: Array, indices: Sequence[Value], mask: Value | None) -> tuple[int, int] | None:
    """Gives the first dimension whose index leaves the array where `mask` holds, and the index that goes furthest."""
    for n in _stray_dimensions(array, [value_range(index) for index in indices]):
        extent = array.shape[n]
        low, high = value_range(indices[n] if mask is None else select(mask, indices[n], scalar(0, np.int32)))
        if low < 0 or (high >= extent and (extent or mask is None or reduce_all("any", mask))):
            return n, low if low < 0 else high
    return None


def bounds_error(node: Node, shown: tuple[int, int, int], position: Sequence[int]) -> BoundsError:
    """Makes the error for an access, from the index, the dimension and the extent, and the position along its axes."""
    if node.op == "load":
        remedy = "Keep the index in range, or read with .get(..., fill=0)."
    else:
        remedy = "Keep the index in range, or rule positions out with kg.scatter(..., where=...)."
    is_users = node.at is None or not is_library_file(node.at.file)
    names = tuple(axis.name for axis in in_order(node.axes)) if is_users else ()
    report = Report("bounds", bounds_template(node.attrs["tensor"].name), (i32, i32, i32), names)
    return BoundsError(report.spell(shown, position), node.at, remedy)


def fetch(
    array: Array, mode: str, dims: Dims, indices: Sequence[Value], value: Value, expected: Value, mask: Value | None
) -> Value:
    """Updates at each point of `dims` where `mask` holds, in turn, and gives what each point found."""
    shape = shape_of(dims, {})
    chosen = np.broadcast_to(hold(mask).along(dims, {}) if mask else True, shape)
    operands = (*(indices or [LinearIndex(0, {})]), value, expected)
    *position, values, wanted = (np.broadcast_to(hold(x).along(dims, {}), shape)[chosen] for x in operands)
    found = np.zeros(shape, array.dtype)
    if len(values):
        found[chosen] = take_turns(array if indices else array[None], tuple(position), mode, values, wanted)
    return Held(dims, found)


def count_infinities(array: Array, dtype: DType) -> int:
    """Gives how many elements of a float array are infinite."""
    return int(np.isinf(from_storage(array, dtype)).sum())


def _inside(index: Value, extent: int) -> Value:
    return apply(lambda x: (x >= 0) & (x <= min(extent - 1, INT_MAX)), bool, index)


def _widen(value: Value, dtype: DType) -> Value:
    """Converts stored elements to the type that arithmetic carries them in."""
    wide = storage_type(carrier(dtype))
    return value if value.dtype == wide else apply(functools.partial(from_storage, dtype=dtype), wide, value)


def _all_linear(indices: Sequence[Value]) -> list[LinearIndex] | None:
    linear = [form for index in indices if (form := as_linear(index))]
    return linear if len(linear) == len(indices) else None


def _view(array: Array, indices: Sequence[LinearIndex]) -> Held:
    """Gives the strided view at linear indices, which must be in range."""
    dims = union(index.dims for index in indices)
    if not dims:
        position: Any = (*(index.constant for index in indices), ...)
        return Held((), array[position])
    corner = array[tuple(slice(index.constant, None) for index in indices)]
    strides = [sum(i.steps.get(dim, 0) * s for i, s in zip(indices, array.strides, strict=True)) for dim in dims]
    return Held(dims, as_strided(corner, shape_of(dims, {}), strides))


def _padded_view(array: Array, indices: Sequence[LinearIndex], margins: Sequence[tuple[int, int]], border: Any) -> Held:
    """Views a copy of `array` that has `margins` of the value `border` before and after it in each dimension."""
    sides = list(zip(margins, array.shape, strict=True))
    padded = np.full([before + n + after for (before, after), n in sides], border, array.dtype)
    padded[tuple(slice(before, before + n) for (before, _), n in sides)] = array
    shifted = [LinearIndex(x.constant + before, x.steps) for x, (before, _) in zip(indices, margins, strict=True)]
    return _view(padded, shifted)


def _distinct(indices: Sequence[LinearIndex], dims: Dims) -> bool:
    """Whether it is certain that no two points of `dims` have the same position."""
    determined = {dim for index in indices for dim in index.dims if dim.size == 1}
    for index in indices:
        reach = 0
        for dim in sorted(index.dims, key=lambda dim: abs(index.steps[dim])):
            if dim.size > 1 and abs(index.steps[dim]) <= reach:
                break
            reach += abs(index.steps[dim]) * (dim.size - 1)
        else:
            determined.update(index.dims)
    return determined == set(dims)


def _store_view(view: Held, dtype: DType, kind: str, value: Value, mask: Value | None) -> None:
    """Stores through a view whose positions are distinct, a window at a time."""
    for window in windows(view.dims, [value, view], {}):
        target, part = view.array[slices(view.dims, window)], value.along(view.dims, window)
        if kind != "set":
            part = np.asarray(UFUNCS[kind](from_storage(target, dtype), part))
        np.copyto(target, to_storage(part, dtype), where=mask.along(view.dims, window) if mask else True)


def _scatter(
    array: Array, dtype: DType, kind: str, dims: Dims, indices: Sequence[Value], value: Value, mask: Value | None
) -> None:
    """Stores at any positions. Where they repeat, a plain store keeps one value and an update counts them all."""

    def parts() -> Iterator[tuple[tuple[Array, ...], Array]]:
        for window in windows(dims, [*indices, value], {}):
            shape = shape_of(dims, window)
            arrays = [np.broadcast_to(x.along(dims, window), shape) for x in (*indices, value)]
            chosen = np.broadcast_to(mask.along(dims, window), shape) if mask else None
            *position, part = (x.ravel() if chosen is None else x[chosen] for x in arrays)
            yield tuple(position), part

    if kind == "set":
        for position, part in parts():
            array[position] = to_storage(part, dtype)
        return
    updates: Iterator[tuple[Array, Array]]
    updates = ((np.ravel_multi_index(position, array.shape), part) for position, part in parts())
    touched: Any = ...
    if _SPARSE_SCATTER_RATIO * size_of(dims) < array.size:
        # Widening the whole tensor would cost more than sorting the positions.
        flat, values = map(np.concatenate, zip(*updates, strict=True))
        distinct, slots = np.unique(flat, return_inverse=True)
        touched, updates = np.unravel_index(distinct, array.shape), iter([(slots, values)])
    totals = from_storage(array[touched], dtype).astype(accumulator(kind, value.dtype), order="C")
    for slots, part in updates:
        UFUNCS[kind].at(totals.reshape(-1), slots, part.astype(totals.dtype, copy=False))
    array[touched] = to_storage(totals.astype(value.dtype, copy=False), dtype)
