"""Operators on quantised tensors.

Each element is an integer, or *quant*, whose real value is `(quant - zero) * scale`.
"""

from __future__ import annotations

import math
from typing import Any

import kgen as kg
from kgen import ops
from kgen.ir.types import DType, f32, i32, integer_range, u8
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.operators.windows import AUTO_PADS, Conv
from kgen.onnx.values import Tensor, as_number, cast, device_type, dtype_of, is_host
from kgen.ops.arguments import axis_of
from kgen.ops.gguf import FORMATS

_SCALARS = ("scale", "zero")


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """Shapes a scale or a zero point to broadcast to `x`.

    It is one value, a vector along `axis`, or one for each block.
    """
    if parameter is None or is_host(parameter):
        return 0 if parameter is None else as_number(parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return ops.take(parameter, ops.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 1 - axis)) if parameter.ndim == 1 else parameter


def _centred(x: Tensor, zero: Tensor, axis: int, block_size: int = 0) -> Any:
    """Subtracts their zero point from quants, as i32."""
    return cast(x, i32) if zero is None else cast(x, i32) - _spread(zero, x, axis, block_size)


def _rounded(x: Tensor, zero: Any, dtype: DType) -> Any:
    """Rounds values that are in units of the scale to quants of `dtype`."""
    return cast(ops.clip(ops.round(x) + zero, *integer_range(dtype)), dtype)


@operator("DequantizeLinear", MICROSOFT + "DequantizeLinear", numbers=_SCALARS)
def DequantizeLinear(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    values = cast(_centred(x, zero, axis, block_size), f32) * _spread(scale, x, axis, block_size)
    return cast(values, device_type(output_dtype) if output_dtype else dtype_of(scale))


@operator("QuantizeLinear", MICROSOFT + "QuantizeLinear", numbers=_SCALARS)
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    default = u8 if zero is None else dtype_of(zero)
    units = cast(cast(x, f32) / _spread(scale, x, axis, block_size), device_type(precision) if precision else f32)
    zero = _spread(zero, x, axis, block_size)
    return _rounded(cast(units, f32), zero, device_type(output_dtype) if output_dtype else default)


@operator(most_outputs=3)
def DynamicQuantizeLinear(x: Tensor) -> Any:
    least, greatest = ops.min(x, initial=0), ops.max(x, initial=0)
    scale = ops.where(greatest == least, 1.0, (greatest - least) / integer_range(u8)[1])
    zero = _rounded(-least / scale, 0, u8)
    return _rounded(x / scale, zero, u8), scale, zero


@operator(numbers=("a_zero", "b_zero"))
def MatMulInteger(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Any:
    return ops.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@operator(numbers=("a_scale", "a_zero", "b_scale", "b_zero", *_SCALARS))
def QLinearMatMul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    sums = cast(MatMulInteger(a, b, a_zero, b_zero), f32)
    real = sums * _spread(a_scale, sums, -2) * _spread(b_scale, sums, -1)
    return _rounded(real / _spread(scale, sums, -2), _spread(zero, sums, -2), dtype_of(zero))


@operator(numbers=("x_zero", "w_zero"), choices=AUTO_PADS, attributes_of=Conv)
def ConvInteger(x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, **window: Any) -> Any:
    return Conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


@operator(numbers=("x_scale", "x_zero", "w_scale", "w_zero", *_SCALARS), choices=AUTO_PADS, attributes_of=Conv)
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor = None,
    **window: Any,
) -> Any:
    sums = cast(Conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **window), f32)
    real = sums * _spread(x_scale, sums, 1) * _spread(w_scale, sums, 1)
    return _rounded(real / _spread(scale, sums, 1), _spread(zero, sums, 1), dtype_of(zero))


def _unpacked(packed: kg.Tensor, row: kg.Value, place: kg.Value, bits: int) -> kg.Value:
    """A quant from a row of bytes, each of which holds several from its low bits up."""
    in_a_byte = 8 // bits
    byte = packed[row, place // in_a_byte].astype(kg.i32)
    quant: kg.Value = (byte >> (place % in_a_byte * bits)) & (2**bits - 1)
    return quant


@kg.kernel
def _packed_product(
    x: kg.Tensor, quants: kg.Tensor, scales: kg.Tensor, *zeros: kg.Tensor, bits: int, block_size: int
) -> kg.Tensor:
    """`x @ w.T`, where each row of `w` is packed, and has a scale and a zero point for each block."""
    m, n, k = kg.arange(x.shape[0]), kg.arange(quants.shape[0]), kg.arange(x.shape[1])
    block = k // block_size
    zero: Any = 2 ** (bits - 1)
    if zeros:
        zero = zeros[0][n, block] if zeros[0].dtype.kind == "f" else _unpacked(zeros[0], n, block, bits)
    weight = (_unpacked(quants, n, k, bits).astype(kg.f32) - zero) * scales[n, block]
    return kg.sum(x[m, k] * weight.astype(x.dtype), over=k).astype(x.dtype).order(m, n)


@operator(MICROSOFT + "MatMulNBits", choices={"bits": (2, 4, 8)}, refused=("g_idx",))
def MatMulNBits(
    x: Tensor,
    quants: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    g_idx: Tensor = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Any:
    """`accuracy_level` allows a runtime to round `x` further, which this does not."""
    tables = [table.reshape(N, -1) for table in (quants, scales, zeros) if table is not None]
    rows = x.reshape(math.prod(x.shape[:-1]), K)
    product = _packed_product(rows, *tables, bits=bits, block_size=block_size).reshape((*x.shape[:-1], N))
    return product if bias is None else product + bias


def _each_quant(packed: Tensor, bits: int) -> Any:
    """Unpacks bytes that each hold several quants, from their low bits up, to one element for each quant."""
    quants = (cast(packed, i32)[..., None] >> ops.arange(0, 8, bits)) & (2**bits - 1)
    return quants.reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


@operator(
    MICROSOFT + "GatherBlockQuantized", choices={"bits": (2, 4, 8), "gather_axis": (0,), "quantize_axis": (1, -1)}
)
def GatherBlockQuantized(
    quants: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    four_bit: bool = False,
) -> Any:
    """Rows of a quantised table. It holds bytes of packed quants, unless its type in the file was `four_bit`."""
    rows, scales = ops.take(quants, indices, 0), ops.take(scales, indices, 0)
    zero = None if zeros is None else ops.take(zeros, indices, 0)
    if not four_bit:
        rows = _each_quant(rows, bits)
        rows, zero = (rows - 2 ** (bits - 1), None) if zero is None else (rows, _each_quant(zero, bits))
    axis = rows.ndim - 1 if quantize_axis < 0 else indices.ndim
    blocks = ops.arange(rows.shape[axis]) // block_size
    centred = cast(rows, i32) if zero is None else cast(rows, i32) - ops.take(zero, blocks, axis)
    return cast(cast(centred, f32) * ops.take(scales, blocks, axis), scales.dtype)


@operator(choices={"format": [f"gguf:{name.lower()}" for name, _ in FORMATS]})
def DequantizePacked(x: Tensor, *, format: str, shape: Any, output_dtype: int = 0) -> Any:
    rows = x.reshape(math.prod(shape[:-1]), -1) if x.size else x
    weights = ops.dequantize_gguf(rows, format.removeprefix("gguf:").upper()).reshape(shape)
    return cast(weights, device_type(output_dtype) if output_dtype else f32)
