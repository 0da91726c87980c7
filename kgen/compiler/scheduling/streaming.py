"""Schedules for stages that memory bounds: maps, reductions and scans.

Neighbouring threads lie along the axis that carries most of the traffic, and each holds a vector of it.
"""

from collections.abc import Hashable
from typing import NamedTuple

from kgen.compiler.planning.accumulation import is_tally
from kgen.compiler.planning.dataflow import HEAVY, host_value
from kgen.compiler.planning.place_loops import coupled_axes
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import traffic
from kgen.compiler.scheduling.dims import Dim, Dims, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, Schedule, bits_for, registers, thread_bits
from kgen.ir.nodes import Axis

_UNROLLED_NODES = 4096
"""Registers times nodes stays below this, which bounds the time to compile."""
_WHOLE_ROW_BITS = 5
"""A row stays in registers between its passes if that takes at most 32 a thread."""


class _Knobs(NamedTuple):
    thread_bits: int
    unroll_bits: int
    vectors: bool = True


def unshared_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which a loop's length varies, so that a thread can take only one position at a time."""
    axes: set[Axis] = set()
    for node in stage.nodes:
        if node.op == "while":
            axes |= node.body.results[0].axes
        elif node.op == "range" or (node.op == "span" and "length" not in node.attrs):
            axes.update(*(bound.axes for bound in node.args[:2] if host_value(bound) is None))
    return frozenset(axes)


def register_tiles(stage: Stage, dims: Dims) -> dict[Dim, Bits]:
    """A loop that reduces what it carries keeps those dimensions whole, in each thread."""
    coupled = dims.of(axis for node in stage.nodes if node.op == "range" for axis in coupled_axes(node))
    return {dim: registers(bits_for(dim.extent.high)) for dim in coupled if dim.extent is not None}


def most_thread_bits(state: PlanningState, wanted: int = 8) -> int:
    return min(wanted, min(state.target.limits.max_threads, state.machine.workgroup_threads).bit_length() - 1)


def serial_schedule(state: PlanningState, stage: Stage) -> Schedule:
    """One thread for each point of the grid. No two threads need to talk."""
    dims = Dims(state, stage)
    tiles = register_tiles(stage, dims)
    shared = [dim for dim in dims.grid if not stage.is_part(dim.axes[0])]
    shared = sorted(shared, key=lambda dim: dim.points)[-1:]
    count = min(most_thread_bits(state, 7), bits_for(shared[0].points)) if shared else 0
    return Schedule(dims, 1 << count, tiles | dict.fromkeys(shared, tuple(range(count))))


def streaming_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    layout = _Layout(state, stage)
    most = most_thread_bits(state)
    knobs = [_Knobs(most_thread_bits(state, 10), 2)] if layout.rereads_long_rows() else []
    knobs += [_Knobs(most, 2), _Knobs(most, 0), _Knobs(most, 1), _Knobs(most, 3), _Knobs(most - 1, 2)]
    knobs += [_Knobs(most_thread_bits(state, 9), 1), _Knobs(most - 2, 3), _Knobs(most, 2, vectors=False)]
    found = [layout.schedule(knob) for knob in knobs]
    return list({(s.threads, *s.tiles.items()): s for s in found}.values())


class _Layout:
    def __init__(self, state: PlanningState, stage: Stage) -> None:
        self.state, self.stage = state, stage
        ranked = [(a, n) for a, n in traffic(state, stage.nodes).most_common() if not self.stage.is_part(a)]
        lane = ranked[0][0] if ranked else None
        crossing = self._crossing_axis(ranked)
        reused = self._reused_axes() if crossing is None else frozenset()

        def kind(axis: Axis) -> Hashable:
            return axis is crossing, axis in reused

        self.dims = dims = Dims(state, stage, kind)
        self.fixed = register_tiles(stage, dims)
        self.unshared = set(dims.of(unshared_axes(stage)))
        self.crossing = dims.holding[crossing] if crossing else None
        self.reused = next(iter(dims.of(reused)), None)
        apart = (self.crossing, self.reused)
        shared = [dim for dim in dims.grid if dim not in apart and not self.stage.is_part(dim.axes[0])]
        self.grid = max(shared, key=lambda dim: dim.points, default=None)
        self.free = [dim for dim in dims.inner if dim not in self.fixed]
        self.inner = max(self.free, key=lambda d: (lane in d.axes and d.points > 8, d.covered), default=None)
        together = (dims.of(node.axes) for node in stage.nodes)
        self.meets_inner = {dim for held in together if self.inner in held for dim in held}
        is_inner = (lane is not None and lane not in stage.grid) or not self.grid
        self.lane = self.inner if self.inner and is_inner else self.grid
        self.vectors = {
            d: bits_for(vector_length(state, dims, d, stage.nodes)) for d in (self.lane, self.crossing) if d
        }
        used = sum(len(bits) for bits in self.fixed.values())
        self.register_bits = max((_UNROLLED_NODES // len(stage.nodes)).bit_length() - 1 - used, 0)

    def _crossing_axis(self, ranked: list[tuple[Axis, int]]) -> Axis | None:
        """A second axis of the grid along which much is contiguous, as in a transpose."""
        if len(ranked) < 2 or 4 * ranked[1][1] < ranked[0][1]:
            return None
        pair = [axis for axis, _ in ranked[:2]]
        if not all(axis in self.stage.grid and self.state.points([axis]) >= 4 for axis in pair):
            return None
        crosses = any(node.op in ("load", "store") and node.axes >= set(pair) for node in self.stage.nodes)
        return pair[1] if crosses else None

    def _reused_axes(self) -> frozenset[Axis]:
        """The few points of the grid that would each read the whole of a reduction's largest input."""
        loads = [node for node in self.stage.nodes if node.op == "load" and node.axes - self.stage.grid]
        largest = max(loads, key=lambda node: self.state.points(node.axes), default=None)
        lacked = (
            frozenset(a for a in self.stage.grid - largest.axes if not self.stage.is_part(a) and a.extent != 1)
            if largest
            else frozenset()
        )
        return lacked if 1 < self.state.points(lacked) <= 8 and lacked != self.stage.grid else frozenset()

    def _longest(self, dim: Dim) -> int:
        return self.stage.window_length(dim.axes) or (2**31 if dim.extent is None else dim.extent.high)

    def _passes(self, row: Dim) -> int:
        nodes = self.stage.nodes
        return sum(row in self.dims.of(n.axes) if n.op == "store" else n.op in HEAVY - {"scan"} for n in nodes)

    def rereads_long_rows(self) -> bool:
        """Then the largest workgroup is best: it may hold the row, and else fewer rows compete for the cache."""
        row = self.inner
        return bool(row and row is self.lane and self._passes(row) > 1 and row.covered > 256 << _WHOLE_ROW_BITS)

    def schedule(self, knobs: _Knobs) -> Schedule:
        self.left = self.register_bits
        tiles = dict(self.fixed)
        if self.lane is None:
            count = 0
        elif self.lane is self.inner:
            count = self._along_rows(self.lane, knobs, tiles)
        elif self.crossing:
            count = self._across(self.lane, self.crossing, knobs, tiles)
        else:
            count = self._along_grid(self.lane, knobs, tiles)
        for dim in self.free:
            if dim not in tiles:
                tiles[dim] = self._other_inner(dim, tiles)
        return Schedule(self.dims, 1 << count, tiles)

    def _take(self, dim: Dim, wanted: int) -> Bits:
        count = 0 if dim in self.unshared else max(0, min(wanted, self.left))
        self.left -= count
        return registers(count)

    def _vector(self, dim: Dim, knobs: _Knobs, most: int = 4) -> Bits:
        # Whole words matter more than compile time: a part of one is stored with atomics.
        self.left = max(self.left, min(self.vectors[dim], 2))
        return self._take(dim, min(self.vectors[dim], most) if knobs.vectors else 0)

    def _spare_bits(self, threads: int) -> int:
        """How many times `threads` can be halved and still fill the device; negative if they do not."""
        return threads.bit_length() - (self.state.units * self.state.machine.unit_threads // 2).bit_length()

    def _reuse(self, tiles: dict[Dim, Bits]) -> int:
        if self.reused:
            tiles[self.reused] = self._take(self.reused, bits_for(self.reused.points))
        return self.state.points(self.stage.grid) >> len(tiles[self.reused] if self.reused else ())

    def _along_rows(self, row: Dim, knobs: _Knobs, tiles: dict[Dim, Bits]) -> int:
        vector = self._vector(row, knobs)
        rows = self._reuse(tiles)
        rest = max(bits_for(row.covered) - len(vector), 0)
        unroll = max(knobs.unroll_bits + min(2 - len(vector), 1), 0)
        count = max(rest - unroll, min(rest, 3)) if self._longest(row) > 4 else 0
        count = min(count + max(-self._spare_bits(rows << count), 0), rest, knobs.thread_bits)
        above = min(knobs.thread_bits - count, bits_for(self.grid.points)) if self.grid else 0
        above = max(min(above, bits_for(rows // self.state.units)), min(above, LANE_BITS + 1 - count))
        shares = self.grid and any(
            n.op == "load" and row in (held := self.dims.of(n.axes)) and self.grid not in held for n in self.stage.nodes
        )
        passes = self._passes(row)
        if self.grid and shares and passes == 1 and rest > LANE_BITS + 2 and rows >= 64 * self.state.units:
            # Each thread takes several rows, and loads what they have in common once.
            count = min(max(LANE_BITS, bits_for(self.state.target.limits.subgroup_width or 1)), knobs.thread_bits)
            above, unroll = 0, max(unroll - 1, 0)
            tiles[self.grid] = self._take(self.grid, 2 + (knobs.thread_bits < most_thread_bits(self.state)))
        elif self.grid:
            tiles[self.grid] = tuple(range(count, count + above))
        whole = max(bits_for(self._longest(row)) - len(vector) - count, 0)
        fits = whole + len(vector) <= _WHOLE_ROW_BITS and whole <= self.left and (passes > 1 or whole <= unroll)
        tiles[row] = (*vector, *range(count), *self._take(row, whole if fits else min(unroll, rest - count)))
        return count + above

    def _along_grid(self, grid: Dim, knobs: _Knobs, tiles: dict[Dim, Bits]) -> int:
        loops = any(node.op in HEAVY for node in self.stage.nodes)
        outputs = self.state.points(self.stage.grid)
        vector = self._vector(grid, knobs, 4 if not loops or self._spare_bits(outputs) > 2 else 2)
        rest = max(bits_for(grid.points) - len(vector), 0)
        spare = self._spare_bits(self._reuse(tiles) >> len(vector))
        count, helpers = min(rest, knobs.thread_bits), 0
        if self.inner:
            # Where the outputs are too few, threads share out the reduction as well.
            depth = bits_for(self.inner.covered)
            helpers = max(min(1 - spare, depth - 3, knobs.thread_bits - min(rest, 3 if spare < -4 else LANE_BITS)), 0)
            count = min(rest, knobs.thread_bits - helpers)
            is_short = self._longest(self.inner) <= 8
            unrolled = bits_for(self._longest(self.inner)) if is_short else min(knobs.unroll_bits, depth - helpers)
            tiles[self.inner] = (*self._take(self.inner, unrolled), *range(count, count + helpers))
        unroll = 0 if loops else min(knobs.unroll_bits - min(len(vector), 2), spare - 1, rest - count)
        if any(is_tally(self.state, store) for store in self.stage.statements):
            unroll = min(knobs.unroll_bits + 3 - len(vector), spare, rest - count)
        tiles[grid] = (*vector, *range(count), *self._take(grid, unroll))
        return count + helpers

    def _across(self, first: Dim, second: Dim, knobs: _Knobs, tiles: dict[Dim, Bits]) -> int:
        """Each thread turns a small square in its registers, and a subgroup covers whole sectors both ways."""
        bits = {dim: list(self._vector(dim, knobs, 3 if dim is first else 2)) for dim in (first, second)}
        count = 0
        for dim in (first, first, second, second, first, second, first, second, first, *[second, first] * 9):
            if count < knobs.thread_bits and len(bits[dim]) < bits_for(dim.points):
                bits[dim].append(count)
                count += 1
        for dim, found in bits.items():
            more = min(knobs.unroll_bits - 1 - found.count(None), bits_for(dim.points) - len(found))
            tiles[dim] = (*found, *self._take(dim, more))
        return count

    def _other_inner(self, dim: Dim, tiles: dict[Dim, Bits]) -> Bits:
        if self.inner in tiles and self.inner and dim not in self.meets_inner and thread_bits(tiles[self.inner]):
            return tuple(thread_bits(tiles[self.inner])[: bits_for(dim.points)])
        return self._take(dim, bits_for(self._longest(dim))) if self._longest(dim) <= 4 else ()
