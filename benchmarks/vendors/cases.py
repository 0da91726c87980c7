"""The kernels that the vendors' compilers are shown: the benchmark's, by signature, so that no data is needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from benchmarks import kernels
from examples import kernels as examples
from kgen import ops
from kgen.ir.types import DTYPES


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    signature: str
    is_product: bool = False
    """Whether it is held to a card's least number of waves."""


def _twice(tensor: str) -> str:
    return f"{tensor}, {tensor}"


def _matmul(dtype: str, m: int, k: int, n: int) -> Case:
    return Case(f"matmul {dtype} {m}x{k}x{n}", ops.matmul, f"{dtype}[{m}, {k}], {dtype}[{k}, {n}]", is_product=True)


def _linear(rows: int) -> Case:
    return Case(f"linear f16 {rows} rows", lambda x, w: ops.linear(x, w), f"f16[{rows}, 4096], f16[14336, 4096]")


def _conv(dtype: str, channels: int, side: int, filters: int, window: int, stride: int = 1) -> Case:
    def conv2d(x: Any, w: Any) -> Any:
        return ops.conv2d(x, w, stride=stride, padding=window // 2)

    signature = f"{dtype}[32, {channels}, {side}, {side}], {dtype}[{filters}, {channels}, {window}, {window}]"
    return Case(f"conv {dtype} {window}x{window} of {channels}", conv2d, signature, is_product=True)


def _attention(dtype: str, queries: int, keys: int, depth: int, causal: bool = False) -> Case:
    def attention(q: Any, k: Any, v: Any) -> Any:
        return ops.attention(q, k, v, causal=causal)

    name = f"attention {dtype} {queries}x{keys}x{depth}{' causal' if causal else ''}"
    signature = f"{dtype}[1, 32, {queries}, {depth}], {_twice(f'{dtype}[1, 32, {keys}, {depth}]')}"
    return Case(name, attention, signature, is_product=queries > 1)


def _on_one(name: str, function: Callable[..., Any], tensor: str) -> Case:
    return Case(f"{name} {tensor}", lambda x: function(x), tensor)


QUICK = [
    _matmul("f32", 4096, 4096, 4096),
    _matmul("f16", 4096, 4096, 4096),
    _attention("f32", 4096, 4096, 64),
    _on_one("softmax", ops.softmax, "f32[16384, 4096]"),
]

CASES = [
    *QUICK,
    _matmul("f32", 1024, 1024, 1024),
    _matmul("f32", 1000, 1001, 1003),
    _matmul("f32", 64, 16384, 64),
    _matmul("f16", 4095, 4097, 4093),
    Case("matmul f32 16384 of 32x32", ops.matmul, _twice("f32[16384, 32, 32]"), is_product=True),
    _linear(1),
    _linear(4),
    _linear(16),
    _conv("f32", 128, 56, 128, 3),
    _conv("f16", 128, 56, 128, 3),
    _conv("f32", 3, 224, 64, 7, stride=2),
    _conv("f16", 256, 28, 512, 1),
    _attention("f16", 4096, 4096, 128),
    _attention("f16", 4096, 4096, 128, causal=True),
    _attention("f16", 1024, 1024, 64),
    _attention("f32", 1000, 1000, 80, causal=True),
    _attention("f16", 1, 8192, 128),
    Case("Q8 matvec", ops.matmul_q8, "f32[1, 4096], i8[49152, 4096], f32[49152, 128]"),
    Case("Manhattan distance", kernels.manhattan, _twice("f32[2048, 512]")),
    Case("histogram", lambda x: examples.histogram(x, bins=256), "f32[33554432]"),
    Case("add", kernels.add, _twice("f32[33554432]")),
    _on_one("sum", kernels.total, "f32[33554432]"),
    _on_one("column sum", kernels.column_sum, "f32[16383, 4099]"),
    _on_one("row sum", lambda x: ops.sum(x, -1), "f32[1048576, 13]"),
    _on_one("softmax", ops.softmax, "f16[1024, 50257]"),
    _on_one("softmax", ops.softmax, "f32[8, 4194304]"),
    _on_one("softmax", ops.softmax, "f32[262144, 100]"),
    _on_one("layer norm", kernels.layer_norm, "f32[8192, 4096]"),
    _on_one("layer norm", ops.layer_norm, "f16[65536, 768]"),
    _on_one("transpose", kernels.transpose, "f32[8191, 4099]"),
    _on_one("cumsum", kernels.cumsum, "f32[33554432]"),
    _on_one("cumsum", lambda x: ops.cumsum(x, -1), "f32[4096, 4099]"),
    _on_one("sort", lambda x: ops.sort(x, return_indices=True), "f32[4096, 1000]"),
    _on_one("sort", lambda x: ops.sort(x, return_indices=True), "f32[16777216]"),
]


def formula_cases() -> list[Case]:
    """The kernels of the benchmark's other tables, which are as a user would write them. They need PyTorch."""
    from benchmarks import tables

    types = {np.dtype(dtype): dtype for dtype in DTYPES.values() if dtype != kg.bf16}
    return [
        Case(name, case.op, ", ".join(f"{types[np.dtype(x.dtype)]}{list(x.shape)}" for x in case.arguments()))
        for name, case in tables.CASES.items()
        if isinstance(case.op, kg.Kernel)
    ]
