"""Blocks of device memory, and the choice of a memory type for each purpose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.errors import DeviceError
from kgen.runtime.backends.backend import Bytes
from kgen.runtime.backends.vulkan.api import NULL, Structs, ffi, integer, vk
from kgen.runtime.backends.vulkan.device import Device

LOCAL: int = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
MAPPABLE: int = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED: int = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT

# The flags that each purpose wants, best first.
UNIFIED = (LOCAL | MAPPABLE | CACHED, LOCAL | MAPPABLE, LOCAL)
DEVICE_ONLY = (LOCAL,)
STAGING = (MAPPABLE | CACHED, MAPPABLE)
PARAMETERS = (LOCAL | MAPPABLE, MAPPABLE)

_USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


def choose_type(types: Sequence[tuple[int, int]], allowed: int, wishes: Sequence[int]) -> tuple[int, int]:
    """The number of a memory type among the bits of `allowed`, and the wish that it meets.

    Among equals it takes the fewest other flags: a discrete card's mappable memory may be a small window.
    """
    ordinary = LOCAL | MAPPABLE | CACHED
    for wish in wishes:
        fits = [n for n, (flags, _) in enumerate(types) if allowed >> n & 1 and wish == flags & (wish | ~ordinary)]
        if fits:
            return min(fits, key=lambda n: types[n][0].bit_count()), wish
    raise DeviceError("the device has no suitable type of memory", remedy='Use kg.device("wgpu").')


class Block:
    """One allocation, and one buffer that spans it. `host` is its bytes, if the wish that it met was to map it."""

    def __init__(self, device: Device, size: int, wishes: Sequence[int]) -> None:
        self._device, self.size = device, size
        self.handle = device.create("Buffer", size=size, usage=_USAGE)
        self.handle_bits = integer(self.handle)
        self.host: Bytes | None = None
        self._memory: Any = NULL
        try:
            self._allocate(wishes)
        except BaseException:
            self.destroy()
            raise

    def _allocate(self, wishes: Sequence[int]) -> None:
        device, structs = self._device, Structs()
        doing = f"allocating {self.size:,} bytes on {device.name}"
        needs = structs.new("VkMemoryRequirements")
        vk.vkGetBufferMemoryRequirements(device.handle, self.handle, needs)
        types = device.physical.memory_types
        number, wish = choose_type(types, needs.memoryTypeBits, wishes)
        if needs.size > types[number][1]:
            device.check(vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, doing)
        flags = structs.new("VkMemoryAllocateFlagsInfo", flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = structs.new("VkMemoryAllocateInfo", pNext=flags, allocationSize=needs.size, memoryTypeIndex=number)
        made = ffi.new("VkDeviceMemory *")
        device.check(vk.vkAllocateMemory(device.handle, info, NULL, made), doing)
        self._memory = made[0]
        device.check(vk.vkBindBufferMemory(device.handle, self.handle, self._memory, 0), doing)
        which = structs.new("VkBufferDeviceAddressInfo", buffer=self.handle)
        self.address: int = vk.vkGetBufferDeviceAddress(device.handle, which)
        self.reads_fast = bool(wish & CACHED)
        if wish & MAPPABLE:
            pointer = ffi.new("void **")
            device.check(vk.vkMapMemory(device.handle, self._memory, 0, needs.size, 0, pointer), doing)
            self.host = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def destroy(self) -> None:
        self.host = None
        self._device.destroy("Buffer", self.handle)
        vk.vkFreeMemory(self._device.handle, self._memory, NULL)
