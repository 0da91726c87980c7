"""A schedule says which thread, and which of its registers, holds each position of each dimension.

A workgroup takes one **tile** of each dimension at a time, and the length of a tile is a power of two. So a position in
the tile is a few bits, and the schedule says where each bit comes from: from the thread's number, or from the number of
a register within the thread. Take these bits, lowest first, which are printed as `(r r t0 t1 t2 r)`:

    bit of the position    0     1     2     3     4     5
    `Bits`                 None  None  0     1     2     None

The tile has 64 positions, shared among 8 threads with 8 registers each. Thread 0 holds the positions 0 to 3 and 32 to
35, and thread 1 holds 4 to 7 and 36 to 39. Register bits at the bottom give a thread neighbouring elements, which it
moves as one vector. Register bits at the top unroll it over several such vectors.

A value is the same in all threads that differ only in bits which its dimensions do not use.
"""

from dataclasses import dataclass

from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.ir.nodes import Node
from kgen.ir.target import FragmentMap, MatrixUnit

Bits = tuple[int | None, ...]
"""For each bit of a position, from the lowest up: the bit of the thread's number that it is, or None for a register."""


LANE_BITS = 5
"""The bits of a lane's number. Schedules assume that 32 neighbouring threads load together."""
VECTOR_BITS = 2
"""The register bits of a vector of four words, which is the most that one access moves."""

_PINNED_DEPTH = 256
"""The greatest depth of an operand that can stay in registers through a loop."""


class Unfit(Exception):
    """A schedule cannot run its stage on this device. The next one is tried."""


MOST_SUMMED_BYTES = 32 << 10
"""The most shared memory through which the slices of a product add up their totals."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """One way to lay a stage over the `threads` of a workgroup."""

    dims: Dims
    threads: int
    tiles: dict[Dim, Bits]
    """The bits of each dimension's tile. A dimension that is left out is taken one position at a time.

    Two dimensions of the grid never share a thread bit. An inner dimension may name bits that others use. It gives
    those up wherever it is used together with them.
    """
    slab: int = 0
    """How much of a product's sum passes through shared memory at a time. With 0, products are plain reductions."""
    unit: MatrixUnit | None = None
    """The matrix unit that products run on. With None, they use plain multiply-adds (FMA)."""
    depths: frozenset[Dim] = frozenset()
    """The dimensions that only products run along, in slabs."""
    pins: bool = False
    """Whether a left operand that a `tiles` loop does not change is loaded once, and stays in registers."""
    streams: int = 0
    """How many operands of a matrix unit, the left first, go straight to registers and skip shared memory."""
    slices: tuple[int, ...] = ()
    """The thread bits that number the subgroups which share one tile of a product.

    Each of them takes a slice of every slab, and they add up their totals at the end. Until then, each holds the tile
    as if these were register bits.
    """
    trimmed: Dim | None = None
    """A dimension whose tile is cut to three quarters, so that the tiles share out evenly over the device."""
    unrolled: frozenset[Dim] = frozenset()
    """Short dimensions of which a thread holds exactly the positions that exist, not rounded up to a power of two."""
    bordered: frozenset[Dim] = frozenset()
    """Dimensions whose first and last tiles get a dispatch of their own, so the others need no clamps or guards."""
    realigned: tuple[Dim, Node] | None = None
    """A row whose tiles start a little early, and the access that finds aligned vectors in it as a result."""

    @property
    def register_bits(self) -> int:
        """The number of register bits in all tiles together. With fewer, a thread holds less."""
        return sum(bits.count(None) for bits in self.tiles.values())

    def tile_length(self, dim: Dim) -> int:
        """The number of positions in a tile of `dim`."""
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
    """Gives `count` register bits, or none if `count` is not positive."""
    return (None,) * count


def fragment_bits(layout: FragmentMap, side: str, size: int) -> Bits:
    """The bits for the `size` rows or columns of a fragment that put each element where the matrix unit holds it.

    `side` is "row" or "column". A tile that begins with these bits needs no shuffle to become fragments.
    """
    places = ((side, n) for n in range(bits_for(size)))
    return tuple(layout.lanes.index(place) if place in layout.lanes else None for place in places)


def thread_bits(bits: Bits) -> list[int]:
    """The bits of the thread's number that a tile uses."""
    return [bit for bit in bits if bit is not None]


def bits_for(points: int) -> int:
    """The number of bits that it takes to count `points` positions: the base-2 logarithm, rounded up."""
    return max(points - 1, 0).bit_length()
