"""The pool of device memory, to which a buffer returns when the last array on it goes."""

from __future__ import annotations

import weakref
from typing import Any

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import BUFFER_GRAIN, Backend
from kgen.runtime.backends.waiting import DeviceTimeout

_SMALLEST = 256
"""The bytes of the smallest buffer."""
_SIZE_BITS = 4
"""Sizes are rounded up to so many significant bits, an eighth more at most, so that near ones share buffers."""
_ALWAYS_KEPT = 32 << 20
"""Idle bytes that the pool may keep however little was ever in use."""


class Allocation:
    """A backend's buffer, or the elements of a tensor on the host. A pool's buffer returns when this is dropped."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class _Block:
    """One of the pool's buffers. It keeps its latest lease alive, or that would never call back."""

    __slots__ = ("handle", "lease")
    handle: Any
    lease: _Lease | None


class _Lease(weakref.ref[Allocation]):
    """A weak reference to the allocation that a block is lent to, which puts itself on a shelf when that dies.

    Its callback is the shelf's `append`. Unlike a `__del__`, that needs no lock and cannot swallow a Ctrl-C.
    """

    __slots__ = ("block",)
    block: _Block


class Shelf(list[_Lease]):
    """The idle buffers of one size, the most recently used last."""

    __slots__ = ("size",)
    size: int


class Pool:
    """The buffers of one device, in use and idle. The caller holds the device's lock.

    It keeps at most as many idle bytes as were ever in use at once.
    """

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
        """Gives the shelf whose buffers serve a tensor of `size` bytes."""
        step = max(_SMALLEST, 1 << max(size.bit_length() - _SIZE_BITS, 0))
        rounded = round_up(max(size, 1), step)
        if most := self._backend.target.limits.max_buffer_bytes:
            rounded = min(rounded, most // BUFFER_GRAIN * BUFFER_GRAIN)
        assert size <= rounded
        if rounded not in self._shelves:
            shelf = Shelf()
            shelf.size = rounded
            self._shelves[rounded] = shelf
        return self._shelves[rounded]

    def take(self, shelf: Shelf) -> Allocation:
        """Lends a buffer of the shelf's size. It goes back on the shelf when the allocation is dropped."""
        if not shelf:
            self._stock(shelf)
        place = len(shelf) - 1  # A buffer may be returned at any moment, but only ever to the end.
        block = shelf[place].block
        allocation = Allocation(block.handle)
        lease = _Lease(allocation, shelf.append)
        # No signal handler can run between these three, so the buffer is always either lent or on the shelf.
        lease.block = block
        block.lease = lease
        del shelf[place]
        return allocation

    def _stock(self, shelf: Shelf) -> None:
        """Puts a new buffer on a shelf, after freeing the idle ones that the pool may no longer keep."""
        with uninterrupted():
            self._shelves[shelf.size] = self._shelves.pop(shelf.size, shelf)
            idle = self.idle_bytes
            self._peak = max(self._peak, self.held_bytes - idle + shelf.size)
            self._release(idle - self._peak)
            block = _Block()
            block.handle = self._allocate(shelf.size)
            block.lease = _Lease(Allocation(None))
            block.lease.block = block
            shelf.append(block.lease)
            self._blocks.add(block)
            self.held_bytes += shelf.size

    def _allocate(self, size: int) -> Any:
        """Asks the backend for a buffer. If memory has run out, it gives back all that is idle and asks again."""
        try:
            return self._backend.allocate(size)
        except DeviceTimeout:
            raise
        except DeviceError:
            import gc

            gc.collect()
            self._release(self.held_bytes)
            self._backend.synchronize()
            return self._backend.allocate(size)

    def _release(self, wanted: int) -> None:
        """Frees `wanted` idle bytes, first those of the sizes that have gone longest without growing."""
        for shelf in self._shelves.values():
            while shelf and wanted > 0:
                block = shelf.pop(0).block
                block.lease = None
                self._blocks.discard(block)
                self.held_bytes -= shelf.size
                wanted -= shelf.size
                self._backend.free(block.handle)


class FreshPool(Pool):
    """A pool that never lends a buffer twice, so that the simulator sees a read of what no one wrote."""

    def take(self, shelf: Shelf) -> Allocation:
        with uninterrupted():
            self._release(self.held_bytes)
        return super().take(shelf)
