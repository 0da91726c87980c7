"""A quick model of the time of a stage with matrix products, fitted on an H200.

Such a stage has hundreds of schedules, too many to lower. This ranks them from their tiles alone.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kgen.compiler.planning.dataflow import cone, loop_bounds
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Schedule, bits_for, pinned_length
from kgen.ir.machine import Machine
from kgen.ir.nodes import Node
from kgen.ir.types import DType

KEPT = 24
"""So many schedules of each manner are proposed, so that tuning can try those that the model does not favour.

Any lighter one is kept too, in case all of those spill.
"""
SUBGROUP_RECTANGLES = (1, 1), (2, 1), (1, 2), (2, 0), (3, 0), (1, 0), (0, 1), (0, 2), (0, 0)
"""The bits of a subgroup's number that go down the rows of a tile, and those that go across its columns."""
SOFTWARE_UNROLLING = 128
"""Multiplications in a slab. A software driver takes up to minutes to compile the tiles that suit a GPU."""
_OTHER_REGISTERS = 40
"""For addresses, counters and operands in passing."""
_WIDENING_REGISTERS = 40
"""What a driver takes besides, if it may, for operands that are unpacked on their way to FMA."""
_SLAB_WAIT, _TILE_WAIT = 240, 1000
"""The cycles that a workgroup waits for each slab's loads, and to start and end a tile of results."""
_MATRIX_SLAB_CYCLES = 50
"""What the barriers of a slab cost matrix units."""
_STAGED_A_CYCLE = 24
"""The elements that a compute unit moves from memory to a panel in a cycle, or the bytes for a matrix unit."""
_LONE_STALL = 0.7
"""The share of their time that matrix units idle while a lone workgroup stages."""
_SPILL_STALL, _UNPINNED_STALL = 1.2, 1.3
"""What a tile of more than 64 scalars a thread loses, and a loop that loads the same operand for each chunk."""


class Shape(NamedTuple):
    """One product of a stage."""

    node: Node
    left: tuple[Node, ...]
    rows: Dim
    columns: Dim
    depth: Dim
    efforts: dict[Dim, int]
    """What it costs to stage an element of each side, where one that comes in a vector costs 1."""
    along_depth: tuple[bool, bool]
    """Whether each operand comes from memory in vectors along the depth, so that it could be streamed."""
    narrow_type: DType | None
    pins: bool
    """Its left operand could be pinned."""
    steps: int
    """The instructions for each term: one for a product, and more for a pair."""


class _Needs(NamedTuple):
    """What one product takes of a workgroup: bytes of shared memory, registers of each thread, and cycles."""

    shared: int
    held: int
    passing: int
    """Registers for the loads in flight, which the next product can use again."""
    fragments: int
    """Registers for a streamed slab. The driver gives them up to the next slab's loads if it must."""
    unrolled: int
    busy: float
    waits: float


class ProductModel:
    """Ranks the schedules of one stage, whose products are `shapes`. `chunked` are the dimensions of its loops."""

    def __init__(self, state: PlanningState, stage: Stage, shapes: Sequence[Shape], chunked: Collection[Dim]) -> None:
        self._state, self._stage, self._shapes, self._chunked = state, stage, shapes, chunked
        bounds = (bound for node in stage.nodes if node.op == "tiles" for bound in loop_bounds(node))
        self._has_loaded_bounds = any(node.op == "load" for node in cone(bounds))
        self._sides = {dim for shape in shapes for dim in (shape.rows, shape.columns)}

    def cycles(self, schedule: Schedule) -> float:
        """The cycles of the busiest compute unit, or infinity if the schedule would not fit."""
        machine = self._state.machine
        size = {dim: 1 << len(schedule.tiles[dim]) for dim in self._sides}
        needs = [self._needs(shape, schedule, size) for shape in self._shapes]
        shared, held = max(each.shared for each in needs), sum(each.held for each in needs)
        registers = held + max(each.passing for each in needs) + _OTHER_REGISTERS
        if self._has_loaded_bounds:
            registers += needs[0].held  # The first product's results are all masked, each by a comparison of its own.
        if shared > self._state.target.limits.shared_bytes or registers > machine.thread_registers - 16:
            return math.inf
        if not schedule.unit and not self._chunked and any(shape.narrow_type for shape in self._shapes):
            registers += _WIDENING_REGISTERS
        registers = min(registers + max(each.fragments for each in needs), machine.thread_registers)
        busy, waits = sum(each.busy for each in needs), sum(each.waits for each in needs)
        unrolled = sum(each.unrolled for each in needs)
        if self._state.target.cuts_loops and unrolled > SOFTWARE_UNROLLING * len(needs):
            busy *= unrolled
        groups = math.prod(-(-dim.points // size.get(dim, 1)) for dim in schedule.dims.grid)
        turns = self._state.turns(groups)
        by_registers = machine.unit_registers // (registers * schedule.threads)
        together = max(min(math.ceil(turns), by_registers, machine.unit_shared_bytes // shared, 16), 1)

        def wave(count: int) -> float:
            """The cycles of so many workgroups, side by side on one compute unit."""
            subgroups = count * schedule.threads / machine.subgroup_width
            if schedule.unit:
                stalls = 1 + _LONE_STALL / count
                if not schedule.pins and any(shape.pins for shape in self._shapes):
                    stalls *= _UNPINNED_STALL
            else:
                stalls = _SPILL_STALL if held > 64 else 1
            stalls *= max(machine.least_subgroups / subgroups, 1) * (1 + (1 if schedule.unit else 0.5) / subgroups)
            return count * busy * stalls + waits

        full, last = divmod(math.ceil(turns), together)
        # Matrix units suffer most in a last wave that is not full, since nothing then covers its staging.
        if schedule.unit and last:
            return full * wave(together) + wave(last)
        return turns / together * wave(together)

    def _needs(self, shape: Shape, schedule: Schedule, size: dict[Dim, int]) -> _Needs:
        rows, columns, depth, efforts = shape.rows, shape.columns, shape.depth, shape.efforts
        unit, threads, down, across = schedule.unit, schedule.threads, size[rows], size[columns]
        itemsize = unit.operand.itemsize if unit else 4
        is_chunk, is_pinned = depth in self._chunked and depth in size, schedule.pins and shape.pins
        is_resident = is_chunk or is_pinned
        length = pinned_length(depth) if is_pinned else size[depth] if is_chunk else depth.covered
        slab = length if is_resident and unit else min(schedule.slab, 1 << bits_for(length))
        staged = across if is_resident or schedule.streams else down + across
        kept = (down * 4 + 16) * length if is_resident and not unit else 0
        # An element that is loaded alone takes a whole register while it is in flight.
        loaded = [columns] if is_resident else [rows, columns]
        in_flight = sum(size[side] * (4 if efforts[side] > 1 else itemsize) for side in loaded) * slab // 4
        left_registers = down * slab * itemsize // 4 // threads
        runs = self._runs(shape, schedule, size) * (-(-depth.covered // length) if is_chunk else 1)
        slabs = runs * -(-length // slab)
        effort = sum(size[side] * efforts[side] for side in loaded)
        if schedule.streams:  # Its writes to shared memory are saved, but it should load whole cache lines.
            effort -= down // 2 if slab * itemsize >= 128 else down // 4
        step = _step_cycles(self._state.machine, schedule, shape, effort, is_resident or schedule.streams > 0)
        return _Needs(
            shared=staged * slab * itemsize + (staged * 16 if unit else slab * 32) + kept,
            held=down * across // threads + (left_registers if is_pinned else 0),
            passing=in_flight // threads if length > slab or (unit and self._chunked) else 0,
            fragments=left_registers if schedule.streams else 0,
            unrolled=down * across * slab // threads,
            busy=slabs * (slab * step + (_MATRIX_SLAB_CYCLES if unit else 0)) + runs * down * across / 8,
            waits=slabs * _SLAB_WAIT + runs * _TILE_WAIT,
        )

    def _runs(self, shape: Shape, schedule: Schedule, size: dict[Dim, int]) -> int:
        """How many tiles of a product's results one workgroup computes."""
        dims = schedule.dims
        outer = [dim for dim in dims.of(shape.node.axes) if dim not in dims.grid]
        runs = math.prod(-(-dim.covered // size.get(dim, 1)) for dim in outer)
        # A loop runs afresh for each chunk of a stored dimension, and once more for the stores that lack it.
        for dim in dims.inner if self._chunked else ():
            if any(dim.axes[0] in store.axes for store in self._stage.statements):
                chunks = -(-dim.points // size.get(dim, 1))
                runs *= (1 if dim in outer else chunks) * (2 if chunks > 1 else 1)
        return runs


def _step_cycles(machine: Machine, schedule: Schedule, shape: Shape, staged: int, is_in_registers: bool) -> float:
    """A workgroup's cycles for one position of the sum. `is_in_registers` says so of the left operand."""
    tiles = [schedule.tiles[dim] for dim in (shape.rows, shape.columns)]
    outputs, subgroups = 1 << sum(map(len, tiles)), schedule.threads / machine.subgroup_width
    if unit := schedule.unit:
        lanes, itemsize = len(unit.c_map.lanes), unit.operand.itemsize
        left, right = (1 << sum(bit is None or bit < lanes for bit in bits) for bits in tiles)
        reads = subgroups * (right if is_in_registers else left + right) * itemsize / machine.line_bytes
        return outputs * itemsize / 2 / machine.matrix_lanes + reads / 2 + staged * itemsize / _STAGED_A_CYCLE
    vectors = sum(max(1 << bits.count(None), 4) / 4 for bits in tiles)
    return outputs * shape.steps / machine.lanes + subgroups * vectors * 0.9 + staged / _STAGED_A_CYCLE
