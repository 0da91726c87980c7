"""Try the kernels of a Python file on random shapes and data, against the oracle."""

import argparse
import importlib.util
import os
import tempfile
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kgen
from kgen.cli.options import (
    add_device_options,
    add_signature_option,
    check_signature,
    open_device,
    read_constants,
    require_one_kernel,
)
from kgen.cli.sources import UsageError, UserCodeError, find_kernels, load, report
from kgen.errors import Error
from kgen.files import write_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a Python file with @kg.kernel functions")
    add("--kernel", metavar="NAME", help="check only this one")
    add_signature_option(parser)
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="a keyword-only constant; may be repeated")
    add("--reference", metavar="NAME", help="a function of the file that does the same in NumPy")
    add("--prepare", metavar="NAME", help="a function of the file that turns random arguments into valid ones")
    add_device_options(parser)
    add("--examples", metavar="N", type=int, default=50, help="how many calls to try (default: 50)")
    add("--seed", metavar="N", type=int, default=0, help="another seed tries other calls (default: 0)")
    add("--rtol", metavar="X", type=float, help="the relative error to allow (default: by the narrowest float type)")
    add("-o", "--output", metavar="DIR", help="write each counterexample here, and do not print it")


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("hypothesis") is None:
        raise UsageError("this command needs Hypothesis: pip install hypothesis")
    if options.examples < 1 or not (options.rtol is None or 0 <= options.rtol < 1):
        raise UsageError("--examples is at least 1, and --rtol is from 0 up to 1")
    check_signature(options)
    module = load(options.file)
    kernels = find_kernels(module, options.kernel)
    require_one_kernel(options, kernels, "signature", "reference", "prepare")
    constants = read_constants(options.set, kernels, module)
    functions = {flag: _function(module, getattr(options, flag)) for flag in ("reference", "prepare")}
    device = open_device(options)
    if device.limits is None:
        print("The device is the oracle itself, so only chunk sizes and any reference are checked.")
    settings = {"device": device, "examples": options.examples, "seed": options.seed, "rtol": options.rtol, **functions}
    with tempfile.TemporaryDirectory() as directory:
        # Hypothesis would leave a folder of its own among the user's files.
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", directory)
        passed = [
            _check(name, kernel, options, constants=constants[name], **settings) for name, kernel in kernels.items()
        ]
    return 0 if all(passed) else 1


def _function(module: types.ModuleType, name: str | None) -> Callable[..., Any] | None:
    """The function of the user's file that an option names, or None if the option was not given."""
    found = vars(module).get(name or "")
    if name is not None and not callable(found):
        raise UsageError(f"{module.__file__} has no function {name}")
    return found


def _check(name: str, kernel: kgen.Kernel, options: argparse.Namespace, **settings: Any) -> bool:
    """Checks one kernel and prints the outcome. Gives whether it passed."""
    from kgen.testing import Mismatch, check

    try:
        compared, refused = check(kernel, options.signature, **settings)
    except Mismatch as mismatch:
        print(mismatch.message)
        print(_save(name, mismatch.script, options.output) if options.output else f"\n{mismatch.script}")
    except Error as error:
        report(error)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == options.file]
        if not frames:
            raise
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        report(UserCodeError(f"a function that checks {name} fails:\n{''.join(lines).rstrip()}"))
    else:
        others = f"; the kernel refused {refused} more" if refused else ""
        print(f"{name}: {compared} calls agree on {settings['device'].name}{others}", flush=True)
        return True
    return False


def _save(name: str, script: str, directory: str) -> str:
    """Writes a counterexample into a folder, and gives a line that says so."""
    from kgen.testing.scripts import is_script

    path = Path(directory) / f"{name}_counterexample.py"
    try:
        if path.exists() and not is_script(path.read_bytes()):
            raise UsageError(f"{path} was not written by kgen, and would be replaced; here is the program:\n\n{script}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, script)
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
    return f"wrote {path}"
