"""Translates a shader to Metal or HLSL with the `naga` command, by way of WGSL."""

import itertools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Literal

from kgen.codegen.wgsl import print_wgsl
from kgen.errors import CompileError
from kgen.ir.thread import Shader

Language = Literal["msl", "hlsl"]

_OUTPUTS = {"msl": ("shader.metal", "--metal-version", "2.4"), "hlsl": ("shader.hlsl", "--shader-model", "60")}
"""For each language, the file name by which naga knows it, and then naga's options."""
_TIMEOUT_SECONDS = 120
_METAL_NOTE = """\
// Binding n is buffer(n). The host also gives _buffer_sizes, if present, the bytes in each storage binding,
// and sets the length of each threadgroup argument.

"""


def translate(shader: Shader, language: Language) -> str:
    """The source of a shader in Metal or HLSL, under the header comment of its WGSL."""
    command = shutil.which("naga")
    if command is None:
        raise CompileError(
            f"the {language} target needs the naga command, which is not on PATH",
            remedy="Install it with `cargo install naga-cli`. The wgsl, glsl and spirv targets work without it.",
        )
    wgsl = print_wgsl(shader, "naga")
    output, *options = _OUTPUTS[language]
    with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
        Path(folder, "shader.wgsl").write_text(wgsl, encoding="utf-8")
        arguments = [str(Path(command).absolute()), *options, "shader.wgsl", output]
        try:
            done = subprocess.run(arguments, cwd=folder, capture_output=True, timeout=_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"{command} did not run to its end: {error}") from None
        if done.returncode or not Path(folder, output).exists():
            complaint = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise CompileError(
                f"naga could not translate {shader.name} to {language}:\n{complaint}",
                remedy="A newer naga may: `cargo install naga-cli`.",
            )
        text = Path(folder, output).read_text(encoding="utf-8")
    header = wgsl[: wgsl.index("\n\n") + 1]
    return header + (_bind_metal_buffers(text) if language == "msl" else "\n" + text)


def _bind_metal_buffers(text: str) -> str:
    """Numbers the buffers of a Metal shader. naga leaves a placeholder on each, in the order of the bindings."""
    numbers = itertools.count()
    return _METAL_NOTE + re.sub(r"\[\[user\(fake0\)\]\]", lambda _: f"[[buffer({next(numbers)})]]", text)
