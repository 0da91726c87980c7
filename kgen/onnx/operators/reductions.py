"""Operators that reduce or scan along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kgen import ops
from kgen.ir.types import DType, carrier, f32, integer_range
from kgen.onnx.operators.indexing import positions
from kgen.onnx.operators.shapes import along, as_axes
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, as_tensor, cast, dtype_of, is_host, library, only
from kgen.runtime.symbolic import surely_equal

Axes = tuple[int, ...]
Reduction = Callable[[Tensor, Axes, bool], Any]


def _limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of a type."""
    return (-math.inf, math.inf) if dtype.kind == "f" else integer_range(dtype)


def _extreme(name: str, end: int) -> Reduction:
    """Makes a maximum or a minimum.

    Over no elements it gives the type's least value if `end` is 0, or else its greatest.
    """

    def reduce(x: Tensor, axes: Axes, keepdims: bool) -> Any:
        is_empty = any(surely_equal(x.shape[axis], 0) for axis in axes)
        initial = {"initial": _limits(dtype_of(x))[end]} if is_empty else {}
        return getattr(library(x), name)(x, axes, keepdims=keepdims, **initial)

    return reduce


def _sum(x: Tensor, axes: Axes, keepdims: bool) -> Any:
    return library(x).sum(x, axes, keepdims=keepdims)


def _wide(x: Tensor) -> Any:
    """An Array in the type that its arithmetic is done in, so that a square or a sum of f16 does not overflow."""
    return cast(x, carrier(x.dtype))


_ON_HOST_TOO: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x, axes, keepdims: library(x).prod(x, axes, keepdims=keepdims),
    "ReduceMax": _extreme("max", 0),
    "ReduceMin": _extreme("min", 1),
}
_ON_DEVICE: dict[str, Reduction] = {
    "ReduceMean": lambda x, axes, keepdims: ops.mean(x, axes, keepdims=keepdims),
    "ReduceL1": lambda x, axes, keepdims: _sum(ops.abs(x), axes, keepdims),
    "ReduceL2": lambda x, axes, keepdims: ops.sqrt(_sum(ops.square(cast(x, f32)), axes, keepdims)),
    "ReduceSumSquare": lambda x, axes, keepdims: _sum(ops.square(_wide(x)), axes, keepdims),
    "ReduceLogSum": lambda x, axes, keepdims: ops.log(_sum(cast(x, f32), axes, keepdims)),
    "ReduceLogSumExp": lambda x, axes, keepdims: ops.logsumexp(x, axes, keepdims=keepdims),
}


def _reduction(reduce: Reduction) -> Callable[..., Any]:
    """Makes the operator of a reduction, which takes its axes as an attribute or as an input."""

    def function(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = () if axes is None else as_axes(axes)
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(x.ndim))
        result = as_tensor(reduce(x, chosen, bool(keepdims)))
        if is_host(x):
            return result if x.dtype == object else result.astype(x.dtype)
        return cast(result, x.dtype)

    return function


for _op, _reduce in (_ON_HOST_TOO | _ON_DEVICE).items():
    operator(_op, settings=("axes",), runs_on_host=_op in _ON_HOST_TOO)(_reduction(_reduce))


def _position_of(find: Callable[..., Any]) -> Callable[..., Any]:
    """Makes ArgMax or ArgMin from the op."""

    def function(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - find(ops.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return function


operator("ArgMax")(_position_of(ops.argmax))
operator("ArgMin")(_position_of(ops.argmin))


def _scan(scan: Callable[..., Any], identity: int) -> Callable[..., Any]:
    """Makes CumSum or CumProd from the op."""

    def function(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
        axis = only(axis)
        if reverse:
            x = ops.flip(x, axis)
        if exclusive:
            widths = [(int(place == axis % x.ndim), 0) for place in range(x.ndim)]
            x = along(ops.pad(x, widths, constant_values=identity), axis, slice(-1))
        totals = cast(scan(x, axis), x.dtype)
        return ops.flip(totals, axis) if reverse else totals

    return function


operator("CumSum", settings=("axis",))(_scan(ops.cumsum, 0))
operator("CumProd", settings=("axis",))(_scan(ops.cumprod, 1))


def _hardmax(x: Tensor, axis: int) -> Any:
    return cast(ops.argmax(x, axis, keepdims=True) == positions(x.shape[axis], axis, x.ndim), x.dtype)


def _along_rows(function: Callable[[Tensor, int], Any]) -> Callable[..., Any]:
    """Makes Softmax or one of its kin. Before opset 13, these take all the dimensions from `axis` on as one."""

    def run(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = 1 if axis is None else axis
        return function(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:]))), -1).reshape(x.shape)

    return run


operator("Softmax")(_along_rows(ops.softmax))
operator("LogSoftmax")(_along_rows(ops.log_softmax))
operator("Hardmax")(_along_rows(_hardmax))


@operator()
def GlobalAveragePool(x: Tensor) -> Any:
    return ops.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator()
def GlobalMaxPool(x: Tensor) -> Any:
    return ops.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator()
def GlobalLpPool(x: Tensor, *, p: int = 2) -> Any:
    return cast(_sum(ops.abs(cast(x, f32)) ** p, tuple(range(2, x.ndim)), True) ** (1 / p), x.dtype)


@operator(most_outputs=2, choices={"reduction": ("none", "sum", "mean")})
def SoftmaxCrossEntropyLoss(
    x: Tensor, labels: Tensor, weight: Tensor = None, *, ignore_index: int = -100, reduction: str = "mean", outputs: int
) -> Any:
    loss = ops.cross_entropy(x, labels, weight, ignore_index, reduction)
    return loss if outputs == 1 else (loss, ops.log_softmax(x, 1))
