"""Vulkan's C interface, through the raw cffi layer of the `vulkan` package."""

import logging
from collections.abc import Callable
from typing import Any

from kgen.errors import DeviceError

try:
    import vulkan._vulkan as _binding
except ImportError as error:
    raise DeviceError(f"Vulkan needs the `vulkan` package ({error})", remedy="Install it: pip install vulkan") from None
except OSError:
    raise DeviceError(
        "no Vulkan loader was found",
        remedy="Install the loader (libvulkan1 on Debian and Ubuntu) and your GPU's Vulkan driver.",
    ) from None

log = logging.getLogger("kgen.vulkan")
ffi: Any = _binding.ffi
NULL: Any = ffi.NULL
_MAJOR_SHIFT, _MINOR_SHIFT = 22, 12


class _Api:
    """The loader's functions as `vk.vkName`, which return their result codes, and constants as `vk.VK_NAME`."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(_binding.lib, name)
        setattr(self, name, value)
        return value


vk = _Api()


def version(major: int, minor: int) -> int:
    return major << _MAJOR_SHIFT | minor << _MINOR_SHIFT


def version_text(number: int) -> str:
    major, rest = divmod(number, 1 << _MAJOR_SHIFT)
    return f"{major}.{rest >> _MINOR_SHIFT}"


class Structs:
    """Makes C structs and arrays, and keeps each alive for as long as it lives itself: C pointers do not."""

    def __init__(self) -> None:
        self._owned: list[Any] = []

    def new(self, name: str, /, **fields: Any) -> Any:
        """Makes a struct with its `sType` set, and gives a pointer to it. Strings and lists become C arrays."""
        struct = self._own(ffi.new(f"{name} *"))
        types = {field: member.type for field, member in ffi.typeof(name).fields}
        if "sType" in types:
            struct.sType = _structure_type(name)
        for field, value in fields.items():
            if isinstance(value, list):
                value = self.array(types[field].item.cname, value)
            setattr(struct, field, self._text(value))
        return struct

    def array(self, item: str, values: list[Any]) -> Any:
        return self._own(ffi.new(f"{item}[]", [self._text(value) for value in values]))

    def _text(self, value: Any) -> Any:
        return self._own(ffi.new("char[]", value.encode())) if isinstance(value, str) else value

    def _own(self, pointer: Any) -> Any:
        self._owned.append(pointer)
        return pointer


def _structure_type(name: str) -> int:
    # The package's constructor for each struct has the right sType as the default of its first parameter.
    return int(getattr(_binding, name).__defaults__[0])


def chain(*structs: Any) -> Any:
    """Links structs through `pNext`, and gives the first."""
    for struct, following in zip(structs, (*structs[1:], NULL), strict=True):
        struct.pNext = following
    return structs[0]


def listed(item: str, function: Callable[..., int | None], *args: Any) -> list[Any]:
    """Gives the items of a function that is called once for their count, and again for the items themselves."""
    count = ffi.new("uint32_t *")
    check(function(*args, count, NULL) or 0, f"listing {item}")
    if ffi.typeof(item).kind != "struct":
        handles = ffi.new(f"{item}[]", count[0])
        check(function(*args, count, handles) or 0, f"listing {item}")
        return list(handles[0 : count[0]])
    items = ffi.new(f"{item}[]", count[0])
    if "sType" in dict(ffi.typeof(item).fields):
        for struct in items:
            struct.sType = _structure_type(item)
    check(function(*args, count, items) or 0, f"listing {item}")
    # An element of a cffi array does not keep the array alive, so each is copied.
    return [ffi.new(f"{item} *", items[n]) for n in range(count[0])]


def text(characters: Any) -> str:
    """Decodes a C string."""
    return str(ffi.string(characters).decode(errors="replace"))


def integer(handle: Any) -> int:
    """Gives the bits of a handle."""
    return int(ffi.cast("uint64_t", handle))


class OutOfMemoryError(DeviceError):
    """An allocation failed, and nothing else is harmed."""


OUT_OF_MEMORY = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS)

_CAUSES = {
    vk.VK_ERROR_OUT_OF_HOST_MEMORY: "out of host memory",
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: "out of device memory",
    vk.VK_ERROR_TOO_MANY_OBJECTS: "out of device memory allocations",
    vk.VK_ERROR_DEVICE_LOST: "the device was lost",
    vk.VK_ERROR_INCOMPATIBLE_DRIVER: "no Vulkan driver was found",
    vk.VK_ERROR_FEATURE_NOT_PRESENT: "a feature is missing",
    vk.VK_ERROR_EXTENSION_NOT_PRESENT: "an extension is missing",
}


def describe(result: int, doing: str) -> str:
    """Describes a failed result for a message."""
    return f"{_CAUSES.get(result, 'Vulkan failed')} while {doing} ({ffi.string(ffi.cast('VkResult', result))})"


def check(result: int, doing: str) -> None:
    """Raises a DeviceError if `result` is a failure."""
    if result < 0:
        raise (OutOfMemoryError if result in OUT_OF_MEMORY else DeviceError)(describe(result, doing))
