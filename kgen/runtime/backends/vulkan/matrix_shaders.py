"""The shader that probes a shape of cooperative matrices."""

from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer, Shader
from kgen.ir.types import Fragment, carrier, divide_up, i32, round_up, u32
from kgen.runtime.backends.probes import ProbeBuilder
from kgen.runtime.backends.vulkan.physical import MatrixShape

ITEM_BYTES = 16
"""Matrices are loaded from vectors of four words, as they are in real kernels."""


def fragments(shape: MatrixShape, width: int) -> tuple[Fragment, Fragment, Fragment]:
    """Gives the types of `a`, `b` and `c`, each with its elements shared evenly among the lanes.

    The probe finds out if a driver keeps copies as well.
    """
    operand, m, n, k = shape
    return (
        Fragment(operand, m, k, "a", m * k // width),
        Fragment(operand, k, n, "b", k * n // width),
        Fragment(shape.result, m, n, "c", m * n // width),
    )


def tile_items(shape: MatrixShape, width: int) -> tuple[int, int]:
    """Gives the stride and the length, in items, of a square tile that holds either operand either way round."""
    side = max(shape.m, shape.n, shape.k)
    stride = divide_up(side * shape.operand.itemsize, ITEM_BYTES) + 1
    return stride, round_up(side * stride, width)


def matrix_shader(shape: MatrixShape, width: int, with_elements: bool) -> Shader:
    """Makes the probe of one shape.

    It reads four tiles (a, b, and each transposed) and the elements of c, and writes `a @ b + c` from each pair of
    tiles. `with_elements`, it also reads the elements of an `a` and of a `b`. For each, it writes the product with
    those in place of its tile, and then the elements of the tile.
    """
    probe = ProbeBuilder(width)
    a, b, c = fragments(shape, width)
    stride, length = tile_items(shape, width)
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
    if with_elements:
        put(code.add("matrix_multiply", c, take(a), loaded[1], addend), c)
        put(loaded[0], a)
        put(code.add("matrix_multiply", c, loaded[0], take(b), addend), c)
        put(loaded[1], b)
    return probe.shader("probe_matrices", tiles, width=width)
