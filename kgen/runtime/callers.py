"""Finds the user's line that called into kgen, for errors that have no place in a kernel."""

import itertools
import linecache
import os
import sys

from kgen.errors import Error, Source

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def caller() -> Source | None:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    code = frame.f_code
    line, last, start, stop = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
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
