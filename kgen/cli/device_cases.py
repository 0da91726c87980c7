"""What `kgen devices --check` runs: a spread of kernels, and the traps that drivers are known to fall into."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from kgen import ops

_F32, _F16 = 3e-5, 4e-3
"""The largest error to allow in results of each type, as a share of the answer's largest magnitude."""


class DeviceCase(NamedTuple):
    """A function of arrays, and the NumPy arrays to call it on. With no tolerance, the result must be exact."""

    name: str
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    tolerance: float = 0.0


@kg.kernel
def _histogram(ids: Any, weights: Any) -> Any:
    (i,) = kg.axes(1)
    totals = kg.zeros((64,), weights.dtype)
    totals[ids[i]] += weights[i]
    return totals


@kg.kernel
def _distances(a: Any, b: Any) -> Any:
    m, n, k = kg.axes(3)
    return kg.sum(kg.abs(a[m, k] - b[n, k]), over=k).order(m, n)


@kg.kernel
def _collatz_steps(starts: Any) -> Any:
    """Each element loops for a different number of rounds."""
    (i,) = kg.axes(1)
    number = starts[i]
    steps = 0 * number
    while number > 1:
        number = kg.where(number % 2 == 0, number // 2, 3 * number + 1)
        steps = steps + 1
    return steps.order(i)


@kg.kernel
def _rounds_from_a_maximum(x: Any, counts: Any) -> Any:
    """The barriers of its sums stand in a loop whose bound the workgroup has just reduced."""
    row, column = kg.axes(2)
    total = x[row, 0]
    for turn in range(kg.max(counts[row, column], over=column)):
        total = total + kg.sum(x[row, column] * turn, over=column)
    return total.order(row)


@kg.kernel
def _masked(x: Any, keep: Any) -> Any:
    (i,) = kg.axes(1)
    return (x[i] * keep[i] + -1e10 * (1 - keep[i])).order(i)


@kg.kernel
def _classified(x: Any) -> Any:
    (i,) = kg.axes(1)
    square = x[i] * x[i]
    return kg.isinf(square).order(i), kg.isnan(square).order(i), kg.maximum(x[i], 1.0).order(i)


@kg.kernel
def _divided(a: Any, b: Any) -> Any:
    (i,) = kg.axes(1)
    return (a[i] // b[i]).order(i), (a[i] % b[i]).order(i), (a[i] >> b[i]).order(i)


@kg.kernel
def _converted(x: Any) -> Any:
    (i,) = kg.axes(1)
    return x[i].astype(kg.f16).order(i), x[i].astype(kg.i32).order(i), x[i].astype(kg.u8).order(i)


@kg.kernel
def _widened(x: Any) -> Any:
    (i,) = kg.axes(1)
    return x[i].astype(kg.f32).order(i)


@kg.kernel
def _functions(x: Any) -> Any:
    (i,) = kg.axes(1)
    return (
        kg.sin(x[i] * 1e4).order(i),
        kg.tanh(x[i] * 50).order(i),
        kg.log1p(x[i] * x[i]).order(i),
        kg.erf(x[i]).order(i),
    )


@kg.kernel
def _every_other(x: Any) -> Any:
    """Neighbouring threads store bytes of one word."""
    (i,) = kg.axes(1)
    out = kg.zeros((2 * x.shape[0],), x.dtype)
    out[2 * i + 1] = x[i]
    return out


def kernels() -> Iterator[DeviceCase]:
    """Yields calls that are large enough to get the schedules of real work, most of them with ragged edges."""
    random = np.random.default_rng(0)

    def normal(*shape: int, dtype: Any = np.float32) -> Any:
        return random.standard_normal(shape).astype(dtype)

    def integers(limit: int, *shape: int, dtype: Any = np.int32) -> Any:
        return random.integers(limit, size=shape).astype(dtype)

    def conv(x: Any, w: Any) -> Any:
        return ops.conv2d(x, w, padding=1)

    def attention(q: Any, k: Any, v: Any) -> Any:
        return ops.attention(q, k, v, causal=True)

    yield DeviceCase("pointwise, f16", lambda x, y: x * y + x, (normal(333, 1001, dtype=np.float16),) * 2, _F16)
    yield DeviceCase("long sum", ops.sum, (np.abs(normal(3_000_001)),), _F32)
    yield DeviceCase("column sum", lambda x: ops.sum(x, 0), (normal(4099, 515),), _F32)
    yield DeviceCase("argmax of rows", lambda x: ops.argmax(x, -1), (normal(300, 5003),))
    yield DeviceCase("softmax", ops.softmax, (normal(257, 4099),), _F32)
    yield DeviceCase("layer norm, f16", ops.layer_norm, (normal(1025, 768, dtype=np.float16),), _F16)
    yield DeviceCase("transpose", lambda x: ops.ascontiguousarray(x.T), (normal(1023, 1031),))
    yield DeviceCase("long scan", lambda x: ops.cumsum(x, 0), (integers(100, 1_000_003),))
    yield DeviceCase("sort", lambda x: ops.sort(x, return_indices=True), (normal(100_003),))
    yield DeviceCase("matmul", ops.matmul, (normal(1000, 515), normal(515, 1027)), _F32)
    yield DeviceCase(
        "matmul, f16", ops.matmul, (normal(1024, 512, dtype=np.float16), normal(512, 1024, dtype=np.float16)), _F16
    )
    yield DeviceCase("matmul, deep", ops.matmul, (normal(48, 16384), normal(16384, 40)), _F32)
    weights = (integers(255, 2048, 1024) - 127).astype(np.int8)
    yield DeviceCase("Q8 matvec", ops.matmul_q8, (normal(1, 1024), weights, normal(2048, 32)), _F32)
    yield DeviceCase("convolution", conv, (normal(4, 32, 30, 30), normal(64, 32, 3, 3)), _F32)
    yield DeviceCase("attention", attention, tuple(normal(1, 4, 500, 64) for _ in range(3)), _F32)
    yield DeviceCase(
        "attention, f16", attention, tuple(normal(1, 4, 512, 64, dtype=np.float16) for _ in range(3)), _F16
    )
    yield DeviceCase("all pairs", _distances, (normal(515, 67), normal(259, 67)), _F32)
    yield DeviceCase("integer atomics", _histogram, (integers(64, 200_000), integers(9, 200_000)))
    yield DeviceCase("float atomics", _histogram, (integers(64, 20_000), integers(9, 20_000, dtype=np.float32)))
    yield DeviceCase("divergent loops", _collatz_steps, (np.arange(1, 5001, dtype=np.int32),))


def traps() -> Iterator[DeviceCase]:
    """Yields calls whose answers some driver is known to get wrong, unless kgen guards them."""
    edges = np.array([0, 1, -2.5, 3e19, -3e38, np.inf, -np.inf, np.nan], np.float32)
    whole = np.array([0, 1, -1, 7, -7, 31, 32, 2**31 - 1, -(2**31)], np.int32)
    ties = np.array([2049, 2051, 65519.9, 65520, 2.0**-24, 3 * 2.0**-25, 255.5, -1, 3e9, -3e9, np.nan], np.float32)
    small_halves = np.arange(2048, dtype=np.uint16).view(np.float16)
    counts = np.arange(8 * 512, dtype=np.int32).reshape(8, 512) % 7
    values, mask = np.array([[1, 2, 3, 4], [1, 0, 1, 0]], np.float32)

    yield DeviceCase("a mask by arithmetic", _masked, (values, mask))
    yield DeviceCase("infinity and NaN", _classified, (edges,))
    yield DeviceCase("softmax of -infinity", ops.softmax, (np.array([[0, -np.inf, 0, -np.inf]] * 3, np.float32),), _F32)
    yield DeviceCase(
        "integer division and shifts", _divided, (np.repeat(whole, whole.size), np.tile(whole, whole.size))
    )
    yield DeviceCase("rounding and saturation", _converted, (ties,))
    yield DeviceCase("denormal f16", _widened, (np.concatenate([small_halves, -small_halves]),))
    yield DeviceCase("sin, tanh, log1p and erf", _functions, (np.linspace(-3, 3, 1001, dtype=np.float32),), _F32)
    yield DeviceCase("stores of single bytes", _every_other, (np.arange(1001).astype(np.uint8),))
    yield DeviceCase("barriers in a loop", _rounds_from_a_maximum, (np.ones(counts.shape, np.float32), counts))
