"""A schedule: the tile of each dimension, bit by bit.

Tile sizes are powers of two, and each bit of a position in the tile is either a bit of the thread's number or a bit
of a register's number. With the bits `(None, None, 0, 1, 2, None)`, a tile has 64 positions, and thread 1 holds
positions 4 to 7 and 36 to 39. A value is the same in all threads that differ only in bits which its dimensions lack.
"""

from dataclasses import dataclass

from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.ir.nodes import Node
from kgen.ir.target import FragmentMap, MatrixUnit

Bits = tuple[int | None, ...]
"""From the lowest bit of a position up: the thread bit that it is, or None for a register bit."""


LANE_BITS = 5
"""So many neighbouring threads are taken to load together."""

_PINNED_DEPTH = 256
"""The deepest operand that stays in registers through a loop."""


class Unfit(Exception):
    """A schedule cannot run its stage on this device. The next one is tried."""


MOST_SUMMED_BYTES = 32 << 10
"""The shared memory through which the slices of a product add up their totals."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """A dimension that `tiles` leaves out is taken one position at a time.

    Two grid dimensions never share a thread bit. An inner one gives up the bits that are taken where it is used.
    """

    dims: Dims
    threads: int
    tiles: dict[Dim, Bits]
    slab: int = 0
    """How much of a product's sum passes through shared memory at a time. With 0, products are plain reductions."""
    unit: MatrixUnit | None = None
    depths: frozenset[Dim] = frozenset()
    """The dimensions that only products run along, in slabs."""
    pins: bool = False
    """A left operand that a `tiles` loop does not change is loaded once, and stays in registers."""
    streams: int = 0
    """So many operands of a matrix unit, the left first, go from memory to registers and not through shared memory."""
    slices: tuple[int, ...] = ()
    """Subgroups that differ in these thread bits each take a slice of every slab, and add up their totals at the end.

    Until then, each holds the tile as if those were register bits.
    """
    trimmed: Dim | None = None
    """Its tile is three quarters as long as its bits allow, so that the tiles share out evenly over the device."""
    unrolled: frozenset[Dim] = frozenset()
    """Short dimensions of which a thread holds exactly the positions that exist, and no power of two."""
    bordered: frozenset[Dim] = frozenset()
    """The first and last tiles along these are a dispatch of their own, so the others need no clamps or guards."""
    realigned: tuple[Dim, Node] | None = None
    """A row whose tiles start a little early, so that this access finds aligned vectors in it."""

    @property
    def register_bits(self) -> int:
        """The bits of all its tiles that stay within a thread. With fewer, a thread holds less."""
        return sum(bits.count(None) for bits in self.tiles.values())

    def tile_length(self, dim: Dim) -> int:
        """The positions in a tile of `dim`."""
        length = 1 << len(self.tiles.get(dim, ()))
        return length * 3 // 4 if dim is self.trimmed else length

    def __str__(self) -> str:
        parts = [f"{self.threads} threads"]
        for dim in self.dims.all:
            bits = self.tiles.get(dim, ())
            spelled = " ".join("r" if bit is None else f"t{bit}" for bit in bits)
            role = "grid" if dim in self.dims.grid else "inner"
            if dim in self.unrolled:
                parts.append(f"{dim}: {role}, unrolled")
            elif dim.extent != 1 and dim not in self.depths and (dim in self.dims.grid or dim in self.dims.inner):
                parts.append(f"{dim}: {role}, tile {self.tile_length(dim)}" + (f" ({spelled})" if bits else ""))
        if self.bordered:
            parts.append("the border apart")
        if self.realigned:
            parts.append(f"{self.realigned[0]} starts at a whole vector")
        if self.slab:
            engine = f"{self.unit.operand} matrices" if self.unit else "FMA"
            manners = ["pinned"] if self.pins else []
            if self.streams:
                manners.append("streamed" if self.streams == 1 else "both streamed")
            if self.slices:
                manners.append(f"in {1 << len(self.slices)} slices")
            parts.append(", ".join([f"products by {engine}", f"in slabs of {self.slab}", *manners]))
        return "; ".join(parts)


def pinned_length(depth: Dim) -> int:
    """How much of a product's depth a pinned operand keeps in registers; 0 if it is too deep to pin."""
    return 1 << bits_for(depth.points) if depth.extent is not None and depth.points <= _PINNED_DEPTH else 0


def registers(count: int) -> Bits:
    """So many register bits."""
    return (None,) * count


def fragment_bits(layout: FragmentMap, side: str, size: int) -> Bits:
    """The bits of `size` rows or columns under which a tile's registers are the elements of fragments."""
    places = ((side, n) for n in range(bits_for(size)))
    return tuple(layout.lanes.index(place) if place in layout.lanes else None for place in places)


def thread_bits(bits: Bits) -> list[int]:
    """The bits of the thread's number that a tile uses."""
    return [bit for bit in bits if bit is not None]


def bits_for(points: int) -> int:
    """The fewest bits that number so many points."""
    return max(points - 1, 0).bit_length()
