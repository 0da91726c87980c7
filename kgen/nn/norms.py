"""Normalising layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import kgen as kg
from kgen import ops
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.nn import initial
from kgen.nn.module import Module
from kgen.ops.arguments import Data, as_shape, integer
from kgen.ops.creation import Place
from kgen.runtime.layout import Shape

_F32_EPSILON = 2.0**-23
"""The default `eps` of `RMSNorm`: the gap between 1 and the next f32."""


@kg.kernel
def _average_in(running: kg.Tensor, seen: kg.Tensor, count: kg.Tensor) -> None:
    """Updates the mean of `count - 1` statistics with one more."""
    (c,) = kg.axes(1)
    running[c] += (seen[c] - running[c]) / count[()]


class BatchNorm2d(Module):
    """Normalises each channel of `[batch, channels, height, width]` over the batch and the image.

    `affine` adds a learned scale and shift. `track_running_stats` keeps a running mean and variance, which are used
    outside training. `momentum` is the weight of each new batch in those, and with None all batches count alike.
    """

    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = integer(num_features, "num_features", 1), eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = initial.filled((num_features,), 1.0, device, dtype) if affine else None
        self.bias = initial.filled((num_features,), 0.0, device, dtype) if affine else None
        for name, shape, start, kind in (
            ("running_mean", num_features, 0.0, dtype),
            ("running_var", num_features, 1.0, dtype),
            ("num_batches_tracked", (), 0, kg.i32),
        ):
            self.register_buffer(name, ops.full(shape, start, kind, device=device) if track_running_stats else None)

    def forward(self, x: Data) -> Any:
        """Normalises `x`. In training, it also updates the running statistics."""
        if x.ndim != 4 or x.shape[1] != self.num_features:
            raise ShapeError(f"BatchNorm2d takes [batch, {self.num_features}, height, width], not {x.shape}")
        running, count = (self.running_mean, self.running_var), self.num_batches_tracked
        if count is None or not self.training:
            # With no running statistics, the batch's own are used in either mode.
            return ops.batch_norm(x, *running, self.weight, self.bias, training=count is None, eps=self.eps)
        if self.momentum is not None:
            out = ops.batch_norm(x, *running, self.weight, self.bias, True, self.momentum, self.eps)
            count += 1
            return out
        # With a momentum of 1, `seen` becomes the statistics of this batch, which are then averaged in.
        seen = [ops.zeros_like(statistic) for statistic in running]
        out = ops.batch_norm(x, seen[0], seen[1], self.weight, self.bias, True, 1.0, self.eps)
        count += 1
        for statistic, now in zip(running, seen, strict=True):
            _average_in(statistic, now.detach(), count)
        return out


def _over_last(norm: Callable[..., Any], shape: Shape, x: Data, *affine: Array | None, eps: float) -> Any:
    """Applies `norm`, which normalises one dimension, to the last dimensions of `x`, whose shape is `shape`."""
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"the input has the shape {x.shape}, which does not end in the normalized_shape {shape}")
    if len(shape) == 1:
        return norm(x, *affine, eps=eps)
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    return norm(rows, *[None if part is None else part.ravel() for part in affine], eps=eps).reshape(x.shape)


def _normalized_shape(value: Any) -> Shape:
    """Checks a `normalized_shape` option, and gives it as a tuple."""
    if not (shape := as_shape(value, "normalized_shape")):
        raise CallArgumentError("normalized_shape needs at least one dimension")
    return shape


class LayerNorm(Module):
    """Gives the last dimensions, whose shape is `normalized_shape`, a mean of 0 and a variance of 1.

    `elementwise_affine` adds a learned scale, and with `bias` a learned shift.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = _normalized_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = initial.filled(shape, 1.0, device, dtype) if elementwise_affine else None
        self.bias = initial.filled(shape, 0.0, device, dtype) if elementwise_affine and bias else None

    def forward(self, x: Data) -> Any:
        """Normalises `x[..., *normalized_shape]`."""
        return _over_last(ops.layer_norm, self.normalized_shape, x, self.weight, self.bias, eps=self.eps)


class RMSNorm(Module):
    """Gives the last dimensions, whose shape is `normalized_shape`, a mean square of 1.

    `elementwise_affine` adds a learned scale. The default `eps` is 2 ** -23 for every type.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Place = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = _normalized_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = initial.filled(self.normalized_shape, 1.0, device, dtype) if elementwise_affine else None

    def forward(self, x: Data) -> Any:
        """Normalises `x[..., *normalized_shape]`."""
        eps = _F32_EPSILON if self.eps is None else self.eps
        return _over_last(ops.rms_norm, self.normalized_shape, x, self.weight, eps=eps)
