"""Runs the probes, judges their output, and remembers the verdicts on disk.

Vulkan promises none of what they look for, so a feature or a matrix unit is offered only once it was seen to work.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.codegen.spirv import write_spirv
from kgen.errors import DeviceError
from kgen.ir.target import Bit, FragmentMap, MatrixUnit
from kgen.ir.thread import Shader
from kgen.ir.types import DType, bf16, f16
from kgen.runtime.backends.backend import Backend
from kgen.runtime.backends.vulkan.api import OutOfMemoryError, log
from kgen.runtime.backends.vulkan.disk import CacheFile
from kgen.runtime.backends.vulkan.physical import MatrixShape, PhysicalDevice
from kgen.runtime.backends.vulkan.probe_shaders import (
    ITEM_BYTES,
    fragments,
    half_shader,
    lane_shader,
    matrix_shader,
    tile_items,
)
from kgen.runtime.backends.vulkan.requirements import capabilities, missing_abilities

Array = NDArray[Any]

_VERSION = b"1"
"""Raise this when the judging changes. A change in the shaders is noticed without it."""

_HALF_THREADS = 32


class _ProbeError(Exception):
    """The device does not behave as the compiler would assume."""


def probe(
    backend: Backend, physical: PhysicalDevice, shapes: Sequence[MatrixShape]
) -> tuple[list[str], tuple[MatrixUnit, ...]]:
    """The features and the matrix units that work."""
    width = physical.limits.subgroup_width or 1
    threads, masks = min(4 * physical.widest, physical.limits.max_threads), [1 << n for n in range(_log2(width))]
    probes: dict[str, tuple[Shader, Callable[[Shader], Any]]] = {
        "subgroups": (lane_shader(threads, masks), partial(_judge_lanes, backend, width, masks)),
        "half_rounding": (half_shader(_HALF_THREADS), partial(_judge_halves, backend)),
    }
    for shape in shapes:
        if all(side.bit_count() == 1 for side in shape[1:]) and all(f.length for f in fragments(shape, width)):
            probes[str(shape)] = (matrix_shader(shape, width, True), partial(_judge_matrices, backend, shape, width))
        else:
            log.info("%s: not using %s: it is no power of two, or smaller than a subgroup", backend.adapter.name, shape)
    verdicts = _verdicts(physical, probes)
    for name, verdict in verdicts.items():
        if isinstance(verdict, str):
            level = log.info if name == "half_rounding" else log.warning  # Rounding without it costs little.
            level("%s: not using %s: %s", backend.adapter.name, name, verdict)
    passed = {name: verdict for name, verdict in verdicts.items() if not isinstance(verdict, str)}
    units = [
        MatrixUnit(
            *fragments(shape, width), _to_map(maps["c"]), *(_to_map(maps[use]) if use in maps else None for use in "ab")
        )
        for shape in shapes
        if (maps := passed.get(str(shape))) and "subgroups" in passed
    ]
    return [name for name in ("subgroups", "half_rounding") if name in passed], tuple(units)


def _verdicts(physical: PhysicalDevice, probes: dict[str, tuple[Shader, Callable[[Shader], Any]]]) -> dict[str, Any]:
    """What each probe found, or why it failed as a string."""
    codes = {name: write_spirv(shader) for name, (shader, _) in probes.items()}
    file = CacheFile("probes", physical.identity, _VERSION + b"".join(codes.values()))
    if saved := file.load():
        return dict(json.loads(saved))
    verdicts, lasting = {}, True
    for name, (shader, judge) in probes.items():
        log.debug("%s: probing %s", physical.adapter.name, name)
        try:
            # A matrix probe has a second form that needs less.
            if not shader.subgroup_width and (missing := missing_abilities(physical, capabilities(codes[name]))):
                raise _ProbeError(f"it lacks {' and '.join(missing)}")
            verdicts[name] = judge(shader)
        except _ProbeError as error:
            verdicts[name] = str(error)
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            verdicts[name], lasting = error.message, False
    if lasting:
        file.store(json.dumps(verdicts).encode())
    return verdicts


def _run(backend: Backend, pipeline: Any, rows: Array, result_rows: int) -> Array:
    result = np.full((result_rows, rows.shape[1]), 0xFFFFFFFF, np.uint32)
    data = [np.ascontiguousarray(array).view(np.uint8).reshape(-1) for array in (rows, result)]
    buffers = [backend.allocate(part.size + 15 & -16) for part in data]
    for buffer, part in zip(buffers, data, strict=True):
        backend.write(buffer, part)
    backend.launch(pipeline, buffers, None, b"", 1, 1)
    backend.read(buffers[1], 0, data[1])
    for buffer in buffers:
        backend.free(buffer)
    return result


def _judge_lanes(backend: Backend, width: int, masks: list[int], shader: Shader) -> None:
    thread = np.arange(shader.threads, dtype=np.uint32)
    lanes, widths, *shuffled = _run(backend, backend.build(shader), thread[None], 2 + len(masks))
    if widths[0] < width or (widths != widths[0]).any():
        raise _ProbeError(f"subgroups are {widths.min()} wide, and the driver says {width}")
    if (lanes != thread % widths).any():
        raise _ProbeError("consecutive threads are not the lanes of a subgroup")
    if any((row != thread ^ mask).any() for row, mask in zip(shuffled, masks, strict=True)):
        raise _ProbeError("a shuffle gave another lane's value")


def _judge_halves(backend: Backend, shader: Shader) -> None:
    ties = [2049, 2051, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14 - 2**-25]
    edges = [1.0007, 2049.001, 65519.996, 65520, 1e9, 2**-24, 1.0001 * 2**-25, np.inf, np.nan]
    values = np.array([*ties, *edges], np.float32)
    values = np.concatenate([values, -values])
    inputs = np.stack([values, values[::-1]])
    (packed,) = _run(backend, backend.build(shader), inputs, 1)
    with np.errstate(over="ignore", under="ignore"):
        halves = inputs.astype(np.float16)
    if not np.array_equal(packed.view(np.float16).reshape(-1, 2).T, halves, equal_nan=True):
        raise _ProbeError("f32 is not rounded to the nearest f16, ties to even")


def _judge_matrices(backend: Backend, shape: MatrixShape, width: int, shader: Shader) -> dict[str, Any]:
    try:
        return _MatrixProbe(backend, shape, width, shader, True).maps()
    except OutOfMemoryError:
        raise
    except (DeviceError, _ProbeError) as error:
        log.info("%s: cannot reach the elements of the operands of %s: %s", backend.adapter.name, shape, error)
    return _MatrixProbe(backend, shape, width, matrix_shader(shape, width, False), False).maps()


class _MatrixProbe:
    """Arrays of a fragment's elements are indexed by position, then by lane."""

    def __init__(self, backend: Backend, shape: MatrixShape, width: int, shader: Shader, opens: bool) -> None:
        self._backend, self._shape, self._width, self._opens = backend, shape, width, opens
        self._a, self._b, self._c = fragments(shape, width)
        self._pipeline = backend.build(shader)

    def maps(self) -> dict[str, Any]:
        _, m, n, k = self._shape
        zeros = [np.zeros((fragment.length, self._width)) for fragment in (self._c, self._a, self._b)]
        # With an `a` that holds row numbers, or a `b` that holds column numbers, so does the product.
        c_rows = self._multiply(np.indices((m, k))[0], np.eye(k, 1) * np.ones(n), *zeros)[0]
        c_columns = self._multiply(np.eye(1, k) * np.ones((m, 1)), np.indices((k, n))[1], *zeros)[0]
        places = {"c": (c_rows, c_columns)}
        if self._opens:
            rows, columns = (
                self._multiply(*pair, *zeros) for pair in zip(np.indices((m, k)), np.indices((k, n)), strict=True)
            )
            places |= {"a": (rows[3], columns[3]), "b": (rows[5], columns[5])}
        sizes = {"c": (m, n), "a": (m, k), "b": (k, n)}
        maps = {use: fit_map(*place, *sizes[use]) for use, place in places.items()}

        random = np.random.default_rng(0)
        c, a, b = whole = [random.integers(-100, 100, size) for size in sizes.values()]
        indices = [(row.astype(int), column.astype(int)) for row, column in places.values()]
        elements = [matrix[index] for matrix, index in zip(whole, indices, strict=False)]
        results = self._multiply(a, b, *elements, *zeros[len(elements) :])
        sources = {0: "memory", 1: "transposed memory", 2: "the elements of `a`", 4: "the elements of `b`"}
        for number, got in enumerate(results):
            if number in sources and not np.array_equal(got, (a @ b + c)[indices[0]]):
                raise _ProbeError(f"a product from {sources[number]} is wrong")
        return maps

    def _multiply(self, a: Array, b: Array, *elements: Array) -> list[Array]:
        """`elements` are those of `c`, `a` and `b`."""
        operand, width = self._shape.operand, self._width
        stride, length = tile_items(self._shape, width)
        tiles = np.zeros((4, length * ITEM_BYTES), np.uint8)
        for tile, matrix in zip(tiles, (a, b, a.T, b.T), strict=True):
            rows = _encode(matrix, operand).view(np.uint8)
            tile[: len(rows) * stride * ITEM_BYTES].reshape(len(rows), -1)[:, : rows.shape[1]] = rows
        wide = np.float32 if operand.kind == "f" else np.int32
        words = [tiles.view(wide).reshape(-1, width, 4).transpose(0, 2, 1).reshape(-1, width)]
        words += [each.astype(wide) for each in elements]
        lengths = [self._c.length] * 2 + [self._c.length, self._a.length, self._c.length, self._b.length] * self._opens
        result = _run(self._backend, self._pipeline, np.concatenate(words), sum(lengths))
        return np.split(result.view(wide), np.cumsum(lengths[:-1]))


def _encode(matrix: Array, dtype: DType) -> Array:
    if dtype == bf16:
        return (np.ascontiguousarray(matrix, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.ascontiguousarray(matrix, np.float16 if dtype == f16 else np.int8)


def fit_map(rows: Array, columns: Array, height: int, length: int) -> list[list[Bit]]:
    """The coordinate bit of each lane bit and of each position bit, given the coordinates of every element."""
    width, column_bits = rows.shape[1], _log2(length)
    if not (np.isin(rows, range(height)).all() and np.isin(columns, range(length)).all()):
        raise _ProbeError("a fragment holds values that were not put in it")
    flat = (rows.astype(int) * length + columns.astype(int)).reshape(-1)
    steps = [int(flat[1 << bit]) for bit in range(_log2(flat.size))]
    linear = sum((np.arange(flat.size) >> bit & 1) * step for bit, step in enumerate(steps))
    if sorted(steps) != [1 << bit for bit in range(_log2(height * length))] or (flat != linear).any():
        raise _ProbeError("the elements of a fragment follow no map of bits")
    bits = [("column", n) if n < column_bits else ("row", n - column_bits) for n in map(_log2, steps)]
    return [bits[: _log2(width)], bits[_log2(width) :]]


def _to_map(saved: list[list[Bit]]) -> FragmentMap:
    lanes, elements = (tuple((side, bit) for side, bit in bits) for bits in saved)
    return FragmentMap(lanes, elements)


def _log2(power: int) -> int:
    return power.bit_length() - 1
