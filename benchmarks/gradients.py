"""The backward kernels that kgen derives from formulas, beside PyTorch's backward passes of the same functions.

A case takes the forward arguments and then the gradient of the result, and gives the gradients. Neither side keeps
anything from a forward pass, so each computes again what it needs of that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import Table, below, f16, f32
from kgen.arrays.autograd.calls import _derived

CASES = Table(0.8, 0.8)
aten = torch.ops.aten


@dataclass(frozen=True)
class Backward:
    """Calls the derived backward kernel of `kernel` alone, for the `wanted` arguments. `scalars` follow the arrays."""

    kernel: kg.Kernel
    wanted: tuple[int, ...] = (0,)
    scalars: tuple[int, ...] = ()
    _known: dict[Any, kg.Kernel] = field(default_factory=dict, compare=False)

    def __call__(self, *arrays: kg.Array) -> Any:
        arguments, key = [*arrays[:-1], *self.scalars], tuple(array.shape for array in arrays)
        if key not in self._known:
            self._known[key] = _derived(self.kernel, self.kernel._traced_for(arguments, {}), self.wanted, (0,))
        gradients = self._known[key](*arguments, arrays[-1])
        return gradients if len(self.wanted) > 1 else gradients[0]


def _exact_case(name: str, op: Backward, arguments: Callable[..., Any], **rest: Any) -> Callable[[Any], Any]:
    """Marks a peer whose own sums may be rounded to f16, so that the answer is what it gives in float64."""
    return lambda peer: CASES.peer_of(name, op, arguments, answer=peer, needs_matrices=True, **rest)(peer)


@kg.kernel
def rope(x, cos, sin):
    b, t, h, d = kg.axes(4)
    other = kg.where(d < 64, -1, 1) * x[b, t, h, (d + 64) % 128]
    return (x[b, t, h, d] * cos[t, d % 64] + other * sin[t, d % 64]).astype(x.dtype).order(b, t, h, d)


@CASES.peer_of(
    "gradient of a rotary embedding, f16",
    Backward(rope),
    lambda batch=4, length=4096: [x := f16(batch, length, 32, 128), f32(length, 64), f32(length, 64, scale=0.5), x],
    small={"batch": 2, "length": 3},
)
def rope_in_torch(x, cos, sin, grad):
    def forward(x):
        (low, high), c, s = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([low * c - high * s, high * c + low * s], -1).to(x.dtype)

    return torch.func.vjp(forward, x)[1](grad)[0]


@kg.kernel
def periodic_laplacian(u):
    i, j, k = kg.axes(3)
    steps = (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)
    return (sum([u.get(i + a, j + b, k + c, mode="wrap") for a, b, c in steps]) - 6 * u[i, j, k]).order(i, j, k)


@CASES.peer_of(
    "gradient of a periodic Laplacian",
    Backward(periodic_laplacian),
    lambda side=320: [f32(side, side, side)] * 2,
    small={"side": 5},
)
def periodic_laplacian_in_torch(u, grad):
    def forward(u):
        return sum(u.roll(step, dimension) for dimension in range(3) for step in (1, -1)) - 6 * u

    return torch.func.vjp(forward, u)[1](grad)[0]


@kg.kernel
def clamped_blur(x):
    n, c = kg.axes(2)
    i, j = kg.arange(x.shape[2]), kg.arange(x.shape[3])
    taps = [x.get(n, c, i + p, j + q, mode="clamp") for p in (-1, 0, 1) for q in (-1, 0, 1)]
    return (sum(taps) / 9).order(n, c, i, j)


@CASES.peer_of(
    "gradient of a 3x3 blur with a clamped border",
    Backward(clamped_blur),
    lambda batch=32, side=128: [f32(batch, 64, side, side)] * 2,
    small={"batch": 1, "side": 5},
)
def clamped_blur_in_torch(x, grad):
    def forward(x):
        return functional.avg_pool2d(functional.pad(x, (1, 1, 1, 1), "replicate"), 3, 1)

    return torch.func.vjp(forward, x)[1](grad)[0]


@kg.kernel
def bilinear_doubling(x):
    n, c = kg.axes(2)
    i, j = kg.arange(2 * x.shape[2]), kg.arange(2 * x.shape[3])
    y, z = (i + 0.5) * 0.5 - 0.5, (j + 0.5) * 0.5 - 0.5
    top, left = kg.floor(y).astype(kg.i32), kg.floor(z).astype(kg.i32)
    taps = [
        x.get(n, c, top + p, left + q, mode="clamp") * (1 - abs(y - top - p)) * (1 - abs(z - left - q))
        for p in (0, 1)
        for q in (0, 1)
    ]
    return sum(taps).order(n, c, i, j)


@CASES.peer_of(
    "gradient of a bilinear doubling",
    Backward(bilinear_doubling),
    lambda batch=16, side=100: [f32(batch, 64, side, side), f32(batch, 64, 2 * side, 2 * side)],
    small={"batch": 1, "side": 5},
)
def bilinear_doubling_in_torch(x, grad):
    return aten.upsample_bilinear2d_backward(grad, list(grad.shape[2:]), list(x.shape), False)


def _convolution_backward(grad, x, w, stride=1, padding=1, groups=1):
    """The gradients of an image and of filters, whose channels come first."""
    return aten.convolution_backward(
        grad, x, w, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, [True, True, False]
    )[:2]


def _channels_first(*tensors):
    return tuple(tensor.permute(0, 3, 1, 2) for tensor in tensors)


def _channels_last(*tensors):
    return tuple(tensor.permute(0, 2, 3, 1) for tensor in tensors)


@kg.kernel
def reflected_convolution(x, w):
    n, c, o, u, v = kg.axes(5)
    i, j = kg.arange(x.shape[1]), kg.arange(x.shape[2])
    pixel = x.get(n, i + u - 1, j + v - 1, c, mode="reflect")
    return kg.sum(pixel * w[o, u, v, c], over=(c, u, v)).astype(x.dtype).order(n, i, j, o)


@_exact_case(
    "gradients of a convolution with a reflected border, f16",
    Backward(reflected_convolution, (0, 1)),
    lambda batch=32, side=56, c=128: [
        f16(batch, side, side, c),
        f16(c, 3, 3, c, scale=0.03),
        f16(batch, side, side, c),
    ],
    small={"batch": 2, "side": 5, "c": 8},
)
def reflected_convolution_in_torch(x, w, grad):
    x, w, grad = _channels_first(x, w, grad)
    of_padded, of_w = _convolution_backward(grad, functional.pad(x, (1, 1, 1, 1), "reflect"), w, padding=0)
    return _channels_last(aten.reflection_pad2d_backward(of_padded, x, [1, 1, 1, 1]), of_w)


@kg.kernel
def grouped_convolution(x, w):
    n, o, c, u, v = kg.axes(5)
    i, j = kg.arange(x.shape[2]), kg.arange(x.shape[3])
    pixel = x.get(n, o // 16 * 16 + c, i + u - 1, j + v - 1, fill=0)
    return kg.sum(pixel * w[o, c, u, v], over=(c, u, v)).astype(x.dtype).order(n, o, i, j)


def _grouped_arguments(batch: int = 16, groups: int = 16, side: int = 56) -> list[Any]:
    image = f16(batch, 16 * groups, side, side)
    return [image, f16(16 * groups, 16, 3, 3, scale=0.1), image]


@_exact_case(
    "gradients of a convolution in groups of 16, f16",
    Backward(grouped_convolution, (0, 1)),
    _grouped_arguments,
    small={"batch": 2, "groups": 2, "side": 5},
)
def grouped_convolution_in_torch(x, w, grad):
    return _convolution_backward(grad, x, w, groups=x.shape[1] // 16)


@kg.kernel
def strided_convolution(x, w, stride):
    n, c, o, u, v = kg.axes(5)
    i, j = kg.arange((x.shape[1] - 1) // stride + 1), kg.arange((x.shape[2] - 1) // stride + 1)
    pixel = x.get(n, i * stride + u - 1, j * stride + v - 1, c, fill=0)
    return kg.sum(pixel * w[o, u, v, c], over=(c, u, v)).astype(x.dtype).order(n, i, j, o)


def _strided_arguments(batch: int = 32, side: int = 28, c: int = 128) -> list[Any]:
    return [f16(batch, 2 * side, 2 * side, c), f16(c, 3, 3, c, scale=0.03), f16(batch, side, side, c)]


@_exact_case(
    "gradients of a convolution whose stride is an argument, f16",
    Backward(strided_convolution, (0, 1), (2,)),
    _strided_arguments,
    small={"batch": 2, "side": 3, "c": 8},
)
def strided_convolution_in_torch(x, w, grad):
    return _channels_last(*_convolution_backward(*_channels_first(grad, x, w), stride=2))


@kg.kernel
def linear_relu(x, w, bias):
    m, n, k = kg.axes(3)
    return kg.maximum(kg.sum(x[m, k] * w[n, k], over=k) + bias[n], 0).astype(x.dtype).order(m, n)


def _linear_arguments(m: int = 4096, n: int = 2048, k: int = 2048) -> list[Any]:
    """Every sum is exact and none is 0, so that the two sides agree on where the ReLU is open."""
    rng = np.random.default_rng(0)
    x, w, bias = (below(5, *shape).draw(rng) - 2 for shape in ((m, k), (n, k), (n,)))
    return [*(each.astype(np.float16) for each in (x / 2, w / 64, (2 * bias + 1) / 256)), f16(m, n)]


@CASES.peer_of(
    "gradients of a linear layer with a ReLU, f16",
    Backward(linear_relu, (0, 1, 2)),
    _linear_arguments,
    0.45,
    small={"m": 20, "n": 24, "k": 32},
    needs_matrices=True,
)
def linear_relu_in_torch(x, w, bias, grad):
    return torch.func.vjp(lambda *given: functional.relu(functional.linear(*given)), x, w, bias)[1](grad)
