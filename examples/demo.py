"""Runs a few kernels on the best device here, checks each against the CPU interpreter, and times it."""

import statistics
import sys
import time
from typing import NamedTuple

import numpy as np
from kernels import attention, conv2d, matmul, saxpy, softmax

import kgen as kg

TOLERANCES = {np.dtype("f4"): 3e-5, np.dtype("f2"): 3e-3}
"""The largest error, as a share of the answer's largest magnitude."""


class Case(NamedTuple):
    """One call to check and time. `work` is its bytes or its operations, as `unit` says."""

    label: str
    kernel: kg.Kernel
    args: tuple
    constants: dict
    work: int
    unit: str


def cases(large):
    """The calls of the demo, at sizes for a GPU if `large`, and otherwise for a software driver."""
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)

    n = 2**24 if large else 2**18
    yield Case(f"saxpy {n}", saxpy, (2.5, normal(n), normal(n)), {}, 12 * n, "B/s")

    rows, n = (4096, 4096) if large else (256, 1024)
    yield Case(f"softmax {rows}x{n}", softmax, (normal(rows, n),), {}, 8 * rows * n, "B/s")

    n = 4096 if large else 128
    for name, dtype in (("f32", np.float32), ("f16", np.float16))[: 2 if large else 1]:
        args = normal(n, n, dtype=dtype), normal(n, n, dtype=dtype)
        yield Case(f"matmul {name} {n}x{n}x{n}", matmul, args, {}, 2 * n**3, "FLOP/s")

    batch, channels, side = (16, 128, 56) if large else (1, 16, 16)
    args = normal(batch, channels, side, side), normal(channels, channels, 3, 3)
    flops = 2 * 9 * batch * channels**2 * side**2
    yield Case(f"conv2d 3x3 {batch}x{channels}x{side}x{side}", conv2d, args, {"pad": 1}, flops, "FLOP/s")

    heads, n, width = (16, 2048, 64) if large else (2, 64, 16)
    args = tuple(normal(1, heads, n, width) for _ in "qkv")
    yield Case(f"attention {heads}x{n}x{width}", attention, args, {}, 4 * heads * n * n * width, "FLOP/s")


def seconds_per_call(call, device, budget):
    """The median of five batches of calls. Launches are queued, so each batch waits only at its end."""

    def batch(count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        device.synchronize()
        return (time.perf_counter() - start) / count

    count, warm_until = 1, time.perf_counter() + budget / 2
    while time.perf_counter() < warm_until:
        count = min(max(int(budget / 10 / batch(count)), 1), 1000)
    return statistics.median(batch(count) for _ in range(5))


def measure(case, device, budget):
    """The error, whether it is within rounding, and the seconds of the first call and of later ones."""
    with kg.device("cpu"):
        answer = case.kernel(*case.args, **case.constants).astype(np.float32)
    with device:
        resident = [kg.asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
        start = time.perf_counter()
        result = case.kernel(*resident, **case.constants).numpy()
        first = time.perf_counter() - start
        later = seconds_per_call(lambda: case.kernel(*resident, **case.constants), device, budget)
    error = np.abs(result - answer).max() / np.abs(answer).max()
    return error, error <= TOLERANCES[result.dtype], first, later


def scaled(rate, unit):
    factor, prefix = next((pair for pair in ((1e12, "T"), (1e9, "G")) if rate >= pair[0]), (1e6, "M"))
    return f"{rate / factor:.1f} {prefix}{unit}"


def main():
    device, reason = kg.best_device()
    print(f"Device: {device.name}\nWhy:    {reason}")
    is_hardware = "is the best GPU" in reason
    if not is_hardware:
        print("Sizes are small here, and the speeds say nothing about a GPU.")
    row = "{:<28}{:>9}{:>12}{:>12}{:>16}".format
    print("\n" + row("kernel", "error", "first call", "later calls", "speed"))
    wrong = []
    for case in cases(large=is_hardware):
        error, is_right, first, later = measure(case, device, budget=0.6 if is_hardware else 0.05)
        times = f"{first * 1e3:.0f} ms", f"{later * 1e3:.3f} ms"
        print(row(case.label, f"{error:.1e}", *times, scaled(case.work / later, case.unit)), flush=True)
        if not is_right:
            wrong.append(case.label)
    print("\nThe error is the largest difference from the CPU interpreter, over the largest value of its answer.")
    print("The first call compiles the kernel and reads its result back; later calls stay on the device.")
    if wrong:
        print(f"WRONG RESULTS: {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
