"""Schedules for stages whose speed is bound by memory: maps, reductions and scans. They also suit any other stage.

Neighbouring threads lie along the **lane dimension**, which is the one that carries most of the traffic, and each
thread holds a vector of it. There are three cases:

- In a reduction along rows, such as softmax, the lane dimension is an inner one, and threads share a row. That
  holds too where a few rows are interleaved, as in the mean colour of an image.
- In a map, or a reduction down columns, it is in the grid, and each thread has outputs of its own.
- In a transpose there are two such dimensions, and threads cover both.

`_Roles` finds which dimension plays which part. `_Layout` then deals out the bits, once for each setting of the
`_Knobs`.
"""

from typing import NamedTuple

from kgen.compiler.planning.accumulation import is_tally
from kgen.compiler.planning.dataflow import HEAVY, position
from kgen.compiler.planning.interleaving import Interleaving, find_interleaving
from kgen.compiler.planning.ownership import most_points
from kgen.compiler.planning.stages import Stage
from kgen.compiler.planning.state import PlanningState
from kgen.compiler.planning.strides import contiguous_axis, traffic
from kgen.compiler.scheduling.constraints import (
    LARGEST_THREAD_BITS,
    SMALL_THREAD_BITS,
    USUAL_THREAD_BITS,
    most_register_bits,
    most_thread_bits,
    register_tiles,
    snug_bits,
    unshared_axes,
    word_bits,
)
from kgen.compiler.scheduling.dims import Dim, Dims, item_length, vector_length
from kgen.compiler.scheduling.schedule import LANE_BITS, VECTOR_BITS, Bits, Schedule, bits_for, registers, thread_bits
from kgen.ir.nodes import Axis, Node, all_axes
from kgen.ir.tensor import bound_axes, indices
from kgen.ir.types import divide_up, u32

_WHOLE_ROW_BITS = 5
"""A row stays in registers between its passes if that takes at most this many register bits."""
_SHORT_ROW = 4
"""A row of at most this length is taken by one thread."""
_FEW_POINTS = 8
"""A dimension of at most this length is unrolled."""
_RUN_BITS = (5, 6)
"""The register bits to try for a run that holds whole blocks of quantised weights.

Such a run starts at a known byte, and has one scale.
"""
_SCANNED_RUN_BITS = (4, 3)
"""The same for a row that is scanned. Each run takes its own exchanges between threads, so long ones need fewer."""
_CROSSING_SHARE = 4
"""A second contiguous axis matters if its traffic is at least the first one's divided by this."""
_MANY_ROWS = 64
"""With this many rows for each compute unit, a subgroup can take several and the device is still full."""
_SEVERAL_ROWS = 12
"""With this many rows for each compute unit, a workgroup can take several."""
_SECTOR_BITS = 3
"""The thread bits of the neighbours that fill a sector of memory, even if each loads only one word."""
_WIDEST_VECTOR_BITS = 4
"""The register bits of a vector of 16 one-byte elements."""
_SHARED_ROW_BITS = 2
"""The register bits of the rows that a thread takes together, where they all need the same loads."""
_PLENTY_BITS, _STARVED_BITS = 2, -4
"""Above the first surplus, a reduction can afford long vectors. Below the second, even full subgroups are given up."""
_TALLY_BITS = 3
"""The further register bits of a thread that adds to a tally."""


class _Knobs(NamedTuple):
    """The settings that tell one streaming schedule from another."""

    thread_bits: int
    """The most thread bits to use."""
    unroll_bits: int
    """The base-2 logarithm of the loads that each thread should have in flight."""
    vectors: bool = True
    realigns: bool = False
    """Whether a row's tiles start early, so that a narrow store falls on whole words."""
    run_bits: int = 0
    """If it is not 0, a thread takes a run of this many register bits along a row, in place of one vector."""


def serial_schedule(state: PlanningState, stage: Stage) -> Schedule:
    """The schedule with one thread for each point of the grid. No two threads communicate, so it fits any device."""
    dims = Dims(state, stage)
    tiles = register_tiles(stage, dims)
    longest = sorted(dims.tiled, key=lambda dim: dim.points)[-1:]
    count = min(most_thread_bits(state, SMALL_THREAD_BITS), bits_for(longest[0].points)) if longest else 0
    return Schedule(dims, 1 << count, tiles | dict.fromkeys(longest, tuple(range(count))))


def word_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The serial schedule, changed to give each thread a whole word of a narrow store.

    There is none if that spares no atomics.
    """
    stores = [node for node in stage.nodes if node.op == "store" and node.attrs["mode"] == "set"]
    narrow = min(stores, key=lambda store: store.attrs["tensor"].dtype.itemsize, default=None)
    if narrow is None or {"addresses", "narrow_stores"} <= state.target.features:
        return []
    word, lane = registers(word_bits(narrow)), contiguous_axis(state, narrow)
    if not word or lane is None or lane not in stage.grid - stage.singles or unshared_axes(stage):
        return []
    dims = Dims(state, stage)
    owners = dims.holding[lane]
    count = min(most_thread_bits(state, SMALL_THREAD_BITS), max(bits_for(owners.points) - len(word), 0))
    return [Schedule(dims, 1 << count, register_tiles(stage, dims) | {owners: (*word, *range(count))})]


def streaming_schedules(state: PlanningState, stage: Stage) -> list[Schedule]:
    """The streaming schedules of a stage, the likeliest first.

    That is the usual workgroup with four loads in flight for each thread, unless the stage is one of three special
    kinds.
    """
    roles, usual = _Roles(state, stage), most_thread_bits(state)
    knobs = [
        *(_Knobs(usual, unroll_bits) for unroll_bits in (2, 0, 1, 3)),
        _Knobs(usual - 1, unroll_bits=2),
        _Knobs(most_thread_bits(state, USUAL_THREAD_BITS + 1), unroll_bits=1),
        _Knobs(usual - 2, unroll_bits=3),
        _Knobs(usual, unroll_bits=2, vectors=False),
    ]
    if roles.rereads_long_rows():
        knobs.insert(0, _Knobs(most_thread_bits(state, LARGEST_THREAD_BITS), unroll_bits=2))
    if roles.misaligned:
        knobs.insert(0, _Knobs(usual, unroll_bits=1, realigns=True))
    if roles.is_packed():
        shorter, longer = (_Knobs(usual, unroll_bits=0, run_bits=bits) for bits in _RUN_BITS)
        knobs = [shorter, knobs[0], longer, *knobs[1:]]
    if roles.only_scans_rows():
        knobs[1:1] = (_Knobs(usual, unroll_bits=0, run_bits=bits) for bits in _SCANNED_RUN_BITS)
    if state.hints.threads:
        knobs.append(_Knobs(most_thread_bits(state, bits_for(state.hints.threads)), unroll_bits=2))
    found = [_Layout(roles, knob).schedule() for knob in knobs]
    distinct = {(schedule.threads, *schedule.tiles.items()): schedule for schedule in found}
    return list(distinct.values())


class _Roles:
    """The part that each dimension of a stage plays, which is the same under all knobs."""

    def __init__(self, state: PlanningState, stage: Stage) -> None:
        self.state, self.stage = state, stage
        ranked = [
            (axis, moved)
            for axis, moved in traffic(state, stage.nodes).most_common()
            if axis not in stage.singles and axis not in stage.sampled
        ]
        lane = ranked[0][0] if ranked else None
        """The dimension along which neighbouring threads lie."""
        crossing = self._crossing_axis(ranked)
        """The second contiguous dimension of a transpose."""
        reused = self._reused_axes() if crossing is None else frozenset()
        """A short dimension of the grid that a thread holds whole, since its positions share loads or cache lines."""
        unshared = unshared_axes(stage)
        self.interleaving = self._interleaving(lane, unshared) if crossing is None and not reused else None
        """Where rows are interleaved, the row is the lane dimension, and the channels are the reused one."""
        if self.interleaving:
            lane, reused = self.interleaving.row, frozenset([self.interleaving.channel])
        self.dims = dims = Dims(state, stage, lambda axis: (axis is crossing, axis in reused, axis in unshared))
        self.fixed = register_tiles(stage, dims)
        """The tiles of the dimensions that loops hold, which no knob changes."""
        self.unshared = set(dims.of(unshared))
        self.crossing = dims.holding[crossing] if crossing else None
        self.reused = next(iter(dims.of(reused)), None)
        others = [dim for dim in dims.tiled if dim not in (self.crossing, self.reused)]
        others.sort(key=lambda dim: (lane in dim.axes, dim.points), reverse=True)
        self.grid, self.second_grid = (*others, None, None)[:2]
        """The dimensions of the grid that get threads. There are two only where a loop's length varies along one."""
        self.free = [dim for dim in dims.inner if dim not in self.fixed]
        """The inner dimensions that are left to lay out."""
        self.inner = max(self.free, key=lambda d: (lane in d.axes and d.points > _FEW_POINTS, d.covered), default=None)
        """The main one of those."""
        together = (dims.of(node.axes) for node in stage.nodes)
        self.meets_inner = {dim for held in together if self.inner in held for dim in held}
        """The dimensions that some node has together with the main inner one."""
        is_inner = (lane is not None and lane not in stage.grid) or not self.grid
        self.lane = self.inner if self.inner and is_inner else self.grid
        self.vector_bits = {
            dim: bits_for(vector_length(state, dims, dim, stage.nodes)) for dim in (self.lane, self.crossing) if dim
        }
        if self.interleaving and self.lane and self.reused:
            # The channels at four positions fill whole words. But if registers are short, the channels come first.
            spare_bits = most_register_bits(stage) - bits_for(self.reused.points)
            self.vector_bits[self.lane] = max(min(VECTOR_BITS, spare_bits), 0)
        self.misaligned = self._misaligned_access()

    def _crossing_axis(self, ranked: list[tuple[Axis, int]]) -> Axis | None:
        """A second axis of the grid along which much is contiguous, as in a transpose, or None.

        `ranked` has the axes by their traffic, the greatest first.
        """
        if len(ranked) < 2 or _CROSSING_SHARE * ranked[1][1] < ranked[0][1]:
            return None
        pair = [axis for axis, _ in ranked[:2]]
        if not all(axis in self.stage.grid and self.state.points([axis]) >= _SHORT_ROW for axis in pair):
            return None
        crosses = any(node.op in ("load", "store") and node.axes >= set(pair) for node in self.stage.nodes)
        return pair[1] if crosses else None

    def _reused_axes(self) -> frozenset[Axis]:
        """The short axes of the grid whose every point reads the whole of a reduction's largest input.

        The batch of a few vectors that are multiplied by one matrix is such an axis.
        """
        stage = self.stage
        loads = [node for node in stage.nodes if node.op == "load" and node.axes - stage.grid]
        if not loads:
            return frozenset()
        largest = max(loads, key=lambda node: self.state.points(node.axes))
        lacked = frozenset(axis for axis in stage.grid - largest.axes - stage.singles if axis.extent != 1)
        return lacked if 1 < self.state.points(lacked) <= _FEW_POINTS and lacked != stage.grid else frozenset()

    def _interleaving(self, lane: Axis | None, unshared: frozenset[Axis]) -> Interleaving | None:
        """The interleaved rows that the stage reduces, if their channels would otherwise be the `lane`."""
        stage = self.stage
        if lane not in stage.grid - stage.held - unshared:
            return None
        reduced = {axis for node in stage.nodes if node.op in HEAVY for axis in bound_axes(node)} - stage.grid
        found = find_interleaving(self.state, stage.nodes, stage.grid - stage.singles, reduced - stage.held)
        return found if found and found.channel is lane else None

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
            and node.attrs["tensor"].dtype.itemsize < u32.itemsize
            and position(node)[-1:] == row.axes
            and state.placement[node.attrs["tensor"]].strides[-1] == 1
            and all(dim is row or dim in self.dims.grid for dim in self.dims.of(node.axes))
            and not any(row.axes[0] in index.axes for index in indices(node)[:-1])
        ]
        largest = max(accesses, key=lambda node: state.points(node.axes), default=None)
        return largest if largest and self.vector_bits[row] == 0 else None

    def is_packed(self) -> bool:
        """Whether a long row is read in blocks, as quantised weights are: its position is divided or shifted."""
        row = self.lane
        if row is None or row is not self.inner or row.covered < 1 << (LANE_BITS + max(_RUN_BITS)):
            return False
        positions = (node.args[0] for node in self.stage.nodes if node.op in ("floordiv", "shr"))
        return any(node.op == "index" and node.attrs["axis"] in row.axes for node in positions)

    def only_scans_rows(self) -> bool:
        """Whether threads share a row that is scanned, and along which nothing is stored."""
        row = self.lane
        if (
            row is None
            or row is not self.inner
            or any(all_axes(indices(store)) >= {*row.axes} for store in self.stage.statements)
        ):
            return False
        return any(node.op == "scan" and bound_axes(node) == row.axes for node in self.stage.nodes)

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
        """Whether the stage makes several passes over rows that are too long for the usual workgroup to hold.

        The largest workgroup is then best. It may hold the row, and if it cannot, fewer rows compete for the cache.
        """
        row, held = self.inner, 1 << (USUAL_THREAD_BITS + _WHOLE_ROW_BITS)
        return bool(row and row is self.lane and self.passes(row) > 1 and row.covered > held)


class _Layout:
    """Deals out the bits of one schedule. Each method that lays out tiles gives the number of thread bits it used."""

    def __init__(self, roles: _Roles, knobs: _Knobs) -> None:
        self._roles, self._knobs, self._state = roles, knobs, roles.state
        self._tiles = dict(roles.fixed)
        self._spare_registers = max(most_register_bits(roles.stage) - sum(map(len, roles.fixed.values())), 0)
        if knobs.run_bits:
            self._spare_registers += _SECTOR_BITS

    def schedule(self) -> Schedule:
        """Lays out every dimension, and gives the schedule."""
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
        return Schedule(roles.dims, 1 << count, self._tiles, unrolled=self._unrolled(), realigned=realigned)

    def _unrolled(self) -> frozenset[Dim]:
        """The dimension of interleaved channels, if a thread holds all of them and their number is a literal."""
        channels = self._roles.reused
        if not self._roles.interleaving or channels is None or channels.extent != channels.points:
            return frozenset()
        return frozenset([channels] if 1 << len(self._tiles[channels]) >= channels.points else [])

    def _take(self, dim: Dim, wanted: int) -> Bits:
        """Takes up to `wanted` register bits for a dimension, out of those that are left."""
        count = 0 if dim in self._roles.unshared else max(0, min(wanted, self._spare_registers))
        self._spare_registers -= count
        return registers(count)

    def _vector(self, dim: Dim, most: int = _WIDEST_VECTOR_BITS) -> Bits:
        """Takes the register bits of one vector along a dimension."""
        misaligned = self._roles.misaligned if self._knobs.realigns else None
        wanted = bits_for(item_length(misaligned)) if misaligned else self._roles.vector_bits[dim]
        # Whole words matter more than compile time: a part of one is stored with atomics.
        self._spare_registers = max(self._spare_registers, min(wanted, VECTOR_BITS))
        return self._take(dim, min(wanted, most) if self._knobs.vectors else 0)

    def _surplus_bits(self, threads: int) -> int:
        """How many times a number of threads could be halved and still hide the latency of memory.

        It is negative if they are too few already. Half of the threads that the device can hold are taken to be enough.
        """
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
        """Lays neighbouring threads along one row, and gives the workgroup as many rows as it has threads for.

        The row's tile is a vector, then `row_threads` thread bits, then `held` register bits. A row of 1,000 f32 gets
        `(r r t0 t1 t2 t3 t4 t5 r r)`, so 64 threads hold it whole, and a workgroup of 256 takes four rows.
        """
        roles, knobs, grid, units = self._roles, self._knobs, self._roles.grid, self._state.units
        vector = self._take(row, knobs.run_bits) if knobs.run_bits else self._vector(row)
        rows = self._hold_reused()
        # A realigned row may reach into one more vector.
        overhang = (1 << len(vector)) - 1 if knobs.realigns else 0
        row_bits = max(bits_for(row.covered + overhang) - len(vector), 0)
        # Short vectors are unrolled once more, and long ones less, to keep the bytes in flight about the same.
        unroll = max(knobs.unroll_bits + min(VECTOR_BITS - len(vector), 1), 0)

        # Threads cover what unrolling leaves of the row, and at least a sector. More join in if the device would idle.
        row_threads = max(row_bits - unroll, min(row_bits, _SECTOR_BITS)) if roles.longest(row) > _SHORT_ROW else 0
        missing = max(-self._surplus_bits(rows << row_threads), 0)
        row_threads = min(row_threads + missing, row_bits, knobs.thread_bits)
        grid_threads = min(knobs.thread_bits - row_threads, bits_for(grid.points)) if grid else 0
        # Few rows are better spread over the compute units, as long as each workgroup keeps two subgroups.
        grid_threads = min(grid_threads, max(bits_for(rows // units), LANE_BITS + 1 - row_threads))

        passes = roles.passes(row)
        is_long = row_bits > LANE_BITS + 2 or bool(knobs.run_bits)  # More than four vectors for each lane.
        shares_loads = grid is not None and is_long and self._rows_share_a_load(row, grid)
        if grid and shares_loads and passes == 1 and rows >= _MANY_ROWS * units:
            # Each subgroup takes several rows, and loads what they have in common once.
            subgroup_bits = max(LANE_BITS, bits_for(self._state.target.limits.subgroup_width or 1))
            row_threads, grid_threads, unroll = min(subgroup_bits, knobs.thread_bits), 0, max(unroll - 1, 0)
            is_usual = knobs.thread_bits >= most_thread_bits(self._state)
            self._tiles[grid] = self._take(grid, _SHARED_ROW_BITS if is_usual else _SHARED_ROW_BITS + 1)
        elif grid and shares_loads and not roles.stores_along(row) and rows >= _SEVERAL_ROWS * units:
            # With fewer rows, it is a small workgroup that takes several.
            row_threads, grid_threads, unroll = min(row_bits, knobs.thread_bits - 1), 0, max(unroll, 1)
            self._tiles[grid] = self._take(grid, _SHARED_ROW_BITS)
        elif grid:
            self._tiles[grid] = tuple(range(row_threads, row_threads + grid_threads))

        # If the row is read more than once and the threads can hold it whole, they do.
        whole_row = max(bits_for(roles.longest(row) + overhang) - len(vector) - row_threads, 0)
        fits = whole_row + len(vector) <= _WHOLE_ROW_BITS and whole_row <= self._spare_registers
        held = whole_row if fits and (passes > 1 or whole_row <= unroll) else min(unroll, row_bits - row_threads)
        self._tiles[row] = (*vector, *range(row_threads), *self._take(row, held))
        if grid and held == whole_row and None not in self._tiles[grid]:
            # A short row leaves a thread few loads, so it takes several rows.
            more = min(unroll - held, self._surplus_bits(rows << row_threads), bits_for(grid.points) - grid_threads)
            self._tiles[grid] += self._take(grid, more)
        return row_threads + grid_threads

    def _rows_share_a_load(self, row: Dim, grid: Dim) -> bool:
        """Whether some load along the row is the same for all rows, like the vector that a matrix multiplies."""
        loaded = (self._roles.dims.of(node.axes) for node in self._roles.stage.nodes if node.op == "load")
        return any(row in dims and grid not in dims for dims in loaded)

    def _along_grid(self, grid: Dim) -> int:
        """Gives neighbouring threads neighbouring outputs, along `lanes` thread bits.

        If the outputs are too few to fill the device, `helpers` further bits share the reduction behind each.
        """
        state, roles, knobs, inner = self._state, self._roles, self._knobs, self._roles.inner
        outputs = state.points(roles.stage.grid)
        loops = any(node.op in HEAVY for node in roles.stage.nodes)
        if inner and outputs * inner.covered <= state.units * state.sizes.idle_points:
            # So little work ends soonest on as many threads as can each store whole words.
            vector_bits = max(map(word_bits, roles.stage.statements))
        elif not loops or self._surplus_bits(outputs) > _PLENTY_BITS:
            vector_bits = _WIDEST_VECTOR_BITS
        else:
            vector_bits = VECTOR_BITS
        vector = self._vector(grid, vector_bits)
        grid_bits = max(bits_for(grid.points) - len(vector), 0)
        surplus = self._surplus_bits(self._hold_reused() >> len(vector))
        lanes, helpers = min(grid_bits, knobs.thread_bits), 0
        if roles.second_grid:
            lanes = snug_bits(divide_up(grid.points, 1 << len(vector)), lanes)

        is_common = inner is not None and grid not in roles.meets_inner and inner.covered > _FEW_POINTS
        if inner and is_common:
            # All outputs along the grid need the same result, so their threads share the work of it.
            held = self._take(inner, min(bits_for(inner.covered) - lanes, knobs.unroll_bits))
            self._tiles[inner] = (*held, *range(min(lanes, bits_for(inner.covered))))
        elif inner:
            # Helpers make up a surplus of one bit, as long as each keeps a few terms and the lanes stay a subgroup.
            depth = bits_for(inner.covered)
            fewest_lanes = min(grid_bits, _SECTOR_BITS if surplus < _STARVED_BITS else LANE_BITS)
            helpers = max(min(1 - surplus, depth - bits_for(_FEW_POINTS), knobs.thread_bits - fewest_lanes), 0)
            lanes = min(grid_bits, knobs.thread_bits - helpers)
            is_short = roles.longest(inner) <= _FEW_POINTS
            unrolled = bits_for(roles.longest(inner)) if is_short else min(knobs.unroll_bits, depth - helpers)
            self._tiles[inner] = (*self._take(inner, unrolled), *range(lanes, lanes + helpers))

        if any(is_tally(state, store) for store in roles.stage.statements):
            # Each workgroup ends by adding its tally to the tensor, so there should be few of them.
            unroll = min(knobs.unroll_bits + _TALLY_BITS - len(vector), surplus, grid_bits - lanes)
        elif loops:
            unroll = 0
        else:
            unroll = min(knobs.unroll_bits - min(len(vector), VECTOR_BITS), surplus - 1, grid_bits - lanes)
        self._tiles[grid] = (*vector, *range(lanes), *self._take(grid, unroll))
        count = lanes + helpers
        if (second := roles.second_grid) and not is_common:
            more = min(knobs.thread_bits - count, bits_for(second.points))
            self._tiles[second] = tuple(range(count, count + more))
            count += more
        return count

    def _across(self, first: Dim, second: Dim) -> int:
        """Lays out a transpose.

        Each thread turns a small square in its registers, and a subgroup covers sectors both ways.
        """
        knobs = self._knobs
        bits = {first: list(self._vector(first, VECTOR_BITS + 1)), second: list(self._vector(second, VECTOR_BITS))}
        count = 0
        # Each side gets two thread bits, and then the sides take turns for as long as either needs more.
        for dim in [first, first, second, second] + [first, second] * LARGEST_THREAD_BITS:
            if count < knobs.thread_bits and len(bits[dim]) < bits_for(dim.points):
                bits[dim].append(count)
                count += 1
        for dim, found in bits.items():
            more = min(knobs.unroll_bits - 1 - found.count(None), bits_for(dim.points) - len(found))
            self._tiles[dim] = (*found, *self._take(dim, more))
        return count

    def _other_inner(self, dim: Dim) -> Bits:
        """The tile of a further inner dimension.

        It reuses the threads of the main one if no node has both. Otherwise it is unrolled if it is short, and a loop
        if not.
        """
        roles = self._roles
        threads = thread_bits(self._tiles.get(roles.inner, ())) if roles.inner else []
        if threads and dim not in roles.meets_inner:
            return tuple(threads[: bits_for(dim.points)])
        return self._take(dim, bits_for(roles.longest(dim))) if roles.longest(dim) <= _SHORT_ROW else ()
