"""Emits the statements of a stage, in an order that keeps the meaning of stores in place.

In `x[i] = x[i] / kg.sum(x[j], over=j)`, every thread must have finished reading `x` before any writes it. So the values
of all the stores are evaluated first, then threads wait for each other if they must, and then they write.
"""

import itertools
from collections.abc import Callable, Sequence

from kgen.compiler.lowering.accesses import prepare_store
from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.loops import run_loop
from kgen.compiler.lowering.sweeps import Sweep
from kgen.compiler.lowering.tiles import Frame, occupied
from kgen.compiler.lowering.writes import merged
from kgen.compiler.planning.dataflow import HEAVY, stores_in
from kgen.compiler.planning.writer import Writer
from kgen.compiler.scheduling.dims import Dim
from kgen.compiler.scheduling.schedule import Unfit
from kgen.ir.index import Expr
from kgen.ir.nodes import Node, in_order
from kgen.ir.tensor import carried, indices, spans
from kgen.ir.types import boolean


def emit_statements(context: Context, frame: Frame) -> None:
    """Emits the stores of a stage, or its loop and then the stores of that loop's results."""
    if context.stage.phases:
        _emit_phases(context, frame)
        return
    first = context.stage.statements[0]
    if first.block is None:
        _emit_stores(context, context.stage.statements, frame)
        return
    if first.attrs.get("alone") and (context.is_cooperative or context.count(context.dims.grid, frame) > 1):
        raise Unfit("each owner of this loop needs a thread of its own")
    copies_in, copies_out = context.stage.around
    if context.stage.shared:
        context.workgroup.others.append(context.buffers.rows)
    _emit_copies(context, copies_in, frame)
    _emit_loop(context, first, frame)
    _emit_copies(context, copies_out, frame)
    for position, home in first.attrs["homes"].items():
        param = carried(first)[position]
        final = Node("result", param.type, (first,), {"position": position}, param.axes)
        write = Writer()
        # Along the axes that the result lacks, every thread has it, and the first stores it.
        is_first = write.add("const", boolean, value=True)
        for axis in in_order(context.stage.grid - param.axes):
            at_start = write.add("le", boolean, write.index(axis), write.size(Expr(0)))
            is_first = write.add("and", boolean, is_first, at_start)
        _emit_stores(context, [write.store(home, in_order(param.axes), final, is_first)], frame)


def _emit_copies(context: Context, stores: Sequence[Node], frame: Frame) -> None:
    """Copies rows to or from shared memory, each after all that went before and ahead of all that follows."""
    for store in stores:
        context.workgroup.barrier()
        _emit_stores(context, [store], frame)
        context.workgroup.barrier()


def _emit_phases(context: Context, frame: Frame) -> None:
    """Emits each phase's stores, and between two phases waits for what the first put in shared memory."""
    context.workgroup.others.append(context.buffers.rows)
    for number, stores in enumerate(context.stage.phases):
        if number:
            context.workgroup.barrier()
        _emit_stores(context, stores, frame)


def _emit_stores(context: Context, stores: Sequence[Node], frame: Frame) -> None:
    """Emits stores together, in a loop over any axes that they have beyond the grid's.

    The stores with only the grid's axes are evaluated before the others write, and write last.
    """
    grid, window = tuple(context.dims.grid), context.stage.window
    wide = [store for store in stores if store.axes - context.stage.grid]
    extra = context.dims.of(wide[0].axes - context.stage.grid) if wide else ()
    limits = [*spans(wide[0]), *([window] if window else [])] if wide else []
    sweep = Sweep(context, extra, limits, frame, grid)
    narrow = [store for store in stores if store not in wide]
    to_storage = any(store.attrs["tensor"] not in context.stage.shared for store in stores)

    def prepare(store: Node, dims: Sequence[Dim], frame: Frame) -> Callable[[], None]:
        with context.emitter.line(store.at):
            return prepare_store(context, store, dims, frame)

    with context.emitter.line(next((store.at for store in stores), None)):
        lasts = [prepare(store, grid, frame) for store in narrow] if sweep.loops else []
        with sweep.run(wide) as inner:
            writes = [prepare(store, (*grid, *extra), inner) for store in wide]
            if not sweep.loops:
                writes += [prepare(store, grid, inner) for store in narrow]
            _write(context, writes, (*grid, *extra), inner, to_storage)
        _write(context, lasts, grid, frame, to_storage)


def _write(
    context: Context, writes: list[Callable[[], None]], dims: Sequence[Dim], frame: Frame, to_storage: bool
) -> None:
    """Emits prepared writes, after a barrier if other threads may still have to read what they overwrite."""
    stage = context.stage
    if writes and stage.reads & stage.writes:
        # Another thread may hold the same position, or have read it on the way to a reduction.
        is_copied = 1 << len(occupied(frame[dim] for dim in dims)) < context.schedule.threads
        if is_copied or (context.is_cooperative and any(node.op in HEAVY for node in stage.nodes)):
            context.workgroup.barrier(storage=to_storage)
    for write in merged(writes):
        write()


def _is_followed(context: Context, store: Node, loop: Node) -> bool:
    """Whether a later access in the stage may touch what a store in `loop` writes, and so must wait for it."""
    others = [node for node in context.stage.nodes if node.attrs.get("tensor") is store.attrs["tensor"]]
    if len(others) > 1 or "homes" in store.attrs:
        return True
    is_outermost = loop is context.stage.statements[0] and loop.op == "range"
    return store.attrs["mode"] == "set" and not (is_outermost and loop.body.params[0] in indices(store))


def _emit_loop(context: Context, loop: Node, frame: Frame) -> None:
    """Emits a loop that has stores. Each owner runs its own part of it, in the order that the user wrote."""
    kept = context.stage.grid | context.stage.statements[0].attrs["held"]

    def one_round(inner: Frame) -> None:
        for node in loop.body.nodes:
            if "apart" in node.attrs:
                continue
            if node.op == "store":
                _emit_stores(context, [node], inner)
                if context.is_cooperative and _is_followed(context, node, loop):
                    context.workgroup.barrier(storage=node.attrs["tensor"] not in context.stage.shared)
            elif stores_in(node):
                _emit_loop(context, node, inner)
            elif node.type is not None and node.axes <= kept and not context.branches.is_interior(node):
                context.evaluate(node, inner)
        apart = (node for node in loop.body.nodes if "apart" in node.attrs)
        for _, stores in itertools.groupby(apart, key=lambda store: store.attrs["tensor"]):
            _emit_stores(context, list(stores), inner)

    run_loop(context, loop, frame, one_round)
