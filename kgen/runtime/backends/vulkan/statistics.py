"""What a driver's compiler says of a pipeline, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping
from typing import Any

from kgen.runtime.backends.vulkan.api import Structs, listed, text
from kgen.runtime.backends.vulkan.device import VulkanDevice

Statistics = Mapping[str, float]
"""Figures by the driver's own names for them."""

_VALUE_FIELDS = ("b32", "i64", "u64", "f64")
"""The member of a statistic's union, for each VkPipelineExecutableStatisticFormatKHR."""

_REGISTERS = ("Register Count", "VGPRs", "numUsedVgprs", "Max live registers")
"""As NVIDIA's driver names them, then Mesa's and AMD's own for Radeons, then Mesa's for Intel."""
_SPILLS = ("Spilled VGPRs", "Spills", "Spill Count", "STP Count")
"""As Mesa names them for Radeons, then for Intel and Apple, for Intel before Mesa 25, and for Adreno."""


def statistics_of(device: VulkanDevice, pipeline: Any) -> Statistics:
    """Gives the statistics of a pipeline that was built to capture them.

    Where the driver compiled it for several subgroup widths, they are those of the last, which is the one that runs.
    """
    structs, function = Structs(), device.physical.instance.function
    whole = structs.new("VkPipelineInfoKHR", pipeline=pipeline)
    parts = listed(
        "VkPipelineExecutablePropertiesKHR", function("vkGetPipelineExecutablePropertiesKHR"), device.handle, whole
    )
    if not parts:
        return {}
    last = structs.new("VkPipelineExecutableInfoKHR", pipeline=pipeline, executableIndex=len(parts) - 1)
    found = listed(
        "VkPipelineExecutableStatisticKHR", function("vkGetPipelineExecutableStatisticsKHR"), device.handle, last
    )
    figures = {text(each.name): getattr(each.value, _VALUE_FIELDS[each.format]) for each in found}
    return figures | {"Subgroup width": parts[-1].subgroupSize}


def registers_in(statistics: Statistics) -> int | None:
    """Gives the registers that a thread takes, if the driver tells."""
    return _first(statistics, _REGISTERS) or None


def spills_in(statistics: Statistics) -> int:
    """Gives how often the compiler moved a register to memory, or 0 if the driver does not tell."""
    return _first(statistics, _SPILLS)


def _first(statistics: Statistics, names: tuple[str, ...]) -> int:
    # A driver may fill only the low half of the union.
    return next((int(statistics[name]) & 0xFFFF_FFFF for name in names if name in statistics), 0)
