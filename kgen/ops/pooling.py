"""The maximum and the mean of each window of an image."""

import math
from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError
from kgen.ops.arguments import Data, integer, op
from kgen.ops.windows import Sizes, Window, for_each, position, sizes, stops, windows


def _pool_windows(x: kg.Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Window]:
    assert x.ndim in (3, 4), f"x must have 4 dimensions, or 3 with no batch, not {x.shape}"
    along = windows(x.shape[-2:], for_each(kernel_size, 2, "kernel_size"), stride, padding, dilation)
    for window in along:
        assert window.extent > 0, f"the images of x are empty: its shape is {x.shape}"
        assert 2 * window.before <= window.size, f"padding must be at most half of kernel_size, not {padding}"
    return along


def _lowest(dtype: Any) -> float:
    return -kg.inf if dtype.kind == "f" else -(1 << 8 * dtype.itemsize - 1) if dtype.kind == "i" else 0


@kg.kernel
def _max_pool2d(
    x: kg.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> kg.Tensor | tuple[kg.Tensor, kg.Tensor]:
    rows, columns = _pool_windows(x, kernel_size, stride, padding, dilation)
    images = kg.axes(x.ndim - 2)
    i, j, r, s = map(kg.arange, (stops(rows, ceil_mode), stops(columns, ceil_mode), rows.size, columns.size))
    row, column = position(rows, i, r), position(columns, j, s)
    value = x.get(*images, row, column, fill=_lowest(x.dtype))
    peak = kg.max(value, over=(r, s))
    if not return_indices:
        return peak.order(*images, i, j)
    # The padding may tie with the image, and must not win.
    inside = (row >= 0) & (row < rows.extent) & (column >= 0) & (column < columns.extent)
    wins = inside & ((value == peak) | kg.isnan(value))
    first = kg.min(kg.where(wins, row * columns.extent + column, rows.extent * columns.extent - 1), over=(r, s))
    return peak.order(*images, i, j), first.order(*images, i, j)


@op("x")
def max_pool2d(
    x: Data,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window. The indices count row-major through one image, and ties go to the lowest."""
    size = sizes(kernel_size, "kernel_size")
    return _max_pool2d(
        x,
        kernel_size=size,
        stride=size if stride is None else sizes(stride, "stride"),
        padding=sizes(padding, "padding"),
        dilation=sizes(dilation, "dilation"),
        ceil_mode=bool(ceil_mode),
        return_indices=bool(return_indices),
    )


def _covered(window: Window, stop: kg.Value, with_padding: bool) -> kg.Value:
    """How many taps count towards the mean. Those that overhang the padding never do."""
    low, high = (-window.before, window.extent + window.after) if with_padding else (0, window.extent)
    start = stop * window.stride - window.before
    return kg.minimum(start + window.size, high) - kg.maximum(start, low)


@kg.kernel
def _avg_pool2d(
    x: kg.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> kg.Tensor:
    along, images = _pool_windows(x, kernel_size, stride, padding, 1), kg.axes(x.ndim - 2)
    places = [kg.arange(stops(window, ceil_mode)) for window in along]
    taps = [kg.arange(window.size) for window in along]
    total = kg.sum(x.get(*images, *map(position, along, places, taps), fill=0), over=taps)
    count = divisor or math.prod(_covered(along[n], places[n], count_include_pad) for n in range(2))
    return (total / count).order(*images, *places)


@op("x")
def avg_pool2d(
    x: Data,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The mean of each window."""
    if divisor_override == 0:
        raise CallArgumentError("divisor_override cannot be 0")
    size = sizes(kernel_size, "kernel_size")
    return _avg_pool2d(
        x,
        kernel_size=size,
        stride=size if stride is None else sizes(stride, "stride"),
        padding=sizes(padding, "padding"),
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(count_include_pad),
        divisor=None if divisor_override is None else integer(divisor_override, "divisor_override"),
    )
