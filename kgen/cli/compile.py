"""Compile the kernels of a Python file, an op or an ONNX model to shaders. Needs no GPU."""

import argparse
import contextlib
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgen.cli.options import (
    add_machine_option,
    add_signature_option,
    check_signature,
    read_constants,
    read_extents,
    require_one_kernel,
)
from kgen.cli.passes import PassDump
from kgen.cli.sources import UsageError, find_functions, report
from kgen.compiler.pipeline import observing
from kgen.errors import Error
from kgen.export import EXTENSIONS, HOSTS, program
from kgen.export.targets import FEATURES, VARIANTS
from kgen.ir.target import PROFILES
from kgen.runtime.launch.tuning.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        help="a Python file with @kg.kernel functions, an ONNX model, or MODULE:NAME, such as kgen.ops:attention",
    )
    add("--kernel", metavar="NAME", help="compile only this one")
    add_signature_option(parser)
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="a keyword-only constant; may be repeated")
    add("--target", choices=list(EXTENSIONS), default="wgsl", help="the shader language (default: wgsl)")
    add("--profile", choices=[*PROFILES, "device"], default="webgpu", help="the limits to keep to (default: webgpu)")
    add_machine_option(parser)
    add("--features", metavar="LIST", default="", help=f"optional features to rely on: {','.join(FEATURES)}")
    add("--variants", metavar="LIST", default="", help=f"faster plans for the host to pick: {','.join(VARIANTS)}")
    add(
        "--typical",
        metavar="LIST",
        action="append",
        help="extents to be fast at, such as M=1,K=4096; each gives a plan",
    )
    add("--dtype", choices=["f32", "f16", "bf16"], help="the type in which to store an ONNX model's f32 matrices")
    add("--grad", action="store_true", help="compile the backward kernel, NAME_backward, in place of each kernel")
    add("--host", choices=HOSTS, help="also write an ES module that launches the shaders, and its types")
    add("--emit", choices=["ir", "passes", "schedule"], help="print this in place of the shaders")
    add("-o", "--output", metavar="DIR", help="write shaders and manifests here, and do not print them")


def run(options: argparse.Namespace) -> int:
    features, variants = _names(options.features, "feature", FEATURES), _names(options.variants, "variant", VARIANTS)
    typical = [read_extents(text) for text in options.typical or ()]
    if options.host and (options.output is None or options.target != "wgsl"):
        raise UsageError(f"--host {options.host} needs -o DIR, and the wgsl target")
    check_signature(options)
    module, kernels = _find(options)
    require_one_kernel(options, kernels, "signature", "typical")
    constants = read_constants(options.set, kernels, module)

    def try_to_compile(name: str, kernel: Callable[..., Any]) -> program.Program | None:
        settings = options.signature, options.target, options.profile, constants[name]
        name = f"{name}_backward" if options.grad else name
        keywords = {"features": features, "variants": variants, "typical": typical, "machine": options.machine}
        try:
            # What a recorded function prints must not end up among the shaders.
            with progress(), contextlib.redirect_stdout(sys.stderr):
                return program.compile(kernel, *settings, name=name, grad=options.grad, **keywords)
        except Error as error:
            report(error)
        return None

    passes = PassDump()
    with observing(passes) if options.emit == "passes" else contextlib.nullcontext():
        programs = [result for name, kernel in kernels.items() if (result := try_to_compile(name, kernel))]
    # They are printed even if a later pass failed, since that is when they are most wanted.
    print("\n".join(passes.sections), end="")
    if failed := len(kernels) - len(programs):
        if programs:
            advice = "--kernel NAME compiles one, with its own --signature and --set"
            print(f"{failed} of {len(kernels)} kernels failed, so there is no output. {advice}.", file=sys.stderr)
        return 1
    if options.emit in ("ir", "schedule"):
        print("\n".join(_describe(compiled, options.emit) for compiled in programs), end="")
    if options.output is not None:
        _save(programs, options.output, options.host)
    elif not options.emit:
        _print_shaders([dispatch for compiled in programs for dispatch in compiled.dispatches])
    return 0


def _find(options: argparse.Namespace) -> tuple[types.ModuleType, Mapping[str, Callable[..., Any]]]:
    """What to compile, by name, and the module whose names `--set` may use."""
    if not options.file.lower().endswith(".onnx"):
        if options.dtype:
            raise UsageError("--dtype is for ONNX models; a kernel's types are in its --signature")
        return find_functions(options.file, options.kernel)
    if options.kernel or options.set or options.grad:
        raise UsageError("--kernel, --set and --grad have no use with an ONNX model")
    if not os.path.exists(options.file):
        raise UsageError(f"cannot read {options.file}: there is no such file")
    from kgen.onnx import load_onnx

    model = load_onnx(options.file, "cpu", options.dtype)
    return types.ModuleType(model.__name__), {model.__name__: model}


def _names(text: str, what: str, known: Sequence[str]) -> list[str]:
    """The names in a list with commas, each of which must be a `known` one."""
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"there is no {what} {unknown[0]}; the {what}s are {', '.join(known)}")
    return names


def _describe(compiled: program.Program, what: str) -> str:
    """The text for `--emit schedule` or `--emit ir`."""
    from kgen.ir.text import print_function, print_shader

    if what == "schedule":
        return "".join(f"{dispatch.file}: {dispatch.schedule}\n" for dispatch in compiled.dispatches)
    parts: list[str] = []
    for plan in compiled._bundle.plans:
        parts += print_function(plan.function), *(print_shader(dispatch.shader) for dispatch in plan.dispatches())
    return "\n".join(part.rstrip("\n") + "\n" for part in parts)


def _save(programs: list[program.Program], directory: str, host: str | None) -> None:
    """Saves every program into one folder, and lists the files."""
    try:
        # Whatever refuses one program must do so before the files of any other are replaced.
        writers = [compiled._writer(directory, host) for compiled in programs]
        for writer in writers:
            writer.write()
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
    for path in (path for writer in writers for path in writer.paths):
        print(f"wrote {path}", file=sys.stderr)


def _print_shaders(dispatches: list[program.CompiledDispatch]) -> None:
    """Prints shaders, each under the name of its file if there are several."""
    for number, dispatch in enumerate(dispatches):
        if isinstance(dispatch.code, str):
            if number > 0:
                print()
            if len(dispatches) > 1:
                print(f"// ---- {dispatch.file} ----")
            print(dispatch.code, end="")
        elif len(dispatches) > 1 or sys.stdout.isatty():
            raise UsageError("SPIR-V is binary, and takes one file for each dispatch: add -o DIR")
        else:
            sys.stdout.buffer.write(dispatch.code)
