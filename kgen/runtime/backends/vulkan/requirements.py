"""Refuses a shader that a device cannot run. Drivers do not check, and may crash or give wrong answers."""

import struct
from collections.abc import Iterator, Sequence

from kgen.codegen.spirv.spec import Capability, Op
from kgen.errors import ShaderRefused
from kgen.ir.nodes import walk
from kgen.ir.thread import Shader, parameter_layout
from kgen.ir.types import Fragment
from kgen.runtime.backends.vulkan.commands import PARAMETER_BYTES
from kgen.runtime.backends.vulkan.physical import MatrixShape, PhysicalDevice

_ABILITIES = {
    Capability.Float16: "shaderFloat16",
    Capability.Int64: "shaderInt64",
    Capability.Int8: "shaderInt8",
    Capability.Int16: "shaderInt16",
    Capability.StorageBuffer8BitAccess: "storageBuffer8BitAccess",
    Capability.StorageBuffer16BitAccess: "storageBuffer16BitAccess",
    Capability.GroupNonUniformShuffle: "subgroupShuffle",
    Capability.RoundingModeRTE: "shaderRoundingModeRTEFloat16",
    Capability.BFloat16TypeKHR: "shaderBFloat16Type",
    Capability.BFloat16CooperativeMatrixKHR: "shaderBFloat16CooperativeMatrix",
    Capability.VulkanMemoryModel: "vulkanMemoryModel",
    Capability.CooperativeMatrixKHR: "cooperativeMatrix",
    Capability.AtomicFloat32AddEXT: "shaderBufferFloat32AtomicAdd",
}
_HEADER_BYTES = 20
_CAPABILITY = struct.Struct("<HHI")
"""An OpCapability instruction: its opcode, its length in words, and the capability."""


def capabilities(code: bytes) -> set[int]:
    """Gives the capabilities that a SPIR-V module declares, which are its first instructions."""
    found: set[int] = set()
    at = _HEADER_BYTES
    while True:
        opcode, _, capability = _CAPABILITY.unpack_from(code, at)
        if opcode != Op.Capability:
            return found
        found.add(capability)
        at += _CAPABILITY.size


def missing_abilities(physical: PhysicalDevice, needed: set[int]) -> list[str]:
    """Names the features of Vulkan that these capabilities need and the device lacks."""
    return [name for number, name in _ABILITIES.items() if number in needed and name not in physical.abilities]


def check_shader(physical: PhysicalDevice, shapes: Sequence[MatrixShape], shader: Shader, needed: set[int]) -> None:
    """Raises ShaderRefused unless the device can run a shader that needs these capabilities."""
    if lack := next(_lacks(physical, shapes, shader, needed), None):
        raise ShaderRefused(
            f"{physical.adapter.name} cannot run {shader.name}: it {lack}",
            remedy="Compile the kernel for this device, with types that it has, or choose another device.",
        )


def _lacks(physical: PhysicalDevice, shapes: Sequence[MatrixShape], shader: Shader, needed: set[int]) -> Iterator[str]:
    """Yields each reason why the device cannot run the shader."""
    if missing := missing_abilities(physical, needed):
        yield f"lacks the feature {' and '.join(missing)}"
    limits, parameters = physical.limits, PARAMETER_BYTES
    if not shader.addressed:
        parameters = min(parameters, physical.properties.limits.maxUniformBufferRange)
    for what, used, most in (
        ("threads in a workgroup", shader.threads, limits.max_threads),
        ("bytes of shared memory", shader.shared_bytes, limits.shared_bytes),
        ("bindings", 0 if shader.addressed else len(shader.buffers), limits.max_bindings),
        ("bytes of parameters", parameter_layout(shader)[1], parameters),
    ):
        if used > most:
            yield f"allows {most:,} {what}, not {used:,}"
    if shader.subgroup_width not in (None, limits.subgroup_width):
        yield f"runs subgroups of {limits.subgroup_width}, not {shader.subgroup_width}"
    if Capability.CooperativeMatrixKHR in needed:
        if shader.threads % (limits.subgroup_width or 1):
            yield f"needs whole subgroups of {limits.subgroup_width} for matrices, not {shader.threads} threads"
        for node in walk(shader.body):
            if node.op == "matrix_multiply":
                a, b = node.args[0].type, node.args[1].type
                assert isinstance(a, Fragment) and isinstance(b, Fragment)
                if (shape := MatrixShape(a.element, a.rows, b.columns, a.columns)) not in shapes:
                    yield f"has no cooperative matrices of {shape}"
