"""Ops that move or select elements, and compute nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays import conversion
from kgen.arrays.array import Array, allocate, asarray
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import DTYPES, DType
from kgen.ops.arguments import NUMBERS, Data, as_dtype, axis_of, integer, is_sequence, op
from kgen.ops.creation import fitted
from kgen.ops.elementwise import Function, apply, assign, in_kernels
from kgen.ops.shaping import broadcast, narrowed, reshaped
from kgen.runtime.symbolic import Symbolic

_KINDS_IN_ORDER = "b", "u", "i", "f"
"""Bools, unsigned and signed integers, and floats: each is promoted to those after it."""


@functools.cache
def _cast_to(dtype: DType) -> Function:
    """The scalar function that converts to `dtype`."""
    return lambda x: x.astype(dtype)


@in_kernels(lambda x, dtype, *, copy=True: kg.cast(x, dtype))
@op("x")
def astype(x: Data, dtype: Any, *, copy: bool = True) -> Any:
    """`x` in another type. Floats round to nearest even; to an integer, they truncate and saturate."""
    dtype = as_dtype(dtype)
    return x if dtype == x.dtype and not copy else apply(_cast_to(dtype), x)


@op("x")
def ascontiguousarray(x: Data, dtype: Any = None) -> Any:
    """`x` itself if it is row-major and of that type, else such a copy. It has at least one dimension."""
    return astype(reshaped(x, x.shape or (1,)), x.dtype if dtype is None else dtype, copy=not x._layout.is_dense)


def common_type(a: DType, b: DType) -> DType:
    """The type that the language promotes loads of these two types to."""
    low, high = sorted((a, b), key=lambda dtype: _KINDS_IN_ORDER.index(dtype.kind))
    if low.kind == "b" or low == high or (high.kind == "f" and low.kind != "f"):
        return high
    if high.kind == "f":
        return kg.f32
    if low.kind == high.kind:
        return low if low.itemsize > high.itemsize else high
    if low == kg.u32:
        raise ShapeError(f"{a} and {b} have no common type", remedy="Convert one of them with .astype.")
    # An unsigned type meets a signed one in the narrowest signed type that holds both.
    return DTYPES[f"i{8 * max(high.itemsize, 2 * low.itemsize)}"]


@op(lists=("arrays",))
def concatenate(arrays: Sequence[Data], axis: int | None = 0, *, dtype: Any = None) -> Any:
    """Joins arrays along a dimension that they have. With `axis=None`, they are flattened first."""
    if not arrays:
        raise CallArgumentError("there must be at least one array")
    if axis is None:
        arrays, axis = [x.ravel() for x in arrays], 0
    first = arrays[0]
    axis = axis_of(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in arrays:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise ShapeError(f"the shapes {first.shape} and {x.shape} may differ only along axis {axis}")
    dtype = functools.reduce(common_type, [x.dtype for x in arrays]) if dtype is None else as_dtype(dtype)
    out, start = allocate(first.device, dtype, (*before, sum(x.shape[axis] for x in arrays), *after)), 0
    for x in arrays:
        assign(narrowed(out, axis, start, x.shape[axis]), x)
        start += x.shape[axis]
    return out


@op(lists=("arrays",))
def stack(arrays: Sequence[Data], axis: int = 0, *, dtype: Any = None) -> Any:
    """Joins arrays of one shape along a new dimension."""
    shapes = list(dict.fromkeys(x.shape for x in arrays))
    if len(shapes) > 1:
        raise ShapeError(f"the arrays must have one shape, and have {shapes[0]} and {shapes[1]}")
    shape = shapes[0] if shapes else ()
    axis = axis_of(axis, len(shape) + 1)
    return concatenate([reshaped(x, (*shape[:axis], 1, *shape[axis:])) for x in arrays], axis, dtype=dtype)


def _edge(at: Any, extent: Any) -> Any:
    return kg.clip(at, 0, extent - 1)


def _wrap(at: Any, extent: Any) -> Any:
    return at % extent


def _reflect(at: Any, extent: Any) -> Any:
    return extent - 1 - kg.abs(at % (2 * extent - 2) - (extent - 1))


def _symmetric(at: Any, extent: Any) -> Any:
    turned = at % (2 * extent)
    return kg.minimum(turned, 2 * extent - 1 - turned)


_PAD_MODES = {"constant": None, "edge": _edge, "reflect": _reflect, "symmetric": _symmetric, "wrap": _wrap}
"""For each mode, the function from any position and an extent to the position that is read."""


@kg.kernel
def _pad(x: kg.Tensor, fill: float, *widths: int, padded: tuple[int, ...], source: Function | None) -> kg.Tensor:
    """Pads the dimensions in `padded`, for each of which `widths` has a pair.

    `source` takes a position outside a dimension to one inside it; with None, those positions hold `fill`.
    """
    axes = [kg.arange(extent) for extent in x.shape]
    at = list(axes)
    for n, d in enumerate(padded):
        axes[d] = kg.arange(widths[2 * n] + x.shape[d] + widths[2 * n + 1])
        at[d] = source(axes[d] - widths[2 * n], x.shape[d]) if source else axes[d] - widths[2 * n]
    return x.get(*at, fill=kg.cast(fill, x.dtype)).order(*axes)


def _plain(item: Any) -> Any:
    """A Python number in place of one of NumPy's, or of its array with no dimensions."""
    return item.item() if isinstance(item, np.ndarray | np.generic) and not item.ndim else item


def _pairs(given: Any, ndim: int, name: str) -> list[list[Any]]:
    """An option of `pad` as `[before, after]` for each dimension. Items are kept as they are, and so are Arrays."""
    if isinstance(given, Array) and not given.requires_grad and given.dtype.kind != "f":
        given = given.tolist()
    elif not isinstance(given, (Array, Sequence, Symbolic, *NUMBERS)):
        given = conversion.as_host(given, name).tolist()
    rows = list(given) if is_sequence(given) else [given]
    if not any(map(is_sequence, rows)):
        rows = [rows] if rows else []
    if len(rows) not in (1, ndim) or not all(is_sequence(row) and len(row) in (1, 2) for row in rows):
        raise CallArgumentError(f"{name} {given} does not give a pair for each of {ndim} dimensions")
    pairs = [[_plain(row[0]), _plain(row[-1])] for row in rows]
    if not all(isinstance(item, (Array, Symbolic, *NUMBERS)) and not is_sequence(item) for p in pairs for item in p):
        raise CallArgumentError(f"{name} must hold numbers, and is {given!r}")
    return pairs * ndim if len(pairs) == 1 else pairs


@op("x")
def pad(x: Data, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """Extends `x` at both ends of each dimension.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy. `pad_width` and `constant_values` are
    each one number, a pair `(before, after)`, or a pair for each dimension. Constant values that are arrays get their
    gradients.
    """
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise CallArgumentError(f"there is no mode {mode!r}", remedy=f"The modes are {', '.join(_PAD_MODES)}.")
    pairs = _pairs(pad_width, x.ndim, "pad_width")
    padded = tuple(d for d, pair in enumerate(pairs) if any(isinstance(n, Symbolic) or n for n in pair))
    widths = [integer(width, "pad_width", 0) for d in padded for width in pairs[d]]
    if mode != "constant" and any(x.shape[d] == 0 for d in padded):
        raise ShapeError(f"mode {mode!r} cannot extend an empty dimension of an array of shape {x.shape}")
    if isinstance(constant_values, NUMBERS):
        fill = fitted(constant_values, x.dtype, "constant_values")
        return _pad(x, fill, *widths, padded=padded, source=_PAD_MODES[mode])
    if mode != "constant":
        raise CallArgumentError(f"mode {mode!r} takes no constant_values")
    fills = _pairs(constant_values, x.ndim, "constant_values")
    out = _pad(x, 0, *widths, padded=padded, source=None)
    # As in NumPy, a corner takes the fill of its last dimension.
    for d, before, after in zip(padded, widths[::2], widths[1::2], strict=True):
        for start, width, fill in zip((0, before + x.shape[d]), (before, after), fills[d], strict=True):
            fill = asarray(fill, device=x.device) if isinstance(fill, Array) else fill
            assign(narrowed(out, d, start, width), fitted(fill, x.dtype, "constant_values"))
    return out


@kg.kernel
def _triangle(x: kg.Tensor, k: int, *, lower: bool) -> kg.Tensor:
    *batch, row, column = kg.axes(x.ndim)
    value = x[*batch, row, column]
    is_kept = column - row <= k if lower else column - row >= k
    return kg.where(is_kept, value, kg.cast(0, x.dtype)).order(*batch, row, column)


def _triangle_of(x: Array, k: int, lower: bool) -> Any:
    """`tril` or `triu`. As in NumPy, a vector is taken as each row of a square matrix."""
    if not x.ndim:
        raise ShapeError("x must have at least one dimension")
    x = broadcast(x, x.shape * 2) if x.ndim == 1 else x
    return _triangle(x, integer(k, "k"), lower=lower)


@op("x")
def tril(x: Data, k: int = 0) -> Any:
    """Zeroes what is above diagonal `k` of the last two dimensions."""
    return _triangle_of(x, k, lower=True)


@op("x")
def triu(x: Data, k: int = 0) -> Any:
    """Zeroes what is below diagonal `k` of the last two dimensions."""
    return _triangle_of(x, k, lower=False)


def filled(x: Any, mask: Any, value: Any) -> Any:
    """The scalar function of `masked_fill`."""
    return kg.where(mask, kg.cast(value, x.dtype), x)


@in_kernels(filled)
@op("x", "mask", operands=("value",))
def masked_fill(x: Data, mask: Data, value: Data) -> Any:
    """`value`, in the type of `x`, where `mask` is true, and `x` elsewhere."""
    if mask.dtype != kg.bool:
        raise ShapeError(f"mask must be bool, not {mask.dtype}")
    return apply(filled, x, mask, fitted(value, x.dtype, "value"))
