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
    """While one is active, nothing reaches a device: calls, new arrays and uploads all come here."""

    is_open: bool
    """False once its function has returned."""
    sources: list[str]
    """The deferred ops that the next call computes too. An empty string last says that it computes nothing else."""

    @abstractmethod
    def call(self, kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        """Stands for `kernel(*args, **constants)`."""

    @abstractmethod
    def allocate(self, layout: Layout) -> Array: ...

    @abstractmethod
    def upload(self, elements: Host, layout: Layout) -> Array: ...

    @abstractmethod
    def refuse_read_back(self) -> NoReturn: ...

    @abstractmethod
    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any: ...

    @abstractmethod
    def note_access(self, holder: Any, key: str, is_store: bool = False) -> None: ...

    @abstractmethod
    def source(self, kernel: str) -> str:
        """Names the op that is running, or else `kernel`, with the user's line."""


tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def refuse_read_back() -> None:
    if active := tracer.get():
        active.refuse_read_back()


def refreshed(produce: Callable[[], Any], undo: Callable[[Any], object] | None = None) -> Any:
    """Gives `produce()`, a number or a tuple of them, for state on the host such as the offset of a random stream.

    In a captured function, each replay calls `produce` again and launches with what it gives. What is no number,
    a flag for one, must be the same as in the recording. If `produce` has an effect, `undo` takes its result and
    reverses that, for a replay that is given up.
    """
    active = tracer.get()
    return active.refreshed(produce, undo) if active else produce()


def note_access(holder: Any, key: str, is_store: bool = False) -> None:
    """Says that kgen is about to read or set an attribute or an item, which a recording must then watch."""
    if active := tracer.get():
        active.note_access(holder, key, is_store)
