"""Operators that normalise. The ops compute in f32, so `stash_type`, which asks for that, changes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kgen import ops
from kgen.ir.types import f32
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.values import Tensor, cast
from kgen.ops.arguments import axis_of
from kgen.runtime.symbolic import same_shape

_SKIP_EPSILON = 1e-12
"""ONNX Runtime's default for its own norms."""


def _over_last_axes(norm: Callable[..., Any], x: Tensor, axis: int, epsilon: float, *affine: Tensor) -> Any:
    """A norm over the dimensions from `axis` on. `affine` is its weight, and then any bias."""
    axis = axis_of(axis, x.ndim)
    rows = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    if all(same_shape(tensor.shape, x.shape[axis:]) for tensor in affine):
        return norm(rows, *(tensor.reshape(-1) for tensor in affine), eps=epsilon).reshape(x.shape)
    scaled = norm(rows, eps=epsilon).reshape(x.shape) * affine[0]
    return scaled + affine[1] if len(affine) > 1 else scaled


@operator(most_outputs=3)
def LayerNormalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    affine = (weight,) if bias is None else (weight, bias)
    result = _over_last_axes(ops.layer_norm, x, axis, epsilon, *affine)
    if outputs == 1:
        return result
    wide, axes = cast(x, f32), tuple(range(x.ndim))[axis:]
    return result, ops.mean(wide, axes, keepdims=True), ops.rsqrt(ops.var(wide, axes, keepdims=True) + epsilon)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def RMSNormalization(x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    return cast(_over_last_axes(ops.rms_norm, x, axis, epsilon, weight), weight.dtype)


def _with_residual(x: Tensor, skip: Tensor, bias: Tensor) -> Any:
    return x + skip if bias is None else x + skip + bias


@operator(MICROSOFT + "SkipLayerNormalization", most_outputs=4, absent_outputs=(1, 2))
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    weight: Tensor,
    shift: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = _SKIP_EPSILON,
) -> Any:
    total = _with_residual(x, skip, bias)
    return ops.layer_norm(total, weight, shift, epsilon), None, None, total


@operator(MICROSOFT + "SkipSimplifiedLayerNormalization", most_outputs=4, absent_outputs=(1, 2))
def SkipSimplifiedLayerNormalization(
    x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor = None, *, epsilon: float = _SKIP_EPSILON
) -> Any:
    total = _with_residual(x, skip, bias)
    return ops.rms_norm(total, weight, epsilon), None, None, total


@operator(MICROSOFT + "EmbedLayerNormalization", most_outputs=3, takes_halves=True)
def EmbedLayerNormalization(
    ids: Tensor,
    segment_ids: Tensor = None,
    words: Tensor = None,
    places: Tensor = None,
    segments: Tensor = None,
    weight: Tensor = None,
    bias: Tensor = None,
    mask: Tensor = None,
    position_ids: Tensor = None,
    *,
    epsilon: float = _SKIP_EPSILON,
    mask_index_type: int = 1,
) -> Any:
    """BERT's first layer. It also gives the length of each sequence, and the sum before the norm."""
    position_ids = ops.arange(ids.shape[1]) if position_ids is None else position_ids
    total = cast(ops.embedding(ids, words), weight.dtype) + ops.embedding(position_ids, places)
    if segments is not None:
        total = total + ops.embedding(segment_ids, segments)
    lengths = ops.zeros(ids.shape[:1], ids.dtype) if mask is None else ops.sum(mask == 1, 1)
    return ops.layer_norm(total, weight, bias, epsilon), lengths, total


@operator(most_outputs=3, choices={"spatial": (1,)})
def BatchNormalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if not training_mode:
        return ops.batch_norm(x, mean, variance, weight, bias, eps=epsilon)
    others = (0, *range(2, x.ndim))
    new_mean, new_variance = ops.mean(x, others), ops.var(x, others)
    return (
        ops.batch_norm(x, new_mean, new_variance, weight, bias, eps=epsilon),
        mean * momentum + new_mean * (1 - momentum),
        variance * momentum + new_variance * (1 - momentum),
    )


@operator()
def InstanceNormalization(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    return ops.group_norm(x, x.shape[1], weight, bias, epsilon)


@operator()
def GroupNormalization(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Any:
    if opset < 21:  # The weight and the bias were those of each group, and not of each channel.
        weight, bias = (ops.repeat(tensor, x.shape[1] // num_groups) for tensor in (weight, bias))
    return ops.group_norm(x, num_groups, weight, bias, epsilon)


@operator(choices={"p": (1, 2)})
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    wide = cast(x, f32)
    norm = (
        ops.sum(ops.abs(wide), axis, keepdims=True) if p == 1 else ops.sqrt(ops.sum(wide * wide, axis, keepdims=True))
    )
    return cast(ops.where(norm == 0, 0, wide / norm), x.dtype)


@operator()
def LRN(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    """Each element is divided by a power of the mean square of its neighbours along the channels."""
    squares = ops.square(cast(x, f32)).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    means = ops.avg_pool2d(squares, (size, 1), 1, (((size - 1) // 2, size // 2), (0, 0))).reshape(x.shape)
    return cast(x / (bias + alpha * means) ** beta, x.dtype)
