"""Adds up the totals of subgroups that each took a slice of a product's sum.

Suppose that two subgroups each multiply half of every slab. Each then has a partial total for the whole of their common
tile. They write those to shared memory, and each adds up both copies of its own half of the tile.
"""

import functools
import itertools
from collections.abc import Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.tiles import Tile, register_offsets, thread_offset
from kgen.compiler.scheduling.schedule import MOST_SUMMED_BYTES, Bits, Unfit, bits_for, thread_bits
from kgen.ir.nodes import Node
from kgen.ir.types import u32

_ITEM_WORDS = 4
"""Totals pass through the same array of vectors as the operands did."""
_MOST_ITEMS = MOST_SUMMED_BYTES // (_ITEM_WORDS * u32.itemsize)
"""The most items that pass through shared memory at a time."""


def unsliced(context: Context, tile: Tile) -> Tile:
    """A tile as each slice holds it during the loop: whole, with register bits in place of the slices' thread bits."""
    slices = context.schedule.slices
    return tile.placed(tuple(None if bit in slices else bit for bit in tile.bits)) if slices else tile


def summed(context: Context, totals: list[Node], rows: Bits, columns: Bits) -> list[Node]:
    """Adds up the slices' `totals` of the unsliced tile, and returns this thread's registers of `rows` by `columns`."""
    emitter, workgroup, slices = context.emitter, context.workgroup, context.schedule.slices
    # These are the bits of an index into `totals`. The lowest give the place in an item, and the others give the item.
    number = tuple(bit for bit in (*columns, *rows) if bit is None or bit in slices)
    within, item_bits = number[: bits_for(_ITEM_WORDS)], number[bits_for(_ITEM_WORDS) :]
    if thread_bits(within):
        raise Unfit("a slice would end with less than a vector of totals")
    # A slice keeps the items whose slice bits are its own. `shares` has the first item that each slice keeps.
    shares = register_offsets(tuple(0 if bit is None else None for bit in item_bits))
    own_share = thread_offset(workgroup.thread, tuple(thread_bits(item_bits))) * workgroup.threads
    others = tuple(None if bit in slices else bit for bit in range(bits_for(workgroup.threads)))
    first_partner, length = thread_offset(workgroup.thread, others), len(shares) * workgroup.threads
    items, batch = register_offsets(item_bits), max(_MOST_ITEMS // length, 1)
    sums: list[Node] = []
    for some in (items[n : n + batch] for n in range(0, len(items), batch)):
        with workgroup.reserve(u32, _ITEM_WORDS, len(some) * length) as (arena, first):
            workgroup.begin()
            for n, (item, share) in enumerate(itertools.product(some, shares)):
                own = totals[(item + share) * _ITEM_WORDS :][:_ITEM_WORDS]
                vector = emitter.vector([emitter.bitcast(total, u32) for total in own])
                emitter.store(arena, context.index.node(first + n * workgroup.threads + workgroup.thread), vector)
            workgroup.barrier()
            for start in range(first, first + len(some) * length, length):
                places = (start + own_share + first_partner + partner for partner in register_offsets(others))
                sums += _added(context, [emitter.load(arena, context.index.node(p)) for p in places], totals[0])
    return sums


def _added(context: Context, vectors: Sequence[Node], like: Node) -> list[Node]:
    """Adds up vectors of u32 words, element by element, as numbers of the type of `like`."""
    emitter = context.emitter
    terms = ([emitter.bitcast(emitter.extract(v, n), like.dtype) for v in vectors] for n in range(_ITEM_WORDS))
    return [functools.reduce(functools.partial(emitter.op, "add"), each) for each in terms]
