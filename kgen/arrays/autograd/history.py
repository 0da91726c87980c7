"""The history of tracked arrays: where the content of each storage came from, and the gradient mode."""

from __future__ import annotations

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from kgen.errors import CallGradientError
from kgen.runtime.launch.calls import overlap
from kgen.runtime.scopes import Scopes, call_with

if TYPE_CHECKING:
    from kgen.arrays.array import Array
    from kgen.runtime.layout import Layout

tracking: ContextVar[bool] = ContextVar("tracking", default=True)
"""Whether calls on tracked arrays are recorded."""
_scopes = Scopes(tracking)
_numbers = itertools.count()
_Function = TypeVar("_Function", bound=Callable[..., Any])


class no_grad:
    """A `with` block or a decorator in which nothing is recorded for gradients. It holds for one thread."""

    def __init__(self) -> None:
        """One object may be entered any number of times, from any thread."""

    def __enter__(self) -> None:
        _scopes.enter(False)

    __exit__ = _scopes.exit

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def untracked(*args: Any, **keywords: Any) -> Any:
            return call_with(tracking, False, function, *args, **keywords)

        @functools.wraps(function)
        def stepwise(*args: Any, **keywords: Any) -> Any:
            """Stands for a generator function. The caller's own code, between the items, is tracked as before."""
            generator = function(*args, **keywords)
            resume, value = generator.send, None
            while True:
                try:
                    item = call_with(tracking, False, resume, value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

        return cast(_Function, stepwise if inspect.isgeneratorfunction(function) else untracked)


class Origin(NamedTuple):
    """Where the content of a storage came from: one of the results of a step."""

    step: HistoryStep
    position: int


class Edge(NamedTuple):
    """An array as a step read it: the origin of its storage at that time, and its view of that."""

    origin: Origin
    layout: Layout


class GradientPiece(NamedTuple):
    """A part of a gradient: that of the array at `edge`. If `is_owned`, nothing else holds its memory."""

    edge: Edge
    gradient: Array
    is_owned: bool = False


class HistoryStep(ABC):
    """One thing that happened to tracked arrays, such as a kernel call or a write.

    Steps are numbered in the order that they ran, so each comes after all that it read.
    """

    def __init__(self) -> None:
        self.number = next_number()

    @abstractmethod
    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> Iterable[GradientPiece]:
        """Turns the gradients of its results, which are listed by position, into those of what it read."""

    def release(self) -> None:  # noqa: B027
        """Drops the arrays that it saved."""


class _UnrecordedWrite(HistoryStep):
    """A tracked storage after a write that was not recorded. `region` is where, or None if that may be anywhere.

    The history no longer describes those elements, so no gradient may pass through them. The write itself is harmless:
    it may only add up losses for a log.
    """

    def __init__(self, before: Origin, region: Layout | None) -> None:
        super().__init__()
        self.before, self.region = before, region

    def propagate(self, pieces: dict[int, list[GradientPiece]]) -> Iterator[GradientPiece]:
        for edge, gradient, is_owned in pieces[0]:
            if self.region is None or overlap(self.region.phantom(), edge.layout.phantom()):
                what = f"an array of {edge.layout.dtype}{list(edge.layout.shape)}"
                message = f"backward passes through {what} that was overwritten through a detached view or in no_grad"
                raise CallGradientError(message, remedy="Write to the tracked array itself, or to a copy.")
            yield GradientPiece(Edge(self.before, edge.layout), gradient, is_owned)


def after_unrecorded_write(origin: Origin, region: Layout | None) -> Origin:
    """Gives the origin of a tracked storage after an unrecorded write to `region`. A run of such writes is one step."""
    step = origin.step
    if not isinstance(step, _UnrecordedWrite):
        return Origin(_UnrecordedWrite(origin, region), 0)
    return origin if step.region is region else Origin(_UnrecordedWrite(step.before, None), 0)


def next_number() -> int:
    """Gives a number that is greater than that of every step so far."""
    return next(_numbers)


def edge_of(array: Array) -> Edge | None:
    """Gives the edge by which a step would read `array` now, or None if no gradient flows through that."""
    origin = array._stored().origin
    return Edge(origin, array._layout) if origin and not array._is_detached and array.dtype.kind == "f" else None


def is_recorded(operands: Sequence[object]) -> bool:
    """Whether work on these would leave a history."""
    for operand in operands:
        if getattr(operand, "requires_grad", False):
            return tracking.get()
    return False
