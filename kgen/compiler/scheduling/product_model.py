"""A quick model of the time of a stage with matrix products, whose constants were fitted on an H200.

Such a stage has hundreds of schedules, too many to lower. This model ranks them from their tiles alone. It covers
products on FMA, and those on matrix units that `matrix_tiling.py` does not, such as attention's.

A product takes its sum one **slab** at a time. The workgroup **stages** each operand's slab, which means that it copies
it from device memory to a **panel** in shared memory, and every thread then reads what it needs from there.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kgen.compiler.planning.dataflow import depends_on_data, loop_bounds
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Schedule, bits_for, pinned_length
from kgen.ir.machine import Machine
from kgen.ir.nodes import Node
from kgen.ir.types import DType, divide_up, f32

KEPT = 24
"""How many schedules of each manner (plain, pinned or streamed) are proposed.

Tuning can then try some that the model does not favour. Any lighter one is kept too, in case all of those spill.
"""
SUBGROUP_RECTANGLES = (1, 1), (2, 1), (1, 2), (2, 0), (3, 0), (1, 0), (0, 1), (0, 2), (0, 0)
"""The ways to arrange a tile's subgroups: the bits of their number that go down the rows, and across the columns."""
SOFTWARE_UNROLLING = 128
"""The most multiplications that a thread should have in a slab, on a software driver.

Such a driver takes up to minutes to compile the tiles that suit a GPU.
"""
WORD_BYTES = f32.itemsize
"""The size of a register."""
ROW_PADDING = 16
"""The bytes that are added to each row of a panel, so that rows start on different banks of shared memory."""
_OTHER_REGISTERS = 40
"""The registers that a thread needs for addresses, counters and operands in passing."""
_REGISTER_MARGIN = 16
"""A schedule must leave this many of a thread's registers free, since the count is rough."""
_WIDENING_REGISTERS = 40
"""The further registers that a driver takes, if it may, for narrow operands that are unpacked for FMA."""
_SLAB_WAIT, _TILE_WAIT = 240, 1000
"""The cycles that a workgroup waits for each slab's loads, and to start and end a tile of results."""
_MATRIX_SLAB_CYCLES = 50
"""The cycles that matrix units lose at the barriers of each slab."""
_STAGED_A_CYCLE = 24
"""The elements that a compute unit moves from memory to a panel in a cycle, or the bytes for a matrix unit."""
_LONE_STALL = 0.7
"""The share of their time that matrix units idle while a workgroup that is alone on its compute unit stages."""
_MOST_HELD, _SPILL_STALL = 64, 1.2
"""On FMA, a tile of more results than this for each thread is slower by this factor."""
_UNPINNED_STALL = 1.3
"""The factor by which a loop is slower if it loads the same operand again for each chunk."""
_MATRIX_SUBGROUP_STALL, _FMA_SUBGROUP_STALL = 1, 0.5
"""The share of its time that a compute unit with one subgroup loses to latency. More subgroups divide it."""
_MOST_TOGETHER = 16
"""The most workgroups that are taken to share a compute unit."""
_RESULTS_A_CYCLE = 8
"""The results that a compute unit stores in a cycle."""
_LINE_BYTES = 128
"""The cache line of the GPU on which the model was fitted."""
_VECTOR_READ_CYCLES = 0.9
"""The cycles that a subgroup takes to read one vector for each lane from a panel."""


class TiledProduct(NamedTuple):
    """One product of a stage, with the dimensions that are its rows, its columns and its depth."""

    node: Node
    left: tuple[Node, ...]
    """The factors of the operand that has the rows."""
    rows: Dim
    columns: Dim
    depth: Dim
    efforts: dict[Dim, int]
    """For the rows and the columns, the cost of staging an element of that operand.

    One that comes in a vector costs 1.
    """
    along_depth: tuple[bool, bool]
    """Whether each operand comes from memory in vectors along the depth, so that it could be streamed."""
    narrow_type: DType | None
    pins: bool
    """Whether its left operand could be pinned."""
    steps: int
    """The instructions for each term: one for a product, and more for a reduction of pairs."""


class _Needs(NamedTuple):
    """What one product takes of a workgroup. Registers are those of each thread."""

    shared: int
    """Bytes of shared memory."""
    held: int
    """Registers for its results, and for a pinned operand."""
    passing: int
    """Registers for the loads in flight, which the next product can use again."""
    fragments: int
    """Registers for a streamed slab. The driver gives them up to the next slab's loads if it must."""
    unrolled: int
    """The multiplications of one thread in one slab."""
    busy: float
    """Cycles in which it keeps the compute unit busy."""
    waits: float
    """Cycles in which it only waits, and other workgroups can run."""


class ProductModel:
    """Ranks the schedules of one stage with `products`. `chunked` are the dimensions of its `tiles` loops."""

    def __init__(
        self, state: PlanningState, stage: Stage, products: Sequence[TiledProduct], chunked: Collection[Dim]
    ) -> None:
        self._state, self._stage, self._products, self._chunked = state, stage, products, chunked
        bounds = (bound for node in stage.nodes if node.op == "tiles" for bound in loop_bounds(node))
        self._has_loaded_bounds = depends_on_data(bounds)
        self._sides = {dim for product in products for dim in (product.rows, product.columns)}

    def cycles(self, schedule: Schedule) -> float:
        """The cycles of the busiest compute unit, or infinity if the schedule would not fit."""
        machine = self._state.machine
        size = {dim: 1 << len(schedule.tiles[dim]) for dim in self._sides}
        needs = [self._needs(product, schedule, size) for product in self._products]
        shared, held = max(each.shared for each in needs), sum(each.held for each in needs)
        registers = held + max(each.passing for each in needs) + _OTHER_REGISTERS
        if self._has_loaded_bounds:
            registers += needs[0].held  # The first product's results are all masked, each by a comparison of its own.
        if shared > self._state.target.limits.shared_bytes or registers > machine.thread_registers - _REGISTER_MARGIN:
            return math.inf
        if not schedule.unit and not self._chunked and any(product.narrow_type for product in self._products):
            registers += _WIDENING_REGISTERS
        registers = min(registers + max(each.fragments for each in needs), machine.thread_registers)
        busy, waits = sum(each.busy for each in needs), sum(each.waits for each in needs)
        unrolled = sum(each.unrolled for each in needs)
        if self._state.target.cuts_loops and unrolled > SOFTWARE_UNROLLING * len(needs):
            busy *= unrolled
        groups = math.prod(divide_up(dim.points, size.get(dim, 1)) for dim in schedule.dims.grid)
        turns = self._state.turns(groups)
        by_registers = machine.unit_registers // (registers * schedule.threads)
        by_shared = machine.unit_shared_bytes // shared
        together = max(min(math.ceil(turns), by_registers, by_shared, _MOST_TOGETHER), 1)

        def wave(count: int) -> float:
            """The cycles that `count` workgroups take, side by side on one compute unit."""
            subgroups = count * schedule.threads / machine.subgroup_width
            if schedule.unit:
                stalls = 1 + _LONE_STALL / count
                if not schedule.pins and any(product.pins for product in self._products):
                    stalls *= _UNPINNED_STALL
            else:
                stalls = _SPILL_STALL if held > _MOST_HELD else 1
            latency = _MATRIX_SUBGROUP_STALL if schedule.unit else _FMA_SUBGROUP_STALL
            stalls *= max(machine.least_subgroups / subgroups, 1) * (1 + latency / subgroups)
            return count * busy * stalls + waits

        full, last = divmod(math.ceil(turns), together)
        # Matrix units suffer most in a last wave that is not full, since nothing then covers its staging.
        if schedule.unit and last:
            return full * wave(together) + wave(last)
        return turns / together * wave(together)

    def _needs(self, product: TiledProduct, schedule: Schedule, size: dict[Dim, int]) -> _Needs:
        """What one product takes under a schedule, whose tiles have the lengths in `size`."""
        rows, columns, depth, efforts = product.rows, product.columns, product.depth, product.efforts
        unit, threads, down, across = schedule.unit, schedule.threads, size[rows], size[columns]
        itemsize = unit.operand.itemsize if unit else WORD_BYTES

        # The left operand is resident if it is not loaded slab by slab: it is pinned, or another product's result.
        is_chunk, is_pinned = depth in self._chunked and depth in size, schedule.pins and product.pins
        is_resident = is_chunk or is_pinned
        length = size[depth] if is_chunk else depth.covered
        if is_pinned:
            length = pinned_length(depth)
        slab = length if is_resident and unit else min(schedule.slab, 1 << bits_for(length))
        runs = self._runs(product, schedule, size) * (divide_up(depth.covered, length) if is_chunk else 1)
        slabs = runs * divide_up(length, slab)

        # A matrix unit's panels have a row for each position of a side. FMA's two have one for each of the slab.
        staged = across if is_resident or schedule.streams else down + across
        padding = ROW_PADDING * (staged if unit else 2 * slab)
        resident_bytes = (down * WORD_BYTES + ROW_PADDING) * length if is_resident and not unit else 0

        # An element that is loaded alone takes a whole register while it is in flight.
        loaded = [columns] if is_resident else [rows, columns]
        bytes_a_step = sum(size[side] * (WORD_BYTES if efforts[side] > 1 else itemsize) for side in loaded)
        in_flight = bytes_a_step * slab // WORD_BYTES
        left_registers = down * slab * itemsize // WORD_BYTES // threads

        effort = sum(size[side] * efforts[side] for side in loaded)
        if schedule.streams:
            # Streaming saves the writes to shared memory. It gains half as much unless it loads whole cache lines.
            effort -= down // 2 if slab * itemsize >= _LINE_BYTES else down // 4
        step = _step_cycles(self._state.machine, schedule, product, effort, is_resident or schedule.streams > 0)
        return _Needs(
            shared=staged * slab * itemsize + padding + resident_bytes,
            held=down * across // threads + (left_registers if is_pinned else 0),
            passing=in_flight // threads if length > slab or (unit and self._chunked) else 0,
            fragments=left_registers if schedule.streams else 0,
            unrolled=down * across * slab // threads,
            busy=slabs * (slab * step + (_MATRIX_SLAB_CYCLES if unit else 0)) + runs * down * across / _RESULTS_A_CYCLE,
            waits=slabs * _SLAB_WAIT + runs * _TILE_WAIT,
        )

    def _runs(self, product: TiledProduct, schedule: Schedule, size: dict[Dim, int]) -> int:
        """How many tiles of a product's results one workgroup computes."""
        dims = schedule.dims
        outer = [dim for dim in dims.of(product.node.axes) if dim not in dims.grid]
        runs = math.prod(divide_up(dim.covered, size.get(dim, 1)) for dim in outer)
        if not self._chunked:
            return runs
        # A loop runs afresh for each chunk of a stored dimension, and once more for the stores that lack it.
        for dim in dims.inner:
            if any(dim.axes[0] in store.axes for store in self._stage.statements):
                chunks = divide_up(dim.points, size.get(dim, 1))
                runs *= (1 if dim in outer else chunks) * (2 if chunks > 1 else 1)
        return runs


def _step_cycles(
    machine: Machine, schedule: Schedule, product: TiledProduct, staged: int, is_in_registers: bool
) -> float:
    """A workgroup's cycles for one position of the sum: multiplying, reading the panels, and staging.

    `staged` is the effort of the staging. `is_in_registers` says that the left operand needs no panel.
    """
    tiles = [schedule.tiles[dim] for dim in (product.rows, product.columns)]
    outputs, subgroups = 1 << sum(map(len, tiles)), schedule.threads / machine.subgroup_width
    if unit := schedule.unit:
        lanes, itemsize = len(unit.c_map.lanes), unit.operand.itemsize
        left, right = (1 << sum(bit is None or bit < lanes for bit in bits) for bits in tiles)
        reads = subgroups * (right if is_in_registers else left + right) * itemsize / machine.line_bytes
        # `matrix_lanes` counts f16, which has two bytes.
        return outputs * itemsize / 2 / machine.matrix_lanes + reads / 2 + staged * itemsize / _STAGED_A_CYCLE
    vectors = sum(max(1 << bits.count(None), 4) / 4 for bits in tiles)
    return (
        outputs * product.steps / machine.lanes + subgroups * vectors * _VECTOR_READ_CYCLES + staged / _STAGED_A_CYCLE
    )
