"""Reductions over any axes. Each is a function of a value and its reduced axes, which `reduce` runs over an array."""

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import DType
from kgen.ops.arguments import Axes, Data, as_dtype, axes_of, integers, number, op, resident
from kgen.ops.chains import chain_of
from kgen.ops.copies import astype
from kgen.ops.creation import fitted
from kgen.ops.elementwise import apply
from kgen.ops.pointwise_kernels import fusing_kernel, reducing_call
from kgen.ops.shaping import broadcast, merge_runs, reshaped
from kgen.runtime.layout import Layout, Shape

Reduction = Callable[..., Any]
"""Takes a value, a tuple of its axes and any scalars, and gives a value without those axes."""

_NEED_ELEMENTS = (kg.max, kg.min, kg.argmax, kg.argmin)
"""The reductions that NumPy refuses over nothing."""


def reduce(function: Reduction, x: Array, axis: Axes, keepdims: bool, *scalars: float) -> Any:
    """Reduces `x` along `axis`. If `x` is deferred, its chain is computed in the same kernel."""
    named = axis if axis is None or type(axis) is int else integers(axis, "axis")
    call = _reduction_call(function, x._layout, named, bool(keepdims))
    if deferred := chain_of(x):
        chain, inputs = deferred
        return reducing_call(chain.function, function, call.over, call.result, *chain.layouts).run(inputs, *scalars)
    return reshaped(call.kernel(reshaped(x, call.merged), *scalars), call.result)


@functools.lru_cache(1024)
def _kernel(function: Reduction, is_reduced: tuple[bool, ...]) -> kg.Kernel:
    """The kernel that reduces the marked dimensions of a tensor."""

    def reduction(x: kg.Tensor, *scalars: float) -> Any:
        axes = kg.axes(x.ndim)
        over = tuple([axis for axis, reduced in zip(axes, is_reduced, strict=True) if reduced])
        kept = [axis for axis, reduced in zip(axes, is_reduced, strict=True) if not reduced]
        return function(x[*axes], over, *scalars).order(*kept)

    return fusing_kernel(reduction)


class _ReductionCall(NamedTuple):
    """A kernel, the shape that it takes its operand in, the reduced dimensions, and the shape of the result."""

    kernel: kg.Kernel
    merged: Shape
    over: tuple[int, ...]
    result: Shape


@functools.lru_cache(4096)
def _reduction_call(function: Reduction, layout: Layout, axis: Axes, keepdims: bool) -> _ReductionCall:
    """Checks a reduction of an array of this layout, and merges its dimensions."""
    shape, over = layout.shape, axes_of(axis, len(layout.shape))
    if function in _NEED_ELEMENTS and 0 in [shape[d] for d in over]:
        raise ShapeError(f"an array of shape {shape} has no elements along {'its axes' if axis is None else axis}")
    roles = [d in over for d in range(len(shape))]
    runs = [(roles[d], extent) for d, extent in merge_runs(shape, roles, [layout.strides])]
    if not builtins.any(reduced for reduced, _ in runs):
        runs.append((True, 1))
    is_reduced, merged = zip(*runs, strict=True)
    result = tuple(1 if d in over else extent for d, extent in enumerate(shape) if keepdims or d not in over)
    return _ReductionCall(_kernel(function, is_reduced), merged, over, result)


@functools.cache
def in_type(function: Reduction, dtype: DType) -> Reduction:
    """`function` with NumPy's `dtype=`: the elements are converted to that, and so is the result."""
    return lambda value, over: function(value.astype(dtype), over).astype(dtype)


def _typed(function: Reduction, dtype: Any) -> Reduction:
    return function if dtype is None else in_type(function, as_dtype(dtype))


def _kept(x: Any, mask: Any, fill: Any) -> Any:
    return kg.where(mask, x, kg.cast(fill, x.dtype))


def _checked_mask(where: Data, x: Array) -> Array:
    """The argument `where`, as a mask of the shape of `x`."""
    mask = resident(where, "where", x.device)
    if mask.dtype != kg.bool:
        raise ShapeError(f"where must be bool, not {mask.dtype}")
    return broadcast(mask, x.shape)


def _masked(x: Array, where: Data, fill: float) -> Any:
    """`x` with `fill` where `where` is false. It is deferred, so the reduction's own kernel computes it."""
    return x if where is True else apply(_kept, x, _checked_mask(where, x), fill)


@functools.cache
def _with_initial(function: Reduction, combine: Callable[[Any, Any], Any]) -> Reduction:
    """The reduction that combines the result of `function` with one more scalar."""

    def reduction(value: Any, over: Any, initial: Any) -> Any:
        result = function(value, over)
        return combine(result, kg.cast(initial, result.dtype))

    return reduction


def _checked_initial(value: Any, dtype: DType) -> Any:
    number(value, "initial")
    return fitted(value, dtype, "initial")


def _accumulate(
    function: Reduction, x: Array, axis: Axes, dtype: Any, keepdims: bool, initial: float | None, where: Data
) -> Any:
    """A sum or a product, with all its options."""
    combine, identity = (operator.add, 0) if function is kg.sum else (operator.mul, 1)
    x, function = _masked(x, where, identity), _typed(function, dtype)
    if initial is None:
        return reduce(function, x, axis, keepdims)
    own = x.dtype if x.dtype.kind == "f" or x.itemsize >= 4 else kg.i32
    initial = _checked_initial(initial, own if dtype is None else as_dtype(dtype))
    return reduce(_with_initial(function, combine), x, axis, keepdims, initial)


@op("x", rare=("where",))
def sum(
    x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Data = True
) -> Any:
    """The sum along `axis`, which is an integer, a tuple of them, or None for all. Narrow integers and bools give i32.

    `dtype` is the type of the result. `keepdims` keeps the summed dimensions, with an extent of 1. `where` is a bool
    mask of the elements that count, and `initial` is a number that counts too.
    """
    if initial is None and where is True:
        return reduce(_typed(kg.sum, dtype), x, axis, keepdims)
    return _accumulate(kg.sum, x, axis, dtype, keepdims, initial, where)


@op("x", rare=("where",))
def prod(
    x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Data = True
) -> Any:
    """The product along `axis`. Narrow integers and bools give i32. The options are as in `sum`."""
    return _accumulate(kg.prod, x, axis, dtype, keepdims, initial, where)


def per_count(total: Any, count: Any, ddof: float = 0.0) -> kg.Value:
    """In a kernel: `total / (count - ddof)`, where a divisor below 0 counts as 0."""
    divisor = kg.maximum(count - ddof, 0.0)
    quotient: kg.Value = total / divisor
    # A driver that sees a sum of nothing folds its quotient to 0, so the NaN of 0 / 0 is spelled out.
    undefined = kg.where((divisor == 0) & (total == 0), kg.nan, 0.0)
    return quotient + undefined.astype(quotient.dtype)


def _masked_mean(x: Array, mask: Array, axis: Axes, keepdims: bool, ddof: float = 0.0) -> Any:
    """The sum under a mask in f32, over the count less `ddof`."""
    total = sum(astype(x, kg.f32, copy=False), axis, keepdims=keepdims, where=mask)
    return apply(per_count, total, sum(mask, axis, keepdims=keepdims), ddof)


def _as_float_of(result: Array, x: Array) -> Any:
    """An f32 result in the type of `x`, if that holds floats."""
    return astype(result, x.dtype, copy=False) if x.dtype.kind == "f" else result


@op("x", rare=("where",))
def mean(x: Data, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Data = True) -> Any:
    """The mean along `axis`, which is NaN if there are no elements. The options are as in `sum`."""
    if where is True:
        return reduce(_typed(kg.mean, dtype), x, axis, keepdims)
    result = _masked_mean(x if dtype is None else astype(x, dtype), _checked_mask(where, x), axis, keepdims)
    return _as_float_of(result, x) if dtype is None else astype(result, dtype)


def _extreme(function: Reduction, x: Array, axis: Axes, keepdims: bool, initial: Any, where: Data) -> Any:
    """A maximum or a minimum that has `initial` or `where`."""
    if initial is None:
        raise CallArgumentError("where may leave no elements, so it needs initial")
    initial = _checked_initial(initial, x.dtype)
    combine: Callable[[Any, Any], Any] = kg.maximum if function is kg.max else kg.minimum
    started = _with_initial(function, combine)
    return reduce(started, _masked(x, where, initial), axis, keepdims, initial)


@op("x", rare=("where",))
def max(x: Data, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Data = True) -> Any:
    """The greatest element along `axis`, or NaN if there is one. With `where` or no elements, it needs `initial`."""
    if initial is None and where is True:
        return reduce(kg.max, x, axis, keepdims)
    return _extreme(kg.max, x, axis, keepdims, initial, where)


@op("x", rare=("where",))
def min(x: Data, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Data = True) -> Any:
    """The least element along `axis`, or NaN if there is one. With `where` or no elements, it needs `initial`."""
    if initial is None and where is True:
        return reduce(kg.min, x, axis, keepdims)
    return _extreme(kg.min, x, axis, keepdims, initial, where)


@op("x")
def argmax(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The lowest index of the greatest element. It counts row-major through several axes."""
    return reduce(kg.argmax, x, axis, keepdims)


@op("x")
def argmin(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The lowest index of the least element. It counts row-major through several axes."""
    return reduce(kg.argmin, x, axis, keepdims)


@op("x", rare=("where",))
def any(x: Data, axis: Axes = None, *, keepdims: bool = False, where: Data = True) -> Any:
    """Whether some element is not zero."""
    return reduce(kg.any, _masked(x, where, 0), axis, keepdims)


@op("x", rare=("where",))
def all(x: Data, axis: Axes = None, *, keepdims: bool = False, where: Data = True) -> Any:
    """Whether no element is zero."""
    return reduce(kg.all, _masked(x, where, 1), axis, keepdims)


def _variance(value: Any, over: Any, count: int, ddof: float) -> Any:
    # The mean of squares less the square of the mean would cancel where the mean is large.
    return per_count(kg.sum((value - kg.mean(value, over)) ** 2, over), count, ddof)


def _deviation(value: Any, over: Any, count: int, ddof: float) -> Any:
    return _safe_root(_variance(value, over, count, ddof))


def _safe_root(variance: Any) -> Any:
    """The square root, with a gradient of 0 at 0, where the root's own slope would make that of equal elements NaN."""
    return kg.where(variance == 0, 0.0, kg.sqrt(variance))


def _count(x: Array, axis: Axes) -> int:
    """How many elements each result is reduced from."""
    return math.prod([x.shape[d] for d in axes_of(axis, x.ndim)])


def _squared_distance(x: Any, mask: Any, centre: Any) -> Any:
    """The square of `x - centre` under a mask. Masking first keeps a NaN that is left out from the gradient too."""
    return kg.where(mask, x - centre, 0.0) ** 2


def _masked_variance(x: Array, where: Data, axis: Axes, keepdims: bool, ddof: float) -> Any:
    mask = _checked_mask(where, x)
    squares = apply(_squared_distance, x, mask, _masked_mean(x, mask, axis, True))
    return _masked_mean(squares, mask, axis, keepdims, number(ddof, "ddof"))


@op("x", rare=("where",))
def var(x: Data, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, where: Data = True) -> Any:
    """The variance along `axis`: the sum of squared distances from the mean, divided by the count less `ddof`."""
    if where is True:
        return reduce(_variance, x, axis, keepdims, _count(x, axis), number(ddof, "ddof"))
    return _as_float_of(_masked_variance(x, where, axis, keepdims, ddof), x)


@op("x", rare=("where",))
def std(x: Data, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, where: Data = True) -> Any:
    """The standard deviation, which is the square root of `var`."""
    if where is True:
        return reduce(_deviation, x, axis, keepdims, _count(x, axis), number(ddof, "ddof"))
    return _as_float_of(apply(_safe_root, _masked_variance(x, where, axis, keepdims, ddof)), x)


def _logsumexp(value: Any, over: Any) -> Any:
    value = value * 1.0  # Integers become floats.
    peak = kg.max(value, over)
    shift = kg.where(kg.isfinite(peak), peak, 0.0)
    return shift + kg.log(kg.sum(kg.exp(value - shift), over))


@op("x")
def logsumexp(x: Data, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, with no overflow. Over nothing, it is -inf."""
    return reduce(_logsumexp, x, axis, keepdims)
