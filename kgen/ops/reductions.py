"""Reductions over any axes. Each is a function of a value and its reduced axes, which `reduce` runs over an array."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.errors import ShapeError
from kgen.ir.types import DType
from kgen.ops.arguments import Axes, Data, as_dtype, axes_of, integers, number, op
from kgen.ops.broadcasting import reducing_plan
from kgen.ops.chains import chain_of
from kgen.ops.shaping import merge_runs, reshaped
from kgen.runtime.array import Array
from kgen.runtime.layout import Layout, Shape

Reduction = Callable[..., Any]
"""Takes a value, a tuple of its axes and any scalars, and gives a value without those axes."""

_NEED_ELEMENTS = (kg.max, kg.min, kg.argmax, kg.argmin)


def reduce(function: Reduction, x: Array, axis: Axes, keepdims: bool, *scalars: float) -> Any:
    """Every reduction goes through here."""
    named = axis if axis is None or type(axis) is int else integers(axis, "axis")
    plan = _plan(function, x._layout, named, bool(keepdims))
    if deferred := chain_of(x):
        chain, inputs = deferred
        return reducing_plan(chain.function, function, plan.over, plan.result, *chain.layouts).run(inputs, *scalars)
    return reshaped(plan.kernel(reshaped(x, plan.merged), *scalars), plan.result)


@functools.lru_cache(1024)
def _kernel(function: Reduction, is_reduced: tuple[bool, ...]) -> kg.Kernel:
    def reduction(x: kg.Tensor, *scalars: float) -> Any:
        axes = kg.axes(x.ndim)
        over = tuple([axis for axis, gone in zip(axes, is_reduced, strict=True) if gone])
        kept = [axis for axis, gone in zip(axes, is_reduced, strict=True) if not gone]
        return function(x[*axes], over, *scalars).order(*kept)

    return kg.kernel(reduction)


class _Plan(NamedTuple):
    kernel: kg.Kernel
    merged: Shape
    over: tuple[int, ...]
    result: Shape


@functools.lru_cache(4096)
def _plan(function: Reduction, layout: Layout, axis: Axes, keepdims: bool) -> _Plan:
    shape, over = layout.shape, axes_of(axis, len(layout.shape))
    if function in _NEED_ELEMENTS and 0 in [shape[d] for d in over]:
        raise ShapeError(f"an array of shape {shape} has no elements along {'its axes' if axis is None else axis}")
    roles = [d in over for d in range(len(shape))]
    runs = [(roles[d], extent) for d, extent in merge_runs(shape, roles, [layout.strides])]
    if not builtins.any(gone for gone, _ in runs):
        runs.append((True, 1))
    is_reduced, merged = zip(*runs, strict=True)
    result = tuple(1 if d in over else extent for d, extent in enumerate(shape) if keepdims or d not in over)
    return _Plan(_kernel(function, is_reduced), merged, over, result)


@functools.cache
def in_type(function: Reduction, dtype: DType) -> Reduction:
    """As NumPy's `dtype=`: the elements are converted to it, and so is the result."""
    return lambda value, over: function(value.astype(dtype), over).astype(dtype)


def _typed(function: Reduction, dtype: Any) -> Reduction:
    return function if dtype is None else in_type(function, as_dtype(dtype))


@op("x")
def sum(x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The sum. Narrow integers and bools give i32."""
    return reduce(_typed(kg.sum, dtype), x, axis, keepdims)


@op("x")
def prod(x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The product. Narrow integers and bools give i32."""
    return reduce(_typed(kg.prod, dtype), x, axis, keepdims)


@op("x")
def mean(x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The mean. Over nothing, it is NaN."""
    return reduce(_typed(kg.mean, dtype), x, axis, keepdims)


@op("x")
def max(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The greatest element, or NaN if there is one."""
    return reduce(kg.max, x, axis, keepdims)


@op("x")
def min(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The least element, or NaN if there is one."""
    return reduce(kg.min, x, axis, keepdims)


@op("x")
def argmax(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The lowest index of the greatest element. It counts row-major through several axes."""
    return reduce(kg.argmax, x, axis, keepdims)


@op("x")
def argmin(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The lowest index of the least element. It counts row-major through several axes."""
    return reduce(kg.argmin, x, axis, keepdims)


@op("x")
def any(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether some element is not zero."""
    return reduce(kg.any, x, axis, keepdims)


@op("x")
def all(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Whether no element is zero."""
    return reduce(kg.all, x, axis, keepdims)


def _variance(value: Any, over: Any, count: int, ddof: float) -> Any:
    # The mean of squares less the square of the mean would cancel where the mean is large.
    return kg.sum((value - kg.mean(value, over)) ** 2, over) / kg.maximum(count - ddof, 0.0)


def _deviation(value: Any, over: Any, count: int, ddof: float) -> Any:
    variance = _variance(value, over, count, ddof)
    # The root's slope at 0 would make the gradient of equal elements NaN.
    return kg.where(variance == 0, 0.0, kg.sqrt(variance))


def _count(x: Array, axis: Axes) -> int:
    return math.prod([x.shape[d] for d in axes_of(axis, x.ndim)])


@op("x")
def var(x: Data, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """The sum of squared distances from the mean, over the count less `ddof`."""
    return reduce(_variance, x, axis, keepdims, _count(x, axis), number(ddof, "ddof"))


@op("x")
def std(x: Data, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """The square root of `var`."""
    return reduce(_deviation, x, axis, keepdims, _count(x, axis), number(ddof, "ddof"))


def _logsumexp(value: Any, over: Any) -> Any:
    value = value * 1.0
    peak = kg.max(value, over)
    shift = kg.where(kg.isfinite(peak), peak, 0.0)
    return shift + kg.log(kg.sum(kg.exp(value - shift), over))


@op("x")
def logsumexp(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, with no overflow. Over nothing, it is -inf."""
    return reduce(_logsumexp, x, axis, keepdims)
