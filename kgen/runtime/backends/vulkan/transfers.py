"""Copies between NumPy and buffers: directly where memory is mapped, and otherwise through staging memory."""

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from kgen.interrupts import uninterrupted
from kgen.runtime.backends.backend import Bytes
from kgen.runtime.backends.vulkan.api import OutOfMemoryError, ffi, vk
from kgen.runtime.backends.vulkan.blocks import STAGING, Block
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.memory import Buffer

SEGMENT_BYTES = 32 << 20
SEGMENTS = 3
_INLINE_BYTES = 4096
_BYTES_PER_THREAD = 2 << 20
_MAX_THREADS = 8


@dataclass(slots=True)
class _Segment:
    block: Block
    host: Bytes
    used: int = 0


class Transfers:
    """Staging memory is a ring of segments, so the device copies one while the host fills or empties another."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._segments: deque[_Segment] = deque()
        self._cursor = 0
        self._region = ffi.new("VkBufferCopy *")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = min(cores or 1, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "kgen-copy")
        # The first segment is not left for later: arrays must be readable once memory has run out.
        self._add_segment()

    def write(self, buffer: Buffer, data: Bytes) -> None:
        queue, host = self._queue, buffer.block.host
        if host is not None and queue.is_done(buffer.used):
            self._copy(host[buffer.offset : buffer.offset + data.size], data)
        elif data.size <= _INLINE_BYTES:
            words = data.tobytes() + bytes(-data.size % 4)
            commands = queue.begin()
            queue.barrier_before_copy(buffer.used)
            buffer.used = buffer.written = queue.epoch
            vk.vkCmdUpdateBuffer(commands, buffer.block.handle, buffer.offset, len(words), words)
            queue.spend(1)
        else:
            self._write_staged(buffer, data)

    def _write_staged(self, buffer: Buffer, data: Bytes) -> None:
        queue, stamp = self._queue, buffer.used
        self._prepare(data.size)
        for start in range(0, data.size, SEGMENT_BYTES):
            part = data[start : start + SEGMENT_BYTES]
            segment, at = self._reserve(part.size)
            self._copy(segment.host[at : at + part.size], part)
            queue.begin()
            queue.barrier_before_copy(stamp)
            segment.used = buffer.used = buffer.written = queue.epoch
            self._record(segment.block, at, buffer.block, buffer.offset + start, part.size)
            if part.size >= _BYTES_PER_THREAD:
                queue.submit()
            else:
                queue.spend(1)

    def read(self, buffer: Buffer, offset: int, out: Bytes) -> None:
        block, first = buffer.block, buffer.offset + offset
        if block.host is not None and (block.reads_fast or out.size <= _INLINE_BYTES):
            self._queue.wait(buffer.written)
            self._copy(out, block.host[first : first + out.size])
        else:
            self._read_staged(buffer, first, out)

    def _read_staged(self, buffer: Buffer, first: int, out: Bytes) -> None:
        queue = self._queue
        arriving: deque[tuple[int, Bytes, Bytes]] = deque()

        def receive() -> None:
            epoch, part, staged = arriving.popleft()
            queue.wait(epoch)
            self._copy(part, staged)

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

    def _record(self, source: Block, source_offset: int, target: Block, target_offset: int, size: int) -> None:
        region = self._region
        region.srcOffset, region.dstOffset, region.size = source_offset, target_offset, size
        vk.vkCmdCopyBuffer(self._queue.commands, source.handle, target.handle, 1, region)

    def _prepare(self, size: int) -> None:
        if self._queue.is_done(self._segments[0].used):
            self._cursor = 0
        if self._cursor + size > SEGMENT_BYTES:
            with suppress(OutOfMemoryError):  # Fewer segments only overlap less.
                while len(self._segments) < SEGMENTS:
                    self._add_segment()

    def _add_segment(self) -> None:
        block = Block(self._device, SEGMENT_BYTES, STAGING)
        assert block.host is not None
        self._segments.append(_Segment(block, block.host))

    def _reserve(self, size: int) -> tuple[_Segment, int]:
        if self._cursor + size > SEGMENT_BYTES:
            self._queue.wait(self._segments[1 % len(self._segments)].used)
            self._segments.rotate(-1)
            self._cursor = 0
        at = self._cursor
        self._cursor += size + 255 & -256
        return self._segments[0], at

    def _copy(self, target: Bytes, source: Bytes) -> None:
        """One core cannot keep up with the bus, least of all while it faults in a fresh array's pages."""
        threads = min(self._threads, source.size // _BYTES_PER_THREAD)
        if threads < 2:
            target[:] = source
            return
        step = -(-source.size // threads) + 4095 & -4096
        parts = [(target[n : n + step], source[n : n + step]) for n in range(0, source.size, step)]
        jobs = []
        with uninterrupted():  # No thread may still be copying when the memory is next used.
            with suppress(RuntimeError):  # No thread starts while Python shuts down.
                while len(parts) > 1:
                    jobs.append(self._pool.submit(np.copyto, *parts[-1]))
                    parts.pop()
            for part in parts:
                np.copyto(*part)
            for job in jobs:
                job.result()

    def close(self) -> None:
        self._pool.shutdown()
        while self._segments:
            self._segments.pop().block.destroy()
