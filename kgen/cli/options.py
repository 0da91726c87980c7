"""Options that several commands have."""

import argparse
import ast
import contextlib
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import kgen
from kgen.arrays.kernels import Kernel
from kgen.cli.sources import UsageError
from kgen.errors import Error
from kgen.ir.machines import MACHINES
from kgen.ir.signature import parse_signature
from kgen.ir.target import PROFILES
from kgen.ir.types import DTYPES
from kgen.runtime.device import Device
from kgen.runtime.discovery import current_device


def add_signature_option(parser: argparse.ArgumentParser) -> None:
    description = 'the positional arguments, such as "f32[M, K], f16[K, 4096], f32"'
    parser.add_argument("--signature", metavar="SIG", help=description)


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="such as vulkan or wgpu:1 (default: the best one)")
    parser.add_argument("--profile", choices=list(PROFILES), help="lower the device to these limits")


def add_machine_option(parser: argparse.ArgumentParser) -> None:
    description = "the family of GPUs to schedule for (default: generic, or a device's own)"
    parser.add_argument("--machine", choices=list(MACHINES), help=description)


def open_device(options: argparse.Namespace) -> Device:
    """The device that `--device` and `--profile` name."""
    return kgen.device(options.device or current_device(), options.profile)


def check_signature(options: argparse.Namespace) -> None:
    """Refuses a `--signature` that does not parse, before the user's file is run."""
    if options.signature is not None:
        try:
            parse_signature(options.signature)
        except Error as error:
            raise UsageError(str(error)) from None


def require_one_kernel(options: argparse.Namespace, kernels: Collection[str], *flags: str) -> None:
    """Refuses any of `flags`, which describe one kernel, if the command would run on several."""
    for flag in flags:
        if getattr(options, flag) is not None and len(kernels) > 1:
            raise UsageError(f"--{flag} needs --kernel, since {options.file} has several: {', '.join(kernels)}")


def read_extents(text: str | None) -> dict[str, int]:
    """The values in a `--typical`, such as "M=1,K=4096"."""
    pairs = [item.split("=") for item in (text or "").split(",") if item.strip()]
    try:
        return {name.strip(): int(value) for name, value in pairs}
    except ValueError:
        raise UsageError(f"--typical takes a list such as M=1,K=4096, not {text!r}") from None


def read_constants(
    settings: Sequence[str], kernels: Mapping[str, Callable[..., Any]], module: types.ModuleType
) -> dict[str, dict[str, Any]]:
    """For each kernel, the `NAME=VALUE` settings that it has a keyword-only parameter for."""
    constants: dict[str, dict[str, Any]] = {name: {} for name in kernels}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (equals and key and text):
            raise UsageError(f"--set takes NAME=VALUE, not {setting!r}")
        for name, kernel in kernels.items():
            if parameter := _keywords(kernel).get(key):
                constants[name][key] = _value(text, parameter, module)
        if not any(key in given for given in constants.values()):
            known = sorted({key for kernel in kernels.values() for key in _keywords(kernel)})
            raise UsageError(f"there is no constant {key} to set; the keyword-only parameters are {known}")
    return constants


def _keywords(kernel: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that `--set` may give: a kernel's keyword-only ones, and any of another function's."""
    parameters = inspect.signature(getattr(kernel, "__kgen_function__", kernel)).parameters
    kinds: list[int] = [inspect.Parameter.KEYWORD_ONLY]
    if not isinstance(kernel, Kernel):
        kinds.append(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return {name: p for name, p in parameters.items() if p.kind in kinds}


def _value(text: str, parameter: inspect.Parameter, module: types.ModuleType) -> Any:
    """The value in a `--set`: a Python literal, or a name from the user's file or from kgen.

    A bare word is a string only where the default is one, so that a mistyped False does not count as true.
    """
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    if isinstance(parameter.default, str):
        return text
    words = {"true": True, "false": False, "inf": kgen.inf, "-inf": -kgen.inf, "nan": float("nan")}
    language = {prefix + name: getattr(kgen, name) for name in kgen.__all__ for prefix in ("", "kg.")}
    for names in vars(module), words, DTYPES, language:
        if text in names:
            return names[text]
    raise UsageError(f"--set {parameter.name}: {text} is no Python literal, and no name in kgen or in the file")
