"""Softmax, the norms and dropout. Each is computed in f32, and a norm takes its mean before its variance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, axis_of, number, op
from kgen.ops.random import next_stream, unit_interval, word_at


def float_type(dtype: Any) -> Any:
    """The type of a result that is no integer."""
    return dtype if dtype.kind == "f" else kg.f32


def log_shares(logits: kg.Value, over: kg.Value) -> Callable[[kg.Value], kg.Value]:
    """In a kernel: the function that takes any of `logits` to the logarithm of its softmax."""
    peak = kg.max(logits.astype(kg.f32), over=over)
    gap = logits - peak
    # The peak's own 1 is kept out of the sum, where it would swallow small terms. There, `gap` is exp(gap) - 1.
    rest = kg.sum(kg.where(gap == 0, gap, kg.exp(gap)), over=over) + (kg.sum(gap == 0, over=over) - 1)
    log_total = kg.log1p(rest)
    return lambda logit: logit - peak - log_total


@kg.kernel
def _softmax(x: kg.Tensor, *, axis: int = -1) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    value = x[*axes].astype(kg.f32)
    share = kg.exp(value - kg.max(value, over=axes[axis]))
    return (share * (1 / kg.sum(share, over=axes[axis]))).astype(float_type(x.dtype)).order(*axes)


@op("x")
def softmax(x: Data, axis: int = -1) -> Any:
    """`exp(x)` over its sum along `axis`, with no overflow."""
    return _softmax(x, axis=axis_of(axis, x.ndim))


@kg.kernel
def _log_softmax(x: kg.Tensor, *, axis: int = -1) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    return log_shares(x[*axes], axes[axis])(x[*axes]).astype(float_type(x.dtype)).order(*axes)


@op("x")
def log_softmax(x: Data, axis: int = -1) -> Any:
    """The logarithm of `softmax`, which stays finite where that is 0."""
    return _log_softmax(x, axis=axis_of(axis, x.ndim))


def _per_channel(given: kg.Tensor, name: str, count: int, channel: kg.Value) -> kg.Value:
    assert given.shape == (count,), f"{name} must have the shape ({count},), not {given.shape}"
    return given[channel]


def _affine(value: kg.Value, given: Sequence[kg.Tensor], weighted: bool, count: int, channel: kg.Value) -> kg.Value:
    """`given` holds the weight if `weighted`, and then any bias."""
    if weighted:
        value *= _per_channel(given[0], "weight", count, channel)
    return value + _per_channel(given[-1], "bias", count, channel) if len(given) > weighted else value


def _present(weight: Data, bias: Data) -> tuple[Data, ...]:
    if weight is None:
        return () if bias is None else (bias,)
    return (weight,) if bias is None else (weight, bias)


@kg.kernel
def _row_norm(x: kg.Tensor, eps: float, *affine: kg.Tensor, centred: bool, weighted: bool = False) -> kg.Tensor:
    assert x.ndim, "x needs at least one dimension"
    *rows, c = kg.axes(x.ndim)
    value = x[*rows, c].astype(kg.f32)
    if centred:
        value -= kg.mean(value, over=c)
    value *= kg.rsqrt(kg.mean(value**2, over=c) + eps)
    return _affine(value, affine, weighted, x.shape[-1], c).astype(float_type(x.dtype)).order(*rows, c)


@op("x", "weight", "bias")
def layer_norm(x: Data, weight: Data = None, bias: Data = None, eps: float = 1e-5) -> Any:
    """Gives the last dimension a mean of 0 and a variance of 1, then scales and shifts it."""
    return _row_norm(x, number(eps, "eps"), *_present(weight, bias), centred=True, weighted=weight is not None)


@op("x", "weight")
def rms_norm(x: Data, weight: Data = None, eps: float = 1e-6) -> Any:
    """Gives the last dimension a mean square of 1, then scales it."""
    return _row_norm(x, number(eps, "eps"), *_present(weight, None), centred=False, weighted=weight is not None)


@kg.kernel
def _batch_norm(
    x: kg.Tensor,
    running_mean: kg.Tensor,
    running_var: kg.Tensor,
    eps: float,
    *affine: kg.Tensor,
    weighted: bool = False,
) -> kg.Tensor:
    b, c, *rest = kg.axes(x.ndim)
    value = x[b, c, *rest].astype(kg.f32) - _per_channel(running_mean, "running_mean", x.shape[1], c)
    value *= kg.rsqrt(_per_channel(running_var, "running_var", x.shape[1], c) + eps)
    return _affine(value, affine, weighted, x.shape[1], c).astype(float_type(x.dtype)).order(b, c, *rest)


@kg.kernel
def _batch_norm_training(
    x: kg.Tensor, eps: float, *affine: kg.Tensor, weighted: bool = False
) -> tuple[kg.Tensor, kg.Tensor, kg.Tensor]:
    """Also returns the batch's mean and its unbiased variance."""
    count = math.prod(x.shape[2:]) * x.shape[0]
    assert count > 1, f"training needs more than one value a channel, but x has the shape {x.shape}"
    b, c, *rest = kg.axes(x.ndim)
    mean = kg.mean(x[b, c, *rest].astype(kg.f32), over=(b, *rest))
    variance = kg.mean((x[b, c, *rest] - mean) ** 2, over=(b, *rest))
    means, unbiased = mean.order(c), (variance * (count / (count - 1))).order(c)
    value = _affine((x[b, c, *rest] - mean) * kg.rsqrt(variance + eps), affine, weighted, x.shape[1], c)
    return value.astype(float_type(x.dtype)).order(b, c, *rest), means, unbiased


@kg.kernel
def _track(
    running_mean: kg.Tensor, running_var: kg.Tensor, mean: kg.Tensor, variance: kg.Tensor, momentum: float
) -> None:
    (c,) = kg.axes(1)
    for name, running, seen in (("running_mean", running_mean, mean), ("running_var", running_var, variance)):
        assert running.dtype.kind == "f", f"{name} must hold floats, not {running.dtype}"
        running[c] = (1 - momentum) * _per_channel(running, name, seen.shape[0], c) + momentum * seen[c]


# The running statistics go to the kernel as they are given, so that it updates NumPy arrays too.
@op("x", "weight", "bias")
def batch_norm(
    x: Data,
    running_mean: Data = None,
    running_var: Data = None,
    weight: Data = None,
    bias: Data = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalises each channel of `x[batch, channels, ...]` by the running statistics.

    In `training` it uses the batch's own instead, and moves the running ones towards them, in place.
    """
    if x.ndim < 2:
        raise ShapeError(f"x must be [batch, channels, ...], not {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise CallArgumentError("running_mean and running_var must both be given; in training, both may be left out")
    rest, weighted = (number(eps, "eps"), *_present(weight, bias)), weight is not None
    if not training:
        return _batch_norm(x, running_mean, running_var, *rest, weighted=weighted)
    out, mean, variance = _batch_norm_training(x, *rest, weighted=weighted)
    if running_mean is not None:
        _track(running_mean, running_var, mean.detach(), variance.detach(), number(momentum, "momentum"))
    return out


@kg.kernel
def _dropout(x: kg.Tensor, p: float, gain: float, *stream: int) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    index: Any = 0
    for axis, extent in zip(axes, x.shape, strict=True):
        index = index * extent + axis
    return kg.where(unit_interval(word_at(index, stream)) < p, 0.0, x[*axes] * gain).order(*axes)


@op("x")
def dropout(x: Data, p: float = 0.5, training: bool = True, *, seed: int | None = None, offset: int = 0) -> Any:
    """Zeros the elements that `random.bernoulli(p, x.shape)` would pick, and divides the rest by `1 - p`."""
    if not 0 <= (p := number(p, "p")) <= 1:
        raise CallArgumentError(f"p must be from 0 to 1, not {p}")
    if not training or p == 0:
        return x
    return _dropout(x, p, 1 / (1 - p) if p < 1 else 0.0, *next_stream(seed, offset))
