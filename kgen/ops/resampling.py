"""Reads images between their pixels: on an even grid in `interpolate`, and at any points in `grid_sample`.

A *source* is the position in the image, in pixels and as a float, that an element of the result is taken from. The
*taps* are the pixels around it, and a filter weighs each by its distance from the source.
"""

import math
from collections.abc import Sequence
from typing import Any

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, integer, number, one_of, op
from kgen.ops.normalising import float_type
from kgen.ops.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from kgen.ops.rearranging import repeated
from kgen.ops.rounding import rounded_quotient
from kgen.ops.scaled_extents import scaled_extent
from kgen.ops.shaping import replaced
from kgen.runtime.symbolic import surely_equal

_CUBIC_A = -0.75
"""The slope of Keys' cubic filter at a distance of 1, in PyTorch, OpenCV and ONNX."""
_ANTIALIASED_CUBIC_A = -0.5
"""The same in Pillow, which PyTorch follows when it antialiases."""
_LEAST_SPAN = 1e-6
"""Stands for the distance between the corners of a result of one pixel, to avoid dividing by 0."""

_COORDINATES = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
_ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
_MODES = {
    "nearest": None, "nearest-exact": None, "area": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3,
}  # fmt: skip
"""PyTorch's modes of `interpolate`, and the number of spatial dimensions that each is for."""


def _radius(method: str) -> int:
    """How many pixels a filter reaches to either side."""
    return 1 if method == "linear" else 2


def _weight(distance: Any, method: str, a: float) -> Any:
    """In a kernel: the weight of a tap at a distance from 0 up to the filter's radius."""
    if method == "linear":
        return 1 - distance
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return kg.where(distance <= 1, near, far)


def _taps_around(source: kg.Value, method: str, a: float) -> tuple[kg.Value, kg.Value, kg.Value]:
    """In a kernel: the axis of the taps around a source, their positions and their weights."""
    radius, below = _radius(method), kg.floor(source)
    tap = kg.arange(2 * radius)
    offset, fraction = tap - (radius - 1), source - below
    # Unlike `abs`, this has the right slope where a source lies on a pixel.
    distance = kg.where(offset <= 0, fraction - offset, offset - fraction)
    return tap, below.astype(kg.i32) + offset, _weight(distance, method, a)


def _wide_taps_around(
    source: kg.Value, widening: kg.Value, extent: int, size: int, method: str, a: float
) -> tuple[kg.Value, kg.Value, kg.Value]:
    """As `_taps_around`, for a filter that is widened to shrink `extent` pixels to `size` with no aliasing."""
    radius = _radius(method)
    tap = kg.arange(2 * radius * max(extent, size) // max(size, 1) + 2)
    at = kg.floor(source - radius * widening).astype(kg.i32) + 1 + tap
    distance = kg.abs(at - source) / widening
    return tap, at, kg.where(distance < radius, _weight(distance, method, a), 0.0)


def _ratio(a: Any, b: Any) -> kg.Value:
    """In a kernel: the quotient of two integers, as a CPU rounds it, so that a source on a pixel is found on it."""
    return rounded_quotient(kg.cast(a, kg.f32), kg.cast(kg.maximum(b, 1), kg.f32))


def _source(i: kg.Value, extent: int, size: int, step: kg.Value, coordinates: str, is_exact: bool) -> tuple[Any, float]:
    """In a kernel: the source of position `i` of `size`, as a value and a constant to add to it.

    `step` is the distance between sources, and `is_exact` says that it is `extent / size`. The constant is kept apart,
    since adding a half and taking it off again could move a tie.
    """
    if coordinates == "asymmetric":
        return i * step, 0.0
    if coordinates == "align_corners":
        if is_exact:
            return i * _ratio(extent - 1, size - 1), 0.0
        return i * ((extent - 1) / kg.maximum(extent / step - 1, _LEAST_SPAN)), 0.0
    centre = (i + 0.5) * step
    if coordinates == "half_pixel_symmetric":
        centre += (extent - size * step) / 2
    if coordinates == "pytorch_half_pixel":
        centre = kg.where(size > 1, centre, 0.5)
    return centre, -0.5


def _nearest(value: Any, constant: float, rounding: str) -> kg.Value:
    """In a kernel: the pixel that a source, given as in `_source`, is rounded to."""
    shift = constant + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0.0)
    whole = math.floor(shift)
    moved = value if shift == whole else value + (shift - whole)
    rounded = kg.floor(moved) if rounding in ("floor", "round_prefer_ceil") else kg.ceil(moved)
    return rounded.astype(kg.i32) + whole


def _blended(x: kg.Tensor, at: Sequence[Any], sources: Sequence[tuple[int, kg.Value]]) -> Any:
    """In a kernel: `x[*at]`, read linearly between two pixels in each dimension that has a source.

    With the few taps written out, and no sum over them, neighbouring results share the work on their positions.
    """
    if not sources:
        return x.get(*at).astype(kg.f32)
    d, source = sources[0]
    below = kg.floor(source)
    places = [kg.clip(below.astype(kg.i32) + tap, 0, x.shape[d] - 1) for tap in range(2)]
    first, second = [_blended(x, replaced(at, d, place), sources[1:]) for place in places]
    return first * (1 - (source - below)) + second * (source - below)


@kg.kernel
def _resample(
    x: kg.Tensor,
    *sizes: int,
    steps: tuple[tuple[int, float | None], ...],
    method: str,
    coordinates: str,
    rounding: str,
    cubic_a: float,
    exclude_outside: bool,
    antialias: bool,
    dtype: Any,
) -> kg.Tensor:
    """Resizes some dimensions. `steps` has each of those, with the distance between its sources if that is given."""
    axes: list[Any] = [kg.arange(extent) for extent in x.shape]
    at, taps, weights, pairs = list(axes), [], [], []
    for size, (d, given) in zip(sizes, steps, strict=True):
        extent, axes[d] = x.shape[d], kg.arange(size)
        assert extent > 0, f"the images of x are empty: its shape is {x.shape}"
        step = _ratio(extent, size) if given is None else kg.cast(given, kg.f32)
        value, constant = _source(axes[d], extent, size, step, coordinates, given is None)
        if method == "nearest":
            at[d] = kg.clip(_nearest(value, constant, rounding), 0, extent - 1)
            continue
        if method == "linear" and not (antialias or exclude_outside):
            pairs.append((d, value + constant))
            continue
        if antialias:
            tap, place, weight = _wide_taps_around(
                value + constant, kg.maximum(step, 1.0), extent, size, method, cubic_a
            )
        else:
            tap, place, weight = _taps_around(value + constant, method, cubic_a)
        if exclude_outside:
            weight = kg.where((place >= 0) & (place < extent), weight, 0.0)
        if exclude_outside or antialias:
            weight /= kg.sum(weight, over=tap)
        at[d] = kg.clip(place, 0, extent - 1)
        taps.append(tap)
        weights.append(weight)
    if method == "nearest":
        return x.get(*at).order(*axes)
    total = kg.sum(x.get(*at).astype(kg.f32) * math.prod(weights), over=taps) if taps else _blended(x, at, pairs)
    return total.astype(dtype).order(*axes)


@op("x")
def resample(
    x: Data,
    sizes: Sequence[int],
    scales: Sequence[float | None] | None = None,
    *,
    method: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = _CUBIC_A,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Any:
    """Resizes the last dimensions of `x` to `sizes`. This is the general form of `interpolate`, with ONNX's options.

    Sources lie `1 / scale` apart, or `extent / size` in a dimension that has no scale.
    """
    first = x.ndim - len(sizes)
    if first < 0:
        raise ShapeError(f"{len(sizes)} sizes are too many for an array of shape {x.shape}")
    changed = [
        (d, size, scale)
        for d, (size, scale) in enumerate(zip(sizes, scales or [None] * len(sizes), strict=True), first)
        if not (surely_equal(size, x.shape[d]) and scale in (None, 1))
    ]
    options = {
        "method": one_of(method, "method", ("nearest", "linear", "cubic")),
        "coordinates": one_of(coordinates, "coordinates", _COORDINATES),
        "rounding": one_of(rounding, "rounding", _ROUNDINGS),
        "cubic_a": number(cubic_a, "cubic_a"),
        "exclude_outside": bool(exclude_outside),
        "antialias": bool(antialias),
    }
    # A wide filter takes one dimension at a time, so that its taps add up and do not multiply.
    is_wide = method == "cubic" or (method == "linear" and antialias)
    passes = [[each] for each in reversed(changed)] if is_wide and changed else [changed]
    dtype = float_type(x.dtype)
    for together in passes:
        x = _resample(
            x,
            *[integer(size, "size", 0) for _, size, _ in together],
            steps=tuple((d, None if scale is None else 1 / number(scale, "a scale")) for d, _, scale in together),
            dtype=dtype if together is passes[-1] else kg.f32,
            **options,
        )
    return x


def _for_each_dimension(value: Any, name: str, rank: int) -> list[Any]:
    items = list(value) if isinstance(value, tuple | list) else [value] * rank
    if len(items) != rank:
        raise CallArgumentError(f"{name} must be one number or {rank}, not {value}")
    return items


def _sizes_and_scales(x: Array, size: Any, scale_factor: Any) -> tuple[list[int], list[float | None]]:
    """The spatial extents of the result of `interpolate`, and the scale of each if one is given."""
    extents = x.shape[2:]
    if (size is None) == (scale_factor is None):
        raise CallArgumentError("give either size or scale_factor")
    if size is not None:
        return [integer(n, "size", 1) for n in _for_each_dimension(size, "size", len(extents))], [None] * len(extents)
    factors = [number(f, "scale_factor") for f in _for_each_dimension(scale_factor, "scale_factor", len(extents))]
    return list(map(scaled_extent, extents, factors)), list(factors)


@op("x")
def interpolate(
    x: Data,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resizes the images of `x[batch, channels, ...]` to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "area".
    """
    rank, mode = x.ndim - 2, one_of(mode, "mode", _MODES)
    if not 1 <= rank <= 3 or _MODES[mode] not in (None, rank):
        wanted = _MODES[mode] or "1 to 3"
        raise ShapeError(f"mode {mode!r} takes a batch, channels and {wanted} more dimensions, not the shape {x.shape}")
    is_filtered = _MODES[mode] is not None
    if (align_corners or antialias) and not is_filtered:
        raise CallArgumentError(f"mode {mode!r} takes neither align_corners nor antialias")
    if align_corners and antialias:
        raise CallArgumentError("align_corners cannot be combined with antialias")
    sizes, scales = _sizes_and_scales(x, size, scale_factor)
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](x, sizes)
    if not is_filtered and all(scale is not None and scale % 1 == 0 for scale in scales):
        # The gradient of a repeat is a plain sum, where that of computed positions is a scatter.
        return repeated(x, [1, 1, *[int(scale or 0) for scale in scales]], each_element=True)
    if recompute_scale_factor or align_corners:
        scales = [None] * rank
    elif mode.endswith("linear") and not antialias:
        # PyTorch copies a dimension whose extent does not change, whatever its scale.
        scales = [
            None if surely_equal(n, x.shape[d]) else s for d, (n, s) in enumerate(zip(sizes, scales, strict=True), 2)
        ]
    if mode == "nearest":
        return resample(x, sizes, scales, coordinates="asymmetric", rounding="floor")
    if mode == "nearest-exact":
        return resample(x, sizes, scales, rounding="round_prefer_ceil")
    return resample(
        x,
        sizes,
        scales,
        method="cubic" if mode == "bicubic" else "linear",
        coordinates="align_corners" if align_corners else "half_pixel",
        cubic_a=_ANTIALIASED_CUBIC_A if antialias else _CUBIC_A,
        exclude_outside=antialias,
        antialias=antialias,
    )


def _bounded(source: Any, extent: int, padding_mode: str, align_corners: bool) -> Any:
    """In a kernel: a position as the padding moves it into the image. One that is clamped gets no gradient."""
    if padding_mode == "zeros":
        return source
    if padding_mode == "reflection":
        # The mirrors stand on the outermost pixels, or on their outer edges.
        low, length = (0.0, kg.maximum(extent - 1, 1)) if align_corners else (-0.5, extent)
        away = kg.where(source < low, low - source, source - low)
        within = away - 2 * length * kg.floor(away / (2 * length))
        source = low + kg.where(within < length, within, 2 * length - within)
    return kg.where(source <= 0, 0.0, kg.where(source >= extent - 1, kg.cast(extent - 1, kg.f32), source))


@kg.kernel
def _grid_sample(x: kg.Tensor, grid: kg.Tensor, *, method: str, padding_mode: str, align_corners: bool) -> kg.Tensor:
    rank = x.ndim - 2
    assert grid.dtype.kind == "f", f"grid must hold floats, not {grid.dtype}"
    assert grid.shape[0] == x.shape[0], f"x has a batch of {x.shape[0]}, but grid one of {grid.shape[0]}"
    assert grid.shape[-1] == rank, f"the points of grid must have {rank} coordinates, not {grid.shape[-1]}"
    b, c, *points = kg.axes(grid.ndim)
    at, taps, weights = [], [], []
    for d, extent in enumerate(x.shape[2:]):
        assert extent > 0, f"the images of x are empty: its shape is {x.shape}"
        # A point's first coordinate is along the last dimension.
        share = (grid[b, *points, rank - 1 - d].astype(kg.f32) + 1) * 0.5
        source = share * (extent - 1) if align_corners else share * extent - 0.5
        if method != "cubic":
            source = _bounded(source, extent, padding_mode, align_corners)
        if method == "nearest":
            at.append(kg.round(source).astype(kg.i32))
            continue
        tap, place, weight = _taps_around(source, method, _CUBIC_A)
        if method == "cubic" and padding_mode != "zeros":
            place = _bounded(place.astype(kg.f32), extent, padding_mode, align_corners).astype(kg.i32)
        at.append(place)
        taps.append(tap)
        weights.append(weight)
    if method == "nearest":
        return x.get(b, c, *at).order(b, c, *points)
    total = kg.sum(x.get(b, c, *at).astype(kg.f32) * math.prod(weights), over=taps)
    return total.astype(float_type(x.dtype)).order(b, c, *points)


@op("x", "grid")
def grid_sample(
    x: Data, grid: Data, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    """Reads `x[batch, channels, ...]` at the points `grid[batch, ..., coordinates]`, which run from -1 to 1 across it.

    `mode` is "bilinear", "nearest" or "bicubic", at any rank. `padding_mode` is "zeros", "border" or "reflection".
    """
    if x.ndim < 3 or grid.ndim != x.ndim:
        raise ShapeError(f"x and grid must have one rank of at least 3, and have the shapes {x.shape} and {grid.shape}")
    return _grid_sample(
        x,
        grid,
        method=one_of(mode, "mode", ("bilinear", "nearest", "bicubic")).removeprefix("bi"),
        padding_mode=one_of(padding_mode, "padding_mode", ("zeros", "border", "reflection")),
        align_corners=bool(align_corners),
    )
