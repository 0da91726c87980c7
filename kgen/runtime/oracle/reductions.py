"""Reductions and scans of values. Sums of floats are carried in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kgen.ir.index import INT_MAX
from kgen.ir.pointwise import Array
from kgen.runtime.oracle.values import (
    Dims,
    Held,
    LinearIndex,
    RunTimeAxis,
    Value,
    Window,
    apply,
    both,
    hold,
    hold_if_fits,
    scalar,
    select,
    shape_of,
    slices,
    union,
    windows,
)

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def identity(kind: str, dtype: np.dtype[Any]) -> Held:
    """Gives the value that a reduction starts from."""
    if kind not in ("max", "min"):
        return scalar(kind in ("prod", "all"), dtype)
    if dtype.kind in "iu":
        return scalar(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max, dtype)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    return scalar(low if kind == "max" else high, dtype)


def accumulator(kind: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Gives the type in which a reduction of `dtype` keeps its total."""
    return np.dtype(np.float64) if kind == "sum" and dtype.kind == "f" else dtype


class _Reduction(Value):
    """A reduction of `operand` over some dimensions, computed a window at a time."""

    __slots__ = ("kind", "operand", "over")

    def __init__(self, kind: str, operand: Value, over: Dims) -> None:
        super().__init__(tuple(d for d in operand.dims if d not in over), operand.dtype, operand.depth + 1, True)
        self.kind, self.operand, self.over = kind, operand, over

    def compute(self, window: Window) -> Array:
        outer = {dim: window[dim] for dim in self.dims if dim in window}
        dims, ufunc = union([self.dims, self.over]), UFUNCS[self.kind]
        positions = tuple(dims.index(dim) for dim in self.over)
        total = np.full(
            shape_of(self.dims, outer), identity(self.kind, self.dtype).array, accumulator(self.kind, self.dtype)
        )
        for inner in windows(dims, [self.operand], outer):
            part = self.operand.along(dims, inner)
            if len(self.operand.dims) < len(dims):
                part = np.broadcast_to(part, shape_of(dims, inner))
            target = total[slices(self.dims, inner, outer)]
            ufunc(target, ufunc.reduce(part, positions, total.dtype), out=target)
        return total.astype(self.dtype, copy=False)


def reduce(kind: str, value: Value, over: Dims, mask: Value | None = None) -> Value:
    """Reduces `value` over some dimensions, taking only the positions where `mask` holds."""
    if mask is not None:
        value = select(mask, value, identity(kind, value.dtype))
    return hold_if_fits(_Reduction(kind, value, over))


def reduce_all(kind: str, value: Value) -> Any:
    """Reduces `value` over every dimension, to a Python number."""
    if isinstance(value, Held) and value.array.size:
        return UFUNCS[kind].reduce(value.array, None).item()
    return hold(reduce(kind, value, value.dims)).array.item()


def value_range(value: Value) -> tuple[int, int]:
    """Gives the least and the greatest element of an integer value."""
    return value.range if isinstance(value, LinearIndex) else (reduce_all("min", value), reduce_all("max", value))


def project(mask: Value | None, dims: Iterable[RunTimeAxis]) -> Value | None:
    """Narrows a mask to `dims`. The result holds where `mask` holds at some position of its other dimensions."""
    if mask is None:
        return None
    kept = set(dims)
    others = tuple(dim for dim in mask.dims if dim not in kept)
    return reduce("any", mask, others) if others else mask


def arg_extreme(kind: str, value: Value, over: Dims, position: Value, mask: Value | None) -> Value:
    """Gives the first `position` of the min or max, or of a NaN. It is 0 where there is nothing to compare."""
    value = hold_if_fits(value)
    found = apply(lambda x, best: (x == best) | (x != x), bool, value, reduce(kind, value, over, mask))
    first = reduce("min", position, over, both(found, mask))
    return apply(lambda n: np.where(n == INT_MAX, 0, n), np.int32, first)


def cumulate(kind: str, value: Value, dim: RunTimeAxis, mask: Value | None) -> Value:
    """Gives the running totals of a built-in reduction along `dim`."""
    value = select(mask, value, identity(kind, value.dtype))
    dims = union([value.dims, [dim]])
    result = np.empty(shape_of(dims, {}), value.dtype)
    for window in windows(dims, [value], {}, whole=dim):
        part = np.broadcast_to(value.along(dims, window), shape_of(dims, window))
        running = UFUNCS[kind].accumulate(part, dims.index(dim), accumulator(kind, value.dtype))
        result[slices(dims, window)] = running
    return Held(dims, result)


def scan(
    combine: Callable[[Sequence[Value]], Sequence[Value]], values: Sequence[Value], dim: RunTimeAxis, mask: Value | None
) -> list[Value]:
    """Scans along `dim` with the user's own `combine`, in rounds that double how far back each position has gathered.

    The positions where `mask` holds must be consecutive.
    """
    dims = union([[dim], *(x.dims for x in values), mask.dims if mask else ()])
    shape = shape_of(dims, {})
    arrays = [np.broadcast_to(hold(x).along(dims, {}), shape).copy() for x in values]
    present = np.broadcast_to(hold(mask).along(dims, {}), shape) if mask else None
    distance = 1
    while distance < dim.size:
        pairs = tuple(RunTimeAxis(d.number, d.size - distance) if d is dim else d for d in dims)
        earlier, later = (slices(dims, {dim: range(s, s + dim.size - distance)}) for s in (0, distance))
        combined = combine([Held(pairs, array[side]) for side in (earlier, later) for array in arrays])
        # A result may be an operand itself, which the updates would change.
        updates = [hold(x).along(pairs, {}).copy() for x in combined]
        for array, update in zip(arrays, updates, strict=True):
            np.copyto(array[later], update, where=True if present is None else present[earlier])
        distance *= 2
    return [Held(dims, array) for array in arrays]
