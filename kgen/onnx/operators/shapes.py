"""Operators that ask for a shape, make a tensor of one, or rearrange a tensor's elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen import ops
from kgen.errors import ShapeError
from kgen.ir.index import INT_MAX
from kgen.onnx.operators.table import operator
from kgen.onnx.values import (
    Tensor,
    as_number,
    as_setting,
    device_type,
    dtype_of,
    host_integers,
    is_host,
    library,
    only,
)
from kgen.ops.arguments import axis_of, broadcast_shapes
from kgen.runtime.symbolic import is_concrete, surely_equal

_NO_LIMIT = INT_MAX
"""A slice's bound of at least this magnitude means the end of the dimension."""
_LONGEST_HOST_RANGE = 1 << 16
"""A longer range, or a tensor that is repeated more often, is data and no shape, and is made on the device."""
_ZERO = np.zeros(1, np.float32)


@operator(runs_on_host=True)
def Identity(x: Any) -> Any:
    return x


@operator(runs_on_host=True)
def Shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Any:
    return host_integers(x.shape[start:end])


@operator(runs_on_host=True)
def Size(x: Tensor) -> Any:
    return math.prod(x.shape)


@operator(settings=("shape",), runs_on_host=True, is_generator=True)
def ConstantOfShape(shape: Any, *, value: Tensor = _ZERO, on_host: bool) -> Any:
    if not on_host:
        return ops.full(shape, as_number(value), dtype_of(value))
    return np.broadcast_to(value.reshape(()), shape) if is_concrete(shape) else NotImplemented


@operator(settings=("limit", "delta"), anywhere=("start",), runs_on_host=True, is_generator=True)
def Range(start: Tensor, limit: Any, delta: Any, *, stash_type: int = 1, on_host: bool) -> Any:
    first, limit, delta = only(as_setting(start)), only(limit), only(delta)
    if not on_host:
        return ops.arange(first, limit, delta, dtype_of(start))
    is_short = is_concrete([first, limit, delta]) and abs(limit - first) <= abs(delta) * _LONGEST_HOST_RANGE
    return np.arange(first, limit, delta).astype(start.dtype) if is_short else NotImplemented


@operator(anywhere=("x",))
def EyeLike(x: Tensor, *, dtype: int = 0, k: int = 0) -> Any:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, device_type(dtype) if dtype else dtype_of(x))


@operator(settings=("shape",), runs_on_host=True)
def Reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Any:
    return x.reshape(shape if allowzero else with_zeros_copied(x.shape, shape))


def with_zeros_copied(old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
    """The shape that a Reshape asks for, in which a 0 means the extent that the dimension had."""
    return tuple(old[place] if surely_equal(extent, 0) else extent for place, extent in enumerate(new))


@operator(runs_on_host=True)
def Flatten(x: Tensor, *, axis: int = 1) -> Any:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator(settings=("axes",), runs_on_host=True)
def Squeeze(x: Tensor, axes: Any = None) -> Any:
    return library(x).squeeze(x, None if axes is None else as_axes(axes))


@operator(settings=("axes",), runs_on_host=True)
def Unsqueeze(x: Tensor, axes: Any) -> Any:
    return library(x).expand_dims(x, as_axes(axes))


def as_axes(axes: Any) -> tuple[int, ...]:
    return tuple(axes) if isinstance(axes, list) else (axes,)


@operator(runs_on_host=True)
def Transpose(x: Tensor, *, perm: Any = None) -> Any:
    return library(x).transpose(x, perm)


@operator(settings=("shape",), runs_on_host=True, is_generator=True)
def Expand(x: Tensor, shape: Any) -> Any:
    shape = broadcast_shapes(x.shape, tuple(shape))
    return NotImplemented if is_host(x) and not is_concrete(shape) else library(x).broadcast_to(x, shape)


@operator(settings=("repeats",), runs_on_host=True, is_generator=True)
def Tile(x: Tensor, repeats: Any) -> Any:
    is_short = is_concrete(repeats) and math.prod(repeats) <= _LONGEST_HOST_RANGE
    return NotImplemented if is_host(x) and not is_short else library(x).tile(x, tuple(repeats))


@operator(runs_on_host=True)
def Concat(x: Tensor, *others: Tensor, axis: int) -> Any:
    # PyTorch lets an empty vector be joined to a tensor of any rank, and its exporter passes that on.
    parts = [part for part in (x, *others) if not (part.ndim == 1 and surely_equal(part.shape[0], 0))] or [x]
    return library(*parts).concatenate(parts, axis)


def along(x: Tensor, axis: int, index: Any) -> Any:
    """`x` indexed along one axis by an integer or a slice, which gives a view."""
    return x[(slice(None),) * axis_of(axis, x.ndim) + (index, ...)]


@operator(settings=("starts", "ends", "axes", "steps"), runs_on_host=True)
def Slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    if is_host(x) and not is_concrete([*starts, *ends]):
        return NotImplemented
    axes = range(len(starts)) if axes is None else axes
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        if step < 0 and start < -x.shape[axis]:
            start = 0  # ONNX clamps this start to the first element, where Python would take none.
        is_endless = is_concrete([end]) and (end >= _NO_LIMIT if step > 0 else end <= -_NO_LIMIT)
        is_from_start = step > 0 and surely_equal(start, 0)
        x = along(x, axis, slice(None if is_from_start else start, None if is_endless else end, step))
    return x


def pieces(x: Tensor, axis: int, sizes: Sequence[Any]) -> list[Any]:
    """Views of `x` that follow one another along an axis, and together cover it."""
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ShapeError(f"parts of the sizes {list(sizes)} do not make up an extent of {x.shape[axis]}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, slice(start, stop)) for start, stop in bounds]


@operator(settings=("split",), runs_on_host=True, most_outputs=None)
def Split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Any:
    if not split:
        count = num_outputs or outputs
        size = (x.shape[axis] + count - 1) // count
        split = [size] * (count - 1) + [x.shape[axis] - size * (count - 1)]
    return tuple(pieces(x, axis, split))


@operator(settings=("pads", "value", "axes"), choices={"mode": ("constant", "reflect", "edge", "wrap")})
def Pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    axes = range(x.ndim) if axes is None else axes
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before < 0 or after < 0:
            # A negative pad crops. Where it takes more than there is, the rest comes off the other side's pad.
            length = x.shape[axis] + before + after
            x = along(x, axis, slice(max(-before, 0), max(x.shape[axis] - max(-after, 0), 0)))
            before, after = (0, length - x.shape[axis]) if before < 0 else (length - x.shape[axis], 0)
        widths[axis] = before, after
    if all(surely_equal(width, 0) for pair in widths for width in pair):
        return x
    fill = {"constant_values": 0 if value in (None, []) else only(value)} if mode == "constant" else {}
    return ops.pad(x, widths, mode, **fill)


@operator(settings=("k",))
def Trilu(x: Tensor, k: Any = None, *, upper: int = 1) -> Any:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else only(k))


@operator(choices={"mode": ("DCR", "CRD")})
def DepthToSpace(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator(choices={"mode": ("DCR", "CRD")})
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)
