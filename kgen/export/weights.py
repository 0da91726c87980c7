"""Finds and names the arrays that an exported function uses and does not take."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from kgen.arrays.array import Array, adopt
from kgen.arrays.storage import Storage
from kgen.codegen.manifest import Json
from kgen.ir.graph import Buffer, Graph
from kgen.ir.index import Expr
from kgen.runtime import discovery
from kgen.runtime.layout import layout_of
from kgen.tracing.recorder import Recorder


class Weight(NamedTuple):
    """A tensor of a bundle's weights file. It is state if the function writes it."""

    name: str
    array: Array
    """Row-major, from the start of its storage."""
    is_state: bool

    def described(self) -> Json:
        """The weight's entry in the manifest."""
        role = "state" if self.is_state else "weight"
        return {"name": self.name, "dtype": self.array.dtype.name, "shape": list(self.array.shape), "role": role}


def named_weights(function: Any, recorder: Recorder, graph: Graph, taken: Collection[str]) -> dict[Buffer, Weight]:
    """Gives the weight behind each buffer that the graph reads and does not make, and sets that buffer's shape.

    A weight's name is its key in a `state_dict`, or else a path by which the function reaches it. An array from the
    host is named by its content. No name is among those that are `taken`.
    """
    used = {buffer for call in graph.calls for buffer in call.reads}
    updated = {buffer for call in graph.calls for buffer in call.updates}
    known: dict[Storage, list[tuple[str, Array]]] = {}
    for name, array in _state_entries(function, recorder):
        known.setdefault(array._stored(), []).append((name, array))
    found: list[tuple[Buffer, str, Array]] = []
    for storage, buffer in recorder.existing.items():
        if buffer in used:
            paths = known.get(storage, []) + recorder.state.arrays.get(storage, [])
            found.append((buffer, *_whole(storage, buffer, paths, recorder)))
    for buffer, (elements, layout) in recorder.uploads.items():
        if buffer in used:
            digest = hashlib.sha256(repr((layout.dtype, layout.shape)).encode() + elements.tobytes()).hexdigest()[:16]
            array = adopt(elements, layout_of(discovery.device("cpu"), layout.dtype, layout.shape))
            found.append((buffer, f"constant.{digest}", array))
    weights: dict[Buffer, Weight] = {}
    names = set(taken)
    for buffer, wanted, array in found:
        name, count = wanted, 1
        while name in names and not wanted.startswith("constant."):
            count += 1
            name = f"{wanted}.{count}"
        names.add(name)
        buffer.dtype, buffer.shape = array.dtype, tuple(map(Expr, array.shape))
        weights[buffer] = Weight(name, array.detach(), buffer in updated)
    return weights


def _state_entries(function: Any, recorder: Recorder) -> Iterator[tuple[str, Array]]:
    """Yields the entries of each `state_dict` that the function reaches.

    Those of the largest are first, with no prefix.
    """
    reached = [("", function), *recorder.state.objects.values()]
    owners = [
        (name, thing) for name, thing in reached if not isinstance(thing, type) and hasattr(type(thing), "state_dict")
    ]
    states = [(name, owner.state_dict()) for name, owner in owners]
    states = [(name, state) for name, state in states if all(isinstance(x, Array) for x in state.values())]
    for number, (prefix, state) in enumerate(sorted(states, key=lambda pair: -len(pair[1]))):
        for key, array in state.items():
            yield f"{prefix}.{key}" if number and prefix else key, array


def _whole(storage: Storage, buffer: Buffer, paths: list[tuple[str, Array]], recorder: Recorder) -> tuple[str, Array]:
    """Gives a name for a storage, and an array that holds all that the function can reach of it."""
    size = max([recorder.reach.get(storage, 0), *(array._layout.reach[1] * array.itemsize for _, array in paths)])
    for name, array in paths:
        if array._layout.is_dense and array._layout.offset == 0 and array.nbytes == size:
            return name, array
    flat = layout_of(recorder.devices[storage], buffer.dtype, (math.ceil(size / buffer.dtype.itemsize),))
    return paths[0][0] if paths else "array", Array(storage, flat)
