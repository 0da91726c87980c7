"""The recorder that is listening, for the parts of the runtime that report to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kgen.errors import DeviceError

if TYPE_CHECKING:
    from kgen.tracing.recorder import Recorder

listening: ContextVar[Recorder | None] = ContextVar("listening", default=None)


def refuse_read_back() -> None:
    if recorder := listening.get():
        raise DeviceError(
            f"{recorder.name} is captured, so it cannot read an array back: a replay runs no Python",
            remedy="Return the array and read it outside, or choose on the device with where.",
        )


def refreshed(produce: Callable[[], Any], undo: Callable[[Any], object] | None = None) -> Any:
    """`produce()`, a number or a tuple of them, for state on the host such as a learning rate or a random offset.

    In a captured function, each replay calls `produce` again and launches with what it gives. What is no number,
    a flag for one, must be the same as in the recording. If `produce` has an effect, `undo` takes its result and
    reverses that, for a replay that is given up.
    """
    recorder = listening.get()
    return recorder.tape.produced(produce, undo) if recorder else produce()
