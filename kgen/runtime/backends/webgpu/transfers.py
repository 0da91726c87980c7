"""Copies between NumPy and buffers, through staging buffers that are mapped again and again."""

import contextlib
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.runtime.backends.backend import Bytes
from kgen.runtime.backends.webgpu.device import Device
from kgen.runtime.backends.webgpu.native import NULL, Usage, ffi, lib, text_of

PIECE_BYTES = 32 << 20
_SMALL_BYTES = 256 << 10
_BYTES_PER_THREAD = 2 << 20
_THREADS = min(os.cpu_count() or 1, 8)


class _Staging:
    """A buffer that the host may touch once `wait` returns."""

    def __init__(self, device: Device, size: int, mode: int) -> None:
        self._device, self._mode, self.size = device, mode, size
        uploads = mode == Usage.MAP_WRITE
        usage = Usage.MAP_WRITE | Usage.COPY_SRC
        if not uploads:
            usage = Usage.MAP_READ | Usage.COPY_DST
        self.handle = device.create_buffer(size, usage)
        self._range = lib.wgpuBufferGetMappedRange if uploads else lib.wgpuBufferGetConstMappedRange
        self._callback = ffi.callback("WGPUBufferMapCallback", self._on_mapped)
        fields = {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._callback}
        self._request = ffi.new("WGPUBufferMapCallbackInfo *", fields)
        self._outcome: str | None = None
        self._submission: int | None = None
        self.mapped_bytes = 0

    def _on_mapped(self, status: int, message: Any, *_: object) -> None:
        self._outcome = "" if status == lib.WGPUMapAsyncStatus_Success else text_of(message) or "mapping failed"

    def map(self, size: int, submission: int | None) -> None:
        self._outcome, self._submission, self.mapped_bytes = None, submission, size
        lib.wgpuBufferMapAsync(self.handle, self._mode, 0, size, self._request[0])

    def wait(self) -> Bytes:
        self._device.wait(self._submission)
        if self._outcome is None:
            self._device.wait()
        if self._outcome != "":
            self._device.lose(self._outcome or "a transfer never finished")
            self._device.check("transfer data")
        return np.frombuffer(ffi.buffer(self._range(self.handle, 0, self.mapped_bytes), self.mapped_bytes), np.uint8)

    def unmap(self) -> None:
        self.mapped_bytes = 0
        lib.wgpuBufferUnmap(self.handle)


class Transfers:
    """Large copies go in pieces through two buffers, so the device moves one while the host fills or empties the other.

    Each piece is shielded from Ctrl-C. The caller has submitted all earlier work.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "kgen-copy")
        # Made now, so that arrays can still be read once memory has run out.
        self._small = deque([_Staging(device, _SMALL_BYTES, Usage.MAP_READ)])
        self._large: dict[int, deque[_Staging]] = {}

    def write(self, buffer: Any, data: Bytes) -> None:
        if data.size <= _SMALL_BYTES:
            words = data.tobytes() + bytes(-data.size % 4)
            lib.wgpuQueueWriteBuffer(self._device.queue, buffer, 0, words, len(words))
            self._device.check("upload data")
            return
        ring = self._ring(Usage.MAP_WRITE)
        for start in range(0, data.size, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            with uninterrupted():
                staging = ring[0]
                ring.rotate()
                if not staging.mapped_bytes:
                    staging.map(staging.size, None)
                self._copy(staging.wait()[: piece.size], piece)
                staging.unmap()
                staging.map(staging.size, self._move(staging.handle, 0, buffer, start, piece.size))

    def read(self, buffer: Any, offset: int, out: Bytes) -> None:
        skipped = offset % 4
        ring = self._small
        if skipped + out.size > _SMALL_BYTES:
            with contextlib.suppress(DeviceError):
                ring = self._ring(Usage.MAP_READ)
        starts = range(-skipped, out.size, ring[0].size)

        def fetch(number: int) -> None:
            staging, start = ring[number % len(ring)], starts[number]
            size = -(-min(staging.size, out.size - start) // 4) * 4
            if staging.mapped_bytes:
                staging.wait()
                staging.unmap()
            staging.map(size, self._move(buffer, offset + start, staging.handle, 0, size))

        for number, start in enumerate(starts):
            with uninterrupted():
                for ahead in range(number + len(ring) - 1 if number else 0, min(number + len(ring), len(starts))):
                    fetch(ahead)
                staging = ring[number % len(ring)]
                piece = out[max(start, 0) : start + staging.size]
                self._copy(piece, staging.wait()[max(-start, 0) :][: piece.size])
                staging.unmap()

    def close(self) -> None:
        self._threads.shutdown()
        for ring in self._small, *self._large.values():
            for staging in ring:
                lib.wgpuBufferRelease(staging.handle)

    def _ring(self, mode: int) -> deque[_Staging]:
        ring = self._large.setdefault(mode, deque())
        while len(ring) < 2:
            ring.append(_Staging(self._device, PIECE_BYTES, mode))
        return ring

    def _move(self, source: Any, first: int, target: Any, start: int, size: int) -> int:
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device.handle, NULL)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, first, target, start, -(-size // 4) * 4)
        return self._device.submit(encoder)

    def _copy(self, target: Bytes, source: Bytes) -> None:
        """One core cannot fill fresh pages as fast as the bus delivers them."""
        step = max(_BYTES_PER_THREAD, -(-source.size // _THREADS))
        others = [
            self._threads.submit(np.copyto, target[n : n + step], source[n : n + step])
            for n in range(step, source.size, step)
        ]
        target[:step] = source[:step]
        for other in others:
            other.result()
