"""Sums of products, as matrix products that never form the terms."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kgen.ir.pointwise import Array
from kgen.ir.types import divide_up
from kgen.runtime.oracle.reductions import accumulator, project, reduce
from kgen.runtime.oracle.values import (
    BUDGET,
    Dims,
    Formula,
    RunTimeAxis,
    Value,
    Window,
    apply,
    cut,
    hold_if_fits,
    is_product,
    memory_order,
    scalar,
    select,
    shape_of,
    size_of,
    slices,
    union,
)

_MOST_FACTORS = 10
"""Every way to put the factors in two groups is tried, so their number is bounded."""
_LONGEST_DOT = 8192
"""The most terms that one BLAS call adds. It adds in f32, so longer sums are cut up."""
_MOST_OPERAND_RATIO = 1.25
"""A matrix product is used if its two operands have at most this many times as many elements as there are terms."""
_EXACT_IN_FLOAT64 = 2**53


def sum_of(value: Value, over: Dims, mask: Value | None) -> Value:
    """Sums `value` over some dimensions where `mask` holds, by matrix products if it is a product."""
    factors = _factors(value)
    if len(factors) == 1 or not size_of(over):
        return reduce("sum", value, over, mask)
    if mask is not None:
        zero = scalar(0, value.dtype)
        covered = any(set(mask.dims) <= set(x.dims) for x in factors)
        factors = [select(project(mask, x.dims), x, zero) if set(x.dims) & set(mask.dims) else x for x in factors]
        if not covered:
            factors.append(select(mask, scalar(1, value.dtype), zero))
    return _contract(factors, over) or reduce("sum", value, over, mask)


def _factors(value: Value) -> list[Value]:
    """Takes a formula apart into the values that it multiplies."""
    factors: list[Value] = []
    pending = [value]
    while pending:
        top = pending.pop()
        if isinstance(top, Formula) and is_product(top) and len(factors) + len(pending) + 2 <= _MOST_FACTORS:
            pending += reversed(top.operands)
        else:
            factors.append(top)
    return factors


def _multiply(factors: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: apply(np.multiply, a.dtype, a, b), factors)


def _splits(factors: Sequence[Value]) -> Iterator[list[list[Value]]]:
    """Yields each way to put the factors in two groups, neither of them empty."""
    for sides in itertools.product((0, 1), repeat=len(factors) - 1):
        groups = [[factors[0]], []]
        for factor, side in zip(factors[1:], sides, strict=True):
            groups[side].append(factor)
        if groups[1]:
            yield groups


def _contract(factors: Sequence[Value], over: Dims) -> Value | None:
    """Gives the sum of a product by matrix products, or None if they would save nothing."""
    inner = [x for x in factors if set(x.dims) & set(over)]
    outer = [x for x in factors if x not in inner and x.dims]
    inner += [x for x in factors if not x.dims]
    if len(inner) < 2:
        return None

    def cost(groups: list[list[Value]]) -> float:
        left, right = (union(x.dims for x in group) for group in groups)
        return size_of(left) + size_of(right) if set(left) & set(right) & set(over) else math.inf

    groups = min(_splits(inner), key=cost)
    if cost(groups) > _MOST_OPERAND_RATIO * size_of(union(x.dims for x in inner)):
        return None
    left, right = (union(x.dims for x in group) for group in groups)
    shared = tuple(dim for dim in over if dim in left and dim in right)
    own = [tuple(dim for dim in over if dim not in right), tuple(d for d in over if d in right and d not in left)]
    a, b = (
        sum_of(_multiply(group), dims, None) if dims else _multiply(group)
        for group, dims in zip(groups, own, strict=True)
    )
    return _multiply([hold_if_fits(_MatrixProduct(a, b, shared)), *outer])


class _MatrixProduct(Value):
    """The sum of `left * right` over the `inner` dimensions, computed with BLAS a block at a time.

    The `batch` dimensions are in both operands, `rows` only in the left, and `columns` only in the right.
    """

    __slots__ = ("batch", "columns", "inner", "left", "right", "rows")

    def __init__(self, left: Value, right: Value, over: Dims) -> None:
        dims = tuple(dim for dim in union([left.dims, right.dims]) if dim not in over)
        super().__init__(dims, left.dtype, 1 + max(left.depth, right.depth), True)
        self.batch = [dim for dim in dims if dim in left.dims and dim in right.dims]
        self.rows = [dim for dim in memory_order(left.dims, [left]) if dim not in right.dims]
        self.columns = [dim for dim in memory_order(right.dims, [right]) if dim not in left.dims]
        self.inner = memory_order(over, [left, right])
        # One side is computed again for each block of the other's own dimensions, or of a consumer's.
        self.left = hold_if_fits(left) if self.columns else left
        self.right = hold_if_fits(right) if self.rows else right

    def compute(self, window: Window) -> Array:
        outer = {dim: window[dim] for dim in self.dims if dim in window}
        lengths, order = self._block(outer), [*self.batch, *self.rows, *self.columns]
        in_parts = any(lengths[dim] < dim.size for dim in self.inner)
        total = None
        for block in cut(lengths, outer):
            a = _matrices(self.left, block, self.batch, self.rows, self.inner)
            b = _matrices(self.right, block, self.batch, self.inner, self.columns)
            part = _matmul(a, b).reshape(shape_of(order, block))
            if not in_parts and part.shape == shape_of(order, outer):
                total = part
                break
            if total is None:
                total = np.zeros(shape_of(order, outer), accumulator("sum", self.dtype) if in_parts else self.dtype)
            total[slices(tuple(order), block, outer)] += part
        assert total is not None, "a product of large values is not empty"
        return total.astype(self.dtype, copy=False).transpose([order.index(dim) for dim in self.dims])

    def _block(self, outer: Window) -> dict[RunTimeAxis, int]:
        """Chooses a length for each dimension at which both operands and the result fit the budget."""
        dims = [*self.batch, *self.rows, *self.columns, *self.inner]
        lengths = dict(zip(dims, shape_of(dims, outer), strict=True))

        def size(group: list[RunTimeAxis]) -> int:
            return math.prod(lengths[dim] for dim in group)

        def halve(group: list[RunTimeAxis]) -> None:
            dim = next(dim for dim in group if lengths[dim] > 1)
            lengths[dim] = divide_up(lengths[dim], 2)

        while size(self.inner) > _LONGEST_DOT:
            halve(self.inner)
        for pair in (self.rows, self.inner), (self.columns, self.inner), (self.rows, self.columns):
            while size(self.batch) * size(pair[0]) * size(pair[1]) > BUDGET.block:
                halve(self.batch if size(self.batch) > 1 else max(pair, key=size))
        return lengths


def _matrices(
    value: Value, block: Window, batch: list[RunTimeAxis], rows: list[RunTimeAxis], columns: list[RunTimeAxis]
) -> Array:
    """Computes a block of `value` as a stack of matrices."""
    array = value.compute(block).transpose([value.dims.index(dim) for dim in (*batch, *rows, *columns)])
    array = array.reshape(*shape_of(batch, block), math.prod(shape_of(rows, block)), -1)
    # BLAS takes only matrices whose rows or columns are contiguous, and do not overlap.
    (small, length), (large, _) = sorted(zip(array.strides[-2:], array.shape[-2:], strict=True))
    return array if small == array.itemsize and large >= small * length else np.ascontiguousarray(array)


def _matmul(a: Array, b: Array) -> Array:
    """Multiplies stacks of matrices. NumPy has no fast product of integers, so they go as float64 if that is exact."""
    if a.dtype.kind != "f":
        largest_term = math.prod(max(-int(x.min()), int(x.max())) for x in (a, b))
        if largest_term * a.shape[-1] < _EXACT_IN_FLOAT64:
            return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    return np.asarray(a @ b)
