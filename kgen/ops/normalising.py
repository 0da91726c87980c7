"""Softmax, the norms and dropout. Each is computed in f32, and a norm takes its mean before its variance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Axes, Data, axes_of, axis_of, integer, number, op, present, probability
from kgen.ops.random import next_stream, unit_interval, word_at


def float_type(dtype: Any) -> Any:
    """The type of a result that is no integer: `dtype` if that is a float, else f32."""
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
    """In a kernel: loads a vector that must have one element for each of `count` channels."""
    assert given.shape == (count,), f"{name} must have the shape ({count},), not {given.shape}"
    return given[channel]


def _affine(value: kg.Value, given: Sequence[kg.Tensor], weighted: bool, count: int, channel: kg.Value) -> kg.Value:
    """In a kernel: scales and shifts `value`. `given` holds the weight if `weighted`, and then any bias."""
    if weighted:
        value *= _per_channel(given[0], "weight", count, channel)
    if len(given) > (1 if weighted else 0):
        value += _per_channel(given[-1], "bias", count, channel)
    return value


def _standardised(value: kg.Value, over: Sequence[kg.Value], eps: float) -> tuple[kg.Value, kg.Value, kg.Value]:
    """In a kernel: `value` in f32 with a mean of 0 and a variance of 1 along `over`, and the two that it had."""
    mean = kg.mean(value.astype(kg.f32), over=over)
    variance = kg.mean((value - mean) ** 2, over=over)
    return (value - mean) * kg.rsqrt(variance + eps), mean, variance


@kg.kernel
def _row_norm(x: kg.Tensor, eps: float, *affine: kg.Tensor, centred: bool, weighted: bool = False) -> kg.Tensor:
    """Layer norm if `centred`, else RMS norm."""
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
    return _row_norm(x, number(eps, "eps"), *present(weight, bias), centred=True, weighted=weight is not None)


@op("x", "weight")
def rms_norm(x: Data, weight: Data = None, eps: float = 1e-6) -> Any:
    """Gives the last dimension a mean square of 1, then scales it."""
    return _row_norm(x, number(eps, "eps"), *present(weight), centred=False, weighted=weight is not None)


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
    """Normalises by the batch's own statistics. It also returns its mean and its unbiased variance."""
    count = math.prod(x.shape[2:]) * x.shape[0]
    assert count > 1, f"training needs more than one value a channel, but x has the shape {x.shape}"
    b, c, *rest = kg.axes(x.ndim)
    value, mean, variance = _standardised(x[b, c, *rest], (b, *rest), eps)
    means, unbiased = mean.order(c), (variance * (count / (count - 1))).order(c)
    value = _affine(value, affine, weighted, x.shape[1], c)
    return value.astype(float_type(x.dtype)).order(b, c, *rest), means, unbiased


@kg.kernel
def _update_running_statistics(
    running_mean: kg.Tensor, running_var: kg.Tensor, mean: kg.Tensor, variance: kg.Tensor, momentum: float
) -> None:
    """Moves the running statistics towards a batch's by the share `momentum`."""
    (c,) = kg.axes(1)
    for name, running, seen in (("running_mean", running_mean, mean), ("running_var", running_var, variance)):
        assert running.dtype.kind == "f", f"{name} must hold floats, not {running.dtype}"
        running[c] = (1 - momentum) * _per_channel(running, name, seen.shape[0], c) + momentum * seen[c]


def _check_channels(x: Data) -> None:
    if x.ndim < 2:
        raise ShapeError(f"x must be [batch, channels, ...], not {x.shape}")


def _check_running_statistics(mean: Data, variance: Data, are_needed: bool) -> None:
    if (mean is None) != (variance is None) or (mean is None and are_needed):
        raise CallArgumentError("running_mean and running_var must both be given; in training, both may be left out")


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
    _check_channels(x)
    _check_running_statistics(running_mean, running_var, are_needed=not training)
    rest, weighted = (number(eps, "eps"), *present(weight, bias)), weight is not None
    if not training:
        return _batch_norm(x, running_mean, running_var, *rest, weighted=weighted)
    out, mean, variance = _batch_norm_training(x, *rest, weighted=weighted)
    if running_mean is not None:
        _update_running_statistics(
            running_mean, running_var, mean.detach(), variance.detach(), number(momentum, "momentum")
        )
    return out


@kg.kernel
def _group_norm(x: kg.Tensor, eps: float, *affine: kg.Tensor, groups: int, weighted: bool = False) -> kg.Tensor:
    channels = x.shape[1]
    assert channels % groups == 0, f"x has {channels} channels, which do not divide into {groups} groups"
    b, *rest = kg.axes(x.ndim - 1)
    g, k = kg.arange(groups), kg.arange(channels // groups)
    c = g * (channels // groups) + k
    value, _, _ = _standardised(x[b, c, *rest], (k, *rest), eps)
    return _affine(value, affine, weighted, channels, c).astype(float_type(x.dtype)).order(b, (g, k), *rest)


@op("x", "weight", "bias")
def group_norm(x: Data, num_groups: int, weight: Data = None, bias: Data = None, eps: float = 1e-5) -> Any:
    """Normalises each group of channels of each sample of `x[batch, channels, ...]`, then scales and shifts them."""
    _check_channels(x)
    groups = integer(num_groups, "num_groups", 1)
    return _group_norm(x, number(eps, "eps"), *present(weight, bias), groups=groups, weighted=weight is not None)


@kg.kernel
def _instance_norm(x: kg.Tensor, eps: float, *affine: kg.Tensor, weighted: bool, statistics: bool = False) -> Any:
    """Normalises each channel of each sample.

    With `statistics`, it also gives the batch's average of each channel's mean, and of its unbiased variance.
    """
    assert x.ndim > 2, f"x must be [batch, channels, length, ...], not {x.shape}"
    b, c, *rest = kg.axes(x.ndim)
    value, mean, variance = _standardised(x[b, c, *rest], rest, eps)
    out = _affine(value, affine, weighted, x.shape[1], c).astype(float_type(x.dtype)).order(b, c, *rest)
    if not statistics:
        return out
    count = math.prod(x.shape[2:])
    assert count > 1, f"running statistics need more than one value a channel, but x has the shape {x.shape}"
    return out, kg.mean(mean, over=b).order(c), (kg.mean(variance, over=b) * (count / (count - 1))).order(c)


@op("x", "weight", "bias")
def instance_norm(
    x: Data,
    running_mean: Data = None,
    running_var: Data = None,
    weight: Data = None,
    bias: Data = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalises each channel of each sample of `x[batch, channels, ...]`, then scales and shifts it.

    Running statistics are moved towards the batch's, in place. Unless `use_input_stats`, they are used instead.
    """
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    _check_running_statistics(running_mean, running_var, are_needed=False)
    rest, weighted = (number(eps, "eps"), *present(weight, bias)), weight is not None
    if running_mean is None:
        return _instance_norm(x, *rest, weighted=weighted)
    out, mean, variance = _instance_norm(x, *rest, weighted=weighted, statistics=True)
    _update_running_statistics(
        running_mean, running_var, mean.detach(), variance.detach(), number(momentum, "momentum")
    )
    return out


@kg.kernel
def _normalize(x: kg.Tensor, eps: float, *, p: float, over: tuple[int, ...]) -> kg.Tensor:
    axes = kg.axes(x.ndim)
    value, reduced = x[*axes].astype(kg.f32), [axes[d] for d in over]
    if p == math.inf:
        norm = kg.max(kg.abs(value), over=reduced)
    elif p == 2:
        norm = kg.sqrt(kg.sum(value * value, over=reduced))
    else:
        norm = kg.sum(kg.abs(value) ** p, over=reduced) ** (1 / p)
    return (value / kg.maximum(norm, eps)).astype(float_type(x.dtype)).order(*axes)


@op("x")
def normalize(x: Data, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Any:
    """`x` over its `p`-norm along `axis`, or over `eps` where the norm is less."""
    if not (p := number(p, "p")) > 0:
        raise CallArgumentError(f"p must be positive, not {p}")
    return _normalize(x, number(eps, "eps"), p=p, over=axes_of(axis, x.ndim))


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
    p = probability(p, "p")
    if not training or p == 0:
        return x
    return _dropout(x, p, 1 / (1 - p) if p < 1 else 0.0, *next_stream(seed, offset))
