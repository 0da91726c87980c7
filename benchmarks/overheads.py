"""What kgen costs apart from the GPU's work. Each function yields rows of (name, figure, unit, target)."""

import functools
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

import kgen as kg
from benchmarks import kernels
from examples import kernels as examples

Row = tuple[str, float, str, str]

_COLD_COMPILE = """
import time, numpy, kgen as kg
from examples import kernels
kg.compile(kernels.cube_root, "f32[N], i32")
start = time.perf_counter()
kg.compile(kernels.{name}, {signature!r}).dispatches[0].code
print(time.perf_counter() - start)
"""
_IMPORT = "import time, numpy; start = time.perf_counter(); import kgen; print(time.perf_counter() - start)"


def _median(call: Callable[[], object], times: int = 5) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    call()
    return statistics.median(once() for _ in range(times))


def _in_new_process(program: str) -> float:
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


def _wait_seconds(device: kg.Device) -> float:
    """How much longer a product of over 2 ms takes when it is waited for, than as one of a queued batch."""
    a, batch = kg.ops.ones((4096, 4096), device=device), 10

    def products(count: int) -> None:
        for _ in range(count):
            examples.matmul(a, a)
        device.synchronize()

    one, many = _median(lambda: products(1), 31), _median(lambda: products(batch), 9)
    # The batch has one wait too.
    return one - (many - one) / (batch - 1)


def on_device(route: str) -> Iterator[Row]:
    device, add = kg.device(route), kg.kernel(kernels.add)
    x = kg.asarray(np.ones(256, np.float32), device=device)

    def thousand_calls() -> None:
        for _ in range(1000):
            add(x, x)
        device.synchronize()

    yield (
        f"warm call, {route}",
        _median(thousand_calls) * 1e3,
        "us",
        "at most 20" if route == "vulkan" else "at most 40",
    )

    for small, what in (kg.asarray(np.ones(1, np.float32), device=device), "4 bytes"), (x, "1 KiB"):
        read = _median(lambda small=small: add(small, small).numpy(), 2000)
        np.testing.assert_array_equal(add(small, small).numpy(), 2)
        yield f"a launch and a read of {what}, {route}", read * 1e6, "us", f"at most {35 if route == 'vulkan' else 80}"
    yield f"what waiting adds to a long call, {route}", _wait_seconds(device) * 1e6, "us", "at most 100"

    total = x.copy()

    @kg.capture
    def chain() -> None:
        """Each launch waits for the one before, as in decoding. Updates in place of state are never fused."""
        for _ in range(1000):
            total[...] += x

    def ten_replays() -> None:
        for _ in range(10):
            chain()
        device.synchronize()

    replay = _median(ten_replays) * 1e2
    total[...] = x
    chain()
    np.testing.assert_array_equal(total.numpy(), np.full(256, 1001))
    yield f"replay of a captured launch, {route}", replay, "us", "at most 2.5" if route == "vulkan" else "none"
    data, target = np.random.default_rng(0).random(2**27, np.float32), "at least " + ("5" if route == "vulkan" else "3")

    def upload() -> kg.Array:
        array = kg.asarray(data, device=device)
        device.synchronize()
        return array

    yield f"512 MiB from NumPy, {route}", data.nbytes / _median(upload, 3) / 1e9, "GB/s", target
    array = upload()
    np.testing.assert_array_equal(array.numpy(), data)
    yield f"512 MiB to NumPy, {route}", data.nbytes / _median(array.numpy, 3) / 1e9, "GB/s", target


def on_host() -> Iterator[Row]:
    yield "import kgen", _in_new_process(_IMPORT) * 1e3, "ms", "at most 150"
    for name, signature, target in (
        ("saxpy", "f32, f32[N], f32[N]", 30),
        ("matmul", "f32[4096, 4096], f32[4096, 4096]", 300),
        ("attention", ", ".join(["f32[1, 32, 4096, 64]"] * 3), 600),
    ):
        cold = _in_new_process(_COLD_COMPILE.format(name=name, signature=signature))
        yield f"source to WGSL, {name}", cold * 1e3, "ms", f"at most {target}"
    rng = np.random.default_rng(0)
    a, x = rng.standard_normal((1024, 1024), np.float32), rng.standard_normal((4096, 4096), np.float32)
    with kg.device("cpu"):
        yield from _oracle("matmul 1024^3", functools.partial(examples.matmul, a, a), lambda: a @ a)
        yield from _oracle("softmax 4096x4096", functools.partial(examples.softmax, x), lambda: _softmax(x))


def _softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _oracle(name: str, ours: Callable[[], object], plain: Callable[[], object]) -> Iterator[Row]:
    def peak(call: Callable[[], object]) -> int:
        tracemalloc.start()
        call()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    yield f"oracle time, {name}", _median(ours) / _median(plain), "x NumPy", "at most 3"
    yield f"oracle memory, {name}", peak(ours) / peak(plain), "x NumPy", "at most 3"
