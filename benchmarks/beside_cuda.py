"""Times the examples with branches and atomics beside the same algorithms written directly in CUDA, through CuPy.

python -m benchmarks.beside_cuda [DEVICE ...]
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen as kg
from benchmarks.timing import seconds
from examples import hash_join, particles, ray_tracer

_THREADS = 128


class Pair(NamedTuple):
    """One algorithm on one input, twice. Each call gives arrays, and `agree` compares the two answers."""

    name: str
    in_kgen: Callable[[], Any]
    in_cuda: Callable[[], Any]
    agree: Callable[[list[Any], list[Any]], bool]


class Cuda:
    """The kernels of `beside_cuda.cu`."""

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        source = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")
        self._module = cupy.RawModule(code=source, options=("--use_fast_math",))

    def launch(self, name: str, count: int, *args: Any) -> None:
        """Runs a kernel on `count` threads."""
        scalars = {int: np.int32, float: np.float32}
        typed = tuple(scalars[type(arg)](arg) if type(arg) in scalars else arg for arg in (count, *args))
        self._module.get_function(name)((-(-count // _THREADS),), (_THREADS,), typed)


def _rays(cuda: Cuda, levels: int = 16, size: int = 2048) -> Pair:
    cp, scene = cuda.cupy, ray_tracer.scene(levels)
    ours, theirs = list(map(kg.asarray, scene)), list(map(cp.asarray, scene))

    def in_cuda() -> Any:
        hit, light = cp.empty((size, size), "i4"), cp.empty((size, size), "f4")
        cuda.launch("trace", size * size, *theirs, 2**levels, size, hit, light)
        return hit, light

    name = f"ray tracer, {2**levels:,} spheres, {size} x {size}"
    return Pair(name, lambda: ray_tracer.trace(*ours, size), in_cuda, lambda a, b: (a[0] == b[0]).mean() > 0.999)


def _discs(cuda: Cuda, cells: int = 3000, dt: float = 1e-6) -> Pair:
    cp, start = cuda.cupy, particles.block(cells)
    ours, theirs, count = list(map(kg.asarray, start)), list(map(cp.asarray, start)), len(start[0])

    def in_kgen() -> Any:
        particles.step(*ours, cells, dt)
        return ours[1:]

    def in_cuda() -> Any:
        heads, links, moved = cp.zeros(cells * cells, "i4"), cp.empty(count, "i4"), cp.empty_like(theirs[0])
        cuda.launch("link", count, theirs[0], cells, heads, links)
        cuda.launch("step", count, *theirs, cells, dt, heads, links, moved)
        theirs[0] = moved
        return theirs[1:]

    return Pair(f"particles, {count:,} discs", in_kgen, in_cuda, lambda a, b: np.allclose(a, b, atol=1e-7, rtol=1e-2))


def _join(cuda: Cuda, rows: int = 2**22, lookups: int = 2**25) -> Pair:
    cp, tables, bits = cuda.cupy, hash_join.tables(rows, lookups), rows.bit_length()
    ours, theirs = list(map(kg.asarray, tables)), list(map(cp.asarray, tables))

    def in_kgen() -> Any:
        return hash_join.probe(hash_join.build(ours[0], bits=bits), *ours, bits=bits)

    def in_cuda() -> Any:
        table, pairs, count = cp.zeros(2**bits, "i4"), cp.empty((lookups, 2), "i4"), cp.zeros((), "i4")
        cuda.launch("build", rows, theirs[0], bits, table)
        cuda.launch("probe", lookups, table, *theirs, bits, pairs, count)
        return pairs, count

    def agree(a: list[Any], b: list[Any]) -> bool:
        first, second = (np.sort(pairs[:count].view("i8"), axis=0) for pairs, count in (a, b))
        return np.array_equal(first, second)

    return Pair(f"hash join, {rows:,} by {lookups:,} rows", in_kgen, in_cuda, agree)


def measure(cuda: Cuda, device: kg.Device) -> Iterator[str]:
    """A row of the table for each example."""
    for make in _rays, _discs, _join:
        with device:
            pair = make(cuda)
            if not pair.agree([x.numpy() for x in pair.in_kgen()], [x.get() for x in pair.in_cuda()]):
                raise SystemExit(f"{pair.name}: the two answers differ")
            ours = seconds(pair.in_kgen, device.synchronize, warm_up=0.2)
            theirs = seconds(pair.in_cuda, cuda.cupy.cuda.Device().synchronize, warm_up=0.2)
        yield f"| {pair.name} | {device.name} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} | {theirs / ours:.2f} |"


if __name__ == "__main__":
    print("| example | device | kgen, ms | CUDA, ms | share of CUDA's speed |\n| --- | --- | --- | --- | --- |")
    kernels = Cuda()
    for name in sys.argv[1:] or ["vulkan", "wgpu"]:
        for row in measure(kernels, kg.device(name)):
            print(row, flush=True)
