"""Gives each workgroup its tiles of a stage's grid."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kgen.compiler.lowering.accesses import stays_inside
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import both
from kgen.compiler.lowering.sweeps import chunk_tile, name_positions, pulled_back, stretch_of
from kgen.compiler.lowering.tiles import Frame, Tile, run_length
from kgen.compiler.scheduling.bands import find_band
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Unfit
from kgen.ir.index import INT_MAX, Expr, ceil_div, maximum, product
from kgen.ir.plan import MAX_ELEMENTS
from kgen.ir.tensor import has_only_extents, indices


class Region(NamedTuple):
    """Says which of a stage's workgroups one dispatch has."""

    section: range | None = None
    """The numbers of the workgroups, or None for all of them."""
    is_border: bool = False
    """Whether they are those on the border or the rest, if the schedule treats its border apart."""


class Grid:
    """Numbers the workgroups of a region, row-major over their tiles.

    For 100 by 100 points in tiles of 32 by 32, there are 4 by 4 workgroups, and number 6 has the tile at row 32 and
    column 64. The rows of a large product are numbered in bands instead, as `scheduling/bands.py` explains.
    """

    def __init__(self, context: Context, region: Region) -> None:
        section = region.section
        self._context, self._section, self._is_border = context, section, region.is_border
        self._tiles = {dim: context.schedule.tiles.get(dim, ()) for dim in context.dims.grid}
        self._inset = frozenset() if region.is_border else context.schedule.bordered
        self.counts = [self._count(dim, context.schedule.tile_length(dim)) for dim in self._tiles]
        """The workgroups along each dimension."""
        self._band = find_band(context.planning, context.stage, dict(zip(self._tiles, self.counts, strict=True)))
        self._radices = [
            ceil_div(count, self._band.height) if dim is self._band.rows else count
            for dim, count in zip(self._tiles, self.counts, strict=True)
        ]
        """The radices of a workgroup's number, but for the lowest, which is the height of a band."""
        self.groups = Expr(len(section)) if section else product(self._radices) * self._band.height
        self.sides = self.groups, Expr(1)
        """What the host dispatches. The workgroups are folded in two where one side would be too long."""
        most = context.planning.target.limits.max_groups
        self._is_folded = self.groups.high > most
        if self._is_folded:
            is_power_of_two = self.groups.literal and self.groups.constant.bit_count() == 1
            rows = ceil_div(self.groups, 1 << (most.bit_length() - 1) if is_power_of_two else most)
            self.sides = ceil_div(self.groups, maximum(rows, 1)), rows
        for dim, count in zip(self._tiles, self.counts, strict=True):
            context.index.call(count, f"{dim}_tiles", is_checked=True)
        context.index.call(self.groups, "groups", is_checked=True)
        context.index.call(self.sides[0], "grid_width", is_checked=True)

    def _count(self, dim: Dim, size: int) -> Expr:
        """The workgroups along a dimension, for tiles of `size`. Without its border, it has one fewer at each end."""
        if dim.extent is None:
            return ceil_div(Expr(dim.points), size)  # Enough for the typical length.
        return dim.extent // size - 2 if dim in self._inset else ceil_div(dim.extent, size)

    def busy_share(self) -> float:
        """The share of the workgroups that have work. Those of a border's dispatch that lie inside it end at once."""
        inside = 1.0
        for (dim, bits), count in zip(self._tiles.items(), self.counts, strict=True):
            if dim in self._context.schedule.bordered:
                inside *= ((dim.points >> len(bits)) - 2) / count.constant
        return 1 - inside if self._is_border else 1

    @contextmanager
    def bound(self) -> Iterator[Frame]:
        """Gives the frame of this workgroup. Along a ragged dimension, that is inside a loop over its tiles."""
        context, frame, ragged = self._context, {}, None
        numbers = list(self._tile_numbers())
        if self._is_border:
            inner = (
                context.index.within(number - 1, Expr((dim.points >> len(self._tiles[dim])) - 2))
                for dim, number, _ in numbers
                if dim in context.schedule.bordered
            )
            context.emitter.add("exit_if", None, context.index.holds(both(*inner)))
        for dim, number, count in numbers:
            if dim.extent is None:
                ragged = dim, number, count
            else:
                stretch = stretch_of(context, dim, None, {}, together=True)
                chunk = None if dim in context.schedule.unrolled else number
                frame[dim] = chunk_tile(context, dim, self._tiles[dim], stretch, chunk)
                self._spare_guards(frame[dim])
        if ragged is None:
            yield frame
            return
        dim, first, count = ragged
        stretch, size = (
            stretch_of(context, dim, context.stage.ragged, frame, together=True),
            context.schedule.tile_length(dim),
        )
        if stretch.loose or stretch.diverges:
            raise Unfit("a workgroup must have one range along a ragged dimension of the grid")
        turns = ceil_div(maximum(ceil_div(stretch.length, size) - first, 0), count)
        busy = (stretch.typical or 0) / size / count.constant
        most = INT_MAX // size // count.constant
        with context.workgroup.count(turns, f"{dim}_turn", most=most, typical=busy) as turn, context.repeating(busy):
            yield frame | {dim: chunk_tile(context, dim, self._tiles[dim], stretch, first + turn * count)}

    def _spare_guards(self, tile: Tile) -> None:
        """Gives absent positions the coordinates of the last that exists, so that a stencil's taps need no guards.

        With literal extents most taps are proved in range, and along a single axis they share their loads and guards.
        """
        context, dim, run = self._context, tile.dim, run_length(tile.bits)
        length = tile.stretch.length
        if len(dim.axes) == 1 or not length.terms or context.schedule.slab or not length.divisible_by(run):
            return
        loads = (node for node in context.stage.nodes if node.op == "load")
        taps = (pair for load in loads for pair in zip(indices(load), load.attrs["tensor"].shape, strict=True))
        if any(i.op != "index" and i.axes <= set(dim.axes) and stays_inside(i, extent) for i, extent in taps):
            tile.pulled = pulled_back(context, tile, run)
            name_positions(context, tile)

    def _number(self) -> Expr:
        """Emits this workgroup's number. Workgroups that only fill the last row of a folded grid exit here."""
        context, emitter, index = self._context, self._context.emitter, self._context.index
        number = emitter.builtin("group_x")
        if self._is_folded:
            # The host works out only what follows from extents. Where a scalar has a part, the device is asked.
            row = emitter.builtin("group_y")
            width = index.node(self.sides[0]) if has_only_extents(self.sides[0]) else emitter.builtin("groups_x")
            number = emitter.op("add", emitter.op("mul", row, width), number)
            if self.sides[0] * self.sides[1] != self.groups:
                emitter.add("exit_if", None, emitter.op("le", index.node(self.groups), number))
        if sum(count != 1 for count in self.counts) > 1:
            number.role = "group"
        # The estimate follows the workgroup in the middle of the grid, as the most typical.
        middle = 0
        for count in *map(context.planning.typical, self._radices), self._band.height:
            middle = middle * count + (count - 1) // 2
        context.workgroup.guesses[number] = 0 if self._section or self._is_border else max(middle, 0)
        first = self._section.start if self._section else 0
        return index.name(number, 0, min(self.groups.high, MAX_ELEMENTS) - 1) + first

    def _tile_numbers(self) -> Iterator[tuple[Dim, Expr, Expr]]:
        """Each dimension from the fastest on, with the number of this workgroup's tile, and how many there are."""
        index, band = self._context.index, self._band
        rest, row_in_band = divmod(self._number(), band.height)
        counts, radices = (dict(zip(self._tiles, each, strict=True)) for each in (self.counts, self._radices))
        outermost = next((dim for dim in radices if radices[dim] != 1), None)
        for dim in reversed(counts):
            rest, number = (Expr(0), rest) if dim is outermost else divmod(rest, radices[dim])
            if dim is band.rows:
                number = number * band.height + row_in_band
            node = index.node(number)
            node.role = node.role or f"{dim}_tile"
            if dim is band.rows and not counts[dim].divisible_by(band.height):
                emitter = self._context.emitter
                emitter.add("exit_if", None, emitter.op("le", index.node(counts[dim]), node))
            first, last = 0, min(counts[dim].high - 1, MAX_ELEMENTS // self._context.schedule.tile_length(dim))
            if self._section:
                first, last = max(first, number.low), min(last, number.high)
            yield dim, index.name(node, first, max(last, 0)) + int(dim in self._inset), counts[dim]
