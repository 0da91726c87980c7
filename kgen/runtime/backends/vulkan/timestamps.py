"""Times launches by the device's clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kgen.interrupts import uninterrupted
from kgen.runtime.backends.vulkan.api import ffi, vk
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import Device

_QUERIES = 4096


class Timestamps:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._pool: Any = None
        self._used = self._ticks = self._latest = 0
        self._times: list[float] = []

    @contextmanager
    def around(self, parameter_bytes: int, descriptors: int) -> Iterator[None]:
        """For one launch. Both stamps go in its submission, or the time between two would count."""
        device, queue = self._device, self._queue
        if self._pool is None:
            self._pool = device.create_lasting("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=_QUERIES)
        if self._used == _QUERIES:
            self._drain()
        queue.make_room(parameter_bytes, descriptors)
        with uninterrupted(), queue.held_open():
            if not self._used:
                vk.vkCmdResetQueryPool(queue.commands, self._pool, 0, _QUERIES)
            queue.barrier_before_launch()
            self._stamp()
            try:
                yield
            finally:
                self._stamp()

    def _stamp(self) -> None:
        vk.vkCmdWriteTimestamp(self._queue.commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, self._used)
        self._used += 1

    def _drain(self) -> None:
        device, count = self._device, self._used
        if not count:
            return
        self._queue.synchronize()
        stamps, flags = ffi.new("uint64_t[]", count), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = vk.vkGetQueryPoolResults(device.handle, self._pool, 0, count, 8 * count, stamps, 8, flags)
        device.check(result, "reading timestamps")
        period, bits = device.physical.properties.limits.timestampPeriod * 1e-9, device.physical.timestamp_bits
        with uninterrupted():
            for stamp in stamps:
                # The counter may wrap, and the first stamp is taken as 0 so that a float keeps every tick.
                self._ticks += (stamp - self._latest) % (1 << bits) if self._latest else 0
                self._latest = stamp
                self._times.append(self._ticks * period)
            self._used = 0

    def take(self) -> list[float]:
        self._drain()
        times, self._times = self._times, []
        return times
