"""The operators of object detectors: those that choose among boxes, and those that read an image at computed places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import kgen as kg
from kgen import ops
from kgen.onnx.operators.table import operator
from kgen.onnx.operators.windows import pad_pairs, per_dimension
from kgen.onnx.values import Tensor, only

_LOWEST = float(np.finfo(np.float32).min)
_HALF_PIXEL_OPSET = 16
"""From this opset on, RoiAlign takes a pixel's centre to be half a pixel from its corner."""

Span = tuple[Any, Any]
"""The lower and the upper end of a box along one dimension."""


def _spans(boxes: kg.Tensor, batch: kg.Value, box: kg.Value, by_centre: bool) -> list[Span]:
    """In a kernel: the two spans of a box, which is given by opposite corners or by its centre and size."""
    pairs = [(boxes.get(batch, box, d).astype(kg.f32), boxes.get(batch, box, d + 2).astype(kg.f32)) for d in range(2)]
    if by_centre:
        return [(centre - size / 2, centre + size / 2) for centre, size in pairs]
    return [(kg.minimum(a, b), kg.maximum(a, b)) for a, b in pairs]


def _area(spans: Sequence[Span]) -> Any:
    return math.prod([kg.maximum(high - low, 0.0) for low, high in spans])


@kg.kernel
def _surviving_boxes(
    boxes: kg.Tensor, scores: kg.Tensor, most: int, overlap: float, least_score: float | None, *, by_centre: bool
) -> kg.Tensor:
    """For each image and class, up to `most` boxes from the best on, and then -1. None overlaps a better one much."""
    assert boxes.shape == (scores.shape[0], scores.shape[2], 4), f"boxes {boxes.shape} do not fit {scores.shape}"
    b, c, i = kg.axes(3)
    score, own = scores[b, c, i].astype(kg.f32), _spans(boxes, b, i, by_centre)
    is_left = ~kg.isnan(score) if least_score is None else score > least_score
    chosen = kg.cast(-1, kg.i32).order(b, c, kg.arange(most))
    for turn in range(most):
        if not kg.any(is_left, over=i):
            break
        best = kg.argmax(kg.where(is_left, kg.maximum(score, _LOWEST), -kg.inf), over=i)
        chosen[b, c, turn] = best
        other = _spans(boxes, b, best, by_centre)
        shared = _area([(kg.maximum(p[0], q[0]), kg.minimum(p[1], q[1])) for p, q in zip(own, other, strict=True)])
        is_hidden = (shared > 0) & (shared / (_area(own) + _area(other) - shared) > overlap)
        is_left = is_left & ~is_hidden & (i != best)
    return chosen


@operator(settings=("most", "overlap", "least_score"), reads_back=True)
def NonMaxSuppression(
    boxes: Tensor,
    scores: Tensor,
    most: Any = None,
    overlap: Any = None,
    least_score: Any = None,
    *,
    center_point_box: int = 0,
) -> Any:
    most = max(min(only(most) or 0, scores.shape[2]), 0)
    limits = float(only(overlap) or 0), None if least_score is None else float(only(least_score))
    chosen = _surviving_boxes(boxes.detach(), scores.detach(), most, *limits, by_centre=bool(center_point_box))
    images, classes, turns = ops.nonzero(chosen >= 0)
    return ops.stack([images, classes, chosen[images, classes, turns]], 1)


def _linear_taps(source: kg.Value) -> tuple[kg.Value, kg.Value, kg.Value]:
    """In a kernel: an axis over the two pixels around a position, their places, and their weights."""
    tap, below = kg.arange(2), kg.floor(source)
    return tap, below.astype(kg.i32) + tap, kg.where(tap == 0, 1 - (source - below), source - below)


@kg.kernel
def _pooled_regions(
    x: kg.Tensor,
    regions: kg.Tensor,
    images: kg.Tensor,
    scale: float,
    *,
    sizes: tuple[int, int],
    samples: int,
    half_pixel: bool,
    takes_max: bool,
) -> kg.Tensor:
    """Divides each region into bins, and pools an even grid of points in each.

    With no number of `samples`, the points lie at most a pixel apart. One that is over a pixel outside counts as 0.
    """
    r, c = kg.axes(2)
    bins = [kg.arange(size) for size in sizes]
    grids = []
    for d in range(2):
        # A region is x1, y1, x2, y2.
        start, end = [regions[r, first + 1 - d].astype(kg.f32) * scale - 0.5 * half_pixel for first in (0, 2)]
        width = (end - start if half_pixel else kg.maximum(end - start, 1.0)) / sizes[d]
        count = samples or kg.ceil(width).astype(kg.i32)
        grids.append((start + bins[d] * width, width / kg.maximum(count, 1), count))
    (_, _, rows), (_, _, columns) = grids
    points = kg.maximum(rows, 0) * kg.maximum(columns, 0)
    pooled = kg.where(points > 0, -kg.inf, 0.0) if takes_max else kg.cast(0, kg.f32)
    for point in kg.tiles(points):
        taps, at, weight = [], [], kg.cast(1, kg.f32)
        for d, place in enumerate((point // columns, point % columns)):
            source, extent = grids[d][0] + (place + 0.5) * grids[d][1], x.shape[2 + d]
            tap, pixel, share = _linear_taps(kg.clip(source, 0.0, kg.cast(extent - 1, kg.f32)))
            taps.append(tap)
            at.append(kg.clip(pixel, 0, extent - 1))
            weight = weight * kg.where((source < -1) | (source > extent), 0.0, share)
        terms = x[images[r], c, *at].astype(kg.f32) * weight
        # ONNX takes the greatest of the weighted pixels, and not of their sums.
        over = (point, *taps)
        pooled = kg.maximum(pooled, kg.max(terms, over=over)) if takes_max else pooled + kg.sum(terms, over=over)
    return (pooled if takes_max else pooled / kg.maximum(points, 1)).astype(x.dtype).order(r, c, *bins)


@operator(choices={"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")})
def RoiAlign(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Any:
    return _pooled_regions(
        x,
        regions,
        images,
        spatial_scale,
        sizes=(output_height, output_width),
        samples=max(sampling_ratio, 0),
        half_pixel=opset >= _HALF_PIXEL_OPSET and coordinate_transformation_mode == "half_pixel",
        takes_max=mode == "max",
    )


@kg.kernel
def _moved_windows(
    x: kg.Tensor, offsets: kg.Tensor, mask: kg.Tensor | None, *, window: tuple[tuple[int, int, int, int], ...]
) -> kg.Tensor:
    """What each tap of a filter reads, as `[batch, groups, channels, taps, places...]`.

    `x` is `[batch, groups, channels, ...]`, and `offsets` is `[batch, groups, taps, dimensions, places...]`. `window`
    has the filter's size, stride, dilation and first padding in each dimension.
    """
    b, g, c, k, *places = kg.axes(x.ndim + 1)
    taps, at, weight = [], [], 1.0 if mask is None else mask[b, g, k, *places].astype(kg.f32)
    for d, (size, stride, dilation, padding) in enumerate(window):
        along = k // math.prod([later[0] for later in window[d + 1 :]]) % size
        moved = places[d] * stride + along * dilation - padding + offsets[b, g, k, d, *places].astype(kg.f32)
        tap, pixel, share = _linear_taps(moved)
        taps.append(tap)
        at.append(pixel)
        weight = weight * share
    return kg.sum(x.get(b, g, c, *at).astype(kg.f32) * weight, over=taps).astype(x.dtype).order(b, g, c, k, *places)


@operator()
def DeformConv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    (batch, channels, *image), places, taps = x.shape, offsets.shape[2:], math.prod(w.shape[2:])
    before = [first for first, _ in pad_pairs(pads, len(image))]
    windows = _moved_windows(
        x.reshape(batch, offset_group, channels // offset_group, *image),
        offsets.reshape(batch, offset_group, taps, len(image), *places),
        None if mask is None else mask.reshape(batch, offset_group, taps, *places),
        window=tuple(zip(w.shape[2:], per_dimension(strides, x), per_dimension(dilations, x), before, strict=True)),
    )
    columns = windows.reshape(batch, group, channels // group * taps, math.prod(places))
    y = ops.matmul(w.reshape(group, w.shape[0] // group, -1), columns).reshape(batch, w.shape[0], *places)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(image))
