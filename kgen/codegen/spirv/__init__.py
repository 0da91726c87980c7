"""Writes the thread IR as SPIR-V for Vulkan. The entry point is `main`.

A shader needs of the device only what it uses:

shuffle, lane, subgroup_width   basic and shuffle subgroup operations
i64                             shaderInt64
addressed                       bufferDeviceAddress, shaderInt64
store_part, loads of parts      storageBuffer16BitAccess and shaderInt16, or storageBuffer8BitAccess and shaderInt8
atomic, on f32                  shaderBufferFloat32Atomics, shaderBufferFloat32AtomicAdd
pack_half                       shaderFloat16, shaderRoundingModeRTEFloat16
fragments                       cooperativeMatrix, vulkanMemoryModel, and by element: what pack_half needs (f16),
                                shaderBFloat16Type and shaderBFloat16CooperativeMatrix (bf16), or shaderInt8

One that needs none of these loads in wgpu too, unless it has an `exchange`: naga before version 30 crashes on that.
"""

from kgen.codegen.spirv.function import FunctionWriter
from kgen.compiler.faults import reporting_faults
from kgen.ir.thread import Shader


@reporting_faults
def write_spirv(shader: Shader, *, preserve_specials: bool = False) -> bytes:
    """The SPIR-V module of a shader: of version 1.3, or 1.6 if it has cooperative matrices.

    `preserve_specials` asks the driver to keep NaN, infinity and the sign of zero through f32 arithmetic, which needs
    shaderSignedZeroInfNanPreserveFloat32.
    """
    return FunctionWriter(shader).write(preserve_specials)
