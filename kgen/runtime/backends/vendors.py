"""What kgen knows of vendors and platforms that their drivers do not report."""

import dataclasses

from kgen.ir import machines
from kgen.ir.machine import NVIDIA, Machine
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

_FAMILIES: dict[str, list[tuple[int, int, Machine]]] = {
    "amd": [
        (0x7500, 0x75FF, machines.AMD_RDNA4),
        (0x7440, 0x74FF, machines.AMD_RDNA3),
        (0x15B0, 0x15CF, machines.AMD_RDNA3),
        (0x150E, 0x150E, machines.AMD_RDNA3),
        (0x1586, 0x1586, machines.AMD_RDNA3),
        (0x7310, 0x743F, machines.AMD_RDNA2),
        (0x1430, 0x1509, machines.AMD_RDNA2),
        (0x163F, 0x164B, machines.AMD_RDNA2),
        (0x164D, 0x168F, machines.AMD_RDNA2),
        (0x6600, 0x6FFF, machines.AMD_VEGA),
        (0x15D0, 0x164C, machines.AMD_VEGA),
    ],
    "intel": [
        (0x4F00, 0x4FFF, machines.INTEL_ARC),
        (0x5600, 0x56FF, machines.INTEL_ARC),
        (0x6400, 0x64FF, machines.INTEL_XE2),
        (0xB000, 0xB0FF, machines.INTEL_XE2),
        (0xE200, 0xE2FF, machines.INTEL_XE2),
    ],
}
"""The first and last PCI numbers of each family's models, after Dawn's `gpu_info.json`. The first match counts."""
_DEFAULTS = {"nvidia": NVIDIA, "intel": machines.INTEL_XE, "qualcomm": machines.ADRENO, "apple": machines.APPLE}
"""The machine for a vendor's other models. Intel's is its smallest, and AMD's differ too much to guess."""
_INTEGRATED_UNITS = 12
"""The most compute units to assume of an integrated GPU that does not report them, but for Apple's."""

_METAL_THREADS = 256
"""Metal lowers a pipeline's limit on threads as its registers grow, and silently skips a dispatch that is over it.

WebGPU promises this many for any shader, on Metal too. See gfx-rs/wgpu#9176 and gpuweb/gpuweb#5315.
"""
_METAL_BINDINGS = 29
"""Metal has 31 slots for buffers. The uniforms take one, and wgpu's table of buffer sizes another."""


def vendor_of(vendor_id: int, device_name: str) -> str:
    """Names a device's maker from its PCI number, or gives "". Metal has no numbers, and goes by the name."""
    named = device_name.partition(" ")[0].lower()
    return _VENDORS.get(vendor_id) or (named if named in _VENDORS.values() else "")


def machine_of(adapter: Adapter) -> Machine:
    """Chooses the machine to schedule for. A device that kgen does not know gets the generic one."""
    families = _FAMILIES.get(adapter.vendor, [])
    found = (machine for first, last, machine in families if first <= adapter.device_id <= last)
    machine = next(found, _DEFAULTS.get(adapter.vendor, machines.GENERIC))
    if adapter.kind == "integrated" and adapter.vendor != "apple":
        return dataclasses.replace(machine, compute_units=min(machine.compute_units, _INTEGRATED_UNITS))
    return machine


def adjusted(target: Target, adapter: Adapter) -> Target:
    """Adds the adapter's machine to what its driver reported, and corrects that where the platform delivers less."""
    target = dataclasses.replace(target, machine=machine_of(adapter))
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
