"""Ops that make arrays. Those that are given no array return a `kg.Array`, on `device` or else the default one."""

import math
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays import conversion
from kgen.arrays.array import Array, allocate, asarray
from kgen.errors import CallArgumentError
from kgen.ir.types import DType, integer_range
from kgen.ops.arguments import NUMBERS, Data, as_dtype, as_shape, integer, number, op, resident
from kgen.ops.elementwise import assign
from kgen.ops.rounding import rounded_quotient
from kgen.runtime import discovery
from kgen.runtime.device import Device
from kgen.runtime.symbolic import Placeholder, Symbolic, is_concrete

Place = Device | str | None
"""A `device=` argument. None is the default device."""


def _chosen(device: Place) -> Device:
    return discovery.current_device() if device is None else discovery.device(device)


@op()
def empty(shape: Any, dtype: Any = kg.f32, *, device: Place = None) -> Array:
    """An array whose elements are undefined until they are written."""
    return allocate(_chosen(device), kg.f32 if dtype is None else as_dtype(dtype), as_shape(shape))


def _type_of(value: Any) -> DType:
    """The type of an array that is filled with this number."""
    if isinstance(value, np.generic):
        return conversion.argument_type(value.dtype, "fill_value")
    if isinstance(value, bool):
        return kg.bool
    return kg.i32 if isinstance(value, int | Symbolic) else kg.f32


@op()
def full(shape: Any, fill_value: Data, dtype: Any = None, *, device: Place = None) -> Array:
    """An array of `fill_value`, a number or an array that broadcasts to `shape`. Its type is the default `dtype`."""
    if isinstance(fill_value, (*NUMBERS, Placeholder)):
        out: Array = empty(shape, _type_of(fill_value) if dtype is None else dtype, device=device)
    else:
        fill_value = resident(fill_value, "fill_value", _chosen(device))
        out = empty(shape, fill_value.dtype if dtype is None else dtype, device=device or fill_value.device)
    assign(out, fitted(fill_value, out.dtype, "fill_value"))
    return out


def fitted(value: Any, dtype: DType, name: str) -> Any:
    """A value that is to be stored as `dtype`. Refuses a number that an integer type cannot hold, as NumPy does."""
    if isinstance(value, float) and dtype.kind in "iu":
        if not math.isfinite(value):
            raise CallArgumentError(f"{name} is {value}, which does not fit {dtype}")
        # As a scalar of a kernel, it would be rounded to f32 first.
        value = int(value)
    if type(value) is int and dtype.kind in "iu":
        low, high = integer_range(dtype)
        if not low <= value <= high:
            raise CallArgumentError(f"{name} is {value}, which does not fit {dtype}")
    return value


@op()
def zeros(shape: Any, dtype: Any = kg.f32, *, device: Place = None) -> Any:
    """An array of zeros."""
    return full(shape, 0.0, dtype, device=device)


@op()
def ones(shape: Any, dtype: Any = kg.f32, *, device: Place = None) -> Any:
    """An array of ones."""
    return full(shape, 1.0, dtype, device=device)


@op("x")
def empty_like(x: Data, dtype: Any = None, *, shape: Any = None) -> Any:
    """An array with any content, on the device of `x`, and by default with its shape and type."""
    return empty(x.shape if shape is None else shape, x.dtype if dtype is None else dtype, device=x.device)


@op("x", operands=("fill_value",))
def full_like(x: Data, fill_value: Data, dtype: Any = None, *, shape: Any = None) -> Any:
    """An array of `fill_value`, on the device of `x`, and by default with its shape and type."""
    return full(x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype, device=x.device)


@op("x")
def zeros_like(x: Data, dtype: Any = None, *, shape: Any = None) -> Any:
    """An array of zeros, on the device of `x`, and by default with its shape and type."""
    return full_like(x, 0.0, dtype, shape=shape)


@op("x")
def ones_like(x: Data, dtype: Any = None, *, shape: Any = None) -> Any:
    """An array of ones, on the device of `x`, and by default with its shape and type."""
    return full_like(x, 1.0, dtype, shape=shape)


@kg.kernel
def _count(out: kg.Tensor, start: float, step: float) -> None:
    """Counts in the type of its scalars."""
    (i,) = kg.axes(1)
    out[i] = start + step * i


@kg.kernel
def _count_wide(out: kg.Tensor, start: int, step: int) -> None:
    """Counts in i64."""
    (i,) = kg.axes(1)
    out[i] = kg.cast(start, kg.i64) + kg.cast(step, kg.i64) * i


@kg.kernel
def _count_exactly(out: kg.Tensor, start: int, step: int) -> None:
    """Counts in integers modulo 2^32, so that a step may be longer than the greatest i32."""
    (i,) = kg.axes(1)
    count = kg.cast(start, kg.u32) + kg.cast(step, kg.u32) * i
    out[i] = count if out.dtype == kg.u32 else count.astype(kg.i32)


def _named_range(start: int, stop: int, step: int, dtype: Any, device: Place) -> Array:
    """`arange` in an exported function, for integers of which some are named extents."""
    if not step:
        raise CallArgumentError(f"there is no range from {start} to {stop} in steps of 0")
    span = stop - start if step > 0 else start - stop
    out: Array = empty(max((span + abs(step) - 1) // abs(step), 0), kg.i32 if dtype is None else dtype, device=device)
    _count(out, start, step)
    return out


@op()
def arange(
    start: float = 0, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: Place = None
) -> Any:
    """The numbers `start, start + step, ...` up to but not including `stop`. One argument alone is the stop."""
    if stop is None:
        start, stop = 0, start
    if not is_concrete((start, stop, step)):
        return _named_range(integer(start, "start"), integer(stop, "stop"), integer(step, "step"), dtype, device)
    if not all(math.isfinite(number(x, "a bound or step")) for x in (start, stop, step)) or not step:
        raise CallArgumentError(f"there is no range from {start} to {stop} in steps of {step}")
    if dtype is None:
        dtype = kg.i32 if all(isinstance(x, int | np.integer) for x in (start, stop, step)) else kg.f32
    is_whole = start % 1 == step % 1 == 0
    if is_whole:
        start, stop, step = int(start), math.ceil(stop) if step > 0 else math.floor(stop), int(step)
        length = max(-((start - stop) // step), 0)  # The quotient, rounded up.
    else:
        length = max(math.ceil((stop - start) / step), 0)
    dtype = as_dtype(dtype)
    ends = (start, start + (length - 1) * step) if length else ()
    for end in ends:
        fitted(end, dtype, "an element")
    out = empty(length, dtype, device=device)
    if is_whole and dtype == kg.i64:
        _count_wide(out, start, step)
    elif is_whole and (dtype.kind in "iu" or all(abs(end) < 2**31 for end in ends)):
        _count_exactly(out, start % 2**32, step % 2**32)
    else:
        _count(out, float(start), float(step))
    return out


@kg.kernel
def _space_evenly(out: kg.Tensor, start: float, stop: float, *, endpoint: bool) -> None:
    """Counts each half from its own end, so that both ends are exact."""
    (i,) = kg.axes(1)
    steps = kg.maximum(out.shape[0] - 1 if endpoint else out.shape[0], 1)
    span = kg.cast(stop - start, kg.f32)
    step = kg.sign(span) * rounded_quotient(kg.abs(span), kg.cast(steps, kg.f32))
    out[i] = kg.where(i <= steps // 2, start + step * i, stop - step * (steps - i))


@op()
def linspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, *, dtype: Any = None, device: Place = None
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last of them if `endpoint`."""
    start, stop, num = number(start, "start"), number(stop, "stop"), integer(num, "num", 0)
    dtype = kg.f32 if dtype is None else as_dtype(dtype)
    if dtype.kind != "f":
        # In f32, a number that should be whole could be rounded down to the one below.
        return asarray(np.floor(np.linspace(start, stop, num, bool(endpoint))), dtype, _chosen(device))
    out = empty(num, dtype, device=device)
    _space_evenly(out, start, stop, endpoint=bool(endpoint))
    return out


@kg.kernel
def _diagonal(out: kg.Tensor, k: int) -> None:
    row, column = kg.axes(2)
    out[row, column] = column - row == k


@op()
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = kg.f32, *, device: Place = None) -> Any:
    """An `N` by `M` matrix with ones on the diagonal that lies `k` above the main one."""
    out = empty((N, N if M is None else M), dtype, device=device)
    _diagonal(out, integer(k, "k"))
    return out
