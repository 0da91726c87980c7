"""Names: the scopes of the functions that are being inlined, and what lies outside them."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from kgen.compiler.frontend.axes import UNNAMED_AXIS
from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.constants import constant_key
from kgen.compiler.frontend.guards import MISSING, Guards
from kgen.compiler.frontend.journal import Journal
from kgen.compiler.frontend.sources import File
from kgen.compiler.frontend.tensors import UNNAMED_TENSOR
from kgen.compiler.frontend.values import TensorValue, Value
from kgen.errors import CompileError

FLAG_ENDING = " is assigned"
_MOST_NAMED_ITEMS = 32
"""The items of a longer sequence get no names, so that assigning it takes constant time."""


@dataclass(eq=False, slots=True)
class Scope:
    """The variables of one call or comprehension.

    `function` is the Python function whose globals and closure lie outside the outermost scope.
    """

    file: File
    function: FunctionType
    parent: Scope | None
    local_names: frozenset[str]
    variables: dict[str, Any] = field(default_factory=dict)
    nonlocals: frozenset[str] = frozenset()
    is_comprehension: bool = False


@dataclass(eq=False, slots=True)
class Unavailable:
    """Stands in for the value of a variable that has none after a run-time loop or branch. Reading it is an error."""

    error: CompileError
    provide: Callable[[], None] = lambda: None
    """Asks for the loop to be built in a way that gives the variable a value. If there is one, it does not return."""


class Names:
    """Reads and binds names in the current scope. What comes from outside the kernel is a guarded constant."""

    def __init__(self, graph: BodyGraph, journal: Journal, guards: Guards) -> None:
        self._graph, self._journal, self._guards = graph, journal, guards
        self.scope: Scope | None = None
        self._constants: dict[int, object] = {}

    @property
    def current(self) -> Scope:
        assert self.scope is not None, "no function is being evaluated"
        return self.scope

    def available(self, value: Any) -> Any:
        """Checks that the value of a variable or an item is not `Unavailable`, and gives it back."""
        if type(value) is Unavailable:
            value.provide()
            raise CompileError(value.error.message, value.error.at or self._graph.at, value.error.remedy)
        return value

    def bind(self, name: str, value: object) -> None:
        """Assigns `name = value`."""
        scope: Scope | None = self.current
        if name in self.current.nonlocals:
            scope = self.current.parent
            while scope and name not in scope.local_names:
                scope = scope.parent
        if scope is None:
            self._graph.fail(f"{name} belongs to a function outside the kernel, so it cannot be assigned")
        self._journal.write(scope.variables, name, value)
        if flag_of(name) in scope.variables:
            self._journal.write(scope.variables, flag_of(name), True)

    def look_up(self, name: str) -> Any:
        """What a name stands for, by Python's rules."""
        scope = self.scope
        while scope:
            if name in scope.variables:
                return self.available(scope.variables[name])
            if name in scope.local_names:
                self._graph.fail(f"{name} is read before it is assigned")
            scope = scope.parent
        function = self.current.function
        if name in (free := function.__code__.co_freevars):
            value = self._guards.cell((function.__closure__ or ())[free.index(name)])
        elif (value := self._guards.entry(function.__globals__, name)) is MISSING and hasattr(builtins, name):
            return getattr(builtins, name)
        if value is MISSING:
            self._graph.fail(f"{name} is not defined")
        return self.constant(value, name)

    def constant(self, value: Any, name: str) -> Any:
        """Checks that a value from outside the kernel is immutable, and gives it back."""
        if id(value) not in self._constants:
            try:
                constant_key(value, name)
            except CompileError as error:
                self._graph.fail(error.message, error.remedy)
            self._constants[id(value)] = value
        return value


def flag_of(name: str) -> str:
    """The hidden variable that tells which elements have a value for a variable. With none, they all do."""
    return name + FLAG_ENDING


def name_after(thing: Any, name: str) -> None:
    """Gives a variable's name to the node, axis or tensor in it that has none yet, for messages and for shaders."""
    if name == "_":
        return
    if isinstance(thing, Value):
        if thing.axis and thing.axis.name == UNNAMED_AXIS:
            thing.axis.name = name
        if thing.node and not thing.node.name:
            thing.node.name = name
    elif isinstance(thing, TensorValue):
        if thing.tensor.name == UNNAMED_TENSOR and thing.tensor in thing.builder.tensors.made:
            thing.tensor.name = name
    elif isinstance(thing, tuple | list) and len(thing) <= _MOST_NAMED_ITEMS:
        for number, item in enumerate(thing):
            if not isinstance(item, tuple | list):
                name_after(item, f"{name}{number}")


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
    """The names that the statements of a function declare `nonlocal`."""
    return frozenset(name for node in body if isinstance(node, ast.Nonlocal) for name in node.names)
