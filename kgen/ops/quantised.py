"""Weights in blocks of 32 small integers with one scale. Products read them packed, and never expand them in memory."""

from typing import Any

import kgen as kg
from kgen.errors import CallArgumentError
from kgen.ops.arguments import Data, op

_BLOCK = 32
_FORMATS = ("Q8_0", "Q4_0")


def _divided(a: kg.Value, b: kg.Value) -> kg.Value:
    """`a / b` for positive f32, correctly rounded. A GPU's own quotient may be 2.5 ULP off, which would move ties."""
    a_bits, b_bits = kg.bitcast(a, kg.i32), kg.bitcast(b, kg.i32)
    top, bottom = a_bits & 0x7FFFFF | 0x800000, b_bits & 0x7FFFFF | 0x800000
    shift = kg.where(top < bottom, 24, 23)
    guess = (top / bottom * (1 << shift)).astype(kg.i32)
    # Both terms wrap, but their small difference is exact.
    remainder = (top << shift) - guess * bottom
    exponent = (a_bits >> 23) - (b_bits >> 23) + 149 - shift
    exact = kg.bitcast((exponent << 23) + guess + (2 * remainder + bottom) // (2 * bottom), kg.f32)
    is_normal = (kg.minimum(a_bits, b_bits) >= 0x800000) & kg.isfinite(a) & kg.isfinite(b)
    return kg.where(is_normal & (exponent >= 0) & (exponent < 253), exact, a / b)


@kg.kernel
def _quantize_q8(w: kg.Tensor) -> tuple[kg.Tensor, kg.Tensor]:
    assert w.ndim and w.shape[-1] % _BLOCK == 0, f"the rows of w must be multiples of 32 long; its shape is {w.shape}"
    rows, block, j = kg.axes(w.ndim - 1), kg.arange(w.shape[-1] // _BLOCK), kg.arange(_BLOCK)
    value = w[*rows, block * _BLOCK + j].astype(kg.f32)
    scale = _divided(kg.max(kg.abs(value), over=j), kg.cast(127, kg.f32))
    steps = value * kg.where(scale == 0, 0.0, _divided(kg.cast(1, kg.f32), scale))
    rounded = (kg.minimum(kg.abs(2 * steps).astype(kg.i32), 254) + 1) >> 1
    return kg.where(steps < 0, -rounded, rounded).astype(kg.i8).order(*rows, (block, j)), scale.order(*rows, block)


@op("w")
def quantize_q8(w: Data) -> Any:
    """`(quants, scales)`: each 32 values of a row share their largest magnitude over 127, and round away from 0."""
    return _quantize_q8(w)


def _q8_weight(quants: kg.Tensor, scales: kg.Tensor, rows: list[kg.Value], k: kg.Value) -> kg.Value:
    assert quants.dtype == kg.i8 and scales.dtype.kind == "f", "quants must hold int8, and scales floats"
    assert scales.ndim and quants.shape == (*scales.shape[:-1], scales.shape[-1] * _BLOCK), (
        f"quants of the shape {quants.shape} need one scale for each 32 of a row, but scales has {scales.shape}"
    )
    return quants[*rows, k] * scales[*rows, k // _BLOCK].astype(kg.f32)


@kg.kernel
def _dequantize_q8(quants: kg.Tensor, scales: kg.Tensor) -> kg.Tensor:
    *rows, k = kg.axes(max(quants.ndim, 1))
    return _q8_weight(quants, scales, rows, k).order(*rows, k)


@op("quants", "scales")
def dequantize_q8(quants: Data, scales: Data) -> Any:
    """The f32 weights that `quantize_q8` rounded to."""
    return _dequantize_q8(quants, scales)


def _times_transposed(x: kg.Tensor, weight: kg.Value, n: kg.Value, k: kg.Value, depth: int) -> kg.Tensor:
    assert x.ndim and x.dtype.kind == "f", f"x must hold rows of floats, but is {x.dtype} of the shape {x.shape}"
    assert x.shape[-1] == depth, f"x has {x.shape[-1]} features, but the weights take {depth}"
    rows = kg.axes(x.ndim - 1)
    return kg.sum(x[*rows, k] * weight.astype(x.dtype), over=k).order(*rows, n)


@kg.kernel
def _matmul_q8(x: kg.Tensor, quants: kg.Tensor, scales: kg.Tensor) -> kg.Tensor:
    assert quants.ndim == 2, f"quants must be a matrix, not of the shape {quants.shape}"
    n, k = kg.axes(2)
    return _times_transposed(x, _q8_weight(quants, scales, [n], k), n, k, quants.shape[1])


@op("x", "quants", "scales")
def matmul_q8(x: Data, quants: Data, scales: Data) -> Any:
    """`x @ w.T`, for the `w` that `quantize_q8` was given."""
    return _matmul_q8(x, quants, scales)


def _gguf_weight(blocks: kg.Tensor, rows: list[kg.Value], kind: str) -> tuple[kg.Value, kg.Value, int]:
    """The weights, their axis along a row, and its extent."""
    size = 34 if kind == "Q8_0" else 18
    assert blocks.ndim and blocks.dtype == kg.u8, "blocks must hold rows of uint8, as a GGUF file stores them"
    assert blocks.shape[-1] % size == 0, f"a row of {blocks.shape[-1]} bytes is not whole {kind} blocks of {size}"
    depth = blocks.shape[-1] // size * _BLOCK
    k = kg.arange(depth)
    start, j = k // _BLOCK * size, k % _BLOCK
    scale = kg.bitcast(blocks[*rows, start].astype(kg.u16) | blocks[*rows, start + 1].astype(kg.u16) << 8, kg.f16)
    if kind == "Q8_0":
        quant = kg.bitcast(blocks[*rows, start + 2 + j], kg.i8)
    else:
        quant = (blocks[*rows, start + 2 + j % 16].astype(kg.i32) >> j // 16 * 4 & 15) - 8
    return quant * scale.astype(kg.f32), k, depth


def _format(kind: Any) -> str:
    name = getattr(kind, "name", kind)
    if not isinstance(name, str) or name.upper() not in _FORMATS:
        raise CallArgumentError(f'kind must be "Q8_0" or "Q4_0", not {name!r}')
    return name.upper()


@kg.kernel
def _dequantize_gguf(blocks: kg.Tensor, *, kind: str) -> kg.Tensor:
    rows = list(kg.axes(max(blocks.ndim - 1, 0)))
    weight, k, _ = _gguf_weight(blocks, rows, kind)
    return weight.order(*rows, k)


@op("blocks")
def dequantize_gguf(blocks: Data, kind: Any) -> Any:
    """The f32 weights in rows of GGUF blocks. `kind` is "Q8_0" or "Q4_0", or the `gguf` package's type for one."""
    return _dequantize_gguf(blocks, kind=_format(kind))


@kg.kernel
def _matmul_gguf(x: kg.Tensor, blocks: kg.Tensor, *, kind: str) -> kg.Tensor:
    assert blocks.ndim == 2, f"blocks must be [rows, bytes], not {blocks.shape}"
    (n,) = kg.axes(1)
    weight, k, depth = _gguf_weight(blocks, [n], kind)
    return _times_transposed(x, weight, n, k, depth)


@op("x", "blocks")
def matmul_gguf(x: Data, blocks: Data, kind: Any) -> Any:
    """`x @ dequantize_gguf(blocks, kind).T`."""
    return _matmul_gguf(x, blocks, kind=_format(kind))
