"""Multiplies tiles on cooperative matrices."""

from collections.abc import Callable

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.fragments import Corner, agrees, members
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.matrix_panels import MatchedPanel, PackedPanel, StreamedPanel
from kgen.compiler.lowering.opaque_fragments import elements_of
from kgen.compiler.lowering.operands import Engine, Operand, Panel
from kgen.compiler.lowering.tiles import Frame
from kgen.compiler.scheduling.schedule import bits_for, fragment_bits, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.types import carrier, f32


def suits(unit: MatrixUnit, left: Operand, right: Operand) -> bool:
    """Whether the unit can take `left` as its first matrix."""
    if right.resident or not agrees(unit.c_map, unit.c, left.side.bits, right.side.bits):
        return False
    return not left.resident or can_hold(unit, left)


def can_hold(unit: MatrixUnit, left: Operand) -> bool:
    """Whether the registers of a resident operand are whole fragments, each in the subgroup that needs it."""
    assert left.resident
    is_local = not thread_bits(left.resident.bits[bits_for(unit.a.columns) :])
    return is_local and agrees(unit.a_map, unit.a, left.side.bits, left.resident.bits)


def _can_stream(unit: MatrixUnit, left: Operand) -> bool:
    depths = fragment_bits(unit.a_map, "column", unit.a.columns) if unit.a_map else ()
    return agrees(unit.a_map, unit.a, left.side.bits, depths) and depths.count(None) >= bits_for(
        4 // unit.operand.itemsize
    )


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
    """The engine of matrix units.

    `pinned` are the fragments of the left operand by row and depth, if it was loaded ahead of a loop.
    """

    shuns_guards = True

    def __init__(
        self,
        context: Context,
        node: Node,
        unit: MatrixUnit,
        left: Operand,
        right: Operand,
        pinned: dict[Corner, Node] | None = None,
    ) -> None:
        self._context, self._node, self._unit, self.operands = context, node, unit, (left, right)
        self._layout = members(unit.c_map, unit.c, left.side.bits, right.side.bits)
        self._panels: dict[Operand, PackedPanel | StreamedPanel] = {}
        self._held = pinned or {}
        self._late_starts: list[Node] = []
        """What the totals start from, if an opaque fragment cannot be made of it. It is added at the end."""
        self.least_slab = unit.a.columns

    def panel(self, operand: Operand, slab: int) -> Panel | None:
        context, unit, left = self._context, self._unit, self.operands[0]
        first = self._panels.get(left)
        if operand.resident:
            return None
        if operand is left and context.schedule.streams and _can_stream(unit, left):
            self._panels[operand] = StreamedPanel(context, unit, operand, slab)
        elif isinstance(first, StreamedPanel) and MatchedPanel.suits(context, unit, operand, first):
            self._panels[operand] = MatchedPanel(context, unit, operand, first)
        else:
            order = first.order if isinstance(first, StreamedPanel) else range(bits_for(slab))
            self._panels[operand] = PackedPanel(context, unit, operand, unit.a if operand is left else unit.b, order)
        return self._panels[operand]

    def hold(self, operand: Operand, frame: Frame) -> None:
        if not self._held:
            guards = self._context.present([operand.depth], operand.dims, frame)
            self._held = held(self._context, self._unit, operand, frame, guards)

    def start(self, values: list[Node]) -> None:
        emitter, name = self._context.emitter, self._node.name or "total"
        if self._unit.is_opaque and (len(set(values)) > 1 or values[0].op != "const"):
            self._late_starts, values = values, [emitter.const(0, self._unit.c.element)] * len(values)
        self._totals = {
            corner: emitter.var(emitter.pure("matrix", self._unit.c, *(values[r] for r in own)), name)
            for corner, own in self._layout.items()
        }

    def multiply(self, slab: int, first: Expr, exists: Callable[[Expr], Guard]) -> None:
        emitter, (left, right), step = self._context.emitter, self.operands, self._unit.a.columns
        totals = {corner: emitter.get(variable) for corner, variable in self._totals.items()}
        loaded = {(left, *corner): fragment for corner, fragment in self._held.items()}
        # An item of a matched panel serves two steps, so they are taken together.
        together = step * (2 if isinstance(self._panels[right], MatchedPanel) else 1)
        products = [(depth, *corner) for depth in range(0, slab, step) for corner in totals]
        for depth, row, column in sorted(products, key=lambda p: (p[0] // together, p[2], p)):
            for operand, side in (left, row), (right, column):
                if (operand, side, depth) not in loaded:
                    loaded[operand, side, depth] = self._panels[operand].read(side, depth)
            factors = loaded[left, row, depth], loaded[right, column, depth]
            totals[row, column] = emitter.add("matrix_multiply", self._unit.c, *factors, totals[row, column])
        for corner, total in totals.items():
            emitter.set(self._totals[corner], total)

    def finish(self) -> list[Node]:
        emitter = self._context.emitter
        found: dict[int, Node] = {}
        for corner, own in self._layout.items():
            total = emitter.get(self._totals[corner])
            if self._unit.is_opaque:
                found.update(zip(own, elements_of(self._context, self._unit, total), strict=True))
            else:
                found.update({register: emitter.extract(total, n) for n, register in enumerate(own)})
        for register, start in enumerate(self._late_starts):
            found[register] = emitter.op("add", start, found[register])
        return [found[register] for register in range(len(found))]
