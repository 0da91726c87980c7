"""The three ways to make one call out of two: as an epilogue, as a prologue, and as siblings.

Each gives None where the two functions do not allow it. None of them asks whether fusing pays, or what runs between the
two calls: `fuse.py` sees to both.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from kgen.compiler.graph.accesses import (
    BufferWindow,
    accesses,
    bare_axis,
    covering_stores,
    is_inlinable,
    is_map,
    is_plain,
    is_rearrangement,
    whole_axes,
    window_of,
)
from kgen.compiler.graph.splicing import Part, Splice
from kgen.compiler.planning.dataflow import cone
from kgen.ir.graph import Buffer, Call, View
from kgen.ir.index import Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.tensor import indices, stored
from kgen.ir.types import boolean, i32


def loads_of(consumer: Call, producer: Call) -> dict[Node, View]:
    """The consumer's loads of the producer's results, each with its view."""
    loads = [node for node in consumer.nodes if node.op == "load" and node.attrs["tensor"] in consumer.views]
    views = {load: consumer.views[load.attrs["tensor"]] for load in loads}
    return {load: view for load, view in views.items() if view.buffer in producer.results}


def _stores_to(producer: Call, buffer: Buffer) -> list[Node]:
    """The stores that together set each element of a result once, or none if the producer fills it in another way."""
    return covering_stores(producer, producer.function.returns[producer.results.index(buffer)])


def as_epilogue(producer: Call, consumer: Call, dropped: Iterable[Buffer]) -> Call | None:
    """Makes the call that runs a pointwise consumer on each value as the producer stores it, as in `relu(conv(x))`.

    The consumer must take each element once, in any order. One that only writes into an existing array, as `cache[n] =
    k[2:]` does, may take just a box of them. `dropped` are the producer's results that nothing else reads.
    """
    loads = loads_of(consumer, producer)
    statements = [node for node in consumer.nodes if node.op == "store"]
    if not loads or not is_map(consumer):
        return None
    splice = Splice()
    first, second = splice.part(producer), splice.part(consumer)
    first.copy_all()
    stores = {load: _stores_to(producer, view.buffer) for load, view in loads.items()}
    counts = {len(each) for each in stores.values()}
    # With several stores to one result, the consumer runs once for each, and must not see its own earlier turns.
    written = {store.attrs["tensor"] for store in statements}
    is_read = any(node.op == "load" and node.attrs["tensor"] in written for node in consumer.nodes)
    is_repeatable = len(statements) == len(consumer.writes) and not is_read
    if len(counts) > 1 or counts == {0} or not (counts == {1} or is_repeatable):
        return None
    for node in consumer.function.body.nodes:
        if node.op == "assert":
            second.inline(node, {})
    for turn in range(counts.pop()):
        sources = {load: first.copies[each[turn]] for load, each in stores.items()}
        inverse, *others = (_inverse_of(splice, load, loads[load], store) for load, store in sources.items())
        if inverse is None or any(other != inverse for other in others):
            return None
        positions, where = inverse
        if where and not _can_be_masked(consumer, loads):
            return None
        if any(store.axes != positions.keys() for store in statements):
            return None
        values = {load: stored(store)[0] for load, store in sources.items()}
        # Loads come before any store, so each must be taken before the first one is.
        for arg in (arg for store in statements for arg in store.args):
            second.inline(arg, positions, values)
        for store in statements:
            copy = second.inline(store, positions, values)
            if where:
                copy.args, copy.axes = (*copy.args[:-1], where), copy.axes | where.axes
    return splice.finish(dropped)


def _can_be_masked(consumer: Call, loads: Iterable[Node]) -> bool:
    """Whether masking a consumer's stores hides all that it does with the values of `loads` that are outside its box.

    It does not if such a value is used as an index, which could raise a BoundsError.
    """
    stores = [node for node in consumer.nodes if node.op == "store"]
    places = cone([index for node in consumer.nodes if node.op == "load" for index in indices(node)])
    return not consumer.results and all(map(is_plain, stores)) and set(loads).isdisjoint(places)


def takes_a_part(consumer: Call, producer: Call) -> bool:
    """Whether the consumer leaves out some elements of a result that it reads."""
    views = loads_of(consumer, producer).values()
    return not all((window := window_of(view)) and is_rearrangement(view, window) for view in views)


def _inverse_of(splice: Splice, load: Node, view: View, store: Node) -> tuple[dict[Axis, Node], Node | None] | None:
    """Works out which point of a load takes the element that `store` sets. None if that cannot be done.

    It gives the position along each axis of the load, and the condition on which the load takes that element at all,
    which is None if it always does.
    """
    window, axes = window_of(view), whole_axes(load)
    if window is None or axes is None:
        return None
    if is_rearrangement(view, window):
        return _rearranged(splice, view, window, axes, store), None
    if any([step for _, step in terms] not in ([], [1]) for terms in window.terms):
        return None
    positions, where = {}, splice.emit("const", boolean, value=True)
    for index, start, terms, whole in zip(indices(store), window.starts, window.terms, view.buffer.shape, strict=True):
        position, extent = index, view.shape[terms[0][0]] if terms else Expr(1)
        if extent != whole:
            # Outside the box it stays at the nearest element, so that all of its accesses are still in range.
            offset = splice.affine(-start, [(index, 1)])
            position = splice.clamped(offset, extent)
            where = splice.emit("and", boolean, where, splice.emit("eq", boolean, offset, position))
        if terms and (axis := axes[terms[0][0]]):
            positions[axis] = position
    is_literal = all(extent.literal for extent in view.shape)
    return (positions, where) if is_literal and len(positions) == sum(map(bool, axes)) else None


def _rearranged(
    splice: Splice, view: View, window: BufferWindow, axes: list[Axis | None], store: Node
) -> dict[Axis, Node]:
    """The position along each axis of a load through a rearranging view, at the element that `store` sets."""
    positions = {}
    for index, terms in zip(indices(store), window.terms, strict=True):
        for own, step in terms:
            position, axis = index, axes[own]
            assert axis is not None
            if step != 1:
                position = splice.emit("floordiv", i32, position, splice.number(step))
            if step != max(step for _, step in terms):
                position = splice.emit("mod", i32, position, splice.number(view.shape[own]))
            positions[axis] = position
    return positions


def as_prologue(producer: Call, consumer: Call) -> Call | None:
    """Makes the call that computes the producer's values where the consumer loads them, as in `sum(x * x)`.

    The new call returns none of the producer's results.
    """
    loads = loads_of(consumer, producer)
    if not loads or producer.updates or not is_inlinable(producer):
        return None
    top_level = set(consumer.function.body.nodes)
    sources: dict[Node, tuple[BufferWindow, list[Axis | None], Node]] = {}
    for load, view in loads.items():
        window, stores = window_of(view), _stores_to(producer, view.buffer)
        axes = whole_axes(stores[0]) if len(stores) == 1 else None
        if window is None or axes is None or load not in top_level or not is_plain(load):
            return None
        sources[load] = window, axes, stored(stores[0])[0]
    splice = Splice()
    first, second = splice.part(producer), splice.part(consumer)
    for node in producer.function.body.nodes:
        if node.op == "assert":
            first.inline(node, {})
    _share_reduced_axes(first, second)
    second.copy_all(functools.partial(_computed, first, second, sources))
    return splice.finish(producer.results)


def _computed(
    producer: Part, consumer: Part, sources: dict[Node, tuple[BufferWindow, list[Axis | None], Node]], load: Node
) -> Node | None:
    """The producer's value at the position of one of the consumer's loads. None for any other node."""
    if load not in sources:
        return None
    splice, (window, axes, value) = producer.splice, sources[load]
    own = [consumer.copies[index] for index in indices(load)]
    positions = {axis: splice.number(0) for axis in producer.axes if axis.extent == 1}
    for axis, start, terms in zip(axes, window.starts, window.terms, strict=True):
        if axis:
            positions[axis] = splice.affine(start, ((own[dimension], step) for dimension, step in terms))
    return producer.inline(value, positions)


def _share_reduced_axes(producer: Part, consumer: Part) -> None:
    """Makes the producer reduce along the axis with which the consumer takes the same dimension of the same view.

    In `x - x.max(1)`, one workgroup then holds a row for both.
    """
    for own, other in _common_axes(producer.call, consumer.call).items():
        producer.axes[own] = consumer.axes[other]


def _common_axes(a: Call, b: Call) -> dict[Axis, Axis]:
    """Maps each axis of `a` to the axis of `b` that runs along the same dimension of a view that both load."""
    tensors = {view: tensor for tensor, view in b.views.items()}
    common: dict[Axis, Axis] = {}
    for tensor, view in a.views.items():
        if view not in tensors:
            continue
        for own, other in zip(accesses(a, "load", tensor), accesses(b, "load", tensors[view]), strict=False):
            for x, y in zip(map(bare_axis, indices(own)), map(bare_axis, indices(other)), strict=True):
                if x and y and x.extent == y.extent and y not in common.values():
                    common.setdefault(x, y)
    return common


def as_siblings(first: Call, second: Call) -> Call | None:
    """Makes one call of two that load the same view along the same axes, as `x.sum(0)` and `(x * x).sum(0)` do."""
    common = _common_axes(second, first)
    if not (common and is_inlinable(first) and is_inlinable(second)):
        return None
    splice = Splice()
    earlier, later = splice.part(first), splice.part(second)
    later.axes.update({own: earlier.axes[other] for own, other in common.items()})
    earlier.copy_all()
    later.copy_all()
    return splice.finish()
