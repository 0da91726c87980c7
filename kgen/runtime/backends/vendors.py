"""What kgen knows of vendors and platforms that their drivers do not report."""

import dataclasses

from kgen.ir.target import Target
from kgen.runtime.backends.backend import Adapter

_VENDORS = {
    0x10DE: "nvidia",
    0x1002: "amd",
    0x8086: "intel",
    0x106B: "apple",
    0x5143: "qualcomm",
    0x4D4F4351: "qualcomm",  # Windows on Arm gives the letters QCOM.
}

_METAL_THREADS = 256
"""Metal lowers a pipeline's limit on threads as its registers grow, and silently skips a dispatch that is over it.

WebGPU promises this many for any shader, on Metal too. See gfx-rs/wgpu#9176 and gpuweb/gpuweb#5315.
"""
_METAL_BINDINGS = 29
"""Metal has 31 slots for buffers. The uniforms take one, and wgpu's table of buffer sizes another."""


def vendor_of(vendor_id: int, device_name: str) -> str:
    """Names a device's maker from its PCI number, or gives "". Drivers for Macs give Apple no number."""
    return "apple" if device_name.startswith("Apple") else _VENDORS.get(vendor_id, "")


def adjusted(target: Target, adapter: Adapter) -> Target:
    """Corrects what a driver reported, where its platform is known to deliver less."""
    if adapter.native_api != "Metal":
        return target
    limits = dataclasses.replace(
        target.limits,
        max_threads=min(target.limits.max_threads, _METAL_THREADS),
        max_bindings=min(target.limits.max_bindings, _METAL_BINDINGS),
    )
    target = dataclasses.replace(target, limits=limits, reassociates=True)
    if adapter.vendor == "amd":  # Its shuffles go wrong in some shaders only, so no probe can be trusted.
        target = dataclasses.replace(target, features=target.features - {"subgroups"}, matrix_units=())
    return target
