"""The query set that times launches: each timed launch has a pass of its own, with a stamp at either end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kgen.interrupts import uninterrupted
from kgen.runtime.backends.backend import Bytes
from kgen.runtime.backends.webgpu.device import Device
from kgen.runtime.backends.webgpu.native import NULL, Usage, ffi, lib

_QUERIES = 2048


class Timestamps:
    """`read` fills bytes from a buffer's handle."""

    def __init__(self, device: Device, read: Callable[[Any, int, Bytes], None]) -> None:
        self._device, self._read = device, read
        fields = {"type": lib.WGPUQueryType_Timestamp, "count": _QUERIES}
        self._set = lib.wgpuDeviceCreateQuerySet(device.handle, ffi.new("WGPUQuerySetDescriptor *", fields))
        self._resolved = device.create_buffer(8 * _QUERIES, Usage.QUERY_RESOLVE | Usage.COPY_SRC)
        self._writes = ffi.new("WGPUPassTimestampWrites *", {"querySet": self._set})
        self._descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": self._writes})
        self._used = 0
        self._first: int | None = None
        self._times: list[float] = []

    def next_pass(self) -> Any:
        """The descriptor of a timed pass. All earlier ones have been submitted."""
        if self._used == _QUERIES:
            self._drain()
        self._writes.beginningOfPassWriteIndex, self._writes.endOfPassWriteIndex = self._used, self._used + 1
        self._used += 2
        return self._descriptor

    def _drain(self) -> None:
        device, stamps = self._device, np.empty(self._used, np.uint64)
        if not stamps.size:
            return
        device.wait()
        with uninterrupted():
            encoder = lib.wgpuDeviceCreateCommandEncoder(device.handle, NULL)
            lib.wgpuCommandEncoderResolveQuerySet(encoder, self._set, 0, stamps.size, self._resolved, 0)
            device.submit(encoder)
            self._read(self._resolved, 0, stamps.view(np.uint8))
            period = lib.wgpuQueueGetTimestampPeriod(device.queue) * 1e-9
            first = self._first = int(stamps[0]) if self._first is None else self._first
            self._times += [(stamp - first) * period for stamp in stamps.tolist()]
            self._used = 0

    def take(self) -> list[float]:
        self._drain()
        times, self._times = self._times, []
        return times

    def close(self) -> None:
        lib.wgpuQuerySetRelease(self._set)
        lib.wgpuBufferRelease(self._resolved)
