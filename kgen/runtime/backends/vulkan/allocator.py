"""Allocates buffers as ranges of large blocks, and reuses a range only once the device is done with it."""

import heapq
import itertools
from collections.abc import Sequence

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.vulkan.api import OutOfMemoryError
from kgen.runtime.backends.vulkan.blocks import ALIGNMENT, DEVICE_ONLY, SCALARS, UNIFIED, MemoryBlock, choose_types
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.ranges import FreeRanges

_LARGEST_SHARED_BLOCK = 256 << 20
_FEWEST_BLOCKS = 16
"""A block that buffers share is small enough for this many to fit in memory, so that one half empty wastes little."""
_SCALAR_BLOCK_BYTES = 1 << 20
"""The size of a card's blocks for the smallest buffers. They come from a window that may hold only 256 MiB."""
_RETIRED_SHARE = 1 / 8
"""The part of the memory that may be freed but still in the device's hands, before an allocation waits for it."""


class VulkanBuffer:
    """A range of a block. `used` is the last epoch that touches it, and `written` the last that changes it."""

    __slots__ = ("address", "block", "block_number", "offset", "size", "used", "written")

    def __init__(self, block: MemoryBlock, block_number: int, offset: int, size: int) -> None:
        self.block, self.block_number, self.offset, self.size = block, block_number, offset, size
        self.address = block.address + offset
        self.used = self.written = 0


class Allocator:
    """Buffers in one kind of memory. Drivers allocate slowly and not often, so small buffers share a block."""

    def __init__(self, device: VulkanDevice, queue: Queue, wishes: Sequence[int], most_block_bytes: int) -> None:
        self._device, self._queue, self._wishes = device, queue, wishes
        physical = device.physical
        heaps = [choice.type.heap_bytes for choice in choose_types(physical.memory_types, self._wishes)]
        self.heap_bytes = sum(heaps)
        """The size of all the heaps that buffers may come from."""
        self.max_buffer_bytes = _align_down(min(physical.limits.max_buffer_bytes or self.heap_bytes, max(heaps)))
        self.block_bytes = _align_down(min(most_block_bytes, self.heap_bytes // _FEWEST_BLOCKS))
        self.blocks: dict[int, MemoryBlock] = {}
        self._free = FreeRanges()
        self._numbers = itertools.count()
        self._spare: int | None = None
        """The number of a block that is kept though it was empty."""
        self._retired: list[tuple[int, int, VulkanBuffer]] = []
        """A heap of the freed buffers that the device may still use, by the last epoch in which it does."""
        self._retired_bytes = 0

    def allocate(self, size: int) -> VulkanBuffer:
        if size > self.max_buffer_bytes:
            raise DeviceError(
                f"out of device memory: {size:,} bytes do not fit one buffer on {self._device.name}, "
                f"whose limit is {self.max_buffer_bytes:,}",
                remedy="Split the array, or use a narrower type.",
            )
        with uninterrupted():
            self.collect()
            length = round_up(size, ALIGNMENT)
            place = self._free.take(length)
            # A host that runs ahead of the device must not fill the memory with buffers that it has already freed.
            while place is None and self._retired_bytes > _RETIRED_SHARE * self.heap_bytes:
                self._queue.wait(self._retired[0][0])
                self.collect()
                place = self._free.take(length)
            number, offset = place or self._grow(length)
            return VulkanBuffer(self.blocks[number], number, offset, size)

    def _grow(self, length: int) -> tuple[int, int]:
        """Finds `length` bytes that no free range has, and gives their block and offset.

        It tries a new block, then what finished work has freed, then a block of just that size.
        """
        try:
            return self._add_block(length if length > self.block_bytes // 2 else self.block_bytes, length)
        except OutOfMemoryError:
            self._queue.synchronize()
            self.collect()
        if place := self._free.take(length):
            return place
        self._drop_spare()
        try:
            return self._add_block(length, length)
        except OutOfMemoryError as error:
            held = sum(block.size for block in self.blocks.values())
            remedy = f"kgen holds {held:,} of its {self.heap_bytes:,} bytes. Free some arrays; the rest are unharmed."
            raise OutOfMemoryError(error.message, remedy=remedy) from None

    def _add_block(self, size: int, taken: int) -> tuple[int, int]:
        """Makes a block whose first `taken` bytes are in use, and gives their block and offset."""
        number = next(self._numbers)
        self.blocks[number] = MemoryBlock(self._device, size, self._wishes)
        if size > taken:
            self._free.give(number, taken, size)
        return number, 0

    def free(self, buffer: VulkanBuffer) -> None:
        with uninterrupted():
            if buffer.used <= self._queue.completed:
                self._release(buffer)
            else:
                heapq.heappush(self._retired, (buffer.used, id(buffer), buffer))
                self._retired_bytes += buffer.size

    def collect(self) -> None:
        """Releases the freed buffers that the device is done with."""
        if not self._retired:
            return
        with uninterrupted():
            while self._retired and self._queue.is_done(self._retired[0][0]):
                _, _, buffer = heapq.heappop(self._retired)
                self._retired_bytes -= buffer.size
                self._release(buffer)

    def _release(self, buffer: VulkanBuffer) -> None:
        """Frees a buffer's range, and its block too if that is now empty."""
        number, size = buffer.block_number, buffer.block.size
        if self._free.give(number, buffer.offset, buffer.offset + round_up(buffer.size, ALIGNMENT)) < size:
            return
        if size != self.block_bytes:
            self._drop(number)
        elif number != self._spare:  # One empty block stays, or a lone array would cost an allocation each time.
            self._drop_spare()
            self._spare = number

    def _drop_spare(self) -> None:
        number, self._spare = self._spare, None
        if number is not None and self._free.is_free(number, 0, self.block_bytes):
            self._drop(number)

    def _drop(self, number: int) -> None:
        block = self.blocks.pop(number)
        self._free.remove(number, 0, block.size)
        block.destroy()

    def close(self) -> None:
        while self.blocks:
            self.blocks.popitem()[1].destroy()


def make_allocators(device: VulkanDevice, queue: Queue, force_staging: bool) -> tuple[Allocator, Allocator]:
    """Gives the allocator of most buffers, and that of buffers of up to ALIGNMENT bytes. They may be the same."""
    is_unified = device.physical.adapter.kind in ("integrated", "cpu") and not force_staging
    general = Allocator(device, queue, UNIFIED if is_unified else DEVICE_ONLY, _LARGEST_SHARED_BLOCK)
    if is_unified or force_staging:
        return general, general
    return general, Allocator(device, queue, SCALARS, _SCALAR_BLOCK_BYTES)


def _align_down(size: int) -> int:
    return size // ALIGNMENT * ALIGNMENT
