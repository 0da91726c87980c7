"""Loads a user's file of kernels, and reads the options that name its kernels and constants."""

import ast
import contextlib
import importlib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import kgen
from kgen.arrays.kernels import Kernel
from kgen.errors import Error
from kgen.ir.types import DTYPES
from kgen.source import is_library_file


class UsageError(Exception):
    """The command line is wrong."""


class UserCodeError(Exception):
    """The user's file fails, for a reason that is no kgen error."""


def report(error: Error | UserCodeError) -> None:
    print(f"{type(error).__name__}: {error}" if isinstance(error, Error) else error, file=sys.stderr)


def load(file: str) -> types.ModuleType:
    """Runs the file as an import would: its siblings can be imported, and its `__main__` block does not run."""
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    name = Path(file).stem
    while name in sys.modules or name in sys.stdlib_module_names or name == "__main__":
        name += "_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = file
    sys.path.insert(0, str(Path(file).resolve().parent))
    command, sys.argv = sys.argv, [file]
    try:
        # What the file prints must not end up among the shaders.
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        remedy = 'Put its script under `if __name__ == "__main__":`.'
        raise UserCodeError(f"{file} exits when it is imported. {remedy}") from None
    except Exception as error:
        if isinstance(error, Error) and error.at:
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise UserCodeError(f"{file} fails when it is imported:\n{''.join(lines).rstrip()}") from None
    finally:
        sys.argv = command
    return module


def find_kernels(module: types.ModuleType, wanted: str | None) -> dict[str, Kernel]:
    """By variable name: the one that is wanted, else those that the file defines, else those that it imports."""
    every = {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}
    if not every:
        raise UserCodeError(f"{module.__file__} has no kernel. Put @kg.kernel above a function at its top level.")
    if wanted is not None:
        if wanted not in every:
            raise UsageError(f"{module.__file__} has no kernel {wanted}; it has {', '.join(every)}")
        return {wanted: every[wanted]}
    own = {name: k for name, k in every.items() if k.__kgen_function__.__module__ == module.__name__} or every
    return {name: k for name, k in own.items() if next(n for n in own if own[n] is k) == name}


def find_functions(source: str, wanted: str | None) -> tuple[types.ModuleType, Mapping[str, Callable[..., Any]]]:
    """The kernels of a file, or the one kernel, op or function that `FILE.py:NAME` or `MODULE:NAME` names."""
    named = None if os.path.exists(source) else re.fullmatch(r"(.{2,}):([^:/\\]+)", source)
    if named is None:
        module = load(source)
        return module, find_kernels(module, wanted)
    place, name = named.groups()
    if wanted is not None:
        raise UsageError(f"{source} names a function already, so --kernel has no use")
    module = load(place) if place.endswith(".py") or os.path.isfile(place) else _imported(place)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise UsageError(f"{place} has no function {name}")
    return module, {name.rpartition(".")[2]: found}


def _imported(name: str) -> types.ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name} is no file, and no module")
    sys.path.append(os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name}") from None
        raise UserCodeError(f"{name} fails when it is imported: {type(error).__name__}: {error}") from None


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
    """Any parameter of an op can be a constant."""
    parameters = inspect.signature(getattr(kernel, "__kgen_function__", kernel)).parameters
    kinds = [
        inspect.Parameter.KEYWORD_ONLY,
        *[inspect.Parameter.POSITIONAL_OR_KEYWORD] * (not isinstance(kernel, Kernel)),
    ]
    return {name: p for name, p in parameters.items() if p.kind in kinds}


def _value(text: str, parameter: inspect.Parameter, module: types.ModuleType) -> Any:
    """A bare word is a string only where the default is one: a mistyped False must not count as true."""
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


def _is_users(file: str) -> bool:
    return not (is_library_file(file) or file.startswith("<"))
