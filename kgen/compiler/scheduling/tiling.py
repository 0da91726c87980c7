"""Schedules for stages with matrix products, ranked by a model of their time.

Every product has a row and a column dimension. All row dimensions share one set of thread bits, and all column
dimensions the other, so that the result of one product lies where the next one needs it.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from kgen.compiler.planning.graph import surface
from kgen.compiler.planning.products import Product
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.strides import traffic
from kgen.compiler.planning.work import Work
from kgen.compiler.scheduling.dims import Dim, Dims, vector_length
from kgen.compiler.scheduling.schedule import (
    PINNED_DEPTH,
    Bits,
    Schedule,
    bits_for,
    fragment_bits,
    registers,
    thread_bits,
)
from kgen.compiler.scheduling.streaming import register_tiles, unshared_axes
from kgen.ir.nodes import Axis, Node
from kgen.ir.target import MatrixUnit
from kgen.ir.tensor import bound_axes, fill_of

_KEPT = 24
_SOFTWARE_UNROLLING = 128
"""Multiplications in a slab. A software driver takes up to minutes to compile the tiles that suit a GPU."""
_REGISTERS_A_THREAD, _REGISTERS_A_UNIT, _SHARED_A_UNIT = 255, 65536, 100 << 10


class _Shape(NamedTuple):
    node: Node
    rows: Dim
    columns: Dim
    depth: Dim
    efforts: dict[Dim, int]
    """What it costs to stage an element of each side, where one that comes in a vector costs 1."""


def product_schedules(work: Work, stage: Stage, products: dict[Node, Product]) -> list[Schedule]:
    varying = unshared_axes(stage)

    def kind(axis: Axis) -> Hashable:
        return axis if axis in varying else tuple((axis in p.rows, axis in p.columns) for p in products.values())

    tiler = _Tiler(work, stage, Dims(work, stage, kind), products)
    found: list[Schedule] = []
    for candidates in (*map(tiler.with_matrices, tiler.units(products)[:1]), tiler.with_fma()):
        timed = [(time, schedule) for schedule in candidates if (time := tiler.time(schedule)) < math.inf]
        found += [schedule for _, schedule in sorted(timed, key=lambda pair: pair[0])[:_KEPT]]
    return found


class _Tiler:
    def __init__(self, work: Work, stage: Stage, dims: Dims, products: dict[Node, Product]) -> None:
        self.work, self.stage, self.dims = work, stage, dims
        self.fixed = register_tiles(stage, dims)
        self.chunked = set(dims.of(a for node in stage.nodes if node.op == "tiles" for a in bound_axes(node)))
        self.stored = [dim for dim in dims.inner if any(dim.axes[0] in store.axes for store in stage.statements)]
        self.is_column: dict[Dim, bool] = {}
        self.shapes: list[_Shape] = []
        written = traffic(work, stage.statements)
        reduced = {a for node in stage.nodes if node not in products for a in bound_axes(node)}
        for node, product in products.items():
            first, second = (max(dims.of(side), key=lambda d: d.points) for side in (product.rows, product.columns))
            pull = [(not reduced.isdisjoint(d.axes), sum(written[a] for a in d.axes)) for d in (first, second)]
            if self.is_column.get(first, not self.is_column.get(second, pull[1] >= pull[0])):
                first, second = second, first
            if not (
                self.is_column.get(first) or self.is_column.get(second) is False or {first, second} & {*self.fixed}
            ):
                self.is_column |= {first: False, second: True}
                depth = max(dims.of(bound_axes(node)), key=lambda d: (d in self.chunked, d.points))
                efforts = {
                    side: self._effort(
                        product.left if product.rows.issuperset(side.axes) else product.right, side, depth
                    )
                    for side in (first, second)
                }
                self.shapes.append(_Shape(node, first, second, depth, efforts))
        self.reduces = any(not reduced.isdisjoint(dim.axes) for dim in self.is_column)
        summed = {shape.depth for shape in self.shapes if reduced.isdisjoint(shape.depth.axes)}
        self.depths = frozenset(summed - self.is_column.keys())
        self.vectors = {dim: self._takes_vectors(dim) for dim in self.is_column}

    def _effort(self, factors: tuple[Node, ...], *dims: Dim) -> int:
        nodes = surface(factors)
        if any(vector_length(self.work, self.dims, dim, nodes) > 1 for dim in dims):
            return 1
        return 4 if any(node.op == "load" and fill_of(node) for node in nodes) else 2

    def _takes_vectors(self, dim: Dim) -> bool:
        moved = traffic(self.work, self.stage.nodes)
        return not any(moved[a] for a in dim.axes) or vector_length(self.work, self.dims, dim, self.stage.nodes) > 1

    def units(self, products: dict[Node, Product]) -> list[MatrixUnit]:
        wanted = {(product.narrow_type, node.dtype) for node, product in products.items()}
        usable = [unit for unit in self.work.target.matrix_units if (unit.operand, unit.c.element) in wanted]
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
        longest = [max(bits_for(d.points) for d, s in self.is_column.items() if s == side) for side in (False, True)]
        return all(count <= max(limit, floor) for count, limit, floor in zip(taken, longest, least, strict=True))

    def _schedule(
        self, count: int, tiles: dict[Dim, Bits], slab: int, unit: MatrixUnit | None, pins: bool = False
    ) -> Schedule:
        lanes = tuple(sorted(thread_bits(tiles[self.shapes[0].columns])))
        others = {dim: lanes[: bits_for(dim.points)] for dim in self.dims.inner}
        return Schedule(self.dims, 1 << count, others | tiles | self.fixed, slab, unit, pins, self.depths)

    def with_fma(self) -> Iterator[Schedule]:
        for down, across in ((4, 4), (4, 3), (3, 4), (3, 3), (5, 3), (3, 5), (2, 4), (2, 3)):
            count = down + across
            if not self.shapes or 1 << count > self.work.target.limits.max_threads:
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
        lanes = unit.c_map.lanes
        own = fragment_bits(unit.c_map, "row", unit.c.rows), fragment_bits(unit.c_map, "column", unit.c.columns)
        for down, across in ((1, 1), (2, 1), (1, 2), (2, 0), (3, 0), (1, 0), (0, 1), (0, 2), (0, 0)):
            count = len(lanes) + down + across
            if not self.shapes or 1 << count > self.work.target.limits.max_threads:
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
                    yield self._schedule(count, tiles, steps * unit.a.columns, unit)
                if unit.a_map and any(map(self._can_pin, self.shapes)):
                    yield self._schedule(count, tiles, 2 * unit.a.columns, unit, pins=True)

    def _can_pin(self, shape: _Shape) -> bool:
        extent = shape.depth.extent
        return shape.columns in self.chunked and extent is not None and extent.high <= PINNED_DEPTH

    def time(self, schedule: Schedule) -> float:
        """Cycles on the busiest compute unit, or infinity if the schedule would not fit."""
        size = {dim: 1 << len(bits) for dim, bits in schedule.tiles.items() if dim in self.is_column}
        groups = math.prod(-(-dim.points // size.get(dim, 1)) for dim in self.dims.grid)
        unit, threads = schedule.unit, schedule.threads
        itemsize = unit.operand.itemsize if unit else 4
        busy = waits = 0.0
        shared = held = passing = unrolled = 0
        for shape in self.shapes:
            node, rows, columns, depth, efforts = shape
            down, across = size[rows], size[columns]
            is_chunk, is_pinned = depth in self.chunked and depth in size, schedule.pins and self._can_pin(shape)
            is_resident = is_chunk or is_pinned
            length = size[depth] if is_chunk else depth.covered
            if is_pinned and depth.extent is not None:
                length = 1 << bits_for(depth.extent.high)
                held += down * length * itemsize // 4 // threads
            slab = length if is_resident and unit else min(schedule.slab, 1 << bits_for(length))
            staged = across if is_resident else down + across
            kept = down * length * (not unit) if is_resident else 0
            padding = staged * 16 if unit else slab * 32
            shared = max(shared, staged * slab * itemsize + padding + kept * 4 + bool(kept) * length * 16)
            held += down * across // threads
            unrolled += down * across * slab // threads
            # An element that is loaded alone takes a whole register while it is in flight.
            sides = [columns] if is_resident else [rows, columns]
            in_flight = sum(size[side] * (4 if efforts[side] > 1 else itemsize) for side in sides) * slab // 4
            passing = max(passing, in_flight // threads * (length > slab))
            outer = [d for d in self.dims.of(node.axes) if d not in self.dims.grid]
            runs = math.prod(-(-d.covered // size.get(d, 1)) for d in outer)
            # A loop runs afresh for each chunk of a stored dimension, and once more for the stores that lack it.
            for dim in self.stored if self.chunked else ():
                chunks = -(-dim.points // size.get(dim, 1))
                runs *= (1 if dim in outer else chunks) * (1 + (chunks > 1))
            runs *= -(-depth.covered // length) if is_chunk else 1
            slabs = runs * -(-length // slab)
            effort = across * efforts[columns] + (not is_resident) * down * efforts[rows]
            busy += slabs * slab * _step_cycles(schedule, rows, columns, effort, is_resident)
            busy += runs * down * across / 8
            waits += slabs * (400 if unit else 240) + runs * 1000
        registers_used = held + passing + 40
        if shared > self.work.target.limits.shared_bytes or registers_used > _REGISTERS_A_THREAD - 16:
            return math.inf
        if self.work.target.cuts_loops and unrolled > _SOFTWARE_UNROLLING * len(self.shapes):
            busy *= unrolled
        each = -(-groups // self.work.units)
        together = min(each, _REGISTERS_A_UNIT // (registers_used * threads), _SHARED_A_UNIT // shared, 16)
        subgroups = max(together, 1) * threads / 32
        # Matrix units idle while a lone workgroup stages; large tiles of scalars spill.
        stalls = 1 + 0.3 / max(together, 1) if unit else 1.2 if held > 64 else 1
        return each * (busy * stalls * max(4 / subgroups, 1) * (1 + 0.5 / subgroups) + waits / max(together, 1))


def _step_cycles(schedule: Schedule, rows: Dim, columns: Dim, staged: int, is_resident: bool) -> float:
    """A workgroup's cycles for one position of the sum, on a unit with 128 lanes and 128 bytes a cycle of shared."""
    tiles = [schedule.tiles[dim] for dim in (rows, columns)]
    outputs, subgroups = 1 << sum(map(len, tiles)), schedule.threads / 32
    if unit := schedule.unit:
        lanes = len(unit.c_map.lanes)
        own = [1 << sum(bit is None or bit < lanes for bit in bits) for bits in tiles]
        reads = subgroups * sum(own[is_resident:]) * unit.operand.itemsize / 128
        return outputs * unit.operand.itemsize / 2800 + reads / 2 + staged * unit.operand.itemsize / 32
    vectors = sum(max(1 << bits.count(None), 4) / 4 for bits in tiles)
    return outputs / 128 + subgroups * vectors * 0.9 + staged / 24
