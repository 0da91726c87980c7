"""Ops that read at indices, or find them.

An index outside its dimension raises `BoundsError` when the device is next read.
"""

import math
from collections.abc import Sequence
from typing import Any

import kgen as kg
from kgen.arrays.array import Array, allocate
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import BoundsError, CallArgumentError, ShapeError
from kgen.ops.arguments import Data, as_dtype, axis_of, broadcast_shapes, integer, op
from kgen.ops.arithmetic import check_numbers
from kgen.ops.copies import astype
from kgen.ops.elementwise import apply, in_kernels
from kgen.ops.scans import cumsum
from kgen.ops.shaping import around, broadcast, replaced, reshaped
from kgen.runtime.layout import Shape
from kgen.runtime.symbolic import is_concrete

_LARGEST_PART_BYTES = 3 * 128 * 2**20
"""How much of a table one gather reads. WebGPU grants a dispatch eight bindings of 128 MiB each, and this leaves room
for a part that starts inside a binding, the indices and the result."""


def check_indices(indices: Data, name: str = "indices") -> None:
    """Refuses indices that are no integers."""
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"{name} must be integers, not {indices.dtype}")


def wrapped_index(index: Any, extent: Any) -> Any:
    """In a kernel: an index in which a negative value counts from the end."""
    if index.dtype.kind == "u":
        return index
    index = index if index.dtype == kg.i64 else index.astype(kg.i32)
    return kg.where(index < 0, index + extent, index)


def picked_position(x: kg.Tensor, indices: Sequence[kg.Tensor], place: int, wraps: bool) -> tuple[list[Any], list[Any]]:
    """In a kernel: the position in `x` that a gather reads, and the axes of the result.

    The dimensions of the position from `place` on are loaded from `indices`.
    """
    axes = kg.axes(x.ndim - len(indices) + 1)
    loaded = [index[axes[place]] for index in indices]
    at = [wrapped_index(index, x.shape[d]) if wraps else index for d, index in enumerate(loaded, place)]
    return [*axes[:place], *at, *axes[place + 1 :]], list(axes)


@kg.kernel
def _gather(x: kg.Tensor, *indices: kg.Tensor, place: int, wraps: bool = True) -> kg.Tensor:
    at, axes = picked_position(x, indices, place, wraps)
    return x[*at].order(*axes)


@kg.kernel
def _gather_part(out: kg.Tensor, x: kg.Tensor, indices: kg.Tensor, *, start: int, stop: int, wraps: bool) -> None:
    """Fills those rows of `out` that come from `x[start:stop]`. The first and the last part also check the indices."""
    at, axes = picked_position(x, [indices], 0, wraps)
    row = at[0].astype(kg.i32)
    own = kg.maximum(row, start) if start > 0 else row
    own = kg.minimum(own, stop - 1) if stop < x.shape[0] else own
    kg.scatter(out, tuple(axes), x[own, *at[1:]], where=own == row)


def _gather_rows(x: Array, indices: Array, wraps: bool) -> Array:
    """`x[indices]` for a vector of indices. A table that one dispatch could not bind is read a part at a time."""
    target = indices.device._target
    is_small = not is_concrete(x.shape) or x.nbytes <= _LARGEST_PART_BYTES or indices.dtype.itemsize > 4
    if is_small or (target and "addresses" in target.features) or is_recorded([x]):
        result: Array = _gather(x, indices, place=0, wraps=wraps)
        return result
    out = allocate(indices.device, x.dtype, (indices.shape[0], *x.shape[1:]))
    rows = max(_LARGEST_PART_BYTES * x.shape[0] // x.nbytes, 1)
    for start in range(0, x.shape[0], rows):
        _gather_part(out, x, indices, start=start, stop=start + rows, wraps=wraps)
    return out


def picked_shape(x: Array, indices: Sequence[Array], place: int) -> Shape:
    """The shape of `x[:, ..., i, j]`, with `place` whole dimensions before the indices."""
    picked = broadcast_shapes(*[index.shape for index in indices])
    if 0 in x.shape[place : place + len(indices)] and 0 not in picked:
        raise BoundsError(f"an array of shape {x.shape} has no elements to index")
    return *x.shape[:place], *picked, *x.shape[place + len(indices) :]


def flattened_indices(indices: Sequence[Array]) -> list[Array]:
    """The indices, broadcast against each other, as vectors."""
    shape = broadcast_shapes(*[index.shape for index in indices])
    return [broadcast(index, shape).ravel() for index in indices]


def gather(x: Array, indices: Sequence[Array], place: int) -> Array:
    """`x[:, ..., i, j]`, with `place` whole dimensions before the indices."""
    shape = picked_shape(x, indices, place)
    if len(indices) == 1:
        place, (x,) = around(place, x)
        if place == 0:
            return reshaped(_gather_rows(x, indices[0].ravel(), wraps=True), shape)
    return reshaped(_gather(x, *flattened_indices(indices), place=place), shape)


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
        if not isinstance(mode, str) or mode not in _TAKE_MODES:
            raise CallArgumentError(f"there is no mode {mode!r}", remedy="The modes are raise, wrap and clip.")
        indices = apply(_TAKE_MODES[mode], indices, x.shape[place])
    return gather(x, [indices], place)


@op("weight", indices=("indices",))
def embedding(indices: Data, weight: Data) -> Any:
    """The rows of `weight` at `indices`. A negative index is an error."""
    check_indices(indices)
    if weight.ndim != 2:
        raise ShapeError(f"weight must be a matrix, and has the shape {weight.shape}", remedy="Pass (indices, weight).")
    return reshaped(_gather_rows(weight, indices.ravel(), wraps=False), picked_shape(weight, [indices], 0))


@kg.kernel
def _take_along(x: kg.Tensor, indices: kg.Tensor, *, place: int) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    return x[*replaced(axes, place, wrapped_index(indices[*axes], x.shape[place]))].order(*axes)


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
        shape = broadcast_shapes(*[tuple(replaced(a.shape, axis, 1)) for a in (x, indices)])
    except ShapeError:
        message = f"x has the shape {x.shape} and indices {indices.shape}; they must broadcast but along axis {axis}"
        raise ShapeError(message) from None
    x, indices = (broadcast(a, tuple(replaced(shape, axis, a.shape[axis]))) for a in (x, indices))
    place, merged = around(axis, x, indices)
    return reshaped(_take_along(*merged, place=place), indices.shape)


@kg.kernel
def _note_positions(out: kg.Tensor, is_set: kg.Tensor, counts: kg.Tensor) -> None:
    """Lists the positions that are set, given the running count of those."""
    (i,) = kg.axes(1)
    kg.scatter(out, counts[i] - 1, i, where=is_set[i])


def _coordinate(position: Any, stride: Any, extent: Any) -> Any:
    """The index along one dimension of a row-major position."""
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


@in_kernels(lambda condition, a, b: kg.where(condition, a, b))
@op(operands=("condition", "a", "b"))
def where(condition: Data, a: Data = None, b: Data = None) -> Any:
    """`a` where the condition holds, else `b`. With neither, `nonzero(condition)`."""
    if a is None or b is None:
        if a is not b:
            raise CallArgumentError("give both of the values to choose from, or neither")
        return nonzero(condition)
    check_numbers(a, b)
    return apply(kg.where, condition, a, b)


@kg.kernel
def _one_hot(indices: kg.Tensor, classes: int, *, dtype: Any) -> kg.Tensor:
    (i,) = kg.axes(1)
    out = kg.zeros((indices.shape[0], classes), dtype)
    out[i, indices[i]] = 1
    return out


@op(indices=("indices",))
def one_hot(indices: Data, num_classes: int = -1, *, dtype: Any = kg.i32) -> Any:
    """A new last dimension that holds 1 at each index, and 0 elsewhere.

    With no `num_classes`, there is one more class than the largest index, and the call waits to learn that.
    """
    check_indices(indices)
    classes = integer(num_classes, "num_classes", -1)
    if classes < 0:
        if not indices.size:
            raise CallArgumentError("there are no indices, so num_classes must be given")
        classes = max(int(indices.max()), 0) + 1
    return reshaped(_one_hot(indices.ravel(), classes, dtype=as_dtype(dtype)), (*indices.shape, classes))
