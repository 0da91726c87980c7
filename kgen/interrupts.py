"""Private. Keeps kgen's state whole when a signal handler raises, as those of Ctrl-C and of timeouts do.

Python runs a handler in the main thread, at three kinds of point: as a Python function starts, as a loop goes round,
and just after a built-in function returns. So a run of assignments with no call in it is never cut short, and a
`finally` clause always gets as far as its first built-in call. The warm path of a launch relies on that alone, and
orders its steps so that it may stop after any call. Whatever is too long for that uses `uninterrupted`.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import threading
import traceback
from collections.abc import Callable
from contextvars import copy_context
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np

Handler = Callable[[int, FrameType | None], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The C module behind `signal`, whose wrappers take microseconds to turn each handler into an enum.
_signal = importlib.import_module("_signal")
_NUMBERS = tuple(range(1, _signal.NSIG))


def _python_handlers() -> dict[int, Handler]:
    """Gives the handlers that are written in Python, by signal. Only those can raise."""
    # Filtering with built-ins alone takes half as long, and each small read on wgpu comes here.
    numbers = itertools.compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS)))
    return {number: _signal.getsignal(number) for number in numbers}


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class uninterrupted:
    """A `with` block during which signals are only noted. Their handlers run as the outermost such block ends.

    A wait for a device calls `run_held_handlers`, so inside the block it may raise, just as it may for a lost device.
    """

    _outermost: uninterrupted | None = None

    def __enter__(self) -> None:
        if uninterrupted._outermost is not None or not _is_main_thread():
            return
        self._handlers = _python_handlers()
        self._held: list[tuple[int, FrameType | None]] = []
        try:
            for number in self._handlers:
                _signal.signal(number, self._note)
        except BaseException:
            self._restore_handlers()
            raise
        uninterrupted._outermost = self

    def __exit__(self, *_: object) -> None:
        if uninterrupted._outermost is not self:
            return
        try:
            self._restore_handlers()
        except BaseException:  # A handler that is back in place has raised already.
            self._restore_handlers()
            raise
        finally:
            uninterrupted._outermost = None
            if self._held:
                self._run_held()

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Stands in for each handler."""
        if uninterrupted._outermost is self:
            self._held.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            # A held handler that has run may have installed another.
            if _signal.getsignal(number) == self._note:
                _signal.signal(number, handler)

    def _run_held(self) -> None:
        """Runs the handler of every noted signal, even if an earlier one raises."""
        if self._held:
            number, frame = self._held.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._run_held()


def run_held_handlers() -> None:
    """Runs the handlers that `uninterrupted` has held back. A long wait calls it, so that Ctrl-C ends the wait."""
    if (block := uninterrupted._outermost) and _is_main_thread():
        block._run_held()


def ignoring_float_errors(function: _Function) -> _Function:
    """Decorates a function so that NumPy does not warn of overflow or NaN in it.

    It runs in a copy of the context. `with np.errstate` would leave the user's warnings off if a handler raised as the
    block ended.
    """

    def quietly(*args: Any, **keywords: Any) -> Any:
        np.seterr(all="ignore")
        return function(*args, **keywords)

    @functools.wraps(function)
    def in_own_context(*args: Any, **keywords: Any) -> Any:
        return copy_context().run(quietly, *args, **keywords)

    return cast(_Function, in_own_context)


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`. Code that catches `Exception` or `OSError` must let such a one pass."""
    codes = {uninterrupted._run_held.__code__, *map(_code_of, _python_handlers().values())}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Handler) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
