"""The hooks by which `kg.capture` and `kg.compile` hear of a function's kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from kgen.errors import DeviceError

listening: ContextVar[Any] = ContextVar("listening", default=None)
"""The recorder of the captured function that is running."""

recorder: ContextVar[Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None] = ContextVar("recorder", default=None)
"""While a function is exported, takes a kernel, its arguments and its constants in place of the call."""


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
