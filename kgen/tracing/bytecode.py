"""Reads from a function's bytecode which variables, attributes and items it can reach, and what it does with them."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_REFLECTING = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir"})
"""Built-in functions that reach attributes which the code does not name, of their first argument."""
_REFLECTING_ANYWHERE = frozenset({"attrgetter", "methodcaller", "asdict", "astuple", "deepcopy", "__getattribute__"})
_IGNORED = ("COPY", "SWAP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")
_FORMAT_FIELD, _ATTRIBUTE = re.compile(r"\{[^{}:!]*"), re.compile(r"\.(\w+)")
"""A string such as "{0.rate}" names attributes for `str.format`."""
_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "cell", "FAST": "local"}


class PathUse(enum.Flag):
    """What code does with the value at the end of a path."""

    READ = enum.auto()
    STORE = enum.auto()
    TALLY = enum.auto()
    """It adds a constant to it, or appends to it, and does not look at the outcome."""
    REFLECT = enum.auto()
    """It may read any of its attributes."""


class PathStep(NamedTuple):
    """`.key`, or `[key]` with a constant."""

    is_attribute: bool
    key: Any


class PathAccess(NamedTuple):
    """The steps that follow a name in the code, and the use of where they lead."""

    steps: tuple[PathStep, ...]
    use: PathUse


@dataclass(eq=False)
class FunctionAccesses:
    """The accesses in one function, and in the functions that it defines."""

    variables: dict[tuple[str, str], set[PathAccess]] = field(default_factory=lambda: defaultdict(set))
    """By scope and name. The scopes are "global", "cell" and "local"."""
    attributes: dict[str, set[PathAccess]] = field(default_factory=lambda: defaultdict(set))
    imports: set[str] = field(default_factory=set)
    reflected_parameters: set[str] = field(default_factory=set)
    reflects_anything: bool = False
    """Whether it may read any attribute of an object that no path leads to."""
    compares_types: bool = False
    """Whether it names `int`, and takes the `type` of something that comes from a shape."""


class _Token(NamedTuple):
    """One instruction, reduced to what it does to a path, so that all versions of Python look alike."""

    kind: str
    value: Any = None


@functools.lru_cache(4096)
def names_of(code: CodeType) -> FunctionAccesses:
    names = FunctionAccesses()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    pending = [code]
    while pending:
        inner = pending.pop()
        pending += (constant for constant in inner.co_consts if isinstance(constant, CodeType))
        tokens = _tokens(inner)
        _scan(tokens, names, parameters)
        names.compares_types |= _compares_types(tokens)
    return names


def _tokens(code: CodeType) -> list[_Token]:
    """The instructions in a form that is the same for every version of Python."""
    tokens = []
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        verb, _, rest = op.partition("_")
        scope = _SCOPES.get(rest.split("_")[0])
        if op in _IGNORED:
            continue
        if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            tokens.append(_Token("const", value))
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            tokens.append(_Token("attribute", value))
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            tokens.append(_Token("store attribute", value))
        elif op == "MATCH_CLASS":
            # The constant before it has the attributes that are matched by name. Others are matched by position.
            tokens += (_Token("named", name) for name in tokens.pop().value)
            tokens.append(_Token("reflect" if value else "other"))
        elif op == "BINARY_SUBSCR" or instruction.argrepr == "[]":
            tokens.append(_Token("item"))
        elif op == "BINARY_OP" and instruction.argrepr == "+=":
            tokens.append(_Token("increment"))
        elif op in ("STORE_SUBSCR", "IMPORT_NAME"):
            tokens.append(_Token("store item" if op == "STORE_SUBSCR" else "import", value))
        elif scope and verb in ("LOAD", "STORE", "DELETE"):
            # One instruction may take two local variables, and then the last is a load if any is.
            for name in value if isinstance(value, tuple) else (value,):
                tokens.append(_Token("load" if "LOAD" in op else "store", (scope, name)))
        else:
            tokens.append(_Token("call" if verb == "CALL" else "other"))
    return [*tokens, _Token("other"), _Token("other")]


def _scan(tokens: list[_Token], names: FunctionAccesses, parameters: tuple[str, ...]) -> None:
    stored = {token.value[1] for token in tokens if token.kind == "store"}
    for place, token in enumerate(tokens):
        if token.kind == "store":
            names.variables[token.value].add(PathAccess((), PathUse.STORE))
        elif token.kind == "store attribute":
            names.attributes[token.value].add(PathAccess((), PathUse.STORE))
        elif token.kind == "reflect":
            names.reflects_anything = True
        elif token.kind in ("named", "const"):
            for attribute in [token.value] if token.kind == "named" else _formatted_attributes(token.value):
                names.attributes[attribute].add(PathAccess((), PathUse.READ))
        elif token.kind == "import":
            names.imports.add(token.value)
        elif token.kind == "attribute":
            names.attributes[token.value].add(_access_after(tokens, place, False))
            names.reflects_anything |= token.value in _REFLECTING_ANYWHERE
        elif token.kind == "load":
            scope, name = token.value
            access = _access_after(tokens, place, _is_reflecting(tokens[place - 1]))
            names.variables[token.value].add(access)
            is_parameter = name in parameters and name not in stored
            if access.use is PathUse.REFLECT and not access.steps and is_parameter:
                names.reflected_parameters.add(name)
            elif access.use is PathUse.REFLECT and (access.steps or scope == "local" or name in stored):
                names.reflects_anything = True
            if access.steps and _is_reflecting(tokens[place - 1]):
                names.attributes[str(access.steps[-1].key)].add(PathAccess((), PathUse.READ))
            is_lost = _is_reflecting(token) and tokens[place + 1].kind != "load"
            names.reflects_anything |= is_lost or name in _REFLECTING_ANYWHERE


def _formatted_attributes(constant: object) -> list[str]:
    """The attributes that a constant would read as a format string."""
    return _ATTRIBUTE.findall(" ".join(_FORMAT_FIELD.findall(constant))) if isinstance(constant, str) else []


def _compares_types(tokens: list[_Token]) -> bool:
    """Whether `type(...)` is followed at once by `int`, and its argument is an extent or a local variable."""
    for place, token in enumerate(tokens):
        if token == ("load", ("global", "type")):
            inside = list(itertools.takewhile(lambda each: each.kind != "call", tokens[place + 1 :]))
            is_local = len(inside) == 1 and ("attribute", "shape") in tokens
            is_extent = any(each in (("attribute", "shape"), ("attribute", "size")) for each in inside)
            if (is_local or is_extent) and ("load", ("global", "int")) in tokens[place + len(inside) + 2 :][:2]:
                return True
    return False


def _is_reflecting(token: _Token) -> bool:
    return token.kind == "load" and token.value[0] == "global" and token.value[1] in _REFLECTING


def _access_after(tokens: list[_Token], place: int, is_reflected: bool) -> PathAccess:
    """What follows the load of a variable or an attribute. `is_reflected` if that is inside a `getattr`."""
    steps: list[PathStep] = []
    while True:
        token, following = tokens[place + 1], tokens[place + 2]
        is_key = token.kind == "const" and type(token.value) in (int, str)
        if token == ("attribute", "__dict__"):
            return PathAccess(tuple(steps), PathUse.REFLECT)
        if token.kind == "attribute" and token.value in ("append", "extend"):
            return PathAccess(tuple(steps), PathUse.TALLY)
        if token.kind == "attribute":
            steps.append(PathStep(True, token.value))
            place += 1
        elif is_key and following.kind == "item":
            steps.append(PathStep(False, token.value))
            place += 2
        elif is_key and following.kind == "store item":
            return PathAccess((*steps, PathStep(False, token.value)), PathUse.STORE)
        elif token.kind == "store attribute":
            return PathAccess((*steps, PathStep(True, token.value)), PathUse.STORE)
        elif is_reflected and is_key and following.kind in ("call", "const"):
            return PathAccess((*steps, PathStep(True, token.value)), PathUse.READ)
        elif token.kind == "const" and following.kind == "increment":
            return PathAccess(tuple(steps), PathUse.TALLY)
        else:
            return PathAccess(tuple(steps), PathUse.REFLECT if is_reflected else PathUse.READ)
