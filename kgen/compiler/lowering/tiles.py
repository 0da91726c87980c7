"""A tile: the positions along one dimension that a workgroup holds at one time."""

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
    """It covers the span of every element of the workgroup, so each must still be masked by its own."""
    diverges: bool = False
    """Threads do not agree on it, so they cannot wait for each other inside."""
    ends_evenly: bool = True
    """No position that it covers is absent."""
    shared: Expr | None = None
    """If it is loose: how many of its first positions every element has, where that is known."""
    floor: Expr | None = None
    """Positions below this are absent too."""
    zero: Expr = field(default_factory=Expr)
    """An expression that is always 0. Added to an address, it may show that to be aligned."""
    typical: float | None = None
    """A guess at its length, if that is data."""

    def limits(self, size: int) -> tuple[Expr, ...]:
        """What a position must be below, when the stretch is taken `size` at a time."""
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
    """There is no other chunk."""
    listed: list[Expr] | None = None
    """Its positions, if they follow no pattern of bits. Nothing can reduce or scan along such a tile."""
    guards: list[tuple[Node, ...]] | None = None
    """Where each of those exists, if `limits` cannot say."""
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
        return register_offsets(self.bits, self.size)[: self.held]

    @functools.cached_property
    def positions(self) -> list[Expr]:
        first = self.base + thread_offset(self.thread, self.bits)
        return self.listed or [first + offset for offset in self.offsets]

    def coordinates(self, axes: tuple[Axis, ...]) -> list[Expr]:
        """For each register, the row-major index along some neighbouring axes of the dimension."""
        if axes not in self._coordinates:
            positions = self.pulled if self.pulled and axes != self.dim.axes else self.positions
            self._coordinates[axes] = [self.coordinate(position, axes) for position in positions]
        return self._coordinates[axes]

    def coordinate(self, position: Expr, axes: tuple[Axis, ...]) -> Expr:
        """Likewise, for one position."""
        fused = self.dim.axes
        after = fused[fused.index(axes[-1]) + 1 :]
        index = position // length_of(after) if after else position
        return index if axes[0] is fused[0] else index % length_of(axes)

    def placed(self, bits: Bits) -> Tile:
        """The same positions, in other threads."""
        assert not self.listed
        return Tile(
            self.dim, bits, self.base, self.thread, self.stretch, self.limits, self.is_whole, trimmed=self.trimmed
        )


Frame = dict[Dim, Tile]
"""The tile of each dimension that is bound at some place in a shader."""


def listed_tile(dim: Dim, positions: list[Expr], guards: list[tuple[Node, ...]]) -> Tile:
    """A tile in which a thread holds any positions at all."""
    bits, nothing = registers(bits_for(len(positions))), Expr(0)
    stretch = Stretch(nothing, nothing, nothing)
    return Tile(dim, bits, nothing, nothing, stretch, (), listed=positions, guards=guards, held=len(positions))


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
    """The part of a position that the thread's number gives."""
    total = Expr(0)
    placed = [(place, bit) for place, bit in enumerate(bits) if bit is not None]
    for _, group in itertools.groupby(enumerate(placed), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        run = [pair for _, pair in group]
        total += thread // (1 << run[0][1]) % (1 << len(run)) * (1 << run[0][0])
    return total


def occupied(tiles: Iterable[Tile]) -> set[int]:
    """The thread bits that some tiles use."""
    return {bit for tile in tiles for bit in thread_bits(tile.bits)}


@functools.lru_cache(maxsize=1024)
def broadcast(counts: tuple[int, ...], places: tuple[int, ...]) -> list[int]:
    """For each register of a value with `counts` along its dimensions, that of one which has only those at `places`."""
    found = []
    for point in itertools.product(*map(range, counts)):
        number = 0
        for place in places:
            number = number * counts[place] + point[place]
        found.append(number)
    return found
