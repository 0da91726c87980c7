"""Device memory: buffers return to a pool when the last array on them goes."""

from __future__ import annotations

import weakref
from typing import Any

from kgen.errors import DeviceError
from kgen.runtime.backends.backend import Backend

_SMALLEST = 256
_ALWAYS_KEPT = 32 << 20
"""Idle bytes that the pool may keep however little was ever in use."""


class Allocation:
    """A backend's buffer, or a tensor's elements on the host. A pool takes its buffer back when this is dropped."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class _Block:
    __slots__ = ("handle", "lease")
    handle: Any
    lease: _Lease | None


class _Lease(weakref.ref[Allocation]):
    """Its callback is a list's `append`: unlike `__del__`, that needs no lock and cannot swallow a Ctrl-C."""

    __slots__ = ("block",)
    block: _Block


class Shelf(list[_Lease]):
    """The idle buffers of one size, the most recently used last."""

    __slots__ = ("size",)
    size: int


class Pool:
    """Keeps at most as many idle bytes as were ever in use at once. The caller holds the device's lock."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shelves: dict[int, Shelf] = {}
        self._blocks: set[_Block] = set()
        self._peak = _ALWAYS_KEPT
        self.held_bytes = 0

    @property
    def held_buffers(self) -> int:
        return len(self._blocks)

    @property
    def idle_bytes(self) -> int:
        return sum(shelf.size * len(shelf) for shelf in self._shelves.values())

    def shelf(self, size: int) -> Shelf:
        """Sizes are rounded up by an eighth at most, so that near ones share buffers."""
        step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
        rounded = max(-(-size // step), 1) * step
        if most := self._backend.target.limits.max_buffer_bytes:
            rounded = min(rounded, most // 16 * 16)
        assert size <= rounded
        if rounded not in self._shelves:
            shelf = Shelf()
            shelf.size = rounded
            self._shelves[rounded] = shelf
        return self._shelves[rounded]

    def take(self, shelf: Shelf) -> Allocation:
        block = shelf.pop().block if shelf else self._allocate(shelf)
        allocation = Allocation(block.handle)
        lease = _Lease(allocation, shelf.append)
        lease.block = block
        block.lease = lease
        return allocation

    def _allocate(self, shelf: Shelf) -> _Block:
        self._shelves[shelf.size] = self._shelves.pop(shelf.size, shelf)
        idle = self.idle_bytes
        self._peak = max(self._peak, self.held_bytes - idle + shelf.size)
        self._release(idle - self._peak)
        block = _Block()
        try:
            block.handle = self._backend.allocate(shelf.size)
        except DeviceError:
            import gc

            gc.collect()
            self._release(self.held_bytes)
            self._backend.synchronize()
            block.handle = self._backend.allocate(shelf.size)
        self._blocks.add(block)
        self.held_bytes += shelf.size
        return block

    def _release(self, wanted: int) -> None:
        """Frees idle buffers, first those of the sizes that have gone longest without growing."""
        for shelf in self._shelves.values():
            while shelf and wanted > 0:
                block = shelf.pop(0).block
                block.lease = None
                self._blocks.discard(block)
                self.held_bytes -= shelf.size
                wanted -= shelf.size
                self._backend.free(block.handle)


class FreshPool(Pool):
    """Never hands a buffer out twice, so that the simulator sees a read of what no one wrote."""

    def take(self, shelf: Shelf) -> Allocation:
        self._release(self.held_bytes)
        return super().take(shelf)
