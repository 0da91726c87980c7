"""The hook by which `kg.capture` and `kg.compile` take over a function's kernel calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.arrays.conversion import Host
    from kgen.arrays.kernels import Kernel
    from kgen.runtime.layout import Layout


class Tracer(ABC):
    """The receiver of all work on arrays while a function is recorded. Nothing then reaches a device.

    `tracing/recorder.py` implements it.
    """

    is_open: bool
    """False once its function has returned."""
    sources: list[str]
    """The names and lines of the deferred ops that the next call computes, for a profile.

    The op that makes the call is added to them, unless they end with an empty string.
    """

    @abstractmethod
    def call(self, kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        """Takes the place of `kernel(*args, **constants)`."""

    @abstractmethod
    def allocate(self, layout: Layout) -> Array:
        """Makes an array with any content."""

    @abstractmethod
    def upload(self, elements: Host, layout: Layout) -> Array:
        """Makes an array that will hold these elements."""

    @abstractmethod
    def refuse_read_back(self) -> NoReturn:
        """Raises the error for a function that needs the content of an array."""

    @abstractmethod
    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        """Takes the place of the function `refreshed`, below."""

    @abstractmethod
    def note_access(self, holder: Any, key: str | int, is_store: bool = False) -> None:
        """Takes the place of the function `note_access`, below."""

    @abstractmethod
    def source(self, kernel: str) -> str:
        """Names the op that is running, or else `kernel`, with the user's line."""


tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def refuse_read_back() -> None:
    """Raises if a function is being recorded, since its arrays have no content."""
    if active := tracer.get():
        active.refuse_read_back()


def refreshed(produce: Callable[[], Any], undo: Callable[[Any], object] | None = None) -> Any:
    """Gives `produce()`, a number or a tuple of them, for state on the host such as the offset of a random stream.

    In a captured function, each replay calls `produce` again and launches with what it gives. A part that is no number,
    such as a flag, must be the same as in the recording. If `produce` has an effect, `undo` takes its result and
    reverses that, for a replay that is given up.
    """
    active = tracer.get()
    return active.refreshed(produce, undo) if active else produce()


def note_access(holder: Any, key: str | int, is_store: bool = False) -> None:
    """Says that kgen is about to read or set an attribute or an item, which a recording must then watch."""
    if active := tracer.get():
        active.note_access(holder, key, is_store)
