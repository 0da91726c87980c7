"""Sets context variables for a call or a `with` block, and sets them back even if a signal handler raises.

`token = variable.set(value)` before a `try` is not enough, since a handler may run just after `set`. Nor is an
`__exit__` that is written in Python, since one may run just as it starts. See `kgen.interrupts`.
"""

import io
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


def call_with(
    variable: ContextVar[_Value], value: _Value, function: Callable[..., _Result], /, *args: Any, **keywords: Any
) -> _Result:
    """Calls `function` while `variable` holds `value`."""
    before = variable.get()
    try:
        variable.set(value)
        return function(*args, **keywords)
    finally:
        variable.set(before)


class Scopes(Generic[_Value]):
    """The `with` blocks that set one context variable.

    A context manager calls `enter`, and has `exit` as its `__exit__`:

        class no_grad:
            def __enter__(self):
                _scopes.enter(False)

            __exit__ = _scopes.exit
    """

    def __init__(self, variable: ContextVar[_Value]) -> None:
        self._variable = variable
        self._undo: ContextVar[tuple[Callable[[], object], ...]] = ContextVar(f"undo {variable.name}", default=())
        self.exit = _built_in_exit(self._undo.get)
        """Leaves the innermost block."""

    def enter(self, value: _Value, after_exit: Callable[[], object] | None = None) -> None:
        """Opens a block. This must be the last thing that `__enter__` does."""
        variable, undo = self._variable, self._undo
        before, outer = variable.get(), undo.get()
        steps: list[Callable[[], object]] = [partial(variable.set, before), partial(undo.set, outer)]
        if after_exit:
            steps.append(after_exit)
        try:
            undo.set(tuple(steps))
            variable.set(value)
        except BaseException:
            try:
                variable.set(before)
            finally:
                undo.set(outer)
            raise


def _built_in_exit(get_steps: Callable[[], tuple[Callable[[], object], ...]]) -> Callable[..., None]:
    """Makes an `__exit__` that calls each of `get_steps()`, out of built-in functions alone.

    A signal handler can run as a Python function starts, and would then skip the whole of it. Otherwise it is just:

        def __exit__(*_):
            for step in get_steps():
                step()
    """
    steps_of_each_exit = iter(get_steps, None)
    calls_of_each_exit = map(partial(map, operator.call), steps_of_each_exit)
    # An empty deque runs through the calls. It is false, so it swallows no exception.
    exits: Iterator[object] = map(partial(deque, maxlen=0), calls_of_each_exit)
    # A file's `__exit__` is the one built-in that ignores its arguments and calls something else: its `close`.
    file: Any = io.IOBase()
    file.close = exits.__next__
    built_in: Callable[..., None] = file.__exit__
    return built_in
