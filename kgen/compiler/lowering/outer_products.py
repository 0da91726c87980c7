"""Multiplies tiles on the ordinary arithmetic units, as unrolled outer products of vectors from shared memory.

If a thread holds 4 rows by 4 columns of totals, then for each position of the depth it loads 4 numbers of each operand
and does 16 multiply-adds.
"""

import itertools
from collections.abc import Callable
from contextlib import nullcontext

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard, Value
from kgen.compiler.lowering.operands import Engine, Operand, Panel, deal_threads
from kgen.compiler.lowering.reductions import Fold
from kgen.compiler.lowering.tiles import register_offsets, run_length, thread_offset
from kgen.compiler.numerics import ROUTINES
from kgen.compiler.scheduling.schedule import Bits, bits_for, thread_bits
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.types import DType, f32

_LONG_ROUND = 16
"""A machine that asks for rounds of fewer steps lacks the registers for more, so its driver must not join them."""
_BANK_ITEMS = 8
"""Shared memory serves this many vectors at once, if their indices differ modulo this."""

_Items = list[tuple[Expr, list[int]]]
"""The address of each item that a thread reads or writes, and the registers in it."""


class _VectorPanel(Panel):
    """An operand's slab in shared memory, with one row for each position of the depth.

    An item holds up to four positions of the side that one thread multiplies, so that it reads them in one access. Rows
    are padded, so that the threads which write them together fall in different banks.
    """

    def __init__(self, context: Context, operand: Operand, slab: int, dtype: DType) -> None:
        self._context, self._reader, size = context, operand.side.bits, operand.side.size
        self.role = operand.role
        self._packed = [n for n, bit in enumerate(self._reader) if bit is None][:2]
        self.item = dtype, 1 << len(self._packed)
        along_depth, vector = operand.source(context)
        if operand.resident:
            self.side_bits, self.depth_bits = self._reader, operand.resident.bits
        elif along_depth:
            each = size * slab // context.schedule.threads // self.item[1]
            held = range(bits_for(min(vector, each, slab)))
            self.depth_bits, self.side_bits = deal_threads(context, (slab, held), (size, self._packed))
        else:
            self.side_bits, self.depth_bits = deal_threads(context, (size, self._packed), (slab, ()))
        lanes = sum(bit < bits_for(_BANK_ITEMS) for bit in thread_bits(self.depth_bits))
        self._pitch, self._padding = size // self.item[1], _BANK_ITEMS >> lanes if lanes else 0
        self._run = run_length(self.depth_bits)
        self.length = self._row(Expr((1 << len(self.depth_bits)) - 1)).constant + self._pitch

    def _row(self, depth: Expr) -> Expr:
        """The index of the first item of the row for a position of the depth."""
        return depth * self._pitch + depth // self._run * self._padding

    def _items(self, bits: Bits) -> _Items:
        """Each item of a row that a thread holds under `bits`, and the registers in it."""
        offsets, mask = register_offsets(bits), sum(1 << n for n in self._packed)
        rest = tuple(bit for n, bit in enumerate(bits) if n not in self._packed)
        first = thread_offset(self._context.workgroup.thread, rest)
        corners = [offset for offset in offsets if not offset & mask]
        return [
            (first + item, [register for register, offset in enumerate(offsets) if offset & ~mask == corner])
            for item, corner in zip(register_offsets(rest), corners, strict=True)
        ]

    def write(self, values: list[Node], guards: list[Guard]) -> None:
        context, emitter, slot = self._context, self._context.emitter, self.slot
        zero, depths = emitter.const(0, self.item[0]), register_offsets(self.depth_bits)
        values = [context.index.masked(value, guard, zero) for value, guard in zip(values, guards, strict=True)]
        first = thread_offset(context.workgroup.thread, self.depth_bits)
        writers = context.workgroup.leads({*thread_bits(self.side_bits + self.depth_bits)})
        with emitter.when(context.index.condition(writers)):
            for item, members in self._items(self.side_bits):
                for n, depth in enumerate(depths):
                    vector = emitter.vector([values[register * len(depths) + n] for register in members])
                    emitter.store(slot.arena, context.index.node(slot.first + self._row(first + depth) + item), vector)

    def read(self, first: Expr, steps: int) -> list[_Items]:
        """The reader's items for each of so many positions of the depth."""
        items, start = self._items(self._reader), self.slot.first
        return [[(start + self._row(first + n) + item, members) for item, members in items] for n in range(steps)]


class OuterProducts(Engine):
    """The engine of the ordinary arithmetic units.

    With `joins`, each pair goes through those ops in place of a multiplication, as in a sum of `abs(a - b)`.
    """

    def __init__(self, context: Context, node: Node, left: Operand, right: Operand, joins: tuple[Node, ...]) -> None:
        self._context, self._node, self.operands, self._joins = context, node, (left, right), joins
        self._panels: dict[Operand, _VectorPanel] = {}

    def panel(self, operand: Operand, slab: int) -> Panel:
        self._panels[operand] = _VectorPanel(self._context, operand, slab, operand.factors[0].dtype)
        return self._panels[operand]

    def start(self, values: list[Node]) -> None:
        self._totals = [self._context.emitter.var(value, self._node.name or "total") for value in values]

    def multiply(self, slab: int, first: Expr, exists: Callable[[Expr], Guard]) -> None:
        context = self._context
        # A whole slab of sines would be a shader of 170,000 instructions, and unrolling saves a long step nothing.
        is_long = any(join.op in ROUTINES for join in self._joins)
        steps = 1 if is_long else min(slab, context.planning.machine.unrolled_steps)
        loop = context.workgroup.count(Expr(slab // steps), "step", rolled=steps < _LONG_ROUND)
        with loop if slab > steps else nullcontext(Expr(0)) as turn:
            starts = [turn * steps + (first if operand.resident else 0) for operand in self.operands]
            reads = [self._panels[o].read(start, steps) for o, start in zip(self.operands, starts, strict=True)]
            guards = [exists(first + turn * steps + step) if self._joins else () for step in range(steps)]
            for guard, run in itertools.groupby(zip(guards, *reads, strict=True), key=lambda step: step[0]):
                with context.emitter.when(context.index.condition(guard)):
                    self._take_steps([step[1:] for step in run])

    def _take_steps(self, steps: list[tuple[_Items, _Items]]) -> None:
        """Adds one outer product for each step, given the items of its two operands."""
        totals = self.finish()
        for items in steps:
            rows, columns = (self._load(operand, own) for operand, own in zip(self.operands, items, strict=True))
            for row, a in enumerate(rows):
                places = list(enumerate(columns, row * len(columns)))
                # Back and forth, so that each product shares an operand with the one before it.
                for n, b in reversed(places) if row % 2 else places:
                    totals[n] = self._added(a, b, totals[n])
        for variable, total in zip(self._totals, totals, strict=True):
            self._context.emitter.set(variable, total)

    def _added(self, a: Node, b: Node, total: Node) -> Node:
        """A total with the term of one pair added in."""
        context, emitter = self._context, self._context.emitter
        if self._joins:
            known: dict[Node, Value] = {self.operands[0].factors[0]: a, self.operands[1].factors[0]: b}
            for join in self._joins:
                known[join] = context.apply(join, [known.get(arg) or context.evaluate(arg, {})[0] for arg in join.args])
            return Fold(context, self._node).combine((total,), (context.index.node(known[self._joins[-1]]),))[0]
        if self._node.type == f32:
            return emitter.add("fma", f32, a, b, total)
        return emitter.op("add", total, emitter.op("mul", a, b))

    def _load(self, operand: Operand, items: _Items) -> list[Node]:
        emitter, panel, found = self._context.emitter, self._panels[operand], {}
        for address, members in items:
            vector = emitter.load(panel.slot.arena, self._context.index.node(address), role=panel.role)
            found.update({register: emitter.extract(vector, n) for n, register in enumerate(members)})
        return [found[register] for register in range(len(found))]

    def finish(self) -> list[Node]:
        return list(map(self._context.emitter.get, self._totals))
