"""What a recorded function did besides its kernel calls: the value that it returned, and the places that it set.

A replay does both again, with new arrays. Any other change to watched state keeps the recording from being replayed.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from kgen.arrays.array import Array
from kgen.arrays.autograd.backward import Leaf
from kgen.arrays.autograd.history import Origin
from kgen.arrays.storage import Storage
from kgen.errors import ShapeError
from kgen.ir.graph import Buffer, View
from kgen.runtime.layout import Layout
from kgen.runtime.symbolic import is_concrete
from kgen.tracing import trees
from kgen.tracing.arguments import Arguments
from kgen.tracing.bytecode import PathUse
from kgen.tracing.places import CONSTANTS, MISSING, Place, is_same
from kgen.tracing.plans import layout_of_view
from kgen.tracing.recorder import Recorder
from kgen.tracing.scalars import SymbolicNumber, evaluate


class _NewArray(NamedTuple):
    """A leaf that is a new view of an argument or of a result. `layout` is None if scalars decide it."""

    view: View
    layout: Layout | None
    device: Any
    is_detached: bool


class _Argument(NamedTuple):
    """A leaf that is one of the arrays that the caller gave."""

    position: int


class _Container(NamedTuple):
    """A leaf that is one of the lists and dicts that the caller gave."""

    position: int


class _Shared(NamedTuple):
    """A leaf that a replay has built already, since it occurs more than once."""

    position: int


class _Carried(NamedTuple):
    """A leaf that is the array which a place holds as a call begins."""

    place: Place


class _Number(NamedTuple):
    """A leaf that is a number, which each replay works out again from its `source`."""

    source: Any


class _Same(NamedTuple):
    """A leaf that is the same in every replay: a constant, or an object that was there before."""

    value: Any


class Effects:
    """What a replay must check, return and assign. It is made as the recorded function returns.

    `obstacle` says why the recording cannot be replayed, or is None.
    """

    def __init__(self, recorder: Recorder, arguments: Arguments, result: Any, forgotten: Origin) -> None:
        self._recorder, self._forgotten = recorder, forgotten
        self._positions = {id(array): position for position, array in enumerate(arguments.arrays)}
        self._arguments = set(arguments.storages)
        state = recorder.state
        self.obstacle: str | None = next(iter(state.unwatchable), None)
        self.results: dict[Buffer, bool] = {}
        """The made buffers that outlive a run, each with whether it had a history."""
        self.guarded: list[Place] = []
        """The places that must hold the same value for a replay."""
        self.interchangeable: list[tuple[Place, Layout, Buffer | None]] = []
        """The places that may hold any array of some layout, each with its buffer if the graph reads that."""
        self.carried: dict[Place, tuple[Origin | None, bool]] = {}
        """Those of them whose array is read and replaced, each with that array's history and whether it is detached."""
        self._leaves: list[Any] = []
        """How a replay comes by each leaf of the result, and then of each value that it assigns."""
        olds = (place.before for place in state.places.values() if isinstance(place.holder, Leaf))
        self._gradients = {old._storage for old in olds if old is not None}
        self._forget_histories()
        self._symbolic: list[tuple[Array, _NewArray]] = []
        self._places = [place for place in state.places.values() if not self._is_given_history(place)]
        self.counts = self._find_counts()
        """The integers that the function adds to and never reads, each with what it adds."""
        self._places = [place for place in self._places if place not in self.counts]
        changed = [place for place in self._places if not is_same(place.now(), place.before)]
        self._hold_stored(changed)
        self._find_carried(changed)
        self._describe_all(result, changed, arguments)
        self.assigned = changed
        """The places that a replay sets."""
        self._sort_places(set(changed))
        self.released = [place for place, _, buffer in self.interchangeable if buffer is None and place in changed]
        """The places whose old arrays a replay may drop before it makes the new ones."""
        self._appended: list[tuple[list[Any], trees.Builder, list[Any]]] = []
        """Each log that gained constants, with what builds its new items, and their leaves."""
        self._check_containers()
        self._find_strays()
        # A recording lasts, and must not keep the arrays of this call alive.
        del self._recorder, self._named, self._arguments, self._gradients, self._places

    def _forget_histories(self) -> None:
        """Drops the histories that the function gave to arrays, since a replay cannot give any.

        That frees what they saved.
        """
        recorder = self._recorder
        for storage in recorder.existing:
            if storage.origin and not storage.leaf and storage.origin.step.number > recorder.first_step:
                storage.origin = self._forgotten
        for reference in recorder.made.values():
            if (made := reference()) and made.origin and not made.leaf:
                made.origin = self._forgotten

    def _is_given_history(self, place: Place) -> bool:
        """Whether a place holds the history of an argument or a gradient, which is another array in each call."""
        storage = place.holder
        if not isinstance(storage, Storage) or storage.leaf:
            return False
        return storage in self._arguments or storage in self._gradients

    def _find_counts(self) -> dict[Place, int]:
        """Finds the counts. A number that is also set outright, or whose sum rounds, is read like any other."""
        counts = {}
        for place in self._places:
            now = place.now()
            if place.use is PathUse.TALLY and now is place.before:
                continue
            if place.use is PathUse.TALLY and type(now) is type(place.before) is int:
                counts[place] = now - place.before
            elif PathUse.TALLY in place.use:
                place.use |= PathUse.READ
        return counts

    def _hold_stored(self, changed: list[Place]) -> None:
        """Ties the recording to the arrays in each place that the function may have set to what it held already.

        `self.last = x` leaves no trace while `self.last` is `x`, yet it must happen for any other `x`.
        """
        for place in set(self._places).difference(changed):
            if PathUse.STORE in place.use and not isinstance(place.holder, Leaf):
                self._recorder.state.hold(place.name, place.before)

    def _find_carried(self, changed: list[Place]) -> None:
        """Finds the arrays that the function reads and replaces, as in `self.h = cell(self.h)`.

        If nothing but that one place leads to such an array, a replay can treat it as an argument.
        """
        recorder, state = self._recorder, self._recorder.state
        read = [place for place in self._places if PathUse.READ in place.use and type(place.before) is Array]
        ways = Counter(place.before._storage for place in read)
        updated = {buffer for call in recorder.calls for buffer in call.updates}
        for place in set(read).intersection(changed):
            array, storage = place.before, place.before._storage
            is_alone = ways[storage] == len(state.arrays.get(storage, ())) == 1 and id(array) not in state.held
            if not is_alone or storage in self._arguments or storage.leaf or isinstance(place.holder, Leaf):
                continue
            is_forgotten = storage.origin is self._forgotten and recorder.existing.get(storage) not in updated
            if storage.origin is None or is_forgotten:
                self.carried[place] = storage.origin, array._is_detached

    def _describe_all(self, result: Any, changed: list[Place], arguments: Arguments) -> None:
        """Makes the builders of what occurs more than once, then of the result, and then of each place's new value.

        So what is one object after the function is one after a replay too.
        """
        self._named: dict[int, _Container | _Shared] = {
            id(each): _Container(position) for position, each in enumerate(arguments.containers)
        }
        known = {*self._recorder.state.objects, *self._named}
        roots, places = [result, *(place.now() for place in changed)], [None, *changed]
        self._builders: list[trees.Builder] = []
        for tree, first in trees.repeated(roots, known, (Origin,)):
            if isinstance(tree, Array) or trees.parts_of(tree) is not None:
                self._builders.append(self._describe(tree, known, places[first]))
                self._named[id(tree)] = _Shared(len(self._builders) - 1)
                known.add(id(tree))
        self._builders += [self._describe(root, known, place) for root, place in zip(roots, places, strict=True)]

    def _describe(self, tree: Any, known: set[int], place: Place | None) -> trees.Builder:
        """Notes the leaves of the result, or of the new value of a place, and gives what builds it from others."""
        leaves: list[Any] = []
        build = trees.builder_of(tree, leaves, known, (Origin,))
        for leaf in leaves:
            if id(leaf) in self._named:
                self._leaves.append(self._named[id(leaf)])
            elif isinstance(leaf, Array):
                self._leaves.append(self._describe_array(leaf))
            elif isinstance(leaf, SymbolicNumber) and leaf.scope is self._recorder.scope:
                self._leaves.append(_Number(leaf.source))
            elif isinstance(leaf, (*CONSTANTS, Origin)) or leaf is MISSING or id(leaf) in known:
                self._leaves.append(_Same(leaf))
            elif place:
                self._leaves.append(_Same(None))
                self.obstacle = self.obstacle or f"it sets {place.name} to a new {type(leaf).__name__}"
            else:
                raise ShapeError(
                    f"{self._recorder.name} returns a {type(leaf).__name__}, which a replay cannot make",
                    remedy="Return kg.Arrays and numbers, alone or in tuples, lists, dicts and dataclasses.",
                )
        return build

    def _describe_array(self, array: Array) -> Any:
        """Gives the kind of leaf by which a replay comes by an array."""
        storage, layout, recorder = array._stored(), array._layout, self._recorder
        if id(array) in self._positions:
            return _Argument(self._positions[id(array)])
        view = recorder.view_of(array)
        if recorder.is_made(storage):
            self.results[view.buffer] = storage.origin is not None
            if storage.leaf:
                self.obstacle = self.obstacle or "it hands out a new array that requires a gradient"
        elif place := next((place for place in self.carried if place.before is array), None):
            return _Carried(place)
        elif any(array is known for _, known in recorder.state.arrays.get(storage, ())):
            return _Same(array)
        is_fixed = is_concrete([*layout.shape, *layout.strides, layout.offset])
        described = _NewArray(view, layout if is_fixed else None, layout.device, array._is_detached)
        if not is_fixed:
            self._symbolic.append((array, described))
        return described

    def settle_layouts(self, values: dict[str, Any]) -> None:
        """Gives plain shapes to the arrays that the recording handed out, where scalars decided them."""
        while self._symbolic:
            array, described = self._symbolic.pop()
            array._layout = layout_of_view(described.view, described.device, values)

    def drop_old_values(self) -> None:
        """Lets go of what the places held before the recording, where no guard compares with it."""
        unguarded = {*self.assigned, *(place for place, _, _ in self.interchangeable)} - set(self.guarded)
        for place in unguarded:
            place.before = None

    def _sort_places(self, changed: set[Place]) -> None:
        """Makes each place that matters either guarded or interchangeable."""
        recorder = self._recorder
        handed_out = {leaf.view.buffer for leaf in self._leaves if isinstance(leaf, _NewArray)}
        for place in self._places:
            if PathUse.READ not in place.use and (place in changed or PathUse.TALLY in place.use):
                continue
            storage = place.before._storage if isinstance(place.before, Array) else None
            buffer = recorder.existing.get(storage) if storage else None
            is_gradient = isinstance(place.holder, Leaf) and storage not in recorder.state.arrays
            is_private_gradient = is_gradient and storage not in self._arguments and buffer not in handed_out
            is_dropped_unread = place in changed and buffer is None
            if storage and (is_private_gradient or is_dropped_unread or place in self.carried):
                self.interchangeable.append((place, place.before._layout, buffer))
            else:
                self.guarded.append(place)
                if storage and place in changed:
                    cause = f"it replaces {place.name}, an array that has a history or that it also reaches otherwise"
                    self.obstacle = self.obstacle or cause

    def _check_containers(self) -> None:
        """Finds an obstacle in a container whose keys changed, or in a log that gained more than constants."""
        state = self._recorder.state
        for summary in state.summaries:
            if summary.has_changed():
                self.obstacle = self.obstacle or f"it changes {summary.name}"
        for name, log, length in state.logs.values():
            leaves: list[Any] = []
            # An array that is still deferred came from another thread.
            items = [item for item in log[length:] if not (isinstance(item, Array) and item._pending)]
            build = trees.builder_of(items, leaves, state.objects)
            if any(isinstance(leaf, SymbolicNumber) or not isinstance(leaf, CONSTANTS) for leaf in leaves):
                self.obstacle = self.obstacle or f"it appends to {name}"
            elif items:
                self._appended.append((log, build, leaves))

    def _find_strays(self) -> None:
        """Makes results of the arrays that something else still holds, such as a cache that has just been filled."""
        if any(self._strays()):
            gc.collect()
        for buffer in self._strays():
            self.results[buffer] = False
            self.obstacle = self.obstacle or "it leaves an array where that cannot be watched"

    def _strays(self) -> Iterator[Buffer]:
        return (buffer for buffer, storage in self._recorder.made.items() if storage() and buffer not in self.results)

    def apply(self, storages: dict[Buffer, Storage], arguments: Arguments, values: dict[str, Any]) -> Any:
        """Sets the places as the function would, and gives what it would return."""
        built: list[Any] = []
        leaves = self._leaves_for(storages, arguments, values, built)
        for build in self._builders:
            built.append(build(leaves))
        result, *assigned = built[-1 - len(self.assigned) :]
        for place, value in zip(self.assigned, assigned, strict=True):
            place.write(value)
        for place, added in self.counts.items():
            place.write(place.read() + added)
        for log, build, constants in self._appended:
            log.extend(build(iter(constants)))
        return result

    def _leaves_for(
        self, storages: dict[Buffer, Storage], arguments: Arguments, values: dict[str, Any], built: list[Any]
    ) -> Iterator[Any]:
        """Yields the leaves of one replay. `built` grows meanwhile, by what has been built from the earlier ones."""
        for leaf in self._leaves:
            kind = type(leaf)
            if kind is _NewArray:
                layout = leaf.layout or layout_of_view(leaf.view, leaf.device, values)
                yield Array(storages[leaf.view.buffer], layout, leaf.is_detached)
            elif kind is _Same:
                yield leaf.value
            elif kind is _Carried:
                yield leaf.place.read()
            elif kind is _Argument:
                yield arguments.arrays[leaf.position]
            elif kind is _Container:
                yield arguments.containers[leaf.position]
            elif kind is _Shared:
                yield built[leaf.position]
            else:
                yield evaluate(leaf.source, values)
