"""Schedules on matrix units for products whose rows and columns are both dimensions of the grid.

There are thousands of tilings, so they are the rows of a table, and a model ranks them all at once with NumPy. In
`MatrixTiler`, nearly every quantity is therefore an array with one entry for each tiling.

The model takes the time of each resource (the matrix units, the load unit, the cache, and waiting), and combines them.
Its constants were fitted to 1,300 timings of 77 products on an H200, where its first choice took 5% longer than the
best, on average. `product_model.py` explains slabs, panels and staging.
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
from kgen.compiler.scheduling.dims import Dim, Dims, needs_division
from kgen.compiler.scheduling.hints import unmet_hints
from kgen.compiler.scheduling.product_model import (
    KEPT,
    ROW_PADDING,
    SOFTWARE_UNROLLING,
    SUBGROUP_RECTANGLES,
    WORD_BYTES,
    TiledProduct,
)
from kgen.compiler.scheduling.schedule import (
    MOST_SUMMED_BYTES,
    VECTOR_BITS,
    Schedule,
    bits_for,
    fragment_bits,
    registers,
)
from kgen.ir.target import MatrixUnit

_MOST_SUBGROUP_BITS = 3
"""A workgroup has at most 8 subgroups."""
_MOST_FRAGMENT_BITS = 4
"""A subgroup holds at most 16 fragments of totals, since more fit in no thread's registers."""
_TRIMMED_BITS = 2
"""Trimming a side to three quarters takes its two highest register bits."""
_KEPT_A_MANNER = KEPT // 4
"""How many tilings of each manner are proposed. There are more manners here than `ProductModel` has."""

_LEAST_REGISTERS, _USUAL_REGISTERS = 32, 72
"""The registers for addresses and counters: what a driver can squeeze them into, and what it takes if it may."""
_DIVIDING_REGISTERS = 32
"""The further registers of a loop that divides by uniforms to find its addresses, as a convolution of any size does."""
_STREAMED_REGISTERS, _STAGED_REGISTERS = 1.6, 1.15
"""The registers for each word in flight. A streamed one overlaps with the word that it will replace."""
_SPARE_REGISTERS, _SPILL_STALL = 25, 0.008
"""A driver can do without this many registers at no cost, and loses this share of the time for each further one."""
_STREAMED_LINES, _STAGED_LINES, _READ_LINES = 2.5, 5.0, 0.5
"""The cycles of the load unit for each line's worth of an operand: streamed, staged, and read from its panel."""
_SCALAR_LINES = 0.7
"""How much more staging costs for each step of effort, where an operand does not come in vectors."""
_CACHE_BYTES, _UNSTAGED_CACHE_BYTES = 46, 30
"""The bytes that a compute unit gets from the shared cache in a cycle. With no panel, it asks for some lines twice."""
_FAR_SLOWDOWN = 1.5
"""The factor by which the cache is slower if the operands fill over half of it."""
_SLAB_WAIT, _BARRIER_WAIT, _TILE_WAIT = 1020, 75, 700
"""The cycles that a workgroup waits for each slab's loads, at its barriers, and to start and end."""
_SLICE_WAIT, _SUMMED_A_CYCLE = 175, 25
"""What adding up slices takes: a wait in cycles, and then one cycle for this many totals."""
_EXPOSED = 0.4
"""The share of its own work that a workgroup cannot overlap with those waits."""
_RESULT_CYCLES, _RESULTS_A_CYCLE = 7, 14
"""What an epilogue takes: the cycles of a thread for each result, and how many a compute unit stores in a cycle."""
_LONE_STALL, _LONE_ENDS = 0.13, 0.2
"""What a compute unit with no other workgroup loses: a share of its time at barriers, and of a tile's start and end."""
_IN_STEP = 2 / 3
"""How far workgroups keep in step. At 1, a last wave that is not full would take as long as any other."""
_SHARPNESS = 3
"""The exponent of the norm that combines the resources' times.

They overlap, but not so well that the maximum would do.
"""


class _Tiling(NamedTuple):
    """One way to tile a product, or, with an array in each field, all of them. Counts are base-2 logarithms."""

    held_down: Any
    held_across: Any
    """The fragments that a subgroup holds along the rows, and along the columns."""
    down: Any
    across: Any
    slices: Any
    """The subgroups along the rows, the columns and the depth."""
    trims_rows: Any
    trims_columns: Any
    """1 if that side of the tile is cut to three quarters, and otherwise 0."""
    steps: Any
    """The fragments along the depth that a subgroup takes of each slab."""
    streams: Any
    """How many operands skip shared memory, as in `Schedule.streams`."""


class _Needs(NamedTuple):
    """What the loop of one product takes of a workgroup, under each tiling."""

    streamed: Any
    staged: Any
    """The words that each thread has in flight, for streamed operands and for staged ones."""
    shared: Any
    """Bytes of shared memory."""
    matrices: Any
    lines: Any
    cache: Any
    """The cycles of the matrix units, of the load unit and of the cache."""
    alone: Any
    """The cycles that it would take with a compute unit to itself."""


@functools.cache
def _tilings() -> _Tiling:
    """The table of all tilings. Among those that the model ranks equal, the earlier one wins."""
    found = []
    for (down, across), *held in itertools.product(SUBGROUP_RECTANGLES, range(4), range(4)):
        # A variant is `(slices, trims_rows, trims_columns)`. Only large tiles are worth trimming.
        is_large = sum(held) >= _MOST_FRAGMENT_BITS - 1
        variants = [(0, side == 0, side == 1) for side, bits in enumerate(held) if bits >= _TRIMMED_BITS and is_large]
        variants += [(slices, False, False) for slices in range(_MOST_SUBGROUP_BITS - down - across + 1)]
        for variant, steps, streams in itertools.product(variants, (1, 2, 0, 3), range(3)):
            can_stream = steps and not (streams == 1 and across)
            if sum(held) <= _MOST_FRAGMENT_BITS and (can_stream or not streams):
                found.append((*held, down, across, *variant, steps, streams))
    return _Tiling(*np.array(found).T)


class MatrixTiler:
    """Ranks the tilings of a stage's products, which all have the same rows and columns."""

    def __init__(
        self, state: PlanningState, stage: Stage, dims: Dims, products: Sequence[TiledProduct], unit: MatrixUnit
    ) -> None:
        self._loops = Counter[int]()
        """How many products each loop has, by the number of its first. Siblings share one."""
        for number, product in enumerate(products):
            alike = (n for n in self._loops if products[n].left == product.left)
            self._loops[
                next((n for n in alike if are_siblings(stage.nodes, products[n].node, product.node)), number)
            ] += 1
        self._state, self._dims, self._products, self._unit = state, dims, products, unit
        self._rows, self._columns, self._lane_bits = products[0].rows, products[0].columns, len(unit.c_map.lanes)
        self._all = every = _tilings()
        self._down = (unit.c.rows << (every.held_down + every.down)) * (4 - every.trims_rows) // 4
        self._across = (unit.c.columns << (every.held_across + every.across)) * (4 - every.trims_columns) // 4
        """The rows and the columns of a workgroup's tile."""
        self._threads = 1 << (self._lane_bits + every.down + every.across + every.slices)
        self._slab = unit.a.columns << (every.steps + every.slices)
        batch = math.prod(dim.points for dim in dims.grid if dim not in (self._rows, self._columns))
        self._groups = np.ceil(self._rows.points / self._down) * np.ceil(self._columns.points / self._across) * batch

    def schedules(self, run_bits: int, depths: frozenset[Dim]) -> Iterator[Schedule]:
        """Yields the schedules, the best first. A thread holds its columns in runs of up to `run_bits` register bits.

        Only the best few of each manner are kept, along with any that holds fewer fragments than all before it.
        """
        cycles, every = np.where(self._is_possible(), self._cycles(), math.inf), self._all
        weights = (every.held_down + every.held_across).tolist()
        manners = list(zip(every.streams, every.slices > 0, every.trims_rows, every.trims_columns, strict=True))
        kept, lightest = Counter[Hashable](), math.inf
        for number in np.argsort(cycles, kind="stable")[: np.isfinite(cycles).sum()].tolist():
            manner, weight = manners[number], weights[number]
            kept[manner] += 1
            is_kept = kept[manner] <= _KEPT_A_MANNER or weight < lightest
            if is_kept or self._state.hints:
                schedule = self._schedule(_Tiling(*(int(field[number]) for field in every)), run_bits, depths)
                if is_kept or not unmet_hints(self._state.hints, schedule):
                    lightest = min(lightest, weight)
                    yield schedule

    def _is_possible(self) -> Any:
        """Which tilings the operands and the device allow, and are not needlessly larger than the products."""
        every, unit, state = self._all, self._unit, self._state
        # A fragment of bytes takes more to put together in registers than streaming saves.
        can_stream = bool(unit.a_map) and unit.operand.itemsize > 1
        streams_left = can_stream and all(product.along_depth[0] for product in self._products)
        streams_right = streams_left and bool(unit.b_map) and all(product.along_depth[1] for product in self._products)
        is_tall = self._rows.points >= state.sizes.streamed_rows
        possible = np.array([True, streams_left and is_tall, streams_right])[every.streams]
        possible &= self._threads <= 1 << most_thread_bits(state)
        possible &= self._down < max(2 * self._rows.points, unit.c.rows + 1)
        possible &= self._across < max(2 * self._columns.points, unit.c.columns + 1)
        # The largest workgroups take all the registers of a unit. Two of half their size do better, if there are two.
        fragments = every.held_down + every.held_across + bits_for(len(self._products))
        is_largest = (fragments >= _MOST_FRAGMENT_BITS) & (every.down + every.across == _MOST_SUBGROUP_BITS)
        possible &= ~is_largest | ((self._groups <= state.units) & (every.trims_rows + every.trims_columns == 0))
        deepest = max(product.depth.covered for product in self._products)
        possible &= (self._slab < 2 * deepest) | ((every.slices == 0) & (every.steps <= every.streams))
        if any(product.narrow_type != unit.operand for product in self._products) or unit.c.length < 1 << VECTOR_BITS:
            possible &= every.slices + every.trims_rows + every.trims_columns == 0
        return possible

    def _cycles(self) -> Any:
        """The cycles of the busiest compute unit under each tiling, or infinity where it would not fit."""
        every, state, machine, threads = self._all, self._state, self._state.machine, self._threads
        results = self._down * self._across
        held = (results << every.slices) // threads  # The totals of one product in each thread.
        is_sliced = every.slices > 0

        # The loops run one after another, so they reuse registers and shared memory, and their times add up.
        loops = [self._needs(self._products[first], count) for first, count in self._loops.items()]
        streamed = np.max([loop.streamed for loop in loops], axis=0)
        staged = np.max([loop.staged for loop in loops], axis=0)
        summed_bytes = np.minimum((results * WORD_BYTES) << every.slices, MOST_SUMMED_BYTES) * is_sliced
        shared = np.max([summed_bytes, *(loop.shared for loop in loops)], axis=0)
        least_registers = held * len(self._products) + streamed * _STREAMED_REGISTERS + staged + _LEAST_REGISTERS
        registers = held * len(self._products) + (streamed + staged) * _STAGED_REGISTERS + _USUAL_REGISTERS
        if any(needs_division(product.depth) for product in self._products):
            registers += _DIVIDING_REGISTERS

        # A compute unit runs `turns` workgroups in all, `together` at a time, which makes so many `waves`.
        turns = np.ceil(self._groups / state.units)
        by_registers = machine.unit_registers // (np.minimum(registers, machine.thread_registers) * threads)
        together = np.clip(np.minimum(by_registers, machine.unit_shared_bytes // np.maximum(shared, 1)), 1, turns)
        waves = _IN_STEP * np.ceil(turns / together) + (1 - _IN_STEP) * turns / together

        # The cycles of one workgroup on each resource, with those of starting and ending its tile.
        summing = is_sliced * (_SLICE_WAIT + held * threads / _SUMMED_A_CYCLE)
        ends = _TILE_WAIT + held * _RESULT_CYCLES + summing
        matrices = sum(loop.matrices for loop in loops)
        lines = sum(loop.lines for loop in loops) + results / _RESULTS_A_CYCLE
        cache = sum(loop.cache for loop in loops) + results * self._unit.operand.itemsize / _CACHE_BYTES
        alone = sum(loop.alone for loop in loops) + ends

        limits = turns * matrices, turns * lines, turns * cache, waves * alone
        cycles = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS)
        has_barriers = every.streams < 2
        cycles *= 1 + _LONE_STALL * has_barriers / together
        cycles *= 1 + _SPILL_STALL * np.maximum(registers - machine.thread_registers - _SPARE_REGISTERS, 0)
        cycles += _LONE_ENDS * turns * ends / together**2
        if state.target.cuts_loops:  # That marks a software driver.
            cycles *= np.maximum(results * self._slab / threads / SOFTWARE_UNROLLING, 1) ** 2
        fits = (shared <= state.target.limits.shared_bytes) & (least_registers <= machine.thread_registers)
        return np.where(fits, cycles, math.inf)

    def _needs(self, product: TiledProduct, siblings: int) -> _Needs:
        """What a loop takes that runs `siblings` products like this one, which share their left operand."""
        every, unit, machine, threads = self._all, self._unit, self._state.machine, self._threads
        slab = np.clip(1 << bits_for(product.depth.covered), unit.a.columns << every.slices, self._slab)
        rounds = np.ceil(product.depth.covered / slab)

        # For each operand: its dimension, the tile's length there, the bits of the subgroups that each need all of it,
        # and whether it is streamed. The sums are for one slab, in bytes, but for `lines`, which is in cycles.
        operands = (
            (product.rows, self._down, every.across, every.streams > 0),
            (product.columns, self._across * siblings, every.down, every.streams > 1),
        )
        loaded = streamed = staged = shared = lines = 0
        for dim, length, readers, is_streamed in operands:
            size, effort = length * slab * unit.operand.itemsize, product.efforts[dim]
            read = size << readers
            loaded += size
            streamed += is_streamed * read
            # An element that is loaded alone takes a whole register while it is in flight.
            staged += ~is_streamed * (size if effort == 1 else length * slab * WORD_BYTES)
            shared += ~is_streamed * (size + length * ROW_PADDING)
            staging = size * _STAGED_LINES * (1 + 2 * _SCALAR_LINES * (effort - 1)) + read * _READ_LINES
            lines += np.where(is_streamed, read * _STREAMED_LINES, staging) / machine.line_bytes

        # `matrix_lanes` counts f16, which has two bytes.
        matrices = self._down * self._across * siblings * slab * unit.operand.itemsize / 2 / machine.matrix_lanes
        starved = np.maximum(machine.least_subgroups * machine.subgroup_width / threads, 1)
        busy = matrices * starved + lines + loaded / threads
        alone = _SLAB_WAIT + _BARRIER_WAIT * (every.streams < 2) + _EXPOSED * busy
        cache = loaded / np.where(every.streams == 2, _UNSTAGED_CACHE_BYTES, _CACHE_BYTES)
        tensors = {node.attrs["tensor"] for node in surface(product.node.args) if node.op == "load"}
        if 2 * sum(self._state.placement[tensor].typical_bytes for tensor in tensors) > machine.cache_bytes:
            cache *= _FAR_SLOWDOWN
        prefetches = rounds > 1  # With one slab, nothing is in flight beside the work.
        return _Needs(
            streamed=streamed / WORD_BYTES / threads * prefetches,
            staged=staged / WORD_BYTES / threads * prefetches,
            shared=shared,
            matrices=rounds * matrices,
            lines=rounds * lines,
            cache=rounds * cache,
            alone=rounds * alone,
        )

    def _schedule(self, tiling: _Tiling, run_bits: int, depths: frozenset[Dim]) -> Schedule:
        """The schedule of one tiling.

        A side's bits are those of a fragment, the fragments held, and then the subgroups.
        """
        unit, thread_bits = self._unit, itertools.count(self._lane_bits)
        tiles: dict[Dim, list[int | None]] = {}
        for dim, side, held, subgroups, is_trimmed in (
            (self._columns, ("column", unit.c.columns), tiling.held_across, tiling.across, tiling.trims_columns),
            (self._rows, ("row", unit.c.rows), tiling.held_down, tiling.down, tiling.trims_rows),
        ):
            top = _TRIMMED_BITS if is_trimmed else 0
            bits = [*fragment_bits(unit.c_map, *side), *registers(held - top)]
            if dim is self._columns:
                run = [n for n, bit in enumerate(bits) if bit is None][:run_bits]
                bits = [*registers(len(run)), *(bit for n, bit in enumerate(bits) if n not in run)]
            tiles[dim] = [*bits, *itertools.islice(thread_bits, subgroups), *registers(top)]
        # Slices replace the highest register bits, but a thread keeps at least a vector of four totals.
        free = [(dim, n) for dim, bits in tiles.items() for n, bit in enumerate(bits) if bit is None][VECTOR_BITS:]
        slices = tuple(itertools.islice(thread_bits, tiling.slices))
        for bit, (dim, place) in zip(slices, reversed(free), strict=False):
            tiles[dim][place] = bit
        lanes = tuple(sorted(bit for bit in tiles[self._columns] if bit is not None))
        others = {dim: lanes[: bits_for(dim.points)] for dim in self._dims.inner}
        return Schedule(
            self._dims,
            1 << next(thread_bits),
            others | {dim: tuple(bits) for dim, bits in tiles.items()},
            unit.a.columns << (tiling.steps + tiling.slices),
            unit,
            depths,
            streams=tiling.streams,
            slices=slices,
            trimmed=self._rows if tiling.trims_rows else self._columns if tiling.trims_columns else None,
        )
