"""Times calls by the device's clock, and measures the peaks that they are held against."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import kgen as kg
from kgen import ops
from kgen.ir.types import DType
from kgen.runtime.device import Device

_WARM_SECONDS, _TIMED_SECONDS = 0.3, 0.2
"""How long a call is repeated before it is timed, and for how long it is then timed."""
_SOFTWARE_SHARE = 0.1
"""The share of those times that a software device gets. It has no clocks to bring up."""
_FEWEST_CALLS, _MOST_CALLS = 3, 200
_LARGEST_BATCH = 16
"""The most warming calls between two looks at the clock."""
_CHAINS, _UNROLLED = 16, 32
"""The multiply-adds in each round of `_multiply_add`: enough that the loop's own counting is lost among them."""
_UNCACHED_BYTES = {"cpu": 16 << 20, "discrete": 512 << 20}
"""The size of an array that the caches of a kind of device do not hold."""
_OTHER_UNCACHED_BYTES = 128 << 20
_PAGE_BYTES = 4096


def seconds_of(call: Callable[[], object], device: Device) -> float:
    """Gives the median time that a call spends in its launches. A GPU is first kept busy, so that its clocks are up."""
    share = _SOFTWARE_SHARE if _is_software(device) else 1.0
    call()
    device.synchronize()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < share * _WARM_SECONDS:
        batch = min(max(calls, 1), _LARGEST_BATCH)
        for _ in range(batch):
            call()
        device.synchronize()
        calls += batch
    count = int(share * _TIMED_SECONDS * calls / (time.perf_counter() - start))
    count = min(max(count, _FEWEST_CALLS), _MOST_CALLS)
    with kg.profile() as profile:
        for _ in range(count):
            call()
    device.synchronize()
    times = [event.seconds for event in profile.events]
    launches = len(times) // count
    return statistics.median(sum(times[n * launches : (n + 1) * launches]) for n in range(count))


def _is_software(device: Device) -> bool:
    return device._adapter.kind == "cpu"


@kg.kernel
def _add(x: Any, y: Any) -> Any:
    (i,) = kg.axes(1)
    return (x[i] + y[i]).order(i)


@kg.kernel
def _multiply_add(x: Any, a: Any, b: Any, rounds: Any) -> Any:
    """Runs many independent chains of multiply-adds, so that no unit waits for a result."""
    (i,) = kg.axes(1)
    chain = kg.arange(_CHAINS)
    value = x[i] + chain
    for _ in range(rounds):
        for _step in (None,) * _UNROLLED:  # A loop over a tuple is unrolled.
            value = value * a + b
    return value.order(i, chain)


@functools.cache
def bandwidth(device: Device) -> float:
    """Measures the bytes a second in an addition of arrays that no cache holds."""
    array_bytes = _UNCACHED_BYTES.get(device._adapter.kind, _OTHER_UNCACHED_BYTES)
    if device.limits:
        array_bytes = min(array_bytes, device.limits.max_binding_bytes // _PAGE_BYTES * _PAGE_BYTES)
    size = array_bytes // kg.f32.itemsize
    x, y = (ops.random.uniform(size=size, seed=seed, device=device) for seed in (0, 1))
    # Two arrays are read, and one is written.
    return 3 * array_bytes / seconds_of(lambda: _add(x, y), device)


@functools.cache
def arithmetic(device: Device) -> float:
    """Measures the FLOPs a second in f32 multiply-adds that touch no memory."""
    size, rounds = (1 << 10, 8) if _is_software(device) else (1 << 19, 128)
    x = ops.random.uniform(size=size, seed=0, device=device)
    flops = 2 * size * _CHAINS * _UNROLLED * rounds
    return flops / seconds_of(lambda: _multiply_add(x, 0.5, 0.25, rounds), device)


@functools.cache
def matrices(device: Device, dtype: DType) -> float:
    """Measures the FLOPs a second of a large `matmul` of `dtype`, which runs on the matrix units if there are any."""
    size = 128 if _is_software(device) else 4096
    a = ops.random.uniform(-2.0, 2.0, (size, size), seed=0, device=device).astype(dtype)
    kg.eval(a)
    return 2 * size**3 / seconds_of(lambda: _product(a, a), device)


@kg.kernel
def _product(a: Any, b: Any) -> Any:
    m, n, k = kg.axes(3)
    return kg.sum(a[m, k] * b[n, k], over=k).order(m, n)
