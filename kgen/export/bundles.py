"""Compiles a subject once for each variant, and names the files."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kgen.arrays.array import Array
from kgen.codegen import glsl, naga, spirv, wgsl
from kgen.codegen.manifest import FORMAT, VERSION, Json
from kgen.errors import CompileArgumentError
from kgen.export import EXTENSIONS
from kgen.export.machines import variants_of
from kgen.export.saving import digest_of
from kgen.export.subjects import Subject
from kgen.ir.plan import Plan
from kgen.ir.target import Target
from kgen.ir.thread import Shader
from kgen.ir.types import DType

FILE_NAME = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*')
"""What every system accepts, and what stays in its folder."""

_LONGEST_NAME_BYTES = 200
_log = logging.getLogger("kgen.export")


@dataclass(frozen=True, slots=True)
class Bundle:
    manifest: dict[str, Json]
    shaders: dict[str, str | bytes]
    """By file, for all variants."""
    plans: list[Plan]
    """Those of the baseline."""
    weights: dict[str, Array] = field(default_factory=dict)
    """The arrays of the manifest's `weights`, by name."""


def build(
    subject: Subject,
    name: str,
    target: str,
    profile: str,
    constants: Mapping[str, Any],
    baseline: Target,
    variants: Sequence[str],
) -> Bundle:
    if not (isinstance(name, str) and name.isprintable() and FILE_NAME.fullmatch(name)):
        raise CompileArgumentError(f"{name!r} cannot be the name of a file", remedy="Give kg.compile a plain `name`.")
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise CompileArgumentError(f"the name {name[:20]}... is too long for a file", remedy="Give it a shorter one.")
    files: dict[str | bytes, str] = {}
    kept: list[tuple[dict[str, int], dict[str, Json]]] = []
    baseline_plans: list[Plan] = []
    choices = list(variants_of(baseline, variants))
    for number, (machine, multiple) in enumerate(choices, 1):
        _log.info("compiling %s%s", name, f", variant {number} of {len(choices)}" * (len(choices) > 1))
        start = time.perf_counter()
        plans, described = subject.compile(machine, multiple)
        baseline_plans = baseline_plans or plans
        codes = [_code(dispatch.shader, target) for plan in plans for dispatch in plan.dispatches()]
        # naga renames the entry point, since Metal reserves the name.
        entry_point = "main_" if target == "msl" else "main"
        for place, code in enumerate(codes):
            file = files.setdefault(code, f"{name}.{len(files)}.{EXTENSIONS[target]}")
            described["dispatches"][place] = {"file": file, "entry_point": entry_point} | described["dispatches"][place]
        # A variant that changes no shader would only demand more of the device.
        if all(_files(described) != _files(earlier) for _, earlier in kept):
            kept.append((subject.signature.multiples(multiple), described))
        _log.debug("%s: %d dispatches in %.2f s", name, len(codes), time.perf_counter() - start)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "target": target,
        "profile": profile,
        "constants": {key: _constant(constants[key]) for key in sorted(constants)},
        "doc": subject.doc,
        "signature": str(subject.signature),
        "arguments": subject.arguments(),
        "sha256": {file: digest_of(code) for code, file in files.items()},
        **kept[0][1],
        "variants": [{"multiples": multiples} | described for multiples, described in kept[:0:-1]],
    }
    return Bundle(manifest, {file: code for code, file in files.items()}, baseline_plans)


def _files(described: Mapping[str, Json]) -> list[str]:
    return [dispatch["file"] for dispatch in described["dispatches"]]


def _code(shader: Shader, target: str) -> str | bytes:
    match target:
        case "wgsl":
            return wgsl.print_wgsl(shader)
        case "glsl":
            return glsl.print_glsl(shader)
        case "spirv":
            return spirv.write_spirv(shader)
    return naga.translate(shader, "msl" if target == "msl" else "hlsl")


def _constant(value: object) -> str:
    """For readers. A function's repr would hold its address, and a set's its hashes, which differ from run to run."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_constant, value))}{',' * (len(value) == 1)})"
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(_constant, value)))}}}"
    if isinstance(value, DType) or not callable(value):
        return text if " at 0x" not in (text := repr(value)) else type(value).__name__
    return getattr(value, "__name__", type(value).__name__)
