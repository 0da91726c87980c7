"""Compute pipelines, and the bind group layouts that they share."""

import threading
from typing import Any

from kgen.codegen.wgsl import print_wgsl
from kgen.errors import DeviceError, ShaderRefused
from kgen.interrupts import uninterrupted
from kgen.ir.thread import Printed, Shader, parameter_layout
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import BUFFER_GRAIN
from kgen.runtime.backends.orphans import Orphans
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.native import COMPUTE_STAGE, NULL, ffi, lib

_ENTRY_POINT = ffi.new("char[]", b"main")


class BindingLayout:
    """A layout of bindings: storage buffers, then a uniform buffer with a dynamic offset if it has any bytes."""

    def __init__(self, device: WgpuDevice, writable: tuple[bool, ...], uniform_bytes: int, alignment: int) -> None:
        self.uniform_bytes = uniform_bytes
        self.uniform_stride = round_up(uniform_bytes, alignment)
        """The room that a launch's uniforms take, since each must start at a multiple of `alignment`."""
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
    """A built shader."""

    __slots__ = ("__weakref__", "handle", "layout")

    def __init__(self, handle: Any, layout: BindingLayout) -> None:
        self.handle, self.layout = handle, layout


class Pipelines:
    """The pipelines of one device, and their layouts. Several threads may build at once."""

    def __init__(self, device: WgpuDevice, uniform_alignment: int) -> None:
        self._device, self._alignment = device, max(uniform_alignment, BUFFER_GRAIN)
        self._layouts: dict[tuple[tuple[bool, ...], int], BindingLayout] = {}
        self._orphans: Orphans[Any] = Orphans()
        self._lock = threading.Lock()

    def build(self, shader: Shader) -> Pipeline:
        """Compiles a shader, after releasing the pipelines that are unreferenced."""
        code = shader.code if isinstance(shader, Printed) else print_wgsl(shader, "naga").encode()
        writable = tuple(buffer.access != "read" for buffer in shader.buffers)
        _, uniform_bytes = parameter_layout(shader)
        with uninterrupted():
            with self._lock:
                self._device.check("build a shader")
                for handle in self._orphans.take():
                    lib.wgpuComputePipelineRelease(handle)
                layout = self.layout(writable, round_up(uniform_bytes, BUFFER_GRAIN))
            pipeline = Pipeline(self._compile(shader, code, layout), layout)
            self._orphans.watch(pipeline, pipeline.handle)
            return pipeline

    def _compile(self, shader: Shader, code: bytes, layout: BindingLayout) -> Any:
        """Gives the handle of a new pipeline. wgpu-native never zeroes workgroup memory, so that costs nothing."""
        device, handle = self._device, NULL
        module = self._module(code, is_proved=not isinstance(shader, Printed))
        try:
            device.check(f"compile the shader {shader.name}")
            stage = {"module": module, "entryPoint": {"data": _ENTRY_POINT, "length": len(_ENTRY_POINT) - 1}}
            descriptor = ffi.new("WGPUComputePipelineDescriptor *", {"layout": layout.pipeline, "compute": stage})
            handle = lib.wgpuDeviceCreateComputePipeline(device.handle, descriptor)
            device.check(f"build the shader {shader.name}")
        except DeviceError as error:
            if handle:
                lib.wgpuComputePipelineRelease(handle)
            if device.lost:
                raise
            raise ShaderRefused(error.message, remedy=error.remedy) from None
        finally:
            lib.wgpuShaderModuleRelease(module)
        return handle

    def layout(self, writable: tuple[bool, ...], uniform_bytes: int) -> BindingLayout:
        key = writable, uniform_bytes
        if key not in self._layouts:
            self._layouts[key] = BindingLayout(self._device, *key, self._alignment)
        return self._layouts[key]

    def _module(self, text: bytes, is_proved: bool) -> Any:
        """Makes a shader module from WGSL. Text from a file is not `is_proved`, and keeps wgpu's own checks."""
        code = ffi.new("char[]", text)
        fields = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": {"data": code, "length": len(text)}}
        source = ffi.new("WGPUShaderSourceWGSL *", fields)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source, "chain")})
        # The compiler has proved or guarded every access, and wgpu's own checks cost up to two thirds of the speed.
        if is_proved and (trusted := getattr(lib, "wgpuDeviceCreateShaderModuleTrusted", None)):
            return trusted(self._device.handle, descriptor, 0)
        return lib.wgpuDeviceCreateShaderModule(self._device.handle, descriptor)
