"""Finds out whether a shape of cooperative matrices multiplies exactly, and which lane holds each element."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.errors import DeviceError
from kgen.ir.target import Bit, FragmentMap, MatrixUnit
from kgen.ir.thread import Shader
from kgen.ir.types import DType, bf16, f16
from kgen.runtime.backends.backend import Backend
from kgen.runtime.backends.probes import ProbeError, run_probe
from kgen.runtime.backends.vulkan.api import OutOfMemoryError, log
from kgen.runtime.backends.vulkan.matrix_shaders import ITEM_BYTES, fragments, matrix_shader, tile_items
from kgen.runtime.backends.vulkan.physical import MatrixShape
from kgen.runtime.backends.waiting import DeviceTimeout

Array = NDArray[Any]
Maps = dict[str, list[list[Bit]]]
"""What `fit_map` found for "c", and perhaps for "a" and "b". It is stored as JSON."""

_A_ELEMENTS, _B_ELEMENTS = 3, 5
"""The places among the probe's results of the elements of the two tiles."""
_PRODUCTS = {0: "memory", 1: "transposed memory", 2: "the elements of `a`", 4: "the elements of `b`"}
"""The places of the products, and what each was computed from."""
_LARGEST_ELEMENT = 100
"""Integers of up to this size are exact in every type of operand."""


def judge_matrices(backend: Backend, shape: MatrixShape, width: int, shader: Shader) -> Maps:
    """Gives the maps of a shape. If the elements of its operands cannot be reached, it tries again without them."""
    try:
        return _MatrixProbe(backend, shape, width, shader, with_elements=True).maps()
    except (OutOfMemoryError, DeviceTimeout):
        raise
    except (DeviceError, ProbeError) as error:
        log.info("%s: cannot reach the elements of the operands of %s: %s", backend.adapter.name, shape, error)
    return _MatrixProbe(
        backend, shape, width, matrix_shader(shape, width, with_elements=False), with_elements=False
    ).maps()


def matrix_unit(shape: MatrixShape, width: int, maps: Maps) -> MatrixUnit:
    """Describes a shape that passed its probe, for the compiler."""
    a_map, b_map = (_to_map(maps[use]) if use in maps else None for use in "ab")
    return MatrixUnit(*fragments(shape, width), _to_map(maps["c"]), a_map, b_map)


class _MatrixProbe:
    """One built probe. Its arrays of a fragment's elements are indexed by position, then by lane."""

    def __init__(self, backend: Backend, shape: MatrixShape, width: int, shader: Shader, with_elements: bool) -> None:
        self._backend, self._shape, self._width, self._with_elements = backend, shape, width, with_elements
        self._a, self._b, self._c = fragments(shape, width)
        self._pipeline = backend.build(shader)

    def maps(self) -> Maps:
        """Fits a map to each fragment, and then checks random products through those maps."""
        _, m, n, k = self._shape
        zeros = [np.zeros((fragment.length, self._width)) for fragment in (self._c, self._a, self._b)]
        # With an `a` that holds row numbers, or a `b` that holds column numbers, so does the product.
        c_rows = self._multiply(np.indices((m, k))[0], np.eye(k, 1) * np.ones(n), *zeros)[0]
        c_columns = self._multiply(np.eye(1, k) * np.ones((m, 1)), np.indices((k, n))[1], *zeros)[0]
        places = {"c": (c_rows, c_columns)}
        if self._with_elements:
            rows, columns = (
                self._multiply(*pair, *zeros) for pair in zip(np.indices((m, k)), np.indices((k, n)), strict=True)
            )
            places |= {"a": (rows[_A_ELEMENTS], columns[_A_ELEMENTS]), "b": (rows[_B_ELEMENTS], columns[_B_ELEMENTS])}
        sizes = {"c": (m, n), "a": (m, k), "b": (k, n)}
        maps = {use: fit_map(*place, *sizes[use]) for use, place in places.items()}

        random = np.random.default_rng(0)
        c, a, b = whole = [random.integers(-_LARGEST_ELEMENT, _LARGEST_ELEMENT, size) for size in sizes.values()]
        indices = [(row.astype(int), column.astype(int)) for row, column in places.values()]
        elements = [matrix[index] for matrix, index in zip(whole, indices, strict=False)]
        results = self._multiply(a, b, *elements, *zeros[len(elements) :])
        for number, got in enumerate(results):
            if number in _PRODUCTS and not np.array_equal(got, (a @ b + c)[indices[0]]):
                raise ProbeError(f"a product from {_PRODUCTS[number]} is wrong")
        return maps

    def _multiply(self, a: Array, b: Array, *elements: Array) -> list[Array]:
        """Runs the probe on two matrices and on the `elements` of `c`, `a` and `b`, and gives each of its results."""
        operand, width = self._shape.operand, self._width
        stride, length = tile_items(self._shape, width)
        tiles = np.zeros((4, length * ITEM_BYTES), np.uint8)
        for tile, matrix in zip(tiles, (a, b, a.T, b.T), strict=True):
            rows = _encode(matrix, operand).view(np.uint8)
            tile[: len(rows) * stride * ITEM_BYTES].reshape(len(rows), -1)[:, : rows.shape[1]] = rows
        wide = np.float32 if operand.kind == "f" else np.int32
        words = [tiles.view(wide).reshape(-1, width, 4).transpose(0, 2, 1).reshape(-1, width)]
        words += [each.astype(wide) for each in elements]
        lengths = [self._c.length, self._c.length]
        if self._with_elements:
            lengths += self._c.length, self._a.length, self._c.length, self._b.length
        result = run_probe(self._backend, self._pipeline, np.concatenate(words), sum(lengths))
        return np.split(result.view(wide), np.cumsum(lengths[:-1]))


def _encode(matrix: Array, dtype: DType) -> Array:
    """Gives a matrix as the device stores elements of `dtype`."""
    if dtype == bf16:
        return (np.ascontiguousarray(matrix, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.ascontiguousarray(matrix, np.float16 if dtype == f16 else np.int8)


def fit_map(rows: Array, columns: Array, height: int, length: int) -> list[list[Bit]]:
    """Finds the coordinate bit of each lane bit and of each position bit, from the coordinates of every element."""
    width, column_bits = rows.shape[1], _log2(length)
    if not (np.isin(rows, range(height)).all() and np.isin(columns, range(length)).all()):
        raise ProbeError("a fragment holds values that were not put in it")
    flat = (rows.astype(int) * length + columns.astype(int)).reshape(-1)
    steps = [int(flat[1 << bit]) for bit in range(_log2(flat.size))]
    linear = sum((np.arange(flat.size) >> bit & 1) * step for bit, step in enumerate(steps))
    if sorted(steps) != [1 << bit for bit in range(_log2(height * length))] or (flat != linear).any():
        raise ProbeError("the elements of a fragment follow no map of bits")
    bits = [("column", n) if n < column_bits else ("row", n - column_bits) for n in map(_log2, steps)]
    return [bits[: _log2(width)], bits[_log2(width) :]]


def _to_map(saved: list[list[Bit]]) -> FragmentMap:
    lanes, elements = (tuple((side, bit) for side, bit in bits) for bits in saved)
    return FragmentMap(lanes, elements)


def _log2(power: int) -> int:
    return power.bit_length() - 1
