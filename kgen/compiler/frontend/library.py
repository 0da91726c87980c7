"""Connects the functions of `kgen.language` to the parts of the builder that carry them out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from kgen import language
from kgen.compiler.frontend import philox, structs
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.flow import kind_of
from kgen.ir.pointwise import POINTWISE
from kgen.ir.tensor import REDUCTIONS

_NAMES = {f: name for name in language.__all__ if isinstance(f := getattr(language, name), FunctionType)}
_signature = functools.cache(inspect.signature)


class Library:
    """Calls the language's functions. `call` is how it calls one of the user's, such as that of a scan."""

    def __init__(self, builder: Builder, call: Callable[..., Any]) -> None:
        self._builder = builder
        self._functions: dict[str, Callable[..., Any]] = {
            "axes": builder.axes.new_free,
            "arange": builder.axes.arange,
            "tiles": self._refuse_tiles,
            "empty": builder.tensors.empty,
            "zeros": builder.tensors.zeros,
            "scatter": self._scatter,
            "atomic": builder.accesses.atomic,
            "scan": lambda combine, *rest: builder.scans.scan(functools.partial(call, combine), *rest),
            "reduce": lambda combine, *rest: builder.scans.reduce(functools.partial(call, combine), *rest),
            "stack": builder.vectors.stack,
            "unstack": builder.vectors.unstack,
            "where": self._where,
            "clip": builder.arithmetic.clip,
            "cast": builder.arithmetic.cast,
            "bitcast": builder.arithmetic.bitcast,
            "rand": functools.partial(philox.rand, builder.arithmetic),
        }

    @staticmethod
    def has(function: FunctionType) -> bool:
        """Whether a function is one of the language's."""
        return function in _NAMES

    def call(self, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The result of one of the language's functions."""
        builder, name = self._builder, _NAMES[function]
        if name == "debug_print":
            self.bind(function, args, keywords)
            return builder.reports.debug_print(args, keywords.get("where", True))
        if keywords or len(args) != function.__code__.co_argcount:
            args = self.bind(function, args, keywords)
        if name in self._functions:
            return self._functions[name](*args)
        if name in POINTWISE:
            return builder.arithmetic.apply(name, *args)
        if name in REDUCTIONS or name == "mean":
            return builder.reductions.reduce(name, *args)
        return builder.scans.cumulate(name.removeprefix("cum"), *args)

    def bind(self, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments of a call, in the order of the function's signature."""
        signature, name = _signature(function), f"kg.{function.__name__}"
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError:
            parts = (str(p.replace(annotation=p.empty)) for p in signature.parameters.values())
            self._builder.graph.fail(f"these arguments do not fit {name}", f"Call it as {name}({', '.join(parts)}).")
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _refuse_tiles(self, *_: object) -> None:
        self._builder.graph.fail(
            "kg.tiles can only be the sequence of a for statement", "Write `for j in kg.tiles(n):`."
        )

    def _scatter(self, *args: object) -> None:
        self._builder.accesses.scatter(*args)

    def _where(self, condition: object, yes: object, no: object) -> Any:
        """`kg.where`, which chooses between structs leaf by leaf."""
        where = functools.partial(self._builder.arithmetic.apply, "where", condition)
        if structs.items(yes) is None and structs.items(no) is None:
            return where(yes, no)
        if not structs.have_same_form(yes, no):
            other = "one of another form" if kind_of(no) == kind_of(yes) else kind_of(no)
            message = f"kg.where cannot choose between {kind_of(yes)} and {other}"
            self._builder.graph.fail(message, "Give two numbers or values, or two structs of the same form.")
        pairs = zip(structs.leaves(yes), structs.leaves(no), strict=True)
        return structs.with_leaves(yes, (a if a is b else where(a, b) for a, b in pairs))
