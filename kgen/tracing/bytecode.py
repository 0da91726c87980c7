"""Reads from a function's bytecode which variables, attributes and items it can reach, and what it does with them.

A *path* is a variable or an attribute with the steps that follow it in the code. `self.options["rate"]` has two: the
variable `self` with the steps `.options` and `["rate"]`, and the attribute `options` with the step `["rate"]`.
"""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from kgen.tracing.instructions import Token, receiving_call, tokens_of
from kgen.tracing.type_checks import compares_types, identified_flags, typed_parameters

REFLECTING_BUILTINS = ("getattr", "hasattr", "setattr", "delattr", "vars", "dir")
"""The built-in functions that reach attributes of their first argument which the code does not name."""
_REFLECTING_METHODS = frozenset({"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__", "__replace__"})
_SETTERS = ("__setattr__", "__delattr__")
_INSPECTING_NAMES = frozenset({
    "str", "repr", "ascii", "format", "format_map", "__str__", "__repr__", "__format__", "mod", "__mod__",
    "eq", "ne", "__eq__", "__ne__", "contains", "__contains__", "count", "countOf", "index", "indexOf", "remove",
    "groupby",
})  # fmt: skip
"""The functions and methods, written in C, that compare or format their arguments."""
_FORMAT_FIELD, _FIELD_ATTRIBUTE = re.compile(r"\{[^{}:!]*"), re.compile(r"\.(\w+)")


class PathUse(enum.Flag):
    """What code does with the value at the end of a path."""

    READ = enum.auto()
    STORE = enum.auto()
    TALLY = enum.auto()
    """It adds a constant to the value, or appends to it, and does not look at the outcome."""
    REFLECT = enum.auto()
    """It may read any of the value's attributes."""
    PASS = enum.auto()
    """It gives the value to a function. This comes with READ."""
    INSPECT = enum.auto()
    """It may compare the value or turn it into text. This comes with READ."""


class PathStep(NamedTuple):
    """`.key`, or `[key]` with a constant."""

    is_attribute: bool
    key: Any


class PathAccess(NamedTuple):
    """The steps that follow a name in the code, and the use of where they lead."""

    steps: tuple[PathStep, ...]
    use: PathUse


READ = PathAccess((), PathUse.READ)
STORE = PathAccess((), PathUse.STORE)
INSPECT = PathAccess((), PathUse.READ | PathUse.INSPECT)
_REFLECT = PathAccess((), PathUse.REFLECT)


@dataclass(eq=False)
class FunctionAccesses:
    """The accesses in one function, and in the functions that it defines."""

    variables: dict[tuple[str, str], set[PathAccess]] = field(default_factory=lambda: defaultdict(set))
    """By scope and name. The scopes are "global", "cell" and "local"."""
    attributes: dict[str, set[PathAccess]] = field(default_factory=lambda: defaultdict(set))
    """By name, whatever object each is read from."""
    imports: set[str] = field(default_factory=set)
    """The modules that it imports. A relative name has its dots."""
    reflected_parameters: set[str] = field(default_factory=set)
    """The parameters whose attributes it may read without naming them, as `getattr(self, name)` does."""
    reflects_anything: bool = False
    """Whether it does that to an object which the code does not show, as `getattr(find(), name)` does."""
    inspects: bool = False
    """Whether it compares values or turns them into text."""
    compares_types: bool = False
    """Whether it compares `int` with the `type` of something that comes from a shape."""
    typed_parameters: set[str] = field(default_factory=set)
    """The parameters from which a number may reach `type`, to be told from other numbers by the answer."""
    identified_flags: set[str] = field(default_factory=set)
    """The parameters of which it asks `is True` or `is False`."""


@functools.lru_cache(4096)
def accesses_of(code: CodeType) -> FunctionAccesses:
    """The accesses that a function's code shows."""
    bodies = [tokens_of(each) for each in (code, *inner_code(code))]
    found = FunctionAccesses(
        inspects=any(map(_inspects, bodies)),
        compares_types=any(map(compares_types, bodies)),
    )
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for tokens in bodies:
        _add_accesses(found, tokens, parameters)
        _add_direct_stores(found, tokens, is_setter=code.co_name in _SETTERS)
    everything = [token for tokens in bodies for token in tokens]
    found.typed_parameters = typed_parameters(code, everything)
    found.identified_flags = identified_flags(everything) & parameters
    return found


def inner_code(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that `code` defines, at any depth."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*inner, *(deeper for each in inner for deeper in inner_code(each))]


def formatted_attributes(text: str) -> list[str]:
    """The attributes that `text.format` would read, such as "rate" for "{0.rate}"."""
    return _FIELD_ATTRIBUTE.findall(" ".join(_FORMAT_FIELD.findall(text)))


def _add_accesses(found: FunctionAccesses, tokens: list[Token], parameters: set[str]) -> None:
    assigned = {token.value[1] for token in tokens if token.kind == "store"}
    for position, token in enumerate(tokens):
        match token.kind:
            case "store" | "store attribute" if _ends_a_tally(tokens, position):
                pass
            case "store":
                found.variables[token.value].add(STORE)
            case "store attribute":
                found.attributes[token.value].add(STORE)
            case "import":
                level = tokens[position - 2].value
                found.imports.add("." * level + token.value)
            case "match by name":
                found.attributes[token.value].add(INSPECT)
            case "match by position":
                found.reflects_anything = True
            case "const" if isinstance(token.value, str):
                for attribute in formatted_attributes(token.value):
                    found.attributes[attribute].add(INSPECT)
            case "attribute":
                found.attributes[token.value].add(_access_after(tokens, position, found.inspects)[0])
                is_namespace_of_unknown = token.value == "__dict__" and tokens[position - 1].kind != "load"
                found.reflects_anything |= is_namespace_of_unknown or token.value in _REFLECTING_METHODS
            case "load":
                _add_load(found, tokens, position, parameters, assigned)


def _ends_a_tally(tokens: list[Token], position: int) -> bool:
    """Whether a store is that of `n += 1`, for which the load before it stands."""
    return (tokens[position - 2].kind, tokens[position - 1].kind) == ("const", "increment")


def _add_direct_stores(found: FunctionAccesses, tokens: list[Token], is_setter: bool) -> None:
    """Adds calls such as `object.__setattr__(self, "rate", 2)`. A setter passes on a name that its caller shows."""
    for position, token in enumerate(tokens):
        if token.kind == "attribute" and token.value in _SETTERS:
            start = tokens[position + 1 : position + 3]
            key = next((each.value for each in start if each.kind == "const" and isinstance(each.value, str)), None)
            if key is not None:
                found.attributes[key].add(STORE)
            # In `x.__setattr__(name, "text")`, the constant is the value.
            is_named = key is not None and (start[0].kind == "const" or tokens[position + 3].kind != "call")
            found.reflects_anything |= not is_named and not is_setter


def _add_load(
    found: FunctionAccesses, tokens: list[Token], position: int, parameters: set[str], assigned: set[str]
) -> None:
    """Adds the path that starts at the load of a variable."""
    scope, name = tokens[position].value
    access, end = _access_after(tokens, position, found.inspects)
    if tokens[position].loads_global(*REFLECTING_BUILTINS) and tokens[position + 1].kind != "load":
        found.reflects_anything = True
    if tokens[position - 1].loads_global(*REFLECTING_BUILTINS):
        call, key, after_key = receiving_call(tokens, end), tokens[end + 1], tokens[end + 2]
        is_first_argument = call is not None and call.depth == tokens[position - 1].depth - 1
        if not is_first_argument:
            found.reflects_anything = True
        elif key.kind == "const" and isinstance(key.value, str) and after_key.kind in ("call", "const"):
            # `getattr(x, "rate")` is as good as `x.rate`.
            use = INSPECT.use if found.inspects else PathUse.READ
            access = PathAccess((*access.steps, PathStep(True, key.value)), use)
            found.attributes[key.value].add(PathAccess((), use))
            found.reflects_anything |= key.value == "__dict__" or key.value in _REFLECTING_METHODS
        else:
            access = PathAccess(access.steps, PathUse.REFLECT)
    found.variables[scope, name].add(access)
    if access.use is PathUse.REFLECT:
        if access != _REFLECT or name in assigned:
            found.reflects_anything = True
        elif name in parameters:
            found.reflected_parameters.add(name)
        elif scope == "local":
            found.reflects_anything = True


def _access_after(tokens: list[Token], position: int, inspects: bool) -> tuple[PathAccess, int]:
    """The path that starts at the load of a variable or an attribute, and the position of its last token."""
    steps: list[PathStep] = []
    use = None
    while use is None:
        token, following = tokens[position + 1], tokens[position + 2]
        is_key = token.kind == "const" and type(token.value) in (int, str)
        if token.kind == "attribute" and token.value == "__dict__":
            use = PathUse.REFLECT
        elif token.kind == "attribute" and token.value in ("append", "extend"):
            use = PathUse.TALLY
        elif token.kind == "attribute":
            steps.append(PathStep(True, token.value))
            position += 1
        elif is_key and following.kind == "item":
            steps.append(PathStep(False, token.value))
            position += 2
        elif token.kind == "store attribute" or (is_key and following.kind == "store item"):
            steps.append(PathStep(token.kind == "store attribute", token.value))
            use = PathUse.STORE
        elif token.kind == "const" and following.kind == "increment":
            use = PathUse.TALLY
        else:
            use = INSPECT.use if inspects else PathUse.READ
            if receiving_call(tokens, position):
                use |= PathUse.PASS
    return PathAccess(tuple(steps), use), position


def _inspects(tokens: list[Token]) -> bool:
    """Whether the code compares or formats values. To compare one with a constant reads nothing inside it."""
    for previous, token in itertools.pairwise(tokens):
        if token.kind in ("compare", "format") and previous.kind != "const":
            return True
        if token.loads_global(*_INSPECTING_NAMES) or (token.kind == "attribute" and token.value in _INSPECTING_NAMES):
            return True
    return False
