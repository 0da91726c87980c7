"""Finds the fragments of a matrix unit among the registers of a tile.

The device's probe says which element of a fragment each lane holds. Where a schedule's bits agree with that map, a
fragment is just some registers of a tile, so results and left operands need not pass through shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kgen.compiler.lowering.tiles import register_offsets
from kgen.compiler.scheduling.schedule import Bits, fragment_bits
from kgen.ir.target import FragmentMap
from kgen.ir.types import Fragment

Corner = tuple[int, int]
"""The row and the column at which a fragment starts within a tile."""


class Permutation(NamedTuple):
    """An order of the positions along a tile: bit `n` of a position is bit `order[n]` of its **place** in fragments.

    A sum may take its terms in any order, and a product its columns. So a lane can hold neighbouring positions, and
    move whole vectors, although the elements that it has of a fragment lie apart. For example, if a lane has the places
    0, 1, 8 and 9 of a fragment, the order (0, 3, 1, 2) puts the positions 0, 1, 2 and 3 there.
    """

    order: Sequence[int]

    def place(self, offset: int) -> int:
        """The place of the position `offset`."""
        return sum((offset >> n & 1) << bit for n, bit in enumerate(self.order))

    def placed(self, bits: Bits) -> Bits:
        """The bits of the places, given those of the positions."""
        return tuple(bits[self.order.index(n)] for n in range(len(bits)))

    def positioned(self, bits: Bits) -> Bits:
        """The bits of the positions, given those of the places."""
        return tuple(bits[n] for n in self.order)

    @property
    def is_identity(self) -> bool:
        return list(self.order) == sorted(self.order)


def matching(own: Bits, bits: Bits) -> Permutation | None:
    """The permutation under which a tile's `bits` start with a fragment's `own`, or None if there is none.

    The tile's registers keep their order.
    """
    rest, sources = list(range(len(bits))), []
    for wanted in own:
        source = next((n for n in rest if bits[n] == wanted), None)
        if source is None:
            return None
        rest.remove(source)
        sources.append(source)
    return Permutation([(sources + rest).index(n) for n in range(len(bits))])


def agrees(layout: FragmentMap | None, fragment: Fragment, rows: Bits, columns: Bits) -> bool:
    """Whether each lane of a tile holds the elements that the map gives it."""
    if layout is None:
        return False
    for side, size, bits in ("row", fragment.rows, rows), ("column", fragment.columns, columns):
        own = fragment_bits(layout, side, size)
        if bits[: len(own)] != own:
            return False
    return True


def members(
    layout: FragmentMap, fragment: Fragment, rows: Bits, columns: Bits, sizes: Sequence[int | None] = (None, None)
) -> dict[Corner, list[int]]:
    """For each of a subgroup's fragments, the registers of a tile that make it up, in the order of its elements.

    `sizes` has the tile's numbers of rows and of columns, where it is trimmed.
    """
    found: dict[Corner, list[int]] = {}
    across = register_offsets(columns, sizes[1])
    points = ((row, column) for row in register_offsets(rows, sizes[0]) for column in across)
    for register, (row, column) in enumerate(points):
        element = sum(
            ((row if side == "row" else column) >> bit & 1) << n for n, (side, bit) in enumerate(layout.elements)
        )
        corner = row - row % fragment.rows, column - column % fragment.columns
        found.setdefault(corner, [0] * fragment.length)[element] = register
    return found
