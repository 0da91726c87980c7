"""Accumulates into a small tensor through a copy in shared memory, so that workgroups seldom contend for it.

In a histogram, each workgroup counts into bins of its own, and adds those to the real bins once, at its end.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard
from kgen.compiler.lowering.writes import write_tile
from kgen.compiler.planning.accumulation import combining_op, is_tally
from kgen.compiler.planning.identities import identity_of
from kgen.ir.index import Expr, ceil_div
from kgen.ir.nodes import Node
from kgen.ir.thread import Buffer
from kgen.ir.types import f32, u32


@contextmanager
def tallied(context: Context) -> Iterator[None]:
    """Gives one of a stage's tallies a copy in shared memory, for the statements that are emitted inside.

    Before them it clears the copy, and after them it adds the copy to the tensor.
    """
    emitter, stage, shared = context.emitter, context.stage, context.buffers.tallies
    stores = [s for s in stage.statements if is_tally(context.planning, s) and s.attrs["tensor"] not in stage.reads]
    # One copy always fits beside what a reduction exchanges.
    store = stores[0] if stores and context.schedule.threads > 1 and not context.schedule.slab else None
    if store is None:
        yield
        return
    tensor = store.attrs["tensor"]
    word = u32 if tensor.dtype == f32 else tensor.dtype
    tally = shared[tensor] = Buffer(f"own_{tensor.name}", word, 1, "atomic", tensor.size.high)
    context.workgroup.others.append(tally)
    identity = emitter.bitcast(emitter.const(identity_of(combining_op(store), tensor.dtype), tensor.dtype), word)
    with _each_element(context, tensor.size) as (address, guard), emitter.when(context.index.condition(guard)):
        emitter.store(tally, context.index.node(address), identity)
    context.workgroup.barrier()
    yield
    context.workgroup.barrier()
    del shared[tensor]
    with _each_element(context, tensor.size) as (address, guard):
        total: Node = emitter.load(tally, context.index.node(address), context.index.condition(guard))
        was_touched = (*guard, emitter.op("ne", total, identity))
        write_tile(context, store, [address], [emitter.bitcast(total, tensor.dtype)], [was_touched])


@contextmanager
def _each_element(context: Context, size: Expr) -> Iterator[tuple[Expr, Guard]]:
    """A loop in which the threads share out so many elements."""
    workgroup = context.workgroup
    with workgroup.count(ceil_div(size, workgroup.threads), "turn") as turn:
        address = turn * workgroup.threads + workgroup.thread
        yield address, context.index.less(address, size)
