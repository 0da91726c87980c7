"""The work that is timed. Each case's PyTorch function, in float64, is also its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from benchmarks import kernels
from examples import kernels as examples


@dataclass(frozen=True)
class Case:
    name: str
    kernel: Callable[..., Any]
    peer: Callable[..., torch.Tensor]
    shapes: tuple[tuple[int, ...], ...]
    amount: float
    unit: str
    """`amount` counts bytes for GB/s, and operations for TFLOP/s."""
    targets: dict[str, float]
    """The wanted ratio to PyTorch's speed, for each route that the case runs on."""
    dtype: torch.dtype = torch.float32
    constants: dict[str, Any] = field(default_factory=dict)

    def inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [torch.randn(shape, device="cuda", dtype=self.dtype) for shape in self.shapes]

    def answer(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return self.peer(*(x.double() for x in inputs))

    def peer_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        return lambda: self.peer(*inputs)


class QuantisedProduct(Case):
    """PyTorch has no Q8 product, so it is timed on f16 weights."""

    def inputs(self) -> list[torch.Tensor]:
        x, w, scales = super().inputs()
        return [x, (w * 40).clamp(-127, 127).to(torch.int8), scales]

    def answer(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        x, quants, scales = (t.double() for t in inputs)
        return self.peer(x, quants * scales.repeat_interleave(32, 1))

    def peer_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        x, w = inputs[0].half(), inputs[1].half()
        return lambda: self.peer(x, w)


def _both(wgpu: float, vulkan: float) -> dict[str, float]:
    return {"wgpu": wgpu, "vulkan": vulkan}


def _matmul(m: int, k: int, n: int, targets: dict[str, float], dtype: torch.dtype = torch.float32) -> Case:
    name = f"matmul {_name(dtype)} {m}x{k}x{n}"
    return Case(name, examples.matmul, torch.matmul, ((m, k), (k, n)), 2 * m * k * n, "TFLOP/s", targets, dtype)


def _conv(targets: dict[str, float], dtype: torch.dtype) -> Case:
    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(x, w, padding=1)

    shapes, amount = ((32, 128, 56, 56), (128, 128, 3, 3)), 2 * 32 * 56 * 56 * 128 * 128 * 9
    return Case(f"conv2d {_name(dtype)}", examples.conv2d, peer, shapes, amount, "TFLOP/s", targets, dtype, {"pad": 1})


def _attention(width: int, targets: dict[str, float], dtype: torch.dtype) -> Case:
    name, peer = f"attention {_name(dtype)} width {width}", functional.scaled_dot_product_attention
    shapes = ((1, 32, 4096, width),) * 3
    return Case(name, examples.attention, peer, shapes, 4 * 32 * 4096**2 * width, "TFLOP/s", targets, dtype)


def _name(dtype: torch.dtype) -> str:
    return "f16" if dtype == torch.float16 else "f32"


_LONG, _ROWS = ((2**27,),), ((16384, 4096),)

CASES = [
    Case("add", kernels.add, torch.add, _LONG * 2, 12 * 2**27, "GB/s", _both(0.95, 0.95)),
    Case("sum", kernels.total, torch.sum, _LONG, 4 * 2**27, "GB/s", _both(0.9, 0.95)),
    Case("column sum", kernels.column_sum, lambda x: x.sum(0), _ROWS, 4 * 2**26, "GB/s", _both(1, 1)),
    Case("softmax", examples.softmax, lambda x: x.softmax(-1), _ROWS, 8 * 2**26, "GB/s", _both(1.4, 1.4)),
    Case(
        "layer norm",
        kernels.layer_norm,
        lambda x: functional.layer_norm(x, x.shape[1:]),
        _ROWS,
        8 * 2**26,
        "GB/s",
        _both(1.2, 1.2),
    ),
    Case("transpose", kernels.transpose, lambda x: x.T.contiguous(), _ROWS, 8 * 2**26, "GB/s", _both(2.5, 2.5)),
    Case("cumsum", kernels.cumsum, lambda x: x.cumsum(0), _LONG, 8 * 2**27, "GB/s", _both(0.9, 0.9)),
    _matmul(4096, 4096, 4096, _both(0.8, 0.85)),
    _matmul(1024, 1024, 1024, _both(0.7, 0.7)),
    _matmul(1000, 1001, 1003, _both(0.6, 0.6)),
    _matmul(64, 16384, 64, _both(0.6, 0.7)),
    _matmul(4096, 4096, 4096, {"vulkan": 0.38}, torch.float16),
    _conv(_both(0.7, 0.75), torch.float32),
    _conv({"vulkan": 0.45}, torch.float16),
    _attention(64, _both(0.7, 0.7), torch.float32),
    _attention(128, {"vulkan": 0.25}, torch.float16),
    QuantisedProduct(
        "Q8 matrix-vector",
        examples.q8_linear,
        functional.linear,
        ((1, 4096), (49152, 4096), (49152, 128)),
        49152 * 4096 * 9 / 8,
        "GB/s",
        _both(1.5, 1.5),
    ),
]
