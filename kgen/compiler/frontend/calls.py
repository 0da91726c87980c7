"""Evaluates calls: of the language's functions, of Python functions, which are inlined, and of built-in ones."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from kgen import language
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.expressions import NUMERIC, RUN_TIME, Expressions
from kgen.compiler.frontend.limits import MAX_CALL_DEPTH
from kgen.compiler.frontend.scopes import Scope, assigned_names, nonlocal_names
from kgen.compiler.frontend.sources import Definition, definition_of
from kgen.compiler.frontend.values import Round, TensorValue, Value, counted, describe
from kgen.errors import CompileError
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import REDUCTIONS
from kgen.ir.types import DType

_LANGUAGE = {f: name for name in language.__all__ if isinstance(f := getattr(language, name), FunctionType)}
_TAKE_FUNCTIONS = (map, filter, sorted, min, max, functools.reduce, functools.partial, itertools.accumulate)
_MUTATORS = frozenset(
    "add append clear discard extend insert pop popitem remove reverse setdefault sort update __setitem__".split()  # noqa: SIM905
)
_signature = functools.cache(inspect.signature)


@dataclass(eq=False, slots=True)
class Closure:
    """A function to inline. `outer` holds its file and globals, and the variables around it if it has any."""

    calls: Calls
    name: str
    node: Definition
    outer: Scope
    defaults: dict[str, Any]

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.calls.inline(self, args, keywords)

    def __repr__(self) -> str:
        return f"<function {self.name}>"


class Calls(Expressions):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.call_depth = 0
        self.inlined: list[object] = []
        """The kernels and caches that were called."""
        self._closures: dict[FunctionType, Closure] = {}

    def run_body(self, body: list[ast.stmt]) -> Any:
        raise NotImplementedError

    def closure_of(self, function: FunctionType) -> Closure:
        if function not in self._closures:
            try:
                node, file = definition_of(function)
            except CompileError as error:
                raise CompileError(error.message, error.at or self.builder.at, error.remedy) from None
            code = self.guards.attribute(function, "__code__")
            given = function.__defaults__ and self.guards.attribute(function, "__defaults__")
            defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (given or ())[::-1], strict=False))
            defaults |= (function.__kwdefaults__ and self.guards.attribute(function, "__kwdefaults__")) or {}
            outer = Scope(file, function, None, frozenset())
            self._closures[function] = Closure(self, function.__name__, node, outer, defaults)
        return self._closures[function]

    def define(self, node: Definition) -> Closure:
        spec = node.args
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        defaults = dict(zip(names[len(names) - len(spec.defaults) :], map(self.evaluate, spec.defaults), strict=True))
        defaults |= {a.arg: self.evaluate(d) for a, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if d}
        return Closure(self, getattr(node, "name", "lambda"), node, self.scope, defaults)

    def _on_Lambda(self, node: ast.Lambda) -> Closure:
        return self.define(node)

    def inline(self, closure: Closure, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        builder, node, outer = self.builder, closure.node, closure.outer
        builder.step()
        if self.call_depth >= MAX_CALL_DEPTH:
            builder.fail(
                f"calls are nested more than {MAX_CALL_DEPTH} deep",
                "Every call is inlined, so a recursion must end at compile time, and soon. Use a loop.",
            )
        variables = self.note(self._bind(closure, args, keywords))
        nonlocals = frozenset() if isinstance(node, ast.Lambda) else nonlocal_names(node.body)
        caller, at = getattr(self, "scope", outer), builder.at
        local_names = assigned_names(node).union(variables) - nonlocals
        self.scope = Scope(outer.file, outer.function, outer, local_names, variables, nonlocals)
        self.call_depth += 1
        result = self.evaluate(node.body) if isinstance(node, ast.Lambda) else self.run_body(node.body)
        if isinstance(node, ast.Lambda):
            self.point_at(node.body)
        self.call_depth -= 1
        self.scope = caller
        if self.call_depth:
            builder.at = at
        return result

    def _bind(self, closure: Closure, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        spec, name, fail = closure.node.args, closure.name, self.builder.fail
        positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        named = [arg.arg for arg in (*spec.args, *spec.kwonlyargs)]
        variables = dict(zip(positional, args, strict=False))
        if spec.vararg:
            variables[spec.vararg.arg] = args[len(positional) :]
        elif len(args) > len(positional):
            fail(f"{name} takes {counted(len(positional), 'positional argument')}, but is given {len(args)}")
        extra = self.note({})
        for key, value in keywords.items():
            if key not in named and not spec.kwarg:
                fail(f"{name} has no argument {key}", f"Its arguments are {', '.join(named)}." if named else None)
            if key in named and key in variables:
                fail(f"{name} is given {key} twice")
            (variables if key in named else extra)[key] = value
        if spec.kwarg:
            variables[spec.kwarg.arg] = extra
        for key in (*positional, *named):
            if key not in variables:
                if key not in closure.defaults:
                    fail(f"{name} needs the argument {key}")
                value, is_real = closure.defaults[key], closure.outer.parent is None
                variables[key] = self.immutable(value, f"the default of {key}") if is_real else value
        return variables

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args, keywords = self.spread(node.args), {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            self.point_at(keyword.value)
            for key, item in ({keyword.arg: value} if keyword.arg else self.python(dict, value)).items():
                if key in keywords:
                    self.builder.fail(f"the argument {key} is given twice")
                keywords[key] = item
        self.point_at(node)
        return args, keywords

    def _on_Call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        args, keywords = self.arguments(node)
        return self.call(function, *args, **keywords)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        builder = self.builder
        if isinstance(function, Closure):
            return self.inline(function, args, keywords)
        if isinstance(function, FunctionType):
            if function in _LANGUAGE:
                return self._call_language(function, args, keywords)
            if vars(sys.modules["kgen"]).get(name := function.__name__, False) is function:
                builder.fail(f"kg.{name} cannot be used in a kernel", "Do it outside the kernel.")
            if _is_users(function):
                return self.inline(self.closure_of(function), args, keywords)
        elif isinstance(function, DType):
            builder.fail(f"kg.{function} is a type, and cannot be called", f"Convert with kg.cast(x, kg.{function}).")
        elif not callable(function):
            builder.fail(f"{describe(function)} cannot be called")
        elif inner := _inner_function(function):
            self.inlined.append(function)
            return self.call(inner, *args, **keywords)
        elif isinstance(function, functools.partial):
            return self.call(function.func, *function.args, *args, **(function.keywords | keywords))
        elif isinstance(function, MethodType) and _is_users(function.__func__):
            return self.call(function.__func__, function.__self__, *args, **keywords)
        elif _is_users(type(function).__call__):
            return self.call(type(function).__call__, function, *args, **keywords)
        result = NotImplemented if keywords else self._call_on_values(function, args)
        return self._call_python(function, args, keywords) if result is NotImplemented else result

    def _call_language(self, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        builder, name = self.builder, _LANGUAGE[function]
        if keywords or len(args) != function.__code__.co_argcount:
            args = self.language_arguments(function, args, keywords)
        if name in REDUCTIONS or name == "mean":
            return builder.reduce(name, *args)
        if name.startswith("cum"):
            return builder.cumulate(name.removeprefix("cum"), *args)
        if name == "scan":
            return builder.scan(functools.partial(self.call, args[0]), *args[1:])
        if name == "tiles":
            builder.fail("kg.tiles can only be the sequence of a for statement", "Write `for j in kg.tiles(n):`.")
        if name in POINTWISE and POINTWISE[name].function:
            return builder.apply(name, *args)
        return getattr(builder, name)(*args)

    def language_arguments(self, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> tuple[Any, ...]:
        signature, name = _signature(function), f"kg.{function.__name__}"
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError:
            parts = [
                p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in signature.parameters.values()
            ]
            self.builder.fail(f"these arguments do not fit {name}", f"Call it as {name}({', '.join(parts)}).")
        bound.apply_defaults()
        return bound.args

    def _call_on_values(self, function: Any, args: tuple[Any, ...]) -> Any:
        """The built-in functions that mean something for run-time values. NotImplemented for the rest."""
        builder, first = self.builder, args[0] if len(args) == 1 else None
        name = getattr(function, "__name__", "")
        if function is len and isinstance(first, TensorValue) and first.ndim:
            return first.shape[0]
        if function is len and isinstance(first, Value):
            self.refuse_as_tensor(first, "have a length", 1)
        if isinstance(first, Value) and any(function is each for each in (sum, min, max, any, all)):
            builder.fail(f"Python's {name} takes a sequence, not a value", f"Reduce with kg.{name}(v, over=...).")
        if (function is all or function is any) and isinstance(first, tuple | list):
            return self.connect("and" if function is all else "or", map(self.as_condition, self.items(first)))
        if function is min or function is max:
            items = self.items(first) if len(args) == 1 else args
            if (
                items
                and all(isinstance(x, NUMERIC) for x in items)
                and any(isinstance(x, RUN_TIME | Round) for x in items)
            ):
                return functools.reduce(functools.partial(builder.apply, f"{name}imum"), items)
        if function is divmod and len(args) == 2:
            return builder.apply("floordiv", *args), builder.apply("mod", *args)
        if function is isinstance and len(args) == 2 and isinstance(args[0], RUN_TIME):
            return self.python(issubclass, _python_type(args[0]), args[1])
        if isinstance(first, RUN_TIME | Round):
            if function is int or function is float:
                return builder.as_python_type(first, function)
            if function is bool:
                return self.as_condition(first)
            if function is round:
                return builder.as_python_type(builder.apply("round", first), int)
            if isinstance(function, type) and function.__module__ in ("numpy", "ml_dtypes"):
                return builder.cast(first, function)
        return NotImplemented

    def _call_python(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        builder, name = self.builder, getattr(function, "__name__", "")
        owner = getattr(function, "__self__", None)
        if isinstance(owner, list | dict | set) and name in _MUTATORS:
            self.require_changeable(owner)
        if any(function is each for each in _TAKE_FUNCTIONS):
            args, keywords = tuple(map(self._inlining, args)), {k: self._inlining(v) for k, v in keywords.items()}
        module = getattr(function, "__module__", None) or type(function).__module__
        if (module == "math" and function is not math.prod) or module.partition(".")[0] == "numpy":
            known = name in language.__all__
            remedy = f"Use kg.{name}." if known else "Use the functions of kg, which work on run-time values."
            what = f"an argument of {module.partition('.')[0]}.{name}"
            args = tuple(
                builder.static(builder.operand(x), what, remedy) if isinstance(x, RUN_TIME) else x for x in args
            )
        elif function is range:
            what = "a bound of a range that is not the sequence of a for statement"
            args = tuple(builder.static_integer(x, what) for x in args)
        result = self.python(function, *args, **keywords)
        # A method, such as dict.get, may give a list that is older than the loop.
        return result if isinstance(owner, list | dict) and name != "copy" else self._noted(result, args)

    def _noted(self, result: Any, args: tuple[Any, ...]) -> Any:
        inside = (x for arg in args if isinstance(arg, tuple | list) for x in arg)
        is_new = isinstance(result, list | dict | set) and not any(result is x for x in (*args, *inside))
        return self.note(result) if is_new else result

    def _inlining(self, thing: Any) -> Any:
        return functools.partial(self.call, thing) if callable(thing) else thing

    def require_changeable(self, container: object) -> None:
        if self.is_outside_loop(container):
            self.builder.frames[-1].unroll()
            self.builder.fail(
                f"{describe(container)} from outside a run-time loop cannot grow, shrink or be reordered in it",
                "Store into a tensor, or give the range literal bounds so that it can be unrolled.",
            )


def _is_users(function: object) -> bool:
    """Whether this is a Python function to inline. Those of Python, NumPy and the builder are run instead."""
    if not isinstance(function, FunctionType):
        return False
    module, file = function.__globals__.get("__name__") or "", function.__code__.co_filename
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return not file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return package != "numpy" and not module.startswith((__package__, "namedtuple_"))


_STANDARD_LIBRARY = functools.__file__.removesuffix("c").removesuffix("functools.py")


def _inner_function(function: object) -> Callable[..., Any] | None:
    """The function of a kernel, or of a cache."""
    is_cache = isinstance(function, functools._lru_cache_wrapper)
    return getattr(function, "__wrapped__" if is_cache else "__kgen_function__", None)


def _python_type(thing: Value | TensorValue) -> type:
    if isinstance(thing, TensorValue):
        return language.Tensor
    return language.Value if thing.strength else {"f": float, "b": bool}.get(thing.dtype.kind, int)
