"""Activation functions, with the arguments of `torch.nn.functional`, and its gradients at their kinks."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import kgen as kg
from kgen.errors import CallArgumentError, ShapeError
from kgen.ops.arguments import Data, axis_of, number, op
from kgen.ops.elementwise import apply, in_kernels
from kgen.ops.shaping import narrowed, reshaped

_LINEAR_SOFTPLUS = 20.0
"""From here on, softplus(x) rounds to x."""
_GELU_CUBIC = 0.044715
"""The coefficient that Hendrycks and Gimpel fitted for the tanh form of GELU."""
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
"""With these, SELU keeps a mean of 0 and a variance of 1."""

_P = ParamSpec("_P")


def _activation(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Makes an op of a scalar function of `x`. Any other parameters are numbers, which become run-time scalars."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def without_options(x: Data) -> Any:
        return apply(function, x)

    @functools.wraps(function)
    def with_options(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)
        bound.apply_defaults()
        (_, x), *options = bound.arguments.items()
        return apply(function, x, *[number(value, name) for name, value in options])

    call: Callable[..., Any] = with_options if len(signature.parameters) > 1 else without_options
    return in_kernels(function)(op(operands=("x",))(call))


@_activation
def relu(x: Data) -> Any:
    """`maximum(x, 0)`."""
    return kg.where(x <= 0, 0, x)


@_activation
def relu6(x: Data) -> Any:
    """`x` limited to the range from 0 to 6."""
    return _saturated(x, 0, 6)


def _leaky(x: Any, slope: Any) -> Any:
    """The scalar function of both `leaky_relu` and `prelu`."""
    return kg.where(x > 0, x, x * slope)


@_activation
def leaky_relu(x: Data, negative_slope: float = 0.01) -> Any:
    """`x` where that is positive, else `negative_slope * x`."""
    return _leaky(x, negative_slope)


@in_kernels(lambda x, weight: _leaky(x, weight))
@op("x", "weight")
def prelu(x: Data, weight: Data) -> Any:
    """`leaky_relu` with a learned slope: one in all, or one for each channel of `x[batch, channels, ...]`."""
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.shape in ((), (1,)):
        return apply(_leaky, x, reshaped(weight, ()))
    if weight.shape != (channels,):
        raise ShapeError(f"weight must have the shape (1,) or ({channels},), not {weight.shape}")
    return apply(_leaky, x, reshaped(weight, (channels, *[1] * (x.ndim - 2))))


@_activation
def elu(x: Data, alpha: float = 1.0) -> Any:
    """`x` where that is positive, else `alpha * (exp(x) - 1)`."""
    return kg.where(x > 0, x, alpha * kg.expm1(x))


@_activation
def celu(x: Data, alpha: float = 1.0) -> Any:
    """`x` where that is positive, else `alpha * (exp(x / alpha) - 1)`."""
    return kg.where(x > 0, x, alpha * kg.expm1(x / alpha))


@_activation
def selu(x: Data) -> Any:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _SELU_SCALE * kg.where(x > 0, x, _SELU_ALPHA * kg.expm1(x))


@_activation
def silu(x: Data) -> Any:
    """`x * sigmoid(x)`."""
    return x * kg.sigmoid(x)


def _gelu(x: Any) -> Any:
    # 1 + erf(x) would lose all its digits in the negative tail.
    return 0.5 * x * kg.erfc(x * -math.sqrt(0.5))


def _gelu_by_tanh(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    return x * kg.sigmoid(math.sqrt(8 / math.pi) * x * (1 + _GELU_CUBIC * x * x))


def _chosen_gelu(x: Any, approximate: str = "none") -> Any:
    assert approximate in ("none", "tanh"), f'approximate must be "none" or "tanh", not {approximate!r}'
    return _gelu(x) if approximate == "none" else _gelu_by_tanh(x)


@in_kernels(_chosen_gelu)
@op(operands=("x",))
def gelu(x: Data, approximate: str = "none") -> Any:
    """`x` times the normal distribution function at `x`. `approximate="tanh"` gives the usual approximation."""
    if approximate not in ("none", "tanh"):
        raise CallArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply(_gelu if approximate == "none" else _gelu_by_tanh, x)


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    scaled = x * beta
    # `minimum` would halve the slope at the threshold itself.
    bounded = kg.where(scaled > threshold, threshold, scaled)
    return kg.where(scaled > threshold, x, kg.log1p(kg.exp(bounded)) / beta)


@_activation
def softplus(x: Data, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    return _softplus(x, beta, min(threshold, _LINEAR_SOFTPLUS))


@_activation
def mish(x: Data) -> Any:
    """`x * tanh(softplus(x))`."""
    return x * kg.tanh(_softplus(x, 1.0, _LINEAR_SOFTPLUS))


@_activation
def logsigmoid(x: Data) -> Any:
    """`log(sigmoid(x))`, which stays finite where the sigmoid is 0."""
    return kg.minimum(x, 0.0) - kg.log1p(kg.exp(-kg.abs(x * 1.0)))


@_activation
def softsign(x: Data) -> Any:
    """`x / (1 + abs(x))`."""
    return x / (1 + kg.abs(x * 1.0))


def _saturated(x: Any, low: Any, high: Any) -> Any:
    """`x` limited to a range. An element on a bound gets no gradient, and NaN stays NaN."""
    return kg.where(x >= high, high, kg.where(x <= low, low, x))


@_activation
def hardtanh(x: Data, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """`x` limited to the range from `min_val` to `max_val`."""
    return _saturated(x, min_val, max_val)


def _ramp(x: Any) -> Any:
    """0 up to -3, 1 from 3 on, and linear between."""
    return kg.where(x >= 3, 1.0, kg.where(x <= -3, 0.0, (x + 3.0) * (1 / 6)))


@_activation
def hardsigmoid(x: Data) -> Any:
    """`x / 6 + 1 / 2`, limited to the range from 0 to 1."""
    return _ramp(x)


@_activation
def hardswish(x: Data) -> Any:
    """`x * hardsigmoid(x)`."""
    return x * _ramp(x)


@_activation
def hardshrink(x: Data, lambd: float = 0.5) -> Any:
    """0 where `abs(x)` is at most `lambd`, else `x`."""
    return kg.where((x >= -lambd) & (x <= lambd), 0.0, x)


@_activation
def softshrink(x: Data, lambd: float = 0.5) -> Any:
    """0 where `abs(x)` is at most `lambd`, else `x` moved towards 0 by `lambd`."""
    return kg.where((x >= -lambd) & (x <= lambd), 0.0, kg.where(x > 0, x - lambd, x + lambd))


@_activation
def threshold(x: Data, threshold: float, value: float) -> Any:
    """`value` where `x` is at most `threshold`, else `x`."""
    return kg.where(x <= threshold, value, x)


def _gated(value: Any, gate: Any) -> Any:
    return value * kg.sigmoid(gate)


@op("x")
def glu(x: Data, axis: int = -1) -> Any:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    axis = axis_of(axis, x.ndim)
    half, rest = divmod(x.shape[axis], 2)
    if rest:
        raise ShapeError(f"axis {axis} must have an even extent, not {x.shape[axis]}")
    return apply(_gated, narrowed(x, axis, 0, half), narrowed(x, axis, half, half))
