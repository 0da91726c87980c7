"""Small shaders that find out how a driver behaves, where no specification promises what the compiler would assume.

A probe reads one buffer of words and writes another. Each has a `judge_` function, which runs it and raises a
ProbeError if the answer is wrong.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.ir.emit import Emitter
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, Vector, f32, round_up, u32
from kgen.runtime.backends.backend import BUFFER_GRAIN, Backend

_HALF_THREADS = 32
"""Threads in the probes of f16, which take a value or two each."""


class ProbeError(Exception):
    """The device does not behave as the compiler would assume."""


class ProbeBuilder:
    """Writes a probe. Its input and its output are rows of `threads` words, and thread `t` has word `t` of each row."""

    def __init__(self, threads: int) -> None:
        self.code, self.threads = Emitter(), threads
        self.source, self.result = Buffer("source", u32), Buffer("result", u32, access="write")
        self.thread = self.code.builtin("thread")
        self._rows_read = self._rows_written = 0

    def _index(self, row: int) -> Node:
        return self.code.op("add", self.thread, row * self.threads)

    def take(self, dtype: DType) -> Node:
        """Loads from the next row of the input."""
        self._rows_read += 1
        return self.code.bitcast(self.code.load(self.source, self._index(self._rows_read - 1)), dtype)

    def put(self, value: Node) -> None:
        """Stores to the next row of the output."""
        self.code.store(self.result, self._index(self._rows_written), self.code.bitcast(value, u32))
        self._rows_written += 1

    def shader(self, name: str, *shared: Buffer, width: int | None = None) -> Shader:
        buffers = [self.source, self.result]
        return Shader(name, self.threads, buffers, list(shared), [], self.code.root, subgroup_width=width)


def run_probe(backend: Backend, pipeline: Any, rows: NDArray[Any], result_rows: int) -> NDArray[np.uint32]:
    """Runs one workgroup on `rows`, and gives the rows that it wrote."""
    result = np.full((result_rows, rows.shape[1]), 0xFFFFFFFF, np.uint32)
    data = [np.ascontiguousarray(array).view(np.uint8).reshape(-1) for array in (rows, result)]
    buffers = [backend.allocate(round_up(part.size, BUFFER_GRAIN)) for part in data]
    for buffer, part in zip(buffers, data, strict=True):
        backend.write(buffer, part)
    backend.launch(pipeline, buffers, None, b"", 1, 1)
    backend.read(buffers[1], 0, data[1])
    for buffer in buffers:
        backend.free(buffer)
    return result


def shuffle_masks(width: int) -> list[int]:
    """Gives the masks that shaders may shuffle by, in subgroups of `width`."""
    return [1 << bit for bit in range(width.bit_length() - 1)]


def lane_shader(threads: int, masks: list[int]) -> Shader:
    """Makes the probe that writes each thread's lane, its subgroup's width, and its input shuffled by each mask."""
    probe = ProbeBuilder(threads)
    value = probe.take(u32)
    probe.put(probe.code.builtin("lane"))
    probe.put(probe.code.builtin("subgroup_width"))
    for mask in masks:
        probe.put(probe.code.add("shuffle", u32, value, mask=mask))
    return probe.shader("probe_lanes")


def judge_lanes(backend: Backend, masks: list[int], shader: Shader) -> int:
    """Checks that `thread % width` is the lane, and that shuffles reach the right one. Gives the width that it saw."""
    thread = np.arange(shader.threads, dtype=np.uint32)
    lanes, widths, *shuffled = run_probe(backend, backend.build(shader), thread[None], 2 + len(masks))
    width = int(widths[0])
    if width <= max(masks, default=0) or (widths != width).any():
        raise ProbeError(f"subgroups are {widths.min()} wide, and the driver says {2 ** len(masks)}")
    if (lanes != thread % width).any():
        raise ProbeError("consecutive threads are not the lanes of a subgroup")
    if any((row != thread ^ mask).any() for row, mask in zip(shuffled, masks, strict=True)):
        raise ProbeError("a shuffle gave another lane's value")
    return width


def packing_shader() -> Shader:
    """Makes the probe that packs two f32 as halves."""
    probe = ProbeBuilder(_HALF_THREADS)
    probe.put(probe.code.pure("pack_half", u32, probe.take(f32), probe.take(f32)))
    return probe.shader("probe_packing")


def judge_packing(backend: Backend, shader: Shader) -> None:
    """Checks that f32 rounds to the nearest f16, ties to even."""
    ties = [2049, 2051, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14 - 2**-25]
    edges = [1.0007, 2049.001, 65519.996, 65520, 1e9, 2**-24, 1.0001 * 2**-25, np.inf, np.nan]
    values = np.array([*ties, *edges], np.float32)
    values = np.concatenate([values, -values])
    inputs = np.stack([values, values[::-1]])
    (packed,) = run_probe(backend, backend.build(shader), inputs, 1)
    with np.errstate(over="ignore", under="ignore"):
        halves = inputs.astype(np.float16)
    if not np.array_equal(packed.view(np.float16).reshape(-1, 2).T, halves, equal_nan=True):
        raise ProbeError("f32 is not rounded to the nearest f16, ties to even")


def unpacking_shader() -> Shader:
    """Makes the probe that unpacks a word of two halves."""
    probe = ProbeBuilder(_HALF_THREADS)
    pair = probe.code.pure("unpack_half", Vector(f32, 2), probe.take(u32))
    for position in range(2):
        probe.put(probe.code.extract(pair, position))
    return probe.shader("probe_unpacking")


def judge_unpacking(backend: Backend, shader: Shader) -> None:
    """Checks that denormal f16 keep their values when they are unpacked."""
    smallest, count = 2.0**-24, 2**10 - 1
    halves = (np.linspace(-count, count, 2 * _HALF_THREADS).round() * smallest).astype(np.float16)
    unpacked = run_probe(backend, backend.build(shader), halves.view(np.uint32)[None], 2)
    if not np.array_equal(unpacked.view(np.float32).T.ravel(), halves):
        raise ProbeError("denormal f16 are unpacked as 0")
