"""Emits the loop of a tiled product.

Each operand is evaluated a slab at a time, in a layout that suits its source, and written to its panel. While one slab
is multiplied, the loads of the next are in flight. There is one buffer, with two barriers for each slab. With two
buffers and one barrier, NVIDIA's compiler makes the loop wait for its loads, and a product runs at half the speed.
Beside matrix units, a guard on each load takes registers that the totals need. So there the loop is **peeled**: the
ragged slab at the end of the depth is loaded first, ahead of the loop, which then loads only whole slabs and needs no
guards. A depth of 100 in slabs of 32 is taken in the order 96-99, 0-31, 32-63, 64-95.
"""

import math
from contextlib import ExitStack
from dataclasses import replace

from kgen.compiler.lowering import accesses
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard, both
from kgen.compiler.lowering.operands import Engine, Operand, Panel, Slot
from kgen.compiler.lowering.sweeps import name_positions, pulled_back, stretch_of
from kgen.compiler.lowering.tiles import Frame, Tile, run_length
from kgen.compiler.planning.dataflow import HEAVY, surface
from kgen.compiler.scheduling.schedule import Unfit, bits_for
from kgen.ir.index import INT_MAX, Expr, ceil_div, maximum, minimum
from kgen.ir.nodes import Node
from kgen.ir.tensor import bound_axes, spans
from kgen.ir.types import divide_up


class Slabs:
    """Adds to an engine's totals the products along its depth, less the `skipped` positions at the start."""

    def __init__(self, context: Context, node: Node, engine: Engine, frame: Frame, skipped: int) -> None:
        self._context, self._engine, self._frame = context, engine, frame
        left, right, *_ = engine.operands
        self._depth, self._over = left.depth, context.dims.of(bound_axes(node))
        span = next(iter(spans(node)), None)
        chunk = frame[self._depth] if span and span.op == "param" else left.resident
        stretch = chunk.stretch if chunk else stretch_of(context, self._depth, span, frame, together=True)
        if stretch.diverges:
            raise Unfit("threads stage a slab for each other, so they must agree on where the sum ends")
        if skipped:
            stretch = replace(stretch, start=stretch.start + skipped, length=maximum(stretch.length - skipped, 0))
        start, length = (chunk.base, Expr(chunk.size)) if chunk else (stretch.start, stretch.length)
        self._slab = max(min(context.schedule.slab, 1 << bits_for(length.high)), engine.least_slab)
        if left.resident and (right.resident or engine.least_slab > 1):
            self._slab = left.resident.size
        self._stretch, self._start, self._limits = stretch, start, chunk.limits if chunk else stretch.limits(self._slab)
        self._peels = engine.shuns_guards and not chunk
        self._starts_at_end = self._peels and bool(self._limits)
        if self._peels and not stretch.ends_evenly:
            length = maximum(minimum(length, stretch.stop - start), 0)
        self._rounds = ceil_div(length, self._slab) if length.high > self._slab or skipped else Expr(1)
        context.index.call(self._rounds, f"{self._depth}_slabs")
        self._typical = None if stretch.typical is None or chunk else math.ceil(stretch.typical / self._slab)
        self._panels: dict[Operand, Panel] = {}

    def run(self) -> None:
        """Emits the loop."""
        context, workgroup, operands = self._context, self._context.workgroup, self._engine.operands
        with ExitStack() as stack:
            stack.enter_context(context.emitter.when(context.index.condition(context.index.less(0, self._rounds))))
            for operand in operands:
                if panel := self._engine.panel(operand, self._slab):
                    self._panels[operand] = panel
                    if panel.length:
                        panel.slot = Slot(*stack.enter_context(workgroup.reserve(*panel.item, panel.length)))
            last = self._rounds - 1
            with context.emitter.phase("Load this thread's part of the first slab of each operand."):
                frames = self._fetch(self._named(last) if self._starts_at_end else Expr(0), self._limits)
            for operand in operands:
                if operand not in self._panels:
                    self._engine.hold(operand, self._frame)
            with context.emitter.phase("Stage the slabs for the other threads."):
                if self._shares:
                    workgroup.begin()
                self._write({o: self._frame for o in self._panels if o.resident} | frames)
            if last.high > 0:
                with context.repeating(divide_up(self._depth.covered, self._slab)):
                    self._loop(last if self._peels else self._rounds)
            if last.high <= 0 or self._peels:
                self._multiply(Expr(0))

    def _multiply(self, first: Expr) -> None:
        """Multiplies the slab that starts at position `first` of the depth."""
        with self._context.emitter.phase("Multiply the staged slabs into this thread's totals."):
            self._engine.multiply(self._slab, first, self._has_step)

    @property
    def _shares(self) -> bool:
        """Whether an operand passes through shared memory, so that threads must wait for each other."""
        return any(panel.length for panel in self._panels.values())

    def _has_step(self, step: Expr) -> Guard:
        """The guard that a position of the depth exists, counted from the start of a loop that is not peeled."""
        context, others = self._context, [dim for dim in self._over if dim is not self._depth]
        ends = (context.index.less(self._start + step, limit) for limit in self._limits)
        return both(*ends, *context.present(others, others, self._frame))

    def _named(self, number: Expr) -> Expr:
        """A slab's number as a variable whose range is known."""
        index = self._context.index
        index.call(number, "next_slab")
        return index.name(index.node(number), 0, min(self._rounds.high, INT_MAX // self._slab) - 1)

    def _loop(self, rounds: Expr) -> None:
        """Emits the loop, each round of which multiplies the slab in the panels and replaces it with the next.

        A peeled loop leaves the last multiplication to the code after it. Any other loop fetches its last slab twice,
        which costs less than a branch.
        """
        # NVIDIA's compiler schedules a streamed loop a fifth worse when it unrolls it.
        workgroup, rolled = self._context.workgroup, bool(self._context.schedule.streams)
        with workgroup.count(
            rounds, f"{self._depth}_slab", most=INT_MAX // self._slab, rolled=rolled, typical=self._typical
        ) as number:
            with self._context.emitter.phase("Fetch the next slabs, which arrive during the multiplication."):
                if self._peels:
                    frames = self._fetch(number if self._starts_at_end else number + 1, ())
                else:
                    frames = self._fetch(self._named(minimum(number + 1, rounds - 1)), self._limits)
            self._multiply(number * self._slab)
            with self._context.emitter.phase("Replace the staged slabs with the next."):
                if self._shares:
                    workgroup.barrier()
                self._write(frames)

    def _fetch(self, number: Expr, limits: tuple[Expr, ...]) -> dict[Operand, Frame]:
        """Starts the loads of one slab, and gives the frame in which each operand will be evaluated."""
        frames, context = {}, self._context
        for operand, panel in self._panels.items():
            if not operand.resident:
                base = self._start + number * self._slab
                tile = Tile(self._depth, panel.depth_bits, base, context.workgroup.thread, self._stretch, limits)
                frame = self._frame | {self._depth: tile, operand.side.dim: self._side(operand, panel)}
                name_positions(context, tile)
                name_positions(context, frame[operand.side.dim])
                for node in surface(operand.factors):
                    if node.op == "load":
                        accesses.fetch(context, node, frame)
                frames[operand] = frame
        return frames

    def _side(self, operand: Operand, panel: Panel) -> Tile:
        """The tile of an operand's side, in the layout that writes its panel.

        For an engine that shuns guards, rows past the end repeat the last that exist, and their totals go unused. That
        will not do for an operand with a loop in it, which may count the rows or lay them out afresh.
        """
        side = operand.side.placed(panel.side_bits)
        if not self._engine.shuns_guards or any(node.op in HEAVY for node in surface(operand.factors)):
            return side
        start, length = side.stretch.start, side.stretch.length
        along_depth, vector = operand.source(self._context)
        run = 1 if along_depth else min(vector, run_length(side.bits))
        may_be_empty = side.is_whole and length.low <= 0
        if side.limits != (start + length,) or may_be_empty or not length.divisible_by(run):
            return side
        return replace(side, limits=(), listed=pulled_back(self._context, side, run))

    def _write(self, frames: dict[Operand, Frame]) -> None:
        """Evaluates each operand in its frame, writes it to its panel, and waits for the other threads to do so."""
        for operand, frame in frames.items():
            guards = self._context.present(self._over, operand.dims, frame)
            self._panels[operand].write(operand.values(self._context, frame), guards)
        if self._shares:
            self._context.workgroup.barrier()
