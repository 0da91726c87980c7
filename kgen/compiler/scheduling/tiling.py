"""Schedules for stages with matrix products.

Every product has a row dimension and a column dimension. All row dimensions share one set of thread bits, and all
column dimensions the other, so that the result of one product lies where the next one needs it, as in attention.

This file lists the candidates, and `product_model.py` ranks them. Plain products on matrix units have a finer search of
their own, in `matrix_tiling.py`.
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
from kgen.compiler.scheduling.product_model import KEPT, SUBGROUP_RECTANGLES, ProductModel, TiledProduct
from kgen.compiler.scheduling.schedule import (
    VECTOR_BITS,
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

_FMA_RECTANGLES = (4, 4), (4, 3), (3, 4), (3, 3), (5, 3), (3, 5), (2, 4), (2, 3)
"""The ways to arrange a workgroup on FMA: the thread bits that go down the rows, and across the columns."""
_LANE_ROW_BITS, _LANE_COLUMN_BITS = 2, 3
"""A subgroup whose lanes span 4 rows and 8 columns reads the least shared memory."""
_SHORTEST_SIDE_BITS = 3
"""A rectangle may have 8 threads along a side, however short the product is there."""
_FMA_SLABS = (16, 8, 32)
_MATRIX_STEPS = (2, 4, 1, 8)
"""The slabs to try: in positions on FMA, and in fragments on matrix units. Among equals, the earlier one wins."""
_MOST_HELD_BITS = 3
"""The most register bits along one side, beyond those of a fragment."""
_FEW_SIDES, _MOST_SIZES = 3, 64
"""With more dimensions than the first, only the two largest sizes of each are tried. The second limits all choices."""
_SCALAR_EFFORT, _FILLED_EFFORT = 2, 4
"""The cost of staging an element that is loaded alone, and one that also needs a test for its fill."""


def product_schedules(state: PlanningState, stage: Stage, products: dict[Node, Product], every: bool) -> list[Schedule]:
    """The schedules on matrix units, then those on FMA, each in the order that its model ranks them.

    Where `MatrixTiler` applies, only its schedules are given, unless hints or tuning ask for `every` one.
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
    """Decides which dimensions of each product are its rows and its columns, and lists the tiles they could have."""

    def __init__(self, state: PlanningState, stage: Stage, dims: Dims, products: dict[Node, Product]) -> None:
        self.state, self.stage, self.dims = state, stage, dims
        self.fixed = register_tiles(stage, dims)
        self.chunked = set(dims.of(a for node in stage.nodes if node.op == "tiles" for a in bound_axes(node)))
        self.is_column: dict[Dim, bool] = {}
        """For each dimension that is a side of some product, whether it is the columns."""
        self.tiled: list[TiledProduct] = []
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
            if first in self.is_column:
                first_is_column = self.is_column[first]
            elif second in self.is_column:
                first_is_column = not self.is_column[second]
            else:
                first_is_column = pull[0] > pull[1]
            rows, columns = (second, first) if first_is_column else (first, second)
            conflicts = self.is_column.get(rows, False) or not self.is_column.get(columns, True)
            if conflicts or rows in self.fixed or columns in self.fixed:
                continue  # It runs as a plain reduction.
            self.is_column |= {rows: False, columns: True}
            depth = max(dims.of(bound_axes(node)), key=lambda d: (d in self.chunked, d.points))
            self.tiled.append(self._tiled_product(node, product, rows, columns, depth))
        self.model = ProductModel(state, stage, self.tiled, self.chunked)
        self.reduces = any(not reduced.isdisjoint(dim.axes) for dim in self.is_column)
        summed = {each.depth for each in self.tiled if reduced.isdisjoint(each.depth.axes)}
        self.depths = frozenset(summed - self.is_column.keys())
        self.vectors = {dim: self._takes_vectors(dim) for dim in self.is_column}

    def _tiled_product(self, node: Node, product: Product, rows: Dim, columns: Dim, depth: Dim) -> TiledProduct:
        """Describes a product for the models, once its sides are chosen."""
        left, right = product.left, product.right
        if not product.rows.issuperset(rows.axes):
            left, right = right, left
        efforts = {rows: self._effort(left, rows, depth), columns: self._effort(right, columns, depth)}
        vectors = [vector_length(self.state, self.dims, depth, surface(side)) for side in (left, right)]
        left_streams, right_streams = (length >= 1 << VECTOR_BITS and not self.chunked for length in vectors)
        along_depth = left_streams, right_streams
        pins = columns in self.chunked and pinned_length(depth) > 0
        steps = max(len(product.joins), 1)
        return TiledProduct(node, left, rows, columns, depth, efforts, along_depth, product.narrow_type, pins, steps)

    def _effort(self, factors: tuple[Node, ...], *dims: Dim) -> int:
        """What it costs to stage an element of an operand, where one that comes in a vector costs 1."""
        nodes = surface(factors)
        if any(vector_length(self.state, self.dims, dim, nodes) > 1 for dim in dims):
            return 1
        has_fill = any(node.op == "load" and fill_of(node) for node in nodes)
        return _FILLED_EFFORT if has_fill else _SCALAR_EFFORT

    def _takes_vectors(self, dim: Dim) -> bool:
        """Whether a thread should hold neighbouring positions of a side.

        It should unless its accesses are misaligned.
        """
        moved = traffic(self.state, self.stage.nodes)
        return not any(moved[a] for a in dim.axes) or vector_length(self.state, self.dims, dim, self.stage.nodes) > 1

    def units(self, products: dict[Node, Product]) -> list[MatrixUnit]:
        """The matrix units that some product could use, the largest first."""
        wanted = {(product.narrow_type, node.dtype) for node, product in products.items()}
        offered = self.state.target.matrix_units if self.state.machine.matrix_lanes else ()
        usable = [unit for unit in offered if (unit.operand, unit.c.element) in wanted]
        if any(each.depth in self.chunked for each in self.tiled):
            # One product takes another's results. On FMA, in a unit's layout, it would lose more than the unit gains.
            usable = [unit for unit in usable if unit.a_map]
        return sorted(usable, key=lambda unit: (-unit.c.rows * unit.c.columns, -unit.a.columns))

    def _sizes(self, taken: tuple[int, int]) -> Iterator[dict[Dim, int]]:
        """Each choice of register bits for the dimensions, beyond the bits `taken` on each side."""
        options = []
        for dim, side in self.is_column.items():
            top = min(max(bits_for(dim.points) - taken[side], 0), _MOST_HELD_BITS)
            least = 0 if len(self.is_column) <= _FEW_SIDES else max(top - 1, 0)
            options.append(range(least, top + 1))
        for counts in itertools.islice(itertools.product(*options), _MOST_SIZES):
            yield dict(zip(self.is_column, counts, strict=True))

    def _fits(self, taken: tuple[int, int], least: tuple[int, int]) -> bool:
        """Whether each side is long enough for the bits `taken` on it, or those are the `least` there can be."""
        longest = [max(bits_for(d.points) for d, s in self.is_column.items() if s == side) for side in (False, True)]
        return all(count <= max(limit, floor) for count, limit, floor in zip(taken, longest, least, strict=True))

    def _schedule(self, count: int, tiles: dict[Dim, Bits], slab: int, unit: MatrixUnit | None) -> Schedule:
        """A schedule with `count` thread bits and these `tiles`.

        Other inner dimensions take the threads of the columns.
        """
        lanes = tuple(sorted(thread_bits(tiles[self.tiled[0].columns])))
        others = {dim: lanes[: bits_for(dim.points)] for dim in self.dims.inner}
        return Schedule(self.dims, 1 << count, others | tiles | self.fixed, slab, unit, self.depths)

    def of_whole_grid(self, unit: MatrixUnit) -> list[Schedule]:
        """The schedules of `MatrixTiler`.

        There are none unless all products have the same rows and columns, in the grid.
        """
        is_plain = len(self.is_column) == 2 and self.is_column.keys() <= set(self.dims.grid)
        if not is_plain or self.chunked or self.fixed or self.stage.ragged or unit.is_opaque:
            return []
        # A thread can hold whole vectors of what it stores, if the right operand's rows may come in any order.
        is_free = all(each.along_depth[1] for each in self.tiled)
        run = vector_length(self.state, self.dims, self.tiled[0].columns, self.stage.statements) if is_free else 1
        return list(
            MatrixTiler(self.state, self.stage, self.dims, self.tiled, unit).schedules(bits_for(run), self.depths)
        )

    def with_fma(self) -> Iterator[Schedule]:
        """Yields the candidates on FMA.

        Threads form a rectangle, with some bits `down` the rows and some `across` the columns.
        """
        for down, across in _FMA_RECTANGLES:
            count = down + across
            if not self.tiled or 1 << count > self.state.target.limits.max_threads:
                continue
            if not self._fits((down, across), (_SHORTEST_SIDE_BITS, _SHORTEST_SIDE_BITS)):
                continue
            # If the results are reduced next, all of a row's threads should be in one subgroup.
            low = across if self.reduces else _LANE_COLUMN_BITS
            rows = [*range(low, low + min(_LANE_ROW_BITS, down)), *range(across + _LANE_ROW_BITS, count)]
            sides = rows, [bit for bit in range(count) if bit not in rows]
            for counts in self._sizes((down, across)):
                tiles = {}
                for dim, held in counts.items():
                    below = min(held, VECTOR_BITS) if self.vectors[dim] else 0
                    tiles[dim] = (*registers(below), *sides[self.is_column[dim]], *registers(held - below))
                for slab in _FMA_SLABS:
                    yield self._schedule(count, tiles, slab, None)

    def with_matrices(self, unit: MatrixUnit) -> Iterator[Schedule]:
        """Yields the candidates on a matrix unit.

        Subgroups form a rectangle, and the lanes of each lie as in a fragment.
        """
        lanes, fewest_rows = unit.c_map.lanes, self.state.sizes.streamed_rows
        streams = unit.a_map and all(each.along_depth[0] and each.rows.points >= fewest_rows for each in self.tiled)
        own = fragment_bits(unit.c_map, "row", unit.c.rows), fragment_bits(unit.c_map, "column", unit.c.columns)
        for down, across in SUBGROUP_RECTANGLES:
            count = len(lanes) + down + across
            if not self.tiled or 1 << count > self.state.target.limits.max_threads:
                continue
            taken = len(own[0]) + down, len(own[1]) + across
            if not self._fits(taken, (len(own[0]), len(own[1]))) or (self.chunked and across):
                continue
            sides = range(len(lanes) + across, count), range(len(lanes), len(lanes) + across)
            for counts in self._sizes(taken):
                tiles = {
                    dim: (*own[self.is_column[dim]], *registers(held), *sides[self.is_column[dim]])
                    for dim, held in counts.items()
                }
                for steps in _MATRIX_STEPS:
                    plain = self._schedule(count, tiles, steps * unit.a.columns, unit)
                    yield plain
                    if streams and steps > 1 and not across:
                        yield replace(plain, streams=1)
                    # A pinned operand's slab is its whole depth, so one choice of `steps` stands for all.
                    if unit.a_map and steps == _MATRIX_STEPS[0] and any(each.pins for each in self.tiled):
                        yield replace(plain, pins=True)
