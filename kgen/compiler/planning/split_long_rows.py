"""Gives the few very long rows of a ragged reduction many workgroups each.

A schedule suits the typical row, and a sparse matrix may have some rows that are ten thousand times as long. So the
reduction becomes three dispatches. The first cuts the long rows into **segments**, and lists those in the **slots** of
a scratch tensor. The second reduces each segment. The third reduces each short row as usual, and for a long row
combines the results of its segments.
"""

from kgen.compiler.planning.copying import can_copy, copy_at
from kgen.compiler.planning.identities import REDUCING_OPS, identity_of, reducing_op
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable, space_of
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import spans
from kgen.ir.types import boolean, i32

_SEGMENT = 4
"""The length of a segment, as a multiple of the length from which a row counts as long."""
_SHARED_SEGMENTS = 4
"""The typical number of segments in a row, and so the number of threads that combine their results."""
_LONG_ROW = 16
"""A row counts as long from this many times the mean length. So at most one row in this many is long."""


def split_long_rows(state: PlanningState) -> None:
    """Splits the long rows of each large ragged reduction.

    It needs `tiles` loops to be flattened. It must run before atomics are planned, since the list is made with one.
    """
    write, lists = Writer(), dict[Node, _LongRows]()
    for node in state.body.nodes:
        if _may_be_skewed(state, node) and can_copy([node.args[0], *spans(node)[0].args], write.nodes):
            (span,) = spans(node)
            if span not in lists:
                lists[span] = _LongRows(state, span, write)
            lists[span].split(node)
        else:
            write.nodes.append(node)
    state.body.nodes = write.nodes


def _may_be_skewed(state: PlanningState, node: Node) -> bool:
    """Whether a node is a large reduction along ragged rows that are short on average, so that a few could dominate."""
    if node.op != "reduce" or node.attrs["kind"] not in REDUCING_OPS or len(spans(node)) != 1:
        return False
    (span,), (axis,) = spans(node), spans(node)[0].attrs["over"]
    if axis not in state.ragged or axis not in state.capacities or len(span.axes) != 1 or not is_storable(node.axes):
        return False
    if not span.axes <= node.axes:
        return False  # It reduces over the rows too.
    is_large = state.points(space_of(state, node)) >= state.sizes.skewed_points
    return is_large and state.lengths[axis] < max(state.sizes.long_row, _LONG_ROW)


class _LongRows:
    """The list of the segments of one span's long rows. A row's segments take neighbouring slots."""

    def __init__(self, state: PlanningState, span: Node, write: Writer) -> None:
        """Writes the statements that make the list."""
        self._state, self._span, self._write = state, span, write
        (self._row,), (self._along,) = span.axes, span.attrs["over"]
        op = write.index_op
        longest = max(state.sizes.long_row, _LONG_ROW * state.lengths[self._along])
        self._length = _SEGMENT * longest
        self._slots = state.capacities[self._along] // longest + 1
        count = state.scratch("long_count", i32, ())
        self._list = state.scratch("segments", i32, [self._slots, Expr(2)])
        """For each slot, the row of its segment and the position at which the segment starts."""
        firsts = state.scratch_over("first_slot", i32, [self._row])
        start, stop = span.args
        zero, slots = write.size(0), write.size(self._slots)
        if "addresses" not in state.target.features:
            # `fit_bindings` may copy the whole of a tensor into a pool, so no part of it may be left unwritten.
            write.fill(state, self._list, zero)
            write.fill(state, firsts, zero)

        # Each long row takes as many slots as it has segments, with an atomic on the count.
        length = op("sub", op("maximum", stop, start), start)
        is_long = write.add("lt", boolean, write.size(longest), length)
        rounded_up = op("add", op("floordiv", op("sub", length, 1), self._length), 1)
        segments = write.add("where", i32, is_long, rounded_up, zero)
        write.store(count, (), zero)
        taking = write.store(count, (), segments, is_long)
        taking.attrs.update(mode="add", fetches=True)
        taken = write.add("result", i32, taking, position=0)
        taken.axes = taking.axes

        # It then describes each segment in its slot, and notes its first slot.
        slot, own = self._slots_from(taken, op("minimum", op("add", taken, segments), slots), 1)
        begins = op("add", start, op("mul", op("sub", write.index(slot), taken), self._length))
        for field, value in enumerate((write.index(self._row), begins)):
            write.store(self._list, [slot, write.size(field)], value, write.add("const", boolean, value=True), own)
        write.store(firsts, [self._row], taken, is_long)
        self._slot = state.axis("slot", None)
        state.lengths[self._slot] = state.units * state.sizes.split_groups // 2
        self._listed = write.add("span", None, zero, op("minimum", write.load(count, ()), slots), over=(self._slot,))
        """The span of the slots that are in use."""

        # Only a long row loads its first slot, so the others do not wait for that load.
        row_if_long = write.add("where", i32, is_long, write.index(self._row), write.size(-1))
        first = write.add("load", i32, row_if_long, slots, tensor=firsts)
        # The slots can run out only if rows overlap. A row that did not get all of its own counts as short.
        is_listed = write.add("le", boolean, segments, op("sub", slots, first))
        is_listed = write.add("and", boolean, is_long, is_listed)
        self._own = first, write.add("where", i32, is_listed, op("add", first, segments), first)
        """The start and the stop of each row's slots, which are equal for a short row."""
        short_stop = write.add("where", i32, is_listed, start, stop)
        self._short = write.add("span", None, start, short_stop, over=(self._along,))
        """The original span for a short row, and an empty one for a long row."""

    def _slots_from(self, start: Node, stop: Node, typical: int) -> tuple[Axis, Node]:
        """Makes an axis that runs over the slots `start..stop-1` of each row, and gives it with its span."""
        slot = self._state.axis("segment", None)
        self._state.lengths[slot] = typical
        return slot, self._write.add("span", None, start, stop, over=(slot,))

    def split(self, node: Node) -> None:
        """Rewrites the reduction `node` as that of a short row, combined with that of the segments of a long one."""
        state, write, op = self._state, self._write, self._write.index_op
        kind, dtype = node.attrs["kind"], node.dtype
        along = state.axis(self._along.name, None)
        state.lengths[along], state.ragged[along] = self._length // 2, frozenset([self._slot])
        row, start = (write.load(self._list, [self._slot, write.size(field)]) for field in range(2))
        positions = {self._row: row, self._along: write.index(along)}
        term, stop = copy_at(state, [node.args[0], self._span.args[1]], write.nodes, positions, write)
        segment = write.add(
            "span", None, start, op("add", start, op("minimum", op("sub", stop, start), self._length)), over=(along,)
        )
        others = in_order(node.axes - {self._row})
        over = tuple(along if axis is self._along else axis for axis in node.attrs["over"])
        partials = state.scratch(f"{node.name or kind}_parts", dtype, [self._slots, *map(extent_of, others)])
        joining = reducing_op(kind, dtype)
        if "addresses" not in state.target.features:
            write.fill(state, partials, write.add("const", dtype, value=identity_of(joining, dtype)))
        reduced = write.add("reduce", dtype, term, segment, kind=kind, over=over)
        write.store(partials, [self._slot, *others], reduced, write.add("const", boolean, value=True), self._listed)
        slot, own = self._slots_from(*self._own, _SHARED_SEGMENTS)
        long = write.add("reduce", dtype, write.load(partials, [slot, *others]), own, kind=kind, over=(slot,))
        short = write.add("reduce", dtype, node.args[0], self._short, **node.attrs)
        short.at, short.name = node.at, node.name
        write.redefine(node, write.add(joining, dtype, short, long))
