"""Matrix products."""

from __future__ import annotations

from typing import Any

from kgen import ops
from kgen.onnx.operators.table import MICROSOFT, operator
from kgen.onnx.values import Tensor, cast


@operator(takes_halves=True)
def MatMul(a: Tensor, b: Tensor) -> Any:
    return ops.matmul(a, b)


@operator(takes_halves=True)
def Gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    if a.ndim == 2:
        return cast(ops.gemm(a, b, c, alpha, beta, bool(transA), bool(transB)), _wider(a, b))
    product = FusedMatMul(a, b, alpha=alpha, transA=transA, transB=transB)
    return cast(product if c is None or beta == 0 else product + beta * c, _wider(a, b))


def _wider(a: Tensor, b: Tensor) -> Any:
    """The type of a product, where one operand may be a halved weight."""
    return a.dtype if a.dtype.itemsize >= b.dtype.itemsize else b.dtype


@operator(MICROSOFT + "FusedMatMul", takes_halves=True, choices={"transBatchA": (0,), "transBatchB": (0,)})
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    product = ops.matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b)
    return product if alpha == 1 else product * alpha


@operator()
def Einsum(*operands: Tensor, equation: str) -> Any:
    return ops.einsum(equation, *operands)
