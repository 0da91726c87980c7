"""Operators that work on each element by itself: arithmetic, logic, casts, activations and random numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kgen import ops
from kgen.ir.types import DType, boolean
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.values import (
    DTYPES,
    Tensor,
    as_number,
    as_tensor,
    cast,
    device_type,
    dtype_of,
    is_host,
    numpy_type,
    on_device,
    only,
)

_FLOAT = 1
"""ONNX's number for f32."""
_NARROW_TYPES = (1, 2, 3, 4, 5, 6, 9, 10, 12, 16)
"""ONNX's numbers for kgen's types of up to 32 bits. A wider tensor is narrowed, and so has other bits."""

# Each table gives the op for ONNX's name. NumPy has a function of the same name, but for those in _DEVICE_UNARY.
_UNARY = {
    "Abs": "abs", "Neg": "negative", "Sign": "sign", "Floor": "floor", "Ceil": "ceil", "Round": "round",
    "Sqrt": "sqrt", "Reciprocal": "reciprocal", "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Not": "logical_not", "BitwiseNot": "invert", "IsNaN": "isnan",
}  # fmt: skip
_DEVICE_UNARY = {
    "Erf": "erf", "Relu": "relu", "Sigmoid": "sigmoid", "Softplus": "softplus", "Softsign": "softsign",
    "Mish": "mish", "HardSwish": "hardswish",
}  # fmt: skip
_ARITHMETIC = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Sum": "add", "Min": "minimum", "Max": "maximum",
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}  # fmt: skip
_COMPARISONS = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}  # fmt: skip


def on_elements(function: Callable[..., Any], dtype: DType, *operands: Tensor) -> Any:
    """Applies a pointwise op, with operands that are on the host as numbers, and gives a result of `dtype`."""
    if all(map(is_host, operands)):
        operands = (on_device(operands[0]), *operands[1:])
    result = cast(function(*map(as_number, operands)), dtype)
    # A number has no dimensions, though the tensor that held it may have had some.
    missing = max(operand.ndim for operand in operands) - result.ndim
    return result.reshape((1,) * missing + result.shape) if missing else result


def _apply(name: str, dtype: DType, *operands: Tensor) -> Any:
    """Calls the function of that name: NumPy's if the operands are all on the host, and otherwise the op."""
    if all(map(is_host, operands)):
        return getattr(np, name)(*operands)
    return on_elements(getattr(ops, name), dtype, *operands)


def _unary(name: str) -> Callable[[Tensor], Any]:
    return lambda x: _apply(name, boolean if name == "isnan" else dtype_of(x), x)


def _arithmetic(name: str) -> Callable[..., Any]:
    """An operator that combines any number of operands from the left."""

    def combine(a: Tensor, b: Tensor) -> Any:
        return as_tensor(_apply(name, dtype_of(a), a, b))

    return lambda x, *others: functools.reduce(combine, others, x)


def _comparison(name: str) -> Callable[[Tensor, Tensor], Any]:
    return lambda a, b: _apply(name, boolean, a, b)


for _op, _name in _UNARY.items():
    operator(_op, runs_on_host=True)(_unary(_name))
for _op, _name in _DEVICE_UNARY.items():
    operator(_op)(_unary(_name))
for _op, _name in _ARITHMETIC.items():
    operator(_op, runs_on_host=True, numbers=("x", "others"))(_arithmetic(_name))
for _op, _name in _COMPARISONS.items():
    operator(_op, runs_on_host=True, numbers=("a", "b"))(_comparison(_name))


@operator()
def Mean(x: Tensor, *others: Tensor) -> Any:
    return functools.reduce(ops.add, others, x) / (1 + len(others))


def _truncated_quotient(a: Any, b: Any) -> Any:
    """The quotient of integers, rounded toward zero: one more than Python's where that is negative and not exact."""
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _truncated_number(a: Any, b: Any) -> Any:
    """`_truncated_quotient` for Python's integers. It asks nothing of symbolic ones that are surely not negative."""
    magnitude = (-a if a < 0 else a) // (-b if b < 0 else b)
    return -magnitude if (a < 0) != (b < 0) else magnitude


@operator(runs_on_host=True, numbers=("a", "b"))
def Div(a: Tensor, b: Tensor) -> Any:
    dtype = dtype_of(a)
    if dtype.kind != "i":
        return _apply("divide" if dtype.kind == "f" else "floor_divide", dtype, a, b)
    if not (is_host(a) and is_host(b)):
        return on_elements(_truncated_quotient, dtype, a, b)
    if a.dtype == object or b.dtype == object:
        return np.frompyfunc(_truncated_number, 2, 1)(a, b)
    return _truncated_quotient(a, b).astype(a.dtype)


@operator(runs_on_host=True, numbers=("a", "b"))
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    if fmod and is_host(a) and is_host(b) and (a.dtype == object or b.dtype == object):
        return np.frompyfunc(lambda a, b: a - _truncated_number(a, b) * b, 2, 1)(a, b)
    return _apply("fmod" if fmod else "remainder", dtype_of(a), a, b)


@operator(runs_on_host=True, numbers=("base", "exponent"))
def Pow(base: Tensor, exponent: Tensor) -> Any:
    if not (is_host(base) and is_host(exponent)):
        return on_elements(ops.power, dtype_of(base), base, exponent)
    if base.dtype == object or exponent.dtype == object:
        return NotImplemented
    is_whole = base.dtype.kind in "iu" and exponent.dtype.kind in "iu" and (exponent >= 0).all()
    return np.power(base, exponent if is_whole else exponent.astype(np.float64)).astype(base.dtype)


@operator(numbers=("x", "count"), choices={"direction": ("LEFT", "RIGHT")})
def BitShift(x: Tensor, count: Tensor, *, direction: str) -> Any:
    return on_elements(ops.left_shift if direction == "LEFT" else ops.right_shift, dtype_of(x), x, count)


@operator(runs_on_host=True, numbers=("a", "b"))
def Where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    return _apply("where", dtype_of(a), condition, a, b)


@operator(runs_on_host=True, numbers=("min", "max"))
def Clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    for name, bound in ("maximum", min), ("minimum", max):
        if bound is not None:
            # Before opset 11, the bounds are attributes.
            bound = np.asarray(bound, x.dtype if is_host(x) else np.float32) if isinstance(bound, float) else bound
            x = as_tensor(_apply(name, dtype_of(x), x, bound.reshape(())))
    return x


@operator()
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator(runs_on_host=True)
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` bear only on 8-bit floats."""
    return _converted(x, numpy_type(to))


@operator(runs_on_host=True, anywhere=("like",), numbers=("x",))
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Any:
    if is_host(like):
        result = _converted(x, np.dtype(np.int64) if like.dtype == object else like.dtype)
    else:
        result = _converted(x, np.dtype(like.dtype._numpy_name))
    return cast(on_device(x), dtype_of(like)) if result is NotImplemented else result


def _converted(x: Tensor, dtype: np.dtype[Any]) -> Any:
    """A tensor in another type, where it is. A symbolic extent can become a float only on the device."""
    if not is_host(x):
        return cast(x, DTYPES[dtype.name])
    if x.dtype != object or dtype.kind == "b":
        return x.astype(dtype, copy=False)
    return x if dtype in (np.int32, np.int64) else NotImplemented


@operator(choices={"to": _NARROW_TYPES})
def BitCast(x: Tensor, *, to: int) -> Any:
    return ops.bitcast(x, device_type(to))


@operator("Gelu", MICROSOFT + "Gelu", choices={"approximate": ("none", "tanh")})
def Gelu(x: Tensor, *, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate)


@operator(MICROSOFT + "BiasGelu")
def BiasGelu(x: Tensor, bias: Tensor) -> Any:
    return ops.gelu(x + bias)


@operator(MICROSOFT + "FastGelu")
def FastGelu(x: Tensor, bias: Tensor = None) -> Any:
    return ops.gelu(x if bias is None else x + bias, "tanh")


@operator(MICROSOFT + "QuickGelu")
def QuickGelu(x: Tensor, *, alpha: float = 1.702) -> Any:
    return Swish(x, alpha=alpha)


@operator()
def Swish(x: Tensor, *, alpha: float = 1.0) -> Any:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(alpha * x)


@operator()
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Any:
    return ops.leaky_relu(x, alpha)


@operator()
def PRelu(x: Tensor, slope: Tensor) -> Any:
    return ops.where(x < 0, x * slope, x)


@operator()
def Elu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return ops.elu(x, alpha)


@operator()
def Celu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return ops.celu(x, alpha)


@operator()
def Selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return gamma * ops.elu(x, alpha)


@operator()
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return ops.clip(alpha * x + beta, 0, 1)


@operator()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return ops.where(x > alpha, x, 0)


@operator()
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return cast(ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)), x.dtype)


@operator(settings=("ratio", "training_mode"), is_random=True, most_outputs=2)
def Dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, outputs: int) -> Any:
    """Random operators draw from kgen's default stream. A node's `seed` would name a stream that ONNX leaves open."""
    ratio = 0.5 if ratio is None else only(ratio)
    if not (only(training_mode) and ratio):
        return x if outputs == 1 else (x, ops.ones(x.shape, boolean))
    kept = ops.random.bernoulli(1 - ratio, x.shape)
    return ops.where(kept, x / (1 - ratio), 0), kept


@operator(is_random=True)
def RandomNormal(*, shape: Any, dtype: int = _FLOAT, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0) -> Any:
    return ops.random.normal(mean, scale, shape, dtype=device_type(dtype))


@operator(is_random=True)
def RandomUniform(*, shape: Any, dtype: int = _FLOAT, low: float = 0.0, high: float = 1.0, seed: float = 0.0) -> Any:
    return ops.random.uniform(low, high, shape, dtype=device_type(dtype))


@operator(is_random=True)
def RandomNormalLike(x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0) -> Any:
    return ops.random.normal(mean, scale, x.shape, dtype=device_type(dtype) if dtype else x.dtype)


@operator(is_random=True)
def RandomUniformLike(x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0.0) -> Any:
    return ops.random.uniform(low, high, x.shape, dtype=device_type(dtype) if dtype else x.dtype)
