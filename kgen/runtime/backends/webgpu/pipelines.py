"""Compute pipelines, and the bind group layouts that they share."""

import weakref
from typing import Any

from kgen.codegen.wgsl import print_wgsl
from kgen.errors import DeviceError
from kgen.ir.thread import Printed, Shader, parameter_layout
from kgen.runtime.backends.webgpu.device import Device
from kgen.runtime.backends.webgpu.native import COMPUTE_STAGE, NULL, ffi, lib

_ENTRY_POINT = ffi.new("char[]", b"main")


class Layout:
    """Storage buffers, then a uniform buffer with a dynamic offset if `uniform_bytes` is not 0."""

    def __init__(self, device: Device, writable: tuple[bool, ...], uniform_bytes: int) -> None:
        self.uniform_bytes = uniform_bytes
        kinds = {True: lib.WGPUBufferBindingType_Storage, False: lib.WGPUBufferBindingType_ReadOnlyStorage}
        buffers: list[dict[str, Any]] = [{"type": kinds[flag]} for flag in writable]
        if uniform_bytes:
            buffers.append({"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": True})
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [{"binding": n, "visibility": COMPUTE_STAGE, "buffer": b} for n, b in enumerate(buffers)],
        )
        descriptor = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(entries), "entries": entries})
        self.group = lib.wgpuDeviceCreateBindGroupLayout(device.handle, descriptor)
        groups = ffi.new("WGPUBindGroupLayout[]", [self.group])
        descriptor = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 1, "bindGroupLayouts": groups})
        self.pipeline = lib.wgpuDeviceCreatePipelineLayout(device.handle, descriptor)
        device.check("lay out a shader's bindings")


class Pipeline:
    __slots__ = ("__weakref__", "handle", "layout")

    def __init__(self, handle: Any, layout: Layout) -> None:
        self.handle, self.layout = handle, layout


class Builder:
    """Releases unreferenced pipelines at the next build: a finaliser could run at exit, or in a forked child."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._layouts: dict[tuple[tuple[bool, ...], int], Layout] = {}
        self._built: dict[weakref.ref[Pipeline], Any] = {}
        self._unreferenced: list[weakref.ref[Pipeline]] = []

    def build(self, shader: Shader) -> Pipeline:
        """wgpu-native never zeroes workgroup memory, so there is nothing to turn off."""
        device = self._device
        device.check("build a shader")
        while self._unreferenced:
            lib.wgpuComputePipelineRelease(self._built.pop(self._unreferenced.pop()))
        writable = tuple(buffer.access != "read" for buffer in shader.buffers)
        layout = self.layout(writable, -(-parameter_layout(shader)[1] // 16) * 16)
        if isinstance(shader, Printed):
            module = self._module(shader.code, is_proved=False)
        else:
            module = self._module(print_wgsl(shader, "naga").encode(), is_proved=True)
        handle = NULL
        try:
            device.check(f"compile the shader {shader.name}")
            stage = {"module": module, "entryPoint": {"data": _ENTRY_POINT, "length": len(_ENTRY_POINT) - 1}}
            fields = {"layout": layout.pipeline, "compute": stage}
            handle = lib.wgpuDeviceCreateComputePipeline(
                device.handle, ffi.new("WGPUComputePipelineDescriptor *", fields)
            )
            device.check(f"build the shader {shader.name}")
        except DeviceError:
            if handle:
                lib.wgpuComputePipelineRelease(handle)
            raise
        finally:
            lib.wgpuShaderModuleRelease(module)
        pipeline = Pipeline(handle, layout)
        self._built[weakref.ref(pipeline, self._unreferenced.append)] = handle
        return pipeline

    def layout(self, writable: tuple[bool, ...], uniform_bytes: int) -> Layout:
        key = writable, uniform_bytes
        if key not in self._layouts:
            self._layouts[key] = Layout(self._device, *key)
        return self._layouts[key]

    def _module(self, text: bytes, is_proved: bool) -> Any:
        code = ffi.new("char[]", text)
        fields = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": {"data": code, "length": len(text)}}
        source = ffi.new("WGPUShaderSourceWGSL *", fields)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source, "chain")})
        # The compiler has proved or guarded every access, and wgpu's own checks cost up to two thirds of the speed.
        if is_proved and (trusted := getattr(lib, "wgpuDeviceCreateShaderModuleTrusted", None)):
            return trusted(self._device.handle, descriptor, 0)
        return lib.wgpuDeviceCreateShaderModule(self._device.handle, descriptor)
