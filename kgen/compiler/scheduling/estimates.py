"""A model of the time of a stage with matrix products, fitted on an H200. It only ranks schedules."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Schedule, bits_for, pinned_length
from kgen.ir.nodes import Node

_SOFTWARE_UNROLLING = 128
"""Multiplications in a slab. A software driver takes up to minutes to compile the tiles that suit a GPU."""
_OTHER_REGISTERS = 40


class Shape(NamedTuple):
    """One product of a stage."""

    node: Node
    rows: Dim
    columns: Dim
    depth: Dim
    efforts: dict[Dim, int]
    """What it costs to stage an element of each side, where one that comes in a vector costs 1."""
    streams: bool
    """Its left operand could be streamed."""
    pins: bool
    """Its left operand could be pinned."""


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


class Estimator:
    def __init__(self, state: PlanningState, stage: Stage, shapes: Sequence[Shape], chunked: Collection[Dim]) -> None:
        self._state, self._stage, self._shapes, self._chunked = state, stage, shapes, chunked
        self._sides = {dim for shape in shapes for dim in (shape.rows, shape.columns)}

    def cycles(self, schedule: Schedule) -> float:
        """On the busiest compute unit, or infinity if the schedule would not fit."""
        machine = self._state.machine
        size = {dim: 1 << len(schedule.tiles[dim]) for dim in self._sides}
        needs = [self._needs(shape, schedule, size) for shape in self._shapes]
        shared, held = max(each.shared for each in needs), sum(each.held for each in needs)
        registers = held + max(each.passing for each in needs) + _OTHER_REGISTERS
        if shared > self._state.target.limits.shared_bytes or registers > machine.thread_registers - 16:
            return math.inf
        registers = min(registers + max(each.fragments for each in needs), machine.thread_registers)
        busy, waits = sum(each.busy for each in needs), sum(each.waits for each in needs)
        unrolled = sum(each.unrolled for each in needs)
        if self._state.target.cuts_loops and unrolled > _SOFTWARE_UNROLLING * len(needs):
            busy *= unrolled
        groups = math.prod(-(-dim.points // size.get(dim, 1)) for dim in schedule.dims.grid)
        turns = -(-groups // self._state.units)
        together = max(
            min(
                turns, machine.unit_registers // (registers * schedule.threads), machine.unit_shared_bytes // shared, 16
            ),
            1,
        )
        subgroups = together * schedule.threads / 32
        # Matrix units idle while a lone workgroup stages; large tiles of scalars spill.
        stalls = 1 + 0.7 / together if schedule.unit else 1.2 if held > 64 else 1
        if schedule.unit and not schedule.pins and any(shape.pins for shape in self._shapes):
            stalls *= 1.3
        stalls *= max(4 / subgroups, 1) * (1 + (1 if schedule.unit else 0.5) / subgroups)
        return turns * (busy * stalls + waits / together)

    def _needs(self, shape: Shape, schedule: Schedule, size: dict[Dim, int]) -> _Needs:
        _, rows, columns, depth, efforts, *_ = shape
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
        step = _step_cycles(schedule, rows, columns, effort, is_resident or schedule.streams)
        return _Needs(
            shared=staged * slab * itemsize + (staged * 16 if unit else slab * 32) + kept,
            held=down * across // threads + left_registers * is_pinned,
            passing=in_flight // threads * (length > slab or bool(unit and self._chunked)),
            fragments=left_registers * schedule.streams,
            unrolled=down * across * slab // threads,
            busy=slabs * (slab * step + (50 if unit else 0)) + runs * down * across / 8,
            waits=slabs * 240 + runs * 1000,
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
                runs *= (1 if dim in outer else chunks) * (1 + (chunks > 1))
        return runs


def _step_cycles(schedule: Schedule, rows: Dim, columns: Dim, staged: int, is_in_registers: bool) -> float:
    """A workgroup's cycles for one position of the sum, on a unit with 128 lanes and 128 bytes a cycle of shared."""
    tiles = [schedule.tiles[dim] for dim in (rows, columns)]
    outputs, subgroups = 1 << sum(map(len, tiles)), schedule.threads / 32
    if unit := schedule.unit:
        lanes = len(unit.c_map.lanes)
        own = [1 << sum(bit is None or bit < lanes for bit in bits) for bits in tiles]
        reads = subgroups * sum(own[is_in_registers:]) * unit.operand.itemsize / 128
        return outputs * unit.operand.itemsize / 2800 + reads / 2 + staged * unit.operand.itemsize / 24
    vectors = sum(max(1 << bits.count(None), 4) / 4 for bits in tiles)
    return outputs / 128 + subgroups * vectors * 0.9 + staged / 24
