"""Gathers and scatters. An index outside its dimension raises `BoundsError` when the device is next read."""

import math
from collections.abc import Sequence
from typing import Any

import kgen as kg
from kgen.arrays.array import Array, allocate, view
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import BoundsError, CallArgumentError, ShapeError
from kgen.ops.arguments import Data, axis_of, broadcast_shapes, op
from kgen.ops.copies import astype
from kgen.ops.elementwise import apply, assign
from kgen.ops.keywords import holds_kind
from kgen.ops.pointwise import check_numbers
from kgen.ops.scans import cumsum
from kgen.ops.shaping import around, broadcast, reshaped
from kgen.ops.sorting import sorted_along
from kgen.runtime.layout import Shape


def check_indices(indices: Array, name: str = "indices") -> None:
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"{name} must be integers, not {indices.dtype}")


def _wrapped(index: Any, extent: Any) -> Any:
    """A negative index counts from the end."""
    if index.dtype.kind == "u":
        return index
    index = index if index.dtype == kg.i64 else index.astype(kg.i32)
    return kg.where(index < 0, index + extent, index)


def _picked(x: kg.Tensor, indices: Sequence[kg.Tensor], place: int, wraps: bool) -> tuple[list[Any], list[Any]]:
    """A position of `x` whose dimensions from `place` on come from `indices`, and the axes that it ranges over."""
    axes = kg.axes(x.ndim - len(indices) + 1)
    loaded = [index[axes[place]] for index in indices]
    at = [_wrapped(index, x.shape[d]) if wraps else index for d, index in enumerate(loaded, place)]
    return [*axes[:place], *at, *axes[place + 1 :]], list(axes)


@kg.kernel
def _gather(x: kg.Tensor, *indices: kg.Tensor, place: int, wraps: bool = True) -> kg.Tensor:
    at, axes = _picked(x, indices, place, wraps)
    return x[*at].order(*axes)


@kg.kernel
def _scatter(x: kg.Tensor, values: kg.Tensor, *indices: kg.Tensor, place: int) -> None:
    at, axes = _picked(x, indices, place, True)
    x[*at] = values[*axes]


@kg.kernel
def _stored_into_copy(x: kg.Tensor, *rest: kg.Tensor, kernel: kg.Kernel, place: int) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    copy = x[*axes].order(*axes)
    kernel(copy, *rest, place=place)
    return copy


def _store(kernel: kg.Kernel, x: Array, *rest: Array, place: int) -> None:
    """Calls a kernel that stores into `x`. The compiler derives a gradient only where it stores into a copy."""
    if is_recorded((x, *rest)):
        assign(x, _stored_into_copy(x, *rest, kernel=kernel, place=place))
    else:
        kernel(x, *rest, place=place)


def picked_shape(x: Array, indices: Sequence[Array], place: int) -> Shape:
    picked = broadcast_shapes(*[index.shape for index in indices])
    if 0 in x.shape[place : place + len(indices)] and 0 not in picked:
        raise BoundsError(f"an array of shape {x.shape} has no elements to index")
    return *x.shape[:place], *picked, *x.shape[place + len(indices) :]


def _flattened(indices: Sequence[Array]) -> list[Array]:
    shape = broadcast_shapes(*[index.shape for index in indices])
    return [broadcast(index, shape).ravel() for index in indices]


def gather(x: Array, indices: Sequence[Array], place: int) -> Array:
    """`x[:, ..., i, j]`, with `place` whole dimensions before the indices."""
    shape = picked_shape(x, indices, place)
    if len(indices) == 1:
        place, (x,) = around(place, x)
    return reshaped(_gather(x, *_flattened(indices), place=place), shape)


def scatter(x: Array, indices: Sequence[Array], place: int, values: Array) -> None:
    """`x[:, ..., i, j] = values`. Among duplicate positions, any one wins."""
    values, flat = broadcast(values, picked_shape(x, indices, place)), _flattened(indices)
    values = reshaped(values, (*x.shape[:place], flat[0].size, *x.shape[place + len(flat) :]))
    _store(_scatter, x, values, *flat, place=place)


def _widened(index: Any) -> Any:
    return index if index.dtype.itemsize >= 4 else index.astype(kg.i32)


_TAKE_MODES = {
    "wrap": lambda index, extent: _widened(index) % extent,
    "clip": lambda index, extent: kg.clip(_widened(index), 0, extent - 1),
}


@op("x", indices=("indices",))
def take(x: Data, indices: Data, axis: int | None = None, *, mode: str = "raise") -> Any:
    """The slices of `x` at `indices` along `axis`. With no `axis`, the elements of the flattened array.

    `mode` says what becomes of an index that is out of range: "raise", "wrap" or "clip".
    """
    check_indices(indices)
    x, place = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if mode != "raise":
        if mode not in _TAKE_MODES:
            raise CallArgumentError(f"there is no mode {mode!r}", remedy="The modes are raise, wrap and clip.")
        indices = apply(_TAKE_MODES[mode], indices, x.shape[place])
    return gather(x, [indices], place)


@op("weight", indices=("indices",))
def embedding(indices: Data, weight: Data) -> Any:
    """The rows of `weight` at `indices`. A negative index is an error."""
    check_indices(indices)
    if weight.ndim != 2:
        raise ShapeError(f"weight must be a matrix, and has the shape {weight.shape}", remedy="Pass (indices, weight).")
    return reshaped(_gather(weight, indices.ravel(), place=0, wraps=False), picked_shape(weight, [indices], 0))


def _along(axes: Sequence[Any], place: int, index: Any) -> list[Any]:
    return [*axes[:place], index, *axes[place + 1 :]]


@kg.kernel
def _take_along(x: kg.Tensor, indices: kg.Tensor, *, place: int) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    return x[*_along(axes, place, _wrapped(indices[*axes], x.shape[place]))].order(*axes)


@op("x", indices=("indices",))
def take_along_axis(x: Data, indices: Data, axis: int | None = -1) -> Any:
    """For each position of `indices`, the element of `x` that it names along `axis`. Other dimensions broadcast."""
    check_indices(indices)
    if axis is None:
        x, axis = x.ravel(), 0
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"x has the shape {x.shape} and indices {indices.shape}; their ranks must be equal")
    try:
        shape = broadcast_shapes(*[tuple(_along(a.shape, axis, 1)) for a in (x, indices)])
    except ShapeError:
        message = f"x has the shape {x.shape} and indices {indices.shape}; they must broadcast but along axis {axis}"
        raise ShapeError(message) from None
    x, indices = (broadcast(a, tuple(_along(shape, axis, a.shape[axis]))) for a in (x, indices))
    place, merged = around(axis, x, indices)
    return reshaped(_take_along(*merged, place=place), indices.shape)


@kg.kernel
def _add_atomically(x: kg.Tensor, index: kg.Tensor, src: kg.Tensor, *, place: int) -> None:
    axes = kg.axes(x.ndim)
    x[*_along(axes, place, _wrapped(index[*axes], x.shape[place]))] += src[*axes]


def _sum_within_run(earlier: Any, later: Any) -> Any:
    """Each is a target and the sum so far of its run. That is associative since equal targets are neighbours."""
    return later[0], kg.where(earlier[0] == later[0], earlier[1] + later[1], later[1])


@kg.kernel
def _add_in_order(x: kg.Tensor, targets: kg.Tensor, origins: kg.Tensor, src: kg.Tensor, *, place: int) -> None:
    """`targets` are sorted. The last of each run adds the run's sum, so no two stores meet."""
    axes = kg.axes(x.ndim)
    target, i = targets[*axes], axes[place]
    _, total = kg.scan(_sum_within_run, (target, src.get(*_along(axes, place, origins[*axes]))), over=i)
    is_last = (i + 1 == targets.shape[place]) | (targets.get(*_along(axes, place, i + 1)) != target)
    kg.scatter(x, _along(axes, place, target), total, op="add", where=is_last)


def _unrepeated(x: Array, axis: int) -> Array:
    """One of each set of slices that a broadcast repeats, but for those along `axis`."""
    strides = x._layout.strides
    return view(x, "index", tuple(slice(None if d == axis or strides[d] else 1) for d in range(x.ndim)))


@op("x", "src", indices=("index",))
def scatter_add(x: Data, axis: int, index: Data, src: Data, *, deterministic: bool = False) -> Any:
    """A copy of `x`, with each element of `src` added at the position along `axis` that `index` gives it.

    Floats are added in any order, unless `deterministic` asks for a sort first, and so the same bits on every run.
    """
    check_indices(index, "index")
    axis = axis_of(axis, x.ndim)
    shapes = f"x has the shape {x.shape}, index {index.shape} and src {src.shape}"
    if not x.ndim == index.ndim == src.ndim:
        raise ShapeError(f"{shapes}; their ranks must be equal")
    if any(n > src.shape[d] or (n > x.shape[d] and d != axis) for d, n in enumerate(index.shape)):
        raise ShapeError(f"{shapes}; index must be no larger than src, nor than x but along axis")
    if not holds_kind(x.dtype, src.dtype):
        raise ShapeError(f"src is {src.dtype}, and cannot be added to {x.dtype}", remedy="Convert one with .astype.")
    # Narrow floats are rounded once, and not at every term.
    out: Array = astype(x, kg.f32 if x.dtype.kind == "f" else x.dtype)
    reached = [slice(extent) for extent in index.shape]
    target, src = view(out, "index", tuple(_along(reached, axis, slice(None)))), view(src, "index", tuple(reached))
    if deterministic and x.dtype.kind == "f":
        extent = x.shape[axis]
        order = sorted_along(apply(_wrapped, _unrepeated(index, axis), extent), axis, bits=extent.bit_length())
        place, merged = around(axis, target, *[broadcast(a, index.shape) for a in order], src)
        _store(_add_in_order, *merged, place=place)
    else:
        place, merged = around(axis, target, index, src)
        _store(_add_atomically, *merged, place=place)
    return astype(out, x.dtype, copy=False)


@kg.kernel
def _note_positions(out: kg.Tensor, is_set: kg.Tensor, counts: kg.Tensor) -> None:
    (i,) = kg.axes(1)
    kg.scatter(out, counts[i] - 1, i, where=is_set[i])


def _coordinate(position: Any, stride: Any, extent: Any) -> Any:
    return position // stride % extent


@op("x")
def nonzero(x: Data) -> Any:
    """For each dimension, the indices of the elements that are not zero. It waits, to learn how many there are."""
    if not x.ndim:
        raise ShapeError("x must have at least one dimension")
    is_set = astype(x, kg.bool, copy=False).ravel()
    counts = cumsum(is_set)
    positions = allocate(x.device, kg.i32, (int(counts[-1]) if x.size else 0,))
    _note_positions(positions, is_set, counts)
    if x.ndim == 1:
        return (positions,)
    return tuple(apply(_coordinate, positions, math.prod(x.shape[d + 1 :]), n) for d, n in enumerate(x.shape))


@op(operands=("condition", "a", "b"))
def where(condition: Data, a: Data = None, b: Data = None) -> Any:
    """`a` where the condition holds, else `b`. With neither, `nonzero(condition)`."""
    if a is None or b is None:
        if a is not b:
            raise CallArgumentError("give both of the values to choose from, or neither")
        return nonzero(condition)
    check_numbers(a, b)
    return apply(kg.where, condition, a, b)
