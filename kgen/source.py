"""Private. The one walk of the stack: it finds the user's line that called into kgen, for errors and warnings."""

import itertools
import linecache
import os
import sys
import warnings
from types import CodeType, FrameType
from typing import NamedTuple

from kgen.errors import Error, Source

_PACKAGE = os.path.dirname(__file__) + os.sep


def is_library_file(path: str) -> bool:
    """Whether a source file is kgen's own."""
    return os.path.abspath(path).startswith(_PACKAGE)


def _user_frame() -> tuple[FrameType, int, str | None]:
    """Gives the innermost frame outside kgen, how far above this function's caller it is, and the op that it called."""
    frame, depth, op = sys._getframe(1), 0, None
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        # Only the wrapper of an op closes over this name.
        if "op_name" in frame.f_code.co_freevars:
            op = frame.f_locals["op_name"]
        frame, depth = frame.f_back, depth + 1
    return frame, depth, op


def is_called_by_library() -> bool:
    """Whether the function that asks was called by kgen's own code."""
    return sys._getframe(2).f_code.co_filename.startswith(_PACKAGE)


def caller() -> Source | None:
    """Gives the user's line that is running, or None if Python has no text for it."""
    return current_site().source


def current_site() -> "Site":
    """Gives the user's call that is running."""
    frame, _, op = _user_frame()
    return Site(frame.f_code, frame.f_lasti, op)


def warn(message: str, category: type[Warning]) -> None:
    """Gives a warning at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1] + 1)


class Site(NamedTuple):
    """A user's call into kgen, kept in a form that is quick to make."""

    code: CodeType
    instruction: int
    op: str | None

    @property
    def source(self) -> Source | None:
        return _source(self.code, self.instruction)

    @property
    def place(self) -> str:
        """The file and the line, such as "model.py:12"."""
        line = next(itertools.islice(self.code.co_positions(), self.instruction // 2, None))[0]
        return f"{self.code.co_filename}:{line}"


def note_site(sites: dict[tuple[int, int, int], Site], number: int, depth: int) -> int:
    """Adds the user's current call under `number`, and gives how many frames up it is.

    `depth` is what this gave last time. Where a noted call is there, that spares a walk which takes microseconds.
    """
    try:
        frame = sys._getframe(depth)
        # To hash a code object takes as long as to read it.
        if (number, id(frame.f_code), frame.f_lasti) in sites:
            return depth
    except ValueError:  # The stack is shorter this time.
        pass
    frame, depth, op = _user_frame()
    sites[number, id(frame.f_code), frame.f_lasti] = Site(frame.f_code, frame.f_lasti, op)
    return depth


def _source(code: CodeType, instruction: int) -> Source | None:
    """Gives the line of an instruction, with the columns that it covers."""
    line, last, start, stop = next(itertools.islice(code.co_positions(), instruction // 2, None))
    text = linecache.getline(code.co_filename, line or 0).rstrip()
    if not line or not text:
        return None
    # Python counts these columns in bytes.
    first = len(text.encode()[: start or 0].decode(errors="ignore"))
    end = len(text.encode()[:stop].decode(errors="ignore")) if last == line else len(text)
    return Source(code.co_filename, line, text, max(first, len(text) - len(text.lstrip())), end)


def located(error: Error) -> Error:
    """Makes `error` point at the caller, unless it has a place already."""
    error.at = error.at or caller()
    error.args = error.message, error.at, error.remedy
    return error.with_traceback(None)
