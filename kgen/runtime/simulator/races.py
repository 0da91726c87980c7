"""Finds accesses to one place that nothing orders.

Two accesses are ordered if one thread made both, or one workgroup did with a barrier between them. So each has a
stamp of three fields: workgroup, barriers passed, and thread. A place keeps one stamp for each kind of access, in
which a field is all ones if the accesses differed in it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.ir.nodes import Node
from kgen.ir.pointwise import Array
from kgen.runtime.simulator.batch import Batch, SimulationError
from kgen.runtime.simulator.lanes import Mask, within

_THREAD_BITS, _GROUP_SHIFT = 12, 38
BARRIER = 1 << _THREAD_BITS
"""What passing a barrier adds to a stamp."""
_ANY_THREAD = BARRIER - 1
_ANY_GROUP = 2**63 - 1
_OTHER_GROUP = 1 << _GROUP_SHIFT
"""Two stamps whose exclusive or is at least this come from different workgroups."""
WHOLE_SUBGROUP = _ANY_THREAD - 1
"""The thread of a matrix load. It is no real one, so only a barrier orders it."""
MOST_THREADS = WHOLE_SUBGROUP
MOST_GROUPS = (_ANY_GROUP >> _GROUP_SHIFT) - 1

_CONFLICTS = {"read": ("write", "atomic"), "write": ("read", "atomic", "write"), "atomic": ("read", "write")}
_MOST_DEFERRED = 256
"""The most reads that are kept before they are merged into the stamps, which bounds their memory."""


def first_stamps(groups: Array) -> Array:
    """Gives the stamp of thread 0 of each workgroup, before any barrier. No stamp is 0, which stands for no access."""
    return np.asarray((groups + 1) << _GROUP_SHIFT)


@dataclass(slots=True)
class MemoryAccess:
    """One op's access in every thread. Its arrays broadcast to (workgroups, threads); `cells` has one more axis."""

    node: Node
    cells: Array
    stamps: Array
    mask: Mask

    def flat(self) -> tuple[Array, Array]:
        """Gives every cell that a running thread touches, and that thread's stamp."""
        shape = np.broadcast_shapes(self.cells.shape[:2], self.stamps.shape)
        cells = np.broadcast_to(self.cells, (*shape, self.cells.shape[2]))
        stamps = np.broadcast_to(self.stamps[..., None], cells.shape)
        if self.mask is None:
            return cells.ravel(), stamps.ravel()
        chosen = np.broadcast_to(self.mask, shape)
        return cells[chosen].ravel(), stamps[chosen].ravel()


class AccessHistory:
    """The accesses to one buffer. Reads are only noted until a write needs them, as a barrier often comes first."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self._stamps: dict[str, Array] = {}
        self._deferred: list[MemoryAccess] = []

    def read(self, access: MemoryAccess, batch: Batch) -> None:
        """Notes a read, and raises if it races with an earlier write."""
        if "write" in self._stamps or "atomic" in self._stamps:
            self._check("read", access.node, *access.flat(), batch)
        self._deferred.append(access)
        if len(self._deferred) > _MOST_DEFERRED:
            self._note_reads()

    def write(self, kind: str, access: MemoryAccess, batch: Batch, changes: Array | None = None) -> None:
        """Notes a write or an atomic access, and raises if it races with an earlier access.

        `changes` says which cells of `access.flat()` get a new value. Only those can clash with another write.
        """
        self._note_reads()
        cells, stamps = access.flat()
        self._check(kind, access.node, cells, stamps, batch, changes)
        self._note(kind, cells, stamps)

    def forget(self, groups: Mask) -> None:
        """Drops the accesses of the workgroups that passed a barrier.

        It is for shared memory, of which each workgroup has an equal part to itself.
        """
        if groups is None or groups.all():
            self._stamps.clear()
            self._deferred.clear()
            return
        for kind, stamps in list(self._stamps.items()):
            stamps.reshape(len(groups), -1)[groups[:, 0]] = 0
            if not stamps.any():
                del self._stamps[kind]
        for access in self._deferred:
            access.mask = within(access.mask, ~groups)
        self._deferred = [access for access in self._deferred if np.any(access.mask)]

    def _note_reads(self) -> None:
        for access in self._deferred:
            self._note("read", *access.flat())
        self._deferred.clear()

    def _note(self, kind: str, cells: Array, stamps: Array) -> None:
        if kind not in self._stamps:
            self._stamps[kind] = np.zeros(self._cells, np.int64)
        known = self._stamps[kind]
        known[cells] = stamps = _merge(known[cells], stamps)
        kept = known[cells]
        if (lost := kept != stamps).any():
            cells, merged = cells[lost], _merge(kept[lost], stamps[lost])
            known[cells] = merged
            known[cells[merged == _ANY_GROUP]] = _ANY_GROUP

    def _check(
        self, kind: str, node: Node, cells: Array, stamps: Array, batch: Batch, changes: Array | None = None
    ) -> None:
        for other in _CONFLICTS[kind]:
            if other not in self._stamps or (other == kind and changes is None):
                continue
            earlier = self._stamps[other][cells]
            differences = earlier ^ stamps
            races = (earlier != 0) & (differences != 0) & ((differences < BARRIER) | (differences >= _OTHER_GROUP))
            if other == kind:
                races &= changes
            if races.any():
                first = np.argmax(races)
                raise race_error(node, stamps[first], other, earlier[first], batch)


def race_error(node: Node, stamp: Any, other_kind: str, other_stamp: Any, batch: Batch) -> SimulationError:
    """Makes the error for an access, with `stamp`, that nothing orders with an earlier one."""

    def who(stamp: int) -> str:
        if stamp == _ANY_GROUP:
            return "several workgroups"
        number = stamp & _ANY_THREAD
        threads = {_ANY_THREAD: "several threads", WHOLE_SUBGROUP: "a subgroup"}.get(number, f"thread {number}")
        return f"{threads} of {batch.name_group((stamp >> _GROUP_SHIFT) - 1)}"

    earlier = {"read": "a read", "write": "a write", "atomic": "an atomic access"}[other_kind]
    return SimulationError(
        f"race: {batch.describe(node)}, by {who(int(stamp))}, is not ordered with {earlier} of the same place "
        f"by {who(int(other_stamp))}",
        node.at,
    )


def _merge(old: Array, new: Array) -> Array:
    """Combines two stamps of one place, with all ones in a field in which they differ."""
    differences = np.where(old == 0, 0, old ^ new)
    same_group = np.where((differences != 0) & (differences < BARRIER), new | _ANY_THREAD, new)
    return np.where(differences >= _OTHER_GROUP, _ANY_GROUP, same_group)
