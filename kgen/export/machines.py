"""The machines that a bundle's plans are compiled for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from kgen.errors import CompileArgumentError, CompileError
from kgen.ir.machines import GENERIC, MACHINES
from kgen.ir.target import PROFILES, Target
from kgen.runtime.discovery import current_device

FEATURES = ("f16", "subgroups", "i64")
VARIANTS = ("x16", "x4", "subgroups32", "subgroups", "f16")

_NARROWEST_SUBGROUP = 4
_MULTIPLES = {"x16": 16, "x4": 4}
_SUBGROUP_WIDTHS = {"subgroups32": 32, "subgroups": _NARROWEST_SUBGROUP}


def machine_of(profile: str, target: str, features: Sequence[str]) -> Target:
    if unknown := [feature for feature in features if feature not in FEATURES]:
        raise CompileArgumentError(
            f"there is no feature {unknown[0]!r}", remedy=f"The features are {', '.join(FEATURES)}."
        )
    if profile == "device":
        machine = current_device()._target
        if machine is None:
            raise CompileError("the default device is the CPU, which runs no shaders", remedy="Name another profile.")
        # A manifest describes bindings, and only Vulkan's languages have matrices or a rounding mode.
        kept = machine.features - {"addresses", "narrow_stores", "float_atomics"}
        if target in ("spirv", "glsl"):
            machine = dataclasses.replace(machine, features=kept)
        else:
            machine = dataclasses.replace(machine, features=kept & set(FEATURES), matrix_units=())
    elif isinstance(profile, str) and profile in PROFILES:
        machine = dataclasses.replace(PROFILES[profile], machine=GENERIC)
    else:
        raise CompileArgumentError(
            f"there is no profile {profile!r}", remedy=f"They are {', '.join(PROFILES)} and device."
        )
    width = machine.limits.subgroup_width or (_NARROWEST_SUBGROUP if "subgroups" in features else None)
    limits = dataclasses.replace(machine.limits, subgroup_width=width)
    return dataclasses.replace(machine, limits=limits, features=machine.features | set(features))


def scheduled_for(target: Target, language: str, name: str | None) -> Target:
    """Gives `target` the named machine, if any, and the workarounds that its GPUs or `language` need."""
    if name is not None:
        if not isinstance(name, str) or name not in MACHINES:
            raise CompileArgumentError(f"there is no machine {name!r}", remedy=f"They are {', '.join(MACHINES)}.")
        target = dataclasses.replace(target, machine=MACHINES[name])
    # A bundle's host runs no probe, so these follow from what is known of the family.
    if name == "apple" or language == "msl":
        target = dataclasses.replace(target, reassociates=True)
    if name == "adreno":
        target = dataclasses.replace(target, flushes_halves=True)
    return target


def variants_of(baseline: Target, wanted: Sequence[str]) -> Iterator[tuple[Target, int]]:
    """Each combination of the wanted variants, as a machine and a multiple. First the baseline, last the best."""
    if unknown := [variant for variant in wanted if variant not in VARIANTS]:
        raise CompileArgumentError(
            f"there is no variant {unknown[0]!r}", remedy=f"The variants are {', '.join(VARIANTS)}."
        )
    multiples = sorted({1, *(_MULTIPLES.get(variant, 1) for variant in wanted)})
    widths = sorted({0, *(_SUBGROUP_WIDTHS.get(variant, 0) for variant in wanted)})
    for multiple, width, has_f16 in itertools.product(multiples, widths, sorted({False, "f16" in wanted})):
        features = baseline.features.union(["subgroups"] * bool(width), ["f16"] * has_f16)
        lanes = max(width, baseline.limits.subgroup_width or 0) or None
        limits = dataclasses.replace(baseline.limits, subgroup_width=lanes)
        yield dataclasses.replace(baseline, limits=limits, features=features), multiple
