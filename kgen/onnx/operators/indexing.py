"""Operators that gather, scatter and select."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kgen import ops
from kgen.ir.types import boolean, i32
from kgen.onnx.operators.shapes import along
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, as_number, cast, is_host, only
from kgen.ops.arguments import axis_of
from kgen.runtime.symbolic import surely_equal

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def positions(extent: Any, axis: int, rank: int) -> Any:
    """The numbers from 0 up to `extent`, along one axis of a tensor that broadcasts along the others."""
    return ops.arange(extent).reshape([extent if place == axis % rank else 1 for place in range(rank)])


@operator(runs_on_host=True, numbers=("indices",), takes_halves=True)
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    if is_host(x):
        return NotImplemented if indices.dtype == object else np.take(x, indices, axis)
    if not is_host(indices):
        return ops.take(x, indices, axis)
    axis = axis_of(axis, x.ndim)
    return along(x, axis, as_number(indices)).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    for other, extent in enumerate(indices.shape):
        if other != axis_of(axis, x.ndim) and not surely_equal(extent, x.shape[other]):
            x = along(x, other, slice(extent))
    return ops.take_along_axis(x, indices, axis)


def _coordinates(indices: Tensor) -> tuple[Any, ...]:
    """One tensor of indices for each dimension, from a tensor whose last dimension lists them."""
    return tuple(indices[..., place] for place in range(indices.shape[-1]))


@operator()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    batches = [positions(indices.shape[axis], axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*batches, *_coordinates(indices))]


@operator("ScatterElements", "Scatter", choices={"reduction": _REDUCTIONS})
def ScatterElements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Any:
    return ops.scatter(x, axis, indices, updates, _REDUCTIONS[reduction])


@operator(choices={"reduction": _REDUCTIONS})
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    if reduction == "none":
        result = x.copy()
        result[_coordinates(indices)] = updates
        return result
    # Each list of coordinates becomes the number of a row, by a gather that also checks them.
    indexed, count = x.shape[: indices.shape[-1]], math.prod(indices.shape[:-1])
    rows, width = math.prod(indexed), math.prod(x.shape[len(indexed) :])
    numbers = ops.arange(rows).reshape(indexed)[_coordinates(indices)].reshape(count, 1)
    index, source = ops.broadcast_to(numbers, (count, width)), updates.reshape(count, width)
    return ops.scatter(x.reshape(rows, width), 0, index, source, _REDUCTIONS[reduction]).reshape(x.shape)


@operator(choices={"mode": ("linear", "circular")})
def TensorScatter(cache: Tensor, update: Tensor, starts: Tensor = None, *, axis: int = -2, mode: str = "linear") -> Any:
    index = positions(update.shape[axis], axis, update.ndim)
    if starts is not None:
        index = index + starts.reshape(starts.shape + (1,) * (update.ndim - 1))
    if mode == "circular":
        index = index % cache.shape[axis]
    return ops.scatter(cache, axis, ops.broadcast_to(index, update.shape), update)


@operator(settings=("depth",))
def OneHot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Any:
    depth, indices = int(only(depth)), ops.expand_dims(cast(indices, i32), axis)
    is_hot = ops.where(indices < 0, indices + depth, indices) == positions(depth, axis, indices.ndim)
    return ops.where(is_hot, values[1], values[0])


@operator(reads_back=True)
def NonZero(x: Tensor) -> Any:
    return ops.stack(ops.nonzero(x))


@operator(reads_back=True)
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Any:
    return ops.take(x, ops.nonzero(condition)[0], axis)


@operator(most_outputs=4, reads_back=True)
def Unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    """The distinct slices, where each first stands, which of them each slice is, and how often each comes."""
    rows = x.ravel() if axis is None else ops.moveaxis(x, axis, 0)
    count, width = rows.shape[0], math.prod(rows.shape[1:])
    rows, order = rows.reshape(count, width), ops.arange(count)
    for column in reversed(range(width)):  # Sorts are stable, so the first column counts most.
        order = order[ops.argsort(rows[:, column][order])]
    in_order = rows[order]
    is_first = ops.ones(count, boolean)
    is_first[1:] = ops.any(in_order[1:] != in_order[:-1], 1)
    (starts,) = ops.nonzero(is_first)
    firsts, counts = order[starts], ops.diff(ops.pad(starts, (0, 1), constant_values=count))
    inverse = (ops.cumsum(is_first) - 1)[ops.argsort(order)]
    if not sorted:
        by_place = ops.argsort(firsts)
        firsts, inverse, counts = firsts[by_place], ops.argsort(by_place)[inverse], counts[by_place]
    return ops.take(x, firsts, axis), firsts, inverse, counts


@operator(settings=("k",), most_outputs=2)
def TopK(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return tuple(ops.topk(x, only(k), axis, bool(largest)))


@operator()
def ReverseSequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    time = positions(x.shape[time_axis], time_axis, x.ndim)
    lengths = lengths.reshape([-1 if axis == batch_axis else 1 for axis in range(x.ndim)])
    index = ops.where(time < lengths, lengths - 1 - time, time)
    return ops.take_along_axis(x, ops.broadcast_to(index, x.shape), time_axis)
