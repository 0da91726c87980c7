"""Schedules for stages that memory bounds: maps, reductions and scans.

Neighbouring threads lie along the **lane** dimension, which carries most of the traffic, and each holds a vector of it.
That is an inner dimension for a reduction along rows, and one of the grid for a map or a reduction down columns.
"""

from typing import NamedTuple

from kgen.compiler.planning.accumulation import is_tally
from kgen.compiler.planning.dataflow import HEAVY, position
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis, traffic
from kgen.compiler.scheduling.constraints import (
    USUAL_THREAD_BITS,
    most_register_bits,
    most_thread_bits,
    register_tiles,
    snug_bits,
    unshared_axes,
)
from kgen.compiler.scheduling.dims import Dim, Dims, item_length, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, Bits, Schedule, bits_for, registers, thread_bits
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices

_WHOLE_ROW_BITS = 5
"""A row stays in registers between its passes if that takes at most 32 a thread."""
_SHORT_ROW = 4
"""One thread takes a row that is no longer."""
_FEW_POINTS = 8
"""A dimension that is no longer is unrolled."""
_RUN_BITS = (5, 6)
"""Runs that hold whole blocks of quantised weights, which then start at known bytes and have one scale."""
_CROSSING_SHARE = 4
"""A second contiguous axis matters if it carries one part in so many of the first one's traffic."""
_MANY_ROWS = 64
"""With so many rows for each compute unit, a thread can take several and the device is still full."""
_SEVERAL_ROWS = 12
"""With so many, a workgroup can."""
_SECTOR_BITS = 3
"""So many neighbouring threads fill a sector of memory, even with one word each."""


class _Knobs(NamedTuple):
    """What tells the candidates apart."""

    thread_bits: int
    unroll_bits: int
    vectors: bool = True
    realigns: bool = False
    run_bits: int = 0
    """If set, a thread takes this long a run of a row in place of one vector."""


def serial_schedule(state: PlanningState, stage: Stage) -> Schedule:
    """One thread for each point of the grid. No two threads need to talk."""
    dims = Dims(state, stage)
    tiles = register_tiles(stage, dims)
    longest = sorted(dims.tiled, key=lambda dim: dim.points)[-1:]
    count = min(most_thread_bits(state, 7), bits_for(longest[0].points)) if longest else 0
    return Schedule(dims, 1 << count, tiles | dict.fromkeys(longest, tuple(range(count))))


def word_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The serial schedule with a whole word of each narrow store in a thread, or none if that spares no atomics."""
    stores = [node for node in stage.nodes if node.op == "store" and node.attrs["mode"] == "set"]
    narrow = min(stores, key=lambda store: store.attrs["tensor"].dtype.itemsize, default=None)
    if narrow is None or {"addresses", "narrow_stores"} <= state.target.features:
        return []
    word, lane = registers(bits_for(4 // narrow.attrs["tensor"].dtype.itemsize)), contiguous_axis(state, narrow)
    if not word or lane is None or lane not in stage.grid - stage.singles or unshared_axes(stage):
        return []
    dims = Dims(state, stage)
    owners = dims.holding[lane]
    count = min(most_thread_bits(state, 7), max(bits_for(owners.points) - len(word), 0))
    return [Schedule(dims, 1 << count, register_tiles(stage, dims) | {owners: (*word, *range(count))})]


def streaming_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The usual workgroup with four loads in flight for each thread, then others that are worth a try."""
    roles = _Roles(state, stage)
    most = most_thread_bits(state)
    knobs = [_Knobs(most_thread_bits(state, 10), 2)] if roles.rereads_long_rows() else []
    knobs += [_Knobs(most, 2), _Knobs(most, 0), _Knobs(most, 1), _Knobs(most, 3), _Knobs(most - 1, 2)]
    knobs += [_Knobs(most_thread_bits(state, 9), 1), _Knobs(most - 2, 3), _Knobs(most, 2, vectors=False)]
    if roles.misaligned:
        knobs[:0] = [_Knobs(most, 1, realigns=True)]
    if roles.is_packed():
        knobs[:0] = [_Knobs(most, 0, run_bits=_RUN_BITS[0])]
        knobs[2:2] = [_Knobs(most, 0, run_bits=_RUN_BITS[1])]
    if state.hints.threads:
        knobs.append(_Knobs(most_thread_bits(state, bits_for(state.hints.threads)), 2))
    found = [_Layout(roles, knob).schedule() for knob in knobs]
    return list({(s.threads, *s.tiles.items()): s for s in found}.values())


class _Roles:
    """The part that each dimension of a stage plays, whatever the knobs."""

    def __init__(self, state: PlanningState, stage: Stage) -> None:
        self.state, self.stage = state, stage
        ranked = [
            (axis, moved)
            for axis, moved in traffic(state, stage.nodes).most_common()
            if axis not in stage.singles and axis not in stage.sampled
        ]
        lane = ranked[0][0] if ranked else None
        crossing = self._crossing_axis(ranked)
        reused = self._reused_axes() if crossing is None else frozenset()
        unshared = unshared_axes(stage)
        self.dims = dims = Dims(state, stage, lambda axis: (axis is crossing, axis in reused, axis in unshared))
        self.fixed = register_tiles(stage, dims)
        self.unshared = set(dims.of(unshared))
        self.crossing = dims.holding[crossing] if crossing else None
        self.reused = next(iter(dims.of(reused)), None)
        others = [dim for dim in dims.tiled if dim not in (self.crossing, self.reused)]
        others.sort(key=lambda dim: (lane in dim.axes, dim.points), reverse=True)
        self.grid, self.second_grid = (*others, None, None)[:2]
        """The dimensions of the grid that get threads. There are two only where a loop's length varies along one."""
        self.free = [dim for dim in dims.inner if dim not in self.fixed]
        self.inner = max(self.free, key=lambda d: (lane in d.axes and d.points > _FEW_POINTS, d.covered), default=None)
        together = (dims.of(node.axes) for node in stage.nodes)
        self.meets_inner = {dim for held in together if self.inner in held for dim in held}
        is_inner = (lane is not None and lane not in stage.grid) or not self.grid
        self.lane = self.inner if self.inner and is_inner else self.grid
        self.vector_bits = {
            dim: bits_for(vector_length(state, dims, dim, stage.nodes)) for dim in (self.lane, self.crossing) if dim
        }
        self.misaligned = self._misaligned_access()

    def _crossing_axis(self, ranked: list[tuple[Axis, int]]) -> Axis | None:
        """A second axis of the grid along which much is contiguous, as in a transpose."""
        if len(ranked) < 2 or _CROSSING_SHARE * ranked[1][1] < ranked[0][1]:
            return None
        pair = [axis for axis, _ in ranked[:2]]
        if not all(axis in self.stage.grid and self.state.points([axis]) >= _SHORT_ROW for axis in pair):
            return None
        crosses = any(node.op in ("load", "store") and node.axes >= set(pair) for node in self.stage.nodes)
        return pair[1] if crosses else None

    def _reused_axes(self) -> frozenset[Axis]:
        """The few points of the grid that would each read the whole of a reduction's largest input."""
        stage = self.stage
        loads = [node for node in stage.nodes if node.op == "load" and node.axes - stage.grid]
        if not loads:
            return frozenset()
        largest = max(loads, key=lambda node: self.state.points(node.axes))
        lacked = frozenset(axis for axis in stage.grid - largest.axes - stage.singles if axis.extent != 1)
        return lacked if 1 < self.state.points(lacked) <= _FEW_POINTS and lacked != stage.grid else frozenset()

    def _misaligned_access(self) -> Node | None:
        """The largest narrow store along a long odd row, if its elements would otherwise take two atomics each.

        Loads gain nothing from realigning: neighbouring threads already use every byte of the sectors that they touch.
        """
        state, row, nodes = self.state, self.lane, self.stage.nodes
        if row is None or row is not self.inner or len(row.axes) > 1 or row.extent is None or self.stage.window:
            return None
        if {"addresses", "narrow_stores"} <= state.target.features:
            return None
        if row.points < state.sizes.realigned_row or any(node.op == "scan" or node.block for node in nodes):
            return None
        accesses = [
            node
            for node in nodes
            if node.op == "store"
            and node.attrs["tensor"].dtype.itemsize < 4
            and position(node)[-1:] == row.axes
            and state.placement[node.attrs["tensor"]].strides[-1] == 1
            and all(dim is row or dim in self.dims.grid for dim in self.dims.of(node.axes))
            and not any(row.axes[0] in index.axes for index in indices(node)[:-1])
        ]
        largest = max(accesses, key=lambda node: state.points(node.axes), default=None)
        return largest if largest and self.vector_bits[row] == 0 else None

    def is_packed(self) -> bool:
        """Whether a long row is cut into blocks, by a division or a shift of its position."""
        row = self.lane
        if row is None or row is not self.inner or row.covered < 1 << LANE_BITS + max(_RUN_BITS):
            return False
        positions = (node.args[0] for node in self.stage.nodes if node.op in ("floordiv", "shr"))
        return any(node.op == "index" and node.attrs["axis"] in row.axes for node in positions)

    def longest(self, dim: Dim) -> int:
        """The most positions of `dim` that a workgroup can have to cover."""
        return self.stage.window_length(dim.axes) or most_points(dim.axes)

    def passes(self, row: Dim) -> int:
        """How many times the stage goes along a row."""
        return self.stores_along(row) + sum(node.op in HEAVY - {"scan"} for node in self.stage.nodes)

    def stores_along(self, row: Dim) -> int:
        """How many stores go along a row."""
        return sum(row in self.dims.of(node.axes) for node in self.stage.nodes if node.op == "store")

    def rereads_long_rows(self) -> bool:
        """Whether the largest workgroup is best: it may hold the row, and else fewer rows compete for the cache."""
        row, held = self.inner, 1 << USUAL_THREAD_BITS + _WHOLE_ROW_BITS
        return bool(row and row is self.lane and self.passes(row) > 1 and row.covered > held)


class _Layout:
    """Deals out the bits of one schedule. Each method that lays out tiles gives the thread bits that it used."""

    def __init__(self, roles: _Roles, knobs: _Knobs) -> None:
        self._roles, self._knobs, self._state = roles, knobs, roles.state
        self._tiles = dict(roles.fixed)
        self._spare_registers = max(most_register_bits(roles.stage) - sum(map(len, roles.fixed.values())), 0)
        if knobs.run_bits:
            self._spare_registers += _SECTOR_BITS

    def schedule(self) -> Schedule:
        roles = self._roles
        if roles.lane is None:
            count = 0
        elif roles.lane is roles.inner:
            count = self._along_rows(roles.lane)
        elif roles.crossing:
            count = self._across(roles.lane, roles.crossing)
        else:
            count = self._along_grid(roles.lane)
        for dim in roles.free:
            if dim not in self._tiles:
                self._tiles[dim] = self._other_inner(dim)
        realigned = (roles.lane, roles.misaligned) if self._knobs.realigns and roles.lane and roles.misaligned else None
        return Schedule(roles.dims, 1 << count, self._tiles, realigned=realigned)

    def _take(self, dim: Dim, wanted: int) -> Bits:
        """As many of the `wanted` register bits as are left."""
        count = 0 if dim in self._roles.unshared else max(0, min(wanted, self._spare_registers))
        self._spare_registers -= count
        return registers(count)

    def _vector(self, dim: Dim, most: int = 4) -> Bits:
        """The register bits of one vector."""
        misaligned = self._roles.misaligned if self._knobs.realigns else None
        wanted = bits_for(item_length(misaligned)) if misaligned else self._roles.vector_bits[dim]
        # Whole words matter more than compile time: a part of one is stored with atomics.
        self._spare_registers = max(self._spare_registers, min(wanted, 2))
        return self._take(dim, min(wanted, most) if self._knobs.vectors else 0)

    def _surplus_bits(self, threads: int) -> int:
        """How many times `threads` can be halved and still hide the latency of memory; negative if they do not."""
        enough = self._state.units * self._state.machine.unit_threads // 2
        return threads.bit_length() - enough.bit_length()

    def _hold_reused(self) -> int:
        """Puts the reused dimension in registers, and gives the points of the grid that are left to share out."""
        reused, points = self._roles.reused, self._state.points(self._roles.stage.grid)
        if reused is None:
            return points
        self._tiles[reused] = self._take(reused, bits_for(reused.points))
        return points >> len(self._tiles[reused])

    def _along_rows(self, row: Dim) -> int:
        """Neighbouring threads share one row, and the workgroup takes as many rows as it has threads for."""
        roles, knobs, grid = self._roles, self._knobs, self._roles.grid
        vector = self._take(row, knobs.run_bits) if knobs.run_bits else self._vector(row)
        rows = self._hold_reused()
        # A realigned row may reach into one more vector.
        overhang = (1 << len(vector)) - 1 if knobs.realigns else 0
        row_bits = max(bits_for(row.covered + overhang) - len(vector), 0)
        # Short vectors are unrolled once more, and long ones less, to keep the bytes in flight about the same.
        unroll = max(knobs.unroll_bits + min(2 - len(vector), 1), 0)
        sharers = max(row_bits - unroll, min(row_bits, _SECTOR_BITS)) if roles.longest(row) > _SHORT_ROW else 0
        sharers = min(sharers + max(-self._surplus_bits(rows << sharers), 0), row_bits, knobs.thread_bits)
        grid_bits = min(knobs.thread_bits - sharers, bits_for(grid.points)) if grid else 0
        # Few rows are better spread over the compute units, as long as each workgroup keeps two subgroups.
        grid_bits = min(grid_bits, max(bits_for(rows // self._state.units), LANE_BITS + 1 - sharers))
        passes = roles.passes(row)
        is_long = row_bits > LANE_BITS + 2 or bool(knobs.run_bits)
        shares = grid is not None and is_long and self._rows_share(row, grid)
        if grid and shares and passes == 1 and rows >= _MANY_ROWS * self._state.units:
            # Each subgroup takes several rows, and loads what they have in common once.
            subgroup_bits = max(LANE_BITS, bits_for(self._state.target.limits.subgroup_width or 1))
            sharers, grid_bits, unroll = min(subgroup_bits, knobs.thread_bits), 0, max(unroll - 1, 0)
            self._tiles[grid] = self._take(grid, 2 if knobs.thread_bits >= most_thread_bits(self._state) else 3)
        elif grid and shares and not roles.stores_along(row) and rows >= _SEVERAL_ROWS * self._state.units:
            # With fewer rows, a small workgroup does so.
            sharers, grid_bits, unroll = min(row_bits, knobs.thread_bits - 1), 0, max(unroll, 1)
            self._tiles[grid] = self._take(grid, 2)
        elif grid:
            self._tiles[grid] = tuple(range(sharers, sharers + grid_bits))
        whole_row = max(bits_for(roles.longest(row) + overhang) - len(vector) - sharers, 0)
        fits = whole_row + len(vector) <= _WHOLE_ROW_BITS and whole_row <= self._spare_registers
        held = whole_row if fits and (passes > 1 or whole_row <= unroll) else min(unroll, row_bits - sharers)
        self._tiles[row] = (*vector, *range(sharers), *self._take(row, held))
        if grid and held == whole_row and None not in self._tiles[grid]:
            # A short row leaves a thread few loads, so it takes several rows.
            more = min(unroll - held, self._surplus_bits(rows << sharers), bits_for(grid.points) - grid_bits)
            self._tiles[grid] += self._take(grid, more)
        return sharers + grid_bits

    def _rows_share(self, row: Dim, grid: Dim) -> bool:
        """Whether some load along the row is the same for all rows, as a vector is that a matrix multiplies."""
        loaded = (self._roles.dims.of(node.axes) for node in self._roles.stage.nodes if node.op == "load")
        return any(row in dims and grid not in dims for dims in loaded)

    def _along_grid(self, grid: Dim) -> int:
        """Neighbouring threads take neighbouring outputs. Where those are too few, helpers share each reduction."""
        roles, knobs, inner = self._roles, self._knobs, self._roles.inner
        loops = any(node.op in HEAVY for node in roles.stage.nodes)
        has_plenty = self._surplus_bits(self._state.points(roles.stage.grid)) > 2
        vector_bits = 4 if has_plenty or not loops else 2
        if (
            inner
            and self._state.points(roles.stage.grid) * inner.covered
            <= self._state.units * self._state.sizes.idle_points
        ):
            # So little work ends soonest on as many threads as can each store whole words.
            vector_bits = max(bits_for(4 // store.attrs["tensor"].dtype.itemsize) for store in roles.stage.statements)
        vector = self._vector(grid, vector_bits)
        grid_bits = max(bits_for(grid.points) - len(vector), 0)
        surplus = self._surplus_bits(self._hold_reused() >> len(vector))
        lanes, helpers = min(grid_bits, knobs.thread_bits), 0
        if roles.second_grid:
            lanes = snug_bits(-(-grid.points >> len(vector)), lanes)
        is_apart = inner is not None and grid not in roles.meets_inner and inner.covered > _FEW_POINTS
        if inner and is_apart:
            # All outputs along the grid need the same result, so their threads share the work of it.
            held = self._take(inner, min(bits_for(inner.covered) - lanes, knobs.unroll_bits))
            self._tiles[inner] = (*held, *range(min(lanes, bits_for(inner.covered))))
        elif inner:
            depth = bits_for(inner.covered)
            fewest_lanes = min(grid_bits, _SECTOR_BITS if surplus < -4 else LANE_BITS)
            helpers = max(min(1 - surplus, depth - bits_for(_FEW_POINTS), knobs.thread_bits - fewest_lanes), 0)
            lanes = min(grid_bits, knobs.thread_bits - helpers)
            is_short = roles.longest(inner) <= _FEW_POINTS
            unrolled = bits_for(roles.longest(inner)) if is_short else min(knobs.unroll_bits, depth - helpers)
            self._tiles[inner] = (*self._take(inner, unrolled), *range(lanes, lanes + helpers))
        unroll = 0 if loops else min(knobs.unroll_bits - min(len(vector), 2), surplus - 1, grid_bits - lanes)
        if any(is_tally(self._state, store) for store in roles.stage.statements):
            # Each workgroup ends by adding its tally to the tensor, so there should be few of them.
            unroll = min(knobs.unroll_bits + 3 - len(vector), surplus, grid_bits - lanes)
        self._tiles[grid] = (*vector, *range(lanes), *self._take(grid, unroll))
        count = lanes + helpers
        if (second := roles.second_grid) and not is_apart:
            more = min(knobs.thread_bits - count, bits_for(second.points))
            self._tiles[second] = tuple(range(count, count + more))
            count += more
        return count

    def _across(self, first: Dim, second: Dim) -> int:
        """Each thread turns a small square in its registers, and a subgroup covers whole sectors both ways."""
        knobs = self._knobs
        bits = {first: list(self._vector(first, 3)), second: list(self._vector(second, 2))}
        count = 0
        for dim in (first, first, second, second, *(first, second) * 12):
            if count < knobs.thread_bits and len(bits[dim]) < bits_for(dim.points):
                bits[dim].append(count)
                count += 1
        for dim, found in bits.items():
            more = min(knobs.unroll_bits - 1 - found.count(None), bits_for(dim.points) - len(found))
            self._tiles[dim] = (*found, *self._take(dim, more))
        return count

    def _other_inner(self, dim: Dim) -> Bits:
        """A further inner dimension takes the first one's threads if the two never meet. A short one is unrolled."""
        roles = self._roles
        threads = thread_bits(self._tiles.get(roles.inner, ())) if roles.inner else []
        if threads and dim not in roles.meets_inner:
            return tuple(threads[: bits_for(dim.points)])
        return self._take(dim, bits_for(roles.longest(dim))) if roles.longest(dim) <= _SHORT_ROW else ()
