"""Has Python itself run code at compile time, within the language's limits on time and size."""

from __future__ import annotations

import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NoReturn

import numpy as np

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.constants import is_constant
from kgen.compiler.frontend.folding import LONGEST_INTEGER
from kgen.compiler.frontend.guards import Guards
from kgen.compiler.frontend.inlining import users_method
from kgen.compiler.frontend.limits import MAX_PYTHON_LINES, MAX_TEXT, MAX_UNROLL
from kgen.compiler.frontend.result_sizes import is_too_large
from kgen.compiler.frontend.scopes import Names
from kgen.compiler.frontend.values import FString, Value, describe
from kgen.errors import Error
from kgen.interrupts import is_from_signal_handler
from kgen.source import is_library_file

_LOOKS_ONLY = (bool, len, isinstance, issubclass, getattr, hasattr, operator.getitem, range, slice, type)
"""The functions that take the same time however much their arguments hold, and that make nothing large."""
_LEAVE_CLASSES_ALONE = (isinstance, type, print, object.__setattr__)
"""The functions whose results do not depend on the methods of their arguments, so that they need no guard."""
_ASKED_BY_BUILT_INS = (
    "__iter__", "__reversed__", "__getitem__", "__len__", "__bool__", "__index__", "__int__", "__float__", "__floor__",
    "__ceil__", "__trunc__", "__str__", "__repr__", "__format__", "__hash__", "__eq__", "__lt__", "__gt__",
)  # fmt: skip
"""The special methods that Python calls for a built-in function, where the evaluator does not see it."""
_WRITABLE_TYPES: tuple[type, ...] = (
    list,
    type({}.values()),
    type({}.items()),
    type(OrderedDict[Any, Any]().values()),
    type(OrderedDict[Any, Any]().items()),
)
_ITEMS_A_STEP = 64
"""Python goes through about this many items in the time that the front end takes for one operation."""
_ELEMENTS_AN_ITEM = 16
"""NumPy goes through about this many elements in the time that Python takes for one item."""
_OWN_PACKAGES = ("builtins", "kgen", "numpy")
_PURE_PACKAGES = (*_OWN_PACKAGES, "math", "_operator", "functools", "_functools")
"""The packages whose functions, but for `print`, are taken to change nothing."""
_SAFE_OWNERS = (str, bytes, int, float, tuple, frozenset, range, np.generic, list, dict, set)
"""The types whose objects either never change, or change only where the journal sees it."""


class Restart(BaseException):
    """Unwinds the evaluator to a point from which it tries again. No `except Exception` of a user's can catch it."""


class _OutOfLines(BaseException):
    """Python has run more lines than it may."""


class Python:
    """Makes calls that are not inlined. What goes wrong in one is an error in the kernel, at the current line."""

    def __init__(self, graph: BodyGraph, names: Names, guards: Guards) -> None:
        self._graph, self._names, self._guards = graph, names, guards
        self._lines = 0
        self.unseen_effects = 0
        """How many calls may have changed something that the journal does not watch, such as a deque or a seed."""

    def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Has Python run `function(*args, **keywords)`. An iterator comes back as a tuple of all its items."""
        graph, at, tracer = self._graph, self._graph.at, sys.gettrace()
        looks_only = any(function is each for each in _LOOKS_ONLY)
        self.unseen_effects += _may_act_unseen(function)
        try:
            if not looks_only:
                self._check_arguments(function, args, keywords)
            if _may_run_lines(function, args):
                sys.settrace(self._on_call)
            result = _listed(function, *args, **keywords)
        except _OutOfLines:
            graph.at = at
            remedy = "Work it out before the call, and pass the result as a constant."
            graph.fail(f"this runs more than {MAX_PYTHON_LINES:,} lines of Python at compile time", remedy)
        except Error as error:
            error.at = error.at or at
            raise
        except RecursionError:
            raise
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            graph.at = at
            self._refuse(error, args)
        finally:
            if sys.gettrace() is not tracer:
                sys.settrace(tracer)
        if not looks_only:
            self.check_size(result)
        if _asks_a_constant(function, args) and (isinstance(result, list) or is_constant(result)):
            self._guards.result(_listed, (function, *args), keywords, result)
        return result

    def _refuse(self, error: Exception, args: tuple[Any, ...]) -> NoReturn:
        if any(isinstance(arg, FString) for arg in args):
            remedy = "Use it as the message of an assert, or in kg.debug_print."
            self._graph.fail("an f-string of a run-time value is no string at compile time", remedy)
        self._graph.fail(f"{type(error).__name__}: {error}")

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        """The trace function: it counts the lines of all code but kgen's own."""
        if event == "call" and is_library_file(frame.f_code.co_filename):
            return None
        self._lines += 1
        if self._lines > MAX_PYTHON_LINES:
            raise _OutOfLines
        return self._on_call

    def _check_arguments(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Refuses a call that would take too long or make too much, as far as its arguments show that."""
        leaves = structs.leaves([*args, *keywords.values()])
        self._count_items(len(leaves))
        # A built-in function may go through all of an iterable, and one of the user's may be endless.
        is_consumer = function is not iter and _is_built_in(function)
        for leaf in leaves:
            # `zip` ends with its shortest sequence, and the length of its result is checked.
            if isinstance(leaf, range) and function is not zip:
                self.check_length(len(leaf[: MAX_UNROLL + 1]))
                self._count_items(len(leaf))
            elif isinstance(leaf, np.ndarray):
                self._count_items(leaf.size // _ELEMENTS_AN_ITEM)
            elif is_consumer and isinstance(leaf, Iterable) and _is_foreign(leaf):
                self.items(leaf)
        if is_too_large(function, args, keywords):
            self._refuse_size()

    def _count_items(self, count: int) -> None:
        """Counts Python's going through so many items against the limit on a kernel's size."""
        for _ in range(count // _ITEMS_A_STEP):
            self._graph.step()

    def check_size(self, thing: object) -> None:
        """Refuses a sequence, string, array or integer that is beyond the limits."""
        if isinstance(thing, tuple | list | dict | set | frozenset):
            self.check_length(len(thing))
        elif isinstance(thing, int) and thing.bit_length() > LONGEST_INTEGER:
            self._graph.fail("this number is too large to work out at compile time")
        elif (isinstance(thing, str | bytes | bytearray) and len(thing) > MAX_TEXT) or (
            isinstance(thing, np.ndarray) and thing.size > MAX_TEXT
        ):
            self._refuse_size()

    def _refuse_size(self) -> NoReturn:
        remedy = "Work it out before the call, and pass it as an array or a constant."
        self._graph.fail("this is evaluated at compile time, and is too large for that", remedy)

    def check_length(self, length: int) -> None:
        """Refuses more rounds or items than a compile-time loop or sequence may have."""
        if length > MAX_UNROLL:
            self._graph.fail(
                f"this is evaluated at compile time, and has more than {MAX_UNROLL:,} rounds or items",
                "Put the work on an axis, or in a range whose counter is not needed at compile time.",
            )

    def items(self, thing: Any) -> tuple[Any, ...]:
        """All the items of a sequence that is known at compile time."""
        if not isinstance(thing, Iterable):
            remedy = "An axis needs no loop: index with it, or reduce over it." if isinstance(thing, Value) else None
            self._graph.fail(f"{describe(thing)} is not a sequence", remedy)
        if type(thing) in (tuple, list):
            self.check_length(len(thing))  # type: ignore[arg-type]
            return tuple(map(self._names.available, thing))
        return tuple(map(self._names.available, self.call(iter, thing)))

    def iterate(self, thing: Any) -> Iterator[Any]:
        """The items of a sequence. Those that a loop could overwrite are read only as they are asked for."""
        if not is_writable(thing):
            yield from self.items(thing)
            return
        self.check_length(len(thing))
        try:
            yield from map(self._names.available, thing)
        except RecursionError:
            raise
        except RuntimeError as error:  # A dict has gained or lost keys.
            self._refuse(error, ())


def is_writable(thing: Any) -> bool:
    """Whether this is a list or a view of a dict's values, whose items may be overwritten during a loop over it."""
    return type(thing) in _WRITABLE_TYPES


def _listed(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The result of a call. An iterator becomes a tuple of its items, which ends one past the limit."""
    result = function(*args, **keywords)
    return tuple(itertools.islice(result, MAX_UNROLL + 1)) if isinstance(result, Iterator) else result


def _asks_a_constant(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a built-in call on constants runs a user's method, and so may give another answer later."""
    if function is getattr or function is hasattr:
        return is_constant(args)
    if not _is_built_in(function) or any(function is each for each in _LEAVE_CLASSES_ALONE):
        return False
    has_own_methods = any(users_method(arg, name) for arg in filter(_is_foreign, args) for name in _ASKED_BY_BUILT_INS)
    return has_own_methods and is_constant((function, args))


def _may_act_unseen(function: Callable[..., Any]) -> bool:
    """Whether calling a function twice may differ from calling it once, in a way that the journal would miss."""
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType | type):
        return not isinstance(owner, _SAFE_OWNERS)
    package = (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
    return function is print or not (isinstance(function, type) or package in _PURE_PACKAGES)


def _may_run_lines(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a call may run Python code from outside kgen. Tracing slows all code, so other calls go without."""
    return not _is_built_in(function) or any(map(_is_foreign, args))


def _is_built_in(function: Callable[..., Any]) -> bool:
    return isinstance(function, BuiltinFunctionType) or getattr(function, "__module__", "") == "builtins"


def _is_foreign(thing: object) -> bool:
    """Whether an object's class comes from somewhere other than Python, NumPy or kgen."""
    return str(type(thing).__module__).partition(".")[0] not in _OWN_PACKAGES
