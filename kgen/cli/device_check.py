"""`kgen devices --check`: holds a device to the oracle, times it against its own peaks, and prints a report."""

import platform
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from kgen import ops
from kgen.cli import timing
from kgen.cli.device_cases import DeviceCase, kernels, traps
from kgen.cli.roofline import scaled
from kgen.errors import Error
from kgen.runtime.device import Device

_TIMED_SECONDS = 0.01
"""Timed kernels take about this long at the device's peak, which keeps a slow GPU clear of its watchdog."""
_NAME_WIDTH = 30
_COLUMNS, _FEWEST_ROWS, _MOST_ROWS = 4096, 256, 16384
"""The shapes of the arrays that the kernels which memory bounds are timed on."""
_SHORTEST_SIDE, _LONGEST_SIDE = 256, 4096
"""The range of the sides of the timed products."""
_KEYS_A_HEAD, _HEAD_DEPTH = 128, 64
"""The timed attention has a head of this depth for every so many keys. It then does as many FLOPs as the product."""


class _Timed(NamedTuple):
    """A call to time, on random arrays of some shapes. `amount` counts the bytes or the FLOPs that it must do."""

    name: str
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    amount: int
    dtype: Any = kg.f32


def check(device: Device, description: list[str]) -> int:
    """Prints the report on a device, under its `description`. Gives how many cases went wrong."""
    start = time.perf_counter()
    print(f"kgen {_version()}, Python {platform.python_version()}, {platform.platform()}", *description, sep="\n")
    count = failures = 0
    for title, cases in ("kernels, against the oracle", kernels()), ("numerical traps", traps()):
        print(f"\n{title}")
        for case in cases:
            fault = _fault_in(case, device)
            print(f"  {case.name:{_NAME_WIDTH}}{f'WRONG: {fault}' if fault else 'ok'}", flush=True)
            count += 1
            if fault is not None:
                failures += 1
    print("\nspeed, against this device's own peaks")
    try:
        for line in _speeds(device):
            print(f"  {line}", flush=True)
    except Error as error:
        print(f"  FAILED: {error.message}")
        count, failures = count + 1, failures + 1
    print(f"\n{count - failures} of {count} are right, in {time.perf_counter() - start:.0f} s.")
    return failures


def _version() -> str:
    try:
        return metadata.version("kgen-gpu")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def _fault_in(case: DeviceCase, device: Device) -> str | None:
    """Says how the device's answers differ from the oracle's, or gives None if they agree."""
    expected = _answers(case, kg.device("cpu"))
    try:
        found = _answers(case, device)
    except Error as error:
        return f"{type(error).__name__}: {error.message}"
    for got, wanted in zip(found, expected, strict=True):
        allowed = case.tolerance * float(np.abs(wanted).max()) if case.tolerance else 0.0
        wrong = ~np.isclose(got.astype(np.float64), wanted.astype(np.float64), rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            return f"{wrong.sum()} of {wrong.size} differ; at {list(at)} it is {got[at]}, and should be {wanted[at]}"
    return None


def _answers(case: DeviceCase, device: Device) -> list[Any]:
    with device:
        results = case.function(*map(kg.asarray, case.inputs))
        return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


def _speeds(device: Device) -> Iterator[str]:
    """Yields a line for each peak, and then for each kernel that it bounds."""
    bandwidth, arithmetic = timing.bandwidth(device), timing.arithmetic(device)
    for peak_name, peak, unit, calls in (
        ("memory", bandwidth, "B/s", _streams(bandwidth, device)),
        ("f32 arithmetic", arithmetic, "FLOP/s", _products(arithmetic)),
    ):
        yield f"{peak_name:{_NAME_WIDTH}}{scaled(peak, unit):>13}"
        for call in calls:
            rate = call.amount / _seconds_of(call, device)
            yield f"{f'  {call.name}':{_NAME_WIDTH}}{scaled(rate, unit):>13}  {rate / peak:4.0%}"


def _seconds_of(call: _Timed, device: Device) -> float:
    arrays = [ops.random.uniform(size=shape, seed=0, device=device).astype(call.dtype) for shape in call.shapes]
    kg.eval(arrays)
    return timing.seconds_of(lambda: kg.eval(call.function(*arrays)), device)


def _power_of_two(wanted: float, least: int, most: int) -> int:
    """Gives the greatest power of two up to `wanted`, within bounds."""
    return min(1 << (max(int(wanted), least).bit_length() - 1), most)


def _streams(bandwidth: float, device: Device) -> Iterator[_Timed]:
    """Yields kernels that read an array once and write one as large."""
    assert device.limits is not None
    columns, row_bytes = _COLUMNS, _COLUMNS * kg.f32.itemsize
    most_rows = min(device.limits.max_binding_bytes // row_bytes, _MOST_ROWS)
    rows = _power_of_two(bandwidth * _TIMED_SECONDS / (2 * row_bytes), _FEWEST_ROWS, most_rows)
    for name, function in (
        ("softmax", ops.softmax),
        ("layer norm", ops.layer_norm),
        ("transpose", lambda x: ops.ascontiguousarray(x.T)),
    ):
        yield _Timed(f"{name} {rows}x{columns}", function, [(rows, columns)], 2 * rows * row_bytes)


def _products(arithmetic: float) -> Iterator[_Timed]:
    """Yields kernels that arithmetic bounds. On matrix units, f16 can pass the peak of f32."""
    side = _power_of_two((arithmetic * _TIMED_SECONDS / 2) ** (1 / 3), _SHORTEST_SIDE, _LONGEST_SIDE)
    for dtype in kg.f32, kg.f16:
        yield _Timed(f"matmul {dtype} {side}^3", ops.matmul, [(side, side)] * 2, 2 * side**3, dtype)
    heads, depth = side // _KEYS_A_HEAD, _HEAD_DEPTH
    yield _Timed(f"attention of {side}", ops.attention, [(1, heads, side, depth)] * 3, 4 * heads * side**2 * depth)
