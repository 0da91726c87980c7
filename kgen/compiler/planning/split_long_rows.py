"""Gives the few very long rows of a ragged reduction many workgroups each.

A schedule suits the typical row, and a sparse matrix may have some that are ten thousand times as long. So one dispatch
cuts the long rows into segments and lists those, the next reduces each segment, and the usual one joins their results.
"""

from kgen.compiler.planning.copying import can_copy, copy_at
from kgen.compiler.planning.dataflow import become
from kgen.compiler.planning.identities import REDUCING_OPS, identity_of, reducing_op
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable, space_of
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node, in_order
from kgen.ir.tensor import spans
from kgen.ir.types import boolean, i32

_SEGMENT = 4
"""A segment is so many times as long as the shortest long row."""
_SHARED_SEGMENTS = 4
"""So many threads join the results of a row's segments."""
_LONG_ROW = 16
"""A row is long from this many times the mean on. So at most one in so many is."""


def split_long_rows(state: PlanningState) -> None:
    """Splits the long rows of each skewed reduction.

    It needs `tiles` loops flattened, and must run before atomics are planned, since the list is made with one.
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
    """Whether a node is a large reduction over the rows that offsets cut a tensor into."""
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
        self._state, self._span, self._write = state, span, write
        (self._row,), (self._along,), op = span.axes, span.attrs["over"], self._op
        longest = max(state.sizes.long_row, _LONG_ROW * state.lengths[self._along])
        self._length, self._slots = _SEGMENT * longest, state.capacities[self._along] // longest + 1
        count, self._list = state.scratch("long_count", i32, ()), state.scratch("segments", i32, [self._slots, Expr(2)])
        """The row of each segment, and where the segment starts."""
        firsts = state.scratch_over("first_slot", i32, [self._row])
        (start, stop), zero, slots = span.args, write.size(Expr(0)), write.size(self._slots)
        for tensor in () if "addresses" in state.target.features else (self._list, firsts):
            write.fill(state, tensor, zero)  # It may be copied into a pool, unwritten parts and all.
        length = op("sub", op("maximum", stop, start), start)
        is_long = write.add("lt", boolean, write.size(Expr(longest)), length)
        segments = write.add(
            "where", i32, is_long, op("add", op("floordiv", op("sub", length, 1), self._length), 1), zero
        )
        write.store(count, (), zero)
        taking = write.store(count, (), segments, is_long)
        taking.attrs.update(mode="add", fetches=True)
        taken = write.add("result", i32, taking, position=0)
        taken.axes = taking.axes
        slot, own = self._slots_from(taken, op("minimum", op("add", taken, segments), slots), 1)
        begins = op("add", start, op("mul", op("sub", write.index(slot), taken), self._length))
        for field, value in enumerate((write.index(self._row), begins)):
            write.store(
                self._list, [slot, write.size(Expr(field))], value, write.add("const", boolean, value=True), own
            )
        write.store(firsts, [self._row], taken, is_long)

        self._slot = state.axis("slot", None)
        state.lengths[self._slot] = state.units * state.sizes.split_groups // 2
        self._listed = write.add("span", None, zero, op("minimum", write.load(count, ()), slots), over=(self._slot,))
        # Only a long row loads its first slot, so the others do not wait for that.
        row_if_long = write.add("where", i32, is_long, write.index(self._row), write.size(Expr(-1)))
        first = write.add("load", i32, row_if_long, slots, tensor=firsts)
        # Only rows that overlap can outnumber the slots. Those that lack some are reduced as any other is.
        is_listed = write.add("le", boolean, segments, op("sub", slots, first))
        is_listed = write.add("and", boolean, is_long, is_listed)
        self._own = first, write.add("where", i32, is_listed, op("add", first, segments), first)
        self._short = write.add(
            "span", None, start, write.add("where", i32, is_listed, start, stop), over=(self._along,)
        )

    def _op(self, name: str, a: Node, b: Node | int) -> Node:
        return self._write.add(name, i32, a, b if isinstance(b, Node) else self._write.size(Expr(b)))

    def _slots_from(self, start: Node, stop: Node, typical: int) -> tuple[Axis, Node]:
        """A new axis over some slots of each row, and its span."""
        slot = self._state.axis("segment", None)
        self._state.lengths[slot] = typical
        return slot, self._write.add("span", None, start, stop, over=(slot,))

    def split(self, node: Node) -> None:
        """Writes `node` as its reduction over a short row, joined with that of the segments of a long one."""
        state, write, op, kind, dtype = self._state, self._write, self._op, node.attrs["kind"], node.dtype
        along = state.axis(self._along.name, None)
        state.lengths[along], state.ragged[along] = self._length // 2, frozenset([self._slot])
        row, start = (write.load(self._list, [self._slot, write.size(Expr(field))]) for field in range(2))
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
        become(node, write.add(joining, dtype, short, long))
        write.nodes[-1] = node
