"""The op library on the shapes that it is tuned for, and on some beside them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks import kernels
from benchmarks.case import Case, Random, f32
from examples import kernels as examples
from kgen import ops

Shape = tuple[int, ...]
F16, F32 = np.float16, np.float32


def _case(
    name: str, op: Any, peer: Any, shapes: tuple[Shape, ...], amount: float, unit: str, dtype: Any = F32, **rest: Any
) -> Case:
    """A case on normal floats, whose answer is its PyTorch function in float64."""
    arguments = [Random(shape, dtype) for shape in shapes]
    rest = {"amount": amount, "unit": unit, "needs_matrices": dtype == F16 and unit == "TFLOP/s", **rest}
    return Case(name, op, peer, lambda: arguments, answer=peer, **rest)


def _named(work: str, dtype: Any, *shapes: Shape) -> str:
    return f"{work} {'f16' if dtype == F16 else 'f32'} {' by '.join('x'.join(map(str, s)) for s in shapes)}"


_STREAMS: dict[str, tuple[Callable[..., Any], Callable[..., Any], int, int]] = {
    # The op, the peer, and how many tensors are read and written.
    "add": (lambda x, y: ops.add(x, y), torch.add, 2, 1),
    "sum": (ops.sum, torch.sum, 1, 0),
    "row sum": (lambda x: ops.sum(x, -1), lambda x: x.sum(-1), 1, 0),
    "column sum": (lambda x: ops.sum(x, 0), lambda x: x.sum(0), 1, 0),
    "softmax": (ops.softmax, lambda x: x.softmax(-1), 1, 1),
    "layer norm": (ops.layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:]), 1, 1),
    "transpose": (lambda x: ops.ascontiguousarray(x.T), lambda x: x.T.contiguous(), 1, 1),
    "cumsum": (lambda x: ops.cumsum(x, -1), lambda x: x.cumsum(-1), 1, 1),
    "sort": (lambda x: ops.sort(x, return_indices=True), lambda x: x.sort(stable=True), 1, 2),
}


def _stream(work: str, shape: Shape, dtype: Any = F32, **rest: Any) -> Case:
    op, peer, read, written = _STREAMS[work]
    amount = (read + written) * math.prod(shape) * np.dtype(dtype).itemsize
    return _case(_named(work, dtype, shape), op, peer, (shape,) * read, amount, "GB/s", dtype, **rest)


def _matmul(a: Shape, b: Shape, dtype: Any = F32, **rest: Any) -> Case:
    amount = 2 * math.prod(a) * b[-1]
    return _case(_named("matmul", dtype, a, b), ops.matmul, torch.matmul, (a, b), amount, "TFLOP/s", dtype, **rest)


def _linear(x: Shape, w: Shape, dtype: Any) -> Case:
    is_wide = x[0] > 64
    amount, unit = (
        (2 * x[0] * math.prod(w), "TFLOP/s") if is_wide else (math.prod(w) * np.dtype(dtype).itemsize, "GB/s")
    )
    return _case(_named("linear", dtype, x, w), ops.linear, functional.linear, (x, w), amount, unit, dtype)


def _conv(x: Shape, w: Shape, dtype: Any = F32, stride: int = 1, **rest: Any) -> Case:
    op, peer = (functools.partial(f, stride=stride, padding=w[-1] // 2) for f in (ops.conv2d, functional.conv2d))
    amount = 2 * x[0] * math.prod(-(-side // stride) for side in x[2:]) * math.prod(w)
    name = _named("conv2d", dtype, x, w) + f" stride {stride}" * (stride > 1)
    return _case(name, op, peer, (x, w), amount, "TFLOP/s", dtype, constants={"pad": w[-1] // 2}, **rest)


def _attention(q: Shape, dtype: Any = F32, keys: int = 0, causal: bool = False, **rest: Any) -> Case:
    op = functools.partial(ops.attention, causal=causal)
    peer = functools.partial(functional.scaled_dot_product_attention, is_causal=causal)
    k = (*q[:2], keys or q[2], q[3])
    amount, unit = (
        (2 * math.prod(k) * np.dtype(dtype).itemsize, "GB/s") if keys else (4 * math.prod(q) * k[2], "TFLOP/s")
    )
    name = _named("attention", dtype, q) + " causal" * causal + f" on {keys} keys" * bool(keys)
    return _case(name, op, peer, (q, k, k), amount / (1 + causal), unit, dtype, **rest)


def _aim(wgpu: float | None, vulkan: float, formula: kg.Kernel | None = None) -> dict[str, Any]:
    return {"targets": {"vulkan": vulkan} | ({"wgpu": wgpu} if wgpu else {}), "formula": formula}


_LONG, _ROWS, _SQUARE = (2**27,), (16384, 4096), (4096, 4096)
_IMAGES, _FILTERS = (32, 128, 56, 56), (128, 128, 3, 3)

TARGETED = [
    _stream("add", _LONG, **_aim(0.95, 0.95, kernels.add)),
    _stream("sum", _LONG, **_aim(0.9, 0.95, kernels.total)),
    _stream("column sum", _ROWS, **_aim(1.0, 1.0, kernels.column_sum)),
    _stream("softmax", _ROWS, **_aim(1.4, 1.4, examples.softmax)),
    _stream("layer norm", _ROWS, **_aim(1.2, 1.2, kernels.layer_norm)),
    _stream("transpose", _ROWS, **_aim(2.5, 2.5, kernels.transpose)),
    _stream("cumsum", _LONG, **_aim(0.9, 0.9, kernels.cumsum)),
    _stream("sort", (2**24,), **_aim(0.3, 0.4)),
    _matmul(_SQUARE, _SQUARE, **_aim(0.8, 0.85, examples.matmul)),
    _matmul((1024, 1024), (1024, 1024), **_aim(0.7, 0.7, examples.matmul)),
    _matmul((1000, 1001), (1001, 1003), **_aim(0.6, 0.6, examples.matmul)),
    _matmul((64, 16384), (16384, 64), **_aim(0.6, 0.7, examples.matmul)),
    _matmul(_SQUARE, _SQUARE, F16, **_aim(None, 0.38, examples.matmul)),
    _conv(_IMAGES, _FILTERS, **_aim(0.7, 0.75, examples.conv2d)),
    _conv(_IMAGES, _FILTERS, F16, **_aim(None, 0.45, examples.conv2d)),
    _attention((1, 32, 4096, 64), **_aim(0.7, 0.7, examples.attention)),
    _attention((1, 32, 4096, 128), F16, **_aim(None, 0.25, examples.attention)),
    Case(
        "Q8 1x4096 by 49152x4096",
        ops.matmul_q8,
        functional.linear,
        lambda: [f32(1, 4096), Random((49152, 4096), np.int8, 256), f32(49152, 128)],
        amount=49152 * 4096 * 9 / 8,
        unit="GB/s",
        answer=lambda x, quants, scales: functional.linear(x, quants * scales.repeat_interleave(32, 1)),
        # PyTorch has no Q8 product, so it is timed on f16 weights.
        peer_arguments=lambda x, quants, _: (x.half(), quants.half()),
        **_aim(1.5, 1.5, examples.q8_linear),
    ),
]

NEARBY = [
    _stream("add", (8191, 8193), F16),
    _stream("row sum", (2**22, 13)),
    _stream("column sum", (16383, 4099)),
    _stream("softmax", (1024, 50257)),
    _stream("softmax", (1024, 50257), F16),
    _stream("softmax", (8, 2**22)),
    _stream("softmax", (2**19, 100)),
    _stream("layer norm", (65536, 768), F16),
    _stream("transpose", (8191, 4099)),
    _stream("cumsum", (16384, 4099)),
    _stream("sort", (4096, 1000)),
    _matmul((4095, 4097), (4097, 4093)),
    _matmul((64, 512, 512), (64, 512, 512)),
    _matmul((16384, 32, 32), (16384, 32, 32)),
    _matmul((4095, 4097), (4097, 4093), F16),
    _matmul((1024, 1024), (1024, 1024), F16),
    _linear((4096, 768), (768, 768), F16),
    _linear((4096, 768), (3072, 768), F16),
    _linear((4096, 3072), (768, 3072), F16),
    _linear((512, 2048), (8192, 2048), F16),
    _linear((512, 8192), (2048, 8192), F16),
    _linear((1, 4096), (14336, 4096), F16),
    _linear((4, 4096), (14336, 4096), F16),
    _linear((16, 4096), (14336, 4096), F16),
    _conv((32, 3, 224, 224), (64, 3, 7, 7), stride=2),
    _conv((32, 256, 14, 14), (256, 256, 3, 3)),
    _conv((32, 256, 28, 28), (512, 256, 1, 1), F16),
    _attention((4, 12, 1000, 80), causal=True),
    _attention((1, 32, 4096, 128), F16, causal=True),
    _attention((8, 12, 1024, 64), F16),
    _attention((1, 32, 1, 128), F16, keys=32768),
    _case(
        "histogram formula, 2^26 into 256",
        functools.partial(examples.histogram, bins=256),
        lambda x: torch.bincount((x * 256).int().clamp(0, 255), minlength=256),
        ((2**26,),),
        4 * 2**26,
        "GB/s",
    ),
    _case(
        "Manhattan distance formula, 2048^2 x 512",
        kernels.manhattan,
        functools.partial(torch.cdist, p=1),
        ((2048, 512),) * 2,
        2 * 2048**2 * 512,
        "TFLOP/s",
    ),
]
