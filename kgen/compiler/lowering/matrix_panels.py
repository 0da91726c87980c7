"""The three ways by which an operand of a matrix unit gets from memory into fragments.

A `PackedPanel` goes through shared memory, and is read by the unit's own load. It works for any operand. A
`StreamedPanel` skips shared memory. A `MatchedPanel` goes through shared memory, but each lane reads its own elements.
Each takes two permutations, as `fragments` describes them: `sides` orders the operand's rows or columns, and `depths`
orders the positions of the sum.
"""

import itertools

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.fragments import Permutation, agrees, members
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.operands import Operand, Panel, deal_threads
from kgen.compiler.lowering.tiles import register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import Bits, bits_for, fragment_bits, registers, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.target import MatrixUnit
from kgen.ir.types import DType, Fragment, carrier, u32


class StreamedPanel(Panel):
    """An operand that goes from memory straight to the lanes that multiply it."""

    def __init__(
        self,
        context: Context,
        unit: MatrixUnit,
        operand: Operand,
        sides: Permutation,
        depths: Permutation,
        is_left: bool,
    ) -> None:
        assert unit.a_map
        self._context, self._fragment = context, unit.a if is_left else unit.b
        placed, size = placed_depth(context, unit, len(depths.order)), operand.side.size
        self.depth_bits = depths.positioned(placed)
        if is_left:
            self.side_bits = operand.side.bits
            self._members = members(unit.a_map, unit.a, self.side_bits, placed, (size, None))
        else:
            assert unit.b_map
            columns = fragment_bits(unit.b_map, "column", unit.b.columns)
            columns += sides.placed(operand.side.bits)[len(columns) :]
            self.side_bits = sides.positioned(columns)
            # Values come by column and then by depth, and a fragment's rows are its depth.
            given = [sides.place(offset) for offset in register_offsets(self.side_bits, size)]
            numbers = [given.index(place) for place in register_offsets(columns, size)]
            length = len(register_offsets(placed))
            self._members = {
                (column, depth): [numbers[n % len(numbers)] * length + n // len(numbers) for n in own]
                for (depth, column), own in members(unit.b_map, unit.b, placed, columns, (None, size)).items()
            }
        self._words: list[Node] = []

    def write(self, values: list[Node], guards: list[Guard]) -> None:
        """Keeps a slab in variables, as packed words.

        The loop carries words and not fragments, since NVIDIA's compiler would shuffle the halves of fragments about.
        """
        emitter, words = self._context.emitter, _words(self._context, self._fragment.element, values, guards)
        for variable, word in zip(self._words, words, strict=False):
            emitter.set(variable, word)
        self._words = self._words or [emitter.var(word, "elements") for word in words]

    def read(self, side: int, depth: int) -> Node:
        """The fragment that starts at these places along the side and the depth."""
        context, dtype = self._context, self._fragment.element
        places = [divmod(register, 4 // dtype.itemsize) for register in self._members[side, depth]]
        words = {n: context.emitter.get(self._words[n]) for n in dict(places)}
        elements = [context.numerics.unpack(words[n], place, dtype) for n, place in places]
        return context.emitter.add("matrix", self._fragment, *elements)


class PackedPanel(Panel):
    """An operand's slab in shared memory, as rows of packed elements. Each position lies at its place.

    Each row is padded by one item, so that neighbouring rows start in different banks.
    """

    def __init__(
        self,
        context: Context,
        unit: MatrixUnit,
        operand: Operand,
        sides: Permutation,
        depths: Permutation,
        is_left: bool,
    ) -> None:
        self._context, self._fragment = context, unit.a if is_left else unit.b
        self._sides, self._depths, self._size = sides, depths, operand.side.size
        size, slab, lanes = self._size, 1 << len(depths.order), len(unit.c_map.lanes)
        placed = sides.placed(operand.side.bits)
        self._subgroup_bits = [bit if bit is not None and bit >= lanes else None for bit in placed]
        slices = context.schedule.slices
        self._slice_bits = (*registers(len(depths.order) - len(slices)), *slices)
        self._along_depth = _packs_depth(context, unit, operand) or not sides.is_identity
        self._per_item = _item_length(self._fragment, self._along_depth)
        self.item = u32, self._per_item * unit.operand.itemsize // 4
        held = range(bits_for(self._per_item))
        # Only register bits may tell apart the positions that a trimmed tile lacks.
        top = range(len(placed) - 2, len(placed)) if operand.side.trimmed else ()
        side = size, [*top] if self._along_depth else [*top, *held]
        depth = slab, [*held, *map(depths.order.index, held)] if self._along_depth else ()
        if operand.source(context)[0]:
            self.depth_bits, side_bits = deal_threads(context, depth, side)
            self.side_bits = sides.positioned(side_bits)
        else:
            self.side_bits, self.depth_bits = deal_threads(context, side, depth)
        rows, row = (size, slab) if self._along_depth else (slab, size)
        self._pitch = row // self._per_item + 1
        self.length = rows * self._pitch

    def _index(self, side: Expr, depth: Expr) -> Node:
        """The index, in the shared array, of the item that holds one element."""
        row, column = (side, depth) if self._along_depth else (depth, side)
        return self._context.index.node(self.slot.first + row * self._pitch + column // self._per_item)

    def write(self, values: list[Node], guards: list[Guard]) -> None:
        context, emitter = self._context, self._context.emitter
        placed = self._sides.placed(self.side_bits), self._depths.placed(self.depth_bits)
        side, depth = (thread_offset(context.workgroup.thread, bits) for bits in placed)
        rows = map(self._sides.place, register_offsets(self.side_bits, self._size))
        points = itertools.product(rows, map(self._depths.place, register_offsets(self.depth_bits)))
        items: dict[tuple[int, int], list[int]] = {}
        for register, (row, column) in sorted(enumerate(points), key=lambda pair: pair[1]):
            if self._along_depth:
                first = row, column - column % self._per_item
            else:
                first = row - row % self._per_item, column
            items.setdefault(first, []).append(register)
        writers = context.workgroup.leads({*thread_bits(self.side_bits + self.depth_bits)})
        with emitter.when(context.index.condition(writers)):
            for (row, column), own in items.items():
                words = _words(context, self._fragment.element, [values[r] for r in own], [guards[r] for r in own])
                emitter.store(self.slot.arena, self._index(side + row, depth + column), emitter.vector(words))

    def read(self, side: int, depth: int) -> Node:
        """Loads the fragment that starts at these places along the side and the depth, within this subgroup's part."""
        context, transposed = self._context, self._along_depth != (self._fragment.use == "a")
        firsts = [thread_offset(context.workgroup.thread, bits) for bits in (self._subgroup_bits, self._slice_bits)]
        index = self._index(firsts[0] + side, firsts[1] + depth)
        return context.emitter.add(
            "matrix_load", self._fragment, index, buffer=self.slot.arena, stride=self._pitch, transposed=transposed
        )


class MatchedPanel(PackedPanel):
    """A right operand whose items run along the depth, beside a streamed left operand.

    Streaming reorders the depth, and these items cannot be reordered without being taken apart. So each lane reads
    those that match its own vectors of the left operand, and makes fragments of their elements.
    """

    def __init__(
        self, context: Context, unit: MatrixUnit, operand: Operand, sides: Permutation, depths: Permutation
    ) -> None:
        super().__init__(context, unit, operand, sides, Permutation(sorted(depths.order)), is_left=False)
        assert unit.b_map
        placed = placed_depth(context, unit, len(depths.order))
        self._read_bits, self._columns = depths.positioned(placed), fragment_bits(unit.b_map, "column", unit.b.columns)
        self._members = members(unit.b_map, unit.b, placed, self._columns)
        # Lanes read runs of items, and the runs of neighbouring rows must fall in different banks.
        items, run = self._pitch - 1, 1 << (len(thread_bits(placed)) - len(context.schedule.slices))
        self._pitch = items + (run if items > run else 0)
        self.length = operand.side.size * self._pitch

    @staticmethod
    def suits(context: Context, unit: MatrixUnit, operand: Operand, left: Panel) -> bool:
        """Whether an operand can have such a panel, given the `left` operand's."""
        item = registers(bits_for(_item_length(unit.b, along_depth=True)))
        return shares_depth(unit) and left.depth_bits[: len(item)] == item and _packs_depth(context, unit, operand)

    def read(self, side: int, depth: int) -> Node:
        context, emitter, dtype = self._context, self._context.emitter, self._fragment.element
        sides = (*self._columns, *self._subgroup_bits[len(self._columns) :])
        first_side, first_depth = (thread_offset(context.workgroup.thread, bits) for bits in (sides, self._read_bits))
        points = [(d, c) for d in register_offsets(self._read_bits) for c in register_offsets(self._columns)]
        elements = []
        for along, column in (points[register] for register in self._members[depth, 0]):
            index = self._index(first_side + side + column, first_depth + along)
            if emitter.recall(key := ("read", self, index)) is None:
                emitter.remember(key, emitter.load(self.slot.arena, index))
            word, place = divmod(along % self._per_item, 4 // dtype.itemsize)
            elements.append(context.numerics.unpack(emitter.extract(emitter.recall(key), word), place, dtype))
        return emitter.add("matrix", self._fragment, *elements)


def placed_depth(context: Context, unit: MatrixUnit, slab_bits: int) -> Bits:
    """The bits of the places in a slab, as the left operand's fragments hold them."""
    assert unit.a_map
    slices = context.schedule.slices
    return (*fragment_bits(unit.a_map, "column", 1 << (slab_bits - len(slices))), *slices)


def streaming_order(context: Context, unit: MatrixUnit, left: Operand, slab: int) -> Permutation:
    """The order of a slab in which each lane's elements of the left operand are whole vectors in memory."""
    placed = placed_depth(context, unit, bits_for(slab))
    lowest = [n for n, bit in enumerate(placed) if bit is None][: bits_for(left.source(context)[1])]
    return Permutation([*lowest, *(n for n in range(len(placed)) if n not in lowest)])


def shares_depth(unit: MatrixUnit) -> bool:
    """Whether a lane holds the same positions of the depth in the fragments of both operands."""
    if not (unit.a_map and unit.b_map):
        return False
    depths = fragment_bits(unit.a_map, "column", unit.a.columns)
    return agrees(unit.b_map, unit.b, depths, fragment_bits(unit.b_map, "column", unit.b.columns))


def _item_length(fragment: Fragment, along_depth: bool) -> int:
    """The elements in an item of a panel. Vulkan wants a fragment's rows aligned to 16 bytes, or to their length."""
    row = fragment.columns if along_depth == (fragment.use == "a") else fragment.rows
    return min(16 // fragment.element.itemsize, row)


def _packs_depth(context: Context, unit: MatrixUnit, operand: Operand) -> bool:
    """Whether a panel's items run along the depth, and not along the side.

    They run the way that the operand is contiguous in memory if it can be read in whole words, and otherwise across it.
    """
    along_depth, vector = operand.source(context)
    return along_depth == (vector * unit.operand.itemsize >= 4)


def _words(context: Context, dtype: DType, values: list[Node], guards: list[Guard]) -> list[Node]:
    """Packs neighbouring values into words, with zeros for those whose guard fails."""
    count, zero, words = 4 // dtype.itemsize, context.emitter.const(0, carrier(dtype)), []
    for first in range(0, len(values), count):
        own, holds = values[first : first + count], guards[first : first + count]
        masked = [context.index.masked(value, guard, zero) for value, guard in zip(own, holds, strict=True)]
        if masked == own or len(set(holds)) > 1:
            words.append(context.numerics.pack(masked, dtype))
        else:
            # With one guard for them all, it is cheaper to mask the word.
            word = context.numerics.pack(own, dtype)
            words.append(context.index.masked(word, holds[0], context.emitter.const(0, u32)))
    return words
