"""The Vulkan backend. Importing this package needs neither the `vulkan` package nor a loader."""

import os
from typing import TYPE_CHECKING

from kgen.errors import DeviceError
from kgen.runtime.backends.backend import Adapter, Backend

if TYPE_CHECKING:
    from kgen.runtime.backends.vulkan.physical import PhysicalDevice

__all__ = ["adapters", "open_backend"]


def adapters() -> list[Adapter]:
    """Lists every device that the loader has. A DeviceError says so if the loader or a driver is missing."""
    return [physical.adapter for physical in _physical_devices()]


def open_backend(number: int) -> Backend:
    """Opens one of `adapters()`."""
    from kgen.runtime.backends.vulkan.backend import VulkanBackend

    found = _physical_devices()
    if not 0 <= number < len(found):
        raise DeviceError(f"there is no Vulkan device {number}", remedy="Run `kgen devices` to list them.")
    return VulkanBackend(found[number], force_staging=_is_set("KGEN_VULKAN_STAGING"))


def _physical_devices() -> "list[PhysicalDevice]":
    from kgen.runtime.backends.vulkan.instance import shared_instance
    from kgen.runtime.backends.vulkan.physical import physical_devices

    return physical_devices(shared_instance(_is_set("KGEN_VULKAN_VALIDATE")))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")
