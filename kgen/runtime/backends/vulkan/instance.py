"""The Vulkan instance, and the validation layer."""

import atexit
import functools
import os
from typing import Any

from kgen.errors import DeviceError
from kgen.runtime.backends.vulkan.api import NULL, Structs, chain, check, ffi, listed, log, text, version, vk

_LAYER = "VK_LAYER_KHRONOS_validation"
_LAYER_SETTINGS = ("validate_sync", "syncval_shader_accesses_heuristic")
_PORTABILITY = "VK_KHR_portability_enumeration"


class Instance:
    """A headless instance. Under validation, `messages` collects the layer's warnings and errors."""

    def __init__(self, validate: bool) -> None:
        self.messages: list[str] = []
        structs = Structs()
        offered = listed("VkExtensionProperties", vk.vkEnumerateInstanceExtensionProperties, NULL)
        portable = any(text(extension.extensionName) == _PORTABILITY for extension in offered)
        extensions = [_PORTABILITY] if portable else []
        if validate:
            extensions.append("VK_EXT_debug_utils")
        info = structs.new(
            "VkInstanceCreateInfo",
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=structs.new("VkApplicationInfo", pEngineName="kgen", apiVersion=version(1, 3)),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=extensions,
        )
        if validate:
            info.enabledLayerCount, info.ppEnabledLayerNames = 1, structs.array("char *", [_LAYER])
            chain(info, _layer_settings(structs))
        made = ffi.new("VkInstance *")
        result = vk.vkCreateInstance(info, NULL, made)
        if result == vk.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(
                "the Vulkan validation layer could not be loaded",
                remedy="Install it (vulkan-validationlayers on Debian), or unset KGEN_VULKAN_VALIDATE.",
            )
        if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(
                "no Vulkan driver was found",
                remedy="Install your GPU's Vulkan driver, or mesa-vulkan-drivers for one that runs on the CPU.",
            )
        check(result, "creating an instance")
        self.handle = made[0]
        if validate:
            self._listen()

    def function(self, name: str) -> Any:
        """Gives a function of an extension, which the loader does not export."""
        pointer = vk.vkGetInstanceProcAddr(self.handle, name.encode())
        if not pointer:
            raise DeviceError(f"the Vulkan loader lacks {name}", remedy="Update the loader and the driver.")
        return ffi.cast(f"PFN_{name}", pointer)

    def _listen(self) -> None:
        """Sends the validation layer's reports to `messages` and to the log."""

        def report(severity: int, kinds: int, data: Any, user: Any) -> int:
            self.messages.append(text(data.pMessage))
            log.error("validation: %s", self.messages[-1])
            return 0

        callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report)
        structs = Structs()
        info = structs.new(
            "VkDebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=callback,
        )
        messenger = ffi.new("VkDebugUtilsMessengerEXT *")
        check(self.function("vkCreateDebugUtilsMessengerEXT")(self.handle, info, NULL, messenger), "validating")
        self._callback = callback
        # The layer must not call into an interpreter that has shut down.
        atexit.register(self._stop_listening, messenger[0], os.getpid())

    def _stop_listening(self, messenger: Any, process: int) -> None:
        if os.getpid() == process:  # A forked child must leave the driver alone.
            self.function("vkDestroyDebugUtilsMessengerEXT")(self.handle, messenger, NULL)


def _layer_settings(structs: Structs) -> Any:
    """Makes the settings that turn on the layer's checks of synchronisation."""
    on = {"type": vk.VK_LAYER_SETTING_TYPE_BOOL32_EXT, "valueCount": 1, "pValues": structs.array("VkBool32", [1])}
    settings = [structs.new("VkLayerSettingEXT", pLayerName=_LAYER, pSettingName=n, **on)[0] for n in _LAYER_SETTINGS]
    return structs.new("VkLayerSettingsCreateInfoEXT", settingCount=len(settings), pSettings=settings)


@functools.cache
def shared_instance(validate: bool) -> Instance:
    """Gives the process's one instance. Destroying one unloads the drivers, and loading them again is slow."""
    return Instance(validate)
