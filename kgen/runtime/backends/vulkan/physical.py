"""What a driver says of a device, before it is opened."""

from collections.abc import Collection
from typing import Any, NamedTuple

from kgen.ir.index import INT_MAX
from kgen.ir.target import BINDING_ALIGNMENT, Limits, Target
from kgen.ir.types import DType, bf16, f16, f32, i8, i32
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.vendors import vendor_of
from kgen.runtime.backends.vulkan.api import Structs, chain, ffi, listed, text, version, version_text, vk
from kgen.runtime.backends.vulkan.instance import Instance

MAX_BINDINGS = 1024
"""Drivers report up to billions, and a descriptor pool has to have some size."""

_KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "cpu",
}
_REQUIRED = ("timelineSemaphore", "bufferDeviceAddress")
_MATRICES, _BFLOAT16 = "VK_KHR_cooperative_matrix", "VK_KHR_shader_bfloat16"
_STATISTICS = "VK_KHR_pipeline_executable_properties"
_FLOAT_ATOMICS = "VK_EXT_shader_atomic_float"
_FLOAT_ATOMIC_FEATURES = ("shaderBufferFloat32Atomics", "shaderBufferFloat32AtomicAdd")
_CORE_FEATURES = {
    "VkPhysicalDeviceVulkan11Features": ("storageBuffer16BitAccess",),
    "VkPhysicalDeviceVulkan12Features": (
        *_REQUIRED,
        *("shaderFloat16", "shaderInt8", "storageBuffer8BitAccess"),
        *("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    ),
    "VkPhysicalDeviceVulkan13Features": ("subgroupSizeControl", "computeFullSubgroups", "maintenance4"),
}
_TARGET_FEATURES = {
    "i64": {"shaderInt64"},
    "addresses": {"shaderInt64"},
    "narrow_stores": {
        "shaderInt64",
        "shaderInt8",
        "shaderInt16",
        "storageBuffer8BitAccess",
        "storageBuffer16BitAccess",
    },
    "f16": {"shaderFloat16"},
    "float_atomics": set(_FLOAT_ATOMIC_FEATURES),
}
"""The features of a Target that need no probe, each with the features of Vulkan that it takes."""
_NATIVE_APIS = {vk.VK_DRIVER_ID_MOLTENVK: "Metal", vk.VK_DRIVER_ID_MESA_DOZEN: "Direct3D 12"}
"""The drivers that translate Vulkan into another API."""
_PREFERRED_WIDTH = 32
"""The subgroup width to ask for where there is a choice. It is native on AMD's RDNA."""
_UNIT_COUNTS = {
    "VK_NV_shader_sm_builtins": ("VkPhysicalDeviceShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
    "VK_AMD_shader_core_properties2": ("VkPhysicalDeviceShaderCoreProperties2AMD", "activeComputeUnitCount"),
    "VK_ARM_shader_core_builtins": ("VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM", "shaderCoreCount"),
}
"""The extensions that tell how many compute units a device has, each with its struct and its field."""

# VK_KHR_shader_bfloat16 is newer than the package's headers.
_BFLOAT16_FEATURES_TYPE = _BFLOAT16_COMPONENT = 1000141000
_OPERANDS = {
    vk.VK_COMPONENT_TYPE_FLOAT16_KHR: (f16, vk.VK_COMPONENT_TYPE_FLOAT32_KHR, "shaderFloat16"),
    _BFLOAT16_COMPONENT: (bf16, vk.VK_COMPONENT_TYPE_FLOAT32_KHR, "shaderBFloat16CooperativeMatrix"),
    vk.VK_COMPONENT_TYPE_SINT8_KHR: (i8, vk.VK_COMPONENT_TYPE_SINT32_KHR, "shaderInt8"),
}
"""For each type of a matrix's operands: kgen's type, the type of the totals, and the feature that it needs."""


class MemoryType(NamedTuple):
    """One of a device's types of memory. Types of one heap share its bytes."""

    number: int
    flags: int
    heap: int
    heap_bytes: int


class MatrixShape(NamedTuple):
    """A cooperative product of an m x k and a k x n matrix."""

    operand: DType
    m: int
    n: int
    k: int

    @property
    def result(self) -> DType:
        return f32 if self.operand.kind == "f" else i32

    def __str__(self) -> str:
        return f"{self.operand} {self.m}x{self.n}x{self.k}"


class FeatureChain:
    """The linked structs that hold the features that kgen can use, to query them or to enable them."""

    def __init__(self, extensions: Collection[str]) -> None:
        self._structs = structs = Structs()
        links = [structs.new("VkPhysicalDeviceFeatures2")]
        self._flags = {name: ffi.addressof(links[0].features, name) for name in ("shaderInt64", "shaderInt16")}
        groups = dict(_CORE_FEATURES)
        if _MATRICES in extensions:
            groups["VkPhysicalDeviceCooperativeMatrixFeaturesKHR"] = ("cooperativeMatrix",)
        if _STATISTICS in extensions:
            groups["VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR"] = ("pipelineExecutableInfo",)
        if _FLOAT_ATOMICS in extensions:
            groups["VkPhysicalDeviceShaderAtomicFloatFeaturesEXT"] = _FLOAT_ATOMIC_FEATURES
        for struct, names in groups.items():
            links.append(structs.new(struct))
            self._flags |= {name: ffi.addressof(links[-1], name) for name in names}
        if _BFLOAT16 in extensions:
            # The usual header, then three flags: Type, DotProduct and CooperativeMatrix.
            links.append(ffi.cast("VkBaseOutStructure *", structs.array("uint64_t", [0] * 4)))
            links[-1].sType = _BFLOAT16_FEATURES_TYPE
            flags = ffi.cast("VkBool32 *", links[-1] + 1)
            self._flags |= {"shaderBFloat16Type": flags, "shaderBFloat16CooperativeMatrix": flags + 2}
        self.head = chain(*links)

    def names(self) -> frozenset[str]:
        """Gives the features that are set."""
        return frozenset(name for name, flag in self._flags.items() if flag[0])

    def enable(self, names: Collection[str]) -> None:
        for name in names:
            self._flags[name][0] = 1


class PhysicalDevice:
    """A device as its driver describes it. If `adapter.problem` is set, the other attributes may be missing."""

    def __init__(self, instance: Instance, handle: Any, number: int) -> None:
        self.instance, self.handle = instance, handle
        self.properties = basic = ffi.new("VkPhysicalDeviceProperties *")
        vk.vkGetPhysicalDeviceProperties(handle, basic)
        name = text(basic.deviceName)
        self._vendor = vendor_of(basic.vendorID, name)
        self._driver, self._native_api = f"version {basic.driverVersion:#x}", "Vulkan"
        problem: str | None
        if basic.apiVersion < version(1, 3):
            problem = f"it has Vulkan {version_text(basic.apiVersion)}, and kgen needs 1.3"
        else:
            problem = self._query()
        kind = _KINDS.get(basic.deviceType, "unknown")
        self.adapter = Adapter(
            "vulkan", number, name, kind, self._driver, problem, self._vendor, basic.deviceID, self._native_api
        )

    def _query(self) -> str | None:
        """Asks for the device's features, queues and memory, and gives the reason if kgen cannot use it."""
        found = listed("VkExtensionProperties", vk.vkEnumerateDeviceExtensionProperties, self.handle, ffi.NULL)
        offered = {text(extension.extensionName) for extension in found}
        wanted = _MATRICES, _BFLOAT16, _STATISTICS, _FLOAT_ATOMICS, "VK_KHR_portability_subset"
        self.extensions = [name for name in wanted if name in offered]
        features = FeatureChain(self.extensions)
        vk.vkGetPhysicalDeviceFeatures2(self.handle, features.head)
        self.features = features.names()
        self._query_properties(offered)
        families = listed("VkQueueFamilyProperties", vk.vkGetPhysicalDeviceQueueFamilyProperties, self.handle)
        computing = [n for n, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if not computing:
            return "it has no compute queue"
        self.queue_family = computing[0]
        self.timestamp_bits: int = families[self.queue_family].timestampValidBits
        memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        vk.vkGetPhysicalDeviceMemoryProperties(self.handle, memory)
        self.memory_types = [
            MemoryType(number, kind.propertyFlags, kind.heapIndex, memory.memoryHeaps[kind.heapIndex].size)
            for number, kind in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        ]
        missing = [name for name in _REQUIRED if name not in self.features]
        return f"it lacks the feature {' and '.join(missing)}" if missing else None

    def _query_properties(self, offered: set[str]) -> None:
        """Asks for the driver's identity, the subgroup widths and the limits. `offered` names the extensions."""
        structs = Structs()
        v11, v12, v13 = (structs.new(f"VkPhysicalDeviceVulkan1{minor}Properties") for minor in (1, 2, 3))
        counts = [(structs.new(struct), field) for name, (struct, field) in _UNIT_COUNTS.items() if name in offered]
        head = chain(structs.new("VkPhysicalDeviceProperties2"), v11, v12, v13, *(struct for struct, _ in counts))
        vk.vkGetPhysicalDeviceProperties2(self.handle, head)
        basic, limits = self.properties, self.properties.limits
        self._driver = f"{text(v12.driverName)} {text(v12.driverInfo)}".strip()
        self._native_api = _NATIVE_APIS.get(v12.driverID, "Vulkan")
        self._is_lavapipe: bool = v12.driverID == vk.VK_DRIVER_ID_MESA_LLVMPIPE
        numbers = (basic.vendorID, basic.deviceID, basic.driverVersion)
        self.identity = f"{text(basic.deviceName)} {self._driver} {numbers} {bytes(basic.pipelineCacheUUID).hex()}"
        """Text that differs between any two devices whose compiled code or probes may differ."""

        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        operations = v11.subgroupSupportedOperations if v11.subgroupSupportedStages & compute else 0
        properties = {
            "subgroupShuffle": operations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
            "shaderRoundingModeRTEFloat16": v12.shaderRoundingModeRTEFloat16,
            "shaderSignedZeroInfNanPreserveFloat32": v12.shaderSignedZeroInfNanPreserveFloat32,
        }
        self.abilities = self.features | {name for name, present in properties.items() if present}
        """The features, and what shaders can use without its being enabled."""
        self.narrowest: int = v13.minSubgroupSize or v11.subgroupSize
        self.widest: int = v13.maxSubgroupSize or v11.subgroupSize
        controllable = "subgroupSizeControl" in self.features and bool(v13.requiredSubgroupSizeStages & compute)
        self.pins_width = controllable and self.narrowest < self.widest
        """Whether shaders that use subgroups ask for `limits.subgroup_width`, among several."""
        width = self._choose_width()
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        self.limits = Limits(
            max_threads=min(threads, width * v13.maxComputeWorkgroupSubgroups) if self.pins_width else threads,
            max_groups=min(*limits.maxComputeWorkGroupCount[0:2], INT_MAX),
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_bindings=min(limits.maxPerStageDescriptorStorageBuffers, MAX_BINDINGS),
            max_binding_bytes=_aligned_down(limits.maxStorageBufferRange),
            max_buffer_bytes=_aligned_down(min(v11.maxMemoryAllocationSize, v13.maxBufferSize)),
            subgroup_width=width,
            compute_units=next((getattr(struct, field) or None for struct, field in counts), None),
        )

    def _choose_width(self) -> int:
        # Intel's lanes share one thread's registers, so each lane has the most when subgroups are narrowest.
        if not self.pins_width or self._vendor == "intel":
            return self.narrowest
        return min(max(_PREFERRED_WIDTH, self.narrowest), self.widest)

    @property
    def target(self) -> Target:
        """What the device offers with no probe run."""
        features = frozenset(name for name, needed in _TARGET_FEATURES.items() if needed <= self.features)
        return Target(self.limits, features, cuts_loops=self._is_lavapipe)

    def matrix_shapes(self) -> list[MatrixShape]:
        """Lists the cooperative products that the driver offers and that kgen has a use for."""
        width_is_known = self.pins_width or self.narrowest == self.widest
        if not ({"cooperativeMatrix", "vulkanMemoryModel", "computeFullSubgroups"} <= self.features and width_is_known):
            return []
        query = self.instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        shapes = []
        for entry in listed("VkCooperativeMatrixPropertiesKHR", query, self.handle):
            if entry.scope == vk.VK_SCOPE_SUBGROUP_KHR and entry.AType == entry.BType and entry.AType in _OPERANDS:
                operand, result, feature = _OPERANDS[entry.AType]
                plain = entry.CType == entry.ResultType == result and not entry.saturatingAccumulation
                if plain and feature in self.features:
                    shapes.append(MatrixShape(operand, entry.MSize, entry.NSize, entry.KSize))
        return list(dict.fromkeys(shapes))


def physical_devices(instance: Instance) -> list[PhysicalDevice]:
    handles = listed("VkPhysicalDevice", vk.vkEnumeratePhysicalDevices, instance.handle)
    return [PhysicalDevice(instance, handle, number) for number, handle in enumerate(handles)]


def _aligned_down(size: int) -> int:
    return size // BINDING_ALIGNMENT * BINDING_ALIGNMENT
