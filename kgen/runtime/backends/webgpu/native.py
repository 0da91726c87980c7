"""wgpu-native's library, as the wgpu package loads it."""

from collections.abc import Callable
from typing import Any

from kgen.errors import DeviceError

try:
    from wgpu.backends import wgpu_native
except (ImportError, OSError, RuntimeError) as error:
    raise DeviceError(f"wgpu cannot be loaded: {error}", remedy="Install it with `pip install wgpu`.") from error

ffi: Any = wgpu_native.ffi
lib: Any = wgpu_native.lib

NULL = ffi.NULL
AT_ONCE = lib.WGPUCallbackMode_AllowSpontaneous
"""The mode of a callback that wgpu may call from inside any of its functions."""

# The three calls that record a launch.
set_pipeline = lib.wgpuComputePassEncoderSetPipeline
set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups

# The header declares its flags as static constants, which cffi cannot read from the library.
COMPUTE_STAGE = 4


class Usage:
    """The flags of a buffer's usage. The first two are also the modes of mapping."""

    MAP_READ, MAP_WRITE, COPY_SRC, COPY_DST, UNIFORM, STORAGE = 1, 2, 4, 8, 64, 128
    QUERY_RESOLVE = 512


class Api:
    """The flags of the APIs that an instance may use."""

    VULKAN, GL, METAL, DX12 = 1, 2, 4, 8


_callbacks: list[Any] = []


def lasting_callback(kind: str, function: Callable[..., None]) -> Any:
    """Makes a C callback that is never freed, since wgpu may call it for as long as the process lives."""
    _callbacks.append(ffi.callback(kind, function))
    return _callbacks[-1]


def text_of(view: Any) -> str:
    """Decodes a WGPUStringView."""
    if not view.data:
        return ""
    has_length = view.length < 2**32  # The greatest size_t stands for a string that ends at a zero.
    raw: bytes = ffi.string(view.data, view.length) if has_length else ffi.string(view.data)
    return raw.decode(errors="replace")
