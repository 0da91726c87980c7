"""Lowers the atomics that return a value. Elements take turns, and each gets what the one before it left."""

from collections.abc import Callable, Sequence

from kgen.compiler.lowering.context import Context
from kgen.compiler.lowering.indexing import Guard, both
from kgen.compiler.lowering.tiles import Frame, occupied
from kgen.compiler.lowering.writes import joined
from kgen.compiler.planning.writer import Writer
from kgen.compiler.scheduling.dims import Dim
from kgen.ir.index import Expr
from kgen.ir.nodes import Node, in_order
from kgen.ir.tensor import expected_value
from kgen.ir.types import boolean


def prepare_turns(
    context: Context,
    store: Node,
    dims: Sequence[Dim],
    frame: Frame,
    updates: Sequence[tuple[Expr, Node, Guard]],
) -> Callable[[], None]:
    """Returns a function that applies `updates` and keeps the old values that they found.

    Each update is an address, a value and a guard.
    """
    expected = expected_value(store)
    wanted = context.nodes(expected, dims, frame) if expected else [None] * len(updates)

    def write() -> None:
        found = [_take_turn(context, store, *update, old) for update, old in zip(updates, wanted, strict=True)]
        if store.attrs.get("homes"):
            _send_home(context, store, found, dims, frame)
        else:
            context.emitter.remember(("found", context.key(store, frame)), found)

    return write


def _take_turn(context: Context, store: Node, address: Expr, value: Node, guard: Guard, expected: Node | None) -> Node:
    """Updates one element, and gives what it held. That is 0 where the guard fails."""
    emitter, buffers, tensor = context.emitter, context.buffers, store.attrs["tensor"]
    found = emitter.var(emitter.const(0, tensor.dtype), "found")

    def change(old: Node) -> Node:
        # Mesa 22's software driver lets later tries of other lanes overwrite a value that the loop does not carry.
        always = emitter.op("eq", emitter.builtin("group_z"), 0)
        emitter.set(found, emitter.select(always, old, emitter.get(found)))
        if expected:
            return emitter.select(emitter.op("eq", old, expected), value, old)
        return joined(context, store, value, old)

    if not buffers.accumulates(tensor):
        buffers.update(tensor, address, guard, change)
        return emitter.get(found)
    for buffer, index in buffers.atomically(tensor, address, guard):
        if expected is None:
            kind = store.attrs["mode"]
            emitter.set(found, emitter.add("fetch", tensor.dtype, index, value, buffer=buffer, kind=kind))
            continue
        # A swap does not say what it found, and may fail for no reason.
        with emitter.loop():
            emitter.set(found, expected)
            emitter.add("break_if", None, emitter.add("exchange", boolean, index, expected, value, buffer=buffer))
            old = emitter.load(buffer, index)
            emitter.set(found, old)
            emitter.add("break_if", None, emitter.op("ne", old, expected))
    return emitter.get(found)


def _send_home(context: Context, store: Node, found: list[Node], dims: Sequence[Dim], frame: Frame) -> None:
    """Stores what each point found in the tensor from which its users load it."""
    home, write = store.attrs["homes"][0], Writer()
    placement = context.planning.placement[home]
    addresses = [placement.offset] * len(found)
    for axis, stride in zip(in_order(store.axes), placement.strides, strict=True):
        along = context.exprs(write.index(axis), dims, frame)
        addresses = [address + index * stride for address, index in zip(addresses, along, strict=True)]
    leads = context.workgroup.leads(occupied(frame[dim] for dim in dims))
    guards = [both(leads, present) for present in context.present(dims, dims, frame)]
    context.buffers.store(home, addresses, found, guards, overhangs=False)
