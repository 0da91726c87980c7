"""Tiles: the positions along one dimension that a workgroup holds at one time.

A tile's **bits** say which thread and which register holds each position. They have an entry for each bit of a
position, from the lowest up. An entry is None if that bit comes from the number of the register, and `n` if it is bit
`n` of the thread's number.
So the bits `(None, None, 0, 1, None)` describe a tile of 32 positions, in which each of 4 threads has 8 registers.
Thread 0 holds the positions 0 to 3 and 16 to 19, and thread 1 holds 4 to 7 and 20 to 23.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kgen.compiler.scheduling.dims import Dim, length_of
from kgen.compiler.scheduling.schedule import Bits, bits_for, registers, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node


@dataclass(frozen=True, slots=True)
class Stretch:
    """The `length` positions from `start` that a loop covers. Those from `stop` on are absent."""

    start: Expr
    length: Expr
    stop: Expr
    span: Node | None = None
    loose: bool = False
    """Whether it is a hull, which covers the spans of all the workgroup's elements. Each must be masked by its own."""
    diverges: bool = False
    """Whether threads may disagree on it, so that they cannot wait for each other inside the loop."""
    ends_evenly: bool = True
    """Whether `start + length` is at most `stop`, so that `stop` needs no test of its own."""
    shared: Expr | None = None
    """If it is loose: how many of its first positions every element has, where that is known."""
    floor: Expr | None = None
    """Positions below this are absent too."""
    zero: Expr = field(default_factory=Expr)
    """An expression that is always 0. Added to an address, it may show that to be aligned."""
    typical: float | None = None
    """A guess at its length, if that is data."""

    def limits(self, size: int) -> tuple[Expr, ...]:
        """The numbers that a position must be below to exist, when the stretch is taken `size` at a time."""
        fills = self.length.divisible_by(size) and (self.length.low > 0 or self.length.high > size)
        overhang = () if fills else (self.start + self.length,)
        return overhang if self.ends_evenly else (*overhang, self.stop)


@dataclass(eq=False)
class Tile:
    """One chunk of a stretch, from `base` on. A position exists if it is below all `limits`."""

    dim: Dim
    bits: Bits
    base: Expr
    thread: Expr
    stretch: Stretch
    limits: tuple[Expr, ...]
    is_whole: bool = False
    """Whether it is the only chunk of its stretch."""
    listed: list[Expr] | None = None
    """Its positions, if they follow no pattern of bits. Nothing can reduce or scan along such a tile."""
    guards: list[tuple[Node, ...]] | None = None
    """The guard that each listed position exists, if `limits` cannot say."""
    follows: frozenset[int] = frozenset()
    """The thread bits that its listed positions depend on."""
    held: int | None = None
    """How many registers are in use, if the others would be absent in every thread."""
    trimmed: int | None = None
    """How many positions it has, if that is fewer than its bits can number. Only register bits tell the rest apart."""
    pulled: list[Expr] | None = None
    """Its positions with each absent one replaced by the last that exists, if single axes are to come from those."""
    _coordinates: dict[tuple[Axis, ...], list[Expr]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.trimmed or 1 << len(self.bits)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """For each register, how far its position is from that of the thread's first."""
        return register_offsets(self.bits, self.size)[: self.held]

    @functools.cached_property
    def positions(self) -> list[Expr]:
        """For each register, its position along the dimension."""
        first = self.base + thread_offset(self.thread, self.bits)
        return self.listed or [first + offset for offset in self.offsets]

    def coordinates(self, axes: tuple[Axis, ...]) -> list[Expr]:
        """For each register, the row-major index along some neighbouring axes of the dimension."""
        if axes not in self._coordinates:
            positions = self.pulled if self.pulled and axes != self.dim.axes else self.positions
            self._coordinates[axes] = [self.coordinate(position, axes) for position in positions]
        return self._coordinates[axes]

    def coordinate(self, position: Expr, axes: tuple[Axis, ...]) -> Expr:
        """The row-major index of one position along some neighbouring axes of the dimension."""
        fused = self.dim.axes
        after = fused[fused.index(axes[-1]) + 1 :]
        index = position // length_of(after) if after else position
        return index if axes[0] is fused[0] else index % length_of(axes)

    def placed(self, bits: Bits) -> Tile:
        """The same positions, held by other threads and registers."""
        assert not self.listed
        return Tile(
            self.dim, bits, self.base, self.thread, self.stretch, self.limits, self.is_whole, trimmed=self.trimmed
        )


Frame = dict[Dim, Tile]
"""The tile of each dimension that is bound at some place in a shader."""


def listed_tile(dim: Dim, positions: list[Expr], guards: list[tuple[Node, ...]], follows: frozenset[int]) -> Tile:
    """A tile in which a thread holds any positions at all. Threads that differ in the bits it `follows` hold others."""
    bits, nothing = registers(bits_for(len(positions))), Expr(0)
    stretch = Stretch(nothing, nothing, nothing)
    count = len(positions)
    return Tile(dim, bits, nothing, nothing, stretch, (), listed=positions, guards=guards, follows=follows, held=count)


def register_offsets(bits: Bits, size: int | None = None) -> list[int]:
    """The part of a position that each register's number gives, in a tile of `size` positions if that is trimmed."""
    offsets = [0]
    for place, bit in enumerate(bits):
        if bit is None:
            offsets += [offset + (1 << place) for offset in offsets]
    return offsets if size is None else [offset for offset in offsets if offset < size]


def run_length(bits: Bits) -> int:
    """How many neighbouring positions a thread holds."""
    return 1 << next((place for place, bit in enumerate(bits) if bit is not None), len(bits))


def thread_offset(thread: Expr, bits: Sequence[int | None]) -> Expr:
    """The part of a position that the thread's number gives.

    For the bits `(None, None, 0, 1)`, it is `thread % 4 * 4`.
    """
    total, place = Expr(0), 0
    while place < len(bits):
        first, length = bits[place], 1
        if first is not None:
            # Consecutive thread bits at consecutive places move as one field.
            while place + length < len(bits) and bits[place + length] == first + length:
                length += 1
            total += thread // (1 << first) % (1 << length) * (1 << place)
        place += length
    return total


def occupied(tiles: Iterable[Tile]) -> set[int]:
    """The thread bits that some tiles use."""
    return {bit for tile in tiles for bit in (*thread_bits(tile.bits), *tile.follows)}


@functools.lru_cache(maxsize=1024)
def broadcast(counts: tuple[int, ...], places: tuple[int, ...]) -> list[int]:
    """Maps each register of a value to the register of an operand that has only some of its dimensions.

    `counts` has the value's registers along each dimension, and `places` says which dimensions the operand has. For the
    counts `(2, 3)` and the places `(1,)`, the result is `[0, 1, 2, 0, 1, 2]`.
    """
    found = []
    for point in itertools.product(*map(range, counts)):
        number = 0
        for place in places:
            number = number * counts[place] + point[place]
        found.append(number)
    return found
