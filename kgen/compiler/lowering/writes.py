"""Writes a tile by the cheapest means that is right: whole words, parts of words, or atomics."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.exchanges import transposed
from kgen.compiler.lowering.indexing import Guard, both
from kgen.compiler.planning.accumulation import combining_op
from kgen.compiler.planning.disjoint import is_injective
from kgen.compiler.scheduling.dims import item_length
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.tensor import Tensor
from kgen.ir.types import carrier


@dataclass(eq=False)
class Write:
    """A store that has been evaluated, and is written when it is called.

    Its fields are the arguments of `write_tile`.
    """

    context: Context
    store: Node
    addresses: list[Expr]
    values: list[Node]
    guards: list[Guard]
    overhangs: bool
    may_fill_words: bool

    def __call__(self) -> None:
        options = {"overhangs": self.overhangs, "may_fill_words": self.may_fill_words}
        write_tile(self.context, self.store, self.addresses, self.values, self.guards, **options)


def merged(writes: list[Callable[[], None]]) -> list[Callable[[], None]]:
    """Merges the writes that set different elements of one tensor, so that together they can fill vectors.

    For example, `out[i, 0] = a` and `out[i, 1] = b` can become one store of two words.
    """
    found: list[Callable[[], None]] = []
    firsts: dict[Tensor, Write] = {}
    for write in writes:
        if isinstance(write, Write) and _can_merge(write):
            first = firsts.setdefault(write.store.attrs["tensor"], write)
            if first is not write:
                first.addresses += write.addresses
                first.values += write.values
                first.guards += write.guards
                continue
        found.append(write)
    return found


def _can_merge(write: Write) -> bool:
    is_plain = write.store.attrs["mode"] == "set" and is_injective(write.store)
    return is_plain and not write.overhangs and not write.may_fill_words


def write_tile(
    context: Context,
    store: Node,
    addresses: list[Expr],
    values: list[Node],
    guards: list[Guard],
    *,
    overhangs: bool = False,
    may_fill_words: bool = False,
) -> None:
    """Writes each value whose guard holds.

    With `overhangs`, the elements that a guard rules out are only padding. With `may_fill_words`, narrow elements may
    make up whole words, depending on strides that are uniforms. The shader then tests for that, and has code for both
    cases.
    """
    tensor, is_plain, buffers = store.attrs["tensor"], store.attrs["mode"] == "set", context.buffers
    trade = functools.partial(transposed, context) if "traded" in store.attrs else None
    if is_plain and buffers.store(tensor, addresses, values, guards, overhangs, trade):
        return
    if is_plain and context.schedule.realigned and _write_vectors(context, store, addresses, values, guards):
        return
    if not (is_plain and may_fill_words):
        _write_each(context, store, addresses, values, guards)
        return
    count, index = buffers.per_word(tensor), context.index
    fills = _fills_words(context, addresses, guards, count)
    words = [index.expr(index.node(first)) // count for first in addresses[::count]]
    with context.emitter.when(fills):
        aligned = [word * count + n for word in words for n in range(count)]
        shared = [guard for guard in guards[::count] for _ in range(count)]
        if not buffers.store(tensor, aligned, values, shared, False):
            _write_each(context, store, addresses, values, guards)
    with context.emitter.when(context.emitter.op("not", fills)):
        _write_each(context, store, addresses, values, guards)


def _write_vectors(
    context: Context, store: Node, addresses: list[Expr], values: list[Node], guards: list[Guard]
) -> bool:
    """Stores aligned vectors whole, and by elements only where an end of the row cuts one.

    Returns False, and emits nothing, if the addresses are not those of aligned vectors.
    """
    emitter, length = context.emitter, item_length(store)
    starts = range(0, len(addresses), length)
    for first in starts:
        whole = [addresses[first] + n for n in range(length)]
        if not addresses[first].divisible_by(length) or addresses[first : first + length] != whole:
            return False
    for first in starts:
        own, tensor = slice(first, first + length), store.attrs["tensor"]
        is_whole = context.index.holds(both(*guards[own]))
        with emitter.when(is_whole):
            if not context.buffers.store(tensor, addresses[own], values[own], [()] * length, overhangs=False):
                _write_each(context, store, addresses[own], values[own], guards[own])
        with emitter.when(emitter.op("not", is_whole)):
            _write_each(context, store, addresses[own], values[own], guards[own])
    return True


def join_runs(
    context: Context, store: Node, runs: list[list[int]], addresses: list[Expr], values: list[Node], guards: list[Guard]
) -> None:
    """Combines neighbouring values of an accumulating store that fall on one element, so that they take one atomic.

    Each of `runs` lists registers in order. Where a register has the same address as the next, its value is added to
    that one's and its guard is turned off. It changes `values` and `guards` in place.
    """
    emitter, index = context.emitter, context.index
    for run in runs:
        for this, following in itertools.pairwise(run):
            same = emitter.op("eq", index.node(addresses[this]), index.node(addresses[following]))
            joins = index.holds(both(guards[this], guards[following], (same,)))
            total = joined(context, store, values[following], values[this])
            values[following] = emitter.select(joins, total, values[following])
            guards[this] = (*guards[this], emitter.op("not", joins))


def _fills_words(context: Context, addresses: list[Expr], guards: list[Guard], count: int) -> Node:
    """The condition that each `count` registers of this thread are one word, of which all is stored or none."""
    emitter, index = context.emitter, context.index
    index.share(addresses)
    low_bits = emitter.op("and", index.join("or", map(index.node, addresses[::count])), count - 1)
    # How far each address is from where it should be, given the first of its word.
    strays = dict.fromkeys(address - addresses[n - n % count] - n % count for n, address in enumerate(addresses))
    conditions = [emitter.op("eq", index.join("or", [low_bits, *(index.node(s) for s in strays if s != 0)]), 0)]
    for n, guard in enumerate(guards):
        first = guards[n - n % count]
        own, theirs = (tuple(c for c in a if c not in b) for a, b in ((guard, first), (first, guard)))
        if own or theirs:
            conditions.append(emitter.op("eq", index.holds(own), index.holds(theirs)))
    return index.join("and", conditions)


def _write_each(context: Context, store: Node, addresses: list[Expr], values: list[Node], guards: list[Guard]) -> None:
    """Writes the elements one at a time."""
    tensor, mode, buffers = store.attrs["tensor"], store.attrs["mode"], context.buffers
    if buffers.reaches_parts(tensor):
        buffers.store_directly(tensor, addresses, values, guards)
        return
    for address, value, guard in zip(addresses, values, guards, strict=True):
        if mode == "set" and is_injective(store):
            buffers.store_part(tensor, address, value, guard)
        elif mode != "set" and buffers.accumulates(tensor):
            buffers.accumulate(tensor, address, value, guard, mode)
        else:
            buffers.update(tensor, address, guard, functools.partial(joined, context, store, value))


def joined(context: Context, store: Node, value: Node, old: Node) -> Node:
    """The value that a store leaves in an element that held `old`."""
    if store.attrs["mode"] in ("set", "exchange"):
        return value
    dtype = store.attrs["tensor"].dtype
    wide = carrier(dtype)
    total = context.numerics.apply(combining_op(store), wide, [old, value], [wide, wide])
    return context.numerics.apply("cast", dtype, [total], [wide])
