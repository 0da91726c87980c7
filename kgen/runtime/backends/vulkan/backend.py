"""One open Vulkan device, behind the interface that all backends share."""

import atexit
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.target import Target
from kgen.ir.thread import Shader
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import ADDRESS_BYTES, BUFFER_GRAIN, Backend, Bytes, Replay, Step
from kgen.runtime.backends.vendors import adjusted
from kgen.runtime.backends.vulkan.allocator import Allocator, VulkanBuffer, make_allocators
from kgen.runtime.backends.vulkan.api import NULL, vk
from kgen.runtime.backends.vulkan.blocks import ALIGNMENT
from kgen.runtime.backends.vulkan.commands import Queue, weight_of
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.physical import PhysicalDevice
from kgen.runtime.backends.vulkan.pipelines import BIND_POINT, STAGE, DescriptorLayout, Pipeline, Pipelines
from kgen.runtime.backends.vulkan.probes import probe
from kgen.runtime.backends.vulkan.replays import RecordedReplay, Replays, can_record, twin_of
from kgen.runtime.backends.vulkan.timestamps import Timestamps
from kgen.runtime.backends.vulkan.transfers import Transfers

_GRACE_SECONDS = 1.0
"""How long a device that is closing gets to finish, once waiting for it has failed or was interrupted."""


class VulkanBackend(Backend):
    """The backend for Vulkan. With `force_staging`, it copies through staging memory even where memory is unified."""

    builds_in_parallel = True

    def __init__(self, physical: PhysicalDevice, force_staging: bool = False) -> None:
        self.adapter = physical.adapter
        self.validation_messages = physical.instance.messages
        """What the validation layer has reported in this process, if it is on."""
        self._process = os.getpid()
        with uninterrupted():
            self._parts: ExitStack | None = self._make_parts(physical, force_staging)
            try:
                self.target = self._find_target(physical)
            except BaseException:
                self._destroy_parts()
                raise
            self._queue.waiter.is_probing = False
            atexit.register(self._at_exit)

    def _make_parts(self, physical: PhysicalDevice, force_staging: bool) -> ExitStack:
        """Opens the device, and gives the stack that closes its parts in the right order."""
        with ExitStack() as parts:
            self._device = device = VulkanDevice(physical)
            parts.callback(device.close)
            self._queue = queue = Queue(device)
            parts.callback(queue.parameters.destroy)
            self._memory, self._scalars = make_allocators(device, queue, force_staging)
            parts.callback(self._memory.close)
            parts.callback(self._scalars.close)
            self._transfers = Transfers(device, queue)
            parts.callback(self._transfers.close)
            self._pipelines = Pipelines(device, queue)
            parts.callback(self._pipelines.close)
            self._replays = Replays(device, queue, self._memory, self._pipelines)
            parts.callback(self._replays.close)
            self._timestamps, self.has_timestamps = Timestamps(device, queue), physical.timestamp_bits > 0
            return parts.pop_all()

    def _find_target(self, physical: PhysicalDevice) -> Target:
        found = probe(self, physical, self._pipelines.matrix_shapes)
        self._device.ensure_usable()
        target = replace(physical.target, matrix_units=found.matrix_units, flushes_halves=found.flushes_halves)
        limits = replace(target.limits, max_buffer_bytes=self._memory.max_buffer_bytes)
        return adjusted(replace(target, limits=limits, features=target.features | found.features), self.adapter)

    def allocate(self, size: int) -> VulkanBuffer:
        self._device.ensure_usable()
        return self._allocator(size).allocate(size)

    def free(self, buffer: VulkanBuffer) -> None:
        self._device.ensure_usable()
        self._allocator(buffer.size).free(buffer)

    def _allocator(self, size: int) -> Allocator:
        return self._scalars if size <= ALIGNMENT else self._memory

    def write(self, buffer: VulkanBuffer, data: Bytes) -> None:
        self._check_range(buffer, 0, data.size)
        if data.size:
            self._transfers.write(buffer, data)

    def read(self, buffer: VulkanBuffer, offset: int, out: Bytes) -> None:
        self._check_range(buffer, offset, out.size)
        if out.size:
            self._transfers.read(buffer, offset, out)
            self._memory.collect()

    def _check_range(self, buffer: VulkanBuffer, offset: int, size: int) -> None:
        # Buffers share blocks, so a copy that overran one would reach another unnoticed.
        self._device.ensure_usable()
        if not 0 <= offset <= buffer.size - size:
            raise DeviceError(f"{size:,} bytes at {offset:,} do not lie within a buffer of {buffer.size:,}")

    def build(self, shader: Shader) -> Pipeline:
        self._device.ensure_usable()
        return self._pipelines.build(shader)

    def launch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[VulkanBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
        seconds: float = 0.0,
    ) -> None:
        self._record_launch(pipeline, buffers, starts, uniforms, x, y)
        self._queue.spend(weight_of(x * y * pipeline.threads, seconds))

    def _record_launch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[VulkanBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
    ) -> None:
        """Records a dispatch and any barrier before it. Each sets all its state, so half of one is harmless."""
        queue = self._queue
        if queue.commands is None or self._device.failure:
            queue.begin()
        if pipeline.layout:
            self._bind_descriptors(pipeline, pipeline.layout, buffers, starts, uniforms)
        else:
            if starts is None:
                block = pipeline.pack(*[buffer.address for buffer in buffers], uniforms)
            else:
                block = pipeline.pack(*[b.address + start for b, start in zip(buffers, starts, strict=True)], uniforms)
            if pipeline.is_indirect:
                queue.make_room(len(block), 0)
                block = (queue.parameters.address + queue.put_parameters(block)).to_bytes(ADDRESS_BYTES, "little")
            if block:
                vk.vkCmdPushConstants(queue.commands, self._pipelines.push_layout, STAGE, 0, len(block), block)

        epoch = queue.epoch
        for position in pipeline.writes:
            if buffers[position].used == epoch:
                epoch = queue.barrier_before_launch()
        for buffer in buffers:
            if buffer.written == epoch:
                epoch = queue.barrier_before_launch()
        for buffer in buffers:
            buffer.used = epoch
        for position in pipeline.writes:
            buffers[position].written = epoch

        commands = queue.commands
        if queue.bound is not pipeline.handle:
            queue.bound = None  # In case a signal handler raises just after the next call.
            vk.vkCmdBindPipeline(commands, BIND_POINT, pipeline.handle)
            queue.bound = pipeline.handle
        vk.vkCmdDispatch(commands, x, y, 1)

    def _bind_descriptors(
        self,
        pipeline: Pipeline,
        layout: DescriptorLayout,
        buffers: Sequence[VulkanBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
    ) -> None:
        queue, longest = self._queue, self._device.physical.limits.max_binding_bytes
        size = round_up(pipeline.uniform_bytes, BUFFER_GRAIN)
        queue.make_room(size, len(buffers))
        ranges: list[int] = []
        for buffer, start in zip(buffers, starts or [0] * len(buffers), strict=True):
            ranges += (buffer.block.handle_bits, buffer.offset + start, min(buffer.size - start, longest))
        if size:
            ranges += (queue.parameters.handle_bits, queue.put_parameters(pipeline.pack(uniforms)), size)
        made = queue.descriptor_set(layout.set_layout, len(buffers))
        vk.vkUpdateDescriptorSetWithTemplate(self._device.handle, made[0], layout.template, layout.ranges.pack(*ranges))
        vk.vkCmdBindDescriptorSets(queue.commands, BIND_POINT, layout.handle, 0, 1, made, 0, NULL)

    def launch_timed(self, *arguments: Any) -> None:
        if not self.has_timestamps:
            super().launch_timed(*arguments)
            return
        pipeline, buffers, starts, uniforms, x, y, seconds = arguments
        record = partial(self._record_launch, pipeline, buffers, starts, uniforms, x, y)
        parameter_bytes = round_up(pipeline.uniform_bytes + ADDRESS_BYTES * len(buffers), BUFFER_GRAIN)
        self._timestamps.time(record, parameter_bytes, len(buffers) if pipeline.layout else 0)
        self._queue.spend(weight_of(x * y * pipeline.threads, seconds))

    def take_times(self) -> list[float]:
        return self._timestamps.take() if self.has_timestamps else super().take_times()

    def registers(self, shader: Shader) -> int | None:
        self._device.ensure_usable()
        return self._pipelines.registers(shader)

    def spills(self, pipeline: Pipeline) -> int:
        return pipeline.spills

    def prepare_to_change(self, pipeline: Pipeline, shader: Shader) -> None:
        if can_record(shader):
            twin_of(pipeline, shader, self.build)

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[VulkanBuffer]) -> Replay:
        self._device.ensure_usable()
        if not steps or not all(can_record(step.dispatch.shader) for step in steps):
            return super().record(steps, given, fixed)
        with uninterrupted():
            return RecordedReplay(self, steps, given, fixed, self._replays)

    def flush(self) -> None:
        self._queue.submit()

    def synchronize(self) -> None:
        self._queue.synchronize()
        self._replays.collect()
        self._memory.collect()
        self._pipelines.collect()

    def close(self) -> None:
        """Releases the device, and drops the work that was never submitted. It works on a lost device too."""
        if self._parts is None:
            return
        atexit.unregister(self._at_exit)
        with uninterrupted():
            try:
                self._at_exit()
            finally:
                self._destroy_parts()

    def _destroy_parts(self) -> None:
        """Destroys what the device holds. If it is still at work, all of that must be left to the operating system."""
        parts, self._parts = self._parts, None
        # A forked child has the handles, but not the driver behind them.
        if parts and os.getpid() == self._process and self._queue.settles(_GRACE_SECONDS):
            vk.vkDeviceWaitIdle(self._device.handle)
            parts.close()
        self._device.failure = (f"{self.adapter.name} is closed", "Open the device again.")

    def _at_exit(self) -> None:
        """Saves the pipeline cache, and waits, since a driver must not be unloaded while it works.

        The device stays open, for later exit handlers.
        """
        if os.getpid() != self._process or self._device.failure:
            return
        self._pipelines.save()
        if not self._queue.waiter.is_stuck:
            with suppress(DeviceError):
                self._queue.wait(self._queue.submitted)
