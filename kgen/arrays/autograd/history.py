"""Where the content of a tracked storage came from."""

from __future__ import annotations

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from kgen.runtime.scopes import Scopes

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.runtime.layout import Layout

tracking: ContextVar[bool] = ContextVar("tracking", default=True)
_scopes = Scopes(tracking)
_numbers = itertools.count()
_Function = TypeVar("_Function", bound=Callable[..., Any])


class no_grad:
    """In this block, or in a function that it decorates, nothing is recorded for gradients. It holds for one thread."""

    def __init__(self) -> None:
        """One object may be entered any number of times, from any thread."""

    def __enter__(self) -> None:
        _scopes.enter(False)

    __exit__ = _scopes.exit

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def untracked(*args: Any, **keywords: Any) -> Any:
            with no_grad():
                return function(*args, **keywords)

        @functools.wraps(function)
        def stepwise(*args: Any, **keywords: Any) -> Any:
            """The caller's own code, between the items, is tracked as before."""
            generator = function(*args, **keywords)
            resume, value = generator.send, None
            while True:
                try:
                    with no_grad():
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

        return cast(_Function, stepwise if inspect.isgeneratorfunction(function) else untracked)


class Origin(NamedTuple):
    """One of the results of a step."""

    step: Step
    position: int


class Edge(NamedTuple):
    """An array as a step read it."""

    origin: Origin
    layout: Layout


class Piece(NamedTuple):
    """The gradient of such an array. If `is_owned`, nothing else holds its memory."""

    edge: Edge
    gradient: Array
    is_owned: bool = False


class Step(ABC):
    """Steps are numbered in the order that they ran, so each comes after all that it read."""

    def __init__(self) -> None:
        self.number = next_number()

    @abstractmethod
    def pull(self, pieces: dict[int, list[Piece]]) -> Iterable[Piece]:
        """From the gradients of views of its results, by position, those of what it read."""

    def release(self) -> None:  # noqa: B027
        """Drops the arrays that it saved."""


def next_number() -> int:
    """Greater than that of every step so far."""
    return next(_numbers)


def edge_of(array: Array) -> Edge | None:
    origin = array._stored().origin
    return Edge(origin, array._layout) if origin and not array._is_detached and array.dtype.kind == "f" else None


def is_recorded(operands: Sequence[object]) -> bool:
    """Whether work on these would leave a history."""
    for operand in operands:
        if getattr(operand, "requires_grad", False):
            return tracking.get()
    return False
