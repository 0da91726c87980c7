"""Ops that write at indices. An index outside its dimension raises `BoundsError` when the device is next read."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.arrays.autograd.history import is_recorded
from kgen.errors import ShapeError
from kgen.ir.types import DType, integer_range
from kgen.ops.arguments import Data, axis_of, one_of, op
from kgen.ops.copies import astype
from kgen.ops.creation import fitted, full
from kgen.ops.elementwise import apply, assign
from kgen.ops.gathers import check_indices, flattened_indices, picked_position, picked_shape, wrapped_index
from kgen.ops.keywords import holds_kind
from kgen.ops.shaping import around, broadcast, narrowed, replaced, reshaped
from kgen.ops.sorting import sorted_along
from kgen.runtime.symbolic import surely_equal

_REDUCTIONS = {
    None: "set", "sum": "add", "add": "add", "prod": "prod", "multiply": "prod", "mean": "mean",
    "max": "max", "amax": "max", "min": "min", "amin": "min",
}  # fmt: skip
"""Each value of `reduce`, among them PyTorch's for both `scatter` and `scatter_reduce`, and what it does."""


@kg.kernel
def _stored_into_copy(x: kg.Tensor, *rest: kg.Tensor, kernel: kg.Kernel, **constants: Any) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    copy = x[*axes].order(*axes)
    kernel(copy, *rest, **constants)
    return copy


def _store(kernel: kg.Kernel, x: Array, *rest: Array, **constants: Any) -> None:
    """Calls a kernel that stores into `x`. The compiler derives a gradient only where it stores into a copy."""
    if is_recorded((x, *rest)):
        # These gradients need the elements that are about to be overwritten.
        before = x.copy() if constants.get("mode") in ("prod", "min", "max") else x
        assign(x, _stored_into_copy(before, *rest, kernel=kernel, **constants))
    else:
        kernel(x, *rest, **constants)


@kg.kernel
def _put(x: kg.Tensor, values: kg.Tensor, *indices: kg.Tensor, place: int) -> None:
    at, axes = picked_position(x, indices, place, True)
    x[*at] = values[*axes]


def put(x: Array, indices: Sequence[Array], place: int, values: Array) -> None:
    """`x[:, ..., i, j] = values`, with `place` whole dimensions before the indices. Among repeats, any one wins."""
    values, flat = broadcast(values, picked_shape(x, indices, place)), flattened_indices(indices)
    values = reshaped(values, (*x.shape[:place], flat[0].size, *x.shape[place + len(flat) :]))
    _store(_put, x, values, *flat, place=place)


@kg.kernel
def _scatter_in_any_order(x: kg.Tensor, index: kg.Tensor, src: kg.Tensor, *, place: int, mode: Any) -> None:
    axes = kg.axes(x.ndim)
    kg.scatter(x, replaced(axes, place, wrapped_index(index[*axes], x.shape[place])), src[*axes], op=mode)


@kg.kernel
def _scatter_in_runs(
    x: kg.Tensor, targets: kg.Tensor, origins: kg.Tensor, src: kg.Tensor, *, place: int, mode: str
) -> None:
    """Adds or multiplies at `targets`, which are sorted, the elements of `src` at `origins`.

    A scan combines each run of equal targets. Only the last of a run stores, so no two stores meet.
    """
    combine = operator.add if mode == "add" else operator.mul

    def within_run(earlier: Any, later: Any) -> Any:
        # This is associative because equal targets are neighbours.
        return later[0], kg.where(earlier[0] == later[0], combine(earlier[1], later[1]), later[1])

    axes = kg.axes(x.ndim)
    target, i = targets[*axes], axes[place]
    term = src.get(*replaced(axes, place, origins[*axes])).astype(x.dtype)
    _, total = kg.scan(within_run, (target, term), over=i)
    is_last = (i + 1 == targets.shape[place]) | (targets.get(*replaced(axes, place, i + 1)) != target)
    at = replaced(axes, place, target)
    if mode == "add":
        kg.scatter(x, at, total, op="add", where=is_last)
    else:
        kg.scatter(x, at, x.get(*at) * total, where=is_last)


def _sorted_targets(index: Array, axis: int, extent: int) -> list[Array]:
    """The targets in order along `axis`, and where each was. Slices that a broadcast repeats are sorted only once."""
    distinct = index
    for d, stride in enumerate(index._layout.strides):
        if d != axis and surely_equal(stride, 0):
            distinct = narrowed(distinct, d, 0, min(index.shape[d], 1))
    bits = extent.bit_length() if type(extent) is int else None
    order = sorted_along(apply(wrapped_index, distinct, extent), axis, bits=bits)
    return [broadcast(part, index.shape) for part in order]


def _scatter_into(target: Array, axis: int, index: Array, src: Array, mode: str, in_runs: bool = False) -> None:
    """Updates `target` by one of the modes set, add, prod, min and max. `src` broadcasts to the shape of `index`."""
    src = broadcast(src, index.shape)
    # No device has an atomic product.
    if in_runs or mode == "prod":
        place, merged = around(axis, target, *_sorted_targets(index, axis, target.shape[axis]), src)
        _store(_scatter_in_runs, *merged, place=place, mode=mode)
    else:
        place, merged = around(axis, target, index, src)
        _store(_scatter_in_any_order, *merged, place=place, mode=mode)


def _reached(x: Array, shape: Sequence[int], but_for: int | None = None) -> Array:
    """The corner of `x` that has this shape, and is whole along the dimension `but_for`."""
    for d, extent in enumerate(shape):
        if d != but_for and not surely_equal(extent, x.shape[d]):
            x = narrowed(x, d, 0, extent)
    return x


def _check_operands(x: Array, axis: int, index: Array, src: Array) -> None:
    """Refuses an `index` or a `src` that does not fit `x`."""
    check_indices(index, "index")
    shapes = f"x has the shape {x.shape}, index {index.shape} and src {src.shape}"
    if not x.ndim == index.ndim == src.ndim:
        raise ShapeError(f"{shapes}; their ranks must be equal")
    if any(n > src.shape[d] or (d != axis and n > x.shape[d]) for d, n in enumerate(index.shape)):
        raise ShapeError(f"{shapes}; index must be no larger than src, nor than x but along axis")
    if not holds_kind(x.dtype, src.dtype):
        raise ShapeError(f"src is {src.dtype}, and cannot be stored in {x.dtype}", remedy="Convert one with .astype.")


def _identity(mode: str, dtype: DType) -> float:
    """The value that leaves a reduction of this mode as it is."""
    if mode not in ("max", "min"):
        return 1 if mode == "prod" else 0
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else integer_range(dtype)
    return low if mode == "max" else high


def _mean(total: Any, count: Any) -> Any:
    divisor = kg.maximum(count, 1).astype(total.dtype)
    return total / divisor if total.dtype.kind == "f" else total // divisor


@op("x", indices=("index",), operands=("src",))
def scatter(
    x: Data,
    axis: int,
    index: Data,
    src: Data,
    reduce: str | None = None,
    *,
    include_self: bool = True,
    deterministic: bool = False,
) -> Any:
    """A copy of `x`, with each element of `src` at the position along `axis` that `index` gives it.

    With no `reduce`, any one wins where positions repeat. Else they are combined by "sum", "prod", "mean", "max" or
    "min", with what `x` holds there if `include_self`. Floats are added in any order, unless `deterministic` asks for a
    sort first, and so the same bits on every run.
    """
    axis, mode = axis_of(axis, x.ndim), _REDUCTIONS[one_of(reduce, "reduce", _REDUCTIONS)]
    if not isinstance(src, Array):
        src = broadcast(full((), fitted(src, x.dtype, "src"), x.dtype, device=x.device), index.shape)
    _check_operands(x, axis, index, src)
    # A reduction runs in 32 bits or more, so that narrow floats are rounded once and not at every term.
    is_widened = mode != "set" and x.itemsize < 4
    out: Array = astype(x, (kg.f32 if x.dtype.kind == "f" else kg.i32) if is_widened else x.dtype)
    target, src = _reached(out, index.shape, but_for=axis), _reached(src, index.shape)
    if mode != "set" and not include_self:
        _scatter_into(target, axis, index, full((), _identity(mode, out.dtype), out.dtype, device=x.device), "set")
    in_runs = bool(deterministic) and x.dtype.kind == "f" and mode in ("add", "mean")
    _scatter_into(target, axis, index, src, "add" if mode == "mean" else mode, in_runs)
    if mode == "mean":
        counts = full(x.shape, 1 if include_self else 0, device=x.device)
        _scatter_into(_reached(counts, index.shape, but_for=axis), axis, index, full((), 1, device=x.device), "add")
        out = apply(_mean, out, counts)
    return astype(out, x.dtype, copy=False)


@op("x", "src", indices=("index",))
def scatter_add(x: Data, axis: int, index: Data, src: Data, *, deterministic: bool = False) -> Any:
    """`scatter` with `reduce="sum"`."""
    return scatter(x, axis, index, src, "sum", deterministic=deterministic)
