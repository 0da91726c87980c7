"""Gives the few very long rows of a ragged reduction many workgroups each.

A schedule suits the typical row, and a sparse matrix may have some that are ten thousand times as long. So one dispatch
lists the long rows, the next reduces each of them in equal shares, and the usual one takes over those results.
"""

from kgen.compiler.planning.copying import can_copy, copy_at
from kgen.compiler.planning.dataflow import become
from kgen.compiler.planning.identities import REDUCING_OPS, identity_of, reducing_op
from kgen.compiler.planning.split_long import share_of
from kgen.compiler.planning.state import PlanningState, extent_of, is_storable, space_of
from kgen.compiler.planning.writer import Writer
from kgen.ir.index import Expr
from kgen.ir.nodes import Node, in_order
from kgen.ir.tensor import spans
from kgen.ir.types import boolean, i32

_PARTS = 8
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
            lists[span].split(node, write)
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
    is_large = state.points(space_of(state, node)) >= state.sizes.skewed_points
    return is_large and state.lengths[axis] < max(state.sizes.long_row, _LONG_ROW)


class _LongRows:
    """The list of the long rows of one span."""

    def __init__(self, state: PlanningState, span: Node, write: Writer) -> None:
        self._state, self._span, (self._row,), (self._along,) = state, span, span.axes, span.attrs["over"]
        longest = max(state.sizes.long_row, _LONG_ROW * state.lengths[self._along])
        self._slots = state.capacities[self._along] // longest + 1
        start, stop = span.args
        zero, one, nowhere, most, slots = map(write.size, (Expr(0), Expr(1), Expr(-1), Expr(longest), self._slots))
        is_long = write.add("lt", boolean, most, write.add("sub", i32, write.add("maximum", i32, stop, start), start))
        count = state.scratch("long_count", i32, ())
        write.store(count, (), zero)
        taking = write.store(count, (), one, is_long)
        taking.attrs.update(mode="add", fetches=True)
        taken = write.add("result", i32, taking, position=0)
        taken.axes = taking.axes
        # Only rows that overlap can outnumber the slots. Those that find none are reduced as any other is.
        is_listed = write.add("and", boolean, is_long, write.add("lt", boolean, taken, slots))
        places, self._rows = (
            state.scratch_over("slot", i32, [self._row]),
            state.scratch("long_rows", i32, [self._slots]),
        )
        if "addresses" not in state.target.features:
            write.fill(state, self._rows, zero)
        write.store(self._rows, [taken], write.index(self._row), is_listed)
        write.store(places, [self._row], write.add("where", i32, is_listed, taken, nowhere))
        self._place = write.load(places, [self._row])
        self._slot = state.axis("slot", None)
        state.lengths[self._slot] = state.sizes.spread_length
        filled = write.add("minimum", i32, write.load(count, ()), slots)
        self._listed = write.add("span", None, zero, filled, over=(self._slot,))
        own_stop = write.add("where", i32, write.add("lt", boolean, self._place, zero), stop, start)
        self._short = write.add("span", None, start, own_stop, over=(self._along,))

    def split(self, node: Node, write: Writer) -> None:
        """Writes `node` as its reduction over a short row, joined with that of the shares of a long one."""
        state, kind, dtype = self._state, node.attrs["kind"], node.dtype
        along = state.axis(self._along.name, None)
        state.lengths[along], state.ragged[along] = 2 * _PARTS * state.sizes.long_row, frozenset([self._slot])
        positions = {self._row: write.load(self._rows, [self._slot]), self._along: write.index(along)}
        term, *bounds = copy_at(state, [node.args[0], *self._span.args], write.nodes, positions, write)
        share = share_of(state, write.add("span", None, *bounds, over=(along,)), _PARTS, write)
        (part,), others = share.axes - {self._slot}, in_order(node.axes - {self._row})
        over = tuple(along if axis is self._along else axis for axis in node.attrs["over"])
        partials = state.scratch(f"{node.name or kind}_parts", dtype, [self._slots, *map(extent_of, (part, *others))])
        op = reducing_op(kind, dtype)
        identity = write.add("const", dtype, value=identity_of(op, dtype))
        if "addresses" not in state.target.features:
            write.fill(state, partials, identity)  # It may be copied into a pool, unwritten parts and all.
        reduced = write.add("reduce", dtype, term, share, kind=kind, over=over)
        write.store(
            partials, [self._slot, part, *others], reduced, write.add("const", boolean, value=True), self._listed
        )
        part = state.axis("part", Expr(_PARTS))
        found = write.add("load", dtype, self._place, *map(write.index, (part, *others)), identity, tensor=partials)
        long = write.add("reduce", dtype, found, kind=kind, over=(part,))
        short = write.add("reduce", dtype, node.args[0], self._short, **node.attrs)
        short.at, short.name = node.at, node.name
        become(node, write.add(op, dtype, short, long))
        write.nodes[-1] = node
