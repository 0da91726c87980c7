"""Lowers scans, one bit of the tile at a time.

Blocks of 1, 2, 4... positions are joined in pairs, and the second of each pair takes in the total of the first. So a
running sum of `[1, 2, 3, 4]` becomes `[1, 3] [3, 7]`, and then `[1, 3, 6, 10]`. A register bit joins blocks within a
thread, and a thread bit takes an exchange.
Absent positions come last, so they need no identity, and the user's function need not commute.

A scan that is marked `total` is used only at its last position. It joins only the totals, and gives those everywhere.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard, Value
from kgen.compiler.lowering.sweeps import chunk_tile
from kgen.compiler.lowering.tiles import Frame, thread_offset
from kgen.compiler.lowering.workgroup import State
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Bits, Unfit, thread_bits
from kgen.ir.nodes import Node
from kgen.ir.tensor import bound_axes

_Total = tuple[Guard, State]
"""The total of a block of positions, after the guard that the first of them exists."""


def scan(context: Context, node: Node, frame: Frame) -> list[Node]:
    """The registers of a scan. If it has several results, those of the first come first."""
    (dim,), emitter = context.dims.of(bound_axes(node)), context.emitter
    tile, scanner = frame[dim], _Scanner(context, node, dim)
    if tile.stretch.loose:
        raise Unfit("a scan cannot start at positions that differ within a workgroup")
    context.note_work(node, frame)
    with emitter.phase("Scan each thread's own elements, and add in the totals of the threads before it."):
        rows, totals = scanner.chunk(frame)
    if not tile.is_whole:
        with emitter.phase("Add in the total of the earlier chunks."):
            carries = emitter.recall(("carry", context.key(node, frame))) or scanner.rescan(frame, totals)
            has_earlier = context.index.less(tile.stretch.start, tile.base)
            for row, total, variables in zip(rows, totals, carries, strict=True):
                earlier = tuple(map(emitter.get, variables))
                row[:] = [scanner.after(earlier, state, has_earlier) for state in row]
                scanner.keep(variables, scanner.after(earlier, total, has_earlier))
    copies = len(tile.offsets) if "total" in node.attrs else 1
    listed = [state for row in rows for state in row * copies]
    states = context.spread(listed, scanner.dims, context.dims_of(node), frame)
    return [state[position] for position in range(len(node.body.results)) for state in states]


class _Scanner:
    """Applies the function of one scan along `dim`."""

    def __init__(self, context: Context, node: Node, dim: Dim) -> None:
        self._context, self._node, self._dim = context, node, dim
        self.dims = (*(other for other in context.dims_of(node) if other is not dim), dim)

    def combine(self, earlier: State, later: State) -> State:
        """Applies the scan's function to two states."""
        context, block = self._context, self._node.body
        known: dict[Node, Value] = dict(zip(block.params, earlier + later, strict=True))

        def value(node: Node) -> Value:
            return known[node] if node in known else context.evaluate(node, {})[0]

        for node in block.nodes:
            if node.args:
                known[node] = context.apply(node, [value(arg) for arg in node.args])
        return tuple(context.index.node(value(result)) for result in block.results)

    def choose(self, guard: Guard, yes: State, no: State) -> State:
        return tuple(self._context.index.masked(a, guard, b) for a, b in zip(yes, no, strict=True))

    def after(self, earlier: State, state: State, guard: Guard) -> State:
        """`state`, with `earlier` taken in where the guard holds."""
        return self.choose(guard, self.combine(earlier, state), state)

    def keep(self, variables: Sequence[Node], state: State) -> None:
        for variable, value in zip(variables, state, strict=True):
            self._context.emitter.set(variable, value)

    def chunk(self, frame: Frame) -> tuple[list[list[State]], list[State]]:
        """Scans each row of this chunk on its own. Returns the states of each row, and each row's total."""
        context, tile = self._context, frame[self._dim]
        operands = self._node.args[: len(self._node.body.results)]
        totals: list[State] = list(zip(*(context.nodes(value, self.dims, frame) for value in operands), strict=True))
        if "total" in self._node.attrs:
            totals = self._joined(totals, frame)
            return [[state] for state in totals], totals
        blocks = [[state] for state in totals]
        for crossed in self._steps(tile.bits):
            if not crossed:
                pairs = range(0, len(blocks), 2)
                blocks = [blocks[n] + [self.combine(totals[n], state) for state in blocks[n + 1]] for n in pairs]
                totals = [self.combine(totals[n], totals[n + 1]) for n in pairs]
                continue
            rank = thread_offset(context.workgroup.thread, crossed)
            # With a function that commutes, a shuffle's two copies need no sorting: only the partner's can be before.
            is_swap = bool(self._node.attrs["kind"]) and context.workgroup.shuffles(crossed[0])
            for n, copies in enumerate(context.workgroup.gather(totals, crossed, ordered=not is_swap)):
                before, total = copies[1 if is_swap else 0], copies[0]
                for count, copy in enumerate(copies[1:], 1):
                    before = before if is_swap else self.choose(context.index.less(count - 1, rank), total, before)
                    total = self.combine(total, copy)
                blocks[n] = [self.after(before, state, context.index.less(0, rank)) for state in blocks[n]]
                totals[n] = total
        return blocks, totals

    def _steps(self, bits: Bits) -> Iterator[tuple[int, ...]]:
        """The thread bits that each step crosses, in order. A step that joins registers crosses none."""
        for is_register, run in itertools.groupby(bits, key=lambda bit: bit is None):
            own = tuple(run)
            yield from [()] * len(own) if is_register else self._context.workgroup.rounds(thread_bits(own))

    def _joined(self, states: list[State], frame: Frame) -> list[State]:
        """The total of each row of this chunk, from the states of all registers. Absent positions are left out."""
        context = self._context
        blocks = list(zip(context.present((self._dim,), self.dims, frame), states, strict=True))
        for crossed in self._steps(frame[self._dim].bits):
            if not crossed:
                runs = [blocks[n : n + 2] for n in range(0, len(blocks), 2)]
            elif any(guard for guard, _ in blocks):
                flagged = [(context.index.holds(guard), *state) for guard, state in blocks]
                gathered = context.workgroup.gather(flagged, crossed, ordered=True)
                runs = [[((copy[0],), copy[1:]) for copy in copies] for copies in gathered]
            else:
                gathered = context.workgroup.gather([state for _, state in blocks], crossed, ordered=True)
                runs = [[((), copy) for copy in copies] for copies in gathered]
            blocks = [functools.reduce(self._join, run) for run in runs]
        return [state for _, state in blocks]

    def _join(self, earlier: _Total, later: _Total) -> _Total:
        (exists, first), (has_more, second) = earlier, later
        return exists, self.choose(has_more, self.combine(first, second), first)

    def rescan(self, frame: Frame, like: list[State]) -> list[State]:
        """Scans all earlier chunks again, where no loop carries their totals along. Returns variables with those."""
        context, tile = self._context, frame[self._dim]
        carries = [tuple(context.emitter.var(value, "carry") for value in state) for state in like]
        earlier = (tile.base - tile.stretch.start) // tile.size
        with context.workgroup.count(earlier, f"{self._dim}_earlier", tile.stretch.diverges) as number:
            _, totals = self.chunk(frame | {self._dim: chunk_tile(context, self._dim, tile.bits, tile.stretch, number)})
            for variables, total in zip(carries, totals, strict=True):
                so_far = tuple(map(context.emitter.get, variables))
                self.keep(variables, self.after(so_far, total, context.index.less(0, number)))
        return carries
