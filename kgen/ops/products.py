"""Matrix products."""

from typing import Any

import kgen as kg
from kgen.ops.arguments import NUMBERS, Data, number, op
from kgen.ops.broadcast_loads import broadcast_bits, load_broadcast, mutual_broadcast_bits


@kg.kernel
def _matmul(a: kg.Tensor, b: kg.Tensor, *, a_bits: int = 0, b_bits: int = 0) -> kg.Tensor:
    assert a.ndim and b.ndim, "a and b need at least one dimension; multiply by a number with *"
    depth = b.shape[-2] if b.ndim > 1 else b.shape[0]
    assert a.shape[-1] == depth, f"a has {a.shape[-1]} columns, but b has {depth} rows: {a.shape} @ {b.shape}"
    *batch, k = kg.axes(max(a.ndim, b.ndim, 2) - 1)
    # A vector has no axis of its own.
    m, n = kg.axes(1 if a.ndim > 1 else 0), kg.axes(1 if b.ndim > 1 else 0)
    term = load_broadcast(a, (*batch, *m, k), a_bits) * load_broadcast(b, (*batch, k, *n), b_bits)
    return kg.sum(term, over=k).astype(term.dtype).order(*batch, *m, *n)


@op("a", "b")
def matmul(a: Data, b: Data) -> Any:
    """`a @ b`, as in NumPy: the dimensions before the last two broadcast, and either side may be a vector."""
    if a.ndim < 3 or b.ndim < 3:
        return _matmul(a, b)
    left, right = mutual_broadcast_bits(a.shape[:-2], b.shape[:-2])
    # The bits of the batch lie above those of the two dimensions of a matrix.
    return _matmul(a, b, a_bits=left << 2, b_bits=right << 2)


@kg.kernel
def _gemm(
    a: kg.Tensor,
    b: kg.Tensor,
    alpha: float,
    beta: float,
    *c: kg.Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    c_bits: int = 0,
) -> kg.Tensor:
    assert a.ndim == b.ndim == 2, f"a and b must be matrices, but have the shapes {a.shape} and {b.shape}"
    columns, rows = a.shape[0 if trans_a else 1], b.shape[1 if trans_b else 0]
    assert columns == rows, f"a has {columns} columns, but b has {rows} rows, after any transposes"
    m, n, k = kg.axes(3)
    result = alpha * kg.sum((a[k, m] if trans_a else a[m, k]) * (b[n, k] if trans_b else b[k, n]), over=k)
    if c:
        result += kg.where(beta == 0, 0, beta * load_broadcast(c[0], (m, n), c_bits))
    return result.order(m, n)


@op("a", "b", "c")
def gemm(
    a: Data, b: Data, c: Data = None, alpha: float = 1, beta: float = 1, trans_a: bool = False, trans_b: bool = False
) -> Any:
    """`alpha * a @ b + beta * c`, where `c` broadcasts.

    `trans_a` and `trans_b` transpose an operand first. As in BLAS, a `beta` of 0 ignores what `c` holds.
    """
    if not (isinstance(alpha, NUMBERS) and isinstance(beta, NUMBERS)):
        alpha, beta = number(alpha, "alpha"), number(beta, "beta")
    if c is None or a.ndim != 2 or b.ndim != 2:
        return _gemm(a, b, alpha, beta, trans_a=bool(trans_a), trans_b=bool(trans_b))
    c_bits = broadcast_bits(c.shape, (a.shape[1 if trans_a else 0], b.shape[0 if trans_b else 1]), "c")
    return _gemm(a, b, alpha, beta, c, trans_a=bool(trans_a), trans_b=bool(trans_b), c_bits=c_bits)


@kg.kernel
def _linear(x: kg.Tensor, weight: kg.Tensor, *bias: kg.Tensor) -> kg.Tensor:
    assert x.ndim and weight.ndim == 2, f"x must be [..., in] and weight [out, in], not {x.shape} and {weight.shape}"
    assert x.shape[-1] == weight.shape[1], f"x has {x.shape[-1]} features, but weight takes {weight.shape[1]}"
    *rows, n, k = kg.axes(x.ndim + 1)
    result = kg.sum(x[*rows, k] * weight[n, k], over=k)
    if bias:
        assert bias[0].shape == weight.shape[:1], f"bias must have the shape {weight.shape[:1]}, not {bias[0].shape}"
        result += bias[0][n]
    return result.order(*rows, n)


@op("x", "weight", "bias")
def linear(x: Data, weight: Data, bias: Data = None) -> Any:
    """`x @ weight.T + bias`, for `x[..., k]`, `weight[n, k]` and `bias[n]`."""
    return _linear(x, weight) if bias is None else _linear(x, weight, bias)
