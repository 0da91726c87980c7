"""Compile the kernels of a Python file to shaders. Needs no GPU."""

import argparse
import sys

from kgen import program
from kgen.cli.sources import UsageError, find_kernels, load, read_constants, report
from kgen.errors import Error
from kgen.ir.signature import parse_signature
from kgen.ir.target import PROFILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a Python file with @kg.kernel functions")
    add("--kernel", metavar="NAME", help="compile only this one")
    add("--signature", metavar="SIG", help='the positional arguments, such as "f32[M, K], f16[K, 4096], f32"')
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="a keyword-only constant; may be repeated")
    add("--target", choices=list(program.EXTENSIONS), default="wgsl", help="the shader language (default: wgsl)")
    add("--profile", choices=[*PROFILES, "device"], default="webgpu", help="the limits to keep to (default: webgpu)")
    add("--features", metavar="LIST", default="", help=f"optional features to rely on: {','.join(program.FEATURES)}")
    add("--emit", choices=["ir", "schedule"], help="print this in place of the shaders")
    add("-o", "--output", metavar="DIR", help="write shaders and manifests here, and do not print them")


def run(options: argparse.Namespace) -> int:
    features = options.features.replace(",", " ").split()
    if unknown := [feature for feature in features if feature not in program.FEATURES]:
        raise UsageError(f"there is no feature {unknown[0]}; the features are {', '.join(program.FEATURES)}")
    if options.signature is not None:
        try:
            parse_signature(options.signature)
        except Error as error:
            raise UsageError(str(error)) from None
    module = load(options.file)
    kernels = find_kernels(module, options.kernel)
    if options.signature is not None and len(kernels) > 1:
        raise UsageError(f"--signature needs --kernel, since {options.file} has several: {', '.join(kernels)}")
    constants = read_constants(options.set, kernels, module)
    programs = []
    for name, kernel in kernels.items():
        settings = options.signature, options.target, options.profile, constants[name]
        try:
            programs.append(program.compile(kernel, *settings, features=features, name=name))
        except Error as error:
            report(error)
    if failed := len(kernels) - len(programs):
        if programs:
            advice = "--kernel NAME compiles one, with its own --signature and --set"
            print(f"{failed} of {len(kernels)} kernels failed, so there is no output. {advice}.", file=sys.stderr)
        return 1
    if options.emit:
        print("\n".join(_describe(compiled, options.emit) for compiled in programs), end="")
    if options.output is not None:
        _save(programs, options.output)
    elif not options.emit:
        _print_shaders([dispatch for compiled in programs for dispatch in compiled.dispatches])
    return 0


def _describe(compiled: program.Program, what: str) -> str:
    from kgen.ir.text import print_function, print_shader

    if what == "schedule":
        return "".join(f"{dispatch.file}: {dispatch.schedule}\n" for dispatch in compiled.dispatches)
    plan = compiled._plan
    parts = [print_function(plan.function), *(print_shader(dispatch.shader) for dispatch in plan.dispatches())]
    return "\n".join(part.rstrip("\n") + "\n" for part in parts)


def _save(programs: list[program.Program], directory: str) -> None:
    try:
        paths = [path for compiled in programs for path in compiled.save(directory)]
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
    for path in paths:
        print(f"wrote {path}", file=sys.stderr)


def _print_shaders(dispatches: list[program.CompiledDispatch]) -> None:
    for number, dispatch in enumerate(dispatches):
        if isinstance(dispatch.code, str):
            heading = f"// ---- {dispatch.file} ----\n" * (len(dispatches) > 1)
            print("\n" * bool(number) + heading + dispatch.code, end="")
        elif len(dispatches) > 1 or sys.stdout.isatty():
            raise UsageError("SPIR-V is binary, and takes one file for each dispatch: add -o DIR")
        else:
            sys.stdout.buffer.write(dispatch.code)
