"""Schedules for stages with matrix products.

Every product has a row and a column dimension. All row dimensions share one set of thread bits, and all column
dimensions the other, so that the result of one product lies where the next one needs it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from kgen.compiler.planning.dataflow import surface
from kgen.compiler.planning.products import Product
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import traffic
from kgen.compiler.scheduling.constraints import register_tiles, unshared_axes
from kgen.compiler.scheduling.dims import Dim, Dims, vector_length
from kgen.compiler.scheduling.hints import unmet_hints
from kgen.compiler.scheduling.matrix_tiling import MatrixTiler
from kgen.compiler.scheduling.product_model import KEPT, SUBGROUP_RECTANGLES, ProductModel, Shape
from kgen.compiler.scheduling.schedule import (
    Bits,
    Schedule,
    bits_for,
    fragment_bits,
    pinned_length,
    registers,
    thread_bits,
)
from kgen.ir.nodes import Axis, Node
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import bound_axes, fill_of


def product_schedules(state: PlanningState, stage: Stage, products: dict[Node, Product], every: bool) -> list[Schedule]:
    """The schedules on matrix units, then those on FMA, each in the order of its model.

    Where `MatrixTiler` applies, the others are there only if `every` one is asked for, to be tuned.
    """
    varying = unshared_axes(stage)

    def kind(axis: Axis) -> Hashable:
        return axis if axis in varying else tuple((axis in p.rows, axis in p.columns) for p in products.values())

    tiler = _Tiler(state, stage, Dims(state, stage, kind), products)
    units = tiler.units(products)[:1]
    found = tiler.of_whole_grid(units[0]) if units else []
    if found and not every and not state.hints:
        return found
    for candidates in (*map(tiler.with_matrices, units), tiler.with_fma()):
        timed = [(time, schedule) for schedule in candidates if (time := tiler.model.cycles(schedule)) < math.inf]
        kept, lightest = Counter[Hashable](), math.inf
        for _, schedule in sorted(timed, key=lambda pair: pair[0]):
            manner = schedule.pins, schedule.streams
            kept[manner] += 1
            is_wanted = schedule.register_bits < lightest or (state.hints and not unmet_hints(state.hints, schedule))
            if kept[manner] <= KEPT or is_wanted:
                found.append(schedule)
                lightest = min(lightest, schedule.register_bits)
    return found


class _Tiler:
    """Decides which dimension of each product is its rows, and lists the tiles that they could have."""

    def __init__(self, state: PlanningState, stage: Stage, dims: Dims, products: dict[Node, Product]) -> None:
        self.state, self.stage, self.dims = state, stage, dims
        self.fixed = register_tiles(stage, dims)
        self.chunked = set(dims.of(a for node in stage.nodes if node.op == "tiles" for a in bound_axes(node)))
        self.is_column: dict[Dim, bool] = {}
        self.shapes: list[Shape] = []
        written = traffic(state, stage.statements)
        reduced = {a for node in stage.nodes if node not in products for a in bound_axes(node)}
        for node, product in products.items():
            sides = [dims.of(side - stage.singles - stage.sampled) for side in (product.rows, product.columns)]
            if not all(sides):
                continue
            first, second = (max(side, key=lambda dim: dim.points) for side in sides)
            if first is second:
                continue  # A window has fused the two sides.
            # The columns get the low lanes, so they should be what is reduced next, or else what is stored along.
            pull = [(not reduced.isdisjoint(d.axes), sum(written[a] for a in d.axes)) for d in (first, second)]
            if self.is_column.get(first, not self.is_column.get(second, pull[1] >= pull[0])):
                first, second = second, first
            if not (
                self.is_column.get(first) or self.is_column.get(second) is False or {first, second} & {*self.fixed}
            ):
                self.is_column |= {first: False, second: True}
                depth = max(dims.of(bound_axes(node)), key=lambda d: (d in self.chunked, d.points))
                self.shapes.append(self._shape(node, product, first, second, depth))
        self.model = ProductModel(state, stage, self.shapes, self.chunked)
        self.reduces = any(not reduced.isdisjoint(dim.axes) for dim in self.is_column)
        summed = {shape.depth for shape in self.shapes if reduced.isdisjoint(shape.depth.axes)}
        self.depths = frozenset(summed - self.is_column.keys())
        self.vectors = {dim: self._takes_vectors(dim) for dim in self.is_column}

    def _shape(self, node: Node, product: Product, rows: Dim, columns: Dim, depth: Dim) -> Shape:
        left, right = product.left, product.right
        if not product.rows.issuperset(rows.axes):
            left, right = right, left
        efforts = {rows: self._effort(left, rows, depth), columns: self._effort(right, columns, depth)}
        vectors = [vector_length(self.state, self.dims, depth, surface(side)) for side in (left, right)]
        along_depth = vectors[0] >= 4 and not self.chunked, vectors[1] >= 4 and not self.chunked
        pins = columns in self.chunked and pinned_length(depth) > 0
        steps = max(len(product.joins), 1)
        return Shape(node, left, rows, columns, depth, efforts, along_depth, product.narrow_type, pins, steps)

    def _effort(self, factors: tuple[Node, ...], *dims: Dim) -> int:
        """What it costs to stage an element of an operand, where one that comes in a vector costs 1."""
        nodes = surface(factors)
        if any(vector_length(self.state, self.dims, dim, nodes) > 1 for dim in dims):
            return 1
        return 4 if any(node.op == "load" and fill_of(node) for node in nodes) else 2

    def _takes_vectors(self, dim: Dim) -> bool:
        moved = traffic(self.state, self.stage.nodes)
        return not any(moved[a] for a in dim.axes) or vector_length(self.state, self.dims, dim, self.stage.nodes) > 1

    def units(self, products: dict[Node, Product]) -> list[MatrixUnit]:
        """The matrix units that some product could use, the largest first."""
        wanted = {(product.narrow_type, node.dtype) for node, product in products.items()}
        offered = self.state.target.matrix_units if self.state.machine.matrix_lanes else ()
        usable = [unit for unit in offered if (unit.operand, unit.c.element) in wanted]
        if any(shape.depth in self.chunked for shape in self.shapes):
            # One product takes another's results. On FMA, in a unit's layout, it would lose more than the unit gains.
            usable = [unit for unit in usable if unit.a_map]
        return sorted(usable, key=lambda unit: (-unit.c.rows * unit.c.columns, -unit.a.columns))

    def _sizes(self, taken: tuple[int, int], most: int) -> Iterator[dict[Dim, int]]:
        """Each choice of register bits for the dimensions, beyond the bits `taken` on each side."""
        options = []
        for dim, side in self.is_column.items():
            top = min(max(bits_for(dim.points) - taken[side], 0), most)
            options.append(range(top + 1) if len(self.is_column) <= 3 else range(max(top - 1, 0), top + 1))
        for counts in itertools.islice(itertools.product(*options), 64):
            yield dict(zip(self.is_column, counts, strict=True))

    def _fits(self, taken: tuple[int, int], least: tuple[int, int]) -> bool:
        """Whether each side is long enough for the bits `taken` on it, or those are the `least` there can be."""
        longest = [max(bits_for(d.points) for d, s in self.is_column.items() if s == side) for side in (False, True)]
        return all(count <= max(limit, floor) for count, limit, floor in zip(taken, longest, least, strict=True))

    def _schedule(self, count: int, tiles: dict[Dim, Bits], slab: int, unit: MatrixUnit | None) -> Schedule:
        lanes = tuple(sorted(thread_bits(tiles[self.shapes[0].columns])))
        others = {dim: lanes[: bits_for(dim.points)] for dim in self.dims.inner}
        return Schedule(self.dims, 1 << count, others | tiles | self.fixed, slab, unit, self.depths)

    def of_whole_grid(self, unit: MatrixUnit) -> list[Schedule]:
        """The schedules of `MatrixTiler`. None unless all products have the same rows and columns, in the grid."""
        is_plain = len(self.is_column) == 2 and self.is_column.keys() <= set(self.dims.grid)
        if not is_plain or self.chunked or self.fixed or self.stage.ragged or unit.is_opaque:
            return []
        # A thread can hold whole vectors of what it stores, if the right operand's rows may come in any order.
        is_free = all(shape.along_depth[1] for shape in self.shapes)
        run = vector_length(self.state, self.dims, self.shapes[0].columns, self.stage.statements) if is_free else 1
        return list(
            MatrixTiler(self.state, self.stage, self.dims, self.shapes, unit).schedules(bits_for(run), self.depths)
        )

    def with_fma(self) -> Iterator[Schedule]:
        """Threads form a rectangle, with so many bits `down` the rows and `across` the columns."""
        for down, across in ((4, 4), (4, 3), (3, 4), (3, 3), (5, 3), (3, 5), (2, 4), (2, 3)):
            count = down + across
            if not self.shapes or 1 << count > self.state.target.limits.max_threads:
                continue
            if not self._fits((down, across), (3, 3)):
                continue
            # Lanes that span 4 rows and 8 columns read the least shared memory; a reduction wants its row in lanes.
            low = across if self.reduces else 3
            rows = [*range(low, min(low + 2, low + down)), *range(across + 2, count)]
            sides = rows, [bit for bit in range(count) if bit not in rows]
            for counts in self._sizes((down, across), 3):
                tiles = {}
                for dim, held in counts.items():
                    below = min(held, 2) if self.vectors[dim] else 0
                    tiles[dim] = (*registers(below), *sides[self.is_column[dim]], *registers(held - below))
                for slab in (16, 8, 32):
                    yield self._schedule(count, tiles, slab, None)

    def with_matrices(self, unit: MatrixUnit) -> Iterator[Schedule]:
        """Subgroups form such a rectangle, and the lanes of each lie as the unit's fragments do."""
        lanes, fewest_rows = unit.c_map.lanes, self.state.sizes.streamed_rows
        streams = unit.a_map and all(each.along_depth[0] and each.rows.points >= fewest_rows for each in self.shapes)
        own = fragment_bits(unit.c_map, "row", unit.c.rows), fragment_bits(unit.c_map, "column", unit.c.columns)
        for down, across in SUBGROUP_RECTANGLES:
            count = len(lanes) + down + across
            if not self.shapes or 1 << count > self.state.target.limits.max_threads:
                continue
            taken = len(own[0]) + down, len(own[1]) + across
            if not self._fits(taken, (len(own[0]), len(own[1]))) or (self.chunked and across):
                continue
            sides = range(len(lanes) + across, count), range(len(lanes), len(lanes) + across)
            for counts in self._sizes(taken, 3):
                tiles = {
                    dim: (*own[self.is_column[dim]], *registers(held), *sides[self.is_column[dim]])
                    for dim, held in counts.items()
                }
                for steps in (2, 4, 1, 8):
                    yield (plain := self._schedule(count, tiles, steps * unit.a.columns, unit))
                    if streams and steps > 1 and not across:
                        yield replace(plain, streams=1)
                    if unit.a_map and steps == 2 and any(shape.pins for shape in self.shapes):
                        yield replace(plain, pins=True)
