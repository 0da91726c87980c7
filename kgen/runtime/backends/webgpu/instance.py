"""The adapters that wgpu finds, and what they offer."""

import functools
from dataclasses import dataclass
from typing import Any

from kgen.ir.target import Limits, Target
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.vendors import vendor_of
from kgen.runtime.backends.webgpu.native import NULL, Api, ffi, lib, text_of

FEATURES = {
    "subgroups": lib.WGPUNativeFeature_Subgroup,
    "i64": lib.WGPUNativeFeature_ShaderInt64,
    "float_atomics": lib.WGPUNativeFeature_ShaderFloat32Atomic,
}
"""The features of a Target that shaders use, and that a device must therefore be opened with."""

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
_NARROWEST_SUBGROUPS = {"nvidia": 32, "amd": 32, "apple": 32, "intel": 8}
"""By vendor, for where wgpu does not tell. Any other gets the narrowest that WebGPU allows."""
NARROWEST_SUBGROUP = 4
_FEWEST_BINDINGS = 4
"""Vulkan promises so many, and the compiler can work with no fewer."""
_MOST_BINDINGS = 64
"""Desktop drivers report a million; a stage has no use for more than this."""


@dataclass(frozen=True, slots=True)
class NativeAdapter:
    """An adapter, with wgpu's own handle and limits for it."""

    adapter: Adapter
    handle: Any
    limits: Any
    target: Target
    """What it reports. That leaves out the subgroup width, which it takes a shader to find."""
    narrowest_subgroup: int | None
    """The least width that a GPU's driver may pick for a shader. It is None for a driver on the CPU, which has one."""


@functools.cache
def listed() -> list[NativeAdapter]:
    """Lists the adapters. OpenGL is tried only where no better API has one."""
    handles = _enumerate(Api.VULKAN | Api.METAL | Api.DX12) or _enumerate(Api.GL)
    return [describe(number, handle) for number, handle in enumerate(handles)]


def _enumerate(backends: int) -> list[Any]:
    """Gives the handles of the adapters of some APIs."""
    extras = ffi.new("WGPUInstanceExtras *", {"chain": {"sType": lib.WGPUSType_InstanceExtras}, "backends": backends})
    descriptor = ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras, "chain")})
    instance = lib.wgpuCreateInstance(descriptor)
    count = lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL)
    handles = ffi.new("WGPUAdapter[]", count)
    if count:
        lib.wgpuInstanceEnumerateAdapters(instance, NULL, handles)
    return list(handles)


def describe(number: int, handle: Any, device: Any = None) -> NativeAdapter:
    """Asks wgpu about an adapter. With an open `device`, the limits and features are those that it was opened with."""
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
    api = _APIS.get(info.backendType, "another API")
    driver = f"{text_of(info.vendor)} {text_of(info.description)}, on {api}"
    can_compute = limits.max_threads and limits.max_bindings >= _FEWEST_BINDINGS
    problem = None if can_compute else "it cannot run compute shaders"
    known = FEATURES | {"f16": lib.WGPUFeatureName_ShaderF16}
    features = frozenset(feature for feature, code in known.items() if has_feature(asked, code))
    target = Target(limits, features, cuts_loops="llvmpipe" in name.lower() or "lavapipe" in name.lower())
    vendor = vendor_of(info.vendorID, name)
    narrowest = None if kind == "cpu" else info.subgroupMinSize or _NARROWEST_SUBGROUPS.get(vendor, NARROWEST_SUBGROUP)
    native_api = "Metal" if "MoltenVK" in driver else api
    adapter = Adapter("wgpu", number, name, kind, driver.strip(), problem, vendor, info.deviceID, native_api)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return NativeAdapter(adapter, handle, reported, target, narrowest)
