"""Copies between NumPy and buffers: directly where memory is mapped, and otherwise through staging memory."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from kgen.interrupts import uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import WORD_BYTES, Bytes
from kgen.runtime.backends.copying import BYTES_PER_THREAD, Copier
from kgen.runtime.backends.vulkan.allocator import VulkanBuffer
from kgen.runtime.backends.vulkan.api import OutOfMemoryError, ffi, vk
from kgen.runtime.backends.vulkan.blocks import ALIGNMENT, STAGING, MemoryBlock
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import VulkanDevice

SEGMENT_BYTES = 32 << 20
SEGMENTS = 3
"""The most segments of staging memory: one for the host, one for the device, and one between them."""
_INLINE_BYTES = 4096
"""A write of up to this travels in the command buffer, and a read of up to this may come from uncached memory."""
_INBOX_BYTES = 64 << 10
"""A read of up to this is staged in a block of its own, which spares it the ring's bookkeeping."""


@dataclass(slots=True)
class _Segment:
    """A block of staging memory. `used` is the last epoch in which the device touches it."""

    block: MemoryBlock
    host: Bytes
    used: int = 0


class Transfers:
    """Reads and writes buffers.

    Staging memory is a ring of segments, so the device copies one while the host fills or empties another.
    """

    def __init__(self, device: VulkanDevice, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._copier = Copier()
        self._region = ffi.new("VkBufferCopy *")
        self._cursor = 0
        """The first free byte of the first segment."""
        # These are not left for later: arrays must be readable once memory has run out.
        self._segments = deque([self._new_segment(SEGMENT_BYTES)])
        self._inbox = self._new_segment(_INBOX_BYTES)

    def write(self, buffer: VulkanBuffer, data: Bytes) -> None:
        queue, host = self._queue, buffer.block.host
        if host is not None and queue.is_done(buffer.used):
            self._copier.copy(host[buffer.offset : buffer.offset + data.size], data)
        elif data.size <= _INLINE_BYTES:
            words = data.tobytes().ljust(round_up(data.size, WORD_BYTES), b"\0")
            commands = queue.begin()
            queue.barrier_before_copy(buffer.used)
            buffer.used = buffer.written = queue.epoch
            vk.vkCmdUpdateBuffer(commands, buffer.block.handle, buffer.offset, len(words), words)
            queue.spend(1)
        else:
            self._write_staged(buffer, data)

    def _write_staged(self, buffer: VulkanBuffer, data: Bytes) -> None:
        queue, stamp = self._queue, buffer.used
        self._prepare(data.size)
        for start in range(0, data.size, SEGMENT_BYTES):
            part = data[start : start + SEGMENT_BYTES]
            segment, at = self._reserve(part.size)
            self._copier.copy(segment.host[at : at + part.size], part)
            queue.begin()
            queue.barrier_before_copy(stamp)
            segment.used = buffer.used = buffer.written = queue.epoch
            self._record(segment.block, at, buffer.block, buffer.offset + start, part.size)
            if part.size >= BYTES_PER_THREAD:  # The device can copy this while the host stages the next.
                queue.submit()
            else:
                queue.spend(1)

    def read(self, buffer: VulkanBuffer, offset: int, out: Bytes) -> None:
        block, first, size = buffer.block, buffer.offset + offset, out.size
        if block.host is not None and (block.reads_fast or size <= _INLINE_BYTES):
            self._queue.wait(buffer.written)
            self._copier.copy(out, block.host[first : first + size])
        elif size <= _INBOX_BYTES:
            queue, inbox = self._queue, self._inbox
            queue.begin()
            # The inbox is still in use if the last read was interrupted.
            queue.barrier_before_copy(max(buffer.written, inbox.used))
            inbox.used = buffer.used = queue.epoch
            self._record(block, first, inbox.block, 0, size)
            queue.wait(inbox.used)
            out[:] = inbox.host[:size]
        else:
            self._read_staged(buffer, first, out)

    def _read_staged(self, buffer: VulkanBuffer, first: int, out: Bytes) -> None:
        queue = self._queue
        arriving: deque[tuple[int, Bytes, Bytes]] = deque()

        def receive() -> None:
            epoch, part, staged = arriving.popleft()
            queue.wait(epoch)
            self._copier.copy(part, staged)

        self._prepare(out.size)
        for start in range(0, out.size, SEGMENT_BYTES):
            if len(arriving) == len(self._segments):
                receive()
            part = out[start : start + SEGMENT_BYTES]
            segment, at = self._reserve(part.size)
            queue.begin()
            queue.barrier_before_copy(buffer.written)
            segment.used = buffer.used = queue.epoch
            self._record(buffer.block, first + start, segment.block, at, part.size)
            queue.submit()
            arriving.append((segment.used, part, segment.host[at : at + part.size]))
        while arriving:
            receive()

    def _record(
        self, source: MemoryBlock, source_offset: int, target: MemoryBlock, target_offset: int, size: int
    ) -> None:
        region = self._region
        region.srcOffset, region.dstOffset, region.size = source_offset, target_offset, size
        vk.vkCmdCopyBuffer(self._queue.commands, source.handle, target.handle, 1, region)

    def _prepare(self, size: int) -> None:
        """Starts the first segment afresh if it is idle, and completes the ring if `size` bytes will overflow it."""
        if self._queue.is_done(self._segments[0].used):
            self._cursor = 0
        if self._cursor + size > SEGMENT_BYTES and len(self._segments) < SEGMENTS:
            with uninterrupted(), suppress(OutOfMemoryError):  # Fewer segments only overlap less.
                while len(self._segments) < SEGMENTS:
                    self._segments.append(self._new_segment(SEGMENT_BYTES))

    def _new_segment(self, size: int) -> _Segment:
        block = MemoryBlock(self._device, size, STAGING)
        assert block.host is not None
        return _Segment(block, block.host)

    def _reserve(self, size: int) -> tuple[_Segment, int]:
        """Gives a segment and an offset in it with room for `size` bytes. It waits for the next one if need be."""
        if self._cursor + size > SEGMENT_BYTES:
            self._queue.wait(self._segments[1 % len(self._segments)].used)
            self._cursor = 0
            self._segments.rotate(-1)
        at = self._cursor
        self._cursor += round_up(size, ALIGNMENT)
        return self._segments[0], at

    def close(self) -> None:
        self._copier.close()
        self._inbox.block.destroy()
        while self._segments:
            self._segments.pop().block.destroy()
