"""Writes a tile by the cheapest means that is right: whole words, parts of words, or atomics."""

import functools

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.planning.accumulation import combining_op
from kgen.compiler.planning.disjoint import is_injective
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.types import carrier, i32, u32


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
    """`may_fill_words` says that only the device can tell whether the registers are whole words."""
    tensor, is_plain, buffers = store.attrs["tensor"], store.attrs["mode"] == "set", context.buffers
    if is_plain and buffers.store(tensor, addresses, values, guards, overhangs):
        return
    if not (is_plain and may_fill_words):
        _write_each(context, store, addresses, values, guards)
        return
    count, index = buffers.per_word(tensor), context.index
    fills = _fill_words(context, addresses, guards, count)
    words = [index.expr(index.node(first)) // count for first in addresses[::count]]
    with context.emitter.when(fills):
        aligned = [word * count + n for word in words for n in range(count)]
        shared = [guard for guard in guards[::count] for _ in range(count)]
        if not buffers.store(tensor, aligned, values, shared, False):
            _write_each(context, store, addresses, values, guards)
    with context.emitter.when(context.emitter.op("not", fills)):
        _write_each(context, store, addresses, values, guards)


def _fill_words(context: Context, addresses: list[Expr], guards: list[Guard], count: int) -> Node:
    """That each `count` registers of this thread are one word, of which all is stored or none."""
    emitter, index = context.emitter, context.index
    index.share(addresses)
    low_bits = emitter.op("and", index.join("or", map(index.node, addresses[::count])), count - 1)
    strays = dict.fromkeys(address - addresses[n - n % count] - n % count for n, address in enumerate(addresses))
    conditions = [emitter.op("eq", index.join("or", [low_bits, *(index.node(s) for s in strays if s != 0)]), 0)]
    for n, guard in enumerate(guards):
        first = guards[n - n % count]
        own, theirs = (tuple(c for c in a if c not in b) for a, b in ((guard, first), (first, guard)))
        conditions += [emitter.op("eq", index.holds(own), index.holds(theirs))] if own or theirs else []
    return index.join("and", conditions)


def _write_each(context: Context, store: Node, addresses: list[Expr], values: list[Node], guards: list[Guard]) -> None:
    tensor, mode, buffers = store.attrs["tensor"], store.attrs["mode"], context.buffers
    if buffers.stores_directly(tensor):
        buffers.store_directly(tensor, addresses, values, guards)
        return
    for address, value, guard in zip(addresses, values, guards, strict=True):
        if mode == "set" and is_injective(store):
            buffers.store_part(tensor, address, value, guard)
        elif mode != "set" and tensor.dtype in (i32, u32) and not context.planning.placement[tensor].pooled:
            buffers.accumulate(tensor, address, value, guard, mode)
        else:
            buffers.update(tensor, address, guard, functools.partial(_joined, context, store, value))


def _joined(context: Context, store: Node, value: Node, old: Node) -> Node:
    if store.attrs["mode"] == "set":
        return value
    dtype = store.attrs["tensor"].dtype
    wide = carrier(dtype)
    joined = context.numerics.apply(combining_op(store), wide, [old, value], [wide, wide])
    return context.numerics.apply("cast", dtype, [joined], [wide])
