"""One open Vulkan device, behind the interface that all backends share."""

import atexit
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.target import Target
from kgen.ir.thread import Shader
from kgen.runtime.backends.backend import Backend, Bytes, Replay, Step
from kgen.runtime.backends.vulkan.api import NULL, vk
from kgen.runtime.backends.vulkan.commands import Queue, weight_of
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.memory import Allocator, Buffer
from kgen.runtime.backends.vulkan.physical import FLOAT_ATOMIC_FEATURES, PhysicalDevice
from kgen.runtime.backends.vulkan.pipelines import STAGE, Layout, Pipeline, Pipelines
from kgen.runtime.backends.vulkan.probes import probe
from kgen.runtime.backends.vulkan.replays import RecordedReplay, Replays, can_record
from kgen.runtime.backends.vulkan.timestamps import Timestamps
from kgen.runtime.backends.vulkan.transfers import Transfers

_BIND_POINT: int = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_NARROW_STORES = {"storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt8", "shaderInt16"}


class VulkanBackend(Backend):
    """`validation_messages` holds what the validation layer has reported in this process, if it is on."""

    def __init__(self, physical: PhysicalDevice, force_staging: bool = False) -> None:
        self.adapter, self.validation_messages = physical.adapter, physical.instance.messages
        self._process = os.getpid()
        with ExitStack() as parts:
            self._device = device = Device(physical)
            parts.callback(device.close)
            self._queue = queue = Queue(device)
            parts.callback(queue.parameters.destroy)
            self._memory = Allocator(device, queue, force_staging)
            parts.callback(self._memory.close)
            self._transfers = Transfers(device, queue)
            parts.callback(self._transfers.close)
            self._pipelines = Pipelines(device, queue)
            parts.callback(self._pipelines.close)
            self._replays = Replays(device, queue, self._memory, self._pipelines)
            parts.callback(self._replays.close)
            parts.callback(vk.vkDeviceWaitIdle, device.handle)
            self._timestamps, self.has_timestamps = Timestamps(device, queue), physical.timestamp_bits > 0
            self._push_layout = self._pipelines.push_layout
            self.target = self._find_target(physical)
            self._parts: ExitStack | None = parts.pop_all()
        atexit.register(self._at_exit)

    def _find_target(self, physical: PhysicalDevice) -> Target:
        probed, units = probe(self, physical, self._pipelines.matrix_shapes)
        self._device.ensure_usable()
        features = set(probed)
        if "shaderInt64" in physical.features:
            features |= {"i64", "addresses"}
            if physical.features >= _NARROW_STORES:
                features.add("narrow_stores")
        if "shaderFloat16" in physical.features:
            features.add("f16")
        if physical.features.issuperset(FLOAT_ATOMIC_FEATURES):
            features.add("float_atomics")
        limits = replace(physical.limits, max_buffer_bytes=self._memory.max_buffer_bytes)
        return Target(limits, frozenset(features), units, cuts_loops=physical.is_lavapipe)

    def allocate(self, size: int) -> Buffer:
        self._device.ensure_usable()
        return self._memory.allocate(size)

    def free(self, buffer: Buffer) -> None:
        self._device.ensure_usable()
        self._memory.free(buffer)

    def write(self, buffer: Buffer, data: Bytes) -> None:
        self._check_range(buffer, 0, data.size)
        if data.size:
            self._transfers.write(buffer, data)

    def read(self, buffer: Buffer, offset: int, out: Bytes) -> None:
        self._check_range(buffer, offset, out.size)
        if out.size:
            self._transfers.read(buffer, offset, out)
            self._memory.collect()

    def _check_range(self, buffer: Buffer, offset: int, size: int) -> None:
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
        buffers: Sequence[Buffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
    ) -> None:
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
            if pipeline.spills:
                queue.make_room(len(block), 0)
                block = (queue.parameters.address + queue.put_parameters(block)).to_bytes(8, "little")
            if block:
                vk.vkCmdPushConstants(queue.commands, self._push_layout, STAGE, 0, len(block), block)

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
            queue.bound = None  # In case Ctrl-C comes between the next two lines.
            vk.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
            queue.bound = pipeline.handle
        vk.vkCmdDispatch(commands, x, y, 1)
        queue.spend(weight_of(x * y * pipeline.threads))

    def _bind_descriptors(
        self,
        pipeline: Pipeline,
        layout: Layout,
        buffers: Sequence[Buffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
    ) -> None:
        queue, longest = self._queue, self._device.physical.limits.max_binding_bytes
        size = pipeline.uniform_bytes + 15 & -16
        queue.make_room(size, len(buffers))
        ranges: list[int] = []
        for buffer, start in zip(buffers, starts or [0] * len(buffers), strict=True):
            ranges += (buffer.block.handle_bits, buffer.offset + start, min(buffer.size - start, longest))
        if size:
            ranges += (queue.parameters.handle_bits, queue.put_parameters(pipeline.pack(uniforms)), size)
        made = queue.descriptor_set(layout.set_layout, len(buffers))
        vk.vkUpdateDescriptorSetWithTemplate(self._device.handle, made[0], layout.template, layout.ranges.pack(*ranges))
        vk.vkCmdBindDescriptorSets(queue.commands, _BIND_POINT, layout.handle, 0, 1, made, 0, NULL)

    def launch_timed(self, *arguments: Any) -> None:
        if not self.has_timestamps:
            super().launch_timed(*arguments)
            return
        pipeline, buffers, *_ = arguments
        with self._timestamps.around(
            pipeline.uniform_bytes + 8 * len(buffers) + 16, len(buffers) * bool(pipeline.layout)
        ):
            self.launch(*arguments)

    def take_times(self) -> list[float]:
        return self._timestamps.take() if self.has_timestamps else super().take_times()

    def registers(self, shader: Shader) -> int | None:
        self._device.ensure_usable()
        return self._pipelines.registers(shader)

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Buffer]) -> Replay:
        self._device.ensure_usable()
        if steps and all(can_record(step.dispatch.shader) for step in steps):
            return RecordedReplay(self, steps, given, fixed, self._replays)
        return super().record(steps, given, fixed)

    def flush(self) -> None:
        self._queue.submit()

    def synchronize(self) -> None:
        self._queue.synchronize()
        self._replays.collect()
        self._memory.collect()
        self._pipelines.collect()

    def close(self) -> None:
        """Drops the work that was never submitted. Unlike every other call, it works on a lost device."""
        parts, self._parts = self._parts, None
        if parts is None:
            return
        atexit.unregister(self._at_exit)
        if os.getpid() == self._process:  # A forked child has the handles, but not the driver behind them.
            with uninterrupted(), parts:
                if not self._device.failure:
                    self._pipelines.save()
        self._device.failure = (f"{self.adapter.name} is closed", "Open the device again.")

    def _at_exit(self) -> None:
        """The device stays open for later exit handlers, but a driver must not be unloaded while it works."""
        if os.getpid() == self._process and not self._device.failure:
            self._pipelines.save()
            with suppress(DeviceError):
                self._queue.wait(self._queue.submitted)
