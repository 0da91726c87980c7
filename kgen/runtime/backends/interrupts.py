"""Holds Ctrl-C back over short steps that must not be left half done."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# The C module behind `signal`, whose wrappers try to turn each handler into an enum: 13 microseconds a submission.
_signal = importlib.import_module("_signal")


@contextmanager
def uninterrupted() -> Iterator[None]:
    handler = _signal.getsignal(_signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    held: list[FrameType | None] = []
    _signal.signal(_signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(_signal.SIGINT, held[0])
