"""Fragments as registers of tiles.

The device's probe says which element of a fragment each lane holds. Where a schedule's bits agree with that map,
a fragment is just some registers of a tile, so results and left operands need not pass through shared memory.
"""

from kgen.compiler.lowering.tiles import register_offsets
from kgen.compiler.scheduling.schedule import Bits, fragment_bits
from kgen.ir.target import FragmentMap
from kgen.ir.types import Fragment

Corner = tuple[int, int]


def agrees(layout: FragmentMap | None, fragment: Fragment, rows: Bits, columns: Bits) -> bool:
    """Whether each lane of a tile holds the elements that the map gives it."""
    if layout is None:
        return False
    for side, size, bits in ("row", fragment.rows, rows), ("column", fragment.columns, columns):
        own = fragment_bits(layout, side, size)
        if bits[: len(own)] != own:
            return False
    return True


def members(layout: FragmentMap, fragment: Fragment, rows: Bits, columns: Bits) -> dict[Corner, list[int]]:
    """The registers of a tile that make up each of a subgroup's fragments, in the order of its elements."""
    found: dict[Corner, list[int]] = {}
    points = ((row, column) for row in register_offsets(rows) for column in register_offsets(columns))
    for register, (row, column) in enumerate(points):
        element = sum(
            ((row if side == "row" else column) >> bit & 1) << n for n, (side, bit) in enumerate(layout.elements)
        )
        corner = row - row % fragment.rows, column - column % fragment.columns
        found.setdefault(corner, [0] * fragment.length)[element] = register
    return found
