"""The adapters that wgpu finds, and what they offer."""

import functools
from dataclasses import dataclass
from typing import Any

from kgen.ir.target import Limits, Target
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.webgpu.native import NULL, Api, ffi, lib, text_of

FEATURES = {
    "subgroups": lib.WGPUNativeFeature_Subgroup,
    "i64": lib.WGPUNativeFeature_ShaderInt64,
    "float_atomics": lib.WGPUNativeFeature_ShaderFloat32Atomic,
}
"""Those that shaders use, and so must be asked for."""

_KINDS = {
    lib.WGPUAdapterType_DiscreteGPU: "discrete",
    lib.WGPUAdapterType_IntegratedGPU: "integrated",
    lib.WGPUAdapterType_CPU: "cpu",
}
_APIS = {
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_D3D12: "Direct3D 12",
    lib.WGPUBackendType_OpenGL: "OpenGL",
    lib.WGPUBackendType_OpenGLES: "OpenGL ES",
}
_NVIDIA, _AMD, _INTEL, _APPLE = 0x10DE, 0x1002, 0x8086, 0x106B
_NARROWEST_SUBGROUP = {_NVIDIA: 32, _AMD: 32, _APPLE: 32, _INTEL: 8}
_MOST_BINDINGS = 64
"""Desktop drivers report a million; a stage has no use for more than this."""


@dataclass(frozen=True, slots=True)
class NativeAdapter:
    adapter: Adapter
    handle: Any
    limits: Any
    target: Target
    """With no subgroup width: wgpu does not report it, so it takes a shader to find out."""
    narrowest_subgroup: int | None
    """A bound for GPUs whose driver picks a width for each shader; None where every shader has the same."""


@functools.cache
def listed() -> list[NativeAdapter]:
    """OpenGL is tried only where no better API has an adapter."""
    handles = _enumerate(Api.VULKAN | Api.METAL | Api.DX12) or _enumerate(Api.GL)
    return [describe(number, handle) for number, handle in enumerate(handles)]


def _enumerate(backends: int) -> list[Any]:
    extras = ffi.new("WGPUInstanceExtras *", {"chain": {"sType": lib.WGPUSType_InstanceExtras}, "backends": backends})
    descriptor = ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras, "chain")})
    instance = lib.wgpuCreateInstance(descriptor)
    count = lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL)
    handles = ffi.new("WGPUAdapter[]", count)
    if count:
        lib.wgpuInstanceEnumerateAdapters(instance, NULL, handles)
    return list(handles)


def describe(number: int, handle: Any, device: Any = None) -> NativeAdapter:
    """With an open `device`, the limits and features are those that it was opened with."""
    asked, get_limits, has_feature = handle, lib.wgpuAdapterGetLimits, lib.wgpuAdapterHasFeature
    if device:
        asked, get_limits, has_feature = device, lib.wgpuDeviceGetLimits, lib.wgpuDeviceHasFeature
    info, reported = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
    lib.wgpuAdapterGetInfo(handle, info)
    get_limits(asked, reported)
    limits = Limits(
        max_threads=min(reported.maxComputeInvocationsPerWorkgroup, reported.maxComputeWorkgroupSizeX),
        max_groups=reported.maxComputeWorkgroupsPerDimension,
        shared_bytes=reported.maxComputeWorkgroupStorageSize,
        max_bindings=min(reported.maxStorageBuffersPerShaderStage, _MOST_BINDINGS),
        max_binding_bytes=reported.maxStorageBufferBindingSize,
        max_buffer_bytes=reported.maxBufferSize,
    )
    name, kind = text_of(info.device), _KINDS.get(info.adapterType, "unknown")
    driver = f"{text_of(info.vendor)} {text_of(info.description)}, on {_APIS.get(info.backendType, 'another API')}"
    problem = None if limits.max_threads and limits.max_bindings >= 4 else "it cannot run compute shaders"
    features = frozenset(
        feature
        for feature, code in (FEATURES | {"f16": lib.WGPUFeatureName_ShaderF16}).items()
        if has_feature(asked, code)
    )
    target = Target(limits, features, cuts_loops="llvmpipe" in name.lower() or "lavapipe" in name.lower())
    vendor = _APPLE if name.startswith("Apple") else info.vendorID
    narrowest = None if kind == "cpu" else info.subgroupMinSize or _NARROWEST_SUBGROUP.get(vendor, 4)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    adapter = Adapter("wgpu", number, name, kind, driver.strip(), problem)
    return NativeAdapter(adapter, handle, reported, target, narrowest)
