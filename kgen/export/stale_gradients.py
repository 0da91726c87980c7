"""Finds a `.grad` that an exported function carries from one call into the next, which its bundle would not do.

`backward` adds to a `.grad` that is there, and otherwise makes one. A bundle repeats its first call, so it makes anew
each gradient that the function made, and keeps as state each one that the function found. A gradient is **stale** if
Python and the bundle would disagree on it: the function found it and then replaced it, or made it and left it behind.

A stale gradient does no harm if it is filled with zeros, or if nothing that the caller sees is computed from it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import Leaf
from kgen.compiler.graph.accesses import covering_stores, whole_axes
from kgen.compiler.graph.drop_calls import checks_or_reports
from kgen.ir.graph import Buffer, Call, View
from kgen.ir.index import product
from kgen.ir.nodes import Node
from kgen.ir.tensor import stored
from kgen.ir.types import f32
from kgen.tracing.recorder import Recorder


class GradientChange(NamedTuple):
    """A `.grad` that a call replaced, with the buffers that it had before and after. None stands for no gradient."""

    name: str
    before: Buffer | None
    after: Buffer | None


def gradient_changes(recorder: Recorder) -> list[GradientChange]:
    """Lists the gradients that the call which was just recorded has replaced. An update in place is no change."""

    def buffer_of(gradient: Array | None) -> Buffer | None:
        return None if gradient is None else recorder.view_of(gradient).buffer

    names = {storage.leaf: f"{paths[0][0]}.grad" for storage, paths in recorder.state.arrays.items()}
    places = [place for place in recorder.state.places.values() if isinstance(place.holder, Leaf)]
    changes = (GradientChange(names.get(p.holder, p.name), buffer_of(p.before), buffer_of(p.now())) for p in places)
    return [change for change in changes if change.before is not change.after]


def first_used(stale: dict[Buffer, str], calls: Sequence[Call], visible: Collection[Buffer]) -> str | None:
    """Names a `stale` gradient on which the calls' `visible` buffers, asserts or prints depend, or gives None."""
    sources = dict(stale)
    for call in calls:
        name = next((sources[buffer] for buffer in call.reads if buffer in sources), None)
        if fills_with_zeros(call):
            sources.pop(call.updates[0], None)
        elif name and checks_or_reports(call):
            return name
        elif name:
            sources.update(dict.fromkeys(call.writes, name))
    return next((sources[buffer] for buffer in visible if buffer in sources), None)


def zeroed_by(calls: Iterable[Call]) -> set[Buffer]:
    """The buffers that the calls leave filled with zeros."""
    zeroed: set[Buffer] = set()
    for call in calls:
        if fills_with_zeros(call):
            zeroed.update(call.writes)
        else:
            zeroed.difference_update(call.writes)
    return zeroed


def fills_with_zeros(call: Call) -> bool:
    """Whether a call only sets a whole buffer to a scalar that is 0, as `zeros` and `x[...] = 0` do."""
    if len(call.views) != 1 or call.results or any(arg != 0 for arg in call.args if not isinstance(arg, View)):
        return False
    ((tensor, view),) = call.views.items()
    if view.buffer.role == "weight":
        return False  # It was there before the recording, which does not know its size yet.
    stores = covering_stores(call, tensor)
    if len(stores) != 1 or product(view.shape) * view.dtype.itemsize != view.buffer.bytes:
        return False
    return _uncast(stored(stores[0])[0]).op == "scalar"


def handed_on(call: Call, zeroed: Collection[Buffer]) -> View | None:
    """The view whose elements, in row-major order, a call leaves in a whole buffer. None for any other call.

    It copies them, or adds them to a buffer that is `zeroed`. Those are the two ways in which `backward` gives an array
    its gradient.
    """
    stores = [node for node in call.nodes if node.op == "store"]
    sources = {tensor: view for tensor, view in call.views.items() if view.buffer not in call.updates}
    if len(stores) != 1 or len(sources) != 1 or len(call.writes) != 1:
        return None
    (store,), ((tensor, source),), (written,) = stores, sources.items(), call.writes
    target = call.views.get(store.attrs["tensor"], written.whole)
    value = _uncast(stored(store)[0])
    is_sum = value.op == "add" and written in zeroed
    terms = list(map(_uncast, value.args)) if is_sum else [value]
    axes = whole_axes(store)
    if axes is None or not all(term.op == "load" and whole_axes(term) == axes for term in terms):
        return None
    loaded = {tensor, store.attrs["tensor"]} if is_sum else {tensor}
    types = {target.dtype, source.dtype, *(node.dtype for node in call.nodes if node.op == "cast")}
    is_exact = target.dtype == source.dtype and types <= {source.dtype, f32} and source.dtype.kind == "f"
    is_whole = target.is_dense and product(target.shape) * target.dtype.itemsize == written.bytes
    is_set = bool(covering_stores(call, store.attrs["tensor"]))
    return source if is_exact and is_whole and is_set and {term.attrs["tensor"] for term in terms} == loaded else None


def _uncast(value: Node) -> Node:
    while value.op == "cast":
        value = value.args[0]
    return value
