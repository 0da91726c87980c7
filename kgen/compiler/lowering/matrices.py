"""Multiplies tiles on matrix units, which Vulkan calls cooperative matrices.

A unit computes `c += a @ b` for small fragments. This engine keeps a subgroup's part of the tile as a grid of `c`
fragments, and for each slab adds the products of the `a` and `b` fragments that its panels give.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.fragments import Corner, Permutation, agrees, matching, members
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.matrix_panels import MatchedPanel, PackedPanel, StreamedPanel, shares_depth, streaming_order
from kgen.compiler.lowering.opaque_fragments import elements_of
from kgen.compiler.lowering.operands import Engine, Operand, Panel
from kgen.compiler.lowering.slices import summed, unsliced
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.scheduling.schedule import Bits, bits_for, fragment_bits, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.types import carrier, f32


def suits(context: Context, unit: MatrixUnit, left: Operand, right: Operand) -> bool:
    """Whether the unit can take `left` as its first matrix."""
    rows, columns = (unsliced(context, operand.side).bits for operand in (left, right))
    order = _column_order(unit, columns)
    if right.resident or order is None or not agrees(unit.c_map, unit.c, rows, order.placed(columns)):
        return False
    return not left.resident or can_hold(unit, left)


def _column_order(unit: MatrixUnit, bits: Bits) -> Permutation | None:
    """The order of a tile's columns that matches the unit's fragments of totals, or None if none does."""
    return matching(fragment_bits(unit.c_map, "column", unit.c.columns), bits)


def can_hold(unit: MatrixUnit, left: Operand) -> bool:
    """Whether the registers of a resident operand are whole fragments, each in the subgroup that needs it."""
    assert left.resident
    is_local = not thread_bits(left.resident.bits[bits_for(unit.a.columns) :])
    return is_local and agrees(unit.a_map, unit.a, left.side.bits, left.resident.bits)


def _can_stream(unit: MatrixUnit, left: Operand) -> bool:
    """Whether each lane can load its own elements of the left operand's fragments, in whole words."""
    depths = fragment_bits(unit.a_map, "column", unit.a.columns) if unit.a_map else ()
    holds_whole_words = depths.count(None) >= bits_for(4 // unit.operand.itemsize)
    return holds_whole_words and agrees(unit.a_map, unit.a, left.side.bits, depths)


def held(context: Context, unit: MatrixUnit, left: Operand, frame: Frame, guards: list[Guard]) -> dict[Corner, Node]:
    """The fragments of a resident operand, by row and depth."""
    assert unit.a_map and left.resident
    narrow, zero = left.factors[0].args[0], context.emitter.const(0, carrier(unit.operand))
    # Making a fragment rounds, so a cast that would round first is left out.
    is_rounded = narrow.op == "cast" and narrow.args[0].type == f32 and narrow.dtype.kind == "f"
    values = left.values(context, frame, narrow.args if is_rounded else ())
    values = [context.index.masked(value, guard, zero) for value, guard in zip(values, guards, strict=True)]
    return {
        corner: context.emitter.add("matrix", unit.a, *(values[register] for register in own))
        for corner, own in members(unit.a_map, unit.a, left.side.bits, left.resident.bits).items()
    }


class Matrices(Engine):
    """The engine of matrix units. With several `rights`, it multiplies the left operand by each in the same loop.

    `pinned` are the fragments of the left operand by row and depth, if it was loaded ahead of a loop.
    """

    shuns_guards = True

    def __init__(
        self,
        context: Context,
        node: Node,
        unit: MatrixUnit,
        left: Operand,
        rights: Sequence[Operand],
        pinned: dict[Corner, Node] | None = None,
    ) -> None:
        self._context, self._node, self._unit, self._tiles = context, node, unit, (left.side, rights[0].side)
        if context.schedule.slices:
            left, *rights = (replace(operand, side=unsliced(context, operand.side)) for operand in (left, *rights))
        self.operands, across = (left, *rights), rights[0].side
        columns = _column_order(unit, across.bits)
        assert columns
        self._orders = {left: Permutation(range(len(left.side.bits)))} | dict.fromkeys(rights, columns)
        sizes = left.side.size, across.size
        self._layout = members(unit.c_map, unit.c, left.side.bits, columns.placed(across.bits), sizes)
        self._panels: dict[Operand, PackedPanel | StreamedPanel] = {}
        self._held = pinned or {}
        self._late_starts: list[Node] = []
        """What the totals start from, if it cannot go into the fragments. It is added at the end."""
        self.least_slab = unit.a.columns << len(context.schedule.slices)

    def panel(self, operand: Operand, slab: int) -> Panel | None:
        if operand.resident:
            return None
        context, unit, left = self._context, self._unit, self.operands[0]
        is_left, streams = operand is left, context.schedule.streams
        if left.resident or not _can_stream(unit, left):
            streams = 0
        orders = self._orders[operand], Permutation(range(bits_for(slab)))
        if streams:
            orders = orders[0], streaming_order(context, unit, left, slab)
        if streams and (is_left or (streams == 2 and shares_depth(unit))):
            self._panels[operand] = StreamedPanel(context, unit, operand, *orders, is_left)
        elif streams and MatchedPanel.suits(context, unit, operand, self._panels[left]):
            self._panels[operand] = MatchedPanel(context, unit, operand, *orders)
        else:
            self._panels[operand] = PackedPanel(context, unit, operand, *orders, is_left)
        return self._panels[operand]

    def hold(self, operand: Operand, frame: Frame) -> None:
        if not self._held:
            guards = self._context.present([operand.depth], operand.dims, frame)
            self._held = held(self._context, self._unit, operand, frame, guards)

    def start(self, values: list[Node]) -> None:
        emitter, name = self._context.emitter, self._node.name or "total"
        is_one_constant = len(set(values)) == 1 and values[0].op == "const"
        if self._context.schedule.slices or (self._unit.is_opaque and not is_one_constant):
            zero = emitter.const(0, self._unit.c.element)
            self._late_starts = [] if set(values) == {zero} else values
            values = [zero] * len(self._layout) * self._unit.c.length
        self._totals = {
            (right, *corner): emitter.var(emitter.pure("matrix", self._unit.c, *(values[r] for r in own)), name)
            for right in self.operands[1:]
            for corner, own in self._layout.items()
        }

    def multiply(self, slab: int, first: Expr, exists: Callable[[Expr], Guard]) -> None:
        emitter, (left, *rights), step = self._context.emitter, self.operands, self._unit.a.columns
        totals = {place: emitter.get(variable) for place, variable in self._totals.items()}
        loaded = {(left, *corner): fragment for corner, fragment in self._held.items()}
        roles = {operand: operand.role for operand in self.operands}
        # An item of a matched panel serves two steps, so they are taken together.
        together = step * (2 if isinstance(self._panels[rights[0]], MatchedPanel) else 1)
        products = itertools.product(range(0, slab >> len(self._context.schedule.slices), step), totals)
        for depth, place in sorted(products, key=lambda p: (p[0] // together, rights.index(p[1][0]), p[1][2])):
            right, row, column = place
            for operand, side in (left, row), (right, column):
                if (operand, side, depth) not in loaded:
                    loaded[operand, side, depth] = self._panels[operand].read(side, depth)
                    loaded[operand, side, depth].role = roles[operand]
            factors = loaded[left, row, depth], loaded[right, column, depth]
            totals[place] = emitter.add("matrix_multiply", self._unit.c, *factors, totals[place], role="sum")
        for place, total in totals.items():
            emitter.set(self._totals[place], total)

    def finish(self) -> list[Node]:
        return [total for right in self.operands[1:] for total in self._totals_of(right)]

    def _totals_of(self, right: Operand) -> list[Node]:
        """Takes the totals of one product out of their fragments, as the registers of its tile."""
        emitter = self._context.emitter
        found: dict[int, Node] = {}
        for (row, column), own in self._layout.items():
            total = emitter.get(self._totals[right, row, column])
            if self._unit.is_opaque:
                found.update(zip(own, elements_of(self._context, self._unit, total), strict=True))
            else:
                found.update({register: emitter.extract(total, n) for n, register in enumerate(own)})
        totals = [found[register] for register in range(len(found))]
        if self._context.schedule.slices:
            totals = summed(self._context, totals, *(tile.bits for tile in self._tiles))
        for register, start in enumerate(self._late_starts):
            totals[register] = emitter.op("add", start, totals[register])
        return totals
