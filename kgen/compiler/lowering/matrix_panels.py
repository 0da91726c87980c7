"""The ways by which the operands of a matrix unit get from memory into fragments."""

from collections.abc import Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.fragments import agrees, members
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.operands import Operand, Panel, deal_threads
from kgen.compiler.lowering.tiles import register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import Bits, bits_for, fragment_bits, registers, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.types import DType, Fragment, carrier, u32


class StreamedPanel(Panel):
    """A left operand that goes from memory straight to the lanes that multiply it.

    A lane's elements are not neighbours along the depth, but a sum may take its terms in any order. So each lane
    loads whole vectors, and bit `n` of a position stands for bit `order[n]` of the fragments' depth.
    """

    def __init__(self, context: Context, unit: MatrixUnit, operand: Operand, slab: int) -> None:
        assert unit.a_map
        self._context, self._unit = context, unit
        self.placed = fragment_bits(unit.a_map, "column", slab)
        lowest = [n for n, bit in enumerate(self.placed) if bit is None][: bits_for(operand.source(context)[1])]
        self.order = [*lowest, *(n for n in range(len(self.placed)) if n not in lowest)]
        self.side_bits, self.depth_bits = operand.side.bits, tuple(self.placed[n] for n in self.order)
        self._members = members(unit.a_map, unit.a, self.side_bits, self.placed)
        self._words: list[Node] = []

    def write(self, values: list[Node], guards: list[Guard]) -> None:
        """The loop carries words: given fragments, NVIDIA's compiler shuffles their halves about."""
        emitter, words = self._context.emitter, _words(self._context, self._unit.operand, values, guards)
        for variable, word in zip(self._words, words, strict=False):
            emitter.set(variable, word)
        self._words = self._words or [emitter.var(word, "elements") for word in words]

    def read(self, side: int, depth: int) -> Node:
        context, dtype = self._context, self._unit.operand
        places = [divmod(register, 4 // dtype.itemsize) for register in self._members[side, depth]]
        words = {n: context.emitter.get(self._words[n]) for n in dict(places)}
        elements = [context.numerics.unpack(words[n], place, dtype) for n, place in places]
        return context.emitter.add("matrix", self._unit.a, *elements)


class PackedPanel(Panel):
    """Rows of packed elements in shared memory, each padded by one item.

    Bit `n` of a position along the depth is bit `order[n]` of its place in the panel.
    """

    def __init__(
        self, context: Context, unit: MatrixUnit, operand: Operand, fragment: Fragment, order: Sequence[int]
    ) -> None:
        self._context, self._fragment, self._order = context, fragment, order
        size, slab, lanes = operand.side.size, 1 << len(order), len(unit.c_map.lanes)
        self._subgroup_bits = [bit if bit is not None and bit >= lanes else None for bit in operand.side.bits]
        self._along_depth = _packs_depth(context, unit, operand)
        self._count = _item_length(fragment, self._along_depth)
        self.item = u32, self._count * unit.operand.itemsize // 4
        held = range(bits_for(self._count))
        side = size, () if self._along_depth else held
        depth = slab, [*held, *map(order.index, held)] if self._along_depth else ()
        if operand.source(context)[0]:
            self.depth_bits, self.side_bits = deal_threads(context, depth, side)
        else:
            self.side_bits, self.depth_bits = deal_threads(context, side, depth)
        rows, row = (size, slab) if self._along_depth else (slab, size)
        self._pitch = row // self._count + 1
        self.length = rows * self._pitch

    def _index(self, side: Expr, depth: Expr) -> Node:
        row, column = (side, depth) if self._along_depth else (depth, side)
        return self._context.index.node(self.slot.first + row * self._pitch + column // self._count)

    def write(self, values: list[Node], guards: list[Guard]) -> None:
        context, emitter = self._context, self._context.emitter
        placed = tuple(self.depth_bits[self._order.index(n)] for n in range(len(self._order)))
        side, depth = (thread_offset(context.workgroup.thread, bits) for bits in (self.side_bits, placed))
        depths = [
            sum((offset >> n & 1) << bit for n, bit in enumerate(self._order))
            for offset in register_offsets(self.depth_bits)
        ]
        points = [(row, column) for row in register_offsets(self.side_bits) for column in depths]
        items: dict[tuple[int, int], list[int]] = {}
        for register, (row, column) in sorted(enumerate(points), key=lambda pair: pair[1]):
            first = (row, column & -self._count) if self._along_depth else (row & -self._count, column)
            items.setdefault(first, []).append(register)
        with emitter.when(context.index.condition(context.workgroup.leads({*thread_bits(self.side_bits + placed)}))):
            for (row, column), own in items.items():
                words = _words(context, self._fragment.element, [values[r] for r in own], [guards[r] for r in own])
                emitter.store(self.slot.arena, self._index(side + row, depth + column), emitter.vector(words))

    def read(self, side: int, depth: int) -> Node:
        context, transposed = self._context, self._along_depth != (self._fragment.use == "a")
        index = self._index(thread_offset(context.workgroup.thread, self._subgroup_bits) + side, Expr(depth))
        return context.emitter.add(
            "matrix_load", self._fragment, index, buffer=self.slot.arena, stride=self._pitch, transposed=transposed
        )


class MatchedPanel(PackedPanel):
    """A right operand whose items run along the depth, beside a streamed one.

    Its items cannot be reordered without being taken apart. So each lane reads those that match its own vectors
    of the left operand, and makes fragments of their elements.
    """

    def __init__(self, context: Context, unit: MatrixUnit, operand: Operand, left: StreamedPanel) -> None:
        super().__init__(context, unit, operand, unit.b, range(len(left.order)))
        assert unit.b_map
        self._depths, self._columns = left.depth_bits, fragment_bits(unit.b_map, "column", unit.b.columns)
        self._members = members(unit.b_map, unit.b, left.placed, self._columns)
        # Lanes read runs of items, and the runs of neighbouring rows must fall in different banks.
        items, run = self._pitch - 1, 1 << len(thread_bits(left.depth_bits))
        self._pitch = items + (run if items > run else 0)
        self.length = operand.side.size * self._pitch

    @staticmethod
    def suits(context: Context, unit: MatrixUnit, operand: Operand, left: StreamedPanel) -> bool:
        item = registers(bits_for(_item_length(unit.b, along_depth=True)))
        columns: Bits = fragment_bits(unit.b_map, "column", unit.b.columns) if unit.b_map else ()
        is_alike = agrees(unit.b_map, unit.b, left.placed, columns)
        return is_alike and left.depth_bits[: len(item)] == item and _packs_depth(context, unit, operand)

    def read(self, side: int, depth: int) -> Node:
        context, emitter, dtype = self._context, self._context.emitter, self._fragment.element
        sides = (*self._columns, *self._subgroup_bits[len(self._columns) :])
        first_side, first_depth = (thread_offset(context.workgroup.thread, bits) for bits in (sides, self._depths))
        points = [(d, c) for d in register_offsets(self._depths) for c in register_offsets(self._columns)]
        elements = []
        for along, column in (points[register] for register in self._members[depth, 0]):
            index = self._index(first_side + side + column, first_depth + along)
            if emitter.recall(key := ("read", self, index)) is None:
                emitter.remember(key, emitter.load(self.slot.arena, index))
            word, place = divmod(along % self._count, 4 // dtype.itemsize)
            elements.append(context.numerics.unpack(emitter.extract(emitter.recall(key), word), place, dtype))
        return emitter.add("matrix", self._fragment, *elements)


def _item_length(fragment: Fragment, along_depth: bool) -> int:
    """The elements in an item of a panel. Vulkan wants a fragment's rows aligned to 16 bytes, or to their length."""
    row = fragment.columns if along_depth == (fragment.use == "a") else fragment.rows
    return min(16 // fragment.element.itemsize, row)


def _packs_depth(context: Context, unit: MatrixUnit, operand: Operand) -> bool:
    """Whether a panel's items run along the depth. They lie as memory does, if that can be read in whole words."""
    along_depth, vector = operand.source(context)
    return along_depth == (vector * unit.operand.itemsize >= 4)


def _words(context: Context, dtype: DType, values: list[Node], guards: list[Guard]) -> list[Node]:
    """Packs neighbouring values, with zeros for those whose guard fails."""
    count, zero, words = 4 // dtype.itemsize, context.emitter.const(0, carrier(dtype)), []
    for first in range(0, len(values), count):
        own, holds = values[first : first + count], guards[first : first + count]
        masked = [context.index.masked(value, guard, zero) for value, guard in zip(own, holds, strict=True)]
        if masked == own or len(set(holds)) > 1:
            words.append(context.numerics.pack(masked, dtype))
        else:
            words.append(
                context.index.masked(context.numerics.pack(own, dtype), holds[0], context.emitter.const(0, u32))
            )
    return words
