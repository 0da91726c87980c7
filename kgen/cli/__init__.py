"""Private. The `kgen` command. Exit status: 0 done, 1 an error in the user's kernel, 2 wrong usage."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import kgen
from kgen.cli import bench, check, compile, devices, explain, tune
from kgen.cli.sources import UsageError, UserCodeError, report
from kgen.errors import Error

_COMMANDS = {"compile": compile, "check": check, "explain": explain, "bench": bench, "tune": tune, "devices": devices}
"""Each is a module with `add_arguments(parser)` and `run(options) -> int`, and its help as its docstring."""

_FAILED, _WRONG_USAGE = 1, 2
_INTERRUPTED = 128 + signal.SIGINT
"""The status that a shell gives a command which Ctrl-C ended."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or with those of the process, and gives its exit status."""
    parser = argparse.ArgumentParser("kgen", description="Compiles tensor formulas in Python to GPU kernels.")
    parser.add_argument("--version", action="version", version=f"kgen {kgen.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        status: int = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"kgen {options.command}: error: {error}", file=sys.stderr)
        return _WRONG_USAGE
    except (Error, UserCodeError) as error:
        report(error)
        return _FAILED
    except BrokenPipeError:
        # The reader has what it wanted, as `head` does. Python would fail again as it flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
