"""Blocks of device memory, and the choice of a memory type for each purpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import DeviceError
from kgen.ir.target import BINDING_ALIGNMENT
from kgen.runtime.backends.backend import Bytes
from kgen.runtime.backends.vulkan.api import NULL, OUT_OF_MEMORY, Structs, chain, ffi, integer, vk
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.physical import MemoryType

ALIGNMENT = BINDING_ALIGNMENT
"""Every buffer starts at a multiple of this in its block, so that any can be bound."""

LOCAL: int = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
MAPPABLE: int = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED: int = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT

# The flags that each purpose wishes for, best first.
UNIFIED = (LOCAL | MAPPABLE | CACHED, LOCAL | MAPPABLE, LOCAL, MAPPABLE | CACHED, MAPPABLE)
"""For arrays on an integrated GPU, all of whose heaps are the same RAM."""
DEVICE_ONLY = (LOCAL,)
"""For arrays on a card. Its memory may be mappable too, but the host reads that across the bus, uncached."""
SCALARS = (LOCAL | MAPPABLE, LOCAL)
"""For the smallest arrays on a card. A few reads across the bus take less time than a copy by the device."""
STAGING = (MAPPABLE | CACHED, MAPPABLE)
PARAMETERS = (LOCAL | MAPPABLE, MAPPABLE)

_USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


class MemoryChoice(NamedTuple):
    """A memory type, and the wish that it meets."""

    type: MemoryType
    wish: int


def choose_types(types: Sequence[MemoryType], wishes: Sequence[int]) -> list[MemoryChoice]:
    """Ranks the memory types that meet a wish, keeping only the best one of each heap.

    Among equals the one with the fewest other flags is best, since those may mean a small window or slow memory.
    """
    ordinary = LOCAL | MAPPABLE | CACHED
    plain = sorted((kind for kind in types if not kind.flags & ~ordinary), key=lambda kind: kind.flags.bit_count())
    by_heap: dict[int, MemoryChoice] = {}
    for wish in wishes:
        for kind in plain:
            if kind.flags & wish == wish:
                by_heap.setdefault(kind.heap, MemoryChoice(kind, wish))
    if not by_heap:
        raise DeviceError("the device has no suitable type of memory", remedy='Use kg.device("wgpu").')
    return list(by_heap.values())


class MemoryBlock:
    """One allocation, and one buffer that spans it. It comes from the best heap that has room."""

    def __init__(self, device: VulkanDevice, size: int, wishes: Sequence[int]) -> None:
        self._device, self.size = device, size
        self.handle = device.create("Buffer", size=size, usage=_USAGE)
        self.handle_bits = integer(self.handle)
        self.host: Bytes | None = None
        """Its bytes, if the wish that it met was to map it."""
        self._memory: Any = NULL
        try:
            self._bind(wishes)
        except BaseException:
            self.destroy()
            raise

    def _bind(self, wishes: Sequence[int]) -> None:
        device, structs = self._device, Structs()
        doing = f"allocating {self.size:,} bytes on {device.name}"
        needs = structs.new("VkMemoryRequirements")
        vk.vkGetBufferMemoryRequirements(device.handle, self.handle, needs)
        allowed = [kind for kind in device.physical.memory_types if needs.memoryTypeBits >> kind.number & 1]
        for choice in choose_types(allowed, wishes):
            if (result := self._allocate(choice.type, needs.size)) not in OUT_OF_MEMORY:
                break
        device.check(result, doing)
        device.check(vk.vkBindBufferMemory(device.handle, self.handle, self._memory, 0), doing)
        which = structs.new("VkBufferDeviceAddressInfo", buffer=self.handle)
        self.address: int = vk.vkGetBufferDeviceAddress(device.handle, which)
        self.reads_fast = bool(choice.wish & CACHED)
        if choice.wish & MAPPABLE:
            pointer = ffi.new("void **")
            device.check(vk.vkMapMemory(device.handle, self._memory, 0, needs.size, 0, pointer), doing)
            self.host = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def _allocate(self, kind: MemoryType, size: int) -> int:
        """Tries to allocate memory of one type, and gives the driver's result."""
        if size > kind.heap_bytes:  # Asking for more than a heap is not allowed.
            return int(vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        structs, made = Structs(), ffi.new("VkDeviceMemory *")
        flags = structs.new("VkMemoryAllocateFlagsInfo", flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        # On an H200, scattered reads over 16 MB run twice as fast in memory that is dedicated to its buffer. The driver
        # seems to give only such memory large pages.
        dedicated = structs.new("VkMemoryDedicatedAllocateInfo", buffer=self.handle)
        extras = chain(flags, dedicated)
        info = structs.new("VkMemoryAllocateInfo", pNext=extras, allocationSize=size, memoryTypeIndex=kind.number)
        result: int = vk.vkAllocateMemory(self._device.handle, info, NULL, made)
        if result >= 0:
            self._memory = made[0]
        return result

    def destroy(self) -> None:
        self.host = None
        self._device.destroy("Buffer", self.handle)
        vk.vkFreeMemory(self._device.handle, self._memory, NULL)
