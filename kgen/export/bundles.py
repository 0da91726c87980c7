"""Compiles an entry point once for each variant, and makes a bundle of the plans."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kgen.arrays.array import Array
from kgen.codegen import glsl, naga, spirv, wgsl
from kgen.codegen.manifest import FORMAT, OFFSETS_VERSION, VERSION, WEIGHTS_VERSION, Json, describe_argument
from kgen.errors import CompileArgumentError
from kgen.export import EXTENSIONS
from kgen.export.entry_points import EntryPoint
from kgen.export.saving import digest_of
from kgen.export.targets import variants_of
from kgen.ir.plan import Plan
from kgen.ir.target import Target
from kgen.ir.thread import Shader
from kgen.ir.types import DType

FILE_NAME = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*')
"""Matches a name that every system accepts for a file, and that cannot lead out of its folder."""

_LONGEST_NAME_BYTES = 200
"""File systems allow 255, and a file's name adds a number, a mark and an extension to the bundle's."""
_log = logging.getLogger("kgen.export")


@dataclass(frozen=True, slots=True)
class Bundle:
    """All that a compiled program saves: its manifest, its shaders and its weights."""

    manifest: dict[str, Json]
    shaders: dict[str, str | bytes]
    """The code of each file, for all variants."""
    plans: list[Plan]
    """The plans of the baseline's kernels."""
    weights: dict[str, Array] = field(default_factory=dict)
    """The arrays of the manifest's `weights`, by name."""


def build(
    entry_points: Sequence[EntryPoint],
    name: str,
    language: str,
    profile: str,
    constants: Mapping[str, Any],
    baseline: Target,
    variants: Sequence[str],
) -> Bundle:
    """Compiles a bundle in the shader `language`.

    There is an entry point for each set of typical extents. The first one's plan for the `baseline` target is the one
    that any host can fall back on.
    """
    if not (isinstance(name, str) and name.isprintable() and FILE_NAME.fullmatch(name)):
        raise CompileArgumentError(f"{name!r} cannot be the name of a file", remedy="Give kg.compile a plain `name`.")
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise CompileArgumentError(f"the name {name[:20]}... is too long for a file", remedy="Give it a shorter one.")
    files = _Files(name, language)
    kept: list[dict[str, Json]] = []  # The described plans, from the baseline to the best.
    baseline_plans: list[Plan] = []
    choices = [
        (entry_point, *choice) for entry_point in entry_points for choice in variants_of(baseline, language, variants)
    ]
    for number, (entry_point, target, multiple) in enumerate(choices, 1):
        _log.info("compiling %s%s", name, f", variant {number} of {len(choices)}" if len(choices) > 1 else "")
        start = time.perf_counter()
        plans, described = entry_point.compile(target, multiple)
        baseline_plans = baseline_plans or plans
        entries = _dispatches(described)
        for entry, dispatch in zip(entries, [each for plan in plans for each in plan.dispatches()], strict=True):
            # The file comes first in the entry, for those who read the manifest.
            fields = files.fields_of(dispatch.shader) | entry
            entry.clear()
            entry.update(fields)
        if len(entry_points) > 1:
            described["typical"] = entry_point.signature.typical_symbols()
        # A variant that changes no shader would only demand more of the device. Another family's is never picked there.
        rivals = (earlier for earlier in kept if earlier["machine"] in (described["machine"], kept[0]["machine"]))
        if all(_distinguishing_parts(described) != _distinguishing_parts(earlier) for earlier in rivals):
            if kept:
                described = {"multiples": entry_point.signature.multiples(multiple)} | described
            kept.append(described)
        _log.debug("%s: %d dispatches in %.2f s", name, len(entries), time.perf_counter() - start)
    entry_point, weights = entry_points[0], {w.name: w for each in entry_points for w in each.weights.values()}
    manifest = {
        "format": FORMAT,
        "version": _version(kept, bool(weights)),
        "name": name,
        "target": language,
        "profile": profile,
        "constants": {key: _constant(constants[key]) for key in sorted(constants)},
        "doc": entry_point.doc,
        "signature": str(entry_point.signature),
        "arguments": _arguments(entry_points),
        "sha256": {file: digest_of(code) for code, file in files.names.items()},
        **({"weights": [weight.described() for weight in weights.values()]} if weights else {}),
        **kept[0],
        "variants": list(reversed(kept[1:])),
    }
    arrays = {name: weight.array for name, weight in weights.items()}
    return Bundle(manifest, {file: code for code, file in files.names.items()}, baseline_plans, arrays)


class _Files:
    """Names the files of a bundle's shaders. Equal shaders share one."""

    def __init__(self, name: str, language: str) -> None:
        self._name, self._language = name, language
        self.names: dict[str | bytes, str] = {}
        self._codes: dict[Shader, str | bytes] = {}

    def fields_of(self, shader: Shader) -> dict[str, str]:
        """The manifest's fields by which a dispatch names its shader."""
        if shader not in self._codes:
            self._codes[shader] = _code(shader, self._language)
        next_name = f"{self._name}.{len(self.names)}.{EXTENSIONS[self._language]}"
        file = self.names.setdefault(self._codes[shader], next_name)
        # naga renames the entry point, since Metal reserves the name.
        return {"file": file, "entry_point": "main_" if self._language == "msl" else "main"}


def _dispatches(described: Mapping[str, Json]) -> list[Json]:
    """Gives a plan's dispatches, after those of its setup."""
    return [*described.get("setup", {}).get("dispatches", []), *described["dispatches"]]


def _version(plans: Sequence[Mapping[str, Json]], has_weights: bool) -> int:
    """The lowest version of the manifest that has all the fields in use, so that older hosts run what they can."""
    if any("offset" in binding for plan in plans for each in _dispatches(plan) for binding in each["bindings"]):
        return OFFSETS_VERSION
    return WEIGHTS_VERSION if has_weights else VERSION


def _distinguishing_parts(described: Mapping[str, Json]) -> object:
    """Gives what tells a plan from another: its shaders and, if there are several typical extents, its checks."""
    return [dispatch["file"] for dispatch in _dispatches(described)], "typical" in described and described["checks"]


def _arguments(entry_points: Sequence[EntryPoint]) -> list[Json]:
    """Describes the arguments for the manifest.

    An argument is written if any plan writes it, and a scalar must fit all the types that it travels as.
    """
    written = frozenset[str]().union(*(entry_point.written for entry_point in entry_points))
    uses = [use for entry_point in entry_points for use in entry_point.scalar_types]
    return [
        describe_argument(name, parameter, name in written, [dtype for used, dtype in uses if used == name])
        for name, parameter in entry_points[0].signature.parameters.items()
        if not parameter.is_none
    ]


def _code(shader: Shader, language: str) -> str | bytes:
    match language:
        case "wgsl":
            return wgsl.print_wgsl(shader)
        case "glsl":
            return glsl.print_glsl(shader)
        case "spirv":
            return spirv.write_spirv(shader)
    return naga.translate(shader, "msl" if language == "msl" else "hlsl")


def _constant(value: object) -> str:
    """Gives a constant as text for readers. Unlike a repr, it has no address or order that differs between runs."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_constant, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(_constant, value)))}}}"
    if isinstance(value, DType) or not callable(value):
        return text if " at 0x" not in (text := repr(value)) else type(value).__name__
    return getattr(value, "__name__", type(value).__name__)
