"""A sum of products as a tiled matrix product.

Each operand is evaluated a slab at a time, in a layout that suits its source, and written to shared memory. While
one slab is multiplied, the loads of the next are in flight. There is one buffer and two barriers a slab: with two
buffers and one barrier, NVIDIA's compiler moves the loads down to their use, and a product runs a fifth slower.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from kgen.compiler.lowering import accesses, matrices, reductions
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Value
from kgen.compiler.lowering.operands import Engine, Operand, Panel, Slot
from kgen.compiler.lowering.outer_products import OuterProducts
from kgen.compiler.lowering.sweeps import Sweep, chunk_tile, stretch_of
from kgen.compiler.lowering.tiles import Frame, Tile
from kgen.compiler.planning.graph import HEAVY, cone, surface
from kgen.compiler.planning.products import Product, find_product
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import PINNED_DEPTH, Unfit, bits_for, fragment_bits
from kgen.ir.index import INT_MAX, Expr, ceil_div, minimum
from kgen.ir.nodes import Node, walk
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import bound_axes, spans


def claim_products(context: Context) -> None:
    """Takes over the evaluation of the stage's products, and of sums that can be a product's first value."""
    nodes = context.stage.nodes
    found = {node: product for node in nodes if context.schedule.slab and (product := find_product(context.work, node))}
    uses = Counter(arg for node in nodes for arg in (*node.args, *(node.block.results if node.block else ())))
    for node, product in found.items():
        context.special[node] = evaluator = _Evaluator(node, product)
        for loop in nodes if context.schedule.pins else ():
            if loop.op == "tiles" and node in loop.body.nodes:
                context.preludes.setdefault(loop, []).append(evaluator.pin)
    for node in nodes if found else ():
        for total, other in (node.args, node.args[::-1]) if node.op == "add" else ():
            is_carried = any(n.op == "param" and n.axes == node.axes for n in surface([other]))
            if total in found and uses[total] == 1 and total.axes == node.axes and is_carried:
                context.special[node] = _Evaluator(total, found[total], other)


class _Evaluator:
    def __init__(self, node: Node, product: Product, addend: Node | None = None) -> None:
        self.node, self.product, self.addend = node, product, addend

    def __call__(self, context: Context, asked: Node, frame: Frame) -> Sequence[Value]:
        dims = context.dims_of(self.node)
        operands = self._operands(context, frame)
        if operands is None:
            totals = reductions.reduce(context, self.node, frame)
            if self.addend is None:
                return totals
            return [
                context.apply(asked, pair)
                for pair in zip(totals, context.values(self.addend, dims, frame), strict=True)
            ]
        engine, (left, right) = self._engine(context, *operands)
        order = (*(dim for dim in dims if frame[dim].size == 1), left.side.dim, right.side.dim)
        zeros = [context.emitter.const(0, self.node.dtype)] * context.count(order, frame)
        for operand in left, right:
            if operand.resident:
                operand.values(context, frame)
        if isinstance(engine, matrices.Matrices) and (
            pinned := context.emitter.recall(("pinned", self.node, left.side))
        ):
            left.resident, engine.held = pinned
        engine.start(context.nodes(self.addend, order, frame) if self.addend else zeros)
        others = [dim for dim in context.dims.of(bound_axes(self.node)) if dim is not left.depth]
        narrow = {dim: tile for dim, tile in frame.items() if tile.size == 1}
        context.hoist(self.node.args[:1], narrow)
        with Sweep(context, others, (), frame, dims, serial=True).run([]) as inner:
            _Pipeline(context, self.node, engine, (left, right), inner).run()
        return context.spread(engine.finish(), order, dims, frame)

    def pin(self, context: Context, loop: Node, frame: Frame) -> None:
        """Ahead of a `tiles` loop, loads as fragments the operand that is the same for every chunk."""
        unit, over = context.schedule.unit, context.dims.of(bound_axes(self.node))
        if not (unit and unit.a_map and self._takes(unit)) or spans(self.node) or len(over) > 1:
            return
        (depth,), changing = over, {*loop.body.params, *(n for n in walk(loop.body) if n.block or n.op == "reduce")}
        for factors in self.product.left, self.product.right:
            dims = [dim for dim in context.dims_of(factors[0]) if dim is not depth]
            sides = [frame[dim] for dim in dims if dim in frame and frame[dim].size > 1]
            if len(sides) == 1 and all(dim in frame for dim in dims) and changing.isdisjoint(cone(factors)):
                stretch = stretch_of(context, depth, None, frame, together=True)
                bits = fragment_bits(unit.a_map, "column", max(stretch.length.high, unit.a.columns))
                tile = chunk_tile(context, depth, bits, stretch, None)
                thin = (dim for dim in dims if dim is not sides[0].dim)
                operand = Operand(factors, sides[0], depth, (*thin, sides[0].dim, depth), tile)
                if tile.size <= PINNED_DEPTH and matrices.can_hold(unit, operand):
                    inner = frame | {depth: tile}
                    held = matrices.held(context, unit, operand, inner, context.present(over, operand.dims, inner))
                    context.emitter.remember(("pinned", self.node, sides[0]), (tile, held))

    def _takes(self, unit: MatrixUnit) -> bool:
        return (self.product.narrow_type, self.node.dtype) == (unit.operand, unit.c.element)

    def _operands(self, context: Context, frame: Frame) -> tuple[Operand, Operand] | None:
        """None if the frame has no tile of rows by columns here."""
        dims, over, limits = context.dims_of(self.node), context.dims.of(bound_axes(self.node)), spans(self.node)
        wide = [dim for dim in dims if frame[dim].size > 1]
        sides = [
            [dim for dim in wide if side.issuperset(dim.axes)] for side in (self.product.rows, self.product.columns)
        ]
        if len(wide) != 2 or not all(sides) or len(limits) > 1:
            return None
        depth = context.dims.holding[limits[0].attrs["over"][0]] if limits else max(over, key=lambda dim: dim.points)
        chunk = frame[depth] if limits and limits[0].op == "param" else None
        if limits and set(wide) <= set(context.dims_of(limits[0])):
            return None
        operands = []
        for factors, (side,) in zip((self.product.left, self.product.right), sides, strict=True):
            held = {n.op for n in surface(factors) if any(d in (side, depth) for d in context.dims_of(n))}
            is_resident = bool(chunk and len(over) == 1 and held & {"param", *HEAVY})
            if "param" in held and not is_resident:
                return None
            thin = [dim for dim in (*dims, *over) if dim not in (*wide, depth)]
            operands.append(Operand(factors, frame[side], depth, (*thin, side, depth), chunk if is_resident else None))
        return operands[0], operands[1]

    def _engine(self, context: Context, left: Operand, right: Operand) -> tuple[Engine, tuple[Operand, Operand]]:
        unit = context.schedule.unit
        if unit and self._takes(unit):
            chunk = spans(self.node) and spans(self.node)[0].op == "param"
            is_deep = not chunk or 1 << len(context.schedule.tiles.get(left.depth, ())) >= unit.a.columns
            for pair in (left, right), (right, left):
                if is_deep and matrices.suits(unit, *pair):
                    return matrices.Matrices(context, self.node, unit, *pair), pair
        return OuterProducts(context, self.node, left, right), (left, right)


class _Pipeline:
    def __init__(self, context: Context, node: Node, engine: Engine, operands: Sequence[Operand], frame: Frame) -> None:
        self.context, self.engine, self.operands, self.frame = context, engine, operands, frame
        self.depth: Dim = operands[0].depth
        self.over = context.dims.of(bound_axes(node))
        span = next(iter(spans(node)), None)
        chunk = frame[self.depth] if span and span.op == "param" else None
        self.stretch = chunk.stretch if chunk else stretch_of(context, self.depth, span, frame, together=True)
        if self.stretch.diverges:
            raise Unfit("threads stage a slab for each other, so they must agree on where the sum ends")
        self.start, length = (chunk.base, Expr(chunk.size)) if chunk else (self.stretch.start, self.stretch.length)
        self.slab = max(min(context.schedule.slab, 1 << bits_for(length.high)), engine.least_slab)
        held = operands[0].resident
        if held and (operands[1].resident or engine.least_slab > 1):
            self.slab = held.size
        self.limits = chunk.limits if chunk else self.stretch.limits(self.slab)
        self.rounds = ceil_div(length, self.slab) if length.high > self.slab else Expr(1)
        self.panels: dict[Operand, Panel] = {}
        self.slots: dict[Operand, Slot] = {}

    def run(self) -> None:
        context, team = self.context, self.context.team
        with ExitStack() as stack:
            stack.enter_context(context.emitter.when(context.index.condition(context.index.less(0, self.rounds))))
            for operand in self.operands:
                if panel := self.engine.panel(operand, self.slab):
                    self.panels[operand] = panel
                    self.slots[operand] = Slot(*stack.enter_context(team.reserve(*panel.item, panel.length)))
            frames = self._fetch(Expr(0))
            for operand in self.operands:
                if operand not in self.panels:
                    self.engine.hold(operand, self.frame)
            team.begin()
            self._write({o: self.frame for o in self.panels if o.resident} | frames)
            team.barrier()
            if self.rounds == 1:
                self._multiply(Expr(0))
                return
            with team.count(self.rounds, f"{self.depth}_slab", self.stretch.diverges, INT_MAX // self.slab) as number:
                self._round(number)

    def _round(self, number: Expr) -> None:
        """The last round fetches its own slab again, which costs less than a branch around the loads."""
        context, team = self.context, self.context.team
        ahead = context.index.node(minimum(number + 1, self.rounds - 1))
        frames = self._fetch(context.index.name(ahead, 0, number.high))
        self._multiply(number)
        team.barrier()
        self._write(frames)
        team.barrier()

    def _fetch(self, number: Expr) -> dict[Operand, Frame]:
        frames = {}
        for operand, panel in self.panels.items():
            if not operand.resident:
                base, thread = self.start + number * self.slab, self.context.team.thread
                tile = Tile(self.depth, panel.depth_bits, base, thread, self.stretch, self.limits)
                frame = self.frame | {self.depth: tile, operand.side.dim: operand.side.placed(panel.side_bits)}
                for node in surface(operand.factors):
                    if node.op == "load":
                        accesses.fetch(self.context, node, frame)
                frames[operand] = frame
        return frames

    def _write(self, frames: dict[Operand, Frame]) -> None:
        for operand, frame in frames.items():
            guards = self.context.present(self.over, operand.dims, frame)
            self.panels[operand].write(self.slots[operand], operand.values(self.context, frame), guards)

    def _multiply(self, number: Expr) -> None:
        places = {o: (self.slots[o], number * self.slab if o.resident else Expr(0)) for o in self.panels}
        self.engine.multiply(places, self.slab)
