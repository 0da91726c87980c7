"""The maximum and the mean of each window of an image, in one to three dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError
from kgen.ops.arguments import Data, integer, named, op
from kgen.ops.windows import (
    LAYOUTS,
    Padding,
    Sizes,
    Window,
    for_each,
    is_within,
    leading_axes,
    paddings,
    position,
    sizes,
    stops,
    windows,
)
from kgen.runtime.symbolic import is_concrete

Pooled = kg.Tensor | tuple[kg.Tensor, kg.Tensor]
"""The maxima, or those and their indices."""


def _window_options(
    rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    """Checks the options that all pools share, and gives them as constants for a kernel."""
    # PyTorch's limit holds for padding in PyTorch's form. A pair for each dimension may be wider, as in ONNX.
    has_pairs = isinstance(padding, tuple | list) and all(isinstance(ends, tuple | list) for ends in padding)
    size, dilation, padding = (
        sizes(kernel_size, "kernel_size", rank),
        sizes(dilation, "dilation", rank),
        paddings(padding, rank),
    )
    if padding != 0:
        for ends, taps, step in zip(*[for_each(each, rank) for each in (padding, size, dilation)], strict=True):
            reach = (taps - 1) * step
            if isinstance(ends, int) and not has_pairs and 2 * ends > reach + 1:
                raise CallArgumentError(f"padding must be at most half of kernel_size, not {padding}")
            if max(for_each(ends, 2)) > reach:
                raise CallArgumentError(f"padding must be less than kernel_size, not {padding}")
    return {
        "rank": rank,
        "kernel_size": size,
        "stride": size if stride is None else sizes(stride, "stride", rank),
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": bool(ceil_mode),
    }


def _image_axes(x: kg.Tensor, rank: int) -> tuple[kg.Value, ...]:
    """In a kernel: the axes that number the images of `x`, none of which may be empty."""
    images = leading_axes(x, rank)
    for extent in x.shape[-rank:]:
        assert extent > 0, f"the images of x are empty: its shape is {x.shape}"
    return images


def _window_axes(along: Sequence[Window], ceil_mode: bool) -> tuple[list[kg.Value], list[kg.Value]]:
    """In a kernel: the axes of the stops, and those of the taps."""
    return [kg.arange(stops(window, ceil_mode)) for window in along], [kg.arange(window.size) for window in along]


def _lowest(dtype: Any) -> float:
    """The least value of a type."""
    if dtype.kind == "f":
        return -kg.inf
    return -int(2 ** (8 * dtype.itemsize - 1)) if dtype.kind == "i" else 0


def _maxima(
    x: kg.Tensor,
    images: Sequence[kg.Value],
    places: Sequence[kg.Value],
    taps: Sequence[kg.Value],
    at: Sequence[kg.Value],
    return_indices: bool,
) -> Pooled:
    """In a kernel: for each of `places`, the maximum along `taps` of the image at the position `at`."""
    value = x.get(*images, *at, fill=_lowest(x.dtype))
    peak = kg.max(value, over=taps)
    if not return_indices:
        return peak.order(*images, *places)
    extents = x.shape[len(images) :]
    index = at[0]
    for place, extent in zip(at[1:], extents[1:], strict=True):
        index = index * extent + place
    # The padding may tie with the image, and must not win.
    wins = is_within(at, extents) & ((value == peak) | kg.isnan(value))
    first = kg.min(kg.where(wins, index, math.prod(extents) - 1), over=taps)
    return peak.order(*images, *places), first.order(*images, *places)


@kg.kernel
def _max_pool(
    x: kg.Tensor,
    *,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    images = _image_axes(x, rank)
    along = windows(x.shape[-rank:], for_each(kernel_size, rank), stride, padding, dilation)
    places, taps = _window_axes(along, ceil_mode)
    return _maxima(x, images, places, taps, list(map(position, along, places, taps)), return_indices)


def _make_max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        x: Data,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        options = _window_options(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _max_pool(x, **options, return_indices=bool(return_indices))

    doc = f"""The maximum of each window of `x[batch, channels, {LAYOUTS[rank]}]`.

    The indices count row-major through one image, and ties go to the lowest.
    """
    return op("x")(named(max_pool, f"max_pool{rank}d", doc))


def _counted_taps(window: Window, stop: kg.Value, with_padding: bool) -> kg.Value:
    """In a kernel: how many taps count towards the mean. Those that overhang the padding never do."""
    low, high = (-window.before, window.extent + window.after) if with_padding else (0, window.extent)
    start = stop * window.stride - window.before

    def taps_before(place: Any) -> kg.Value:
        return kg.clip((place - start + window.dilation - 1) // window.dilation, 0, window.size)

    return taps_before(high) - taps_before(low)


@kg.kernel
def _avg_pool(
    x: kg.Tensor,
    *,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> kg.Tensor:
    images = _image_axes(x, rank)
    along = windows(x.shape[-rank:], for_each(kernel_size, rank), stride, padding, dilation)
    places, taps = _window_axes(along, ceil_mode)
    total = kg.sum(x.get(*images, *map(position, along, places, taps), fill=0), over=taps)
    count = divisor or math.prod(_counted_taps(along[n], places[n], count_include_pad) for n in range(rank))
    return (total / count).order(*images, *places)


def _make_avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        x: Data,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Sizes = 1,
    ) -> Any:
        divisor = None if divisor_override is None else integer(divisor_override, "divisor_override")
        if divisor == 0:
            raise CallArgumentError("divisor_override cannot be 0")
        options = _window_options(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _avg_pool(x, **options, count_include_pad=bool(count_include_pad), divisor=divisor)

    doc = f"The mean of each window of `x[batch, channels, {LAYOUTS[rank]}]`."
    return op("x")(named(avg_pool, f"avg_pool{rank}d", doc))


def _adaptive_window(extent: int, count: int, is_even: bool) -> tuple[kg.Value, kg.Value, kg.Value, Any]:
    """In a kernel: `count` windows that cover an extent, as their axis, that of the taps, the position and the length.

    Window n reaches from `n * extent / count` rounded down to the next one's start rounded up. A tap past its end has
    the position -1. `is_even` says that `count` divides the extent, so that no tap is.
    """
    place = kg.arange(count)
    if is_even:
        tap = kg.arange(extent // count)
        return place, tap, tap if count == 1 else place * (extent // count) + tap, extent // count
    assert extent < 2**31 // (count + 1), f"an extent of {extent} is too long to be cut into {count} uneven windows"
    tap = kg.arange((extent + count - 1) // count + 1)
    start, end = place * extent // count, ((place + 1) * extent + count - 1) // count
    return place, tap, kg.where(start + tap < end, start + tap, -1), end - start


@kg.kernel
def _adaptive_pool(
    x: kg.Tensor, *, counts: tuple[int | None, ...], even: tuple[bool, ...], is_mean: bool, return_indices: bool = False
) -> Pooled:
    """Pools into `counts` windows along the last dimensions. With None, each position is a window."""
    images, extents = _image_axes(x, len(counts)), x.shape[-len(counts) :]
    along: list[tuple[Any, ...]] = []
    for extent, count, is_even in zip(extents, counts, even, strict=True):
        if count is None:
            place, tap = kg.arange(extent), kg.arange(1)
            along.append((place, tap, place + tap, 1))
        else:
            along.append(_adaptive_window(extent, count, is_even))
    places, taps, at, lengths = zip(*along, strict=True)
    if not is_mean:
        return _maxima(x, images, places, taps, at, return_indices)
    mean: kg.Value = kg.sum(x.get(*images, *at, fill=0), over=taps) / math.prod(lengths)
    return mean.order(*images, *places)


def _adaptive_options(x: Array, output_size: Any, rank: int) -> dict[str, Any]:
    """Checks `output_size`, and gives the constants of the kernel that follow from it."""
    given = tuple(output_size) if isinstance(output_size, tuple | list) else (output_size,) * rank
    if len(given) != rank:
        raise CallArgumentError(f"output_size must be one integer or {rank}, not {output_size}")
    counts = tuple(None if count is None else integer(count, "output_size", 1) for count in given)
    # The kernel refuses an array with too few dimensions.
    extents = ((1,) * rank + x.shape)[-rank:]
    even = [
        n in (None, 1) or (is_concrete([extent]) and extent % n == 0) for extent, n in zip(extents, counts, strict=True)
    ]
    return {"counts": counts, "even": tuple(even)}


def _make_adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    def adaptive_avg_pool(x: Data, output_size: Any) -> Any:
        return _adaptive_pool(x, **_adaptive_options(x, output_size, rank), is_mean=True)

    doc = f"The means of `output_size` windows that cover `x[batch, channels, {LAYOUTS[rank]}]`. None keeps an extent."
    return op("x")(named(adaptive_avg_pool, f"adaptive_avg_pool{rank}d", doc))


def _make_adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_max_pool(x: Data, output_size: Any, return_indices: bool = False) -> Any:
        options = _adaptive_options(x, output_size, rank)
        return _adaptive_pool(x, **options, is_mean=False, return_indices=bool(return_indices))

    doc = f"The maxima of the windows of `adaptive_avg_pool{rank}d`, with indices as in `max_pool{rank}d`."
    return op("x")(named(adaptive_max_pool, f"adaptive_max_pool{rank}d", doc))


max_pool1d, max_pool2d, max_pool3d = map(_make_max_pool, LAYOUTS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_make_avg_pool, LAYOUTS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_make_adaptive_avg_pool, LAYOUTS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_make_adaptive_max_pool, LAYOUTS)
