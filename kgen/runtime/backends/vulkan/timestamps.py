"""Times launches by the device's clock."""

from collections.abc import Callable
from typing import Any

from kgen.runtime.backends.vulkan.api import ffi, vk
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import VulkanDevice

_QUERIES = 4096
"""Stamps that the device holds, two for each launch. When they run out, the host waits and reads them."""


class Timestamps:
    """A pool of timestamp queries, and the times that were read from it. The caller holds interrupts back."""

    def __init__(self, device: VulkanDevice, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._pool: Any = None
        self._used = 0
        self._latest_stamp = 0
        self._ticks = 0
        """From the first stamp to the latest. Counting from there lets a float keep every tick."""
        self._times: list[float] = []

    def time(self, record: Callable[[], None], parameter_bytes: int, descriptors: int) -> None:
        """Puts a stamp on either side of what `record` records, which takes at most so much room.

        All three go in one submission, or the time between two submissions would count.
        """
        device, queue = self._device, self._queue
        if self._pool is None:
            self._pool = device.create_lasting("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=_QUERIES)
        if self._used == _QUERIES:
            self._drain()
        queue.make_room(parameter_bytes, descriptors)
        vk.vkCmdResetQueryPool(queue.commands, self._pool, self._used, 2)
        queue.barrier_before_launch()
        self._stamp(self._used)
        record()
        self._stamp(self._used + 1)
        self._used += 2

    def _stamp(self, query: int) -> None:
        vk.vkCmdWriteTimestamp(self._queue.commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, query)

    def _drain(self) -> None:
        """Waits for the stamps in the pool, and moves them to the list of times."""
        device, count = self._device, self._used
        if not count:
            return
        self._queue.synchronize()
        stamps, flags = ffi.new("uint64_t[]", count), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        size, stride = ffi.sizeof(stamps), ffi.sizeof("uint64_t")
        result = vk.vkGetQueryPoolResults(device.handle, self._pool, 0, count, size, stamps, stride, flags)
        device.check(result, "reading timestamps")
        tick_seconds = device.physical.properties.limits.timestampPeriod * 1e-9
        for stamp in stamps:
            if self._latest_stamp:
                self._ticks += (stamp - self._latest_stamp) % 2**device.physical.timestamp_bits  # The counter wraps.
            self._latest_stamp = stamp
            self._times.append(self._ticks * tick_seconds)
        self._used = 0

    def take(self) -> list[float]:
        """Waits, and gives the times in seconds of all stamps since the last call."""
        self._drain()
        times, self._times = self._times, []
        return times
