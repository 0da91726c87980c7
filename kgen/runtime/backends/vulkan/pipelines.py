"""Builds pipelines, keeps the driver's cache of them on disk, and destroys them when nothing needs them."""

import struct
from collections import deque
from typing import Any

from kgen.codegen.spirv import write_spirv
from kgen.codegen.spirv.spec import Capability
from kgen.ir.thread import PUSH_CONSTANT_BYTES, Printed, Shader, parameter_layout
from kgen.runtime.backends.vulkan.api import NULL, Structs, ffi, listed, text, vk
from kgen.runtime.backends.vulkan.commands import Queue
from kgen.runtime.backends.vulkan.device import Device
from kgen.runtime.backends.vulkan.disk import CacheFile
from kgen.runtime.backends.vulkan.requirements import capabilities, check_shader

STAGE: int = vk.VK_SHADER_STAGE_COMPUTE_BIT
_MAX_CACHE_BYTES = 64 << 20
_REGISTER_STATISTICS = ("Register Count", "VGPRs", "numUsedVgprs")
"""As NVIDIA's driver names it, then Mesa's and AMD's own for Radeons."""


class Layout:
    """How shaders with so many storage bindings, and perhaps a uniform buffer, are bound."""

    def __init__(self, device: Device, bindings: int, has_uniforms: bool) -> None:
        kinds = [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * bindings
        kinds += [vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER] * has_uniforms
        slots = [{"descriptorType": kind, "descriptorCount": 1} for kind in kinds]
        self.set_layout = device.create_lasting(
            "DescriptorSetLayout",
            bindingCount=len(slots),
            pBindings=[{"binding": n, "stageFlags": STAGE, **slot} for n, slot in enumerate(slots)],
        )
        self.handle = device.create_lasting("PipelineLayout", setLayoutCount=1, pSetLayouts=[self.set_layout])
        self.ranges = struct.Struct(f"{3 * len(slots)}Q")
        """A VkDescriptorBufferInfo for each binding, which `template` writes to a set."""
        self.template = device.create_lasting(
            "DescriptorUpdateTemplate",
            descriptorUpdateEntryCount=len(slots),
            pDescriptorUpdateEntries=[{"dstBinding": n, "offset": 24 * n, **slot} for n, slot in enumerate(slots)],
            descriptorSetLayout=self.set_layout,
        )


class Pipeline:
    """A built shader, with all that a launch needs worked out. `layout` is None if it has no descriptors."""

    __slots__ = ("_dropped", "handle", "layout", "pack", "spills", "threads", "twin", "uniform_bytes", "writes")

    def __init__(self, shader: Shader, handle: Any, layout: Layout | None, dropped: list[Any]) -> None:
        self.handle, self._dropped, self.layout, self.threads = handle, dropped, layout, shader.threads
        self.writes = tuple(n for n, buffer in enumerate(shader.buffers) if buffer.access != "read")
        addresses, size = len(shader.buffers) * shader.addressed, parameter_layout(shader)[1]
        self.uniform_bytes = size - 8 * addresses
        self.pack = struct.Struct(f"{addresses}Q{self.uniform_bytes}s").pack
        self.spills = size > PUSH_CONSTANT_BYTES
        self.twin: Pipeline | None = None
        """The same shader with a block that spills, once a replay has needed it."""

    def __del__(self) -> None:
        # This may run on any thread, with no lock held.
        self._dropped.append(self.handle)


class Pipelines:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self.matrix_shapes = device.physical.matrix_shapes()
        self.push_layout = device.create_lasting(
            "PipelineLayout", pushConstantRangeCount=1, pPushConstantRanges=[(STAGE, 0, PUSH_CONSTANT_BYTES)]
        )
        self._layouts: dict[tuple[int, bool], Layout] = {}
        self.live: set[Any] = set()
        self._dropped: list[Any] = []
        self._retired: deque[tuple[int, Any]] = deque()
        self._file = CacheFile("pipelines", device.physical.identity)
        saved = self._file.load() or b""
        self._saved_bytes = len(saved)
        self._cache = device.create_lasting(
            "PipelineCache", initialDataSize=len(saved), pInitialData=ffi.from_buffer(saved)
        )

    def build(self, shader: Shader, flags: int = 0) -> Pipeline:
        device, structs = self._device, Structs()
        code = shader.code if isinstance(shader, Printed) else write_spirv(shader)
        needed = capabilities(code)
        check_shader(device.physical, self.matrix_shapes, shader, needed)
        self.collect()
        layout = self._layout(shader)
        module = device.create("ShaderModule", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code))
        try:
            stage = structs.new("VkPipelineShaderStageCreateInfo", stage=STAGE, module=module, pName="main")
            if needed & {Capability.GroupNonUniform, Capability.CooperativeMatrixKHR}:
                self._fix_subgroups(stage, shader.threads, structs)
            info = structs.new(
                "VkComputePipelineCreateInfo",
                flags=flags,
                stage=stage[0],
                layout=layout.handle if layout else self.push_layout,
            )
            made = ffi.new("VkPipeline *")
            result = vk.vkCreateComputePipelines(device.handle, NULL if flags else self._cache, 1, info, NULL, made)
            device.check(result, f"building {shader.name} on {device.name}")
            handle = made[0]
            self.live.add(handle)
        finally:
            device.destroy("ShaderModule", module)
        return Pipeline(shader, handle, layout, self._dropped)

    def registers(self, shader: Shader) -> int | None:
        device, structs = self._device, Structs()
        if "pipelineExecutableInfo" not in device.physical.features:
            return None
        pipeline = self.build(shader, vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)
        function = device.physical.instance.function
        whole = structs.new("VkPipelineInfoKHR", pipeline=pipeline.handle)
        parts = listed(
            "VkPipelineExecutablePropertiesKHR", function("vkGetPipelineExecutablePropertiesKHR"), device.handle, whole
        )
        counts = []
        for number in range(len(parts)):
            part = structs.new("VkPipelineExecutableInfoKHR", pipeline=pipeline.handle, executableIndex=number)
            query = function("vkGetPipelineExecutableStatisticsKHR")
            found = listed("VkPipelineExecutableStatisticKHR", query, device.handle, part)
            counts += [each.value.u64 & 0xFFFF_FFFF for each in found if text(each.name) in _REGISTER_STATISTICS]
        return max(counts, default=0) or None

    def _layout(self, shader: Shader) -> Layout | None:
        key = (len(shader.buffers), bool(shader.uniforms))
        if shader.addressed or not any(key):
            return None
        if key not in self._layouts:
            self._layouts[key] = Layout(self._device, *key)
        return self._layouts[key]

    def _fix_subgroups(self, stage: Any, threads: int, structs: Structs) -> None:
        physical, width = self._device.physical, self._device.physical.widest
        if physical.pins_width and physical.limits.subgroup_width:
            width = physical.limits.subgroup_width
            stage.pNext = structs.new("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=width)
        if "computeFullSubgroups" in physical.features and threads % width == 0:
            stage.flags = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT

    def collect(self) -> None:
        while self._dropped:
            self._retired.append((self._queue.latest, self._dropped.pop()))
        while self._retired and self._queue.is_done(self._retired[0][0]):
            handle = self._retired.popleft()[1]
            self.live.remove(handle)
            self._device.destroy("Pipeline", handle)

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
        while self.live:
            self._device.destroy("Pipeline", self.live.pop())
