"""Buffers: ranges of large blocks, reused only once the device is done with them."""

import heapq
import itertools

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.runtime.backends.vulkan.api import OutOfMemoryError
from kgen.runtime.backends.vulkan.blocks import DEVICE_ONLY, UNIFIED, Block, choose_type
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.ranges import FreeRanges

ALIGNMENT = 256
"""The most that any device asks of a binding's offset."""

_LARGEST_SHARED_BLOCK = 256 << 20


class Buffer:
    """`used` is the last epoch in which the device touches it, and `written` the last in which it changes it."""

    __slots__ = ("address", "block", "block_number", "offset", "size", "used", "written")

    def __init__(self, block: Block, block_number: int, offset: int, size: int) -> None:
        self.block, self.block_number, self.offset, self.size = block, block_number, offset, size
        self.address = block.address + offset
        self.used = self.written = 0


class Allocator:
    def __init__(self, device: Device, queue: Queue, force_staging: bool) -> None:
        self._device, self._queue = device, queue
        physical = device.physical
        # A discrete card's memory may be mappable too, but the host reads it across the bus, uncached.
        unified = physical.adapter.kind in ("integrated", "cpu") and not force_staging
        self._wishes = UNIFIED if unified else DEVICE_ONLY
        self.heap_bytes = physical.memory_types[choose_type(physical.memory_types, -1, self._wishes)[0]][1]
        self.max_buffer_bytes = min(physical.limits.max_buffer_bytes or self.heap_bytes, self.heap_bytes) & -ALIGNMENT
        self.block_bytes = min(_LARGEST_SHARED_BLOCK, self.heap_bytes // 16) & -ALIGNMENT
        self.blocks: dict[int, Block] = {}
        self._free = FreeRanges()
        self._numbers = itertools.count()
        self._spare: int | None = None
        self._retired: list[tuple[int, int, Buffer]] = []
        self._retired_bytes = 0

    def allocate(self, size: int) -> Buffer:
        if size > self.max_buffer_bytes:
            raise DeviceError(
                f"out of device memory: {size:,} bytes do not fit one buffer on {self._device.name}, "
                f"whose limit is {self.max_buffer_bytes:,}",
                remedy="Split the array, or use a narrower type.",
            )
        self.collect()
        length = _aligned(size)
        place = self._free.take(length)
        # A host that runs ahead of the device must not fill the memory with buffers that it has already freed.
        while place is None and self._retired_bytes > self.heap_bytes // 8:
            self._queue.wait(self._retired[0][0])
            self.collect()
            place = self._free.take(length)
        number, offset = place or self._grow(length)
        return Buffer(self.blocks[number], number, offset, size)

    def _grow(self, length: int) -> tuple[int, int]:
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
        number = next(self._numbers)
        self.blocks[number] = Block(self._device, size, self._wishes)
        if size > taken:
            self._free.give(number, taken, size)
        return number, 0

    def free(self, buffer: Buffer) -> None:
        if buffer.used <= self._queue.completed:
            self._release(buffer)
        else:
            heapq.heappush(self._retired, (buffer.used, id(buffer), buffer))
            self._retired_bytes += buffer.size

    def collect(self) -> None:
        """Releases the freed buffers that the device is done with."""
        while self._retired and self._queue.is_done(self._retired[0][0]):
            buffer = self._retired[0][2]
            self._retired_bytes -= buffer.size
            heapq.heappop(self._retired)
            self._release(buffer)

    def _release(self, buffer: Buffer) -> None:
        number, size = buffer.block_number, buffer.block.size
        if self._free.give(number, buffer.offset, buffer.offset + _aligned(buffer.size)) < size:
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
        with uninterrupted():
            block = self.blocks.pop(number)
            self._free.remove(number, 0, block.size)
            block.destroy()

    def close(self) -> None:
        while self.blocks:
            self.blocks.popitem()[1].destroy()


def _aligned(size: int) -> int:
    return size + ALIGNMENT - 1 & -ALIGNMENT
