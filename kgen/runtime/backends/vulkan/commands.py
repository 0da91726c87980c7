"""The queue: a ring of command buffers, and the one clock that orders everything.

Time is counted in epochs. Each barrier ends one, so commands of the same epoch may overlap and those of different
epochs cannot. Every submission ends with a barrier, and signals its last epoch on a timeline semaphore. So a stamp on a
buffer says both whether the next command needs a barrier, and whether the device is done with the buffer.

A signal handler may raise after any call here. That leaves at worst a spare barrier, or a command buffer that is reset
a second time.
"""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from kgen.interrupts import uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import SUBMISSION_WEIGHT, WEIGHT_PER_SECOND
from kgen.runtime.backends.vulkan.api import NULL, Structs, ffi, vk
from kgen.runtime.backends.vulkan.blocks import ALIGNMENT, PARAMETERS, MemoryBlock
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.physical import MAX_BINDINGS
from kgen.runtime.backends.waiting import Waiter

RING = 8
"""Command buffers in the ring, and so the most submissions in flight."""
PARAMETER_BYTES = 64 << 10
"""Room in each submission for the parameter blocks that are not push constants."""

FIRST_BUDGET = 4
"""The weight of the first submission to an idle device, which is small so that the device starts at once.

The budget then doubles with each submission, up to SUBMISSION_WEIGHT.
"""
_THREADS_PER_WEIGHT = 1 << 16
_MOST_WEIGHT_BY_THREADS = 16
"""Shaders that were read from a bundle may have no estimate, so a launch also weighs by its threads, up to this."""
_SLOW_SECONDS = 0.25
"""If the ring was full for this long, kernels are far slower than their estimates, and the budget starts again."""
_BLOCK_NANOSECONDS = 50_000_000
"""The longest that the driver's own wait may take, since Ctrl-C cannot end it."""

_MOST_SETS = SUBMISSION_WEIGHT
_MOST_DESCRIPTORS = 2 * MAX_BINDINGS
"""The size of each submission's descriptor pool."""

COMPUTE: int = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ALL_WORK: int = COMPUTE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WORK_AND_HOST: int = _ALL_WORK | vk.VK_PIPELINE_STAGE_HOST_BIT


def weight_of(threads: int, seconds: float) -> float:
    """Gives how much of a submission's budget a launch uses."""
    return max(min(1 + threads // _THREADS_PER_WEIGHT, _MOST_WEIGHT_BY_THREADS), seconds * WEIGHT_PER_SECOND)


@dataclass(slots=True)
class _Slot:
    """One place in the ring: a command buffer, and the pools that it takes from."""

    pool: Any
    commands: Any
    descriptors: Any = None
    last_epoch: int = 0
    is_begun: bool = False
    """Whether it is empty and ready to be recorded into."""


class Queue:
    """Records commands, and submits them in batches. Each command has a weight, and a batch has a budget of weight."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self.commands: Any = None
        """The command buffer that is being recorded, or None."""
        self.bound: Any = None
        """The pipeline that `commands` has bound."""
        self.epoch = 1
        self.submitted = 0
        """The last epoch that was submitted."""
        self.completed = 0
        """The last epoch that the device is known to have finished."""
        self._copy_epoch = 0
        """The last epoch with a copy in it."""
        self._fenced_epoch = 0
        """The last epoch that ended with a barrier that covers copies."""
        self._budget: float = FIRST_BUDGET
        self._next_budget = FIRST_BUDGET
        self._position = 0
        self._parameter_bytes = self._descriptors = self._sets = 0
        """What the open submission has used."""
        self.waiter = Waiter(device.physical.adapter, lambda: self.completed)

        handle = ffi.new("VkQueue *")
        vk.vkGetDeviceQueue(device.handle, device.physical.queue_family, 0, handle)
        self._handle = handle[0]
        self._structs = Structs()
        timeline = self._structs.new("VkSemaphoreTypeCreateInfo", semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = device.create_lasting("Semaphore", pNext=timeline)
        self._slots = [self._new_slot() for _ in range(RING)]
        self._make_arguments(self._structs)
        self._make_barriers(self._structs)
        self.parameters = MemoryBlock(device, RING * PARAMETER_BYTES, PARAMETERS)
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

    def _make_arguments(self, structs: Structs) -> None:
        """Makes the structs that the warm path passes to the driver. Making one takes longer than a launch."""
        self._begin = structs.new("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        signal = structs.new("VkTimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1, pSignalSemaphoreValues=[0])
        self._submit = structs.new(
            "VkSubmitInfo",
            pNext=signal,
            commandBufferCount=1,
            pCommandBuffers=[NULL],
            signalSemaphoreCount=1,
            pSignalSemaphores=[self._semaphore],
        )
        self._submitted_commands, self._signalled_epoch = self._submit.pCommandBuffers, signal.pSignalSemaphoreValues
        self._wait = structs.new("VkSemaphoreWaitInfo", semaphoreCount=1, pSemaphores=[self._semaphore], pValues=[0])
        self._counter = ffi.new("uint64_t *")
        self._set_info = structs.new("VkDescriptorSetAllocateInfo", descriptorSetCount=1, pSetLayouts=[NULL])
        self._set = ffi.new("VkDescriptorSet *")

    def _make_barriers(self, structs: Structs) -> None:
        shader_write, copy_write = vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_TRANSFER_WRITE_BIT
        shaders = shader_write | vk.VK_ACCESS_SHADER_READ_BIT
        work = shaders | copy_write | vk.VK_ACCESS_TRANSFER_READ_BIT
        host = vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT
        barrier = partial(structs.new, "VkMemoryBarrier")
        self._between_launches = barrier(srcAccessMask=shader_write, dstAccessMask=shaders)
        self._between_any = barrier(srcAccessMask=shader_write | copy_write, dstAccessMask=work)
        self._at_end = barrier(srcAccessMask=shader_write | copy_write, dstAccessMask=work | host)

    def begin(self) -> Any:
        """Gives the open command buffer. Opening one waits if the whole ring is in flight."""
        self._device.ensure_usable()
        if self.commands is None:
            slot = self._slots[self._position]
            if slot.last_epoch > self.completed:
                started = time.perf_counter()
                self.wait(slot.last_epoch)
                if time.perf_counter() - started > _SLOW_SECONDS:
                    self._next_budget = FIRST_BUDGET
            if not slot.is_begun:
                self._reset(slot)
            self.bound, self._budget = None, self._next_budget
            self._parameter_bytes = self._descriptors = self._sets = 0
            self.commands, slot.is_begun = slot.commands, False
        return self.commands

    def _reset(self, slot: _Slot) -> None:
        """Empties a slot that the device is done with, and begins its command buffer."""
        device = self._device
        device.check(vk.vkResetCommandPool(device.handle, slot.pool, 0), "recording commands")
        if slot.descriptors is not None:
            vk.vkResetDescriptorPool(device.handle, slot.descriptors, 0)
        device.check(vk.vkBeginCommandBuffer(slot.commands, self._begin), "recording commands")
        slot.is_begun = True

    def barrier_before_launch(self) -> int:
        """Orders the next launch after all earlier commands, and gives the new epoch."""
        if self._copy_epoch == self.epoch:
            self._full_barrier()
        else:
            vk.vkCmdPipelineBarrier(self.commands, COMPUTE, COMPUTE, 0, 1, self._between_launches, 0, NULL, 0, NULL)
            self.epoch += 1
        return self.epoch

    def record_launch_barrier(self, commands: Any) -> None:
        """Records a barrier between launches into a command buffer of the caller's, which counts no epochs."""
        vk.vkCmdPipelineBarrier(commands, COMPUTE, COMPUTE, 0, 1, self._between_launches, 0, NULL, 0, NULL)

    def _full_barrier(self) -> None:
        vk.vkCmdPipelineBarrier(self.commands, _ALL_WORK, _ALL_WORK, 0, 1, self._between_any, 0, NULL, 0, NULL)
        self._fenced_epoch = self.epoch
        self.epoch += 1

    def barrier_before_copy(self, stamp: int) -> None:
        """Orders a copy after the work of epoch `stamp`; the cheaper barriers between launches do not."""
        if stamp > self._fenced_epoch:
            self._full_barrier()
        self._copy_epoch = self.epoch

    def make_room(self, parameter_bytes: int, descriptors: int) -> None:
        """Opens a submission that has room for one launch's parameter block and descriptors."""
        if (
            self._parameter_bytes + parameter_bytes > PARAMETER_BYTES
            or self._descriptors + descriptors > _MOST_DESCRIPTORS
            or self._sets == _MOST_SETS
        ):
            self.submit()
        self.begin()

    def put_parameters(self, block: bytes) -> int:
        """Stores a parameter block until this submission is done, and gives its offset in `parameters`."""
        offset = self._position * PARAMETER_BYTES + self._parameter_bytes
        self._parameter_bytes += round_up(len(block), ALIGNMENT)
        self._parameter_view[offset : offset + len(block)] = block
        return offset

    def descriptor_set(self, layout: Any, descriptors: int) -> Any:
        """Makes a descriptor set that lasts until this submission is done, and gives a pointer to it."""
        device, slot, info = self._device, self._slots[self._position], self._set_info
        if slot.descriptors is None:
            sizes = [
                (vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, _MOST_DESCRIPTORS),
                (vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, _MOST_SETS),
            ]
            with uninterrupted():
                fields = {"maxSets": _MOST_SETS, "poolSizeCount": len(sizes), "pPoolSizes": sizes}
                slot.descriptors = device.create_lasting("DescriptorPool", **fields)
        self._descriptors += descriptors
        self._sets += 1
        info.descriptorPool, info.pSetLayouts[0] = slot.descriptors, layout
        device.check(vk.vkAllocateDescriptorSets(device.handle, info, self._set), "allocating descriptors")
        return self._set

    def spend(self, weight: float) -> None:
        """Counts a command against the open submission's budget, and submits once that is used up."""
        self._budget -= weight
        if self._budget <= 0:
            self._next_budget = min(2 * self._next_budget, SUBMISSION_WEIGHT)
            self.submit()

    def submit(self) -> None:
        """Hands the open command buffer to the device, if there is one."""
        device, commands = self._device, self.commands
        device.ensure_usable()
        if commands is None:
            return
        vk.vkCmdPipelineBarrier(commands, _ALL_WORK, _WORK_AND_HOST, 0, 1, self._at_end, 0, NULL, 0, NULL)
        end, submit, result = vk.vkEndCommandBuffer, vk.vkQueueSubmit, 0
        # No signal handler can run from here until `end` returns, and `submit` follows even if one then raises.
        self._submitted_commands[0], self._signalled_epoch[0] = commands, self.epoch
        self._slots[self._position].last_epoch = self.submitted = self._fenced_epoch = self.epoch
        self._position = (self._position + 1) % RING
        self.epoch += 1
        self.commands = None
        try:
            result = end(commands)
        finally:
            if result >= 0:
                result = submit(self._handle, 1, self._submit, NULL)
        device.require(result, "submitting work")

    @property
    def latest(self) -> int:
        """The last epoch that has any work in it."""
        return self.submitted if self.commands is None else self.epoch

    def is_done(self, epoch: int) -> bool:
        """Whether the device has finished the work of `epoch`."""
        if self.completed < epoch <= self.submitted:
            device = self._device
            result = vk.vkGetSemaphoreCounterValue(device.handle, self._semaphore, self._counter)
            completed = self._counter[0]
            # Drivers release the waiters of a lost device by signalling the greatest value, and may report success.
            if result < 0 or completed > self.submitted:
                device.require(result if result < 0 else vk.VK_ERROR_DEVICE_LOST, "waiting")
            self.completed = completed
        return epoch <= self.completed

    def wait(self, epoch: int) -> None:
        """Waits for the work of `epoch`, after submitting it if need be."""
        if epoch > self.submitted:
            self.submit()
        if epoch > self.completed:
            # The host has nothing better to do, and the next launch then starts sooner.
            slot = self._slots[self._position]
            if self.commands is None and not slot.is_begun and slot.last_epoch <= self.completed:
                self._reset(slot)
            self.waiter.wait(partial(self.is_done, epoch), partial(self._block, epoch))
        if epoch == self.submitted:
            self._next_budget = FIRST_BUDGET

    def _block(self, epoch: int) -> None:
        device = self._device
        self._wait.pValues[0] = epoch
        device.require(vk.vkWaitSemaphores(device.handle, self._wait, _BLOCK_NANOSECONDS), "waiting")

    def synchronize(self) -> None:
        self.submit()
        self.wait(self.submitted)

    def settles(self, seconds: float) -> bool:
        """Whether the submitted work ends within `seconds`, or the device is lost. It never raises, for clean-ups."""
        self._wait.pValues[0] = self.submitted
        return bool(vk.vkWaitSemaphores(self._device.handle, self._wait, int(seconds * 1e9)) != vk.VK_TIMEOUT)
