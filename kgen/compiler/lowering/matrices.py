"""Multiplies tiles on cooperative matrices.

The device's probe says which element of a fragment each lane holds. Where a schedule's bits agree with that map,
a fragment is just some registers of a tile, so results and left operands never pass through memory.
"""

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.operands import Engine, Operand, Panel, Slot, deal_threads
from kgen.compiler.lowering.tiles import Frame, Tile, register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import Bits, bits_for, fragment_bits, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.target import FragmentMap, MatrixUnit
from kgen.ir.types import Fragment, carrier, f32, u32

Corner = tuple[int, int]


def _agrees(layout: FragmentMap | None, fragment: Fragment, rows: Tile, columns: Tile) -> bool:
    if layout is None:
        return False
    for side, size, tile in ("row", fragment.rows, rows), ("column", fragment.columns, columns):
        own = fragment_bits(layout, side, size)
        if tile.bits[: len(own)] != own:
            return False
    return True


def suits(unit: MatrixUnit, left: Operand, right: Operand) -> bool:
    """Whether the unit can take `left` as its first matrix."""
    if right.resident or not _agrees(unit.c_map, unit.c, left.side, right.side):
        return False
    return not left.resident or can_hold(unit, left)


def can_hold(unit: MatrixUnit, left: Operand) -> bool:
    """Whether the registers of a resident operand are whole fragments, each in the subgroup that needs it."""
    assert left.resident
    is_local = not thread_bits(left.resident.bits[bits_for(unit.a.columns) :])
    return is_local and _agrees(unit.a_map, unit.a, left.side, left.resident)


def held(context: Context, unit: MatrixUnit, left: Operand, frame: Frame, guards: list[Guard]) -> dict[Corner, Node]:
    """The fragments of a resident operand, by row and depth."""
    assert unit.a_map and left.resident
    narrow, zero = left.factors[0].args[0], context.emitter.const(0, carrier(unit.operand))
    # Making a fragment rounds, so a cast that would round first is left out.
    is_rounded = narrow.op == "cast" and narrow.args[0].type == f32 and narrow.dtype.kind == "f"
    values = left.values(context, frame, narrow.args if is_rounded else ())
    values = [context.index.masked(value, guard, zero) for value, guard in zip(values, guards, strict=True)]
    return {
        corner: context.emitter.add("matrix", unit.a, *(values[register] for register in members))
        for corner, members in _fragments(unit.a_map, unit.a, left.side.bits, left.resident.bits).items()
    }


def _fragments(layout: FragmentMap, fragment: Fragment, rows: Bits, columns: Bits) -> dict[Corner, list[int]]:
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


class _PackedPanel(Panel):
    """Rows of packed elements, each padded by one item. They lie as memory does, if that can be read in vectors."""

    def __init__(self, context: Context, unit: MatrixUnit, operand: Operand, slab: int) -> None:
        self._context, self._dtype, size = context, unit.operand, operand.side.size
        self._count = min(16 // unit.operand.itemsize, unit.c.rows, unit.c.columns, unit.a.columns)
        self.item = u32, self._count * unit.operand.itemsize // 4
        along_depth, vector = operand.source(context)
        self.along_depth = along_depth == (vector * unit.operand.itemsize >= 4)
        held = range(bits_for(self._count))
        side, depth = (size, () if self.along_depth else held), (slab, held if self.along_depth else ())
        if along_depth:
            self.depth_bits, self.side_bits = deal_threads(context, depth, side)
        else:
            self.side_bits, self.depth_bits = deal_threads(context, side, depth)
        rows, row = (size, slab) if self.along_depth else (slab, size)
        self.pitch = row // self._count + 1
        self.length = rows * self.pitch

    def address(self, side: Expr, depth: Expr) -> Expr:
        row, column = (side, depth) if self.along_depth else (depth, side)
        return row * self.pitch + column // self._count

    def write(self, slot: Slot, values: list[Node], guards: list[Guard]) -> None:
        context, emitter, per_word = self._context, self._context.emitter, 4 // self._dtype.itemsize
        sides, depths = register_offsets(self.side_bits), register_offsets(self.depth_bits)
        side, depth = (thread_offset(context.team.thread, bits) for bits in (self.side_bits, self.depth_bits))
        step = 1 if self.along_depth else len(depths)
        with emitter.when(
            context.index.condition(context.team.leads({*thread_bits(self.side_bits + self.depth_bits)}))
        ):
            for first, (row, column) in enumerate((row, column) for row in sides for column in depths):
                if (column if self.along_depth else row) % self._count == 0:
                    members = range(first, first + self._count * step, step)
                    parts = [members[n : n + per_word] for n in range(0, self._count, per_word)]
                    words = [self._word([values[r] for r in part], [guards[r] for r in part]) for part in parts]
                    address = slot.first + self.address(side + row, depth + column)
                    emitter.store(slot.arena, context.index.node(address), emitter.vector(words))

    def _word(self, values: list[Node], guards: list[Guard]) -> Node:
        context, zero = self._context, self._context.emitter.const(0, carrier(self._dtype))
        masked = [context.index.masked(value, guard, zero) for value, guard in zip(values, guards, strict=True)]
        if masked == values or len(set(guards)) > 1:
            return context.numerics.pack(masked, self._dtype)
        return context.index.masked(
            context.numerics.pack(values, self._dtype), guards[0], context.emitter.const(0, u32)
        )


class Matrices(Engine):
    def __init__(self, context: Context, node: Node, unit: MatrixUnit, left: Operand, right: Operand) -> None:
        self._context, self._node, self._unit, self._left, self._right = context, node, unit, left, right
        self._layout = _fragments(unit.c_map, unit.c, left.side.bits, right.side.bits)
        self._panels: dict[Operand, _PackedPanel] = {}
        self.held: dict[Corner, Node] = {}
        """The fragments of the left operand by row and depth, if it stays in registers."""
        self.least_slab = unit.a.columns

    def panel(self, operand: Operand, slab: int) -> Panel | None:
        if operand.resident:
            return None
        self._panels[operand] = _PackedPanel(self._context, self._unit, operand, slab)
        return self._panels[operand]

    def hold(self, operand: Operand, frame: Frame) -> None:
        if not self.held:
            guards = self._context.present([operand.depth], operand.dims, frame)
            self.held = held(self._context, self._unit, operand, frame, guards)

    def start(self, values: list[Node]) -> None:
        emitter, name = self._context.emitter, self._node.name or "total"
        self._totals = {
            corner: emitter.var(emitter.pure("matrix", self._unit.c, *(values[r] for r in members)), name)
            for corner, members in self._layout.items()
        }

    def load(self, operand: Operand, slot: Slot, side: int, depth: Expr) -> Node:
        context, panel, is_left = self._context, self._panels[operand], operand is self._left
        lanes = len(self._unit.c_map.lanes)
        subgroup = thread_offset(
            context.team.thread, [b if b is not None and b >= lanes else None for b in operand.side.bits]
        )
        index = context.index.node(slot.first + panel.address(subgroup + side, depth))
        fragment, transposed = self._unit.a if is_left else self._unit.b, panel.along_depth != is_left
        return context.emitter.add(
            "matrix_load", fragment, index, buffer=slot.arena, stride=panel.pitch, transposed=transposed
        )

    def multiply(self, places: dict[Operand, tuple[Slot, Expr]], slab: int) -> None:
        emitter = self._context.emitter
        totals = {corner: emitter.get(variable) for corner, variable in self._totals.items()}
        for depth in range(0, slab, self._unit.a.columns):
            loaded: dict[tuple[Operand, int], Node] = {}
            for row, column in sorted(totals, key=lambda corner: corner[::-1]):
                for operand, side in (self._left, row), (self._right, column):
                    if operand not in places:
                        loaded[operand, side] = self.held[side, depth]
                    elif (operand, side) not in loaded:
                        slot, first = places[operand]
                        loaded[operand, side] = self.load(operand, slot, side, first + depth)
                factors = loaded[self._left, row], loaded[self._right, column]
                totals[row, column] = emitter.add("matrix_multiply", self._unit.c, *factors, totals[row, column])
        for corner, total in totals.items():
            emitter.set(self._totals[corner], total)

    def finish(self) -> list[Node]:
        emitter, found = self._context.emitter, {}
        for corner, members in self._layout.items():
            total = emitter.get(self._totals[corner])
            found.update({register: emitter.extract(total, n) for n, register in enumerate(members)})
        return [found[register] for register in range(len(found))]
