"""Times launches by the device's clock. Each timed launch has a pass of its own, with a stamp at either end."""

from collections.abc import Callable

import numpy as np

from kgen.runtime.backends.webgpu.commands import Queue
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.native import Usage, ffi, lib
from kgen.runtime.backends.webgpu.transfers import Transfers

_QUERIES = 2048
"""Stamps that the device holds, two for each launch. When they run out, the host waits and reads them."""
_STAMP = np.dtype(np.uint64)


class Timestamps:
    """A set of timestamp queries, and the times that were read from it. The caller holds interrupts back."""

    def __init__(self, device: WgpuDevice, queue: Queue, transfers: Transfers) -> None:
        self._device, self._queue, self._transfers = device, queue, transfers
        fields = {"type": lib.WGPUQueryType_Timestamp, "count": _QUERIES}
        self._set = lib.wgpuDeviceCreateQuerySet(device.handle, ffi.new("WGPUQuerySetDescriptor *", fields))
        self._resolved = device.create_buffer(_STAMP.itemsize * _QUERIES, Usage.QUERY_RESOLVE | Usage.COPY_SRC)
        self._writes = ffi.new("WGPUPassTimestampWrites *", {"querySet": self._set})
        self._descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": self._writes})
        self._used = 0
        self._first: int | None = None
        """The first stamp. Counting from there lets a float keep every tick."""
        self._times: list[float] = []

    def time(self, record: Callable[[], None]) -> None:
        """Submits what `record` records, in a timed pass."""
        queue = self._queue
        queue.submit()
        if self._used == _QUERIES:
            self._drain()
        self._writes.beginningOfPassWriteIndex, self._writes.endOfPassWriteIndex = self._used, self._used + 1
        queue.begin(self._descriptor)
        try:
            record()
            self._used += 2
        finally:
            queue.submit_encoder(queue.take_encoder())

    def _drain(self) -> None:
        """Waits for the stamps in the set, and moves them to the list of times."""
        queue, stamps = self._queue, np.empty(self._used, _STAMP)
        if not stamps.size:
            return
        queue.synchronize()
        encoder = queue.take_encoder()
        lib.wgpuCommandEncoderResolveQuerySet(encoder, self._set, 0, stamps.size, self._resolved, 0)
        queue.submit_encoder(encoder)
        self._transfers.read(self._resolved, 0, stamps.view(np.uint8))
        tick_seconds = lib.wgpuQueueGetTimestampPeriod(self._device.queue) * 1e-9
        if self._first is None:
            self._first = int(stamps[0])
        self._times += [(stamp - self._first) * tick_seconds for stamp in stamps.tolist()]
        self._used = 0

    def take(self) -> list[float]:
        """Waits, and gives the times in seconds of all stamps since the last call."""
        self._drain()
        times, self._times = self._times, []
        return times

    def close(self) -> None:
        lib.wgpuQuerySetRelease(self._set)
        lib.wgpuBufferRelease(self._resolved)
