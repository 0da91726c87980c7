"""Evaluates a sum of products as a product of tiles.

This module finds the two operands in the current frame, and picks an engine: `matrices` for matrix units, or else
`outer_products`. `slabs` then emits the loop that feeds the engine. Where the frame has no tile of rows by columns, the
sum is evaluated as an ordinary reduction.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kgen.compiler.lowering import matrices, reductions
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Value
from kgen.compiler.lowering.operands import Engine, Operand
from kgen.compiler.lowering.outer_products import OuterProducts
from kgen.compiler.lowering.slabs import Slabs
from kgen.compiler.lowering.sweeps import Sweep, chunk_tile
from kgen.compiler.lowering.tiles import Frame, Stretch
from kgen.compiler.planning.dataflow import HEAVY, cone, surface
from kgen.compiler.planning.products import Product, are_siblings, find_contraction
from kgen.compiler.scheduling.dims import length_of
from kgen.compiler.scheduling.schedule import Unfit, fragment_bits, pinned_length
from kgen.ir.index import Expr, minimum
from kgen.ir.nodes import Node, walk
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import bound_axes, spans


def claim_products(context: Context) -> None:
    """Registers handlers for the stage's products, if the schedule tiles them.

    It must run before any code is emitted.
    """
    if not context.schedule.slab:
        return
    nodes = context.stage.nodes
    products = {node: product for node in nodes if (product := find_contraction(context.planning, node))}
    for node, product in products.items():
        context.special[node] = evaluator = _Evaluator(node, product)
        evaluator.siblings = [_Evaluator(*other) for other in products.items() if are_siblings(nodes, node, other[0])]
        if context.schedule.pins:
            for loop in nodes:
                if loop.op == "tiles" and node in loop.body.nodes:
                    context.preludes.setdefault(loop, []).append(evaluator.pin)
    if products:
        _claim_running_sums(context, products)


def _claim_running_sums(context: Context, products: dict[Node, Product]) -> None:
    """Handles `carried + product` as one product whose totals start from the carried value, which saves registers."""
    nodes = context.stage.nodes
    uses = Counter(arg for node in nodes for arg in (*node.args, *(node.block.results if node.block else ())))
    for node in nodes:
        if node.op != "add":
            continue
        for total, addend in node.args, node.args[::-1]:
            is_plain_product = total in products and not products[total].joins
            is_carried = any(each.op == "param" and each.axes == node.axes for each in surface([addend]))
            if is_plain_product and is_carried and uses[total] == 1 and total.axes == node.axes:
                context.special[node] = _Evaluator(total, products[total], addend)


class _Evaluator:
    """The handler of one product. With an `addend`, it gives their sum, and starts its totals from that."""

    def __init__(self, node: Node, product: Product, addend: Node | None = None) -> None:
        self.node, self.product, self.addend = node, product, addend
        self.siblings: list[_Evaluator] = []
        """Other products that may share this one's left operand, and so its loop."""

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
        engine, nodes = self._engine(context, frame, *operands)
        left, right, *_ = engine.operands
        order = (*(dim for dim in dims if frame[dim].size == 1), left.side.dim, right.side.dim)
        identities = list(reductions.Fold(context, self.node).identity) * context.count(order, frame)
        # A resident operand is evaluated here, ahead of the loop, where its value stays in scope.
        for operand in left, right:
            if operand.resident:
                operand.values(context, frame)
        totals = context.nodes(self.addend, order, frame) if self.addend else identities
        skipped = 0
        unit, pinned = context.schedule.unit, context.emitter.recall(("pinned", self.node, left.side))
        if unit and pinned and isinstance(engine, matrices.Matrices):
            # The start of the depth is in registers already. The loop below adds only what lies beyond it.
            tile, held = pinned
            first = replace(left, resident=tile)
            totals = self._sum(
                context, matrices.Matrices(context, self.node, unit, first, [right], held), totals, frame
            )
            skipped = tile.size
        if not skipped or length_of(left.depth.axes).high > skipped:
            totals = self._sum(context, engine, totals, frame, skipped)
        # The totals of the siblings follow this product's own.
        count = len(identities)
        for number, node in enumerate(nodes):
            context.note_work(node, frame)
            if number:
                context.define(node, frame, context.spread(totals[number * count :][:count], order, dims, frame))
        return context.spread(totals[:count], order, dims, frame)

    def _sum(self, context: Context, engine: Engine, totals: list[Node], frame: Frame, skipped: int = 0) -> list[Node]:
        """Adds the product to `totals`, leaving out the first `skipped` positions of the depth.

        Summed dimensions other than the depth become loops around the loop over slabs.
        """
        engine.start(totals)
        others = [dim for dim in context.dims.of(bound_axes(self.node)) if dim is not engine.operands[0].depth]
        context.hoist(self.node.args[:1], frame, [dim for dim, tile in frame.items() if tile.size > 1])
        with Sweep(context, others, (), frame, context.dims_of(self.node), serial=True).run([]) as inner:
            Slabs(context, self.node, engine, inner, skipped).run()
        return engine.finish()

    def pin(self, context: Context, loop: Node, frame: Frame) -> None:
        """Ahead of a `tiles` loop, loads as fragments the operand that is the same for every chunk.

        The queries of attention are such an operand. Where the length of the depth is a uniform, as much is loaded as
        is typical, and any more is loaded again for each chunk.
        """
        unit, over = context.schedule.unit, context.dims.of(bound_axes(self.node))
        if not (unit and unit.a_map and self._takes(unit)) or spans(self.node) or len(over) > 1:
            return
        (depth,), changing = over, {*loop.body.params, *(n for n in walk(loop.body) if n.block or n.op == "reduce")}
        for factors in self.product.left, self.product.right:
            dims = [dim for dim in context.dims_of(factors[0]) if dim is not depth]
            sides = [frame[dim] for dim in dims if dim in frame and frame[dim].size > 1]
            if len(sides) == 1 and all(dim in frame for dim in dims) and changing.isdisjoint(cone(factors)):
                bits = fragment_bits(unit.a_map, "column", max(pinned_length(depth), unit.a.columns))
                length = minimum(length_of(depth.axes), 1 << len(bits))
                tile = chunk_tile(context, depth, bits, Stretch(Expr(0), length, length), None)
                thin = (dim for dim in dims if dim is not sides[0].dim)
                operand = Operand(factors, sides[0], depth, (*thin, sides[0].dim, depth), tile)
                if pinned_length(depth) and matrices.can_hold(unit, operand):
                    inner = frame | {depth: tile}
                    held = matrices.held(context, unit, operand, inner, context.present(over, operand.dims, inner))
                    context.emitter.remember(("pinned", self.node, sides[0]), (tile, held))

    def _takes(self, unit: MatrixUnit) -> bool:
        """Whether a matrix unit has this product's types."""
        return (self.product.narrow_type, self.node.dtype) == (unit.operand, unit.c.element)

    def _operands(self, context: Context, frame: Frame) -> tuple[Operand, Operand] | None:
        """The left and the right operand, or None if the frame has no tile of rows by columns here."""
        dims, over, limits = context.dims_of(self.node), context.dims.of(bound_axes(self.node)), spans(self.node)
        wide = [dim for dim in dims if frame[dim].size > 1]
        sides = [
            [dim for dim in wide if side.issuperset(dim.axes)] for side in (self.product.rows, self.product.columns)
        ]
        if len(wide) != 2 or not all(sides) or len(limits) > 1 or any(frame[dim].listed for dim in wide):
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

    def _sharing_left(self, context: Context, frame: Frame, left: Operand) -> dict[Node, Operand]:
        """The siblings still to be evaluated that have the same left operand, each with its right one."""
        found = {}
        for sibling in (each for each in self.siblings if not context.is_known(each.node, frame)):
            pair = sibling._operands(context, frame)
            for shared, own in (pair, pair[::-1]) if pair and context.schedule.unit else ():
                if shared.factors == left.factors and shared.side is left.side:
                    found[sibling.node] = own
        return found

    def _engine(self, context: Context, frame: Frame, left: Operand, right: Operand) -> tuple[Engine, list[Node]]:
        """Picks an engine for this product. Also returns the products that the engine gives, with this one first."""
        unit = context.schedule.unit
        if unit and self._takes(unit):
            chunk = spans(self.node) and spans(self.node)[0].op == "param"
            is_deep = not chunk or 1 << len(context.schedule.tiles.get(left.depth, ())) >= unit.a.columns
            for pair in (left, right), (right, left):
                if is_deep and matrices.suits(context, unit, *pair):
                    rights = {self.node: pair[1]} | self._sharing_left(context, frame, pair[0])
                    return matrices.Matrices(context, self.node, unit, pair[0], [*rights.values()]), [*rights]
        if context.schedule.trimmed:
            raise Unfit("only matrix units take a trimmed tile")
        return OuterProducts(context, self.node, left, right, self.product.joins), [self.node]
