"""wgpu-native's library, as the wgpu package loads it."""

from typing import Any

from kgen.errors import DeviceError

try:
    from wgpu.backends.wgpu_native import ffi, lib
except (ImportError, OSError, RuntimeError) as error:
    raise DeviceError(f"wgpu cannot be loaded: {error}", remedy="Install it with `pip install wgpu`.") from error

__all__ = ["COMPUTE_STAGE", "NULL", "Api", "Usage", "ffi", "lib", "text_of"]

NULL = ffi.NULL

# The header declares its flags as static constants, which cffi cannot read from the library.
COMPUTE_STAGE = 4


class Usage:
    """Of a buffer. The first two are also the modes of mapping."""

    MAP_READ, MAP_WRITE, COPY_SRC, COPY_DST, UNIFORM, STORAGE = 1, 2, 4, 8, 64, 128
    QUERY_RESOLVE = 512


class Api:
    VULKAN, GL, METAL, DX12 = 1, 2, 4, 8


def text_of(view: Any) -> str:
    """A WGPUStringView as a string."""
    if not view.data:
        return ""
    raw: bytes = ffi.string(view.data, view.length) if view.length < 2**32 else ffi.string(view.data)
    return raw.decode(errors="replace")
