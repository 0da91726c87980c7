"""Inlines Python functions: binds their arguments, and evaluates their bodies in scopes of their own."""

from __future__ import annotations

import ast
import functools
import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend.constants import is_constant
from kgen.compiler.frontend.flow import Exit
from kgen.compiler.frontend.limits import MAX_CALL_DEPTH
from kgen.compiler.frontend.scopes import Scope, assigned_names, nonlocal_names
from kgen.compiler.frontend.sources import Definition, definition_of
from kgen.compiler.frontend.values import counted
from kgen.errors import CompileError

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_STANDARD_LIBRARY = functools.__file__.removesuffix("c").removesuffix("functools.py")


class Closure:
    """A function to inline. `outer` holds its file and globals, and the variables around it if it has any.

    It is no dataclass, since branches and loops would take one apart as a struct.
    """

    __slots__ = ("defaults", "inliner", "name", "node", "outer")

    def __init__(self, inliner: Inliner, name: str, node: Definition, outer: Scope, defaults: dict[str, Any]) -> None:
        self.inliner, self.name, self.node, self.outer, self.defaults = inliner, name, node, outer, defaults

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.inliner.inline(self, args, keywords)

    def __repr__(self) -> str:
        return f"<function {self.name}>"


class Inliner:
    """Makes closures of functions, and calls them."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._names = evaluator, evaluator.graph, evaluator.names
        self.depth = 0
        self._users_line: list[bool] = []
        """For each call that is being inlined, whether it or some call around it is of a function in a user's file."""
        self._closures: dict[FunctionType, Closure] = {}

    @property
    def keeps_position(self) -> bool:
        """Whether the current code is kgen's own, called from a user's. Errors then point at the user's line."""
        return self._names.current.file.is_kgens and self.depth > 0 and self._users_line[self.depth - 1]

    def closure_of(self, function: FunctionType) -> Closure:
        """The closure of a function that was defined outside the kernel."""
        if function not in self._closures:
            try:
                node, file = definition_of(function)
            except CompileError as error:
                raise CompileError(error.message, error.at or self._graph.at, error.remedy) from None
            guards = self._evaluator.guards
            code = guards.attribute(function, "__code__")
            defaults: dict[str, Any] = {}
            if function.__defaults__:
                positional = code.co_varnames[: code.co_argcount]
                defaults |= zip(positional[::-1], guards.attribute(function, "__defaults__")[::-1], strict=False)
            if function.__kwdefaults__:
                given = guards.attribute(function, "__kwdefaults__")
                defaults |= {name: guards.entry(given, name) for name in given}
            outer = Scope(file, function, None, frozenset())
            self._closures[function] = Closure(self, function.__name__, node, outer, defaults)
        return self._closures[function]

    def define(self, node: Definition) -> Closure:
        """The closure of a function that is defined inside the kernel."""
        spec, evaluate = node.args, self._evaluator.evaluate
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        defaults = dict(zip(names[len(names) - len(spec.defaults) :], map(evaluate, spec.defaults), strict=True))
        defaults |= {a.arg: evaluate(d) for a, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if d}
        return Closure(self, getattr(node, "name", "lambda"), node, self._names.current, defaults)

    def on_Lambda(self, node: ast.Lambda) -> Closure:
        return self.define(node)

    def inline(self, closure: Closure, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Evaluates a call of a closure in place, and gives its result."""
        evaluator, graph, node, outer = self._evaluator, self._graph, closure.node, closure.outer
        graph.step()
        if self.depth >= MAX_CALL_DEPTH:
            graph.fail(
                f"calls are nested more than {MAX_CALL_DEPTH} deep",
                "Every call is inlined, so a recursion must end at compile time, and soon. Use a loop.",
            )
        region = evaluator.flow.open(ast.Return, ast.Raise)
        variables = evaluator.journal.note(self._bind(closure, args, keywords))
        nonlocals = frozenset() if isinstance(node, ast.Lambda) else nonlocal_names(node.body)
        caller, at = self._names.scope, graph.at
        local_names = assigned_names(node).union(variables) - nonlocals
        self._names.scope = Scope(outer.file, outer.function, outer, local_names, variables, nonlocals)
        del self._users_line[self.depth :]
        self._users_line.append(not outer.file.is_kgens or any(self._users_line[-1:]))
        self.depth += 1
        if isinstance(node, ast.Lambda):
            end: Exit | None = Exit(ast.Return(), evaluator.evaluate(node.body))
            evaluator.point_at(node.body)
        elif (end := evaluator.run(node.body)) and isinstance(end.node, ast.stmt):
            evaluator.point_at(end.node)
        elif region.paths:
            evaluator.point_at(node)
        evaluator.flow.close(end)
        self.depth -= 1
        self._names.scope = caller
        if self.depth:
            graph.at = at
        return region.result

    def call_method(self, method: FunctionType, *args: Any) -> Any:
        """Calls an operator or a property of a user's class.

        On constants alone Python runs it, so that it may be any code. Otherwise it is inlined if it can be.
        """
        evaluator = self._evaluator
        if is_constant(args):
            try:
                result = evaluator.python.call(method, *args)
            except CompileError as error:
                if not is_call_outside_kernel(error):
                    raise
            else:
                evaluator.guards.result(method, args, {}, result)
                return result
        return self.closure_of(method)(*args) if self.can_inline(method) else evaluator.python.call(method, *args)

    def can_inline(self, function: FunctionType) -> bool:
        """Whether a function has a source, with only the syntax that a kernel may have."""
        try:
            return self._evaluator.can_evaluate(definition_of(function)[0])
        except CompileError:
            return False

    def _bind(self, closure: Closure, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Matches the arguments of a call to the closure's parameters, as Python does, and gives them by name."""
        spec, name, fail = closure.node.args, closure.name, self._graph.fail
        positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        named = [arg.arg for arg in (*spec.args, *spec.kwonlyargs)]
        variables = dict(zip(positional, args, strict=False))
        if spec.vararg:
            variables[spec.vararg.arg] = args[len(positional) :]
        elif len(args) > len(positional):
            fail(f"{name} takes {counted(len(positional), 'positional argument')}, but is given {len(args)}")
        extra = self._evaluator.journal.note({})
        for key, value in keywords.items():
            if key not in named and not spec.kwarg:
                fail(f"{name} has no argument {key}", f"Its arguments are {', '.join(named)}." if named else None)
            if key in named and key in variables:
                fail(f"{name} is given {key} twice")
            if key in named:
                variables[key] = value
            else:
                extra[key] = value
        if spec.kwarg:
            variables[spec.kwarg.arg] = extra
        for key in (*positional, *named):
            if key not in variables:
                if key not in closure.defaults:
                    fail(f"{name} needs the argument {key}")
                value, is_from_outside = closure.defaults[key], closure.outer.parent is None
                variables[key] = self._names.constant(value, f"the default of {key}") if is_from_outside else value
        return variables


def is_call_outside_kernel(error: CompileError) -> bool:
    """Whether an error says that Python itself called a function of the language, which only inlined code may do."""
    return error.message.endswith("works only inside a kernel")


def is_users(function: object) -> bool:
    """Whether this is a Python function to inline. Those of Python, NumPy and the builder are run instead."""
    if not isinstance(function, FunctionType):
        return False
    module, file = function.__globals__.get("__name__") or "", function.__code__.co_filename
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return not file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return package != "numpy" and not module.startswith((__package__, "namedtuple_"))


def users_method(thing: object, name: str) -> FunctionType | None:
    """The special method `name` that a user wrote for the class of `thing`, or None.

    One that `dataclass` wrote does not count.
    """
    method = getattr(type(thing), name, None)
    if not isinstance(method, FunctionType) or method.__code__.co_filename == "<string>":
        return None
    return method if is_users(method) and not str(method.__module__).startswith("kgen.ir") else None
