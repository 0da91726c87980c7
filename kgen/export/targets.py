"""The targets that a bundle's plans are compiled for: its baseline, and one for each variant."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from kgen.errors import CompileArgumentError, CompileError
from kgen.ir.machine import NVIDIA
from kgen.ir.machines import GENERIC, MACHINES
from kgen.ir.target import PROFILES, FragmentMap, MatrixUnit, Target
from kgen.ir.types import Fragment, f16, f32
from kgen.runtime.discovery import current_device

FEATURES = ("f16", "subgroups", "i64")
_FAMILIES = [name for name in MACHINES if name != GENERIC.name]
VARIANTS = ("x16", "x4", "subgroups32", "subgroups", "f16", "matrices", "amd", "intel", *_FAMILIES)

_NARROWEST_SUBGROUP = 4
"""The fewest lanes that WebGPU allows a subgroup."""
_ROOMY_SHARED_BYTES = 48 << 10
"""What NVIDIA's GPUs give a page that asks for their limit."""
_MULTIPLES = {"x16": 16, "x4": 4}
_SUBGROUP_WIDTHS = {"subgroups32": 32, "subgroups": _NARROWEST_SUBGROUP}


def target_of_profile(profile: str, language: str, features: Sequence[str]) -> Target:
    """Gives the target that a profile promises in a shader language, with these further features."""
    if unknown := [feature for feature in features if feature not in FEATURES]:
        raise CompileArgumentError(
            f"there is no feature {unknown[0]!r}", remedy=f"The features are {', '.join(FEATURES)}."
        )
    if profile == "device":
        target = current_device()._target
        if target is None:
            raise CompileError("the default device is the CPU, which runs no shaders", remedy="Name another profile.")
        # A manifest describes bindings, and only Vulkan's languages have matrices or a rounding mode.
        kept = target.features - {"addresses", "narrow_stores", "float_atomics"}
        if language in ("spirv", "glsl"):
            target = dataclasses.replace(target, features=kept)
        else:
            target = dataclasses.replace(target, features=kept & set(FEATURES), matrix_units=())
    elif isinstance(profile, str) and profile in PROFILES:
        target = dataclasses.replace(PROFILES[profile], machine=GENERIC)
    else:
        raise CompileArgumentError(
            f"there is no profile {profile!r}", remedy=f"They are {', '.join(PROFILES)} and device."
        )
    width = target.limits.subgroup_width or (_NARROWEST_SUBGROUP if "subgroups" in features else None)
    limits = dataclasses.replace(target.limits, subgroup_width=width)
    return dataclasses.replace(target, limits=limits, features=target.features | set(features))


def scheduled_for(target: Target, language: str, name: str | None) -> Target:
    """Gives `target` the named machine, if any, and the workarounds that its GPUs or `language` need."""
    if name is not None:
        if not isinstance(name, str) or name not in MACHINES:
            raise CompileArgumentError(f"there is no machine {name!r}", remedy=f"They are {', '.join(MACHINES)}.")
        target = _for_family(target, name)
    return dataclasses.replace(target, reassociates=True) if language == "msl" else target


def _for_family(target: Target, name: str) -> Target:
    """Gives the target for a family of GPUs.

    A bundle's host runs no probe, so it gets the family's known workarounds.
    """
    return dataclasses.replace(
        target,
        machine=MACHINES[name],
        reassociates=target.reassociates or name == "apple",
        flushes_halves=target.flushes_halves or name == "adreno",
    )


def variants_of(baseline: Target, language: str, wanted: Sequence[str]) -> Iterator[tuple[Target, int]]:
    """Yields each combination of the wanted variants, as a target and a multiple.

    The baseline is first, the best last.
    """
    if unknown := [variant for variant in wanted if variant not in VARIANTS]:
        raise CompileArgumentError(
            f"there is no variant {unknown[0]!r}", remedy=f"The variants are {', '.join(VARIANTS)}."
        )
    if "matrices" in wanted and language != "wgsl":
        remedy = "For Vulkan's own matrices, use the profile device."
        raise CompileArgumentError(f"the variant matrices is for the wgsl target, not {language}", remedy=remedy)
    multiples = sorted({1, *(_MULTIPLES.get(variant, 1) for variant in wanted)})
    widths = sorted({0, *(_SUBGROUP_WIDTHS.get(variant, 0) for variant in wanted)})
    families = [name for name in _FAMILIES if name in wanted or name.partition("-")[0] in wanted]
    for multiple in multiples:
        for width, has_f16 in itertools.product(widths, sorted({False, "f16" in wanted})):
            target = _with_subgroups(baseline, width) if width else baseline
            if has_f16:
                target = dataclasses.replace(target, features=target.features | {"f16"})
            yield target, multiple
            yield from ((_for_family(target, name), multiple) for name in families)
        if "matrices" in wanted:
            yield from ((target, multiple) for target in _with_matrices(baseline))


def _with_subgroups(target: Target, width: int) -> Target:
    limits = dataclasses.replace(target.limits, subgroup_width=max(width, target.limits.subgroup_width or 0))
    return dataclasses.replace(target, limits=limits, features=target.features | {"subgroups"})


def _with_matrices(baseline: Target) -> Iterator[Target]:
    """Yields a target for each kind of matrix unit that Dawn is known to offer with f32 totals, the best last."""
    # Mesa's software driver gains nothing if a shader gives up its matrices to save registers.
    software = dataclasses.replace(baseline.machine, most_pressure=NVIDIA.most_pressure)
    for side, width, machine, shared_bytes in (
        (8, 8, software, 0),
        (16, 32, NVIDIA, 0),
        (16, 32, NVIDIA, _ROOMY_SHARED_BYTES),
    ):
        shared_bytes = max(shared_bytes, baseline.limits.shared_bytes)
        limits = dataclasses.replace(baseline.limits, subgroup_width=width, shared_bytes=shared_bytes)
        units = (opaque_unit(side, width),)
        yield dataclasses.replace(_with_subgroups(baseline, width), limits=limits, matrix_units=units, machine=machine)


def opaque_unit(side: int, width: int) -> MatrixUnit:
    """Describes a square unit for f16 whose elements are opaque. Each lane will read a run of a row of totals."""
    length, side_bits = side * side // width, side.bit_length() - 1
    bits = (*(("column", n) for n in range(side_bits)), *(("row", n) for n in range(side_bits)))
    run_bits = length.bit_length() - 1
    a, b = Fragment(f16, side, side, "a", length), Fragment(f16, side, side, "b", length)
    c = Fragment(f32, side, side, "c", length)
    return MatrixUnit(a, b, c, FragmentMap(bits[run_bits:], bits[:run_bits]), None, None, is_opaque=True)
