"""Running sums and products."""

import functools
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.ops.arguments import Data, as_dtype, axis_of, op
from kgen.ops.reductions import Reduction, in_type
from kgen.ops.shaping import around, reshaped


@functools.cache
def _kernel(function: Reduction, place: int) -> kg.Kernel:
    """The kernel that scans a tensor along the dimension `place`."""

    def scan(x: kg.Tensor) -> Any:
        axes = kg.axes(x.ndim)
        return function(x[*axes], axes[place]).order(*axes)

    return kg.kernel(scan)


def _scan(function: Reduction, x: Array, axis: int | None, dtype: Any) -> Any:
    """Runs a scan of the language along `axis`, or along the flattened array."""
    if axis is None or not x.ndim:
        x, axis = x.ravel(), axis or 0
    place, (merged,) = around(axis_of(axis, x.ndim), x)
    return reshaped(_kernel(function if dtype is None else in_type(function, as_dtype(dtype)), place)(merged), x.shape)


@op("x")
def cumsum(x: Data, axis: int | None = None, dtype: Any = None) -> Any:
    """The inclusive running sum. With no `axis`, that of the flattened array."""
    return _scan(kg.cumsum, x, axis, dtype)


@op("x")
def cumprod(x: Data, axis: int | None = None, dtype: Any = None) -> Any:
    """The inclusive running product. With no `axis`, that of the flattened array."""
    return _scan(kg.cumprod, x, axis, dtype)
