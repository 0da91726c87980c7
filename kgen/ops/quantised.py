"""Weights in blocks of small integers with a scale. Products read them packed, and never expand them in memory."""

import math
from typing import Any

import kgen as kg
from kgen.ops.arguments import Data, one_of, op
from kgen.ops.gguf import FORMATS
from kgen.ops.rounding import rounded_quotient

_BLOCK = 32
"""How many weights of `quantize_q8` share a scale."""
_MATRIX_ROWS = 8
"""With fewer rows of `x`, a product does not run on matrix units."""
_LARGEST_QUANT = 127


@kg.kernel
def _quantize_q8(w: kg.Tensor) -> tuple[kg.Tensor, kg.Tensor]:
    assert w.ndim and w.shape[-1] % _BLOCK == 0, f"the rows of w must be multiples of 32 long; its shape is {w.shape}"
    rows, block, j = kg.axes(w.ndim - 1), kg.arange(w.shape[-1] // _BLOCK), kg.arange(_BLOCK)
    value = w[*rows, block * _BLOCK + j].astype(kg.f32)
    scale = rounded_quotient(kg.max(kg.abs(value), over=j), kg.cast(_LARGEST_QUANT, kg.f32))
    steps = value * kg.where(scale == 0, 0.0, rounded_quotient(kg.cast(1, kg.f32), scale))
    # Half steps are counted first, so that a tie rounds away from 0.
    rounded = (kg.minimum(kg.abs(2 * steps).astype(kg.i32), 2 * _LARGEST_QUANT) + 1) >> 1
    return kg.where(steps < 0, -rounded, rounded).astype(kg.i8).order(*rows, (block, j)), scale.order(*rows, block)


@op("w")
def quantize_q8(w: Data) -> Any:
    """Rounds weights to 8 bits, and gives `(quants, scales)`.

    Each 32 values of a row share their largest magnitude over 127 as a scale, and round away from 0.
    """
    return _quantize_q8(w)


def _q8_weight(quants: kg.Tensor, scales: kg.Tensor, rows: list[kg.Value], k: kg.Value) -> kg.Value:
    """In a kernel: the f32 weight at `k` of some rows."""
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


def _rounds_weights(x: Any) -> bool:
    """Whether weights are rounded to the type of `x`. Matrix units need that, but few rows are only slowed."""
    rows = x.shape[:-1]
    return not (all(type(extent) is int for extent in rows) and math.prod(rows) < _MATRIX_ROWS)


def _times_transposed(x: kg.Tensor, weight: kg.Value, n: kg.Value, k: kg.Value, depth: int, rounds: bool) -> kg.Tensor:
    """In a kernel: `x @ w.T`, where `weight` is `w[n, k]` and its rows are `depth` long."""
    assert x.ndim and x.dtype.kind == "f", f"x must hold rows of floats, but is {x.dtype} of the shape {x.shape}"
    assert x.shape[-1] == depth, f"x has {x.shape[-1]} features, but the weights take {depth}"
    rows = kg.axes(x.ndim - 1)
    return kg.sum(x[*rows, k] * (weight.astype(x.dtype) if rounds else weight), over=k).astype(x.dtype).order(*rows, n)


@kg.kernel
def _matmul_q8(x: kg.Tensor, quants: kg.Tensor, scales: kg.Tensor, *, rounds: bool = True) -> kg.Tensor:
    assert quants.ndim == 2, f"quants must be a matrix, not of the shape {quants.shape}"
    n, k = kg.axes(2)
    return _times_transposed(x, _q8_weight(quants, scales, [n], k), n, k, quants.shape[1], rounds)


@op("x", "quants", "scales")
def matmul_q8(x: Data, quants: Data, scales: Data) -> Any:
    """`x @ w.T`, for the `w` that `quantize_q8` was given."""
    return _matmul_q8(x, quants, scales, rounds=_rounds_weights(x))


def _gguf_weight(blocks: kg.Tensor, rows: list[kg.Value], kind: str) -> tuple[kg.Value, kg.Value, int]:
    """In a kernel: the weights in rows of GGUF blocks, their axis along a row, and its extent."""
    weights, size, decode = dict(FORMATS)[kind]
    assert blocks.ndim and blocks.dtype == kg.u8, "blocks must hold rows of uint8, as a GGUF file stores them"
    assert blocks.shape[-1] % size == 0, f"a row of {blocks.shape[-1]} bytes is not whole {kind} blocks of {size}"
    depth = blocks.shape[-1] // size * weights
    k = kg.arange(depth)
    return decode(lambda at: blocks[*rows, k // weights * size + at], k % weights), k, depth


def _format(kind: Any) -> str:
    """The name of a GGUF format, from that name in any case or from the `gguf` package's type."""
    name = getattr(kind, "name", kind)
    return one_of(name.upper() if isinstance(name, str) else name, "kind", dict(FORMATS))


@kg.kernel
def _dequantize_gguf(blocks: kg.Tensor, *, kind: str) -> kg.Tensor:
    rows = list(kg.axes(max(blocks.ndim - 1, 0)))
    weight, k, _ = _gguf_weight(blocks, rows, kind)
    return weight.order(*rows, k)


@op("blocks")
def dequantize_gguf(blocks: Data, kind: Any) -> Any:
    """The f32 weights in rows of GGUF blocks. `kind` names their format, or is the `gguf` package's type for one."""
    return _dequantize_gguf(blocks, kind=_format(kind))


@kg.kernel
def _matmul_gguf(x: kg.Tensor, blocks: kg.Tensor, *, kind: str, rounds: bool = True) -> kg.Tensor:
    assert blocks.ndim == 2, f"blocks must be [rows, bytes], not {blocks.shape}"
    (n,) = kg.axes(1)
    weight, k, depth = _gguf_weight(blocks, [n], kind)
    return _times_transposed(x, weight, n, k, depth, rounds)


@op("x", "blocks")
def matmul_gguf(x: Data, blocks: Data, kind: Any) -> Any:
    """`x @ dequantize_gguf(blocks, kind).T`."""
    return _matmul_gguf(x, blocks, kind=_format(kind), rounds=_rounds_weights(x))
