"""Evaluates calls: of the language's functions, of Python functions, which are inlined, and of built-in ones."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from kgen import language
from kgen.compiler.frontend import structs
from kgen.compiler.frontend.constants import is_constant
from kgen.compiler.frontend.inlining import Closure, is_users, users_method
from kgen.compiler.frontend.library import Library
from kgen.compiler.frontend.searches import Begun
from kgen.compiler.frontend.values import (
    NUMERIC,
    RUN_TIME,
    FString,
    Strength,
    TensorValue,
    UnrolledCounter,
    Value,
    describe,
)
from kgen.ir.types import DType

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_TAKE_FUNCTIONS = (map, filter, sorted, min, max, functools.reduce, functools.partial, itertools.accumulate)
"""The functions of Python that take a function. They are given one that inlines the user's."""
_RESHAPERS = frozenset({
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault",
    "sort", "update", "__setitem__",
})  # fmt: skip
"""The methods that make a list, dict or set grow, shrink or change order, which the journal cannot take back."""
_BY_METHOD = {"abs": "__abs__", "len": "__len__", "round": "__round__", "divmod": "__divmod__", "float": "__float__"}
"""The built-in functions that a class can define for itself."""
_BY_OPERATOR = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floordiv", "mod": "mod", "pow": "pow",
    "and_": "and", "or_": "or", "xor": "xor", "lshift": "shl", "rshift": "shr", "matmul": "matmul",
}  # fmt: skip
"""The functions of the `operator` module, as operators."""
_HOST_LIBRARIES = ("kgen.ops", "kgen.nn", "kgen.optim", "kgen.data")


class Calls:
    """Finds out what kind of thing is called, and calls it accordingly."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._python = evaluator, evaluator.graph, evaluator.python
        self._builder, self._inliner = evaluator.builder, evaluator.inliner
        self.library = Library(evaluator.builder, self.call)
        self.inlined: list[object] = []
        """The kernels and caches that were called."""

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments of a call."""
        args, keywords = self._evaluator.expressions.spread(node.args), {}
        for keyword in node.keywords:
            value = self._evaluator.evaluate(keyword.value)
            self._evaluator.point_at(keyword.value)
            for key, item in ({keyword.arg: value} if keyword.arg else self._python.call(dict, value)).items():
                if key in keywords or not isinstance(key, str):
                    self._graph.fail(
                        f"the argument {key} is given twice" if key in keywords else "keywords are strings"
                    )
                keywords[key] = item
        self._evaluator.point_at(node)
        return args, keywords

    def on_Call(self, node: ast.Call) -> Any:
        function = self._evaluator.evaluate(node.func)
        match node:
            case ast.Call(args=[ast.GeneratorExp() as generator, *rest], keywords=[]) if (
                function is next and len(rest) <= 1 and not any(isinstance(x, ast.Starred) for x in rest)
            ) or ((function is any or function is all) and not rest):
                searches = self._evaluator.searches
                begun, default = searches.argument(generator), self._evaluator.expressions.spread(rest)
                self._evaluator.point_at(node)
                return searches.first(begun, *default) if function is next else self._fold(function.__name__, (begun,))
        args, keywords = self.arguments(node)
        return self.call(function, *args, **keywords)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Evaluates `function(*args, **keywords)`.

        A function of the language goes to the builder, and a user's function is inlined. Python itself runs any other.
        """
        graph = self._graph
        if isinstance(function, Closure):
            return self._inliner.inline(function, args, keywords)
        if isinstance(function, FunctionType):
            if self.library.has(function):
                return self.library.call(function, args, keywords)
            if pointwise := getattr(function, "__kgen_pointwise__", None):
                return self.call(pointwise, *args, **keywords)
            self._refuse_host_function(function)
            if is_users(function):
                return self._inliner.inline(self._inliner.closure_of(function), args, keywords)
        elif isinstance(function, DType):
            graph.fail(f"kg.{function} is a type, and cannot be called", f"Convert with kg.cast(x, kg.{function}).")
        elif not callable(function):
            graph.fail(f"{describe(function)} cannot be called")
        elif inner := _inner_function(function):
            self.inlined.append(function)
            return self.call(inner, *args, **keywords)
        elif isinstance(function, functools.partial):
            return self.call(function.func, *function.args, *args, **(function.keywords | keywords))
        elif isinstance(function, MethodType) and is_users(function.__func__):
            return self.call(function.__func__, function.__self__, *args, **keywords)
        elif is_users(type(function).__call__):
            return self.call(type(function).__call__, function, *args, **keywords)
        elif isinstance(function, type) and dataclasses.is_dataclass(function):
            return self._construct(function, args, keywords)
        result = NotImplemented if keywords else self._call_on_values(function, args)
        return self._call_python(function, args, keywords) if result is NotImplemented else result

    def _refuse_host_function(self, function: FunctionType) -> None:
        """Refuses the public functions of kgen that work on arrays."""
        name = function.__name__
        if vars(sys.modules["kgen"]).get(name) is function:
            self._graph.fail(f"kg.{name} cannot be used in a kernel", "Do it outside the kernel.")
        if not str(function.__module__).startswith(_HOST_LIBRARIES):
            return
        for module in _HOST_LIBRARIES:
            for owner in module, f"{module}.random":
                if getattr(sys.modules.get(owner), name, None) is function and name in sys.modules[owner].__all__:
                    remedy = "Of the ops, only the pointwise ones can. Call it on arrays, outside the kernel."
                    if name in language.__all__:
                        remedy = f"Use kg.{name}, which works on values."
                    self._graph.fail(f"{owner.removeprefix('kgen.')}.{name} cannot be used in a kernel", remedy)

    def _construct(self, kind: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """An instance of a dataclass. A `__post_init__` that gets values is inlined, so that it may compute."""
        finish = getattr(kind, "__post_init__", None)
        if finish is None:
            return self._python.call(kind, *args, **keywords)
        if is_constant((args, tuple(keywords.values()))) or not self._inliner.can_inline(finish):
            instance = self._python.call(kind, *args, **keywords)
            if is_constant((args, tuple(keywords.values()))):
                self._evaluator.guards.result(kind, args, keywords, instance)
            return instance
        given: list[Any] = []
        # The class's own `__init__` sorts out the fields, on a stand-in that only notes the call.
        stand_in: Any = type("StandIn", (), {"__post_init__": lambda _, *values: given.extend(values)})()
        self._python.call(kind.__init__, stand_in, *args, **keywords)  # type: ignore[misc]
        instance = object.__new__(kind)
        for name, value in vars(stand_in).items():
            object.__setattr__(instance, name, value)
        self.call(finish, instance, *given)
        return instance

    def _call_on_values(self, function: Any, args: tuple[Any, ...]) -> Any:
        """Evaluates a built-in function that means something for values and structs.

        For any other, gives NotImplemented.
        """
        evaluator, name = self._evaluator, getattr(function, "__name__", "")
        module = getattr(function, "__module__", None)
        if module == "_operator" and name in _BY_OPERATOR and len(args) == 2:
            return evaluator.operators.binary(_BY_OPERATOR[name], *args)
        if module != "builtins" or not args:
            is_numpy_type = isinstance(function, type) and module in ("numpy", "ml_dtypes")
            if is_numpy_type and len(args) == 1 and isinstance(args[0], RUN_TIME | UnrolledCounter):
                return self._builder.arithmetic.cast(args[0], function)
            return NotImplemented
        if method := users_method(args[0], _BY_METHOD.get(name, "")):
            return self._inliner.call_method(method, *args)
        if function is getattr and len(args) == 2 and isinstance(args[1], str):
            return evaluator.attributes.attribute(*args)
        if function is isinstance and len(args) == 2 and isinstance(args[0], RUN_TIME):
            return self._python.call(issubclass, _python_type(args[0]), args[1])
        if function is divmod and len(args) == 2:
            return self._builder.arithmetic.apply("floordiv", *args), self._builder.arithmetic.apply("mod", *args)
        if function is next and isinstance(args[0], tuple):
            self._graph.fail(
                "next takes only a generator expression that is written in the call, and at most one default",
                "Write next(v for v in items), or make a list and index it.",
            )
        if function is tuple and len(args) == 1 and evaluator.searches.is_iterator(args[0]):
            return tuple(iter(args[0]))  # A copy, which stands for no iterator.
        if name in ("sum", "min", "max", "any", "all"):
            return self._fold(name, args)
        return self._convert(name, args[0]) if len(args) == 1 else NotImplemented

    def _fold(self, name: str, args: tuple[Any, ...]) -> Any:
        """Python's `sum`, `min`, `max`, `any` or `all`, where a value or a struct is among the items."""
        evaluator, first = self._evaluator, args[0]
        if len(args) == 1 and isinstance(first, Value):
            self._graph.fail(f"Python's {name} takes a sequence, not a value", f"Reduce with kg.{name}(v, over=...).")
        if name in ("any", "all") and len(args) == 1 and isinstance(first, tuple | list | Begun):
            op = "and" if name == "all" else "or"
            is_lazy = isinstance(first, Begun) or evaluator.searches.is_iterator(first)
            if is_lazy or any(users_method(item, "__bool__") for item in self._python.items(first)):
                return evaluator.searches.connect(op, first, evaluator.conditions.of)
            return evaluator.conditions.connect(op, map(evaluator.conditions.of, self._python.items(first)))
        if name == "sum" and len(args) <= 2 and isinstance(first, tuple | list):
            if any(users_method(item, "__add__") for item in first):
                add = functools.partial(evaluator.operators.binary, "add")
                return functools.reduce(add, self._python.items(first), args[1] if args[1:] else 0)
        elif name in ("min", "max"):
            items = self._python.items(first) if len(args) == 1 else args
            if all(isinstance(x, NUMERIC) for x in items) and any(
                isinstance(x, RUN_TIME | UnrolledCounter) for x in items
            ):
                return functools.reduce(functools.partial(self._builder.arithmetic.apply, f"{name}imum"), items)
            if evaluator.operators.are_ordered_at_run_time(*items):
                return functools.reduce(functools.partial(self._extreme, "lt" if name == "min" else "gt"), items)
        return NotImplemented

    def _extreme(self, op: str, best: Any, item: Any) -> Any:
        """One step of `min` or `max` over structs. Of two that are equal, the first stays."""
        evaluator = self._evaluator
        wins = evaluator.conditions.of(evaluator.operators.binary(op, item, best))
        if isinstance(wins, Value):
            return evaluator.flow.choose(wins, item, best, "the result")
        return item if wins else best

    def _convert(self, name: str, thing: Any) -> Any:
        """Python's `len`, `int`, `float`, `bool` or `round` of a value or a tensor."""
        arithmetic = self._builder.arithmetic
        if name == "len" and isinstance(thing, TensorValue) and thing.ndim:
            return thing.shape[0]
        if name == "len" and isinstance(thing, Value):
            self._evaluator.attributes.refuse_as_tensor(thing, "have a length", 1)
        if name == "bool":
            return self._evaluator.conditions.of(thing)
        if isinstance(thing, RUN_TIME | UnrolledCounter) and name in ("int", "float"):
            return arithmetic.as_python_type(thing, int if name == "int" else float)
        if isinstance(thing, RUN_TIME | UnrolledCounter) and name == "round":
            return arithmetic.as_python_type(arithmetic.apply("round", thing), int)
        return NotImplemented

    def _call_python(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Has Python make a call. Static values become numbers for it, and functions become ones that are inlined."""
        statics, journal = self._builder.statics, self._evaluator.journal
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        is_reshaping = isinstance(owner, list | dict | set) and name in _RESHAPERS
        if is_reshaping:
            journal.require_reshapable(owner)
        if any(function is each for each in _TAKE_FUNCTIONS):
            args, keywords = tuple(map(self._inlining, args)), {k: self._inlining(v) for k, v in keywords.items()}
        package = (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
        if (package == "math" and function is not math.prod) or package == "numpy":
            remedy = "Use the functions of kg, which work on run-time values."
            if (own := name.replace("arc", "a", 1) if name.startswith("arc") else name) in language.__all__:
                remedy = f"Use kg.{own}."
            check, what = self._builder.operands.check, f"an argument of {package}.{name}"
            args = tuple(statics.number(check(x), what, remedy) if isinstance(x, RUN_TIME) else x for x in args)
        elif function is range:
            remedy = "With run-time bounds, loop over range(...) or reversed(range(...)) itself."
            bounds = (statics.number(self._builder.operands.check(x), "a bound of this range", remedy) for x in args)
            args = tuple(statics.integer(bound, "a bound of a range") for bound in bounds)
        elif function is print:
            args = tuple(map(self._printable, args))
        outer, statics.question = statics.question, _question_of(function, keywords)
        try:
            result = self._run(function, args, keywords)
        finally:
            statics.question = outer
        if is_reshaping:
            self._python.check_size(owner)
        # A method, such as dict.get, may give a list that is older than the loop.
        return result if isinstance(owner, list | dict) and name != "copy" else self._noted(result, args)

    def _run(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The result of a call that Python makes. If that is an iterator, a later search of it is prepared for."""
        searches = self._evaluator.searches
        if function is not iter and not (isinstance(function, type) and issubclass(function, Iterator)):
            return self._python.call(function, *args, **keywords)
        # An iterator that is given twice must be a real one again, so that each item goes to only one of its places.
        given = searches.begin_all(args, lambda arg: iter(arg) if searches.is_repeated(arg, args) else arg)
        make = functools.partial(self._python.call, function, *given, **keywords)
        return searches.made(make, args, searches.source_of(function, args, keywords))

    def _printable(self, thing: Any) -> Any:
        """An argument of `print`, with the extents of this call in an f-string."""
        if not isinstance(thing, FString):
            return thing
        shown = list(map(self._builder.statics.shown, thing.shown))
        return thing if any(isinstance(x, Value) for x in shown) else thing.template.format(*shown)

    def _noted(self, result: Any, args: tuple[Any, ...]) -> Any:
        """Tells the journal of a container that a call made, and gives it back.

        One that the call was given is not new.
        """
        if not isinstance(result, list | dict | set):
            return result
        inside = (x for arg in args for x in structs.items(arg) or ())
        return result if any(result is x for x in (*args, *inside)) else self._evaluator.journal.note(result)

    def _inlining(self, thing: Any) -> Any:
        """A function as one that Python can call to have it inlined. Anything else stays as it is."""
        return functools.partial(self.call, thing) if callable(thing) else thing


def _question_of(function: Any, keywords: dict[str, Any]) -> tuple[str, str]:
    """What a function that Python runs decides by testing values, and how to do that at run time instead."""
    name = getattr(function, "__name__", None) or describe(function)
    if function is sorted or name == "sort":
        remedy = "Sort a list v by passes over its neighbours: `if v[n + 1] < v[n]: v[n], v[n + 1] = v[n + 1], v[n]`."
        return f"the order that {name} gives", remedy
    if function is min or function is max:
        sign = "<" if function is min else ">"
        test = f"v {sign} best" if keywords.get("key") is None else f"key(v) {sign} key(best)"
        remedy = f"Start with the first item, and loop over the rest with `best = v if {test} else best`."
        return f"the item that {name} chooses", remedy
    if function is filter:
        remedy = "The length of a list is fixed at compile time. Choose in the item instead: `x if condition else 0`."
        return "what filter keeps", remedy
    return f"a condition that {name} tests", f"Python runs {name} at compile time. Write out its work with for and if."


def _inner_function(function: object) -> Callable[..., Any] | None:
    """The Python function behind a kernel or a `functools.lru_cache`, or None for anything else."""
    is_cache = isinstance(function, functools._lru_cache_wrapper)
    return getattr(function, "__wrapped__" if is_cache else "__kgen_function__", None)


def _python_type(thing: Value | TensorValue) -> type:
    """The class that `isinstance` sees for a tensor or a value. A weak value counts as a Python number."""
    if isinstance(thing, TensorValue):
        return language.Tensor
    if thing.strength != Strength.WEAK:
        return language.Value
    return {"f": float, "b": bool}.get(thing.dtype.kind, int)
