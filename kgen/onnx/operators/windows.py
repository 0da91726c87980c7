"""Operators that slide a window over an image, or resample it. An image is `[batch, channels, ...]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen import ops
from kgen.errors import ShapeError
from kgen.ir.types import f32, integer_range
from kgen.onnx.operators.indexing import positions
from kgen.onnx.operators.table import operator
from kgen.onnx.values import Tensor, cast
from kgen.ops.resampling import resample
from kgen.ops.scaled_extents import scaled_extent
from kgen.runtime.symbolic import as_extent, is_concrete, surely_equal

Pads = list[tuple[Any, Any]]
"""How much is added before and after each dimension."""

AUTO_PADS = {"auto_pad": ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")}
_RESIZE_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}  # fmt: skip
_GRID_METHODS = {"linear": "bilinear", "cubic": "bicubic"} | {name: name for name in ("bilinear", "bicubic", "nearest")}


def _op(name: str, x: Tensor) -> Any:
    """The op for an image's number of dimensions, such as `conv2d`."""
    if not 1 <= x.ndim - 2 <= 3:
        raise ShapeError(f"kgen takes images of 1 to 3 dimensions, and this has {x.ndim - 2}")
    return getattr(ops, f"{name}{x.ndim - 2}d")


def per_dimension(values: Sequence[int] | None, x: Tensor, default: int = 1) -> tuple[int, ...]:
    """Gives an attribute's value for each dimension of an image, with `default` for one that is left out."""
    return tuple(values) if values else (default,) * (x.ndim - 2)


def pad_pairs(pads: Sequence[int] | None, rank: int) -> Pads:
    """Gives the padding before and after each dimension. ONNX lists all that before, and then all that after."""
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    """Shares a dimension's padding between its two ends. The odd one goes after only for SAME_UPPER."""
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def _window(x: Tensor, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str) -> dict[str, Any]:
    """The stride, dilation and padding of a convolution or a pool, as the ops take them."""
    strides, dilations = per_dimension(strides, x), per_dimension(dilations, x)
    padding = pad_pairs(None if auto_pad == "VALID" else pads, x.ndim - 2)
    if auto_pad.startswith("SAME"):
        padding = []
        for extent, size, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True):
            # The last window starts this far from the end.
            rest = (extent - 1) % stride + 1
            total = (size - 1) * dilation + 1 - rest
            padding.append(_halves(max(total, 0) if is_concrete([total]) else as_extent(total), auto_pad))
    return {"stride": strides, "dilation": dilations, "padding": tuple(padding)}


def _has_named_padding(window: dict[str, Any]) -> bool:
    """Whether the padding depends on a named extent, as SAME does with a stride. The ops take only numbers for it."""
    return not all(map(is_concrete, window["padding"]))


def _padded(x: Tensor, window: dict[str, Any], fill: float = 0) -> tuple[Tensor, dict[str, Any]]:
    """Moves padding that the ops do not take from the window to the image."""
    if not _has_named_padding(window):
        return x, window
    return ops.pad(x, [(0, 0), (0, 0), *window["padding"]], constant_values=fill), window | {"padding": 0}


@operator(takes_halves=True, choices=AUTO_PADS)
def Conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    x, window = _padded(x, _window(x, w.shape[2:], strides, dilations, pads, auto_pad))
    return _op("conv", x)(x, w, bias, groups=group, **window)


@operator(takes_halves=True, choices=AUTO_PADS)
def ConvTranspose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    rank, strides, dilations = x.ndim - 2, per_dimension(strides, x), per_dimension(dilations, x)
    extra, padding = list(per_dimension(output_padding, x, 0)), pad_pairs(None if auto_pad == "VALID" else pads, rank)
    if output_shape or auto_pad.startswith("SAME"):
        for place, (extent, size) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
            whole = (extent - 1) * strides[place] + (size - 1) * dilations[place] + 1 + extra[place]
            excess = whole - (output_shape[place - rank] if output_shape else extent * strides[place])
            padding[place] = _halves(max(excess, 0), auto_pad)
            extra[place] += max(-excess, 0)
    return _op("conv_transpose", x)(x, w, bias, strides, tuple(padding), tuple(extra), group, dilations)


@operator(most_outputs=2, choices=AUTO_PADS)
def MaxPool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> Any:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1:
        x, window = _padded(x, window, -math.inf if x.dtype.kind == "f" else integer_range(x.dtype)[0])
    pooled = _op("max_pool", x)(x, kernel_shape, ceil_mode=bool(ceil_mode), return_indices=outputs > 1, **window)
    if outputs == 1:
        return pooled
    values, indices = pooled
    image = x.shape[2:]
    if storage_order:  # Column-major: the same positions, counted in the image with its dimensions reversed.
        indices = ops.take(ops.arange(math.prod(image)).reshape(image[::-1]).T, indices)
    # ONNX counts through the batch and the channels too.
    plane = positions(x.shape[0], 0, x.ndim) * x.shape[1] + positions(x.shape[1], 1, x.ndim)
    return values, plane * math.prod(image) + indices


@operator(settings=("shape",))
def MaxUnpool(
    x: Tensor, indices: Tensor, shape: Any = None, *, kernel_shape: Any, pads: Any = None, strides: Any = None
) -> Any:
    if shape is None:
        windows = zip(x.shape[2:], kernel_shape, per_dimension(strides, x), pad_pairs(pads, x.ndim - 2), strict=True)
        shape = (*x.shape[:2], *((extent - 1) * stride + size - sum(pair) for extent, size, stride, pair in windows))
    return ops.scatter(ops.zeros(math.prod(shape), x.dtype), 0, indices.ravel(), x.ravel()).reshape(shape)


@operator(choices=AUTO_PADS)
def AveragePool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)

    def pool(image: Tensor) -> Any:
        image, options = _padded(image, window)
        options = options | {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        return _op("avg_pool", x)(image, kernel_shape, **options)

    if count_include_pad or not _has_named_padding(window):
        return pool(x)
    # The second pool gives the share of each window that lies in the image.
    return cast(pool(cast(x, f32)) / pool(ops.ones((1, 1, *x.shape[2:]))), x.dtype)


@operator(choices=AUTO_PADS)
def LpPool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    x, window = _padded(x, _window(x, kernel_shape, strides, dilations, pads, auto_pad))
    powers = ops.abs(cast(x, f32)) ** p
    sums = _op("avg_pool", x)(powers, kernel_shape, ceil_mode=bool(ceil_mode), divisor_override=1, **window)
    return cast(sums ** (1 / p), x.dtype)


@operator(settings=("image_shape", "block_shape"))
def Col2Im(
    x: Tensor, image_shape: Any, block_shape: Any, *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Any:
    """A transposed convolution whose filters each put one element of a block in its place."""
    block, rank = math.prod(block_shape), len(block_shape)
    strides, dilations, padding = strides or [1] * rank, dilations or [1] * rank, pad_pairs(pads, rank)
    counts, extra = [], []
    for extent, size, stride, dilation, pair in zip(image_shape, block_shape, strides, dilations, padding, strict=True):
        steps, rest = divmod(extent + sum(pair) - (size - 1) * dilation - 1, stride)
        counts.append(steps + 1)
        extra.append(rest)
    blocks, filters = x.reshape(-1, block, *counts), ops.eye(block, dtype=x.dtype).reshape(block, 1, *block_shape)
    images = _op("conv_transpose", blocks)(blocks, filters, None, strides, tuple(padding), extra, 1, dilations)
    return images.reshape(x.shape[0], x.shape[1] // block, *image_shape)


@operator(settings=("roi", "scales", "sizes"), choices=_RESIZE_CHOICES)
def Resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Any:
    """`roi` and `extrapolation_value` bear only on tf_crop_and_resize, which is not supported."""
    if opset < 11:  # The second input was the scales.
        return Upsample(x, roi, mode=mode)
    axes = range(x.ndim) if axes is None else axes
    new_sizes: list[Any] = list(x.shape)
    new_scales: list[Any] = [1.0] * x.ndim
    if sizes and keep_aspect_ratio_policy != "stretch":
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = pick(size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True))
        for axis in axes:
            new_sizes[axis], new_scales[axis] = int(scale * x.shape[axis] + 0.5), scale
    elif sizes:
        for axis, size in zip(axes, sizes, strict=True):
            new_sizes[axis] = size
    else:
        for axis, scale in zip(axes, scales, strict=True):
            # ONNX Runtime multiplies in f32.
            new_sizes[axis], new_scales[axis] = scaled_extent(x.shape[axis], scale, np.float32), scale
    changed = [
        axis for axis in range(x.ndim) if new_scales[axis] != 1 or not surely_equal(new_sizes[axis], x.shape[axis])
    ]
    if not changed:
        return x
    # The op takes the last dimensions.
    last = list(range(x.ndim - len(changed), x.ndim))
    # The sizes alone set the spacing if they were given, or if the corners must meet.
    has_own_sizes = sizes and keep_aspect_ratio_policy == "stretch"
    is_stretched = has_own_sizes or coordinate_transformation_mode == "align_corners"
    resized = resample(
        ops.moveaxis(x, changed, last),
        [new_sizes[axis] for axis in changed],
        None if is_stretched else [new_scales[axis] for axis in changed],
        method=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
    )
    return cast(ops.moveaxis(resized, last, changed), x.dtype)


@operator(settings=("scales",), choices={"mode": ("nearest", "linear")})
def Upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Any:
    options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "mode": mode, "opset": 11}
    # The nearest element is the one before where a dimension grows, and the one after where it shrinks.
    shrunk = Resize(x, None, [min(scale, 1) for scale in scales], nearest_mode="ceil", **options)
    return Resize(shrunk, None, [max(scale, 1) for scale in scales], nearest_mode="floor", **options)


@operator(choices={"mode": _GRID_METHODS, "padding_mode": ("zeros", "border", "reflection")})
def GridSample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    return cast(ops.grid_sample(x, grid, _GRID_METHODS[mode], padding_mode, bool(align_corners)), x.dtype)
