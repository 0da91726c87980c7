"""The operators that ONNX Runtime's optimiser and its quantiser write into a file, each in terms of ONNX's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kgen import ops
from kgen.ir.types import f32
from kgen.onnx.operators.pointwise import HardSigmoid
from kgen.onnx.operators.quantised import DequantizeLinear, MatMulInteger, QuantizeLinear
from kgen.onnx.operators.reductions import GlobalAveragePool
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.operators.windows import AUTO_PADS, AveragePool, Conv
from kgen.onnx.values import Tensor, cast

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "": lambda x: x,
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "LeakyRelu": ops.leaky_relu,
    "Clip": ops.clip,
    "HardSigmoid": lambda x, alpha, beta: HardSigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": ops.hardswish,
}
_CHANNELS_FIRST = {"channels_last": (0,)}


@operator(MICROSOFT + "FusedConv", choices=AUTO_PADS | {"activation": tuple(_ACTIVATIONS)}, attributes_of=Conv)
def FusedConv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    added: Tensor = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **window: Any,
) -> Any:
    y = Conv(x, w, bias, **window)
    parameters = () if activation == "HardSwish" else activation_params
    return _ACTIVATIONS[activation](y if added is None else y + added, *parameters)


def _quantised_binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Makes the quantised operator of a function of two real tensors."""

    def run(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor = None,
        b: Tensor = None,
        b_scale: Tensor = None,
        b_zero: Tensor = None,
        scale: Tensor = None,
        zero: Tensor = None,
    ) -> Any:
        real = function(DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero))
        return _quantised_like(a, real, scale, zero)

    return run


def _quantised_unary(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the quantised operator of a function of one real tensor."""

    def run(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor = None,
        scale: Tensor = None,
        zero: Tensor = None,
        *,
        channels_last: int = 0,
        **options: Any,
    ) -> Any:
        return _quantised_like(x, function(DequantizeLinear(x, x_scale, x_zero), **options), scale, zero)

    return run


def _quantised_like(x: Tensor, real: Tensor, scale: Tensor, zero: Tensor) -> Any:
    """Quantises real values. With no zero point to give their type, it is that of `x`."""
    return QuantizeLinear(real, scale, ops.zeros((), x.dtype) if zero is None else zero)


operator(MICROSOFT + "QLinearAdd")(_quantised_binary(ops.add))
operator(MICROSOFT + "QLinearMul")(_quantised_binary(ops.multiply))
operator(MICROSOFT + "QLinearSigmoid", choices=_CHANNELS_FIRST)(_quantised_unary(ops.sigmoid))
operator(MICROSOFT + "QLinearGlobalAveragePool", choices=_CHANNELS_FIRST)(_quantised_unary(GlobalAveragePool))
operator(MICROSOFT + "QLinearAveragePool", choices=_CHANNELS_FIRST | AUTO_PADS, attributes_of=AveragePool)(
    _quantised_unary(AveragePool)
)


@operator(MICROSOFT + "QLinearConcat")
def QLinearConcat(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Any:
    """`parts` has the quants, the scale and the zero point of each tensor in turn."""
    reals = [DequantizeLinear(*parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return QuantizeLinear(ops.concatenate(reals, axis), scale, zero)


@operator(MICROSOFT + "QGemm")
def QGemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor = None,
    scale: Tensor = None,
    zero: Tensor = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    sums = MatMulInteger(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    real = cast(sums if bias is None else sums + bias, f32) * (alpha * a_scale * b_scale)
    return real if scale is None else QuantizeLinear(real, scale, zero)
