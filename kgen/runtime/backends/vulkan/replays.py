"""Replays from command buffers that are recorded once.

Push constants are part of a command buffer. So a launch whose buffers or scalars change between runs gets a twin of its
pipeline that reads its parameter block from device memory, and each run starts by updating those blocks.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kgen.interrupts import uninterrupted
from kgen.ir.thread import PUSH_CONSTANT_BYTES, Shader, Uniform, parameter_layout
from kgen.ir.types import u32
from kgen.runtime.backends.backend import Backend, Replay, Step
from kgen.runtime.backends.vulkan.api import Structs, ffi, vk
from kgen.runtime.backends.vulkan.commands import Queue, weight_of
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.memory import Allocator, Buffer
from kgen.runtime.backends.vulkan.pipelines import STAGE, Pipeline, Pipelines

_SEGMENT_WEIGHT = 512
"""A replay is cut into command buffers of this weight, a submission each, to keep clear of the watchdog."""
_MOST_UPDATE_BYTES = 65536


def can_record(shader: Shader) -> bool:
    """One that came as code from a file can have no twin."""
    return shader.addressed and type(shader) is Shader


class Replays:
    """The parts of a backend that replays use. Destroys those that are unreferenced, once their work is done."""

    def __init__(self, device: Device, queue: Queue, memory: Allocator, pipelines: Pipelines) -> None:
        self.device, self.queue, self.memory, self.pipelines = device, queue, memory, pipelines
        self.pools: set[Any] = set()
        self.dropped: list[tuple[Any, Buffer | None]] = []
        self._retired: deque[tuple[int, Any]] = deque()

    def collect(self) -> None:
        while self.dropped:
            pool, blocks = self.dropped.pop()
            self._retired.append((self.queue.latest, pool))
            if blocks:
                self.memory.free(blocks)
        while self._retired and self.queue.is_done(self._retired[0][0]):
            pool = self._retired.popleft()[1]
            self.pools.remove(pool)
            self.device.destroy("CommandPool", pool)

    def close(self) -> None:
        while self.pools:
            self.device.destroy("CommandPool", self.pools.pop())


class RecordedReplay(Replay):
    _pool: Any = None
    _blocks: Buffer | None = None

    def __init__(
        self, backend: Backend, steps: Sequence[Step], given: int, fixed: Sequence[Any], parts: Replays
    ) -> None:
        super().__init__(backend.launch, steps, given, fixed)
        self._build = backend.build
        parts.collect()
        self._parts, device = parts, parts.device
        self._pool = device.create("CommandPool", queueFamilyIndex=device.physical.queue_family)
        parts.pools.add(self._pool)
        written = {step.slots[position] for step in steps for position in step.pipeline.writes}
        self._written = sorted(written)
        places = self._lay_out_blocks()
        self._segments = list(self._record(places))

    def _block(self, step: Step) -> bytes:
        """With the start of its binding in the place of each given buffer's address."""
        starts = step.starts or [0] * len(step.slots)
        bases = [0 if slot < self.given else self.fixed[slot - self.given].address for slot in step.slots]
        block: bytes = step.pipeline.pack(*map(sum, zip(bases, starts, strict=True)), step.uniforms)
        return block

    def _lay_out_blocks(self) -> list[int | None]:
        """Gives where each step's block lies in device memory. Those that change come first."""
        places: list[int | None] = [None] * len(self.steps)
        image, addresses, words = bytearray(), [], []
        changes = [bool(step.patches) or min(step.slots, default=self.given) < self.given for step in self.steps]
        self._changing_bytes = 0
        for n in sorted(range(len(changes)), key=lambda n: not changes[n]):
            step, at = self.steps[n], len(image)
            if changes[n] or step.pipeline.spills:
                places[n] = at
                image += self._block(step) + bytes(-parameter_layout(step.dispatch.shader)[1] % 16)
                addresses += [(at // 8 + place, slot) for place, slot in enumerate(step.slots) if slot < self.given]
                words += [((at + 8 * len(step.slots) + offset) // 4, word) for offset, word in step.patches]
                self._changing_bytes += (len(image) - at) * changes[n]
        self._image = np.frombuffer(image, np.uint64)
        self._image_words = self._image.view(np.uint32)
        self._address_places, self._address_slots = np.array(addresses, np.intp).reshape(-1, 2).T.copy()
        self._word_places, self._word_sources = np.array(words, np.intp).reshape(-1, 2).T.copy()
        self._starts = self._image[self._address_places]
        self._pointer = ffi.from_buffer("char[]", self._image)
        self._unsent_bytes = len(image)
        self._last: tuple[list[int], bytes] | None = None
        if image:
            # A twin declares its padding, and a driver may fetch that with the rest.
            self._blocks = self._parts.memory.allocate(len(image) + 2 * PUSH_CONSTANT_BYTES)
        return places

    def _record(self, places: list[int | None]) -> Iterator[tuple[Any, int]]:
        first = weight = 0
        for n, step in enumerate(self.steps, 1):
            weight += weight_of(step.x * step.y * step.pipeline.threads)
            if weight >= _SEGMENT_WEIGHT or n == len(self.steps):
                yield self._record_segment(self.steps[first:n], places[first:n]), weight
                first, weight = n, 0

    def _record_segment(self, steps: Sequence[Step], places: list[int | None]) -> Any:
        device, pipelines, structs = self._parts.device, self._parts.pipelines, Structs()
        level, made = vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY, ffi.new("VkCommandBuffer *")
        info = structs.new("VkCommandBufferAllocateInfo", commandPool=self._pool, level=level, commandBufferCount=1)
        device.check(vk.vkAllocateCommandBuffers(device.handle, info, made), "allocating a command buffer")
        begin = structs.new(
            "VkCommandBufferBeginInfo",
            flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
            pInheritanceInfo=structs.new("VkCommandBufferInheritanceInfo"),
        )
        commands, bound = made[0], None
        device.check(vk.vkBeginCommandBuffer(commands, begin), "recording commands")
        used: set[int] = set()
        written: set[int] = set()
        for step, place in zip(steps, places, strict=True):
            pipeline, writes = step.pipeline, [step.slots[position] for position in step.pipeline.writes]
            if not (used.isdisjoint(writes) and written.isdisjoint(step.slots)):
                self._parts.queue.record_launch_barrier(commands)
                used, written = set(), set()
            used.update(step.slots)
            written.update(writes)
            if place is None or self._blocks is None:
                block = self._block(step)
            else:
                pipeline = pipeline if pipeline.spills else self._twin(pipeline, step.dispatch.shader)
                block = (self._blocks.address + place).to_bytes(8, "little")
            if pipeline is not bound:
                vk.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, (bound := pipeline).handle)
            if block:
                vk.vkCmdPushConstants(commands, pipelines.push_layout, STAGE, 0, len(block), block)
            vk.vkCmdDispatch(commands, step.x, step.y, 1)
        device.check(vk.vkEndCommandBuffer(commands), "recording commands")
        return made

    def _twin(self, pipeline: Pipeline, shader: Shader) -> Pipeline:
        if pipeline.twin is None:
            padding = [Uniform(f"<padding{n}>", u32) for n in range(PUSH_CONSTANT_BYTES // 4 + 1)]
            pipeline.twin = self._build(dataclasses.replace(shader, uniforms=shader.uniforms + padding))
        return pipeline.twin

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        queue, every = self._parts.queue, [*buffers, *self.fixed]
        weight = 0
        with uninterrupted():
            queue.begin()
            if self._blocks:
                self._update(self._blocks, [buffer.address for buffer in buffers], words)
            queue.barrier_before_launch()
            for segment, following in self._segments:
                if weight:
                    queue.submit()
                vk.vkCmdExecuteCommands(queue.begin(), 1, segment)
                weight = following
            queue.bound, epoch = None, queue.epoch
            for buffer in every:
                buffer.used = epoch
            for slot in self._written:
                every[slot].written = epoch
            if self._blocks:
                self._blocks.used = epoch
        queue.spend(weight)

    def _update(self, blocks: Buffer, addresses: list[int], words: bytes) -> None:
        if (addresses, words) == self._last:
            return
        self._last = addresses, words
        if addresses:
            self._image[self._address_places] = np.array(addresses, np.uint64)[self._address_slots] + self._starts
        if words:
            self._image_words[self._word_places] = np.frombuffer(words, np.uint32)[self._word_sources]
        queue, size = self._parts.queue, self._unsent_bytes
        queue.barrier_before_copy(blocks.used)
        for at in range(0, size, _MOST_UPDATE_BYTES):
            part = min(size - at, _MOST_UPDATE_BYTES)
            vk.vkCmdUpdateBuffer(queue.commands, blocks.block.handle, blocks.offset + at, part, self._pointer + at)
        self._unsent_bytes = self._changing_bytes

    def __del__(self) -> None:
        # This may run on any thread, with no lock held.
        if self._pool is not None:
            self._parts.dropped.append((self._pool, self._blocks))
