"""Passes a kernel's hints to the compiler, and the compiler's warnings about speed to the kernel's author."""

import os
import string
import warnings

from kgen.errors import CompileError, PerformanceWarning
from kgen.ir.nodes import walk
from kgen.ir.plan import Plan
from kgen.ir.tensor import Function, Hints
from kgen.source import is_library_file


def attach_hints(function: Function, hints: Hints) -> None:
    """Gives a traced function its kernel's hints. Raises a CompileError for a name that is none of its axes."""
    if not hints:
        return
    names = {axis.name for node in walk(function.body) for axis in (*node.axes, *node.attrs.get("over", ()))}
    tiles = []
    for name, size in hints.tiles:
        # The axes of `*rows` are called rows0, rows1 and so on. A hint for them all goes to the last.
        numbered = sorted(other for other in names if other.rstrip(string.digits) == name)
        if not numbered and name not in names:
            message = f"tiles names {name!r}, which is no axis of {function.name}"
            raise CompileError(message, function.at, f"Its axes are: {', '.join(sorted(names)) or 'none'}.")
        tiles.append((name if name in names else numbered[-1], size))
    function.hints = Hints(tuple(tiles), hints.threads)


def warn_of(plan: Plan, given: set[object]) -> None:
    """Gives each of a plan's warnings at its line, unless it is among those `given`, or no user wrote that line."""
    for warning in plan.warnings:
        at = warning.at or plan.function.at
        if at and (at, warning.remedy) not in given and not is_library_file(at.file):
            given.add((at, warning.remedy))
            path = os.path.abspath(at.file) if os.path.exists(at.file) else at.file
            warnings.warn_explicit(f"{warning.message}. {warning.remedy}", PerformanceWarning, path, at.line)
