"""Loads a user's file of kernels, and finds the kernels or the function that a command is for."""

import contextlib
import importlib
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kgen.arrays.kernels import Kernel
from kgen.errors import Error
from kgen.source import is_library_file


class UsageError(Exception):
    """The command line is wrong."""


class UserCodeError(Exception):
    """The user's file fails, for a reason that is no kgen error."""


def report(error: Error | UserCodeError) -> None:
    """Prints an error for the user, with no traceback."""
    print(f"{type(error).__name__}: {error}" if isinstance(error, Error) else error, file=sys.stderr)


def load(file: str) -> types.ModuleType:
    """Runs a Python file as an import would: its siblings can be imported, and its `__main__` block does not run."""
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
    """A file's kernels by variable name: the one that is `wanted`, else its own, else those that it imports."""
    every = {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}
    if not every:
        raise UserCodeError(f"{module.__file__} has no kernel. Put @kg.kernel above a function at its top level.")
    if wanted is not None:
        if wanted not in every:
            raise UsageError(f"{module.__file__} has no kernel {wanted}; it has {', '.join(every)}")
        return {wanted: every[wanted]}
    own = {name: k for name, k in every.items() if k.__kgen_function__.__module__ == module.__name__} or every
    kernels: dict[str, Kernel] = {}
    for name, kernel in own.items():
        if kernel not in kernels.values():  # One with several names goes by the first.
            kernels[name] = kernel
    return kernels


def find_functions(source: str, wanted: str | None) -> tuple[types.ModuleType, Mapping[str, Callable[..., Any]]]:
    """The kernels of a file, or the one kernel, op or function that `FILE.py:NAME` or `MODULE:NAME` names."""
    # A single letter before the colon is a Windows drive.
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
    """Imports a module by name, from the installed packages or from the current folder."""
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


def _is_users(file: str) -> bool:
    return not (is_library_file(file) or file.startswith("<"))
