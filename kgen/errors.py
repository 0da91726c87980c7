"""Private. Errors and warnings, and the source positions that they point at."""

import unicodedata
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Source:
    """A stretch of one line of a user's file. Columns count characters from 0."""

    file: str
    line: int
    text: str
    start: int
    stop: int

    def __str__(self) -> str:
        indent = len(self.text) - len(self.text.lstrip())
        prefix = f"  {self.file}:{self.line}:   "
        before, marked = self.text[indent : self.start], self.text[self.start : self.stop]
        shown = self.text.strip().replace("\t", " ")
        return f"{prefix}{shown}\n{' ' * _columns(prefix + before)}^{'~' * (_columns(marked) - 1)}"


def _columns(text: str) -> int:
    """The width of text on a terminal, where a wide character takes two columns and a combining one none."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))


class Error(Exception):
    """The base of every error that kgen raises."""

    def __init__(self, message: str, at: Source | None = None, remedy: str | None = None) -> None:
        super().__init__(message, at, remedy)
        self.message = message
        """What went wrong."""
        self.at = at
        """The place in the user's code that caused it, with its `file` and `line`, or None."""
        self.remedy = remedy
        """What to do about it, or None."""

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.message, self.at, self.remedy and f"  {self.remedy}") if part)


class CompileError(Error):
    """The kernel says something that the language does not allow."""


class ShapeError(Error, ValueError):
    """The arguments do not fit the kernel or the op."""


class BoundsError(Error, IndexError):
    """An index is outside its tensor."""


class DeviceError(Error):
    """The device is missing, lost, out of memory or short of a feature."""


class ShaderRefused(DeviceError):
    """A driver would not build a shader. The device is unharmed, and may take one with another schedule."""


class ArgumentError(Error):
    """An option has a value or a type that is not allowed.

    What kgen raises is also the error of the step that failed, so that a handler for that step catches it: a
    `ShapeError` in a call, a `CompileError` in compiling, or a `DeviceError` in choosing a device.
    """


class CallArgumentError(ArgumentError, ShapeError):
    """A bad option in a call of an op, a layer, an optimiser or a kernel."""


class CompileArgumentError(ArgumentError, CompileError):
    """A bad option of `kg.kernel`, `kg.capture` or `kg.compile`."""


class DeviceArgumentError(ArgumentError, DeviceError):
    """A bad option in the choice of a device."""


class GradientError(Error):
    """A gradient cannot be computed, or would be lost or stale.

    What kgen raises is also a `ShapeError` if the cause is how arrays were used, or a `CompileError` if the cause is a
    kernel that has no gradient.
    """


class CallGradientError(GradientError, ShapeError):
    """The cause is how arrays were used, such as a write to one that the backward pass needs."""


class CompileGradientError(GradientError, CompileError):
    """The cause is a kernel or a function that has no gradient."""


class InternalError(Error):
    """kgen itself is at fault. The exception behind it is its `__cause__`."""


def internal_error(cause: Exception, at: Source | None) -> InternalError:
    """The error to raise, `from cause`, when the compiler fails on the kernel that stands `at`."""
    remedy = "This is a fault in kgen, not in your kernel. Please report it, with the kernel and this traceback."
    return InternalError(f"the compiler failed with {type(cause).__name__}: {cause}", at, remedy)


class PerformanceWarning(UserWarning):
    """A large call's plan is far slower than its formula needs, or a hint cannot be met."""


class PrecisionWarning(UserWarning):
    """A 64-bit argument was narrowed to 32 bits, or a store on the CPU device overflowed to infinity."""
