"""The queue: a ring of command buffers, and the one clock that orders everything.

Time is counted in epochs. Each barrier ends one, so commands of the same epoch may overlap and those of different
epochs cannot. Every submission ends with a barrier, and signals its last epoch on a timeline semaphore. So a stamp on a
buffer says both whether the next command needs a barrier, and whether the device is done with the buffer.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.runtime.backends.vulkan.api import NULL, Structs, ffi, vk
from kgen.runtime.backends.vulkan.blocks import MAPPABLE, PARAMETERS, Block
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.physical import MAX_BINDINGS

RING = 8
PARAMETER_BYTES = 64 << 10
"""Room in each submission for the parameter blocks that are not push constants."""

# A submission closes when the weights of its commands use up a budget; the least weight is 1. The budget is small
# while the device is idle, so that it starts at once, and doubles while the host keeps ahead.
FIRST_BUDGET, FULL_BUDGET, _HEAVIEST = 4, 128, 16

_SETS, _DESCRIPTORS = 2 * FULL_BUDGET, 2 * MAX_BINDINGS
_SLOW_SECONDS = 0.25
_SPIN_SECONDS = 0.002
_WAIT_NANOSECONDS = 100_000_000

COMPUTE: int = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ALL_WORK: int = COMPUTE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT


def weight_of(threads: int) -> int:
    return 1 + (threads >> 16) if threads < _HEAVIEST << 16 else _HEAVIEST


@dataclass(slots=True)
class _Slot:
    pool: Any
    commands: Any
    descriptors: Any = None
    last_epoch: int = 0


class Queue:
    """`commands` is the command buffer that is being recorded, or None."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.commands: Any = None
        self.bound: Any = None
        """The pipeline that `commands` has bound."""
        self.epoch = 1
        self._copy_epoch = self._fenced_epoch = 0
        """The last epoch with a copy in it, and the last that ended with a barrier that covers copies."""
        self._budget = self._next_budget = FIRST_BUDGET
        self.submitted = self.completed = 0
        self._parameter_bytes = self._descriptors = self._position = 0
        # Waking from a blocking wait takes longer than a small kernel, but spinning starves a driver on the CPU.
        self._spin_seconds = 0.0 if device.physical.adapter.kind == "cpu" else _SPIN_SECONDS

        handle = ffi.new("VkQueue *")
        vk.vkGetDeviceQueue(device.handle, device.physical.queue_family, 0, handle)
        self._handle = handle[0]
        self._structs = structs = Structs()
        timeline = structs.new("VkSemaphoreTypeCreateInfo", semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = device.create_lasting("Semaphore", pNext=timeline)
        self._slots = [self._new_slot() for _ in range(RING)]
        self._begin = structs.new("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._signal = structs.new(
            "VkTimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1, pSignalSemaphoreValues=[0]
        )
        self._submit = structs.new(
            "VkSubmitInfo",
            pNext=self._signal,
            commandBufferCount=1,
            pCommandBuffers=[NULL],
            signalSemaphoreCount=1,
            pSignalSemaphores=[self._semaphore],
        )
        self._wait = structs.new("VkSemaphoreWaitInfo", semaphoreCount=1, pSemaphores=[self._semaphore], pValues=[0])
        self._counter = ffi.new("uint64_t *")
        self._set_info = structs.new("VkDescriptorSetAllocateInfo", descriptorSetCount=1, pSetLayouts=[NULL])
        self._set = ffi.new("VkDescriptorSet *")

        shader_write, copy_write = vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_TRANSFER_WRITE_BIT
        shader = shader_write | vk.VK_ACCESS_SHADER_READ_BIT
        work = shader | copy_write | vk.VK_ACCESS_TRANSFER_READ_BIT
        self._between_launches, self._between_any, self._at_end = (
            structs.new("VkMemoryBarrier", srcAccessMask=before, dstAccessMask=after)
            for before, after in (
                (shader_write, shader),
                (shader_write | copy_write, work),
                (shader_write | copy_write, work | vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT),
            )
        )
        try:
            self.parameters = Block(device, RING * PARAMETER_BYTES, PARAMETERS)
        except DeviceError:  # Other programs can fill a card's small mappable window.
            self.parameters = Block(device, RING * PARAMETER_BYTES, (MAPPABLE,))
        assert self.parameters.host is not None
        self._parameter_view = self.parameters.host.data

    def _new_slot(self) -> _Slot:
        device = self._device
        flags = vk.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT
        pool = device.create_lasting("CommandPool", flags=flags, queueFamilyIndex=device.physical.queue_family)
        info = self._structs.new("VkCommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        made = ffi.new("VkCommandBuffer *")
        device.check(vk.vkAllocateCommandBuffers(device.handle, info, made), "allocating a command buffer")
        return _Slot(pool, made[0])

    def begin(self) -> Any:
        """The open command buffer. Opening one waits if the whole ring is in flight."""
        device = self._device
        device.ensure_usable()
        if self.commands is None:
            slot = self._slots[self._position]
            if slot.last_epoch > self.completed:
                started = time.perf_counter()
                self.wait(slot.last_epoch)
                if time.perf_counter() - started > _SLOW_SECONDS:  # Keeps slow kernels clear of the watchdog.
                    self._next_budget = FIRST_BUDGET
            device.check(vk.vkResetCommandPool(device.handle, slot.pool, 0), "recording commands")
            if slot.descriptors is not None:
                vk.vkResetDescriptorPool(device.handle, slot.descriptors, 0)
            device.check(vk.vkBeginCommandBuffer(slot.commands, self._begin), "recording commands")
            self.bound, self._budget = None, self._next_budget
            self._parameter_bytes = self._descriptors = 0
            self.commands = slot.commands
        return self.commands

    def barrier_before_launch(self) -> int:
        """Gives the new epoch."""
        if self._copy_epoch == self.epoch:
            self._barrier()
        else:
            vk.vkCmdPipelineBarrier(self.commands, COMPUTE, COMPUTE, 0, 1, self._between_launches, 0, NULL, 0, NULL)
            self.epoch += 1
        return self.epoch

    def record_launch_barrier(self, commands: Any) -> None:
        """Into a command buffer of the caller's, which counts no epochs."""
        vk.vkCmdPipelineBarrier(commands, COMPUTE, COMPUTE, 0, 1, self._between_launches, 0, NULL, 0, NULL)

    def _barrier(self) -> None:
        vk.vkCmdPipelineBarrier(self.commands, _ALL_WORK, _ALL_WORK, 0, 1, self._between_any, 0, NULL, 0, NULL)
        self.epoch += 1
        self._fenced_epoch = self.epoch - 1

    def barrier_before_copy(self, stamp: int) -> None:
        """Orders a copy after the work of epoch `stamp`; the cheaper barriers between launches do not."""
        if stamp > self._fenced_epoch:
            self._barrier()
        self._copy_epoch = self.epoch

    def make_room(self, parameter_bytes: int, descriptors: int) -> None:
        if self._parameter_bytes + parameter_bytes > PARAMETER_BYTES or self._descriptors + descriptors > _DESCRIPTORS:
            self.submit()
        self.begin()

    def put_parameters(self, block: bytes) -> int:
        """Stores a parameter block until this submission is done, and gives its offset in `parameters`."""
        offset = self._position * PARAMETER_BYTES + self._parameter_bytes
        self._parameter_bytes += len(block) + 255 & -256
        self._parameter_view[offset : offset + len(block)] = block
        return offset

    def descriptor_set(self, layout: Any, descriptors: int) -> Any:
        """A pointer to a new set that lasts until this submission is done."""
        device, slot, info = self._device, self._slots[self._position], self._set_info
        if slot.descriptors is None:
            sizes = [
                (vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, _DESCRIPTORS),
                (vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, _SETS),
            ]
            slot.descriptors = device.create_lasting("DescriptorPool", maxSets=_SETS, poolSizeCount=2, pPoolSizes=sizes)
        self._descriptors += descriptors
        info.descriptorPool, info.pSetLayouts[0] = slot.descriptors, layout
        device.check(vk.vkAllocateDescriptorSets(device.handle, info, self._set), "allocating descriptors")
        return self._set

    def spend(self, weight: int) -> None:
        self._budget -= weight
        if self._budget <= 0:
            self._next_budget = min(2 * self._next_budget, FULL_BUDGET)
            self.submit()

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """Keeps one command's weight from closing the open submission until the block ends."""
        self._budget += _HEAVIEST
        try:
            yield
        finally:
            self.spend(_HEAVIEST)

    def submit(self) -> None:
        device, commands = self._device, self.commands
        device.ensure_usable()
        if commands is None:
            return
        with uninterrupted():
            readers = _ALL_WORK | vk.VK_PIPELINE_STAGE_HOST_BIT
            vk.vkCmdPipelineBarrier(commands, _ALL_WORK, readers, 0, 1, self._at_end, 0, NULL, 0, NULL)
            self.commands = None
            device.require(vk.vkEndCommandBuffer(commands), "recording commands")
            self._submit.pCommandBuffers[0], self._signal.pSignalSemaphoreValues[0] = commands, self.epoch
            device.require(vk.vkQueueSubmit(self._handle, 1, self._submit, NULL), "submitting work")
            self._slots[self._position].last_epoch = self.submitted = self._fenced_epoch = self.epoch
            self._position = (self._position + 1) % RING
            self.epoch += 1

    @property
    def latest(self) -> int:
        """The last epoch that has any work in it."""
        return self.submitted if self.commands is None else self.epoch

    def is_done(self, epoch: int) -> bool:
        if self.completed < epoch <= self.submitted:
            device = self._device
            device.require(vk.vkGetSemaphoreCounterValue(device.handle, self._semaphore, self._counter), "waiting")
            # Drivers release the waiters of a lost device by signalling the greatest value, and may report success.
            if self._counter[0] > self.submitted:
                device.require(vk.VK_ERROR_DEVICE_LOST, "waiting")
            self.completed = self._counter[0]
        return epoch <= self.completed

    def wait(self, epoch: int) -> None:
        """Submits the work of `epoch` if need be. Waits are short and repeated, so that Ctrl-C gets through."""
        if epoch > self.submitted:
            self.submit()
        device, patience = self._device, time.perf_counter() + self._spin_seconds
        self._wait.pValues[0] = epoch
        while not self.is_done(epoch):
            if time.perf_counter() >= patience:
                device.require(vk.vkWaitSemaphores(device.handle, self._wait, _WAIT_NANOSECONDS), "waiting")
        if epoch == self.submitted:
            self._next_budget = FIRST_BUDGET

    def synchronize(self) -> None:
        self.submit()
        self.wait(self.submitted)
