"""Compiles a case for a card, by kgen's own Vulkan device or as a browser would, and judges what the compiler says."""

import functools
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from benchmarks.vendors.cases import Case
from benchmarks.vendors.compilers import CARDS, Compiler, Report
from kgen.arrays.kernels import Kernel
from kgen.codegen.spirv import write_spirv
from kgen.codegen.wgsl import print_wgsl
from kgen.export.entry_points import KernelEntryPoint
from kgen.export.recording import FunctionEntryPoint
from kgen.export.targets import target_of_profile
from kgen.ir.nodes import Block, walk
from kgen.ir.target import Target
from kgen.ir.thread import Printed, Shader

ROUTES = ("native", "wgsl")
"""SPIR-V for the card's own machine and limits, or the WGSL of a default bundle."""

MOST_SECONDS = 5
MOST_SPILLS = 16
"""In a shader with no loop. One with a loop may have none, since the statistics do not say where a spill is."""

_HEADER_WORDS, _OP_CONSTANT_NULL, _OP_VARIABLE, _OP_STORE, _WORKGROUP = 5, 46, 59, 62, 4
"""From SPIR-V's specification."""


class Verdict(NamedTuple):
    """The worst of each figure among a case's shaders, and every way in which they miss the targets."""

    seconds: float
    registers: int | None
    spills: int
    waves: int | None
    faults: list[str]


class Judge:
    """Judges cases on one card, by one of ROUTES. It is for a `with` block, which ends the compiler's process."""

    def __init__(self, card: str, route: str) -> None:
        self._card, self._route = CARDS[card], route
        self._compiler = Compiler(self._card, robust=route == "wgsl")
        self.target = self._compiler.target if route == "native" else target_of_profile("webgpu", "wgsl", ())

    def __enter__(self) -> "Judge":
        return self

    def __exit__(self, *_: object) -> None:
        self._compiler.close()

    def judge(self, case: Case) -> Verdict:
        reports, faults = [], []
        for shader, printed in _shaders(case, self.target, self._route):
            reports.append(self._compiler.compile(printed))
            faults += (f"{shader.name} {fault}" for fault in self._faults(case, shader, reports[-1]))
        return Verdict(
            seconds=max(report.seconds for report in reports),
            registers=max((report.registers for report in reports if report.registers), default=None),
            spills=max(report.spills for report in reports),
            waves=min((report.waves for report in reports if report.waves), default=None),
            faults=faults,
        )

    def _faults(self, case: Case, shader: Shader, report: Report) -> Iterator[str]:
        has_loop = any(node.op in ("for", "loop") for node in walk(shader.body))
        if report.failure:
            yield f"fails: {report.failure}"
        if report.seconds > MOST_SECONDS:
            yield f"takes {report.seconds:.1f} s to compile"
        if report.spills > (0 if has_loop else MOST_SPILLS):
            yield f"spills {report.spills} times"
        if case.is_product and report.waves and report.waves < self._card.least_waves:
            yield f"keeps {report.waves} of {self._card.least_waves} waves"


@functools.cache
def _shaders(case: Case, target: Target, route: str) -> list[tuple[Shader, Printed]]:
    """Gives each distinct shader of a case, with its SPIR-V."""
    entry_point = KernelEntryPoint if isinstance(case.function, Kernel) else FunctionEntryPoint
    plans, _ = entry_point(case.function, case.signature, {}, {}).compile(target, 1)
    found = {}
    for shader in dict.fromkeys(dispatch.shader for plan in plans for dispatch in plan.dispatches()):
        code = write_spirv(shader) if route == "native" else _through_naga(shader)
        header = {field.name: getattr(shader, field.name) for field in fields(Shader)} | {"body": Block([])}
        found[code] = shader, Printed(**header, code=code)
    return list(found.values())


def _through_naga(shader: Shader) -> bytes:
    """Translates a shader's WGSL as Firefox does."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "shader.wgsl"), Path(folder, "shader.spv")
        source.write_text(print_wgsl(shader), encoding="utf-8")
        checks = ["--index-bounds-check-policy", "Restrict", "--buffer-bounds-check-policy", "Unchecked"]
        subprocess.run(["naga", "--spirv-version", "1.3", *checks, source, binary], check=True)
        return _without_clearing(binary.read_bytes())


def _without_clearing(binary: bytes) -> bytes:
    """Drops the stores by which naga's command has one thread zero each shared array.

    They take seconds to compile. Firefox leaves that to the driver where it can, as it can on all these cards.
    """
    words, place = memoryview(binary).cast("I"), _HEADER_WORDS
    kept, shared, zeros = [words[:place]], set(), set()
    while place < len(words):
        length, opcode = divmod(words[place], 1 << 16)
        instruction, place = words[place : place + length], place + length
        if opcode == _OP_VARIABLE and instruction[3] == _WORKGROUP:
            shared.add(instruction[2])
        if opcode == _OP_CONSTANT_NULL:
            zeros.add(instruction[2])
        if not (opcode == _OP_STORE and instruction[1] in shared and instruction[2] in zeros):
            kept.append(instruction)
    return b"".join(kept)
