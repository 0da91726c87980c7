"""The small shaders that find out how a driver behaves. Each reads one buffer of words and writes another."""

from kgen.ir.emit import Emitter
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import DType, Fragment, carrier, f32, i32, u32
from kgen.runtime.backends.vulkan.physical import MatrixShape

ITEM_BYTES = 16
"""Matrices are loaded from vectors of four words, as they are in real kernels."""


class _Probe:
    """Thread `t` has word `t` of each row of the input and of the output; rows are `threads` long."""

    def __init__(self, threads: int) -> None:
        self.code, self.threads = Emitter(), threads
        self.source, self.result = Buffer("source", u32), Buffer("result", u32, access="write")
        self.thread = self.code.builtin("thread")
        self._rows_read = self._rows_written = 0

    def _index(self, row: int) -> Node:
        return self.code.op("add", self.thread, row * self.threads)

    def take(self, dtype: DType) -> Node:
        self._rows_read += 1
        return self.code.bitcast(self.code.load(self.source, self._index(self._rows_read - 1)), dtype)

    def put(self, value: Node) -> None:
        self.code.store(self.result, self._index(self._rows_written), self.code.bitcast(value, u32))
        self._rows_written += 1

    def shader(self, name: str, *shared: Buffer, width: int | None = None) -> Shader:
        buffers = [self.source, self.result]
        return Shader(name, self.threads, buffers, list(shared), [], self.code.root, subgroup_width=width)


def lane_shader(threads: int, masks: list[int]) -> Shader:
    """Writes the lane, the width, and the input shuffled by each mask."""
    probe = _Probe(threads)
    value = probe.take(u32)
    probe.put(probe.code.builtin("lane"))
    probe.put(probe.code.builtin("subgroup_width"))
    for mask in masks:
        probe.put(probe.code.add("shuffle", u32, value, mask=mask))
    return probe.shader("probe_lanes")


def half_shader(threads: int) -> Shader:
    """Writes two inputs packed as halves."""
    probe = _Probe(threads)
    code = probe.code
    probe.put(code.pure("pack_half", u32, probe.take(f32), probe.take(f32)))
    return probe.shader("probe_halves")


def fragments(shape: MatrixShape, width: int) -> tuple[Fragment, Fragment, Fragment]:
    """Each with its elements shared evenly among the lanes. The probe finds out if a driver keeps copies as well."""
    operand, m, n, k = shape
    return (
        Fragment(operand, m, k, "a", m * k // width),
        Fragment(operand, k, n, "b", k * n // width),
        Fragment(shape.result, m, n, "c", m * n // width),
    )


def tile_items(shape: MatrixShape, width: int) -> tuple[int, int]:
    """The stride and the length of a square tile that holds either operand either way round."""
    side = max(shape.m, shape.n, shape.k)
    stride = -(-side * shape.operand.itemsize // ITEM_BYTES) + 1
    return stride, -(-side * stride // width) * width


def matrix_shader(shape: MatrixShape, width: int, opens: bool) -> Shader:
    """Reads four tiles (a, b, and each transposed) and the elements of c; writes `a @ b + c` from each pair of tiles.

    If it `opens` the operands, it also reads the elements of an `a` and of a `b`. For each, it writes the product
    with those in place of its tile, then the elements of the tile.
    """
    probe, (a, b, c), (stride, length) = _Probe(width), fragments(shape, width), tile_items(shape, width)
    code, tiles = probe.code, Buffer("tiles", u32, 4, "write", 4 * length)
    for start in range(0, 4 * length, width):
        code.store(tiles, code.op("add", probe.thread, start), code.vector([probe.take(u32) for _ in range(4)]))
    code.add("barrier", storage=False)
    loaded = [
        code.add("matrix_load", type, code.const(n * length, i32), buffer=tiles, stride=stride, transposed=n > 1)
        for n, type in enumerate((a, b, a, b))
    ]

    def take(type: Fragment) -> Node:
        return code.add("matrix", type, *(probe.take(carrier(type.element)) for _ in range(type.length)))

    def put(matrix: Node, type: Fragment) -> None:
        for position in range(type.length):
            probe.put(code.extract(matrix, position))

    addend = take(c)
    for pair in loaded[:2], loaded[2:]:
        put(code.add("matrix_multiply", c, *pair, addend), c)
    if opens:
        put(code.add("matrix_multiply", c, take(a), loaded[1], addend), c)
        put(loaded[0], a)
        put(code.add("matrix_multiply", c, loaded[0], take(b), addend), c)
        put(loaded[1], b)
    return probe.shader("probe_matrices", tiles, width=width)
