"""Turns an exception that kgen did not mean to raise into an `InternalError`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kgen.errors import Error, internal_error
from kgen.interrupts import is_from_signal_handler
from kgen.source import located

_P = ParamSpec("_P")
_T = TypeVar("_T")


def reporting_faults(step: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates an entry point of the compiler, so that any exception but kgen's own leaves it as an `InternalError`.

    The error points at the kernel if the first argument is a kernel's function, and otherwise at the user's call.
    """

    @functools.wraps(step)
    def guarded(*args: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return step(*args, **keywords)
        except (Error, MemoryError):
            raise
        except Exception as cause:
            if is_from_signal_handler(cause):
                raise
            raise located(internal_error(cause, getattr(args[0], "at", None))) from cause

    return guarded
