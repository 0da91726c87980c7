"""Lowers the loads and stores of a tile: their addresses, their guards and their bounds checks.

Every access is guarded unless it is proved to be in range, at absent positions too. So a driver's own checks can be
turned off. This module works out an address and a guard for each register, and `buffers` and `writes` then emit the
accesses.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kgen.compiler.lowering.buffers import Fetched
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.exchanges import widened
from kgen.compiler.lowering.indexing import Guard, both
from kgen.compiler.lowering.reports import check_indices, emit_report
from kgen.compiler.lowering.tiles import Frame, Tile, occupied
from kgen.compiler.lowering.turns import prepare_turns
from kgen.compiler.lowering.writes import Write, join_runs
from kgen.compiler.planning.accumulation import accumulates, is_tally
from kgen.compiler.planning.copying import offset_of
from kgen.compiler.planning.dataflow import position
from kgen.compiler.planning.strides import contiguous_axis
from kgen.compiler.scheduling.dims import Dim, Run, address_runs, item_length
from kgen.ir.index import Expr, at_most
from kgen.ir.nodes import Node
from kgen.ir.pacing import takes_turns
from kgen.ir.tensor import Tensor, checked_where, fill_of, indices, stored
from kgen.ir.types import carrier


class _Addressed(NamedTuple):
    """For each register of an access: its address, and the guards under which that may be used."""

    addresses: list[Expr]
    exists: list[Guard]
    """The guards of the axes that index the tensor bare. They fail at absent positions, which is never an error."""
    in_range: list[Guard]
    """The guards of the other indices. Where one fails, a load gives its fill or raises a fault."""


def _address(context: Context, access: Node, tensor: Tensor, dims: Sequence[Dim], frame: Frame) -> _Addressed:
    """Works out the address and the guards of each register of an access, over the dimensions `dims`."""
    count = context.count(dims, frame)
    addresses = [context.planning.placement[tensor].offset] * count
    exists: list[Guard] = [()] * count
    in_range = list(exists)
    for run in address_runs(context.planning, context.dims, access, tensor):
        is_covered, is_read_only = "covered" in access.attrs, tensor not in context.stage.writes
        own, terms, guards, is_bare = _terms(context, run, frame, is_covered, is_read_only)
        spread = context.spread([term * run.stride for term in terms], own, dims, frame)
        addresses = [address + term for address, term in zip(addresses, spread, strict=True)]
        if any(guards):
            kept = exists if is_bare else in_range
            kept[:] = map(both, kept, context.spread(guards, own, dims, frame))
    # Along a realigned row, adding a term that is always 0 can show that the addresses are aligned.
    for zero in (frame[dim].stretch.zero for dim in dims):
        if zero != 0 and (addresses[0] + zero).step > addresses[0].step:
            addresses = [address + zero for address in addresses]
    return _Addressed(addresses, exists, in_range)


def address_of(context: Context, access: Node, frame: Frame) -> Expr:
    """The address of the first register of a load or store."""
    return _address(context, access, _source(context, access), context.dims_of(access), frame).addresses[0]


def _terms(
    context: Context, run: Run, frame: Frame, is_covered: bool, is_read_only: bool
) -> tuple[tuple[Dim, ...], list[Expr], list[Guard], bool]:
    """Works out one run's part of an address. A run is neighbouring indices that can be taken as one.

    Returns the dimensions that it depends on, its index and its guard for each of their registers, and whether those
    guards only say that a position exists.
    """
    if run.node is None:
        tile = frame[context.dims.holding[run.axes[0]]]
        return (tile.dim,), tile.coordinates(run.axes), context.inside(tile), True
    own = context.dims_of(run.node)
    terms = context.indices(run.node, own, frame)
    if is_covered:
        return own, terms, context.present(own, own, frame), True
    if run.node.op == "index" and own[0].extent is None:
        tile = frame[own[0]]
        if tile.stretch.start.low >= 0 and at_most(tile.stretch.stop, run.extent):
            return own, terms, context.inside(tile), True
    if len(own) == 1 and frame[own[0]].pulled and is_read_only and stays_inside(run.node, run.extent):
        return own, terms, [()] * len(terms), False
    return own, terms, [context.index.within(term, run.extent) for term in terms], False


def stays_inside(index: Node, extent: Expr) -> bool:
    """Whether an index is an axis plus a number, and is in range at every position of that axis."""
    base, offset = offset_of(index)
    if base is None or base.op != "index" or offset < 0 or (length := base.attrs["axis"].extent) is None:
        return False
    # An axis that has a position is not empty, so the clamp in an extent such as `max(0, n - 2)` does nothing.
    clamp = length.atom.operands if length.atom and length.atom.operator == "max" else ()
    lengths = [length, *(operand for operand in clamp if Expr(0) in clamp and operand != 0)]
    return any(at_most(each + offset, extent) for each in lengths)


def _live(context: Context, where: Node | None, dims: Sequence[Dim], frame: Frame) -> list[Guard]:
    """For each register, the guard that its position exists and that `where` holds there."""
    present = context.present(dims, dims, frame)
    if where is None:
        return present
    return [both(guard, (holds,)) for guard, holds in zip(present, context.nodes(where, dims, frame), strict=True)]


def fetch(context: Context, load: Node, frame: Frame) -> tuple[list[Fetched], list[Guard]]:
    """Starts a load, and emits nothing that would wait for it, so that other work can go on meanwhile.

    Returns the elements, still in their items, and the guards that their indices are in range.
    """
    key = ("fetched", context.key(load, frame))
    known: tuple[list[Fetched], list[Guard]] | None = context.emitter.recall(key)
    if known is None:
        tensor, dims = _source(context, load), context.dims_of(load)
        addresses, exists, in_range = _address(context, load, tensor, dims, frame)
        where = checked_where(load)
        if "fault" in load.attrs:
            check_indices(context, load, dims, frame, _live(context, where, dims, frame), in_range)
        if where and all(any(axis in index.axes for index in indices(load)) for axis in where.axes):
            # Where the mask fails, the element is not even read, since another thread may be writing it.
            in_range = list(map(both, in_range, _live(context, where, dims, frame)))
        if context.stage.window and tensor in context.stage.writes:
            # A position past the end of the window is another workgroup's, which may be writing its element.
            exists = list(map(both, exists, _live(context, None, dims, frame)))
        guards = list(map(both, exists, in_range))
        known = context.buffers.fetch(tensor, addresses, guards, load, _sharers(context, load)), in_range
        context.emitter.remember(key, known)
    return known


def _sharers(context: Context, load: Node) -> int:
    """How many loads may find their elements in one vector with this one's, as `p[i, 0]` and `p[i, 1]` do."""
    if not indices(load):
        return 1
    row, offset = _row_of(load)
    if not context.rows_loaded:
        for other in context.stage.nodes:
            if other.op == "load" and indices(other):
                key, place = _row_of(other)
                context.rows_loaded.setdefault(key, set()).add(place)
    near = range(offset - item_length(load) + 1, offset + item_length(load))
    return max(len(context.rows_loaded.get(row, set()).intersection(near)), 1)


def _row_of(load: Node) -> tuple[Hashable, int]:
    """What a load has in common with those at a fixed distance along its last dimension, and its own place there."""
    base, offset = offset_of(indices(load)[-1])
    return (load.attrs["tensor"], position(load)[:-1], base), offset


def _source(context: Context, load: Node) -> Tensor:
    """The tensor that a load really reads, which may be a copy of the one that it names."""
    return context.stage.redirected.get(load.attrs["tensor"], load.attrs["tensor"])


def load(context: Context, node: Node, frame: Frame) -> list[Node]:
    """The registers of a load."""
    fetched, in_range = fetch(context, node, frame)
    values = [context.buffers.element(_source(context, node), item) for item in fetched]
    if node in context.steering:
        # An item may end in padding, which must not send a thread to a stray address or down a slow path.
        exists = _address(context, node, _source(context, node), context.dims_of(node), frame).exists
        zeros = [context.emitter.const(0, carrier(node.dtype))] * len(values)
        values = list(map(context.index.masked, values, map(both, exists, in_range), zeros))
    if fill := fill_of(node):
        fills = context.nodes(fill, context.dims_of(node), frame)
    elif "fault" in node.attrs:
        fills = [context.emitter.const(0, carrier(node.dtype))] * len(values)
    else:
        return values
    return list(map(context.index.masked, values, in_range, fills))


def prepare_store(context: Context, store: Node, dims: Sequence[Dim], frame: Frame) -> Callable[[], None]:
    """Evaluates all that a store needs, and returns a function that emits the write.

    The two are apart so that a stage can finish all its loads before it overwrites anything. `dims` are the dimensions
    that the store runs over.
    """
    tensor, (value, where) = store.attrs["tensor"], stored(store)
    frame, values = widened(context, store, dims, frame) or (frame, context.nodes(value, dims, frame))
    addresses, _, in_range = _address(context, store, tensor, dims, frame)
    is_plain = where.op == "const" and where.attrs["value"]
    live = _live(context, None if is_plain else where, dims, frame)
    if "fault" in store.attrs:
        check_indices(context, store, dims, frame, live, in_range)
    leads = context.workgroup.leads(occupied(frame[dim] for dim in dims))
    guards = [both(leads, a, b) for a, b in zip(live, in_range, strict=True)]
    if store.attrs["mode"] == "report":
        emit_report(context, store, dims, frame, guards)
        return lambda: None
    if takes_turns(store):
        return prepare_turns(context, store, dims, frame, list(zip(addresses, values, guards, strict=True)))
    if accumulates(store) and tensor.dtype.itemsize == 4 and not is_tally(context.planning, store):
        join_runs(context, store, _runs(context, store, dims, frame), addresses, values, guards)
    is_dense = is_plain and context.planning.placement[tensor].made and not any(in_range)
    overhangs = is_dense and any(_covers(frame[dim], tensor, addresses) for dim in dims)
    may_fill_words = _may_fill_words(context, store, dims, frame)
    return Write(context, store, addresses, values, guards, overhangs, may_fill_words)


def _covers(tile: Tile, tensor: Tensor, addresses: list[Expr]) -> bool:
    """Whether a tile runs straight through a whole tensor, so that its absent positions lie in the padding after it."""
    is_straight = tile.positions == addresses and tile.limits == (tensor.size,)
    return is_straight and not tile.stretch.loose and tile.stretch.floor is None


def _runs(context: Context, store: Node, dims: Sequence[Dim], frame: Frame) -> list[list[int]]:
    """The registers of an accumulating store, in runs of neighbours that may fall on one element."""
    merging = [dim for dim in dims if not set(dim.axes) <= set(position(store))]
    along = max(merging, key=lambda dim: len(frame[dim].offsets), default=None)
    if along is None:
        return []
    order = [*(dim for dim in dims if dim is not along), along]
    numbers = context.spread(range(context.count(dims, frame)), dims, order, frame)
    length = len(frame[along].offsets)
    return [list(numbers[first : first + length]) for first in range(0, len(numbers), length)]


def _may_fill_words(context: Context, store: Node, dims: Sequence[Dim], frame: Frame) -> bool:
    """Whether neighbouring registers are the elements of a word, if the uniform strides turn out to be even."""
    tensor, held = store.attrs["tensor"], [dim for dim in dims if len(frame[dim].offsets) > 1]
    count = context.buffers.per_word(tensor)
    has_literal_strides = all(stride.literal is not None for stride in context.planning.placement[tensor].strides)
    if count == 1 or not held or has_literal_strides:
        return False
    offsets = frame[held[-1]].offsets
    holds_neighbours = offsets[:count] == [*range(count)] and len(offsets) % count == 0
    return holds_neighbours and contiguous_axis(context.planning, store) in held[-1].axes
