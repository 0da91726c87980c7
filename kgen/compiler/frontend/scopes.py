"""The state of the evaluator: variables, and a journal of the changes that a run-time loop makes to them."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import MISSING, Guards, constant_key
from kgen.compiler.frontend.sources import File
from kgen.errors import CompileError, Source

Container = dict[Any, Any] | list[Any]


@dataclass(eq=False, slots=True)
class Scope:
    """`function` is the Python function whose globals and closure lie outside the outermost scope."""

    file: File
    function: FunctionType
    parent: Scope | None
    local_names: frozenset[str]
    variables: dict[str, Any] = field(default_factory=dict)
    nonlocals: frozenset[str] = frozenset()
    is_comprehension: bool = False


@dataclass(eq=False, slots=True)
class Unavailable:
    """Stands in a variable that a run-time loop cannot carry. That is an error only if the variable is read."""

    error: CompileError
    unroll: Callable[[], None]


class State:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.guards = builder, Guards()
        self.scope: Scope
        self.journal: list[tuple[Container, Any, Any, Source | None]] = []
        """Each write while a run-time loop was open: the place, its old contents, and the source."""
        self.loop_starts: list[int] = []
        """For each open run-time loop, how many containers there were before it."""
        self._immutables: dict[int, object] = {}
        self._births: dict[int, tuple[int, object]] = {}

    def note(self, thing: Any) -> Any:
        """Records when a list, dict or set first appeared, so that a loop can tell its own from those outside."""
        if self.loop_starts and isinstance(thing, list | dict | set):
            self._births.setdefault(id(thing), (len(self._births), thing))
        return thing

    def open_loop(self) -> None:
        self.loop_starts.append(len(self._births))

    def is_outside_loop(self, container: object) -> bool:
        return bool(self.loop_starts) and self._births.get(id(container), (-1,))[0] < self.loop_starts[-1]

    def write(self, container: Container, key: Any, value: object) -> None:
        if self.loop_starts:
            old = container[key] if isinstance(container, list) else container.get(key, MISSING)
            self.journal.append((container, key, old, self.builder.at))
        container[key] = value

    def rewind(self, mark: int) -> None:
        """Takes back what the innermost loop wrote to containers outside it."""
        while len(self.journal) > mark:
            container, key, old, _ = self.journal.pop()
            if self.is_outside_loop(container):
                container[key] = old
                if old is MISSING:
                    del container[key]

    def available(self, value: Any) -> Any:
        if type(value) is Unavailable:
            value.unroll()
            raise CompileError(value.error.message, value.error.at or self.builder.at, value.error.remedy)
        return value

    def home_of(self, name: str) -> dict[str, Any]:
        """The variables that an assignment to `name` goes into."""
        if name not in self.scope.nonlocals:
            return self.scope.variables
        scope = self.scope.parent
        while scope and name not in scope.local_names:
            scope = scope.parent
        if scope is None:
            self.builder.fail(f"{name} belongs to a function outside the kernel, so it cannot be assigned")
        return scope.variables

    def look_up(self, name: str) -> Any:
        scope: Scope | None = self.scope
        while scope:
            if name in scope.variables:
                return self.available(scope.variables[name])
            if name in scope.local_names:
                self.builder.fail(f"{name} is read before it is assigned")
            scope = scope.parent
        function = self.scope.function
        if name in (free := function.__code__.co_freevars):
            value = self.guards.cell((function.__closure__ or ())[free.index(name)])
        elif (value := self.guards.entry(function.__globals__, name)) is MISSING:
            value = getattr(builtins, name, MISSING)
            if value is not MISSING:
                return value
        if value is MISSING:
            self.builder.fail(f"{name} is not defined")
        return self.immutable(value, name)

    def immutable(self, value: Any, name: str) -> Any:
        if id(value) not in self._immutables:
            try:
                constant_key(value, name)
            except CompileError as error:
                self.builder.fail(error.message, error.remedy)
            self._immutables[id(value)] = value
        return value


@functools.lru_cache(maxsize=512)
def assigned_names(node: ast.AST) -> frozenset[str]:
    """The names that the body of a function or loop binds, less those of the functions and comprehensions in it."""
    body = getattr(node, "body", [])
    names: set[str] = set()
    pending: list[ast.AST] = [*body] if isinstance(body, list) else [body]
    while pending:
        top = pending.pop()
        if isinstance(top, ast.Name) and not isinstance(top.ctx, ast.Load):
            names.add(top.id)
        elif isinstance(top, ast.FunctionDef):
            names.add(top.name)
        elif not isinstance(top, ast.Lambda | ast.comprehension):
            pending += ast.iter_child_nodes(top)
    return frozenset(names)


def nonlocal_names(body: Iterable[ast.stmt]) -> frozenset[str]:
    return frozenset(name for node in body if isinstance(node, ast.Nonlocal) for name in node.names)
