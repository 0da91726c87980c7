"""An open logical device, and whether it still works."""

from typing import Any, NoReturn

from kgen.errors import DeviceError
from kgen.runtime.backends.vulkan.api import NULL, Structs, check, describe, ffi, vk
from kgen.runtime.backends.vulkan.physical import FeatureChain, PhysicalDevice


class VulkanDevice:
    """An open device with one queue, and with every feature in `physical.features` enabled.

    With `robust`, the driver checks each access to a buffer, as it does for a browser.
    """

    def __init__(self, physical: PhysicalDevice, robust: bool = False) -> None:
        self.physical, self.name = physical, physical.adapter.name
        if physical.adapter.problem:
            raise DeviceError(
                f"{self.name} cannot be used through Vulkan: {physical.adapter.problem}",
                remedy='Update its driver, or use kg.device("wgpu").',
            )
        self.failure: tuple[str, str] | None = None
        """The message and the remedy of the error that every call raises from now on."""
        structs, features = Structs(), FeatureChain(physical.extensions)
        features.enable(physical.features)
        features.head.features.robustBufferAccess = robust
        queue = structs.new(
            "VkDeviceQueueCreateInfo", queueFamilyIndex=physical.queue_family, queueCount=1, pQueuePriorities=[1.0]
        )
        info = structs.new(
            "VkDeviceCreateInfo",
            pNext=features.head,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=physical.extensions,
        )
        made = ffi.new("VkDevice *")
        check(vk.vkCreateDevice(physical.handle, info, NULL, made), f"opening {self.name}")
        self.handle = made[0]
        self._objects: list[tuple[str, Any]] = []

    def create(self, kind: str, /, **fields: Any) -> Any:
        """Makes an object such as a "Buffer" from the fields of its create-info struct. The caller destroys it."""
        structs, made = Structs(), ffi.new(f"Vk{kind} *")
        info = structs.new(f"Vk{kind}CreateInfo", **fields)
        self.check(getattr(vk, f"vkCreate{kind}")(self.handle, info, NULL, made), f"creating a {kind}")
        return made[0]

    def create_lasting(self, kind: str, /, **fields: Any) -> Any:
        """Makes an object that is destroyed with the device."""
        handle = self.create(kind, **fields)
        self._objects.append((kind, handle))
        return handle

    def destroy(self, kind: str, handle: Any) -> None:
        getattr(vk, f"vkDestroy{kind}")(self.handle, handle, NULL)

    def check(self, result: int, doing: str) -> None:
        """Raises a DeviceError if `result` is a failure, and notes it if the device was lost."""
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.lose(describe(result, doing))
        check(result, doing)

    def require(self, result: int, doing: str) -> None:
        """Takes any failure for a lost device. It is for calls that drop queued work, after which no result holds."""
        if result < 0:
            cause = describe(result, doing)
            self.lose(cause if result == vk.VK_ERROR_DEVICE_LOST else f"the device was lost: {cause}")

    def lose(self, cause: str) -> NoReturn:
        """Marks the device as lost, and raises the error that every later call will raise."""
        remedy = "Its arrays are gone; restart the program. A kernel that runs for many seconds can cause this."
        self.failure = (f"{self.name}: {cause}", remedy)
        raise DeviceError(self.failure[0], remedy=remedy)

    def ensure_usable(self) -> None:
        if self.failure:
            raise DeviceError(self.failure[0], remedy=self.failure[1])

    def close(self) -> None:
        while self._objects:
            self.destroy(*self._objects.pop())
        vk.vkDestroyDevice(self.handle, NULL)
