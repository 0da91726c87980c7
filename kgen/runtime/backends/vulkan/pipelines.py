"""Builds pipelines, keeps the driver's cache of them on disk, and destroys them when nothing needs them."""

import struct
import threading
from collections import deque
from typing import Any

from kgen.codegen.spirv import write_spirv
from kgen.codegen.spirv.spec import Capability
from kgen.errors import ShaderRefused
from kgen.interrupts import uninterrupted
from kgen.ir.thread import PUSH_CONSTANT_BYTES, Printed, Shader, parameter_layout
from kgen.runtime.backends.backend import ADDRESS_BYTES, address_bytes
from kgen.runtime.backends.orphans import Orphans
from kgen.runtime.backends.vulkan.api import NULL, Structs, describe, ffi, vk
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import VulkanDevice
from kgen.runtime.backends.vulkan.disk import CacheFile
from kgen.runtime.backends.vulkan.requirements import capabilities, check_shader
from kgen.runtime.backends.vulkan.statistics import registers_in, spills_in, statistics_of

STAGE: int = vk.VK_SHADER_STAGE_COMPUTE_BIT
BIND_POINT: int = vk.VK_PIPELINE_BIND_POINT_COMPUTE
CAPTURE_STATISTICS: int = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
_MAX_CACHE_BYTES = 64 << 20
_RANGE_FIELDS = 3
"""A VkDescriptorBufferInfo is so many 64-bit numbers: a buffer, an offset and a size."""


class DescriptorLayout:
    """The descriptor layout of shaders with so many storage bindings, and perhaps a uniform buffer."""

    def __init__(self, device: VulkanDevice, bindings: int, has_uniforms: bool) -> None:
        kinds = [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * bindings
        if has_uniforms:
            kinds.append(vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER)
        slots = [{"descriptorType": kind, "descriptorCount": 1} for kind in kinds]
        self.set_layout = device.create_lasting(
            "DescriptorSetLayout",
            bindingCount=len(slots),
            pBindings=[{"binding": n, "stageFlags": STAGE, **slot} for n, slot in enumerate(slots)],
        )
        self.handle = device.create_lasting("PipelineLayout", setLayoutCount=1, pSetLayouts=[self.set_layout])
        self.ranges = struct.Struct(f"{_RANGE_FIELDS * len(slots)}Q")
        """A VkDescriptorBufferInfo for each binding, which `template` writes to a set."""
        stride = ffi.sizeof("VkDescriptorBufferInfo")
        self.template = device.create_lasting(
            "DescriptorUpdateTemplate",
            descriptorUpdateEntryCount=len(slots),
            pDescriptorUpdateEntries=[{"dstBinding": n, "offset": stride * n, **slot} for n, slot in enumerate(slots)],
            descriptorSetLayout=self.set_layout,
        )


class Pipeline:
    """A built shader, with all that a launch needs worked out. `layout` is None if it has no descriptors."""

    def __init__(self, shader: Shader, handle: Any, layout: DescriptorLayout | None) -> None:
        self.handle, self.layout, self.threads = handle, layout, shader.threads
        self.writes = tuple(n for n, buffer in enumerate(shader.buffers) if buffer.access != "read")
        """The positions of the buffers that it changes."""
        _, size = parameter_layout(shader)
        self.uniform_bytes = size - address_bytes(shader)
        self.pack = struct.Struct(f"{address_bytes(shader) // ADDRESS_BYTES}Q{self.uniform_bytes}s").pack
        """Makes the parameter block from the buffers' addresses, if it has any, and the uniforms."""
        self.is_indirect = size > PUSH_CONSTANT_BYTES
        """Whether the block lies in device memory, and only its address is pushed."""
        self.twin: Pipeline | None = None
        """The same shader with an indirect block, once a replay has needed it."""
        self.spills = 0


class Pipelines:
    """The pipelines of one device, with their layouts and the driver's cache. Several threads may build at once."""

    def __init__(self, device: VulkanDevice, queue: Queue) -> None:
        self._device, self._queue, physical = device, queue, device.physical
        self.matrix_shapes = physical.matrix_shapes()
        self.push_layout = device.create_lasting(
            "PipelineLayout", pushConstantRangeCount=1, pPushConstantRanges=[(STAGE, 0, PUSH_CONSTANT_BYTES)]
        )
        """The layout of every shader that takes addresses."""
        self._layouts: dict[tuple[int, bool], DescriptorLayout] = {}
        self._lock = threading.Lock()
        self._orphans: Orphans[Any] = Orphans()
        self._retired: deque[tuple[int, Any]] = deque()
        """Unreferenced pipelines, each with the last epoch that may use it."""
        # NVIDIA's driver does not report spills, so it is spared the work of capturing statistics.
        self._tells_spills = "pipelineExecutableInfo" in physical.features and physical.adapter.vendor != "nvidia"
        # MoltenVK compiles with fast math unless a shader asks it not to.
        self._preserves_specials = (
            physical.adapter.native_api == "Metal" and "shaderSignedZeroInfNanPreserveFloat32" in physical.abilities
        )
        self._file = CacheFile("pipelines", physical.identity)
        saved = self._file.load() or b""
        self._saved_bytes = len(saved)
        self._cache = device.create_lasting(
            "PipelineCache", initialDataSize=len(saved), pInitialData=ffi.from_buffer(saved)
        )

    def build(self, shader: Shader) -> Pipeline:
        if not self._tells_spills:
            return self.create(shader, self._code(shader), 0, self._cache)
        pipeline = self.create(shader, self._code(shader), CAPTURE_STATISTICS, self._cache)
        pipeline.spills = spills_in(statistics_of(self._device, pipeline.handle))
        return pipeline

    def registers(self, shader: Shader) -> int | None:
        if "pipelineExecutableInfo" not in self._device.physical.features:
            return None
        pipeline = self.create(shader, self._code(shader), CAPTURE_STATISTICS)
        return registers_in(statistics_of(self._device, pipeline.handle))

    def _code(self, shader: Shader) -> bytes:
        if isinstance(shader, Printed):
            return shader.code
        return write_spirv(shader, preserve_specials=self._preserves_specials)

    def create(self, shader: Shader, code: bytes, flags: int, cache: Any = NULL) -> Pipeline:
        """Has the driver compile `code`, which is the SPIR-V of `shader`."""
        device, structs, needed = self._device, Structs(), capabilities(code)
        check_shader(device.physical, self.matrix_shapes, shader, needed)
        with uninterrupted():
            with self._lock:
                self.collect()
                layout = self._layout(shader)
            module = device.create("ShaderModule", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code))
            try:
                stage = structs.new("VkPipelineShaderStageCreateInfo", stage=STAGE, module=module, pName="main")
                if needed & {Capability.GroupNonUniform, Capability.CooperativeMatrixKHR}:
                    self._fix_subgroups(stage, shader.threads, structs)
                fields = {"flags": flags, "stage": stage[0], "layout": layout.handle if layout else self.push_layout}
                info, made = structs.new("VkComputePipelineCreateInfo", **fields), ffi.new("VkPipeline *")
                result = vk.vkCreateComputePipelines(device.handle, cache, 1, info, NULL, made)
            finally:
                device.destroy("ShaderModule", module)
            doing = f"building {shader.name} on {device.name}"
            # Drivers report a compiler that gave up under many codes, even as a lack of memory.
            if result < 0 and result != vk.VK_ERROR_DEVICE_LOST:
                raise ShaderRefused(describe(result, doing))
            device.check(result, doing)
            pipeline = Pipeline(shader, made[0], layout)
            self._orphans.watch(pipeline, pipeline.handle)
            return pipeline

    def _layout(self, shader: Shader) -> DescriptorLayout | None:
        """Gives the shader's descriptor layout, or None if it has no descriptors."""
        key = (len(shader.buffers), bool(shader.uniforms))
        if shader.addressed or not any(key):
            return None
        if key not in self._layouts:
            self._layouts[key] = DescriptorLayout(self._device, *key)
        return self._layouts[key]

    def _fix_subgroups(self, stage: Any, threads: int, structs: Structs) -> None:
        """Asks for the subgroup width that the compiler assumed, and for full subgroups where the threads allow."""
        physical, width = self._device.physical, self._device.physical.widest
        if physical.pins_width and physical.limits.subgroup_width:
            width = physical.limits.subgroup_width
            stage.pNext = structs.new("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=width)
        if "computeFullSubgroups" in physical.features and threads % width == 0:
            stage.flags = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT

    def collect(self) -> None:
        """Destroys the unreferenced pipelines that the device is done with."""
        if not (self._orphans.has_any or self._retired):
            return
        with uninterrupted():
            self._retired += [(self._queue.latest, handle) for handle in self._orphans.take()]
            while self._retired and self._queue.is_done(self._retired[0][0]):
                self._device.destroy("Pipeline", self._retired.popleft()[1])

    def save(self) -> None:
        """Writes the driver's cache if it grew. One that has grown too large starts afresh."""
        device, size = self._device, ffi.new("size_t *")
        if vk.vkGetPipelineCacheData(device.handle, self._cache, size, NULL) or size[0] == self._saved_bytes:
            return
        if size[0] > _MAX_CACHE_BYTES:
            self._file.store(b"")
        else:
            data = ffi.new("char[]", size[0])
            if vk.vkGetPipelineCacheData(device.handle, self._cache, size, data) == vk.VK_SUCCESS:
                self._file.store(ffi.buffer(data, size[0])[:])
        self._saved_bytes = size[0]

    def close(self) -> None:
        for handle in [*self._orphans.take_all(), *(handle for _, handle in self._retired)]:
            self._device.destroy("Pipeline", handle)
