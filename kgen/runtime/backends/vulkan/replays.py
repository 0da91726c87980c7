"""Replays from command buffers that are recorded once.

Push constants are part of a command buffer. So a launch whose buffers or scalars change between runs gets a twin of its
pipeline that reads its parameter block from device memory, and each run starts by updating those blocks.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kgen.interrupts import uninterrupted
from kgen.ir.thread import PUSH_CONSTANT_BYTES, Shader, Uniform
from kgen.ir.types import round_up, u32
from kgen.runtime.backends.backend import (
    ADDRESS_BYTES,
    BUFFER_GRAIN,
    SUBMISSION_WEIGHT,
    WORD_BYTES,
    Backend,
    Replay,
    Step,
)
from kgen.runtime.backends.orphans import Orphans
from kgen.runtime.backends.vulkan.allocator import Allocator, VulkanBuffer
from kgen.runtime.backends.vulkan.api import Structs, ffi, vk
from kgen.runtime.backends.vulkan.commands import Queue, weight_of
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.pipelines import BIND_POINT, STAGE, Pipeline, Pipelines

_WHOLE_BUFFER = range(1 << 62)
_SEGMENT_WEIGHT = 4 * SUBMISSION_WEIGHT
"""A replay is cut into command buffers of this weight, and each is a submission.

They are heavier than other submissions because the host has no recording to do while the first one runs.
"""
_MOST_UPDATE_BYTES = 65536
"""Vulkan's limit for one vkCmdUpdateBuffer."""


def can_record(shader: Shader) -> bool:
    """Whether a shader can go in a recorded replay. It needs addresses, and a body from which to build its twin."""
    return shader.addressed and type(shader) is Shader


def twin_of(pipeline: Pipeline, shader: Shader, build: Callable[[Shader], Pipeline]) -> Pipeline:
    """Gives a pipeline of the same shader that reads its block from memory, by padding the block until it must."""
    if pipeline.is_indirect:
        return pipeline
    if pipeline.twin is None:
        padding = [Uniform(f"<padding{n}>", u32) for n in range(PUSH_CONSTANT_BYTES // WORD_BYTES + 1)]
        pipeline.twin = build(dataclasses.replace(shader, uniforms=shader.uniforms + padding))
    return pipeline.twin


def needs_barrier(steps: Sequence[Step]) -> Iterator[bool]:
    """For each step, whether it shares bytes with one since the last barrier, and either of them writes those."""
    pending: dict[int, set[tuple[range, bool]]] = {}
    for step in steps:
        regions = step.regions or {}
        uses = [(slot, regions.get(n, _WHOLE_BUFFER), n in step.pipeline.writes) for n, slot in enumerate(step.slots)]
        waits = any(
            (writes or has_written) and own.start < other.stop and other.start < own.stop
            for slot, own, writes in uses
            for other, has_written in pending.get(slot, ())
        )
        if waits:
            pending.clear()
        for slot, own, writes in uses:
            pending.setdefault(slot, set()).add((own, writes))
        yield waits


@dataclasses.dataclass(slots=True)
class _Resources:
    """What a replay holds on the device: the pool of its command buffers, and the buffer of its parameter blocks."""

    pool: Any
    blocks: VulkanBuffer | None = None


class Replays:
    """The parts of a backend that its replays use, and the resources of all those replays."""

    def __init__(self, device: VulkanDevice, queue: Queue, memory: Allocator, pipelines: Pipelines) -> None:
        self.device, self.queue, self.memory, self.pipelines = device, queue, memory, pipelines
        self.resources: Orphans[_Resources] = Orphans()
        self._retired: deque[tuple[int, Any]] = deque()
        """The pools of unreferenced replays, each with the last epoch that may use it."""

    def collect(self) -> None:
        """Releases what unreferenced replays held, once the device is done with it."""
        if not (self.resources.has_any or self._retired):
            return
        with uninterrupted():
            for resources in self.resources.take():
                self._retired.append((self.queue.latest, resources.pool))
                if resources.blocks:
                    self.memory.free(resources.blocks)
            while self._retired and self.queue.is_done(self._retired[0][0]):
                self.device.destroy("CommandPool", self._retired.popleft()[1])

    def close(self) -> None:
        for pool in [*(each.pool for each in self.resources.take_all()), *(pool for _, pool in self._retired)]:
            self.device.destroy("CommandPool", pool)


class RecordedReplay(Replay):
    """A replay whose launches are recorded once, into secondary command buffers that are called segments here."""

    def __init__(
        self, backend: Backend, steps: Sequence[Step], given: int, fixed: Sequence[Any], parts: Replays
    ) -> None:
        super().__init__(backend.launch, steps, given, fixed)
        self._build = backend.build
        parts.collect()
        self._parts, device = parts, parts.device
        self._own = _Resources(device.create("CommandPool", queueFamilyIndex=device.physical.queue_family))
        parts.resources.watch(self, self._own)
        self._written = sorted({step.slots[position] for step in steps for position in step.pipeline.writes})
        places = self._lay_out_blocks()
        self._segments = list(self._record(places))

    def _block(self, step: Step) -> bytes:
        """Packs a step's parameter block. In place of a given buffer's address, it has only the binding's start."""
        starts = step.starts or [0] * len(step.slots)
        bases = [0 if slot < self.given else self.fixed[slot - self.given].address for slot in step.slots]
        block: bytes = step.pipeline.pack(*map(sum, zip(bases, starts, strict=True)), step.uniforms)
        return block

    def _lay_out_blocks(self) -> list[int | None]:
        """Makes the host's image of the blocks that lie in device memory, and gives each step's place in it.

        Blocks that change between runs come first, so that one update covers them. A step whose block is pushed has
        None.
        """
        places: list[int | None] = [None] * len(self.steps)
        image, addresses, words = bytearray(), [], []
        changes = [bool(step.patches) or min(step.slots, default=self.given) < self.given for step in self.steps]
        self._changing_bytes = 0
        for number in sorted(range(len(changes)), key=lambda number: not changes[number]):
            step, at = self.steps[number], len(image)
            if changes[number] or step.pipeline.is_indirect:
                places[number] = at
                image += self._block(step)
                image += bytes(round_up(len(image), BUFFER_GRAIN) - len(image))
                first_address, uniforms_at = at // ADDRESS_BYTES, at + ADDRESS_BYTES * len(step.slots)
                addresses += [(first_address + n, slot) for n, slot in enumerate(step.slots) if slot < self.given]
                words += [((uniforms_at + offset) // WORD_BYTES, word) for offset, word in step.patches]
                if changes[number]:
                    self._changing_bytes = len(image)
        # A run patches the image with two indexed copies: the addresses of its buffers, and its words.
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
            self._own.blocks = self._parts.memory.allocate(len(image) + 2 * PUSH_CONSTANT_BYTES)
        return places

    def _record(self, places: list[int | None]) -> Iterator[tuple[Any, float]]:
        """Records the segments, and yields each with its weight."""
        first, weight = 0, 0.0
        for n, step in enumerate(self.steps, 1):
            weight += weight_of(step.x * step.y * step.pipeline.threads, step.seconds)
            if weight >= _SEGMENT_WEIGHT or n == len(self.steps):
                yield self._record_segment(self.steps[first:n], places[first:n]), weight
                first, weight = n, 0.0

    def _record_segment(self, steps: Sequence[Step], places: list[int | None]) -> Any:
        """Records some steps into a new command buffer, with a barrier wherever one depends on another."""
        device, pipelines, structs = self._parts.device, self._parts.pipelines, Structs()
        level, made = vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY, ffi.new("VkCommandBuffer *")
        pool, blocks = self._own.pool, self._own.blocks
        info = structs.new("VkCommandBufferAllocateInfo", commandPool=pool, level=level, commandBufferCount=1)
        device.check(vk.vkAllocateCommandBuffers(device.handle, info, made), "allocating a command buffer")
        begin = structs.new(
            "VkCommandBufferBeginInfo",
            flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
            pInheritanceInfo=structs.new("VkCommandBufferInheritanceInfo"),
        )
        commands, bound = made[0], None
        device.check(vk.vkBeginCommandBuffer(commands, begin), "recording commands")
        for step, place, waits in zip(steps, places, needs_barrier(steps), strict=True):
            pipeline = step.pipeline
            if waits:
                self._parts.queue.record_launch_barrier(commands)
            if place is None or blocks is None:
                block = self._block(step)
            else:
                pipeline = twin_of(pipeline, step.dispatch.shader, self._build)
                block = (blocks.address + place).to_bytes(ADDRESS_BYTES, "little")
            if pipeline is not bound:
                vk.vkCmdBindPipeline(commands, BIND_POINT, pipeline.handle)
                bound = pipeline
            if block:
                vk.vkCmdPushConstants(commands, pipelines.push_layout, STAGE, 0, len(block), block)
            vk.vkCmdDispatch(commands, step.x, step.y, 1)
        device.check(vk.vkEndCommandBuffer(commands), "recording commands")
        return made

    def run(self, buffers: Sequence[VulkanBuffer], words: bytes) -> None:
        queue, blocks = self._parts.queue, self._own.blocks
        with uninterrupted():
            queue.begin()
            if blocks:
                self._update(blocks, [buffer.address for buffer in buffers], words)
            queue.barrier_before_launch()
            try:
                for number, (segment, _) in enumerate(self._segments):
                    if number:
                        queue.submit()
                    vk.vkCmdExecuteCommands(queue.begin(), 1, segment)
            finally:  # Opening a submission may wait, and so raise, when earlier segments are already queued.
                queue.bound = None
                self._stamp([*buffers, *self.fixed], queue.latest)
        _, last_weight = self._segments[-1]
        queue.spend(last_weight)

    def _stamp(self, buffers: Sequence[VulkanBuffer], epoch: int) -> None:
        """Notes on the buffers of all slots that the replay uses them until `epoch`."""
        for buffer in buffers:
            buffer.used = epoch
        for slot in self._written:
            buffers[slot].written = epoch
        if self._own.blocks:
            self._own.blocks.used = epoch

    def _update(self, blocks: VulkanBuffer, addresses: list[int], words: bytes) -> None:
        """Patches a run's addresses and words into the blocks, unless they are those of the run before."""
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
