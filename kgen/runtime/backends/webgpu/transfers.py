"""Copies between NumPy and buffers, through staging buffers that are mapped again and again."""

import contextlib
from collections import deque
from typing import Any

import numpy as np

from kgen.errors import DeviceError
from kgen.interrupts import run_held_handlers, uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import WORD_BYTES, Bytes
from kgen.runtime.backends.copying import Copier
from kgen.runtime.backends.webgpu.commands import Queue
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.native import AT_ONCE, Usage, ffi, lasting_callback, lib, text_of

PIECE_BYTES = 32 << 20
_PIECES = 2
"""Large copies go through so many staging buffers, so the device moves one piece while the host handles another."""
_SMALL_BYTES = 256 << 10
"""A write of up to this is left to wgpu, and a read of up to this has a staging buffer of its own."""


class _Staging:
    """A buffer that the host can map, for reading or for writing as `mode` says. Its callers hold interrupts back."""

    def __init__(self, device: WgpuDevice, size: int, mode: int) -> None:
        self._device, self._mode, self.size = device, mode, size
        if mode == Usage.MAP_WRITE:
            usage, self._range = Usage.MAP_WRITE | Usage.COPY_SRC, lib.wgpuBufferGetMappedRange
        else:
            usage, self._range = Usage.MAP_READ | Usage.COPY_DST, lib.wgpuBufferGetConstMappedRange
        self.handle = device.create_buffer(size, usage)
        callback = lasting_callback("WGPUBufferMapCallback", self._on_mapped)
        self._request = ffi.new("WGPUBufferMapCallbackInfo *", {"mode": AT_ONCE, "callback": callback})
        self._has_answer = False
        self.mapped_bytes = 0
        """How much is mapped, or is about to be."""

    def _on_mapped(self, status: int, message: Any, *_: object) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            self._device.lose(text_of(message) or "mapping failed")
        self._has_answer = True

    def map(self, size: int) -> None:
        """Asks for the first `size` bytes to be mapped once the submitted work is done with them."""
        self._has_answer, self.mapped_bytes = False, size
        lib.wgpuBufferMapAsync(self.handle, self._mode, 0, size, self._request[0])

    def wait(self) -> Bytes:
        """Waits for the mapping, and gives its bytes."""
        self._device.wait_until(lambda: self._has_answer)
        return np.frombuffer(ffi.buffer(self._range(self.handle, 0, self.mapped_bytes), self.mapped_bytes), np.uint8)

    def unmap(self) -> None:
        self.mapped_bytes = 0
        lib.wgpuBufferUnmap(self.handle)


class Transfers:
    """Reads and writes buffers, in order with the queue's launches. A signal may end a copy between two pieces."""

    def __init__(self, device: WgpuDevice, queue: Queue) -> None:
        self._device, self._queue, self._copier = device, queue, Copier()
        # This is made now, so that arrays can still be read once memory has run out.
        self._small = _Staging(device, _SMALL_BYTES, Usage.MAP_READ)
        self._rings: dict[int, deque[_Staging]] = {Usage.MAP_READ: deque(), Usage.MAP_WRITE: deque()}

    def write(self, buffer: Any, data: Bytes) -> None:
        if data.size <= _SMALL_BYTES:
            self._queue.write(buffer, data.tobytes().ljust(round_up(data.size, WORD_BYTES), b"\0"))
            return
        with uninterrupted():
            ring = self._ring(Usage.MAP_WRITE)
            for start in range(0, data.size, PIECE_BYTES):
                run_held_handlers()
                piece, staging = data[start : start + PIECE_BYTES], ring[0]
                ring.rotate()
                if not staging.mapped_bytes:
                    staging.map(staging.size)
                self._copier.copy(staging.wait()[: piece.size], piece)
                staging.unmap()
                self._queue.copy(staging.handle, 0, buffer, start, piece.size)
                staging.map(staging.size)

    def read(self, buffer: Any, offset: int, out: Bytes) -> None:
        skipped = offset % WORD_BYTES  # A copy starts at a whole word.
        with uninterrupted():
            if skipped + out.size <= _SMALL_BYTES:
                self._fetch(self._small, buffer, offset - skipped, skipped + out.size)
                out[:] = self._small.wait()[skipped : skipped + out.size]
                self._small.unmap()
            else:
                self._read_in_pieces(buffer, offset - skipped, skipped, out)
        self._queue.note_idle()

    def _read_in_pieces(self, buffer: Any, first: int, skipped: int, out: Bytes) -> None:
        """Fills `out` with the bytes from `first` on, less the `skipped` ones at their start."""
        idle = deque([self._small])
        with contextlib.suppress(DeviceError):
            idle = self._ring(Usage.MAP_READ).copy()
        size, arriving = idle[0].size, deque[tuple[_Staging, int]]()

        def receive() -> None:
            staging, start = arriving.popleft()
            piece = out[max(start, 0) : start + size]
            self._copier.copy(piece, staging.wait()[max(-start, 0) :][: piece.size])
            staging.unmap()
            idle.append(staging)
            run_held_handlers()

        for start in range(-skipped, out.size, size):
            if not idle:
                receive()
            arriving.append((idle.popleft(), start))
            self._fetch(arriving[-1][0], buffer, first + skipped + start, min(size, out.size - start))
        while arriving:
            receive()

    def _fetch(self, staging: _Staging, buffer: Any, offset: int, size: int) -> None:
        """Starts to bring `size` bytes of a buffer to the host."""
        if staging.mapped_bytes:  # An earlier read was interrupted.
            staging.wait()
            staging.unmap()
        self._queue.copy(buffer, offset, staging.handle, 0, size)
        staging.map(round_up(size, WORD_BYTES))

    def _ring(self, mode: int) -> deque[_Staging]:
        ring = self._rings[mode]
        while len(ring) < _PIECES:
            ring.append(_Staging(self._device, PIECE_BYTES, mode))
        return ring

    def close(self) -> None:
        self._copier.close()
        for staging in self._small, *self._rings[Usage.MAP_READ], *self._rings[Usage.MAP_WRITE]:
            lib.wgpuBufferRelease(staging.handle)
