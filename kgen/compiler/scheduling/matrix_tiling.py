"""Schedules on matrix units for products whose rows and columns are both dimensions of the grid.

There are thousands of tilings, so they are the rows of a table, which a model ranks all at once. It was fitted to 1,300
timings of 77 products on an H200, where its first choice took 5% longer than the best, on average.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.compiler.planning.dataflow import surface
from kgen.compiler.planning.products import are_siblings
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.constraints import most_thread_bits
from kgen.compiler.scheduling.dims import Dim, Dims
from kgen.compiler.scheduling.hints import unmet_hints
from kgen.compiler.scheduling.product_model import KEPT, SOFTWARE_UNROLLING, SUBGROUP_RECTANGLES, Shape
from kgen.compiler.scheduling.schedule import MOST_SUMMED_BYTES, Schedule, bits_for, fragment_bits, registers
from kgen.ir.target import MatrixUnit

_MOST_SUBGROUP_BITS = 3
_MOST_FRAGMENT_BITS = 4
"""The totals of more than 16 fragments fit in no thread."""

_LEAST_REGISTERS, _USUAL_REGISTERS = 32, 72
"""For addresses and counters: what a driver can squeeze them into, and what it takes if it may."""
_STREAMED_REGISTERS, _STAGED_REGISTERS = 1.6, 1.15
"""The registers for each word in flight. A streamed one overlaps with the word that it will replace."""
_SPARE_REGISTERS, _SPILL_STALL = 25, 0.008
"""A driver does without so many registers at no cost, and loses this share of the time for each further one."""
_STREAMED_LINES, _STAGED_LINES, _READ_LINES = 2.5, 5.0, 0.5
"""The cycles of the load unit for each line's worth of an operand: streamed, staged, and read from its panel."""
_SCALAR_LINES = 0.7
"""How much more staging costs for each step of effort, where an operand does not come in vectors."""
_CACHE_BYTES, _UNSTAGED_CACHE_BYTES = 46, 30
"""What a compute unit gets from the shared cache in a cycle. With no panel, it asks for some lines twice."""
_FAR_SLOWDOWN = 1.5
"""It gets that much less if the operands fill over half of the cache."""
_SLAB_WAIT, _BARRIER_WAIT, _TILE_WAIT = 1020, 75, 700
"""The cycles that a workgroup waits for each slab's loads, at its barriers, and to start and end."""
_SLICE_WAIT, _SUMMED_A_CYCLE = 175, 25
"""What it takes to add up slices: a wait, and a cycle for so many totals."""
_EXPOSED = 0.4
"""The share of its own work that a workgroup cannot overlap with those waits."""
_RESULT_CYCLES, _RESULTS_A_CYCLE = 7, 14
"""What an epilogue takes: the cycles of a thread for each result, and how many a compute unit stores in a cycle."""
_LONE_STALL, _LONE_ENDS = 0.13, 0.2
"""What a compute unit with no other workgroup loses: a share of its time at barriers, and of a tile's start and end."""
_IN_STEP = 2 / 3
"""How far workgroups keep in step, so that a last wave which is not full takes as long as any other."""
_SHARPNESS = 3
"""Resources overlap, but not perfectly: the time is this norm of theirs."""


class _Tiling(NamedTuple):
    """One way to tile a product, or with an array in each field, all of them. Counts are in bits."""

    held_down: Any
    held_across: Any
    """The fragments that a subgroup holds along the rows, and along the columns."""
    down: Any
    across: Any
    slices: Any
    """The subgroups along the rows, the columns and the depth."""
    trims_rows: Any
    trims_columns: Any
    steps: Any
    """The fragments along the depth that a subgroup takes of each slab."""
    streams: Any


@functools.cache
def _tilings() -> _Tiling:
    found = []
    for (down, across), *held in itertools.product(SUBGROUP_RECTANGLES, range(4), range(4)):
        # Trimming takes the two highest register bits of a side, and only large tiles are worth it.
        is_large = sum(held) >= _MOST_FRAGMENT_BITS - 1
        variants = [(0, side == 0, side == 1) for side, bits in enumerate(held) if bits >= 2 and is_large]
        variants += [(slices, False, False) for slices in range(_MOST_SUBGROUP_BITS - down - across + 1)]
        for variant, steps, streams in itertools.product(variants, (1, 2, 0, 3), range(3)):
            can_stream = steps and not (streams == 1 and across)
            if sum(held) <= _MOST_FRAGMENT_BITS and (can_stream or not streams):
                found.append((*held, down, across, *variant, steps, streams))
    return _Tiling(*np.array(found).T)


class MatrixTiler:
    """Ranks the tilings of a stage's products, which all have the same rows and columns."""

    def __init__(
        self, state: PlanningState, stage: Stage, dims: Dims, shapes: Sequence[Shape], unit: MatrixUnit
    ) -> None:
        self._loops = Counter[int]()
        """How many products each loop has, by the number of its first. Siblings share one."""
        for number, shape in enumerate(shapes):
            alike = (n for n in self._loops if shapes[n].left == shape.left)
            self._loops[next((n for n in alike if are_siblings(stage.nodes, shapes[n].node, shape.node)), number)] += 1
        self._state, self._dims, self._shapes, self._unit = state, dims, shapes, unit
        self._rows, self._columns, self._lane_bits = shapes[0].rows, shapes[0].columns, len(unit.c_map.lanes)
        self._all = every = _tilings()
        self._down = (unit.c.rows << every.held_down + every.down) * (4 - every.trims_rows) // 4
        self._across = (unit.c.columns << every.held_across + every.across) * (4 - every.trims_columns) // 4
        self._threads = 1 << self._lane_bits + every.down + every.across + every.slices
        self._slab = unit.a.columns << every.steps + every.slices
        batch = math.prod(dim.points for dim in dims.grid if dim not in (self._rows, self._columns))
        self._groups = np.ceil(self._rows.points / self._down) * np.ceil(self._columns.points / self._across) * batch

    def schedules(self, run_bits: int, depths: frozenset[Dim]) -> Iterator[Schedule]:
        """The best first. A thread holds its columns in runs of so many bits, if it has as many."""
        cycles, every = np.where(self._is_possible(), self._cycles(), math.inf), self._all
        weights = (every.held_down + every.held_across).tolist()
        manners = list(zip(every.streams, every.slices > 0, every.trims_rows, every.trims_columns, strict=True))
        kept, lightest = Counter[Hashable](), math.inf
        for number in np.argsort(cycles, kind="stable")[: np.isfinite(cycles).sum()].tolist():
            manner, weight = manners[number], weights[number]
            kept[manner] += 1
            is_kept = kept[manner] <= KEPT // 4 or weight < lightest
            if is_kept or self._state.hints:
                schedule = self._schedule(_Tiling(*(int(field[number]) for field in every)), run_bits, depths)
                if is_kept or not unmet_hints(self._state.hints, schedule):
                    lightest = min(lightest, weight)
                    yield schedule

    def _is_possible(self) -> Any:
        """Which tilings the operands and the device allow, and are no larger than the products."""
        every, unit, state = self._all, self._unit, self._state
        # A fragment of bytes takes more to put together in registers than streaming saves.
        streams_left = (
            bool(unit.a_map) and unit.operand.itemsize > 1 and all(shape.along_depth[0] for shape in self._shapes)
        )
        streams_right = streams_left and bool(unit.b_map) and all(shape.along_depth[1] for shape in self._shapes)
        is_tall = self._rows.points >= state.sizes.streamed_rows
        possible = np.array([True, streams_left and is_tall, streams_right])[every.streams]
        possible &= self._threads <= 1 << most_thread_bits(state)
        possible &= self._down < max(2 * self._rows.points, unit.c.rows + 1)
        possible &= self._across < max(2 * self._columns.points, unit.c.columns + 1)
        # The largest workgroups take all the registers of a unit. Two of half their size do better, if there are two.
        fragments = every.held_down + every.held_across + bits_for(len(self._shapes))
        is_largest = (fragments >= _MOST_FRAGMENT_BITS) & (every.down + every.across == _MOST_SUBGROUP_BITS)
        possible &= ~is_largest | ((self._groups <= state.units) & (every.trims_rows + every.trims_columns == 0))
        deepest = max(shape.depth.covered for shape in self._shapes)
        possible &= (self._slab < 2 * deepest) | ((every.slices == 0) & (every.steps <= every.streams))
        if any(shape.narrow_type != unit.operand for shape in self._shapes) or unit.c.length < 4:
            possible &= every.slices + every.trims_rows + every.trims_columns == 0
        return possible

    def _cycles(self) -> Any:
        """The cycles of the busiest compute unit under each tiling, or infinity where it would not fit."""
        every, state, machine, threads = self._all, self._state, self._state.machine, self._threads
        results = self._down * self._across
        held = (results << every.slices) // threads
        each = [self._needs(self._shapes[first], count) for first, count in self._loops.items()]
        streamed, staged, shared = (functools.reduce(np.maximum, (needs[n] for needs in each)) for n in range(3))
        matrices, lines, cache, alone = (sum(needs[n] for needs in each) for n in range(3, 7))
        least = held * len(self._shapes) + streamed * _STREAMED_REGISTERS + staged + _LEAST_REGISTERS
        usual = held * len(self._shapes) + (streamed + staged) * _STAGED_REGISTERS + _USUAL_REGISTERS
        shared = np.maximum(shared, np.minimum(results * 4 << every.slices, MOST_SUMMED_BYTES) * (every.slices > 0))
        turns = np.ceil(self._groups / state.units)
        by_registers = machine.unit_registers // (np.minimum(usual, machine.thread_registers) * threads)
        together = np.clip(np.minimum(by_registers, machine.unit_shared_bytes // np.maximum(shared, 1)), 1, turns)
        waves = _IN_STEP * np.ceil(turns / together) + (1 - _IN_STEP) * turns / together
        summing = (every.slices > 0) * (_SLICE_WAIT + held * threads / _SUMMED_A_CYCLE)
        ends = _TILE_WAIT + held * _RESULT_CYCLES + summing
        lines = lines + results / _RESULTS_A_CYCLE
        cache = cache + results * self._unit.operand.itemsize / _CACHE_BYTES
        limits = turns * matrices, turns * lines, turns * cache, waves * (alone + ends)
        cycles = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS)
        cycles *= 1 + _LONE_STALL * (every.streams < 2) / together
        cycles *= 1 + _SPILL_STALL * np.maximum(usual - machine.thread_registers - _SPARE_REGISTERS, 0)
        cycles += _LONE_ENDS * turns * ends / together**2
        if state.target.cuts_loops:
            cycles *= np.maximum(results * self._slab / threads / SOFTWARE_UNROLLING, 1) ** 2
        fits = (shared <= state.target.limits.shared_bytes) & (least <= machine.thread_registers)
        return np.where(fits, cycles, math.inf)

    def _needs(self, shape: Shape, products: int) -> tuple[Any, ...]:
        """What the loop of so many `products` like this one takes of a workgroup.

        That is the words in flight in each thread, streamed and staged; the bytes of shared memory; the cycles of the
        matrix units, the load unit and the cache; and the cycles if it had a compute unit to itself.
        """
        every, unit, machine, threads = self._all, self._unit, self._state.machine, self._threads
        slab = np.clip(1 << bits_for(shape.depth.covered), unit.a.columns << every.slices, self._slab)
        rounds = np.ceil(shape.depth.covered / slab)
        sides = (self._down, every.across, every.streams > 0), (self._across * products, every.down, every.streams > 1)
        loaded = streamed = staged = shared = lines = 0
        for (size, sharers, streams), dim in zip(sides, (shape.rows, shape.columns), strict=True):
            own, effort = size * slab * unit.operand.itemsize, shape.efforts[dim]
            loaded += own
            streamed += streams * (own << sharers)
            # An element that is loaded alone takes a whole register while it is in flight.
            staged += ~streams * (own if effort == 1 else size * slab * 4)
            shared += ~streams * (own + size * 16)
            staging = own * _STAGED_LINES * (1 + 2 * _SCALAR_LINES * (effort - 1)) + (own << sharers) * _READ_LINES
            lines += np.where(streams, (own << sharers) * _STREAMED_LINES, staging) / machine.line_bytes
        matrices = self._down * self._across * products * slab * unit.operand.itemsize / 2 / machine.matrix_lanes
        starved = np.maximum(machine.least_subgroups * machine.subgroup_width / threads, 1)
        busy = matrices * starved + lines + loaded / threads
        alone = _SLAB_WAIT + _BARRIER_WAIT * (every.streams < 2) + _EXPOSED * busy
        cache = loaded / np.where(every.streams == 2, _UNSTAGED_CACHE_BYTES, _CACHE_BYTES)
        tensors = {node.attrs["tensor"] for node in surface(shape.node.args) if node.op == "load"}
        if 2 * sum(self._state.placement[tensor].typical_bytes for tensor in tensors) > machine.cache_bytes:
            cache *= _FAR_SLOWDOWN
        words = (each / 4 / threads * (rounds > 1) for each in (streamed, staged))
        return *words, shared, *(rounds * cycles for cycles in (matrices, lines, cache, alone))

    def _schedule(self, tiling: _Tiling, run_bits: int, depths: frozenset[Dim]) -> Schedule:
        unit, thread_bits = self._unit, itertools.count(self._lane_bits)
        tiles: dict[Dim, list[int | None]] = {}
        for dim, side, held, subgroups, is_trimmed in (
            (self._columns, ("column", unit.c.columns), tiling.held_across, tiling.across, tiling.trims_columns),
            (self._rows, ("row", unit.c.rows), tiling.held_down, tiling.down, tiling.trims_rows),
        ):
            top = 2 if is_trimmed else 0
            bits = [*fragment_bits(unit.c_map, *side), *registers(held - top)]
            if dim is self._columns:
                run = [n for n, bit in enumerate(bits) if bit is None][:run_bits]
                bits = [*registers(len(run)), *(bit for n, bit in enumerate(bits) if n not in run)]
            tiles[dim] = [*bits, *itertools.islice(thread_bits, subgroups), *registers(top)]
        # Slices replace the highest register bits, but a thread keeps at least a vector of four totals.
        free = [(dim, n) for dim, bits in tiles.items() for n, bit in enumerate(bits) if bit is None][2:]
        slices = tuple(itertools.islice(thread_bits, tiling.slices))
        for bit, (dim, place) in zip(slices, reversed(free), strict=False):
            tiles[dim][place] = bit
        lanes = tuple(sorted(bit for bit in tiles[self._columns] if bit is not None))
        others = {dim: lanes[: bits_for(dim.points)] for dim in self._dims.inner}
        return Schedule(
            self._dims,
            1 << next(thread_bits),
            others | {dim: tuple(bits) for dim, bits in tiles.items()},
            unit.a.columns << tiling.steps + tiling.slices,
            unit,
            depths,
            streams=tiling.streams,
            slices=slices,
            trimmed=self._rows if tiling.trims_rows else self._columns if tiling.trims_columns else None,
        )
